"""A model's JSON values, spelled for a query or a request's body."""

import json
from urllib.parse import urlencode

from foldrun.diagnostics import UserError
from foldrun.messages import Json


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def pairs_of(fields: dict[str, Json]) -> list[tuple[str, str]]:
    """A list repeats its name, an object nests as name[key], and null is left out."""
    pairs = []
    for name, value in fields.items():
        if isinstance(value, dict):
            pairs += pairs_of({f"{name}[{key}]": inner for key, inner in value.items()})
        elif value is not None:
            pairs += [(name, as_text(item)) for item in (value if isinstance(value, list) else [value])]
    return pairs


def content_of(body: Json, content_type: str) -> bytes:
    if content_type.startswith("multipart/"):
        raise UserError("foldrun cannot send a multipart body", "this call needs a script tool")
    if "x-www-form-urlencoded" in content_type and isinstance(body, dict):
        return urlencode(pairs_of(body), errors="replace").encode()
    text = json.dumps(body, ensure_ascii=False) if "json" in content_type else as_text(body)
    return text.encode(errors="replace")
