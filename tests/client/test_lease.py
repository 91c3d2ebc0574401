import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuledger
from gpuledger.units import GIB, HEADROOM_BYTES
from tests.client.driving import claim, proceed, program, running, starting
from tests.harness import GPULEDGER, UNSHARE, needs_namespaces, until


def test_importing_the_package_imports_nothing_else():
    code = "import sys; a = set(sys.modules); import gpuledger; print(*set(sys.modules) - a)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "gpuledger\n"


def test_every_export_needs_only_the_standard_library():
    code = (
        "import sys; a = set(sys.modules); from gpuledger import *;"
        "print(*{m.split('.')[0] for m in set(sys.modules) - a} - sys.stdlib_module_names"
        " - {'_missing_stdlib_info'})"  # CPython's own since 3.15, and not in that list
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "gpuledger\n"


@pytest.mark.parametrize("memory", ["8GiB", "25%", "0.25", 0.25, 8 * GIB])
def test_a_lease_starts_runs_and_ends(node, memory):
    with gpuledger.lease("chat", memory=memory) as lease:
        assert (lease.bytes, lease.fraction, lease.gpus) == (8 * GIB, 0.25, tuple(node.gpus))
        assert (node.leases()["chat"]["state"], lease.verdict) == ("starting", None)
        assert lease.ready(kv_cache_bytes=GIB) == lease.ready() == "clean"
        assert node.lease("chat", state="running")["kv_cache_bytes"] == GIB
    until(lambda: not node.leases())


def test_a_size_that_varies_leaves_headroom(node):
    running(node, "first", 20 * GIB)
    with gpuledger.lease("chat", memory="16GiB", min_memory="4GiB") as lease:
        assert claim(node, "chat") == 12 * GIB
        assert 4 * GIB <= lease.bytes <= 12 * GIB - HEADROOM_BYTES
        assert lease.fraction == lease.bytes / (32 * GIB)


def test_a_refusal_carries_the_figures_and_the_block_does_not_run(node):
    running(node, "first", 20 * GIB)
    for wait in (0, "0.3s"):
        with (
            pytest.raises(gpuledger.Refused, match=r"needs 16\.0 GiB and 12\.0 GiB") as caught,
            gpuledger.lease("chat", memory="16GiB", wait=wait),
        ):
            pytest.fail("it ran")
        error = pickle.loads(pickle.dumps(caught.value))
        figures = error.code, error.needed_bytes, error.available_bytes
        assert figures == ("no_room", 16 * GIB, 12 * GIB)
    with gpuledger.lease("chat", memory=error.suggested_bytes):
        assert claim(node, "chat") == error.suggested_bytes


def test_the_verdict_names_a_neighbour_that_moved(node):
    outsider = node.outsider("1GiB")
    code = """
        with gpuledger.lease("chat", memory="8GiB") as lease:
            step("granted")
            print(lease.ready(), [(d["pid"], d["bytes"]) for d in lease.disturbances])
    """
    child = node.spawn(*program(code)).says("granted")
    outsider.hold("3GiB")
    proceed(child)
    child.says(f"disturbed [({outsider.pid}, {2 * GIB})]")


def test_a_lower_claim_applies_after_the_block_and_a_higher_one_before(node):
    with gpuledger.lease("chat", memory="16GiB") as lease:
        lease.ready()
        with lease.turn(memory="1GiB"):
            assert node.leases()["chat"]["state"] == "starting"
            assert claim(node, "chat") == lease.bytes == 16 * GIB
        assert claim(node, "chat") == lease.bytes == GIB
        with lease.turn(memory="75%"):
            assert (claim(node, "chat"), lease.bytes, lease.fraction) == (24 * GIB, 24 * GIB, 0.75)
        assert (node.leases()["chat"]["turn"], lease.verdict) == (3, "clean")


@pytest.mark.parametrize(("memory", "kept_gib"), [("1GiB", 16), ("20GiB", 20)])
def test_a_turn_that_raises_keeps_the_higher_claim(node, memory, kept_gib):
    with gpuledger.lease("chat", memory="16GiB") as lease:
        lease.ready()
        with pytest.raises(ZeroDivisionError), lease.turn(memory=memory):
            raise ZeroDivisionError
        assert node.leases()["chat"]["state"] == "running"
        assert claim(node, "chat") == lease.bytes == kept_gib * GIB


def test_a_refused_turn_leaves_the_lease_as_it_was(node):
    running(node, "first", 20 * GIB)
    with gpuledger.lease("chat", memory="2GiB", wait=0) as lease:
        lease.ready()
        with pytest.raises(gpuledger.Refused), lease.turn(memory="16GiB"):
            pytest.fail("it ran")
        with lease.turn():
            assert claim(node, "chat") == lease.bytes == 2 * GIB


def test_threads_that_share_a_lease_take_its_turns_one_at_a_time(node):
    def work(_):
        with lease.turn():
            return node.leases()["chat"]["turn"]

    with gpuledger.lease("chat", memory="2GiB") as lease, ThreadPoolExecutor(4) as pool:
        lease.ready()
        turns = list(pool.map(work, range(8)))
    assert len(set(turns)) == 8


def test_what_would_wait_for_itself_is_an_error(node):
    with gpuledger.lease("chat", memory="2GiB") as lease:
        with pytest.raises(RuntimeError, match="after ready"), lease.turn():
            pass
        lease.ready()
        with lease.turn(), pytest.raises(RuntimeError, match="inside a turn"), lease.turn():
            pass
        with pytest.raises(RuntimeError, match="entered once"), lease:
            pass
        assert node.leases()["chat"]["state"] == "running"


@pytest.mark.fresh_clients
def test_an_interrupt_leaves_the_queue(node):
    starting(node, "first")
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with gpuledger.lease("chat", memory="1GiB"):
                print("ran")
        except KeyboardInterrupt:
            step("interrupted")
    """
    child = node.spawn(*program(code))
    node.lease("chat", state="queued")
    child.send_signal(signal.SIGINT)
    child.says("interrupted")
    until(lambda: list(node.leases()) == ["first"])
    assert child.poll() is None


@pytest.mark.fresh_clients
def test_a_forked_child_that_leaves_the_block_ends_nothing(node):
    code = """
        with gpuledger.lease("chat", memory="1GiB") as lease:
            lease.ready()
            with lease.turn():
                if os.fork() == 0:
                    sys.exit()
                os.wait()
                step("the child has gone")
    """
    node.spawn(*program(code)).says("the child has gone")
    assert node.leases()["chat"]["state"] == "starting"


def test_under_the_wrapper_it_joins_and_does_not_release(node):
    code = """
        with gpuledger.lease("inner", memory="20GiB") as lease:
            print(lease.joined, lease.bytes, lease.fraction, lease.ready())
            with lease.turn(memory="2GiB"):
                pass
        step("outside the block")
    """
    flags = "--name", "outer", "--memory", "8GiB", "--ready-log", "^never$"
    child = node.spawn(GPULEDGER, "run", *flags, "--", *program(code)).says("outside the block")
    assert f"True {8 * GIB} 0.25 clean" in child.output
    assert "asks for 20.0 GiB, and the wrapper's lease gives it 8.0 GiB" in child.output
    assert [(x["name"], x["state"]) for x in node.leases().values()] == [("outer", "running")]
    assert claim(node, "outer") == 2 * GIB


def test_the_variables_of_a_lease_that_has_ended_are_passed_over(node, monkeypatch):
    old = running(node, "old")
    node.client.release(old["id"])
    monkeypatch.setenv("GPULEDGER_LEASE", old["id"])
    monkeypatch.setenv("GPULEDGER_TOKEN", old["token"])
    with gpuledger.lease("chat", memory="2GiB") as lease:
        assert (lease.joined, lease.id) == (False, node.leases()["chat"]["id"])


@needs_namespaces
def test_a_lease_that_the_daemon_cannot_watch_is_renewed(cold):
    cold.serve("--ttl", "4s", prefix=UNSHARE)
    with gpuledger.lease("chat", memory="2GiB") as lease:
        lease.ready()
        assert running(cold, "unrenewed")["liveness"] == "ttl"
        until(lambda: "unrenewed" not in cold.leases())
        assert cold.leases()["chat"]["state"] == "running"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"name": "my model"}, "letters, digits"),
        ({"memory": "12G"}, "12GiB or 12GB"),
        ({"memory": 12}, "an int is bytes"),
        ({"memory": -1}, "give bytes"),
        ({"memory": 1.5}, "not a share"),
        ({"memory": float("nan")}, "not a size"),
        ({"memory": True}, "takes a size"),
        ({"min_memory": "rest"}, "cannot be"),
        ({"gpus": []}, "not a GPU"),
        ({"gpus": "first"}, "not a GPU"),
        ({"wait": -1}, "not a duration"),
        ({"connect_timeout": "soon"}, "not a duration"),
    ],
)
def test_a_bad_argument_is_an_error_with_the_fix(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        gpuledger.lease(**{"name": "chat"} | arguments)


def test_a_cache_that_shrinks_is_a_finding(node):
    code = """
        for size_gib in 4, 1:
            with gpuledger.lease("chat", memory="8GiB") as lease:
                step("verdict", lease.ready(kv_cache_bytes=size_gib * GIB))
    """
    child = node.spawn(*program(code)).says("verdict clean")
    proceed(child)
    child.says("verdict", 2)
    assert node.lease("chat", state="running")["usual_kv_cache_bytes"] == 4 * GIB
    until(lambda: "kv_cache_shrunk" in [f["code"] for f in node.client.status()["findings"]])
