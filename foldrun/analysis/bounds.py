"""The most attempts, model calls and dollars that a run can take, and the fewest attempts.

Both bounds follow the walker's control flow, so tests/analysis/test_bounds_hold.py runs random flows
through the engine and compares.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from math import ceil, inf
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from foldrun.analysis.costs import Pricing
from foldrun.diagnostics import Span
from foldrun.workspace import plan
from foldrun.workspace.plan import (
    AgentStep,
    CliStep,
    Flow,
    FlowStep,
    Group,
    Marker,
    ModelChoice,
    Step,
    is_pipeline,
)
from foldrun.workspace.resolving.runner_calls import runner_of

T = TypeVar("T")


def _branches(steps: Sequence[tuple[Step, T]]) -> list[list[T]]:
    """The values of each set of a group's steps that can run together.

    One `case:` step runs, or else every `else:` step does. The other steps run either way.
    """
    either_way = [value for step, value in steps if not (step.case or step.otherwise)]
    otherwise = [value for step, value in steps if step.otherwise]
    return [[*either_way, *otherwise], *([*either_way, value] for step, value in steps if step.case)]


def _may_not_run(step: Step) -> bool:
    """Even on its branch, a step's `when:` may not match, and a fan-out may have no items."""
    return bool(step.when or step.each)


