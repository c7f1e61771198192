"""The handlers of the protocol's messages, and the sending of diagnostics."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import chain, groupby
from pathlib import Path

from lsprotocol import types as lsp
from msgspec import Struct
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

from foldrun.check import check_workspace
from foldrun.diagnostics import Diagnostic, Span, UserError
from foldrun.lsp import completion, rename
from foldrun.lsp.mentions import Mention, MentionFinder
from foldrun.lsp.workspace import LiveWorkspace, locate
from foldrun.workspace import keys
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.resolving.agents import AgentResolver
from foldrun.workspace.resolving.index import Lookup

_AtCursor = lsp.HoverParams | lsp.DefinitionParams | lsp.PrepareRenameParams | lsp.RenameParams

_DISK_CHECK_SECONDS = 2
_PAUSE_SECONDS = 0.15
_BOM = "\ufeff"
_SEVERITIES = {
    "error": lsp.DiagnosticSeverity.Error,
    "warning": lsp.DiagnosticSeverity.Warning,
    "note": lsp.DiagnosticSeverity.Information,
}
_SUGGESTION = re.compile(r"did you mean (?:\[\[)?(.+?)(?:\]\])?:?\?")
# Finds the word that a quick fix replaces within the underlined text. The brackets, quotes, `flow:` prefix,
# link alias and key's colon around it are kept.
_MISTYPED = re.compile(
    r"""[\s"'`*]*+(?:\[\[\s*+(?:(?i:agent|flow|tool)\s*:\s*+)?)?(.+?)\s*(?:[|#].*|\]\].*|["'`*:]*)"""
)


class EditorServer(LanguageServer):
    def __init__(self) -> None:
        # Editors send whole texts, because pygls applies partial changes by Python's line breaks, which
        # are not the protocol's.
        super().__init__("foldrun", version("foldrun"), lsp.TextDocumentSyncKind.Full)
        self.workspaces: dict[Path, LiveWorkspace] = {}
        self.open_files: dict[str, tuple[LiveWorkspace, str]] = {}  # the workspace and path of each URI
        self._sent: dict[str, list[lsp.Diagnostic]] = {}
        self._refreshes: dict[LiveWorkspace, asyncio.Task[None]] = {}

    def publish(self, uri: str, always: bool = True) -> None:
        found: list[lsp.Diagnostic] = []
        if file := _open_file(uri):
            found = list(map(file.text.diagnostic, check_workspace(file.workspace, file.definition.path)))
        elif not self._sent.get(uri):
            return
        if always or found != self._sent.get(uri):
            self._sent[uri] = found
            self.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, found))

    def refresh(self, workspace: LiveWorkspace) -> None:
        """Checks the workspace's open files again, once typing pauses."""
        if earlier := self._refreshes.get(workspace):
            earlier.cancel()
        self._refreshes[workspace] = asyncio.create_task(self._refresh(workspace))

    async def _refresh(self, workspace: LiveWorkspace) -> None:
        await asyncio.sleep(_PAUSE_SECONDS)
        for uri in list(workspace.open_uris.values()):
            self.publish(uri, always=False)
            await asyncio.sleep(0)

    def catch_up(self) -> None:
        for workspace in self.workspaces.values():
            if workspace.catch_up():
                self.refresh(workspace)


server = EditorServer()


class _EditorText:
    """Converts between spans, which count characters from 1, and positions, which count code units."""

    def __init__(self, workspace: LiveWorkspace, path: str) -> None:
        text = workspace.buffers[path] if path in workspace.buffers else workspace.text(path)
        self._path = path
        # splitlines() would also break at a form feed or U+2028, which no editor does.
        self._lines = re.split(r"\r\n|\r|\n", text.removeprefix(_BOM))
        self._units = server.workspace.position_codec.client_num_units
        self._bom = self._units(_BOM) if text.startswith(_BOM) else 0

    def line(self, number: int) -> str:
        return self._lines[number - 1] if number <= len(self._lines) else ""

    def range(self, span: Span) -> lsp.Range:
        line, start = self.line(span.line), self._bom if span.line == 1 else 0
        units = (start + self._units(line[: max(column - 1, 0)]) for column in (span.column, span.end_column))
        return lsp.Range(*(lsp.Position(span.line - 1, count) for count in units))

    def cursor(self, position: lsp.Position) -> Span:
        left = position.character - (self._bom if position.line == 0 else 0)
        column = 1
        for character in self.line(position.line + 1):
            left -= self._units(character)
            if left < 0:
                break
            column += 1
        return Span(self._path, position.line + 1, column, column)

    def diagnostic(self, finding: Diagnostic) -> lsp.Diagnostic:
        message, severity = f"{finding.message}\n{finding.hint}".strip(), _SEVERITIES[finding.severity]
        return lsp.Diagnostic(self.range(finding.span), message, severity, finding.rule, source="foldrun")


