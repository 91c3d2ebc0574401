"""Identity, ancestry and exits of real processes."""

import errno
import json
import os
import resource
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from gpuledger.daemon.reader.process_cache import ProcessCache
from gpuledger.linux import proc
from gpuledger.linux.identity import ProcessId
from gpuledger.linux.pidfd import ExitWatch
from gpuledger.linux.proc import ancestors, identify, pid_in_namespace, uid_of
from tests.daemon.reader.waiting import until

IDLE = ("sh", "-c", "echo; read line")
UNSHARE = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
NOBODYS_PID = 1 << 23


def python(code):
    return sys.executable, "-c", f"import ctypes, os, threading\n{code}"


def needs_unshare():
    if subprocess.run(["sh", "-c", " ".join([*UNSHARE, "true"])], capture_output=True).returncode:
        pytest.skip("this user may not make a PID namespace")


def kill_without_reaping(process):
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)


@contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def watch():
    watch = ExitWatch()
    yield watch
    watch.close()


def test_a_stopped_process_is_alive_and_a_zombie_is_not(spawn):
    process = spawn(*IDLE)
    identity = identify(process.pid)
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    assert identify(process.pid) == identity == (process.pid, identity.start_ticks)
    kill_without_reaping(process)
    assert identify(process.pid) is None


def test_a_process_whose_first_thread_has_ended_is_alive(spawn):
    code = "threading.Thread(target=os.read, args=(0, 1)).start(); print(flush=True)"
    process = spawn(*python(code + "; ctypes.CDLL(None).pthread_exit(0)"))
    until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
    assert identify(process.pid)


@pytest.mark.parametrize("pid", [NOBODYS_PID, 0, -1])
def test_nothing_is_known_of_a_pid_that_nobody_has(pid):
    assert (identify(pid), ancestors(pid), uid_of(pid), pid_in_namespace(pid)) == (
        (None, (), None, None)
    )


def test_ancestors_begin_with_the_parent(spawn):
    shell = spawn("sh", "-c", "sh -c 'echo $$; read line'; :")
    chain = ancestors(int(shell.line))
    assert chain[:2] == (identify(shell.pid), identify(os.getpid()))
    assert chain[2:] == ancestors(os.getpid())


def test_descendants_are_the_live_ones_with_parents_first(spawn):
    shell, zombie = spawn("sh", "-c", "sh -c 'echo $$; read line'; :"), spawn(*IDLE)
    kill_without_reaping(zombie)
    pids = [process.id.pid for process in proc.descendants()]
    assert pids.index(shell.pid) < pids.index(int(shell.line))
    assert zombie.pid not in pids
    assert [process.id.pid for process in proc.descendants(shell.pid)] == [int(shell.line)]
    assert proc.descendants(since_ticks=proc.now_ticks() + 1) == []


def test_what_a_process_writes_is_counted(spawn):
    code = "open(os.devnull, 'wb').write(bytes(9 << 20)); print(flush=True); input()"
    assert 9 << 20 < proc.written_bytes(spawn(*python(code)).pid) < 10 << 20
    assert proc.written_bytes(NOBODYS_PID) == proc.anonymous_bytes(NOBODYS_PID) == 0


@pytest.mark.parametrize("name", [b") Z 1 (", b"\xff\xfe cut \xe2\x82", b"a\rUid: 7 7\nb"])
def test_no_name_can_confuse_the_parsers_or_json(spawn, name):
    process = spawn(*python(f"ctypes.CDLL(None).prctl(15, {name!r}); print(flush=True); input()"))
    (described,) = ProcessCache().describe({process.pid: 1})
    assert described.id == identify(process.pid)
    assert described.name == name.decode(errors="replace")
    assert json.dumps(described.name, ensure_ascii=False).encode()
    assert (uid_of(process.pid), described.ancestors[0].pid) == (os.geteuid(), os.getpid())


@pytest.mark.skipif(os.geteuid() != 0, reason="changing user takes root")
def test_the_user_is_the_effective_one(spawn):
    assert uid_of(spawn(*python("os.seteuid(4242); print(flush=True); input()")).pid) == 4242


