"""Several nodes' statuses as lines of text, with one line for each GPU."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuledger import sizing
from gpuledger.api.documents import GpuState, Status
from gpuledger.cli.fleet import NodeReply
from gpuledger.cli.views import rows, tables
from gpuledger.cli.views.filters import StatusFilter
from gpuledger.cli.views.tables import clip, counted, gib
from gpuledger.text import plain

_MOST_NAME_WIDTH = 40
_MOST_LABEL_WIDTH = 10
_MOST_WARNINGS = 5  # of each node


class _Node(NamedTuple):
    name: str
    status: Status
    shown: Status


def lines(replies: Sequence[NodeReply], wanted: StatusFilter) -> Iterator[str]:
    """The totals and the silent nodes come first, so that a short terminal has them."""
    nodes = [
        _Node(name, reply.status, wanted.apply(reply.status))
        for name, reply in zip(names(replies), replies, strict=True)
        if reply.status
    ]
    yield from tables.wrapped("", _totals(len(replies), nodes, wanted))
    for reply in replies:
        if reply.error:
            yield from tables.wrapped("  NO ANSWER  ", f"{reply.address}: {reply.error}")
    gpus = [(node, gpu) for node in nodes for gpu in node.shown["gpus"]]
    if wanted.fits:
        gpus.sort(key=lambda pair: -(pair[1]["available_bytes"] or 0))
    if gpus:
        yield from ("", *_table(gpus, wanted))
    if not wanted.fits and (warnings := [line for node in nodes for line in _warnings(node)]):
        yield from ("", "Warnings", *warnings)


def only_status(replies: Sequence[NodeReply], wanted: StatusFilter) -> Status | None:
    """Return the status to show in full, if there is no need for an overview."""
    return replies[0].status if len(replies) == 1 and not wanted.fits else None


def as_json(replies: Sequence[NodeReply], wanted: StatusFilter) -> dict[str, object]:
    shown = (x._replace(status=x.status and wanted.apply(x.status)) for x in replies)
    return {"nodes": [reply._asdict() for reply in shown]}


def names(replies: Sequence[NodeReply]) -> list[str]:
    """Name each node as it names itself. Its address stands in, or tells namesakes apart."""
    given = [
        clip(reply.status["daemon"].get("node", ""), _MOST_NAME_WIDTH) if reply.status else ""
        for reply in replies
    ]
    counts = Counter(given)
    return [
        name if name and counts[name] == 1 else f"{name} {reply.address}".strip()
        for name, reply in zip(given, replies, strict=True)
    ]


def _totals(asked: int, nodes: list[_Node], wanted: StatusFilter) -> str:
    gpus = [gpu for node in nodes for gpu in node.shown["gpus"]]
    sentences = [f"{len(nodes)} of {counted(asked, 'node')} answered."]
    if asked == len(nodes) == 1:
        sentences.clear()
    if wanted.fits and nodes:
        where = counted(len(gpus), "GPU") if gpus else "no GPU"
        sentences.append(f"There is room for {wanted.room_words()} on {where}.")
        if not gpus and (most := _most_available_bytes(nodes, wanted)):
            sentences.append(f"The most that is available is {gib(most)} GiB.")
    elif nodes:
        available = gib(sum(gpu["available_bytes"] or 0 for gpu in gpus))
        warnings = sum(f["severity"] != "info" for node in nodes for f in node.shown["findings"])
        sentences.append(f"{counted(len(gpus), 'GPU')}, {available} GiB available,")
        sentences.append(f"{counted(warnings, 'warning')}.")
    if simulated := sum(bool(node.status["daemon"]["simulated"]) for node in nodes):
        sentences.append(f"The cards of {counted(simulated, 'node')} are simulated.")
    return " ".join(sentences)


def _most_available_bytes(nodes: list[_Node], wanted: StatusFilter) -> int:
    statuses = (wanted._replace(fits=None).apply(node.status) for node in nodes)
    return max((gpu["available_bytes"] or 0 for x in statuses for gpu in x["gpus"]), default=0)


def _table(gpus: list[tuple[_Node, GpuState]], wanted: StatusFilter) -> Iterator[str]:
    labels = [clip(gpu["label"], _MOST_LABEL_WIDTH) for _, gpu in gpus]
    name_width = max(len("GiB"), *(len(node.name) for node, _ in gpus))
    line = f"{{:<{name_width}}}  {{:<{max(map(len, labels))}}} {{:>9}} {{:>8}}  "
    yield line.format("GiB", "", "available", "capacity")
    for (node, gpu), label in zip(gpus, labels, strict=True):
        available = gib(gpu["available_bytes"]) or "?"
        head = line.format(node.name, label, available, gib(gpu["capacity_bytes"]))
        notes = list(_notes(gpu, node.status, wanted))
        yield head + _as_many_as_fit(notes, max(24, tables.terminal_width() - len(head)))


def _notes(gpu: GpuState, status: Status, wanted: StatusFilter) -> Iterator[str]:
    """Say what there is to know of a GPU, the most important thing first."""
    found = rows.of_tenants(gpu, status)
    if gpu["stale"]:
        yield f"UNREADABLE: {gpu['problem']}"
    if wanted.fits:
        sizes = [(r.claimed_bytes or 0, r.used_bytes or 0) for r in found if r.kind == "lease"]
        most = sizing.suggested_bytes(gpu["available_bytes"] or 0, sizes, unified=gpu["unified"])
        if (wanted.fits.on(gpu["capacity_bytes"]) or 0) > most:
            yield "tight"
    queued = (lease for lease in status["leases"] if lease["state"] == "queued")
    if waiting := sum(gpu["uuid"] in lease["gpus"] for lease in queued):
        yield f"{waiting} waiting"
    if wanted.fits:
        yield gpu["name"]
        return
    for row in sorted(found, key=lambda r: (r.name != wanted.name, -(r.used_bytes or 0))):
        state = f" ({row.state})" if row.state not in ("running", row.name) else ""
        yield f"{row.name} {rows.figures([row])[0]}{state}"


def _as_many_as_fit(notes: list[str], width: int) -> str:
    text = ""
    for n, note in enumerate(notes):
        rest = f", +{len(notes) - n - 1} more" if notes[n + 1 :] else ""
        if not n:
            text = clip(note, width - len(rest))
        elif len(f"{text}, {plain(note)}{rest}") <= width:
            text += f", {plain(note)}"
        else:
            return f"{text}, +{len(notes) - n} more"
    return text


def _warnings(node: _Node) -> Iterator[str]:
    found = [finding for finding in node.shown["findings"] if finding["severity"] != "info"]
    for finding in found[:_MOST_WARNINGS]:
        sentence = f"{node.name}: {tables.finding_sentence(finding, node.status)}"
        yield from tables.wrapped(f"  {finding['severity']:<8} ", sentence)
    if rest := found[_MOST_WARNINGS:]:
        yield f"{'':<11}{node.name}: {len(rest)} more; give its --url alone to see them"
