"""`Glob` and `Grep`: find files by their paths, and lines by a regular expression."""

import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from threading import Event

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system.paths import real
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, flag, spec, text
from foldrun.tools.builtin.file_walk import files_in, name_of
from foldrun.tools.content import PAGE, in_thread, searchable_blocks

MOST_FILES = 1000
MOST_LINES = 500
_LINE_SHOWN = 400  # characters around a match
SPARE_SECONDS = 2.0  # how long a pattern may run without getting through any text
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


class TimedPattern:
    """A model's regular expression, which is stopped if it spends its time without getting through text."""

    def __init__(self, source: str, *, ignore_case: bool = False) -> None:
        import regex

        # The `regex` package expands counted repeats such as {1000} while it compiles, which no timeout can
        # stop, so their number is limited first.
        if _unrolled_repeats(source) > _MOST_REPEATS:
            raise UserError("the pattern has too many counted repeats", "use + or * instead")
        try:
            self._compiled = regex.compile(source, regex.MULTILINE | (regex.IGNORECASE if ignore_case else 0))
        except (regex.error, RecursionError, OverflowError, ValueError) as error:
            raise UserError(
                f"the pattern is not a valid regular expression: {error}",
                "put a backslash before ( [ { * + ? to mean the character itself",
            ) from error
        self._seconds = SPARE_SECONDS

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
        self._seconds = min(SPARE_SECONDS, self._seconds)
        return match.span() if match else None


def _unrolled_repeats(source: str) -> int:
    """The worst case: all repeated groups are nested, with the longest other repeat inside them."""
    counts = [(group, max(1, int(count))) for group, count in re.findall(r"(\))?\{(\d{1,12})", source)]
    longest = max((count for group, count in counts if not group), default=1)
    return longest * math.prod(count for group, count in counts if group)


def _glob_pattern(glob: str) -> TimedPattern:
    from wcmatch import glob as globs

    flags = globs.GLOBSTAR | globs.BRACE | globs.DOTGLOB | globs.FORCEUNIX
    try:
        alternatives, _ = globs.translate(glob, flags=flags)
    except Exception as error:  # the glob library's exception for too many braces is not public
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
    def rows(arguments: dict[str, Json], abandoned: Event, ignored: list[str]) -> Iterator[str]:
        ignore_case = bool(arguments.get("ignore_case") or arguments.get("-i"))  # models also use grep's flag
        pattern = TimedPattern(arguments["pattern"], ignore_case=ignore_case)
        for file in _files(step_env, arguments.get("path", ""), arguments.get("glob", ""), ignored):
            name = ""
            # Secrets are masked before the search, or an agent could guess one from which patterns match.
            for at, line in _matching_lines(pattern, searchable_blocks(file, step_env.secrets, abandoned)):
                name = name or name_of(file, step_env.policy)
                yield f"{name}:{at}:{line}"

    async def run(arguments: dict[str, Json]) -> Output:
        ignored: list[str] = []
        found = await in_thread(lambda abandoned: _first(rows(arguments, abandoned, ignored), MOST_LINES))
        if not found and any(step_env.policy.access(real(Path(path))) for path in ignored):
            return Output("No lines match. What git ignores was skipped; give it as `path` to search it.")
        return _listing(sorted(found, key=lambda row: row.partition(":")[0]), MOST_LINES, "lines")

    return Tool(spec=_GREP, run=run, read_only=True)


def _files(
    step_env: StepEnvironment, path: str, glob: str, ignored: list[str] | None = None
) -> Iterator[str]:
    path, glob = path.strip(), glob.strip().replace("\\", "/")
    if glob.endswith("/"):
        glob += "**"
    # The folders before the first wildcard are a path like any other, so ../../storage/* works.
    fixed = re.match(r"(?:[^*?\[{/]*/)*", glob)
    assert fixed
    rest = glob[fixed.end() :] if "/" in glob else f"**/{glob or '*'}"
    if re.search(r"[*?]", path) and not glob:
        yield from _files(step_env, "", path, ignored)
        return
    pattern = None if rest == "**/*" else _glob_pattern(rest)
    seen = set()
    for file, relative in files_in(_starts(step_env, os.path.join(path, fixed[0])), step_env.policy, ignored):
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
        # Read looks for this name in the agent's folder and in the workspace, so both are searched.
        return [start, policy.root / start.name]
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
            in_line = (span[0] - start, span[1] - start) if span[1] <= end else pattern.search(line)
            if in_line and at != reported:  # a very long line may span blocks
                reported = at
                yield at, _excerpt(line, in_line[0])
            if end < len(block):
                at += 1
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
