"""Puts a lease into words: its claim, its wait, its refusal and its verdict."""

from collections.abc import Mapping, Sequence

from gpuledger.client import Document
from gpuledger.engines import Engine
from gpuledger.gpus.model import Device, GpuMemory
from gpuledger.launch.options import MISCONFIGURED, NO_ROOM, Failure
from gpuledger.launch.plan import Plan
from gpuledger.units import GIB, MIB, format_duration, format_size

_SHRUNK = 0.95
_MOVED_BYTES = 64 * MIB
_MOST_MOVERS = 5
_TENANTS = {
    "unattributed": "in use by no visible process",
    "overlap": "shared by two processes, so counted twice above",
    "reserve": "set aside by the operator",
}


def gpus(devices: Sequence[Device]) -> str:
    """`GPU 0`, or `each of GPUs 0, 1`."""
    indices = ", ".join(str(device.index) for device in devices)
    return f"GPU {indices}" if len(devices) == 1 else f"each of GPUs {indices}"


def claim(plan: Plan) -> str:
    wanted_bytes = plan.wanted_bytes()
    size = "the rest" if wanted_bytes is None else format_size(wanted_bytes)
    if plan.floor_bytes is not None:
        size = f"between {format_size(plan.floor_bytes)} and {size}"
    return f"{plan.name} claims {size} on {gpus(plan.placement.devices)} ({plan.source})"


def warnings(plan: Plan, status: Document | None) -> list[str]:
    """What the user should hear before the start."""
    placement = plan.placement
    uuids = {device.uuid for device in placement.devices}
    leased = any(uuids & set(lease["gpus"]) for lease in (status["leases"] if status else ()))
    shared = leased or any(room.capacity_bytes - room.free_bytes > GIB for room in placement.rooms)
    found = plan.engine.warnings(shared=shared, sized=plan.resizes)
    given_fraction = plan.engine.demand().fraction
    own_fraction = given_fraction or plan.engine.default_fraction()
    if plan.options.claim is not None and own_fraction and placement.rooms:
        own_bytes = int(own_fraction * min(room.capacity_bytes for room in placement.rooms))
        if own_bytes > (plan.wanted_bytes() or own_bytes):
            size = format_size(own_bytes)
            if not given_fraction:
                size = f"its default, {own_fraction:g} of the card ({size}) or more"
            found.append(
                f"the command will take {size}, which is more than --claim:"
                " use --memory to hold it to the claim"
            )
    if plan.uncorrectable:
        found.append(f"{plan.name} takes an ordinary turn, uncorrected: {plan.uncorrectable}")
    elif plan.options.overlap and not plan.engine.known:
        found.append(
            "if this command does not start vLLM or SGLang it cannot be corrected, and after a"
            " shared turn it is stopped and run a second time: in that case drop --overlap"
        )
    return [*filter(None, [placement.guess]), *(f"warning: {warning}" for warning in found)]


def waiting(lease: Document) -> str:
    blocker = lease["blocked_by"]
    if not blocker or blocker["state"] != "starting" or blocker["turn_seconds"] is None:
        return _clause(lease["reason"])
    times = f"{format_duration(blocker['turn_seconds'])} so far"
    if blocker["usual_seconds"] is not None:
        times += f", usually {format_duration(blocker['usual_seconds'])}"
    return f"{_clause(lease['reason'])} ({times})"


def refusal(
    lease: Document, indices: Mapping[str, int], flag: str | None, engine: Engine | None = None
) -> Failure:
    """The sum that did not come out, and the largest size that would.

    `indices` numbers the GPUs by UUID. The size came from `flag`, else from the engine's command.
    """
    name, never = lease["name"], lease["reason_code"] == "never_fits"
    status, figures = MISCONFIGURED if never else NO_ROOM, lease["refusal"]
    if not figures:
        return Failure(status, f"{name} was refused: {_clause(lease['reason'])}")
    gpu, advice = f"GPU {indices[figures['gpu']]}", _advice(lease, flag, engine)
    room, needed = lease["rooms"][figures["gpu"]], format_size(figures["needed_bytes"])
    if flag == "--min-memory":
        needed += " (--min-memory, with headroom)"
    if never:
        reserved = sum(t["bytes"] for t in figures["tenants"] if t["kind"] == "reserve")
        most = format_size(room["capacity_bytes"] - reserved)
        first = f"{name} can never fit on {gpu}: it needs {needed} and the most is {most}"
        return Failure(status, first, advice)
    available = format_size(max(0, room["available_bytes"]))
    return Failure(
        status,
        f"no room for {name} on {gpu}: it needs {needed} and {available} is available",
        *_table([tenant for tenant in figures["tenants"] if tenant["bytes"]]),
        f"Nothing is starting or draining. {advice}",
    )


def ready(seconds: float, kv_cache_bytes: int | None, lease: Document | None) -> list[str]:
    """`ready after 52 s. KV cache 2.82 GiB, as usual; nothing else moved`, and any movers."""
    said = []
    if kv_cache_bytes is not None:
        usual_bytes = lease["usual_kv_cache_bytes"] if lease else None
        said.append(
            f"KV cache {format_size(kv_cache_bytes, 2)}{_usual(kv_cache_bytes, usual_bytes)}"
        )
    said.append(_verdict(lease) if lease else "no daemon has audited this start")
    sentence = "; ".join(said)
    first = f"ready after {format_duration(seconds)}. {sentence[0].upper()}{sentence[1:]}"
    return [first, *movers(lease)]


