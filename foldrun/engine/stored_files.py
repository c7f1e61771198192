"""Tells the files that a rerun's earlier runs left from those that anyone else has changed since."""

from bisect import bisect
from functools import cached_property
from operator import itemgetter
from pathlib import Path

from foldrun.journal.earlier_runs import EarlierRuns, Spans
from foldrun.system.paths import SHARED_FOLDERS
from foldrun.system.replaced_files import last_write
from foldrun.system.run_folder import RunFolder
from foldrun.tools.builtin.open_document import files_below

# A file's time comes from a clock that the kernel updates only every few milliseconds.
CLOCK_LAG = 0.01


class StoredFiles:
    def __init__(self, folder: RunFolder, earlier: EarlierRuns) -> None:
        self._folder, self._earlier = folder, earlier
        self._are_leftovers = True
        self._looked_at: int | None = None  # RunFolder.changes at the last look

    def are_all_leftovers(self) -> bool:
        """Whether state/ and storage/ hold only files that the earlier runs wrote."""
        root, changes = self._folder.root, self._folder.changes
        if self._are_leftovers and self._looked_at != changes:
            files = (root / name / path for name in SHARED_FOLDERS for path in files_below(root / name))
            self._are_leftovers, self._looked_at = all(map(self._is_leftover, files)), changes
        return self._are_leftovers

    def was_left_by_a_command(self, file: Path) -> bool:
        """Whether it last changed while a script or other command of the earlier runs was working."""
        try:
            status = file.stat()
        except OSError:
            return False
        # st_ctime also changes when a file is moved here, or copied with its old date.
        at, spans = max(status.st_ctime, status.st_mtime), self._command_spans
        index = bisect(spans, at + CLOCK_LAG, key=itemgetter(0))
        return index > 0 and at <= spans[index - 1][1]

    def _is_leftover(self, file: Path) -> bool:
        # A person's edit of an agent's file does not count: asked again, the agent would overwrite it.
        _, writer = last_write(file, self._folder)
        return writer in self._earlier.ids.values() or self.was_left_by_a_command(file)

    @cached_property
    def _command_spans(self) -> Spans:
        return self._earlier.spans_of_commands()
