"""Keeps git from taking a committed key file that the sandbox hides for a changed one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from foldrun.system.files import short_digest
from foldrun.system.git import Repository, git, ls_files

if sys.platform != "win32":
    import fcntl


@contextmanager
def skipped_by_git(repository: Repository | None, names: list[str], run: Path) -> Iterator[None]:
    """Marks the files `skip-worktree`. The last command to end, in any run, takes the marks off again.

    A ledger lists the marked files, so that after a crash the next command takes the marks off.
    """
    ledger = run.parents[1] / "skipped" / short_digest(str(repository and repository.top), 12)
    if not (repository and (names or ledger.exists())):
        yield
        return
    ledger.parent.mkdir(parents=True, exist_ok=True)
    with ledger.open("a+b", buffering=0) as listed:
        fcntl.flock(listed, fcntl.LOCK_SH)
        # Only files with no skip-worktree mark are listed, so that a mark which the user set is not removed
        # afterwards.
        if unmarked := _with_tag(repository, names, "H"):
            listed.write(os.fsencode("\0".join([*unmarked, ""])))
            git(repository.top, "update-index", "--skip-worktree", "--", *unmarked)
        try:
            yield
        finally:
            with suppress(BlockingIOError):
                fcntl.flock(listed, fcntl.LOCK_EX | fcntl.LOCK_NB)
                listed.seek(0)
                marked = _with_tag(repository, os.fsdecode(listed.read()).split("\0")[:-1], "S")
                unmark = ("update-index", "--no-skip-worktree", "--", *marked)
                if not (marked and git(repository.top, *unmark).returncode):
                    listed.truncate(0)


def _with_tag(repository: Repository, names: list[str], tag: str) -> list[str]:
    """Those of `names` that git lists with this tag: S for `skip-worktree`, H for an unmarked file."""
    listed = ls_files(repository.top, "-t", paths=names) if names else []
    return [entry[2:] for entry in listed if entry.startswith(tag)]
