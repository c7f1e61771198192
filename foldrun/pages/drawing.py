"""A flow's graph, with how far a run has come in each step."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from foldrun.check.graph import Graph, Node, graph_of
from foldrun.journal.records import StepRecord, StepStatus
from foldrun.workspace.plan import Flow, FlowStep

_SUCCESSOR = re.compile(r"@\d+|\+[^/@#>]+")
_INSTANCE = re.compile(r"[#>][^/]*")


class Box(Struct):
    node: Node
    key: str
    status: str  # empty outside a run
    inner: "list[Column]"


class Column(Struct):
    number: int
    boxes: list[Box]


def columns_of(flow: Flow, steps: Iterable[StepRecord] | None = None) -> list[Column]:
    return _columns(graph_of(flow), 0, flow, "", None if steps is None else _tallies(steps))


def overall(tally: Mapping[str, int]) -> StepStatus:
    """One status for many steps: the one that most needs a look."""
    order: tuple[StepStatus, ...] = ("running", "waiting", "failed", "pending", "completed", "skipped")
    return next((status for status in order if tally.get(status)), "pending")


def place_of(key: str) -> str:
    """The box of the graph that a step belongs to."""
    return _INSTANCE.sub("", _SUCCESSOR.sub("", key))


def _columns(
    graph: Graph, chart: int, flow: Flow, prefix: str, tallies: Mapping[str, Counter[str]] | None
) -> list[Column]:
    columns = []
    for stage, group in zip(graph.flows[chart].groups, flow.groups, strict=True):
        boxes = []
        for node, step in zip(stage.nodes, group.steps, strict=True):
            key, inner = prefix + step.id, []
            if isinstance(step, FlowStep) and node.flow is not None:
                inner = _columns(graph, node.flow, step.flow, f"{key}/", tallies)
            boxes.append(Box(node, key, "" if tallies is None else overall(tallies.get(key, {})), inner))
        columns.append(Column(stage.number, boxes))
    return columns


def _tallies(steps: Iterable[StepRecord]) -> Mapping[str, Counter[str]]:
    # A later round, or the agent that took over, has the last word.
    latest = {_SUCCESSOR.sub("", step.key): step.status for step in steps}
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for key, status in latest.items():
        place = _INSTANCE.sub("", key)
        while place:
            tallies[place][status] += 1
            place = place.rpartition("/")[0]
    return tallies
