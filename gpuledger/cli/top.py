"""`gpuledger top`: the ledger, live."""

import json
import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.live import Live

from gpuledger.api.documents import Sample
from gpuledger.cli.arguments import Parser, duration
from gpuledger.cli.fleet import Fleet
from gpuledger.cli.scope import add_scope, read_scope
from gpuledger.cli.views import overview, tables
from gpuledger.cli.views.filters import StatusFilter
from gpuledger.cli.views.screen import fleet_screen, screen
from gpuledger.client import ApiError, Client, DaemonUnavailable

_HOUR_SECONDS = 3600
_HISTORY_SECONDS = 15
_FRAME_WAIT_SECONDS = 0.2  # a node that is slower than this shows in the next frame


def make_parser() -> Parser:
    parser = Parser(
        "top",
        "Show the ledger, live. Ctrl-C quits. On a pipe, it is shown once.",
        example="--url-file nodes.txt --interval 5s",
    )
    add_scope(parser)
    parser.add_argument("--interval", type=duration, default=1, help="default: 1s")
    parser.add_argument("--json", action="store_true", help="print the status as a line each time")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    fleet, wanted = read_scope(parser, args)
    interval = max(0.1, args.interval)
    with tables.connected(args.socket) as client:
        if not fleet:  # a name is not checked: its tenant may be about to start
            StatusFilter(gpu=wanted.gpu).check([client.status()])
        for document in _documents(client, fleet, wanted) if args.json else ():
            print(json.dumps(document), flush=True)
            time.sleep(interval)
        console = Console(highlight=False)
        frames = _of_fleet(fleet, wanted, console) if fleet else _of_node(client, wanted, console)
        if not sys.stdout.isatty():
            console.print(next(frames))
            return 0
        with Live(next(frames), console=console, screen=True, auto_refresh=False) as live:
            for frame in frames:
                live.update(frame, refresh=True)
                time.sleep(interval)
    return 0


def _documents(client: Client, fleet: Fleet | None, wanted: StatusFilter) -> Iterator[object]:
    if fleet:
        yield overview.as_json(fleet.read(), wanted)
        while True:
            yield overview.as_json(fleet.read(_FRAME_WAIT_SECONDS), wanted)
    while True:
        yield wanted.apply(client.status())


def _of_fleet(fleet: Fleet, wanted: StatusFilter, console: Console) -> Iterator[RenderableType]:
    while True:
        replies = fleet.read(_FRAME_WAIT_SECONDS if sys.stdout.isatty() else None)
        yield fleet_screen(replies, wanted, console)


def _of_node(client: Client, wanted: StatusFilter, console: Console) -> Iterator[RenderableType]:
    """Yield frames for ever. If the daemon goes away, its last figures stay, marked as old."""
    status, seen_at = client.status(), time.monotonic()
    earlier: dict[str, Sample] = {}
    asked_at = float("-inf")
    while True:
        silent_seconds = None
        try:
            status, seen_at = client.status(), time.monotonic()
            if seen_at - asked_at >= _HISTORY_SECONDS:
                earlier, asked_at = _an_hour_ago(client), seen_at
        except DaemonUnavailable:
            silent_seconds = time.monotonic() - seen_at
        yield screen(status, wanted, earlier, silent_seconds, console)


def _an_hour_ago(client: Client) -> dict[str, Sample]:
    """Return each GPU's earliest known sample of the last hour."""
    since = time.time() - _HOUR_SECONDS
    try:
        memory = client.history(since=since, limit=0, points=2000)["memory"]
    except ApiError:
        return {}
    return {
        uuid: {**sample, "at": max(since, sample["at"])}
        for uuid, samples in memory.items()
        for sample in reversed(samples)
        if sample["used_bytes"] is not None
    }
