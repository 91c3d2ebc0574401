"""A process on real torch that does as each line on stdin says, and answers in a line of JSON."""

import contextlib
import json
import sys
import threading
import time

import torch

import gpuledger
from gpuledger.inprocess.torch import hold_to_claim, peak_memory
from gpuledger.sim.torch_card import TorchContext
from gpuledger.units import MIB

# torch asks the driver for each tensor of this size separately.
WEIGHT_BYTES = 16 * MIB
WEIGHTS = 128


class Tenant:
    def versions(self):
        return {"torch": torch.__version__, "cuda": torch.version.cuda}

    def open(self):
        self._context = TorchContext(0)
        return self._context.uuid

    def allocate(self, size_bytes):
        self._context.allocate(size_bytes)

    def free(self, size_bytes):
        self._context.free(size_bytes)

    def mem_get_info(self):
        return self._context.mem_get_info()

    def load(self, times):
        """Load and drop 2 GiB of weights so many times, and return the seconds that it took."""
        source = torch.ones(WEIGHT_BYTES, dtype=torch.uint8)
        began = time.perf_counter()
        for _ in range(times):
            weights = [source.to("cuda:0") for _ in range(WEIGHTS)]
            torch.cuda.synchronize()
            del weights
            torch.cuda.empty_cache()
        return time.perf_counter() - began

    def work(self):
        """Keep the card and the driver's lock busy until this process ends."""
        self._rounds = 0
        self._round()
        threading.Thread(target=self._work, daemon=True).start()

    def rounds(self):
        return self._rounds

    def lease(self, name, uuid, size_bytes):
        self._block = contextlib.ExitStack()
        lease = gpuledger.lease(name, memory=size_bytes, gpus=uuid, require_daemon=True)
        self._lease = self._block.enter_context(lease)

    def release(self):
        self._block.close()

    def ready(self):
        return self._lease.ready()

    def hold_to_claim(self):
        return hold_to_claim(self._lease)

    def peak(self, size_bytes):
        """What the helper measures of one passing tensor, or None if torch refuses it."""
        try:
            with peak_memory() as peak:
                self.allocate(size_bytes)
                self.free(size_bytes)
        except torch.cuda.OutOfMemoryError:
            return None
        return vars(peak)

    def _work(self):
        while True:
            self._round()

    def _round(self):
        block = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda:0")
        for _ in range(50):
            block.add_(1)
        torch.cuda.synchronize()
        del block
        torch.cuda.empty_cache()
        self._rounds += 1


if __name__ == "__main__":
    tenant = Tenant()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(f"answer: {json.dumps(getattr(tenant, name)(*arguments))}", flush=True)
