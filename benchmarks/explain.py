"""Times `gpuledger explain` on generated logs, and measures its peak memory.

    python -m benchmarks.explain [SMALL_MB LARGE_MB]

Each log is piped in, and ends in a failure that the answer must name.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rig import heading, line

TAG = "chat-1  | (EngineCore pid=77) INFO 03-02 09:15:00 [core.py:1] "
TRAFFIC = (
    f"{TAG}Engine 000: Avg prompt throughput: 811.2 tokens/s, Avg generation throughput: 96.0"
    " tokens/s, Running: 9 reqs, Waiting: 0 reqs, GPU KV cache usage: 12.4%\n"
    + 'chat-1  | (APIServer pid=1) INFO:  10.0.0.7:51514 - "POST /v1/completions HTTP/1.1" 200 OK\n'
    * 9
)
FRAMES = f'{TAG}  File "/opt/vllm/v1/engine/core.py", line 92, in __init__\n{TAG}    setup()\n' * 60
FAILURE = (
    f"{TAG}Initializing a V1 LLM engine (v0.30.0) with config: model='example/chat'\n"
    f"{TAG}Available KV cache memory: -1.40 GiB\n{FRAMES}"
    f"{TAG}ValueError: No available memory for the cache blocks.\n"
    "chat-1  | RuntimeError: Engine core initialization failed. See root cause above.\n"
)
OLLAMA = (
    '[GIN] 2025/03/02 - 09:15:00 | 200 |  1.204s |  10.0.0.7 | POST     "/api/chat"\n' * 9
    + 'time=2025-03-02T09:15:00.101Z level=WARN source=runner.go:9 msg="truncating input prompt"\n'
)
# What each log repeats, and its two sizes in megabytes.
LOGS = {
    "serving": (TRAFFIC, (100, 1000)),
    "Ollama serving": (OLLAMA, (100, 1000)),
    "no newlines": (TRAFFIC.replace("\n", " "), (100, 1000)),
    "restart loop": (FAILURE, (10, 100)),  # no block can be skipped
}
MOST_GROWTH_MIB = 8
MOST_SLOWDOWN = 1.5


def measure(unit: str, size_bytes: int, socket: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak resident MiB while reading."""
    chunk = unit.encode() * (1_000_000 // len(unit))
    ending = FAILURE if "\n" in unit else FAILURE.replace("\n", " ")
    command = [sys.executable, "-m", "gpuledger", "explain", "--json", "--socket", socket]
    began = time.monotonic()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for _ in range(round(size_bytes / len(chunk))):
            child.stdin.write(chunk)
        child.stdin.write(ending.encode())
        child.stdin.flush()
        # Not ru_maxrss, which starts from this process's own size and would hide growth below it.
        status = Path(f"/proc/{child.pid}/status").read_text()
        peak_mib = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        child.stdin.close()
        answer = json.load(child.stdout)
        _, _, usage = os.wait4(child.pid, 0)
    kinds = [failure["kind"] for failure in answer["failures"]]
    if kinds != ["no_kv_memory"]:
        sys.exit(f"wrong answer: {kinds}")
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, peak_mib


def compare(name: str, unit: str, sizes: tuple[int, int], socket: str) -> None:
    costs, peaks = [], []
    for megabytes in sizes:
        wall, cpu, peak = measure(unit, megabytes * 10**6, socket)
        line(f"{name}, {megabytes:,} MB", f"{wall:.1f} s ({cpu:.1f} CPU), {peak:.0f} MiB")
        costs.append(cpu / megabytes)
        peaks.append(peak)
    growth, slowdown = peaks[1] - peaks[0], costs[1] / costs[0]
    bounded, linear = f"bounded (under {MOST_GROWTH_MIB} MiB)", f"linear (under {MOST_SLOWDOWN}x)"
    line("  growth in peak memory", f"{growth:+.1f} MiB", bounded, growth < MOST_GROWTH_MIB)
    line(
        "  CPU for each MB, large over small", f"{slowdown:.2f}x", linear, slowdown < MOST_SLOWDOWN
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sizes", nargs="*", type=int, metavar="MB", help="for every log")
    sizes = tuple(parser.parse_args().sizes)
    if sizes and not (len(sizes) == 2 and 0 < sizes[0] < sizes[1]):
        parser.error("give two sizes in megabytes, the smaller first")
    heading("Explaining generated logs", on="no GPU involved")
    with tempfile.TemporaryDirectory() as folder:
        for name, (unit, usual) in LOGS.items():
            compare(name, unit, sizes or usual, f"{folder}/no-daemon.sock")


if __name__ == "__main__":
    main()
