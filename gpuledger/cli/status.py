"""`gpuledger status`: the ledger now, in rows that add up to each card."""

from collections.abc import Iterator, Sequence

from gpuledger.api.documents import GpuState, Status
from gpuledger.cli.arguments import Parser
from gpuledger.cli.views import tables
from gpuledger.cli.views.tables import clip, gib

_NAME_WIDTH = 24
_LINE = "  {:<24} {:<8} {:>8} {:>8}  {}"


def main(argv: Sequence[str]) -> int:
    parser = Parser("status", "Show each GPU's memory by tenant, the queue and the open findings.")
    parser.add_socket()
    parser.add_json()
    args = parser.parse_args(argv)
    with tables.connected(args.socket) as client:
        status = client.status()
    if args.json:
        tables.show_json(status)
    else:
        tables.show(_lines(status))
    return 0


def _lines(status: Status) -> Iterator[str]:
    if status["daemon"]["simulated"]:
        yield from ("These cards are simulated.", "")
    for gpu in status["gpus"]:
        yield from tables.wrapped("", tables.headline(gpu), indent=2)
        yield from _table(gpu, list(tables.rows(gpu, status["leases"])))
        yield ""
    if waiters := tables.queue(status):
        yield "Queue"
        for place, sentence in waiters:
            yield from tables.wrapped(f"  {place} ", sentence)
        yield ""
    yield "Findings" if status["findings"] else "No findings."
    for finding in status["findings"]:
        head = f"  {finding['severity']:<8} {finding['code']}: "
        yield from tables.wrapped(head, finding["message"], indent=11)


def _table(gpu: GpuState, rows: list[tables.Row]) -> Iterator[str]:
    yield _LINE.format("GiB", "", "claimed", "used", "")
    for row, used in zip(rows, tables.figures(rows), strict=True):
        name = row.name
        if row.kind == "lease" and len(name) > _NAME_WIDTH:  # `release` needs the whole name
            yield f"  {name}"
            name = ""
        claimed = gib(row.claimed_bytes)
        yield _LINE.format(clip(name, _NAME_WIDTH), row.state, claimed, used, clip(row.note, 25))
    yield _LINE.format("capacity", "", gib(gpu["claimed_bytes"]), gib(gpu["capacity_bytes"]), "")
    if any(row.estimated for row in rows):
        yield "  ~ estimated from the card's change during the lease's own turn"
