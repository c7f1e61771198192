"""JSON Schema: whether a schema is sound, and what is wrong with a value."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from foldrun.messages import Json

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_MOST_ERRORS = 10


def schema_errors(schema: dict[str, Json], value: Json) -> list[str]:
    """At most ten short messages, each starting with a JSON path. Empty if the value fits."""
    if _plainly_fits(schema, value):
        return []
    from referencing.exceptions import Unresolvable

    try:
        errors = islice(_validator(json.dumps(schema)).iter_errors(value), _MOST_ERRORS)
        return [f"{error.json_path}: {_shortened(error.message)}" for error in errors]
    except Unresolvable as error:
        return [f"$: the schema's $ref {error.ref!r} points outside the schema, or at nothing"]
    except RecursionError:
        return ["$: the value is nested too deeply, or the schema refers to itself without end"]


def schema_fault(schema: Json) -> str | None:
    """Why this is not a usable schema, if it is not."""
    if not isinstance(schema, dict):
        return "a schema is a set of keys and values, such as {type: object}"
    return None if _is_bare_type(schema) else _fault(json.dumps(schema))


def _is_bare_type(schema: dict[str, Json]) -> bool:
    """Such a schema is judged here, which saves most runs the import of jsonschema."""
    return (
        schema.keys() <= {"type", "description", "default"}
        and isinstance(schema.get("type"), str)
        and schema["type"] in _TYPES
        and isinstance(schema.get("description", ""), str)
    )


def _plainly_fits(schema: Json, value: Json) -> bool:
    """A yes for the flat shapes that most tool calls have. Any doubt, and every no, goes to jsonschema."""
    if not isinstance(schema, dict):
        return False
    if _is_bare_type(schema):
        return type(value) in _TYPES[schema["type"]]
    return (
        schema.keys() <= {"type", "properties", "required", "additionalProperties"}
        and (schema.get("type"), type(value)) == ("object", dict)
        and all(name in value for name in schema.get("required", ()))
        and all(_plainly_fits(schema.get("properties", {}).get(name), part) for name, part in value.items())
    )


@lru_cache(maxsize=256)
def _validator(schema_text: str) -> Any:
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = json.loads(schema_text)
    named = isinstance(schema.get("$schema"), str)
    draft = validator_for(schema, default=Draft202012Validator) if named else Draft202012Validator
    # The default registry fetches a remote $ref; an empty one fetches nothing.
    return draft(schema, registry=Registry())


@lru_cache(maxsize=256)
def _fault(schema_text: str) -> str | None:
    from jsonschema import SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    schema = json.loads(schema_text)
    try:
        _validator(schema_text).check_schema(schema)
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        for reference in _references(schema):
            resolver.lookup(reference)
    except SchemaError as error:
        cause = error.context[0] if error.context else error
        return f"{error.json_path}: {_shortened(cause.message)}"
    except Unresolvable as error:
        return f"$ref {error.ref!r} points at nothing in this schema, and no other is fetched"
    except (RecursionError, OverflowError, ValueError, TypeError, AttributeError) as error:
        return f"it cannot be followed: {_shortened(str(error))}"
    return None


def _references(part: Json) -> Iterator[str]:
    if isinstance(part, dict):
        if isinstance(part.get("$ref"), str):
            yield part["$ref"]
        part = list(part.values())
    if isinstance(part, list):
        for child in part:
            yield from _references(child)


def _shortened(message: str) -> str:
    """jsonschema quotes the whole value first and gives the reason last."""
    return message if len(message) <= 240 else f"{message[:80]} ... {message[-150:]}"
