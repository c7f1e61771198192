"""Looking names up on behalf of one plan, while noting every file used and every mistake met."""

import json
import os
import re

from foldrun.diagnostics import Diagnostic, Severity, Span
from foldrun.workspace.definitions import Definition, Kind, Ref
from foldrun.workspace.index import LIBRARY_SOURCE, LIBRARY_VARIABLE, Entry, Workspace
from foldrun.workspace.names import quoted, suggest

_NEW_FILE = {"agent": "agents/{}/agent.md", "flow": "flows/{}.md", "tool": "tools/{}.md"}
_NEW_FILE |= {"skill": "skills/{}/SKILL.md"}
_WRONG_PLACES = {
    "agent": ("agents/{0}/{0}.md", "agent/{0}/agent.md", "agent/{0}.md", "{0}/agent.md", "{0}.md"),
    "flow": ("flows/{0}/flow.md", "flow/{0}.md", "{0}.md"),
}
# A suggestion compares against every name, so thousands of them would take minutes.
_MOST_SUGGESTIONS = 100
_COMMENTED_KEY = re.compile(r"(?im)^([ \t]*+#[ \t#]*+(?:token|authorization|[\w-]{0,20}key):).*")


class Lookup:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._findings: dict[Diagnostic, None] = {}
        self._used: dict[str, str] = {}
        self._linked: dict[str, str] = {}
        self._suggestions = 0
        self.defaults = workspace.defaults
        if workspace.files.is_file(self.defaults.path):
            self._keep(self.defaults)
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

    def use(self, entry: Entry) -> Definition:
        definition = self.workspace.definition(entry.kind, entry.path)
        if entry.path not in self._used:
            self._keep(definition)
        return definition

    def use_file(self, path: str) -> str:
        """The text of a script or a schema, or Mistake."""
        text = self.workspace.text(path)
        self._used.setdefault(path, text)
        return text

    def note_linked(self, path: str) -> None:
        """A link needs only the file's names, so only they go in the snapshot."""
        if path not in self._linked:
            labels = self.workspace.labels(path) if path.lower().endswith(".md") else {}
            lines = "".join(
                f"{key}: {json.dumps(name, ensure_ascii=False)}\n" for key, name in labels.items()
            )
            self._linked[path] = f"---\n{lines}---\n" if lines else ""

    def find(self, kind: Kind, name: str, agent_folder: str | None = None) -> Entry | None:
        found = self.workspace.find(kind, name, agent_folder)
        self.add(*self.workspace.clashes(found))
        return found[0] if found else None

    def require(
        self, kind: Kind, ref: Ref, agent_folder: str | None = None, severity: Severity = "error"
    ) -> Entry | None:
        entry = self.find(kind, ref.name, agent_folder)
        if entry is None:
            hint = self.hint(kind, ref.name, agent_folder)
            self.report(f"unknown-{kind}", ref.span, f"no {kind} is named {quoted(ref.name)}", hint, severity)
        return entry

    def hint(self, kind: Kind, name: str, agent_folder: str | None = None, also: tuple[str, ...] = ()) -> str:
        create = (
            f"create {_NEW_FILE[kind].format(name if re.fullmatch(r'[-_a-zA-Z0-9]+', name) else '<name>')}"
        )
        others: tuple[Kind, ...] = ("flow", "tool") if kind == "agent" else ()
        for other in others:
            if self.workspace.find(other, name):
                return f"{name} is a {other}; as a step, write [[{other}:{name}]]"
        if not self.may_suggest():
            return create
        if move := self.misplaced(kind, name):
            return move
        known = [*also, *(entry.name for entry in self.workspace.entries(kind, agent_folder))]
        return suggest(name, known, create)

    def misplaced(self, kind: Kind, name: str) -> str | None:
        """A hint to move a file that has the name, but lies where no agent or flow is looked for."""
        if kind in _WRONG_PLACES and re.fullmatch(r"[-_a-zA-Z0-9]+", name):
            for place in _WRONG_PLACES[kind]:
                if self.workspace.files.is_file(path := place.format(name)):
                    return f"if {path} is the {kind}, move it to {_NEW_FILE[kind].format(name)}"
        return None

    def may_suggest(self) -> bool:
        self._suggestions += 1
        return self._suggestions <= _MOST_SUGGESTIONS

    def _keep(self, definition: Definition) -> None:
        self.add(*definition.findings)
        self._used[definition.path] = _without_credentials(definition)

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
    """The text with each literal key made null. Every line keeps its number."""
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
