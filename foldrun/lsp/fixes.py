"""The edit that a "did you mean" hint stands for."""

import re

from foldrun.diagnostics import Diagnostic, Span

_MEANT = re.compile(r"did you mean (?:\[\[)?(.+?)(?:\]\])?:?\?")
# Brackets, quotes, a kind's prefix, a link's alias and a key's colon all stay.
_TYPED = re.compile(
    r"""[\s"'`*]*+(?:\[\[\s*+(?:(?i:agent|flow|tool)\s*:\s*+)?)?(.+?)\s*(?:[|#].*|\]\].*|["'`*:]*)"""
)


def quick_fix(finding: Diagnostic, underlined: str) -> tuple[Span, str] | None:
    meant, typed = _MEANT.search(finding.hint), _TYPED.fullmatch(underlined)
    # With a comma or a colon, more is underlined than the one mistaken word.
    if meant is None or typed is None or re.search(r"[,:(]|^[>|]", typed[1]):
        return None
    span = finding.span
    return Span(span.path, span.line, span.column + typed.start(1), span.column + typed.end(1)), meant[1]
