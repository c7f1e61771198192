"""The edits that rename a definition everywhere in a workspace."""

import os
import posixpath
import re
from collections.abc import Iterator

from foldrun.diagnostics import Span, UserError
from foldrun.lsp.mentions import Mention, MentionFinder
from foldrun.lsp.workspace import LiveWorkspace
from foldrun.workspace.names import BOOLEANS, DefinitionKind, fold, quoted
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.resolving import layout
from foldrun.workspace.resolving.tools import builtins_named
from foldrun.workspace.text import DiagnosticError, SourceText
from foldrun.workspace.values import Ref

FileMove = tuple[str, str]  # a file or folder, and its new path


def renamable_kind(workspace: LiveWorkspace, mention: Mention) -> DefinitionKind:
    kind = workspace.kind_of(mention.target)
    if kind is None or kind == "workspace":
        raise UserError("only this workspace's own agents, flows, tools, skills and evals can be renamed")
    if "/" in mention.name:
        raise UserError("this is a path", "rename from a place that gives the name alone")
    return kind


def plan_rename(workspace: LiveWorkspace, old: Mention, new: str) -> tuple[dict[Span, str], FileMove | None]:
    """The edits, and a move to make after them. Any other name that the file has keeps working."""
    kind, mentions = renamable_kind(workspace, old), MentionFinder(workspace)
    if not re.fullmatch(r"[^\W_][\w-]{0,99}", new) or new.lower() in (*BOOLEANS, "null", "readme", "index"):
        raise UserError(f"{quoted(new)} cannot be a name", "use a word of letters, digits and hyphens")
    move = _move(workspace, kind, old, new)
    edits: dict[Span, str] = {}
    folders = {None, old.agent_folder}
    for definition in _files_containing(workspace, old.name):
        for mention in mentions.in_file(definition):
            if mention.target == old.target and fold(mention.name) == fold(old.name):
                edits[mention.span] = new
                folders.add(mention.agent_folder)
        if move:
            edits |= dict.fromkeys(_paths_to(definition, move[0]), move[1])
    if kind == "tool" and builtins_named(Ref(new, old.span)):
        raise UserError(f"{quoted(new)} is taken by a built-in tool")
    for folder in folders:
        # The new name must not be any linkable file's either, or a [[link]] in prose would change its target.
        for path in (*(e.path for e in workspace.find(kind, new, folder)), mentions.linked(new, folder)):
            if path and path != old.target:
                raise UserError(f"{quoted(new)} is taken by {path}")
    return edits, move


def _files_containing(workspace: LiveWorkspace, name: str) -> Iterator[Definition]:
    for kind, path in workspace.own_files():
        try:
            if fold(name) not in fold(workspace.text(path)):
                continue
        except DiagnosticError:
            continue
        definition = workspace.definition(kind, path)
        if definition.broken:
            raise UserError(f"{path} may use this name, but its frontmatter cannot be read", "mend it first")
        yield definition


def _move(workspace: LiveWorkspace, kind: DefinitionKind, old: Mention, new: str) -> FileMove | None:
    if fold(layout.file_name(kind, old.target)) != fold(old.name):
        return None
    folder = layout.own_folder(kind, old.target)
    source = folder or old.target
    destination = posixpath.join(posixpath.dirname(source), new if folder else f"{new}.md")
    here, there = workspace.absolute(source), workspace.absolute(destination)
    if source == destination:
        return None
    if not here.exists():
        raise UserError(f"{old.target} has never been saved", "save it first")
    # On a file system that ignores case, a rename that only changes case finds the file itself at the new
    # path, which is no clash.
    if os.path.lexists(there) and not os.path.samestat(here.lstat(), there.lstat()):
        raise UserError(f"{quoted(new)} is taken by {destination}")
    return source, destination


def _paths_to(definition: Definition, moved: str) -> Iterator[Span]:
    """Where the text has a path from the root to the moved file or folder, or to a file inside it."""
    source = SourceText(definition.path, definition.text)
    pattern = rf"(?<![\w./-])(?:workspace/|\.\./\.\./|\./)?({re.escape(moved)})(?![\w-]|\.\w)"
    return (source.span(*path.span(1)) for path in re.finditer(pattern, definition.text))
