"""Copies a person's files before a command runs, and keeps those that it replaces or deletes.

Each folder that commands may write has one in .foldrun/spare/, which all runs share. A file there is named
for one version of a path, so an unchanged file is copied once. An empty one stands for an agent's version.
"""

import filecmp
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from foldrun.system import files
from foldrun.system.credentials import is_key_file
from foldrun.system.git import git, repository_of
from foldrun.system.replaced_files import is_agents_own
from foldrun.system.run_folder import RunFolder
from foldrun.system.sandbox.listings import GENERATED

if sys.platform != "win32":
    import fcntl

_SKIPPED = GENERATED | {".venv"}
_RUNNING = "running-"  # marks a command whose changes have not been looked at


class SpareCopies:
    """One folder, for one command: `take` before it starts, and `keep_replaced` once it has ended."""

    def __init__(self, top: Path, run: RunFolder, *, is_workdir: bool, but: Iterable[Path]) -> None:
        self._top, self._run, self._is_workdir = top, run, is_workdir
        self._but = tuple(f"{path}{os.sep}" for path in but)
        store, command = run.path.parents[1], os.urandom(3).hex()
        self._spare = store / "spare" / files.short_digest(os.path.relpath(top, run.root), 12)
        self._mark = self._spare / f"{_RUNNING}{command}"
        self._kept = store / "replaced" / f"{run.id}-{command}" / top.name
        self._before: dict[str, str] = {}  # each file's path, by the name of its copy

    def take(self) -> None:
        self._spare.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = self._spare.with_suffix(".lock").open("w")
        if sys.platform != "win32":
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        self._before = _versions(self._paths())
        present = set(os.listdir(self._spare))
        self._has_old_copies = not present <= self._before.keys()
        for name in self._before.keys() - present:
            file = Path(self._before[name])
            with suppress(FileNotFoundError, PermissionError), files.replacing(self._spare / name) as draft:
                if is_key_file(file) or is_agents_own(file, self._run):
                    draft.touch()
                else:
                    shutil.copy2(file, draft)
        self._mark.touch()

    def keep_replaced(self) -> str | None:
        """Returns a note for the user, if anything had to be kept."""
        with self._lock:
            after, lost = _versions(dict.fromkeys(chain(self._paths(), self._before.values()))), []
            renewed = {self._before[name]: self._spare / name for name in self._before.keys() - after.keys()}
            touched = {path for path, copy in renewed.items() if _is_same(copy, path)}
            for path, copy in sorted(renewed.items()):
                if path not in touched and copy.exists() and copy.stat().st_size:
                    lost.append(Path(path).relative_to(self._top))
                    files.link_or_copy(copy, self._kept / lost[-1])
            for name in after.keys() - self._before.keys():
                if after[name] not in touched and not (self._spare / name).exists():
                    (self._spare / name).touch()
            self._mark.unlink()
            if renewed or self._has_old_copies:
                self._sweep(after)
        if len(lost) > 1:
            return f"{len(lost)} files in {self._top}; the versions before are kept in {self._kept}"
        return (
            f"{self._top / lost[0]}; the version before is kept as {self._kept / lost[0]}" if lost else None
        )

    def _sweep(self, current: dict[str, str]) -> None:
        """Drop the copies of old versions, unless another command is at work and may need them."""
        if sys.platform == "win32":
            return
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        old = [self._spare / name for name in set(os.listdir(self._spare)) - current.keys()]
        was_killed = any(copy.name.startswith(_RUNNING) for copy in old)
        for copy in old:
            if was_killed and copy.stat().st_size:
                files.link_or_copy(copy, self._kept / copy.name)
                self._run.warn(f"a killed command may have replaced files; see the copies in {self._kept}")
            copy.unlink()

    def _paths(self) -> Iterator[str]:
        listed = self._not_in_git() if self._is_workdir and repository_of(self._top) else None
        return (path for path in listed or _walk(self._top) if not path.startswith(self._but))

    def _not_in_git(self) -> Iterator[str] | None:
        """Git has the committed files already, and a folder that it ignores is taken to be rebuilt."""
        changed = git(
            self._top, "diff-index", "-z", "--name-only", "--relative", "--ignore-submodules", "HEAD"
        )
        if changed.returncode or not git(self._top, "check-ignore", "-q", ".").returncode:
            return None
        others = ("ls-files", "-z", "--others", "--exclude-standard")
        new, ignored = git(self._top, *others), git(self._top, *others, "--ignored", "--directory")
        names = (changed.stdout + new.stdout + ignored.stdout).split("\0")
        listed = [os.path.join(self._top, name) for name in names if _SKIPPED.isdisjoint(name.split("/"))]
        # Git is not run in a repository below this one, whose config an agent may have written.
        nested = [name for name in new.stdout.split("\0") if name.endswith("/")]
        if (self._top / ".gitmodules").is_file():
            entries = git(self._top, "ls-files", "-sz").stdout.split("\0")
            nested += [entry.partition("\t")[2] for entry in entries if entry.startswith("160000")]
        return chain(listed, *(_walk(self._top / name) for name in nested))


def _walk(top: Path) -> Iterator[str]:
    for folder, below, names in os.walk(top):
        below[:] = set(below) - _SKIPPED
        yield from (f"{folder}{os.sep}{name}" for name in names)


def _versions(paths: Iterable[str]) -> dict[str, str]:
    versions = {}
    for path in paths:
        try:
            found = os.lstat(path)
        except OSError:
            continue
        if stat.S_ISREG(found.st_mode):
            stamp = f"{found.st_ino:x}-{found.st_size:x}-{found.st_ctime_ns:x}-{found.st_mtime_ns:x}"
            versions[f"{stamp}-{path.rpartition(os.sep)[2][-40:]}"] = path
    return versions


def _is_same(copy: Path, path: str) -> bool:
    try:
        return not os.path.islink(path) and filecmp.cmp(copy, path, shallow=False)
    except OSError:
        return False