class _OpenFile(Struct, frozen=True):
    workspace: LiveWorkspace
    definition: Definition
    text: _EditorText


def _open_file(uri: str) -> _OpenFile | None:
    """None for a file that is not a definition in a workspace."""
    workspace, path = server.open_files.get(uri, (None, ""))
    if workspace and (kind := workspace.kind_of(path)):
        return _OpenFile(workspace, workspace.definition(kind, path), _EditorText(workspace, path))
    return None


def _mention_at(params: _AtCursor) -> tuple[_OpenFile, Mention] | None:
    """The name of another file that the cursor is on, with the file that it stands in."""
    if (file := _open_file(params.text_document.uri)) is None:
        return None
    cursor = file.text.cursor(params.position)
    mentions = list(MentionFinder(file.workspace).in_file(file.definition))
    on_name = (each for each in mentions if _covers(each.span, cursor))
    mention = next(chain(on_name, (each for each in mentions if _covers(each.whole, cursor))), None)
    return (file, mention) if mention else None


def _covers(span: Span, cursor: Span) -> bool:
    return span.line == cursor.line and span.column <= cursor.column <= span.end_column


@contextmanager
def _shown_in_editor() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise JsonRpcException(str(error), lsp.LSPErrorCodes.RequestFailed.value) from None


@server.feature(lsp.INITIALIZED)
def watch_disk(_: lsp.InitializedParams | None = None) -> None:
    """Polls, because not every editor reports the files that change outside it."""
    asyncio.get_running_loop().call_later(_DISK_CHECK_SECONDS, watch_disk)
    if server.open_files:
        server.catch_up()


@server.feature(lsp.TEXT_DOCUMENT_DID_SAVE)
def saved(_: lsp.DidSaveTextDocumentParams) -> None:
    server.catch_up()


@server.feature(lsp.TEXT_DOCUMENT_DID_OPEN)
def opened(params: lsp.DidOpenTextDocumentParams) -> None:
    server.catch_up()
    changed(params)


@server.feature(lsp.TEXT_DOCUMENT_DID_CHANGE)
def changed(params: lsp.DidChangeTextDocumentParams | lsp.DidOpenTextDocumentParams) -> None:
    uri = params.text_document.uri
    if uri not in server.open_files:
        if (place := locate(uri)) is None:
            return
        root, path = place
        workspace = server.workspaces[root] = server.workspaces.get(root) or LiveWorkspace(root)
        workspace.open_uris[path] = uri
        server.open_files[uri] = workspace, path
    workspace, path = server.open_files[uri]
    workspace.set_buffer(path, server.workspace.get_text_document(uri).source)
    server.publish(uri)
    server.refresh(workspace)


@server.feature(lsp.TEXT_DOCUMENT_DID_CLOSE)
def closed(params: lsp.DidCloseTextDocumentParams) -> None:
    if place := server.open_files.pop(params.text_document.uri, None):
        workspace, path = place
        workspace.open_uris.pop(path, None)
        workspace.set_buffer(path, None)
        server.publish(params.text_document.uri)
        server.refresh(workspace)


@server.feature(lsp.TEXT_DOCUMENT_COMPLETION, lsp.CompletionOptions(trigger_characters=["[", ":", " ", "/"]))
def complete(params: lsp.CompletionParams) -> lsp.CompletionList | None:
    if (file := _open_file(params.text_document.uri)) is None:
        return None
    found = completion.complete(file.workspace, file.definition, file.text.cursor(params.position))
    replaced = file.text.range(found.span)
    space = " " if file.text.line(found.span.line)[: found.span.column - 1].endswith(":") else ""
    items = [
        lsp.CompletionItem(
            offer.label,
            kind=lsp.CompletionItemKind.Property if offer.is_key else lsp.CompletionItemKind.Value,
            detail=offer.detail or None,
            text_edit=lsp.TextEdit(replaced, space + offer.label + found.suffix),
        )
        for offer in found.offers
    ]
    return lsp.CompletionList(is_incomplete=len(items) == completion.MOST_OFFERS, items=items)


@server.feature(lsp.TEXT_DOCUMENT_HOVER)
def hover(params: lsp.HoverParams) -> lsp.Hover | None:
    if (file := _open_file(params.text_document.uri)) is None:
        return None
    cursor = file.text.cursor(params.position)
    options = (option for step in file.definition.steps for option in step.options.written)
    for setting in chain(file.definition.settings.written, options):
        if _covers(setting.key_span, cursor) and (key := keys.key_named(setting.key)):
            needs = f"\nNeeds {key.needs}:." if key.needs else ""
            return _plain_hover(f"{key.name}: {key.type.name}\n\n{key.help}{needs}", file, setting.key_span)
    if (found := _mention_at(params)) is None:
        return None
    _, mention = found
    return _plain_hover(_describe_file(file.workspace, mention.target), file, mention.span)


