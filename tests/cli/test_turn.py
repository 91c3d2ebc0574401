import signal
import sys
import urllib.request

import pytest

from gpuledger.units import GIB
from tests.client.driving import claim, cold, node, proceed, program, running, starting
from tests.harness import GPULEDGER, UNSHARE, free_port, needs_namespaces, until

__all__ = ["cold", "node"]

POST = "import sys, http.client as h; c = h.HTTPConnection('127.0.0.1', sys.argv[1]);" + (
    "c.request('POST', sys.argv[2]); sys.exit(c.getresponse().status != 200)"
)


def post(port, path):
    return [sys.executable, "-S", "-c", POST, port, path]


def is_sleeping(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/is_sleeping") as reply:
        return b"true" in reply.read()


def turn(host, *args):
    return host.spawn(GPULEDGER, "turn", *args)


def held(host, *flags):
    """A turn whose command runs until `proceed`."""
    return turn(host, *flags, "--", "sh", "-c", "echo began; read line")


@pytest.mark.longest
def test_three_engines_that_each_need_most_of_a_card_share_it_by_sleeping(node):
    ports = {}

    def sleep(name):
        done = node.cli("turn", name, "--claim", "1GiB", "--", *post(ports[name], "/sleep"))
        assert done.returncode == 0, done.stderr

    def wake(name, wait):
        flags = "--claim", "0.8", "--wait", wait
        return turn(node, name, *flags, "--", *post(ports[name], "/wake_up"))

    for name in "abc":
        ports[name] = free_port()
        flags = "--gpu-memory-utilization", "0.8", "--sim-load-seconds", "0", "--port", ports[name]
        node.spawn(GPULEDGER, "run", "--name", name, "--", "vllm", "serve", name, *flags)
        node.lease(name, state="running")
        until(lambda name=name: node.spawn(*post(ports[name], "/wake_up")).wait() == 0)
        if name != "c":
            sleep(name)

    for awake, asleep in ("ca", "ab", "bc"):
        waking = wake(asleep, "5m").says("waiting for room")
        assert is_sleeping(ports[asleep])
        sleep(awake)
        assert waking.wait() == 0, waking.output
        assert [name for name in ports if not is_sleeping(ports[name])] == [asleep]
        lease = node.leases()[asleep]
        assert lease["verdict"] == "clean"
        assert lease["used_bytes"][node.gpus[0]] >= claim(node, asleep) == int(0.8 * 32 * GIB)

    refused = wake("a", "0")
    assert refused.wait() == 75
    assert is_sleeping(ports["a"])
    # The control: the same wake with no turn runs the card out of memory.
    assert node.spawn(*post(ports["a"], "/wake_up")).wait() == 1


@pytest.mark.parametrize(("size", "during_gib", "after_gib"), [("1GiB", 8, 1), ("50%", 16, 16)])
def test_a_higher_claim_applies_at_the_grant_and_a_lower_at_the_end(
    node, size, during_gib, after_gib
):
    running(node, "chat", 8 * GIB)
    child = held(node, "chat", "--claim", size).says("began")
    assert (node.leases()["chat"]["state"], claim(node, "chat")) == ("starting", during_gib * GIB)
    proceed(child)
    assert child.wait() == 0
    assert (node.leases()["chat"]["state"], claim(node, "chat")) == ("running", after_gib * GIB)


@pytest.mark.parametrize(("size", "kept_gib"), [("1GiB", 8), ("16GiB", 16)])
def test_a_failed_command_leaves_the_higher_claim_and_its_own_status(node, size, kept_gib):
    running(node, "chat", 8 * GIB)
    done = node.cli("turn", "chat", "--claim", size, "--", "sh", "-c", "echo out; exit 7")
    assert (done.returncode, done.stdout) == (7, "out\n")
    assert f"keeps a claim of {kept_gib}.0 GiB" in done.stderr
    assert (node.leases()["chat"]["state"], claim(node, "chat")) == ("running", kept_gib * GIB)


def test_a_command_that_cannot_be_run_changes_no_claim(node):
    running(node, "chat")
    (node.folder / "plain").touch()
    (node.folder / "broken").write_text("#!/no/such/shell\n")
    (node.folder / "broken").chmod(0o755)
    for name, status in (("missing", 127), ("plain", 126), ("broken", 127)):
        done = node.cli("turn", "chat", "--claim", "16GiB", "--", node.folder / name)
        assert (done.returncode, done.stderr.count("cannot run")) == (status, 1)
        assert (node.leases()["chat"]["state"], claim(node, "chat")) == ("running", GIB)


def test_a_refusal_shows_the_sum_and_runs_nothing(node):
    running(node, "coder", 20 * GIB)
    running(node, "chat")
    done = node.cli("turn", "chat", "--claim", "16GiB", "--wait", "0", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (75, "")
    assert "no room for chat on GPU 0: it needs 16.0 GiB and 12.0 GiB is available" in done.stderr
    assert "  coder   20.0 GiB  lease" in done.stderr
    assert node.cli("turn", "chat", "--claim", "40GiB", "--", "true").returncode == 78


@pytest.mark.fresh_clients
def test_a_signal_while_it_waits_withdraws_the_request(node):
    running(node, "chat")
    starting(node, "other")
    child = held(node, "chat", "--claim", "8GiB").says("waiting for other to finish starting")
    child.terminate()
    assert child.wait() == 128 + signal.SIGTERM
    assert "began" not in child.output
    assert (node.leases()["chat"]["state"], claim(node, "chat")) == ("running", GIB)


@pytest.mark.fresh_clients
def test_a_signal_during_the_command_reaches_it_and_ends_the_turn(node):
    running(node, "chat", 8 * GIB)
    child = held(node, "chat", "--claim", "1GiB").says("began")
    child.terminate()
    assert child.wait() == 128 + signal.SIGTERM
    assert (node.leases()["chat"]["state"], claim(node, "chat")) == ("running", 8 * GIB)


def test_a_second_turn_of_one_lease_waits_for_the_first(node):
    running(node, "chat", 8 * GIB)
    sleeping = held(node, "chat", "--claim", "1GiB").says("began")
    waking = held(node, "chat", "--claim", "8GiB").says("its earlier turn")
    proceed(sleeping)
    waking.says("began")
    assert claim(node, "chat") == 8 * GIB


def test_a_command_whose_turn_was_passed_on_does_not_end_a_later_one(node):
    lease = running(node, "chat")
    late = held(node, "chat").says("began")
    node.client.release_turn(lease["id"])
    held(node, "chat").says("began")
    late.terminate()
    late.wait()
    assert node.leases()["chat"]["state"] == "starting"


def test_it_keeps_its_place_and_ends_its_turn_through_restarts(node):
    running(node, "chat", 8 * GIB)
    other = starting(node, "other")
    child = held(node, "chat", "--claim", "1GiB", "--require-daemon").says("waiting for other")
    node.daemon.destroy()
    node.serve()
    node.client.ready(other["id"])
    child.says("began")
    node.daemon.destroy()
    proceed(child)
    node.serve()
    assert (child.wait(), claim(node, "chat")) == (0, GIB)


def test_a_shared_name_lists_the_ids_unless_the_other_is_draining(node):
    code = """
        with gpuledger.lease("chat", memory="2GiB") as lease:
            card = SimulatedNode.from_environ().open(0)
            card.allocate(GIB)
            lease.ready()
            step("ready")
    """
    node.spawn(*program(code)).says("ready")
    old, new = node.lease("chat"), running(node, "chat")
    done = node.cli("turn", "chat", "--", "true")
    assert (done.returncode, old["id"] in done.stderr, new["id"] in done.stderr) == (78, True, True)
    node.client.release(old["id"])
    turn(node, "chat", "--", "true").says("waiting for the memory of chat")


@needs_namespaces
def test_in_a_container_it_takes_the_wrappers_token_and_the_published_launcher(node):
    chat, other = running(node, "chat"), running(node, "other")
    environ = {"GPULEDGER_LEASE": chat["id"], "GPULEDGER_TOKEN": chat["token"]}
    launcher = *UNSHARE, sys.executable, "-S", node.folder / "run" / "gpuledger.pyz"
    assert node.spawn(*launcher, "turn", "chat", "--", "true", env=environ).wait() == 0
    for command in (("turn", "other", "--", "true"), ("release", "other")):
        assert node.spawn(*launcher, *command, env=environ).says("may not change").wait() == 78
    assert node.cli("turn", other["id"], "--", "true", env=environ).returncode == 0


def test_with_no_daemon_it_warns_and_runs_the_command(cold):
    args = "turn", "chat", "--connect-timeout", "0"
    done = cold.cli(*args, "--", "echo", "ran")
    assert (done.returncode, done.stdout, "WITHOUT a turn" in done.stderr) == (0, "ran\n", True)
    done = cold.cli(*args, "--require-daemon", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (69, "")
    done = cold.cli(*args, "--require-daemon", "--", "echo", "ran", env={"GPULEDGER_DISABLE": "1"})
    assert (done.returncode, done.stdout, done.stderr) == (0, "ran\n", "")


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["chat", "curl", "-H", "SECRET"], 2, "after --"),
        (["chat", "--key=SECRET", "--", "true"], 2, "not an option"),
        (["--", "true"], 2, "NAME|ID"),
        (["chat", "--claim", "rest", "--", "true"], 2, "cannot claim the rest"),
        (["chat", "--claim", "12G", "--", "true"], 2, "12GiB or 12GB"),
        (["\x1b[2J", "--", "true"], 78, r"no live lease is called '\x1b[2J'"),
    ],
)
def test_a_mistake_gets_one_line(node, args, status, words):
    done = node.cli("turn", *args)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert words in done.stderr
    assert "SECRET" not in done.stderr


