"""What the shell offers for a command's arguments."""

from contextlib import closing, suppress
from pathlib import Path

import click

from foldrun.diagnostics import UserError


def targets(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from foldrun.workspace.index import Workspace

    with suppress(UserError):
        workspace = Workspace(_root(ctx))
        names = (entry.name for entry in (*workspace.entries("flow"), *workspace.entries("agent")))
        return [name for name in dict.fromkeys(names) if name.startswith(typed) and name.isprintable()]
    return []


def run_ids(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from foldrun.journal.store import Journal

    with suppress(UserError), closing(Journal(_root(ctx))) as journal:
        return [
            name for name in ("last", *(run.id for run in journal.summaries(20))) if name.startswith(typed)
        ]
    return []


def _root(ctx: click.Context) -> Path:
    from foldrun.workspace.root import find_root

    return find_root(Path(ctx.find_root().params.get("folder") or ".").resolve())
