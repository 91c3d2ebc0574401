"""What the wrapper's lease was last taken for, and so whether it has room for the next engine."""

from dataclasses import dataclass

from gpuledger.api.documents import LeaseState
from gpuledger.client.waiting import OVER
from gpuledger.launch.demand import StartRequest


@dataclass
class Tenancy:
    asked: StartRequest | None = None  # None while the lease is still the command's own
    has_served: bool = False  # the engine that asked became ready
    own_turn: int = 1  # the number of the latest turn that the wrapper took

    def is_for(self, asked: StartRequest) -> bool:
        """Whether the lease's usual cache is that of an engine with these settings."""
        return not self.asked or _settings(self.asked) == _settings(asked)

    def has_room_for(self, asked: StartRequest, lease: LeaseState) -> bool:
        """The claim must be a size that an option gave, or that of an engine that restarts."""
        claims = lease["claimed_bytes"]
        if lease["state"] in OVER or lease.get("full_bytes", claims) != claims:  # lowered, to sleep
            return False
        if asked.size_flag and not asked.sizing.is_rest:
            least_bytes = asked.floor_bytes or asked.wanted_bytes
            if least_bytes and min(claims.values()) >= least_bytes:
                return True
        is_same = self.asked and self.asked.terms == asked.terms and self.is_for(asked)
        return bool(is_same and self.has_served)


def _settings(asked: StartRequest) -> object:
    return asked.placement.command.config_key
