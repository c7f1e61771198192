"""A workspace's SQLite journal, opened by a command that must neither create nor upgrade one."""

from pathlib import Path

from foldrun.journal.database import JournalError
from foldrun.journal.sqlite import Sqlite
from foldrun.journal.store import Journal

OLDEST_FORMAT = 2  # format 1 stores its events in other shapes


class ReadOnlyJournal(Journal):
    def __init__(self, root: Path) -> None:
        """Raises JournalError if it is missing or cannot be read as it is."""
        self.root, self.folder, self.url = root, root / ".foldrun", None
        self.db = Sqlite(self.folder / "journal.db", read_only=True)
        if self.db.value("PRAGMA user_version") < OLDEST_FORMAT:
            self.close()
            raise JournalError("the journal is in an older format, which the next run upgrades")

    def has_table(self, name: str) -> bool:
        return self.db.row("SELECT 1 FROM sqlite_master WHERE name = ?", name) is not None
