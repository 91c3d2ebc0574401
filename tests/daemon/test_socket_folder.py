"""The socket, its lock and the launcher are put back if anything removes them."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import stat
import zipfile
from pathlib import Path

from gpuledger.daemon.socket_folder import SocketFolder
from gpuledger.units import GIB
from tests.daemon.test_serve import fetch
from tests.harness import needs_root, until

_SECONDS = 20


def is_locked(path):
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def replace_with_socket(path):
    sock = socket.socket(socket.AF_UNIX)
    sock.bind(f"{path}~")
    sock.listen()
    os.replace(f"{path}~", path)
    return sock


def test_whatever_is_deleted_or_replaced_is_restored_with_its_mode(make_host):
    host = make_host()
    path = Path(host.socket)
    folder, lock, launcher = path.parent, Path(f"{path}.lock"), path.with_name("gpuledger.pyz")
    folder.mkdir()
    folder.chmod(0o750)
    host.serve("--socket-mode", "640")
    host.client.create("a", host.gpus, bytes=GIB)

    def is_whole():
        return "a" in host.leases() and is_locked(lock) and zipfile.is_zipfile(launcher)

    def replace_with_files():
        for target in (path, lock, launcher):
            (host.folder / "draft").write_text("mine")
            os.replace(host.folder / "draft", target)

    for harm in (
        path.unlink,
        lock.unlink,
        lambda: (launcher.unlink(), replace_with_socket(path).close()),
        lambda: folder.rename(host.folder / "gone"),
        replace_with_files,
    ):
        harm()
        until(is_whole, _SECONDS)
        assert [stat.S_IMODE(x.stat().st_mode) for x in (folder, path)] == [0o750, 0o640]
    assert Path(host.logged("set_aside")[0]["kept_as"]).read_text() == "mine"
    assert fetch(f"{host.url}healthz")[0] == 200


def test_an_idle_daemon_retakes_the_stores_lock_if_its_file_is_deleted(host):
    lock = host.state_dir / "ledger.lock"
    lock.unlink()
    until(lambda: is_locked(lock), _SECONDS)
    second = host.cli("serve", "--state-dir", host.state_dir, "--socket", host.folder / "s")
    assert second.returncode == 78
    assert "another daemon is already using" in second.stderr


def test_a_daemon_that_lost_the_stores_lock_does_not_write_until_it_has_it_back(host):
    def store_problems():
        return [f["message"] for f in host.client.status()["findings"] if "store" in f["code"]]

    with open(host.state_dir / "draft", "w") as rival:
        fcntl.flock(rival, fcntl.LOCK_EX)
        os.replace(rival.name, host.state_dir / "ledger.lock")
        host.client.create("a", host.gpus, bytes=GIB)
        assert "another daemon is already using" in until(store_problems, _SECONDS)[0]
    until(lambda: not store_problems(), _SECONDS)
    host.daemon.destroy()
    host.serve()
    assert "a" in host.leases()


def test_two_daemons_in_one_folder_leave_each_others_launcher_alone(tmp_path):
    first, second = (SocketFolder(tmp_path / name, 0o660, None) for name in ("a.sock", "b.sock"))
    assert first.publish_launcher()
    assert not second.has_launcher()  # a daemon that starts writes its own
    assert second.publish_launcher()
    assert first.has_launcher()
    os.truncate(tmp_path / "gpuledger.pyz", 4096)
    assert not first.has_launcher()


def test_it_is_unhealthy_for_as_long_as_another_process_has_its_path(make_host):
    host = make_host()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(host.folder / "notify"))
        host.serve(env={"NOTIFY_SOCKET": systemd.getsockname()})

        def notifications():
            with contextlib.suppress(BlockingIOError):
                while True:
                    yield systemd.recv(99, socket.MSG_DONTWAIT)

        with replace_with_socket(host.socket) as other:
            assert [fetch(host.url + path)[0] for path in ("healthz", "readyz")] == [503, 503]
            list(notifications())
            other.settimeout(_SECONDS)
            for _ in range(2):  # the daemon probes it at each tick
                other.accept()[0].close()
            assert list(notifications()) == []
            (complaint,) = host.logged("socket_not_restored")
            assert "something else answers" in complaint["why"]
        until(lambda: b"WATCHDOG=1" in notifications())
    assert fetch(f"{host.url}healthz")[0] == 200
    assert host.client.status()["gpus"]


def test_a_daemon_that_stops_leaves_anothers_socket_in_place(host):
    with replace_with_socket(host.socket):
        host.daemon.terminate()
        assert host.daemon.wait() == 0
        assert os.path.exists(host.socket)


@needs_root
def test_it_does_not_serve_from_a_folder_that_another_user_has_put_in_place(host):
    folder, planted = Path(host.socket).parent, host.folder / "planted"
    planted.mkdir()
    os.chown(planted, 12345, 12345)
    host.daemon.send_signal(signal.SIGSTOP)
    shutil.rmtree(folder)
    planted.rename(folder)
    host.daemon.send_signal(signal.SIGCONT)
    (complaint,) = until(lambda: host.logged("socket_not_restored"), _SECONDS)
    assert "a folder of user 12345" in complaint["why"]
    assert list(folder.iterdir()) == []
