"""The tools that find files: `Glob` by path, `Grep` by pattern, and `search_files` by ranked words."""

import math
import os
import re
import sqlite3
import time
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from threading import Event

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, flag, spec, text
from foldrun.tools.builtin.file_walk import files_in, name_of
from foldrun.tools.content import PAGE, in_thread, searchable_blocks

MOST_FILES = 1000
MOST_LINES = 500
_LINE_SHOWN = 400  # characters around a match
PATIENCE = 2.0  # seconds
_SECONDS_PER_CHARACTER = 1e-6  # added to the time allowed, for each character that is searched
_MOST_REPEATS = 100_000
_WHERE = text("Where to look; the default is everywhere you work")
_GLOB = spec(
    "Glob",
    "List the files whose paths match a pattern. What git ignores is skipped.",
    {"pattern": text("Such as storage/*.csv or src/**/*.{js,ts}. With no slash, it matches at any depth")},
    path=_WHERE,
)
_GREP = spec(
    "Grep",
    "Find lines that match a regular expression, as path:line:text. What git ignores is skipped.",
    {"pattern": text("A regular expression")},
    path=_WHERE,
    glob=text("Only files that match this, such as *.py"),
    ignore_case=flag("Match either letter case"),
)

MOST_HITS = 10
_MOST_WORDS = 32
_MOST_PASSAGES = 2000  # of one file
_PASSAGE = r"(?s).{1,4000}\S{0,200}"
# Scripts that put no space after a word get a break between characters, and are matched as phrases.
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


class TimedPattern:
    """A model's regular expression, which is stopped if it spends its time without getting through text."""

    def __init__(self, source: str, *, ignore_case: bool = False) -> None:
        import regex

        # `regex` unrolls counted repeats as it compiles, where no timeout applies.
        counts = [(bool(group), int(count)) for group, count in re.findall(r"(\))?\{(\d{1,12})", source)]
        single = max((count for group, count in counts if not group), default=1)
        if max(1, single) * math.prod(max(1, count) for group, count in counts if group) > _MOST_REPEATS:
            raise UserError("the pattern has too many counted repeats", "use + or * instead")
        try:
            self._compiled = regex.compile(source, regex.MULTILINE | (regex.IGNORECASE if ignore_case else 0))
        except (regex.error, RecursionError, OverflowError, ValueError) as error:
            raise UserError(
                f"the pattern is not a valid regular expression: {error}",
                "put a backslash before ( [ { * + ? to mean the character itself",
            ) from error
        self._seconds = PATIENCE

    def search(self, text: str, start: int = 0) -> tuple[int, int] | None:
        began = time.thread_time()
        try:
            limit = max(0.001, self._seconds + len(text) * _SECONDS_PER_CHARACTER)
            match = self._compiled.search(text, start, timeout=limit, concurrent=True)
        except (TimeoutError, MemoryError) as error:
            raise _too_slow() from error
        covered = (match.end() if match else len(text)) - start
        self._seconds += covered * _SECONDS_PER_CHARACTER - (time.thread_time() - began)
        if self._seconds < 0:
            raise _too_slow()
        self._seconds = min(PATIENCE, self._seconds)
        return match.span() if match else None


def _glob_pattern(glob: str) -> TimedPattern:
    from wcmatch import glob as globs

    flags = globs.GLOBSTAR | globs.BRACE | globs.DOTGLOB | globs.FORCEUNIX
    try:
        alternatives, _ = globs.translate(glob, flags=flags)
    except Exception as error:  # its error for too many braces is not public
        raise UserError(f"cannot use the glob {glob[:200]}: {error}") from error
    return TimedPattern("|".join(alternatives) or "(?!)")


def _too_slow() -> UserError:
    return UserError("the pattern takes too long to match", "simplify it, and avoid a repeat inside a repeat")


def glob_tool(step_env: StepEnvironment) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        files = _files(step_env, arguments.get("path", ""), arguments["pattern"])
        names = (name_of(file, step_env.policy) for file in files)
        return _listing(sorted(await in_thread(lambda _: _first(names, MOST_FILES))), MOST_FILES, "files")

    return Tool(spec=_GLOB, run=run, read_only=True)


def grep_tool(step_env: StepEnvironment) -> Tool:
    def rows(arguments: dict[str, Json], abandoned: Event) -> Iterator[str]:
        ignore_case = bool(arguments.get("ignore_case") or arguments.get("-i"))
        pattern = TimedPattern(arguments["pattern"], ignore_case=ignore_case)
        for file in _files(step_env, arguments.get("path", ""), arguments.get("glob", "")):
            name = ""
            # The text is masked before it is searched, or matches would spell a secret out.
            for at, line in _matching_lines(pattern, searchable_blocks(file, step_env.secrets, abandoned)):
                name = name or name_of(file, step_env.policy)
                yield f"{name}:{at}:{line}"

    async def run(arguments: dict[str, Json]) -> Output:
        found = await in_thread(lambda abandoned: _first(rows(arguments, abandoned), MOST_LINES))
        return _listing(sorted(found, key=lambda row: row.partition(":")[0]), MOST_LINES, "lines")

    return Tool(spec=_GREP, run=run, read_only=True)


