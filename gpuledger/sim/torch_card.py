"""The model engine's `WorkerDevice` on a real GPU, through torch."""


class TorchContext:
    """The calling process's memory on one visible GPU. Making one imports torch."""

    def __init__(self, ordinal: int) -> None:
        import torch

        self._torch = torch
        self._ordinal = ordinal
        self._blocks: list[torch.Tensor] = []
        # This creates the CUDA context, which must exist before the engine's snapshot.
        self.allocate(1)

    @property
    def uuid(self) -> str:
        return f"GPU-{self._torch.cuda.get_device_properties(self._ordinal).uuid}"

    def allocate(self, size_bytes: int) -> None:
        device = f"cuda:{self._ordinal}"
        self._blocks.append(self._torch.empty(size_bytes, dtype=self._torch.uint8, device=device))

    def free(self, size_bytes: int) -> None:
        """Give the newest blocks back to the driver. The size must be the sum of whole blocks."""
        while size_bytes > 0:
            size_bytes -= self._blocks.pop().numel()
        self._torch.cuda.empty_cache()

    def mem_get_info(self) -> tuple[int, int]:
        free_bytes, total_bytes = self._torch.cuda.mem_get_info(self._ordinal)
        return free_bytes, total_bytes
