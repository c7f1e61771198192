"""A step's options: the values that they give a plan, and the mistakes in how they fit together."""

import json
import math
import posixpath
import re
from collections.abc import Iterator

from msgspec.structs import replace

from foldrun.diagnostics import Diagnostic, Severity
from foldrun.messages import Json
from foldrun.workspace.keys import KEYS, Settings
from foldrun.workspace.names import link_name, quoted, split_target
from foldrun.workspace.parsing.definitions import Definition, StepDefinition, StrayLine
from foldrun.workspace.plan import FanOut, Gate, Limits, Loop, Verify, Workplace
from foldrun.workspace.resolving.agents import Layers, in_force
from foldrun.workspace.resolving.documents import LinkResolver
from foldrun.workspace.resolving.index import Lookup, Workspace
from foldrun.workspace.text import DiagnosticError, SourceText
from foldrun.workspace.values import Ref, checked_schema
from foldrun.workspace.yaml_nodes import compose, to_json

_COMMAND = re.compile(r"run\s*:\s*(.*)", re.IGNORECASE | re.DOTALL)
_NOT_WITH_ALWAYS = ("each", "loop", "approve", "ask", "wait", "case", "else", "when", "stop-if", "skip-if")
_NEEDS = {key.name: key.needs for key in KEYS if key.needs}


def loop(options: Settings) -> Loop | None:
    if options.loop is None:
        return None
    return Loop(repeats=options.loop, until=options.until, back_to=options.back_to)


def fan_out(options: Settings, links: LinkResolver, agent_folder: str | None) -> FanOut | None:
    if not (each := options.each):
        return None
    return replace(
        each,
        path=each.path and _unlinked(each.path, links, agent_folder),
        columns=options.columns or (),
        encoding=options.encoding,
        key=options.key or (),
        max=options.max,
        parallel=options.parallel,
        tolerate=options.tolerate if isinstance(options.tolerate, int) else None,
        tolerate_percent=options.tolerate if isinstance(options.tolerate, float) else None,
    )


def flow_reuse(flow: Definition, inherited: float) -> float:
    """A flow's own `reuse:`, or else its caller's. With neither, `each: new` implies `true`."""
    if flow.settings.reuse is not None:
        return flow.settings.reuse
    takes_new = any(step.options.each and step.options.each.new for step in flow.steps)
    return inherited or (math.inf if takes_new else 0)


def checks(options: Settings, links: LinkResolver, agent_folder: str | None) -> tuple[Verify, ...]:
    found = []
    for check in options.every(Settings.verify):
        argument = _unlinked(check.argument, links, agent_folder) if check.kind == "file" else check.argument
        found.append(Verify(check.kind, argument, sandbox=options.sandbox is not False))
    return tuple(found)


def commands(options: Settings, *keys: str) -> dict[str, Verify]:
    """Those of these options that are written as `run: COMMAND`."""
    texts = {
        "case": options.case,
        "when": options.when,
        "stop-if": options.stop_if,
        "skip-if": options.skip_if,
    }
    found = {key: _COMMAND.fullmatch(texts[key] or "") for key in keys}
    sandbox = options.sandbox is not False
    return {option: Verify("command", match[1], sandbox) for option, match in found.items() if match}


def _unlinked(path: str, links: LinkResolver, agent_folder: str | None) -> str:
    if not (link := re.fullmatch(r"\[\[(.+)\]\]", path)):
        return path
    name = link_name(link[1])
    return links.target(name, agent_folder) or name


def gates(step: StepDefinition) -> Iterator[Gate]:
    options = step.options
    if options.wait:
        yield Gate(kind="event", seconds=options.expires) if options.wait.kind == "event" else options.wait
    if step.gated or options.approve:
        yield Gate(kind="approve", seconds=options.expires)
    if options.ask:
        yield Gate(kind="ask", question=options.ask, seconds=options.expires)


