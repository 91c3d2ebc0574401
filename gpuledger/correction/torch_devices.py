"""Which of a lease's GPUs a CUDA ordinal is, by torch's word."""

from collections.abc import Sequence


def leased_gpu(ordinal: int, uuids: Sequence[str]) -> str | None:
    """CUDA's numbers need not be NVML's, so only the UUID says which card this is."""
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
