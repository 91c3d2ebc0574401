"""How a simulation reports a broken invariant, and the check that nothing grows."""


class Broken(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


def require(holds, invariant, *details):
    if not holds:
        raise Broken(invariant, " ".join(map(str, details)))


def require_nothing_kept(thing, path="ledger"):
    """A ledger whose node has long been empty holds nothing but its cards and what is usual."""
    if path == "ledger.cards":
        parts = thing
    elif isinstance(thing, dict | list | set):
        kept = [key for key in thing if key and not str(key).startswith("GPU-")]
        require(not kept or path == "ledger.usual", "growth", path, thing)
        return
    else:
        is_ours = path == "ledger" or type(thing).__module__.startswith("gpuledger")
        parts = vars(thing) if is_ours else {}
    for name, part in parts.items():
        if hasattr(part, "__dict__") or isinstance(part, dict | list | set):
            require_nothing_kept(part, f"{path}.{name}")
