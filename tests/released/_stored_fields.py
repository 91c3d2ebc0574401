"""Prints the path of every field that release 0.1.0 stores. It runs on that release's code only."""

import json

from gpuledger.core.books import Books
from gpuledger.core.usual import Usual
from msgspec import inspect

from gpuledger.core.lease import Lease


def fields(kind):
    """Yield the paths of a type's fields, and of all that they hold."""
    if isinstance(kind, inspect.DataclassType):
        for field in kind.fields:
            yield from ((field.name, *rest) for rest in [(), *fields(field.type)])
    for attribute in ("item_type", "value_type"):
        if inner := getattr(kind, attribute, None):
            yield from fields(inner)
    for option in getattr(kind, "types", ()):
        yield from fields(option)


tables = {"leases": Lease, "books": Books, "usual": Usual}
print(json.dumps([(t, *path) for t, c in tables.items() for path in fields(inspect.type_info(c))]))
