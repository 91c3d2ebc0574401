"""A program that uses the Python client of whichever version is on its path."""

import json

import gpuledger
from gpuledger.sim import SimulatedNode

seen = {"package": gpuledger.__file__}
with gpuledger.lease("program", memory="2GiB", require_daemon=True) as lease:
    context = SimulatedNode.from_environ().open(lease.gpus[0])
    context.allocate(lease.bytes)
    seen |= {"bytes": lease.bytes, "verdict": lease.ready(kv_cache_bytes=1 << 30)}
    with lease.turn(memory="3GiB"):
        seen["bytes_in_turn"] = lease.bytes
    try:
        with gpuledger.lease("greedy", memory="100%", wait=0, require_daemon=True):
            pass
    except gpuledger.Refused as refusal:
        seen |= {"code": refusal.code, "fits": refusal.suggested_bytes < refusal.needed_bytes}
    context.close()
print(json.dumps(seen))
