"""The `foldrun` command. Each command imports what it needs when it runs, so that start-up stays quick."""

import gc
import os
import sys
from importlib import import_module
from pathlib import Path

import click

from foldrun.cli.common import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, workspace_root
from foldrun.diagnostics import CheckFailed, UserError

# The commands of each module in commands/, in the order that --help lists them.
_MODULES = {
    "init": ("init", "new"),
    "check": ("check",),
    "plan": ("plan", "graph", "describe"),
    "doctor": ("doctor",),
    "login": ("login",),
    "run": ("run", "resume", "rerun"),
    "approve": ("approve", "reject", "answer", "send", "stop", "steer"),
    "forget": ("forget",),
    "status": ("runs", "status", "logs"),
    "eval": ("eval",),
    "serve": ("serve", "token", "worker", "lsp", "mcp"),
}
COMMANDS = {command: module for module, commands in _MODULES.items() for command in commands}
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100, "show_default": True}
# What other programs call these commands.
_SYNONYMS = {"help": "--help", "version": "--version", "list": "runs", "ls": "runs", "cancel": "stop"}


class LazyGroup(click.Group):
    """Imports only the command that is asked for, and turns its errors into messages and exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"foldrun.cli.commands.{COMMANDS[cmd_name]}")
        return next(c for c in vars(module).values() if isinstance(c, click.Command) and c.name == cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            raise _unknown_command(args[0])
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except UserError as error:
            ctx.exit(_report(error))
        except KeyboardInterrupt:
            ctx.exit(EXIT_INTERRUPTED)
        except click.NoSuchOption as error:
            if error.option_name == "-C":
                message = "-C goes before the command: foldrun -C DIR COMMAND"
                raise click.UsageError(message, error.ctx) from None
            raise
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("FOLDRUN_DEBUG"):
                raise
            _report(_unexpected(error))
            ctx.exit(EXIT_FAILED)


def _report(error: UserError) -> int:
    """Show the error, and return the exit code that goes with it."""
    from foldrun.cli.view.findings import print_error, print_findings
    from foldrun.journal.database import JournalError

    if isinstance(error, CheckFailed):
        print_findings(error.findings, workspace_root(), err=True)
    print_error(error)
    return EXIT_FAILED if isinstance(error, JournalError) else EXIT_USAGE


def _unknown_command(typed: str) -> UserError:
    from foldrun.workspace.names import closest, quoted

    meant = _SYNONYMS.get(typed) or closest(typed, COMMANDS)
    otherwise = "`foldrun run NAME` runs a flow, and `foldrun --help` lists the commands"
    hint = f"did you mean `foldrun {meant}`?" if meant else otherwise
    return UserError(f"no command is named {quoted(typed)}", hint)


def _unexpected(error: Exception) -> UserError:
    if isinstance(error, OSError):
        return UserError(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}")
    hint = "set FOLDRUN_DEBUG=1 to see where, and report it"
    return UserError(f"foldrun has a bug: {type(error).__name__}: {error}", hint)


@click.group(cls=LazyGroup, context_settings=_SETTINGS)
@click.option(
    "-C",
    "folder",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Look for the workspace from DIR instead of the current folder.",
)
@click.version_option(package_name="foldrun", prog_name="foldrun")
def foldrun(folder: Path | None) -> None:
    """Check and run agents and flows that are written in markdown.

    \b
    Example:
      foldrun check && foldrun run weekly
    """


def main() -> None:
    # An argument that is not valid UTF-8 would fail much later, when it is stored or sent to a model.
    arguments = [word.encode(errors="replace").decode() for word in sys.argv[1:]]
    # Imports create many objects and almost no garbage, so frequent collections only slow start-up.
    gc.set_threshold(100_000, 20, 20)
    try:
        foldrun.main(arguments, prog_name="foldrun", windows_expand_args=False)
    finally:
        gc.freeze()  # skips the garbage collection that Python does at exit
