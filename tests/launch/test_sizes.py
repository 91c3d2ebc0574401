"""Claims, refusals and what the command is told."""

import json
import re
import shlex

import pytest

from gpuledger.units import GIB, HEADROOM_BYTES
from tests import fake_nvml
from tests.harness import GPULEDGER
from tests.launch import stand_ins
from tests.launch.driving import cache_gib, python, vllm

PRINTS_ENVIRON = python("import json; print(json.dumps(dict(os.environ)))")


@pytest.fixture
def served(bench):
    bench.serve()
    return bench


def environ_of(job):
    assert job.wait() == 0, job.err
    return json.loads(job.out)


def dry_run(bench, *args, **options):
    job = bench.run("--dry-run", "--json", *args, **options)
    job.wait()
    assert job.out, job.err
    return json.loads(job.out) | {"status": job.wait()}


def test_097_alone_is_admitted_with_a_warning(served):
    job = served.run("--", *vllm("m", "--gpu-memory-utilization", "0.97"))
    job.sees("ready after")
    assert "gpuledger: warning:" in job.err


def test_no_room_exits_75_with_the_sum_and_the_suggested_fraction_then_works(served):
    outsider, log = served.outsider("20GiB"), served.folder / "termination-log"
    log.touch()
    refused = served.run("--wait", "0", "--", *vllm("coder", "--gpu-memory-utilization", "0.5"))
    assert (refused.wait(), refused.out) == (75, "")
    assert "no room for coder on GPU 0: it needs 16.0 GiB and 12.0 GiB is available" in refused.err
    assert re.search(rf"1 process +20.0 GiB  no lease \(pid {outsider.pid} python", refused.err)
    assert refused.err.endswith(log.read_text())
    assert log.read_text().startswith("gpuledger: no room")
    suggested = refused.sees("Largest that fits: (--gpu-memory-utilization .*)")[1].split()
    served.run("--", *vllm("coder", *suggested)).sees("ready after")


@pytest.mark.parametrize("sizes", [("--memory", "16GiB"), ("--min-memory", "11GiB")])
def test_the_suggestion_is_in_the_terms_of_the_request_and_works(served, sizes):
    fake_nvml.set_profile(served.node, fake_nvml.IDEAL)
    served.outsider("20GiB")
    refused = served.run("--wait", "0", *sizes, "--", *vllm("m"))
    assert refused.wait() == 75
    suggested = refused.sees(f"Largest that fits: ({sizes[0]} 10.5GiB)$")[1].split()
    job = served.run(*suggested, "--", *vllm("m"))
    job.sees("ready after")
    assert "warning" not in job.err


def test_it_waits_for_room(served):
    outsider = served.outsider("20GiB")
    job = served.gated("patient", "--claim", "0.5", "--wait", "5m")
    job.sees("(?i)waiting for room")
    outsider.destroy()
    job.sees("started")


def test_a_claim_above_the_card_exits_78_with_or_without_a_daemon(bench):
    alone = bench.alone("--memory", "40GiB", "--", "true")
    assert alone.wait() == 78
    bench.serve()
    refused = bench.run("--memory", "40GiB", "--", "true")
    assert refused.wait() == 78
    for job in (alone, refused):
        assert "can never fit on GPU 0: it needs 40.0 GiB and the most is 32.0 GiB" in job.err


def test_memory_becomes_the_engines_flag_and_claim_does_not(served):
    command = ("m", "--gpu-memory-utilization", "0.25")
    sized = served.run("--memory", "12GiB", "--", *vllm(*command))
    sized.sees("adding --gpu-memory-utilization 0.375$")
    claimed = served.run("--claim", "12GiB", "--", *vllm(*command))
    assert cache_gib(sized) - cache_gib(claimed) == 4
    assert "adding" not in claimed.err
    keys = {lease["config_key"] for lease in served.ledger()}
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("sizes", "budget_bytes"),
    [
        (("--memory", "rest"), 12 * GIB - HEADROOM_BYTES),
        (("--memory", "16GiB", "--min-memory", "8GiB"), 12 * GIB - HEADROOM_BYTES),
        (("--memory", "9GiB", "--min-memory", "8GiB"), 9 * GIB),
        (("--memory", "11.5GiB", "--min-memory", "11GiB"), 11 * GIB),
    ],
)
def test_an_elastic_budget_leaves_headroom_but_keeps_its_floor(served, sizes, budget_bytes):
    fake_nvml.set_profile(served.node, fake_nvml.IDEAL)
    served.outsider("20GiB")
    environ = environ_of(served.run(*sizes, "--", *PRINTS_ENVIRON))
    assert int(environ["GPULEDGER_BYTES"]) == budget_bytes


