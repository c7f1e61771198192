"""A run's worktrees. They belong to a repository of the run's own, which shields the real one.

In worktrees/<repository>/ of the run's folder:

    run.git      borrows the real repository's objects, and has copies of its refs and hooks
    settings/    the real repository's config without its credentials, which run.git includes
    origin.json  where the real repository is
    <name>/      a worktree. <name>.made says that it is whole, and which commit the real branch last got
"""

import json
import os
import re
import shutil
from functools import cache
from pathlib import Path

from msgspec import Struct

from foldrun.catalog.key_files import KEY_FILES, KEY_FOLDERS, KEY_PATHS
from foldrun.diagnostics import UserError
from foldrun.system import files
from foldrun.system.credentials import split_git_config
from foldrun.system.git import Repository, git, git_problem, ls_files, pointed_to, repository_of
from foldrun.system.paths import real

_OWN = "run.git"


class Worktree(Struct, frozen=True):
    path: Path  # the workdir, inside the worktree
    branch: str
    checkout: Path
    origin: Path | None = None  # the real repository, if the branch has to be copied to it
    from_snapshot: bool = False  # made in a test run, from a workdir that is in no repository


def make_worktree(workdir: Path, run: Path, key: str, *, root: Path, test: bool) -> Worktree:
    """Make a worktree on a new branch, or find the one already made for `key`. `run` is the run's folder."""
    if not workdir.is_dir():
        raise UserError(f"the workdir {workdir} is not a folder", "it is a path from the root")
    found = git(workdir, "rev-parse", "--show-toplevel", "--show-prefix", "--git-common-dir")
    from_snapshot = test and bool(found.returncode) and repository_of(workdir) is None
    if found.returncode and not from_snapshot:
        raise UserError(
            f"worktree: true needs a git repository, and git finds none at {workdir}: {found.stderr.strip()}",
            "run git init and commit, or remove worktree:",
        )
    top, prefix, common = (str(workdir), "", "") if from_snapshot else found.stdout.split("\n")[:3]
    name = f"{run.name}-{_slug(key)}" if key else run.name
    source, branch, start = real(workdir / common), f"foldrun/{name}", "HEAD"
    with files.lock(run / "worktrees" / "lock"):
        usual = run / "worktrees" / f"{_slug(Path(top).name)}-{files.short_digest(top, 8)}"
        # A run that was started by foldrun 0.1.0 has its worktrees in the real repository, or in test.git for
        # a test run, so an existing worktree is looked for there.
        repository = usual / "test.git" if test else source
        if not (checkout := _relink(repository, run).get(name)):
            start = "HEAD" if from_snapshot else _commit(workdir, "HEAD")
            if not start:
                raise UserError(f"the repository {top} has no commit to start a worktree from", "commit once")
            repository = source if origin_of(source, run) else _own_repository(source, usual, root, test)
            checkout = _relink(repository, run).get(name, repository.with_name(name))
        if not (_record(checkout).exists() and (checkout / ".git").exists()):
            _add(repository, checkout, branch, start)
    if not (checkout / prefix).is_dir():
        raise UserError(f"nothing in {workdir} is committed, so a worktree lacks it", "commit that folder")
    origin = None if test else origin_of(repository, run)
    return Worktree(checkout / prefix, branch, checkout, origin, from_snapshot)


def origin_of(repository: Path, run: Path) -> Path | None:
    """The real repository, if this one is the run's own. Confined commands cannot write origin.json."""
    if repository.name != _OWN or repository.parents[1] != run / "worktrees":
        return None
    return Path(json.loads(repository.with_name("origin.json").read_bytes())[0])


def source_of(repository: Repository, run: Path) -> Path:
    """The folder that holds the person's history. A test run's snapshot of a plain folder holds its own."""
    origin = origin_of(repository.common, run)
    return origin if origin and (origin / "HEAD").is_file() else repository.common


def borrowed_by(repository: Path, run: Path) -> list[Path]:
    """What git has to read outside a repository, if that is the run's own."""
    origin = origin_of(repository, run)
    return [origin / "objects", repository.with_name("settings")] if origin else []


def copy_branch(tree: Worktree) -> str | None:
    """Bring the real repository's branch up to date with the worktree, or say why that cannot be done."""
    if not tree.origin:
        return None
    ref, record = f"refs/heads/{tree.branch}", _record(tree.checkout)
    repository = tree.checkout.with_name(_OWN)
    with files.lock(tree.checkout.parents[1] / "lock"):
        last = record.read_text()
        tip = _latest_work(tree, last)
        if tip and tip == last:
            return None
        # The copy is forced, as an amended commit needs, only if the real repository's branch is still where
        # this run last put it. So nobody else's commits are overwritten.
        force = "+" if _commit(tree.origin, ref) == last else ""
        settings = ("protocol.version=2", "protocol.file.allow=always", "fetch.fsckObjects=true")
        options = ("--no-tags", "--no-auto-gc", "--no-write-fetch-head", "--no-recurse-submodules")
        problem = "its commits cannot be read"
        if tip:
            problem = git_problem(
                tree.origin, "fetch", *options, repository, f"{force}{tip}:{ref}", settings=settings
            )
        if problem:
            return f"the branch {tree.branch} lacks the latest work in {tree.checkout}: {problem}"
        files.write_text(record, tip)
    return None


def _latest_work(tree: Worktree, last: str) -> str:
    """The branch's commit, unless an agent has gone on from there on a branch that it named itself."""
    repository = tree.checkout.with_name(_OWN)
    tip, head = _commit(repository, f"refs/heads/{tree.branch}"), _commit(tree.checkout, "HEAD")
    if tip == head or not tip:
        return head
    for commit in (head, last):
        if git(repository, "merge-base", "--is-ancestor", tip, commit).returncode == 0:
            return commit
    return tip


