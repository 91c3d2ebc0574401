"""Reads a version's public surface from its running code, and compares two surfaces.

A surface has two parts. `offers` are sentences that must stay true, such as "run has --wait VALUE":
a later version may have more. `demands` are sets of what a caller must supply or cope with, such as
a function's required arguments or the types of a reply's field: a later version may have fewer.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from tests.released.scene import Scene
from tests.released.versions import GIB, call

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER_BOUNDS = ("maximum", "maxLength", "maxItems", "maxProperties")
_ENUM_LABELS = ("code", "le", "per_process", "reason", "severity", "simulated", "verdict")


@dataclass
class Surface:
    offers: set = field(default_factory=set)
    demands: dict = field(default_factory=lambda: defaultdict(set))
    bounds: dict = field(default_factory=dict)  # on requests; a larger figure allows more

    def broken_by(self, later):
        """Return the promises of this surface that a later one does not keep."""
        broken = {f"no longer: {offer}" for offer in set(self.offers) - set(later.offers)}
        for subject, known in self.demands.items():
            added = set(later.demands.get(subject, ())) - set(known)
            broken |= {f"new: {subject} {item}" for item in added}
        for subject, bound in self.bounds.items():
            if later.bounds.get(subject, bound) < bound:
                broken.add(f"tighter: {subject}")
        return sorted(broken)


def of_python(version):
    return Surface(**version.script("_python_names.py"))


def of_commands(version, host, only=""):
    """It takes a running daemon. Of the commands that are run, `only` is a pattern that selects."""
    lease = call(host, "POST", "/v1/leases", {"name": "big", "gpus": host.gpus, "bytes": 20 * GIB})
    call(host, "GET", f"/v1/leases/{lease['id']}?wait=30")
    assert call(host, "POST", f"/v1/leases/{lease['id']}/ready")["state"] == "running"
    arguments = host.folder, "big", only
    return Surface(**version.script("_commands.py", *arguments, environ=host.environ))


def of_daemon(host):
    """The routes and metrics of the host's running daemon."""
    surface = Surface()
    _add_routes(surface, call(host, "GET", "/v1/openapi.json"))
    _add_metrics(surface, host.request("GET", "/metrics")[2].decode())
    return surface


def of_busy_daemon(version, host):
    """The same with leases' metrics, and the enums' values, which the OpenAPI spec leaves open."""
    scene = Scene(host, version)
    surface = of_daemon(host)
    for kind, document in scene.events:
        surface.offers.add(f"the event {kind} is sent")
        if kind == "lease":
            _add_lease_values(surface, document)
    for entry in call(host, "GET", "/v1/history?limit=1000")["entries"]:
        for key in {"kind", "outcome", "verdict"} & entry.keys():
            surface.offers.add(f"an entry's {key} can be {entry[key]}")
    return surface


def _add_lease_values(surface, lease):
    for key in ("state", "reason_code", "verdict", "attribution", "liveness"):
        surface.offers.add(f"a lease's {key} can be {lease[key]}")
    for tenant in lease["refusal"]["tenants"] if lease["refusal"] else ():
        surface.offers.add(f"a tenant's kind can be {tenant['kind']}")
    # A released `turn` waits for `running`, and would never leave a state that it does not know.
    surface.demands["a lease's state can be"].add(lease["state"])


def _add_metrics(surface, text):
    for family in text_string_to_metric_families(text):
        surface.offers.add(f"{family.name} is a {family.type}")
        for sample in family.samples:
            for label, value in sample.labels.items():
                surface.offers.add(f"{sample.name} has the label {label}")
                # That one has only the findings that happen to be open.
                if label in _ENUM_LABELS and sample.name != "gpuledger_finding_info":
                    surface.offers.add(f"{sample.name} has {label}={value}")


def _add_routes(surface, spec):
    problem = spec["components"]["responses"]["Problem"]
    for code, status in re.findall(r"`(\w+)` \((\d+)\)", problem["description"]):
        surface.offers.add(f"the error {code} has the status {status}")
    _add_content(surface, spec, "an error", problem, is_request=False)
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            needs = surface.demands[f"{route} needs"]
            for parameter in operation.get("parameters", ()):
                name = f"{parameter['in']} {parameter['name']}"
                _add_schema(surface, spec, f"{route} {name}", parameter["schema"], is_request=True)
                needs.update([name] if parameter.get("required") else [])
            if body := operation.get("requestBody"):
                _add_content(surface, spec, f"{route} body", body, is_request=True)
                needs.update(["a body"] if body.get("required") else [])
            needs.update(["a token"] if "security" in operation else [])
            for status, reply in operation["responses"].items():
                if status.isdigit():
                    _add_content(surface, spec, f"{route} {status}", reply, is_request=False)


def _add_content(surface, spec, subject, message, *, is_request):
    for media_type, content in message["content"].items():
        surface.offers.add(f"{subject} is {media_type}")
        _add_schema(surface, spec, subject, content["schema"], is_request=is_request)


def _add_schema(surface, spec, subject, schema, *, is_request):
    """Fields go by their path, as the names of the schemas are the daemon's own affair."""
    surface.offers.add(f"{subject} exists")
    if is_request and "default" in schema:
        surface.offers.add(f"{subject} has the default {schema['default']!r}")
    for option in schema.get("anyOf", [schema]):
        if reference := option.get("$ref"):
            option = spec["components"]["schemas"][reference.rpartition("/")[2]]
        (_add_request_rules if is_request else _add_reply_rules)(surface, subject, option)
        parts = {f".{name}": part for name, part in option.get("properties", {}).items()}
        parts |= {"[]": option.get("items"), ".*": option.get("additionalProperties")}
        for suffix, part in parts.items():
            if isinstance(part, dict):
                _add_schema(surface, spec, subject + suffix, part, is_request=is_request)


def _add_request_rules(surface, subject, schema):
    surface.offers.update(f"{subject} takes {x}" for x in schema.get("enum", _types(schema)))
    surface.demands[f"{subject} needs"].update(schema.get("required", ()))
    if "null" not in _types(schema):
        surface.demands[f"{subject} must match"].update(filter(None, [schema.get("pattern")]))
        for name in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
            sign = -1 if name in _LOWER_BOUNDS else 1
            surface.bounds[f"{subject} {name}"] = sign * schema.get(name, sign * float("inf"))


def _add_reply_rules(surface, subject, schema):
    surface.offers.update(f"{subject} can be {value}" for value in schema.get("enum", ()))
    surface.offers.update(f"{subject} always has {name}" for name in schema.get("required", ()))
    surface.demands[f"{subject} can be"].update(_types(schema))


def _types(schema):
    kind = schema.get("type", "string" if "enum" in schema else "anything")
    return kind if isinstance(kind, list) else [kind]