def _files(step_env: StepEnvironment, path: str, glob: str) -> Iterator[str]:
    path, glob = path.strip(), glob.strip().replace("\\", "/")
    if glob.endswith("/"):
        glob += "**"
    # The folders before the first wildcard are a path like any other, so ../../storage/* works.
    fixed = re.match(r"(?:[^*?\[{/]*/)*", glob)
    assert fixed
    rest = glob[fixed.end() :] if "/" in glob else f"**/{glob or '*'}"
    if re.search(r"[*?]", path) and not glob:
        yield from _files(step_env, "", path)
        return
    pattern = None if rest == "**/*" else _glob_pattern(rest)
    seen = set()
    for file, relative in files_in(_starts(step_env, os.path.join(path, fixed[0])), step_env.policy):
        if file not in seen and (pattern is None or pattern.search(relative)):
            seen.add(file)
            yield file


def _starts(step_env: StepEnvironment, path: str) -> list[Path]:
    policy = step_env.policy
    if os.path.normpath(path) == ".":
        if policy.workdir:
            return [policy.workdir]
        own = [policy.folder] if policy.folder and not policy.folder.is_relative_to(policy.root) else []
        return [*(policy.aliases[name] for name in ("outputs", "inputs")), policy.root, *own]
    path = path.rstrip("/") or "/"
    start = step_env.readable(path)
    if not os.path.exists(start) and start not in policy.aliases.values():
        raise policy.missing(path)
    if not policy.workdir and start.parent == policy.folder and start.name in ("knowledge", "memory"):
        return [start, policy.root / start.name]  # Read finds the files of both under this name
    return [start]


def _matching_lines(pattern: TimedPattern, blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each matching line, with its number."""
    at, reported = 1, 0
    for block in blocks:
        position = 0
        while position < len(block) and (span := pattern.search(block, position)):
            start = block.rfind("\n", 0, span[0]) + 1
            if start == len(block):
                break
            end = block.find("\n", span[0])
            end = len(block) if end < 0 else end
            at += block.count("\n", position, start)
            line = block[start:end]
            # A match that ran over the line's end counts only if the line alone has one.
            within = (span[0] - start, 0) if span[1] <= end else pattern.search(line)
            if within and at != reported:
                reported = at
                yield at, _excerpt(line, within[0])
            at += end < len(block)
            position = end + 1
        at += block.count("\n", position)


def _excerpt(line: str, column: int) -> str:
    start = max(0, min(column - _LINE_SHOWN // 4, len(line) - _LINE_SHOWN))
    end = start + _LINE_SHOWN
    return f"{'…' if start else ''}{line[start:end]}{'…' if end < len(line) else ''}"


def _first(rows: Iterable[str], most: int) -> list[str]:
    """Enough rows to fill a result, and one more to show that it is full."""
    kept, room = [], PAGE
    for row in rows:
        kept.append(row)
        room -= len(row) + 1
        if len(kept) > most or room < 0:
            break
    return kept


def _listing(rows: list[str], most: int, what: str) -> Output:
    if len(rows) > most or sum(len(row) + 1 for row in rows) > PAGE:
        rows[-1] = f"\n[Cut at {len(rows) - 1} {what}; there are more. Narrow the pattern or the path.]"
    return Output("\n".join(rows) or f"No {what} match.")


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
                notes.append(
                    f"[Only the start of {name_of(file, step_env.policy)} was ranked; Grep reads it all.]"
                )
        query = " OR ".join(f'"{_spaced(word)}"' for word in words)
        hits = [f"{name_of(file, step_env.policy)}\n  {excerpt}" for file, excerpt in _best(index, query)]
    return "\n".join([*(hits or ["No files match."]), *notes])


def _prefixes(index: sqlite3.Connection, words: list[str]) -> list[str]:
    """Text that any passage with one of the words must hold. Only such passages are worth indexing."""
    index.execute("INSERT INTO passages (body) VALUES (?)", (_spaced(" ".join(words)),))
    stems = [_folded(stem) for (stem,) in index.execute("SELECT term FROM stems")]
    index.execute("DELETE FROM passages")
    # A stem may end in letters that the word lacks: happy is happi, and possibility is possibl.
    return [stem[:-1] if len(stem) > 2 and stem[-1] in "eil" else stem for stem in stems]


def _passages(name: str, blocks: Iterator[str], prefixes: list[str]) -> Iterator[tuple[str, str]]:
    title = _spaced(name.encode(errors="replace").decode())
    for block in blocks:
        for passage in re.findall(_PASSAGE, block) if len(block) > 4000 else [block]:
            folded = _folded(f"{title} {passage}")
            if any(map(folded.__contains__, prefixes)):
                yield title, _spaced(passage)
            title = ""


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
            if len(seen) == MOST_HITS:
                return


def _spaced(text: str) -> str:
    # macOS stores a Korean syllable in a file's name as its separate letters.
    return text if text.isascii() else _BREAK.join(re.split(_UNSPACED, unicodedata.normalize("NFC", text)))


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text.casefold()))
