"""Puts a lease into words: its claim, its refusal and its verdict."""

from collections.abc import Mapping, Sequence

from gpuledger import sizing
from gpuledger.api import wording
from gpuledger.api.documents import Disturbance, LeaseState, Status, Tenant
from gpuledger.engines import Engine, Setting
from gpuledger.errors import MISCONFIGURED, NO_ROOM, Failure
from gpuledger.gpus.model import Device
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.options import AUTO
from gpuledger.units import GIB, format_duration, format_size

_SHRUNK = 0.95
_MOST_MOVERS = 5
_TENANTS = {
    "unattributed": "in use by no visible process",
    "overlap": "shared by two processes, so counted twice above",
    "reservation": "reservation",
    "waiter": "held by a waiter of a higher priority",
    "lease": "lease",
    "reserve": "set aside by the operator",
}


def introduction(asked: StartRequest, status: Status | None) -> list[str]:
    """What the user should hear before the wait: the claim, and any warnings."""
    if asked.placement.needs_no_gpu:
        return [f"no GPU is visible to {asked.name}, so it runs with no lease"]
    claim = [_claim(asked, asked.placement.devices)] if asked.placement.devices else []
    return [*filter(None, [asked.note]), *claim, *warnings(asked, status)]


def grant(asked: StartRequest, lease: LeaseState, budget_bytes: int) -> list[str]:
    lines = []
    if asked.options.gpus == AUTO:
        indices = ", ".join(str(device.index) for device in asked.placement.devices)
        lines.append(f"{asked.name} is placed on GPU {indices}")
    if budget_bytes != asked.wanted_bytes:
        lines.append(f"{asked.name} gets {format_size(budget_bytes)}")
    if lease["warning"] and not asked.sizing.varies:
        lines.append(f"warning: {lease['warning']}")
    return lines


def warnings(asked: StartRequest, status: Status | None) -> list[str]:
    placement = asked.placement
    uuids = {device.uuid for device in placement.devices}
    leased = any(uuids & set(lease["gpus"]) for lease in (status["leases"] if status else ()))
    shared = leased or any(room.capacity_bytes - room.free_bytes > GIB for room in placement.rooms)
    found = asked.engine.warnings(shared=shared, sized=asked.resizes)
    given_fraction = asked.engine.demand().fraction
    own_fraction = given_fraction or asked.engine.default_fraction()
    if asked.size_flag and not asked.resizes and own_fraction and placement.rooms:
        own_bytes = int(own_fraction * min(room.capacity_bytes for room in placement.rooms))
        if own_bytes > (asked.wanted_bytes or own_bytes):
            size = format_size(own_bytes)
            if not given_fraction:
                size = f"its default, {own_fraction:g} of the card ({size}) or more"
            fix = "lower its share" if asked.is_hidden else "use --memory to hold it to the claim"
            option = "--claim" if asked.options.claim is not None else asked.size_flag
            found.append(f"the command will take {size}, which is more than {option}: {fix}")
    if asked.uncorrectable:
        found.append(f"{asked.name} takes an ordinary turn, uncorrected: {asked.uncorrectable}")
    elif asked.options.overlap and not asked.engine.known:
        found.append(
            "if this command does not start vLLM or SGLang it cannot be corrected, and after a"
            " shared turn it is stopped and run a second time: in that case drop --overlap"
        )
    return [*filter(None, [placement.guess]), *(f"warning: {warning}" for warning in found)]


def refusal(
    lease: LeaseState, indices: Mapping[str, int], flag: str | None, engine: Engine | None = None
) -> Failure:
    """Describe a refusal: who holds the memory, and the largest size that would fit.

    `indices` numbers the GPUs by UUID. The size came from `flag`, else from the engine's command.
    """
    name, never = lease["name"], lease["reason_code"] == "never_fits"
    status, figures = MISCONFIGURED if never else NO_ROOM, lease["refusal"]
    if not figures:
        return Failure(status, f"{name} was refused: {_clause(lease['reason'])}")
    gpu, advice = f"GPU {indices[figures['gpu']]}", _advice(lease, flag, engine)
    room, needed = lease["rooms"][figures["gpu"]], format_size(figures["needed_bytes"])
    if others := [str(indices[uuid]) for uuid in lease.get("fits_on", ()) if uuid in indices]:
        advice += f". There is room on GPU {', '.join(others)}: see --gpus auto"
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


def ready(seconds: float, kv_cache_bytes: int | None, lease: LeaseState | None) -> list[str]:
    """`ready after 52 s. KV cache 2.82 GiB, as usual; nothing else moved`, and any movers."""
    said = []
    if kv_cache_bytes is not None:
        usual_bytes = lease["usual_kv_cache_bytes"] if lease else None
        said.append(_cache(kv_cache_bytes, usual_bytes))
    said.append(_verdict(lease) if lease else "no daemon has audited this start")
    sentence = "; ".join(said)
    first = f"ready after {format_duration(seconds)}. {sentence[0].upper()}{sentence[1:]}"
    return [first, *movers(lease)]


