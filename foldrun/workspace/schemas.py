"""JSON Schema: checking a schema, checking a value, and fitting a flow's inputs to their schemas."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.workspace.limits import refuse_large_input
from foldrun.workspace.names import BOOLEANS, fold, quoted, suggest

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_MOST_ERRORS = 10


def schema_errors(schema: dict[str, Json], value: Json, *, formats: bool = True) -> list[str]:
    """At most ten short messages, each starting with a JSON path. Empty if the value fits."""
    if _plainly_fits(schema, value):
        return []
    from referencing.exceptions import Unresolvable

    try:
        errors = islice(_validator(json.dumps(schema), formats).iter_errors(value), _MOST_ERRORS)
        return [f"{error.json_path}: {_shortened(error.message)}" for error in errors]
    except Unresolvable as error:
        return [f"$: the schema's $ref {error.ref!r} points outside the schema, or at nothing"]
    except RecursionError:
        return ["$: the value is nested too deeply, or the schema refers to itself without end"]


def schema_fault(schema: Json) -> str | None:
    """Why this is not a usable schema, if it is not."""
    if not isinstance(schema, dict):
        return "a schema is a set of keys and values, such as {type: object}"
    return None if _is_bare_type(schema) or _is_flat_object(schema) else _fault(json.dumps(schema))


def _is_bare_type(schema: dict[str, Json]) -> bool:
    """Whether the schema gives only a type, and so can be checked without importing jsonschema."""
    return (
        schema.keys() <= {"type", "description", "default"}
        and isinstance(schema.get("type"), str)
        and schema["type"] in _TYPES
        and isinstance(schema.get("description", ""), str)
    )


def _is_flat_object(schema: dict[str, Json]) -> bool:
    """Whether it is plainly sound as an object of bare types, which most steps' schemas are."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= {"type", "properties", "required", "additionalProperties"}
        and schema.get("type") == "object"
        and isinstance(schema.get("additionalProperties", False), bool)
        and isinstance(properties, dict)
        and all(
            isinstance(each, dict) and _is_bare_type(each) and "default" not in each
            for each in properties.values()
        )
        and isinstance(required, list)
        and all(isinstance(name, str) for name in required)
        and len(set(required)) == len(required)
    )


