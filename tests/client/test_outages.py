import signal

import pytest

import gpuledger
from gpuledger.client import ApiError, Client
from gpuledger.units import GIB
from tests.client.driving import claim, proceed, program, starting
from tests.harness import needs_root, until


@pytest.mark.parametrize(
    ("memory", "figures"), [("8GiB", (8 * GIB, None)), (0.25, (None, 0.25)), ("rest", (None, None))]
)
def test_with_no_daemon_it_warns_goes_on_and_invents_no_figure(cold, caplog, memory, figures):
    with gpuledger.lease("chat", memory=memory, connect_timeout=0) as lease:
        assert (lease.bytes, lease.fraction) == figures
        assert (lease.id, lease.gpus, lease.ready()) == (None, (), None)
        with lease.turn():
            pass
    assert ["uncoordinated" in message for message in caplog.messages] == [True]


def test_require_daemon_makes_that_an_error(cold):
    with (
        pytest.raises(gpuledger.DaemonUnavailable, match="gpuledger serve"),
        gpuledger.lease("chat", connect_timeout=0, require_daemon=True),
    ):
        pytest.fail("it ran")


def test_a_frozen_daemon_is_no_outage(node, caplog):
    node.daemon.send_signal(signal.SIGSTOP)
    with gpuledger.lease("chat", memory="8GiB", connect_timeout=0) as lease:
        assert lease.id is None
    assert "uncoordinated" in caplog.text


def test_a_gpu_that_stays_unreadable_is_no_outage(node, caplog, monkeypatch):
    # The daemon says this only after a minute without a reading.
    def refuse(*_, **__):
        lease = {"reason_code": "gpu_unreadable", "reason": "GPU 0 has been unreadable for 60 s"}
        raise gpuledger.Refused({"code": "gpu_unreadable", "detail": "", "lease": lease})

    monkeypatch.setattr(Client, "create", refuse)
    with gpuledger.lease("chat", memory="8GiB") as lease:
        assert (lease.id, lease.ready()) == (None, None)
    assert "unreadable for 60 s. The start of chat goes on uncoordinated" in caplog.text


def test_disabled_it_does_nothing(node, caplog, monkeypatch):
    starting(node, "first")
    monkeypatch.setenv("GPULEDGER_DISABLE", "1")
    with gpuledger.lease("chat", memory="8GiB", require_daemon=True) as lease:
        lease.ready()
        with lease.turn():
            assert list(node.leases()) == ["first"]
    assert not caplog.messages


def test_inside_a_wrapper_with_no_lease_it_asks_for_none(node, monkeypatch):
    monkeypatch.setenv("GPULEDGER_UNLEASED", "1")
    monkeypatch.setenv("GPULEDGER_BYTES", str(GIB))
    with gpuledger.lease("chat", memory="8GiB") as lease:
        assert (lease.joined, lease.bytes, node.leases()) == (True, GIB, {})


def test_it_keeps_its_place_through_a_restart(node):
    first = starting(node, "first")
    code = """
        with gpuledger.lease("chat", memory="1GiB", require_daemon=True) as lease:
            step("granted", lease.id)
    """
    child = node.spawn(*program(code))
    queued = node.lease("chat", state="queued")
    node.daemon.destroy()
    node.serve()
    node.client.ready(first["id"])
    child.says(f"granted {queued['id']}")


def test_what_was_said_while_the_daemon_was_away_reaches_it_later(node):
    code = """
        with gpuledger.lease("chat", memory="1GiB", connect_timeout=2) as lease:
            step("granted")
            step("verdict", lease.ready())
        step("left")
    """
    child = node.spawn(*program(code)).says("granted")
    node.daemon.destroy()
    proceed(child)
    child.says("verdict None")
    node.serve()
    node.lease("chat", state="running")
    node.daemon.destroy()
    proceed(child)
    child.says("left")
    node.serve()
    until(lambda: not node.client.status()["leases"])
    assert child.poll() is None


