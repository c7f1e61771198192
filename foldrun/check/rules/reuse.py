"""The rule for a `reuse:` that can save nothing."""

from collections.abc import Iterator

from foldrun.diagnostics import Diagnostic
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import CliStep, Flow, Step, every_step, is_pipeline, with_inner_steps


def unused_reuse(definition: Definition, flow: Flow) -> Iterator[Diagnostic]:
    """Only for a flow that no other calls, since a caller may run it for each item."""
    fan_outs = [step for step in every_step(flow) if step.each]
    if definition.settings.reuse and not fan_outs:
        message = "reuse: is for fan-outs, and this flow has none, so every step pays"
        hint = "to repeat one run without paying twice, use `foldrun rerun`"
        yield Diagnostic(
            "unused-reuse", definition.settings.by_key["reuse"].key_span, message, hint, "warning"
        )
    written = {step.span: step.options for step in definition.steps if step.options.reuse}
    for outer in (step for group in flow.groups for step in group.steps):
        steps = [s for group in outer.flow.groups for s in group.steps] if is_pipeline(outer) else [outer]
        for step in (step for step in steps if step.span in written):
            if why := _why_it_pays(step, outer):
                span = written[step.span].by_key["reuse"].key_span
                yield Diagnostic(
                    "unused-reuse", span, f"reuse: does nothing, since {why}", "remove it", "warning"
                )


def _why_it_pays(step: Step, outer: Step) -> str | None:
    if isinstance(step, CliStep):
        return "a step on a coding CLI always pays"
    return (
        None if any(inner.each for inner in with_inner_steps(outer)) else "a step with no each: always pays"
    )
