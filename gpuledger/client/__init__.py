"""The lease API from Python, on the standard library alone."""

from gpuledger.api.errors import ApiError, DaemonUnavailable, LedgerError, Refused, SocketDenied
from gpuledger.client.http import Client, Document

__all__ = [
    "ApiError",
    "Client",
    "DaemonUnavailable",
    "Document",
    "LedgerError",
    "Refused",
    "SocketDenied",
]
