"""The OpenAPI spec, generated from the routes and their types."""

from collections.abc import Sequence
from typing import Any

import msgspec

from gpuledger import __version__
from gpuledger.api.documents import Problem
from gpuledger.daemon.http.requests import MAX_KEY_CHARACTERS
from gpuledger.daemon.http.routing import STATUS_OF, Route

Json = dict[str, Any]

_REF = "#/components/schemas/{name}"


def spec(routes: Sequence[Route]) -> Json:
    types = [Problem, *{kind for r in routes for kind in (r.body, r.returns) if kind}]
    references, components = msgspec.json.schema_components(types, ref_template=_REF)
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    codes = ", ".join(f"`{code}` ({status})" for code, status in STATUS_OF.items())
    problem = {"application/problem+json": {"schema": schemas[Problem]}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpuledger", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": dict(sorted(components.items())),
            "responses": {"Problem": {"description": f"One of {codes}.", "content": problem}},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[Any, Json]) -> Json:
    content = {route.media_type: {"schema": schemas.get(route.returns, {"type": "string"})}}
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "parameters": _parameters(route),
        "responses": {
            str(route.status): {"description": "Done.", "content": content},
            "4XX": {"$ref": "#/components/responses/Problem"},
            "5XX": {"$ref": "#/components/responses/Problem"},
        },
    }
    if route.probe:
        operation["responses"]["503"] = {"description": "Not now.", "content": content}
    if route.body:
        operation["requestBody"] = {
            "required": any(field.required for field in msgspec.structs.fields(route.body)),
            "content": {"application/json": {"schema": schemas[route.body]}},
        }
    if route.guarded:
        operation["security"] = [{"token": []}, {}]  # an operator needs none
    return operation


def _parameters(route: Route) -> list[Json]:
    found: list[Json] = []
    if "{id}" in route.path:
        found.append({"name": "id", "in": "path", "required": True, "schema": {"type": "string"}})
    if route.idempotent:
        key = {"type": "string", "maxLength": MAX_KEY_CHARACTERS, "pattern": "^[ -~]*$"}
        found.append({"name": "Idempotency-Key", "in": "header", "schema": key})
    if route.query:
        fields = msgspec.json.schema(route.query)["$defs"][route.query.__name__]["properties"]
        for name, schema in fields.items():
            # A query string has no null: the parameter is left out.
            options = [s for s in schema.get("anyOf", [schema]) if s.get("type") != "null"]
            found.append({"name": name, "in": "query", "schema": options[0]})
    return found
