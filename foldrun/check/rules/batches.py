"""Rules for a `batch: true` that would save nothing."""

from collections.abc import Iterator

from foldrun.catalog.providers import has_batch_api, preset_name
from foldrun.diagnostics import Diagnostic
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import AgentStep, Flow, declared_steps, wants_batch, with_inner_steps
from foldrun.workspace.resolving.routes import ModelRouter


def of_flow(
    definition: Definition, flow: Flow, router: ModelRouter | None, *, is_called: bool
) -> Iterator[Diagnostic]:
    """`router` is None if the command line names the provider. A called flow may be part of a fan-out."""
    steps = {step.span: step for step in declared_steps(flow)}
    places = [(definition.settings, definition.steps), *((step.options, [step]) for step in definition.steps)]
    for settings, written in places:
        if not settings.batch:
            continue
        span = settings.by_key["batch"].key_span
        inner = [
            each for step in written if step.span in steps for each in with_inner_steps(steps[step.span])
        ]
        batched = [step for step in inner if isinstance(step, AgentStep) and wants_batch(step)]
        fans_out = any(step.options.each for step in written) or any(step.each for step in inner)
        if inner and not (batched and (is_called or fans_out or any(step.fold for step in batched))):
            message = "batch: applies to a fan-out's calls to a model API, and there are none here"
            yield Diagnostic(
                "nothing-to-batch", span, message, "put it on a step with each: or fold:", "warning"
            )
        choices = (router.routes(step.model) for step in batched) if router else ()
        lacking = (routes[0] for routes in choices if routes and not has_batch_api(routes[0].settings))
        if route := next(lacking, None):
            message = (
                f"{preset_name(route.settings)} has no batch API, so the calls go directly at full price"
            )
            yield Diagnostic(
                "no-batch-api", span, message, "remove batch:, or use anthropic or openai", "warning"
            )
