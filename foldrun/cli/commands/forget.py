"""`foldrun forget`."""

import click

from foldrun.cli.common import json_option, open_journal, print_json, target_argument
from foldrun.cli.view import harmless
from foldrun.diagnostics import UserError

SHOWN = 5


@click.command()
@target_argument
@click.option(
    "--item",
    "keys",
    metavar="KEY",
    multiple=True,
    help="Only the item with this `key:`; with none, a row's value or a file's name. Repeat for more.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_option
def forget(target: str, keys: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Make a flow's items new again.

    The next run works on them, and sends for them again.

    \b
    Example:
      foldrun forget leads --item ada@example.com
    """
    from foldrun.runs import backlog
    from foldrun.runs.formatting import plural
    from foldrun.workspace.item_keys import brief

    journal = open_journal()
    flow, items = backlog.to_forget(journal, target, keys)
    count = f"{plural(len(items), 'item')} of {flow}"
    if items and not yes:
        lines = [f"  {brief(item.value)}" for item in items[:SHOWN]]
        if len(items) > SHOWN:
            lines.append("  …")
        click.echo(harmless("\n".join(lines)), err=True)
        try:
            question = harmless(f"Forget {count}? The next run works on them, and sends for them again.")
            agreed = click.confirm(question, err=True)
        except click.Abort:
            click.echo(err=True)
            raise UserError("there was no answer, so nothing was forgotten", "--yes does not ask") from None
        if not agreed:
            raise UserError("nothing was forgotten")
    if items:
        backlog.forget(journal, flow, [item.name for item in items] if keys else None)
    if as_json:
        print_json({"flow": flow, "forgotten": len(items)})
    else:
        click.echo(harmless(f"forgot {count}"))
