"""Rules for agents on a coding CLI: what their files ask for, against what that CLI can do."""

from collections.abc import Iterable, Iterator

from foldrun.catalog.tools import GROUPS
from foldrun.diagnostics import Diagnostic, Span
from foldrun.runners import all_runners, runner_named
from foldrun.runners.base import Runner
from foldrun.workspace.keys import Setting, Settings
from foldrun.workspace.names import fold, quoted, suggest
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import AnyTool, CliStep, McpTool

_SOFT_LIMITS = ("max-turns", "max-tool-calls", "wrap-up-after")
_KEYS = ("budget", "effort", "max-output-tokens", *_SOFT_LIMITS)
_OWN_TOOLS = ("search", "history")  # tool groups that only foldrun's own agent loop has


def of_name(setting: Setting) -> Iterator[Diagnostic]:
    name, runner = setting.value, runner_named(setting.value)
    if runner is None:
        names = sorted(known.name for known in all_runners())
        aliases = (alias for known in all_runners() for alias in known.aliases)
        hint = suggest(name, (*names, *aliases), f"use one of {', '.join(names)}")
        yield Diagnostic("unknown-runner", setting.span, f"no runner is named {quoted(name)}", hint)
    elif runner.deprecated:
        message = f"{runner.name} is deprecated"
        yield Diagnostic("runner-name", setting.span, message, runner.deprecated, "warning")
    elif name.strip().lower() != runner.name:
        message = f"{quoted(name)} is another name for {runner.name}"
        yield Diagnostic("runner-name", setting.span, message, f"write {runner.name}", "warning")


def of_agent(definition: Definition, defaults: Definition, step: CliStep) -> Iterator[Diagnostic]:
    agent, runner = step.agent, runner_named(step.runner)
    if runner is None:
        return
    for span, what in _unavailable(definition, step, runner):
        hint = "remove it, or run this agent on a model API"
        yield Diagnostic("not-on-runner", span, f"an agent on {runner.name} cannot {what}", hint)
    tools = [tool for tool in agent.grants.builtin if not any(tool in GROUPS[own] for own in _OWN_TOOLS)]
    if not step.trusted and (why := runner.cannot_enforce(tools)):
        message = f"{runner.name} cannot be held to the tools of {agent.name}: {why}"
        hint = "change its tools or its runner, or accept that with trust-runner: true"
        yield Diagnostic("runner-cannot-enforce", _key_span(definition, "tools", "runner"), message, hint)
    for key in _KEYS:
        nearest = next((d.settings for d in (definition, defaults) if d.settings.get(key) is not None), None)
        if nearest:
            yield from _unenforced(nearest.by_key[key], step, runner)


def of_limits(settings: Settings, steps: Iterable[CliStep]) -> Iterator[Diagnostic]:
    """`settings` are a flow's or a step's, and `steps` are the steps that they apply to."""
    for step in steps:
        limits, runner = step.limits, runner_named(step.runner)
        soft_limits = (limits.max_turns, limits.max_tool_calls, limits.wrap_up_after)
        in_force = (step.model.effort, step.model.output_cap, *soft_limits)
        for key, value in zip(_KEYS, (settings.budget, *in_force), strict=True):
            if runner and value is not None and settings.get(key) == value:
                yield from _unenforced(settings.by_key[key], step, runner)


def _unenforced(setting: Setting, step: CliStep, runner: Runner) -> Iterator[Diagnostic]:
    who = f"{runner.name}, which {step.agent.name} runs on,"
    if setting.key == "effort":
        if not runner.takes_effort:
            hint = "set effort: only on the agents that can use it"
            yield Diagnostic("ignored-effort", setting.span, f"{who} takes no effort", hint, "warning")
    elif not step.trusted and (why := _why_not_kept(setting.key, runner)):
        message = f"{setting.key}: cannot be kept: {who} {why}"
        hint = f"use timeout: instead, or accept that with trust-runner: true on {step.agent.name}"
        yield Diagnostic("runner-cannot-enforce", setting.span, message, hint)


def _why_not_kept(key: str, runner: Runner) -> str | None:
    if key == "max-output-tokens":
        return "makes its own requests"
    if key == "budget":
        return None if runner.reports_cost else "does not report its cost"
    return None if runner.reports_work else "does not report its work"


def _unavailable(definition: Definition, step: CliStep, runner: Runner) -> Iterator[tuple[Span, str]]:
    """Each thing that the agent asks for and cannot do on this CLI, as words to follow "cannot"."""
    agent = step.agent
    for tool in agent.grants.declared:
        if what := _unavailable_tool(tool, runner):
            yield _grant_span(definition, tool.name), what
    for group in _OWN_TOOLS:
        if any(tool in agent.grants.builtin for tool in GROUPS[group]):
            yield _grant_span(definition, group), f"use foldrun's {group} tools"
    if agent.grants.asked:
        asked = (ref.span for ref in definition.settings.tools or () if ref.ask)
        yield next(asked, _key_span(definition, "tools")), "wait for a person to approve a call"
    if agent.colleagues:
        yield _key_span(definition, "agents"), "consult other agents"
    if agent.can_ask_user:
        yield _key_span(definition, "can-ask-user"), "ask the user"
    if step.session and not runner.forks:
        yield _key_span(definition, "session"), f"start from a session, since {runner.name} cannot fork one"


def _unavailable_tool(tool: AnyTool, runner: Runner) -> str | None:
    if not isinstance(tool, McpTool):
        return f"call the script or HTTP tool {quoted(tool.name)}"
    if not runner.takes_servers:
        return f"be given the MCP server {quoted(tool.name)}"
    if runner.urls_in_argv and "${" in (tool.url or ""):
        return f"keep the secret in the url of {quoted(tool.name)} off its command line; put it in `headers:`"
    if tool.outward:
        return f"use the outward server {quoted(tool.name)}, since foldrun would not see what it sends"
    return None


def _grant_span(definition: Definition, name: str) -> Span:
    spans = (ref.span for ref in definition.settings.tools or () if fold(ref.name) == fold(name))
    return next(spans, _key_span(definition, "tools"))


def _key_span(definition: Definition, *keys: str) -> Span:
    by_key = definition.settings.by_key
    return next((by_key[key].key_span for key in keys if key in by_key), definition.span)
