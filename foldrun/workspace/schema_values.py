"""Readers for the values that hold JSON Schemas: `schema:`, `inputs:` and a tool's `args:`."""

import re

from foldrun.diagnostics import Span
from foldrun.messages import Json
from foldrun.workspace import values
from foldrun.workspace.definitions import Ref
from foldrun.workspace.names import quoted
from foldrun.workspace.nodes import Items, Node, Scalar, to_json
from foldrun.workspace.schemas import schema_errors, schema_fault
from foldrun.workspace.source import Mistake

_TYPE_WORDS = ("string", "integer", "number", "boolean", "array", "object", "file")


def checked(schema: Json, span: Span) -> dict[str, Json]:
    if fault := schema_fault(schema):
        raise Mistake("bad-schema", span, f"not a valid JSON Schema: {fault}")
    return dict(schema)


def schema(node: Node) -> dict[str, Json] | Ref:
    """The schema itself, or the path of its file."""
    return values.ref(node) if isinstance(node, Scalar) else checked(to_json(node), node.span)


def inputs(node: Node) -> dict[str, dict[str, Json]]:
    return {key.text: _field(key, value, _TYPE_WORDS) for key, value in values.pairs(node)}


def arguments(node: Node) -> dict[str, Json] | tuple[str, ...]:
    """A script's parameters as the schema of an object, or the argument list of an MCP server."""
    if isinstance(node, Items):
        return tuple(values.raw_text(item) for item in node.items)
    fields = {key.text: _field(key, value, _TYPE_WORDS[:-1]) for key, value in values.pairs(node)}
    required = [name for name, field in fields.items() if "default" not in field]
    return {"type": "object", "properties": fields, "required": required}


def _field(key: Scalar, node: Node, type_words: tuple[str, ...]) -> dict[str, Json]:
    """A schema; or in short its type, or the description of a string."""
    if not re.fullmatch(r"\w[\w .-]*", key.text):
        raise values.bad(key, "a usable name", "use letters, digits, hyphens and underscores")
    if isinstance(node, Scalar):
        if node.text in type_words:
            return {"type": node.text}
        return {"type": "string", "description": node.text} if node.text else {"type": "string"}
    field = to_json(node)
    if isinstance(field, dict) and isinstance(field.get("required"), bool):
        hint = "remove it: a value is required unless it has a `default`"
        raise Mistake("bad-schema", key.span, "`required` takes a list of names, not true or false", hint)
    is_file = isinstance(field, dict) and field.get("type") == "file" and "file" in type_words
    as_json = checked({**field, "type": "string"} if is_file else field, key.span)
    if field.get("default") is None:
        return dict(field)
    typed = next(value for name, value in values.pairs(node) if name.text == "default")
    if as_json.get("type") == "string" and isinstance(typed, Scalar):
        field["default"] = typed.text  # so that version 1.10 is not the number 1.1
    elif as_json.get("type") == "boolean" and isinstance(typed, Scalar):
        field["default"] = values.boolean(typed)
    if errors := schema_errors(as_json, field["default"]):
        message = f"the default of {quoted(key.text)} does not fit its schema: {errors[0]}"
        raise Mistake("bad-schema", typed.span, message)
    return dict(field)
