"""What a reservation is for: `unit:ollama.service`, `pid:4121` and the like."""

import re
from typing import NamedTuple

MAX_SELECTORS = 16

# The most specific first. A lease is matched as a whole, so `lease` competes with no other kind.
_FORMS = {
    "lease": (r"[A-Za-z0-9._:/@-]{1,128}", "a lease's name"),
    "pid": (r"[1-9][0-9]{0,6}", "a PID"),
    "container": (r"[0-9a-f]{12,64}", "a container's id, as `docker ps` shows it, not its name"),
    "pod": (r"[0-9a-f-]{32,36}", "a pod's metadata.uid, not its name"),
    "unit": (r"[A-Za-z0-9:_.@\\-]{1,255}", "a systemd service"),
    "process": (r"[^\0\n/]{1,255}", "a process's name, as `ps -o comm` shows it"),
    "user": (r"[0-9]{1,10}", "a user's number, as `id -u` shows it"),
}
KINDS = tuple(_FORMS)
_NAME_BYTES = 15  # the kernel cuts a process's name to this


class Selector(NamedTuple):
    kind: str
    value: str

    def __str__(self) -> str:
        return f"{self.kind}:{self.value}"


def parse_selector(text: str) -> Selector:
    """Read `KIND:VALUE`, in the form that the daemon compares. Raises ValueError with the fix."""
    kind, _, value = text.strip().partition(":")
    if kind not in _FORMS:
        kinds = ", ".join(f"{known}:" for known in KINDS)
        raise ValueError(f"{text!r} is not a selector: begin it with one of {kinds}")
    pattern, meaning = _FORMS[kind]
    if not re.fullmatch(pattern, value):
        raise ValueError(f"{text!r} is not a selector: after {kind}: comes {meaning}")
    if kind == "unit" and not value.endswith(".service"):
        value += ".service"
    elif kind == "container":
        value = value[:12]
    elif kind == "process":
        value = value.encode()[:_NAME_BYTES].decode(errors="replace")
    return Selector(kind, str(int(value)) if kind == "user" else value)
