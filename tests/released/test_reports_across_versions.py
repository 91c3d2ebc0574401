"""Today's reports read a release's daemon, alone and as one node of twenty."""

import json
import re
import signal
import time

from tests.daemon.holders import holder
from tests.harness import GPULEDGER, free_port, until
from tests.released.versions import GIB, call

TIMEOUT_SECONDS = 5


def serve_with_tenants(release, host):
    """Start the release with a listener that hides processes, and return its address."""
    release.serve(host, "--listen", f"0.0.0.0:{(port := free_port())}")
    holder(host).ask("chat", host.gpus, bytes=8 * GIB).call("ready", kv_cache_bytes=3 * GIB)
    host.outsider("2GiB")
    until(lambda: call(host, "GET", "/v1/status")["gpus"][0]["unleased_bytes"])
    return f"127.0.0.1:{port}"


def test_each_report_works_with_a_released_daemon(release, make_host):
    address = serve_with_tenants(release, host := make_host())
    assert re.search(r"chat +running +8\.00 +\S+ +3\.00", host.cli("status", "chat").stdout)
    for command in ("status", "top"):
        assert re.search(r"python\S* +no lease +2\.00", host.cli(command).stdout)
        assert re.search(r"no lease +no lease +2\.00", host.cli(command, "--url", address).stdout)
    assert "chat was ready" in host.cli("history", "chat").stdout
    assert "too old to record exits" in host.cli("history", "--kind", "exit").stderr
    host.spawn(GPULEDGER, "events").says("too old to send turns and exits")


def test_status_over_twenty_daemons_is_not_held_up_by_one_that_hangs(release, make_host):
    old, *hosts = (make_host() for _ in range(20))
    addresses = [serve_with_tenants(release, old)]
    for n, host in enumerate(hosts):
        host.serve(env={"NODE_NAME": f"gpu-{n}" if n else "\x1b[2J<b>"})
        addresses.append(host.url)
    (file := old.folder / "nodes").write_text("\n".join(addresses))
    command = "status", "--url-file", file, "--timeout", f"{TIMEOUT_SECONDS}s"
    assert "20 of 20 nodes answered" in old.cli(*command).stdout

    hosts[-1].daemon.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    text = old.cli(*command).stdout
    assert time.monotonic() - began < 2 * TIMEOUT_SECONDS  # one timeout, and a busy machine's start
    assert "19 of 20 nodes answered" in text
    assert re.search(rf"NO ANSWER .*: timed out after {TIMEOUT_SECONDS} s", text)
    assert re.search(rf"{addresses[0]} +GPU 0 .* no lease 2.00, chat", text)
    assert len(re.findall(r"^gpu-\d+ +GPU 0", text, re.MULTILINE)) == 17
    assert "\x1b" not in text
    assert r"\x1b[2J<b>" in text
    nodes = json.loads(old.cli(*command, "--json").stdout)["nodes"]
    assert [bool(node["error"]) for node in nodes] == [False] * 19 + [True]
