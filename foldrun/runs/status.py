"""A run's steps as a tree. Every view takes its statuses, counts, costs and times from here."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from foldrun.journal.keys import StepKey, outermost_item
from foldrun.journal.records import Pause, StepRecord, StepStatus
from foldrun.runs.formatting import Spend
from foldrun.runs.read import FullRecord

_MOST_URGENT_FIRST: tuple[StepStatus, ...] = ("running", "waiting", "pending", "failed", "completed")


class StatusNode(Struct):
    """A step, with figures that cover its items, its nested flow's steps and its takeover.

    Each loop round and each pick is a node beside the step, since the flow runs it as a later group.
    """

    key: StepKey
    record: StepRecord  # as stored, or a blank one where the journal has none
    status: StepStatus
    spend: Spend
    started_at: float | None
    ended_at: float | None
    counts: dict[str, int] = {}  # of its items, by status
    items: "list[StatusNode]" = []
    steps: "list[StatusNode]" = []  # from every attempt, in flow order
    takeover: "StatusNode | None" = None
    tolerated: bool = False  # it failed, and the run went on
    pauses: Sequence[Pause] = ()  # the pauses of the whole run
    weight: int = 1  # how many steps it stands for, in a record whose items are merged

    @property
    def name(self) -> str:
        """The key's last part, or the whole key where that tells the caller's attempts apart."""
        return self.key if self.key.caller_attempt > 1 else str(self.key.last)

    @property
    def label(self) -> str:
        return "reused" if self.record.reused else self.status

    def failed_items(self) -> int:
        """How many items in it have failed for good. A failure in a failed item is not counted again."""
        inner = [*self.items, *(node for nodes in last_rounds(self).values() for node in nodes)]
        return sum(
            each.weight if each.status == "failed" and each.key.item_of else each.failed_items()
            for each in inner
        )

    def outline(self, depth: int = 0) -> "Iterator[tuple[int, StatusNode]]":
        """This node and those under it, each with its depth. A fan-out's items are left out."""
        yield depth, self
        for inner in filter(None, [*self.steps, self.takeover]):
            yield from inner.outline(depth + 1)


class StatusTree:
    def __init__(self, run: FullRecord) -> None:
        self._run = run
        self.nodes = {step.key: _node(step) for step in run.steps}
        for key, weight in run.weights.items():
            self.nodes[key].weight = weight
        steps = list(self.nodes.values())
        self.top = self.nodes[""] = _node(StepRecord(key="", agent="", group=0, status="pending"))
        for node in steps:
            self._attach(node)
        for node in self.top.steps:
            self._add_up(node)
            self._mark_tolerated(node, went_on=run.status == "completed")

    def outline(self) -> Iterator[tuple[int, StatusNode]]:
        return (row for node in self.top.steps for row in node.outline())

    def _attach(self, node: StatusNode) -> None:
        if key := node.key.taken_over:
            self._parent(key, node).takeover = node
        elif key := node.key.item_of:
            self._parent(key, node).items.append(node)
        else:
            self._parent(node.key.caller, node).steps.append(node)

    def _parent(self, key: StepKey, child: StatusNode) -> StatusNode:
        if key not in self.nodes:
            # A fan-out has no record, nor has a program's agent that was spawned and never asked.
            blank = StepRecord(key=key, agent="group:", group=child.record.group, status="pending")
            self.nodes[key] = _node(blank)
            self.nodes[key].weight = self._run.weights.get(outermost_item(key) or "", 1)
            self._attach(self.nodes[key])
        return self.nodes[key]

    def _add_up(self, node: StatusNode) -> None:
        inner = [*node.items, *node.steps, *filter(None, [node.takeover])]
        node.pauses = self._run.pauses
        for each in inner:
            self._add_up(each)
        if node.items:
            node.counts = dict(_by_status(node.items))
            node.status = self._fan_out_status(node)
        elif node.takeover:
            # If a resume has since completed the step itself, the failed `on-fail` agent is ignored.
            node.status = node.takeover.status if node.status == "failed" else node.status
        elif node.steps and node.record.agent.startswith("group:"):
            node.status = _overall(Counter(nodes[0].status for nodes in last_rounds(node).values()))
        elif not node.record.agent.startswith(("flow:", "each:")):
            # In a program, an agent's child agents are not added to its own cost and times.
            return
        for each in inner:
            node.spend.add(each.spend)
        node.started_at = min(filter(None, (each.started_at for each in [node, *inner])), default=None)
        node.ended_at = max(filter(None, (each.ended_at for each in [node, *inner])), default=None)

    def _mark_tolerated(self, node: StatusNode, *, went_on: bool) -> None:
        """`went_on` says that a step around it completed, or that the flow has gone past that step."""
        went_on = went_on or node.status == "completed" or node.key in self._run.gone_past
        node.tolerated = went_on and node.status == "failed"
        for item in node.items:  # a failed item counts as tolerated while its fan-out is still going
            self._mark_tolerated(item, went_on=went_on or node.status in ("running", "waiting"))
        for each in (*node.steps, *filter(None, [node.takeover])):
            self._mark_tolerated(each, went_on=went_on)

    def _fan_out_status(self, node: StatusNode) -> StepStatus:
        status, verdict = _overall(node.counts), self._run.verdicts.get(node.key)
        if status == "failed" and verdict in ("completed", "again"):
            return "completed"
        # A failure that ends the run, such as a rejected gate, can leave other items unfinished.
        ended_the_run = status == "pending" and verdict == self._run.status == "failed"
        return "failed" if ended_the_run else status


