import http.client
import os
import signal
import socket
from contextlib import closing

import psutil
import pytest

from gpuledger.sim import REPORT_CAPACITY_BYTES
from gpuledger.sim.options import parse_options
from gpuledger.units import CONTEXT_BYTES, GIB
from tests.sim.driving import HOLD, held, read_until

ASR_BYTES = int(0.35 * REPORT_CAPACITY_BYTES) + CONTEXT_BYTES


@pytest.fixture
def serve(start):
    def serve(*flags, model="asr", **variables):
        usual = ["--gpu-memory-utilization", "0.35", "--port", "0", "--sim-load-seconds", "0"]
        return start("vllm", "serve", model, *usual, *flags, **variables)

    return serve


def cache_gib(engine):
    return float(read_until(engine, r"Available KV cache memory: (\S+) GiB")[1])


def port_of(engine):
    return int(read_until(engine, r"Starting vLLM server on http://127.0.0.1:(\d+)")[1])


def request(port, method, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path)
        return connection.getresponse().status


def used(node):
    return [node.used_bytes(gpu.uuid) for gpu in node.gpus()]


def test_started_in_turn_the_models_get_the_reports_caches(serve):
    asr = serve()
    assert cache_gib(asr) == 4.72
    read_until(asr, r"init engine \(profile, create kv cache, warmup model\) took")
    assert cache_gib(serve("--gpu-memory-utilization", "0.20", model="aligner")) == 2.82


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("8GiB", "10GiB", "Available KV cache memory: 2.72 GiB"),
        ("8GiB", "6GiB", "Available KV cache memory: 6.72 GiB"),
        ("8GiB", "13GiB", "ValueError: No available memory for the cache blocks."),
        ("8GiB", "0", "AssertionError: Error in memory profiling. Initial free memory 22.86 GiB"),
        ("8GiB", "30GiB", "torch.OutOfMemoryError: CUDA out of memory."),
    ],
)
def test_a_neighbours_change_after_the_snapshot_is_taken_for_the_engines_own(
    serve, start, tmp_path, before, after, expected
):
    outsider = start(*HOLD, before)
    held(outsider)
    engine = serve("--sim-gate", tmp_path / "gate")
    read_until(engine, "Snapshot taken")
    held(outsider, after)
    (tmp_path / "gate").touch()
    read_until(engine, expected)
    if "Error" in expected:
        assert engine.wait() == 1


def test_a_share_that_is_not_free_fails_before_loading(serve, node):
    node.open(0).allocate(25 * GIB)
    engine = serve()
    output = engine.stdout.read()
    assert "(5.86/31.36 GiB) on startup is less than desired GPU memory utilization" in output
    assert "Starting to load" not in output
    assert (engine.wait(), used(node)) == (1, [25 * GIB, 0])


def test_it_listens_only_once_it_has_allocated(serve, node, tmp_path):
    with socket.socket() as keeper:
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", 0))
        port = keeper.getsockname()[1]
        engine = serve("--port", str(port), "--sim-profile-gate", tmp_path / "gate")
        read_until(engine, "Weights loaded")
        with pytest.raises(ConnectionRefusedError):
            request(port, "GET", "/health")
    (tmp_path / "gate").touch()
    assert request(port_of(engine), "GET", "/health") == 200
    assert used(node) == [ASR_BYTES, 0]


def test_sleep_keeps_only_the_context_and_wake_takes_the_rest_back(serve, node):
    port = port_of(serve())
    for path, expected in [("/sleep?level=1", CONTEXT_BYTES)] * 2 + [("/wake_up", ASR_BYTES)] * 2:
        assert request(port, "POST", path) == 200
        assert used(node) == [expected, 0]


def test_each_gpu_has_a_worker_and_all_take_the_smallest_cache(serve, node, tmp_path):
    engine = serve("-tp", "2", "--sim-gate", tmp_path / "gate")
    read_until(engine, "Snapshot taken")
    node.open(1).allocate(GIB)
    (tmp_path / "gate").touch()
    port_of(engine)
    first, second = psutil.Process(engine.pid).children()
    lists = [node.processes(gpu.uuid) for gpu in node.gpus()]
    assert lists[0] | lists[1] == {
        first.pid: ASR_BYTES - GIB,
        second.pid: ASR_BYTES - GIB,
        os.getpid(): GIB,
    }


