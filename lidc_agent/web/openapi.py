"""The OpenAPI document, made from the routes and their models."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from lidc_agent.protocol.identity import LABEL
from lidc_agent.protocol.request import ID_PREFIX
from lidc_agent.web.models import Problem
from lidc_agent.web.parts import release
from lidc_agent.web.routes import Route

Json = dict[str, Any]

_IN_PATH: dict[str, Json] = {
    "name": {
        "description": "`app=APP`, then any of cpu, mem, disk, gpu, time, retries, lease and the app's parameters, "
        "joined by `&`. A bare mem is GiB.",
        "schema": {"type": "string", "minLength": 1},
        "example": "app=compress&cpu=1&input=lake:uni-a/genome.fa",
    },
    "id": {
        "description": "An id, a unique prefix of one, or `BATCH%2FSAMPLE`.",
        "schema": {"type": "string", "pattern": f"^({ID_PREFIX})(/.+)?$"},
    },
    "org": {"schema": {"type": "string", "pattern": f"^{LABEL}$"}},
    "path": {
        "description": "May have slashes, and end in `/v=VERSION`.",
        "schema": {"type": "string", "minLength": 1},
    },
}
_ANYWHERE = {
    400: "The request cannot be understood.",
    401: "The token is missing, wrong, expired or withdrawn, or its user is revoked.",
    403: "Not allowed for this token, or from another site's page.",
    404: "There is no such thing, or it is not yours.",
    429: "Too many requests at once.",
    503: "An agent that is needed does not answer just now. Try again.",
}
_BYTES = {"schema": {"type": "string", "format": "binary"}}


def document(routes: Sequence[Route]) -> Json:
    models = [
        Problem,
        *(m for route in routes for m in (route.reply, route.body) if m not in (None, "bytes")),
    ]
    found, components = msgspec.json.schema_components(models, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(models, found, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "lidc-agent", "version": release()},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": "From `lidc token create`."}
            },
        },
    }


def _operation(route: Route, schemas: dict[Any, Json]) -> Json:
    def as_json(model: object) -> Json:
        return {"application/json": {"schema": schemas[model]}} if model else {}

    content = as_json(route.reply) | ({route.stream: _BYTES} if route.stream else {})
    responses = {route.status: {"description": "Done."} | ({"content": content} if content else {})}
    if "Range" in route.headers:
        responses[206] = {"description": "The range that was asked for.", "content": {route.stream: _BYTES}}
    of_body = {413: "The body is too large."} if route.body else {}
    for status, meaning in sorted((_ANYWHERE | of_body | route.refusals).items()):
        responses[status] = {"description": meaning, "content": as_json(Problem)}
    operation: Json = {
        "operationId": route.name,
        "summary": route.summary,
        "parameters": _parameters(route),
        "responses": {str(status): response for status, response in responses.items()},
    }
    if route.body:
        taken = {"application/octet-stream": _BYTES} if route.body == "bytes" else as_json(route.body)
        operation["requestBody"] = {"content": taken}
    return operation


def _parameters(route: Route) -> list[Json]:
    found = [
        {"name": key, "in": "path", "required": True} | _IN_PATH[key]
        for key in re.findall(r"{(\w+)}", route.path)
    ]
    for key, schema in msgspec.json.schema(route.query)["$defs"][route.query.__name__]["properties"].items():
        found.append(
            {"name": key, "in": "query", "description": schema.get("description", ""), "schema": schema}
        )
    for key, meaning in route.headers.items():
        found.append({"name": key, "in": "header", "description": meaning, "schema": {"type": "string"}})
    return found
