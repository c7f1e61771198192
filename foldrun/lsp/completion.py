"""What can be typed at the cursor. The line is half-written and may not parse, so it is read as text."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from foldrun.catalog.tools import BUILTIN, GROUPS
from foldrun.diagnostics import Span
from foldrun.lsp.mentions import NAMED_BY_TYPE, agent_folder
from foldrun.workspace import keys
from foldrun.workspace.keys import Settings
from foldrun.workspace.names import DefinitionKind, fold
from foldrun.workspace.parsing import frontmatter
from foldrun.workspace.parsing.definitions import Definition, StepDefinition
from foldrun.workspace.resolving.index import Workspace
from foldrun.workspace.resolving.layout import walk
from foldrun.workspace.schemas import file_inputs
from foldrun.workspace.text import DiagnosticError, SourceText

MOST_OFFERS = 100  # a full list is marked incomplete, so the editor asks again as more is typed
_DATA_FOLDERS = ("knowledge/", "memory/", "state/", "storage/", "outputs/")
_OPEN_LINK = re.compile(r"\[\[ *([^\[\]|#]*)$")
_REST_OF_LINK = re.compile(r"[^\[\]|#]*(?=(?:[|#][^\[\]]*)?\]\])")
_STEP_HEAD = re.compile(r"\s*\d+[\\.)?! ]*[*_`]*\[\[[^\[\]]*")
_KEY = re.compile(r"(?P<indent>\s*(?:[-*+] +)?)(?P<key>[\w-]*)(?::(?P<value>.*))?")


class Offer(Struct, frozen=True):
    label: str
    detail: str = ""
    is_key: bool = False


class Completion(Struct, frozen=True):
    span: Span  # what an offer replaces
    offers: list[Offer]
    suffix: str = ""


def complete(workspace: Workspace, definition: Definition, cursor: Span) -> Completion:
    lines = definition.text.split("\n")
    if cursor.line > len(lines):
        return Completion(cursor, [])
    before, after = lines[cursor.line - 1][: cursor.column - 1], lines[cursor.line - 1][cursor.column - 1 :]
    in_frontmatter = _in_frontmatter(definition, cursor.line)
    step = None if in_frontmatter else _step_above(definition, lines, cursor.line)
    folder = agent_folder(workspace, definition, step)
    place: keys.Place | None = None
    if in_frontmatter:
        place = definition.kind
    elif step:
        place = keys.STEP_PLACES[step.kind]
    written = _KEY.fullmatch(before)
    key = None
    if in_frontmatter and re.match(r"\s*- ", before):
        key = _list_key(lines, cursor.line)
    elif written and place and not (in_frontmatter and written["indent"]):
        if written["value"] is None:
            offers = _keys(place, step.options if step else definition.settings, cursor.line)
            return _narrowed(offers, cursor, written["key"], re.match(r"[\w-]*(?=:)", after), ": ")
        key = keys.key_named(written["key"])
    if key and place not in key.places:
        key = None
    if link := _OPEN_LINK.search(before[-300:]):
        if key and key.type.name in NAMED_BY_TYPE:
            offers = _named(workspace, NAMED_BY_TYPE[key.type.name], folder)
        elif in_frontmatter or definition.kind in ("tool", "skill"):
            offers = iter(())
        elif definition.kind == "flow" and _STEP_HEAD.fullmatch(before):
            offers = _step_targets(workspace)
        else:
            offers = _linkable(workspace, folder)
        return _narrowed(offers, cursor, link[1], _REST_OF_LINK.match(after), "]]")
    if key is None:
        return Completion(cursor, [])
    value = written["value"] if written and written["value"] is not None else before.lstrip(" \t-")
    typed = re.split(r"[,\[]", value)[-1].lstrip(" \t\"'")
    if key is Settings.attach:
        return _narrowed(map(Offer, file_inputs(definition.settings.inputs or {}).values()), cursor, typed)
    return _narrowed(_values(workspace, key, folder), cursor, typed)


def _narrowed(
    offers: Iterable[Offer], cursor: Span, typed: str, rest: re.Match[str] | None = None, closer: str = ""
) -> Completion:
    """The offers that contain what was typed, with those that start with it first.

    `rest` matches the word's end if it is already closed after the cursor. If not, `closer` is added.
    """
    wanted = fold(typed)
    matching: dict[str, Offer] = {}
    for offer in offers:
        if wanted in fold(offer.label):
            matching.setdefault(offer.label, offer)
    best = sorted(matching.values(), key=lambda offer: not fold(offer.label).startswith(wanted))
    end = cursor.column + rest.end() if rest else cursor.column
    span = Span(cursor.path, cursor.line, cursor.column - len(typed), end)
    return Completion(span, best[:MOST_OFFERS], "" if rest else closer)


def _in_frontmatter(definition: Definition, line: int) -> bool:
    source = SourceText(definition.path, definition.text)
    try:
        extent = frontmatter.locate(source)
    except DiagnosticError as unclosed:
        return line > unclosed.finding.span.line
    return source.span(extent.start, extent.start).line <= line < source.span(extent.end, extent.end).line


def _step_above(definition: Definition, lines: list[str], line: int) -> StepDefinition | None:
    """The step that the line belongs to. Unindented text after a blank line ends a step."""
    step = next((step for step in reversed(definition.steps) if step.span.line <= line), None)
    if step and re.search(r"\n[ \t]*\n\S", "\n".join(lines[step.span.line - 1 : line])):
        return None
    return step


def _list_key(lines: list[str], line: int) -> keys.Key[Any] | None:
    """The top-level key whose YAML list this line is an item of."""
    heads = (re.match(r"(\s*\w[\w-]*) *:", above) for above in reversed(lines[: line - 1]))
    head = next(filter(None, heads), None)
    return keys.key_named(head[1]) if head and not head[1][0].isspace() else None


def _keys(place: keys.Place, written: Settings, line: int) -> Iterator[Offer]:
    taken = {setting.key for setting in written.written if setting.key_span.line != line}
    return (Offer(k.name, k.help, True) for k in keys.keys_for(place) if k.repeats or k.name not in taken)


def _values(workspace: Workspace, key: keys.Key[Any], folder: str | None) -> Iterator[Offer]:
    yield from map(Offer, key.type.words)
    kind = NAMED_BY_TYPE.get(key.type.name)
    if kind == "tool":
        yield from (Offer(group, ", ".join(tools)) for group, tools in GROUPS.items())
        yield from (Offer(tool, "built in") for tool in BUILTIN)
    if kind:
        yield from _named(workspace, kind, folder)


def _named(
    workspace: Workspace, kind: DefinitionKind, folder: str | None = None, prefix: str = ""
) -> Iterator[Offer]:
    scope = folder if kind in ("tool", "skill") else None
    return (Offer(prefix + entry.name, entry.path) for entry in workspace.entries(kind, scope))


def _step_targets(workspace: Workspace) -> Iterator[Offer]:
    yield from _named(workspace, "agent")
    yield from _named(workspace, "flow", prefix="flow:")
    yield from _named(workspace, "tool", prefix="tool:")


def _linkable(workspace: Workspace, folder: str | None) -> Iterator[Offer]:
    for scope in workspace.scopes(folder):
        for place in ("knowledge", "memory"):
            top = f"{scope}/{place}" if scope else place
            for path in walk(workspace.files, top):
                yield Offer(path.removeprefix(f"{top}/").removesuffix(".md"), path)
    yield from _named(workspace, "skill", folder)
    yield from (Offer(place, "folder") for place in _DATA_FOLDERS)
    for place in ("state", "storage"):
        yield from (Offer(path, "file") for path in islice(walk(workspace.files, place), 10 * MOST_OFFERS))
    yield from _named(workspace, "tool", folder, "tool:")
    yield from _named(workspace, "agent")
    yield from _named(workspace, "flow", prefix="flow:")