def limits(settings: Settings) -> Limits:
    return Limits(
        max_turns=settings.max_turns,
        max_tool_calls=settings.max_tool_calls,
        wrap_up_after=settings.wrap_up_after,
        wrap_up=settings.wrap_up,
    )


def workplace(layers: Layers) -> Workplace:
    """`layers` leave out the step's own options, since its `sandbox: off` must not free the agent's shell."""
    settings = in_force(layers)
    sandbox = settings.sandbox is not False
    if any(own.worktree for level, own in layers if level == "agent"):
        return Workplace(workdir=settings.workdir or ".", worktree="step", sandbox=sandbox)
    if settings.worktree:
        return Workplace(workdir=settings.workdir or ".", worktree="run", sandbox=sandbox)
    return Workplace(workdir=settings.workdir, sandbox=sandbox)


def schema(
    options: Settings, lookup: Lookup, links: LinkResolver, folder: str | None
) -> dict[str, Json] | None:
    """The schema in the step, or in the file that it names. `folder` is the agent's."""
    if not isinstance(ref := options.schema, Ref):
        return ref
    written = (links.target(ref.name, folder) or ref.name) if ref.bracketed else ref.name
    if (library := lookup.workspace.library_scope) and written.startswith("library/"):
        written = library + written.removeprefix("library")
    flows = posixpath.dirname(ref.span.path)
    bases = (posixpath.dirname(flows), "", flows, folder or "agents/any")
    paths = (posixpath.normpath(posixpath.join(base, written.removeprefix("workspace/"))) for base in bases)
    try:
        if path := next(filter(lookup.workspace.files.is_file, paths), None):
            return _schema_in(SourceText(path, lookup.use_file(path)))
        hint = "give a path from the workspace root, or write the schema here as JSON"
        lookup.report("missing-schema", ref.span, f"there is no schema file {quoted(ref.name)}", hint)
    except DiagnosticError as error:
        lookup.add(error.finding)
    return None


