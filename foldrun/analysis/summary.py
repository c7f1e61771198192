"""All that `foldrun plan` reports: each step's models, each agent's permissions, and the run's bounds."""

from collections.abc import Iterator, Mapping
from functools import cache
from math import ceil, inf

from msgspec import Struct

from foldrun.analysis.bounds import UpperBound, fewest_attempts
from foldrun.analysis.costs import Pricing
from foldrun.analysis.outline import AgentModel, FlowOutline, outline_flows
from foldrun.catalog.tools import ASK_USER
from foldrun.diagnostics import Span
from foldrun.workspace.plan import AgentStep, CliStep, Plan, Step, secrets_of
from foldrun.workspace.resolving.documents import documents_in_scope, memory_folder
from foldrun.workspace.resolving.runner_calls import planned_call, runner_of

_COUNTABLE = 2**53  # past this, a float no longer holds every whole number
_FOLDS = {"max": "folds a fan-out that has no `max:`", "fold": "folds by length and not by a number"}
_NEEDS_LIMIT = {"max": "fans out", "max-turns": "can call a tool", "max-tool-calls": "consults colleagues"}


class MinMax(Struct, frozen=True):
    min: float
    max: float | None  # None where there is no bound


class AgentPermissions(Struct, frozen=True, kw_only=True):
    tools: tuple[str, ...]
    outward: tuple[str, ...]
    asked: tuple[str, ...]  # a person approves each call of these tools
    secrets: tuple[str, ...]
    network: bool  # whether its shell may use the network


class PlanSummary(Struct, frozen=True, kw_only=True):
    flow: str
    profile: str | None
    steps: MinMax
    calls: MinMax
    cost_usd: MinMax
    unbounded: list[str]
    unpriced: list[str]
    flows: list[FlowOutline]
    agents: dict[str, AgentPermissions]
    # The providers that a run would call with the API keys that are set now, or why it could not call them.
    providers: list[str] = []


def summarize_plan(
    plan: Plan,
    profile: str | None = None,
    provider: str | None = None,
    by_key: str | None = None,
    counts: Mapping[Span, int] | None = None,
) -> PlanSummary:
    """`counts` has the number of items of each fan-out for which that is known."""
    pricing = Pricing(plan, profile, provider, by_key)
    agents = _PlanAgents(plan, pricing)
    flows = outline_flows(plan.flow, agents.models_of)
    upper = UpperBound(pricing, lambda step: bool(agents.permissions_of(step).tools), counts or {})
    most, fewest = upper.of_flow(plan.flow), fewest_attempts(plan.flow)
    unbounded = []
    for limit in sorted(upper.missing_limits):
        figures = ["attempts"] if limit.bounds_attempts else []
        if most.dollars == inf:
            figures.append("dollars")
        lack = _FOLDS[limit.key] if limit.folds else f"{_NEEDS_LIMIT[limit.key]} and has no `{limit.key}:`"
        unbounded.append(
            f"{limit.span.path}:{limit.span.line}: {limit.step} {lack}, "
            f"which leaves {' and '.join(figures)} unbounded"
        )
    if most.attempts > _COUNTABLE and not any(limit.bounds_attempts for limit in upper.missing_limits):
        unbounded.append(f"{plan.flow.span.path}: its limits multiply to more attempts than can be counted")
    return PlanSummary(
        flow=plan.flow.name,
        profile=pricing.profile,
        steps=MinMax(fewest, int(most.attempts) if most.attempts <= _COUNTABLE else None),
        calls=MinMax(min(fewest, 1), int(most.calls) if most.calls <= _COUNTABLE else None),
        cost_usd=MinMax(0, ceil(round(most.dollars * 100, 6)) / 100 if most.dollars <= _COUNTABLE else None),
        unbounded=unbounded,
        unpriced=list(upper.unpriced),
        flows=flows,
        agents=agents.permissions,
    )


class _PlanAgents:
    """Works out models step by step, and collects the permissions of each agent that it meets."""

    def __init__(self, plan: Plan, pricing: Pricing) -> None:
        self._plan, self._pricing = plan, pricing
        self._has_documents = cache(lambda folder: bool(documents_in_scope(plan.root, plan.library, folder)))
        self.permissions: dict[str, AgentPermissions] = {}

    def models_of(self, step: Step) -> tuple[AgentModel, ...]:
        parts = [(step.on_fail, "on-fail")]
        if isinstance(step, AgentStep):
            parts = [(step, "step"), *parts, *((delegate, "delegate") for delegate in step.delegates)]
        return tuple(self._model(each, part) for each, part in parts if each)

    def _model(self, step: AgentStep, part: str) -> AgentModel:
        self.permissions_of(step)
        choice, runner, call = step.model, None, None
        if isinstance(step, CliStep):
            runner, call = runner_of(step), planned_call(step, self._plan, self._pricing.profile)
        candidates = () if runner else self._pricing.candidates(choice)
        chosen = call or candidates[0]
        return AgentModel(
            agent=step.name,
            part=part,
            asked=choice.model,
            model=chosen.model,
            model_from=choice.model_from,
            effort=chosen.effort,
            effort_from=chosen.effort and (choice.effort_from or "profile"),
            candidates=candidates,
            runner=runner.name if runner else None,
            command=runner.command(call).argv if runner and call else None,
        )

    def permissions_of(self, step: AgentStep) -> AgentPermissions:
        agent, grants = step.agent, step.agent.grants
        if agent.name not in self.permissions:
            of_tools = (name for tool in grants.declared for name in secrets_of(tool))
            self.permissions[agent.name] = AgentPermissions(
                tools=tuple(tool for tool in dict.fromkeys(self._tools(step)) if tool not in grants.denied),
                outward=tuple(tool.name for tool in grants.declared if tool.outward),
                asked=tuple(sorted(grants.asked)),
                secrets=tuple(sorted({*agent.secrets, *of_tools})),
                network=agent.network,
            )
        return self.permissions[agent.name]

    def _tools(self, step: AgentStep) -> Iterator[str]:
        """Those that it is granted, then those that come with its documents, its keys and its runner."""
        agent = step.agent
        yield from agent.grants.builtin
        yield from (tool.name for tool in agent.grants.declared)
        if not isinstance(step, CliStep):
            if agent.skills or self._has_documents(agent.folder):
                yield "open_document"
            if memory_folder(self._plan.root, agent.folder):
                yield "remember"
        if agent.can_ask_user:
            yield ASK_USER
        yield from (f"consult {colleague.name}" for colleague in agent.colleagues)
        if isinstance(step, CliStep) and step.trusted:
            yield f"whatever {step.runner} allows"
