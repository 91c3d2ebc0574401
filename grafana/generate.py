"""Defines the node and fleet dashboards. `python -m grafana.generate` rewrites their JSON."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from grafana.panels import (
    Json,
    alarming,
    colour,
    dashboard,
    graph,
    row,
    stat,
    style,
    table,
    variable,
)

FOLDER = Path(__file__).with_name("dashboards")

Scope = Callable[[str], str]

_UP = 'up{job=~".*gpuledger.*"}'
_DASHED = {"custom.lineStyle": {"fill": "dash", "dash": [8, 6]}}
_ALONE = {"custom.stacking": {"mode": "none"}, "custom.fillOpacity": 0}
_VERDICTS = {"clean": "green", "disturbed": "red", "corrected": "blue", "unknown": "#8e8e8e"}
_OUTCOMES = {"stopped": "blue", "failed": "red", "unknown": "#8e8e8e"}
_SEVERITIES = {"info": "blue", "warning": "orange", "critical": "red"}
_NODE_URL = "/d/gpuledger-node?var-node=${__value.raw}&${datasource:queryparam}&${__url_time_range}"
_NODE_LINK = style("Node", {"links": [{"title": "Open this node", "url": _NODE_URL}]})


def on_node(query: str) -> str:
    return _select(query, 'instance="$node"')


def on_gpu(query: str) -> str:
    return _select(query, 'instance="$node", uuid=~"$gpu"')


def on_fleet(query: str) -> str:
    return _select(query, 'instance=~"$node"')


def _select(query: str, matchers: str) -> str:
    """Add the matchers to each of gpuledger's metrics in the query, and to `up`."""
    return re.sub(
        r"\b(gpuledger_\w+|up\b)(?:\{([^}]*)\})?",
        lambda found: f"{found[1]}{{{', '.join(filter(None, [matchers, found[2]]))}}}",
        query,
    )


def node() -> Json:
    titled = 'label_join(gpuledger_gpu_info, "title", ": ", "gpu", "name")'
    variables = [
        variable("node", "Node", "label_values(gpuledger_build_info, instance)", many=False),
        # By UUID, as MIG instances share their card's index.
        variable(
            "gpu",
            "GPU",
            f"query_result({on_node(titled)})",
            many=True,
            regex='/title="(?<text>[^"]+)".*uuid="(?<value>[^"]+)"/',
        ),
    ]
    panels = [
        *_headline(on_node),
        row("GPU ${gpu:text}", repeat="gpu"),
        *_memory(),
        row("Turns and exits"),
        *_turns(on_node),
        *_timings(),
        row("Findings"),
        _open_findings(on_node, {}),
        _findings_over_time(on_node),
    ]
    return dashboard("node", "Who holds each GPU's memory, and how starts went.", variables, panels)


def fleet() -> Json:
    # From `up`, so that a node whose daemon is down stays in the list.
    nodes = variable("node", "Node", f"label_values({_UP}, instance)", many=True)
    health = table(
        "Nodes",
        "Whether each daemon answers, and what has gone wrong there in this time range.",
        {"instance": "Node"},
        {
            "Down": on_fleet(f"1 - {_UP}"),
            "Unreadable GPUs": on_fleet("sum by (instance) (1 - gpuledger_gpu_readable)"),
            "Disturbed turns": on_fleet(_count('turns_total{verdict="disturbed"}', "instance")),
            "Failed exits": on_fleet(_count('exits_total{outcome="failed"}', "instance")),
            "Refusals": on_fleet(_count("refusals_total", "instance")),
        },
        width=12,
        styles=[
            _NODE_LINK,
            style("Down|Unreadable GPUs|.* turns|.* exits|Refusals", _red_if_any()),
        ],
    )
    panels = [
        *_headline(on_fleet),
        row("Where there is room"),
        *_room(),
        row("Where there is trouble"),
        _open_findings(on_fleet, {"instance": "Node"}),
        health,
        *_turns(on_fleet),
        _findings_over_time(on_fleet),
        graph(
            "Longest wait",
            "How long the first lease in each node's queues has waited.",
            {"{{instance}}": on_fleet("max by (instance) (gpuledger_queue_longest_wait_seconds)")},
            "s",
        ),
    ]
    return dashboard("fleet", "Where there is room, and where there is trouble.", [nodes], panels)


