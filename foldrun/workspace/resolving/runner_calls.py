"""A step's call of a coding CLI, as planned. A run adds the prompt, folders and session."""

from pathlib import Path

from foldrun.catalog.models import parse_candidate, tier_of
from foldrun.catalog.tools import BUILTIN, UNGRANTED
from foldrun.diagnostics import UserError
from foldrun.runners import runner_named
from foldrun.runners.base import CliCall, GrantedServer, Runner
from foldrun.workspace.plan import CliStep, McpTool, ModelTables
from foldrun.workspace.resolving.routes import role_key, roles_of


def runner_of(step: CliStep) -> Runner:
    if runner := runner_named(step.runner):
        return runner
    raise UserError(f"no runner is named {step.runner!r}", "`foldrun doctor` lists them")


def planned_call(step: CliStep, tables: ModelTables, profile: str | None) -> CliCall:
    agent, runner = step.agent, runner_of(step)
    word, effort, provider = step.model.model, step.model.effort, ""
    roles = roles_of(tables, profile)
    if candidates := roles.get(role_key(word)):
        provider, word, bound_effort = parse_candidate(candidates[0])
        effort = effort or bound_effort
    effort = "low" if effort == "minimal" else effort  # "low" is the lowest effort that every CLI accepts
    model: str | None = word
    if tier := tier_of(word):  # where no file names a tier, the CLI uses its own setting
        model = None if step.model.model_from == "default" else runner.tiers.get(tier)
    servers = [tool for tool in agent.grants.declared if isinstance(tool, McpTool)]
    return CliCall(
        prompt="<prompt>",
        system="<system prompt>",
        model=model,
        provider=provider or None,
        effort=effort if runner.takes_effort else None,
        tools=agent.grants.builtin,
        servers=tuple(_server(tool, agent.grants.denied) for tool in servers),
        network=agent.network,
        trusted=step.trusted,
        cwd=Path(step.workplace.workdir or "<working folder>"),
        scratch=Path("<scratch>"),
        sessions=Path("<sessions>"),
        new_session="<new session>",
        session=step.session,
        fork=step.session is not None,
        own_session=step.session is None,
    )


def _server(tool: McpTool, denied: frozenset[str]) -> GrantedServer:
    prefix = f"mcp__{tool.name}__"
    return GrantedServer(
        name=tool.name,
        command=(tool.command, *tool.args) if tool.command else (),
        env={name: f"${{{name}}}" for name in tool.secrets} | tool.env,
        url=tool.url,
        headers=tool.headers,
        only=tool.only,
        denied=tuple(sorted({name.removeprefix(prefix) for name in denied} - {*BUILTIN, *UNGRANTED})),
    )
