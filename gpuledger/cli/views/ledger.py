"""One node's status as lines of text: a table for each GPU, the queue and the findings."""

from collections.abc import Iterator

from gpuledger.api.documents import GpuState, LeaseState, Status
from gpuledger.cli.views import rows, tables
from gpuledger.cli.views.filters import StatusFilter
from gpuledger.cli.views.rows import Row
from gpuledger.cli.views.tables import LEAST_SENTENCE_WIDTH, gib
from gpuledger.text import plain
from gpuledger.units import format_duration, format_size

_LINE = "  {:<{width}} {:<8} {:>7} {:>7} {:>8}  "
_LEAST_NAME_WIDTH = 12


def lines(status: Status, wanted: StatusFilter) -> Iterator[str]:
    shown = wanted.apply(status)
    if status["daemon"]["simulated"]:
        yield from ("These cards are simulated.", "")
    for lease in shown["leases"] if wanted.name else ():
        yield from (*_about(lease, status), "")
    parts = [(gpu, rows.of_gpu(gpu, status)) for gpu in shown["gpus"]]
    longest = max((len(plain(row.name)) for _, found in parts for row in found), default=0)
    room = tables.terminal_width() - len(_LINE.format(*[""] * 5, width="")) - LEAST_SENTENCE_WIDTH
    width = max(_LEAST_NAME_WIDTH, min(longest, room))
    for gpu, found in parts:
        yield from tables.wrapped("", tables.headline(gpu), indent=2)
        yield from (*_table(gpu, found, width), "")
    if waiters := tables.queue(status, shown):
        yield "Queue"
        for place, sentence in waiters:
            yield from tables.wrapped(f"  {place} ", sentence)
        yield ""
    yield "Findings" if shown["findings"] else "No findings."
    for finding in shown["findings"]:
        sentence = tables.finding_sentence(finding, status)
        yield from tables.wrapped(f"  {finding['severity']:<8} ", sentence)


def _table(gpu: GpuState, found: list[Row], width: int) -> Iterator[str]:
    yield _LINE.format("GiB", "", "claimed", "used", "KV cache", width=width)
    for row, used in zip(found, rows.figures(found), strict=True):
        name = plain(row.name)
        if len(name) > width:  # never cut: `release` and `status` take the whole name
            yield f"  {name}"
            name = ""
        cells = name, row.state, gib(row.claimed_bytes), used, gib(row.kv_cache_bytes)
        head, note = _LINE.format(*cells, width=width), f"{row.lease_id or ''} {row.note}".strip()
        yield from tables.wrapped(head, note) or [head]
    # A lease may claim inside a reservation, so a sum of both could count that room twice.
    claimed = sum(row.claimed_bytes or 0 for row in found if row.kind != "reservation")
    yield _LINE.format("capacity", "", gib(claimed), gib(gpu["capacity_bytes"]), "", width=width)
    if any(row.estimated for row in found):
        yield "  ~ estimated from the card's change during the lease's own turn"


def _about(lease: LeaseState, status: Status) -> Iterator[str]:
    """Say what the table has no room for."""
    yield f"{lease['name']}  lease {lease['id']} on {tables.labels(status, lease['gpus'])}"
    state = "asleep" if rows.is_asleep(lease) else lease["state"]
    facts = {"state": f"{state} for {format_duration(lease['state_seconds'])}: {lease['reason']}"}
    if lease["verdict"]:
        facts["verdict"] = f"{lease['verdict']}: {lease['audit']}"
    if (cache := lease["kv_cache_bytes"]) is not None:
        facts["KV cache"] = format_size(cache, 2) + " when awake" * rows.is_asleep(lease)
        if usual := lease["usual_kv_cache_bytes"]:
            facts["KV cache"] += f", usually {format_size(usual, 2)}"
    holder = f", pid {lease['holder_pid']}" if lease["holder_pid"] else ""
    facts["holder"] = f"user {lease['uid']}{holder}"
    facts["labels"] = ", ".join(f"{key}={value}" for key, value in lease["labels"].items())
    facts["warning"] = lease["warning"] or ""
    for title, fact in facts.items():
        yield from tables.wrapped(f"  {title:<9}", fact)
