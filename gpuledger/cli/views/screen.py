"""Draws one frame of `gpuledger top`. Each tenant has a letter, so colour is never needed."""

import time
from collections.abc import Iterator, Mapping, Sequence
from string import ascii_uppercase

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from gpuledger.api.documents import GpuState, Sample, Status
from gpuledger.cli.fleet import NodeReply
from gpuledger.cli.views import overview, tables
from gpuledger.cli.views.filters import StatusFilter
from gpuledger.cli.views.rows import Row, figures, of_gpu
from gpuledger.text import plain
from gpuledger.units import GIB, format_duration

_COLOURS = ("cyan", "green", "magenta", "blue", "bright_cyan", "bright_green", "bright_magenta")
_SEVERITIES = {"critical": "bold red", "warning": "yellow"}
_MOST_LISTED = 12
_FEW_LISTED = 3
_SHORT_BAR_WIDTH = 10
_KEY = "A used  a + claimed, unused  # no lease  ? unattributed  . free  ~ estimate"

_Parts = list[tuple[GpuState, list[Row]]]


def screen(
    status: Status,
    wanted: StatusFilter,
    earlier: Mapping[str, Sample],
    silent_seconds: float | None,
    console: Console,
) -> RenderableType:
    """Draw a frame that fits the terminal. It says how much it leaves out."""
    heading, shown = Group(*_heading(status, silent_seconds)), wanted.apply(status)
    parts = [(gpu, of_gpu(gpu, status)) for gpu in shown["gpus"]]
    for gpus, most in _layouts(parts, earlier, console.width):
        frame = Group(heading, *gpus, *_lists(status, shown, most))
        if not console.is_terminal or len(console.render_lines(frame, pad=False)) <= console.height:
            break
    return frame


def fleet_screen(
    replies: Sequence[NodeReply], wanted: StatusFilter, console: Console
) -> RenderableType:
    if status := overview.only_status(replies, wanted):
        return screen(status, wanted, {}, None, console)
    lines = list(overview.lines(replies, wanted))
    if console.is_terminal and len(lines) >= console.height:
        kept = max(0, console.height - 2)
        lines[kept:] = [f"{len(lines) - kept} more lines: see gpuledger status"]
    body = Text("\n".join(plain(line).rstrip() for line in lines), no_wrap=True, overflow="crop")
    return Group(_title(), body)


def _title(*notes: str) -> Text:
    words = "  ".join(filter(None, [time.strftime("%H:%M:%S"), *notes]))
    return Text.assemble(("gpuledger", "bold"), f"  {plain(words)}")


def _heading(status: Status, silent_seconds: float | None) -> Iterator[Text]:
    if silent_seconds is not None:
        old = f"NO DAEMON: these figures are {format_duration(silent_seconds)} old"
        yield Text(old, "bold reverse red")
    daemon = status["daemon"]
    yield _title(daemon.get("node", ""), "simulated cards" if daemon["simulated"] else "")
    yield Text(_KEY, "dim")


def _layouts(
    parts: _Parts, earlier: Mapping[str, Sample], width: int
) -> Iterator[tuple[Sequence[RenderableType], int]]:
    """Yield ever shorter drawings of the GPUs, each with how many items a list may have."""
    yield list(_gpus(parts, earlier, width, full=True)), _MOST_LISTED
    keys = list(_gpus(parts, earlier, width, full=False))
    yield from ((keys, most) for most in range(_MOST_LISTED, _FEW_LISTED - 1, -1))
    lines = [_line(gpu, rows, width) for gpu, rows in parts]
    yield from ((lines, most) for most in range(_MOST_LISTED, -1, -1))
    for kept in reversed(range(len(lines) - 1)):
        yield [*lines[:kept], Text(f"GPUs{_shown(kept, len(lines))}")], 0


def _line(gpu: GpuState, rows: list[Row], width: int) -> Text:
    """Draw a whole GPU as one line."""
    line = Text(no_wrap=True, overflow="ellipsis")
    if gpu["stale"] or gpu["capacity_bytes"] <= 0:
        return line.append(plain(tables.headline(gpu)), "bold red")
    line.append(f"{plain(gpu['label'])} ", "bold").append(_bar(rows, gpu, _SHORT_BAR_WIDTH))
    line.append(f" {tables.gib(gpu['available_bytes']):>6} available ")
    return line.append(_key(rows, width - len(line)))


def _gpus(
    parts: _Parts, earlier: Mapping[str, Sample], width: int, full: bool
) -> Iterator[RenderableType]:
    for gpu, rows in parts:
        headline = Text(plain(tables.headline(gpu)), "bold red" if gpu["stale"] else "bold")
        yield Text("\n") + headline if full else headline
        if not gpu["stale"] and gpu["capacity_bytes"] > 0:
            yield _bar(rows, gpu, width - 2)
        if any(row.kind != "free" for row in rows):
            yield _table(rows, earlier.get(gpu["uuid"])) if full else _key(rows, width)


