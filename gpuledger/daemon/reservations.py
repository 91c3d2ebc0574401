"""Makes reservations from requests, and from the entries of the config file."""

import secrets
from collections.abc import Iterable
from typing import NamedTuple

import structlog

from gpuledger.api.selectors import Selector, parse_selector
from gpuledger.core import admission
from gpuledger.core.effects import Rejected
from gpuledger.core.ledger import Ledger
from gpuledger.core.reservation import Origin, ReservationEntry
from gpuledger.daemon.http.requests import ReservationRequest
from gpuledger.errors import CommandError
from gpuledger.gpus.selection import named_gpus
from gpuledger.linux import proc
from gpuledger.units import Size, format_size

log = structlog.get_logger()


class Configured(NamedTuple):
    """A reservation in the config file. Its GPUs are looked up once NVML has listed them."""

    name: str
    size: Size
    gpus: str | None  # as --gpus takes them
    selectors: tuple[Selector, ...]


def make(
    ledger: Ledger, asked: ReservationRequest, uid: int, origin: Origin, now: float
) -> ReservationEntry:
    ledger.check_gpus(asked.gpus)
    size, selectors = Size(asked.bytes, asked.fraction), tuple(map(parse_selector, asked.selectors))
    by_gpu = {uuid: size.on(ledger.cards[uuid].gpu.capacity_bytes) or 0 for uuid in asked.gpus}
    pid = next((int(value) for kind, value in selectors if kind == "pid"), None)
    root = proc.identify(pid) if pid else None
    if pid and not root:
        raise Rejected("invalid_request", f"there is no process with the PID {pid}")
    expires_at = None if asked.seconds is None else now + asked.seconds
    entry_id = secrets.token_hex(6)
    return ReservationEntry(entry_id, asked.name, by_gpu, uid, origin, selectors, root, expires_at)


def apply_config(ledger: Ledger, wanted: Iterable[Configured], uid: int, now: float) -> None:
    """Make the file's reservations. One that cannot be made opens a finding, and stops nothing."""
    gpus = [card.gpu for card in ledger.cards.values()]
    for name, size, names, selectors in wanted:
        try:
            uuids = [gpu.uuid for gpu in named_gpus(gpus, names)]
            asked = ReservationRequest(name, uuids, *size, list(map(str, selectors)))
            entry = make(ledger, asked, uid, Origin.CONFIG, now)
            if any(n > ledger.cards[u].gpu.capacity_bytes for u, n in entry.by_gpu.items()):
                raise CommandError("it is larger than its GPU")
            ledger.reserve(entry, now)
        except (CommandError, Rejected) as error:
            ledger.unmade[name] = str(error).replace("--gpus", "`gpus`")
            continue
        for card in (ledger.cards[uuid] for uuid in uuids):
            if (available := admission.available_bytes(card, ledger.rules.reserve_bytes)) < 0:
                short = format_size(-available)
                log.warning("overcommitted", reservation=name, gpu=card.gpu.label, short=short)
