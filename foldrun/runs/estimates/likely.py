"""`foldrun plan`'s summary, with the items that are there now and what a run of them is likely to cost."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing

from msgspec import Struct
from msgspec.structs import asdict, replace

from foldrun.analysis.costs import Pricing
from foldrun.analysis.outline import in_running_order
from foldrun.analysis.summary import PlanSummary, summarize_plan
from foldrun.diagnostics import Span, UserError
from foldrun.journal.read_only import ReadOnlyJournal
from foldrun.journal.records import Estimate, StepEstimate
from foldrun.journal.store import postgres_url
from foldrun.runs.estimates.first_prompts import first_prompts
from foldrun.runs.estimates.items_now import ItemsNow, items_now
from foldrun.runs.estimates.rates import Rates
from foldrun.runs.estimates.totals import can_send, not_counted, step_estimate, total_of
from foldrun.runs.preflight import providers_foreseen
from foldrun.workspace.plan import AgentStep, Plan, Step, every_step, with_inner_steps


class ItemCount(Struct, frozen=True):
    step: str
    source: str
    count: int  # after `new` and `max:`
    certain: bool  # no step can change them before they are read, so the bounds count them


class Likely(Estimate, kw_only=True):
    runs: tuple[str, ...] = ()  # those that it comes from, newest first
    # The first prompt of each step that is sure to run, without hand-offs, tools or files:
    prompt_tokens: int = 0
    prompts_usd: float | None = None
    sends: bool = False  # it has a fan-out with an outward tool
    sent_to_at_most: int | None = None


class PlanReport(PlanSummary, frozen=True, kw_only=True):
    items: list[ItemCount]
    likely: Likely


def report_plan(plan: Plan, profile: str | None, provider: str | None) -> PlanReport:
    providers, by_key = providers_foreseen(plan, provider, profile)
    with ExitStack() as stack:
        journal, notes = _journal_of(plan, stack)
        now = items_now(plan, journal if journal and journal.has_table("seen") else None)
        likely = _likely(plan, journal, Rates(Pricing(plan, profile, provider, by_key)), now)
    likely.notes += notes
    certain = {span: items.count for span, items in now.items() if items.is_certain}
    summary = replace(summarize_plan(plan, profile, provider, by_key, certain), providers=providers)
    counts = {
        step.span: ItemCount(
            step.id, "new " * step.each.new + step.each.source, items.count, items.is_certain
        )
        for step in reversed(list(every_step(plan.flow)))
        if step.each and (items := now.get(step.span))
    }
    return PlanReport(**asdict(summary), items=[counts[span] for span in now], likely=likely)


def _journal_of(plan: Plan, stack: ExitStack) -> tuple[ReadOnlyJournal | None, list[str]]:
    try:
        if postgres_url():
            raise UserError("they are in PostgreSQL, and `plan` opens no connection")
        if not (plan.root / ".foldrun/journal.db").exists():
            return None, []
        return stack.enter_context(closing(ReadOnlyJournal(plan.root))), []
    except UserError as error:
        return None, [f"earlier runs were not read, so every item counts as new: {error.message}"]


def _likely(
    plan: Plan, journal: ReadOnlyJournal | None, rates: Rates, now: Mapping[Span, ItemsNow]
) -> Likely:
    # With nothing new yet, an earlier step is there to fetch more, and earlier runs tell how many.
    now_known = {span: items for span, items in now.items() if items.is_certain or items.count}
    steps = list(_reached(plan, now_known))
    earlier = None
    if journal:
        from foldrun.runs.estimates.earlier_runs import EarlierCosts

        earlier = EarlierCosts(journal, plan, rates, now_known)
    costs = [(step, earlier.of_step(step) if earlier else None) for step in steps]
    figures = [cost.figures for _, cost in costs if cost]
    estimates = [
        step_estimate(step, cost.figures, cost.items, cost.measured)
        if cost
        else _unmeasured(step, now_known.get(step.span))
        for step, cost in costs
    ]
    # A total that left a whole step out would be taken for the run's.
    unknown = [estimate.step for estimate in estimates if not estimate.measured and estimate.cost_usd is None]
    if earlier and earlier.runs and unknown:
        likely = Likely(steps=estimates, notes=[f"no earlier run has finished {', '.join(unknown)}"])
    elif earlier and earlier.runs:
        notes = [*earlier.notes, *not_counted(steps, earlier.seen, "those runs")]
        likely = Likely(
            **asdict(total_of(estimates, figures, notes)), runs=tuple(run.id for run in earlier.runs)
        )
    else:
        likely = Likely(steps=estimates)
    likely.prompt_tokens, likely.prompts_usd = first_prompts(steps, rates, now_known)
    senders = [_most_sent_to(step, now) for step in steps if can_send(step)]
    likely.sends = bool(senders)
    likely.sent_to_at_most = sum(filter(None, senders)) if senders and None not in senders else None
    return likely


def _reached(plan: Plan, now: Mapping[Span, ItemsNow]) -> Iterator[Step]:
    """With nothing new, a run goes no further, but for its `always:` steps."""
    has_ended = False
    for group in in_running_order(plan.flow):
        yield from (step for step in group.steps if step.always or not has_ended)
        has_ended |= all(
            step.each and step.each.new and step.span in now and not now[step.span].count
            for step in group.steps
        )


def _unmeasured(step: Step, items: ItemsNow | None) -> StepEstimate:
    count = items.count if items else None
    may_pay = count != 0 and any(isinstance(s, AgentStep) or s.judge for s in with_inner_steps(step))
    return StepEstimate(step=step.id, items=count, measured=0, cost_usd=None if may_pay else 0, sent_to=None)


def _most_sent_to(step: Step, now: Mapping[Span, ItemsNow]) -> int | None:
    """None unless the step's own items are those that are sent to, and their number has a bound."""
    if not step.each or any(inner.each and inner.span != step.span for inner in with_inner_steps(step)):
        return None
    return items.count if (items := now.get(step.span)) and items.is_certain else step.each.max
