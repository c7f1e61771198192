"""Python types as JSON Schemas, and JSON values as Python objects."""

from typing import Any

import msgspec

from foldrun.diagnostics import UserError
from foldrun.messages import Json


def schema_of(shape: Any) -> dict[str, Json]:
    """`shape` is a JSON Schema, a Pydantic model, or any type that msgspec knows, such as a dataclass."""
    if isinstance(shape, dict):
        return shape
    try:
        schema = shape.model_json_schema() if _is_pydantic(shape) else msgspec.json.schema(shape)
    except TypeError as error:
        raise UserError(f"{shape} has no JSON form: {error}") from None
    # Models follow a schema better when its top is the object itself, not a reference to it.
    if name := schema.pop("$ref", "").rpartition("/")[2]:
        schema = schema["$defs"][name] | schema
        is_recursive = f'/{name}"' in msgspec.json.encode(schema).decode()
        if not is_recursive:
            del schema["$defs"][name]
    return {key: value for key, value in schema.items() if key != "$defs" or value}


def as_object(value: Json, shape: Any) -> Any:
    """Raises ValueError if the type's own rules, which a schema cannot state, refuse the value."""
    if isinstance(shape, dict):
        return value
    try:
        return shape.model_validate(value) if _is_pydantic(shape) else msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def as_json(value: object) -> Json:
    def other(part: Any) -> Json:
        if _is_pydantic(type(part)):
            return part.model_dump(mode="json")
        raise UserError(
            f"a {type(part).__name__} cannot be kept as JSON", "return text, numbers, lists or dataclasses"
        )

    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=other))


def _is_pydantic(shape: Any) -> bool:
    return hasattr(shape, "model_json_schema")
