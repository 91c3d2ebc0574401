"""Sentences that the daemon, the wrapper and the commands must word in the same way."""

from gpuledger.units import STILL_BYTES, format_size


def party(
    pid: int | None,
    name: str | None,
    lease: str | None,
    container: str | None,
    tenant: str | None = None,
) -> str:
    """Name whoever holds some memory: `pid 4121 python3 (lease chat, docker 3f2a9c1b7d4e)`."""
    if pid is None:
        return "something with no visible process"
    owner = f"lease {lease}" if lease else tenant and f"engine {tenant}"
    detail = ", ".join(filter(None, [owner, container]))
    return f"pid {pid} {name or ''}".rstrip() + (f" ({detail})" if detail else "")


def movement(net_bytes: int, peak_bytes: int) -> str:
    """Say what a neighbour did during a turn: `took 2.0 GiB and gave it back`."""
    if abs(peak_bytes - net_bytes) <= STILL_BYTES:
        return _change(net_bytes or peak_bytes)
    if abs(net_bytes) <= STILL_BYTES:
        return f"{_change(peak_bytes)} and {'gave' if peak_bytes > 0 else 'took'} it back"
    return f"{_change(net_bytes)} (at its peak it {_change(peak_bytes)})"


def _change(size_bytes: int) -> str:
    return f"{'took' if size_bytes > 0 else 'freed'} {format_size(abs(size_bytes))}"
