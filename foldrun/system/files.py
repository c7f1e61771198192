"""Writing and linking files so that other runs and steps never see half of the work."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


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


def link(at: Path, target: Path) -> None:
    """Make `at` lead to `target`, unless something is there already."""
    if sys.platform == "win32":
        # Symlinks need a privilege that most Windows accounts lack.
        import _winapi
        import shutil

        if target.is_dir() and not at.exists():
            _winapi.CreateJunction(str(target), str(at))
        elif target.is_file() and not at.exists():
            shutil.copyfile(target, at)
    else:
        with suppress(FileExistsError):
            # Relative, so that a parked run still works after its workspace has moved.
            at.symlink_to(os.path.relpath(target, at.parent))


def reclaim(at: Path, target: Path) -> None:
    """`rm -rf outputs; mkdir outputs` swaps a link for a folder, whose files would be stranded."""
    if at.is_dir() and not at.is_symlink():
        import shutil

        shutil.copytree(at, target, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(at)


def link_entries(folder: Path, source: Path, *, but: Collection[str] = ()) -> None:
    """Make `folder` look like `source`, with a link for each entry."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in os.listdir(source) if source.is_dir() else ():
        if name not in but:
            link(folder / name, source / name)
