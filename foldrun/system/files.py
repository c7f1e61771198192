"""File operations: atomic writes, links, locks, and versions that change with the content."""

import hashlib
import os
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

LARGEST_HASHED = 64 * 2**20  # bytes; a larger file's version is its size and time, and not a hash
_WORTH_CACHING = 2**16  # bytes
_GENERATED = (".git", ".foldrun", ".venv", "__pycache__", "node_modules")


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yield a path to fill, which then takes the place of `file` in one step."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        yield draft
        os.replace(draft, file)
    finally:
        draft.unlink(missing_ok=True)


def write_text(file: Path, text: str) -> None:
    with replacing(file) as draft:
        draft.write_bytes(text.encode(errors="replace"))


def lock(file: Path, poll_seconds: float = 0.05) -> AbstractContextManager[object]:
    from filelock import FileLock

    return FileLock(file, poll_interval=poll_seconds)


def link(at: Path, target: Path) -> None:
    """Make `at` lead to `target`, unless something is there already."""
    if sys.platform == "win32":
        # Symlinks need a privilege that most Windows accounts lack.
        import _winapi

        if target.is_dir() and not at.exists():
            _winapi.CreateJunction(str(target), str(at))
        elif target.is_file() and not at.exists():
            shutil.copyfile(target, at)
    else:
        with suppress(FileExistsError):
            # The link is relative, so that a parked run still works after its workspace has moved.
            at.symlink_to(os.path.relpath(target, at.parent))


def link_or_copy(file: Path, to: Path) -> None:
    """Give a file that never changes a second name, or a copy where the disk cannot do that."""
    with replacing(to) as draft:
        try:
            os.link(file, draft)
        except OSError:
            shutil.copy2(file, draft)


def link_entries(folder: Path, source: Path, *, but: Collection[str] = ()) -> None:
    """Make `folder` look like `source`, with a link for each entry."""
    folder.mkdir(parents=True, exist_ok=True)
    if not source.is_dir():
        return
    for name in os.listdir(source):
        if name not in but:
            link(folder / name, source / name)


def reclaim(at: Path, target: Path) -> None:
    """If a command replaced the link `at` with a folder, move that folder's files to `target`."""
    if is_real_folder(at):
        shutil.copytree(at, target, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(at)


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def is_placeholder(path: Path) -> bool:
    """Whether a sandbox made this empty folder to mount on. Its sticky bit is the mark."""
    return is_real_folder(path) and bool(path.stat().st_mode & stat.S_ISVTX) and not os.listdir(path)


def file_digest(file: Path | str) -> str:
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def short_digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length]


def content_version(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def file_version(file: Path | str) -> str:
    """A text that changes when the file's content does. It is empty for anything but a regular file."""
    try:
        found = os.stat(file)
        if not stat.S_ISREG(found.st_mode):
            return ""
        if found.st_size > LARGEST_HASHED:
            return f"{found.st_size}-{found.st_mtime_ns}"
        if found.st_size > _WORTH_CACHING:
            return _cached_digest(file, found.st_ino, found.st_size, found.st_ctime_ns)[:32]
        return file_digest(file)[:32]
    except OSError:
        return ""


@lru_cache(4096)
def _cached_digest(file: Path | str, *signs_of_change: int) -> str:
    return file_digest(file)


def folder_version(folder: Path, leave_out: Callable[[Path], bool] = lambda path: False) -> str:
    """A digest of the folder's files, without generated ones and the top entries that `leave_out` picks."""
    versions = []
    for parent, folders, names in os.walk(folder):
        here = Path(parent)
        for entries in (folders, names):
            entries[:] = [
                n for n in entries if not (n in _GENERATED or (here == folder and leave_out(here / n)))
            ]
        versions += [((here / n).relative_to(folder).as_posix(), file_version(here / n)) for n in names]
    return content_version(ascii(sorted(versions)).encode())
