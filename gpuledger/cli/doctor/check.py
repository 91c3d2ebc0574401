"""One line of the doctor's report."""

from enum import Enum
from typing import NamedTuple

LOSS = "turns and admission work, but use is estimated and verdicts are unknown"


class CheckStatus(str, Enum):
    OK = "ok"
    LIMITED = "limited"  # leases work, with less than the whole promise
    BROKEN = "broken"
    UNKNOWN = "unknown"


class Check(NamedTuple):
    name: str
    status: CheckStatus
    detail: str
    fix: str | None = None

    @classmethod
    def broken(cls, name: str, error: Exception) -> "Check":
        """From one of gpuledger's own errors, which read "what happened: what to do"."""
        detail, _, fix = str(error).partition(": ")
        return cls(name, CheckStatus.BROKEN, detail, fix or None)
