"""A tool's JSON Schema, from whatever dialect it came in, as every provider takes it."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from foldrun.messages import Json, ToolSpec
from foldrun.tools.base import REST_OF, Tool, unique_identifier

_Schema = dict[str, Json]
TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_UNIONS = ("allOf", "anyOf", "oneOf")
_CONDITIONS = ("not", "if", "then", "else")
# The keywords whose value is a schema, a list of schemas, or schemas by name.
_ONE = ("items", "contains", "additionalProperties", "propertyNames", *_CONDITIONS)
_LISTS = ("prefixItems", *_UNIONS)
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("title", "description", "format", "pattern", "$ref"), (str,)),
    **dict.fromkeys(_BOUNDS, (int, float)),
    **dict.fromkeys(COUNTS, (int,)),
    **dict.fromkeys(("enum", "examples", "required", *_LISTS), (list,)),
    **dict.fromkeys(_ONE, (dict, bool)),
    **dict.fromkeys(_MAPS, (dict,)),
    "uniqueItems": (bool,),
}
# Matches character classes that Python's `re` compiles but misreads: [[:alpha:]], nested classes, and
# operators such as &&.
_EXTENDED_SET = re.compile(r"\[\[|\[[^\]]*?(?:\[:|--|&&|~~|\|\|)")
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # the argument names that Claude accepts


def for_providers(tool: Tool) -> Tool:
    """The tool with a spec that no provider refuses. Its calls are still checked against its own schema."""
    own = tool.spec.parameters
    flat, choices = _flattened(own, own)
    properties, required = flat.get("properties", {}), flat.get("required", ())
    taken = {REST_OF, *filter(_ARGUMENT_NAME.fullmatch, properties)}
    names = {name: unique_identifier(name, taken) for name in properties if name not in taken}
    if names:
        flat["required"] = [names.get(name, name) for name in required]
        flat["properties"] = {
            names.get(name, name): _noted(part, f"Stands for {name}.") if name in names else part
            for name, part in properties.items()
        }
    description = tool.spec.description
    if not tool.source.isascii() and tool.source not in description:
        # The name that the model sees has lost its non-ASCII letters, so the description gives the original.
        description = f"{tool.source}: {description}"
    if choices:
        sets = "; ".join(" and ".join(names.get(name, name) for name in choice) for choice in choices)
        description = f"{description}\n\nGive one of: {sets}.".strip()
    spec = ToolSpec(tool.spec.name, description, repaired(flat))
    return replace(tool, spec=spec, schema=tool.schema or own, renamed={v: k for k, v in names.items()})


def repaired(schema: _Schema) -> _Schema:
    """The schema as JSON Schema 2020-12, without the keywords that are misused."""
    current = _mapped(schema, _current)
    return _mapped(current, lambda part: _without_dangling_reference(part, current))


def lenient(schema: _Schema) -> _Schema:
    """A looser schema for checking calls, which refuses nothing that the tool's server might accept.

    With formats and some patterns unchecked, two choices of a oneOf may match, and a condition may mislead.
    """

    def loosened(part: _Schema) -> _Schema:
        # A $ref is kept only if it points under a keyword in _MAPS, such as $defs. Schemas under other keys
        # are not repaired, so a $ref to one is dropped.
        followed = all(step in _MAPS for step in part.get("$ref", "#").split("/")[1:2])
        dropped = _CONDITIONS if followed else ("$ref", *_CONDITIONS)
        return {"anyOf" if key == "oneOf" else key: v for key, v in part.items() if key not in dropped}

    return repaired(_mapped(repaired(schema), loosened))


def _mapped(schema: Json, change: Callable[[_Schema], _Schema]) -> _Schema:
    """Apply `change` to a schema, and then to each schema inside the result."""
    if not isinstance(schema, dict):
        return {"not": {}} if schema is False else {}
    result = dict(change(schema))
    for key, value in result.items():
        if key in _ONE and isinstance(value, dict):
            result[key] = _mapped(value, change)
        elif key in _LISTS:
            result[key] = [_mapped(part, change) for part in value]
        elif key in _MAPS:
            result[key] = {name: _mapped(part, change) for name, part in value.items()}
    return result


def _current(schema: _Schema) -> _Schema:
    """One level of a schema, with older drafts' spellings replaced and misused keywords dropped."""
    schema = {key: value for key, value in schema.items() if key not in ("$schema", "$id", "id")}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", {})
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if schema.get(exclusive) is True:
            schema[exclusive] = schema.pop(bound, None)
    schema = {key: value for key, value in schema.items() if _is_usable(key, value)}
    stated = schema.get("type")
    types = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated])]
    if "type" in schema and types and set(types) <= set(TYPES):
        if schema.pop("nullable", None) is True:
            types.append("null")
        types = list(dict.fromkeys(types))
        schema["type"] = types if len(types) > 1 else types[0]
    else:
        schema.pop("type", None)
    if "array" in types:
        schema.setdefault("items", {})  # OpenAI refuses an array that has no `items`
    parts = schema.get("properties", {}).items()
    marked = [name for name, part in parts if isinstance(part, dict) and part.get("required") is True]
    if marked or "required" in schema:
        schema["required"] = list(dict.fromkeys([*map(str, schema.get("required", ())), *marked]))
    if not all(map(is_portable, schema.get("patternProperties", ()))):
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)
    if not is_portable(schema.get("pattern", "")):
        pattern = schema.pop("pattern")
        return _noted(schema, f"Must match /{pattern}/.")
    return schema


