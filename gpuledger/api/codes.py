"""The values of the API's enumerated fields."""

import re
from enum import Enum

MAX_LABELS = 16
MAX_PRIORITY = 1000


class State(str, Enum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    DRAINING = "draining"
    ENDED = "ended"
    REFUSED = "refused"


class Code(str, Enum):
    """Why a lease is in its state."""

    WAITING_FOR_TURN = "waiting_for_turn"
    WAITING_FOR_DRAIN = "waiting_for_drain"
    WAITING_FOR_QUIET = "waiting_for_quiet"
    WAITING_FOR_ROOM = "waiting_for_room"
    WAITING_FOR_READING = "waiting_for_reading"
    GRANTED = "granted"
    READY = "ready"
    TURN_OVERDUE = "turn_overdue"
    TURN_RELEASED = "turn_released"
    RELEASED = "released"
    HOLDER_GONE = "holder_gone"
    TTL_EXPIRED = "ttl_expired"
    NO_ROOM = "no_room"
    NEVER_FITS = "never_fits"
    GPU_UNREADABLE = "gpu_unreadable"


REFUSALS = (Code.NO_ROOM, Code.NEVER_FITS, Code.GPU_UNREADABLE)


class PlacementPolicy(str, Enum):
    """Which GPUs the daemon prefers, where it chooses them."""

    SPREAD = "spread"
    PACK = "pack"


class Verdict(str, Enum):
    CLEAN = "clean"
    DISTURBED = "disturbed"
    CORRECTED = "corrected"
    UNKNOWN = "unknown"


class Outcome(str, Enum):
    """How a turn ended."""

    READY = "ready"
    FAILED = "failed"
    OVERDUE = "overdue"
    RELEASED = "released"


class ExitOutcome(str, Enum):
    """How a lease that had a turn came to end."""

    STOPPED = "stopped"
    FAILED = "failed"
    UNKNOWN = "unknown"


class FindingCode(str, Enum):
    START_DISTURBED = "start_disturbed"
    KV_CACHE_SHRUNK = "kv_cache_shrunk"
    START_RACED = "start_raced"
    ENGINE_FAILED = "engine_failed"
    OUTSIDE_CLAIM = "outside_claim"
    OVER_CLAIM = "over_claim"
    OVER_RESERVATION = "over_reservation"
    RESERVATION_NOT_MADE = "reservation_not_made"
    CLAIM_SQUEEZED = "claim_squeezed"
    UNLEASED_USE = "unleased_use"
    ORPHANED_MEMORY = "orphaned_memory"
    LOW_HEADROOM = "low_headroom"
    TURN_OVERDUE = "turn_overdue"
    GPU_UNREADABLE = "gpu_unreadable"
    STORE_FAILING = "store_failing"


class Severity(str, Enum):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"


def read_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9._:/@-]{1,128}", name):
        raise ValueError(f"{name!r} is not a name: use 1 to 128 letters, digits and . _ : / @ -")
    return name
