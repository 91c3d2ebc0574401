"""A log and the history in, causes and advice out."""

from gpuledger.explain.transcript import Transcript

__all__ = ["Transcript"]
