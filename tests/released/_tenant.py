"""A process that holds leases and memory. It evaluates each line of stdin, and prints the JSON."""

import json
import os
import socket
import sys

from gpuledger.sim import SimulatedNode

node, contexts = SimulatedNode.from_environ(), {}


def hold(gpu, size_bytes, lag_seconds):
    if gpu not in contexts:
        contexts[gpu] = node.open(gpu, lag_seconds=lag_seconds)
    context = contexts[gpu]
    change = size_bytes - context.held_bytes
    (context.allocate if change > 0 else context.free)(abs(change))


def post(path, body, key):
    body = json.dumps(body)
    head = f"POST {path} HTTP/1.0\r\nContent-Length: {len(body)}\r\nIdempotency-Key: {key}"
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["GPULEDGER_SOCKET"])
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        return json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])


for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
