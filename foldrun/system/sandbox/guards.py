"""Protects paths that do not exist yet, on which nothing can be mounted."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from foldrun.system.paths import real

if sys.platform != "win32":
    import fcntl


def is_placeholder(path: Path) -> bool:
    is_marked = path.is_dir() and not path.is_symlink() and path.stat().st_mode & stat.S_ISVTX
    return bool(is_marked) and not os.listdir(path)


@contextmanager
def placeholder(folder: Path) -> Iterator[None]:
    """An empty folder to mount on, marked by its sticky bit. Its last user, in any run, removes it."""
    with suppress(FileExistsError):
        folder.mkdir(0o777 | stat.S_ISVTX)
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_SH)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            folder.rmdir()
        os.close(handle)


@contextmanager
def undoing(paths: Sequence[Path], aside: Path, notes: list[str]) -> Iterator[None]:
    """Whatever appears at a path that was missing or a symlink is moved into `aside`."""
    before = {path: _link_text(path) for path in paths if path.is_symlink() or not path.exists()}
    try:
        yield
    finally:
        for path, text in before.items():
            # Through a new link, the path would name someone else's file.
            made = next((at for at in reversed(path.parents) if at.is_symlink()), path)
            is_changed = os.path.lexists(made) and (text is None or _link_text(made) != text)
            if is_changed and real(made.parent) == made.parent and not is_placeholder(made):
                aside.mkdir(parents=True, exist_ok=True)
                kept = shutil.move(made, aside / f"{os.urandom(4).hex()}-{made.name}")
                notes.append(f"{made} is read-only, so what was put there was moved to {kept}")
            if text and not os.path.lexists(path):
                path.symlink_to(text)


def _link_text(path: Path) -> str | None:
    return os.readlink(path) if path.is_symlink() else None
