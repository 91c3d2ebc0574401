"""`gpuledger history`: what has happened, and who held the memory meanwhile."""

import argparse
import re
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial

from gpuledger.api.codes import FindingCode
from gpuledger.api.documents import Entry, History, Sample, Status, TenantUse
from gpuledger.cli.arguments import Parser, checked, duration
from gpuledger.cli.views import entries, filters, tables
from gpuledger.cli.views.tables import stamp
from gpuledger.client import Client
from gpuledger.errors import MISCONFIGURED, Failure
from gpuledger.units import format_size, parse_duration

_MEMORY_POINTS = 16
_MOST_ENTRIES = 1000  # that the daemon gives


def make_parser() -> Parser:
    parser = Parser(
        "history",
        "Show past turns, starts with no lease, exits, refusals and findings. A TIME is local:"
        " 03:14 (the last time it was), '2026-09-08 03:14', or 2h for two hours ago.",
        example="--gpu 0 --around 03:14",
    )
    moment = checked(parse_moment)
    parser.add_argument("name", nargs="?", metavar="NAME", help="a lease, or an engine with none")
    parser.add_argument("--gpu", help="an index or UUID; its memory over time is shown too")
    parser.add_argument("--lease", metavar="NAME", help="the same as NAME")
    parser.add_argument("--kind", choices=("turn", "start", "exit", "refusal", "finding"))
    parser.add_argument("--since", type=moment, metavar="TIME", help="default: 24h")
    parser.add_argument("--until", type=moment, metavar="TIME")
    parser.add_argument("--around", type=moment, metavar="TIME", help="also shows the memory")
    parser.add_argument("--window", type=duration, default=600, help="either side (default: 10m)")
    parser.add_argument("--limit", type=int, default=50, help="the newest entries (default: 50)")
    parser.add_socket()
    parser.add_json()
    return parser


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.name and args.lease:
        parser.error("give the name once, with or without --lease")
    args.name = args.name or args.lease
    if args.around is not None:
        if args.since is not None or args.until is not None:
            parser.error("--around takes the place of --since and --until")
        args.since, args.until = args.around - args.window, args.around + args.window
    args.until = time.time() if args.until is None else args.until
    args.since = args.until - 86400 if args.since is None else args.since
    if args.since > args.until:
        parser.error("--since is later than --until")
    with tables.connected(args.socket) as client:
        _report(client, args)
    return 0


def parse_moment(text: str) -> float:
    """Return the Unix time of `03:14` (its last occurrence), an ISO date, or `2h` (ago)."""
    now = datetime.now()
    try:
        if re.fullmatch(r"[0-9]{1,2}(:[0-9]{2}){1,2}", text):
            hour, minute, second = (*map(int, text.split(":")), 0)[:3]
            today = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
            return (today - timedelta(days=today > now)).timestamp()
        if text[-1:].isalpha() and "-" not in text:
            return time.time() - parse_duration(text, most_seconds=3650 * 86400)
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text)).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a time: write 03:14, '2026-09-08 03:14' or 2h") from None


def _report(client: Client, args: argparse.Namespace) -> None:
    status = client.status()
    if args.kind in ("start", "exit") and not tables.watches_tenants(status):
        raise Failure(MISCONFIGURED, f"this daemon is too old to record {args.kind}s: upgrade it")
    uuid = args.gpu and _uuid(status, args.gpu)
    span = {"since": max(0, args.since), "until": max(0, args.until)}
    ask = partial(client.history, **span, gpu=uuid, limit=args.limit)
    points = _MEMORY_POINTS if uuid or args.around is not None else 0
    history = ask(lease=args.name, kind=args.kind, points=points)
    if args.name and tables.watches_tenants(status):
        _add_unleased(history, ask, args)
    # A query by kind leaves out the summaries, though they may count entries of that kind.
    # A query by lease returns them whatever the name is, so "-" gets them and little else.
    others = ask(lease="-")["entries"] if args.kind else []
    summaries = [entry for entry in others if entry["kind"] == "summary"]
    if args.json:  # a script that gives --kind expects only that kind in `entries`
        tables.show_json({**history, "summaries": summaries} if args.kind else history)
    else:
        history["entries"] += summaries
        tables.show(_lines(history, status, args.since, args.until))


def _uuid(status: Status, text: str) -> str:
    if re.fullmatch(r"(GPU|MIG)-[0-9a-f-]{36}", text):  # not checked: it may have been removed
        return text
    found = filters.matching_gpus(status, text)
    if len(found) != 1:
        raise filters.unknown_gpu(text, [status])
    return found[0]["uuid"]


def _add_unleased(history: History, ask: Callable[..., History], args: argparse.Namespace) -> None:
    """Add the starts and races of an engine with no lease, which a query by lease leaves out."""
    found = history["entries"]
    for kind in ("start", "finding"):
        if args.kind in (None, kind):
            more = ask(kind=kind, limit=_MOST_ENTRIES)
            found += [x for x in more["entries"] if _is_about(x, args.name) and x not in found]
            history["truncated"] |= more["truncated"]
    found.sort(key=lambda entry: -(entry["ended_at"] or float("inf")))
    history["truncated"] |= len(found) > args.limit
    del found[args.limit :]


def _is_about(entry: Entry, name: str) -> bool:
    is_race = entry.get("code") == FindingCode.START_RACED
    return entry.get("tenant") == name or (is_race and entry["message"].startswith(f"{name} "))


def _lines(history: History, status: Status, since: float, until: float) -> Iterator[str]:
    until = min(until, history["now"])
    yield f"From {stamp(since)} to {stamp(until)} {time.strftime('%Z')}"
    if history["truncated"]:
        yield "Older entries are left out: raise --limit, or narrow the time."
    yield ""
    last_turns: dict[tuple[str | None, str], Entry] = {}
    for entry in sorted(history["entries"], key=lambda entry: entry["first_at"]):
        where = tables.labels(status, entry["gpus"]) or "node"
        story = entries.describe(entry, last_turns.get((entry["lease"], where)))
        head = f"{stamp(entry['first_at'])}  {entry['kind']:<8}"
        yield from tables.wrapped(head, f"{where}: {story}")
        if entry["kind"] == "turn":
            last_turns[entry["lease"], where] = entry
    if not history["entries"]:
        yield "No turns, starts, exits, refusals or findings."
    for uuid, samples in history["memory"].items():
        yield from ("", f"Memory on {tables.labels(status, [uuid])}")
        yield from _memory(samples, since)


def _memory(samples: list[Sample], since: float) -> Iterator[str]:
    """Yield a line for each sample that reads differently from the one before it."""
    previous = None
    for sample in samples:
        held = ", ".join(map(_holding, sample["tenants"]))
        sentence = "not known" if sample["used_bytes"] is None else held or "empty"
        if sentence != previous:
            yield from tables.wrapped(f"{stamp(max(since, sample['at']))}  ", sentence)
        previous = sentence
    if not samples:
        yield "Nothing was recorded."


def _holding(tenant: TenantUse) -> str:
    used = f"{tenant['name']} {'~' * tenant.get('estimated', False)}{format_size(tenant['bytes'])}"
    if tenant["kind"] == "unleased":
        return f"{used} (no lease)"
    how = "reserved" if tenant["kind"] == "reservation" else "claimed"
    claimed = tenant.get("claimed_bytes")
    return f"{used} ({format_size(claimed)} {how})" if claimed else used
