"""What the wrapper asks the daemon for, from its options and the command's own flags."""

import contextlib
import os
from collections.abc import Mapping, Sequence

from gpuledger.api.codes import MAX_LABELS
from gpuledger.client.ticket import LeaseFields, config_key
from gpuledger.correction.notes import UNIFIED_UNCORRECTABLE
from gpuledger.engines import ContainerCommand, Engine
from gpuledger.errors import MISCONFIGURED, Failure
from gpuledger.launch.options import Options
from gpuledger.launch.placement import Placement
from gpuledger.sizing import Sizing
from gpuledger.units import GIB, Size, format_size

_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class StartRequest:
    """What one command needs, on its GPUs as they were last read."""

    def __init__(
        self, options: Options, placement: Placement, *, is_hidden: bool = False, note: str = ""
    ) -> None:
        self.note = note  # on where its size came from
        self.is_hidden = is_hidden  # it is an engine that a script has started, and takes no flag
        self.options, self.placement = options, placement
        self.engine: Engine = placement.command.engine
        self.name = options.name or self.engine.name() or self.engine.kind
        self.size_flag: str | None = None  # the option to lower if it does not fit
        given = options.claim if options.memory is None else options.memory
        if given is not None:
            self.sizing = Sizing(given, options.min_memory)
            self.size_flag = "--claim" if options.memory is None else "--memory"
            self.source = f"{self.size_flag} {_spell(given)}"
            self.source += ", from its ResourceClaim" * options.reads_resource_claim
        else:
            own = self.engine.demand()
            self.sizing = Sizing(Size(fraction=own.fraction), options.min_memory, own.free_fraction)
            self.source = own.source or "no size given"
        if options.min_memory:
            self.size_flag = "--min-memory"
        # A floor makes the size vary, so the engine has to be told what it got.
        is_sized = options.memory is not None or bool(options.min_memory and given is None)
        self.resizes = is_sized and not is_hidden
        self.wanted_bytes = self.sizing.wanted_bytes(placement.rooms)
        self.floor_bytes = self.sizing.floor_bytes(placement.rooms)
        if self.engine.needs_size and self.sizing.is_rest and not placement.needs_no_gpu:
            raise Failure(
                MISCONFIGURED,
                f"{self.name} loads models on demand, so its start does not show its size: give"
                " one, such as --memory 12GiB",
            )
        if problem := self.sizing.floor_problem(placement.rooms):
            raise Failure(MISCONFIGURED, f"--min-memory {problem} ({self.source}): lower it")
        # Under --gpus auto: the candidates on which its size reaches its floor.
        self.pool = [entry for entry in placement.pool if not self.sizing.floor_problem(entry[1:])]
        self.uncorrectable = self._uncorrectable() if options.exact else None
        self.is_exact = options.exact and not self.uncorrectable

    @property
    def terms(self) -> object:
        """What must be equal for one lease to serve two requests."""
        return self.name, self.sizing, [device.uuid for device in self.placement.devices]

    def pinned(self, uuids: Sequence[str] = ()) -> "StartRequest":
        """Under `--gpus auto`: the request on these GPUs, or on those with most free memory."""
        placement = self.placement
        if not placement.pin:
            return self
        fixed = placement.pin(uuids or [device.uuid for device in placement.devices])
        return StartRequest(self.options, fixed, note=self.note)

    def fields(self) -> LeaseFields:
        placement, sizing, options = self.placement, self.sizing, self.options
        cards = [(device.name, device.capacity_bytes) for device in placement.devices]
        pool = [device for device, _ in self.pool]
        key = config_key(placement.command.config_key, self.source, self.floor_bytes, cards)
        return LeaseFields(
            name=self.name,
            gpus=[device.uuid for device in pool or placement.devices],
            gpu_count=len(placement.devices) if pool else None,
            placement=options.placement if pool else None,
            priority=options.priority or None,
            keep_room_seconds=options.keep_room_seconds or None,
            bytes=sizing.size.bytes,
            fraction=sizing.size.fraction,
            free_fraction=sizing.free_fraction,
            min_bytes=sizing.min_bytes(placement.rooms),
            wait_seconds=self.options.wait_seconds,
            # A start on one kind of card says nothing of what is usual on another.
            config_key=None if len({device.name for device in pool}) > 1 else key,
            labels=_labels(self.options.labels, placement.environ),
            exact=self.is_exact,
            overlap=self.is_exact and self.options.overlap,
        )

    def check_capacity(self) -> None:
        """Refuse a size above a GPU's capacity. No other refusal can do without a daemon."""
        needed_bytes = self.floor_bytes or self.sizing.size.bytes or 0
        for device in self.placement.devices:
            if needed_bytes > device.capacity_bytes:
                raise Failure(
                    MISCONFIGURED,
                    f"{self.name} can never fit on GPU {device.index}: it needs"
                    f" {format_size(needed_bytes)} and the most is"
                    f" {format_size(device.capacity_bytes)}. Lower {self.size_flag}",
                )

    def _uncorrectable(self) -> str | None:
        if any(room.unified for room in self.placement.rooms):
            return UNIFIED_UNCORRECTABLE
        if isinstance(self.placement.command, ContainerCommand):
            return "the plugin cannot enter a container: run the wrapper inside it"
        for name in ("PYTHONPATH", "VLLM_PLUGINS", "SGLANG_PLUGINS"):
            if not self.placement.command.passes_on(name):
                return f"the command resets {name}, which would drop the plugin: set it outside"
        return self.engine.uncorrectable()


def _spell(size: Size) -> str:
    if size.bytes is not None:
        return f"{size.bytes / GIB:g}GiB"
    return "rest" if size.fraction is None else f"{size.fraction:g}"


def _labels(given: list[tuple[str, str]], environ: Mapping[str, str]) -> dict[str, str]:
    """The user's labels, and the pod's where there is room for them."""
    labels = dict(given)
    for key, value in _pod_labels(environ).items():
        if value and len(labels) < MAX_LABELS:
            labels.setdefault(key, value)
    return {_as_text(key): _as_text(value) for key, value in labels.items()}


def _pod_labels(environ: Mapping[str, str]) -> dict[str, str | None]:
    labels = {"pod": environ.get("POD_NAME"), "namespace": environ.get("POD_NAMESPACE")}
    if "KUBERNETES_SERVICE_HOST" in environ:
        labels["pod"] = labels["pod"] or os.uname().nodename
        with contextlib.suppress(OSError), open(_NAMESPACE_FILE) as file:
            labels["namespace"] = labels["namespace"] or file.read().strip()
    return labels


def _as_text(argument: str) -> str:
    """Spell out the bytes that are not UTF-8, which JSON cannot carry."""
    return os.fsencode(argument).decode(errors="backslashreplace")
