"""`foldrun describe`."""

import sys
from contextlib import redirect_stdout

import click

from foldrun.cli.common import json_option, located, print_json
from foldrun.cli.completion import targets


@click.command()
@click.argument("target", metavar="NAME", shell_complete=targets)
@json_option
def describe(target: str, as_json: bool) -> None:
    """Print the arguments, agents and profiles of a flow or a program, as JSON.

    A program's file is imported, but the program is not run.

    \b
    Example:
      foldrun describe review.py
    """
    from foldrun.programs import describing

    with redirect_stdout(sys.stderr):
        description = describing.describe(*located(target))
    print_json(description)
