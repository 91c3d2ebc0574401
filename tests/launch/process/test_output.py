"""Output on pipes and on a terminal."""

import contextlib
import fcntl
import os
import random
import re
import signal
import struct
import subprocess
import termios

import psutil
import pytest

from gpuledger.launch.process.log_tail import LogTail
from tests.harness import GPULEDGER, until
from tests.launch.driving import is_alive, python

pytestmark = pytest.mark.fresh_clients


def test_output_arrives_byte_for_byte_and_the_streams_stay_apart(bench):
    noise = random.Random(1).randbytes(3 << 20) + b"\r\x1b[31mno line end"
    (bench.folder / "noise").write_bytes(noise)
    job = bench.alone("--", "sh", "-c", 'cat "$0"; echo complaint >&2', bench.folder / "noise")
    assert job.wait() == 0
    assert job.log.read_bytes() == noise
    assert "\ncomplaint\n" in job.err


def test_streams_that_share_a_file_keep_their_order(bench):
    command = python("for n in range(2000): os.write(1 + n % 2, b'%d\\n' % n)")
    job = bench.alone("--", *command, stderr=subprocess.STDOUT)
    assert job.wait() == 0
    assert re.findall(r"^\d+$", job.out, re.MULTILINE) == [str(n) for n in range(2000)]


def test_half_a_line_from_python_arrives_while_the_command_runs(bench):
    code = "print('loading 40%', end=''); os.write(2, b'printed'); time.sleep(600)"
    bare, wrapped = bench.job(*python(code)), bench.alone("--", *python(code))
    bare.sees("printed")
    wrapped.sees("loading 40%")
    assert bare.out == ""


def test_a_reader_that_leaves_breaks_the_commands_pipe(bench):
    job = bench.alone("--", "yes", stdout=subprocess.PIPE)
    job.stdout.read(10)
    job.stdout.close()
    assert job.wait() == 128 + signal.SIGPIPE


def test_a_full_disk_does_not_stop_the_command(bench):
    with open("/dev/full", "wb") as full:
        job = bench.alone("--", "head", "-c", "1000000", "/dev/zero", stdout=full)
    assert job.wait() == 0


def test_a_stalled_reader_delays_neither_signals_nor_the_exit(bench):
    job = bench.alone("--", "yes", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def unread_bytes():
        return struct.unpack("i", fcntl.ioctl(job.stdout, termios.FIONREAD, bytes(4)))[0]

    until(lambda: unread_bytes() > 32 << 10)
    assert job.stop() == 128 + signal.SIGTERM


@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_reader_gets_everything_after_the_command_has_ended(bench, blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    script = "echo pid $$ >&2; exec head -c 50000 /dev/zero"
    job = bench.alone("--", "sh", "-c", script, stdout=writer)
    os.close(writer)
    command = job.sees(r"pid (\d+)")[1]
    until(lambda: not is_alive(command))
    with open(reader, "rb") as pipe:
        assert len(pipe.read()) == 50000
    assert job.wait() == 0


def test_the_excerpt_keeps_the_start_up_and_the_tail_of_any_flood():
    excerpt = LogTail()
    for started, first, last in ((False, b"launch\n", b"sized\n"), (True, b"serving\n", b"oom\n")):
        for lines in (first, *[b"chatter\n" * 8000] * 200, last):
            excerpt.add(lines, started=started)
    kept = list(excerpt.lines())
    assert [line for line in kept if line != "chatter"] == ["launch", "sized", "oom"]
    assert sum(map(len, kept)) < 2 << 20


class Terminal:
    """An interactive shell on a pseudo-terminal, as a person has."""

    def __init__(self, bench):
        self._master, slave = os.openpty()
        os.set_blocking(self._master, False)
        self.resize(40, 100)
        self.screen = b""
        self.shell = bench.job(
            *("bash", "--norc", "--noediting", "-i"),
            env={"PS1": "prompt> ", "HISTFILE": os.devnull},
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def shows(self, pattern):
        def found():
            with contextlib.suppress(BlockingIOError):
                self.screen += os.read(self._master, 65536)
            return re.search(pattern, self.screen)

        return until(found)

    def close(self):
        os.close(self._master)


INTERACTIVE = """
import os, signal, sys
heard = {signal.SIGINT, signal.SIGWINCH, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print(f"engine {os.getpid()} tty {sys.stdout.isatty()} {sys.stderr.isatty()}")
print("\\x1b[32mgreen\\x1b[0m 10%\\r20%")
print("answer", input(), "width", os.get_terminal_size().columns)
while (got := signal.sigwaitinfo(heard)).si_signo != signal.SIGUSR1:
    print(signal.Signals(got.si_signo).name, "from", got.si_pid, os.get_terminal_size().columns)
sys.exit(9)
"""


@pytest.fixture
def terminal(bench):
    (bench.folder / "engine.py").write_text(INTERACTIVE)
    terminal = Terminal(bench)
    run = f"{GPULEDGER} run --connect-timeout 0 --ready-log green"
    terminal.type(f"{run} -- {python('')[0]} -S {bench.folder}/engine.py\n")
    terminal.engine = psutil.Process(int(terminal.shows(rb"engine (\d+) tty True True")[1]))
    terminal.type("yes\n")
    terminal.shows(rb"answer yes width 100")
    yield terminal
    terminal.close()


def test_on_a_terminal_colours_size_and_ctrl_c_are_as_without_the_wrapper(terminal):
    assert b"\x1b[32mgreen\x1b[0m 10%\r20%\r\n" in terminal.screen
    terminal.resize(40, 132)
    terminal.shows(rb"SIGWINCH from \d+ 132")
    terminal.type("\x03")
    terminal.shows(rb"SIGINT from 0")
    terminal.engine.parent().parent().send_signal(signal.SIGUSR1)
    terminal.type("echo status=$?\n")
    terminal.shows(rb"status=9")
    assert terminal.screen.count(b"SIGINT") == 1


def test_ctrl_z_stops_the_job_and_fg_resumes_it(terminal):
    terminal.type("\x1a")
    terminal.shows(rb"Stopped")
    until(lambda: terminal.engine.status() == psutil.STATUS_STOPPED)
    terminal.type("fg; echo status=$?\n")
    until(lambda: terminal.engine.status() != psutil.STATUS_STOPPED)
    terminal.engine.send_signal(signal.SIGUSR1)
    terminal.shows(rb"status=9")
