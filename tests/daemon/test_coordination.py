"""The ledger's rules, between real processes."""

import signal

import pytest

from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder, running
from tests.harness import UNSHARE, needs_namespaces, until


def test_overlapping_requests_for_several_gpus_neither_deadlock_nor_starve(make_host):
    host = make_host(*[32 * GIB] * 3)
    host.serve()
    a, b, c = host.gpus
    wanted = {"ab": [a, b], "cb": [c, b], "ca": [c, a], "c": [c], "ba": [b, a]}
    leases = {name: host.client.create(name, gpus, bytes=GIB) for name, gpus in wanted.items()}
    for expected in (["ab"], ["cb"], ["ca"], ["c", "ba"]):
        until(
            lambda e=expected: (
                [n for n, x in host.leases().items() if x["state"] == "starting"] == e
            )
        )
        for name in expected:
            host.client.ready(leases[name]["id"])
    assert {lease["state"] for lease in host.leases().values()} == {"running"}


def test_a_killed_waiter_leaves_the_queue_and_a_stopped_one_does_not(host):
    first, killed, stopped = (holder(host).ask(name, host.gpus, bytes=GIB) for name in "abc")
    killed.kill()
    stopped.send_signal(signal.SIGSTOP)
    until(lambda: "b" not in host.leases())
    first.call("ready")
    host.lease("c", state="starting")


def test_a_killed_starter_passes_the_turn_on_only_when_its_lagging_memory_has_gone(host):
    starter = holder(host).ask("starter", host.gpus, bytes=10 * GIB).take(8 * GIB, lag_seconds=3)
    waiter = holder(host).ask("waiter", host.gpus, bytes=10 * GIB)
    starter.call("neighbours")  # the daemon has listed its memory
    starter.kill()
    host.lease("waiter", reason_code="waiting_for_drain")
    (room,) = host.lease("waiter", state="starting")["rooms"].values()
    assert room["free_bytes"] == room["capacity_bytes"]
    assert not waiter.call("ready")["disturbances"]


def test_movers_are_named_with_what_they_took_returned_and_freed(host):
    sibling = running(host, "sibling", 4 * GIB, GIB)
    taker, borrower, giver = (host.outsider(size) for size in ("1MiB", "1MiB", "3GiB"))
    starter = holder(host).ask("starter", host.gpus, bytes=8 * GIB).granted().take(5 * GIB)
    taker.hold("2049MiB")
    borrower.hold("1025MiB")
    starter.call("neighbours")  # a reading, for certain, while it is borrowed
    borrower.hold("1MiB")
    giver.destroy()
    sibling.eval(f"card.allocate({GIB // 2})")
    lease = starter.call("ready")
    moved = {d["pid"]: (d["lease"], d["bytes"], d["peak_bytes"]) for d in lease["disturbances"]}
    assert moved == {
        taker.pid: (None, 2 * GIB, 2 * GIB),
        borrower.pid: (None, 0, GIB),
        giver.pid: (None, -3 * GIB, -3 * GIB),
        sibling.pid: ("sibling", GIB // 2, GIB // 2),
    }
    assert (lease["verdict"], lease["used_bytes"]) == ("disturbed", {host.gpus[0]: 5 * GIB})


def test_where_sizes_or_lists_are_missing_use_is_estimated_and_counted_once(make_host):
    host = make_host(*[32 * GIB] * 4)
    faults = [
        {"unknown_sizes": True},
        {"empty_lists": True},
        {"list_error": fake_nvml.NOT_SUPPORTED},
    ]
    for gpu, fault in enumerate(faults):
        fake_nvml.set_faults(host.node, gpu, **fault)
    host.serve()
    unlisted_bytes = fake_nvml.DEFAULT.context_bytes
    cost_bytes = 8 * GIB + unlisted_bytes
    for gpu, uuid in enumerate(host.gpus):
        running(host, f"on{gpu}", 10 * GIB, 8 * GIB, gpu)
        lease = host.lease(f"on{gpu}")
        seen = lease["attribution"], lease["used_bytes"][uuid], lease["estimated_bytes"].get(uuid)
        assert seen == (("device", None, cost_bytes) if gpu < 3 else ("process", 8 * GIB, None))
        assert lease["verdict"] == "unknown" or gpu == 3
        assert host.gpu(gpu)["available_bytes"] == 22 * GIB - (0 if gpu < 3 else unlisted_bytes)


def test_mig_instances_take_turns_of_their_own(make_host):
    host = make_host(32 * GIB)
    fake_nvml.set_faults(host.node, mig=2)
    host.serve()
    gpus = host.client.status()["gpus"]
    assert [(gpu["index"], gpu["uuid"][:4]) for gpu in gpus] == [(0, "MIG-")] * 2
    leases = [host.client.create("a", [gpu["uuid"]], fraction=0.9) for gpu in gpus]
    assert [lease["state"] for lease in leases] == ["starting", "starting"]


@needs_namespaces
def test_a_holder_that_the_daemon_cannot_see_must_renew(make_host):
    host = make_host(32 * GIB)
    host.serve("--ttl", "3s", prefix=UNSHARE)
    renewed = host.client.create("renewed", host.gpus, bytes=GIB)
    forgotten = host.client.create("forgotten", host.gpus, bytes=GIB)
    assert (renewed["liveness"], renewed["ttl_seconds"], renewed["holder_pid"]) == ("ttl", 3, None)

    def lapsed():
        host.client.renew(renewed["id"], renewed["token"])
        return host.client.get(forgotten["id"], wait_seconds=0.2)["reason_code"] == "ttl_expired"

    until(lapsed)
    assert list(host.leases()) == ["renewed"]


@pytest.mark.parametrize("state", ["queued", "starting"])
def test_a_turn_that_is_bound_to_its_caller_is_given_up_when_that_dies(host, state):
    engines = {bound: running(host, str(bound), GIB, GIB) for bound in (True, False)}
    if state == "queued":
        host.client.create("ahead", host.gpus, bytes=GIB)
    for bound, engine in engines.items():
        caller = holder(host)
        caller.lease = engine.lease
        caller.call("turn", bound=bound)
        host.lease(str(bound), state=state)
        caller.destroy()
        host.lease("True", state="running", reason_code="turn_released")
    assert host.lease("False")["state"] == state


@needs_namespaces
def test_a_movers_container_reaches_the_verdict_and_the_finding(make_host):
    host = make_host()
    # The daemon gets a mount namespace in which one process's cgroup file is a container's.
    outsider, cgroup = host.outsider("1GiB"), host.folder / "cgroup"
    cgroup.write_text(f"0::/system.slice/docker-{'3f2a9c1b7d4e':0<64}.scope\n")
    mount = f'mount --bind {cgroup} /proc/{outsider.pid}/cgroup && exec "$@"'
    host.serve("--pids", "trust", prefix=["unshare", "--mount", "sh", "-c", mount, "sh"])
    starter = holder(host).ask("starter", host.gpus, bytes=8 * GIB).granted()
    outsider.hold("3GiB")
    (mover,) = starter.call("ready")["disturbances"]
    assert mover["container"] == "docker 3f2a9c1b7d4e"
    assert any(
        "(docker 3f2a9c1b7d4e) took 2.0" in f["message"] for f in host.client.status()["findings"]
    )
