"""A workspace's files, parsed into definitions and resolved into a plan. This file finds its root."""

from pathlib import Path

from foldrun.diagnostics import UserError

_OWN_FOLDERS = ("flows", "agents")
_FOREIGN_FOLDERS = (".claude/agents", ".agents/agents")


def find_root(start: Path) -> Path:
    """The nearest folder, from `start` upward, that holds flows or agents."""
    start = start.resolve()
    if not start.is_dir():
        raise UserError(f"{start} is not a folder", "give -C the folder that holds flows/ or agents/")
    for folder in (start, *start.parents):
        # ~/.claude/agents must not make the home folder the workspace for every folder below it.
        is_home_above = folder != start and folder == Path.home()
        signs = _OWN_FOLDERS if is_home_above else _OWN_FOLDERS + _FOREIGN_FOLDERS
        if folder.name not in (".claude", ".agents") and any((folder / sign).is_dir() for sign in signs):
            return folder
    if (start / ".foldrun").is_dir():  # a Python program that uses foldrun has been run here
        return start
    raise UserError(
        f"no workspace here: neither {start} nor a folder above it holds flows/ or agents/",
        "start one with `foldrun init`, change to one, or name one with `foldrun -C DIR COMMAND`",
    )
