"""What this machine can do for foldrun. The report changes nothing, and never contains an API key."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

from foldrun.catalog.providers import PRESETS, ProviderSettings, models_of, preset_name
from foldrun.diagnostics import UserError
from foldrun.journal import sqlite
from foldrun.journal.store import URL_VARIABLE, postgres_url
from foldrun.messages import ModelRequest, Reply, ToolSpec, User
from foldrun.providers.choice import Variables
from foldrun.providers.endpoint import Endpoint
from foldrun.providers.registry import Providers
from foldrun.providers.target import resolve
from foldrun.runners import all_runners
from foldrun.runs.conformance import Check, Conformance
from foldrun.runs.notifications import label_of
from foldrun.system.channels import services_of
from foldrun.system.cli_probe import Probe, probe
from foldrun.system.sandbox import require_sandbox
from foldrun.system.secrets import Secrets
from foldrun.workspace.plan import ModelChoice, ModelTables, models_used
from foldrun.workspace.resolving.agents import AgentResolver
from foldrun.workspace.resolving.flows import FlowResolver
from foldrun.workspace.resolving.index import Lookup, Workspace
from foldrun.workspace.resolving.routes import ModelRouter, Route

EXTRAS = {
    "local": "xllamacpp",
    "lsp": "pygls",
    "server": "sse_starlette",
    "otel": "opentelemetry.sdk",
    "cluster": "temporalio",
}
_WORD = "ready"
_TOOL = ToolSpec(
    "echo",
    "Repeats a word.",
    {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
)


class ProviderState(Struct, frozen=True):
    name: str
    usable: bool  # it has an address and any key that it needs; it has not been called
    problem: str | None = None


class ChannelState(Struct, frozen=True):
    name: str
    services: list[str]  # none of them has been contacted
    problem: str | None = None


class SandboxState(Struct, frozen=True):
    usable: bool
    problem: str | None = None


class JournalState(Struct, frozen=True):
    path: str
    runs: int | None
    problem: str | None = None


class ModelTrial(Struct, frozen=True):
    provider: str
    model: str
    ok: bool
    problem: str | None = None
    checks: tuple[Check, ...] = ()  # filled in only by --conformance


class Checkup(Struct, frozen=True, kw_only=True):
    workspace: str | None
    runners: list[Probe]
    providers: list[ProviderState]
    keys: dict[str, bool]
    channels: list[ChannelState]
    sandbox: SandboxState
    extras: dict[str, bool]
    journal: JournalState | None
    models: list[ModelTrial] | None  # None unless they were called


async def examine(
    folder: Path,
    *,
    is_workspace: bool,
    call_models: bool,
    seconds: float,
    conformance: bool = False,
    provider: str | None = None,
) -> Checkup:
    secrets = Secrets(folder)
    routes = _configured_routes(folder if is_workspace else None, provider)
    tried = routes if call_models else []
    if conformance:
        tried = _conformance_routes(routes, secrets, provider)
    runners, sandbox, trials = await asyncio.gather(
        asyncio.gather(*(probe(runner, version=True, seconds=seconds) for runner in all_runners())),
        asyncio.to_thread(_sandbox),
        _try_models(tried, folder, secrets, seconds, conformance),
    )
    providers = (_provider(route.settings, route.label, secrets) for route in routes)
    return Checkup(
        workspace=str(folder) if is_workspace else None,
        runners=sorted(runners, key=lambda runner: (not runner.installed, runner.name)),
        providers=list(dict.fromkeys(providers)),
        keys={name: bool(secrets.get(name)) for preset in PRESETS.values() for name in preset.key_variables},
        channels=list(_channels(folder, secrets)) if is_workspace else [],
        sandbox=sandbox,
        extras={extra: _is_installed(module) for extra, module in EXTRAS.items()},
        journal=await asyncio.to_thread(_journal_state, folder) if is_workspace else None,
        models=trials if call_models or conformance else None,
    )


def _provider(settings: ProviderSettings, label: str, secrets: Secrets) -> ProviderState:
    try:
        target = resolve(settings, Variables.of(secrets))
    except UserError as error:
        return ProviderState(label or settings.name or "default", False, _problem(error))
    return ProviderState(label or target.name, True)


def _channels(root: Path, secrets: Secrets) -> Iterator[ChannelState]:
    workspace = Workspace(root)
    flows = (workspace.definition("flow", entry.path) for entry in workspace.entries("flow"))
    for file in (workspace.defaults, *flows):
        for index, written in enumerate(file.settings.notify.to if file.settings.notify else (), 1):
            name = f"{label_of(written, index)} in {file.path}"
            try:
                services = services_of(secrets.expand(written))
            except UserError as error:
                yield ChannelState(name, [], _problem(error))
            else:
                yield ChannelState(name, [str(service.service_name) for service in services])


def _sandbox() -> SandboxState:
    try:
        require_sandbox()
    except UserError as error:
        return SandboxState(False, _problem(error))
    return SandboxState(True)


def _journal_state(folder: Path) -> JournalState:
    place = URL_VARIABLE
    try:
        if url := postgres_url():
            from foldrun.journal import postgres

            return JournalState(*postgres.count_runs(url))
        place = str(file := folder / ".foldrun" / "journal.db")
        return JournalState(place, sqlite.count_runs(file))
    except UserError as error:
        return JournalState(place, None, _problem(error))


def _problem(error: UserError) -> str:
    return "; ".join(filter(None, (error.message, error.hint)))


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is not installed
        return False


def _configured_routes(root: Path | None, provider: str | None) -> list[Route]:
    """The routes of every agent and flow, with their fallbacks, or the default route if there are none."""
    if root is None:
        return ModelRouter(ModelTables(), provider, None).routes(ModelChoice())
    lookup = Lookup(Workspace(root))
    agents = AgentResolver(lookup)
    flows, entries = FlowResolver(lookup, agents), lookup.workspace.entries
    found = [*map(flows.of_agent, entries("agent")), *map(flows.resolve, entries("flow"))]
    choices = [choice for flow in found for choice in models_used(flow)]
    routing = ModelRouter(agents.model_tables(), provider, None)
    choices = choices if found else [ModelChoice(provider=agents.provider(None))]
    return [route for choice in choices for route in routing.routes(choice)]


def _conformance_routes(configured: Sequence[Route], secrets: Secrets, provider: str | None) -> list[Route]:
    """The cheapest model of each provider that is named or has a key."""
    named = [
        route for route in configured if route.settings.name not in (None, "auto") or route.settings.base_url
    ]
    routes = [Route(r.settings, "fast" if models_of(r.settings) else r.word, None, r.label) for r in named]
    taken = {preset_name(route.settings) for route in named if not route.settings.base_url}
    for name, preset in () if provider else PRESETS.items():
        if name not in taken and preset.models and any(map(secrets.get, preset.key_variables)):
            routes.append(Route(ProviderSettings(name=name), "fast", None))
    return routes


async def _try_models(
    routes: Sequence[Route], root: Path, secrets: Secrets, seconds: float, conformance: bool
) -> list[ModelTrial]:
    """Have each distinct model make one tool call, or take the conformance checks."""
    refused: dict[ModelTrial, None] = {}
    reachable: dict[tuple[Endpoint, str], str | None] = {}
    async with aclosing(
        Providers(Variables.of(secrets), secrets.withhold, lambda *_: None, root)
    ) as providers:
        for route in routes:
            try:
                endpoint = providers.endpoint(route.settings)
                reachable.setdefault((endpoint, endpoint.model_id(route.word)), route.effort)
            except UserError as error:
                name = route.label or route.settings.name or "default"
                refused[ModelTrial(name, route.word, False, secrets.mask(error.message))] = None

        async def trial(endpoint: Endpoint, model: str, effort: str | None) -> ModelTrial:
            checks: tuple[Check, ...] = ()
            if conformance:
                checks = await Conformance(endpoint, model, seconds, secrets.mask).run()
                failed = ", ".join(check.name for check in checks if check.status == "failed")
                problem = f"failed: {failed}" if failed else None
            else:
                problem = await _try(endpoint, model, effort, seconds)
            return ModelTrial(endpoint.name, model, not problem, problem and secrets.mask(problem), checks)

        return [*await asyncio.gather(*(trial(*at, effort) for at, effort in reachable.items())), *refused]


async def _try(endpoint: Endpoint, model: str, effort: str | None, seconds: float) -> str | None:
    request = ModelRequest(
        model=model,
        system="You are testing a tool.",
        messages=[User(f"Call {_TOOL.name} with the word {_WORD}.")],
        tools=(_TOOL,),
        effort=effort,
    )
    retry_reasons: list[str] = []
    try:
        async with asyncio.timeout(seconds):
            return _fault_in(await endpoint.complete(request, lambda reason, _: retry_reasons.append(reason)))
    except TimeoutError:
        return "; ".join([f"no reply within {seconds:g}s", *retry_reasons[-1:]])
    except UserError as error:
        return _problem(error)


def _fault_in(reply: Reply) -> str | None:
    call = next((call for call in reply.message.calls if call.name == _TOOL.name), None)
    if call is None:
        return "it replied, but did not call the tool"
    with suppress(ValueError, TypeError, KeyError):
        if isinstance(json.loads(call.arguments)["word"], str):
            return None
    return "it called the tool with arguments that do not fit its schema"
