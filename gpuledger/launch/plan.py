"""What to ask the daemon for, and what to give the command once that is granted."""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuledger.client import Document
from gpuledger.correction.notes import FOLDER_VARIABLE, UNIFIED_UNCORRECTABLE
from gpuledger.engines import Engine, Setting
from gpuledger.gpus.model import GpuMemory
from gpuledger.launch.options import MISCONFIGURED, NO_ROOM, Failure, Options
from gpuledger.launch.placement import Placement
from gpuledger.sizing import least_claim_bytes
from gpuledger.units import GIB, Size, format_size

_EXPORTED = ("LEASE", "TOKEN", "GPUS", "BYTES", "FRACTION", "UNLEASED")
_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class Permit(NamedTuple):
    """The go-ahead. With no daemon it has no lease, and the figures are the wrapper's own."""

    socket: str
    lease: Document | None = None
    token: str | None = None
    joined: bool = False  # the lease is an outer wrapper's


class Launch(NamedTuple):
    argv: list[str]
    environ: dict[str, str]
    budget_bytes: int | None
    notes: list[str]


class Plan:
    def __init__(self, options: Options, placement: Placement) -> None:
        self.options, self.placement = options, placement
        self.engine: Engine = placement.command.engine
        self.name = options.name or _lease_name(self.engine.name() or self.engine.kind)
        self._free_fraction: float | None = None
        self.size_flag: str | None = None  # the option to lower if it does not fit
        given = options.claim if options.memory is None else options.memory
        if given is not None:
            self.size = given
            self.size_flag = "--claim" if options.memory is None else "--memory"
            self.source = f"{self.size_flag} {_spell(given)}"
        else:
            demand = self.engine.demand()
            self.size, self._free_fraction = Size(fraction=demand.fraction), demand.free_fraction
            self.source = demand.source or "no size given"
        if options.min_memory:
            self.size_flag = "--min-memory"
        # A floor makes the size vary, so the engine has to be told what it got.
        self.resizes = options.memory is not None or bool(options.min_memory and given is None)
        self.is_rest = self.size == Size() and self._free_fraction is None
        if self.engine.needs_size and self.is_rest:
            raise Failure(
                MISCONFIGURED,
                f"{self.name} loads models on demand, so its start does not show its size: give"
                " one, such as --memory 12GiB",
            )
        self.floor_bytes = self._floor_bytes()
        self.uncorrectable = self._uncorrectable() if options.exact else None
        self.is_exact = options.exact and not self.uncorrectable

    def wanted_bytes(self) -> int | None:
        """The size on the smallest GPU, as the GPUs last stood. None if that is not known."""
        rooms = self.placement.rooms
        if not rooms:
            return self.size.bytes
        if self._free_fraction is not None:
            return int(self._free_fraction * min(room.free_bytes for room in rooms))
        return self.size.on(min(room.capacity_bytes for room in rooms))

    def fields(self) -> Document:
        """The body of the request for a lease."""
        floor_bytes = self.floor_bytes
        if floor_bytes is not None:
            most_bytes = min(room.capacity_bytes for room in self.placement.rooms)
            most_bytes = self.wanted_bytes() or most_bytes
            floor_bytes = least_claim_bytes(floor_bytes, most_bytes, self.placement.headroom_bytes)
        cards = [(device.name, device.capacity_bytes) for device in self.placement.devices]
        compared = (self.placement.command.config_key, self.source, self.floor_bytes, cards)
        return {
            "name": self.name,
            "gpus": [device.uuid for device in self.placement.devices],
            "bytes": self.size.bytes,
            "fraction": self.size.fraction,
            "free_fraction": self._free_fraction,
            "min_bytes": floor_bytes,
            "wait_seconds": self.options.wait_seconds,
            "config_key": hashlib.sha256(ascii(compared).encode()).hexdigest()[:32],
            "labels": _kubernetes_labels(self.placement.environ) | dict(self.options.labels),
            "exact": self.is_exact,
            "overlap": self.is_exact and self.options.overlap,
        }

    def launch(self, grant: Permit) -> Launch:
        """The command as it is to be started."""
        budget_bytes, rooms = self._budget(grant)
        setting, note = self._setting(budget_bytes, rooms) if self.resizes else (None, None)
        argv, variables = self.placement.command.launch(setting)
        environ = self.placement.environ | variables
        for name in (*(f"GPULEDGER_{name}" for name in _EXPORTED), "NOTIFY_SOCKET"):
            environ.pop(name, None)
        if not grant.joined:
            environ.pop(FOLDER_VARIABLE, None)
        environ |= self._exports(grant, budget_bytes, rooms)
        if not (os.isatty(1) and os.isatty(2)):
            # Python holds back what it prints to a pipe, and the wrapper is waiting to read it.
            environ.setdefault("PYTHONUNBUFFERED", "1")
        return Launch(argv, environ, budget_bytes, [note] if note else [])

    def _exports(
        self, grant: Permit, budget_bytes: int | None, rooms: Sequence[GpuMemory]
    ) -> dict[str, str]:
        fraction = self.size.fraction if budget_bytes == self.wanted_bytes() else None
        if fraction is None and budget_bytes is not None and rooms:
            fraction = budget_bytes * 10**5 // max(room.capacity_bytes for room in rooms) / 10**5
        outer_id = self.placement.environ.get("GPULEDGER_LEASE") if grant.joined else None
        lease_id = grant.lease["id"] if grant.lease else outer_id
        exports = {
            "GPULEDGER_SOCKET": grant.socket,
            "GPULEDGER_LEASE": lease_id,
            "GPULEDGER_TOKEN": grant.token,
            "GPULEDGER_GPUS": ",".join(device.uuid for device in self.placement.devices) or None,
            "GPULEDGER_BYTES": budget_bytes,
            "GPULEDGER_FRACTION": fraction,
            "GPULEDGER_UNLEASED": None if lease_id else 1,  # so that nothing inside asks for one
        }
        return {name: str(value) for name, value in exports.items() if value is not None}

    def _budget(self, grant: Permit) -> tuple[int | None, Sequence[GpuMemory]]:
        """What the engine may use on each GPU, and the GPUs as they stood at the grant."""
        rooms, budget_bytes = self.placement.rooms, self.wanted_bytes()
        if grant.lease and not grant.joined:
            at_grant = [grant.lease["rooms"][uuid] for uuid in grant.lease["gpus"]]
            rooms = [GpuMemory(room["capacity_bytes"], room["free_bytes"]) for room in at_grant]
            budget_bytes = min(grant.lease["claimed_bytes"].values())
            roomy_bytes = min(room["suggested_bytes"] for room in at_grant)
        elif rooms:
            roomy_bytes = min(room.free_bytes for room in rooms) - self.placement.headroom_bytes
            if grant.lease and budget_bytes is None:
                budget_bytes = min(grant.lease["claimed_bytes"].values())
        else:
            return budget_bytes, rooms
        if self.is_rest or self.floor_bytes is not None:
            budget_bytes = max(min(budget_bytes or roomy_bytes, roomy_bytes), self.floor_bytes or 0)
        return budget_bytes, rooms

    def _setting(
        self, budget_bytes: int | None, rooms: Sequence[GpuMemory]
    ) -> tuple[Setting | None, str]:
        if rooms and budget_bytes is not None:
            setting = self.engine.setting(budget_bytes, rooms)
        else:
            setting = self._setting_for_any_card()
        if setting and self.placement.command.accepts(setting):
            return setting, f"adding {setting}"
        if not rooms:
            return None, "WARNING: the size cannot be applied, so the command runs as it stands"
        if self.engine.suggest(rooms[0].capacity_bytes, rooms) and not setting:
            # Left alone, the engine would take its default: nearly the whole card.
            raise Failure(
                MISCONFIGURED if budget_bytes == self.wanted_bytes() else NO_ROOM,
                f"{format_size(budget_bytes or 0)} is too little for {self.engine.kind} to start"
                " in: give it more, with --memory or --min-memory",
            )
        return None, (
            "claim only: the command is left as it is. It can read its size from GPULEDGER_BYTES"
            " or GPULEDGER_FRACTION"
        )

    def _setting_for_any_card(self) -> Setting | None:
        """With no figures for the card, only a share of its capacity can be passed on."""
        if not self.engine.takes_share or self.size.fraction is None:
            return None
        room = GpuMemory(1000 * GIB, 1000 * GIB)
        return self.engine.setting(self.size.on(room.capacity_bytes) or 0, [room])

    def _uncorrectable(self) -> str | None:
        if any(room.unified for room in self.placement.rooms):
            return UNIFIED_UNCORRECTABLE
        for name in ("PYTHONPATH", "VLLM_PLUGINS", "SGLANG_PLUGINS"):
            if not self.placement.command.passes_on(name):
                return f"the command resets {name}, which would drop the plugin: set it outside"
        return self.engine.uncorrectable()

    def _floor_bytes(self) -> int | None:
        if self.options.min_memory is None or not self.placement.rooms:
            return None
        capacity_bytes = min(room.capacity_bytes for room in self.placement.rooms)
        floor_bytes = self.options.min_memory.on(capacity_bytes) or 0
        most_bytes = self.size.on(capacity_bytes)
        most_bytes = capacity_bytes if most_bytes is None else most_bytes
        if floor_bytes > most_bytes:
            raise Failure(
                MISCONFIGURED,
                f"--min-memory comes to {format_size(floor_bytes)}, and the most that"
                f" {self.name} can get is {format_size(most_bytes)} ({self.source}): lower it",
            )
        return floor_bytes


def _spell(size: Size) -> str:
    if size.bytes is not None:
        return f"{size.bytes / GIB:g}GiB"
    return "rest" if size.fraction is None else f"{size.fraction:g}"


def _lease_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._:/@-]", "-", text)[-128:]


def _kubernetes_labels(environ: Mapping[str, str]) -> dict[str, str]:
    labels = {"pod": environ.get("POD_NAME"), "namespace": environ.get("POD_NAMESPACE")}
    if "KUBERNETES_SERVICE_HOST" in environ:
        labels["pod"] = labels["pod"] or os.uname().nodename
        with contextlib.suppress(OSError), open(_NAMESPACE_FILE) as file:
            labels["namespace"] = labels["namespace"] or file.read().strip()
    return {key: value for key, value in labels.items() if value}
