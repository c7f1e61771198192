"""An MCP server's tools and results, converted for a model."""

import json
from base64 import b64decode, b64encode

from mcp import types

from foldrun.diagnostics import UserError
from foldrun.messages import Attachment, Json, ToolSpec
from foldrun.system.secrets import Secrets
from foldrun.tools.attachments import media_type_of
from foldrun.tools.base import Output, Tool, unique_name
from foldrun.tools.content import refuse_secret
from foldrun.tools.mcp.connection import McpServer
from foldrun.tools.schemas import lenient
from foldrun.workspace.names import safe_tool_name
from foldrun.workspace.plan import McpTool

_SHORTEST_BLOB = 40  # characters of base64; a shorter run may be a coincidence


async def mcp_tools(tool: McpTool, server: McpServer) -> list[Tool]:
    """The server's tools as they are now. Raises UserError if the server is not there."""
    listed = await server.tools()
    names = safe_names(list(listed))
    return [_offered(entry, names[name], server, tool) for name, entry in listed.items()]


def safe_names(names: list[str]) -> dict[str, str]:
    """For each name, a distinct one that providers accept. A name that is valid already is kept."""
    taken = {name for name in names if name and safe_tool_name(name) == name}
    renamed = {name: unique_name(safe_tool_name(name) or "tool", taken) for name in sorted({*names} - taken)}
    return {name: renamed.get(name, name) for name in names}


def _offered(entry: types.Tool, name: str, server: McpServer, tool: McpTool) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        return _output(await server.call(entry.name, arguments), server.secrets)

    # A server may quote its own settings, such as a connection string, in what it says of a tool.
    description = server.secrets.mask(entry.description or "")
    # The name that the model sees has lost its non-ASCII letters, so the description gives the original.
    if not entry.name.isascii():
        description = f"{entry.name}: {description}"
    parameters = _masked(entry.input_schema, server.secrets)
    read_only = bool(entry.annotations and entry.annotations.read_only_hint)
    spec = ToolSpec(name, description, parameters)
    return Tool(
        spec=spec,
        schema=lenient(parameters),
        listed_as=entry.name,
        run=run,
        read_only=read_only,
        outward=tool.outward,
        source=tool.name,
    )


def _masked(value: Json, secrets: Secrets) -> Json:
    if isinstance(value, dict):
        return {key: _masked(inner, secrets) for key, inner in value.items()}
    if isinstance(value, list):
        return [_masked(inner, secrets) for inner in value]
    return secrets.mask(value) if isinstance(value, str) else value


def _output(result: types.CallToolResult, secrets: Secrets) -> Output:
    parts = [_part(block, secrets) for block in result.content]
    texts = [part if isinstance(part, str) else f"[{part.name}: {part.media_type}]" for part in parts]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(texts)
    # Servers repeat a file's base64 in the structured content, where it would cost many tokens.
    for block in result.content:
        blob = getattr(block, "data", "") or getattr(getattr(block, "resource", None), "blob", "")
        if len(blob) >= _SHORTEST_BLOB:
            text = text.replace(json.dumps(blob)[1:-1], f"[the {block.type} in this result]")
    attachments = tuple(part for part in parts if isinstance(part, Attachment))
    return Output(text or "(no output)", bool(result.is_error), attachments)


def _repeats(structured: Json, texts: list[str]) -> bool:
    """Whether the structured result only repeats the text. Most servers send both, and one copy is enough."""
    said: list[Json] = []
    for text in texts:
        try:
            said.append(json.loads(text))
        except (ValueError, RecursionError):
            said.append(text)
    forms = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        forms += structured.values()  # a bare value is wrapped, as {"result": …}
    return bool(texts) and any(form in (said, texts) or [form] in (said, texts) for form in forms)


def _part(block: types.ContentBlock, secrets: Secrets) -> str | Attachment:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return " ".join(filter(None, [f"[{block.name}]({block.uri})", block.description]))
    if block.type != "resource":
        return _binary(block.type, block.mime_type, block.data, secrets)
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"{resource.uri}:\n{resource.text}"
    return _binary("resource", resource.mime_type or "application/octet-stream", resource.blob, secrets)


def _binary(name: str, media_type: str, base64: str, secrets: Secrets) -> str | Attachment:
    try:
        data = b64decode(base64.rpartition(",")[2] + "==")  # some send a data: URL, or no padding
    except ValueError:
        return f"[{name} left out: its data is not base64]"
    if kind := media_type_of(data):
        try:
            refuse_secret(data, name, secrets)
        except UserError as error:
            return f"[{error}]"
        return Attachment(name, kind, b64encode(data).decode())
    if media_type.startswith("text/") or media_type.endswith(("json", "xml")):
        return data.decode(errors="replace")
    return f"[{name} left out: {len(data)} bytes of {media_type}, which a model cannot be shown]"
