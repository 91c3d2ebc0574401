"""Prometheus metrics. Gauges are built from the ledger at each scrape, and absent if unknown."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from typing import cast

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuledger.api.codes import (
    REFUSALS,
    ExitOutcome,
    FindingCode,
    Outcome,
    Severity,
    State,
    Verdict,
)
from gpuledger.api.documents import Daemon
from gpuledger.core.effects import Effect, Exited, Granted, TurnEnded, TurnRefused
from gpuledger.core.ledger import Ledger
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.memory.usage import Share
from gpuledger.core.readings import UnseenGpu
from gpuledger.daemon import tenants, views

_PREFIX = "gpuledger_"
_GPU = ("gpu", "uuid")
_BUCKET_SECONDS = (0.1, 1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600)

_GPU_FIGURES = {
    "capacity_bytes": "NVML's total, less the driver's own reserve.",
    "used_bytes": "Memory in use.",
    "claimed_bytes": "The sum of the leases' claims.",
    "reserved_bytes": "The sum of the reservations, kept room included.",
    "available_bytes": "What a new lease could claim.",
    "unleased_bytes": "Memory of known processes that belong to no lease.",
    "unattributed_bytes": "Memory in use that belongs to no visible process and no lease.",
}


class Metrics(Collector):
    def __init__(
        self,
        ledger: Ledger,
        now: Callable[[], float],
        about: Callable[[], Daemon],
        nvml_seconds: Mapping[str, float],
    ) -> None:
        self._ledger, self._now, self._about, self._nvml_seconds = ledger, now, about, nvml_seconds
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._shared = CollectorRegistry()
        self._shared.register(self)
        self._waits = self._histogram("turn_wait_seconds", "Time from a request to its turn.")
        self._durations = self._histogram(
            "turn_duration_seconds", "Time from a grant to its turn's end."
        )
        self._turns = self._counter("turns", "Turns that have ended.", "verdict", Verdict)
        self._failed_turns = self._counter(
            "turns_failed", "Turns whose lease went before ready.", "verdict", Verdict
        )
        self._refusals = self._counter(
            "refusals", "Requests that were refused.", "reason", REFUSALS
        )
        self._exits = self._counter(
            "exits", "Leases that ended after a turn.", "outcome", ExitOutcome
        )
        ProcessCollector(registry=self._shared)
        # By whether the listener hides processes.
        self.registries = {hide: CollectorRegistry() for hide in (False, True)}
        for hide, registry in self.registries.items():
            registry.register(self._shared)
            registry.register(_TenantMetrics(ledger, now, hide=hide))

    def count(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Granted(waited_seconds=seconds):
                    self._waits.observe(seconds)
                case TurnEnded(audit=audit, seconds=seconds):
                    self._turns[audit.verdict].inc()
                    self._failed_turns[audit.verdict].inc(audit.outcome is Outcome.FAILED)
                    self._durations.observe(seconds)
                case TurnRefused(reason=reason):
                    self._refusals[reason.code].inc()
                case Exited(report=report):
                    self._exits[report.outcome].inc()

    def collect(self) -> Iterator[Metric]:
        now, about = self._now(), self._about()
        yield from _gpus(self._ledger, now)
        yield from _queues(self._ledger, now)
        yield from _leases(self._ledger, now)
        yield from _findings(self._ledger)
        nvml = CounterMetricFamily(_PREFIX + "nvml_seconds", "Time spent in NVML.", labels=["call"])
        for call, seconds in self._nvml_seconds.items():
            nvml.add_metric([call], seconds)
        yield nvml
        build = _gauge("build_info", "Always 1.", "version", "driver_version", "simulated")
        simulated = "true" if about["simulated"] else "false"
        build.add_metric([about["version"], about["driver_version"] or "", simulated], 1)
        yield build

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(_PREFIX + name, meaning, buckets=_BUCKET_SECONDS, registry=self._shared)

    def _counter(
        self, name: str, meaning: str, label: str, values: Iterable[Enum]
    ) -> dict[Enum, Counter]:
        """Create a series for each value now, so that `increase` sees its first event."""
        counter = Counter(_PREFIX + name, meaning, [label], registry=self._shared)
        return {value: counter.labels(value.value) for value in values}


class _TenantMetrics(Collector):
    def __init__(self, ledger: Ledger, now: Callable[[], float], *, hide: bool) -> None:
        self._ledger, self._now, self._hide = ledger, now, hide

    def collect(self) -> Iterator[Metric]:
        used = _gauge("tenant_used_bytes", "What a tenant uses.", *_GPU, "tenant", "kind")
        now = self._now()
        for card in self._ledger.cards.values():
            if not card.stale(now):
                for labels, size_bytes in tenants.series(card, now, hide=self._hide).items():
                    used.add_metric([*_labels(card), *labels], size_bytes)
        yield used


def _gpus(ledger: Ledger, now: float) -> Iterator[Metric]:
    figures = {name: _gauge(f"gpu_{name}", text, *_GPU) for name, text in _GPU_FIGURES.items()}
    readable = _gauge("gpu_readable", "1 while its readings are current, else 0.", *_GPU)
    info = _gauge("gpu_info", "Always 1.", *_GPU, "name", "per_process")
    last = _gauge("last_reading_timestamp_seconds", "When it was last read.", *_GPU)
    for gpu in views.gpus(ledger, now):
        card = ledger.cards[gpu["uuid"]]
        labels = _labels(card)
        for name, family in figures.items():
            if (value := cast(Mapping[str, int | None], gpu)[name]) is not None:
                family.add_metric(labels, value)
        readable.add_metric(labels, not gpu["stale"])
        info.add_metric([*labels, gpu["name"], str(gpu["per_process"]).lower()], 1)
        if card.reading:
            last.add_metric(labels, time.time() - (now - card.freshness.current_at))
    for unseen in ledger.unseen:
        readable.add_metric(_unseen_labels(unseen), 0)
    yield from (*figures.values(), readable, info, last)


def _queues(ledger: Ledger, now: float) -> Iterator[Metric]:
    length = _gauge("queue_length", "Leases that wait for a turn.", *_GPU)
    longest = _gauge("queue_longest_wait_seconds", "How long the first of them has waited.", *_GPU)
    for card in ledger.cards.values():
        waits = [now - x.changed_at for x in card.leases.values() if x.state is State.QUEUED]
        length.add_metric(_labels(card), len(waits))
        longest.add_metric(_labels(card), max(waits, default=0))
    yield from (length, longest)


def _leases(ledger: Ledger, now: float) -> Iterator[Metric]:
    """Leases that share a name are summed, because no label tells them apart."""
    claimed = _gauge("lease_claimed_bytes", "The lease's claim.", *_GPU, "lease")
    used = _gauge("lease_used_bytes", "What its members use, where NVML shows it.", *_GPU, "lease")
    estimated = _gauge("lease_estimated_bytes", "Its estimated use, elsewhere.", *_GPU, "lease")
    cache = _gauge("lease_kv_cache_bytes", "The KV cache that it reported.", *_GPU, "lease")
    for card in ledger.cards.values():
        by_name: dict[str, list[Share]] = defaultdict(list)
        for share in (*card.usage.shares.values(), *card.usage.strays.values()):
            by_name[share.lease.name].append(share)
        for name, shares in by_name.items():
            labels = [*_labels(card), name]
            claimed.add_metric(labels, sum(share.claimed_bytes for share in shares))
            if not card.stale(now):
                family = used if all(share.attributed for share in shares) else estimated
                family.add_metric(labels, sum(share.used_bytes for share in shares))
            caches = [x.lease.kv_cache_bytes for x in shares if x.lease.id in card.leases]
            if caches and None not in caches:
                cache.add_metric(labels, sum(filter(None, caches)))
    yield from (claimed, used, estimated, cache)


def _findings(ledger: Ledger) -> Iterator[Metric]:
    totals = _gauge("findings", "Open findings.", "code", "severity")
    kinds = [(finding.code, finding.severity) for finding in ledger.findings]
    for code in FindingCode:
        for severity in Severity:
            totals.add_metric([code.value, severity.value], kinds.count((code, severity)))
    each = _gauge("finding_info", "1 for each that is open.", "code", "severity", *_GPU, "lease")
    unseen = {card.uuid: _unseen_labels(card) for card in ledger.unseen if card.uuid}
    places = set()
    for finding in ledger.findings:
        card = ledger.cards.get(finding.gpu or "")
        where = _labels(card) if card else unseen.get(finding.gpu or "", ["", ""])
        places.add((finding.code.value, finding.severity.value, *where, finding.lease or ""))
    for labels in sorted(places):
        each.add_metric(labels, 1)
    yield from (totals, each)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(_PREFIX + name, meaning, labels=labels)


def _labels(card: TrackedGpu) -> list[str]:
    return [str(card.gpu.index), card.gpu.uuid]


def _unseen_labels(card: UnseenGpu) -> list[str]:
    return ["" if card.number is None else str(card.number), card.uuid or ""]
