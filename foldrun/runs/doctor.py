"""What this machine can do for foldrun. Changes nothing, and holds no key's value."""

import asyncio
import sqlite3
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

from foldrun.catalog.presets import PRESETS
from foldrun.catalog.settings import ProviderSettings
from foldrun.diagnostics import UserError
from foldrun.journal.choice import VARIABLE, postgres_url
from foldrun.journal.schema import MIGRATIONS
from foldrun.providers.target import resolve
from foldrun.runners import all_runners
from foldrun.runs.model_trials import Trial, configured_routes, try_models
from foldrun.system.probing import Probe, probed
from foldrun.system.sandbox import require_sandbox
from foldrun.system.secrets import Secrets

EXTRAS = {
    "local": "xllamacpp",
    "lsp": "pygls",
    "server": "sse_starlette",
    "otel": "opentelemetry.sdk",
    "cluster": "temporalio",
}


class Provider(Struct, frozen=True):
    name: str
    usable: bool  # it has an address and any key that it needs; it has not been called
    problem: str | None = None


class Sandbox(Struct, frozen=True):
    usable: bool
    problem: str | None = None


class JournalState(Struct, frozen=True):
    path: str
    runs: int | None
    problem: str | None = None


class Checkup(Struct, frozen=True, kw_only=True):
    workspace: str | None
    runners: list[Probe]
    providers: list[Provider]
    keys: dict[str, bool]
    sandbox: Sandbox
    extras: dict[str, bool]
    journal: JournalState | None
    models: list[Trial] | None  # None unless they were called


async def examine(folder: Path, *, is_workspace: bool, call_models: bool, seconds: float) -> Checkup:
    secrets = Secrets(folder)
    routes = configured_routes(folder if is_workspace else None)
    runners, sandbox, trials = await asyncio.gather(
        asyncio.gather(*(probed(runner, version=True, seconds=seconds) for runner in all_runners())),
        asyncio.to_thread(_sandbox),
        try_models(routes if call_models else [], folder, secrets, seconds),
    )
    providers = (_provider(route.settings, route.label, secrets) for route in routes)
    return Checkup(
        workspace=str(folder) if is_workspace else None,
        runners=sorted(runners, key=lambda runner: (not runner.installed, runner.name)),
        providers=list(dict.fromkeys(providers)),
        keys={p.key_variable: bool(secrets.get(p.key_variable)) for p in PRESETS.values() if p.key_variable},
        sandbox=sandbox,
        extras={extra: _is_installed(module) for extra, module in EXTRAS.items()},
        journal=await asyncio.to_thread(_journal, folder) if is_workspace else None,
        models=trials if call_models else None,
    )


def _provider(settings: ProviderSettings, label: str, secrets: Secrets) -> Provider:
    try:
        target = resolve(settings, secrets.get)
    except UserError as error:
        return Provider(label or settings.name or "default", False, f"{error.message}; {error.hint}")
    return Provider(label or target.name, True)


def _sandbox() -> Sandbox:
    try:
        require_sandbox()
    except UserError as error:
        return Sandbox(False, f"{error.message}; {error.hint}")
    return Sandbox(True)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent is missing
        return False


def _journal(folder: Path) -> JournalState:
    """Only read, since the journal's own class would create or migrate it."""
    try:
        url = postgres_url()
        return _postgres_journal(url) if url else _sqlite_journal(folder / ".foldrun" / "journal.db")
    except UserError as error:
        return JournalState(VARIABLE, None, f"{error.message}; {error.hint}")


def _postgres_journal(url: str) -> JournalState:
    from foldrun.journal.postgres_link import Link

    with closing(Link(url)) as link:
        [(runs,)] = link.execute("SELECT count(*) FROM runs") if link.version() else [(0,)]
        return JournalState(link.name, runs)


def _sqlite_journal(file: Path) -> JournalState:
    if not file.exists():
        return JournalState(str(file), 0)
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as db:
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > len(MIGRATIONS):
                return JournalState(str(file), None, "it was written by a newer foldrun; upgrade foldrun")
            runs = db.execute("SELECT count(*) FROM runs").fetchone()[0] if version else 0
    except sqlite3.DatabaseError as error:
        return JournalState(str(file), None, f"it cannot be read: {error}")
    return JournalState(str(file), runs)
