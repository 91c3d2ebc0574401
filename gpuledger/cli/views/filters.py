"""Narrows a status to one tenant, one GPU, or the GPUs that have room."""

from typing import NamedTuple

from gpuledger.api.documents import Finding, GpuState, LeaseState, Status
from gpuledger.cli.views import rows
from gpuledger.errors import MISCONFIGURED, Failure
from gpuledger.units import Size, format_size, parse_size

_MOST_NAMES = 10


class StatusFilter(NamedTuple):
    name: str | None = None  # of a tenant or a waiter; or a lease's id
    gpu: str | None = None
    fits: Size | None = None

    def apply(self, status: Status) -> Status:
        """Keep the parts that match. A GPU is kept whole, so it adds up."""
        if not any(self):
            return status
        leases = [x for x in status["leases"] if self.name in (None, x["name"], x["id"])]
        gpus = [gpu for gpu in status["gpus"] if self._keeps(gpu, status, leases)]
        uuids = {gpu["uuid"] for gpu in gpus}
        on_gpus = {row.lease_id for gpu in gpus for row in rows.of_tenants(gpu, status)}
        leases = [x for x in leases if x["id"] in on_gpus or not uuids.isdisjoint(x["gpus"])]
        if self.name is None:
            findings = [f for f in status["findings"] if f["gpu"] in (None, *uuids)]
        else:  # an engine that has failed is on no GPU, and its finding remains
            chosen = {gpu["uuid"] for gpu in matching_gpus(status, self.gpu)}
            findings = [f for f in self._findings_on_name(status) if f["gpu"] in (None, *chosen)]
        shown = status | {"gpus": gpus, "leases": leases, "findings": findings}
        if "reservations" in status:
            named = (x for x in status["reservations"] if self.name in (None, x["name"]))
            shown["reservations"] = [x for x in named if not uuids.isdisjoint(x["reserved_bytes"])]
        return shown

    def check(self, statuses: list[Status]) -> None:
        """Raise Failure if none of these daemons knows the GPU or the name."""
        if self.gpu is not None and not any(matching_gpus(x, self.gpu) for x in statuses):
            raise unknown_gpu(self.gpu, statuses)
        found = (StatusFilter(self.name).apply(status) for status in statuses)
        if self.name is not None and not any(x["gpus"] or x["findings"] for x in found):
            names = sorted({name for status in statuses for name in _names(status)})
            listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
            fix = f"choose from {listed}, or " * bool(names) + "look in `gpuledger history`"
            raise Failure(MISCONFIGURED, f"no tenant is called {self.name!r}: {fix}")

    def room_words(self) -> str:
        size = self.fits or Size()
        return f"{size.fraction:.0%} of a card" if size.fraction else format_size(size.bytes or 0)

    def _keeps(self, gpu: GpuState, status: Status, named: list[LeaseState]) -> bool:
        if self.gpu is not None and not _is_gpu(gpu, self.gpu):
            return False
        if self.fits and (gpu["available_bytes"] or 0) < (self.fits.on(gpu["capacity_bytes"]) or 1):
            return False
        if self.name is None or any(gpu["uuid"] in lease["gpus"] for lease in named):
            return True
        tenants = rows.tenants(gpu, status)
        return any(self.name in (tenant["name"], tenant["lease_id"]) for tenant in tenants)

    def _findings_on_name(self, status: Status) -> list[Finding]:
        pids = {
            pid
            for gpu in status["gpus"]
            for tenant in rows.tenants(gpu, status)
            if tenant["name"] == self.name
            for pid in tenant["pids"]
        }
        return [
            finding
            for finding in status["findings"]
            if self.name in (finding["lease"], finding["lease_id"]) or finding["pid"] in pids
        ]


def parse_room(text: str) -> Size:
    size = parse_size(text)
    if size == Size():
        raise ValueError(f"{text!r} is not an amount: write 30GiB or 35%")
    return size


def matching_gpus(status: Status, text: str | None) -> list[GpuState]:
    return [gpu for gpu in status["gpus"] if text is None or _is_gpu(gpu, text)]


def unknown_gpu(text: str, statuses: list[Status]) -> Failure:
    known = dict.fromkeys(gpu["label"] for status in statuses for gpu in status["gpus"])
    return Failure(2, f"--gpu {text!r} is not one of {', '.join(known)}")


def _is_gpu(gpu: GpuState, text: str) -> bool:
    """Match an index, a MIG instance's `0:1`, or a UUID's start. An index covers its instances."""
    return f"{gpu['label']}:".startswith(f"GPU {text}:") or gpu["uuid"].startswith(text)


def _names(status: Status) -> list[str]:
    tenants = (t for gpu in status["gpus"] for t in rows.tenants(gpu, status))
    return [*(tenant["name"] for tenant in tenants), *(lease["name"] for lease in status["leases"])]
