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
    version, run_id = last_write(file, run)
    if version == files.file_version(file):
        return True
    # One of the run's commands, such as a formatter, may have changed the file after the agent wrote it.
    return run_id == run.id and run.was_running_a_process(file.stat().st_ctime)


def last_write(file: Path, run: RunFolder) -> tuple[str, str]:
    """The version that an agent or `save:` last wrote, and the id of that run. Empty if none has."""
    mark = _mark(file, run)
    version, _, run_id = (mark.read_text() if mark.exists() else "").partition(" ")
    return version, run_id


def mark_as_agents_own(file: Path, run: RunFolder) -> None:
    if not file.is_relative_to(run.path):
        files.write_text(_mark(file, run), f"{files.file_version(file)} {run.id}")


def keep_version(file: Path, run: RunFolder) -> Path:
    """Copy the file to .foldrun/replaced/, which is never pruned. Each version is copied once."""
    copy = run.root / ".foldrun/replaced" / files.file_digest(file)[:12] / file.name
    if not copy.exists():
        with files.replacing(copy) as draft:
            shutil.copy2(file, draft)
    return copy


def _mark(file: Path, run: RunFolder) -> Path:
    name = os.path.relpath(file, run.root) if file.is_relative_to(run.root) else str(file)
    return run.root / ".foldrun/written" / files.short_digest(name, 24)
