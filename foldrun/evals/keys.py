"""From a step's key in a record back to the steps of the plan."""

import re
from collections.abc import Iterator

from msgspec import Struct

from foldrun.workspace.plan import Flow, FlowStep, Group, Step

_SEGMENT = re.compile(r"(?P<id>[^@#^+>]*)(?P<round>@\d+)?(?:\^\d+)?(?:#(?P<item>\d+))?(?P<rest>.*)", re.S)


class Place(Struct, frozen=True, kw_only=True):
    """One level of a key."""

    flow: Flow
    group: Group
    step: Step
    prefix: str  # the key of the calling step, with its slash
    round: str  # as keys spell it: empty, then @2
    item: int | None
    rest: str  # names an `on-fail` agent or a delegate

    def key_of(self, step: Step) -> str:
        return f"{self.prefix}{step.id}{self.round}"


def places(flow: Flow, key: str) -> Iterator[Place]:
    """Outermost first. A key that names no step has none."""
    prefix = ""
    for segment in key.split("/"):
        parts = _SEGMENT.match(segment)
        assert parts is not None
        found = [(group, step) for group in flow.groups for step in group.steps if step.id == parts["id"]]
        if not found:
            return
        group, step = found[0]
        item = int(parts["item"]) if parts["item"] else None
        yield Place(
            flow=flow,
            group=group,
            step=step,
            prefix=prefix,
            round=parts["round"] or "",
            item=item,
            rest=parts["rest"],
        )
        if not isinstance(step, FlowStep):
            return
        flow, prefix = step.flow, f"{prefix}{segment}/"
