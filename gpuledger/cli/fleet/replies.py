"""Checks a status that came from another node, so that no reply can break or flood a report."""

import functools
import json
from enum import Enum
from typing import Any, cast, get_args, get_origin, get_type_hints, is_typeddict

from gpuledger.api.documents import (
    Daemon,
    Finding,
    GpuState,
    GpuTenant,
    LeaseState,
    ProcessUse,
    Reservation,
    Status,
)

_MAX_VALUES = 200_000  # a check takes time for each
_MAX_GPUS = 256
_MAX_CHARACTERS = 2000
_MAX_NUMBER = 1 << 53

# The fields that the reports read without `get`. Every release that has the document sends them.
_REQUIRED = {
    Status: "gpus leases findings daemon",
    Daemon: "simulated",
    GpuState: "uuid label name unified stale problem capacity_bytes reserve_bytes free_bytes"
    " available_bytes unleased_bytes unattributed_bytes overlap_bytes processes",
    GpuTenant: "name kind engine used_bytes claimed_bytes starting estimated lease_id pids",
    ProcessUse: "pid name used_bytes lease container",
    LeaseState: "id name uid state reason state_seconds turn gpus claimed_bytes used_bytes"
    " estimated_bytes holder_pid labels warning verdict audit kv_cache_bytes usual_kv_cache_bytes",
    Reservation: "name selectors reserved_bytes left_seconds",
    Finding: "code severity message gpu lease lease_id pid",
}

_fields = functools.cache(get_type_hints)


def parse(body: bytes) -> Status:
    """Return the status, with only the fields that this version knows. Raises ValueError."""
    if body.count(b",") > _MAX_VALUES:
        raise ValueError(f"its reply has over {_MAX_VALUES:,} values")
    try:
        status = cast(Status, _checked(json.loads(body), Status))
    except (ValueError, RecursionError):
        raise ValueError("its reply is not a gpuledger status: check the port") from None
    if len(status["gpus"]) > _MAX_GPUS:
        raise ValueError(f"its reply has over {_MAX_GPUS} GPUs")
    return status


def _checked(value: object, kind: Any) -> object:
    """Return the value if it has the declared type, with long texts cut. Raises ValueError."""
    origin, arguments = get_origin(kind), get_args(kind)
    if arguments[1:] == (type(None),):
        return None if value is None else _checked(value, arguments[0])
    match value:
        case dict() if is_typeddict(kind) and value.keys() >= set(_REQUIRED.get(kind, "").split()):
            fields = _fields(kind)
            return {name: _checked(x, fields[name]) for name, x in value.items() if name in fields}
        case dict() if origin is dict:
            return {key[:_MAX_CHARACTERS]: _checked(x, arguments[1]) for key, x in value.items()}
        case list() if origin is list:
            return [_checked(item, arguments[0]) for item in value]
        case str() if kind is str or isinstance(kind, type(Enum)):  # a code may be a newer one
            return value[:_MAX_CHARACTERS]
        case int() | float() if kind in (type(value), float) and abs(value) <= _MAX_NUMBER:
            return value
    raise ValueError
