"""`foldrun runs`, `status` and `logs`, which read the journal."""

from contextlib import suppress
from pathlib import Path

import click

from foldrun.cli.common import FILE, json_option, open_journal, optional_run_argument, print_json
from foldrun.cli.view import harmless
from foldrun.diagnostics import Span, UserError


@click.command()
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1),
    help="Show only the newest N.  [default: 20; all with --json]",
)
@click.option("--prune", "age", metavar="AGE", help="Remove the runs that ended longer ago, such as 30d.")
@json_option
def runs(limit: int | None, age: str | None, as_json: bool) -> None:
    """List runs, newest first, or remove old ones.

    Pruning keeps live and parked runs, those with unfinished new items, worktrees and their branches.

    \b
    Example:
      foldrun runs --limit 5
    """
    from foldrun.cli.view.runs import print_runs
    from foldrun.runs.read import summaries

    if age is not None and limit:
        raise click.UsageError("--prune and --limit do not go together")
    if age is not None:
        _prune(_seconds(age), as_json)
    elif as_json:
        print_json(summaries(open_journal(), limit))
    else:
        print_runs(summaries(open_journal(), limit or 20))


def _seconds(age: str) -> float:
    from foldrun.workspace.text import DiagnosticError
    from foldrun.workspace.values import duration
    from foldrun.workspace.yaml_nodes import Scalar

    # The unit is required: a bare 30 would be read as seconds, and remove nearly every run.
    if age[-1:].isalpha():
        with suppress(DiagnosticError):
            return duration(Scalar(Span(""), age))
    raise click.UsageError(f"--prune needs an age above zero with its unit, such as 30d or 12h, not {age!r}")


def _prune(age: float, as_json: bool) -> None:
    from foldrun.runs.formatting import plural
    from foldrun.runs.prune import prune

    pruned = prune(open_journal(), age)
    if as_json:
        print_json(pruned)
        return
    lines = [
        f"removed {plural(len(pruned.removed), 'run')}, freeing {pruned.freed_bytes / 1e6:,.1f} MB",
        *(f"kept {kept.id}: {kept.reason}" for kept in pruned.kept),
        *(f"kept the worktree {path}" for path in pruned.worktrees),
        *pruned.notes,
    ]
    click.echo(harmless("\n".join(lines)))


@click.command()
@optional_run_argument
@click.option("--html", "page", type=FILE, help="Also write the run as one self-contained web page.")
@json_option
def status(name: str, page: Path | None, as_json: bool) -> None:
    """Show a run and each of its steps.

    RUN is an id, four or more of its first characters, or `last`, which is the default.

    \b
    Example:
      foldrun status last --json
    """
    from foldrun.cli.view.runs import print_status
    from foldrun.runs.read import record

    journal = open_journal()
    run_id = journal.find(name)
    if page:
        from foldrun.console.run_page import standalone_page
        from foldrun.system.files import write_text

        try:
            write_text(page, standalone_page(journal, run_id))
        except OSError as error:
            raise UserError(f"cannot write {page}: {error.strerror}") from error
    (print_json if as_json else print_status)(record(journal, run_id))


@click.command()
@optional_run_argument
@click.option(
    "--step", metavar="TEXT", help="Only the steps whose key holds this text, such as an agent's name."
)
@click.option("--full", is_flag=True, help="Do not shorten long texts.")
@json_option
def logs(name: str, step: str | None, full: bool, as_json: bool) -> None:
    """Show a run's trace: prompts, replies, tool calls and checks.

    RUN is an id, four or more of its first characters, or `last`, which is the default.

    \b
    Example:
      foldrun logs last --step writer --full
    """
    from foldrun.cli.view.runs import print_entries
    from foldrun.runs.read import trace

    journal = open_journal()
    run_id = journal.find(name)
    if step is not None and next(trace(journal, run_id, step), None) is None:
        click.echo(f"Nothing matches --step {step!r}. `foldrun status {run_id}` lists the steps.", err=True)
    entries = trace(journal, run_id, step)
    if as_json:
        print_json(list(entries))
    else:
        print_entries(entries, full=full)
