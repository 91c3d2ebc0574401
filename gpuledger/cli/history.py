"""`gpuledger history`: past turns, refusals and findings, and who held the memory meanwhile."""

import argparse
import re
import time
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial

from gpuledger.api.documents import Entry, History, Sample
from gpuledger.cli.arguments import Parser, checked, duration
from gpuledger.cli.views import tables
from gpuledger.client import Client
from gpuledger.units import format_duration, format_size, parse_duration

_MEMORY_POINTS = 16
_OUTCOMES = {
    "ready": "was ready",
    "failed": "ended without being ready",
    "overdue": "ran out of time",
    "released": "gave up its turn",
}


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "history",
        "Show past turns, refusals and findings. A TIME is local: 03:14 (the last time it was),"
        " '2026-09-08 03:14', or 2h for two hours ago.",
    )
    moment = checked(parse_moment)
    parser.add_argument("--gpu", help="an index or UUID; its memory over time is shown too")
    parser.add_argument("--lease", metavar="NAME")
    parser.add_argument("--kind", choices=("turn", "refusal", "finding"))
    parser.add_argument("--since", type=moment, metavar="TIME", help="default: 24h")
    parser.add_argument("--until", type=moment, metavar="TIME")
    parser.add_argument("--around", type=moment, metavar="TIME", help="also shows the memory")
    parser.add_argument("--window", type=duration, default=600, help="either side (default: 10m)")
    parser.add_argument("--limit", type=int, default=50, help="the newest entries (default: 50)")
    parser.add_socket()
    parser.add_json()
    args = parser.parse_args(argv)
    if args.around is not None:
        if args.since is not None or args.until is not None:
            parser.error("--around takes the place of --since and --until")
        args.since, args.until = args.around - args.window, args.around + args.window
    args.until = time.time() if args.until is None else args.until
    args.since = args.until - 86400 if args.since is None else args.since
    if args.since > args.until:
        parser.error("--since is later than --until")
    with tables.connected(args.socket) as client:
        _report(client, args, parser)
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


def _report(client: Client, args: argparse.Namespace, parser: Parser) -> None:
    labels = {gpu["uuid"]: gpu["label"] for gpu in client.status()["gpus"]}
    uuid = args.gpu
    # A whole UUID is not checked: its card may have been removed since.
    if uuid is not None and not re.fullmatch(r"(GPU|MIG)-[0-9a-f-]{36}", uuid):
        matches = [u for u, label in labels.items() if label == f"GPU {uuid}" or u.startswith(uuid)]
        if len(matches) != 1:
            parser.error(f"--gpu {uuid!r} is not one of {', '.join(labels.values())}")
        uuid = matches[0]
    ask = partial(
        client.history,
        since=max(0, args.since),
        until=max(0, args.until),
        gpu=uuid,
        limit=args.limit,
    )
    points = _MEMORY_POINTS if uuid or args.around is not None else 0
    history = ask(lease=args.lease, kind=args.kind, points=points)
    # A query by kind leaves out the summaries, though they may count entries of that kind.
    # A query by lease returns them whatever the name is, so "-" gets them and little else.
    others = ask(lease="-")["entries"] if args.kind else []
    summaries = [entry for entry in others if entry["kind"] == "summary"]
    if args.json:  # a script that gives --kind expects only that kind in `entries`
        tables.show_json({**history, "summaries": summaries} if args.kind else history)
    else:
        history["entries"] += summaries
        tables.show(_lines(history, labels, args.since, args.until))


def _lines(history: History, labels: dict[str, str], since: float, until: float) -> Iterator[str]:
    until = min(until, history["now"])
    yield f"From {_stamp(since)} to {_stamp(until)} {time.strftime('%Z')}"
    if history["truncated"]:
        yield "Older entries are left out: raise --limit, or narrow the time."
    yield ""
    for entry in sorted(history["entries"], key=lambda entry: entry["first_at"]):
        where = ", ".join(labels.get(uuid, uuid) for uuid in entry["gpus"]) or "node"
        yield from tables.wrapped(f"{_stamp(entry['first_at'])}  ", f"{where}: {_describe(entry)}")
    if not history["entries"]:
        yield "No turns, refusals or findings."
    for uuid, samples in history["memory"].items():
        yield from ("", f"Memory on {labels.get(uuid, uuid)}")
        yield from _memory(samples, since)


def _describe(entry: Entry) -> str:
    ended_at, story = entry["ended_at"], entry["message"]
    lasted = format_duration(max(0, (ended_at or 0) - entry["started_at"]))
    if entry["kind"] == "turn":
        story = f"{entry['lease']}{'' if entry['turn'] == 1 else ', in a later turn,'}"
        story += f" {_OUTCOMES.get(entry['outcome'] or '', entry['outcome'])} after {lasted}"
        if entry["turn"] == 1 and (cache := entry.get("kv_cache_bytes")) is not None:
            story += f" with {format_size(cache, 2)} of KV cache"
        story += f". Verdict {entry['verdict']}: {entry['message']}"
    elif entry["kind"] == "finding":
        span = "still open" if ended_at is None else f"open for {lasted}"
        story = f"{entry['code']} ({entry['severity']}, {span}): {story}"
    elif entry["kind"] == "summary" and ended_at:
        story = f"until {_stamp(ended_at)}, {story}"
    if entry["count"] > 1:
        story += f" [{entry['count']} times; this is the last, at {_stamp(entry['started_at'])}]"
    return story


def _memory(samples: list[Sample], since: float) -> Iterator[str]:
    """Yield a line for each sample that reads differently from the one before it."""
    previous = None
    for sample in samples:
        held = ", ".join(
            f"{t['name']} {'~' * t.get('estimated', False)}{format_size(t['bytes'])}"
            + (" (no lease)" if t["kind"] == "unleased" else "")
            for t in sample["tenants"]
        )
        sentence = "not known" if sample["used_bytes"] is None else held or "empty"
        if sentence != previous:
            yield from tables.wrapped(f"{_stamp(max(since, sample['at']))}  ", sentence)
        previous = sentence
    if not samples:
        yield "Nothing was recorded."


def _stamp(at: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(at))
