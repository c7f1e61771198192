"""The rules that parsing and resolving do not apply, a family to a file, and the spans that they share."""

from contextlib import suppress

from foldrun.diagnostics import Span
from foldrun.workspace.keys import key_named
from foldrun.workspace.names import fold
from foldrun.workspace.parsing import frontmatter
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.text import DiagnosticError, SourceText
from foldrun.workspace.yaml_nodes import ListNode, Node, Pairs, Scalar


def frontmatter_end(source: SourceText) -> int:
    """The offset at which the body starts."""
    try:
        return frontmatter.locate(source).body
    except DiagnosticError:
        return 0


def span_at(definition: Definition, *keys: str | int, of_key: bool = False) -> Span:
    """The span of the frontmatter value at these keys and list positions, or of the nearest one around it.

    This parses the YAML again, so call it only when there is a finding to place.
    """
    source, span = SourceText(definition.path, definition.text), definition.span
    pairs: tuple[tuple[Scalar, Node], ...] = ()
    items: tuple[Node, ...] = ()
    with suppress(DiagnosticError):
        pairs = frontmatter.entries(source, frontmatter.locate(source), lambda word: bool(key_named(word)))
    for part in keys:
        if isinstance(part, int):
            found = [(item, item) for item in items[part : part + 1]]
        else:
            found = [(key, value) for key, value in pairs if fold(key.text) == fold(part)]
        if not found:
            break
        key, node = found[0]
        span = key.span if of_key or isinstance(node, Pairs) else node.span
        pairs = node.pairs if isinstance(node, Pairs) else ()
        items = node.items if isinstance(node, ListNode) else ()
    return span
