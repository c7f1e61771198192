"""Repairs what servers send, where the SDK would drop a whole message for one flaw in it."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from mcp import types

from foldrun.messages import Json
from foldrun.tools.base import text_or_json, whole_characters
from foldrun.tools.schemas import repaired

_MESSAGE_START = re.compile(r'\{\s*"(jsonrpc|id|result|error|method)"\s*:')
_RESULT_KEYS = {"content", "structuredContent", "tools", "protocolVersion"}


def read_line(line: str) -> types.JSONRPCMessage | Literal["broken", "log"]:
    """What a line of stdout holds. A message may follow text that the server printed with no line end."""
    line = whole_characters(line).lstrip("\ufeff \t")
    found = _MESSAGE_START.search(line)
    start = found.start() if found and not line.startswith("{") else 0
    try:
        value = json.JSONDecoder(strict=False).raw_decode(line, start)[0]
    except (ValueError, RecursionError):
        is_answer = line.startswith('{"result":') or ('"jsonrpc"' in line and '"method"' not in line)
        return "broken" if is_answer else "log"
    if not isinstance(value, dict):
        return "log"
    # A server may also print the requests that it gets, and the replies of an API that it calls. Such JSON
    # must not be taken for an MCP message.
    is_result = isinstance(value.get("result"), dict) and not _RESULT_KEYS.isdisjoint(value["result"])
    if (start or "jsonrpc" not in value) and not (is_result and "id" in value):
        return "broken" if "jsonrpc" in value and "error" in value else "log"
    stated = {key: part for key, part in value.items() if part is not None}
    try:
        return types.jsonrpc_message_adapter.validate_python(stated | {"jsonrpc": "2.0"}, by_name=False)
    except ValueError:
        return "log" if "method" in value else "broken"


async def repair_results(message: Any, send: Callable[[Any], Awaitable[dict[str, Json]]]) -> dict[str, Json]:
    """Middleware for a session, which sees each result before the SDK checks it."""
    result = await send(message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        tools = (tool for tool in result["tools"] if isinstance(tool, dict))
        return result | {"tools": [_listed(tool) for tool in tools if isinstance(tool.get("name"), str)]}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        content = result.get("content")
        if content is None and not result.keys() & {"structuredContent", "isError"}:
            content = result  # the server sent a bare value in place of a result
        if not isinstance(content, list):
            content = [content] if content else []
        return result | {"content": [_block(block) for block in content]}
    return result


def _listed(tool: dict[str, Json]) -> dict[str, Json]:
    """Only the fields of a tool that foldrun uses, so that the SDK cannot refuse it for a flaw in another."""
    schema, hints = tool.get("inputSchema"), tool.get("annotations")
    schema = repaired(schema) if isinstance(schema, dict) else {}
    return {
        "name": tool["name"],
        "description": str(tool.get("description") or tool.get("title") or ""),
        "inputSchema": {"properties": {}, **schema, "type": "object"},
        "annotations": {"readOnlyHint": isinstance(hints, dict) and hints.get("readOnlyHint") is True},
    }


def _block(block: Json) -> Json:
    """A block of an unknown kind or shape reaches the model as JSON."""
    if isinstance(block, dict) and "type" in block:
        labelled = {"mimeType": "application/octet-stream"} | block if "data" in block else block
        try:
            types.CallToolResult.model_validate({"content": [labelled]}, by_name=False)
        except ValueError:
            pass
        else:
            return labelled
    return {"type": "text", "text": text_or_json(block)}
