"""The wrapper as a parent: exit status, signals, orphans, and what the command inherits."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.harness import GPULEDGER, UNSHARE, needs_namespaces, until
from tests.launch.driving import is_alive, python

pytestmark = pytest.mark.fresh_clients

# A worker that has left the session, lost its parent and ignores SIGTERM.
DETACHES_A_WORKER = """
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        if sys.argv[1:] == ["stubborn"]:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(1, b"worker %d\\n" % os.getpid())
        time.sleep(600)
    os._exit(0)
os.wait()
os.write(1, b"main %d\\n" % os.getpid())
time.sleep(600)
"""

COUNTS_SIGNALS = """
heard = {getattr(signal, "SIG" + name) for name in "HUP INT QUIT USR1 RTMIN TERM".split()}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print("listening")
while (number := signal.sigwait(heard)) != signal.SIGTERM:
    print("got", int(number))
sys.exit(7)
"""


def pids(job):
    return int(job.sees(r"^main (\d+)")[1]), int(job.sees(r"^worker (\d+)")[1])


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -SEGV $$", 139)]
)
def test_it_exits_with_the_commands_status(bench, script, status):
    assert bench.alone("--", "sh", "-c", script).wait() == status


def test_a_command_that_cannot_run_gets_the_shells_status_and_one_line(bench):
    data, broken = bench.folder / "data", bench.folder / "broken"
    data.write_text("not a program")
    broken.write_text("#!/no/such/interpreter\n")
    broken.chmod(0o755)
    missing, forbidden = bench.run("--", "no-such-engine"), bench.run("--", data)
    late = bench.alone("--", broken)
    assert (missing.wait(), forbidden.wait(), late.wait()) == (127, 126, 127)
    assert missing.err.count("\n") == forbidden.err.count("\n") == 1
    assert f"cannot run {broken}" in late.err


def test_a_script_with_no_interpreter_line_runs_as_it_does_in_a_shell(bench):
    script = bench.folder / "serve"
    script.write_text('echo "ran $1"\n')
    script.chmod(0o755)
    job = bench.alone("--", script, "well")
    assert (job.wait(), job.out) == (0, "ran well\n")


def test_signals_are_forwarded_and_the_command_decides_what_they_mean(bench):
    job = bench.alone("--", *python(COUNTS_SIGNALS))
    job.sees("listening")
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT, signal.SIGRTMIN, signal.SIGINT):
        job.send_signal(number)
        job.sees(f"got {int(number)}$")
    assert job.stop() == 7


def test_a_signal_to_the_wrappers_group_arrives_once(bench):
    job = bench.alone("--", *python(COUNTS_SIGNALS))
    job.sees("listening")
    os.killpg(job.pid, signal.SIGRTMIN)  # queued, so a second copy would not be merged
    job.sees("got")
    job.send_signal(signal.SIGUSR1)
    job.sees(f"got {int(signal.SIGUSR1)}$")
    assert job.out.count(f"got {int(signal.SIGRTMIN)}") == 1


def test_without_the_wrapper_a_worker_outlives_its_engine(bench):
    main, worker = pids(job := bench.job(*python(DETACHES_A_WORKER)))
    os.kill(main, signal.SIGKILL)
    job.wait()
    survived = is_alive(worker)
    os.kill(worker, signal.SIGKILL)
    assert survived


def test_what_the_command_leaves_behind_is_stopped_and_nothing_else(bench):
    # The bystander is the wrapper's own child, inherited through exec.
    shell = ("sh", "-c", 'sleep 600 & echo "bystander $!"; exec "$@"', "sh")
    job = bench.alone("--", *python(DETACHES_A_WORKER, "stubborn"), prefix=shell)
    (main, worker), bystander = pids(job), int(job.sees(r"bystander (\d+)")[1])
    os.kill(main, signal.SIGKILL)
    assert job.wait() == 137
    spared = is_alive(bystander)
    os.kill(bystander, signal.SIGKILL)
    assert spared
    assert not is_alive(worker)
    assert "stopped 1 process that the command left behind" in job.err


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_wrapper_takes_the_engine_and_its_workers_with_it(bench, kill):
    job = bench.alone("--", *python(DETACHES_A_WORKER, "stubborn"))
    family = [*pids(job), *(child.pid for child in psutil.Process(job.pid).children())]
    kill(job.pid, signal.SIGKILL)
    until(lambda: not any(map(is_alive, family)))


def test_a_killed_keeper_does_too(bench):
    job = bench.alone("--", *python(DETACHES_A_WORKER))
    main, worker = pids(job)
    psutil.Process(main).parent().kill()
    assert job.wait() == 137
    assert not is_alive(main)
    assert not is_alive(worker)


def test_orphans_are_reaped_while_the_command_runs(bench):
    _, worker = pids(bench.alone("--", *python(DETACHES_A_WORKER)))
    os.kill(worker, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(worker))


@needs_namespaces
def test_as_pid_1_it_forwards_sigterm_and_reaps_strangers(bench):
    job = bench.alone("--", *python(COUNTS_SIGNALS), prefix=UNSHARE)
    job.sees("listening")
    (init,) = psutil.Process(job.pid).children()
    # As `docker exec` does: the orphan is nobody's but PID 1's.
    bench.job("nsenter", "-t", init.pid, "-p", "sh", "-c", "sleep 600 &").wait()
    (orphan,) = until(lambda: [p for p in init.children() if p.name() == "sleep"])
    orphan.kill()
    until(lambda: not psutil.pid_exists(orphan.pid))
    init.terminate()
    assert job.wait() == 7


@needs_namespaces
def test_leftovers_are_found_where_proc_is_another_namespaces(bench):
    script = "setsid sleep 600 & exit 5"
    job = bench.alone("--", "sh", "-c", script, prefix=UNSHARE[:3])
    assert job.wait() == 5
    assert "stopped 1 process" in job.err


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_the_command_inherits_what_it_would_without_the_wrapper(bench, disabled):
    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})

    def marks(*wrapper):
        env = {"LANG": "C", "GPULEDGER_DISABLE": disabled}
        commands = (
            ("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"),
            ("ls", "/proc/self/fd"),
            ("env",),
        )
        with open(os.devnull) as extra:
            options = {"env": env, "preexec_fn": prepare, "pass_fds": [extra.fileno()]}
            jobs = [bench.job(*wrapper, *command, **options) for command in commands]
        assert [job.wait() for job in jobs] == [0, 0, 0]
        return {line for job in jobs for line in job.out.splitlines()}

    for name in ("LC_ALL", "LC_CTYPE"):
        bench.environ.pop(name, None)
    bare, wrapped = marks(), marks(GPULEDGER, "run", "--connect-timeout", "0", "--")
    added = {line for line in wrapped - bare if not line.startswith("GPULEDGER_")}
    assert bare <= wrapped
    assert added == (set() if disabled == "1" else {"PYTHONUNBUFFERED=1"})


def test_disabled_it_becomes_the_command_and_says_nothing(bench):
    command = python("import json; print(json.dumps([os.getpid(), os.environ['A']]))")
    job = bench.run("--memory", "nonsense", "--", "A=b", *command, env={"GPULEDGER_DISABLE": "1"})
    assert (job.wait(), json.loads(job.out), job.err) == (0, [job.pid, "b"], "")
    assert not bench.run_folder.exists()


def test_stdin_is_the_commands(bench):
    job = bench.alone("--", "cat", stdin=subprocess.PIPE)
    job.communicate(b"a prompt\n")
    assert (job.wait(), job.out) == (0, "a prompt\n")


def test_it_runs_with_its_standard_streams_closed_and_sigchld_ignored(bench):
    def prepare():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.closerange(0, 3)

    assert bench.alone("--", "sh", "-c", "echo lost; exit 4", preexec_fn=prepare).wait() == 4
