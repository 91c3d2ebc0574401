"""When the wrapper calls a command ready. No daemon is needed to see that."""

import os
import socket
import subprocess
import sys
import urllib.request

import pytest

from gpuledger.engines import Probe
from gpuledger.launch.readiness.plateau import Plateau, Stage, Work
from gpuledger.launch.readiness.probes import Prober
from gpuledger.linux.proc import stat
from gpuledger.units import GIB, MIB
from tests.harness import free_port
from tests.launch.driving import GATED, python

# Listens once GATE exists, with SO_REUSEPORT as vLLM does, and answers 503 until GATE.up does.
SERVER = """
import socket
address, gate = sys.argv[-2:]
print("started", flush=True)
while not os.path.exists(gate):
    time.sleep(0.01)
if address.isdigit():
    server = socket.create_server(("127.0.0.1", int(address)), reuse_port=True)
else:
    server = socket.create_server(address, family=socket.AF_UNIX)
if certificate := os.environ.get("CERTIFICATE"):
    import ssl
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    server = context.wrap_socket(server, server_side=True)
print("listening", flush=True)
while True:
    with server.accept()[0] as connection:
        if connection.recv(4096):
            status = 200 if os.path.exists(gate + ".up") else 503
            connection.sendall(b"HTTP/1.1 %d X\\r\\nContent-Length: 0\\r\\n\\r\\n" % status)
            print("answered", status, flush=True)
"""


@pytest.fixture
def port():
    return free_port()


def serving(bench, address, **options):
    for name in ("open", "open.up"):
        (bench.folder / name).touch()
    job = bench.job(*python(SERVER, address, bench.folder / "open"), **options)
    job.sees("listening")
    return job


def test_a_neighbours_health_on_the_same_port_does_not_count(bench, port):
    serving(bench, port)
    assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}/health"
    ), "the control: a plain probe takes the neighbour's answer"
    gate, vllm = bench.folder / "gate", bench.folder / "vllm"
    vllm.write_text(f"#!{python('')[0]} -S\nimport os, sys, time\n{SERVER}")
    vllm.chmod(0o755)
    job = bench.alone("--", vllm, "serve", "m", "--port", port, gate)
    job.sees("another process answers on its port")
    gate.touch()
    job.sees(r"(answered 503\n){3}")  # now both listen, and only the neighbour says 200
    assert "ready after" not in job.err
    gate.with_suffix(".up").touch()
    job.sees("ready after")


def test_ready_url_waits_for_success(bench, port):
    gate = bench.folder / "gate"
    gate.touch()
    job = bench.alone(
        "--ready-url", f"http://127.0.0.1:{port}/up", "--", *python(SERVER, port, gate)
    )
    job.sees(r"(answered 503\n){2}")
    assert "ready after" not in job.err
    gate.with_suffix(".up").touch()
    job.sees("ready after")


def test_ready_url_ignores_a_neighbour_that_comes_up_on_its_port(bench, port):
    gate = bench.folder / "gate"
    url = f"http://127.0.0.1:{port}/"
    job = bench.alone("--ready-url", url, "--", *python(SERVER, port, gate))
    job.sees("started")
    neighbour = serving(bench, port)
    job.sees("another process answers")
    neighbour.stop()
    assert "ready after" not in job.err
    gate.with_suffix(".up").touch()
    gate.touch()
    job.sees("ready after")


def test_ready_port_waits_for_the_commands_own_listener(bench, port):
    neighbour, gate = serving(bench, port), bench.folder / "gate"
    job = bench.alone("--ready-port", port, "--", *python(SERVER, port, gate))
    job.sees("another process answers")
    neighbour.stop()
    assert "ready after" not in job.err
    gate.touch()
    job.sees("ready after")


def test_ready_log_waits_for_its_line(bench):
    job = bench.alone("--ready-log", "^load.d$", "--", *python(GATED, bench.folder / "gate"))
    job.sees("started")
    assert "ready after" not in job.err
    (bench.folder / "gate").touch()
    job.sees("ready after")
    assert "guessing" not in job.err


def test_ready_log_matches_a_prompt_with_no_line_end(bench):
    job = bench.alone("--ready-log", ">>> $", "--", "sh", "-c", "printf '>>> '; sleep 600")
    job.sees("ready after")


def test_a_unix_socket_counts_only_if_the_command_serves_it(bench):
    path = str(bench.folder / "engine.sock")
    server = serving(bench, path)
    probe = Probe("/health", unix_path=path)
    assert not Prober(probe, lambda: [stat(os.getpid())]).answers()
    assert Prober(probe, lambda: [stat(server.pid)]).answers()


