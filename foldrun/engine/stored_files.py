"""Tells whether state/ and storage/ hold only files that a rerun's earlier runs wrote.

A run that writes the first file there gives `open_document` to every agent of its rerun. That alone must not
make the rerun pay again, but a file from anyone else must, since an agent may now answer from it.
"""

from bisect import bisect
from contextlib import suppress
from functools import cache
from operator import itemgetter
from pathlib import Path

from foldrun.journal.earlier_runs import EarlierRuns, Spans
from foldrun.system.paths import SHARED_FOLDERS
from foldrun.system.replaced_files import is_as_agents_left_it
from foldrun.tools.builtin.open_document import files_below

# A file's time comes from a clock that the kernel updates only every few milliseconds.
CLOCK_LAG = 0.01


def holds_only_own_files(root: Path, earlier: EarlierRuns) -> bool:
    runs, commands = earlier.spans_of_runs(), cache(earlier.spans_of_commands)

    def is_own(file: Path) -> bool:
        with suppress(OSError):
            # st_ctime also changes when a file is moved here, or copied with its old date.
            at = max((status := file.stat()).st_ctime, status.st_mtime)
            return _is_within(at, runs) and (is_as_agents_left_it(file, root) or _is_within(at, commands()))
        return True  # a dangling link, or a file that has just gone, gives an agent nothing to open

    return all(is_own(root / name / path) for name in SHARED_FOLDERS for path in files_below(root / name))


def _is_within(at: float, spans: Spans) -> bool:
    index = bisect(spans, at + CLOCK_LAG, key=itemgetter(0))
    return index > 0 and at <= spans[index - 1][1]
