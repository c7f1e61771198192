"""Which files are definitions, and which folders take precedence."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

from foldrun.workspace.definitions import Kind
from foldrun.workspace.files import Files, is_index, walk

# `folders` is agents/x/agent.md and `files` is agents/x.md. `tree` is any depth, as Claude Code allows.
Shape: TypeAlias = Literal["folders", "files", "both", "tree"]

_MAIN_FILE = {"agent": "agent.md", "tool": "tool.md", "skill": "skill.md"}
_SHELVES: dict[Kind, tuple[tuple[str, Shape], ...]] = {
    "agent": (
        ("agents", "folders"),
        ("agents", "files"),
        (".agents/agents", "tree"),
        (".claude/agents", "tree"),
    ),
    "skill": (("skills", "both"), (".agents/skills", "both"), (".claude/skills", "both")),
    "tool": (("tools", "both"),),
    "flow": (("flows", "files"),),
    "eval": (("evals", "files"),),
}


class Shelf(Struct, frozen=True):
    """A folder of definitions of one kind, among which a name must be unique."""

    kind: Kind
    folder: str
    shape: Shape


def shelves(kind: Kind, scope: str) -> list[Shelf]:
    """Nearest first. `scope` is empty for the workspace, else an agent's folder or the library."""
    return [Shelf(kind, f"{scope}/{folder}" if scope else folder, shape) for folder, shape in _SHELVES[kind]]


def definition_paths(files: Files, shelf: Shelf) -> Iterator[str]:
    names, folders = files.listing(shelf.folder)
    if shelf.shape != "folders":
        yield from (f"{shelf.folder}/{name}" for name in names if _is_markdown(name) and not is_index(name))
    if shelf.shape == "files":
        return
    pending = [f"{shelf.folder}/{name}" for name in folders]
    for folder in pending:
        names, folders = files.listing(folder)
        if main := [name for name in names if name.lower() == _MAIN_FILE[shelf.kind]]:
            yield f"{folder}/{main[0]}"
        elif shelf.shape == "tree":
            yield from filter(_is_markdown, walk(files, folder))
        elif shelf.kind == "skill":  # collections group their skills in folders
            pending += (f"{folder}/{name}" for name in folders)


def _is_markdown(name: str) -> bool:
    return name.lower().endswith(".md")


def own_folder(kind: Kind, path: str) -> str | None:
    """The folder of a definition that has one to itself."""
    folder, _, name = path.rpartition("/")
    on_shelf = any(folder == shelf or folder.endswith(f"/.{shelf}") for shelf, _ in _SHELVES[kind])
    return folder if name.lower() == _MAIN_FILE.get(kind) and not on_shelf else None


def file_name(kind: Kind, path: str) -> str:
    """The name that its path gives a definition."""
    return (own_folder(kind, path) or path[:-3]).rpartition("/")[2]
