"""What each step of a flow would cost on today's items, going by the flow's latest runs."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from foldrun.diagnostics import Span, UserError
from foldrun.journal.keys import StepKey
from foldrun.journal.store import Journal
from foldrun.runs.estimates.figures import Figures, added
from foldrun.runs.estimates.items_now import ItemsNow, mark_of_file
from foldrun.runs.estimates.measure import Measured, Node
from foldrun.runs.estimates.projection import ProjectedPart, Projector
from foldrun.runs.estimates.rates import Rates
from foldrun.workspace.plan import AgentStep, CliStep, Plan, Step, every_step, with_inner_steps
from foldrun.workspace.resolving import load_plan

MOST_RUNS = 5
# Runs that made no model call and had no items are left out, since they say nothing about an item's cost.
_RUNS = (
    "SELECT n, id, started_at, status FROM runs WHERE flow = ? AND listed = 1 AND status != 'running' "
    "AND (input > 0 OR cost > 0 OR EXISTS (SELECT 1 FROM steps WHERE run = n AND fan_out IS NOT NULL)) "
    "ORDER BY n DESC"
)
# Skipped items count only if they had begun. One that was skipped before that has an empty state and no
# reply.
_ITEMS_DONE = (
    "SELECT key FROM steps WHERE run = ? AND fan_out = ? "
    "AND (status = 'completed' OR (status = 'skipped' AND state != '{}'))"
)


class EarlierRun(Struct, frozen=True):
    number: int
    id: str
    started_at: float
    is_test: bool
    measured: Measured
    steps: set[str]  # the ids of its flow's steps; empty unless the run completed
    edited: dict[Span, int]  # the steps whose prompt has changed since, and by how many bytes it has grown

    def is_like(self, step: Step) -> bool:
        """Whether the step's prompts were then as they are now."""
        return not any(inner.span in self.edited for inner in with_inner_steps(step))


class StepCost(Struct, frozen=True):
    figures: Figures
    items: float | None
    measured: int


