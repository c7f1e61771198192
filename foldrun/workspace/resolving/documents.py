"""The documents that an agent can open: its knowledge and memory, and the files that [[links]] name."""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Literal

from foldrun.workspace.names import DefinitionKind, fold, quoted, split_target, suggest
from foldrun.workspace.parsing import frontmatter
from foldrun.workspace.parsing.definitions import Prose
from foldrun.workspace.parsing.markdown import without_directives
from foldrun.workspace.plan import Document
from foldrun.workspace.resolving.index import Lookup
from foldrun.workspace.resolving.layout import WorkspaceFiles, walk
from foldrun.workspace.text import DiagnosticError, SourceText
from foldrun.workspace.yaml_nodes import Scalar

_PLACES: tuple[Literal["knowledge", "memory"], ...] = ("knowledge", "memory")
_PROSE_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".rst")
_LONGEST_DESCRIPTION = 200
_LINKED_KINDS: tuple[DefinitionKind, ...] = ("skill", "tool", "agent", "flow")


def documents_in_scope(root: Path, library: Path | None, agent_folder: Path | None) -> list[Document]:
    """The agent's own, the workspace's, then the library's; each sorted by path."""
    reach = [os.path.realpath(folder) for folder in (root, library) if folder]
    documents = []
    for scope in dict.fromkeys(filter(None, (agent_folder, root, library))):
        # If the workspace lies inside its library, its own folders are still shown under workspace/ and not
        # under library/.
        is_own = library and root.is_relative_to(library) and scope.is_relative_to(root)
        shown = Path("workspace", os.path.relpath(scope, root))
        if library and not is_own and scope.is_relative_to(library):
            shown = Path("library", scope.relative_to(library))
        files = WorkspaceFiles(scope)
        for place in _PLACES:
            for path in sorted(walk(files, place)):
                if _is_within(file := scope / path, reach):
                    documents.append(Document(place, *_summary(files, path), file, (shown / path).as_posix()))
    return documents


def memory_folder(root: Path, agent_folder: Path | None) -> Path | None:
    """Where `remember` writes: the agent's own memory/ if it has one in the workspace, else the root's."""
    scopes = (agent_folder, root) if agent_folder and agent_folder.is_relative_to(root) else (root,)
    return next((scope / "memory" for scope in scopes if (scope / "memory").is_dir()), None)


def first_line(text: str) -> str:
    """The first line with words in it, without the marks of a heading."""
    line = re.search(r"^[ \t#>*-]*+(?!<!--)(.*\w.*)", text[:5000], re.M)
    return _short(line[1]) if line else ""


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_DESCRIPTION else text[: _LONGEST_DESCRIPTION - 1] + "…"


def _is_within(file: Path, reach: list[str]) -> bool:
    """False if a symlink leads outside or to a hidden file, whose first line must not reach a prompt."""
    real = os.path.realpath(file)
    for folder in reach:
        if real.startswith(folder + os.sep):
            parts = real.removeprefix(folder + os.sep).split(os.sep)
            if not any(part.startswith(".") and part not in (".claude", ".agents") for part in parts):
                return True
    return False


def _summary(files: WorkspaceFiles, path: str) -> tuple[str, str]:
    name = path.rpartition("/")[2]
    stem, suffix = os.path.splitext(name)
    if suffix.lower() not in _PROSE_SUFFIXES:
        return name, ""
    source, extent, fields = SourceText(path, ""), frontmatter.Extent(), {}
    try:
        source = SourceText(path, files.read(path))
        extent = frontmatter.locate(source)
        entries = frontmatter.entries(source, extent, str.islower)
        fields = {key.text.lower(): _short(node.text) for key, node in entries if isinstance(node, Scalar)}
    except DiagnosticError:
        fields = frontmatter.labels(source)  # a document with bad YAML is still listed
    title = fields.get("title") or fields.get("name") or stem
    return title, fields.get("description") or first_line(source.text[extent.body :])


class LinkResolver:
    """Turns [[links]] in prose into the paths that an agent can open."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._workspace = lookup.workspace
        self._folders: dict[str, dict[str, str]] = {}
        self.target = cache(self._target)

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

    def _target(self, name: str, agent_folder: str | None) -> str | None:
        """The path as an agent sees it. A file in a folder that runs write to need not exist yet."""
        written = re.sub(r"^(?:\.\./\.\./|workspace/|\./)", "", name)
        place, slash, rest = written.partition("/")
        if ".." in written.split("/"):
            return None
        if slash and place in ("outputs", "inputs"):
            return written
        if slash and (place in ("state", "storage") or (place in (*_PLACES, "skills") and not rest)):
            return f"workspace/{written}"
        if path := next(self._candidates(written, agent_folder), None):
            self._lookup.note_linked(path)
            return self._workspace.shown(path)
        return f"workspace/{written}" if slash and place == "memory" else None

    def _candidates(self, name: str, agent_folder: str | None) -> Iterator[str]:
        workspace = self._workspace
        kind, bare = split_target(name)
        if kind:
            yield from (entry.path for entry in workspace.find(kind, bare, agent_folder))
            return
        for scope in workspace.scopes(agent_folder):
            for place in _PLACES:
                if path := self._folder(posixpath.join(scope, place)).get(fold(name)):
                    yield path
        for defined in _LINKED_KINDS:
            yield from (entry.path for entry in workspace.find(defined, name, agent_folder))
        if "/" in name and not re.search(r"(?:^|/)\.|^/", name):
            paths = (posixpath.join(scope, name) for scope in workspace.scopes(agent_folder))
            yield from filter(workspace.files.is_file, paths)
        for folder in ("state", "storage"):
            if path := self._folder(folder).get(fold(name)):
                yield path

    def _folder(self, folder: str) -> dict[str, str]:
        """The files below it, by every name that finds them. A file's own name wins over another's title."""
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
