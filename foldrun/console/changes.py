"""What differs between two versions of a text, word by word."""

import re
from difflib import SequenceMatcher
from functools import lru_cache

from markupsafe import Markup

from foldrun.console import exact

MOST_PIECES = 3000  # words or lines; the time to compare two texts grows with the square of this
CONTEXT = 120  # characters kept on each side of a change
_WORD, _LINE = re.compile(r"\w+|\s+|.", re.S), re.compile(r".*\n|.+")


@lru_cache(maxsize=128)
def changes(before: str, after: str) -> Markup | None:
    """Long texts are compared by lines. None if they are too long even for that."""
    for pattern in (_WORD, _LINE):
        old, new = pattern.findall(before), pattern.findall(after)
        if max(len(old), len(new)) <= MOST_PIECES:
            return Markup().join(
                _marked(kind, "".join(old[start:end]), "".join(new[new_start:new_end]))
                for kind, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes()
            )
    return None


def _marked(kind: str, old: str, new: str) -> Markup:
    if kind != "equal":
        parts = (("del", old), ("ins", new))
        return Markup().join(Markup("<{0}>{1}</{0}>").format(tag, exact(text)) for tag, text in parts if text)
    if len(new) <= 3 * CONTEXT:
        return exact(new)
    gap = Markup('{}<i class="muted"> [{:,} characters unchanged] </i>{}')
    return gap.format(exact(new[:CONTEXT]), len(new) - 2 * CONTEXT, exact(new[-CONTEXT:]))
