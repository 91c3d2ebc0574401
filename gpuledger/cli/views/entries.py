"""History entries in words, for `history` and `events`."""

from gpuledger.api.documents import Entry
from gpuledger.cli.views.tables import stamp
from gpuledger.units import format_duration, format_size

_OUTCOMES = {
    "ready": "was ready",
    "failed": "ended without being ready",
    "overdue": "ran out of time",
    "released": "gave up its turn",
}


def describe(entry: Entry, previous_turn: Entry | None = None) -> str:
    """`previous_turn` is the last turn before this entry, of a lease with the same name."""
    ended_at, story = entry["ended_at"], entry["message"]
    lasted = format_duration(max(0, (ended_at or 0) - entry["started_at"]))
    match entry["kind"]:
        case "turn":
            story = f"{_turn(entry, lasted, previous_turn)}. Verdict {entry['verdict']}: {story}"
        case "start":
            share = f", and its share was {claim}" if (claim := _claim(entry)) else ""
            story += f". It was watched for {lasted}{share}"
        case "exit" if claim := _claim(entry):
            story += f". Its claim was {claim}"
        case "finding":
            span = "still open" if ended_at is None else f"open for {lasted}"
            story = f"{entry['code']} ({entry['severity']}, {span}): {story}"
        case "summary" if ended_at:
            story = f"until {stamp(ended_at)}, {story}"
    if entry["count"] > 1:
        story += f" [{entry['count']} times; this is the last, at {stamp(entry['started_at'])}]"
    return story


def _turn(entry: Entry, lasted: str, previous: Entry | None) -> str:
    number, claim = entry["turn"] or 1, _claim(entry)
    ending = f"{_OUTCOMES.get(entry['outcome'] or '', entry['outcome'])} after {lasted}"
    if number == 1:
        cache = entry.get("kv_cache_bytes")
        with_cache = "" if cache is None else f" with {format_size(cache, 2)} of KV cache"
        return f"{entry['lease']} {ending}{with_cache}" + (f", claiming {claim}" if claim else "")
    change = f"claimed {claim}" if claim else "went on"
    if previous and entry["count"] == 1 and previous["turn"] == number - 1:
        before, after = (sum((x.get("claimed_bytes") or {}).values()) for x in (previous, entry))
        if claim and _claim(previous) not in (claim, None):
            verb = "raised" if after > before else "lowered"
            change = f"{verb} its claim from {_claim(previous)} to {claim}"
    return f"{entry['lease']} {change} in turn {number}, and {ending}"


def _claim(entry: Entry) -> str | None:
    """The claim on each GPU, said once if they are all the same."""
    sizes = [format_size(size) for size in (entry.get("claimed_bytes") or {}).values()]
    return " and ".join(sizes if len(set(sizes)) > 1 else sizes[:1]) or None
