"""Turning [[links]] in prose into the paths that an agent can open."""

import posixpath
import re
from collections.abc import Iterator

from foldrun.workspace.definitions import Kind, Prose
from foldrun.workspace.directives import without_directives
from foldrun.workspace.files import walk
from foldrun.workspace.lookup import Lookup
from foldrun.workspace.names import fold, quoted, suggest
from foldrun.workspace.step_lines import split_target

# What a run writes need not exist yet.
_WRITTEN = ("state", "storage", "memory")
_RUN_FOLDERS = ("outputs", "inputs")
_DEFINED: tuple[Kind, ...] = ("tool", "agent", "flow")


class Links:
    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._workspace = lookup.workspace
        self._folders: dict[str, dict[str, str]] = {}
        self._targets: dict[tuple[str, str | None], str | None] = {}

    def expand(self, prose: Prose, agent_folder: str | None) -> str:
        parts, at = [], 0
        for link in prose.links:
            if target := self.target(link.name, agent_folder):
                parts += [prose.text[at : link.start], target]
                at = link.end
            elif not link.in_code:
                message = f"nothing is named {quoted(link.name)}, so the model gets the link as it stands"
                self._lookup.report("dead-link", link.span, message, self._hint(link.name), "warning")
        return without_directives("".join(parts) + prose.text[at:])

    def target(self, name: str, agent_folder: str | None) -> str | None:
        """The path as an agent sees it."""
        if (name, agent_folder) not in self._targets:
            self._targets[name, agent_folder] = self._search(name, agent_folder)
        return self._targets[name, agent_folder]

    def _search(self, name: str, agent_folder: str | None) -> str | None:
        written = re.sub(r"^(?:\.\./\.\./|workspace/|\./)", "", name)
        place, slash, rest = written.partition("/")
        if ".." in written.split("/"):
            return None
        if slash and place in _RUN_FOLDERS:
            return written
        if slash and (place in _WRITTEN[:2] or (place in (*_WRITTEN, "knowledge", "skills") and not rest)):
            return f"workspace/{written}"
        if path := next(self._candidates(written, agent_folder), None):
            self._lookup.note_linked(path)
            return self._workspace.shown(path)
        return f"workspace/{written}" if slash and place in _WRITTEN else None

    def _candidates(self, name: str, agent_folder: str | None) -> Iterator[str]:
        workspace = self._workspace
        kind, bare = split_target(name)
        if kind:
            yield from (entry.path for entry in workspace.find(kind, bare, agent_folder))
            return
        for scope in workspace.scopes(agent_folder):
            for place in ("knowledge", "memory"):
                if path := self._folder(posixpath.join(scope, place)).get(fold(name)):
                    yield path
        for defined in ("skill", *_DEFINED):
            yield from (entry.path for entry in workspace.find(defined, name, agent_folder))
        if "/" in name and not re.search(r"(?:^|/)\.|^/", name):
            paths = (posixpath.join(scope, name) for scope in workspace.scopes(agent_folder))
            yield from filter(workspace.files.is_file, paths)
        for place in ("state", "storage"):
            if path := self._folder(place).get(fold(name)):
                yield path

    def _folder(self, folder: str) -> dict[str, str]:
        """The files below it by every name that they answer to. A file's own name beats another's title."""
        if folder not in self._folders:
            by_name: dict[str, str] = {}
            paths = list(walk(self._workspace.files, folder))
            for path in paths:
                inner = path.removeprefix(f"{folder}/")
                for name in (inner, posixpath.basename(inner), f"{posixpath.basename(folder)}/{inner}"):
                    by_name.setdefault(fold(name), path)
                    by_name.setdefault(fold(posixpath.splitext(name)[0]), path)
            for path in paths:
                if path.lower().endswith(".md"):
                    for label in self._workspace.labels(path).values():
                        by_name.setdefault(fold(label), path)
            self._folders[folder] = by_name
        return self._folders[folder]

    def _hint(self, name: str) -> str:
        otherwise = "add the file to knowledge/, or remove the brackets"
        if not self._lookup.may_suggest():
            return otherwise
        paths = {path for folder in self._folders.values() for path in folder.values()}
        known = sorted(posixpath.splitext(posixpath.basename(path))[0] for path in paths)
        known += (entry.name for entry in self._workspace.entries("skill"))
        return suggest(name, known, otherwise, "[[{}]]")
