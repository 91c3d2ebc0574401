"""The `vllm` command of `gpuledger demo --gpu`: the model engine on real torch allocations."""

import sys

from gpuledger.sim import engine
from gpuledger.sim.torch_card import TorchContext

if __name__ == "__main__":
    sys.exit(engine.main(sys.argv[1:], lambda rank, options: TorchContext(rank)))
