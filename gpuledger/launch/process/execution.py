"""What the wrapper was started with, which the command must get back without Python's marks."""

import contextlib
import errno
import os
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

# Every signal but those that cannot be caught, that report the wrapper's own faults, or that stop
# a background job at the terminal.
RELAYED = frozenset(signal.valid_signals()) - {
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
    signal.SIGPIPE,
    signal.SIGXFSZ,
    signal.SIGTTIN,
    signal.SIGTTOU,
}


class Inherited(NamedTuple):
    environ: dict[str, str]
    blocked: set[int]
    on_terminal: bool  # it has a controlling terminal, whose keys signal the whole job


def take_over() -> Inherited:
    """Note what was inherited, and hold signals back until the supervisor waits for them."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
    # Where SIGCHLD is ignored the kernel reaps children itself, and their status is lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # A closed standard stream's number would go to the next socket, and the output with it.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    return Inherited(original_environ(), set(blocked), _has_terminal())


def original_environ() -> dict[str, str]:
    """The environment, less the LC_CTYPE that Python sets for itself in the C locale."""
    environ = dict(os.environ)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        entries = file.read().split(b"\0")
        environ.pop("LC_CTYPE", None)
        for entry in entries:
            if entry.startswith(b"LC_CTYPE="):
                environ["LC_CTYPE"] = os.fsdecode(entry.partition(b"=")[2])
    return environ


def execute(argv: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """Replace this process as a shell would, or raise OSError."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    program = locate(argv[0], environ)
    # The kernel allows a variable with no name, as `env =x` makes, but os.execve raises on it.
    environ = {name: value for name, value in environ.items() if name}
    try:
        os.execve(program, list(argv), environ)
    except OSError as error:
        if error.errno != errno.ENOEXEC or _is_binary(program):
            raise
    os.execve("/bin/sh", ["/bin/sh", program, *argv[1:]], environ)  # a script with no #! line


def locate(name: str, environ: Mapping[str, str]) -> str:
    """The file that `name` runs, or the OSError that running it would give."""
    folders = [""] if "/" in name else os.get_exec_path(environ)
    found = [path for folder in folders if os.path.exists(path := os.path.join(folder, name))]
    for path in found:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    code = errno.EACCES if found and name else errno.ENOENT
    raise OSError(code, os.strerror(code))


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
