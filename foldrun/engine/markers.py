"""Reading a flow's markers in a reply.

A model's reply decides only with a clear marker. The looser `presence` is for text that cannot be asked what
it meant, such as a script's output.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise

from foldrun.messages import Json
from foldrun.patterns import lazy_pattern
from foldrun.workspace.plan import Marker

# What may precede a marker on its line: anything but a word, such as a bullet, a quote mark or an emoji.
_DECORATION = r"(?:[^\w\n]|_|\d{1,9}[.)](?=[ \t]))*?"
# What may follow a marker on its line: any sign but ? and ~, since "DONE?" and "~~DONE~~" do not say done.
_CLOSING = r"(?:[^\w\n?~]|_)*"
_WORD_START, _WORD_END = r"(?<![^\W_])(?<![^\W_][_-])", r"(?![^\W_])(?![_-][^\W_])"
_NEGATION = lazy_pattern(r"(?<![^\W_])(?:no|not(?:[\s*_]+an?)?)[ \t*_`\"'“‘\[-]+\Z", re.IGNORECASE)
# What may surround a marker that still counts as clearly stated: a heading or list mark, a ticked box,
# emphasis and a full stop.
_EMPHASIS = r"[\s*_`\"'“”‘’\[\]【】「」✅✔☑\ufe0f]*+"
_BEFORE_CLEAR = lazy_pattern(rf"\s*+(?:#+\s)?\s*+(?:(?:[-*+•]|\d{{1,9}}[.)])\s++)?(?:\[[xX]\]\s)?{_EMPHASIS}")
_AFTER_CLEAR = lazy_pattern(rf"{_EMPHASIS}(?:[.!。！]{_EMPHASIS})?")
_UNTICKED = lazy_pattern(r"\[\s*\]")
# Two ways to deny a marker from another line: a "No" on the line after it, as in a form, and a line such as
# "It is not:" before it or before its list.
_ANSWERED_NO = lazy_pattern(
    r"[\W_]*+(?:no|none|nothing|false|n/a|nein|non|não|nee|nej|nie|нет|否|不是|无|いいえ|なし|아니요)[\W_]*+",
    re.I,
)
_OPENS_DENIAL = lazy_pattern(r"(?:^[\W_]*+not[\W_]*+|(?<!\bor)\snot[*_]*:[\s*_]*+)$", re.I)
_LIST_ITEM = lazy_pattern(r"\s*+(?:[-*+•]|\d{1,9}[.)])\s")
_FENCE = lazy_pattern(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
# Scripts that put no space between words, or that join particles to them: Thai to Myanmar, Khmer, and CJK.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
_LETTER = rf"[^\W_{_UNSPACED}]"


class Presence(IntEnum):
    ABSENT = 0
    APPEARS = 1
    LEADS = 2


def presence(marker: str, reply: str) -> Presence:
    leading, _, anywhere = _patterns(marker)
    if stands_alone(marker, reply) or leading.search(reply):
        return Presence.LEADS
    for found in anywhere.finditer(reply):
        if not _NEGATION.search(reply, max(0, found.start() - 24), found.start()):
            return Presence.APPEARS
    return Presence.ABSENT


def stands_alone(marker: str, reply: str) -> bool:
    return bool(_patterns(marker)[1].search(reply))


def is_value(marker: str, data: Json) -> bool:
    """Whether a JSON result, or one of its top-level values, equals the marker."""
    values = data.values() if isinstance(data, dict) else data if isinstance(data, list) else [data]
    return any(_spelling(value) == marker.casefold() for value in values)


def is_flag(marker: str, data: Json) -> bool:
    """Whether a JSON result says yes under the marker's name, as in `{"spam": true}`."""
    fields = data.items() if isinstance(data, dict) else ()
    affirmed = (_squeezed(name) for name, value in fields if _spelling(value) in ("true", "yes"))
    return any(name == f"{start}{_squeezed(marker)}" for name in affirmed for start in ("", "is", "has"))


def is_clear(marker: str, reply: str) -> bool:
    """Whether it stands alone on a line, outside code fences and unticked boxes, and is not denied."""
    return any(_is_alone(marker, line) for line in _undenied_lines(reply))


