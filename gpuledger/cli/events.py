"""`gpuledger events`: the ledger's changes as they happen, a line each."""

import contextlib
import json
import os
import select
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from gpuledger.api.documents import Entry, FindingEvent, LeaseState, ReservationEvent, Status
from gpuledger.cli.arguments import Parser
from gpuledger.cli.views import entries, rows, tables
from gpuledger.client import Client, DaemonUnavailable
from gpuledger.units import format_size

_RETRY_SECONDS = 0.25

_Event = tuple[str, Any]  # its name, and the document that the API has for that name


def make_parser() -> Parser:
    parser = Parser(
        "events",
        "Print the ledger's changes as they happen, a line each. Ctrl-C quits.",
        example="--json | jq 'select(.event == \"finding\")'",
    )
    parser.add_socket()
    parser.add_json()
    return parser


def main(argv: Sequence[str]) -> int:
    args = make_parser().parse_args(argv)
    threading.Thread(target=_exit_when_the_reader_goes, daemon=True).start()
    with tables.connected(args.socket) as client:
        for (name, document), status in _follow(client):
            at = time.time()
            if args.json:
                print(json.dumps({"event": name, "at": at, **document}), flush=True)
            elif words := _in_words(name, document, status):
                tables.show([f"{tables.stamp(at)}  {words[0]:<8} {words[1]}"])
    return 0


def _follow(client: Client) -> Iterator[tuple[_Event, Status]]:
    """Yield events for ever, each with a status that names the GPUs. The first call must work."""
    status, missed = client.status(), ""
    while True:
        counts = f"{tables.counted(len(status['leases']), 'lease')} and"
        counts += f" {tables.counted(len(status['findings']), 'open finding')}"
        old = "" if tables.watches_tenants(status) else "; it is too old to send turns and exits"
        hello = "connected", {"message": f"connected, with {counts}{old}{missed}"}
        with contextlib.suppress(DaemonUnavailable):
            for name, data in client.events():
                yield hello if name == "open" else (name, json.loads(data)), status
        yield ("disconnected", {"message": "disconnected; waiting for it to answer again"}), status
        status, missed = _wait_for_daemon(client), "; see `gpuledger history` for what was missed"


def _wait_for_daemon(client: Client) -> Status:
    while True:
        time.sleep(_RETRY_SECONDS)
        with contextlib.suppress(DaemonUnavailable):
            return client.status()


def _in_words(name: str, document: Any, status: Status) -> tuple[str, str] | None:
    """Return an event's heading and its sentence, or None if it needs no line."""
    match name:
        case "connected" | "disconnected":
            return "daemon", document["message"]
        case "lease":
            lease: LeaseState = document
            state = "asleep" if rows.is_asleep(lease) else lease["state"]
            who = f"{tables.labels(status, lease['gpus'])}: {lease['name']} ({lease['id']})"
            return "lease", f"{who} {state}: {lease['reason']}"
        case "finding":
            finding: FindingEvent = document
            where = tables.labels(status, [finding["gpu"]]) if finding["gpu"] else "node"
            heading = finding["severity"] if finding["open"] else "cleared"
            return heading, f"{where}: {finding['code']}: {finding['message']}"
        case "reservation":
            room: ReservationEvent = document
            sizes = ", ".join(map(format_size, room["reserved_bytes"].values()))
            what = f"has ended: {why}" if (why := room["ended_because"]) else f"holds {sizes}"
            where = tables.labels(status, list(room["reserved_bytes"]))
            return "reserve", f"{where}: {room['name']} ({room['origin']}) {what}"
        case "entry":
            entry: Entry = document
            where = tables.labels(status, entry["gpus"])
            return entry["kind"], f"{where}: {entries.describe(entry)}"
    return None


def _exit_when_the_reader_goes() -> None:
    """Without this, `events | head -1` would last until the next event, which may be days away."""
    poller = select.poll()
    poller.register(1, 0)  # an error or a hang-up is reported whatever the mask
    poller.poll()
    os._exit(128 + signal.SIGPIPE)
