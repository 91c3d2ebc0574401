"""`gpuledger explain`: why an engine failed, from its log and the daemon's history."""

import socket
import sys
import time

from gpuledger.api.documents import Entry
from gpuledger.cli.arguments import Parser, size
from gpuledger.client import Client, LedgerError
from gpuledger.errors import Failure
from gpuledger.explain import Transcript
from gpuledger.explain.history_match import TurnFinder
from gpuledger.explain.log.reading import CutShort, NotText, read_log

_WIDTH = 79
_MOST_TURNS = 100
_TIMEOUT_SECONDS = 1


def make_parser() -> Parser:
    parser = Parser(
        "explain",
        "Say why an engine failed, from its log. Needs no daemon or GPU.",
        example="engine.log --card 24GiB",
    )
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="the log, gzipped or not (default, or -: stdin)"
    )
    parser.add_argument("--name", metavar="NAME", help="the lease or engine that wrote this log")
    parser.add_argument(
        "--card", type=size, metavar="SIZE", help="one GPU's memory, if the log does not give it"
    )
    parser.add_json()
    parser.add_socket()
    return parser


def main(argv: list[str]) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.card is not None and not args.card.bytes:
        parser.error("--card takes the size of one GPU, such as 24GiB")
    piped = args.file in (None, "-")
    if piped and (sys.stdin is None or (args.file is None and sys.stdin.isatty())):
        parser.error("name a log file, or pipe one in: docker logs NAME 2>&1 | gpuledger explain")

    transcript, notes = Transcript(args.card and args.card.bytes), []
    called = "the input" if piped else args.file
    try:
        with open(0 if piped else args.file, "rb", closefd=not piped) as stream:
            read_log(stream, transcript)
    except CutShort as error:
        notes.append(f"Only its beginning could be read: {called} {error}.")
    except NotText as error:
        raise Failure(1, f"{called} {error}") from None
    except OSError as error:
        raise Failure(1, f"cannot read {called}: {error.strerror}") from None

    daemon = _History(args.socket)
    finder = TurnFinder(
        daemon.turns, args.name, socket.gethostname(), time.time(), daemon.capacities
    )
    report = transcript.report(finder.find)
    report.notes.extend(notes)
    print(report.as_json() if args.json else "\n".join(report.lines(_WIDTH)))
    return 0


class _History:
    """Fetches past turns. The log alone gives an answer, so a failed call is never retried."""

    def __init__(self, path: str | None) -> None:
        self._client = Client(path, patience_seconds=0, timeout_seconds=_TIMEOUT_SECONDS)
        self._failed: set[str] = set()

    def turns(self, lease: str | None, **span: float) -> list[Entry]:
        """Return the turns and the unwrapped starts of this name, or of any, the newest first."""
        turns = self._entries("turn", lease=lease, **span)
        # A daemon that predates unwrapped starts rejects that kind, and still gives its turns.
        starts = [] if "turn" in self._failed else self._entries("start", **span)
        turns += [entry for entry in starts if lease in (None, entry.get("tenant"))]
        return sorted(turns, key=lambda entry: -entry["started_at"])

    def capacities(self) -> dict[str, int]:
        try:
            return {gpu["uuid"]: gpu["capacity_bytes"] for gpu in self._client.status()["gpus"]}
        except LedgerError:
            return {}

    def _entries(self, kind: str, **query: str | float | None) -> list[Entry]:
        if kind not in self._failed:
            try:
                return self._client.history(kind=kind, limit=_MOST_TURNS, **query)["entries"]
            except LedgerError:
                self._failed.add(kind)
        return []
