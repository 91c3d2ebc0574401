"""The dashboards and alerts, against a real Prometheus that has scraped a contended node."""

import contextlib
import json
import re
import subprocess
import time
import urllib.error
import urllib.request
from itertools import combinations
from urllib.parse import urlencode, urlsplit

import pytest
import yaml

from gpuledger.client import Refused
from gpuledger.units import GIB
from grafana import generate
from tests.harness import free_port, until
from tests.monitoring import scene
from tests.programs import program

RULES = generate.FOLDER.parents[1] / "deploy" / "prometheus" / "gpuledger.rules.yml"
DASHBOARDS = {path.stem: json.loads(text) for path, text in generate.files().items()}
QUERIES = [
    pytest.param(target, id=f"{name}: {panel['title']}: {target['refId']}")
    for name, dashboard in DASHBOARDS.items()
    for panel in dashboard["panels"]
    for target in panel.get("targets", [])
]


class Prometheus:
    def __init__(self, binary, hosts):
        folder, self.address = hosts[0].folder, f"127.0.0.1:{free_port()}"
        self.nodes = [urlsplit(host.url).netloc for host in hosts]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [
                {"job_name": "gpuledger", "static_configs": [{"targets": self.nodes}]}
            ],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        hosts[0].spawn(
            binary,
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/tsdb",
            f"--web.listen-address={self.address}",
        ).says("ready to receive web requests")

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}"
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            pytest.fail(f"{parameters}: {error.read().decode()}")

    def query(self, text, node=""):
        """Run a query, with its variables filled in as Grafana would."""
        values = {"node": node, "gpu": ".+", "__interval": "30m", "__range": "3h"}
        filled = re.sub(r"\$(\w+)", lambda x: values[x[1]], text)
        # Bars are made of 15 s steps, and the scene may be younger than two of those.
        at = time.time() + (60 if "$__interval" in text else 0)
        return self.get("query", query=filled, time=at)["result"]


def contend(host):
    """Two start at once, two are disturbed and one of those dies, one waits, one is refused.

    On the second GPU, an engine with no lease is raced, and a process has a reservation.
    """
    notebook = host.outsider("2GiB")
    for name in ("chat", "asr"):
        scene.engine(host, name, 0.2)
    for name in ("chat", "asr"):
        host.lease(name, state="running")
    scene.disturbed_start(host, "embed", 0.1, notebook, "5GiB")
    host.lease("embed", state="running")
    scene.disturbed_start(host, "rerank", 0.1, notebook, "15GiB").wait()
    scene.raced_start(host, "bare", 0.2, host.outsider("1GiB", "--gpu", 1), "3GiB", gpu=1)
    scene.finding(host, "start_raced")
    bursty = host.outsider("2GiB", "--gpu", 1)
    host.client.reserve("ollama", host.gpus[1:], bytes=8 * GIB, selectors=[f"pid:{bursty.pid}"])
    host.client.create("coder", host.gpus[:1], fraction=0.9, wait_seconds=3600)
    for _ in range(3):
        with pytest.raises(Refused):
            host.client.create("huge", host.gpus[:1], bytes=2 * scene.CAPACITY_BYTES)


@pytest.fixture(scope="module")
def prometheus(nvml_library):
    binary = program("prometheus")
    with contextlib.ExitStack() as stack:
        busy = stack.enter_context(scene.node(nvml_library, gpus=2))
        estimating = stack.enter_context(scene.node(nvml_library, "--pids", "ignore"))
        server = Prometheus(binary, [busy, estimating])
        until(lambda: len(server.query("gpuledger_build_info")) == 2)
        scene.engine(estimating, "chat", 0.5)
        contend(busy)
        estimating.lease("chat", state="running")
        until(lambda: server.query("gpuledger_refusals_total == 3"))
        until(
            lambda: server.query(
                "gpuledger_lease_estimated_bytes and gpuledger_lease_kv_cache_bytes"
            )
        )
        yield server


@pytest.mark.parametrize("target", QUERIES)
def test_a_dashboard_query_returns_data_with_the_labels_of_its_legend(prometheus, target):
    series = [x for node in prometheus.nodes for x in prometheus.query(target["expr"], node)]
    assert series
    for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
        assert all(label in x["metric"] for x in series)


def layers():
    (panel,) = (x for x in DASHBOARDS["node"]["panels"] if x["title"] == "Memory by tenant")
    return [x["expr"] for x in panel["targets"] if "capacity" not in x["expr"]]


def test_the_stack_of_tenants_adds_up_to_what_is_used(prometheus):
    def total(queries, node):
        return sum(float(x["value"][1]) for q in queries for x in prometheus.query(q, node))

    used = [generate.on_node("gpuledger_gpu_used_bytes")]
    for node in prometheus.nodes:
        assert total(layers(), node) == total(used, node) > 0


def test_an_engine_with_no_lease_has_a_layer_of_its_own(prometheus):
    series = [x for query in layers() for x in prometheus.query(query, prometheus.nodes[0])]
    named = {(x["metric"].get("tenant"), x["metric"].get("kind")) for x in series}
    assert {("bare", "unleased"), ("chat", "lease"), ("ollama", "reservation")} <= named


def test_the_stack_adds_up_for_a_daemon_with_no_series_for_tenants(tmp_path):
    series = {
        'gpuledger_lease_used_bytes{instance="a", uuid="x", lease="chat"}': "20x300",
        'gpuledger_gpu_unleased_bytes{instance="a", uuid="x"}': "3x300",
    }
    total = " + ".join(f"(sum({query}) or vector(0))" for query in layers())
    assert comes_to(tmp_path, total.replace("$node", "a").replace("$gpu", "x"), series, 23)


