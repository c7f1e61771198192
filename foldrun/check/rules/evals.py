"""Rules for evals: each names one flow or agent, and its cases fit that target."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from foldrun.diagnostics import Diagnostic, Span, UserError
from foldrun.workspace.names import DefinitionKind, fold, quoted, suggest
from foldrun.workspace.parsing.definitions import Definition, EvalCase
from foldrun.workspace.plan import Flow
from foldrun.workspace.resolving import eval_names
from foldrun.workspace.resolving.documents import LinkResolver
from foldrun.workspace.resolving.flows import FlowResolver
from foldrun.workspace.resolving.index import Lookup
from foldrun.workspace.schemas import bind_inputs, file_inputs

_TARGET_KINDS: tuple[DefinitionKind, ...] = ("flow", "agent")
_MOST_ROW_FAULTS = 5


def check_eval(lookup: Lookup, flows: FlowResolver, links: LinkResolver, definition: Definition) -> None:
    settings = definition.settings
    named = [kind for kind in _TARGET_KINDS if kind in settings]
    for kind in named:
        ref = settings.flow if kind == "flow" else settings.agent
        target = lookup.require(kind, ref) if ref else None
        if target and kind == named[0]:
            flow = flows.resolve(target, after_json=True) if kind == "flow" else flows.of_agent(target)
            for case in definition.cases:
                if case.task:
                    links.expand(case.task, None)
                lookup.add(*_faults(lookup, case, flow))
            if settings.cases:
                _check_table(lookup, definition, flow)
    for setting in settings.written:
        if setting.key in ("columns", "encoding") and "cases" not in settings:
            message = f"{setting.key}: describes a table, and this eval has none"
            lookup.report("bad-case", setting.key_span, message, "add `cases: rows of PATH`, or remove it")
    # `flow:` or `agent:` may be empty here because its value could not be read. That is already reported, so
    # `incomplete-eval` is not added.
    names_one = len(named) == 1 and (settings.get(named[0]) or definition.findings)
    if not (names_one or definition.broken):
        hint = "give its frontmatter either flow: or agent:"
        lookup.report("incomplete-eval", definition.span, "an eval runs one flow or one agent", hint)


def _check_table(lookup: Lookup, definition: Definition, flow: Flow) -> None:
    from foldrun.workspace.resolving.eval_rows import table_cases

    span = definition.settings.by_key["cases"].span
    note = partial(lookup.report, "unreadable-table", span, severity="note")
    try:
        cases = table_cases(lookup.workspace.root, definition, flow, note)
    except UserError as error:
        lookup.report("bad-case", span, error.message, error.hint)
        return
    # The findings for all rows of the table point at the one `cases:` line. So each names its case, and only
    # the first few are kept.
    faults = (
        replace(finding, message=f"case {quoted(case.name)}: {finding.message}")
        for case in cases
        for finding in _faults(lookup, case, flow)
    )
    lookup.add(*islice(faults, _MOST_ROW_FAULTS))


def _faults(lookup: Lookup, case: EvalCase, flow: Flow) -> Iterator[Diagnostic]:
    def missing(name: str, known: dict[str, str], span: Span) -> Iterator[Diagnostic]:
        if fold(name) not in known:
            names = sorted(set(known.values()))
            hint = f"it has: {', '.join(names[:12]) or 'none'}"
            hint = suggest(name, names, hint) if lookup.may_suggest() else hint
            yield Diagnostic("not-in-flow", span, f"{quoted(name)} has no such part in {flow.name}", hint)

    given_names = {fold(name): name for name in eval_names.given_names(flow)} if case.given else {}
    for given in case.given:
        yield from missing(given.key, given_names, given.key_span)
        is_decision = fold(given.key) == "gate" and "gate" not in map(fold, eval_names.agent_names(flow))
        if is_decision and not eval_names.verdict_of(given.value)[0]:
            hint = "write `gate: approve` or `gate: reject`, then any note"
            yield Diagnostic("bad-case", given.span, f"{quoted(given.value)} is not a decision", hint)
    for check in case.expect:
        if check.key in ("ran", "not-ran"):
            yield from missing(check.value, eval_names.ran_names(flow), check.span)
    try:
        bind_inputs(flow.inputs, inputs_of(case, flow, lookup.workspace.root), root=lookup.workspace.root)
    except UserError as error:
        hint = "correct the case's inputs:" if "--" in error.hint or not error.hint else error.hint
        yield Diagnostic("bad-case", case.span, error.message, hint)


def inputs_of(case: EvalCase, flow: Flow, root: Path) -> dict[str, str]:
    """A case's inputs. Paths are taken from the workspace's root, so that an eval works from any folder."""
    files = file_inputs(flow.inputs)
    inputs: dict[str, str] = {}
    for given in case.inputs:
        if given.key in inputs:
            raise UserError(f"the input {given.key} is given twice", "give it once")
        inputs[given.key] = str(root / given.value) if fold(given.key) in files else given.value
    return inputs