def _headline(scope: Scope) -> list[Json]:
    return [
        stat(
            "Daemons down",
            "Daemons that do not answer. Their nodes are missing from the other figures.",
            scope(f"sum(1 - {_UP})"),
            alarm="red",
            width=6,
        ),
        stat("GPUs", "Cards and MIG instances.", scope("count(gpuledger_gpu_info)")),
        stat(
            "Claimed",
            "The leases' claims, as a share of all capacity.",
            scope("sum(gpuledger_gpu_claimed_bytes) / sum(gpuledger_gpu_capacity_bytes)"),
            "percentunit",
        ),
        stat(
            "Largest room",
            "The most that a new lease could claim on any one GPU.",
            scope("max(gpuledger_gpu_available_bytes)"),
            "bytes",
        ),
        stat(
            "Longest queue",
            "The most leases that wait for any one GPU.",
            scope("max(gpuledger_queue_length)"),
            alarm="blue",
        ),
        stat(
            "Findings",
            "Open findings that are warning or critical.",
            scope('sum(gpuledger_findings{severity!="info"})'),
            alarm="orange",
        ),
        stat(
            "Unreadable GPUs",
            "Nothing is granted on these, and their figures are unknown.",
            scope("sum(1 - gpuledger_gpu_readable)"),
            alarm="red",
        ),
    ]


def _memory() -> list[Json]:
    # A 0.1.0 daemon has no series for tenants, so those of its leases and GPUs stand in.
    leases = 'label_join(gpuledger_lease_used_bytes, "tenant", "", "lease")'
    rest = 'label_replace(gpuledger_gpu_unleased_bytes > 0, "kind", "unleased", "", "")'
    rest = f'label_replace({rest}, "tenant", "no lease", "", "")'
    named = "gpuledger_tenant_used_bytes"
    tenants = {
        "{{tenant}}": f'{named}{{kind="lease"}} or ({leases} unless on (uuid) {named})',
        "{{lease}} (estimated)": "gpuledger_lease_estimated_bytes",
        "{{tenant}} ({{kind}})": f'{named}{{kind!="lease"}} or ({rest} unless on (uuid) {named})',
        "no visible process": "gpuledger_gpu_unattributed_bytes",
        "GPU capacity": "gpuledger_gpu_capacity_bytes",
    }
    claims = {
        "{{lease}} claimed": "gpuledger_lease_claimed_bytes",
        "reserved": "gpuledger_gpu_reserved_bytes > 0",
        "used in the reservation {{tenant}}": f'{named}{{kind="reservation"}}',
        "{{lease}} used": "gpuledger_lease_used_bytes",
        "{{lease}} used (estimated)": "gpuledger_lease_estimated_bytes",
    }
    return [
        graph(
            "Memory by tenant",
            "A gap means that the GPU could not be read.",
            {legend: on_gpu(metric) for legend, metric in tenants.items()},
            "bytes",
            width=10,
            stacked=True,
            styles=[
                style("GPU capacity", _ALONE | _DASHED | colour("text")),
                style(r"(no lease|others) \(unleased\)", colour("#8e8e8e")),
                style("no visible process", colour("#5a5a5a")),
            ],
        ),
        graph(
            "Claimed against used",
            "Use is normally about 0.5 GiB above the claim: that is the CUDA context.",
            {legend: on_gpu(metric) for legend, metric in claims.items()},
            "bytes",
            width=8,
            styles=[style(".* claimed|reserved", _DASHED)],
        ),
        graph(
            "KV cache",
            "As each engine reported it when it became ready.",
            {"{{lease}}": on_gpu("gpuledger_lease_kv_cache_bytes")},
            "bytes",
            width=6,
        ),
    ]


def _turns(scope: Scope) -> list[Json]:
    return [
        graph(
            "Turns by verdict",
            "Turns that ended.",
            {"{{verdict}}": scope(_per_bar("turns_total", "verdict"))},
            "none",
            width=8,
            bars=True,
            styles=[style(verdict, colour(name)) for verdict, name in _VERDICTS.items()],
        ),
        graph(
            "Exits by outcome",
            "Leases that ended after a turn. `gpuledger history --kind exit` says how each did.",
            {"{{outcome}}": scope(_per_bar("exits_total", "outcome"))},
            "none",
            width=8,
            bars=True,
            styles=[style(outcome, colour(name)) for outcome, name in _OUTCOMES.items()],
        ),
        graph(
            "Refusals by reason",
            "`gpuledger history` on the node has the figures behind each.",
            {"{{reason}}": scope(_per_bar("refusals_total", "reason"))},
            "none",
            width=8,
            bars=True,
        ),
    ]


