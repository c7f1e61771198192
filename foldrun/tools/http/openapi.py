"""Reads an OpenAPI document: the arguments that each operation takes, and the call that they make."""

import json
import re
from urllib.parse import quote

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.tools.base import REST_OF, text_or_json, unique_identifier
from foldrun.tools.http.client import READ_METHODS, ApiCall, content_of, header_value, pairs_of
from foldrun.tools.schemas import COUNTS, TYPES, is_portable, target_of
from foldrun.workspace.names import quoted, suggest
from foldrun.workspace.plan import HttpTool
from foldrun.workspace.text import DiagnosticError
from foldrun.workspace.yaml_nodes import load_yaml

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}
_LONGEST_DESCRIPTION = 1_000
# A model may never set these headers, which control authentication, routing and the framing of a request.
_RESERVED_HEADERS = re.compile(
    r"(proxy-)?authorization|cookie|host|accept(-encoding)?|content-(type|length|encoding)|transfer-encoding"
    r"|connection|upgrade|expect|te|forwarded|x-forwarded-.*|x-(original|rewrite)-ur[il]|x-.*method(-override)?"
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# The keywords that hold no schema and are copied as they are, with the types that each may have.
_PLAIN: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("description", "format"), (str,)),
    **dict.fromkeys(_BOUNDS, (int, float)),
    **dict.fromkeys(COUNTS, (int,)),
    **dict.fromkeys(("const", "default"), (str, int, float, bool, list, dict)),
    "enum": (list,),
    "uniqueItems": (bool,),
}
_DEEPEST, _MOST_NODES = 100, 5_000_000


class ApiParameter(Struct, frozen=True):
    name: str
    place: str  # path, query or header
    style: str
    explode: bool

    def text(self, value: Json) -> str:
        if self.style != "json" and isinstance(value, dict):
            value = [
                f"{key}{'=' if self.explode else ','}{text_or_json(inner)}" for key, inner in value.items()
            ]
        if self.style != "json" and isinstance(value, list):
            return _DELIMITERS.get(self.style, ",").join(map(text_or_json, value))
        return text_or_json(value)

    def pairs(self, value: Json) -> list[tuple[str, str]]:
        if self.style == "deepObject" or (self.explode and self.style != "json"):
            spread = isinstance(value, dict) and self.style != "deepObject"
            return pairs_of(value if spread else {self.name: value})
        return [(self.name, self.text(value))]


