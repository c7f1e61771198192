"""What a plan needs, found before anything is spent."""

from collections.abc import Iterator

from foldrun.diagnostics import UserError
from foldrun.workspace.plan import AgentStep, AnyTool, Flow, FlowStep, ModelChoice, Plan, Step, ToolStep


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
        if isinstance(step, AgentStep):
            yield step.model
            yield from (colleague.model for colleague in step.agent.colleagues)
        if step.judge:
            yield step.judge


def tools_of(step: Step) -> tuple[AnyTool, ...]:
    if isinstance(step, AgentStep):
        return step.agent.grants.declared
    return (step.tool,) if isinstance(step, ToolStep) else ()


def secrets_used(flow: Flow) -> set[str]:
    names: set[str] = set()
    for step in every_step(flow):
        names.update(step.agent.secrets if isinstance(step, AgentStep) else ())
        names.update(name for tool in tools_of(step) for name in tool.secrets)
    return names


def refuse_unsupported(plan: Plan) -> None:
    """An option that is ignored is worse than one that is refused: a skipped gate publishes something."""
    for step in every_step(plan.flow):
        for option, used in _unsupported(plan, step).items():
            if used:
                raise UserError(
                    f"{step.span.path}:{step.span.line}: this version of foldrun cannot run {option}",
                    "remove it to run this flow",
                )


def _unsupported(plan: Plan, step: Step) -> dict[str, object]:
    found: dict[str, object] = {
        "a gate or a wait": step.gates,
        "`steer:`": step.steer,
        "`workdir:`": step.workplace.workdir,
        "`worktree:`": step.workplace.worktree,
        "`budget:`": plan.flow.budget or (isinstance(step, FlowStep) and step.flow.budget),
        "profiles": plan.profile,
        "an outward tool": any(tool.outward for tool in tools_of(step)),
    }
    if isinstance(step, AgentStep):
        agent = step.agent
        found |= {
            "`continue:`": step.continues,
            "`compact:`": step.compact is not None,
            "an agent's `budget:`": agent.budget,
            "`can-ask-user:`": agent.can_ask_user,
            "`runner:`": agent.runner,
            "a tool that asks first": agent.grants.asked,
            "a provider's `fallback:`": step.model.provider and step.model.provider.fallback,
        }
    return found
