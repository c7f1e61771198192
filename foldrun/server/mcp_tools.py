"""Flows and runs as an MCP client sees them: the tools' names and schemas, and what a call returns."""

import logging
import re
from collections.abc import Collection, Iterable
from typing import Any

import msgspec
from mcp import types

from foldrun.diagnostics import CheckFailed, UserError
from foldrun.journal.records import RunSummary
from foldrun.journal.stored import digest, encode
from foldrun.messages import Json
from foldrun.runs.background import flow_plan
from foldrun.workspace.plan import Flow
from foldrun.workspace.resolving.index import Workspace

GATES_SHOWN, LONGEST_PREVIEW, FINDINGS_SHOWN = 20, 2000, 10
READ_RUN = types.Tool(
    name="read_run",
    description="Read a foldrun run: its status, its result or error, and what it waits for.",
    input_schema={
        "type": "object",
        "properties": {"id": {"type": "string", "description": "The id that a flow's tool returned."}},
        "required": ["id"],
    },
    annotations=types.ToolAnnotations(read_only_hint=True),
)
_TASK = {"type": "string", "description": "What to do this time, in words. Every step is given it."}
_FILE = {
    "type": "object",
    "description": "A file's content, never its path.",
    "properties": {
        "content": {"type": "string"},
        "encoding": {"type": "string", "enum": ["utf-8", "base64"], "default": "utf-8"},
    },
    "required": ["content"],
    "additionalProperties": False,
}
log = logging.getLogger("foldrun.mcp")


def valid_names(names: Iterable[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """Each name, keyed by a spelling that MCP and the model APIs allow. A valid name is its own spelling."""
    plain = {name: re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:64] for name in names}
    taken = {*reserved, *(name for name in plain if plain[name] == name)}
    found = {}
    for name, spelling in plain.items():
        is_clear = spelling == name.replace(" ", "_") and spelling not in taken
        if name in reserved or (spelling != name and not is_clear):
            spelling = f"{spelling[:40].strip('_')}_{digest(name, 3)}"
        found[spelling] = name
        taken.add(spelling)
    return found


def flows_by_tool(workspace: Workspace, only: Collection[str]) -> dict[str, str]:
    names = valid_names((entry.name for entry in workspace.entries("flow")), [READ_RUN.name])
    return {tool: flow for tool, flow in names.items() if not only or flow in only}


def list_tools(workspace: Workspace, only: Collection[str]) -> list[types.Tool]:
    tools = []
    for name, flow in flows_by_tool(workspace, only).items():
        try:
            tools.append(_tool(name, flow_plan(workspace, flow).flow))
        except UserError as error:
            log.warning("%r is not offered: %s; see `foldrun check`", flow, error.message)
    return [*tools, READ_RUN]


def _tool(name: str, flow: Flow) -> types.Tool:
    inputs = {key: flow.inputs[declared] for key, declared in valid_names(flow.inputs).items()}
    schema = {
        "type": "object",
        "properties": {"task": _TASK} | {key: _property(key, each) for key, each in inputs.items()},
        "required": [key for key, each in inputs.items() if "default" not in each],
        "additionalProperties": False,
    }
    description = flow.description or f"Run the flow {flow.name}."
    return types.Tool(name=name, title=flow.name, description=description, input_schema=schema)


def _property(key: str, schema: dict[str, Json]) -> dict[str, Json]:
    if schema.get("type") == "file":
        return _FILE | {"description": f"{schema.get('description', '')} {_FILE['description']}".strip()}
    # This schema is nested in the tool's schema. An `$id` makes a `$ref` to "#/..." still resolve within this
    # one.
    return {"$id": f"urn:input:{key}"} | schema if '"$ref"' in encode(schema) else schema


def task_and_inputs(flow: Flow, arguments: dict[str, Any]) -> tuple[str | None, dict[str, Json]]:
    """If the flow has an input named `task`, the argument is that input."""
    names, given = valid_names(flow.inputs), dict(arguments)
    task = None if "task" in names else given.pop("task", None)
    if not isinstance(task, str | None):
        raise UserError("task takes text")
    return task, {names.get(key, key): value for key, value in given.items()}


def run_result(run: RunSummary, *, is_error: bool = False) -> types.CallToolResult:
    fields = ("id", "flow", "status", "result", "error", "cost_usd", "delivered", "notes")
    facts = {name: getattr(run, name) for name in fields}
    if run.waiting:
        facts["waiting"] = msgspec.to_builtins(run.waiting[:GATES_SHOWN])
        for gate in (gate for gate in facts["waiting"] if len(gate["preview"]) > LONGEST_PREVIEW):
            gate["preview"] = gate["preview"][:LONGEST_PREVIEW] + "… (cut short)"
        facts["waiting_count"] = len(run.waiting)
        how = f"Only a person may decide this, in the console or after reading `foldrun status {run.id}`"
        if all(gate.kind in ("wait", "batch") for gate in run.waiting):
            how = f"It goes on when it is due under `foldrun serve`, or on `foldrun resume {run.id}`"
        facts["next"] = f"{how}. Tell the user. Do not start the flow again: {READ_RUN.name} shows this run."
    text = types.TextContent(type="text", text=encode(facts))
    return types.CallToolResult(content=[text], structured_content=facts, is_error=is_error)


def refusal(error: UserError) -> types.CallToolResult:
    # A hint that names a command-line flag is left out, since an MCP client cannot use it.
    lines = [error.message, "" if "--" in error.hint else error.hint]
    if isinstance(error, CheckFailed):
        errors = [finding for finding in error.findings if finding.severity == "error"]
        lines += (f"{each.span.path}:{each.span.line}: {each.message}" for each in errors[:FINDINGS_SHOWN])
    text = types.TextContent(type="text", text="\n".join(filter(None, lines)))
    return types.CallToolResult(content=[text], is_error=True)
