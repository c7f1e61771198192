"""Finds a folder's git repository, and asks git about it."""

import os
import subprocess
from pathlib import Path

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.system.paths import real


class Repository(Struct, frozen=True):
    top: Path  # the checkout
    own: Path  # its HEAD and index
    common: Path  # objects, refs, hooks and config; the same as `own` except in a worktree


def repository_of(folder: Path) -> Repository | None:
    """Read from the disk and checked, since a `.git` that a model wrote must open no other folder."""
    for top in (folder, *folder.parents):
        entry = top / ".git"
        if top.name == ".foldrun" or entry.is_symlink() or (top != folder and top == real(Path.home())):
            break
        if (entry / "HEAD").is_file():
            return Repository(top, entry, entry)
        if entry.is_file():
            own = _pointed_to(entry)
            if own.parent.name == "worktrees" and _pointed_to(own / "gitdir") == entry:
                return Repository(top, own, own.parents[1]) if (own.parents[1] / "HEAD").is_file() else None
            is_submodule = any(own.is_relative_to(above / ".git/modules") for above in top.parents)
            return Repository(top, own, own) if is_submodule else None
    return None


def _pointed_to(file: Path) -> Path:
    text = os.fsdecode(file.read_bytes()) if file.is_file() else ""
    return real(file.parent / text.removeprefix("gitdir:").replace("\0", "").strip())


def git(folder: Path, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Run git outside any sandbox. It starts no file monitor and sees no key."""
    kept = ("PATH", "HOME", "XDG_CONFIG_HOME", "SYSTEMROOT", "USERPROFILE")
    try:
        return subprocess.run(
            ["git", "-C", folder, "-c", "core.fsmonitor=false", *arguments],
            env={name: os.environ[name] for name in kept if name in os.environ},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            check=False,
        )
    except FileNotFoundError as error:
        raise UserError("git is not installed", "install it, or put it on PATH") from error
