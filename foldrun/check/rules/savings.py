"""Rules for a `batch:` or a `reuse:` that would save nothing."""

from collections.abc import Iterator

from foldrun.catalog.providers import has_batch_api, preset_name
from foldrun.diagnostics import Diagnostic
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import (
    AgentStep,
    CliStep,
    Flow,
    Step,
    declared_steps,
    every_step,
    is_pipeline,
    wants_batch,
    with_inner_steps,
)
from foldrun.workspace.resolving.routes import ModelRouter


def unused_batch(
    definition: Definition, flow: Flow, router: ModelRouter | None, *, is_called: bool
) -> Iterator[Diagnostic]:
    """`router` is None if the command line names the provider. A called flow may be part of a fan-out."""
    steps = {step.span: step for step in declared_steps(flow)}
    places = [(definition.settings, definition.steps), *((step.options, [step]) for step in definition.steps)]
    for settings, written in places:
        if not settings.batch:
            continue
        span = settings.by_key["batch"].key_span
        resolved = [steps[step.span] for step in written if step.span in steps]
        inner = [each for step in resolved for each in with_inner_steps(step)]
        batched = [step for step in inner if isinstance(step, AgentStep) and wants_batch(step)]
        fans_out = any(step.options.each for step in written) or any(step.each for step in inner)
        if inner and not (batched and (is_called or fans_out or any(step.fold for step in batched))):
            message = "batch: applies to a fan-out's calls to a model API, and there are none here"
            hint = "put it on a step with each: or fold:"
            yield Diagnostic("nothing-to-batch", span, message, hint, "warning")
        providers = [router.routes(step.model)[0].settings for step in batched] if router else []
        if lacking := next((provider for provider in providers if not has_batch_api(provider)), None):
            message = f"{preset_name(lacking)} has no batch API, so the calls go directly at full price"
            hint = "remove batch:, or use anthropic or openai"
            yield Diagnostic("no-batch-api", span, message, hint, "warning")


def unused_reuse(definition: Definition, flow: Flow) -> Iterator[Diagnostic]:
    """Only for a flow that no other calls, since a caller may run it for each item."""
    if definition.settings.reuse and not any(step.each for step in every_step(flow)):
        span = definition.settings.by_key["reuse"].key_span
        message = "reuse: is for fan-outs, and this flow has none, so every step pays"
        hint = "to repeat one run without paying twice, use `foldrun rerun`"
        yield Diagnostic("unused-reuse", span, message, hint, "warning")
    spans = {
        step.span: step.options.by_key["reuse"].key_span for step in definition.steps if step.options.reuse
    }
    for outer in flow.steps:
        steps = outer.flow.steps if is_pipeline(outer) else [outer]
        for step in steps:
            if step.span in spans and (why := _why_it_pays(step, outer)):
                message = f"reuse: does nothing, since {why}"
                yield Diagnostic("unused-reuse", spans[step.span], message, "remove it", "warning")


def _why_it_pays(step: Step, outer: Step) -> str | None:
    if isinstance(step, CliStep):
        return "a step on a coding CLI always pays"
    if not any(inner.each for inner in with_inner_steps(outer)):
        return "a step with no each: always pays"
    return None
