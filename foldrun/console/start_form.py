"""The form that starts a flow: a field for each input, and reading what was typed into them.

The browser sends text, since its numbers cannot hold every integer. Errors are written to stand by a field.
"""

import json
from contextlib import suppress

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.runs.formatting import plural
from foldrun.workspace.plan import Flow, every_step, wants_batch, with_inner_steps
from foldrun.workspace.schemas import bind_inputs, schema_errors

Schema = dict[str, Json]
Typed = str | list[str] | dict[str, str]  # text, the ticked choices, or an upload
LARGEST_UPLOAD = 10 * 2**20  # bytes, of a form's files together
_ENTER = {
    "integer": "Enter a whole number, in digits only.",
    "number": "Enter a number, such as 1234.5.",
    "choice": "Choose one.",
    "file": "Choose a file.",
}
_LIMITS = {
    "minimum": "Enter {} or more.",
    "maximum": "Enter {} or less.",
    "exclusiveMinimum": "Enter more than {}.",
    "exclusiveMaximum": "Enter less than {}.",
    "multipleOf": "Enter a multiple of {}.",
    "pattern": "This must match the pattern {}",
    "uniqueItems": "Give each item once.",
}
_LENGTHS = {
    "minLength": ("Enter at least {}.", "character"),
    "maxLength": ("Enter at most {}.", "character"),
    "minItems": ("Give at least {}.", "item"),
    "maxItems": ("Give at most {}.", "item"),
}


class FormField(Struct):
    name: str
    kind: str  # string, file, integer, number, choice, choices, lines or json
    description: str
    required: bool
    value: str | list[str]  # the default, as the field holds it
    choices: list[tuple[str, str]]  # the JSON that is sent, and its label


class FormErrors(UserError):
    def __init__(self, by_field: dict[str, str]) -> None:
        fields = "fields" if len(by_field) > 1 else "field"
        super().__init__(f"Nothing was started. Correct the marked {fields}.")
        self.by_field = by_field


def form_field(name: str, schema: Schema) -> FormField:
    kind, default, options = _kind(schema), schema.get("default"), _options(schema)
    value: str | list[str] = "" if default is None else _as_json(default)
    if kind == "choices":
        value, options = [_as_json(item) for item in default or ()], _options(schema["items"])
    elif kind == "lines":
        value = "\n".join(map(str, default or ()))
    elif kind in ("string", "file") and isinstance(default, str):
        value = default
    choices = [(_as_json(option), _label(option)) for option in options]
    return FormField(name, kind, str(schema.get("description", "")), "default" not in schema, value, choices)


def run_options(flow: Flow) -> list[str]:
    """The options of a run that would change something in this flow."""
    for_items = [inner for step in every_step(flow) if step.each for inner in with_inner_steps(step)]
    helps = {
        "test": True,
        "sample": bool(for_items),
        "fresh": any(step.reuse for step in for_items),
        "batch": any(wants_batch(step, True) != wants_batch(step) for step in for_items),
    }
    return [option for option, does_help in helps.items() if does_help]


def read_fields(declared: dict[str, Schema], typed: dict[str, Typed]) -> dict[str, Json]:
    """The inputs that differ from their defaults. Raises FormErrors with every field that does not fit."""
    inputs, errors = {}, dict.fromkeys(typed.keys() - declared.keys(), "The flow no longer has this input.")
    for name, schema in declared.items():
        field = form_field(name, schema)
        given = typed.get(name, field.value)
        if field.required or given != field.value:
            try:
                inputs[name] = _read(field, schema, given)
            except UserError as error:
                errors[name] = error.message
    if errors:
        raise FormErrors(errors)
    return inputs


def _read(field: FormField, schema: Schema, given: Typed) -> Json:
    if isinstance(given, dict) and field.kind == "file":
        return given
    if isinstance(given, list) and field.kind == "choices":
        return _checked(schema, [_json(choice) for choice in given])
    if not isinstance(given, str) or field.kind in ("file", "choices"):
        raise UserError(_ENTER.get(field.kind, "Fill this in again."))
    if not given.strip() and (field.required or field.kind not in ("string", "lines")):
        if not schema_errors(schema, None) and "type" in schema:
            return None
        if field.kind in ("integer", "number") and field.value:
            raise UserError(f"{_ENTER[field.kind]} The default is {field.value}.")
        raise UserError(_ENTER.get(field.kind, "Fill this in."))
    if field.kind == "lines":
        return _checked(schema, _items(schema.get("items", {}), given))
    return _checked(schema, _json(given) if field.kind in ("choice", "json") else _scalar(field.kind, given))


def _items(schema: Schema, text: str) -> list[Json]:
    """One a line. A list that is pasted as JSON is taken as that list."""
    with suppress(UserError):
        if text.lstrip().startswith("[") and not schema_errors({"items": schema}, pasted := _json(text)):
            return list(pasted)
    items = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            items.append(_checked(schema, _scalar(_type(schema), line.strip())))
        except UserError as error:
            raise UserError(f"Line {number}: {error.message}") from None
    return items


def _scalar(kind: str, text: str) -> Json:
    try:
        return bind_inputs({"value": {"type": kind}}, {"value": text})["value"]
    except UserError:
        raise UserError(_ENTER[kind]) from None


def _json(text: str) -> Json:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise UserError(f"This is not valid JSON: see line {error.lineno}, column {error.colno}.") from None
    except (ValueError, RecursionError):
        raise UserError("This is not valid JSON.") from None
    return value


def _checked(schema: Schema, value: Json) -> Json:
    if not (errors := schema_errors(schema, value)):
        return value
    for keyword, limit in schema.items():
        if keyword in _LIMITS | _LENGTHS and schema_errors({keyword: limit}, value):
            if keyword in _LIMITS:
                raise UserError(_LIMITS[keyword].format(limit))
            sentence, noun = _LENGTHS[keyword]
            raise UserError(sentence.format(plural(limit, noun)))
    raise UserError(errors[0].removeprefix("$").lstrip(":. ") + ".")


def _kind(schema: Schema) -> str:
    kind, items, default = _type(schema), schema.get("items", {}), schema.get("default")
    if _options(schema):
        return "choice"
    if kind == "array" and isinstance(items, dict) and "prefixItems" not in schema:
        if "enum" in items:
            return "choices"
        fits_lines = all(_fits_a_line(items, item) for item in default or ())
        if _type(items) in ("string", "integer", "number") and fits_lines:
            return "lines"
    is_plain = kind != "string" or isinstance(default, str | None)
    return kind if kind in ("string", "file", "integer", "number") and is_plain else "json"


def _type(schema: Schema) -> str:
    """Its one type besides null, or else `json`."""
    if "type" not in schema:
        is_structured = schema.keys() & {"properties", "items", "anyOf", "oneOf", "allOf", "$ref"}
        return "json" if is_structured else "string"
    types = set(schema["type"] if isinstance(schema["type"], list) else [schema["type"]]) - {"null"}
    return str(types.pop()) if len(types) == 1 else "json"


def _fits_a_line(schema: Schema, item: Json) -> bool:
    return _type(schema) != "string" or (isinstance(item, str) and [item] == item.strip().splitlines())


def _options(schema: Schema) -> list[Json]:
    return list(schema.get("enum", [True, False] if _type(schema) == "boolean" else ()))


def _as_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _label(value: Json) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else _as_json(value)
