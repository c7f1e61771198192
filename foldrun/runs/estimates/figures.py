"""The sums that an estimate carries: how they are scaled from some items to all, and how they are shown."""

from collections.abc import Iterable, Sequence
from math import inf, sqrt
from statistics import StatisticsError, correlation, fmean, linear_regression, stdev

from msgspec import Struct
from msgspec.structs import astuple

from foldrun.catalog.providers import BATCH_PRICE
from foldrun.diagnostics import Span
from foldrun.journal.records import Estimate, StepEstimate
from foldrun.workspace.plan import AgentStep, BaseStep, Step, tools_of, with_inner_steps

GUESS = 0.25  # the relative error assumed for a cost that is estimated from byte counts


class Figures(Struct, frozen=True):
    """Dollars are at list price."""

    cost: float = 0
    margin: float = 0  # the cost is likely within this much either way; infinite if that is not known
    # Extra cost if a list whose length was assumed to be fixed does grow with the number of items.
    upside: float = 0
    # Cost saved if a list that was assumed to grow does not.
    downside: float = 0
    unpriced: float = 0  # calls whose cost is not known
    calls: float = 0
    batchable: float = 0  # the part of the cost that a batch API could take
    batched: float = 0  # the part of `batchable` from steps that are set to use batches
    answered: float = 0  # the part of the cost that earlier runs have replies for
    reused: float = 0  # the part of `answered` from steps that have `reuse:`
    sent_to: float = 0  # the items for which an outward tool is called
    low_sent_to: float = 0
    high_sent_to: float = 0

    def times(self, factor: float) -> "Figures":
        if not factor:  # an infinite margin times 0 is not a number
            return Figures()
        return Figures(*(value * factor for value in astuple(self)))


def added(figures: Iterable[Figures]) -> Figures:
    return Figures(*map(sum, zip(*map(astuple, figures), strict=True)))


def margin_of_mean(values: Sequence[float], whole: float, *, is_sample: bool) -> float:
    """Half of the 95% interval for the mean of `whole` items. `is_sample` if `values` are among them."""
    count = len(values)
    if not whole or (is_sample and count >= whole):
        return 0
    if count < 2:
        return inf
    free = count - 1
    # Approximates Student's t for a 95% interval, to within 1%.
    student = 1.96 + 2.37 / free + 3.2 / free**2 + 5.2 / free**4
    return student * stdev(values) * sqrt(1 / count + (-1 if is_sample else 1) / whole)


def sent_to_range(items: Sequence[Figures], whole: float, *, is_sample: bool) -> tuple[float, float]:
    """The fewest and the most that are sent to, of `whole` items like these."""
    unseen = max(0, whole - len(items)) if is_sample else whole
    margin = whole * margin_of_mean([item.sent_to for item in items], whole, is_sample=is_sample)
    # The rule of three: an outcome seen in none of n items may still occur in up to 3/n of the others.
    margin = max(margin, 3 * unseen / len(items))
    low = whole * fmean(item.low_sent_to for item in items) - margin
    high = whole * fmean(item.high_sent_to for item in items) + margin
    most = whole * max(1, *(item.high_sent_to for item in items))
    return max(0, low), min(high, most)


def slope_of(sizes: Sequence[int], values: Sequence[float]) -> float | None:
    """How much a value grows for each byte of its item, if size explains most of how the values differ."""
    try:
        is_clear = len(sizes) >= 5 and correlation(sizes, values) > 0.8
    except StatisticsError:  # the sizes or the values are all equal
        return None
    return linear_regression(sizes, values).slope if is_clear else None


def relative_margin(values: Sequence[float], whole: float, *, is_sample: bool) -> float:
    return margin_of_mean(values, whole, is_sample=is_sample) / mean if (mean := fmean(values)) else 0


def sends_for_items(step: BaseStep) -> bool:
    """Whether the step holds a fan-out that has an outward tool."""
    fan_outs = (inner for inner in with_inner_steps(step) if inner.each)
    return any(t.outward for each in fan_outs for inner in with_inner_steps(each) for t in tools_of(inner))


def step_estimate(step: BaseStep, figures: Figures, items: float | None, measured: int) -> StepEstimate:
    return StepEstimate(
        step=step.id,
        items=None if items is None else round(items),
        measured=measured,
        cost_usd=None if figures.unpriced else round(figures.cost, 6),
        sent_to=round(figures.sent_to) if sends_for_items(step) else None,
    )


def total_of(steps: Sequence[StepEstimate], figures: Iterable[Figures], notes: Iterable[str]) -> Estimate:
    total = added(figures)
    sent_to = [step.sent_to for step in steps if step.sent_to is not None]
    estimate = Estimate(calls=round(total.calls), steps=list(steps), notes=list(notes))
    if sent_to:
        estimate.sent_to = sum(sent_to)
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
