"""The reader's child for real cards: `python -m gpuledger.daemon.reader`."""

from contextlib import closing

from gpuledger.daemon.reader.child import serve
from gpuledger.gpus.nvidia.nvml import NvmlBackend, prepare_process

if __name__ == "__main__":
    prepare_process()
    with closing(NvmlBackend()) as backend:
        serve(backend)