def test_the_command_is_told_its_lease_and_an_unknown_one_is_claim_only(served):
    job = served.run("--memory", "25%", "--", *PRINTS_ENVIRON, env={"NOTIFY_SOCKET": "/none"})
    environ = environ_of(job)
    assert served.client.get(environ["GPULEDGER_LEASE"])["gpus"] == [environ["GPULEDGER_GPUS"]]
    assert (environ["GPULEDGER_BYTES"], environ["GPULEDGER_FRACTION"]) == (str(8 * GIB), "0.25")
    assert environ["GPULEDGER_TOKEN"] not in job.err
    assert "NOTIFY_SOCKET" not in environ
    assert "claim only" in job.err
    assert "the claim is on the first" in job.err


def test_a_nested_run_joins_the_lease(served):
    inner = (GPULEDGER, "run", "--memory", "8GiB", "--", *vllm("m"))
    job = served.run("--name", "outer", "--claim", "8GiB", "--ready-log", "init eng", "--", *inner)
    job.sees("ready after")
    assert "adding --gpu-memory-utilization 0.25" in job.err
    assert [lease["name"] for lease in served.ledger()] == ["outer"]


def test_labels_name_the_pod(served):
    env = {"KUBERNETES_SERVICE_HOST": "cluster.invalid", "POD_NAME": "a-0", "POD_NAMESPACE": "ml"}
    served.gated("job", "--label", "team=speech=1", env=env)
    labels = served.lease("job", state="starting")["labels"]
    assert labels == {"pod": "a-0", "namespace": "ml", "team": "speech=1"}


@pytest.mark.fresh_clients
def test_api_keys_reach_no_log_store_or_listing(bench):
    daemon = bench.serve()
    stand_ins.install(bench)  # so that no fault can reach this machine's Docker
    secret = "sk-test-5c1f0a77"
    command = vllm("m", "--gpu-memory-utilization", "0.25", "--api-key", secret)
    opaque = ("sh", "-c", f"KEY={secret} true; exit 1")
    jobs = [
        bench.run("--", *command, env={"HF_TOKEN": secret}),
        bench.run("--claim", "1GiB", "--", *opaque),  # the rest would leave the dry run no room
        bench.run("--dry-run", "--json", "--", *command),
        bench.run(*command),  # with no --
        bench.run("--memory", "1GiB", "--", "docker", "run", "-d", "-e", f"KEY={secret}", "image"),
    ]
    jobs[0].sees("ready after")
    assert [job.wait() for job in jobs[1:]] == [1, 0, 2, 78]
    said = [line for line in jobs[0].err.splitlines() if line.startswith("gpuledger:")]
    listed = json.dumps([bench.client.status(), bench.client.history()])
    stored = [path.read_bytes().decode("latin-1") for path in (bench.folder / "state").iterdir()]
    assert said
    assert stored
    for text in (*said, listed, *stored, *(job.out + job.err for job in jobs[1:]), daemon.output):
        assert secret not in text


def test_a_dry_run_shows_the_claim_and_takes_no_lease(bench):
    bench.cards(80 * GIB, 80 * GIB).serve()
    plan = dry_run(bench, "--", *vllm("m", "-tp", "2", "--gpu-mem", "0.25"))
    assert plan["claimed_bytes"] == dict.fromkeys(bench.gpus, 20 * GIB)
    assert (plan["fits"], plan["status"]) == (True, 0)
    bench.outsider("70GiB")
    job = bench.run("--dry-run", "--gpus", "1", "--memory", "20GiB", "--", *vllm("m"))
    assert (job.wait(), job.out) == (0, "")
    assert "adding --gpu-memory-utilization 0.25" in job.err
    bench.gated("reading", "--claim", "1GiB").sees("started")  # a grant takes a fresh reading
    assert dry_run(bench, "--memory", "20GiB", "--", *vllm("m"))["status"] == 75
    assert dry_run(bench, "--memory", "81GiB", "--", *vllm("m"))["status"] == 78
    assert [lease["name"] for lease in bench.ledger()] == ["reading"]