class StepStanding(Struct):
    """How far one step of a flow's file has come. Inside a fan-out it covers every item's call."""

    status: StepStatus
    counts: Mapping[str, int]
    picks: Mapping[str, int]  # the steps that it picked, by status
    calls: list[StatusNode]  # the nodes that hold its nested flow's steps
    tolerated: bool = False


def standings(caller: StepStanding, step_ids: list[str]) -> Iterator[StepStanding]:
    """The standing of each step of the flow that `caller` runs, in its last attempt and round."""
    rounds = [(call, last_rounds(call)) for call in caller.calls]
    for step_id in step_ids:
        found = [by_id[step_id] for _, by_id in rounds if step_id in by_id]
        nodes = [node for node, *_ in found]
        statuses = _by_status(nodes)
        for call, by_id in rounds:
            if step_id not in by_id:
                has_ended = call.status in ("completed", "failed", "skipped")
                statuses["skipped" if has_ended else "pending"] += call.weight
        status = _overall(statuses) if statuses else caller.status
        if status == "failed" and caller.status == "completed" and statuses["completed"]:
            status = "completed"  # it failed only in items that the fan-out around it tolerated
        items = _by_status(item for node in nodes for item in node.items)
        yield StepStanding(
            status,
            counts=items or (statuses if caller.counts else {}),
            picks=_by_status(each for _, *picks in found for each in _unfolded(picks)),
            calls=_unfolded(nodes),
            tolerated=status == "failed" and all(n.tolerated for n in nodes if n.status == "failed"),
        )


def _node(step: StepRecord) -> StatusNode:
    return StatusNode(StepKey(step.key), step, step.status, Spend.of(step), step.started_at, step.ended_at)


def _by_status(nodes: Iterable[StatusNode]) -> Counter[str]:
    counts = Counter[str]()
    for node in nodes:
        counts[node.status] += node.weight
    return counts


def _overall(counts: Mapping[str, int]) -> StepStatus:
    return next((status for status in _MOST_URGENT_FIRST if counts.get(status)), "skipped")


def _unfolded(nodes: list[StatusNode]) -> list[StatusNode]:
    """The nodes, with each fan-out replaced by its items."""
    return [each for node in nodes for each in node.items or [node]]


def last_rounds(caller: StatusNode) -> dict[str, list[StatusNode]]:
    """By step id, in the caller's last attempt: the step's last round, then the steps that it picked."""
    found: dict[str, list[StatusNode]] = defaultdict(list)
    for node in caller.steps:
        if node.key.caller_attempt >= caller.record.attempts:
            part = node.key.last
            if not part.is_pick:
                found[part.step].clear()
            found[part.step].append(node)
    return found
