"""Redacts documents for a TCP listener that hides processes.

This is an allow-list. Each field of `api/documents.py` has a mark that says how it may be served,
and a field with no mark is left out.
"""

import functools
from typing import Annotated, Any, get_args, get_origin, get_type_hints, is_typeddict

import msgspec

from gpuledger.daemon.tenants import HIDDEN_NAME

_HIDDEN_SENTENCE = "this names a process: see `gpuledger status` on the node"


def redact(value: Any, kind: Any) -> Any:
    """Return what may be served of a value, whose declared type is `kind`."""
    # History encodes its items one by one. Those are `Raw`, and have been redacted already.
    if value is None or isinstance(value, (str, int, float, msgspec.Raw)):
        return value
    if is_typeddict(kind):
        fields = marked_fields(kind)
        return {name: _redact_field(value, name, *fields[name]) for name in value if name in fields}
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is list:
        return [redact(item, arguments[0]) for item in value]
    if origin is dict:
        return {key: redact(item, arguments[1]) for key, item in value.items()}
    # What is left is `X | None`, or a type that says too little for its value to be served.
    return redact(value, arguments[0]) if arguments[1:] == (type(None),) else None


@functools.cache
def marked_fields(document: type) -> dict[str, tuple[Any, str]]:
    """Return the type and the mark of each field that has a mark."""
    hints = get_type_hints(document, include_extras=True)
    return {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Annotated}


def _redact_field(document: dict[str, Any], name: str, kind: Any, mark: str) -> Any:
    value = document[name]
    match mark:
        case "public":
            return redact(value, kind)
        case "sentence":  # a sentence that names a process always gives its PID
            return _HIDDEN_SENTENCE if "pid " in (value or "") else value
        case "tenant name":
            return HIDDEN_NAME if document["kind"] == "unleased" else value
        case "tenants":
            return redact(_sum_unleased(value), kind)
    return [] if get_origin(kind) is list else None


def _sum_unleased(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    unleased = [row for row in rows if row["kind"] == "unleased"]
    if not unleased:
        return rows
    total = dict(unleased[0])
    for name in total:
        values = [row.get(name) for row in unleased]
        if name.endswith("bytes"):
            total[name] = None if None in values else sum(filter(None, values))
        elif name == "starting":
            total[name] = any(values)
        elif name == "engine":
            total[name] = None
    return [*(row for row in rows if row["kind"] != "unleased"), total]
