"""`foldrun plan`, `graph` and `describe`, which show a flow without running it."""

import sys
from contextlib import redirect_stdout

import click

from foldrun.cli.common import (
    json_option,
    locate_target,
    print_json,
    target_argument,
    workspace_root,
)


@click.command()
@target_argument
@click.option("--profile", metavar="NAME", help="Bind roles by this profile.")
@click.option("--provider", metavar="NAME", help="Use this provider's models and prices.")
@json_option
def plan(target: str, profile: str | None, provider: str | None, as_json: bool) -> None:
    """Show a flow's models and tools, what it is likely to cost, and the most that it can.

    Needs no key and runs nothing.

    \b
    Example:
      foldrun plan weekly
    """
    from foldrun.runs.estimates.likely import report_plan
    from foldrun.workspace.resolving import load_plan

    summary = report_plan(load_plan(workspace_root(), target)[0], profile, provider)
    if as_json:
        print_json(summary)
    else:
        from foldrun.cli.view.flows import print_plan

        print_plan(summary)


@click.command()
@target_argument
@click.option(
    "--format", "form", type=click.Choice(["tree", "mermaid"]), default="tree", help="How to draw it."
)
@click.option("--mermaid", is_flag=True, help="Short for --format mermaid.")
def graph(target: str, form: str, mermaid: bool) -> None:
    """Draw a flow as a tree, or as Mermaid for a pull request.

    \b
    Example:
      foldrun graph weekly --mermaid
    """
    from foldrun.analysis.outline import outline_flows
    from foldrun.cli.view import Screen
    from foldrun.cli.view.flows import Flowchart, tree_lines
    from foldrun.workspace.resolving import load_plan

    flows, screen = outline_flows(load_plan(workspace_root(), target)[0].flow), Screen(err=False)
    screen.print(*(Flowchart(flows).lines if mermaid or form == "mermaid" else tree_lines(flows, screen)))


@click.command()
@target_argument
@click.option("--json", is_flag=True, expose_value=False, help="Print JSON, as it always does.")
def describe(target: str) -> None:
    """Print what a flow or a program takes and uses, as JSON.

    That is its arguments, agents and profiles. A program's file is imported, but the program is not run.

    \b
    Example:
      foldrun describe review.py
    """
    from foldrun import api

    with redirect_stdout(sys.stderr):
        description = api.describe(*locate_target(target))
    print_json(description)
