"""The commands that read the journal."""

from contextlib import closing
from typing import TYPE_CHECKING

import click

from foldrun.cli.common import json_option, print_json, workspace_root
from foldrun.cli.completion import run_ids

if TYPE_CHECKING:
    from foldrun.journal.store import Journal

named_run = click.argument("name", metavar="RUN", shell_complete=run_ids)
run_argument = click.argument("name", metavar="[RUN]", default="last", shell_complete=run_ids)


def open_journal() -> "Journal":
    from foldrun.journal.store import Journal

    return click.get_current_context().with_resource(closing(Journal(workspace_root())))


@click.command()
@click.option(
    "--limit", type=click.IntRange(1), help="Show only the newest N.  [default: 20; all with --json]"
)
@json_option
def runs(limit: int | None, as_json: bool) -> None:
    """List runs, newest first.

    \b
    Example:
      foldrun runs --limit 5
    """
    from foldrun.cli.view.records import print_runs
    from foldrun.runs.reading import summaries

    if as_json:
        print_json(summaries(open_journal(), limit))
    else:
        print_runs(summaries(open_journal(), limit or 20))


@click.command()
@run_argument
@json_option
def status(name: str, as_json: bool) -> None:
    """Show a run and each of its steps.

    RUN is an id, four or more of its first characters, or `last`, which is the default.

    \b
    Example:
      foldrun status last --json
    """
    from foldrun.cli.view.records import print_status
    from foldrun.runs.reading import record

    journal = open_journal()
    (print_json if as_json else print_status)(record(journal, journal.find(name)))


@click.command()
@run_argument
@click.option("--step", help="Only the steps whose key holds this text, such as an agent's name.")
@click.option("--full", is_flag=True, help="Do not shorten long texts.")
@json_option
def logs(name: str, step: str | None, full: bool, as_json: bool) -> None:
    """Show a run's trace: prompts, replies, tool calls and checks.

    \b
    Example:
      foldrun logs last --step writer --full
    """
    from foldrun.cli.view.logs import print_entries
    from foldrun.runs.trace import trace

    journal = open_journal()
    entries = trace(journal, journal.find(name), step)
    if as_json:
        print_json(list(entries))
    else:
        print_entries(entries, full=full)
