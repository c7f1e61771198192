"""`foldrun approve`, `reject`, `answer`, `send`, `stop` and `steer`, which act on a run under way."""

import re
from typing import TYPE_CHECKING

import click

from foldrun.cli.common import (
    TextCommand,
    json_option,
    open_journal,
    print_json,
    quiet_option,
    run_argument,
    text_or_stdin,
    this_user,
)
from foldrun.cli.view import one_line

if TYPE_CHECKING:
    from foldrun.runs.control import Verb

gate_option = click.option("--gate", metavar="ID", help="Which gate, where several are waiting.")


class _ExceptCommand(TextCommand):
    """A click option takes a fixed number of values, so the further ones of --except stay in `ctx.args`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(word.partition("=")[0] == "--except" for word in args):
            return click.Command.parse_args(self, ctx, args)
        return super().parse_args(ctx, args)


def _help(verb: "Verb", about: str, examples: tuple[str, ...]) -> str:
    arguments = "RUN is an id, four or more of its first characters, or `last`. A TEXT of `-` reads stdin."
    lines = "".join(f"\n  foldrun {verb} {example}" for example in examples)
    title = "Examples" if len(examples) > 1 else "Example"
    return f"{about}\n\n{arguments}\n\n\b\n{title}:{lines}"


def _verdict_command(verb: "Verb", about: str, *examples: str) -> click.Command:
    @click.command(verb, help=_help(verb, about, examples), cls=_ExceptCommand)
    @run_argument
    @click.option("--note", metavar="TEXT", default="", show_default=False, help="Words for the agents.")
    @gate_option
    @click.option("--all", "every", is_flag=True, help=f"{verb.capitalize()} the waiting gates at once.")
    @click.option(
        "--except", "but", metavar="GATE...", multiple=True, help="With --all: leave these waiting."
    )
    @quiet_option
    @json_option
    def command(
        name: str, note: str, gate: str | None, every: bool, but: tuple[str, ...], quiet: bool, as_json: bool
    ) -> None:
        if every and gate is not None:
            raise click.UsageError("--gate and --all do not go together")
        if but and not every:
            raise click.UsageError("--except goes with --all")
        if not every:
            return _decide_one(name, verb, note, gate, quiet, as_json)
        # An empty name is kept so that it causes an error. It may come from an unset shell variable, and
        # dropping it would decide the gate that the user meant to exclude.
        names = re.split(r",\s?|\s", " ".join([*but, *click.get_current_context().args])) if but else []
        return _decide_all(name, verb, note, names, quiet, as_json)

    return command


def _text_command(verb: "Verb", about: str, *examples: str) -> click.Command:
    @click.command(verb, help=_help(verb, about, examples), cls=TextCommand)
    @run_argument
    @click.argument("text")
    @gate_option
    @quiet_option
    @json_option
    def command(name: str, text: str, gate: str | None, quiet: bool, as_json: bool) -> None:
        _decide_one(name, verb, text, gate, quiet, as_json)

    return command


def _decide_one(name: str, verb: "Verb", text: str, gate: str | None, quiet: bool, as_json: bool) -> None:
    from foldrun.cli.foreground import drive
    from foldrun.runs.control import decide

    journal = open_journal()
    run_id = journal.find(name)
    decide(journal, run_id, verb, text_or_stdin(text), this_user(), gate)
    drive(journal.root, lambda service: service.carry_on(run_id), quiet, as_json)


def _decide_all(name: str, verb: "Verb", note: str, but: list[str], quiet: bool, as_json: bool) -> None:
    from foldrun.cli.foreground import drive
    from foldrun.cli.view.runs import print_bulk_decision
    from foldrun.runs.control import decide_all

    journal = open_journal()
    run_id = journal.find(name)
    done = decide_all(journal, run_id, verb, text_or_stdin(note), this_user(), but)
    print_bulk_decision(verb, done)
    held = [gate.id for gate in done.excepted]
    drive(journal.root, lambda service: service.carry_on(run_id), quiet, as_json, held)


approve = _verdict_command(
    "approve",
    "Approve what a run waits for, and carry it on.\n\n--all leaves questions, events and timed waits. It "
    "also leaves what may be sent twice, unless nothing else waits.",
    'last --note "Skip the intro"',
    "last --all --except 3f9a1c07b2e4 8d02c6e15a7b",
)
reject = _verdict_command(
    "reject",
    "Reject what a run waits for.\n\nUnder `loop:` the work goes round again, and inside a fan-out that item "
    "is skipped; otherwise the run fails. --all leaves timed waits, unless nothing else waits.",
    'last --note "Make it shorter"',
    "last --all",
)
answer = _text_command("answer", "Answer a run's question, and carry it on.", 'last "The short one"')
send = _text_command("send", "Deliver the payload that `wait: event` waits for.", "last - < event.json")


@click.command()
@run_argument
@json_option
def stop(name: str, as_json: bool) -> None:
    """End a run's calls and processes, from any terminal.

    RUN is an id, four or more of its first characters, or `last`. `foldrun resume` can take it up again.

    \b
    Example:
      foldrun stop last
    """
    from foldrun.journal.batches import leftovers_note
    from foldrun.runs import control
    from foldrun.runs.read import record, summary

    journal = open_journal()
    if control.stop(journal, run_id := journal.find(name)):
        from foldrun.cli.foreground import watch

        watch(journal.root, lambda service: service.finish_stopped(run_id), quiet=False)
    if as_json:
        print_json(record(journal, run_id))
    else:
        click.echo(f"run {run_id} {summary(journal, run_id).status}", err=True)
        for note in leftovers_note(journal, run_id):
            click.echo(f"note: {note}", err=True)


@click.command()
@run_argument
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
    from foldrun.runs import control

    journal = open_journal()
    run_id = journal.find(name)
    if slot is None:
        return print_json(control.slots(journal, run_id))
    if text is None:
        raise click.UsageError(f"give the text as well: foldrun steer {name} SLOT TEXT")
    message = control.steer(journal, run_id, slot, text_or_stdin(text), this_user())
    if as_json:
        return print_json(message)
    return click.echo(f"{one_line(message.agent)} will hear it before its next model request", err=True)