class EarlierCosts:
    def __init__(self, journal: Journal, plan: Plan, rates: Rates, now: Mapping[Span, ItemsNow]) -> None:
        self._journal, self._plan, self._rates, self._now = journal, plan, rates, dict(now)
        self.runs = self._latest()
        self.notes: dict[str, None] = {}
        self.seen: set[Span] = set()
        self._find_answered()
        self._parts = [self._project(run) for run in self.runs]

    def of_step(self, step: Step) -> StepCost | None:
        """None if no run tells. Runs in which the step was as it is now are preferred."""
        found = [
            (run, parts.get(step.id))
            for run, parts in zip(self.runs, self._parts, strict=True)
            if step.id in parts or self._was_skipped(step, run)
        ]
        if not any(part for _, part in found):
            return StepCost(Figures(), None, 0) if found else None
        parts = [part for run, part in found if run.is_like(step)]
        if not any(parts):
            parts = [part for _, part in found]
            note = f"{step.name} has been edited since those runs, and is taken to reply as it did"
            self.notes[note] = None
        return _combined(parts, by_items=step.span in self._now)

    def _was_skipped(self, step: Step, run: EarlierRun) -> bool:
        """Whether that run passed the step over, for a reason that may hold in the next run too."""
        node = run.measured.top.steps.get(step.id) or Node()
        if step.id not in run.steps or node.calls or node.items:
            return False
        before = (s for group in self._plan.flow.groups if group.number < step.group for s in group.steps)
        may_end = any(s.stop_if or (s.skip_if and not s.each) for s in before)
        may_be_empty = step.each and step.span not in self._now
        return bool(step.case or step.otherwise or step.when or may_end or may_be_empty)

    def _latest(self) -> list[EarlierRun]:
        """If none of the latest has completed, the last one that did is added."""
        journal, plan = self._journal, self._plan
        runs: list[EarlierRun] = []
        for number, run_id, started_at, status in journal.db.rows(_RUNS, plan.flow.name):
            if len(runs) >= MOST_RUNS and any(run.steps for run in runs):
                break
            if len(runs) >= MOST_RUNS and status != "completed":
                continue
            spec, sources = journal.spec(run_id), journal.sources(run_id)
            if spec.target != plan.target or spec.replay:
                continue
            with suppress(UserError):  # skip a run whose stored files this version of foldrun rejects
                then = plan
                if sources != plan.sources:
                    then, _ = load_plan(plan.root, spec.target, sources=sources)
                steps = {step.id for step in spec.outline if status == "completed"}
                measured = Measured(journal.db, number, only_finished=status != "completed")
                runs.append(
                    EarlierRun(number, run_id, started_at, spec.test, measured, steps, _edited(then, plan))
                )
        return runs

    def _project(self, run: EarlierRun) -> dict[str, ProjectedPart]:
        projector = Projector(run.measured, self._rates, self._now, run.edited)
        parts = {step.id: part for group in projector.steps(self._plan.flow) for step, part in group}
        self.notes |= projector.notes
        self.seen |= projector.seen
        return parts

    def _find_answered(self) -> None:
        """Notes what share of today's rows or files real runs already have replies for.

        It stops after the first group with an agent, whose reply may change every later request.
        """
        for group in self._plan.flow.groups:
            for step in group.steps:
                if (now := self._now.get(step.span)) and now.count and step.each and not step.each.new:
                    # Prefer runs with the step's current prompts, as `of_step` does. Failing that, use older
                    # runs: their replies still serve the steps before the edited one.
                    ran = [run for run in self.runs if run.measured.top.steps.get(step.id, Node()).items]
                    runs = [run for run in ran if run.is_like(step)] or ran
                    answered = {mark for run in runs for mark in self._answered(run, step)}
                    share = sum(mark in answered for mark in now.marks) / now.count
                    self._now[step.span] = replace(now, answered=share)
            if any(isinstance(inner, AgentStep) for step in group.steps for inner in with_inner_steps(step)):
                return

    def _answered(self, run: EarlierRun, step: Step) -> Iterator[bytes]:
        agents = [inner for inner in with_inner_steps(step) if isinstance(inner, AgentStep)]
        node = run.measured.top.steps.get(step.id)
        oldest = min((agent.reuse or inf for agent in agents), default=inf)
        if run.is_test or time.time() - run.started_at > oldest:
            return
        if not (node and node.listing) or not all(self._is_same(step, n) for n in node.items.values()):
            return
        done = {key for (key,) in self._journal.db.rows(_ITEMS_DONE, run.number, step.id)}
        outer = StepKey(step.id)
        marks = [mark_of_file(file.path, file.size) for file in node.listing.files] or node.listing.values
        yield from (bytes(mark) for index, mark in enumerate(marks, 1) if outer.for_item(index) in done)

    def _is_same(self, step: Step, node: Node) -> bool:
        """Whether the models that answered are today's, and their replies of a kind that is reused."""
        for call in node.calls:
            today = self._rates.model_of(step, call)
            if (today and today.model != call.model) or (call.usage and call.usage.searches):
                return False
        return not isinstance(step, CliStep) and all(self._is_same(*each) for each in node.nested(step))


def _edited(then: Plan, now: Plan) -> dict[Span, int]:
    def prompts(plan: Plan) -> Iterator[tuple[AgentStep, str]]:
        for step in every_step(plan.flow):
            if isinstance(step, AgentStep):
                grants = step.agent.grants
                tools = [*grants.builtin, *(tool.name for tool in grants.declared)]
                yield step, f"{step.agent.body} {step.instruction} {step.schema} {tools} {step.model.effort}"

    before: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for step, text in prompts(then):
        # A list, because a fold's partial step has the same id as the fold step.
        before[step.span.path, step.id].append(text)
    edited: dict[Span, int] = {}
    for step, text in prompts(now):
        if text not in (old := before[step.span.path, step.id]):
            edited.setdefault(step.span, len(text.encode()) - len(old[0].encode()) if old else 0)
    return edited


def _combined(parts: Sequence[ProjectedPart | None], *, by_items: bool) -> StepCost:
    """The mean of several runs, in which None is one that skipped the step. Its margin spans them all."""
    ran = [part for part in parts if part]
    weights = [part.measured if by_items else 1 for part in ran]
    shares = [weight / sum(weights) * len(ran) / len(parts) for weight in weights]
    each = [part.total for part in ran]
    mean = added(figures.times(share) for figures, share in zip(each, shares, strict=True))
    # Use the smallest margin, so that one small sample's uncertainty does not widen an estimate that larger
    # runs support.
    margin = min(figures.margin for figures in each)
    costs = [
        figures.cost for figures, weight in zip(each, weights, strict=True) if 4 * weight >= max(weights)
    ]
    if None in parts:
        costs.append(0)
    spread = max(abs(cost - mean.cost) for cost in costs)
    counts = [part.items for part in ran if part.items is not None]
    return StepCost(
        replace(mean, margin=max(spread, margin)),
        sum(counts) / len(counts) if counts else None,
        sum(part.measured for part in ran),
    )
