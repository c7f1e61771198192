"""What a flow's first prompts come to, which is all that is known of its cost before it has run."""

from collections.abc import Iterator, Mapping, Sequence

from foldrun.diagnostics import Span
from foldrun.messages import Usage
from foldrun.runs.estimates.items_now import ItemsNow
from foldrun.runs.estimates.measure import USUAL_TOKENS_A_BYTE
from foldrun.runs.estimates.rates import Rates
from foldrun.workspace.plan import AgentStep, FlowStep, Step

MOST_CALLS = 10_000  # of nested flows, whose number can multiply at every level


def first_prompts(
    steps: Sequence[Step], rates: Rates, now: Mapping[Span, ItemsNow]
) -> tuple[int, float | None]:
    """Their tokens, and their dollars if every price is known."""
    tokens, dollars, is_priced = 0, 0.0, True
    for step, count, size in _sure_to_run(steps, now, 1, 0, iter(range(MOST_CALLS, 0, -1))):
        size += len(f"{step.agent.body}{step.instruction}{step.schema or ''}".encode())
        tokens += count * (each := round(size * USUAL_TOKENS_A_BYTE))
        if tariff := (model := rates.model_of(step)) and rates.pricing.tariff(model):
            dollars += count * tariff.cost(Usage(each))
        is_priced &= bool(tariff)
    return tokens, round(dollars, 6) if is_priced else None


def _sure_to_run(
    steps: Sequence[Step],
    now: Mapping[Span, ItemsNow],
    times: int,
    item_size: float,
    calls_left: Iterator[int],
) -> Iterator[tuple[AgentStep, int, float]]:
    """Each agent's step, how often it runs, and the mean size of its item."""
    last = min((step.group for step in steps if step.skip_if or step.stop_if), default=None)
    for step in steps:
        count, size = times, item_size
        if step.case or step.otherwise or step.when or (last is not None and step.group > last):
            continue
        if step.each:
            if not ((items := now.get(step.span)) and items.count):
                continue
            count, size = times * items.count, items.size / items.count * (step.each.over == "rows")
        if isinstance(step, AgentStep):
            yield step, count, size
        elif isinstance(step, FlowStep) and next(calls_left, 0):
            inner = [each for group in step.flow.groups for each in group.steps]
            yield from _sure_to_run(inner, now, count, size, calls_left)