class ApiOperation(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    method: str
    path: str
    schema: dict[str, Json]
    parameters: dict[str, ApiParameter]  # by the argument's name
    content_type: str

    def call(self, arguments: dict[str, Json]) -> ApiCall:
        segments, query, headers = {}, [], {}
        for argument, parameter in self.parameters.items():
            value = arguments.get(argument)
            if parameter.place == "path":
                if value is None or not (text := parameter.text(value)):
                    raise UserError(f"{argument} may not be empty")
                segments[parameter.name] = quote(text, safe=",", errors="replace")
            elif value is not None and parameter.place == "query":
                query += parameter.pairs(value)
            elif value is not None:
                headers[parameter.name] = header_value(parameter.name, parameter.text(value))
        path = _PLACEHOLDER.sub(lambda found: segments[found[1]], self.path)
        body = arguments.get("body")
        content = None if body is None else content_of(body, self.content_type)
        return ApiCall(self.method, path, query, headers, content, self.content_type)


def operations_of(text: str, tool: HttpTool) -> list[ApiOperation]:
    document = _parse_document(text)
    reader, operations, where = _OperationReader(document, tool), [], "paths"
    known: set[str] = set()
    try:
        for path, item in (document.get("paths") or {}).items():
            where = path
            if not path.startswith("/"):  # an extension, such as x-internal
                continue
            item = _followed(document, item) or {}
            for key in (key for key in item if key.upper() in tool.methods):
                names = {_operation_name(path, key, item[key]), f"{key.upper()} {path}"}
                known |= names
                if not tool.operations or names.intersection(tool.operations):
                    operations.append(reader.operation(path, key, item))
    except (AttributeError, TypeError, KeyError, RecursionError):
        raise UserError(f"{where} is not laid out as OpenAPI requires") from None
    if missing := [name for name in tool.operations if name not in known]:
        hint = suggest(missing[0], sorted(known), "see its operationId, and that methods: allows it")
        raise UserError(f"it has no {' or '.join(tool.methods)} operation {quoted(missing[0])}", hint)
    if not operations:
        raise UserError(f"it has no {' or '.join(tool.methods)} operation; methods: allows others")
    return operations


def _operation_name(path: str, method: str, stated: dict[str, Json]) -> str:
    return str(stated.get("operationId") or method + re.sub(r"\W+", "_", path))


class _OperationReader:
    def __init__(self, document: dict[str, Json], tool: HttpTool) -> None:
        self._document, self._schemas = document, _SchemaConverter(document)
        self._fixed = {("header", name.lower()) for name in tool.headers}
        self._fixed |= {("query", name.lower()) for name in re.findall(r"[?&]([^=&]+)", tool.base)}

    def operation(self, path: str, method: str, item: dict[str, Json]) -> ApiOperation:
        stated, used = item[method], set[str]()
        names, parameters, properties, required = {"body", REST_OF}, {}, {}, []
        for given in self._parameters(path, item, stated):
            argument, place = unique_identifier(str(given["name"]), names), given["in"]
            usual_style = "form" if place == "query" else ""
            style = "json" if "content" in given else given.get("style", usual_style)
            explode = given.get("explode", style == "form")
            parameters[argument] = ApiParameter(str(given["name"]), place, style, explode)
            properties[argument] = self._schema(given, used)
            if given.get("required") or place == "path":
                required.append(argument)
        body = _followed(self._document, stated.get("requestBody")) or {}
        if body.get("content") and method.upper() not in READ_METHODS:
            properties["body"] = self._schema(body, used)
            if body.get("required"):
                required.append("body")
        schema = {"type": "object", "properties": properties, "required": required}
        if definitions := self._schemas.definitions(used):
            schema["$defs"] = definitions
        about = [f"{method.upper()} {path}", stated.get("summary"), stated.get("description")]
        return ApiOperation(
            name=_operation_name(path, method, stated),
            description="\n".join(str(text).strip() for text in about if text)[:_LONGEST_DESCRIPTION],
            method=method.upper(),
            path=path.partition("#")[0],
            schema=schema | {"additionalProperties": False},
            parameters=parameters,
            content_type=_media_type(body).replace("*/*", "application/json").replace("*+", ""),
        )

    def _parameters(self, path: str, item: dict[str, Json], stated: dict[str, Json]) -> list[dict[str, Json]]:
        """An operation's parameters override its path's. A placeholder with no parameter is a string."""
        found = {
            ("path", name): {"name": name, "in": "path", "schema": {"type": "string"}}
            for name in _PLACEHOLDER.findall(path)
        }
        for given in [*(item.get("parameters") or ()), *(stated.get("parameters") or ())]:
            given = _followed(self._document, given)
            place, name = given["in"], str(given["name"])
            if (place, name.lower()) in self._fixed:
                continue
            offered = place == "header" and not _RESERVED_HEADERS.fullmatch(name.lower())
            if offered or place == "query" or (place, name) in found:
                found[place, name] = given
        return list(found.values())

    def _schema(self, holder: dict[str, Json], used: set[str]) -> dict[str, Json]:
        """The schema of a parameter or a body, which may be given under a media type."""
        inner = (holder["content"][_media_type(holder)] or {}) if holder.get("content") else holder
        schema = self._schemas.convert(inner.get("schema"), used)
        return schema | {"description": str(holder["description"])} if holder.get("description") else schema


def _media_type(holder: dict[str, Json]) -> str:
    """Of the media types that the server takes, the easiest to send."""
    return min(
        map(str, holder.get("content") or ["application/json"]),
        key=lambda kind: (kind != "application/json", "json" not in kind, kind.startswith("multipart/")),
    )


class _SchemaConverter:
    """OpenAPI's schemas as JSON Schema 2020-12, without the keywords that are unknown or misused."""

    def __init__(self, document: dict[str, Json]) -> None:
        self._document = document
        self._names: set[str] = set()
        self._name_of: dict[str, str] = {}
        self._converted: dict[str, tuple[dict[str, Json], set[str]]] = {}  # shared by all operations

    def convert(self, schema: Json, used: set[str]) -> dict[str, Json]:
        """The top level is written out. References below it are kept, and added to `used`."""
        return self._convert(_followed(self._document, schema), used)

    def definitions(self, used: set[str]) -> dict[str, Json]:
        """The `$defs` for these references and for all that they lead to."""
        found: dict[str, Json] = {}
        waiting = sorted(used)
        while waiting:
            reference = waiting.pop()
            if self._name_of[reference] not in found:
                if reference not in self._converted:
                    inner: set[str] = set()
                    self._converted[reference] = self.convert({"$ref": reference}, inner), inner
                found[self._name_of[reference]], inner = self._converted[reference]
                waiting += sorted(inner)
        return found

    def _convert(self, schema: Json, used: set[str]) -> dict[str, Json]:
        if not isinstance(schema, dict):
            return {"not": {}} if schema is False else {}
        result = _plain_keywords(schema)
        if isinstance(reference := schema.get("$ref"), str):
            if reference not in self._name_of:
                self._name_of[reference] = unique_identifier(reference.rpartition("/")[2], self._names)
            used.add(reference)
            result["$ref"] = f"#/$defs/{self._name_of[reference]}"
        # oneOf becomes anyOf, since many documents list overlapping choices under it, and no value would then
        # match exactly one.
        for keyword, becomes in (("allOf", "allOf"), ("oneOf", "anyOf"), ("anyOf", "anyOf")):
            if isinstance(schema.get(keyword), list) and schema[keyword]:
                result[becomes] = [self._convert(inner, used) for inner in schema[keyword]]
        if "prefixItems" in schema:
            # `prefixItems` is dropped, so `items` must allow anything: it described only the items after the
            # prefix.
            result["items"] = {}
        elif "items" in schema or "array" in result.get("type", ()):  # providers require `items`
            result["items"] = self._convert(schema.get("items"), used)
        if "additionalProperties" in schema and "patternProperties" not in schema:
            extra = schema["additionalProperties"]
            result["additionalProperties"] = extra if isinstance(extra, bool) else self._convert(extra, used)
        result |= self._properties(schema, used)
        return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") is True else result

    def _properties(self, schema: dict[str, Json], used: set[str]) -> dict[str, Json]:
        """A read-only property is for the server to fill in, even where it is required."""
        result: dict[str, Json] = {}
        read_only = set()
        if isinstance(schema.get("properties"), dict):
            result["properties"] = {}
            for name, inner in schema["properties"].items():
                if isinstance(target := _followed(self._document, inner), dict) and target.get("readOnly"):
                    read_only.add(name)
                else:
                    result["properties"][name] = self._convert(inner, used)
        if isinstance(schema.get("required"), list):
            required = dict.fromkeys(map(str, schema["required"]))
            result["required"] = [name for name in required if name not in read_only]
        return result


def _plain_keywords(schema: dict[str, Json]) -> dict[str, Json]:
    result = {
        keyword: value
        for keyword, value in schema.items()
        if type(value) in _PLAIN.get(keyword, ()) and not (keyword in COUNTS and value < 0)
    }
    stated = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if types := [name for name in TYPES if name in stated]:
        result["type"] = types if len(types) > 1 else types[0]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if schema.get(exclusive) is True and bound in result:  # OpenAPI 3.0 writes it as a boolean
            result[exclusive] = result.pop(bound)
    if isinstance(pattern := schema.get("pattern"), str) and is_portable(pattern):
        result["pattern"] = pattern  # any other pattern is left for the server to check
    return result


def _parse_document(text: str) -> dict[str, Json]:
    try:
        is_json = text.lstrip().startswith("{")
        document = json.loads(text) if is_json else load_yaml(text, max_depth=_DEEPEST, max_nodes=_MOST_NODES)
    except DiagnosticError as error:
        raise UserError(f"line {error.finding.span.line}: {error.finding.message}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"it is not valid JSON or YAML: {' '.join(str(error).split())[:300]}") from None
    if not isinstance(document, dict) or not str(document.get("openapi")).startswith("3"):
        raise UserError("it does not say openapi: 3.0 or 3.1; a Swagger 2 document must be converted first")
    return document


def _followed(document: dict[str, Json], part: Json) -> Json:
    """What `part` stands for, once any chain of references is followed."""
    seen = set()
    while isinstance(part, dict) and isinstance(reference := part.get("$ref"), str):
        if reference in seen:
            raise UserError(f"$ref {reference!r} points only at itself")
        seen.add(reference)
        if not reference.startswith("#/"):
            raise UserError(f"$ref {reference!r} points outside the document; bundle it into one file")
        if (target := target_of(reference, document)) is None:
            raise UserError(f"$ref {reference!r} points at nothing")
        beside = {key: value for key, value in part.items() if key != "$ref"}
        part = target | beside if isinstance(target, dict) else target
    return part
