"""Rules for what follows a fan-out."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from foldrun.diagnostics import Diagnostic, Span
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import Flow, FlowStep, Step, is_pipeline, tools_of, with_inner_steps


def of_flow(definition: Definition, flow: Flow) -> Iterator[Diagnostic]:
    options = {step.span: step.options.by_key for step in definition.steps}
    for step in flow.steps:
        if not (each := step.each):
            continue
        if inner := next((inner for inner in with_inner_steps(step) if inner.stop_if), None):
            own = options.get(inner.span, {}).get("stop-if")
            gives = "meets it" if "stop-if" in inner.exit_commands else f"has {inner.stop_if}"
            message = f"stop-if: in {inner.name} ends the whole run when any one item {gives}"
            span = own.key_span if own else options[step.span]["each"].key_span
            yield Diagnostic("stop-in-fan-out", span, message, "skip-if: ends only that item", "warning")
        if each.new and each.over == "rows" and not each.key:
            yield from _sends_without_key(flow, step, options[step.span]["each"].span)
        if is_pipeline(step):
            yield from _sent_after_skip(step.flow)
    yield from _replaced_tables(flow)
    for before, group in pairwise(flow.groups):
        yield from _without_results(before.steps, group.steps)
        is_after_fan_out = any(step.each and not _gives_lists(step) for step in before.steps)
        for step in group.steps:
            if is_after_fan_out and step.each and step.each.over in ("items", "lines"):
                message = (
                    f"each: {step.each.over} makes new items from the replies of the fan-out before it, "
                    "and loses that fan-out's own items"
                )
                hint = "to go on with each item and its own reply, write each: results"
                yield Diagnostic("second-fan-out", options[step.span]["each"].span, message, hint, "warning")


def _without_results(before: Sequence[Step], steps: Sequence[Step]) -> Iterator[Diagnostic]:
    """Signs that `each: results` was forgotten after a fan-out."""
    hint = "to go on with each item and its own reply, write each: results"
    routed = next((step for step in steps if step.case and not step.each), None)
    if routed and any(step.each for step in before):
        message = "one case is chosen for the whole fan-out before it, and not one for each item"
        yield Diagnostic("not-for-each-item", routed.span, message, hint, "warning")
    filtered = {s.each.path for s in before if s.each and any(inner.skip_if for inner in with_inner_steps(s))}
    for step in steps:
        if step.each and step.each.path and step.each.path in filtered:
            message = f"this reads {step.each.path} again, so it gets the items that skip-if: left out"
            yield Diagnostic("not-for-each-item", step.span, message, hint, "warning")


def _sends_without_key(flow: Flow, step: Step, span: Span) -> Iterator[Diagnostic]:
    later = [other for other in flow.steps if other.group > step.group and not other.always]
    steps = (inner for each in (step, *later) for inner in with_inner_steps(each))
    if tool := next((tool for inner in steps for tool in tools_of(inner) if tool.outward), None):
        message = f"with no key:, an edited row counts as new, and {tool.name} would send for it again"
        hint = "name the column that a row is known by, as in key: email"
        yield Diagnostic("new-without-key", span, message, hint, "warning")


def _gives_lists(step: Step) -> bool:
    """Whether a schema shows that each reply is a list, which is what a second fan-out is for."""
    last = step.flow.groups[-1].steps if isinstance(step, FlowStep) and step.flow.groups else ()
    return any((each.schema or {}).get("type") == "array" for each in (step, *last))


def _sent_after_skip(pipeline: Flow) -> Iterator[Diagnostic]:
    for before, group in pairwise(pipeline.groups):
        if not all(step.when or step.case for step in before.steps):
            continue
        for step in group.steps:
            sends = any(tool.outward for inner in with_inner_steps(step) for tool in tools_of(inner))
            if sends and not step.is_conditional:
                message = f"{step.name} sends for every item, even one that group {before.number} skipped"
                hint = "end those items on an earlier step, with skip-if: MARKER or skip-if: run: COMMAND"
                yield Diagnostic("sends-after-skip", step.span, message, hint, "warning")


def _replaced_tables(flow: Flow) -> Iterator[Diagnostic]:
    tables: dict[str, int] = {}  # for each table's path, the group of the fan-out that saves it
    for step in flow.steps:
        for save in step.saves:
            path = save.path.casefold()
            if tables.get(path, step.group) != step.group:
                message = f"save: replaces {save.path}, the table that group {tables[path]} saves"
                yield Diagnostic("replaced-table", step.span, message, "save under another name", "warning")
            elif step.each and not step.is_conditional:
                tables[path] = step.group
