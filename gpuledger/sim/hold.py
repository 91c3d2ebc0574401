"""A process with no lease that holds a given amount of a simulated card's memory."""

import signal
import sys
from collections.abc import Sequence

from gpuledger.sim.card import Context, OutOfMemory
from gpuledger.sim.node import SimulatedNode
from gpuledger.sim.options import EngineParser, parse_bytes
from gpuledger.text import plain
from gpuledger.units import parse_duration


def main(argv: Sequence[str]) -> int:
    parser = EngineParser(
        "python -m gpuledger.sim hold",
        description="Hold memory on a card of the node in $GPULEDGER_SIM_DIR until killed."
        " Each line on stdin is a new size.",
    )
    parser.add_checked("size", parse_bytes, "how much: 20GiB")
    parser.add_argument("--gpu", default="0", help="an index or a UUID (default: 0)")
    parser.add_checked("--lag", parse_duration, "how long it outlives us", default=0)
    args = parser.parse_args(argv)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        context = SimulatedNode.from_environ().open(args.gpu, lag_seconds=args.lag)
        _resize(context, args.size)
    except (LookupError, OSError, OutOfMemory, ValueError) as error:
        _complain(error)
        return 1
    _report(context)
    for line in sys.stdin.buffer if sys.stdin else ():
        try:
            _resize(context, parse_bytes(line.decode(errors="replace").strip()))
        except (OutOfMemory, ValueError) as error:
            _complain(error)
        _report(context)
    while True:
        signal.pause()


def _resize(context: Context, size_bytes: int) -> None:
    if size_bytes > context.held_bytes:
        context.allocate(size_bytes - context.held_bytes)
    else:
        context.free(context.held_bytes - size_bytes)


def _report(context: Context) -> None:
    print(f"holding {context.held_bytes}", flush=True)


def _complain(error: Exception) -> None:
    print(f"hold: {plain(str(error))}", file=sys.stderr, flush=True)
