"""What an engine inside a script claims: its own GPUs, size and name, unless options fixed them."""

from collections.abc import Callable, Mapping
from functools import partial

from gpuledger.api.documents import Status
from gpuledger.engines import read_command
from gpuledger.gpus.nvidia.discovery import LocalGpus
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.following.lease_use import uses_lease
from gpuledger.launch.following.scanner import EngineProcess
from gpuledger.launch.placement import place
from gpuledger.linux import proc
from gpuledger.units import Size, format_size


class EngineTerms:
    """`script` is the command's own request, and `budget_bytes` what it was told that it has."""

    def __init__(
        self, script: StartRequest, budget_bytes: int | None, local: Callable[[], LocalGpus]
    ) -> None:
        self._script, self._budget_bytes, self._local = script, budget_bytes, local
        self.fixes_size = script.size_flag is not None
        options = script.options
        self.fixes_readiness = bool(options.ready_url or options.ready_port or options.ready_log)
        self.is_exact = script.is_exact

    def script_uses_lease(self, process: EngineProcess) -> bool:
        script = self._script
        return uses_lease(script.options.command, script.placement.environ, process.id.pid)

    def environ(self, process: EngineProcess) -> Mapping[str, str]:
        """Another user's is hidden, and the command's is then the best guess."""
        return proc.environment(process.id.pid) or self._script.placement.environ

    def request(
        self,
        process: EngineProcess,
        environ: Mapping[str, str],
        status: Status | None,
        *,
        is_main: bool = True,
        is_first: bool = False,
    ) -> StartRequest:
        """Options apply only to the wrapper's own lease, and `--ready-*` only to its first turn."""
        script = self._script
        options = script.options._replace(
            command=process.argv, gpus=None, exact=False, overlap=False
        )
        if options.keep_room_seconds:  # only this name is known when the command is next admitted
            options = options._replace(name=script.name)
        if not is_first:
            options = options._replace(ready_url=None, ready_port=None, ready_log=None)
        if not is_main:
            options = options._replace(name=None, memory=None, claim=None, min_memory=None)
        elif script.resizes and script.sizing.varies and self._budget_bytes:
            # The script may have passed GPULEDGER_BYTES on to the engine.
            options = options._replace(memory=Size(self._budget_bytes), min_memory=None)
        read = partial(read_command, process.argv, folder=f"/proc/{process.id.pid}/cwd")
        placement = place(options, environ, self._local(), status, read)
        given = script.placement
        if script.options.gpus and placement.devices:
            is_within = set(placement.devices) <= set(given.devices)
            outside = "warning: the script overrides --gpus, so the claim is on the wrong GPU"
            placement = placement._replace(guess=None if is_within else outside)
            if is_main and (self.fixes_size or not is_within):
                placement = placement._replace(devices=given.devices, rooms=given.rooms)
        return StartRequest(options, placement, is_hidden=True)

    def unreached(self, asked: StartRequest) -> list[str]:
        """Say that `--memory` has had no effect on this engine, and what would give it one."""
        engine, rooms, budget_bytes = asked.engine, asked.placement.rooms, self._budget_bytes
        if not (self._script.resizes and rooms and budget_bytes):
            return []
        share = budget_bytes / max(room.capacity_bytes for room in rooms)
        if abs((engine.demand().fraction or -1) - share) < 0.001:
            return []
        fix = f"put `gpuledger run {self._script.size_flag} SIZE --` in front of it in the script"
        if not (setting := engine.setting(budget_bytes, rooms)):
            fix = engine.unlimited_because() or fix
        elif engine.takes_share:
            fix = f"give it {setting.args[0]} $GPULEDGER_FRACTION, or {fix}"
        size = f"{self._script.size_flag} only claims {format_size(budget_bytes)}"
        return [f"warning: {size}, as it cannot reach {engine.kind} inside the command: {fix}"]
