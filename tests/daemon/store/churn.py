"""A process with no lease whose memory never stands still. `churner` starts one."""

import itertools
import random
import sys
import time

from gpuledger.sim import SimulatedNode
from gpuledger.units import GIB, MIB


def churner(host, gpus, period_seconds):
    """On each of these GPUs it holds 1 to 2 GiB, and moves by 128 to 512 MiB each period."""
    return host.spawn(sys.executable, __file__, period_seconds, *gpus).says("churning")


def _churn(period_seconds, gpus):
    node, rng = SimulatedNode.from_environ(), random.Random(0)
    contexts = [node.open(gpu) for gpu in gpus]
    for context in contexts:
        context.allocate(GIB)
    print("churning", flush=True)
    for context in itertools.cycle(contexts):
        time.sleep(period_seconds / len(contexts))
        move = context.allocate if context.held_bytes < 1.5 * GIB else context.free
        move(rng.randrange(128 * MIB, 512 * MIB))


if __name__ == "__main__":
    _churn(float(sys.argv[1]), sys.argv[2:])
