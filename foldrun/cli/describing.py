"""`foldrun describe`."""

import sys
from contextlib import redirect_stdout

import click

from foldrun.cli.common import located, print_json
from foldrun.cli.completion import targets


@click.command()
@click.argument("target", metavar="NAME", shell_complete=targets)
@click.option("--json", is_flag=True, expose_value=False, help="Print JSON, as it always does.")
def describe(target: str) -> None:
    """Print what a flow or a program takes and uses, as JSON.

    That is its arguments, agents and profiles. A program's file is imported, but the program is not run.

    \b
    Example:
      foldrun describe review.py
    """
    from foldrun.programs import describing

    with redirect_stdout(sys.stderr):
        description = describing.describe(*located(target))
    print_json(description)
