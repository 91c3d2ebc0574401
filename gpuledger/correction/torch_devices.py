"""Maps torch's CUDA ordinals to a lease's GPUs."""

from collections.abc import Sequence


def leased_gpu(ordinal: int, uuids: Sequence[str]) -> str | None:
    """Return the UUID of the lease's GPU with this ordinal, or None if it is not leased.

    CUDA may number the cards differently from NVML, so they are matched by UUID. Raises ValueError
    if torch does not say enough to match them.
    """
    import torch

    uuid = getattr(torch.cuda.get_device_properties(ordinal), "uuid", None)
    for leased in uuids:
        if uuid is not None and str(uuid).lower() == leased[4:].lower():
            return leased
    # Older torch gives no UUID, and a MIG instance may show its card's.
    if uuid is None or uuids[0].startswith("MIG-"):
        if torch.cuda.device_count() == len(uuids) == 1:
            return uuids[0]
        raise ValueError(
            "torch does not say which GPU is which: upgrade it, or show it only the lease's GPU"
        )
    return None
