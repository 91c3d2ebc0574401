"""The wrapper's words for what a daemon seldom says."""

import pytest

from gpuledger.launch import report
from gpuledger.units import GIB
from tests.explain import other_logs


def test_a_refusal_explains_memory_that_nvml_lists_twice():
    tenants = [
        {"kind": "lease", "name": "chat", "bytes": 30 * GIB},
        {"kind": "overlap", "name": "listed twice", "bytes": -2 * GIB},
    ]
    sizes = {"capacity": 32, "free": 4, "available": 4, "suggested": 2}
    lease = {
        "name": "coder",
        "reason_code": "no_room",
        "refusal": {"gpu": "GPU-a", "needed_bytes": 8 * GIB, "tenants": tenants},
        "rooms": {"GPU-a": {f"{name}_bytes": size * GIB for name, size in sizes.items()}},
    }
    lines = report.refusal(lease, {"GPU-a": 3}, "--claim").lines
    assert lines[0].startswith("no room for coder on GPU 3")
    assert lines[2].endswith("-2.0 GiB  shared by two processes, so counted twice above")
    assert lines[3].endswith("Largest that fits: --claim 2GiB")


@pytest.mark.parametrize("on_gpu", [24, 41])
def test_layers_that_were_left_on_the_cpu_are_reported_at_ready(bench, on_gpu):
    program = bench.folder / "llama-server"
    output = "\n".join([*other_logs.load(on_gpu), "main: server is listening on http://x:8080"])
    program.write_text(f"#!/bin/sh\necho '{output}'; exec sleep 600\n")
    program.chmod(0o755)
    job = bench.alone("--ready-log", "listening", "--", program, "-m", "m.gguf")
    job.sees("ready after")
    if on_gpu < 41:
        job.sees("warning: Only 24 of 41 layers .* CPU")
    job.stop()
    assert ("CPU" in job.err) == (on_gpu < 41)
