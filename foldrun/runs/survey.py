"""What a plan needs, found before anything is spent."""

import re

from foldrun.diagnostics import UserError
from foldrun.workspace.plan import (
    AgentStep,
    Flow,
    FlowStep,
    McpTool,
    Plan,
    ScriptTool,
    Step,
)
from foldrun.workspace.survey import WRITING_TOOLS, every_step, tools_of


def secrets_used(flow: Flow) -> set[str]:
    names: set[str] = set()
    for step in every_step(flow):
        names.update(step.agent.secrets if isinstance(step, AgentStep) else ())
        for tool in tools_of(step):
            names.update(tool.secrets)
            if not isinstance(tool, ScriptTool):
                given = [*tool.headers.values(), *(tool.env.values() if isinstance(tool, McpTool) else ())]
                names.update(re.findall(r"\$\{(\w+)\}", " ".join(given)))
    return names


def scripts_are_confined(flow: Flow) -> bool:
    """Where an agent may write to a repository, a script or a check could run what a model wrote."""
    return any(
        isinstance(step, AgentStep)
        and step.workplace.workdir
        and (step.agent.runner or not WRITING_TOOLS.isdisjoint(step.agent.grants.builtin))
        for step in every_step(flow)
    )


def needs_sandbox(flow: Flow) -> bool:
    steps = [step for step in every_step(flow) if step.workplace.sandbox]
    if any(isinstance(step, AgentStep) and "Bash" in step.agent.grants.builtin for step in steps):
        return True
    return scripts_are_confined(flow) and any(
        any(isinstance(tool, ScriptTool) and tool.sandbox for tool in tools_of(step))
        or any(check.kind == "command" and check.sandbox for check in step.verify)
        for step in steps
    )


def missing_workdirs(plan: Plan) -> list[str]:
    """Those that nothing in the flow could create before they are needed."""
    first = plan.flow.groups[0].steps if plan.flow.groups else ()
    workdirs = {step.workplace.workdir for step in first if step.workplace.workdir}
    return sorted(workdir for workdir in workdirs if not (plan.root / workdir).is_dir())


def refuse_unsupported(plan: Plan, test: bool) -> None:
    """An option that is ignored is worse than one that is refused: a skipped gate publishes something."""
    for step in every_step(plan.flow):
        for option, used in _unsupported(plan, step, test).items():
            if used:
                raise UserError(
                    f"{step.span.path}:{step.span.line}: this version of foldrun cannot run {option}",
                    "remove it to run this flow",
                )


def _unsupported(plan: Plan, step: Step, test: bool) -> dict[str, object]:
    found: dict[str, object] = {
        "a gate or a wait": step.gates,
        "`steer:`": step.steer,
        "`budget:`": plan.flow.budget or (isinstance(step, FlowStep) and step.flow.budget),
        "profiles": plan.profile,
        "an outward tool": not test and any(tool.outward for tool in tools_of(step)),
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
