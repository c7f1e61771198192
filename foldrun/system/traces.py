"""What a program may have read or written, as far as the disk can tell."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from foldrun.system import files

# Runs themselves change these, or a rerun compares them in other ways.
_NOT_WORK = (".foldrun", "outputs", "state", "memory", "agents", "flows", "evals", "AGENTS.md")
_NEVER_WORK = (".git", "__pycache__")
# File times come from a coarser clock than time.time().
_CLOCK_SLACK = 0.05


def signature(folder: Path, root: Path) -> str:
    """Changes whenever a file in `folder` is added, removed or written."""
    skipped = {str(root / name) for name in _NOT_WORK}
    found = sorted((path, s.st_size, s.st_mtime_ns) for path, s in _files(str(folder), skipped))
    return hashlib.sha256(repr(found).encode()).hexdigest()[:32]


def contents(folder: Path, since: float = 0) -> dict[str, str]:
    """The digest of each regular file that has changed since then, by its path from `folder`."""
    return {
        Path(path).relative_to(folder).as_posix(): _digest(path)
        for path, stat in _files(str(folder), set())
        if stat.st_ctime >= since - _CLOCK_SLACK and os.path.isfile(path) and not os.path.islink(path)
    }


def keep_changes(outputs: Path, since: float) -> dict[str, str]:
    """Copy aside the outputs that have changed, which a later step may change again."""
    changed = contents(outputs, since)
    for path, name in changed.items():
        if not (kept := outputs.parent / "kept" / name).exists():
            with files.replacing(kept) as draft:
                shutil.copy(outputs / path, draft)
    return changed


def restore(kept: Path, changed: dict[str, str], outputs: Path) -> bool:
    """Put back what `keep_changes` kept. False, with nothing done, if some of it is gone."""
    if not all((kept / name).is_file() for name in changed.values()):
        return False
    for path, name in changed.items():
        with files.replacing(outputs / path) as draft:
            shutil.copy(kept / name, draft)
    return True


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _files(folder: str, skipped: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    for here, folders, names in os.walk(folder):
        folders[:] = [n for n in folders if n not in _NEVER_WORK and os.path.join(here, n) not in skipped]
        for path in (os.path.join(here, name) for name in names):
            try:
                if path not in skipped:
                    yield path, os.lstat(path)
            except FileNotFoundError:
                continue  # a step that runs beside this one has just removed it
