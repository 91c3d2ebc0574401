"""What the engines' plugins share: patching a method, and pointing a meter at a CUDA device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from gpuledger.correction.meter import CannotCorrect, Meter
from gpuledger.correction.torch_devices import leased_gpu

Call = Callable[..., Any]


def wrap(owner: Any, name: str, around: Call) -> None:
    """Make `owner.name(...)` call `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapped)


@contextlib.contextmanager
def wrapping(meter: Meter, owner: Any, name: str, around: Call) -> Iterator[None]:
    """Apply `wrap` within a block. If patching fails, the meter gives up and the block runs."""
    with contextlib.ExitStack() as undo:
        if meter.is_correcting:
            with meter.guard():
                own = vars(owner).get(name)
                wrap(owner, name, around)
                if own is None:  # the original is inherited, so deleting the patch uncovers it
                    undo.callback(delattr, owner, name)
                else:
                    undo.callback(setattr, owner, name, own)
        yield


def attach(meter: Meter, ordinal: int) -> None:
    """Point the meter at this CUDA device."""
    import torch

    def find(uuids: list[str]) -> str | None:
        # On an integrated GPU the engine's host memory counts too, and NVML does not show it.
        if getattr(torch.cuda.get_device_properties(ordinal), "is_integrated", False):
            raise CannotCorrect("its GPU shares the host's memory")
        try:
            return leased_gpu(ordinal, uuids)
        except ValueError as error:
            raise CannotCorrect(str(error)) from None

    meter.attach(find, lambda: int(torch.cuda.memory_allocated(ordinal)))