def movers(lease: Document | None) -> list[str]:
    found = sorted(lease["disturbances"] if lease else (), key=lambda d: -abs(d["peak_bytes"]))
    lines = [f"  {_mover(disturbance)}" for disturbance in found[:_MOST_MOVERS]]
    if len(found) > _MOST_MOVERS:
        lines.append(f"  and {len(found) - _MOST_MOVERS} more: see gpuledger history")
    return lines


def is_shrunk(kv_cache_bytes: int | None, lease: Document) -> bool:
    """Whether a disturbed start has left the engine a smaller cache."""
    if lease["verdict"] != "disturbed" or kv_cache_bytes is None:
        return False
    if lease["usual_kv_cache_bytes"]:
        return bool(kv_cache_bytes < _SHRUNK * lease["usual_kv_cache_bytes"])
    # With no earlier start to compare: whatever the others took was charged to the cache.
    taken_bytes = sum(disturbance["bytes"] for disturbance in lease["disturbances"])
    return bool(kv_cache_bytes < _SHRUNK * (kv_cache_bytes + taken_bytes))


def _usual(kv_cache_bytes: int, usual_bytes: int | None) -> str:
    if not usual_bytes:
        return ""
    change = kv_cache_bytes / usual_bytes - 1
    if abs(change) <= 1 - _SHRUNK:
        return ", as usual"
    way = "less" if change < 0 else "more"
    return f", {abs(change):.0%} {way} than the usual {format_size(usual_bytes, 2)}"


def _verdict(lease: Document) -> str:
    if lease["verdict"] == "clean":
        return "nothing else moved"
    if lease["verdict"] == "corrected":
        largest_bytes = max(map(abs, lease["corrected_bytes"].values()))
        return f"its measurement was corrected by {format_size(largest_bytes, 2)}"
    if lease["verdict"] == "disturbed":
        return "the start was disturbed"
    return f"verdict {lease['verdict'] or 'unknown'}: {_clause(lease['audit'] or lease['reason'])}"


def _mover(disturbance: Document) -> str:
    who = "something with no visible process"
    if disturbance["pid"] is not None:
        who = f"pid {disturbance['pid']} {disturbance['name']}"
    places = [f"lease {disturbance['lease']}" if disturbance["lease"] else None]
    if where := ", ".join(filter(None, [*places, disturbance["container"]])):
        who += f" ({where})"
    net_bytes, peak_bytes = disturbance["bytes"], disturbance["peak_bytes"]
    if abs(net_bytes) < _MOVED_BYTES <= abs(peak_bytes - net_bytes):
        back = "gave it back" if peak_bytes > 0 else "took it again"
        return f"{who} {_change(peak_bytes)} and {back}"
    if abs(peak_bytes - net_bytes) < _MOVED_BYTES:
        return f"{who} {_change(net_bytes)}"
    return f"{who} {_change(net_bytes)} (at its peak it {_change(peak_bytes)})"


def _change(size_bytes: int) -> str:
    return f"{'took' if size_bytes > 0 else 'freed'} {format_size(abs(size_bytes))}"


def _table(tenants: list[Document]) -> list[str]:
    rows = [(*_tenant(tenant), format_size(tenant["bytes"])) for tenant in tenants]
    width = max((len(name) for name, _, _ in rows), default=0)
    return [f"  {name:<{width}} {size:>10}  {kind}" for name, kind, size in rows]


def _tenant(tenant: Document) -> tuple[str, str]:
    if tenant["kind"] == "lease":
        return tenant["name"], "lease"
    if tenant["kind"] != "unleased":
        return tenant["kind"], _TENANTS.get(tenant["kind"], "")
    largest = tenant["largest"]
    who = f"pid {largest['pid']} {largest['name']}"
    if tenant["count"] == 1:
        return "1 process", f"no lease ({who})"
    detail = f"largest: {who}, {format_size(largest['bytes'])}"
    return f"{tenant['count']} processes", f"no lease ({detail})"


def _advice(lease: Document, flag: str | None, engine: Engine | None) -> str:
    """The largest size that fits, in the terms in which the user gave the size."""
    rooms = [
        GpuMemory(room["capacity_bytes"], room["free_bytes"]) for room in lease["rooms"].values()
    ]
    fits_bytes = min(room["suggested_bytes"] for room in lease["rooms"].values())
    tenths = fits_bytes * 10 // GIB
    if tenths <= 0:
        return "No size fits now: stop something, or wait for room with --wait"
    own_flag = engine.suggest(fits_bytes, rooms) if engine and not flag else None
    size = own_flag or f"{flag or '--memory'} {tenths / 10:g}GiB"
    return f"Largest that fits: {size}"


def _clause(sentence: str) -> str:
    """One of the daemon's sentences, to stand after a colon."""
    return sentence.rstrip(".")
