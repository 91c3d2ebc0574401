"""The lease API from Python, on the standard library alone."""

from typing import TYPE_CHECKING

from gpuledger.api.errors import ApiError, DaemonUnavailable, LedgerError, Refused, SocketDenied

__all__ = [
    "ApiError",
    "Client",
    "DaemonUnavailable",
    "Document",
    "LedgerError",
    "Refused",
    "SocketDenied",
]

# The wrapper reads its options and forks its keeper before it imports the HTTP client.
if TYPE_CHECKING:
    from gpuledger.client.http import Client, Document
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gpuledger.client import http

        return getattr(http, name)
