"""Puts a time limit on reading, since a network disk can block a read for ever."""

import threading
from collections.abc import Callable
from typing import TypeVar

from gpuledger.errors import CommandError
from gpuledger.units import format_duration

T = TypeVar("T")


def read_within(seconds: float, read: Callable[[], T]) -> T:
    """Return or raise what `read` does. A late one is left to end in a thread of its own."""
    results: list[T] = []
    errors: list[Exception] = []

    def work() -> None:
        try:
            results.append(read())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work, name="read-model", daemon=True)
    thread.start()
    thread.join(seconds)
    if errors:
        raise errors[0]
    if not results:
        late = f"the model was not read within {format_duration(seconds)}"
        raise CommandError(f"{late}: check its disk or the network")
    return results[0]
