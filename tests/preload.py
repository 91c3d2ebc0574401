"""The fork server: `python -m tests.preload ROLE`, with its connection to `tests.forked` as stdin.

It imports a role's modules once. Each fork then runs a program as a new interpreter would.
"""

import atexit
import builtins
import functools
import gc
import importlib
import io
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import tempfile
import types
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path

from tests.forked import COMMANDS

_CLIENT_COMMANDS = ("run", "turn", "release", "status")
_CLIENT_PACKAGES = ("client", "engines", "gpus", "launch")


def _import_clients():
    for command in _CLIENT_COMMANDS:
        importlib.import_module(f"gpuledger.cli.{command}")
    for name in _CLIENT_PACKAGES:
        package = importlib.import_module(f"gpuledger.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    for name in ("gpuledger.sim.hold", "encodings.idna", "pynvml"):
        importlib.import_module(name)


def _import_daemons():
    from gpuledger.daemon import bundle
    from gpuledger.daemon.reader.link import NVML_CHILD

    for command in COMMANDS:
        importlib.import_module(f"gpuledger.cli.{command}")
    for name in ("encodings.idna", "importlib.readers"):
        importlib.import_module(name)
    bundle.build = functools.cache(bundle.build)
    bundle.build()
    bundle.publish = bundle.write  # a child process would build it again
    _fork_first_child(NVML_CHILD)


def _fork_first_child(argv):
    """Make a daemon's first NVML child a fork of the daemon. Later children are new interpreters.

    Popen forks and sets the child up as usual. The child then runs its module in place of the exec.
    """
    runpy.run_module(argv[-1])  # not as __main__, so this only imports what the module needs
    real_popen = subprocess.Popen

    def run_in_place_of_exec():
        gc.freeze()  # or the daemon's garbage would close descriptors that are the child's by then
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        for descriptor in sorted(map(int, os.listdir("/proc/self/fd")))[3:]:
            os.closerange(descriptor, descriptor + 1)  # Popen takes this for a successful exec
        os._exit(_exit_status(lambda: _run(argv)))

    class Popen(real_popen):
        def __init__(self, args, **options):
            if tuple(args) == argv and "env" not in options:
                subprocess.Popen = real_popen
                options["preexec_fn"] = run_in_place_of_exec
            super().__init__(args, **options)

    subprocess.Popen = Popen


def _serve(connection):
    """Answer requests. This returns only in a fork, with its argv and rules."""
    while True:
        try:
            verb, *arguments = connection.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        if verb == "reap":
            pid, status = os.waitpid(*arguments, os.WNOHANG)
            connection.send(os.waitstatus_to_exitcode(status) if pid else None)
            continue
        streams = [reduction.recv_handle(connection) for _ in range(3)]
        if os.fork() == 0:
            argv, env, directory, rules = arguments
            _become(argv[0], env, directory, streams)
            connection.send(os.getpid())  # only now is it safe to signal its process group
            connection.close()
            return argv, rules
        for descriptor in streams:
            os.close(descriptor)


def _become(program, env, directory, streams):
    """Give this fork the session, name, environment and streams of a new process."""
    os.setsid()
    os.chdir(directory)
    Path("/proc/self/comm").write_text(Path(program).name)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # it caches $TMPDIR
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    unbuffered = bool(env.get("PYTHONUNBUFFERED"))
    sys.stdin = sys.__stdin__ = _reopen(sys.stdin, "rb")
    sys.stdout = sys.__stdout__ = _reopen(sys.stdout, "wb", unbuffered)
    sys.stderr = sys.__stderr__ = _reopen(sys.stderr, "wb", unbuffered)
    sys.stderr.reconfigure(line_buffering=not unbuffered)


def _reopen(stream, mode, unbuffered=False):
    file = open(stream.fileno(), mode, 0 if unbuffered else -1, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(file, stream.encoding, stream.errors, "\n", write_through=unbuffered)


def _run(argv):
    """Run a command line as Python would."""
    match argv:
        case [_, "-c", code, *arguments]:
            sys.argv, sys.path[0] = ["-c", *arguments], ""
            module = sys.modules["__main__"] = types.ModuleType("__main__")
            module.__builtins__ = builtins
            exec(code, vars(module))
        case [_, "-m", name, *arguments]:
            sys.argv = ["-m", *arguments]
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = argv
            exec(Path(script).read_text(), {"__name__": "__main__"})


def _exit_status(program):
    """Call the program, and return the status with which Python would exit."""
    try:
        program()
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def _exit_without_teardown(statuses):
    """Run as the last exit handler. Freeing every module would copy every page of the server's."""
    if statuses:
        for stream in (sys.stdout, sys.stderr):
            if not stream.closed:
                stream.flush()
        os._exit(*statuses)


def main(role):
    statuses = []
    atexit.register(_exit_without_teardown, statuses)
    {"clients": _import_clients, "daemons": _import_daemons}[role]()
    connection = Connection(os.dup(0))
    gc.freeze()  # a collection in a fork would copy every page
    argv, rules = _serve(connection)
    if rules:
        serve = sys.modules["gpuledger.cli.serve"]
        serve.Rules = functools.partial(serve.Rules, **rules)
    statuses.append(_exit_status(lambda: _run(argv)))
    sys.exit(*statuses)


if __name__ == "__main__":
    main(sys.argv[1])
