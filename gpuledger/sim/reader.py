"""The reader's child for a simulated node: `python -m gpuledger.sim.reader DIR`."""

import sys
from collections.abc import Mapping

from gpuledger.core.sampling import Call
from gpuledger.daemon.reader.child import Visit, serve
from gpuledger.daemon.reader.wire import Discovery
from gpuledger.sim import SimulatedNode


class _SimulatedSource:
    """Opens the folder at each survey, so that a missing one is an answer and not a crash."""

    _node: SimulatedNode

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def survey(self, avoid: frozenset[int], visit: Visit) -> Discovery:
        try:
            self._node = SimulatedNode(self._directory)
        except (OSError, ValueError) as error:
            return Discovery(missing=str(error))
        gpus = tuple(gpu for gpu in self._node.gpus() if gpu.index not in avoid)
        return Discovery(gpus, driver_version="simulated")

    def used_bytes(self, uuid: str) -> int:
        return self._node.used_bytes(uuid)

    def processes(self, uuid: str, call: Call) -> Mapping[int, int]:
        return self._node.processes(uuid) if call is Call.COMPUTE else {}


if __name__ == "__main__":
    cards = _SimulatedSource(sys.argv[1])
    serve(cards, cards.survey)
