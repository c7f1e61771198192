"""Reading a flow's markers in a reply.

A model's reply decides only with a clear marker. The looser `presence` is for text that cannot be asked what
it meant, such as a script's output.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise

from foldrun.messages import Json
from foldrun.patterns import lazy_pattern
from foldrun.workspace.plan import Marker

GUARDS = ("stop-if", "skip-if")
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
_NO = (
    r"(?:[\W_]*+(?:no|none|nothing|false|n/a|nein|non|não|nee|nej|nie|нет|否|不是|无|いいえ|なし|아니요"
    r"|no(?:t|ne) (?:detected|found|present|applicable))|[ \t*_-]*+[❌✗✘✖🚫⛔👎])[\W_]*+"
)
_ANSWERED_NO = lazy_pattern(_NO, re.I)
_OPENS_DENIAL = lazy_pattern(
    r"(?:^[\W_]*+(?:not|ruled out)[\W_]*+"
    r"|(?:(?<!\bor)\snot|ruled out|excluded|eliminated|not applicable|n[o'’]t apply)[*_]*:[\s*_]*+)$",
    re.I,
)
_REJECTS = lazy_pattern(
    r"[\W_]*+(?:(?:overall|final|verdict|decision)[\W_]++)*+(?:rejected|fail|failed)[\W_]*+", re.I
)
_YES = lazy_pattern(
    r"[\W_]*+(?:yes|true|correct|ja|oui|sí|sim|tak|да|是的?|はい|네|예)\b[\s*_.!。！]*+", re.I
)
_CONDITION = lazy_pattern(
    r"[\W_]*+(?:once|provided|pending|subject to|on condition|only (?:if|after))\b", re.I
)
_VERDICT = r"(?:overall|final|verdict|decision|conclusion|result|summary|status|recommendation)"
_NAMES_VERDICT = lazy_pattern(rf"{_VERDICT}|review|assessment|outcome|approval", re.I)
# What a model puts before the markers when it was asked for them alone.
_LABEL = lazy_pattern(rf"^[\W_]*+(?:{_VERDICT}|answer|category|label|type)[*_]*+[:：][*_ ]*+", re.I)
_SAYS_NONE = lazy_pattern(r"[\W_]*+none[*_ \r]*+(?:[\n.,:—–-]|$)", re.I)
_HEADING = lazy_pattern(r"\s*+(#++(?=\s)|\*\*(?=[^*.!]++\*\*\s*+$))")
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
    for value in _values(data):
        if _spelling(value) == marker.casefold() or (isinstance(value, str) and _is_alone(marker, value)):
            return True
    return False


def value_approves(marker: str, data: Json) -> bool:
    """Whether one value of a JSON result is the marker, and no other is a verdict such as `REJECTED`."""
    others = (value for value in _values(data) if isinstance(value, str) and not _is_alone(marker, value))
    return is_value(marker, data) and not any(map(_REJECTS.fullmatch, others))


def _values(data: Json) -> Iterable[Json]:
    return data.values() if isinstance(data, dict) else data if isinstance(data, list) else [data]


def is_flag(marker: str, data: Json) -> bool:
    """Whether a JSON result says yes under the marker's name, as in `{"spam": true}`."""
    fields = data.items() if isinstance(data, dict) else ()
    affirmed = (_squeezed(name) for name, value in fields if _spelling(value) in ("true", "yes"))
    return any(name == f"{start}{_squeezed(marker)}" for name in affirmed for start in ("", "is", "has"))


def is_clear(marker: str, reply: str) -> bool:
    """Whether it stands alone on a line, outside code fences and unticked boxes, and is not denied."""
    return _split_at_clear(marker, reply) is not None


def approves(marker: str, reply: str) -> bool:
    """Whether it is clear, and is neither taken back further down nor said of one section only."""
    if (parts := _split_at_clear(marker, reply)) is None:
        return False
    above, below = parts
    if any(map(_REJECTS.fullmatch, below)) or (below and _CONDITION.match(below[0])):
        return False
    if not (above and (heading := _HEADING.match(above[-1]))) or _NAMES_VERDICT.search(above[-1]):
        return True
    return not any(later[1] == heading[1] for later in map(_HEADING.match, below) if later)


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


def doubts_left(asked: Sequence[Marker], answer: str) -> list[Marker]:
    """The markers that a second answer neither gives nor rules out, such as SPAM in "It is spam"."""
    prose = "\n".join(line for line in answer.split("\n") if not any(_is_alone(m.text, line) for m in asked))
    any_case = not _SAYS_NONE.match(answer)
    guards = (marker for marker in asked if marker.option in GUARDS and not is_clear(marker.text, answer))
    open_ = [m for m in guards if _YES.match(prose) or _mentions(m.text, prose, any_case=any_case)]
    return doubts(asked, answer, any_case=any_case) + open_


def one_a_line(markers: Sequence[Marker], reply: str) -> str:
    """A second answer as lines of markers, if it says no more than `Category: Bug, Urgent` or `Not spam`."""
    if len(markers) == 1 and markers[0].option in GUARDS and _YES.fullmatch(reply):
        return markers[0].text
    given = []
    for part in filter(str.strip, re.split(r"[,;，、\n]", _LABEL.sub("", reply))):
        bare = re.sub(r"(?i)^[\s*_•-]*not (?:an? )?", "", part)
        if not (named := [m.text for m in markers if _is_alone(m.text, part) or _is_alone(m.text, bare)]):
            return reply
        given += [text for text in named if _is_alone(text, part)]
    return "\n".join(given)