def test_a_turn_of_a_lease_that_was_released_goes_on_uncoordinated(node, caplog):
    with gpuledger.lease("chat", memory="2GiB") as lease:
        lease.ready()
        assert claim(node, "chat") == 2 * GIB
        node.client.release(lease.id)
        with lease.turn():
            assert "This turn of chat goes on uncoordinated" in caplog.text


STEPS = """
    import logging
    logging.basicConfig(level="INFO")
    with gpuledger.lease(sys.argv[1], memory="2GiB", connect_timeout=0) as lease:
        step("inside")
        lease.ready()
        step("ready")
        step("id", lease.id)
"""


def test_with_no_daemon_programs_start_one_at_a_time_and_register_later(cold):
    first = cold.spawn(*program(STEPS), "first").says("inside")
    second = cold.spawn(*program(STEPS), "second")
    until(lambda: "waiting for another start" in second.output or "inside" in second.output)
    assert "inside" not in second.output
    proceed(first)
    second.says("inside")
    cold.serve()
    cold.lease("second", state="starting")
    proceed(second)
    for name in "first", "second":
        assert cold.lease(name, state="running")["verdict"] == "unknown"
        assert claim(cold, name) == 2 * GIB
    first.says("registered first")
    proceed(first)
    first.says(f"id {cold.lease('first')['id']}")


def test_with_no_daemon_a_program_does_not_wait_for_itself_or_its_parent(cold):
    with (
        gpuledger.lease("a", memory="1GiB", connect_timeout=0),
        gpuledger.lease("b", memory="1GiB", connect_timeout=0),
    ):
        cold.spawn(*program(STEPS), "child", fresh=True).says("inside")


def test_with_no_daemon_ranks_wait_for_a_stranger_and_not_for_each_other(cold):
    stranger = cold.spawn(*program(STEPS), "stranger").says("inside")
    ranks = [cold.spawn(*program(STEPS), "rank", env={"LOCAL_RANK": n}) for n in "01"]
    for rank in ranks:
        rank.says("waiting for another start")
    proceed(stranger)
    for rank in ranks:
        rank.says("inside")


def test_the_budget_does_not_fall_when_somebody_else_ends_the_turn(node):
    with gpuledger.lease("chat") as lease:
        budget_bytes = lease.bytes
        node.client.ready(lease.id)
        until(lambda: lease.verdict)
        assert claim(node, "chat") == 0
        assert lease.bytes == budget_bytes > 30 * GIB


def test_with_no_daemon_ranks_that_wait_for_each_other_all_start(cold):
    code = """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(2)
        def rank():
            with gpuledger.lease("rank", memory="1GiB", connect_timeout=0):
                barrier.wait()
                print("all inside")
        for _ in range(2):
            context.Process(target=rank).start()
    """
    cold.spawn(*program(code)).says("all inside", 2)


@pytest.mark.parametrize("speaker", ["parent", "child"])
def test_after_a_fork_either_side_can_say_ready_and_free_the_lock(cold, speaker):
    code = """
        with gpuledger.lease("chat", memory="1GiB", connect_timeout=0) as lease:
            if sys.argv[1] == ("parent" if os.fork() else "child"):
                lease.ready(kv_cache_bytes=GIB // 2)
                print("ready")
            time.sleep(600)
    """
    cold.spawn(*program(code), speaker).says("ready")
    cold.spawn(*program(STEPS), "next").says("inside").destroy()
    cold.serve()
    assert cold.lease("chat", state="running")["kv_cache_bytes"] == GIB // 2


def test_a_late_registration_has_the_latest_size_and_fills_in_the_figures(cold):
    with gpuledger.lease("chat", memory="2GiB", connect_timeout=0) as lease:
        lease.ready()
        with lease.turn(memory=0.5):
            pass
        cold.serve()
        cold.lease("chat", state="running")
        assert claim(cold, "chat") == 16 * GIB
        assert until(lambda: lease.verdict) == "unknown"
        assert lease.bytes == 16 * GIB


