"""A fresh git worktree and branch for a run or one of its steps."""

import hashlib
import re
from pathlib import Path

from filelock import FileLock
from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.system import files
from foldrun.system.repositories import git, repository_of


class Worktree(Struct, frozen=True):
    path: Path  # the workdir, inside the worktree
    branch: str
    from_snapshot: bool = False  # a test run's, of a workdir that is in no repository


def make_worktree(workdir: Path, run: Path, key: str, *, test: bool) -> Worktree:
    """Make it, or find the one that an earlier caller made. `run` is the run's folder."""
    if not workdir.is_dir():
        raise UserError(f"the workdir {workdir} is not a folder", "it is a path from the root")
    found = git(workdir, "rev-parse", "--show-toplevel", "--show-prefix")
    from_snapshot = test and bool(found.returncode) and repository_of(workdir) is None
    if found.returncode and not from_snapshot:
        raise UserError(
            f"worktree: true needs a git repository, and git finds none at {workdir}: {found.stderr.strip()}",
            "run git init and commit, or remove worktree:",
        )
    top, prefix = (str(workdir), "") if from_snapshot else found.stdout.split("\n")[:2]
    name = f"{run.name}-{_safe(key)}" if key else run.name
    home = run / "worktrees" / f"{_safe(Path(top).name)}-{_digest(top)}"
    checkout, branch, done = home / name, f"foldrun/{name}", home / f"{name}.made"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not (done.exists() and (checkout / ".git").exists()):
            if from_snapshot:
                repository = _snapshot(workdir, home / "test.git")
            elif git(workdir, "rev-parse", "--verify", "HEAD").returncode:
                raise UserError(f"the repository {top} has no commit to start a worktree from", "commit once")
            else:
                repository = _clone(Path(top), home / "test.git") if test else Path(top)
            _add(repository, checkout, branch)
            files.write_text(done, branch)
    if not (checkout / prefix).is_dir():
        raise UserError(f"nothing in {workdir} is committed, so a worktree lacks it", "commit that folder")
    return Worktree(checkout / prefix, branch, from_snapshot)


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


def _snapshot(folder: Path, repository: Path) -> Path:
    """A repository whose one commit holds the folder as it is, without keys or runs."""
    if not repository.exists():
        import shutil

        draft = repository.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        _must(draft.parent, "init", "--quiet", "--bare", "--template=", draft)
        there: tuple[str | Path, ...] = ("--git-dir", draft, "--work-tree", folder)
        files.write_text(draft / "info/exclude", ".foldrun\n.env\n.env.*\n")
        _must(folder, *there, "add", "--all")
        settings = ("user.name=foldrun", "user.email=", "commit.gpgSign=false", "core.hooksPath=/dev/null")
        options = [word for setting in settings for word in ("-c", setting)]
        _must(folder, *there, *options, "commit", "--quiet", "--allow-empty", "--message", "Snapshot")
        draft.rename(repository)
    return repository


def _must(folder: Path, *arguments: str | Path) -> None:
    if (ran := git(folder, *arguments)).returncode:
        raise UserError(f"git could not make a worktree: {ran.stderr.strip()}")


def _safe(text: str) -> str:
    """Fit for a branch and a folder, and different for different texts."""
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]
    return text if plain == text else f"{plain}-{_digest(text)}".lstrip("-")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