def _plain_hover(words: str, file: _OpenFile, span: Span) -> lsp.Hover:
    """In plain text, so that a description in a user's file cannot become markup."""
    return lsp.Hover(lsp.MarkupContent(lsp.MarkupKind.PlainText, words), file.text.range(span))


def _describe_file(workspace: LiveWorkspace, path: str) -> str:
    entry = next((entry for entry in workspace.entries("agent") if entry.path == path), None)
    if entry is None:
        kind = workspace.kind_of(path)
        description = workspace.definition(kind, path).settings.description if kind else None
        return f"{path}\n\n{description or ''}".strip()
    agents = AgentResolver(Lookup(workspace))
    agent = agents.resolve(entry)
    tools = ", ".join((*agent.grants.builtin, *(tool.name for tool in agent.grants.declared)))
    facts = f"model: {agents.model(entry).model}\ntools: {tools or 'none'}"
    return "\n\n".join(filter(None, (path, agent.description, facts)))


@server.feature(lsp.TEXT_DOCUMENT_DEFINITION)
def go_to_definition(params: lsp.DefinitionParams) -> lsp.Location | None:
    if (found := _mention_at(params)) is None:
        return None
    file, mention = found
    if not file.workspace.files.is_file(mention.target):
        return None
    top = lsp.Position(0, 0)
    return lsp.Location(file.workspace.uri(mention.target), lsp.Range(top, top))


@server.feature(lsp.TEXT_DOCUMENT_PREPARE_RENAME)
def prepare_rename(params: lsp.PrepareRenameParams) -> lsp.Range | None:
    if (found := _mention_at(params)) is None:
        return None
    file, mention = found
    with _shown_in_editor():
        rename.renamable_kind(file.workspace, mention)
    return file.text.range(mention.span)


@server.feature(lsp.TEXT_DOCUMENT_RENAME)
def rename_everywhere(params: lsp.RenameParams) -> lsp.WorkspaceEdit | None:
    server.catch_up()
    if (found := _mention_at(params)) is None:
        return None
    file, mention = found
    with _shown_in_editor():
        return _workspace_edit(file.workspace, *rename.plan_rename(file.workspace, mention, params.new_name))


def _workspace_edit(
    workspace: LiveWorkspace, replacements: dict[Span, str], move: rename.FileMove | None
) -> lsp.WorkspaceEdit:
    edits: dict[str, list[lsp.TextEdit]] = {}
    for path, spans in groupby(sorted(replacements), key=lambda span: span.path):
        text = _EditorText(workspace, path)
        edits[workspace.uri(path)] = [lsp.TextEdit(text.range(span), replacements[span]) for span in spans]
    if move is None:
        return lsp.WorkspaceEdit(changes=edits)
    client = server.client_capabilities.workspace
    supported = client.workspace_edit.resource_operations if client and client.workspace_edit else None
    if lsp.ResourceOperationKind.Rename not in (supported or ()):
        raise UserError("this rename moves a file, which this editor cannot do for a language server")
    changes = [
        lsp.TextDocumentEdit(
            lsp.OptionalVersionedTextDocumentIdentifier(uri, server.workspace.get_text_document(uri).version),
            in_file,
        )
        for uri, in_file in edits.items()
    ]
    source, destination = map(workspace.uri, move)
    return lsp.WorkspaceEdit(document_changes=[*changes, lsp.RenameFile(source, destination)])


@server.feature(lsp.TEXT_DOCUMENT_CODE_ACTION, lsp.CodeActionOptions([lsp.CodeActionKind.QuickFix]))
def quick_fixes(params: lsp.CodeActionParams) -> list[lsp.CodeAction] | None:
    """Offers the edit that each "did you mean" hint in the range stands for."""
    if (file := _open_file(params.text_document.uri)) is None:
        return None
    actions = []
    for finding in check_workspace(file.workspace, file.definition.path):
        span, meant = finding.span, _SUGGESTION.search(finding.hint)
        if not (meant and params.range.start.line < span.line <= params.range.end.line + 1):
            continue
        typed = _MISTYPED.fullmatch(file.text.line(span.line), span.column - 1, span.end_column - 1)
        # A comma, colon or bracket means that more is underlined than the one mistyped word.
        if typed and not re.search(r"[,:(]|^[>|]", typed[1]):
            word = file.text.range(Span(span.path, span.line, typed.start(1) + 1, typed.end(1) + 1))
            edit = lsp.WorkspaceEdit({params.text_document.uri: [lsp.TextEdit(word, meant[1])]})
            title, fixed = f"Change to {meant[1]}", [file.text.diagnostic(finding)]
            actions.append(lsp.CodeAction(title, lsp.CodeActionKind.QuickFix, fixed, True, edit=edit))
    return actions
