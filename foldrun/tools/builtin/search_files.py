"""`search_files`: ranks knowledge, memory, state and storage by words, with SQLite's full-text search."""

import os
import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from threading import Event

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, spec, text
from foldrun.tools.builtin.file_walk import files_in, name_of
from foldrun.tools.content import in_thread, searchable_blocks

_MOST_HITS = 10
_MOST_WORDS = 32
_MOST_PASSAGES = 2000  # the most passages indexed from one file
_PASSAGE = r"(?s).{1,4000}\S{0,200}"
# Chinese, Japanese and Korean do not end every word with a space, so their characters are indexed one by one
# and matched as phrases.
_UNSPACED = r"([\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3])"
_BREAK = "\u200b"
_COMMON = "a an and are as at be by do does for from how in is it of on or the to was what when who with"
_TABLES = """
CREATE VIRTUAL TABLE passages USING fts5(file UNINDEXED, name, body, tokenize='porter unicode61');
CREATE VIRTUAL TABLE stems USING fts5vocab(passages, 'row');
"""
_SEARCH = spec(
    "search_files",
    "Search knowledge/, memory/, state/ and storage/ for words. Gives the best files, each with an excerpt.",
    {"query": text("A few plain words")},
)


def search_tool(step_env: StepEnvironment) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        words = list(dict.fromkeys(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", arguments["query"]))))
        words = [word for word in words if word.lower() not in _COMMON.split()] or words
        if not words:
            raise UserError("the query has no words in it", "use Grep to find punctuation")
        found = await in_thread(lambda abandoned: _search(words[:_MOST_WORDS], step_env, abandoned))
        cut = f"\n[Only the first {_MOST_WORDS} words were searched for.]" if words[_MOST_WORDS:] else ""
        return Output(found + cut)

    return Tool(spec=_SEARCH, run=run, read_only=True)


def _search(words: list[str], step_env: StepEnvironment, abandoned: Event) -> str:
    """The index is built for each call, so it is never stale."""
    # A database with no name moves to a temporary file when it outgrows its cache.
    with closing(sqlite3.connect("")) as index:
        index.executescript(_TABLES)
        prefixes = _prefixes(index, words)
        folders = [folder for folder in step_env.policy.document_folders if folder.name != "inputs"]
        notes = []
        for file, name in files_in(folders, step_env.policy):
            passages = _passages(name, searchable_blocks(file, step_env.secrets, abandoned), prefixes)
            for title, passage in islice(passages, _MOST_PASSAGES):
                index.execute("INSERT INTO passages VALUES (?, ?, ?)", (os.fsencode(file), title, passage))
            if next(passages, None):
                shown = name_of(file, step_env.policy)
                notes.append(f"[Only the start of {shown} was ranked; Grep reads it all.]")
        query = " OR ".join(f'"{_spaced(word)}"' for word in words)
        hits = [f"{name_of(file, step_env.policy)}\n  {excerpt}" for file, excerpt in _best(index, query)]
    return "\n".join([*(hits or ["No files match."]), *notes])


def _prefixes(index: sqlite3.Connection, words: list[str]) -> list[str]:
    """Text that any passage with one of the words must hold. Only such passages are worth indexing."""
    index.execute("INSERT INTO passages (body) VALUES (?)", (_spaced(" ".join(words)),))
    stems = [_folded(stem) for (stem,) in index.execute("SELECT term FROM stems")]
    index.execute("DELETE FROM passages")
    # Stems are used as prefixes, so a last letter that the word may lack is dropped: the stem of "happy" is
    # "happi", and that of "possibility" is "possibl".
    return [stem[:-1] if len(stem) > 2 and stem[-1] in "eil" else stem for stem in stems]


def _passages(name: str, blocks: Iterator[str], prefixes: list[str]) -> Iterator[tuple[str, str]]:
    title = _spaced(name.encode(errors="replace").decode())
    for block in blocks:
        for passage in re.findall(_PASSAGE, block) if len(block) > 4000 else [block]:
            folded = _folded(f"{title} {passage}")
            if any(prefix in folded for prefix in prefixes):
                yield title, _spaced(passage)
            title = ""  # the file's name is indexed with its first passage only


def _best(index: sqlite3.Connection, query: str) -> Iterator[tuple[str, str]]:
    ranked = "SELECT rowid, file FROM passages WHERE passages MATCH ? ORDER BY bm25(passages, 0, 3), rowid"
    snippet = (
        "SELECT snippet(passages, 2, '', '', '…', 40) FROM passages WHERE passages MATCH ? AND rowid = ?"
    )
    seen: set[bytes] = set()
    for row, file in index.execute(ranked, (query,)):
        if file not in seen:
            seen.add(file)
            (excerpt,) = index.execute(snippet, (query, row)).fetchone()
            yield os.fsdecode(file), " ".join(excerpt.replace(_BREAK, "").split())[:600]
            if len(seen) == _MOST_HITS:
                return


def _spaced(text: str) -> str:
    # macOS stores a Korean syllable in a file's name as its separate letters.
    return text if text.isascii() else _BREAK.join(re.split(_UNSPACED, unicodedata.normalize("NFC", text)))


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text.casefold()))
