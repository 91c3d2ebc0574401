"""The ledger's timings, thresholds and bounds, in one place."""

from dataclasses import dataclass

from gpuledger.units import MIB

# A lease's own memory is partly in no process list: 10 MiB for each context, and up to 220 MiB of
# NVSwitch buffers. Within these bounds, a change in such memory is not taken for a stranger's.
UNLISTED_RISE_BYTES = 512 * MIB
UNLISTED_FALL_BYTES = 256 * MIB

FRESH_SECONDS = 0.1  # a grant or refusal needs a process list this new
SILENCE_SECONDS = 1.0  # a longer time with no reading at all rules out a clean verdict
STALE_SECONDS = 5.0

KEEP_FINISHED_SECONDS = 600
MAX_FINISHED = 1000
MAX_JOINED = 256
MAX_RESERVATIONS = 1024  # of operators, and for each user as many that are kept or handed
HANDED_SECONDS = 60


@dataclass(frozen=True)
class Rules:
    """The settings that a flag or a test may change."""

    reserve_bytes: int = 0
    turn_seconds: float = 1800  # cold compiles take 13 minutes
    adoption_seconds: float = 3  # a 0.1.0 wrapper polls a running lease every 2 s
    place_seconds: float = 120  # how long a slow turn may keep idle GPUs reserved for a waiter
    unleased_start_seconds: float = 300  # how long leases wait for a start that has no lease
    max_gap_seconds: float = 0.1  # a longer pause between looks rules out a clean verdict
    quiet_seconds: float = 1
    quiet_limit_seconds: float = 10
    drain_grace_seconds: float = 10
    drain_limit_seconds: float = 120
    ttl_seconds: float = 60
    unreadable_seconds: float = 60
    max_leases_per_user: int = 1024
    max_leases: int = 4096