@pytest.mark.parametrize("name", DASHBOARDS)
def test_the_node_variable_lists_every_node(prometheus, name):
    query = DASHBOARDS[name]["templating"]["list"][1]["query"]
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
    values = prometheus.get(f"label/{label}/values", **{"match[]": selector})
    assert sorted(values) == sorted(prometheus.nodes)


def test_the_gpu_variable_shows_names_and_selects_by_uuid(prometheus):
    variable = DASHBOARDS["node"]["templating"]["list"][2]
    pattern = variable["regex"].strip("/").replace("(?<", "(?P<")
    options = {}
    query = variable["query"].removeprefix("query_result")
    for series in prometheus.query(query, prometheus.nodes[0]):
        line = ", ".join(f'{label}="{value}"' for label, value in series["metric"].items())
        found = re.search(pattern, line)
        options[found["text"]] = found["value"] == series["metric"]["uuid"]
    assert options == {"0: Simulated GPU 80GiB": True, "1: Simulated GPU 80GiB": True}


def test_the_contention_raises_its_alerts_on_that_node_alone(prometheus):
    def firing():
        alerts = prometheus.get("alerts")["alerts"]
        found = {x["annotations"]["summary"]: x["labels"] for x in alerts if x["state"] == "firing"}
        return found if found.keys() == expected else None

    node = prometheus.nodes[0]
    expected = {
        "Memory moved while embed was sizing its KV cache",
        "Memory moved while an engine with no lease was sizing its KV cache",
        f"rerank has failed on {node}",
        f"An engine on {node} died during a disturbed start",
        f"gpuledger on {node} keeps refusing leases: never_fits",
    }
    assert {(x["instance"], x["severity"]) for x in until(firing).values()} == {(node, "warning")}
    rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}


def comes_to(folder, query, series, value):
    """Whether a query has that value after an hour of these series, scraped every 17 s."""
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    check = {"expr": query, "eval_time": "1h", "exp_samples": [{"labels": "{}", "value": value}]}
    case = {"interval": "17s", "input_series": inputs, "promql_expr_test": [check]}
    (folder / "query.yml").write_text(yaml.safe_dump({"tests": [case]}))
    argv = [program("promtool"), "test", "rules", folder / "query.yml"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert not done.returncode or "got: " in done.stdout + done.stderr, done
    return not done.returncode


@pytest.mark.parametrize(
    ("name", "node", "down"), [("fleet", "a|b", 1), ("fleet", "a", 0), ("node", "b", 1)]
)
def test_the_headline_begins_with_the_daemons_that_are_down(tmp_path, name, node, down):
    series = {
        'up{job="gpuledger", instance="a"}': "1x300",
        'up{job="gpuledger", instance="b"}': "1x100 0x200",
        'up{job="vllm", instance="a"}': "0x300",
    }
    panel = DASHBOARDS[name]["panels"][0]
    assert comes_to(tmp_path, panel["targets"][0]["expr"].replace("$node", node), series, down)
    assert panel["fieldConfig"]["defaults"]["thresholds"] == generate.alarming("red")


def bars_add_up(folder, query, values, events, step="2m"):
    """Whether the bars, drawn at that step, come to so many events."""
    bars = query.replace("$node", "a").replace("$__interval", step)
    series = {
        f'gpuledger_{name}_total{{instance="a", {label}="x"}}': values
        for name, label in (("turns", "verdict"), ("exits", "outcome"), ("refusals", "reason"))
    }
    return comes_to(folder, f"sum(sum_over_time(({bars})[1h:{step}]))", series, events)


BETWEEN_WINDOWS = "0x7 1x100"  # scraped at 119 s and 136 s
COUNTERS = {
    "between two windows": (BETWEEN_WINDOWS, 1),
    "at every scrape": ("0+1x100 100x20", 100),
    "restarts": ("5x9 6 8 0 1 1 2x20 stale _x5 1x20", 3 + 2 + 1),
    "a long silence": ("7x9 stale _x60 9x20", 2),
}


@pytest.mark.parametrize("name", DASHBOARDS)
@pytest.mark.parametrize("title", ["Turns by verdict", "Exits by outcome", "Refusals by reason"])
@pytest.mark.parametrize("counter", COUNTERS)
def test_each_event_is_in_exactly_one_bar(tmp_path, name, title, counter):
    (panel,) = (x for x in DASHBOARDS[name]["panels"] if x["title"] == title)
    for step in ("2m", "10m"):
        assert bars_add_up(tmp_path, panel["targets"][0]["expr"], *COUNTERS[counter], step)


def test_increase_would_lose_an_event_between_two_windows(tmp_path):
    query = "increase(gpuledger_turns_total[$__interval])"
    assert bars_add_up(tmp_path, query, BETWEEN_WINDOWS, 0)
    assert not bars_add_up(tmp_path, query, BETWEEN_WINDOWS, 1)


def test_the_committed_dashboards_are_current():
    committed = {path: path.read_text() for path in generate.FOLDER.iterdir()}
    assert committed == generate.files(), "run `python -m grafana.generate`"


@pytest.mark.parametrize("name", DASHBOARDS)
def test_no_panel_covers_another(name):
    boxes = [panel["gridPos"] for panel in DASHBOARDS[name]["panels"]]
    cells = [
        {(b["x"] + x, b["y"] + y) for x in range(b["w"]) for y in range(b["h"])} for b in boxes
    ]
    assert all(one.isdisjoint(other) for one, other in combinations(cells, 2))