def test_it_registers_again_with_the_size_and_gpus_that_it_was_granted(node, monkeypatch):
    node.client.ready(starting(node, "first", 20 * GIB)["id"])
    with gpuledger.lease("chat", memory="30GiB", min_memory="4GiB") as lease:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        node.daemon.destroy()
        node.serve("--state-dir", node.folder / "empty")
        node.lease("chat", state="starting")
        assert claim(node, "chat") == lease.bytes < 12 * GIB


def test_require_daemon_allows_no_turn_while_the_lease_cannot_register(node, monkeypatch, caplog):
    def reject(*_, **__):
        raise ApiError({"code": "too_many_leases", "detail": "the ledger is full"})

    with gpuledger.lease("chat", memory="1GiB", require_daemon=True) as lease:
        lease.ready()
        monkeypatch.setattr(Client, "create", reject)
        node.daemon.destroy()
        node.serve("--state-dir", node.folder / "empty")
        until(lambda: "the ledger is full" in caplog.text)
        with pytest.raises(gpuledger.DaemonUnavailable), lease.turn(memory="20GiB"):
            pytest.fail("it ran")


def test_an_error_in_a_log_handler_does_not_end_the_session(cold):
    code = """
        import logging
        class Broken(logging.Handler):
            def emit(self, record):
                if "registered" in record.getMessage():
                    raise OSError("the log server is down")
        logging.getLogger().addHandler(Broken())
        with gpuledger.lease("chat", memory="1GiB", connect_timeout=0) as lease:
            step("inside")
            step("verdict", lease.ready())
    """
    child = cold.spawn(*program(code)).says("inside")
    cold.serve()
    child.says("the log server is down")
    proceed(child)
    child.says("verdict unknown")


@needs_root
def test_a_program_that_drops_root_after_loading_runs_on(node):
    code = """
        with gpuledger.lease("chat", memory="1GiB") as lease:
            os.setgroups([]), os.setgid(65534), os.setuid(65534)
            step("verdict", lease.ready())
    """
    assert "permission denied" in node.spawn(*program(code)).says("verdict None").output


def test_a_strict_umask_does_not_close_the_socket_folder_to_others(cold):
    code = """
        os.umask(0o077)
        with gpuledger.lease("chat", connect_timeout=0):
            step("inside")
    """
    cold.spawn(*program(code)).says("inside")
    assert (cold.folder / "run").stat().st_mode & 0o777 == 0o755


def test_disabled_it_does_not_mind_a_bad_socket(cold, monkeypatch):
    monkeypatch.setenv("GPULEDGER_DISABLE", "1")
    with gpuledger.lease("chat", socket="/" + "x" * 200) as lease:
        assert lease.ready() is None


def test_a_daemon_that_lost_its_store_hears_of_the_lease_again(node):
    with gpuledger.lease("chat", memory="8GiB") as lease:
        lease.ready()
        with lease.turn(memory="2GiB"):
            pass
        old_id = lease.id
        node.daemon.destroy()
        node.serve("--state-dir", node.folder / "empty")
        assert node.lease("chat", state="running")["id"] == until(lambda: lease.id) != old_id
        assert (claim(node, "chat"), node.lease("chat")["asleep"]) == (2 * GIB, True)
        with lease.turn(wake=True):
            assert claim(node, "chat") == 8 * GIB


def test_a_grant_that_cannot_be_confirmed_is_not_used(node, monkeypatch):
    get, passed_on = Client.get, []

    def fail_once_after_passing_the_turn_on(client, lease_id, *, wait_seconds=0):
        if not wait_seconds and not passed_on:  # the read that follows the grant
            passed_on.append(client.release_turn(lease_id)["id"])
            raise gpuledger.DaemonUnavailable("the reply was lost")
        return get(client, lease_id, wait_seconds=wait_seconds)

    monkeypatch.setattr(Client, "get", fail_once_after_passing_the_turn_on)
    with gpuledger.lease("chat", memory="8GiB") as lease:
        assert passed_on
        assert get(Client(), lease.id)["state"] == "starting"
