"""The commands that drive a run."""

import sys
from typing import Any

import click

from foldrun.cli.common import json_option, workspace_root
from foldrun.cli.completion import run_ids, targets
from foldrun.diagnostics import UserError

provider_option = click.option(
    "--provider", metavar="NAME", help="Use this provider instead of the files' own."
)
quiet_option = click.option("--quiet", "-q", is_flag=True, help="Show no progress.")


@click.command()
@click.argument("name", shell_complete=targets)
@click.option("--task", metavar="TEXT", help="What to work on; every step gets it. `-` reads stdin.")
@click.option("--input", "inputs", metavar="NAME=VALUE", multiple=True, help="One of the flow's `inputs:`.")
@click.option("--test", is_flag=True, help="Describe outward calls, and write only to copies.")
@provider_option
@quiet_option
@json_option
def run(
    name: str, task: str | None, inputs: tuple[str, ...], quiet: bool, as_json: bool, **options: Any
) -> None:
    """Run a flow, or one agent.

    The result goes to stdout and progress to stderr. Where a flow and an agent share a name, write
    flow:NAME or agent:NAME.

    \b
    Examples:
      foldrun run weekly
      git diff | foldrun run reviewer --task -
    """
    from foldrun.cli.driving import drive
    from foldrun.runs.driver import Order, start
    from foldrun.workspace.text import decode

    root = workspace_root()
    task = decode(sys.stdin.buffer.read()) if task == "-" else task
    order = Order(target=name, task=task, inputs=_pairs(inputs), **options)
    drive(lambda watch: start(root, order, watch), quiet=quiet, as_json=as_json)


@click.command()
@click.argument("name", metavar="RUN", shell_complete=run_ids)
@provider_option
@quiet_option
@json_option
def resume(name: str, provider: str | None, quiet: bool, as_json: bool) -> None:
    """Go on with a run from its last journaled turn.

    Nothing that finished is paid for again.

    \b
    Example:
      foldrun resume last
    """
    from foldrun.cli.driving import drive
    from foldrun.runs import driver

    root = workspace_root()
    drive(lambda watch: driver.resume(root, name, watch, provider=provider), quiet=quiet, as_json=as_json)


def _pairs(inputs: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in inputs:
        name, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"--input {text} has no value", f"write --input {text}=VALUE")
        if name.strip() in pairs:
            raise UserError(f"--input {name} is given twice", "give a list as JSON, such as '[1, 2]'")
        pairs[name.strip()] = value
    return pairs
