"""Parsing one file's text into a definition. Parsing never raises: mistakes become its findings."""

import re
from itertools import islice

from foldrun.diagnostics import Diagnostic, Span
from foldrun.workspace import keys
from foldrun.workspace.names import DefinitionKind, fold
from foldrun.workspace.parsing import frontmatter, markdown, misplaced_frontmatter
from foldrun.workspace.parsing.cases import CaseReader
from foldrun.workspace.parsing.definitions import Definition, Prose, is_foreign
from foldrun.workspace.parsing.frontmatter import credentials
from foldrun.workspace.parsing.markdown import without_directives
from foldrun.workspace.parsing.steps import read_steps
from foldrun.workspace.text import DiagnosticError, SourceText
from foldrun.workspace.yaml_nodes import MAX_NODES

_LINK_OR_LINE = re.compile(r"\[\[|^[^\w\n]*+(?:[0-9]|[\w -]{1,40}+:)", re.M)


def parse(kind: DefinitionKind, path: str, text: str, *, stored: bool = False) -> Definition:
    """A `stored` text is a run's copy. It passed its own release's checks, so newer ones do not apply."""
    source = SourceText(path, text)
    foreign = is_foreign(path)
    findings: list[Diagnostic] = []
    extent = frontmatter.Extent()
    entries: frontmatter.Entries = ()
    try:
        extent = frontmatter.locate(source)
        entries = frontmatter.entries(source, extent, lambda word: _is_key(word, kind, foreign))
    except DiagnosticError as mistake:
        findings.append(mistake.finding)
    if refusal := _too_many_parts(kind, path, text, extent.body):
        return Definition(kind=kind, path=path, findings=(*findings, refusal), broken=True)
    broken = bool(findings)
    settings = frontmatter.settings(kind, entries, foreign, findings)
    if not broken and (misplaced := misplaced_frontmatter.find(kind, source, extent.body)):
        findings.append(misplaced)
    steps, strays = read_steps(source, extent.body, findings, stored) if kind == "flow" else ((), ())
    has_cases = kind == "eval" and not broken
    cases = CaseReader(source, findings).read(extent.body, has_table="cases" in settings) if has_cases else ()
    return Definition(
        kind=kind,
        path=path,
        text=text,
        settings=settings,
        body=_body(kind, source, extent.body),
        steps=steps,
        strays=strays,
        cases=cases,
        fence=markdown.first_fence(text, extent.body) if kind == "tool" else None,
        credentials=tuple(sorted(set(credentials(entries)))),
        findings=() if stored and not broken else tuple(findings),
        broken=broken,
    )


def _too_many_parts(kind: DefinitionKind, path: str, text: str, body: int) -> Diagnostic | None:
    """A file within the size limit can still hold a million links or steps, which are too slow to read."""
    if kind in ("flow", "eval") and any(islice(_LINK_OR_LINE.finditer(text, body), MAX_NODES, None)):
        parts = "links, numbered lines and options"
    elif kind in ("agent", "workspace") and text.count("[[", body) > MAX_NODES:
        parts = "links"
    else:
        return None
    return Diagnostic("too-large", Span(path), f"the file has over {MAX_NODES:,} {parts}", "split it up")


def _is_key(word: str, kind: DefinitionKind, foreign: bool) -> bool:
    """Whether a line that starts `word:` ends a description. In a foreign file, `Tools:` is prose."""
    if (foreign and not word[0].islower()) or (word.startswith((" ", "\t")) and word.lstrip()[0].isupper()):
        return False
    if key := keys.key_named(word):
        return kind in key.places or (kind == "skill" and word[0].islower())
    place = "agent" if kind == "skill" else kind
    is_foreign_key = fold(word) in keys.FOREIGN_KEYS or fold(word) in keys.UNENFORCED_KEYS
    return not word[0].isupper() and (is_foreign_key or bool(keys.near_miss(word, place)))


def _body(kind: DefinitionKind, source: SourceText, start: int) -> Prose:
    body = source.text[start:].lstrip()
    if kind in ("agent", "workspace"):
        return markdown.prose(source, [(len(source.text) - len(body), body)])
    return Prose(without_directives(body).rstrip())