def _schema_in(source: SourceText) -> dict[str, Json]:
    top = source.span(0, 0)
    if not source.path.lower().endswith(".json"):
        return checked_schema(to_json(compose(source, source.text, 0)), top)
    try:
        return checked_schema(json.loads(source.text), top)
    except json.JSONDecodeError as error:
        span = source.span(error.pos, error.pos + 1)
        raise DiagnosticError("bad-schema", span, f"not JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        message = "the schema is nested too deeply, or a number is too long"
        raise DiagnosticError("too-large", top, message) from None


def flow_mistakes(flow: Definition, workspace: Workspace) -> Iterator[Diagnostic]:
    strays = [finding for stray in flow.strays if (finding := _meant_as_step(stray, workspace))]
    yield from strays
    if not (flow.steps or flow.errors or any(finding.severity == "error" for finding in strays)):
        hint = "add one: 1. [[agent]] — what to do"
        yield Diagnostic("no-steps", flow.span, "this flow has no steps", hint)
    elif flow.steps and all(step.options.always for step in flow.steps):
        message = "every step of this flow has always:, so there is no work for them to follow"
        yield Diagnostic("no-steps", flow.span, message, "take always: off the steps that do the work")
    groups = {step.group for step in flow.steps if not step.options.always}
    with_cases = {step.group for step in flow.steps if "case" in step.options}
    for step in flow.steps:
        places = step.options.by_key
        for key, message, hint in _incomplete(step, step.group in with_cases):
            yield Diagnostic("incomplete-option", places[key].key_span, message, hint)
        for key, message, hint in _conflicts(step):
            yield Diagnostic("conflicting-options", places[key].key_span, message, hint)
        if (back_to := step.options.back_to) is not None and (back_to not in groups or back_to > step.group):
            message = f"back-to: there is no earlier group {back_to}"
            hint = f"name a group up to {step.group}"
            yield Diagnostic("bad-value", places["back-to"].key_span, message, hint)


def _incomplete(step: StepDefinition, group_has_case: bool) -> Iterator[tuple[str, str, str]]:
    """Each option that lacks another, as its key, a message and a hint."""
    options = step.options
    lacking: dict[str, str] = {}
    for setting in options.written:
        is_on = setting.value is not None and setting.value is not False
        if is_on and (needs := _NEEDS.get(setting.key)) and needs not in options:
            lacking.setdefault(needs, setting.key)
    for needs, key in lacking.items():
        yield key, f"{key}: does nothing without {needs}:", f"add {needs}: or remove it"
    asks = step.gated or "ask" in options or ("approve" in options and options.approve is not False)
    has_gate = asks or ("wait" in options and (options.wait is None or options.wait.kind == "event"))
    can_send_back = "until" in options or "verify" in options or has_gate or step.kind == "tool"
    if options.loop is not None and not can_send_back:
        hint = "add until: with the marker that approves, or a verify: or gate that can send the work back"
        yield "loop", "nothing says when this loop goes round again", hint
    if options.expires and not has_gate:
        hint = "add approve: true, ask: or wait: event; timeout: is the clock on the work"
        yield "expires", "expires: has no gate to expire", hint
    for key, command in commands(options, "case", "when", "stop-if", "skip-if").items():
        if not command.argument:
            hint = f"write it like {key}: run: jq -e '.total > 10'"
            yield key, f"{key}: run: has no command after it", hint
    if options.else_ and not group_has_case:
        hint = "give it the same number as the steps with case:"
        yield "else", f"else: has no case: beside it in group {step.group}", hint


def _conflicts(step: StepDefinition) -> Iterator[tuple[str, str, str]]:
    """Each option that contradicts another, as its key, a message and a hint."""
    options, each = step.options, step.options.each
    if options.else_ and "case" in options:
        yield "else", "a step cannot be both a case: and the else:", "remove one"
    if "key" in options and each and each.over == "lines":
        yield "key", "a line has no fields for key: to name", "a line is known by its text"
    if options.fold and each and each.over != "results":
        hint = "fold in a step of its own, after this one"
        yield "fold", "fold: makes one reply out of many, and each: makes many", hint
    if options.always:
        for key in filter(options.get, _NOT_WITH_ALWAYS):
            message = f"a step with always: runs once however the flow ends, so it takes no {key}:"
            yield key, message, "remove one"
        if step.gated:
            yield "always", "a step with always: cannot wait for the approval that ! asks for", "remove one"
    for key in ("max", "key"):
        if key in options and each and each.over == "results":
            message = f"each: results takes the items as they come, so it has no {key}:"
            yield key, message, "move it to the fan-out"
    for key, formats in (("columns", (".json", ".jsonl")), ("encoding", (".xlsx", ".xlsm"))):
        if key in options and each and (each.over != "rows" or (each.path or "").lower().endswith(formats)):
            yield key, f"{key}: does nothing for `each: {each.source}`", "remove it"
    if options.output == "text" and "schema" in options:
        yield "output", "schema: makes the output json, not text", "remove one"
    if step.gated and options.approve is False:
        yield "approve", "the ! on this step asks for approval", "remove one"


def _meant_as_step(stray: StrayLine, workspace: Workspace) -> Diagnostic | None:
    if stray.indented and stray.form in ("bare", "mention"):
        return None
    for position, written in enumerate(stray.names):
        kind, name = split_target(written)
        if workspace.find(kind or "agent", name):
            is_prose = position > 0 if stray.form == "mention" else stray.indented and stray.form == "dashed"
            return _not_a_step(stray, written, "warning" if is_prose else "error")
    if stray.form in ("linked", "dashed") and not stray.indented:
        return _not_a_step(stray, stray.names[0], "warning")
    return None


def _not_a_step(stray: StrayLine, name: str, severity: Severity) -> Diagnostic:
    what = "link" if stray.form == "unnumbered" else "numbered line"
    message = f"this {what} is not a step, so it would not run"
    hint = f"a step starts with a number, a dot and a link, as in: 2. [[{name}]] — what to do"
    return Diagnostic("not-a-step", stray.span, message, hint, severity)