class Ceiling(Struct, frozen=True):
    """Each figure is an upper bound by itself, and is infinite where nothing limits it."""

    attempts: float = 0
    calls: float = 0
    dollars: float = 0
    # The cost in dollars of the model calls that can be under way at once. A run can exceed its budget by
    # this much.
    in_flight: float = 0

    def then(self, other: "Ceiling") -> "Ceiling":
        return replace(self.beside(other), in_flight=max(self.in_flight, other.in_flight))

    def beside(self, other: "Ceiling") -> "Ceiling":
        return Ceiling(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def either(self, other: "Ceiling") -> "Ceiling":
        return Ceiling(*map(max, astuple(self), astuple(other)))

    def since(self, earlier: "Ceiling") -> "Ceiling":
        pairs = zip(astuple(self), astuple(earlier), strict=True)
        return Ceiling(*(a if a == inf else a - b for a, b in pairs))

    def times(self, count: float, at_once: float = 1) -> "Ceiling":
        counts = (count, count, count, min(count, at_once))
        return Ceiling(*(float(a) * n if a and n else 0 for a, n in zip(astuple(self), counts, strict=True)))

    def within(self, budget: float | None) -> "Ceiling":
        return self if budget is None else replace(self, dollars=min(self.dollars, budget + self.in_flight))


def _worst(choices: Iterable[Ceiling]) -> Ceiling:
    return reduce(Ceiling.either, choices, Ceiling())


def _worst_branch(costs: Sequence[tuple[Step, Ceiling]]) -> Ceiling:
    return _worst(reduce(Ceiling.beside, branch, Ceiling()) for branch in _branches(costs))


class MissingLimit(Struct, frozen=True, order=True):
    span: Span
    step: str
    key: str  # the option that the step lacks
    bounds_attempts: bool = False  # the missing option would limit attempts, and not only dollars
    folds: bool = False


class _Around(Struct, frozen=True):
    """What a step's cost depends on, besides its own options."""

    handed: float = 1  # the most replies from earlier steps that the step can receive
    sought: tuple[Marker, ...] = ()  # the markers that later steps look for in its reply


class UpperBound:
    """Works out a flow's ceiling, and collects the missing limits and prices that make it infinite."""

    def __init__(
        self, pricing: Pricing, has_tools: Callable[[AgentStep], bool], counts: Mapping[Span, int]
    ) -> None:
        """`counts` has the number of items of each fan-out for which that is known."""
        self._pricing, self._has_tools, self._counts = pricing, has_tools, counts
        # Each flow is worked out once, since many steps may call the same one.
        self._flows: dict[tuple[object, ...], tuple[Ceiling, set[MissingLimit]]] = {}
        self.missing_limits: set[MissingLimit] = set()
        self.unpriced: dict[str, None] = {}

    def of_flow(self, flow: Flow) -> Ceiling:
        return self._of_flow(flow, _Around())

    def _of_flow(self, flow: Flow, around: _Around) -> Ceiling:
        of_caller = self.missing_limits
        if (key := (id(flow), bool(around.sought), around.handed)) not in self._flows:
            self.missing_limits = set()
            most = self._of_groups(plan.groups_with(flow, always=False), around).within(flow.budget)
            # The flow's budget makes up for a missing limit that would only have bounded dollars.
            capped = flow.budget is not None and most.dollars < inf
            self.missing_limits = {m for m in self.missing_limits if m.bounds_attempts or not capped}
            # The steps with `always:` run even once the budget is spent.
            most = most.then(self._of_groups(plan.groups_with(flow, always=True), around))
            self._flows[key] = most, self.missing_limits
        most, missing = self._flows[key]
        self.missing_limits = of_caller | missing
        return most

    def _of_groups(self, groups: Sequence[Group], around: _Around) -> Ceiling:
        total = Ceiling()
        before: dict[int, Ceiling] = {}  # the total on reaching each group
        previous: Ceiling | None = None  # the cost that a loop adds by repeating the previous group that ran
        handed = around.handed
        for group, sought in zip(groups, plan.markers_sought(groups, around.sought), strict=True):
            before[group.number] = total
            cost = self._of_group(group, _Around(handed, sought), previous, before)
            handed = max(handed, sum(map(self._most_replies, group.steps)))
            total = total.then(cost)
            # If this group is skipped, a later loop goes back to the group before it, so the dearer of the
            # two counts. If this group has a loop of its own, it may have run once before it was skipped, so
            # both count.
            may_be_skipped = any(map(all, _branches([(step, _may_not_run(step)) for step in group.steps])))
            if previous is None or not may_be_skipped:
                previous = cost
            elif any(step.loop for step in group.steps):
                previous = previous.then(cost)
            else:
                previous = previous.either(cost)
        return total

    def _of_group(
        self, group: Group, around: _Around, previous: Ceiling | None, before: dict[int, Ceiling]
    ) -> Ceiling:
        """From reaching a group to leaving it, with all that its loops repeat."""
        costs = [(step, self._of_step(step, around)) for step in group.steps]
        total = _worst_branch([(step, cost.then(self._of_delegates(step, around))) for step, cost in costs])
        whole_group, rounds = _worst_branch(costs), 0
        for repeats in sorted({step.loop.repeats for step in group.steps if step.loop}):
            looping = [(step, cost) for step, cost in costs if step.loop and step.loop.repeats >= repeats]
            one_round = _worst_branch(looping)  # a step that loops on itself repeats without its siblings
            for back_to in {step.loop.back_to for step, _ in looping if step.loop} - {group.number}:
                back = previous if back_to is None else before[group.number].since(before[back_to])
                if back is not None:
                    one_round = one_round.either(whole_group.then(back))
            total, rounds = total.then(one_round.times(repeats - rounds)), repeats
        return total

    def _most_items(self, step: Step) -> float:
        return self._counts.get(step.span, step.each.max or inf) if step.each else 1

    def _most_replies(self, step: Step) -> float:
        """The replies that the step leaves for later ones: its own, or those of its delegates."""
        picks = plan.MOST_PICKS if isinstance(step, AgentStep) and step.delegates else 1
        return picks * self._most_items(step)

    def _of_delegates(self, step: Step, around: _Around) -> Ceiling:
        delegates = step.delegates if isinstance(step, AgentStep) else ()
        one_pick = _worst(self._of_instance(delegate, around) for delegate in delegates)
        return one_pick.times(plan.MOST_PICKS, inf).times(self._most_items(step), inf)

    def _of_step(self, step: Step, around: _Around) -> Ceiling:
        instance = self._of_instance(step, around)
        if isinstance(step, AgentStep) and step.fold:
            return self._of_parts(step, step.fold, around.handed).then(instance)
        if step.each is None:
            return instance
        if self._most_items(step) == inf and instance.calls:
            self.missing_limits.add(MissingLimit(step.span, step.name, "max", instance.attempts > 0))
        return instance.times(self._most_items(step), self._width(step, step.each.parallel))

    def _width(self, step: Step, parallel: int | None) -> int:
        if is_pipeline(step):
            return sum(self._width(inner, inner.at_once) for inner in plan.declared_steps(step.flow))
        concurrency = self._pricing.concurrency(step.model) if isinstance(step, AgentStep) else None
        return parallel or concurrency or plan.DEFAULT_WIDTH

    def _of_parts(self, step: AgentStep, fold: plan.Fold, replies: float) -> Ceiling:
        """The calls of a fold before its last. Under `fold: true` the replies' lengths decide how many."""
        if fold.size is None or replies == inf:
            key = "max" if fold.size else "fold"
            self.missing_limits.add(MissingLimit(step.span, step.name, key, True, folds=True))
            parts = inf
        else:
            parts = 0
            while replies > fold.size:
                replies = ceil(replies / fold.size)
                parts += replies
        return self._of_instance(fold.part, _Around()).times(parts, self._width(step, None))

    def _of_instance(self, step: Step, around: _Around) -> Ceiling:
        """A plain step, or one item of a fan-out, with its retries and its `on-fail` agent."""
        own = tuple(marker for marker in plan.own_markers(step) if marker.option != "until")
        attempt = Ceiling()
        if isinstance(step, AgentStep):
            attempt = self._of_conversation(step, gives_markers=bool(around.sought or own))
        elif isinstance(step, FlowStep):
            attempt = self._of_flow(step.flow, replace(around, sought=around.sought + own))
        if step.judge:
            judged = sum(check.kind == "judge" for check in step.verify)
            attempt = attempt.then(self._of_call(step.judge).times(judged))
        most = attempt.times(1 + step.retry)
        if isinstance(step, AgentStep):
            most = most.within(step.agent.budget)
            if most.calls == inf and most.dollars == inf and not isinstance(step, CliStep):
                key = "max-tool-calls" if step.agent.colleagues else "max-turns"
                self.missing_limits.add(MissingLimit(step.span, step.name, key))
        return most.then(self._of_instance(step.on_fail, around)) if step.on_fail else most

    def _of_conversation(self, step: AgentStep, *, gives_markers: bool) -> Ceiling:
        limits, agent = step.limits, step.agent
        if isinstance(step, CliStep):
            # A coding CLI makes its own calls. Only a budget limits them, and only if it reports their cost.
            most = Ceiling(1, inf, inf, 0 if runner_of(step).reports_cost else inf)
            return most if step.compact is None else most.then(self._of_call(step.model))
        tool_calls = inf if limits.max_tool_calls is None else limits.max_tool_calls
        # An agent that reaches `max-turns:` gets one more turn, to write its final reply.
        turns = inf if limits.max_turns is None else limits.max_turns + 1
        if "WebSearch" not in agent.grants.builtin:  # a provider's own searches take turns but no tool calls
            turns = min(turns, tool_calls + 2)
        if turns == inf and not self._has_tools(step):
            turns = 1
        if step.compact is not None:
            turns += 1
        if step.json:
            turns += plan.REPAIRS
        elif gives_markers:
            turns += 1  # an agent whose reply lacks the markers may be asked once more, for them alone
        consults = _worst(self._of_call(each.model) for each in agent.colleagues).times(tool_calls, inf)
        return replace(self._of_call(step.model).times(turns).then(consults), attempts=1)

    def _of_call(self, choice: ModelChoice) -> Ceiling:
        candidates = self._pricing.candidates(choice)
        self.unpriced |= {each.model: None for each in candidates if each.dearest_call is None}
        dollars = max(inf if each.dearest_call is None else each.dearest_call for each in candidates)
        return Ceiling(0, 1, dollars, dollars)


class _Fewest(Struct, frozen=True):
    """The fewest attempts for each way in which a step or flow can end; infinite if it cannot end so."""

    goes_on: float
    stops: float  # by `stop-if`, which also ends the flows that called it
    fails: float


def fewest_attempts(flow: Flow) -> int:
    """The fewest attempts in a run that completes."""
    fewest = _fewest_of_flow(flow, {})
    return int(min(fewest.goes_on, fewest.stops))


def _fewest_of_flow(flow: Flow, known: dict[int, _Fewest]) -> _Fewest:
    if id(flow) not in known:
        spent, stops, fails, skips = 0.0, inf, inf, inf
        for group in plan.groups_with(flow, always=False):
            steps = [(step, (step, _fewest_of_step(step, known))) for step in group.steps]
            branches = list(map(_fewest_of_branch, _branches(steps)))
            stops = min(stops, *(spent + branch.stops for branch in branches))
            fails = min(fails, *(spent + branch.fails for branch in branches))
            spent += min(branch.goes_on for branch in branches)
            if any(step.skip_if and not step.each for step in group.steps):
                skips = min(skips, spent)
        at_the_end = [step for group in plan.groups_with(flow, always=True) for step in group.steps]
        last = _fewest_of_branch([(step, _fewest_of_step(step, known)) for step in at_the_end])
        least, goes_on = min(astuple(last)), min(spent, skips)
        fails = min(fails, min(goes_on, stops) + last.fails)
        known[id(flow)] = _Fewest(goes_on + least, stops + least, fails)
    return known[id(flow)]


def _fewest_of_branch(steps: list[tuple[Step, _Fewest]]) -> _Fewest:
    """Steps that run together. If one stops or fails the flow, the others end in their shortest way."""
    goes_on, stops, fails = 0.0, inf, inf
    # The fewest attempts of the steps so far: `unfailed` if none of them fails, and `ended` if each may end
    # in any way.
    unfailed = ended = 0.0
    for step, fewest in steps:
        least = _Fewest(0, 0, 0) if _may_not_run(step) else fewest
        own_unfailed, own_ended = min(least.goes_on, least.stops), min(astuple(least))
        stops = min(stops + own_unfailed, unfailed + fewest.stops)
        fails = min(fails + own_ended, inf if step.optional else ended + fewest.fails)
        goes_on, unfailed, ended = goes_on + least.goes_on, unfailed + own_unfailed, ended + own_ended
    return _Fewest(goes_on, stops, fails)


def _fewest_of_step(step: Step, known: dict[int, _Fewest]) -> _Fewest:
    """Given that the step runs, with one item if it fans out."""
    if isinstance(step, FlowStep):
        goes_on, stops, fails = astuple(_fewest_of_flow(step.flow, known))
        if step.each and any(inner.gates for inner in plan.every_step(step.flow)):
            goes_on = 0  # a person may reject the item at a gate, which skips it, and the flow goes on
        if step.timeout:
            fails = 0
        elif step.verify or step.json or step.loop:
            fails = min(fails, goes_on, stops)
    else:
        goes_on = fails = int(isinstance(step, AgentStep))
        stops = inf
    fails *= 1 + step.retry
    if step.on_fail:
        fails += 1
        goes_on = min(goes_on, fails)
    if step.stop_if:
        stops = min(stops, goes_on)
    if step.commands or (step.each and step.each.over != "lines"):
        # The step can fail before any attempt: its `case:` or `when:` command may fail, or the file or JSON
        # array that `each:` reads may be missing.
        fails = 0
    elif isinstance(step, AgentStep) and step.delegates:
        fails = min(fails, 2)  # the first agent that it delegates to may fail
    return _Fewest(min(goes_on, fails) if step.optional else goes_on, stops, fails)
