import sys

import pytest

from tests.faults import evidence
from tests.faults.chaos import CAPACITIES, Chaos
from tests.faults.evidence import Broken
from tests.faults.pauses import PauseChaos
from tests.harness import until


def serve_with(sabotage):
    script = f"import sys\nfrom gpuledger.cli import main\n{sabotage}\nsys.exit(main())"
    return sys.executable, "-c", script, "serve"


@pytest.mark.longest
def test_through_kills_and_stops_no_lease_is_lost_no_starts_overlap_and_no_claim_leaks(make_host):
    tally = Chaos(make_host(*CAPACITIES), seed=2).run(16)
    assert tally["SIGKILL to daemons"]
    assert tally["starts finished"]
    assert tally["states acknowledged to the clerk, and checked"]


def test_control_a_daemon_that_does_not_store_a_change_loses_it(make_host):
    serve = serve_with("from gpuledger.daemon.store import file; file._put = lambda *_: None")
    host = make_host()
    clerk = evidence.Clerk(host.socket, host.gpus[0])
    clerk.start()
    for _ in range(20):  # a kill may fall where the clerk has no lease to lose
        daemon = host.spawn(*serve, "--state-dir", host.state_dir, "--listen", "off")
        enough = clerk.acknowledged + 5
        until(lambda n=enough: clerk.failure or clerk.acknowledged >= n)
        if clerk.failure:
            break
        daemon.destroy()
    clerk.dismissed.set()
    assert str(clerk.failure).startswith("lost")


@pytest.mark.longest
def test_control_a_daemon_that_ignores_turns_lets_starts_overlap(make_host):
    serve = serve_with(
        "from gpuledger.core import scheduler; scheduler._busy = lambda *_, **__: None"
    )
    chaos = Chaos(make_host(*CAPACITIES), seed=1, serve=serve)
    with pytest.raises(Broken, match=r"^overlap"):
        chaos.run(100)


@pytest.mark.longest
def test_control_a_daemon_that_hears_of_no_exit_leaks_claims(make_host):
    sabotage = "from gpuledger.core.ledger import Ledger; Ledger.holder_gone = lambda *_: None"
    serve = serve_with(sabotage)
    with pytest.raises(Broken, match=r"^leaked"):
        Chaos(make_host(*CAPACITIES), seed=1, serve=serve, patience_seconds=15).run(1)


@pytest.mark.longest
def test_control_without_the_kernels_signal_a_kill_of_both_leaves_an_engine_paused(make_host):
    *python, _ = serve_with(
        "import contextlib; from gpuledger.linux import exit_signal\n"
        "exit_signal.on_exit = lambda *_: contextlib.nullcontext()"
    )
    both = ["wrapper and keeper"]
    chaos = PauseChaos(make_host(), seed=1, run=(*python, "run"), targets=both, resume_seconds=2)
    with pytest.raises(Broken, match=r"^paused"):
        chaos.run(10)


def test_control_the_log_alone_shows_an_overlap_on_a_shared_gpu_only():
    def log(second_gpus):
        return (
            "(EngineCore pid=1) Initializing a V1 engine1-on-0\n"
            f"(Worker_TP0 pid=2) Initializing a V1 engine2-on-{second_gpus}\n"
            "(EngineCore pid=1) init engine\n"
        )

    assert evidence.finished_starts(log("12")) == {"engine1-on-0"}
    with pytest.raises(Broken, match="engine1-on-0 was still starting after engine2-on-10"):
        evidence.finished_starts(log("10"))
