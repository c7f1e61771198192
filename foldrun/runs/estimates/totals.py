"""Adds the steps' figures up into the estimate that people see."""

from collections.abc import Iterable, Sequence
from math import inf

from foldrun.catalog.providers import BATCH_PRICE
from foldrun.diagnostics import Span
from foldrun.journal.records import Estimate, StepEstimate
from foldrun.runs.estimates.figures import Figures, added
from foldrun.workspace.plan import AgentStep, BaseStep, Step, tools_of, with_inner_steps


def can_send(step: BaseStep) -> bool:
    """Whether a fan-out in it has an outward tool."""
    fan_outs = (inner for inner in with_inner_steps(step) if inner.each)
    return any(t.outward for each in fan_outs for inner in with_inner_steps(each) for t in tools_of(inner))


def step_estimate(step: BaseStep, figures: Figures, items: float | None, measured: int) -> StepEstimate:
    return StepEstimate(
        step=step.id,
        items=None if items is None else round(items),
        measured=measured,
        cost_usd=None if figures.unpriced else round(figures.cost, 6),
        sent_to=round(figures.sent_to) if can_send(step) else None,
    )


def total_of(steps: Sequence[StepEstimate], figures: Iterable[Figures], notes: Iterable[str]) -> Estimate:
    total = added([Figures(), *figures])
    sent_to = [step.sent_to for step in steps if step.sent_to is not None]
    estimate = Estimate(
        calls=round(total.calls), sent_to=sum(sent_to) if sent_to else None, steps=list(steps)
    )
    estimate.notes = list(notes)
    if sent_to:
        estimate.low_sent_to, estimate.high_sent_to = round(total.low_sent_to), round(total.high_sent_to)
    if total.unpriced:
        estimate.notes.append("some calls have no known price; add it to the provider's `prices:`")
        return estimate
    estimate.cost_usd = round(total.cost, 6)
    if total.margin < inf:
        estimate.low_usd = round(max(0, total.cost - total.margin - total.downside), 6)
        estimate.high_usd = round(total.cost + total.margin + total.upside, 6)
    else:
        estimate.notes.append(
            "only one item of a fan-out was measured, which cannot show how much they differ"
        )
    # A reply that is reused is not also batched.
    batch_saves = (1 - BATCH_PRICE) * max(0, total.batchable - total.reused)
    batch_saved = batch_saves * total.batched / total.batchable if total.batchable else 0
    estimate.reuse_saves_usd, estimate.batch_saves_usd = round(total.answered, 6), round(batch_saves, 6)
    estimate.net_usd = round(total.cost - total.reused - batch_saved, 6)
    return estimate


def not_counted(outer: Iterable[Step], seen: set[Span], where: str) -> list[str]:
    """A note on the agents that nothing is known of."""
    steps = (inner for step in outer for inner in with_inner_steps(step))
    names = dict.fromkeys(
        step.name for step in steps if isinstance(step, AgentStep) and step.span not in seen
    )
    return [f"not counted, since they did not run in {where}: {', '.join(names)}"] if names else []
