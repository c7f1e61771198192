"""One assertion of an eval's case, from a line under `expect:` or a cell of a table."""

import re

from foldrun.diagnostics import Span
from foldrun.workspace import values
from foldrun.workspace.keys import Setting
from foldrun.workspace.names import BOOLEANS, fold
from foldrun.workspace.plan import Verify
from foldrun.workspace.text import DiagnosticError
from foldrun.workspace.yaml_nodes import Scalar

RESULT_CHECKS = ("contains", "not-contains", "matches", "file", "judge", "run")  # the same as `verify:`
STEP_CHECKS = ("ran", "not-ran", "fails")  # these need no result
ASSERTIONS = ("equals", "field NAME", *RESULT_CHECKS, *STEP_CHECKS)
FIELD = "field "
_BY_FOLD = {fold(word): word for word in ASSERTIONS if " " not in word}


def assertion_named(key: str) -> str | None:
    """The usual spelling of the key, or None if it is no assertion."""
    word, _, name = key.partition(" ")
    return FIELD + name.strip() if word.lower() == "field" and name.strip() else _BY_FOLD.get(fold(key))


def read_assertion(word: str, key_span: Span, text: str, span: Span) -> list[Setting]:
    """`ran: a, b` gives one for each name. Raises DiagnosticError."""
    if word in ("ran", "not-ran"):
        names = (re.sub(r"^[-*+]\s|[\[\]`\"']", "", name.strip()) for name in re.split(r"[,\n]", text))
        if found := [Setting(word, key_span, name, span) for name in names if name]:
            return found
        text = ""
    if not text.strip() and not word.startswith(FIELD):
        raise DiagnosticError("bad-case", key_span, f"{word}: has nothing after it", "say what to look for")
    if word == "fails" and text.lower() in BOOLEANS:
        hint = "give words from the error, so that no other failure can pass: `fails: rejected`"
        raise DiagnosticError("bad-case", key_span, "fails: needs the reason", hint)
    if word not in RESULT_CHECKS:
        return [Setting(word, key_span, text, span)]
    kind = "command" if word == "run" else values.verify(Scalar(span, f"{word}: {text}")).kind
    return [Setting(word, key_span, Verify(kind, text), span)]


def argument_of(check: Setting) -> str:
    return str(check.value.argument if check.key in RESULT_CHECKS else check.value)


def never_checked(expect: list[Setting]) -> list[Setting]:
    """The assertions on the result, in a case that expects its run to fail."""
    if not any(check.key == "fails" for check in expect):
        return []
    return [check for check in expect if check.key not in STEP_CHECKS]