def _timings() -> list[Json]:
    def mean(histogram: str) -> str:
        total, count = (f"increase(gpuledger_{histogram}_{x}[30m])" for x in ("sum", "count"))
        return on_node(f"{total} / ({count} > 0)")

    return [
        graph(
            "Queue",
            "Leases that wait for a turn.",
            {"GPU {{gpu}}": on_gpu("gpuledger_queue_length")},
            "none",
            width=8,
        ),
        graph(
            "Longest wait",
            "How long the first lease in each queue has waited.",
            {"GPU {{gpu}}": on_gpu("gpuledger_queue_longest_wait_seconds")},
            "s",
            width=8,
        ),
        graph(
            "Mean wait and turn",
            "Over the last 30 minutes. Empty where there was no turn.",
            {"wait": mean("turn_wait_seconds"), "turn": mean("turn_duration_seconds")},
            "s",
            width=8,
        ),
    ]


def _room() -> list[Json]:
    figures = {
        "Available": "gpuledger_gpu_available_bytes",
        "Capacity": "gpuledger_gpu_capacity_bytes",
        "Claimed": "gpuledger_gpu_claimed_bytes",
        "Reserved": "gpuledger_gpu_reserved_bytes",
        "Used": "gpuledger_gpu_used_bytes",
        "No lease": "gpuledger_gpu_unleased_bytes",
        "Waiting": "gpuledger_queue_length",
    }
    named = " * on (job, instance, uuid) group_left (name) gpuledger_gpu_info"
    gauge = {"custom.cellOptions": {"type": "gauge", "mode": "basic"}, "min": 0} | colour("green")
    return [
        table(
            "GPUs",
            "Available is what a new lease could claim: not in use, claimed or reserved.",
            {"instance": "Node", "gpu": "GPU", "name": "Model", "uuid": ""},
            {title: on_fleet(metric + named) for title, metric in figures.items()},
            width=16,
            styles=[
                _NODE_LINK,
                style("Available|Capacity|Claimed|Reserved|Used|No lease", {"unit": "bytes"}),
                style("Available", gauge),
            ],
        ),
        graph(
            "Largest room on each node",
            "The most that a new lease could claim on one of its GPUs.",
            {"{{instance}}": on_fleet("max by (instance) (gpuledger_gpu_available_bytes)")},
            "bytes",
            width=8,
        ),
        table(
            "Tenants",
            "Who holds the memory, with a lease or without. Estimated use is left out.",
            {"instance": "Node", "gpu": "GPU", "tenant": "Tenant", "kind": "Kind", "uuid": ""},
            {"Used": on_fleet("gpuledger_tenant_used_bytes")},
            styles=[_NODE_LINK, style("Used", {"unit": "bytes"})],
        ),
    ]


def _open_findings(scope: Scope, where: dict[str, str]) -> Json:
    colours = {severity: {"color": name} for severity, name in _SEVERITIES.items()}
    by_severity = {
        "mappings": [{"type": "value", "options": colours}],
        "custom.cellOptions": {"type": "color-text"},
    }
    return table(
        "Open findings",
        "docs/runbook.md explains each code. `gpuledger status` on the node names the processes.",
        where | {"severity": "Severity", "code": "Finding", "gpu": "GPU", "lease": "Lease"},
        {"": scope("gpuledger_finding_info")},
        width=12,
        empty="none",
        styles=[style("Severity", by_severity), *([_NODE_LINK] if where else [])],
    )


def _findings_over_time(scope: Scope) -> Json:
    return graph(
        "Findings over time",
        "Open findings, by code and severity.",
        {"{{code}} ({{severity}})": scope("sum by (code, severity) (gpuledger_findings) > 0")},
        "none",
        stacked=True,
    )


def _count(counter: str, label: str) -> str:
    """Rounded, as `increase` extrapolates to fractions of an event."""
    return f"round(sum by ({label}) (increase(gpuledger_{counter}[$__range])))"


def _per_bar(counter: str, label: str) -> str:
    """Counts each event in one bar. `increase` misses those between two windows' samples.

    It adds up the counter's rise over each 15 s, or its whole value where it was reset. Looking
    back an hour bridges failed scrapes. The 1 ms keeps those steps off a window's edges, of which
    Prometheus 2 includes both.
    """
    now = f"last_over_time(gpuledger_{counter}[1h])"
    before = f"last_over_time(gpuledger_{counter}[1h] offset 15s)"
    rise = f"sum by ({label}) (({now} - {before} >= 0) or ({now} < {before}))"
    return f"sum_over_time(({rise})[$__interval:15s] offset 1ms)"


def _red_if_any() -> Json:
    return {"thresholds": alarming("red"), "custom.cellOptions": {"type": "color-text"}}


def files() -> dict[Path, str]:
    made = {"node": node(), "fleet": fleet()}
    return {FOLDER / f"{name}.json": json.dumps(made[name], indent=2) + "\n" for name in made}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