def doubts(markers: Sequence[Marker], reply: str, *, any_case: bool) -> list[Marker]:
    """The markers that the reply leaves in doubt: it only mentions them, or gives two of a group's cases."""
    clear = [marker for marker in markers if is_clear(marker.text, reply)]
    prose = "\n".join(line for line in reply.split("\n") if not any(_is_alone(m.text, line) for m in clear))
    found = []
    for marker in (marker for marker in markers if marker.option != "until"):
        chosen = {m.text.casefold() for m in clear if m.option == "case" and m.group == marker.group}
        if marker.option == "case" and chosen:
            is_doubt = len(chosen) > 1 and marker in clear
        else:
            # If some marker is clearly stated, a marker in another letter case counts as an ordinary word.
            is_doubt = marker not in clear and _mentions(marker.text, prose, any_case=any_case and not clear)
        if is_doubt:
            found.append(marker)
    return found


def one_a_line(markers: Sequence[Marker], reply: str) -> str:
    """An answer that is only markers with commas between them, as if each had its own line."""
    parts = re.split(r"[,;，、\n]", reply)
    only_markers = all(not part.strip() or any(_is_alone(m.text, part) for m in markers) for part in parts)
    return "\n".join(parts) if only_markers else reply


def _prose_lines(reply: str) -> Iterator[str]:
    fence = ""
    for line in reply.split("\n"):
        if (marks := _FENCE.match(line)) and marks[1].startswith(fence):
            fence = "" if fence else marks[1]
        elif not fence:
            yield line


def _undenied_lines(reply: str) -> Iterator[str]:
    lines = [line for line in _prose_lines(reply) if line.strip()]
    denied = False
    for line, below in pairwise([*lines, ""]):
        if not denied and not _ANSWERED_NO.fullmatch(below):
            yield line
        list_goes_on = denied and _LIST_ITEM.match(line) and _LIST_ITEM.match(below)
        denied = bool(list_goes_on or _OPENS_DENIAL.search(line))


def _is_alone(marker: str, line: str) -> bool:
    found = _mention(marker, re.IGNORECASE).search(line)
    if found is None or _UNTICKED.search(line, 0, found.start()):
        return False
    return bool(_BEFORE_CLEAR.fullmatch(line, 0, found.start()) and _AFTER_CLEAR.fullmatch(line, found.end()))


def _mentions(marker: str, text: str, *, any_case: bool) -> bool:
    marker, text = _unaccented(marker) or marker, _unaccented(text)
    if _mention(marker, re.IGNORECASE if any_case else re.NOFLAG).search(text):
        return True
    return bool(_patterns(marker)[1].search(text) or _labels(marker).search(text))


def _unaccented(text: str) -> str:
    """Full-width letters become plain ones too."""
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)))


@lru_cache(256)
def _mention(marker: str, flags: re.RegexFlag) -> re.Pattern[str]:
    """The marker, but not as a part of a longer word such as DEBUG or BUG_REPORT."""
    start = rf"(?<!{_LETTER})(?<!{_LETTER}[_-])" if re.match(_LETTER, marker) else ""
    end = rf"(?![_-]?{_LETTER})" if re.match(_LETTER, marker[-1:]) else ""
    return re.compile(start + _word(marker) + end, flags)


@lru_cache(256)
def _labels(marker: str) -> re.Pattern[str]:
    """A line such as `Spam: yes`."""
    return re.compile(rf"^{_DECORATION}{_word(marker)}[*_`]*\s*[:：]", re.MULTILINE | re.IGNORECASE)


def _word(marker: str) -> str:
    return re.escape(marker).replace(r"\ ", r"[ \t]+")


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _spelling(value: Json) -> str | None:
    if isinstance(value, dict | list):
        return None
    return "null" if value is None else str(value).strip().casefold()


@lru_cache(256)
def _patterns(marker: str) -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    word = _word(marker)
    return (
        re.compile(rf"^{_DECORATION}{word}{_WORD_END}", re.MULTILINE),
        re.compile(rf"^(?![ \t]*~~){_DECORATION}{word}{_CLOSING}$", re.MULTILINE | re.IGNORECASE),
        re.compile(rf"{_WORD_START}{word}{_WORD_END}"),
    )