def _lists(status: Status, shown: Status, most: int) -> Iterator[RenderableType]:
    waiters = [(Text(place), sentence) for place, sentence in tables.queue(status, shown)]
    yield from _list("Queue", waiters, most)
    findings = [
        (
            Text(plain(f["severity"]), _SEVERITIES.get(f["severity"], "")),
            tables.finding_sentence(f, status),
        )
        for f in shown["findings"]
    ]
    yield from _list("Findings", findings, most)


def _marks(rows: list[Row]) -> list[Text]:
    """Return each row's mark in the bar. Leases and reservations come first, as A, B, C."""
    others = {"unleased": Text("#", "yellow"), "unattributed": Text("?", "red")}
    return [
        Text(ascii_uppercase[n % 26], _COLOURS[n % len(_COLOURS)])
        if row.kind in ("lease", "reservation")
        else others.get(row.kind, Text("." if row.kind == "free" else " ", "dim"))
        for n, row in enumerate(rows)
    ]


def _bar(rows: list[Row], gpu: GpuState, width: int) -> Text:
    bar, filled_bytes, capacity_bytes = Text(), 0, gpu["capacity_bytes"]
    # Unused claims are free and not available. So a lease inside a reservation is drawn once.
    spare_bytes = gpu["free_bytes"] or 0
    if gpu["available_bytes"]:
        spare_bytes -= gpu["available_bytes"] + gpu["reserve_bytes"]

    def fill(size_bytes: int, letter: str, style: str) -> None:
        nonlocal filled_bytes
        filled_bytes += size_bytes
        cells = max(0, min(width, round(filled_bytes * width / capacity_bytes)) - len(bar))
        bar.append(letter * cells, style)

    for row, mark in zip(rows[:-1], _marks(rows), strict=False):
        used = max(0, row.used_bytes or 0)
        unused = min(spare_bytes, max(0, (row.claimed_bytes or 0) - used))
        spare_bytes -= unused
        fill(used, mark.plain, f"reverse {mark.style}")
        fill(unused, "+" if row.kind == "unleased" else mark.plain.lower(), str(mark.style))
    fill(capacity_bytes, ".", "dim")
    return Text.assemble("[", bar, "]")


def _table(rows: list[Row], earlier: Sample | None) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 1, 0, 0), expand=True)
    span = f"in {format_duration(time.time() - earlier['at'])}" if earlier else ""
    table.add_column(width=2, justify="right")
    table.add_column("GiB", ratio=1, no_wrap=True, overflow="ellipsis")
    table.add_column(width=8)
    for heading, width in ("claimed", 7), ("used", 7), (span, 9):
        table.add_column(heading, justify="right", width=width)
    table.add_column(ratio=1, no_wrap=True, overflow="ellipsis")
    for row, mark, used in zip(rows, _marks(rows), figures(rows), strict=True):
        change = _change(row, rows, earlier) if earlier else ""
        cells = row.name, row.state, tables.gib(row.claimed_bytes), used, change, f" {row.note}"
        table.add_row(mark, *(Text(plain(cell)) for cell in cells))
    return table


def _key(rows: list[Row], width: int) -> Text:
    """Draw the table as one line, with each tenant's use and claim."""
    key = Text(no_wrap=True, overflow="ellipsis")
    for row, mark, used in zip(rows, _marks(rows), figures(rows), strict=True):
        claim = "" if row.claimed_bytes is None else f"/{tables.gib(row.claimed_bytes)}"
        state = f" ({row.state})" if row.state in ("starting", "draining", "asleep") else ""
        name = tables.clip(row.name, max(16, width // len(rows) - 16))
        key += Text.assemble(" ", mark, f" {name} {used}{claim}{state} ")
    return key


def _change(row: Row, rows: list[Row], earlier: Sample) -> str:
    """Format a row's change since the earlier sample.

    History knows tenants by name only. Of several with one name, the first shows their total.
    """
    namesakes = [other for other in rows if other[:2] == row[:2]]
    if row.used_bytes is None or row.kind == "overlap" or row is not namesakes[0]:
        return ""
    if row.kind == "free":
        change = (earlier["used_bytes"] or 0) - sum(other.used_bytes or 0 for other in rows[:-1])
    else:
        then = {(tenant["kind"], tenant["name"]): tenant["bytes"] for tenant in earlier["tenants"]}
        if row[:2] not in then and ("other", "others") in then:
            return "?"
        change = sum(other.used_bytes or 0 for other in namesakes) - then.get(row[:2], 0)
    return f"{change / GIB:+.2f}" if abs(change) >= GIB / 200 else "="


def _shown(count: int, total: int) -> str:
    return f": {count} of {total} shown; see gpuledger status"


def _list(title: str, items: list[tuple[Text, str]], most: int) -> Iterator[RenderableType]:
    count = _shown(most, len(items)) if len(items) > most else ""
    yield Text.assemble("\n", (title, "bold"), count if items else ": none")
    items = items[:most]
    grid = Table.grid(padding=(0, 0, 0, 1), pad_edge=True)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for head, sentence in items:
        grid.add_row(head, Text(plain(sentence)))
    if items:
        yield grid
