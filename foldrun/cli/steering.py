"""`foldrun steer`."""

import click

from foldrun.cli.common import json_option, print_json, text_or_stdin, this_user
from foldrun.cli.reading import named_run, open_journal


@click.command()
@named_run
@click.argument("slot", required=False)
@click.argument("text", required=False)
@json_option
def steer(name: str, slot: str | None, text: str | None, as_json: bool) -> None:
    """Tell an agent of a live run something, or list the run's slots.

    The agent hears TEXT once, before its next model request. SLOT is such as root/writer, or just the
    agent's name. A TEXT of `-` is read from stdin.

    \b
    Examples:
      foldrun steer last
      foldrun steer last writer "Put the breaking change first."
    """
    from foldrun.cli.view.text import one_line
    from foldrun.runs import steering

    journal = open_journal()
    run_id = journal.find(name)
    if slot is None:
        return print_json(steering.slots(journal, run_id))
    if text is None:
        raise click.UsageError(f"give the text as well: foldrun steer {name} SLOT TEXT")
    message = steering.steer(journal, run_id, slot, text_or_stdin(text), this_user())
    if as_json:
        return print_json(message)
    return click.echo(f"{one_line(message.agent)} will hear it before its next model request", err=True)
