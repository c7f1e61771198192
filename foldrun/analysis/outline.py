"""A flow's groups and steps as plain values, which the tree, Mermaid, `plan` and the console all draw.

`foldrun plan --json` prints these values as they are, so their field names are public.
"""

from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from foldrun.analysis.costs import PricedModel
from foldrun.diagnostics import Span
from foldrun.workspace.names import StepKind
from foldrun.workspace.plan import (
    AgentStep,
    FanOut,
    Flow,
    FlowStep,
    Gate,
    Group,
    Level,
    Loop,
    Step,
    groups_with,
    is_pipeline,
    wants_batch,
)


class StepLabels(Struct, frozen=True, kw_only=True):
    """A step's options in words. The user's text is not escaped: that is for whoever draws it."""

    name: str
    kind: StepKind
    path: str
    line: int
    instruction: str
    condition: str | None  # the label of its condition, such as "case BUG", "when URGENT" or "else"
    gates: tuple[str, ...]
    each: str | None
    notes: tuple[str, ...]  # short labels, such as "may fail", "retry 2" and "verify"
    loop: str | None
    back_to: int | None  # the number of the group that the loop returns to
    stop_if: str | None
    on_fail: str | None
    delegates: tuple[str, ...]
    flow: int | None  # the index of the called flow in the list that `outline_flows` returns


class AgentModel(Struct, frozen=True, kw_only=True):
    """An agent that may work on a step, and the model that it gets."""

    agent: str
    part: str  # the agent's role in the step: "step", "on-fail" or "delegate"
    asked: str  # the tier, role or id as written
    model: str | None  # None leaves the choice to the coding CLI
    model_from: Level
    effort: str | None
    effort_from: str | None
    candidates: tuple[PricedModel, ...]  # empty on a coding CLI
    runner: str | None
    command: tuple[str, ...] | None


class StepOutline(Struct, frozen=True):
    step: StepLabels
    seats: tuple[AgentModel, ...]


class GroupOutline(Struct, frozen=True):
    number: int
    steps: tuple[StepOutline, ...]

    @property
    def labels(self) -> list[StepLabels]:
        return [outline.step for outline in self.steps]

    @property
    def may_be_passed(self) -> bool:
        """Whether every step needs a marker, so that a reply without one runs none of them."""
        return all(step.condition not in (None, "else") for step in self.labels)


class FlowOutline(Struct, frozen=True):
    name: str
    budget_usd: float | None
    groups: tuple[GroupOutline, ...]


def outline_flows(
    first: Flow, models_of: Callable[[Step], tuple[AgentModel, ...]] | None = None
) -> list[FlowOutline]:
    """The flow, then each flow that it calls.

    Callers can give one flow different models, so with `models_of` each such variant is listed.
    """
    flows: list[Flow] = []
    indexes: dict[object, int] = {}
    # A pipeline and its first step have the same span and the same gates. These spans are remembered so that
    # the gates are shown on the pipeline only.
    asked_by_pipeline: set[Span] = set()

    def index_of(flow: Flow) -> int:
        index = indexes.setdefault(id(flow) if models_of else flow.span, len(flows))
        if index == len(flows):
            flows.append(flow)
        return index

    def outline_step(step: Step, previous_group: int) -> StepOutline:
        called = index_of(step.flow) if isinstance(step, FlowStep) else None
        if is_pipeline(step):
            asked_by_pipeline.add(step.span)
        elif step.span in asked_by_pipeline:
            step = replace(step, gates=())
        return StepOutline(_labels(step, previous_group, called), models_of(step) if models_of else ())

    index_of(first)
    outlines = []
    for flow in flows:  # the list grows as calls are found
        groups: list[GroupOutline] = []
        for group in in_running_order(flow):
            previous = groups[-1].number if groups else group.number
            groups.append(GroupOutline(group.number, tuple(outline_step(s, previous) for s in group.steps)))
        outlines.append(FlowOutline(flow.name, flow.budget, tuple(groups)))
    return outlines


def in_running_order(flow: Flow) -> list[Group]:
    return [*groups_with(flow, always=False), *groups_with(flow, always=True)]


def _labels(step: Step, previous_group: int, called: int | None) -> StepLabels:
    loop, back_to = step.loop, None
    if loop:
        back_to = previous_group if loop.back_to is None else loop.back_to
    return StepLabels(
        name=step.name,
        kind=_kind(step),
        path=step.span.path,
        line=step.span.line,
        instruction=step.instruction,
        condition=", ".join(_conditions(step)) or None,
        gates=tuple(map(_gate_label, step.gates)),
        each=_each_label(step.each) if step.each else None,
        notes=tuple(_notes(step)),
        loop=_loop_label(loop) if loop else None,
        back_to=back_to,
        stop_if=step.stop_if,
        on_fail=step.on_fail.name if step.on_fail else None,
        delegates=tuple(pick.name for pick in step.delegates) if isinstance(step, AgentStep) else (),
        flow=called,
    )


def _kind(step: Step) -> StepKind:
    if isinstance(step, AgentStep):
        return "agent"
    return "flow" if isinstance(step, FlowStep) else "tool"


def _conditions(step: Step) -> Iterator[str]:
    if step.case:
        yield f"case {step.case}"
    if step.otherwise:
        yield "else"
    if step.when:
        yield f"when {step.when}"


def _each_label(each: FanOut) -> str:
    label = f"each new {each.source}" if each.new else f"each {each.source}"
    return f"{label}, max {each.max}" if each.max else label


def _loop_label(loop: Loop) -> str:
    return f"loop {loop.repeats} until {loop.until}" if loop.until else f"loop {loop.repeats}"


def _notes(step: Step) -> Iterator[str]:
    if step.always:
        yield "always"
    if step.optional:
        yield "may fail"
    if step.retry:
        yield f"retry {step.retry}"
    if step.verify:
        yield "verify"
    if isinstance(step, AgentStep) and step.fold:
        yield f"fold {step.fold.size or 'to fit'}"
    if wants_batch(step) and (step.each or (isinstance(step, AgentStep) and step.fold)):
        yield "batch"
    if step.skip_if:
        yield f"skip if {step.skip_if}"
    yield from (f"save {save.path}" for save in step.saves)


def _gate_label(gate: Gate) -> str:
    if gate.kind == "wait":
        seconds = gate.seconds or 0
        units = (("d", 86400), ("h", 3600), ("m", 60))
        unit, size = next((pair for pair in units if seconds % pair[1] == 0), ("s", 1))
        return f"wait {seconds / size:g}{unit}"
    return {"approve": "approval", "ask": f"ask: {gate.question}", "event": "wait for an event"}[gate.kind]