def _prose_lines(reply: str) -> Iterator[str]:
    fence = ""
    for line in reply.split("\n"):
        if (marks := _FENCE.match(line)) and marks[1].startswith(fence):
            fence = "" if fence else marks[1]
        elif not fence:
            yield line


def _split_at_clear(marker: str, reply: str) -> tuple[list[str], list[str]] | None:
    """The lines above and below the last one that clearly gives the marker, or None if none does."""
    if not _anywhere(marker).search(reply):
        return None
    lines = [line for line in _prose_lines(reply) if line.strip()]
    pairs = list(pairwise([*lines, ""]))
    sections = Counter(_section_mark(line, below) for line, below in pairs)
    given_at, denied = None, False
    for at, (line, below) in enumerate(pairs):
        if _is_alone(marker, line):
            # "## PASS" above its reason is a verdict. One heading of several, or one that is not spelt as the
            # marker is, only names the subject of its section.
            mark = _section_mark(line, below)
            is_title = mark and (sections[mark] > 1 or (mark != "**" and marker not in line))
            if not (denied or is_title or _is_listed(lines, at) or _is_answered_no(marker, line, below)):
                given_at = at
        elif denial := _denial(marker).search(line):
            if not any(map(str.isalpha, line[: denial.start()])):
                return None
            given_at = None  # inside a sentence it may tell of an earlier round, so a later marker wins
        list_goes_on = denied and _LIST_ITEM.match(line) and _LIST_ITEM.match(below)
        denied = bool(list_goes_on or _OPENS_DENIAL.search(line))
    return None if given_at is None else (lines[:given_at], lines[given_at + 1 :])


def _is_listed(lines: list[str], at: int) -> bool:
    """Whether the line is an ordinary entry of a list, as `- Spam` is under `- Inbox`."""
    line, beside = lines[at], lines[max(at - 1, 0) : at] + lines[at + 1 : at + 2]
    if not _LIST_ITEM.match(line) or line == line.upper() or re.search(r"\[[xX]\]", line):
        return False
    return any(map(_LIST_ITEM.match, beside))


def _is_answered_no(marker: str, line: str, below: str) -> bool:
    """A judge gives its reason under PASS, and `None found` is a usual one."""
    is_reason = marker == line.strip() == "PASS" and len(below.split()) > 1
    return not is_reason and bool(_ANSWERED_NO.fullmatch(below))


def _section_mark(line: str, below: str) -> str:
    """The `##` of a heading that has text under it, or the `**` of a bold line that has a list under it."""
    if not (below and (heading := _HEADING.match(line))):
        return ""
    if heading[1] == "**":
        return "**" if _LIST_ITEM.match(below) else ""
    return "" if below.lstrip().startswith(f"{heading[1]} ") else heading[1]


def _is_alone(marker: str, line: str) -> bool:
    found = _anywhere(marker).search(line)
    if found is None or _UNTICKED.search(line, 0, found.start()):
        return False
    return bool(_BEFORE_CLEAR.fullmatch(line, 0, found.start()) and _AFTER_CLEAR.fullmatch(line, found.end()))


def _mentions(marker: str, text: str, *, any_case: bool) -> bool:
    marker, text = _unaccented(marker) or marker, _unaccented(text)
    if not _anywhere(marker).search(text):
        return False
    if _mention(marker, re.IGNORECASE if any_case else re.NOFLAG).search(text):
        return True
    return bool(_patterns(marker)[1].search(text) or _labels(marker).search(text))


def _unaccented(text: str) -> str:
    """Full-width letters become plain ones too."""
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)))


@lru_cache(256)
def _anywhere(marker: str) -> re.Pattern[str]:
    """The marker, even inside a longer word. It compiles in a fraction of the time that `_mention` takes."""
    return re.compile(_word(marker), re.IGNORECASE)


@lru_cache(256)
def _mention(marker: str, flags: re.RegexFlag) -> re.Pattern[str]:
    """The marker, but not as a part of a longer word such as DEBUG or BUG_REPORT."""
    start = rf"(?<!{_LETTER})(?<!{_LETTER}[_-])" if re.match(_LETTER, marker) else ""
    end = rf"(?![_-]?{_LETTER})" if re.match(_LETTER, marker[-1:]) else ""
    return re.compile(start + _word(marker) + end, flags)


@lru_cache(256)
def _denial(marker: str) -> re.Pattern[str]:
    """`NOT APPROVED` or `Approved: no`. In another letter case the marker must end its clause."""
    word = _word(marker)
    negated = rf"(?:{word}{_WORD_END}|(?i:{word})[*_`]*+\s*+(?:[.,;:!—–]|$))"
    return re.compile(
        rf"(?i:(?<![^\W_])not|n['’]t)[ *_`]++(?i:(?:an?|yet) [*_`]*+)?{negated}"
        rf"|(?i:{_WORD_START}{word}[*_`]*+:{_NO}$)"
    )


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