def _is_usable(keyword: str, value: Json) -> bool:
    if keyword not in _VALUE_TYPES:
        return True
    if type(value) not in _VALUE_TYPES[keyword] or (keyword in COUNTS and value < 0):
        return False
    return bool(value) or keyword not in ("multipleOf", *_LISTS)


def is_portable(pattern: str) -> bool:
    """Whether Python reads the pattern rightly. It lacks some of JavaScript's syntax, and so do providers."""
    if _EXTENDED_SET.search(re.sub(r"\\.", "x", pattern)):  # an escaped bracket opens no set
        return False
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def _without_dangling_reference(part: _Schema, root: _Schema) -> _Schema:
    dangles = "$ref" in part and not isinstance(target_of(part["$ref"], root), dict)
    return {key: value for key, value in part.items() if key != "$ref"} if dangles else part


def target_of(reference: str, root: _Schema) -> Json:
    """The part of `root` that a `$ref` points at, or None. No other document is fetched."""
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable

    if not reference.startswith("#"):
        return None
    try:
        return Registry().resolver_with_root(Resource.opaque(root)).lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):
        return None


def _flattened(schema: Json, root: _Schema, seen: tuple[str, ...] = ()) -> tuple[_Schema, list[list[str]]]:
    """One object with the properties of every choice, and the arguments that each choice adds.

    Claude and OpenAI refuse a union at the top of a tool's schema.
    """
    if not isinstance(schema, dict):
        return {}, []
    dropped = ("$ref", "enum", "const", *_UNIONS, *_CONDITIONS)
    flat = {key: value for key, value in schema.items() if key not in dropped}
    properties, required = dict(flat.get("properties", {})), list(flat.get("required", ()))
    every, choices = list(schema.get("allOf", ())), []
    if (reference := schema.get("$ref")) and reference not in seen:
        every.append(_mapped(target_of(reference, root), _current))
        seen += (reference,)
    for part in every:
        inner, inner_choices = _flattened(part, root, seen)
        for name, given in inner.get("properties", {}).items():
            properties.setdefault(name, given)
        required += inner.get("required", ())
        choices += inner_choices
    for keyword in ("anyOf", "oneOf"):
        options = [_flattened(part, root, seen)[0] for part in schema.get(keyword, ())]
        properties = _either(options) | properties
        needs = [option.get("required", []) for option in options]
        required += [name for need in needs for name in need if all(name in other for other in needs)]
        if all(extras := [[name for name in need if name not in required] for need in needs]):
            choices += extras
    if properties:
        flat["properties"] = properties
    if required:
        flat["required"] = list(dict.fromkeys(required))
    return flat, choices


def _either(options: list[_Schema]) -> _Schema:
    """The properties of all the options. One that they define differently may fit any of them."""
    forms: dict[str, list[Json]] = {}
    for option in options:
        for name, part in option.get("properties", {}).items():
            if part not in forms.setdefault(name, []):
                forms[name].append(part)
    return {name: parts[0] if len(parts) == 1 else {"anyOf": parts} for name, parts in forms.items()}


def _noted(schema: Json, note: str) -> _Schema:
    schema = schema if isinstance(schema, dict) else {}
    return {**schema, "description": f"{schema.get('description', '')} {note}".strip()}
