"""Starts a command as a shell would, with the environment and signals that this process got."""

import contextlib
import errno
import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from gpuledger.errors import Failure


class Inherited(NamedTuple):
    environ: dict[str, str]
    blocked: set[int]
    on_terminal: bool  # it has a controlling terminal, whose keys signal the whole job


def take_over(signals: Iterable[int]) -> Inherited:
    """Record what was inherited, and block these signals until the caller waits for them."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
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


def split_assignments(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Split `X=1 cmd` into the command and its variables."""
    variables = {}
    while len(argv) > 1 and "=" in argv[0] and argv[0].partition("=")[0].isidentifier():
        name, _, variables[name] = argv[0].partition("=")
        argv = argv[1:]
    return argv, variables


def spawn(
    argv: Sequence[str],
    environ: Mapping[str, str],
    inherited: Inherited,
    prepare: Callable[[], None] = lambda: None,
) -> int:
    """Fork, call `prepare`, and execute. Return the PID, or raise OSError. Not thread-safe."""
    reader, writer = os.pipe()
    with open(reader, "rb") as errors:
        with open(writer, "wb"):
            if (pid := os.fork()) == 0:
                try:
                    prepare()
                    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                        signal.signal(signal.SIGINT, signal.SIG_DFL)
                    signal.pthread_sigmask(signal.SIG_SETMASK, inherited.blocked)
                    execute(argv, environ)
                except OSError as error:
                    os.write(writer, bytes([error.errno or 0]))
                finally:
                    os._exit(127)
        if code := errors.read():  # a successful exec closes the pipe with nothing written
            raise OSError(code[0], os.strerror(code[0]))
    return pid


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


def require(name: str, environ: Mapping[str, str]) -> None:
    """Raise the Failure that running `name` would give, if it is missing or not executable."""
    try:
        locate(name, environ)
    except OSError as error:
        raise Failure.cannot_execute(name, error.errno or 0) from None


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
