"""What the user asked of one run."""

import re
from typing import NamedTuple

from gpuledger.units import Size

AUTO = "auto"  # as --gpus or --memory
RESOURCE_CLAIM = "resource-claim"  # as --memory


class Options(NamedTuple):
    command: list[str]
    name: str | None
    memory: Size | None
    claim: Size | None
    min_memory: Size | None
    gpus: str | None
    wait_seconds: float
    retries: int
    restart_if_shrunk: bool
    exact: bool
    overlap: bool
    ready_url: str | None
    ready_port: int | None
    ready_log: re.Pattern[str] | None
    plateau_seconds: float
    socket: str | None
    connect_seconds: float
    require_daemon: bool
    labels: list[tuple[str, str]]
    dry_run: bool
    json: bool
    plans_memory: bool = False  # --memory auto
    reads_resource_claim: bool = False  # --memory resource-claim
    requests: int = 1
    priority: int = 0
    keep_room_seconds: float = 0
    placement: str = "spread"
