"""The rule for keys that JSON Schema would ignore, though the writer meant them to check something."""

import json
from collections.abc import Iterator

from foldrun.diagnostics import Diagnostic
from foldrun.messages import Json
from foldrun.workspace.names import quoted, within_edits
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import Flow, with_inner_steps

_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_CHECKS = (
    *_HOLD_SCHEMAS,
    *_HOLD_NAMED_SCHEMAS,
    *("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef"),
    *("required", "dependentRequired", "dependencies", "minProperties", "maxProperties"),
    *("format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
)
_NOTES = ("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly")


def ignored_keys(definition: Definition, flow: Flow) -> Iterator[Diagnostic]:
    written = {step.span: step.options.by_key.get("schema") for step in definition.steps}
    schemas = {
        inner.span: inner.schema for step in flow.steps for inner in with_inner_steps(step) if inner.schema
    }
    for span, schema in schemas.items():
        if (option := written.get(span)) and (slip := _first_ignored(schema)):
            yield Diagnostic("ignored-schema-key", option.span, *slip)


def _first_ignored(schema: dict[str, Json]) -> tuple[str, str] | None:
    """A message and a hint. Other unknown keys are allowed, since providers add some of their own."""
    text = json.dumps(schema, ensure_ascii=False)
    for part in _parts(schema):
        for key, value in part.items():
            # An unknown key that a $ref points at holds a schema that is in use, so it is not reported.
            if key in (*_CHECKS, *_NOTES) or key.startswith(("$", "x-")) or _is_referred_to(key, text):
                continue
            message = f"JSON Schema has no keyword {quoted(key)}, so it would check nothing"
            is_field = value in _TYPES or (isinstance(value, dict) and value.get("type") in _TYPES)
            if not is_field and (meant := _keyword_near(key)):
                return message, f"did you mean {meant}?"
            if is_field or (part is schema and part.keys().isdisjoint(_CHECKS)):
                field = {"type": value if value in _TYPES else "string"}
                shape = {"type": "object", "properties": {key: field}, "required": [key]}
                return message, f"put fields under properties: {json.dumps(shape, ensure_ascii=False)}"
    return None


def _is_referred_to(key: str, text: str) -> bool:
    return f'/{key}"' in text or f"/{key}/" in text


def _keyword_near(key: str) -> str | None:
    typed = key.lower().replace("_", "").replace("-", "")
    return next((word for word in _CHECKS if within_edits(typed, word.lower(), int(len(word) > 3))), None)


def _parts(schema: Json) -> Iterator[dict[str, Json]]:
    """The schema, and each schema inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _HOLD_SCHEMAS:
                yield from _parts(value)
            elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                yield from _parts(list(value.values()))
