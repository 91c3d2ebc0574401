"""Reaps and stops this process's descendants."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator

from gpuledger.linux import proc
from gpuledger.linux.identity import ProcessId

# A process that is stuck in the driver survives SIGKILL, so the wait for it has a limit.
# The daemon keeps the lease draining for as long as such a process holds memory.
_UNKILLABLE_SECONDS = 10


def reap() -> Iterator[tuple[int, int]]:
    """Collect the children that have ended: (PID, exit status, with 128+N for a signal)."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            yield ended[0], code if code >= 0 else 128 - code


def stop(find: Callable[[], list[proc.Stat]], grace_seconds: float) -> int:
    """Send SIGTERM, then SIGKILL, until `find` returns no process. Returns how many there were."""
    kill_at = time.monotonic() + grace_seconds
    signalled: set[ProcessId] = set()
    # An empty result is checked twice: a process that forks and exits can evade one scan of /proc.
    while (left := find() or find()) and time.monotonic() < kill_at + _UNKILLABLE_SECONDS:
        for process in left:
            if time.monotonic() >= kill_at:
                send(process.id, signal.SIGKILL)
            elif process.id not in signalled:
                send(process.id, signal.SIGTERM)
                send(process.id, signal.SIGCONT)
            signalled.add(process.id)
        time.sleep(0.02)
    return len(signalled)


def send(process: ProcessId, number: int) -> None:
    """Signal a process, if it is still there and this user may."""
    with contextlib.suppress(OSError):
        # An open /proc/PID pins the process, so the signal cannot reach one that reuses its PID.
        handle = os.open(f"/proc/{process.pid}", os.O_RDONLY)
        try:
            if proc.identify(process.pid) == process:
                signal.pidfd_send_signal(handle, number)
        except (AttributeError, OSError) as error:
            # An old kernel, a seccomp filter, or a Python that was built without the call.
            # kill(2) is safe only where /proc numbers processes as this namespace does.
            if proc.own_pid() == os.getpid() and not isinstance(error, ProcessLookupError):
                os.kill(process.pid, number)
        finally:
            os.close(handle)
