"""`foldrun init` and `new`, which write starter files."""

from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

import click

from foldrun.cli.common import open_journal, start_folder, workspace_root
from foldrun.diagnostics import UserError

if TYPE_CHECKING:
    from foldrun.workspace.names import DefinitionKind


@click.command()
@click.argument("folder", default=".", type=click.Path(path_type=Path))
@click.option(
    "--from",
    "sample",
    type=click.Choice(
        ["weekly", "review", "leads", "invoices", "research", "digest", "triage", "implement", "blank"],
        case_sensitive=False,
    ),
    default="weekly",
    help="The example to start from, or blank for none.",
)
@click.option("--github", is_flag=True, help="Also write a GitHub Actions file that checks the workspace.")
def init(folder: Path, sample: str, github: bool) -> None:
    """Start a workspace in FOLDER, or here.

    It holds one example flow. Files that exist are left as they are.

    \b
    Examples:
      foldrun init desk
      foldrun init --from review
    """
    from foldrun.scaffold import create_workspace

    root = start_folder() / folder
    written, kept = create_workspace(root, sample, github=github)
    for path in written:
        click.echo(f"created {path}")
    for path in kept:
        click.echo(f"kept    {path}, which was there already")
    for path, line in ((".gitignore", ".env"), (".prettierignore", "flows/")):
        if path in kept and line.encode() not in (root / path).read_bytes():
            click.echo(f"note: add {line} to your {path}")
    there = "" if folder == Path() else f"cd {quote(str(folder))} && "
    if sample == "blank":
        click.echo(f"\nNext: {there}foldrun new flow NAME")
        return
    then = "run weekly" if sample == "weekly" else "eval"
    click.echo(f"\nNext: {there}foldrun check && foldrun {then}")
    if sample != "weekly":
        click.echo(f"README.{sample}.md says how to run it.")


@click.command()
@click.argument("kind", type=click.Choice(["agent", "flow", "tool", "skill", "eval"], case_sensitive=False))
@click.argument("name", required=False)
@click.option("--from", "run", metavar="RUN", help="For an eval: make a case of this run and its replies.")
def new(kind: "DefinitionKind", name: str | None, run: str | None) -> None:
    """Write a new definition to start from.

    Outside a workspace, a new agent or flow starts one in the current folder.

    \b
    Examples:
      foldrun new agent fact-checker
      foldrun new eval --from last
    """
    from foldrun.scaffold import create_definition

    if run is not None:
        if kind != "eval":
            raise UserError("--from makes an eval", "write: foldrun new eval --from RUN")
        _new_case(run, name)
        return
    if name is None:
        raise UserError(f"the new {kind} needs a name", f"write: foldrun new {kind} NAME")
    try:
        root = workspace_root()
    except UserError:
        if kind not in ("agent", "flow"):
            raise
        root = start_folder()
    for path in create_definition(root, kind, name):
        click.echo(f"created {path}")


def _new_case(run: str, name: str | None) -> None:
    from foldrun.cli.view import one_line
    from foldrun.evals.from_run import add_case

    written = add_case(open_journal(), run, name)
    click.echo(f"added a case to {one_line(written.path)}")
    for note in written.notes[:10]:
        click.echo(f"note: {one_line(note)}")
    click.echo(f"\nNext: foldrun eval {written.eval}")
