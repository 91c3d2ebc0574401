"""Turns the ledger into the API's documents. A figure that is not known becomes null."""

from collections.abc import Iterable

import msgspec

from gpuledger.api.codes import State
from gpuledger.api.documents import (
    Blocker,
    Daemon,
    Disturbance,
    GpuState,
    LeaseState,
    Neighbours,
    ProcessUse,
    Reservation,
    Status,
)
from gpuledger.core import admission
from gpuledger.core.lease import ByTtl, LeaseEntry
from gpuledger.core.ledger import Ledger
from gpuledger.core.memory.audit import Mover
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.reservation import ReservationEntry
from gpuledger.daemon import tenants


def status(ledger: Ledger, daemon: Daemon, now: float) -> Status:
    holding = [x for x in ledger.leases.values() if x.state is not State.QUEUED]
    leases = [lease(ledger, x, now) for x in (*holding, *ledger.queue.values())]
    findings = msgspec.to_builtins(list(ledger.findings))
    return Status(
        gpus=gpus(ledger, now),
        leases=leases,
        reservations=reservations(ledger, now),
        findings=findings,
        daemon=daemon,
    )


def reservations(ledger: Ledger, now: float) -> list[Reservation]:
    return [reservation(ledger, entry, now) for entry in ledger.reservations.values()]


def reservation(ledger: Ledger, entry: ReservationEntry, now: float) -> Reservation:
    used: dict[str, int | None] = dict.fromkeys(entry.by_gpu)
    for uuid, card in ledger.cards.items():
        room = card.usage.reserved.get(entry.id)
        if room and card.usage.per_process and not card.stale(now):
            used[uuid] = room.own_bytes + sum(share.used_bytes for share in room.leases)
    return Reservation(
        id=entry.id,
        name=entry.name,
        origin=entry.origin.value,
        uid=entry.uid,
        selectors=list(map(str, entry.selectors)),
        reserved_bytes=entry.by_gpu,
        used_bytes=used,
        left_seconds=None if entry.expires_at is None else round(max(0, entry.expires_at - now), 3),
    )


def gpus(ledger: Ledger, now: float) -> list[GpuState]:
    cards = sorted(ledger.cards.values(), key=lambda c: (c.gpu.index, c.gpu.mig_slot or 0))
    return [_gpu(card, ledger.rules.reserve_bytes, now) for card in cards]


def lease(ledger: Ledger, entry: LeaseEntry, now: float) -> LeaseState:
    request, turn = entry.request, entry.last_turn
    audit, by_ttl = turn.audit if turn else None, isinstance(entry.liveness, ByTtl)
    cards = {uuid: ledger.cards[uuid] for uuid in entry.gpus if uuid in ledger.cards}
    shares = {uuid: card.usage.share(entry) for uuid, card in cards.items() if not card.stale(now)}
    attributed = request.holder is not None and all(x.attributed for x in shares.values())
    live = {} if entry.finished else shares
    used = {uuid: x.used_bytes for uuid, x in live.items() if x.attributed}
    corrections = turn.corrections if turn and turn.corrected else None
    return LeaseState(
        id=entry.id,
        name=request.name,
        uid=request.uid,
        state=entry.state.value,
        reason_code=entry.reason.code.value,
        reason=entry.reason.sentence,
        state_seconds=round(now - entry.changed_at, 3),
        turn=entry.turns_granted,
        gpus=list(entry.gpus),
        claimed_bytes=dict(entry.claim.by_gpu),
        used_bytes={uuid: used.get(uuid) for uuid in entry.gpus},
        estimated_bytes={uuid: x.used_bytes for uuid, x in live.items() if not x.attributed},
        full_bytes=entry.full_claims,
        asleep=entry.asleep,
        priority=request.priority,
        gpu_count=request.gpu_count,
        keep_room_seconds=request.keep_room_seconds,
        fits_on=entry.answer.fits_on,
        outside_bytes={
            uuid: stray.used_bytes
            for uuid, card in ledger.cards.items()
            if (stray := card.usage.strays.get(entry.id)) and not card.stale(now)
        },
        attribution="process" if attributed else "device",
        liveness="ttl" if by_ttl else "pidfd",
        ttl_seconds=ledger.rules.ttl_seconds if by_ttl else None,
        holder_pid=request.holder.pid if request.holder else None,
        config_key=request.config_key,
        labels=request.labels,
        blocked_by=_blocker(ledger, entry, now),
        rooms=entry.answer.rooms,
        warning=entry.answer.warning,
        refusal=entry.answer.refusal,
        verdict=audit.verdict.value if audit else None,
        audit=audit.sentence if audit else None,
        disturbances=disturbances(audit.movers) if audit else [],
        overlapped=bool(turn and turn.shared),
        corrected_bytes={gpu: n or 0 for gpu, n in corrections.items()} if corrections else None,
        turn_seconds=round(turn.seconds(now), 3) if turn else None,
        usual_seconds=entry.usual_seconds,
        kv_cache_bytes=entry.kv_cache_bytes,
        usual_kv_cache_bytes=entry.usual_kv_cache_bytes,
    )


