"""A flow's shape as plain values, for anything that draws it. Text is as the user wrote it."""

from typing import Literal

from msgspec import Struct

from foldrun.workspace.plan import AgentStep, Flow, FlowStep, Gate, Loop, Step


class Node(Struct, frozen=True, kw_only=True):
    name: str
    kind: Literal["agent", "tool", "flow"]
    path: str
    line: int
    instruction: str
    condition: str | None  # case BUG, when URGENT or else
    gates: tuple[str, ...]
    each: str | None
    notes: tuple[str, ...]  # may fail, retry 2, verify
    loop: str | None
    back_to: int | None  # the number of the group that the loop returns to
    stop_if: str | None
    on_fail: str | None
    delegates: tuple[str, ...]
    flow: int | None  # an index into Graph.flows


class Stage(Struct, frozen=True):
    number: int
    nodes: tuple[Node, ...]
    may_be_passed: bool  # routing may run none of its steps


class Chart(Struct, frozen=True):
    name: str
    groups: tuple[Stage, ...]


class Graph(Struct, frozen=True):
    flows: tuple[Chart, ...]  # the flow that was asked for, then each that it calls, once


def graph_of(flow: Flow) -> Graph:
    flows, places = [flow], {flow.span: 0}

    def place(step: Step) -> int | None:
        if not isinstance(step, FlowStep):
            return None
        if step.flow.span not in places:
            places[step.flow.span] = len(flows)
            flows.append(step.flow)
        return places[step.flow.span]

    charts = []
    for current in flows:  # grows as calls are found
        stages: list[Stage] = []
        for group in current.groups:
            previous = stages[-1].number if stages else group.number
            nodes = tuple(node_of(step, previous, place(step)) for step in group.steps)
            stages.append(Stage(group.number, nodes, all(step.case or step.when for step in group.steps)))
        charts.append(Chart(current.name, tuple(stages)))
    return Graph(tuple(charts))


def node_of(step: Step, previous_group: int, flow: int | None) -> Node:
    conditions = [
        step.case and f"case {step.case}",
        "else" * step.otherwise,
        step.when and f"when {step.when}",
    ]
    notes = [
        "may fail" * step.optional,
        f"retry {step.retry}" * bool(step.retry),
        "verify" * bool(step.verify),
    ]
    each, loop = step.each, step.loop
    over = each and (f"rows of {each.path}" if each.over == "rows" else each.over)
    return Node(
        name=step.name,
        kind="agent" if isinstance(step, AgentStep) else "flow" if isinstance(step, FlowStep) else "tool",
        path=step.span.path,
        line=step.span.line,
        instruction=step.instruction,
        condition=", ".join(filter(None, conditions)) or None,
        gates=tuple(map(_gate, step.gates)),
        each=f"each {over}{f', max {each.max}' if each.max else ''}" if each else None,
        notes=tuple(filter(None, notes)),
        loop=_loop(loop) if loop else None,
        back_to=(previous_group if loop.back_to is None else loop.back_to) if loop else None,
        stop_if=step.stop_if,
        on_fail=step.on_fail.name if step.on_fail else None,
        delegates=tuple(pick.name for pick in step.delegates) if isinstance(step, AgentStep) else (),
        flow=flow,
    )


def _loop(loop: Loop) -> str:
    return f"loop {loop.repeats}{f' until {loop.until}' if loop.until else ''}"


def _gate(gate: Gate) -> str:
    if gate.kind == "wait":
        seconds = gate.seconds or 0
        units = (("d", 86400), ("h", 3600), ("m", 60))
        unit, size = next((pair for pair in units if seconds % pair[1] == 0), ("s", 1))
        return f"wait {seconds / size:g}{unit}"
    return {"approve": "approval", "ask": f"ask: {gate.question}", "event": "wait for an event"}[gate.kind]
