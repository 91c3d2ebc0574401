"""Works out which GPUs a process will see, as CUDA does, but without touching CUDA."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from gpuledger.errors import CommandError
from gpuledger.gpus.model import Device, Gpu
from gpuledger.text import plain

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
ALL = "all"  # in place of a list of GPUs
_PCI = "PCI_BUS_ID"
_MAX_RANKS = 1 << 16
_INDEX = re.compile(r"\+?([0-9]{1,9})")


def is_uuid(entry: str) -> bool:
    """Whether this entry of a list of GPUs is a UUID or its start, and not a number."""
    return entry.lstrip().startswith(("GPU-", "MIG-"))


def devices_of(gpus: Iterable[Gpu]) -> dict[Device, Gpu]:
    """The devices that CUDA can show, each with its GPU in the ledger.

    The two differ only under MIG, where a GPU instance has a device for each compute instance.
    """
    return {
        Device(uuid, gpu.index, gpu.name, gpu.capacity_bytes): gpu
        for gpu in gpus
        for uuid in (gpu.uuid, *gpu.aliases)
    }


def showing(names: str) -> dict[str, str]:
    """The variables that show a process these GPUs, numbered as nvidia-smi numbers them."""
    return {VISIBLE: names, ORDER: _PCI}


def visible_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    """The devices that CUDA shows under these variables, in CUDA's order.

    If every card is visible and they are of several kinds, CUDA's order is unknown. The result
    is then in NVML's order.
    """
    cards = _cards(devices)
    if VISIBLE not in environ:
        return _one_instance(cards)
    entries = [entry.strip() for entry in environ[VISIBLE].split(",")]
    by_uuid = is_uuid(entries[0])
    visible: list[Device] = []
    for entry in entries:
        device = _with_uuid(devices, entry) if by_uuid else _at_ordinal(cards, entry)
        if device is None:  # CUDA ends the list at the first entry that names no GPU
            break
        if device in visible:  # and a repeat makes the whole list invalid
            return []
        visible.append(device)
    if 0 < len(visible) < len(cards):
        _require_order(cards, environ)
    return _one_instance(visible)


def select_devices(devices: Sequence[Device], text: str) -> tuple[list[Device], dict[str, str]]:
    """The GPUs that `--gpus` names, and the variables that show a child exactly those."""
    if text == ALL:
        text = ",".join(device.uuid for device in devices) or text
    chosen: list[Device] = []
    for entry in (entry.strip() for entry in text.split(",")):
        fitting = find_devices(devices, entry)
        if len(fitting) != 1:
            problem = "fits several GPUs" if fitting else "is not a GPU here"
            raise CommandError(
                f"--gpus: '{plain(entry)}' {problem}; {_choices(fitting or devices)}"
            )
        if fitting[0] in chosen:
            raise CommandError(f"--gpus names GPU {fitting[0].index} twice: list each GPU once")
        chosen += fitting
    if _one_instance(chosen) != chosen:
        raise CommandError("--gpus: CUDA gives a process one MIG instance and no more: name one")
    # Older engines read the variable as integers, so UUIDs are used only where indices fail.
    numbered = [d.index for d in devices] == list(range(len(devices)))
    by_index = numbered and not any(map(_is_instance, devices))
    names = [str(device.index) if by_index else device.uuid for device in chosen]
    return chosen, showing(",".join(names))


def named_gpus(gpus: Sequence[Gpu], text: str | None) -> list[Gpu]:
    """The ledger's GPUs for a list of indices and UUIDs, for `all`, or else the only one."""
    devices = devices_of(gpus)
    if gpus and (text == ALL or (text is None and len(gpus) == 1)):
        return list(gpus)
    if text is None:
        raise CommandError(f"say which GPUs it is on, with --gpus; {_choices(list(devices))}")
    return list(dict.fromkeys(devices[device] for device in select_devices(list(devices), text)[0]))


def find_devices(devices: Iterable[Device], entry: str) -> list[Device]:
    """The devices that `entry` names, as an NVML index or as the start of a UUID."""
    if re.fullmatch(r"[0-9]{1,9}", entry):
        return [device for device in devices if device.index == int(entry)]
    return [d for d in devices if is_uuid(entry) and d.uuid.lower().startswith(entry.lower())]


def at_ordinals(
    visible: Sequence[Device], ordinals: Iterable[int], environ: Mapping[str, str], fix: str
) -> list[Device]:
    """The GPUs that an engine gets when it asks CUDA for these numbers."""
    wanted = list(dict.fromkeys(islice(ordinals, _MAX_RANKS)))
    if max(wanted) >= len(visible):
        raise CommandError(
            f"the command needs {max(wanted) + 1} visible GPU{'s' if max(wanted) else ''}"
            f" and has {len(visible)}: check {VISIBLE} and --gpus, or {fix}"
        )
    if len(wanted) < len(visible):
        _require_order(visible, environ)
    return [visible[ordinal] for ordinal in wanted]


def _require_order(cards: Sequence[Device], environ: Mapping[str, str]) -> None:
    """Raise if CUDA's numbering is unknown. It puts the fastest card first, by its own ranking."""
    kinds = dict.fromkeys(card.name.partition(" MIG ")[0] for card in cards)
    if len(kinds) > 1 and environ.get(ORDER) != _PCI and not is_uuid(environ.get(VISIBLE, "")):
        raise CommandError(
            f"CUDA may number these different cards ({plain(', '.join(kinds))}) unlike"
            f" nvidia-smi: choose with --gpus, or set {ORDER}={_PCI}"
        )


def _cards(devices: Sequence[Device]) -> list[Device]:
    """One device for each card: itself, or its first MIG instance."""
    firsts = {device.index: device for device in reversed(devices)}
    return [firsts[index] for index in sorted(firsts)]


def _at_ordinal(cards: Sequence[Device], entry: str) -> Device | None:
    match = _INDEX.match(entry)
    return cards[int(match[1])] if match and int(match[1]) < len(cards) else None


def _with_uuid(devices: Sequence[Device], entry: str) -> Device | None:
    if entry.startswith("MIG-GPU-"):
        raise CommandError(
            f"{VISIBLE} names a MIG instance in the old MIG-GPU-.../gi/ci form; {_choices(devices)}"
        )
    fitting = find_devices(devices, entry) if is_uuid(entry) else []
    return fitting[0] if len(fitting) == 1 else None


def _one_instance(devices: list[Device]) -> list[Device]:
    """If any of the devices is a MIG instance, CUDA shows only the first such instance."""
    return [device for device in devices if _is_instance(device)][:1] or devices


def _is_instance(device: Device) -> bool:
    return device.uuid.startswith("MIG-")


def _choices(devices: Sequence[Device]) -> str:
    if not devices:
        return "there are none: check that nvidia-smi works here"
    listed = (f"{d.uuid if _is_instance(d) else d.index} ({d.name})" for d in devices)
    return "choose from " + plain(", ".join(listed))