def disturbances(movers: Iterable[Mover]) -> list[Disturbance]:
    return [
        Disturbance(
            gpu=mover.gpu,
            pid=mover.party.process.pid if mover.party.process else None,
            name=mover.party.name,
            lease=mover.party.lease,
            lease_id=mover.party.lease_id,
            container=mover.party.container,
            tenant=mover.party.tenant,
            bytes=mover.net_bytes,
            peak_bytes=mover.peak_bytes,
        )
        for mover in movers
    ]


def neighbours(card: TrackedGpu, entry: LeaseEntry, since: float, now: float) -> Neighbours:
    """The memory outside a lease. It needs a steady list, read after `since`, with its members."""
    if card.stale(now) or card.freshness.list_asked_at < since or not card.reading:
        return Neighbours(bytes=None, used_bytes=None)
    share, used = card.usage.share(entry), card.reading.used_bytes
    # On unified memory the lease's own host memory would pass for a neighbour's.
    known = card.reading.steady and share.attributed and share.used_bytes and not card.gpu.unified
    return Neighbours(bytes=used - share.used_bytes if known else None, used_bytes=used)


def _gpu(card: TrackedGpu, reserve_bytes: int, now: float) -> GpuState:
    gpu, usage, problem = card.gpu, card.usage, card.stale(now)

    def if_known(size_bytes: int) -> int | None:
        return None if problem else size_bytes

    return GpuState(
        uuid=gpu.uuid,
        aliases=list(gpu.aliases),
        index=gpu.index,
        label=gpu.label,
        name=gpu.name,
        unified=gpu.unified,
        stale=problem is not None,
        problem=problem,
        per_process=card.usage.per_process,
        capacity_bytes=gpu.capacity_bytes,
        claimed_bytes=sum(share.claimed_bytes for share in usage.shares.values()),
        reserve_bytes=reserve_bytes,
        reserved_bytes=sum(room.reserved_bytes for room in usage.reserved.values()),
        used_bytes=if_known(usage.used_bytes),
        free_bytes=if_known(usage.free_bytes),
        available_bytes=if_known(max(0, admission.available_bytes(card, reserve_bytes))),
        unleased_bytes=if_known(usage.unleased_bytes),
        unattributed_bytes=if_known(usage.unattributed_bytes),
        overlap_bytes=if_known(usage.overlap_bytes),
        age_seconds=None if problem else round(now - card.freshness.current_at, 3),
        tenants=tenants.rows(card, now),
        processes=[] if problem else _processes(card),
    )


def _processes(card: TrackedGpu) -> list[ProcessUse]:
    return [
        ProcessUse(
            pid=pid,
            name=holding.process.name,
            used_bytes=holding.process.used_bytes,
            lease=owner.name if (owner := card.usage.lease_of(holding)) else None,
            lease_id=owner.id if owner else None,
            container=holding.process.container,
        )
        for pid, holding in card.accounts.holdings.items()
        if holding.listed
    ]


def _blocker(ledger: Ledger, entry: LeaseEntry, now: float) -> Blocker | None:
    other = ledger.leases.get(entry.reason.blocker_id or "")
    if other is None:
        return None
    seconds = usual = None
    if other.state is State.STARTING:
        seconds = round(other.turn.seconds(now), 3)
        usual = other.usual_seconds if other.turn.is_start else None
    name, state = other.name, other.state.value
    return Blocker(id=other.id, name=name, state=state, turn_seconds=seconds, usual_seconds=usual)
