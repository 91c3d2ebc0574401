"""The reader's child for a simulated node: `python -m gpuledger.sim.reader DIR`."""

import sys

from gpuledger.daemon.reader.child import serve
from gpuledger.gpus.backend import Call, Discovery, OnCard, Sizes
from gpuledger.sim import SimulatedNode


class SimulatedBackend:
    """Reopens the folder at each discovery, so that a missing folder is an answer, not a crash."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def discover(self, avoid: frozenset[int], on_card: OnCard) -> Discovery:
        try:
            self._node = SimulatedNode(self._directory)
        except (OSError, ValueError) as error:
            return Discovery(missing=str(error))
        gpus = tuple(gpu for gpu in self._node.gpus() if gpu.index not in avoid)
        return Discovery(gpus, driver_version="simulated")

    def used_bytes(self, uuid: str) -> int:
        return self._node.used_bytes(uuid)

    def processes(self, uuid: str, call: Call) -> Sizes:
        return self._node.processes(uuid) if call is Call.COMPUTE else {}


if __name__ == "__main__":
    serve(SimulatedBackend(sys.argv[1]))
