"""A workspace's files: reading them, and which folders hold definitions. Paths are from the root."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

from msgspec import Struct

from foldrun.diagnostics import Span, UserError
from foldrun.workspace.names import DefinitionKind
from foldrun.workspace.text import DiagnosticError, decode_definition

MAX_BYTES = 5 * 1024 * 1024

# `folders` is agents/x/agent.md and `files` is agents/x.md. `tree` is any depth, as Claude Code allows.
Shape: TypeAlias = Literal["folders", "files", "both", "tree"]

_MAIN_FILE = {"agent": "agent.md", "tool": "tool.md", "skill": "skill.md"}
_FOLDERS: dict[DefinitionKind, tuple[tuple[str, Shape], ...]] = {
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


class WorkspaceFiles:
    """The files under `root`, overridden by `texts`. With no root, `texts` are all: a run's snapshot."""

    def __init__(self, root: Path | None, texts: Mapping[str, str] | None = None) -> None:
        self._root = root
        self.override(texts or {})

    def override(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._children: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        for path in self._texts:
            folder, _, name = path.rpartition("/")
            self._children[folder][0].add(name)
            while folder:
                folder, _, name = folder.rpartition("/")
                self._children[folder][1].add(name)

    def listing(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of the files and of the folders in it, sorted, without hidden ones."""
        files, folders = map(set, self._children.get(folder, ((), ())))
        if self._root:  # a folder that is missing or unreadable counts as empty
            with suppress(OSError, ValueError), os.scandir(os.path.join(self._root, folder)) as entries:
                for entry in entries:
                    if entry.is_symlink() and not _can_follow(entry.path):
                        continue
                    if entry.is_dir() or entry.is_file():
                        (folders if entry.is_dir() else files).add(entry.name)
        return _visible(files), _visible(folders)

    def is_file(self, path: str) -> bool:
        return path in self._texts or bool(self._root and os.path.isfile(os.path.join(self._root, path)))

    def read(self, path: str) -> str:
        """The text, or DiagnosticError."""
        span = Span(path)
        if self._root is None:
            if path not in self._texts:
                raise DiagnosticError("unreadable-file", span, "the run's snapshot does not hold this file")
            return self._texts[path]
        try:
            if path in self._texts:
                data = self._texts[path].encode(errors="replace")
            else:
                with open(os.path.join(self._root, path), "rb") as file:
                    data = file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
            if len(data) > MAX_BYTES:
                hint = "move its bulk to knowledge/ or storage/"
                raise DiagnosticError("too-large", span, "the file is over 5 MB", hint)
            return decode_definition(data)
        except OSError as error:
            raise DiagnosticError("unreadable-file", span, f"cannot be read: {error.strerror}") from None
        except UserError as error:
            raise DiagnosticError("unreadable-file", span, error.message, error.hint) from None


def _can_follow(link: str) -> bool:
    """False for a broken link, and for one to a folder above it, which would be walked for ever."""
    target = os.path.realpath(link)
    return os.path.exists(target) and target not in map(os.path.realpath, Path(link).parents)


def _visible(names: set[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _is_readme(name: str) -> bool:
    """A README or index describes its folder, so it is neither a definition nor a document."""
    return name.lower() in ("readme.md", "index.md")


def walk(files: WorkspaceFiles, folder: str) -> Iterator[str]:
    """Every file below the folder, those nearest the top first."""
    pending = [folder]
    for current in pending:
        names, folders = files.listing(current)
        yield from (f"{current}/{name}" for name in names if not _is_readme(name))
        pending += (f"{current}/{name}" for name in folders)


class DefinitionFolder(Struct, frozen=True):
    """A folder of definitions of one kind, among which a name must be unique."""

    kind: DefinitionKind
    folder: str
    shape: Shape


def definition_folders(kind: DefinitionKind, scope: str) -> list[DefinitionFolder]:
    """Nearest first. `scope` is empty for the workspace, else an agent's folder or the library."""
    return [
        DefinitionFolder(kind, f"{scope}/{folder}" if scope else folder, shape)
        for folder, shape in _FOLDERS[kind]
    ]


def definition_paths(files: WorkspaceFiles, place: DefinitionFolder) -> Iterator[str]:
    names, folders = files.listing(place.folder)
    if place.shape != "folders":
        yield from (f"{place.folder}/{name}" for name in names if _is_markdown(name) and not _is_readme(name))
    if place.shape == "files":
        return
    pending = [f"{place.folder}/{name}" for name in folders]
    for folder in pending:
        names, folders = files.listing(folder)
        if main := [name for name in names if name.lower() == _MAIN_FILE[place.kind]]:
            yield f"{folder}/{main[0]}"
        elif place.shape == "tree":
            yield from filter(_is_markdown, walk(files, folder))
        elif place.kind == "skill":  # a folder with no SKILL.md may group several skills
            pending += (f"{folder}/{name}" for name in folders)


def _is_markdown(name: str) -> bool:
    return name.lower().endswith(".md")


def own_folder(kind: DefinitionKind, path: str) -> str | None:
    """The folder of a definition that has one to itself."""
    folder, _, name = path.rpartition("/")
    is_shared = any(folder == place or folder.endswith(f"/.{place}") for place, _ in _FOLDERS[kind])
    return folder if name.lower() == _MAIN_FILE.get(kind) and not is_shared else None


def file_name(kind: DefinitionKind, path: str) -> str:
    """The name that its path gives a definition."""
    return (own_folder(kind, path) or path[:-3]).rpartition("/")[2]
