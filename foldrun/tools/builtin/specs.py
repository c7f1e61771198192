"""Shorthand for the built-in tools' schemas."""

from foldrun.messages import Json, ToolSpec


def spec(name: str, description: str, required: dict[str, Json], **optional: Json) -> ToolSpec:
    parameters = {"type": "object", "properties": required | optional}
    return ToolSpec(name, description, parameters | ({"required": list(required)} if required else {}))


def text(description: str) -> Json:
    return {"type": "string", "description": description}


def number(description: str, minimum: int = 0) -> Json:
    return {"type": "integer", "minimum": minimum, "description": description}


def flag(description: str) -> Json:
    return {"type": "boolean", "description": description}
