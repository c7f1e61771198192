"""Every command explains itself, and every command line in the help and the manual parses."""

import re
import shlex
from pathlib import Path

import click
import pytest

from foldrun.cli import foldrun
from foldrun.diagnostics import UserError

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHELL_FENCE = re.compile(r"^ *```(?:sh|bash)\n(.*?)^ *```$", re.M | re.S)
BEFORE_THE_PROGRAM = re.compile(r"^(?:\w+=\S* )*(?:uv run (?:--\S+ (?:\S+ )?)*)?foldrun(?: |$)")


def walk(command, path=()):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from walk(command.get_command(context, name), (*path, name))


def invocations(script):
    """The arguments of each `foldrun` in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        if "foldrun" not in line:
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        commands = [[]]
        for word in lexer:
            if word and set(word) <= set(lexer.punctuation_chars):
                commands.append([])
            else:
                commands[-1].append(word)
        for words in commands:
            if BEFORE_THE_PROGRAM.match(" ".join(words)):
                yield words[words.index("foldrun") + 1 :]


def parse(arguments):
    """The names of the commands that the arguments choose. None is run."""
    context, path = foldrun.make_context("foldrun", list(arguments)), []
    while isinstance(context.command, click.Group):
        rest = [*context._protected_args, *context.args]
        name, command, rest = context.command.resolve_command(context, rest)
        context = command.make_context(name, rest, parent=context)
        path.append(name)
    return tuple(path)


COMMANDS = [pytest.param(path, command, id=" ".join(path) or "foldrun") for path, command in walk(foldrun)]
IN_THE_MANUAL = [
    pytest.param(arguments, id=f"{page.stem}: {' '.join(arguments)}")
    for page in PAGES
    for script in SHELL_FENCE.findall(page.read_text(encoding="utf-8"))
    for arguments in invocations(script)
    if arguments  # the bare program prints shell completion
]


@pytest.fixture(autouse=True)
def unread_stdin(monkeypatch):
    monkeypatch.setattr("foldrun.cli.commands.run.text_or_stdin", str)


@pytest.mark.parametrize(("path", "command"), COMMANDS)
def test_a_command_has_an_example_of_itself_that_parses(path, command):
    shown = command.get_help(click.Context(command))
    examples = re.search(r"^ *Examples?\b.*:\n((?: +\S.*\n)+)", shown, re.M)
    assert examples, shown
    chosen = [parse(arguments)[: len(path)] for arguments in invocations(examples[1])]
    assert path in chosen


@pytest.mark.parametrize(("path", "command"), COMMANDS)
def test_every_option_has_help(path, command):
    assert [each.name for each in command.params if isinstance(each, click.Option) and not each.help] == []


@pytest.mark.parametrize("arguments", IN_THE_MANUAL)
def test_a_command_line_in_the_manual_parses(arguments):
    assert parse(arguments)


@pytest.mark.parametrize(
    "line",
    [
        "foldrun chekc",
        "git diff | foldrun run",
        "A=1 foldrun run weekly stray",
        "uv run --extra local foldrun run weekly --nope  # why",
        "cd desk && foldrun token create ci --scope all > token",
    ],
)
def test_a_wrong_line_is_found_and_refused(line):
    (arguments,) = invocations(line)
    with pytest.raises((click.UsageError, UserError)):
        parse(arguments)