@pytest.mark.parametrize("variable", ["1", "1,0", "{uuid}", "{uuid:.12}", "1,-1,0"])
def test_cuda_visible_devices_chooses_the_card(serve, node, variable):
    port_of(serve(CUDA_VISIBLE_DEVICES=variable.format(uuid=node.gpus()[1].uuid)))
    assert used(node) == [0, ASR_BYTES]


@pytest.mark.parametrize("variable", ["", "7", "0,0"])
def test_it_fails_with_no_visible_card(serve, variable):
    engine = serve(CUDA_VISIBLE_DEVICES=variable)
    read_until(engine, "0 visible")
    assert engine.wait() == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("loading", [False, True])
def test_a_signal_ends_it_cleanly_and_frees_the_card(serve, node, number, loading):
    engine = serve("--sim-load-seconds", "600" if loading else "0")
    read_until(engine, "Starting to load" if loading else "Starting vLLM server")
    engine.send_signal(number)
    assert "Traceback" not in engine.stdout.read()
    assert (engine.wait(), used(node)) == (0, [0, 0])


def test_the_worker_outlives_a_killed_front_end(serve, node):
    engine = serve()
    port_of(engine)
    (worker,) = psutil.Process(engine.pid).children()
    engine.kill()
    engine.wait()
    # Another engine's whole start gives the worker time to notice, if it were going to.
    port_of(serve(CUDA_VISIBLE_DEVICES="1"))
    assert node.processes(node.gpus()[0].uuid) == {worker.pid: ASR_BYTES}


def test_the_front_end_fails_when_its_worker_is_killed(serve):
    engine = serve()
    port_of(engine)
    psutil.Process(engine.pid).children()[0].kill()
    read_until(engine, "EngineCore encountered a fatal error")
    assert engine.wait() == 1


def test_a_port_in_use_is_an_error_and_leaves_no_worker(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        engine = serve("--port", str(taken.getsockname()[1]))
        assert "Address already in use" in engine.stdout.read()
    assert engine.wait() == 1


def test_flags_are_read_as_vllm_reads_them_and_the_rest_are_named_without_values():
    line = (
        "serve --gpu-memory-utilization 0.5 org/a_b --gpu_mem=0.25 -tp=2 --api-key=secret"
        " --max-model-len 2048 --served-model-name a b --sim-weights 3GiB --sim-activations 0"
    )
    options = parse_options(line.split())
    assert (options.name, options.gpu_memory_utilization, options.tensor_parallel_size) == (
        "org/a_b",
        0.25,
        2,
    )
    assert options.model == (3 * GIB, 0)
    assert options.ignored_flags == ["--api-key", "--max-model-len"]


@pytest.mark.parametrize(
    "line",
    [
        "",
        "serve",
        "serve m --gpu-memory-utilization nan",
        "serve m -tp 0",
        "serve m --port 70000",
        "serve m --sim-weights 0.5",
        "serve m --sim-wieghts 1GiB",
    ],
)
def test_a_bad_command_line_gets_one_line(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_options(line.split())
    assert len(capsys.readouterr().err.splitlines()) == 1


def complete(port, body):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", body)
        return connection.getresponse().status


def test_a_request_takes_memory_that_is_kept_until_the_engine_sleeps(node, serve):
    port = port_of(serve("--sim-request-memory", "1GiB", "--sim-token-seconds", "0"))
    for _ in range(2):
        assert complete(port, '{"prompt": "a b"}') == 200
        assert used(node)[0] == ASR_BYTES + GIB
    assert complete(port, '{"prompt": "a b", "max_tokens": 99999}') == complete(port, "{") == 400
    request(port, "POST", "/sleep")
    assert (complete(port, '{"prompt": "a"}'), used(node)[0]) == (503, CONTEXT_BYTES)
