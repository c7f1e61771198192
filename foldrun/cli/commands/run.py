"""`foldrun run`, `resume` and `rerun`."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import msgspec

from foldrun.cli.common import (
    TextCommand,
    json_option,
    locate_target,
    open_journal,
    quiet_option,
    run_argument,
    target_argument,
    text_or_stdin,
    this_user,
    workspace_root,
)
from foldrun.diagnostics import UserError


def _dollars(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if 0 <= (amount := float(text.strip().removeprefix("$"))) < math.inf:
            return amount
    raise click.BadParameter(f"{text!r} is not an amount of dollars, such as 2 or 0.50")


def _inputs(ctx: click.Context, param: click.Parameter, inputs: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in inputs:
        name, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"--input {text} has no value", f"write --input {text}=VALUE")
        if name.strip() in pairs:
            raise UserError(f"--input {name} is given twice", "give a list as JSON, such as '[1, 2]'")
        pairs[name.strip()] = value
    return pairs


def _answers(given: str) -> dict[str, str | bool]:
    from foldrun.workspace.text import read_text

    text = read_text(Path(given[1:])) if given.startswith("@") else text_or_stdin(given)
    try:
        answers = msgspec.json.decode(text, type=dict[str, str | bool | int | float])
    except msgspec.DecodeError as error:
        raise UserError(f"--answers cannot be read: {error}", 'write it as {"ship": "yes"}') from None
    return {key: value if isinstance(value, str | bool) else str(value) for key, value in answers.items()}


task_option = click.option(
    "--task",
    metavar="TEXT",
    callback=lambda ctx, param, text: text and text_or_stdin(text),
    help="What to work on; every step gets it. `-` reads stdin.",
)
input_option = click.option(
    "--input",
    "inputs",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_inputs,
    help="One of a flow's `inputs:`, or a program's argument. Repeat for more.",
)
budget_option = click.option(
    "--budget", metavar="DOLLARS", callback=_dollars, help="The most to spend in all."
)
profile_option = click.option("--profile", metavar="NAME", help="Bind the roles as this profile does.")
provider_option = click.option("--provider", metavar="NAME", help="Use this provider, not the files' own.")
test_option = click.option("--test", is_flag=True, help="Describe outward calls, and write only to copies.")
sample_option = click.option(
    "--sample",
    metavar="N",
    type=click.IntRange(min=1),
    help="Test N items of each fan-out, and project the whole run's cost and time.",
)
batch_option = click.option("--batch", is_flag=True, help="Send fan-outs' calls in batches, at half price.")
wait_option = click.option("--wait", is_flag=True, help="Wait for batches to end, instead of parking.")


@click.command(cls=TextCommand)
@target_argument
@task_option
@input_option
@budget_option
@profile_option
@provider_option
@test_option
@batch_option
@wait_option
@sample_option
@click.option("--fresh", is_flag=True, help="Pay again for the replies that `reuse:` would take.")
@click.option(
    "--mark-seen", is_flag=True, help="Run no step, and count today's `each: new` items as finished."
)
@click.option("--host-session", metavar="ID", help="Your own coding-CLI session, for a program to fork.")
@click.option("--record", metavar="FILE", type=Path, help="Keep the run's requests and results in FILE.")
@click.option("--replay", metavar="FILE", type=Path, help="Run from a recording: no key, network or script.")
@quiet_option
@json_option
def run(wait: bool, quiet: bool, as_json: bool, **options: Any) -> None:
    """Run a flow, one agent, or a Python program.

    The result goes to stdout and progress to stderr. Where a flow and an agent share a name, write
    flow:NAME or agent:NAME.

    \b
    Examples:
      foldrun run weekly
      foldrun run triage --sample 20
      foldrun run review.py --input topic=rain
      git diff | foldrun run reviewer --task -
    """
    from foldrun.cli.foreground import drive
    from foldrun.runs.request import RunRequest, new_run_id
    from foldrun.runs.service import RunService

    root, options["target"] = locate_target(options["target"])
    request = RunRequest(id=new_run_id(), **options)

    async def start(service: RunService) -> str:
        try:
            return await service.start(request)
        except UserError as error:
            # With no terminal, as under cron, nobody may read the error, so it is also sent as a
            # notification.
            if not (request.test or request.sample or request.replay or any(map(os.isatty, range(3)))):
                from foldrun.triggers.refusals import report_command

                await report_command(root, request, error)
            raise

    drive(root, start, quiet, as_json, wait=wait)


@click.command()
@run_argument
@click.option("--answers", metavar="JSON", help="Answers by key or gate id: an object, or @FILE.")
@budget_option
@provider_option
@wait_option
@quiet_option
@json_option
def resume(name: str, answers: str | None, wait: bool, quiet: bool, as_json: bool, **changes: Any) -> None:
    """Go on with a run from its last journaled turn.

    Nothing that finished is paid for again. --budget raises the budget that ran out.

    RUN is an id, four or more of its first characters, or `last`.

    \b
    Example:
      foldrun resume last --budget 5
    """
    from foldrun.cli.foreground import drive
    from foldrun.runs.control import apply_answers
    from foldrun.runs.request import RunRequest

    root, request = workspace_root(), RunRequest(target=name, author=this_user(), **changes)
    if answers is not None:
        journal = open_journal()
        apply_answers(journal, name := journal.find(name), _answers(answers), this_user())
    drive(root, lambda service: service.resume(name, request), quiet, as_json, wait=wait)


@click.command(cls=TextCommand)
@run_argument
@click.option("--from", "redo_from", metavar="N", type=int, help="Reuse nothing from group N on.")
@task_option
@input_option
@budget_option
@profile_option
@provider_option
@test_option
@batch_option
@wait_option
@sample_option
@quiet_option
@json_option
def rerun(name: str, redo_from: int | None, wait: bool, quiet: bool, as_json: bool, **changes: Any) -> None:
    """Run again on today's files, paying only for what changed.

    It keeps that run's task and inputs unless you give others.

    RUN is an id, four or more of its first characters, or `last`.

    \b
    Example:
      foldrun rerun last --from 3
    """
    from foldrun.cli.foreground import drive
    from foldrun.runs.request import RunRequest

    root, request = workspace_root(), RunRequest(target=name, **changes)
    drive(root, lambda service: service.rerun(name, request, redo_from), quiet, as_json, wait=wait)
