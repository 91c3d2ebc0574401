"""Draws one frame of `gpuledger top`. Each tenant has a letter, so colour is never needed."""

import time
from collections.abc import Iterator, Mapping
from string import ascii_uppercase

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from gpuledger.api.documents import Sample, Status
from gpuledger.cli.views import tables
from gpuledger.cli.views.tables import Row
from gpuledger.text import plain
from gpuledger.units import GIB, format_duration

_COLOURS = ("cyan", "green", "magenta", "blue", "bright_cyan", "bright_green", "bright_magenta")
_SEVERITIES = {"critical": "bold red", "warning": "yellow"}
_MOST_LISTED = 12
_KEY = "A used  a claimed, not yet used  # no lease  ? unattributed  . free  ~ estimate"


def screen(
    status: Status, earlier: Mapping[str, Sample], silent_seconds: float | None, console: Console
) -> RenderableType:
    """Draw a frame that fits the terminal. Tables shrink to a line before any list is cut."""
    heading = Group(*_heading(status, silent_seconds))
    for full, most in [(True, _MOST_LISTED), *((False, n) for n in range(_MOST_LISTED, -1, -1))]:
        frame = Group(heading, *_gpus(status, earlier, console.width, full), *_lists(status, most))
        if not console.is_terminal or len(console.render_lines(frame, pad=False)) <= console.height:
            break
    return frame


def _heading(status: Status, silent_seconds: float | None) -> Iterator[Text]:
    if silent_seconds is not None:
        old = f"NO DAEMON: these figures are {format_duration(silent_seconds)} old"
        yield Text(old, "bold reverse red")
    simulated = "  simulated cards" if status["daemon"]["simulated"] else ""
    yield Text.assemble(("gpuledger", "bold"), f"  {time.strftime('%H:%M:%S')}{simulated}")
    yield Text(_KEY, "dim")


def _gpus(
    status: Status, earlier: Mapping[str, Sample], width: int, full: bool
) -> Iterator[RenderableType]:
    for gpu in status["gpus"]:
        rows = list(tables.rows(gpu, status["leases"]))
        marks = _marks(rows)
        headline = Text(plain(tables.headline(gpu)), "bold red" if gpu["stale"] else "bold")
        yield Text("\n") + headline if full else headline
        if not gpu["stale"]:
            yield _bar(rows, marks, gpu["capacity_bytes"], width - 2)
        if any(row.kind != "free" for row in rows):
            yield _table(rows, marks, earlier.get(gpu["uuid"])) if full else _key(rows, marks)


def _lists(status: Status, most: int) -> Iterator[RenderableType]:
    waiters = [(Text(place), sentence) for place, sentence in tables.queue(status)]
    yield from _list("Queue", waiters, most)
    findings = [
        (Text(f["severity"], _SEVERITIES.get(f["severity"], "")), f"{f['code']}: {f['message']}")
        for f in status["findings"]
    ]
    yield from _list("Findings", findings, most)


def _marks(rows: list[Row]) -> list[Text]:
    """Return each row's mark in the bar. Leases are the first rows, and get A, B, C and so on."""
    others = {"unleased": Text("#", "yellow"), "unattributed": Text("?", "red")}
    return [
        Text(ascii_uppercase[n % 26], _COLOURS[n % len(_COLOURS)])
        if row.kind == "lease"
        else others.get(row.kind, Text("." if row.kind == "free" else " ", "dim"))
        for n, row in enumerate(rows)
    ]


def _bar(rows: list[Row], marks: list[Text], capacity_bytes: int, width: int) -> Text:
    bar, filled_bytes = Text(), 0
    spare_bytes = rows[-1].used_bytes or 0  # claims that are not yet used come out of what is free

    def fill(size_bytes: int, letter: str, style: str) -> None:
        nonlocal filled_bytes
        filled_bytes += size_bytes
        cells = min(width, round(filled_bytes * width / capacity_bytes)) - len(bar)
        bar.append(letter * cells, style)

    for row, mark in zip(rows[:-1], marks, strict=False):
        used = max(0, row.used_bytes or 0)
        unused = min(spare_bytes, max(0, (row.claimed_bytes or 0) - used))
        spare_bytes -= unused
        fill(used, mark.plain, f"reverse {mark.style}")
        fill(unused, mark.plain.lower(), str(mark.style))
    fill(capacity_bytes, ".", "dim")
    return Text.assemble("[", bar, "]")


def _table(rows: list[Row], marks: list[Text], earlier: Sample | None) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 1, 0, 0), expand=True)
    span = f"in {format_duration(time.time() - earlier['at'])}" if earlier else ""
    table.add_column(width=2, justify="right")
    table.add_column("GiB", ratio=1, no_wrap=True, overflow="crop")
    table.add_column(width=8)
    for heading in ("claimed", "used", span):
        table.add_column(heading, justify="right", width=9)
    table.add_column(ratio=1, no_wrap=True, overflow="crop")
    for row, mark, used in zip(rows, marks, tables.figures(rows), strict=True):
        change = _change(row, rows, earlier) if earlier else ""
        note = row.note.partition(" ")[2] if row.kind == "lease" else row.note
        cells = row.name, row.state, tables.gib(row.claimed_bytes), used, change, f" {note}"
        table.add_row(mark, *(Text(plain(cell)) for cell in cells))
    return table


def _key(rows: list[Row], marks: list[Text]) -> Text:
    """Draw the table as one line, with each tenant's use and claim."""
    key = Text(no_wrap=True, overflow="ellipsis")
    for row, mark, used in zip(rows, marks, tables.figures(rows), strict=True):
        claim = "" if row.claimed_bytes is None else f"/{tables.gib(row.claimed_bytes)}"
        key += Text.assemble(" ", mark, f" {tables.clip(row.name, 16)} {used}{claim} ")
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


def _list(title: str, items: list[tuple[Text, str]], most: int) -> Iterator[RenderableType]:
    count = f": {most} of {len(items)} shown; see gpuledger status" if len(items) > most else ""
    yield Text.assemble("\n", (title, "bold"), count if items else ": none")
    items = items[:most]
    grid = Table.grid(padding=(0, 0, 0, 1), pad_edge=True)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for head, sentence in items:
        grid.add_row(head, Text(plain(sentence)))
    if items:
        yield grid
