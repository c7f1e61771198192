"""Rules for tools: the programs that they need, and what they can send with nobody looking."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from foldrun.catalog.tools import INTERPRETERS, suffix_of
from foldrun.diagnostics import Diagnostic
from foldrun.workspace.names import quoted
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import (
    Agent,
    AgentStep,
    AnyTool,
    Flow,
    FlowStep,
    HttpTool,
    McpTool,
    ScriptTool,
    Step,
    declared_steps,
    groups_with,
    is_pipeline,
    secrets_of,
    tools_of,
)

_READING_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})


def missing_programs(definition: Definition, tool: AnyTool, root: Path) -> Iterator[Diagnostic]:
    """The programs are looked for, and never started."""
    by_key = definition.settings.by_key
    span = next((by_key[key].span for key in ("interpreter", "command", "run") if key in by_key), tool.span)
    if isinstance(tool, McpTool) and tool.command and "${" not in tool.command:
        if not any(_exists(name, tool, root) for name in (tool.command, _program_of(tool.command))):
            message = f"{quoted(tool.command)} is not installed here, so this server would not start"
            yield Diagnostic("missing-interpreter", span, message, "install it, or put it on PATH", "note")
    elif isinstance(tool, ScriptTool):
        program = _interpreter(tool)
        if program == "":
            message = "nothing says what runs this script"
            yield Diagnostic("missing-interpreter", span, message, "add a line such as interpreter: sh")
        # A script with packages is not checked, since one of them may install the interpreter.
        elif program and not tool.packages and not _exists(program, tool, root):
            message = f"this script needs {quoted(program)}, which is not installed"
            hint = "install it, or name another with interpreter:"
            yield Diagnostic("missing-interpreter", span, message, hint)


def _interpreter(tool: ScriptTool) -> str | None:
    """None if the script needs no installed program, and empty if nothing says which it needs."""
    suffix = suffix_of(tool.language)
    if tool.interpreter and tool.interpreter.strip():
        return _program_of(tool.interpreter)
    if tool.code is None or suffix == "py":
        return None
    if shebang := re.match(r"#![ \t]*(\S.*)", tool.code):
        return _program_of(shebang[1])
    return None if suffix == "sh" else INTERPRETERS.get(suffix, ("",))[0]


def _program_of(command: str) -> str:
    import shlex

    try:
        program, *rest = shlex.split(command.replace("\\", "/"))
    except ValueError:
        return command
    return rest[0] if os.path.basename(program) == "env" and rest and rest[0].isalnum() else program


def _exists(program: str, tool: AnyTool, root: Path) -> bool:
    from shutil import which

    if "/" in program:
        return any(os.path.isfile(base / program) for base in (tool.folder, root))
    return bool(which(program, path=os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])))


def unguarded_outward(definition: Definition, flow: Flow) -> Iterator[Diagnostic]:
    targets = {step.span: step.target.span for step in definition.steps}
    for step, tool in _unguarded(flow, {}):
        message = f"{tool} is outward, and no gate or verify: stands before it, so it would send unseen"
        hint = f"write {step.group}! to ask a person first, or add a verify: here or to an earlier step"
        yield Diagnostic("unguarded-outward", targets[step.span], message, hint, "warning")


def _unguarded(flow: Flow, nested: dict[int, str | None]) -> Iterator[tuple[Step, str]]:
    """Each step that can call an outward tool before the flow's first gate or check, with that tool."""
    for group in groups_with(flow, always=False):
        gated = list(filter(_is_gated, group.steps))
        # A gate on one step makes its whole group wait, so from here on every step is behind a gate. A gate
        # on a conditional step does not count, since that step may be skipped.
        if any(not step.is_conditional for step in gated):
            return
        for step in group.steps:
            if is_pipeline(step):
                yield from _unguarded(step.flow, nested)
            elif not (step in gated or step.verify) and (tool := _outward_tool(step, nested)):
                yield step, tool
        if gated or any(_guards(step) for step in group.steps):
            return


def _is_gated(step: Step) -> bool:
    """A `wait:` for a time does not count, since it lets the work through with nobody looking."""
    return any(gate.kind != "wait" for gate in step.gates)


def _guards(step: Step) -> bool:
    """Whether later groups run only after a check of this step, or a gate inside its pipeline."""
    if not is_pipeline(step):
        return bool(step.verify)
    inner = declared_steps(step.flow)
    return any(each.verify or (_is_gated(each) and not (each.case or each.when)) for each in inner)


def _outward_tool(step: Step, nested: dict[int, str | None]) -> str | None:
    """`nested` caches the answer for each called flow, since many steps may call the same one."""
    if isinstance(step, FlowStep):
        if id(step.flow) not in nested:
            nested[id(step.flow)] = next((tool for _, tool in _unguarded(step.flow, nested)), None)
        if tool_name := nested[id(step.flow)]:
            return tool_name
    for each in filter(None, (step, step.on_fail, *(step.delegates if isinstance(step, AgentStep) else ()))):
        asked = each.agent.grants.asked if isinstance(each, AgentStep) else ()
        for tool in tools_of(each):
            if tool.outward and tool.name not in asked:
                return tool.name
    return None


def exfiltration_risk(definition: Definition, agent: Agent) -> Iterator[Diagnostic]:
    grants = agent.grants
    if not {"WebFetch", "WebSearch"} & {*grants.builtin}:
        return
    secrets = [*agent.secrets, *(name for tool in grants.declared for name in secrets_of(tool))]
    senders = [tool.name for tool in grants.declared if _sends(tool)]
    if "Bash" in grants.builtin and agent.network:
        senders.append("Bash")
    sender = next((name for name in senders if name not in grants.asked), None)
    if secrets and sender:
        message = (
            f"{agent.name} reads the web, holds {secrets[0]} and can send with {sender}, "
            "so a page that it reads can tell it what to send"
        )
        hint = f"split reading and sending between two agents, or write `- {sender}: ask`"
        span = definition.settings.by_key["tools"].key_span
        yield Diagnostic("exfiltration-risk", span, message, hint, "warning")


def _sends(tool: AnyTool) -> bool:
    return tool.outward or (isinstance(tool, HttpTool) and not _READING_METHODS.issuperset(tool.methods))
