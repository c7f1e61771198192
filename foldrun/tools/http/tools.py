"""An HTTP API as tools: a general one, or one for each operation of its OpenAPI document."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, suppress

import httpx
from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.messages import Json, ToolSpec
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, unique_identifier
from foldrun.tools.http.client import READ_METHODS, ApiCall, ApiClient, content_of, pairs_of
from foldrun.tools.http.openapi import ApiOperation, operations_of
from foldrun.workspace.names import VARIABLE
from foldrun.workspace.plan import HttpTool
from foldrun.workspace.text import decode, read_text


async def http_tools(tool: HttpTool, step_env: StepEnvironment, stack: AsyncExitStack) -> list[Tool]:
    """The tools share one client, and so one `rate`. A secret need not be set until a call uses it."""
    tool = replace(tool, methods=tuple(method.upper() for method in tool.methods))
    step_env.secrets.declare(VARIABLE.findall(" ".join([tool.base, *tool.headers.values()])))
    client = ApiClient(tool, step_env.secrets)
    stack.push_async_callback(client.aclose)
    if not tool.openapi:
        return [_general_tool(tool, client)]
    try:
        if re.match(r"https?://|\$\{", tool.openapi):
            text = decode(await client.document(tool.openapi))
        else:
            text = read_text(tool.folder / tool.openapi)
        operations = await asyncio.to_thread(operations_of, text, tool)
    except (UserError, httpx.InvalidURL) as error:
        message = step_env.secrets.mask(f"cannot use the OpenAPI document of the tool {tool.name}: {error}")
        raise UserError(message, f"see openapi: in {tool.span.path}") from None
    names: set[str] = set()
    return [_operation_tool(tool, client, operation, names) for operation in operations]


def _general_tool(tool: HttpTool, client: ApiClient) -> Tool:
    stated = {name.lower(): value.lower() for name, value in tool.headers.items()}
    content_type = stated.get("content-type", "application/json")
    default = "GET" if "GET" in tool.methods else None

    async def run(arguments: dict[str, Json]) -> Output:
        method, body = arguments.get("method", "GET"), arguments.get("body")
        if method in READ_METHODS and body:
            raise UserError(f"a {method} call has no body", "use query")
        if isinstance(body, str) and "json" in content_type and body.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):  # models often send JSON as text
                body = json.loads(body)
        content = None if body is None or method in READ_METHODS else content_of(body, content_type)
        query = pairs_of(arguments.get("query", {}))
        return await client.call(ApiCall(method, arguments.get("path", ""), query, content=content))

    properties = {
        "method": {"type": "string", "enum": list(tool.methods)},
        "path": {"type": "string", "description": "From the API's base, such as /items/7"},
        "query": {"type": "object", "description": "Query parameters; a list repeats its name"},
        "body": {"description": "The request's body, as a JSON value"},
    }
    parameters = {
        "type": "object",
        "properties": properties,
        "required": ["path"] if default else ["method", "path"],
        "additionalProperties": False,
    }
    name = unique_identifier(f"call_{tool.name}", set())
    return Tool(
        spec=ToolSpec(name, _joined(tool.description, tool.guide), parameters),
        run=run,
        read_only=set(tool.methods) <= set(READ_METHODS) and not tool.outward,
        only_reads=lambda arguments: (arguments.get("method") or default) in READ_METHODS,
        outward=tool.outward,
        source=tool.name,
    )


def _operation_tool(tool: HttpTool, client: ApiClient, operation: ApiOperation, names: set[str]) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        return await client.call(operation.call(arguments))

    is_first = not names
    name = unique_identifier(f"{tool.name}_{operation.name}", names)
    # Every request carries every description, so the guide is given once.
    guide = _joined(f"About all {tool.name} tools: {tool.description}", tool.guide) if is_first else ""
    reads = operation.method in READ_METHODS
    return Tool(
        spec=ToolSpec(name, _joined(operation.description, guide), operation.schema),
        run=run,
        read_only=reads and not tool.outward,
        only_reads=lambda _: reads,
        outward=tool.outward,
        source=tool.name,
    )


def _joined(*texts: str) -> str:
    return "\n\n".join(text.strip() for text in texts if text.strip())