def _plainly_fits(schema: Json, value: Json) -> bool:
    """True if the value fits a flat schema, as most tool calls do. False only means: ask jsonschema.

    This shortcut spares most runs with tools the import of jsonschema, which is slow.
    """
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
def _validator(schema_text: str, formats: bool) -> Any:
    from jsonschema import Draft202012Validator, ValidationError
    from jsonschema.validators import extend, validator_for
    from referencing import Registry

    from foldrun.workspace.formats import format_error

    def check_pattern(validator: object, pattern: str, value: Json, schema: Json) -> Iterator[Exception]:
        if isinstance(value, str) and not _compiled(pattern).search(value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def check_format(validator: object, name: str, value: Json, schema: Json) -> Iterator[Exception]:
        if formats and isinstance(value, str) and (message := format_error(name, value)):
            yield ValidationError(message)

    schema = json.loads(schema_text)
    named = isinstance(schema.get("$schema"), str)
    draft = validator_for(schema, default=Draft202012Validator) if named else Draft202012Validator
    # With `$schema` left in, a $ref to the root would switch to the standard validator, which lacks the
    # `pattern` and `format` checks above.
    schema.pop("$schema", None)
    extended = extend(draft, {"pattern": check_pattern, "format": check_format})  # type: ignore[no-untyped-call]
    # The default registry fetches a remote $ref; an empty one fetches nothing.
    return extended(schema, registry=Registry())


def _compiled(pattern: str) -> Any:
    """A schema's patterns are JavaScript's. `regex` reads its \\p{L} and named groups, and `re` does not."""
    import regex

    try:
        return regex.compile(pattern)
    except regex.error as error:
        raise re.error(str(error), pattern) from error


@lru_cache(maxsize=256)
def _fault(schema_text: str) -> str | None:
    from jsonschema import SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    schema = json.loads(schema_text)
    try:
        _validator(schema_text, True).check_schema(schema, format_checker=None)
        for pattern in _values_of("pattern", str, schema):
            _compiled(pattern)
        for patterns in _values_of("patternProperties", dict, schema):
            for pattern in patterns:
                re.compile(pattern)  # jsonschema matches these by itself, with `re`
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        for reference in _values_of("$ref", str, schema):
            resolver.lookup(reference)
    except SchemaError as error:
        cause = error.context[0] if error.context else error
        return f"{error.json_path}: {_shortened(cause.message)}"
    except re.error as error:
        return f"the pattern {quoted(str(error.pattern))} cannot be read: {error.msg}"
    except Unresolvable as error:
        return f"$ref {error.ref!r} points at nothing in this schema, and no other is fetched"
    except (RecursionError, OverflowError, ValueError, TypeError, AttributeError) as error:
        return f"it cannot be followed: {_shortened(str(error))}"
    return None


def _values_of(keyword: str, kind: type, part: Json) -> Iterator[Json]:
    if isinstance(part, dict):
        if isinstance(part.get(keyword), kind):
            yield part[keyword]
        part = list(part.values())
    if isinstance(part, list):
        for child in part:
            yield from _values_of(keyword, kind, child)


def _shortened(message: str) -> str:
    """Keep both ends, because jsonschema quotes the whole value first and gives the reason last."""
    return message if len(message) <= 240 else f"{message[:80]} ... {message[-150:]}"


def bind_inputs(
    declared: Mapping[str, dict[str, Json]],
    given: Mapping[str, Json],
    *,
    typed: bool = False,
    root: Path = Path(),
) -> dict[str, Json]:
    """Every declared input's value. Unless `typed`, those given are text from a command line.

    A default file's path is from `root`, since a schedule or a webhook has no working folder.
    """
    supplied = _by_declared_name(declared, given)
    if missing := [name for name in required_inputs(declared) if name not in supplied]:
        about = "; ".join(_described(name, declared[name]) for name in missing)
        flags = " ".join(f"--input {name}=..." for name in missing)
        noun = "inputs" if len(missing) > 1 else "input"
        raise UserError(f"missing {noun}: {about}", f"add {flags}")
    bound = {}
    for name, schema in declared.items():
        value = supplied.get(name, schema.get("default"))
        if schema.get("type") == "file" and (name in supplied or value):
            value = _file(name, value, Path() if name in supplied else root)
        elif name in supplied:
            value = _fitted(name, schema, [value] if typed else list(_readings(str(value), schema)))
        bound[name] = value
    return bound


def file_inputs(declared: Mapping[str, dict[str, Json]]) -> dict[str, str]:
    """The names of the inputs that are files, by the form in which names match."""
    return {fold(name): name for name, schema in declared.items() if schema.get("type") == "file"}


def required_inputs(declared: Mapping[str, dict[str, Json]]) -> list[str]:
    return [name for name, schema in declared.items() if "default" not in schema]


def _described(name: str, schema: dict[str, Json]) -> str:
    return f"{name} ({schema['description']})" if schema.get("description") else name


def _by_declared_name(declared: Mapping[str, Json], given: Mapping[str, Json]) -> dict[str, Json]:
    by_fold = {fold(name): name for name in declared}
    supplied = {}
    for written, value in given.items():
        name = written if written in declared else by_fold.get(fold(written))
        if name is None:
            known = (
                f"its inputs are: {', '.join(declared)}"
                if declared
                else "it has none; --task takes free text"
            )
            raise UserError(f"this flow has no input {quoted(written)}", suggest(written, declared, known))
        if name in supplied:
            raise UserError(f"the input {name} is given twice", "give it once")
        supplied[name] = value
    return supplied


def _file(name: str, value: Json, folder: Path) -> str:
    written = value if isinstance(value, str) and "\0" not in value else ""
    path = os.path.abspath(folder / os.path.expanduser(written))
    if not os.path.isfile(path):
        raise UserError(f"input {name}: there is no file {quoted(str(value))}", "give the path of a file")
    refuse_large_input(path, name)
    return path


def _fitted(name: str, schema: dict[str, Json], readings: list[Json]) -> Json:
    for reading in readings:
        if not schema_errors(schema, reading):
            return reading
    errors = "; ".join(error.removeprefix("$: ") for error in schema_errors(schema, readings[0]))
    as_json = schema.get("type") in ("array", "object")
    hint = f"""write it as JSON: --input '{name}=["a", "b"]' or '{name}={{"a": 1}}'""" if as_json else ""
    raise UserError(f"input {name}: {errors}", hint)


def _readings(text: str, schema: dict[str, Json]) -> Iterator[Json]:
    """What the text could mean, likeliest first. Where a string will do, it stays as typed."""
    wanted = schema.get("type", "string")
    types = wanted if isinstance(wanted, list) else [wanted]
    if "string" in types:
        yield text
    word = text.strip()
    if "boolean" in types and word.lower() in BOOLEANS:
        yield BOOLEANS[word.lower()]
    if re.fullmatch(r"[-+]?[0-9]{1,100}", word):
        yield int(word)
    try:
        number = re.sub(r"^(-?)\.", r"\g<1>0.", word)
        value = json.loads(number, parse_constant=_finite, parse_float=_finite)
        yield int(value) if "integer" in types and isinstance(value, float) and value.is_integer() else value
    except (ValueError, RecursionError):
        yield text


def _finite(word: str) -> float:
    if not math.isfinite(number := float(word)):
        raise ValueError(word)
    return number
