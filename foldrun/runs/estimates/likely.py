"""`foldrun plan`'s summary, with the items that are there now and what a run of them is likely to cost."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

from msgspec import Struct
from msgspec.structs import asdict, replace

from foldrun.analysis.outline import in_running_order
from foldrun.analysis.summary import PlanSummary, summarize_plan
from foldrun.diagnostics import Span, UserError
from foldrun.journal.read_only import ReadOnlyJournal
from foldrun.journal.records import Estimate, StepEstimate
from foldrun.journal.store import postgres_url
from foldrun.messages import Usage
from foldrun.runs.estimates.figures import not_counted, sends_for_items, step_estimate, total_of
from foldrun.runs.estimates.items_now import ItemsNow, items_now
from foldrun.runs.estimates.measure import USUAL_TOKENS_A_BYTE
from foldrun.runs.estimates.rates import Rates
from foldrun.runs.preflight import providers_foreseen
from foldrun.workspace.plan import AgentStep, FlowStep, Plan, Step, every_step, with_inner_steps

MOST_NESTED_FLOWS = 10_000  # the most nested flows examined; their number can multiply at every level


class ItemCount(Struct, frozen=True):
    step: str
    source: str
    count: int  # after `new` and `max:`
    certain: bool  # no step can change the items before they are read, so the plan's bounds use `count`


class Likely(Estimate, kw_only=True):
    runs: tuple[str, ...] = ()  # the earlier runs that the estimate is based on, newest first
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
        likely = _likely(plan, journal, Rates(plan, profile, provider, by_key), now)
    likely.notes += notes
    certain = {span: items.count for span, items in now.items() if items.is_certain}
    summary = replace(summarize_plan(plan, profile, provider, by_key, certain), providers=providers)
    counts: dict[Span, ItemCount] = {}
    for step in every_step(plan.flow):
        if step.each and (items := now.get(step.span)):
            source = f"new {step.each.source}" if step.each.new else step.each.source
            counts.setdefault(step.span, ItemCount(step.id, source, items.count, items.is_certain))
    return PlanReport(**asdict(summary), items=list(counts.values()), likely=likely)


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
    # An empty table that an earlier step may fill is left out here, so its size is estimated from earlier
    # runs.
    now_known = {span: items for span, items in now.items() if items.is_certain or items.count}
    steps = list(_reached(plan, now_known))
    earlier = None
    if journal:
        from foldrun.runs.estimates.earlier_runs import EarlierCosts

        earlier = EarlierCosts(journal, plan, rates, now_known)
    costs = [(step, earlier.of_step(step) if earlier else None) for step in steps]
    estimates = [
        step_estimate(step, cost.figures, cost.items, cost.measured)
        if cost
        else _unmeasured(step, now_known.get(step.span))
        for step, cost in costs
    ]
    # No total is given if some step has no estimate, since it would be mistaken for the whole run's cost.
    unknown = [estimate.step for estimate in estimates if not estimate.measured and estimate.cost_usd is None]
    if not (earlier and earlier.runs):
        likely = Likely(steps=estimates)
    elif unknown:
        likely = Likely(steps=estimates, notes=[f"no earlier run has finished {', '.join(unknown)}"])
    else:
        notes = [*earlier.notes, *not_counted(steps, earlier.seen, "those runs")]
        total = total_of(estimates, (cost.figures for _, cost in costs if cost), notes)
        likely = Likely(**asdict(total), runs=tuple(run.id for run in earlier.runs))
    likely.prompt_tokens, likely.prompts_usd = _first_prompts(steps, rates, now_known)
    senders = [_most_sent_to(step, now) for step in steps if sends_for_items(step)]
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


def _first_prompts(
    steps: Sequence[Step], rates: Rates, now: Mapping[Span, ItemsNow]
) -> tuple[int, float | None]:
    """The tokens of each agent's first prompt, and their dollars if every price is known."""
    tokens, dollars, is_priced = 0, 0.0, True
    for step, count, item_size in _sure_to_run(steps, now, 1, 0, iter(range(MOST_NESTED_FLOWS, 0, -1))):
        size = item_size + len(f"{step.agent.body}{step.instruction}{step.schema or ''}".encode())
        each = round(size * USUAL_TOKENS_A_BYTE)
        tokens += count * each
        model = rates.model_of(step)
        if tariff := model and rates.tariff(model):
            dollars += count * tariff.cost(Usage(each))
        else:
            is_priced = False
    return tokens, round(dollars, 6) if is_priced else None


def _sure_to_run(
    steps: Sequence[Step],
    now: Mapping[Span, ItemsNow],
    times: int,
    item_size: float,
    flows_left: Iterator[int],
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
            count = times * items.count
            size = items.size / items.count if step.each.over == "rows" else 0
        if isinstance(step, AgentStep):
            yield step, count, size
        elif isinstance(step, FlowStep) and next(flows_left, 0):
            inner = step.flow.steps
            yield from _sure_to_run(inner, now, count, size, flows_left)
