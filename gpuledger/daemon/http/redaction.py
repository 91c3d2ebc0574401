"""Removes what names a process from the documents that TCP serves."""

from typing import Any

_PROCESS_FIELDS = ("pid", "holder_pid", "container", "largest")
_SENTENCES = ("audit", "reason", "message")


def without_processes(value: Any) -> Any:
    """A document, as plain containers, less everything that names a process."""
    if isinstance(value, list | tuple):
        return [without_processes(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {k: item if k == "labels" else without_processes(item) for k, item in value.items()}
    kept |= {key: None for key in _PROCESS_FIELDS if key in kept}
    for key in _SENTENCES:
        # Every sentence that names a process gives its PID.
        if "pid " in (kept.get(key) or ""):
            kept[key] = "this names a process: see `gpuledger status` on the node"
    if "processes" in kept:
        kept["processes"] = []
    if "peak_bytes" in kept:
        kept["name"] = None
    if kept.get("kind") == "unleased":
        kept["name"] = "no lease"
    return kept
