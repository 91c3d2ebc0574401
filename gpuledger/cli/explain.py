"""`gpuledger explain`: why an engine failed, from its log and the daemon's history."""

import json
import socket
import sys
import time
from dataclasses import replace

from gpuledger.cli import complain
from gpuledger.cli.arguments import Parser
from gpuledger.client import Client, Document, LedgerError
from gpuledger.explain import Transcript
from gpuledger.explain.history_match import Turns
from gpuledger.explain.log.reading import CutShort, NotText, read_log

_WIDTH = 79
_MOST_TURNS = 100
_TIMEOUT_SECONDS = 1


def main(argv: list[str]) -> int:
    parser = Parser("explain", "Say why an engine failed, from its log. Needs no daemon or GPU.")
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="the log, gzipped or not (default, or -: stdin)"
    )
    parser.add_argument("--name", metavar="LEASE", help="the lease that this is the log of")
    parser.add_json()
    parser.add_socket()
    args = parser.parse_args(argv)
    piped = args.file in (None, "-")
    if piped and (sys.stdin is None or (args.file is None and sys.stdin.isatty())):
        parser.error("name a log file, or pipe one in: docker logs NAME 2>&1 | gpuledger explain")

    transcript, notes = Transcript(), []
    called = "the input" if piped else args.file
    try:
        with open(0 if piped else args.file, "rb", closefd=not piped) as stream:
            read_log(stream, transcript)
    except CutShort as error:
        notes.append(f"Only its beginning could be read: {called} {error}.")
    except NotText as error:
        complain(f"{called} {error}")
        return 1
    except OSError as error:
        complain(f"cannot read {called}: {error.strerror}")
        return 1

    history = _History(args.socket)
    report = transcript.report(
        Turns(history.turns, args.name, socket.gethostname(), time.time()).witness
    )
    report = replace(report, notes=report.notes + notes)
    print(json.dumps(report.document(), indent=2) if args.json else "\n".join(report.lines(_WIDTH)))
    return 0


class _History:
    """The daemon's turns. The log alone gives an answer, so a daemon that fails is left alone."""

    def __init__(self, path: str | None) -> None:
        self._client: Client | None = Client(
            path, patience_seconds=0, timeout_seconds=_TIMEOUT_SECONDS
        )

    def turns(self, **query: str | float | None) -> list[Document]:
        if self._client:
            try:
                return list(
                    self._client.history(kind="turn", limit=_MOST_TURNS, **query)["entries"]
                )
            except LedgerError:
                self._client = None
        return []
