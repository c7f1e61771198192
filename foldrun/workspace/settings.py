"""Reading keys and options against the table of keys."""

from msgspec.structs import replace

from foldrun.diagnostics import Diagnostic, Severity, Span
from foldrun.workspace import keys
from foldrun.workspace.definitions import Kind, Setting, Settings
from foldrun.workspace.frontmatter import Entries
from foldrun.workspace.names import fold, quoted
from foldrun.workspace.nodes import Node, Scalar, is_null
from foldrun.workspace.source import Mistake

# Passing over one of these would let something happen that its author meant to stop.
GUARDS = ("approve", "ask", "disallowed-tools", "outward")


class SettingsReader:
    """Collects the settings of one file or one step."""

    def __init__(self, findings: list[Diagnostic], lenient: bool = False) -> None:
        self._findings = findings
        self._lenient = lenient  # another program may mean something else by the same key
        self._written: list[Setting] = []
        self._seen: set[str] = set()

    def add(self, key: keys.Key, key_span: Span, node: Node | None) -> None:
        """With no node, the key counts as written but has no value."""
        if key.name in self._seen and not key.repeats:
            self._findings.append(
                Diagnostic("duplicate-key", key_span, f"{key.name}: is set twice", "remove one")
            )
            return
        self._seen.add(key.name)
        value = None
        try:
            value = None if node is None else key.type.read(node)
        except Mistake as mistake:
            severity: Severity = "warning" if self._lenient and key.name not in GUARDS else "error"
            message = f"{key.name}: {mistake.finding.message}"
            self._findings.append(replace(mistake.finding, message=message, severity=severity))
        self._written.append(Setting(key.name, key_span, value, node.span if node else key_span))

    def settings(self) -> Settings:
        return Settings.of(self._written)


def read_frontmatter(kind: Kind, entries: Entries, foreign: bool, findings: list[Diagnostic]) -> Settings:
    reader = SettingsReader(findings, lenient=foreign)
    for written, node in entries:
        key = keys.key_named(written.text)
        if key and kind in key.places:
            if not is_null(node) and not (isinstance(node, Scalar) and not node.text.strip()):
                reader.add(key, written.span, node)
        elif kind != "skill" and not foreign and fold(written.text) not in keys.OTHERS_KEYS:
            findings.append(_unused(kind, written, key))
    return reader.settings()


def _unused(kind: Kind, written: Scalar, elsewhere: keys.Key | None) -> Diagnostic:
    if elsewhere:
        severity: Severity = "error" if elsewhere.name in ("approve", "ask") else "warning"
        message = f"{elsewhere.name}: has no effect here"
        return Diagnostic("misplaced-key", written.span, message, f"put it {keys.where(elsewhere)}", severity)
    message = f"{quoted(written.text)} is not a key, so it has no effect"
    if meant := keys.near_miss(written.text, kind):
        return Diagnostic("misspelt-key", written.span, message, f"did you mean {meant.name}:?", "warning")
    return Diagnostic("unknown-key", written.span, message, severity="note")