def test_a_server_with_its_own_certificate_is_probed_over_tls(bench, port):
    pem = bench.folder / "self-signed.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=engine"
    subprocess.run(["openssl", *request.split(), "-keyout", pem, "-out", pem], check=True)
    server = serving(bench, port, env={"CERTIFICATE": str(pem)})
    assert Prober(Probe("/health", port, tls=True), lambda: [stat(server.pid)]).answers()


def test_an_unknown_command_is_ready_on_a_plateau_and_the_wrapper_says_it_guesses(bench):
    bench.serve()
    hold = (sys.executable, "-m", "gpuledger.sim", "hold", "6GiB")
    job = bench.run("--name", "job", "--ready-plateau", "2s", "--", *hold)
    job.sees("guessing")
    # With no size it claimed the rest, and now keeps what it used.
    assert bench.lease("job", state="running")["claimed_bytes"] == {bench.gpus[0]: 6 * GIB}


def first_plateau(
    used_bytes,
    written_bytes=lambda second: 0,
    stage=lambda second: Stage.UNKNOWN,
    cpu_seconds=lambda second: 0,
):
    plateau = Plateau(10, now=0)
    samples = (
        (s, used_bytes(s), Work(written_bytes(s), cpu_seconds(s)), stage(s)) for s in range(1000)
    )
    return next((sample[0] for sample in samples if plateau.reached(*sample)), None)


def test_a_plateau_starts_when_memory_stops_growing():
    assert first_plateau(lambda second: min(second, 20) * GIB) == 30


def test_slow_growth_is_no_plateau():
    assert first_plateau(lambda second: GIB + min(second, 100) * 20 * MIB) == 110


def test_flat_memory_during_a_download_is_no_plateau():
    assert first_plateau(lambda _: 2 * GIB) == 10
    assert first_plateau(lambda _: 2 * GIB, lambda second: min(second, 300) * 9 * MIB) == 310


def test_a_loaded_job_may_keep_writing_and_no_writer_puts_the_guess_off_for_ever():
    assert first_plateau(lambda _: 2 * GIB, lambda second: second * MIB) == 10
    assert first_plateau(lambda _: 0, lambda second: second * MIB) == 600
    assert first_plateau(lambda _: 2 * GIB, lambda second: second * 50 * MIB) == 600


def test_a_known_engine_needs_a_port_and_is_still_only_from_then_on():
    def stage(second):
        return Stage.LISTENING if second >= 800 else Stage.LOADING

    assert first_plateau(lambda _: 0, stage=stage) == 810
    assert first_plateau(lambda _: 0, stage=stage, cpu_seconds=lambda s: min(s, 899)) == 909
    assert first_plateau(lambda _: 2 * GIB, stage=lambda _: Stage.UNREACHABLE) == 600


def test_a_known_engine_on_another_port_is_ready_once_it_listens_and_is_still(bench, port):
    gate, program = bench.folder / "gate", bench.folder / "llama-server"
    # Its worker listens from the start, as torch.distributed does.
    worker = (
        "import socket\nif not os.fork():\n w = socket.create_server(('127.0.0.1', 0))\n w.accept()"
    )
    program.write_text(f"#!{python('')[0]} -S\nimport os, sys, time\n{worker}\n{SERVER}")
    program.chmod(0o755)
    command = program, "-m", "m", "--port", free_port(), port, gate
    job = bench.alone("--ready-plateau", "0.2s", "--", *command)
    job.sees("started")
    control = "--socket", bench.folder / "other/socket", "--ready-plateau", "0.2s"
    bench.alone(*control, "--", "sleep", "600").sees("ready after")
    assert "ready after" not in job.err
    gate.touch()
    job.sees(f"its own sign has not come, but .* port {port}\n.*ready after")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("-- vllm serve m --port 81", "once its log .* /health answers on port 81; failing that"),
        ("--ready-port 82 -- vllm serve m", "once it listens on port 82$"),
        ("-- true", "once its memory has been still for 10 s"),
    ],
)
def test_a_dry_run_says_how_readiness_will_be_judged(bench, words, said):
    bench.run("--dry-run", *words.split()).sees(f"it counts as ready {said}")


@pytest.mark.parametrize("used_bytes", [None, 0, GIB // 2])
def test_a_command_that_has_loaded_nothing_gets_longer(used_bytes):
    assert first_plateau(lambda _: used_bytes) == 60


def test_a_predecessor_that_is_just_leaving_the_port_causes_no_warning(bench, port):
    gate = bench.folder / "gate"
    with socket.create_server(("127.0.0.1", port)) as predecessor:
        predecessor.settimeout(60)
        job = bench.alone("--ready-port", port, "--", *python(SERVER, port, gate))
        for _ in range(2):  # the second probe shows that the first has been judged
            predecessor.accept()[0].close()
    gate.touch()
    job.sees("ready after")
    assert "another process" not in job.err
