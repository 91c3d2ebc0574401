"""Programs under other engines' names. Each holds memory on its GPUs, and then serves HTTP."""

import sys

_PROGRAM = """\
import os, socket, sys, time
from gpuledger.sim import SimulatedNode
def value(*flags):
    return next((sys.argv[sys.argv.index(f) + 1] for f in flags if f in sys.argv), None)
time.sleep(0.5)  # a real engine imports for longer
node = SimulatedNode.from_environ()
visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
count = int(value("--tp", "--tp-size", "--tp_size", "--num-shard") or 1 + ("--omni" in sys.argv))
contexts = [node.open(gpu) for gpu in visible[:count] if gpu]
for context in contexts:
    context.allocate(2 << 30)
port = int(value("--port", "--server-port") or os.environ["PORT"])
server = socket.create_server(("127.0.0.1", port))
while True:
    with server.accept()[0] as connection:
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 0\\r\\n\\r\\n")
        print("answered on", port, flush=True)
"""
_NAMES = (
    "docker",
    "infinity_emb",
    "llama-server",
    "lmdeploy",
    "omni/vllm",
    "sglang/launch_server.py",
    "text-embeddings-router",
    "text-generation-launcher",
    "trtllm-serve",
)
_SCRIPTS = {
    "mpirun": 'shift 3; "$@"',
    "trtllm-llmapi-launch": '"$@"',
    "python3": f'exec {sys.executable} "$@"',
    "entrypoint.sh": 'ldconfig 2>/dev/null -p >/dev/null; exec text-generation-launcher "$@"',
}


def install(bench):
    """Put the programs on the bench's PATH, and return their folder."""
    folder = bench.folder / "programs"
    texts = dict.fromkeys(_NAMES, f"#!{sys.executable}\n{_PROGRAM}")
    texts |= {name: f"#!/bin/sh\n{script}\n" for name, script in _SCRIPTS.items()}
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    bench.environ["PATH"] = f"{folder}:{bench.environ['PATH']}"
    return folder
