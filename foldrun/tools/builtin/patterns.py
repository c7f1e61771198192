"""A model's regular expressions and globs, matched within a budget of time."""

import math
import re
import time

import regex

from foldrun.diagnostics import UserError

PATIENCE = 2.0  # seconds
_SECONDS_PER_CHARACTER = 1e-6  # what a search earns for getting through text
_MOST_REPEATS = 100_000


class Pattern:
    def __init__(self, source: str, *, ignore_case: bool = False) -> None:
        # The engine unrolls counted repeats as it compiles, where no timeout applies.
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


def glob_pattern(glob: str) -> Pattern:
    from wcmatch import glob as globs

    flags = globs.GLOBSTAR | globs.BRACE | globs.DOTGLOB | globs.FORCEUNIX
    try:
        alternatives, _ = globs.translate(glob, flags=flags)
    except Exception as error:  # its error for too many braces is not public
        raise UserError(f"cannot use the glob {glob[:200]}: {error}") from error
    return Pattern("|".join(alternatives) or "(?!)")


def _too_slow() -> UserError:
    return UserError("the pattern takes too long to match", "simplify it, and avoid a repeat inside a repeat")
