"""The commands that write starter files."""

from typing import TYPE_CHECKING

import click

from foldrun.cli.common import start_folder, workspace_root
from foldrun.diagnostics import UserError

if TYPE_CHECKING:
    from foldrun.workspace.definitions import Kind


@click.command()
@click.argument("kind", type=click.Choice(["agent", "flow", "tool", "skill"], case_sensitive=False))
@click.argument("name")
def new(kind: "Kind", name: str) -> None:
    """Write a new definition to start from.

    Outside a workspace, a new agent or flow starts one in the current folder.

    \b
    Example:
      foldrun new agent fact-checker
    """
    from foldrun.scaffold.new import create

    try:
        root = workspace_root()
    except UserError:
        if kind not in ("agent", "flow"):
            raise
        root = start_folder()
    for path in create(root, kind, name):
        click.echo(f"created {path}")
