"""What every record shares: copying the fields that need no conversion."""

import dataclasses
from typing import Any, TypeVar

from msgspec import Struct

from gpuledger.linux.identity import ProcessId

_R = TypeVar("_R", bound="Record")
_T = TypeVar("_T")


class Record(Struct, frozen=True):
    """A field is copied to or from the core's field of the same name, unless it is `converted`."""

    @classmethod
    def copy(cls: type[_R], source: object, **converted: object) -> _R:
        """Make a record. It fails if `source` lacks a field, so a rename cannot reach the disk."""
        same = {n: getattr(source, n) for n in cls.__struct_fields__ if n not in converted}
        return cls(**same, **converted)

    def into(self, kind: type[_T], **converted: object) -> _T:
        """Make one of the core's dataclasses. A field that is not stored gets its default."""
        fields: Any = kind
        names = {field.name for field in dataclasses.fields(fields)} & set(self.__struct_fields__)
        return kind(**{name: getattr(self, name) for name in names} | converted)


Identity = tuple[int, int]  # a process's PID and start time


def process_id(identity: Identity | None) -> ProcessId | None:
    return ProcessId(*identity) if identity else None
