"""Records which files agents wrote, so that a person's version can be kept before an agent replaces it."""

import os
import shutil
from pathlib import Path

from foldrun.system import files
from foldrun.system.run_folder import RunFolder


def is_agents_own(file: Path, run: RunFolder) -> bool:
    """Whether replacing the file would lose nothing but what agents wrote."""
    if file.is_relative_to(run.path) or not file.exists():
        return True
    if is_as_agents_left_it(file, run.root):
        return True
    # One of the run's commands, such as a formatter, may have changed the file after the agent wrote it.
    return _last_write(file, run.root)[1] == run.id and run.was_running_a_process(file.stat().st_ctime)


def is_as_agents_left_it(file: Path, root: Path) -> bool:
    version, _ = _last_write(file, root)
    return bool(version) and version == files.file_version(file)


def mark_as_agents_own(file: Path, run: RunFolder) -> None:
    if not file.is_relative_to(run.path):
        files.write_text(_mark(file, run.root), f"{files.file_version(file)} {run.id}")


def keep_version(file: Path, run: RunFolder) -> Path:
    """Copy the file to .foldrun/replaced/, which is never pruned. Each version is copied once."""
    copy = run.root / ".foldrun/replaced" / files.file_digest(file)[:12] / file.name
    if not copy.exists():
        with files.replacing(copy) as draft:
            shutil.copy2(file, draft)
    return copy


def _last_write(file: Path, root: Path) -> tuple[str, str]:
    """The version that an agent last wrote, and the id of its run. Both are empty if none has."""
    mark = _mark(file, root)
    version, _, run_id = (mark.read_text() if mark.exists() else "").partition(" ")
    return version, run_id


def _mark(file: Path, root: Path) -> Path:
    name = os.path.relpath(file, root) if file.is_relative_to(root) else str(file)
    return root / ".foldrun/written" / files.short_digest(name, 24)
