"""Matches a run's step keys to the plan, to find which of a flow's branches the run took."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from foldrun.evals.results import Branch
from foldrun.journal.keys import Part, StepKey, join
from foldrun.journal.records import StepRecord
from foldrun.workspace.plan import AgentStep, Flow, FlowStep, Group, Step, is_pipeline


class KeyLevel(Struct, frozen=True, kw_only=True):
    """One part of a step key, with the step and group of the plan that it names."""

    group: Group
    step: Step
    caller: StepKey  # with its attempt
    part: Part

    def key_of(self, step: Step) -> StepKey:
        return self.caller.inner(step.id).in_round(self.part.round)


def key_levels(flow: Flow, key: str) -> Iterator[KeyLevel]:
    """Outermost flow first. Empty for a key that names no step of the plan."""
    for depth, part in enumerate(parts := StepKey(key).parts):
        found = [(group, step) for group in flow.groups for step in group.steps if step.id == part.step]
        if not found:
            return
        group, step = found[0]
        yield KeyLevel(group=group, step=step, caller=join(*parts[:depth]), part=part)
        if not isinstance(step, FlowStep):
            return
        flow = step.flow


def all_branches(flow: Flow) -> Iterator[Branch]:
    for step in flow.steps:
        if not _is_plain_pipeline(step):
            yield _branch(step)
        if step.loop:
            yield _branch(step, "a second round")
        if step.on_fail:
            yield _branch(step, f"on-fail: {step.on_fail.name}")
        if isinstance(step, AgentStep):
            yield from (_branch(step, f"delegate: {each.name}") for each in step.delegates)
        elif isinstance(step, FlowStep):
            yield from all_branches(step.flow)


def taken_branches(flow: Flow, records: Iterable[StepRecord]) -> Iterator[tuple[str, Branch]]:
    """Each branch that the records show, with the name of the agent, tool or flow that ran there."""
    for record in records:
        if record.status not in ("completed", "failed") and not record.attempts:
            continue
        for level in key_levels(flow, record.key):
            step = level.step
            if not _is_plain_pipeline(step):
                yield step.name, _branch(step)
            if level.part.round > 1 and step.loop:
                yield step.name, _branch(step, "a second round")
            if step.on_fail and level.part.is_takeover:
                yield step.on_fail.name, _branch(step, f"on-fail: {step.on_fail.name}")
            if level.part.is_pick:
                yield record.agent, _branch(step, f"delegate: {record.agent}")


def _is_plain_pipeline(step: Step) -> bool:
    """A pipeline with no condition is no branch of its own, since its first step runs whenever it does."""
    return is_pipeline(step) and not (step.case or step.when or step.otherwise)


def _branch(step: Step, way: str = "") -> Branch:
    what = f"step {step.group}, {step.name}"
    if detail := way or _route(step):
        what += f" ({detail})"
    return Branch(step.span.path, step.span.line, what)


def _route(step: Step) -> str:
    if step.case:
        return f"case: {step.case}"
    if step.when:
        return f"when: {step.when}"
    return "else" if step.otherwise else ""
