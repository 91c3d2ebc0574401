"""Each kind of failure gets its own cause and its own levers."""

import pytest

from gpuledger.explain import Transcript
from gpuledger.units import GIB, MIB
from tests.explain import logs, other_logs
from tests.explain.logs import GAVE_UP, NO_KV, answer, begin, failures, prose, read, service, vllm

FAILURES = logs.FAILURES | other_logs.FAILURES


def summary(log, **lease):
    transcript = Transcript()
    for line in log.splitlines():
        transcript.feed(line)
    return transcript.summary({"rooms": {}, **lease} if lease else None)


def disturbed(net_bytes, peak_bytes=None, name="trainer"):
    return {"verdict": "disturbed", "disturbances": [logs.mover(net_bytes, peak_bytes, name)]}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_named_once_with_its_figures_and_levers(name):
    log, kind, phrases = FAILURES[name]
    assert [failure["kind"] for failure in failures(log)] == [kind]
    assert [phrase for phrase in phrases if phrase not in answer(log)] == []


@pytest.mark.parametrize("name", FAILURES)
def test_a_summary_fits_a_terminal_and_is_no_second_failure(name):
    log = FAILURES[name][0]
    spoken = [f"gpuledger: {line}" for line in summary(log)]
    assert 0 < max(map(len, spoken)) < 80
    assert failures(log + "\n".join([*spoken, f"gpuledger: it said: {logs.oom()}"])) == failures(
        log
    )


@pytest.mark.parametrize("name", other_logs.FAILURES)
def test_no_engine_is_given_anothers_flags(name):
    said = answer(FAILURES[name][0])
    assert "--gpu-memory-utilization" not in said
    assert "ollama" not in name or " --" not in said


def test_tensor_parallelism_comes_last_and_a_race_is_not_met_with_a_higher_fraction():
    assert "--tensor-parallel-size 2" in failures(logs.TOO_BIG)[0]["advice"][-1]
    assert "--gpu-memory-utilization" not in answer(FAILURES["race"][0])


def test_a_lever_that_is_already_pulled_is_not_offered():
    pulled = logs.TOO_BIG.replace("dtype=auto", "quantization=awq, enforce_eager=True,")
    for flag in ("--enforce-eager", "--quantization"):
        assert flag in answer(logs.TOO_BIG)
        assert flag not in answer(pulled)


def test_a_race_is_seen_by_the_clocks_when_services_are_listed_one_after_the_other():
    assert "overlaps that of speech-1" in answer("".join(logs.SPEECH + logs.EMBED))


def test_starts_in_turn_are_no_race():
    earlier = "".join(logs.SPEECH).replace("21:05:", "21:04:")
    assert "overlap" not in answer(earlier + "".join(logs.EMBED))


def test_two_engines_with_no_prefix_are_told_apart_by_their_pids():
    other = "EngineCore pid=99"
    log = (
        vllm(begin("example/a"))
        + vllm(begin("example/b"), process=other)
        + vllm("Available KV cache memory: -1.00 GiB", NO_KV)
        + vllm("Available KV cache memory: 3.00 GiB", process=other)
    )
    [failure] = failures(log)
    assert failure["source"] == "example/a"
    assert "overlaps that of example/b" in failure["cause"]


def test_ranks_count_once_and_restarts_count_each():
    ranks = "".join(vllm(logs.oom(), process=f"Worker_TP{n} pid=9{n}") for n in range(4))
    start = vllm(begin(), "Starting to load model example/chat...") + ranks
    assert [failure["count"] for failure in failures(start)] == [1]
    assert [failure["count"] for failure in failures(start * 200)] == [200]


def test_failures_that_differ_are_listed_apart():
    kinds = [failure["kind"] for failure in failures(logs.NOT_FREE + logs.TOO_BIG)]
    assert kinds == ["not_enough_free", "no_kv_memory"]


def test_a_flood_of_distinct_failures_is_cut_and_says_so():
    report = read("".join(service(f"s-{n}", logs.TOO_BIG) for n in range(300))).report()
    assert len(report.failures) < 100
    assert "oldest are left out" in prose(report.notes)


def test_a_healthy_log_shows_its_breakdown():
    assert failures(logs.HEALTHY) == summary(logs.HEALTHY) == []
    for phrase in ("31.60 GiB budget", "10.40 GiB weights", "20.00 GiB left", "Nothing failed"):
        assert phrase in answer(logs.HEALTHY)


def test_a_start_that_worked_after_a_failure_is_shown_too():
    assert "failed: no_kv_memory" in answer(logs.TOO_BIG + logs.HEALTHY)
    assert "The engine started" in answer(logs.TOO_BIG + logs.HEALTHY)


def test_a_tail_alone_asks_for_the_lines_above():
    assert failures(GAVE_UP) == []
    assert "lines above" in answer(GAVE_UP)
    assert "memory" not in answer(GAVE_UP)


@pytest.mark.parametrize(
    "log",
    [
        vllm('raise ValueError("No available memory for the cache blocks. "'),
        vllm("raise RuntimeError(", 'f"CUDA out of memory occurred when warming up sampler "'),
        logs.llama("retrying without pipeline parallelism", "main: server is listening on :8080"),
        FAILURES["override"][0].replace("320 tokens", "32,000 tokens"),
    ],
)
def test_quoted_source_and_trouble_that_the_engine_survives_are_no_failure(log):
    assert failures(log) == []


def test_a_disturbed_turn_makes_the_neighbour_the_observed_cause():
    said = prose(summary(logs.TOO_BIG, **disturbed(3 * GIB)))
    assert "(observed): a neighbour's" in said
    assert "pid 4242 trainer took 3.0 GiB" in said
    assert "--quantization" not in said


def test_a_neighbour_that_gave_its_memory_back_is_named_with_its_peak():
    said = prose(summary(logs.TOO_BIG, **disturbed(0, 3 * GIB)))
    assert "took 3.0 GiB and gave it back" in said


def test_a_neighbour_too_small_to_explain_the_shortfall_is_not_blamed_for_all_of_it():
    said = prose(summary(logs.TOO_BIG, **disturbed(256 * MIB)))
    assert "without that it would be 1.00 GiB short" in said
    assert "--quantization" in said


def test_a_neighbour_that_freed_memory_explains_the_assertion_and_not_a_shortage():
    lease = disturbed(-5 * GIB)
    assert "does not explain this" in prose(summary(logs.TOO_BIG, **lease))
    assert "saw it: pid 4242 trainer freed" in prose(summary(FAILURES["released"][0], **lease))


def test_a_clean_turn_rules_out_a_race_and_its_claim_gives_the_budget():
    def with_room(room_bytes):
        rooms = {"GPU-a": {"capacity_bytes": 40 * GIB, "suggested_bytes": room_bytes}}
        claim = {"GPU-a": 16 * GIB}
        return prose(summary(logs.TOO_BIG, verdict="clean", claimed_bytes=claim, rooms=rooms))

    said = with_room(30 * GIB)
    for phrase in ("rules out a race", "16.00 GiB budget", "2.75 GiB activ", "utilization 0.46"):
        assert phrase in said
    assert "not in the log" not in said
    assert "--gpu-memory-utilization" not in with_room(17 * GIB)


def test_a_process_name_stays_plain_text():
    said = "".join(summary(logs.TOO_BIG, **disturbed(3 * GIB, name="\x1b[2J\u202e[b]\nx")))
    assert said.isprintable()
    assert r"\x1b[2J\u202e[b]\nx" in said
