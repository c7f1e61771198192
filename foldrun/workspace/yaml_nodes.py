"""The one YAML loader, bounded in depth and size. Scalars stay text, with positions, until they are read."""

import math
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import yaml
from msgspec import Struct

from foldrun.diagnostics import Span
from foldrun.messages import Json
from foldrun.workspace.text import DiagnosticError, SourceText

MAX_DEPTH = 50
MAX_NODES = 100_000


class Scalar(Struct, frozen=True):
    span: Span
    text: str
    plain: bool = True  # neither quoted nor tagged as a string
    start: int = 0  # offsets in the file
    end: int = 0


class ListNode(Struct, frozen=True):
    span: Span
    items: "tuple[Node, ...]"


class Pairs(Struct, frozen=True):
    span: Span
    pairs: "tuple[tuple[Scalar, Node], ...]"


Node: TypeAlias = Scalar | ListNode | Pairs

# YAML would read the symbols of [[name]], ${NAME} and @daily as its own syntax. While it parses, each is
# swapped for one private-use character, so that no position moves.
_NOT_YAML = re.compile(
    r"\[\[ *[^\W\d][\w ./:|\\-]*\]\]|\[\[\d+[-_a-zA-Z][\w ./-]*\]\]|\$\{\w+\}|(?<=[ \t])@(?=[a-zA-Z])"
)
_HIDE = str.maketrans("[]{}@", "\U0010fff0\U0010fff1\U0010fff2\U0010fff3\U0010fff4")
_SHOW = {hidden: shown for shown, hidden in _HIDE.items()}

_NULLS = ("", "~", "null", "Null", "NULL")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def compose(source: SourceText, text: str, offset: int) -> Node:
    """Parse a workspace's YAML, which stands at `offset` in the source. Raises DiagnosticError."""
    hidden = _NOT_YAML.sub(lambda found: found[0].translate(_HIDE), text)
    return _Composer(source, hidden, offset, MAX_DEPTH, MAX_NODES).document()


def load_yaml(text: str, *, max_depth: int, max_nodes: int) -> Json:
    """Any other YAML document, as JSON values. Raises DiagnosticError."""
    return to_json(_Composer(SourceText("", text), text, 0, max_depth, max_nodes).document())


class _Composer:
    """Builds nodes from parser events. PyYAML's own composer has no limits, and can overflow the C stack."""

    def __init__(self, source: SourceText, text: str, offset: int, max_depth: int, max_nodes: int) -> None:
        self._source, self._text, self._offset = source, text, offset
        self._max_depth, self._max_nodes = max_depth, max_nodes
        self._events: Iterator[Any] = yaml.parse(text, yaml.CSafeLoader)
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # each with its node count and height
        self._count = 0
        self._deepest = 0

    def document(self) -> Node:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        try:
            nodes = [self._node(next(self._events), 0) for _ in starts]
        except (yaml.YAMLError, UnicodeError) as error:
            raise self._explained(error) from None
        if len(nodes) > 1:
            message = "a second YAML document starts here"
            raise DiagnosticError("bad-yaml", nodes[1].span, message, "remove the ---")
        return nodes[0] if nodes else Scalar(self._span(0, 0), "")

    def _span(self, start: int, length: int = 1) -> Span:
        return self._source.span(self._offset + start, self._offset + start + length)

    def _explained(self, error: Exception) -> DiagnosticError:
        if not isinstance(error, yaml.MarkedYAMLError):
            odd = re.search(r"[\0-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]", self._text)
            span = self._span(odd.start() if odd else 0)
            return DiagnosticError("bad-yaml", span, "not valid YAML: a control character", "delete it")
        # libyaml reads ahead, so it can reach its own depth limit before foldrun's is checked.
        if "nesting" in (error.problem or ""):
            return self._too_deep(self._span(error.context_mark.index if error.context_mark else 0))
        # An unclosed bracket or quote is noticed much later, so the finding points at where it opened.
        unclosed = re.search("flow|quoted|simple key", error.context or "")
        mark = error.context_mark if unclosed else error.problem_mark
        span = self._span(min(mark.index if mark else 0, len(self._text.rstrip())))
        problem = " ".join(filter(None, (error.problem, error.context)))
        hint = 'check the indentation, and put quotes around a value that holds ": " or starts with a symbol'
        return DiagnosticError("bad-yaml", span, f"not valid YAML: {problem}", hint)

    def _node(self, event: Any, depth: int) -> Node:
        start, end = self._offset + event.start_mark.index, self._offset + event.end_mark.index
        span = self._source.span(start, end)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                message = f"not valid YAML: *{event.anchor} refers to nothing"
                hint = "put quotes around a value that starts with *"
                raise DiagnosticError("bad-yaml", span, message, hint)
            node, count, height = self._anchors[event.anchor]
            self._grow(span, count, depth + height)
            return node
        count_before, deepest_before, self._deepest = self._count, self._deepest, depth
        if isinstance(event, yaml.ScalarEvent):
            self._grow(span, 1, depth)
            text = event.value if event.value.isascii() else event.value.translate(_SHOW)
            node = Scalar(span, text, not event.style and event.tag != "tag:yaml.org,2002:str", start, end)
        else:
            self._grow(span, 1, depth + 1)
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = ListNode(span, tuple(children)) if is_list else _paired(span, children)
        if event.anchor:
            self._anchors[event.anchor] = (node, self._count - count_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _grow(self, span: Span, count: int, depth: int) -> None:
        self._count += count
        self._deepest = max(self._deepest, depth)
        if depth > self._max_depth:
            raise self._too_deep(span)
        if self._count > self._max_nodes:
            message = f"YAML expands past {self._max_nodes:,} nodes"
            raise DiagnosticError("too-large", span, message, "make it smaller")

    def _too_deep(self, span: Span) -> DiagnosticError:
        message = f"YAML is nested past {self._max_depth} levels"
        return DiagnosticError("too-large", span, message, "flatten it")


def _paired(span: Span, children: list[Node]) -> Pairs:
    """A mapping from its keys and values in turn, with each `<<` merge applied."""
    own: list[tuple[Scalar, Node]] = []
    merged: dict[str, tuple[Scalar, Node]] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key, Scalar):
            hint = "put quotes around a value that starts with { or ["
            raise DiagnosticError("bad-yaml", key.span, "a key must be a word, not a list or mapping", hint)
        items = value.items if isinstance(value, ListNode) else (value,)
        bases = [item for item in items if isinstance(item, Pairs)]
        if key.text == "<<" and len(bases) == len(items):
            merged |= {pair[0].text: pair for base in reversed(bases) for pair in base.pairs}
        else:
            own.append((key, value))
    for key, _ in own:
        merged.pop(key.text, None)
    return Pairs(span, (*merged.values(), *own))


def is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.plain and node.text in _NULLS


def to_json(node: Node) -> Json:
    """Only what JSON has a type for is converted: `NO`, `007` and `2027-01-02` stay text."""
    if isinstance(node, ListNode):
        return [to_json(item) for item in node.items]
    if isinstance(node, Pairs):
        return {key.text: to_json(value) for key, value in node.pairs}
    if not node.plain:
        return node.text
    if node.text in _NULLS:
        return None
    if node.text.lower() in ("true", "false"):
        return node.text.lower() == "true"
    if _INTEGER.fullmatch(node.text):
        return int(node.text)
    if _DECIMAL.fullmatch(node.text) and math.isfinite(number := float(node.text)):
        return number
    return node.text
