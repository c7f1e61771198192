"""Finding settings that were meant as frontmatter, but stand in the body, where they set nothing."""

import re
from collections.abc import Iterator
from itertools import islice

from foldrun.diagnostics import Diagnostic
from foldrun.workspace import keys
from foldrun.workspace.names import DefinitionKind
from foldrun.workspace.parsing import markdown
from foldrun.workspace.text import SourceText

_RULE = re.compile(r"^[^\S\n]*+(?:[-–—]{2,}+|—)[^\S\n]*+$", re.M)  # editors turn --- into a dash
_KEY = re.compile(r"^[^\S\n]{0,4}+([a-z][\w-]{0,30}+)[^\S\n]?:", re.M)
_NOT_YAML = re.compile(r"^(?![\w-]++[^\S\n]?:|[\s#-]|$)", re.M)
_TITLES = re.compile(r"(?:\s|#.*|<!--(?s:.*?)-->|.+\n=+$)*+", re.M)
_LABELS = ("name", "title", "description")
# The most blocks, and keys in each, that are tried. Matching a misspelt key is slow, and misplaced
# frontmatter is near the top.
_MOST_TRIED = 100


def find(kind: DefinitionKind, source: SourceText, body: int) -> Diagnostic | None:
    """`body` is where the body starts, which is 0 in a file with no frontmatter."""
    text = source.text
    titles = _TITLES.match(text, body)
    assert titles is not None
    for start, end in islice(_candidates(text, body, titles.end()), _MOST_TRIED):
        # A block that is not at the top is more likely an example than misplaced frontmatter. It is reported
        # only if the file has no frontmatter, and only for a key other than name, title or description.
        is_first = not _RULE.sub("", text[titles.end() : min(start, titles.end() + 100)]).strip()
        if body and not is_first:
            continue
        for line in islice(_KEY.finditer(text, start, end), _MOST_TRIED):
            key = keys.key_named(line[1]) or keys.near_miss(line[1], kind)
            if key and kind in key.places and (is_first or key.name not in _LABELS):
                message = f"{line[1]}: is not in the frontmatter, so it has no effect"
                hint = "start the file with ---, the keys and another ---; put an example in a code block"
                return Diagnostic("misplaced-frontmatter", source.span(*line.span(1)), message, hint)
    return None


def _candidates(text: str, body: int, after_titles: int) -> Iterator[tuple[int, int]]:
    """The offsets of a key that opens the file, and of each block of YAML between two rules."""
    opener = _RULE.match(text, after_titles)
    first = _KEY.match(text, opener.end() + 1 if opener else after_titles)
    if first and (first[1] in keys.RESTRICTING_KEYS if body else first[1] not in _LABELS):
        yield first.span()
    if not _RULE.search(text, body):
        return
    hidden = markdown.blocks(text, body, ["fence", "comments"])[::-1]
    start = None if body else after_titles
    for rule in _RULE.finditer(text, body):
        while hidden and hidden[-1].end < rule.start():
            hidden.pop()
        if hidden and hidden[-1].start <= rule.start():
            start = None
            continue
        if start is not None and not _NOT_YAML.search(text, start, rule.start()):
            yield start, rule.start()
        start = rule.end()
