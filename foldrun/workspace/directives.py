"""`<!-- foldrun: ... -->` comments, which speak to the checker and never to a model."""

import re

from foldrun.workspace import markdown

_OPENER = r"<!--\s*foldrun\s*:"


def directives(text: str) -> list[markdown.Block]:
    """One in a code block or in backticks is only an example."""
    if "<!--" not in text or not re.search(_OPENER, text, re.I):
        return []
    opener = re.compile(_OPENER, re.I)
    _, comments = markdown.without_comments(text, 0)
    return [comment for comment in comments if comment.closed and opener.match(text, comment.start)]


def without_directives(text: str) -> str:
    parts, at = [], 0
    for comment in directives(text):
        before = text[at : comment.start].rstrip(" \t")
        has_own_line = before[-1:] in ("", "\n") and text.startswith("\n", comment.end)
        parts.append(before)
        at = comment.end + has_own_line
    return ("".join(parts) + text[at:]).strip() if parts else text