def test_a_nested_namespace_is_told_from_the_hosts(spawn):
    needs_unshare()
    code = "from gpuledger.linux.proc import *"
    code += "; print(in_host_pid_namespace(), boot_id(), flush=True); input()"
    outer = spawn(*UNSHARE, *python(code))
    (inner,) = psutil.Process(outer.pid).children()
    assert outer.line.decode().split() == ["False", proc.boot_id()]
    assert pid_in_namespace(inner.pid)[-2:] == (inner.pid, 1)


def test_own_ancestors_are_found_in_a_namespace_without_its_own_proc(spawn):
    needs_unshare()
    code = "from gpuledger.linux.proc import own_ancestors"
    code += "; print(os.getppid(), *(p.id.pid for p in own_ancestors()), flush=True); input()"
    outer = spawn(*UNSHARE[:-1], *python(code))
    assert list(map(int, outer.line.split()))[:3] == [0, outer.pid, os.getpid()]


def test_a_reused_pid_is_another_process():
    needs_unshare()
    code = """
import subprocess
from gpuledger.daemon.reader.process_cache import ProcessCache
from gpuledger.linux.proc import identify
from gpuledger.linux.pidfd import ExitWatch

def start_as_pid_100():
    with open("/proc/sys/kernel/ns_last_pid", "w") as file:
        file.write("99")
    return subprocess.Popen(["sleep", "600"])

cache, watch, process = ProcessCache(), ExitWatch(), start_as_pid_100()
(old,) = cache.describe({100: 1})
assert watch.add(old.id)
while identify(100) == old.id:  # a start time is only as fine as a clock tick
    process.kill()
    process.wait()
    process = start_as_pid_100()
(new,) = cache.describe({100: 1})
assert new.id == identify(100) != old.id
assert watch.exited() == [old.id]
assert not watch.add(old.id) and watch.add(new.id)
"""
    subprocess.run([*UNSHARE, *python(code)], check=True)


def test_a_listed_pid_keeps_its_identity_after_it_leaves_proc_until_it_is_unlisted(spawn):
    process, cache = spawn(*IDLE), ProcessCache()
    (alive,) = cache.describe({process.pid: 5, NOBODYS_PID: 7})
    process.kill()
    process.wait()
    cache.keep_only([alive])
    (dead,) = cache.describe({process.pid: 3})
    assert (dead.id, dead.name, dead.used_bytes) == (alive.id, "sh", 3)
    cache.keep_only([])
    assert cache.describe({process.pid: 3}) == ()


def test_an_exit_makes_the_watch_readable_and_is_reported_once(spawn, watch):
    dying, staying = spawn(*IDLE), spawn(*IDLE)
    identity = identify(dying.pid)
    assert all(map(watch.add, [identity, identity, identify(staying.pid)]))
    assert (select.select([watch], [], [], 0)[0], watch.exited()) == ([], [])
    dying.kill()
    assert select.select([watch], [], [], 60)[0]
    assert (watch.exited(), watch.exited()) == ([identity], [])
    assert not select.select([watch], [], [], 0)[0]
    assert not watch.add(identity)


def test_a_discarded_process_is_not_reported_and_leaves_no_descriptor(spawn, watch):
    process = spawn(*IDLE)
    identity, descriptors = identify(process.pid), psutil.Process().num_fds()
    watch.add(identity)
    assert not watch.add(ProcessId(process.pid, identity.start_ticks - 1))
    watch.discard(identity)
    watch.discard(identity)
    kill_without_reaping(process)
    assert (watch.exited(), psutil.Process().num_fds()) == ([], descriptors)


def test_exits_are_found_in_proc_on_a_kernel_without_pidfds(spawn, watch, monkeypatch):
    def refuse(pid):
        raise OSError(errno.ENOSYS, "no such call")

    monkeypatch.setattr("gpuledger.linux.pidfd.open_pidfd", refuse)
    process = spawn(*IDLE)
    identity = identify(process.pid)
    assert (watch.add(identity), watch.exited()) == (True, [])
    kill_without_reaping(process)
    assert (watch.exited(), watch.exited()) == ([identity], [])


def test_running_out_of_descriptors_is_not_taken_for_a_death(spawn, watch):
    process, cache = spawn(*IDLE), ProcessCache()
    (known,) = cache.describe({process.pid: 1})
    with no_descriptors():
        assert (watch.add(known.id), watch.exited()) == (True, [])
        assert cache.describe({process.pid: 1}) == (known,)
        process.kill()
        process.wait()
        assert watch.exited() == [known.id]
