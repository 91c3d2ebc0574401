"""A ledger for GPU memory that inference engines share."""

__version__ = "0.2.0"
__all__ = ["DaemonUnavailable", "Lease", "LedgerError", "Refused", "Turn", "lease"]

# Every command imports this package, so it imports nothing itself: not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuledger.api.errors import DaemonUnavailable, LedgerError, Refused
    from gpuledger.client.lease import Lease, Turn, lease
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gpuledger.api import errors
        from gpuledger.client import lease

        return getattr(errors if hasattr(errors, name) else lease, name)

    def __dir__():
        return sorted({*globals(), *__all__})
