"""Rules for API keys written into files and variables that are not set. No message repeats a value."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from io import StringIO
from itertools import chain
from pathlib import Path

from foldrun.check.rules import frontmatter_end, span_at
from foldrun.diagnostics import Diagnostic, Severity, UserError
from foldrun.workspace.limits import dotenv_text
from foldrun.workspace.names import VARIABLE
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import AnyTool, ScriptTool
from foldrun.workspace.text import SourceText

# For each prefix of a known kind of API key, the pattern for the rest of the key. To save time, a pattern is
# compiled only when a text holds its prefix.
_SHAPES = {
    "sk-": r"[\w-]{20,}",
    **dict.fromkeys(
        ("sk_live_", "rk_live_", "whsec_", "gsk_", "ghp_", "gho_", "ghs_", "hf_"), r"[A-Za-z0-9]{20,}"
    ),
    **dict.fromkeys(("github_pat_", "glpat-", "xoxb-", "xoxp-"), r"[\w-]{20,}"),
    "AIza": r"[\w-]{35}",
    "AKIA": r"[A-Z0-9]{16}\b",
    "-----BEGIN ": r"[A-Z ]{0,20}PRIVATE KEY-----\s+[A-Za-z0-9+/]{40,}",
}
_LABELS = ("authorization", "key", "token", "secret", "password")
_LABELLED = rf"(?i)(?:{'|'.join(_LABELS)})[\"']?: *[\"']?(?:bearer |basic |token )?([\w+/=.~-]{{12,}})"
_KEY_NAME = r"(?i)(authorization|api[-_]?key|token|secret|password|cookie)$"
_URL_PASSWORD = r"://[^\s/:@]*:([^\s/@]{4,})@"
# The secret in a notification URL: its password, or any part that is a long word with a digit.
_CHANNEL_KEY = _URL_PASSWORD + r"|(?<=[/=:@])(?=[\w-]*[0-9])([\w-]{24,})(?![\w.-])"
_PLACEHOLDER = r"(?i)example|x{6}|your[-_]"


def pasted_keys(source: SourceText, definition: Definition | None = None) -> Iterator[Diagnostic]:
    found = list(_by_shape(source.text))
    if definition:
        found += [*_by_label(source, definition), *_by_setting(source, definition)]
    reported_to = 0
    for start, end in sorted(found):
        if start >= reported_to and not re.search(_PLACEHOLDER, source.text[start:end]):
            reported_to = end
            message = "this looks like a key, and whoever can read the file can use it"
            # A run stores a copy of this file. An API key in a provider's settings is removed from that copy,
            # so it is only a warning. A key anywhere else in the file would be stored, so it is an error.
            left_out = definition and any(a <= start and end <= b for a, b in definition.credentials)
            severity: Severity = "warning" if left_out else "error"
            hint = "put it in .env and write ${NAME}; replace the key if the file was ever shared"
            yield Diagnostic("pasted-key", source.span(start, end), message, hint, severity)


def in_script(tool: AnyTool, root: Path) -> Iterator[Diagnostic]:
    if isinstance(tool, ScriptTool) and tool.file and tool.code:
        yield from pasted_keys(SourceText(os.path.relpath(tool.file, root).replace("\\", "/"), tool.code))


def _by_shape(text: str) -> Iterator[tuple[int, int]]:
    for prefix, rest in _SHAPES.items():
        if prefix in text:
            keys = re.finditer(rf"(?<![\w-]){prefix}{rest}", text)
            yield from (key.span() for key in keys if re.search("[0-9A-Z]", key[0]))


def _by_label(source: SourceText, definition: Definition) -> Iterator[tuple[int, int]]:
    """Values under a label such as `token:`. One without a digit, such as `ollama`, is no key."""
    head = source.text[: frontmatter_end(source)]
    holds_keys = ("provider", "providers", "headers", "env", "signing-secret")
    if not (definition.credentials or any(key in definition.settings for key in holds_keys)):
        return
    if any(label in head.lower() for label in _LABELS):
        yield from (value.span(1) for value in re.finditer(_LABELLED, head) if re.search("[0-9]", value[1]))


def _by_setting(source: SourceText, definition: Definition) -> Iterator[tuple[int, int]]:
    """Values that are keys by where they stand, whatever they look like."""
    settings, head = definition.settings, source.text[: frontmatter_end(source)]
    named = {**(settings.headers or {}), **(settings.env or {})}
    values = [text for name, text in named.items() if len(text) >= 8 and re.search(_KEY_NAME, name)]
    values += re.findall(_URL_PASSWORD, " ".join([settings.url or "", settings.base or "", *named.values()]))
    for url in settings.notify.to if settings.notify else ():
        values += filter(None, chain(*re.findall(_CHANNEL_KEY, url)))
    for value in (settings.signing_secret or "", *values):
        key = re.sub(r"^(Bearer|Basic) ", "", value)
        if value and "${" not in value and (at := head.rfind(key)) >= 0:
            yield at, at + len(key)


class VariableRules:
    def __init__(self, root: Path) -> None:
        self._root = root

    def unset(self, definition: Definition) -> Iterator[Diagnostic]:
        """Each variable is reported once in a file, where it first appears."""
        source, spans = SourceText(definition.path, definition.text), {}
        if "${" in source.text and definition.kind != "skill":
            head = source.text[: frontmatter_end(source)]
            uncommented = re.sub(r"(?m)(?:^| )#.*", lambda comment: " " * len(comment[0]), head)
            for reference in VARIABLE.finditer(uncommented):
                if reference[1] not in spans and not self._is_set(reference[1]):
                    spans[reference[1]] = source.span(*reference.span())
        for position, name in enumerate(definition.settings.secrets or ()):
            if name not in spans and not self._is_set(name):
                spans[name] = span_at(definition, "secrets", position)
        for name, span in spans.items():
            message = f"{name} is not set here, and a run will need it"
            yield Diagnostic("unset-variable", span, message, "export it, or add it to .env", "note")

    def _is_set(self, name: str) -> bool:
        return bool(os.environ.get(name)) or name in self._in_dotenv

    @cached_property
    def _in_dotenv(self) -> set[str]:
        with suppress(UserError):
            text = dotenv_text(self._root)
            from dotenv.parser import parse_stream

            return {line.key for line in parse_stream(StringIO(text)) if line.key and line.value}
        return set()
