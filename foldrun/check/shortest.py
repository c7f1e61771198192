"""The fewest attempts in a run that completes."""

from math import inf

from msgspec import Struct

from foldrun.workspace.plan import AgentStep, Flow, FlowStep, Group, Step


class _Ways(Struct, frozen=True):
    """The fewest attempts for each way to end; infinite where there is no such way."""

    goes_on: float
    stops: float  # by `stop-if`, which also ends the flows above
    fails: float


def fewest_attempts(flow: Flow) -> int:
    ways = _Shortest().of_flow(flow)
    return int(min(ways.goes_on, ways.stops))


class _Shortest:
    def __init__(self) -> None:
        self._flows: dict[int, _Ways] = {}  # many steps may call one flow

    def of_flow(self, flow: Flow) -> _Ways:
        if id(flow) not in self._flows:
            spent, stops, fails = 0.0, inf, inf
            for ways in map(self._of_group, flow.groups):
                stops, fails = min(stops, spent + ways.stops), min(fails, spent + ways.fails)
                spent += ways.goes_on
            self._flows[id(flow)] = _Ways(spent, stops, fails)
        return self._flows[id(flow)]

    def _of_group(self, group: Group) -> _Ways:
        steps = [(step, self._of_step(step)) for step in group.steps]
        # Once one step has ended the flow, its siblings may end in whichever way is shortest.
        ending = [(step, min(ways.goes_on, ways.stops, ways.fails)) for step, ways in steps]
        stopping = [(step, min(ways.goes_on, ways.stops)) for step, ways in steps]
        return _Ways(
            goes_on=_Routes([(step, ways.goes_on) for step, ways in steps]).least,
            stops=_Routes(stopping).through([ways.stops for _, ways in steps]),
            fails=_Routes(ending).through([inf if step.optional else ways.fails for step, ways in steps]),
        )

    def _of_step(self, step: Step) -> _Ways:
        """Given that it runs, with one item if it fans out."""
        if isinstance(step, FlowStep):
            inner = self.of_flow(step.flow)
            goes_on, stops = inner.goes_on, inner.stops
            fails = 0 if step.timeout else inner.fails
            if step.verify or step.json or step.loop:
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
        if step.each and step.each.over != "lines":
            fails = 0  # its file or its array may be missing
        elif isinstance(step, AgentStep) and step.delegates:
            fails = min(fails, 2)  # a pick may fail
        return _Ways(min(goes_on, fails) if step.optional else goes_on, stops, fails)


class _Routes:
    """The ways through one group, given what each step costs if it runs."""

    def __init__(self, costs: list[tuple[Step, float]]) -> None:
        self._costs = [(step, 0 if step.when or step.each else cost) for step, cost in costs]
        self._plain = sum(cost for step, cost in self._costs if not (step.case or step.otherwise))
        self._otherwise = sum(cost for step, cost in self._costs if step.otherwise)
        self.least: float = self._plain + min([self._otherwise, *(c for s, c in self._costs if s.case)])

    def through(self, forced: list[float]) -> float:
        """The least when some one step must run, at its cost in `forced`."""
        totals = [inf]
        for (step, usual), cost in zip(self._costs, forced, strict=True):
            if step.case:
                totals.append(self._plain + cost)
            else:
                totals.append(
                    (self._plain + self._otherwise if step.otherwise else self.least) - usual + cost
                )
        return min(totals)
