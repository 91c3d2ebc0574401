"""The few parts of Grafana's dashboard JSON that gpuledger's dashboards are made of."""

from collections.abc import Mapping, Sequence
from typing import Any

Json = dict[str, Any]

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS = 24


def dashboard(name: str, about: str, variables: Sequence[Json], panels: Sequence[Json]) -> Json:
    source = {"type": "datasource", "name": "datasource", "label": "Data source"}
    return {
        "uid": f"gpuledger-{name}",
        "title": f"gpuledger / {name}",
        "description": about,
        "tags": ["gpuledger"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-3h", "to": "now"},
        "links": [{"type": "dashboards", "tags": ["gpuledger"], "keepTime": True}],
        "templating": {"list": [source | {"query": "prometheus"}, *variables]},
        "panels": _lay_out(panels),
    }


def variable(name: str, label: str, query: str, *, many: bool, regex: str = "") -> Json:
    return {
        "type": "query",
        "name": name,
        "label": label,
        "datasource": _SOURCE,
        "query": query,
        "regex": regex,
        "refresh": 2,  # when the time range changes
        "sort": 3,  # by number
        "multi": many,
        "includeAll": many,
        "current": {"text": "All", "value": "$__all"} if many else {},
    }


def row(title: str, *, repeat: str | None = None) -> Json:
    panel = {"type": "row", "title": title, "collapsed": False, "panels": []}
    return panel | {"gridPos": {"w": _COLUMNS, "h": 1}} | ({"repeat": repeat} if repeat else {})


def stat(
    title: str, about: str, query: str, unit: str = "none", *, alarm: str = "text", width: int = 3
) -> Json:
    """One figure as it is now. With `alarm`, anything above zero takes that colour."""
    defaults = {"unit": unit, "noValue": "unknown", "thresholds": alarming(alarm)}
    options = {"graphMode": "none", "reduceOptions": {"calcs": ["lastNotNull"]}}
    targets = [{"expr": query, "instant": True}]
    return _panel("stat", title, about, (width, 4), targets, defaults, options=options)


def graph(
    title: str,
    about: str,
    queries: Mapping[str, str],
    unit: str,
    *,
    width: int = 12,
    stacked: bool = False,
    bars: bool = False,
    styles: Sequence[Json] = (),
) -> Json:
    """Queries by legend. Bars are counts, each over its own `$__interval`."""
    custom = {
        "drawStyle": "bars" if bars else "line",
        "lineInterpolation": "stepAfter",
        "fillOpacity": 70 if stacked or bars else 0,
        "showPoints": "never",
        "stacking": {"mode": "normal" if stacked or bars else "none"},
    }
    defaults = {"unit": unit, "min": 0, "color": {"mode": "palette-classic"}, "custom": custom}
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    targets = [{"expr": query, "legendFormat": legend} for legend, query in queries.items()]
    panel = _panel(
        "timeseries", title, about, (width, 8), targets, defaults, styles, options=options
    )
    return panel | ({"interval": "2m"} if bars else {})


def table(
    title: str,
    about: str,
    labels: Mapping[str, str],
    figures: Mapping[str, str],
    *,
    width: int = _COLUMNS,
    empty: str = "unknown",
    styles: Sequence[Json] = (),
) -> Json:
    """A row for each set of `labels`, and a column for each query, sorted by the first."""
    targets = [
        {"expr": f"max by ({', '.join(labels)}) ({query})", "instant": True, "format": "table"}
        for query in figures.values()
    ]
    # Grafana tells value columns apart by their query only where there are several.
    values = [f"Value #{_ref(n)}" for n in range(len(figures))] if len(figures) > 1 else ["Value"]
    titles = {**labels, **dict(zip(values, figures, strict=True))}
    organise = {
        "excludeByName": {"Time": True} | {name: True for name in titles if not titles[name]},
        "indexByName": {name: index for index, name in enumerate(titles)},
        "renameByName": {name: shown for name, shown in titles.items() if shown},
    }
    return _panel(
        "table",
        title,
        about,
        (width, 8),
        targets,
        {"noValue": empty},
        styles,
        options={"sortBy": [{"displayName": next(iter(figures)), "desc": True}]},
        transformations=[{"id": "merge", "options": {}}, {"id": "organize", "options": organise}],
    )


def style(pattern: str, properties: Json) -> Json:
    """Overrides for the series or columns whose whole name matches."""
    return {
        "matcher": {"id": "byRegexp", "options": f"/^({pattern})$/"},
        "properties": [{"id": key, "value": value} for key, value in properties.items()],
    }


def colour(name: str) -> Json:
    return {"color": {"mode": "fixed", "fixedColor": name}}


def alarming(name: str) -> Json:
    """Thresholds that give any count above zero this colour."""
    steps = [{"color": "text", "value": None}, {"color": name, "value": 1}]
    return {"mode": "absolute", "steps": steps}


def _panel(
    kind: str,
    title: str,
    about: str,
    size: tuple[int, int],
    targets: Sequence[Json],
    defaults: Json,
    styles: Sequence[Json] = (),
    **rest: object,
) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": about,
        "gridPos": {"w": size[0], "h": size[1]},
        "datasource": _SOURCE,
        "targets": [{"refId": _ref(n)} | target for n, target in enumerate(targets)],
        "fieldConfig": {"defaults": defaults, "overrides": styles},
        **rest,
    }


def _ref(index: int) -> str:
    return chr(ord("A") + index)


def _lay_out(panels: Sequence[Json]) -> list[Json]:
    """Number the panels, and place them left to right, line by line."""
    placed, x, y, bottom = [], 0, 0, 0
    for number, panel in enumerate(panels, 1):
        size = panel["gridPos"]
        if x + size["w"] > _COLUMNS:
            x, y = 0, bottom
        placed.append({"id": number} | panel | {"gridPos": size | {"x": x, "y": y}})
        x, bottom = x + size["w"], max(bottom, y + size["h"])
    return placed
