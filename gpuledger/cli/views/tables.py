"""What the reports share: error handling, printing, and words for GPUs, waiters and findings."""

import json
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpuledger.api.documents import Finding, GpuState, Status
from gpuledger.client import ApiError, Client
from gpuledger.errors import Failure
from gpuledger.text import hang, plain
from gpuledger.units import GIB, format_duration

LEAST_SENTENCE_WIDTH = 22  # enough for a lease's id and its verdict


@contextmanager
def connected(socket: str | None) -> Iterator[Client]:
    """Yield a client for a report. A query that the daemon rejects becomes a Failure."""
    try:
        yield Client(socket, patience_seconds=0)
    except ApiError as error:
        raise Failure(2 if error.code == "invalid_request" else 1, str(error)) from None


def watches_tenants(status: Status) -> bool:
    """Whether the daemon names tenants, and records starts and exits. 0.1.0 does neither."""
    return "node" in status["daemon"]


def show(lines: Iterable[str]) -> None:
    print("\n".join(plain(line).rstrip() for line in lines), flush=True)


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def terminal_width() -> int:
    return max(60, shutil.get_terminal_size().columns)


def wrapped(head: str, sentence: str, indent: int | None = None) -> list[str]:
    """Wrap a heading and its sentence to the terminal's width. A long heading gets its own line."""
    head, sentence, width = plain(head), plain(sentence), terminal_width()
    if len(head) + LEAST_SENTENCE_WIDTH > width:
        return [head, *hang("    ", sentence, width)]
    return hang(head, sentence, width, indent)


def clip(text: str, width: int) -> str:
    text = plain(text)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def gib(size_bytes: int | None) -> str:
    return "" if size_bytes is None else f"{size_bytes / GIB:.2f}"


def stamp(at: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(at))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def labels(status: Status, uuids: Sequence[str]) -> str:
    """Name these GPUs. One that has been removed is named by its UUID."""
    known = {gpu["uuid"]: gpu["label"] for gpu in status["gpus"]}
    return ", ".join(known.get(uuid, uuid) for uuid in uuids)


def headline(gpu: GpuState) -> str:
    if gpu["stale"]:
        return f"{gpu['label']}  {gpu['name']}  UNREADABLE: {gpu['problem']}"
    withheld = {"set aside": gpu["reserve_bytes"], "reserved": gpu.get("reserved_bytes")}
    notes = ", ".join(f"{gib(size)} {how}" for how, size in withheld.items() if size)
    line = f"{gpu['label']}  {gpu['name']}  {gib(gpu['available_bytes'])} GiB available"
    return f"{line} ({notes})" if notes else line


def queue(status: Status, shown: Status) -> list[tuple[str, str]]:
    """Return the place in the whole queue of each waiter that is shown, and what it waits for."""
    wanted = {lease["id"] for lease in shown["leases"]}
    waiters = [lease for lease in status["leases"] if lease["state"] == "queued"]
    found = []
    for place, lease in enumerate(waiters, 1):
        if lease["id"] not in wanted:
            continue
        where = labels(status, lease["gpus"])
        if (count := lease.get("gpu_count")) and count < len(lease["gpus"]):
            where = f"any {count} of {where}"
        facts = [lease["id"], where, format_duration(lease["state_seconds"])]
        if priority := lease.get("priority"):
            facts.append(f"priority {priority}")
        found.append((f"{place}.", f"{lease['name']} ({', '.join(facts)}): {lease['reason']}"))
    return found


def finding_sentence(finding: Finding, status: Status) -> str:
    """A finding also clears when it stops mattering, so its message may still be true."""
    title, message = str(finding["code"]), finding["message"]
    if finding["gpu"] and len(status["gpus"]) > 1:
        label = labels(status, [finding["gpu"]])
        title += "" if label in message else f" on {label}"
    if finding.get("holds", True):
        return f"{title}: {message}"
    return f"{title} (clearing): at the time, {message}"
