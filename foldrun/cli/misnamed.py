"""What to say when a command does not exist."""

from collections.abc import Iterable

from foldrun.diagnostics import UserError

# What other programs call these commands.
_SYNONYMS = {"help": "--help", "version": "--version", "list": "runs", "ls": "runs", "cancel": "stop"}


def unknown_command(typed: str, commands: Iterable[str]) -> UserError:
    from foldrun.workspace.names import closest, quoted

    meant = _SYNONYMS.get(typed) or closest(typed, commands)
    otherwise = "`foldrun run NAME` runs a flow, and `foldrun --help` lists the commands"
    hint = f"did you mean `foldrun {meant}`?" if meant else otherwise
    return UserError(f"no command is named {quoted(typed)}", hint)
