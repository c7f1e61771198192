"""The API's OpenAPI description. `python -m foldrun.server.openapi` prints it."""

import json
import re
from functools import cache
from typing import Any

from msgspec.json import schema_components

from foldrun.runs.background import Upload
from foldrun.runs.listing import FILTERS
from foldrun.server.api import ENDPOINTS, Endpoint
from foldrun.server.http import Problem

_TEXT = {"type": "string"}
_EVENT_ID = {"type": "string", "pattern": r"^([0-9]{1,18}\.[0-9]{1,9})?$"}
_LIMIT = ("query", "limit", {"type": "integer", "minimum": 1, "maximum": 1000, "default": 100})
_FILTERS = [("query", name, _TEXT | {"description": text}) for name, text in FILTERS.items()]
_OPTIONAL: dict[str, list[tuple[str, str, dict[str, Any]]]] = {
    **{
        f"POST /runs{rest}": [("header", "Idempotency-Key", _TEXT)]
        for rest in ("", "/{id}/rerun", "/{id}/retry")
    },
    "GET /runs": [
        _LIMIT,
        ("query", "before", _TEXT | {"description": "The id of the last run on the previous page"}),
        ("query", "after", _TEXT | {"description": "The id of the first run on the next page"}),
        *_FILTERS,
    ],
    "GET /totals": _FILTERS,
    "GET /fires": [_LIMIT],
    "GET /runs/{id}/stream": [("header", "Last-Event-ID", _EVENT_ID), ("query", "after", _EVENT_ID)],
}
_REFUSALS = {
    "400": "Malformed, or the inputs do not fit",
    "401": "No valid token",
    "403": "Wrong scope, flow, Host or Origin, or an unsteerable agent",
    "404": "No such run, flow or file",
    "409": "The state of the run or of the flow's files does not allow it",
    "413": "Too long",
    "503": "The journal is unusable, or the server is shutting down",
}


@cache
def document() -> dict[str, Any]:
    used = (shape for each in ENDPOINTS for shape in (each.body, each.response))
    shapes = [Problem, Upload, *dict.fromkeys(s for s in used if s and not isinstance(s, str))]
    schemas, components = schema_components(shapes, ref_template="#/components/schemas/{name}")
    content = {s: {"application/json": {"schema": schema}} for s, schema in zip(shapes, schemas, strict=True)}
    paths: dict[str, dict[str, Any]] = {}
    for each in ENDPOINTS:
        paths.setdefault(each.path.replace(":path", ""), {})[each.method.lower()] = _operation(each, content)
    return {
        "openapi": "3.1.0",
        "info": {"title": "foldrun", "version": "1"},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {
                status: {"description": text, "content": content[Problem]}
                for status, text in _REFUSALS.items()
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint, content: dict[Any, Any]) -> dict[str, Any]:
    parameters = [
        *(("path", name, _TEXT) for name in re.findall(r"\{(\w+)", endpoint.path)),
        *_OPTIONAL.get(f"{endpoint.method} {endpoint.path}", ()),
    ]
    given = content.get(endpoint.response) or {endpoint.response: {}}
    described = {
        "summary": endpoint.summary,
        "description": f"Needs the scope {' or '.join(endpoint.scopes.split())}.",
        "parameters": [
            {"in": place, "name": name, "required": place == "path", "schema": schema}
            for place, name, schema in parameters
        ],
        "responses": {
            str(endpoint.status): {"description": "Done", "content": given},
            **{status: {"$ref": f"#/components/responses/{status}"} for status in _REFUSALS},
        },
    }
    return described | ({"requestBody": {"content": content[endpoint.body]}} if endpoint.body else {})


if __name__ == "__main__":
    print(json.dumps(document(), indent=2))
