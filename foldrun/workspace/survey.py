"""Walks over a plan."""

from collections.abc import Iterator

from foldrun.workspace.plan import AgentStep, AnyTool, Flow, FlowStep, ModelChoice, Step, ToolStep

WRITING_TOOLS = frozenset({"Write", "Edit", "Bash"})


def every_step(flow: Flow, seen: set[int] | None = None) -> Iterator[Step]:
    """Nested flows, `on-fail` agents and delegates included."""
    seen = set() if seen is None else seen
    for group in flow.groups:
        for step in group.steps:
            yield step
            if step.on_fail:
                yield step.on_fail
            if isinstance(step, AgentStep):
                yield from step.delegates
            elif isinstance(step, FlowStep) and id(step.flow) not in seen:
                seen.add(id(step.flow))
                yield from every_step(step.flow, seen)


def models_used(flow: Flow) -> Iterator[ModelChoice]:
    for step in every_step(flow):
        if isinstance(step, AgentStep) and (not step.agent.runner or step.compact is not None):
            yield step.model
            yield from (colleague.model for colleague in step.agent.colleagues)
        if step.judge:
            yield step.judge


def tools_of(step: Step) -> tuple[AnyTool, ...]:
    if isinstance(step, AgentStep):
        return step.agent.grants.declared
    return (step.tool,) if isinstance(step, ToolStep) else ()
