"""One line of the doctor's report."""

from typing import Final, Literal, NamedTuple

OK: Final = "ok"
LIMITED: Final = "limited"  # leases work, but some guarantee is lost
BROKEN: Final = "broken"
UNKNOWN: Final = "unknown"

# What is lost without per-process figures.
LOSS = "turns and admission work, but use is estimated and verdicts are unknown"
HOST_PIDS_FIX = "give the daemon `--pid=host` (Docker), `pid: host` (Compose) or `hostPID: true`"


class Check(NamedTuple):
    name: str
    status: Literal["ok", "limited", "broken", "unknown"]
    detail: str
    fix: str | None = None

    @classmethod
    def broken(cls, name: str, error: Exception) -> "Check":
        """Convert one of gpuledger's own errors, which read "what happened: what to do"."""
        detail, _, fix = str(error).partition(": ")
        return cls(name, BROKEN, detail, fix or None)
