"""Checks that a plan's keys, prices, folders, sandbox and coding CLIs are there before anything is spent."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from foldrun.catalog.providers import ProviderSettings
from foldrun.diagnostics import UserError
from foldrun.engine.models import Models
from foldrun.journal.stored import RunSpec
from foldrun.messages import Usage
from foldrun.providers.choice import Variables, choose
from foldrun.providers.registry import Providers
from foldrun.system.secrets import Secrets
from foldrun.workspace.plan import (
    AgentStep,
    CliStep,
    Flow,
    FlowStep,
    McpTool,
    ModelChoice,
    Plan,
    ScriptTool,
    Verify,
    checks_are_confined,
    declared_steps,
    every_step,
    models_used,
    scripts_are_confined,
    tools_of,
)

PROBE_SECONDS = 20


def slots_of(flow: Flow, own_name: str = "root") -> dict[str, bool]:
    """Each agent of each flow, as `root/writer` or `review/writer`, and whether it is steerable."""
    nested = [
        (step.flow.name, step.flow)
        for step in every_step(flow)
        if isinstance(step, FlowStep) and not step.is_pipeline
    ]
    return {
        f"{name}/{step.name}": step.agent.steerable
        for name, each in [(own_name, flow), *nested]
        for listed in declared_steps(each)
        for step in (listed, listed.on_fail, *(listed.delegates if isinstance(listed, AgentStep) else ()))
        if isinstance(step, AgentStep)
    }


def needs_sandbox(flow: Flow, test: bool, checks_result: bool) -> bool:
    """In a test run, the sandbox is also what keeps any process from the real workspace."""
    steps = [step for step in every_step(flow) if step.workplace.sandbox]
    if any(
        isinstance(step, AgentStep) and "Bash" in step.agent.grants.builtin and not isinstance(step, CliStep)
        for step in steps
    ):
        return True
    scripts = (isinstance(tool, ScriptTool) and tool.sandbox for step in steps for tool in tools_of(step))
    checks = (
        check.kind == "command" and check.sandbox
        for step in steps
        for check in (*step.verify, *step.commands.values(), *step.exit_commands.values())
    )
    if test:
        tools = [tool for step in steps if not isinstance(step, CliStep) for tool in tools_of(step)]
        started = (
            tool.sandbox and not tool.outward
            if isinstance(tool, ScriptTool)
            else isinstance(tool, McpTool) and tool.command
            for tool in tools
        )
        return any(started) or any(checks) or (checks_result and bool(steps))
    return (scripts_are_confined(flow) and any(scripts)) or (checks_are_confined(flow) and any(checks))


def require_workplaces(plan: Plan, spec: RunSpec, checks: Sequence[Verify] = ()) -> None:
    """`checks` are an eval's assertions on the result."""
    # Only the first group is checked, since an earlier step may create a later group's workdir.
    for step in plan.flow.groups[0].steps if plan.flow.groups else ():
        if (workdir := step.workplace.workdir) and not (plan.root / Path(workdir).expanduser()).is_dir():
            hint = "it is a path from the workspace's root"
            raise UserError(f"the workdir {workdir} is not a folder", hint)
    if needs_sandbox(plan.flow, spec.test, any(check.kind == "command" for check in checks)):
        from foldrun.system.sandbox import require_sandbox

        require_sandbox()


def providers_taken(plan: Plan, spec: RunSpec, models: Models) -> str:
    """Name the providers and coding CLIs that the run will call. Raises UserError if one is unusable."""
    if not plan.flow.groups:  # a program, whose agents are not known yet
        with suppress(UserError):
            return models.resolve(ModelChoice(provider=plan.provider)).endpoint.label
    return "; ".join([*_models_taken(plan, spec, models), *_runners_taken(plan, spec)])


def start_refusal(plan: Plan) -> UserError | None:
    """What would refuse a run with no options now. A coding CLI is looked for, but not started."""
    spec, variables = RunSpec(target=plan.target, date=""), Variables.of(Secrets(plan.root))
    models = Models(Providers(variables, lambda key: None, lambda *_: None), plan, None, None)
    try:
        _models_taken(plan, spec, models)
        require_workplaces(plan, spec)
    except UserError as error:
        return error
    for step in (step for step in every_step(plan.flow) if isinstance(step, CliStep)):
        from foldrun.workspace.resolving.runner_calls import runner_of

        if not shutil.which((runner := runner_of(step)).program):
            return UserError(f"{runner.program} is not on PATH", runner.install)
    return None


def _models_taken(plan: Plan, spec: RunSpec, models: Models) -> list[str]:
    endpoints = dict.fromkeys(models.resolve(choice).endpoint for choice in models_used(plan.flow))
    for endpoint in endpoints:
        endpoint.require_installed()
    labels = dict.fromkeys(endpoint.label for endpoint in endpoints)
    for choice in _under_a_budget(plan.flow, "" in spec.budgets):
        for candidate in models.candidates(choice):
            if candidate.endpoint.cost(candidate.model, Usage(1, 1)) is None:
                raise UserError(
                    f"a budget cannot hold on {candidate.model}, whose price is not known",
                    f"add `prices: {{{candidate.model}: {{input: N, output: N}}}}` to its provider",
                )
    return list(labels)


def providers_foreseen(plan: Plan, provider: str | None, profile: str | None) -> tuple[list[str], str | None]:
    """For `plan`: what a run's first line would say, and the preset that a key chooses. Nothing is called."""
    variables = Variables.of(Secrets(plan.root))
    models = Models(Providers(variables, lambda key: None, lambda *_: None), plan, provider, profile)
    labels: dict[str, None] = {}
    for choice in models_used(plan.flow):
        try:
            labels[models.resolve(choice).endpoint.label] = None
        except UserError as error:
            labels[f"none: {error.message}"] = None
    try:
        return list(labels), choose(ProviderSettings(), variables).name
    except UserError:
        return list(labels), None


def _under_a_budget(flow: Flow, stated: bool) -> Iterator[ModelChoice]:
    if stated or flow.budget is not None:
        yield from models_used(flow)
        return
    for step in every_step(flow):
        if isinstance(step, FlowStep) and step.flow.budget is not None:
            yield from models_used(step.flow)
        elif isinstance(step, AgentStep) and step.agent.budget is not None and not isinstance(step, CliStep):
            yield from (step.model, *(colleague.model for colleague in step.agent.colleagues))


def _runners_taken(plan: Plan, spec: RunSpec) -> list[str]:
    steps = [step for step in every_step(plan.flow) if isinstance(step, CliStep)]
    if not steps:
        return []
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from foldrun.system.cli_probe import probe
    from foldrun.workspace.resolving.runner_calls import runner_of

    for step in steps if "" in spec.budgets else ():
        if not (runner_of(step).reports_cost or step.trusted):
            hint = f"drop --budget, or give {step.name} `trust-runner: true` to leave its cost uncounted"
            raise UserError(f"a budget cannot hold on {step.runner}, which reports no cost", hint)
    runners = list({runner.name: runner for runner in map(runner_of, steps)}.values())
    with ThreadPoolExecutor() as pool:
        probes = pool.map(asyncio.run, (probe(r, version=False, seconds=PROBE_SECONDS) for r in runners))
    for runner, found in zip(runners, probes, strict=True):
        if not found.usable:
            hint = "sign in to it, and see `foldrun doctor`" if found.installed else runner.install
            raise UserError(f"the runner {runner.name} cannot be used: {found.problem}", hint)
    return [f"the {runner.name} CLI" for runner in runners]