def test_it_runs_what_a_shell_and_the_wrapper_run(node):
    running(node, "chat")
    script = node.folder / "no-shebang"
    script.write_text('echo "ran $X"\n')
    script.chmod(0o755)
    for command, output in (([script], "ran \n"), (["X=1", script], "ran 1\n")):
        done = node.cli("turn", "chat", "--", *command)
        assert (done.returncode, done.stdout) == (0, output), done.stderr


@pytest.mark.parametrize(("command", "kept_gib"), [("false", [20, 10]), ("true", [10, 10])])
def test_on_unequal_claims_only_success_lowers_the_larger(make_host, command, kept_gib):
    host = make_host(32 * GIB, 32 * GIB)
    host.serve()
    lease_id = host.client.create("chat", host.gpus)["id"]
    host.lease("chat", state="starting")
    for gpu, size in enumerate(("20GiB", "4GiB")):
        host.outsider(size, "--gpu", gpu)  # a child of the holder, so the rest settles to this
    host.lease("chat", used_bytes=dict(zip(host.gpus, (20 * GIB, 4 * GIB), strict=True)))
    host.client.ready(lease_id)
    host.cli("turn", "chat", "--claim", "10GiB", "--", command)
    claims = host.lease("chat", state="running", turn=2)["claimed_bytes"]
    assert [claims[gpu] // GIB for gpu in host.gpus] == kept_gib
