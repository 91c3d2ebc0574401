"""What every record shares: copying the fields that need no conversion."""

from typing import TypeVar, get_type_hints

from msgspec import Struct, convert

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
        """Make one of the core's dataclasses. A field that is not stored gets its default.

        Each value becomes the type that the core declares: a nested record becomes a dataclass, a
        string an enum, and an Identity a ProcessId.
        """
        same = {
            name: convert(getattr(self, name), hint, from_attributes=True)
            for name, hint in get_type_hints(kind).items()
            if name in self.__struct_fields__ and name not in converted
        }
        return kind(**same, **converted)


Identity = tuple[int, int]  # a process's PID and start time
