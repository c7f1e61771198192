"""A fresh git worktree and branch for a run or one of its steps."""

import hashlib
import re
from pathlib import Path

from filelock import FileLock
from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.system import files
from foldrun.system.repositories import git


class Worktree(Struct, frozen=True):
    path: Path  # the workdir, inside the worktree
    branch: str


def make_worktree(workdir: Path, run: Path, key: str, *, test: bool) -> Worktree:
    """Make it, or find the one that an earlier caller made. `run` is the run's folder."""
    if not workdir.is_dir():
        raise UserError(f"the workdir {workdir} is not a folder", "it is a path from the root")
    found = git(workdir, "rev-parse", "--show-toplevel", "--show-prefix")
    if found.returncode:
        raise UserError(
            f"worktree: true needs a git repository, and git finds none at {workdir}: {found.stderr.strip()}",
            "run git init and commit, or remove worktree:",
        )
    top, prefix = found.stdout.split("\n")[:2]
    name = f"{run.name}-{_safe(key)}" if key else run.name
    home = run / "worktrees" / f"{_safe(Path(top).name)}-{_digest(top)}"
    checkout, branch, done = home / name, f"foldrun/{name}", home / f"{name}.made"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not (done.exists() and (checkout / ".git").exists()):
            if git(workdir, "rev-parse", "--verify", "HEAD").returncode:
                raise UserError(f"the repository {top} has no commit to start a worktree from", "commit once")
            _add(_clone(Path(top), home / "test.git") if test else Path(top), checkout, branch)
            files.write_text(done, branch)
    if not (checkout / prefix).is_dir():
        raise UserError(f"nothing in {workdir} is committed, so a worktree lacks it", "commit that folder")
    return Worktree(checkout / prefix, branch)


def _add(repository: Path, checkout: Path, branch: str) -> None:
    # A crash may have left half of a checkout, and a person may have deleted a whole one.
    git(repository, "worktree", "remove", "--force", "--force", checkout)
    is_new = git(repository, "rev-parse", "--verify", f"refs/heads/{branch}").returncode
    start: tuple[str | Path, ...] = ("-b", branch, checkout, "HEAD") if is_new else (checkout, branch)
    _must(repository, "-c", "core.hooksPath=/dev/null", "worktree", "add", "--quiet", *start)
    # The sandbox hides even a committed .env, which git must not take for a change.
    if keys := git(checkout, "ls-files", "-z", "--", ":(glob)**/.env").stdout.split("\0")[:-1]:
        _must(checkout, "update-index", "--skip-worktree", "--", *keys)


def _clone(repository: Path, clone: Path) -> Path:
    if not clone.exists():
        import shutil

        draft = clone.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        _must(repository, "clone", "--quiet", "--bare", "--no-hardlinks", repository, draft)
        _must(draft, "config", "--remove-section", "remote.origin")  # or a push would reach the real one
        draft.rename(clone)
    return clone


def _must(folder: Path, *arguments: str | Path) -> None:
    if (ran := git(folder, *arguments)).returncode:
        raise UserError(f"git could not make a worktree: {ran.stderr.strip()}")


def _safe(text: str) -> str:
    """Fit for a branch and a folder, and different for different texts."""
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]
    return text if plain == text else f"{plain}-{_digest(text)}".lstrip("-")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