def _record(checkout: Path) -> Path:
    return checkout.with_name(f"{checkout.name}.made")


def _commit(folder: Path, name: str) -> str:
    return git(folder, "rev-parse", "--quiet", "--verify", f"{name}^{{commit}}").stdout.strip()


def _own_repository(source: Path, usual: Path, root: Path, test: bool) -> Path:
    """Find or make the run's repository for `source`, which may have moved with the workspace."""
    relative = os.path.relpath(source, root) if source.anchor == root.anchor else str(source)
    known = {file.parent: json.loads(file.read_bytes()) for file in usual.parent.glob("*/origin.json")}
    matches = [home for home, (absolute, _) in known.items() if absolute == str(source)]
    matches += [home for home, (_, from_root) in known.items() if from_root == relative]
    home = matches[0] if matches else usual
    repository = home / _OWN
    is_repository = (source / "objects").is_dir() and (source / "HEAD").is_file()
    files.write_text(home / "origin.json", json.dumps([str(source), relative]))
    if not repository.exists():
        draft = home / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        fill = _clone if is_repository else _snapshot
        fill(source, draft)
        draft.rename(repository)
    if is_repository:
        _write_path(repository / "objects/info/alternates", "", source / "objects")
    # A test run gets no remotes, or a push would reach a real repository.
    with files.replacing(home / "settings/config") as draft:
        draft.write_bytes(b"" if test else os.fsencode(split_git_config(source / "config")[0]))
    return repository


def _write_path(file: Path, prefix: str, path: Path) -> None:
    with files.replacing(file) as draft:
        draft.write_bytes(os.fsencode(f"{prefix}{path}\n"))


@cache
def _relink(repository: Path, run: Path) -> dict[str, Path]:
    """Repair git's absolute links to the run's worktrees after a move, and give the worktrees by name.

    `git worktree repair` will not do: in a copy of the workspace, it takes over the original's worktrees.
    """
    checkouts = {}
    for record in repository.glob(f"worktrees/{run.name}*/gitdir"):
        old, own = pointed_to(record).parent, record.parent
        if old.parts[-4:-2] != (run.name, "worktrees"):
            continue
        checkout = checkouts[old.name] = run.joinpath(*old.parts[-3:])
        if old != checkout and pointed_to(old / ".git") == own:
            raise UserError(
                f"this run's branch is in use at {old}, by another copy of the workspace",
                "resume the run there, or remove that copy",
            )
        if old != checkout:
            _write_path(record, "", checkout / ".git")
        if (checkout / ".git").is_file() and pointed_to(checkout / ".git") != own:
            _write_path(checkout / ".git", "gitdir: ", own)
    return checkouts


def _add(repository: Path, checkout: Path, branch: str, start: str) -> None:
    # A crash may have left half of a checkout, and a person may have deleted a whole one.
    git(repository, "worktree", "remove", "--force", "--force", checkout)
    is_new = not _commit(repository, f"refs/heads/{branch}")
    words: tuple[str | Path, ...] = ("-b", branch, checkout, start) if is_new else (checkout, branch)
    _git_or_fail(repository, "worktree", "add", "--quiet", *words)
    # The sandbox hides even a committed .env. It is marked skip-worktree, so that git does not see that as a
    # change.
    if keys := [name for name in ls_files(checkout) if name.rpartition("/")[2] == ".env"]:
        _git_or_fail(checkout, "update-index", "--skip-worktree", "--", *keys)
    _record(checkout).touch()


def _clone(source: Path, clone: Path) -> None:
    options = ("--quiet", "--mirror", "--shared", "--template=", "--origin=origin")
    _git_or_fail(clone.parent, "clone", *options, source, clone, settings=("protocol.file.allow=always",))
    _git_or_fail(clone, "config", "--remove-section", "remote.origin")
    _git_or_fail(clone, "config", "include.path", "../settings/config")
    _git_or_fail(clone, "update-ref", "-d", "refs/stash")
    for name in ("hooks", "info"):
        if (source / name).is_dir():
            left_out = shutil.ignore_patterns("*.sample", "sparse-checkout", "refs")
            shutil.copytree(
                source / name, clone / name, ignore=left_out, dirs_exist_ok=True, copy_function=_copy_if_there
            )


def _copy_if_there(source: str, copy: str) -> None:
    if os.path.exists(source):  # a hook may be a link that leads nowhere
        shutil.copy2(source, copy)


def _snapshot(folder: Path, repository: Path) -> None:
    """Make a repository whose one commit holds the folder as it is, without keys or runs."""
    _git_or_fail(repository, "init", "--quiet", "--bare", "--template=")
    there: tuple[str | Path, ...] = ("--git-dir", repository, "--work-tree", folder)
    keys = (*KEY_FILES, *KEY_FOLDERS, *(f"**/{path}" for path in KEY_PATHS))
    files.write_text(repository / "info/exclude", "\n".join([".foldrun", *keys, ""]))
    _git_or_fail(folder, *there, "add", "--all")
    settings = ("user.name=foldrun", "user.email=", "commit.gpgSign=false")
    _git_or_fail(folder, *there, "commit", "--quiet", "--allow-empty", "-m", "Snapshot", settings=settings)


def _git_or_fail(folder: Path, *arguments: str | Path, settings: tuple[str, ...] = ()) -> None:
    if problem := git_problem(folder, *arguments, settings=settings):
        raise UserError(f"git could not make a worktree: {problem}")


def _slug(text: str) -> str:
    """A name that suits a branch and a folder, and differs for different texts."""
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]
    return text if plain == text else f"{plain}-{files.short_digest(text, 8)}".lstrip("-")