def size_hint(setting: Setting | None, advice: Sequence[str]) -> list[str]:
    """If the advice names a flag that the wrapper added, say which option sets that flag."""
    added = setting.args[:1] if setting else ()
    return [
        f"The wrapper sets {flag} from --memory or --min-memory, so change that option instead."
        for flag in added
        if any(flag in line for line in advice)
    ]


def movers(lease: LeaseState | None) -> list[str]:
    found = sorted(lease["disturbances"] if lease else (), key=lambda d: -abs(d["peak_bytes"]))
    lines = [f"  {_mover(disturbance)}" for disturbance in found[:_MOST_MOVERS]]
    if len(found) > _MOST_MOVERS:
        lines.append(f"  and {len(found) - _MOST_MOVERS} more: see gpuledger history")
    return lines


def is_shrunk(kv_cache_bytes: int | None, lease: LeaseState) -> bool:
    """Whether a disturbed start has left the engine a smaller cache."""
    if lease["verdict"] != "disturbed" or kv_cache_bytes is None:
        return False
    if lease["usual_kv_cache_bytes"]:
        return kv_cache_bytes < _SHRUNK * lease["usual_kv_cache_bytes"]
    # With no earlier start to compare: whatever the others took was charged to the cache.
    taken_bytes = sum(disturbance["bytes"] for disturbance in lease["disturbances"])
    return kv_cache_bytes < _SHRUNK * (kv_cache_bytes + taken_bytes)


def _claim(asked: StartRequest, devices: Sequence[Device]) -> str:
    size = "the rest" if asked.wanted_bytes is None else format_size(asked.wanted_bytes)
    if asked.floor_bytes is not None:
        size = f"between {format_size(asked.floor_bytes)} and {size}"
    indices = ", ".join(str(device.index) for device in devices)
    where = f"GPU {indices}" if len(devices) == 1 else f"each of GPUs {indices}"
    if asked.placement.pool:
        where = f"{'one' if len(devices) == 1 else f'each of {len(devices)}'} of the visible GPUs"
    return f"{asked.name} claims {size} on {where} ({asked.source})"


def _cache(kv_cache_bytes: int, usual_bytes: int | None) -> str:
    cache = f"KV cache {format_size(kv_cache_bytes, 2)}"
    if not usual_bytes:
        return cache
    change = kv_cache_bytes / usual_bytes - 1
    if abs(change) <= 1 - _SHRUNK:
        return f"{cache}, as usual"
    way = "less" if change < 0 else "more"
    return f"{cache}, {abs(change):.0%} {way} than the usual {format_size(usual_bytes, 2)}"


def _verdict(lease: LeaseState) -> str:
    if lease["verdict"] == "clean":
        return "nothing else moved"
    if lease["verdict"] == "corrected" and lease["corrected_bytes"]:
        largest_bytes = max(map(abs, lease["corrected_bytes"].values()))
        return f"its measurement was corrected by {format_size(largest_bytes, 2)}"
    if lease["verdict"] == "disturbed":
        return "the start was disturbed"
    return f"verdict {lease['verdict'] or 'unknown'}: {_clause(lease['audit'] or lease['reason'])}"


def _mover(moved: Disturbance) -> str:
    details = moved["lease"], moved["container"], moved.get("tenant")
    who = wording.party(moved["pid"], moved["name"], *details)
    return f"{who} {wording.movement(moved['bytes'], moved['peak_bytes'])}"


def _table(tenants: list[Tenant]) -> list[str]:
    rows = [(*_tenant(tenant), format_size(tenant["bytes"])) for tenant in tenants]
    width = max((len(name) for name, _, _ in rows), default=0)
    return [f"  {name:<{width}} {size:>10}  {kind}" for name, kind, size in rows]


def _tenant(tenant: Tenant) -> tuple[str, str]:
    if tenant["kind"] in ("lease", "reservation", "waiter"):
        return tenant["name"], _TENANTS[tenant["kind"]]
    largest = tenant.get("largest")  # only the row of unleased processes has one
    if largest is None:
        return tenant["kind"], _TENANTS.get(tenant["kind"], "")
    who = f"pid {largest['pid']} {largest['name']}"
    if tenant["count"] == 1:
        return "1 process", f"no lease ({who})"
    detail = f"largest: {who}, {format_size(largest['bytes'])}"
    return f"{tenant['count']} processes", f"no lease ({detail})"


def _advice(lease: LeaseState, flag: str | None, engine: Engine | None) -> str:
    """The largest size that fits, in the terms in which the user gave the size."""
    fits_bytes = min(room["suggested_bytes"] for room in lease["rooms"].values())
    tenths = fits_bytes * 10 // GIB
    if tenths <= 0:
        return "No size fits now: stop something, or wait for room with --wait"
    own_flag = engine.suggest(fits_bytes, sizing.gpus_of(lease)) if engine and not flag else None
    size = own_flag or f"{flag or '--memory'} {tenths / 10:g}GiB"
    return f"Largest that fits: {size}"


def _clause(sentence: str) -> str:
    """Turn one of the daemon's sentences into a clause that can follow a colon."""
    return sentence.rstrip(".")