def test_mig_instances_and_unified_memory_are_named_as_the_daemon_names_them(bench):
    bench.cards(32 * GIB, 32 * GIB)
    fake_nvml.set_faults(bench.node, 0, mig=2)
    fake_nvml.set_faults(bench.node, 1, unified=True)
    bench.serve()
    gpus = bench.client.status()["gpus"]
    assert [gpu["uuid"][:3] for gpu in gpus] == ["MIG", "MIG", "GPU"]
    for gpu in gpus:
        plan = dry_run(bench, "--gpus", gpu["uuid"], "--claim", "0.5", "--", "true")
        assert plan["claimed_bytes"] == {gpu["uuid"]: gpu["capacity_bytes"] // 2}


@pytest.mark.parametrize(
    ("line", "status", "fix"),
    [
        ("--memory 12G -- true", 2, "write 12GiB or 12GB"),
        ("--memory 1GiB --claim 1GiB -- true", 2, "not allowed with"),
        ("--min-memory rest -- true", 2, "write 8GiB"),
        ("--retries -1 -- true", 2, "from 0 to 100"),
        ("--name 'a b' -- true", 2, "letters, digits"),
        ("--ready-log ( -- true", 2, "not a regular expression"),
        ("--ready-url localhost:80 -- true", 2, "a whole URL"),
        ("--json -- true", 2, "goes with --dry-run"),
        ("--memroy 1GiB -- true", 2, "not an option"),
        ("vllm serve m", 2, "after --"),
        ("--gpus 3 -- true", 78, "choose from 0"),
        ("-- CUDA_VISIBLE_DEVICES=3 true", 78, "none of the 1 GPUs"),
        ("--gpus 0 -- env CUDA_VISIBLE_DEVICES= true", 78, "use only one"),
        ("--memory 4GiB --min-memory 8GiB -- true", 78, "lower it"),
        ("-- vllm serve --config missing.yaml", 78, "missing.yaml"),
        ("--dry-run -- ollama serve", 78, "such as --memory"),
    ],
)
def test_bad_input_gets_one_line_with_the_fix(bench, line, status, fix):
    job = bench.alone(*shlex.split(line))
    assert job.wait() == status
    (said,) = job.err.splitlines()
    assert fix in said


@pytest.mark.parametrize(("flag", "warned"), [("--claim", True), ("--memory", False)])
def test_a_claim_below_vllms_default_fraction_is_warned_of(bench, flag, warned):
    job = bench.run("--dry-run", flag, "10GiB", "--", "vllm", "serve", "m")
    assert job.wait() == 0
    assert ("will take its default, 0.9 of the card (28.8 GiB) or more" in job.err) == warned


@pytest.mark.parametrize(
    "sizes", [("--memory", "rest"), ("--memory", "1.0", "--min-memory", "4GiB")]
)
def test_a_dry_run_beside_another_lease_gives_the_real_runs_budget(served, sizes):
    served.open("neighbour")
    served.gated("neighbour", "--claim", "20GiB").sees("ready after")
    forecast = dry_run(served, *sizes, "--", "true")
    job = served.run(*sizes, "--", "printenv", "GPULEDGER_BYTES")
    assert (job.wait(), int(job.out)) == (0, forecast["budget_bytes"])
    assert forecast["budget_bytes"] == 10 * GIB


def test_advice_about_a_flag_that_the_wrapper_added_names_the_wrappers_option(served):
    heavy = vllm("m", "--sim-weights", "6GiB")
    sized = served.run("--memory", "4GiB", "--", *heavy)
    assert sized.wait() == 1
    assert "sets --gpu-memory-utilization from --memory" in sized.err
    by_hand = served.run("--", *heavy, "--gpu-memory-utilization", "0.125")
    assert by_hand.wait() == 1
    assert "Raise to --gpu-memory-utilization" in by_hand.err
    assert "--memory " not in by_hand.err
