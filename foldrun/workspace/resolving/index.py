"""Finding a workspace's definitions by name. A file is parsed only when it is asked for."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from foldrun.diagnostics import Diagnostic, Severity, Span
from foldrun.workspace.names import DefinitionKind, fold, quoted, suggest
from foldrun.workspace.parsing import frontmatter, parse
from foldrun.workspace.parsing.definitions import Definition, is_foreign
from foldrun.workspace.resolving import layout
from foldrun.workspace.resolving.layout import WorkspaceFiles
from foldrun.workspace.text import DiagnosticError, SourceText
from foldrun.workspace.values import Ref

DEFAULTS_FILE = "AGENTS.md"
LIBRARY_VARIABLE = "FOLDRUN_LIBRARY"
# A run's stored sources keep FOLDRUN_LIBRARY's value under this name, since the variable may be unset when
# the run resumes.
LIBRARY_SOURCE = f"${LIBRARY_VARIABLE}"
_NEW_FILE = {
    "agent": "agents/{}/agent.md",
    "flow": "flows/{}.md",
    "tool": "tools/{}.md",
    "skill": "skills/{}/SKILL.md",
}
_WRONG_PLACES = {
    "agent": ("agents/{0}/{0}.md", "agent/{0}/agent.md", "agent/{0}.md", "{0}/agent.md", "{0}.md"),
    "flow": ("flows/{0}/flow.md", "flow/{0}.md", "{0}.md"),
}
# The most "did you mean" hints to work out. Each compares against every name, so thousands would take
# minutes.
_MOST_SUGGESTIONS = 100
_LIKE_DEFAULTS_FILE = re.compile(r"(?i:agents(?:\.(?:md|markdown|txt)){1,2})|AGENT\.md")
_ONE_WORD = re.compile(r"[a-z0-9][a-z0-9_-]*")
_FILE_NAME = re.compile(r"[-_a-zA-Z0-9]+")
_COMMENTED_KEY = re.compile(r"(?im)^([ \t]*+#[ \t#]*+(?:token|authorization|[\w-]{0,20}key):).*")


class IndexEntry(Struct, frozen=True):
    """A definition as it is known before it is parsed."""

    kind: DefinitionKind
    path: str
    name: str  # the name that records and prompts use
    names: tuple[str, ...]  # every name that finds it

    @property
    def own_folder(self) -> str | None:
        return layout.own_folder(self.kind, self.path)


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
        stored, edited = snapshot or {}, overrides or {}
        self.files = WorkspaceFiles(None if self.is_snapshot else root, {**stored, **edited})
        self._stored = stored.keys() - edited.keys()
        library = stored.get(LIBRARY_SOURCE) if self.is_snapshot else os.environ.get(LIBRARY_VARIABLE)
        self.library_variable = os.path.abspath(os.path.expanduser(library)) if library else None
        self._texts: dict[str, str] = {}
        self._definitions: dict[str, Definition] = {}
        self._indexes: dict[layout.DefinitionFolder, dict[str, list[IndexEntry]]] = {}

    @cached_property
    def defaults(self) -> Definition:
        if not self.files.is_file(DEFAULTS_FILE):
            return Definition(kind="workspace", path=DEFAULTS_FILE)
        return self.definition("workspace", DEFAULTS_FILE)

    @cached_property
    def library(self) -> Path | None:
        written = self.defaults.settings.library or self.library_variable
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
            return frontmatter.labels(SourceText(path, self.text(path)))
        except DiagnosticError:
            return {}

    def definition(self, kind: DefinitionKind, path: str) -> Definition:
        if path not in self._definitions:
            try:
                parsed = parse(kind, path, self.text(path), stored=path in self._stored)
            except DiagnosticError as mistake:
                parsed = Definition(kind=kind, path=path, findings=(mistake.finding,), broken=True)
            self._definitions[path] = parsed
        return self._definitions[path]

    def find(self, kind: DefinitionKind, name: str, agent_folder: str | None = None) -> list[IndexEntry]:
        """The definitions with this name in the nearest folder that has any. More than one is an error."""
        folded = fold(name)
        for folder in self._in_scope(kind, agent_folder):
            if found := self._by_name(folder).get(folded):
                return found
        return []

    def entries(self, kind: DefinitionKind, agent_folder: str | None = None) -> list[IndexEntry]:
        """Every definition in scope, nearest first, including those that a nearer one hides."""
        return [entry for folder in self._in_scope(kind, agent_folder) for entry in self.entries_in(folder)]

    def entries_in(self, folder: layout.DefinitionFolder) -> list[IndexEntry]:
        return list(dict.fromkeys(entry for same in self._by_name(folder).values() for entry in same))

    def duplicates(self, folder: layout.DefinitionFolder) -> Iterator[Diagnostic]:
        for folded, same in self._by_name(folder).items():
            # Collections made for other programs, such as Claude Code, reuse file names across folders. There
            # only a repeated `name:` is a clash.
            yield from self.clashes([e for e in same if not is_foreign(e.path) or fold(e.name) == folded])

    def clashes(self, same: list[IndexEntry]) -> Iterator[Diagnostic]:
        for entry in same[1:]:
            taken = set(map(fold, same[0].names))
            name = next(name for name in entry.names if fold(name) in taken)
            settings = self.definition(entry.kind, entry.path).settings
            spans = (s.span for s in settings.written if s.key in ("name", "title") and s.value == name)
            message = f"{same[0].path} is also named {quoted(name)}"
            yield Diagnostic("duplicate-name", next(spans, Span(entry.path)), message, "rename one of them")

    def _in_scope(self, kind: DefinitionKind, agent_folder: str | None) -> Iterator[layout.DefinitionFolder]:
        for scope in self.scopes(agent_folder):
            yield from layout.definition_folders(kind, scope)

    def _by_name(self, folder: layout.DefinitionFolder) -> dict[str, list[IndexEntry]]:
        if folder in self._indexes:
            return self._indexes[folder]
        by_name: dict[str, list[IndexEntry]] = {}
        for path in layout.definition_paths(self.files, folder):
            name, labels = layout.file_name(folder.kind, path), self.labels(path)
            names = (name, *labels.values())
            # Agents and skills go by `name:`, as in Claude Code, unless it is a phrase.
            if folder.kind in ("agent", "skill") and _ONE_WORD.fullmatch(labels.get("name", "")):
                name = labels["name"]
            entry = IndexEntry(folder.kind, path, name, names)
            for folded in dict.fromkeys(map(fold, names)):
                by_name.setdefault(folded, []).append(entry)
        return self._indexes.setdefault(folder, by_name)


class Lookup:
    """Looks names up for one plan, and records every file used and every finding on the way."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._findings: dict[Diagnostic, None] = {}
        self._used: dict[str, str] = {}
        self._linked: dict[str, str] = {}
        self._suggestions = 0
        self.defaults = workspace.defaults
        if workspace.files.is_file(self.defaults.path):
            self._keep(self.defaults)
        if not workspace.is_snapshot:
            self._check_defaults_name()
        self._check_library()

    @property
    def findings(self) -> list[Diagnostic]:
        return sorted(self._findings, key=lambda finding: (finding.span, finding.rule))

    @property
    def sources(self) -> dict[str, str]:
        return dict(sorted((self._linked | self._used).items()))

    def add(self, *findings: Diagnostic) -> None:
        self._findings.update(dict.fromkeys(findings))

    def report(
        self, rule: str, span: Span, message: str, hint: str = "", severity: Severity = "error"
    ) -> None:
        self.add(Diagnostic(rule, span, message, hint, severity))

    def use(self, entry: IndexEntry) -> Definition:
        definition = self.workspace.definition(entry.kind, entry.path)
        if entry.path not in self._used:
            self._keep(definition)
        return definition

    def use_file(self, path: str) -> str:
        """The text of a script or a schema, or DiagnosticError."""
        text = self.workspace.text(path)
        self._used.setdefault(path, text)
        return text

    def note_linked(self, path: str) -> None:
        """Put only the file's names in the snapshot, since a link needs no more of it."""
        if path not in self._linked:
            labels = self.workspace.labels(path) if path.lower().endswith(".md") else {}
            lines = "".join(f"{key}: {json.dumps(labels[key], ensure_ascii=False)}\n" for key in labels)
            self._linked[path] = f"---\n{lines}---\n" if lines else ""

    def find(self, kind: DefinitionKind, name: str, agent_folder: str | None = None) -> IndexEntry | None:
        found = self.workspace.find(kind, name, agent_folder)
        self.add(*self.workspace.clashes(found))
        return found[0] if found else None

    def require(
        self, kind: DefinitionKind, ref: Ref, agent_folder: str | None = None, severity: Severity = "error"
    ) -> IndexEntry | None:
        entry = self.find(kind, ref.name, agent_folder)
        if entry is None:
            hint = self.hint(kind, ref.name, agent_folder)
            self.report(f"unknown-{kind}", ref.span, f"no {kind} is named {quoted(ref.name)}", hint, severity)
        return entry

    def hint(
        self, kind: DefinitionKind, name: str, agent_folder: str | None = None, also: tuple[str, ...] = ()
    ) -> str:
        create = f"create {_NEW_FILE[kind].format(name if _FILE_NAME.fullmatch(name) else '<name>')}"
        others: tuple[DefinitionKind, ...] = ("flow", "tool") if kind == "agent" else ()
        for other in others:
            if self.workspace.find(other, name):
                return f"{name} is a {other}; as a step, write [[{other}:{name}]]"
        if not self.may_suggest():
            return create
        if move := self.misplaced(kind, name):
            return move
        known = [*also, *(entry.name for entry in self.workspace.entries(kind, agent_folder))]
        return suggest(name, known, create)

    def misplaced(self, kind: DefinitionKind, name: str) -> str | None:
        """A hint to move a file that has the name, but lies where no agent or flow is looked for."""
        if kind in _WRONG_PLACES and _FILE_NAME.fullmatch(name):
            for place in _WRONG_PLACES[kind]:
                if self.workspace.files.is_file(path := place.format(name)):
                    return f"if {path} is the {kind}, move it to {_NEW_FILE[kind].format(name)}"
        return None

    def may_suggest(self) -> bool:
        """Uses up one of the suggestions that a check may make."""
        self._suggestions += 1
        return self._suggestions <= _MOST_SUGGESTIONS

    def _keep(self, definition: Definition) -> None:
        self.add(*definition.findings)
        self._used[definition.path] = _without_credentials(definition)

    def _check_defaults_name(self) -> None:
        workspace = self.workspace
        has_defaults = workspace.files.is_file(DEFAULTS_FILE)
        for name in filter(_LIKE_DEFAULTS_FILE.fullmatch, workspace.files.listing("")[0]):
            if name.lower() == DEFAULTS_FILE.lower() and not has_defaults:
                is_meant = True
            else:  # where the file system ignores case, agents.md is read as AGENTS.md
                other = self.defaults if name == DEFAULTS_FILE else workspace.definition("workspace", name)
                is_meant = bool(other.settings.written) and other.text != self.defaults.text
            if is_meant:
                message = f"only {DEFAULTS_FILE} is read, so nothing in this file has any effect"
                hint = f"{'move its text to' if has_defaults else 'rename it'} {DEFAULTS_FILE}"
                self.report("misnamed-file", Span(name), message, hint)

    def _check_library(self) -> None:
        workspace = self.workspace
        setting = self.defaults.settings.by_key.get("library")
        if setting is None and workspace.library_variable:
            self._used[LIBRARY_SOURCE] = workspace.library_variable
        if workspace.library and not workspace.is_snapshot and not os.path.isdir(workspace.library):
            hint = "give its path from the root" if setting else f"correct or unset ${LIBRARY_VARIABLE}"
            message = f"the library {quoted(str(workspace.library))} is not a folder"
            self.report("missing-library", setting.span if setting else self.defaults.span, message, hint)


def _without_credentials(definition: Definition) -> str:
    """The text with each literal API key replaced by null. Every line keeps its number."""
    text, parts, at = definition.text, [], 0
    for start, end in definition.credentials:
        written = text[start:end]
        anchor = re.match(r"&[\w-]+ ", written)
        parts += [text[at:start], anchor[0] if anchor else "", "~", "\n" * written.count("\n")]
        at = end
    text = "".join(parts) + text[at:]
    if definition.kind not in ("workspace", "agent"):
        return text
    body_start = len(text.rstrip()) - len(definition.body.text)
    return _COMMENTED_KEY.sub(r"\1", text[:body_start]) + text[body_start:]
