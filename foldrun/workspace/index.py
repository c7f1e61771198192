"""A workspace's definitions by name. A file is parsed only when it is asked for."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from foldrun.diagnostics import Diagnostic, Span
from foldrun.workspace import frontmatter, layout
from foldrun.workspace.definitions import Definition, Kind, is_foreign
from foldrun.workspace.files import Disk, Files, Snapshot
from foldrun.workspace.names import fold, quoted
from foldrun.workspace.parsing import parse
from foldrun.workspace.source import Mistake, Source

DEFAULTS_FILE = "AGENTS.md"
LIBRARY_VARIABLE = "FOLDRUN_LIBRARY"
# A snapshot keeps the variable's value under this name, since the next shell may not have it.
LIBRARY_SOURCE = f"${LIBRARY_VARIABLE}"


class Entry(Struct, frozen=True):
    """A definition as it is known before it is parsed."""

    kind: Kind
    path: str
    name: str  # the one that records and prompts use
    names: tuple[str, ...]  # all that it answers to


class Workspace:
    """A view of the files at one moment: make a new one to see a change."""

    def __init__(
        self,
        root: Path,
        *,
        overrides: Mapping[str, str] | None = None,
        snapshot: Mapping[str, str] | None = None,
    ) -> None:
        self.root = root
        self.is_snapshot = snapshot is not None
        self.files: Files = Disk(root, overrides) if snapshot is None else Snapshot(snapshot)
        variables = os.environ.get(LIBRARY_VARIABLE) if snapshot is None else snapshot.get(LIBRARY_SOURCE)
        self.library_variable = os.path.abspath(os.path.expanduser(variables)) if variables else None
        self._texts: dict[str, str] = {}
        self._definitions: dict[str, Definition] = {}
        self._shelves: dict[layout.Shelf, dict[str, list[Entry]]] = {}

    @cached_property
    def defaults(self) -> Definition:
        if not self.files.is_file(DEFAULTS_FILE):
            return Definition(kind="workspace", path=DEFAULTS_FILE)
        return self.definition("workspace", DEFAULTS_FILE)

    @cached_property
    def library(self) -> Path | None:
        written = self.defaults.settings.get("library", self.library_variable)
        if not written or "\0" in written:
            return None
        return Path(os.path.normpath(self.root / os.path.expanduser(written)))

    @cached_property
    def library_scope(self) -> str | None:
        """The library's path from the root."""
        if self.library is None or self.library == self.root:
            return None
        return Path(os.path.relpath(self.library, self.root)).as_posix()

    def scopes(self, agent_folder: str | None = None) -> list[str]:
        """Nearest first; the workspace itself is the empty path."""
        return [scope for scope in (agent_folder, "", self.library_scope) if scope is not None]

    def shown(self, path: str) -> str:
        """A path as agents see it."""
        if self.library_scope and path.startswith(f"{self.library_scope}/"):
            return f"library{path.removeprefix(self.library_scope)}"
        return f"workspace/{path}"

    def absolute(self, path: str) -> Path:
        return Path(os.path.normpath(self.root / path))

    def text(self, path: str) -> str:
        if path not in self._texts:
            self._texts[path] = self.files.read(path)
        return self._texts[path]

    def labels(self, path: str) -> dict[str, str]:
        try:
            return frontmatter.labels(Source(path, self.text(path)))
        except Mistake:
            return {}

    def definition(self, kind: Kind, path: str) -> Definition:
        if path not in self._definitions:
            try:
                parsed = parse(kind, path, self.text(path))
            except Mistake as mistake:
                parsed = Definition(kind=kind, path=path, findings=(mistake.finding,), broken=True)
            self._definitions[path] = parsed
        return self._definitions[path]

    def find(self, kind: Kind, name: str, agent_folder: str | None = None) -> list[Entry]:
        """What answers to the name in the nearest place. More than one is an error."""
        folded = fold(name)
        for shelf in self._in_scope(kind, agent_folder):
            if found := self._by_name(shelf).get(folded):
                return found
        return []

    def entries(self, kind: Kind, agent_folder: str | None = None) -> list[Entry]:
        """All in scope, nearest first, with those that a nearer one hides."""
        return [entry for shelf in self._in_scope(kind, agent_folder) for entry in self.on_shelf(shelf)]

    def on_shelf(self, shelf: layout.Shelf) -> list[Entry]:
        return list(dict.fromkeys(entry for same in self._by_name(shelf).values() for entry in same))

    def duplicates(self, shelf: layout.Shelf) -> Iterator[Diagnostic]:
        for folded, same in self._by_name(shelf).items():
            # Others' collections reuse file names across folders, and tell them apart by `name:`.
            yield from self.clashes([e for e in same if not is_foreign(e.path) or fold(e.name) == folded])

    def clashes(self, same: list[Entry]) -> Iterator[Diagnostic]:
        for entry in same[1:]:
            taken = set(map(fold, same[0].names))
            name = next(name for name in entry.names if fold(name) in taken)
            settings = self.definition(entry.kind, entry.path).settings
            spans = (s.span for s in settings.written if s.key in ("name", "title") and s.value == name)
            message = f"{same[0].path} is also named {quoted(name)}"
            yield Diagnostic("duplicate-name", next(spans, Span(entry.path)), message, "rename one of them")

    def _in_scope(self, kind: Kind, agent_folder: str | None) -> Iterator[layout.Shelf]:
        for scope in self.scopes(agent_folder):
            yield from layout.shelves(kind, scope)

    def _by_name(self, shelf: layout.Shelf) -> dict[str, list[Entry]]:
        if shelf not in self._shelves:
            self._shelves[shelf] = self._index(shelf)
        return self._shelves[shelf]

    def _index(self, shelf: layout.Shelf) -> dict[str, list[Entry]]:
        by_name: dict[str, list[Entry]] = {}
        for path in layout.definition_paths(self.files, shelf):
            name, labels = layout.file_name(shelf.kind, path), self.labels(path)
            names = (name, *labels.values())
            # Agents and skills go by `name:`, as in Claude Code, unless it is a phrase.
            if shelf.kind in ("agent", "skill") and re.fullmatch(
                r"[a-z0-9][a-z0-9_-]*", labels.get("name", "")
            ):
                name = labels["name"]
            entry = Entry(shelf.kind, path, name, names)
            for folded in dict.fromkeys(map(fold, names)):
                by_name.setdefault(folded, []).append(entry)
        return by_name
