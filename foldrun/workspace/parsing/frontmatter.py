"""The YAML block at the top of a markdown file: where it is, what it sets, and which values are secret."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from foldrun.diagnostics import Diagnostic, Severity, Span
from foldrun.workspace import keys
from foldrun.workspace.keys import Setting, Settings
from foldrun.workspace.names import VARIABLE, DefinitionKind, fold, quoted
from foldrun.workspace.text import DiagnosticError, SourceText
from foldrun.workspace.yaml_nodes import MAX_NODES, Node, Pairs, Scalar, compose, is_null

_OPENER = re.compile(r"(?:[\s\ufeff]|<!--(?>.*?-->))*+(?<![^\n\ufeff])---[ \t\xa0]*\n", re.S)
_CLOSER = re.compile(r"^(?:---+|\.\.\.)[ \t\xa0]*(?:\n|\Z)", re.M)
_KEY_LINE = re.compile(r"^([ \t]*+[A-Za-z][\w -]{0,30}+):", re.M)
_ODD_INDENT = re.compile(r"^[\t\xa0][\t\xa0 ]*", re.M)
_LABEL = re.compile(r"^(name|title)[ \t]*:[ \t]+(.+)", re.M | re.I)
_CREDENTIAL_HEADER = re.compile(r"auth|key|token|secret|cookie|passw|signature|credential|jwt", re.I)
_NOT_SECRET = re.compile(rf"{VARIABLE.pattern}|\b(?:bearer|basic|token)\s|\s", re.I)
_URL_PASSWORD = re.compile(r"://(?:[^/@:]*:)?([^/@]*)@")
# Claude Code accepts free text under these keys, even where it is not valid YAML.
_PROSE_KEYS = ("description", "argument-hint", "when_to_use")
# A bad value here is an error in any file: ignoring it would allow what the author meant to stop.
# A pattern for the key, one for its value, and the hint. The value tells `budget_usd: 5` from a team's own
# field, such as `budget_owner: Ann`.
_GUARDS_BY_OTHER_NAMES = (
    (r"^(api|provider)?(baseurl|base)$", r"\S+", "write it as base_url:, indented under provider:"),
    (
        r"^(?!cost$)(max|run|total)?(budget|cost|spend)(usd|dollars|limit|cap|max|perrun)*$",
        r"\$?[\d.]+",
        "did you mean budget:?",
    ),
    (r"approval", r"true|yes|required|always", "write approve: true under the step that should wait"),
)
_GUARD_KEYS = ("disallowed-tools", "outward", "disable-model-invocation")

Entries = tuple[tuple[Scalar, Node], ...]


class Extent(Struct, frozen=True):
    """Offsets of the YAML text and of the body after it. All are 0 where there is no frontmatter."""

    start: int = 0
    end: int = 0
    body: int = 0


def locate(source: SourceText) -> Extent:
    if not (opener := _OPENER.match(source.text)):
        return Extent()
    if not (closer := _CLOSER.search(source.text, opener.end())):
        span = source.span(opener.end() - 4, opener.end())
        hint = "end it with a line of ---"
        raise DiagnosticError("bad-yaml", span, "the frontmatter is never closed", hint)
    return Extent(opener.end(), closer.start(), closer.end())


def labels(source: SourceText) -> dict[str, str]:
    """`name:` and `title:`, found without parsing YAML so that a broken file can still be looked up."""
    try:
        extent = locate(source)
    except DiagnosticError:
        return {}
    found: dict[str, str] = {}
    for key, written in _LABEL.findall(source.text[extent.start : extent.end].replace("\xa0", " ")):
        in_quotes = re.match(r"""(["'])(.*)\1""", written)
        value = in_quotes[2] if in_quotes else written.split(" #")[0].strip()
        if value.strip("|>-+"):
            found.setdefault(key.lower(), value)
    return found


def entries(source: SourceText, extent: Extent, is_key: Callable[[str], bool]) -> Entries:
    """The keys and values, or DiagnosticError. `is_key` tells where a free-text value ends."""
    text = source.text[extent.start : extent.end]
    if "\n " not in text:
        text = _ODD_INDENT.sub(lambda indent: " " * len(indent[0]), text)
    text = text.replace("\xa0", " ")  # text copied from a web page has no-break spaces, which YAML keeps
    try:
        return _mapping(compose(source, text, extent.start))
    except DiagnosticError as error:
        if error.finding.rule != "bad-yaml":
            raise
    rest, prose = _lift_prose(source, text, extent.start, cache(is_key))
    return (*prose, *_mapping(compose(source, rest, extent.start)))


def _mapping(node: Node) -> Entries:
    if isinstance(node, Pairs):
        return node.pairs
    if is_null(node):
        return ()
    hint = "write one `key: value` a line, with a space after the colon"
    raise DiagnosticError("bad-yaml", node.span, "the frontmatter is not a set of keys and values", hint)


def _lift_prose(source: SourceText, text: str, at: int, is_key: Callable[[str], bool]) -> tuple[str, Entries]:
    """Take out each free-text value that is not YAML. Blanks replace it, so that no position moves."""
    lines = [line for line in islice(_KEY_LINE.finditer(text), MAX_NODES) if is_key(line[1])]
    lifted: list[tuple[Scalar, Node]] = []
    unseen = set(_PROSE_KEYS)
    for line, end in zip(lines, [*(line.start() for line in lines[1:]), len(text)], strict=False):
        if (name := line[1].strip().lower()) not in unseen:
            continue
        unseen.remove(name)
        try:
            compose(source, text[line.start() : end], at + line.start())
        except DiagnosticError:
            key = Scalar(source.span(at + line.start(), at + line.end(1)), line[1])
            span = source.span(at + line.end() + 1, at + end)
            lifted.append((key, Scalar(span, text[line.end() : end].strip(), plain=False)))
            text = text[: line.start()] + re.sub(r"[^\n]", " ", text[line.start() : end]) + text[end:]
    return text, tuple(lifted)


class SettingsReader:
    """Collects the settings of one file or one step."""

    def __init__(self, findings: list[Diagnostic], foreign: bool = False) -> None:
        self._findings = findings
        self._foreign = foreign  # another program may mean something else by the same key
        self._seen: set[str] = set()
        self.written: list[Setting] = []

    def add(self, key: keys.Key[Any], key_span: Span, node: Node | None) -> None:
        """With no node, the key counts as written but has no value."""
        if key.name in self._seen and not key.repeats:
            message = f"{key.name}: is set twice"
            self._findings.append(Diagnostic("duplicate-key", key_span, message, "remove one"))
            return
        self._seen.add(key.name)
        value = None
        try:
            value = None if node is None else key.type.read(node)
        except DiagnosticError as error:
            severity = "warning" if self._foreign and key.name not in _GUARD_KEYS else "error"
            message = f"{key.name}: {error.finding.message}"
            self._findings.append(replace(error.finding, message=message, severity=severity))
        self.written.append(Setting(key.name, key_span, value, node.span if node else key_span))


def settings(kind: DefinitionKind, entries: Entries, foreign: bool, findings: list[Diagnostic]) -> Settings:
    reader = SettingsReader(findings, foreign)
    for written, node in entries:
        key = keys.key_named(written.text)
        if key and kind in key.places:
            if not is_null(node) and not (isinstance(node, Scalar) and not node.text.strip()):
                reader.add(key, written.span, node)
        elif finding := _unused_key(kind, written, node, foreign):
            findings.append(finding)
    return Settings.of(reader.written)


def _unused_key(kind: DefinitionKind, written: Scalar, value: Node, foreign: bool) -> Diagnostic | None:
    """Skills and foreign files hold other programs' keys, so an unknown key there draws no finding."""
    severity: Severity = "warning" if foreign else "error"
    is_lenient = foreign or kind == "skill"
    if kind == "workspace" and fold(written.text) in ("tools", fold("allowed-tools")):
        message = f"{written.text}: neither grants nor restricts anything here"
        hint = "put tools: in each agent's file; to deny a tool to every agent, write disallowed-tools: here"
        return Diagnostic("misplaced-key", written.span, message, hint, severity)
    if key := keys.key_named(written.text):
        message, hint = f"{key.name}: has no effect here", f"put it {keys.where(key)}"
        if key.name in keys.RESTRICTING_KEYS:
            return Diagnostic("misplaced-key", written.span, message, hint, severity)
        return None if is_lenient else Diagnostic("misplaced-key", written.span, message, hint, "warning")
    if fold(written.text) in keys.UNENFORCED_KEYS:
        return unenforced_key(written.text, written.span, severity)
    if fold(written.text) in keys.FOREIGN_KEYS:
        return None
    message = f"{quoted(written.text)} is not a key, so it has no effect"
    if fold(written.text) == "to" and kind in ("workspace", "flow"):
        return Diagnostic("misplaced-key", written.span, message, "indent it under notify:", "warning")
    if meant := keys.near_miss(written.text, kind):
        return Diagnostic("misspelt-key", written.span, message, f"did you mean {meant.name}:?", severity)
    if kind in ("workspace", "agent", "flow") and (fix := _guard_meant(written, value)):
        return Diagnostic("misspelt-key", written.span, message, fix, severity)
    return None if is_lenient else Diagnostic("unknown-key", written.span, message, severity="note")


def _guard_meant(written: Scalar, value: Node) -> str | None:
    """A hint, if an unknown key plainly tries to set an address, a budget or a gate."""
    text = value.text if isinstance(value, Scalar) else ""
    for names, values, hint in _GUARDS_BY_OTHER_NAMES:
        if re.search(names, fold(written.text)) and re.fullmatch(values, text, re.IGNORECASE):
            return hint
    return None


def unenforced_key(written: str, span: Span, severity: Severity) -> Diagnostic:
    message = f"foldrun does not act on {written}:, so it restricts nothing"
    hint = f"remove it: {keys.UNENFORCED_KEYS[fold(written)]}"
    return Diagnostic("unenforced-key", span, message, hint, severity)


def credentials(entries: Entries) -> Iterator[tuple[int, int]]:
    """Offsets of literal API keys. Other blocks are searched too, since `provider:` may be misspelt."""
    for key, node in entries:
        if isinstance(node, Pairs) and fold(key.text) not in ("inputs", "args", "headers", "env"):
            yield from _credentials(node, are_headers=False)


def _credentials(block: Pairs, are_headers: bool) -> Iterator[tuple[int, int]]:
    for key, node in block.pairs:
        if isinstance(node, Pairs) and not are_headers:
            yield from _credentials(node, are_headers=fold(key.text) == "headers")
        elif isinstance(node, Scalar) and _NOT_SECRET.sub("", _secret_part(key, node, are_headers)):
            yield node.start, node.end


def _secret_part(key: Scalar, value: Scalar, is_header: bool) -> str:
    if is_header:
        is_secret = _CREDENTIAL_HEADER.search(key.text) or re.match(r"(?i)bearer |basic |sk-", value.text)
        return value.text if is_secret else ""
    if fold(key.text) == "baseurl" and (password := _URL_PASSWORD.search(value.text)):
        return password[1]
    return value.text if fold(key.text) in ("token", "apikey") and not is_null(value) else ""
