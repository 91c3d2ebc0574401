"""What the reports share: error handling, printing, and a GPU's rows."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gpuledger.api.documents import GpuState, LeaseState, Status
from gpuledger.client import ApiError, Client
from gpuledger.errors import Failure
from gpuledger.text import hang, plain
from gpuledger.units import GIB, format_duration


class Row(NamedTuple):
    """One part of a GPU's memory. A GPU's rows add up to its capacity."""

    kind: str  # lease, unleased, unattributed, overlap or free
    name: str
    state: str = ""
    used_bytes: int | None = None
    claimed_bytes: int | None = None
    estimated: bool = False
    note: str = ""


@contextmanager
def connected(socket: str | None) -> Iterator[Client]:
    """Yield a client for a report. A query that the daemon rejects becomes a Failure."""
    try:
        yield Client(socket, patience_seconds=0)
    except ApiError as error:
        raise Failure(2 if error.code == "invalid_request" else 1, str(error)) from None


def show(lines: Iterable[str]) -> None:
    print("\n".join(plain(line).rstrip() for line in lines))


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def wrapped(head: str, sentence: str, indent: int | None = None) -> list[str]:
    """Wrap a heading and its sentence to the terminal's width."""
    width = max(60, min(shutil.get_terminal_size().columns, 120))
    return hang(head, plain(sentence), width, indent)


def clip(text: str, width: int) -> str:
    text = plain(text)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def rows(gpu: GpuState, leases: Sequence[LeaseState]) -> Iterator[Row]:
    uuid = gpu["uuid"]
    for lease in leases:
        if uuid not in lease["gpus"]:
            continue
        estimated = uuid in lease["estimated_bytes"]
        used = lease["estimated_bytes"][uuid] if estimated else lease["used_bytes"][uuid]
        if lease["turn"] or used:
            note = f"{lease['id']} {lease['verdict'] or ''}"
            claimed = lease["claimed_bytes"][uuid]
            yield Row("lease", lease["name"], lease["state"], used, claimed, estimated, note)
    if gpu["stale"]:
        return
    for process in sorted(gpu["processes"], key=lambda p: -(p["used_bytes"] or 0)):
        if process["lease"] is None:
            note = " ".join(filter(None, [f"pid {process['pid']}", process["container"]]))
            yield Row("unleased", process["name"], "no lease", process["used_bytes"], note=note)
    if hidden := gpu["unattributed_bytes"]:
        yield Row("unattributed", "unattributed", "", hidden, note="no visible process")
    if overlap := gpu["overlap_bytes"]:
        yield Row("overlap", "listed twice", "", -overlap, note="shared by processes")
    yield Row("free", "free", "", gpu["free_bytes"])


def figures(parts: Sequence[Row]) -> list[str]:
    """Format each row's use in GiB, rounded so that the column adds up to the rounded total.

    Rows of 1.004, 1.003 and 1.003 would print as 1.00 each, under a total of 3.01. The row that
    was nearest to rounding up takes the difference, and prints as 1.01.
    """
    exact = [(part.used_bytes or 0) * 100 / GIB for part in parts]
    hundredths = [round(value) for value in exact]
    while error := round(sum(exact)) - sum(hundredths):
        sign = 1 if error > 0 else -1
        nearest = max(range(len(parts)), key=lambda n: sign * (exact[n] - hundredths[n]))
        hundredths[nearest] += sign
    return [
        "?" if part.used_bytes is None else f"{'~' * part.estimated}{value / 100:.2f}"
        for part, value in zip(parts, hundredths, strict=True)
    ]


def gib(size_bytes: int | None) -> str:
    return "" if size_bytes is None else f"{size_bytes / GIB:.2f}"


def headline(gpu: GpuState) -> str:
    if gpu["stale"]:
        return f"{gpu['label']}  {gpu['name']}  UNREADABLE: {gpu['problem']}"
    reserve = f" ({gib(gpu['reserve_bytes'])} set aside)" if gpu["reserve_bytes"] else ""
    return f"{gpu['label']}  {gpu['name']}  {gib(gpu['available_bytes'])} GiB available{reserve}"


def queue(status: Status) -> list[tuple[str, str]]:
    """Return each waiter's place in the queue, and what it waits for."""
    labels = {gpu["uuid"]: gpu["label"] for gpu in status["gpus"]}
    waiters = [lease for lease in status["leases"] if lease["state"] == "queued"]
    return [
        (
            f"{place}.",
            f"{lease['name']} ({lease['id']}, {', '.join(labels[uuid] for uuid in lease['gpus'])},"
            f" {format_duration(lease['state_seconds'])}): {lease['reason']}",
        )
        for place, lease in enumerate(waiters, 1)
    ]
