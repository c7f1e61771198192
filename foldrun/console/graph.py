"""A flow's graph, which its own page and its runs' pages show."""

from itertools import repeat

from msgspec import Struct

from foldrun.analysis.outline import FlowOutline, StepLabels, in_running_order, outline_flows
from foldrun.journal.keys import StepKey
from foldrun.runs.status import StatusTree, StepStanding, standings
from foldrun.workspace.plan import Flow, FlowStep


class StepBox(Struct):
    node: StepLabels
    key: str
    standing: StepStanding | None  # None outside a run
    inner: "list[GroupColumn]"


class GroupColumn(Struct):
    number: int
    boxes: list[StepBox]


def columns_of(flow: Flow, tree: StatusTree | None = None) -> list[GroupColumn]:
    """The flow's graph. Given a run's tree, each box also says how far that run has come."""
    top = StepStanding("pending", {}, {}, [tree.top]) if tree else None
    outlines = outline_flows(flow)

    def columns(
        outline: FlowOutline, flow: Flow, outer: StepKey, caller: StepStanding | None
    ) -> list[GroupColumn]:
        step_ids = [step.id for group in in_running_order(flow) for step in group.steps]
        in_order = standings(caller, step_ids) if caller else repeat(None)
        drawn = []
        for outlined, group in zip(outline.groups, in_running_order(flow), strict=True):
            boxes = []
            for labels, step in zip(outlined.labels, group.steps, strict=True):
                key, standing, inner = outer.inner(step.id), next(in_order), []
                if isinstance(step, FlowStep) and labels.flow is not None:
                    inner = columns(outlines[labels.flow], step.flow, key, standing)
                boxes.append(StepBox(labels, key, standing, inner))
            drawn.append(GroupColumn(outlined.number, boxes))
        return drawn

    return columns(outlines[0], flow, StepKey(), top)
