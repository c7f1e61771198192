"""Git: finding a folder's repository, and settings for the commands of a run."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.system import files
from foldrun.system.paths import real


class Repository(Struct, frozen=True):
    top: Path  # the checkout
    own: Path  # holds the checkout's HEAD and index
    common: Path  # objects, refs, hooks and config; the same as `own` except in a worktree


def repository_of(folder: Path) -> Repository | None:
    """The repository that `folder` is in, if any.

    A `.git` file counts only if it names a worktree that points back at it, or a submodule of a checkout
    above. Otherwise a model could write one to gain access to another repository.
    """
    for top in (folder, *folder.parents):
        entry = top / ".git"
        if top.name == ".foldrun" or entry.is_symlink() or (top != folder and top == real(Path.home())):
            break
        if (entry / "HEAD").is_file():
            return Repository(top, entry, entry)
        if entry.is_file():
            own = pointed_to(entry)
            if own.parent.name == "worktrees" and pointed_to(own / "gitdir") == entry:
                return Repository(top, own, own.parents[1]) if (own.parents[1] / "HEAD").is_file() else None
            is_submodule = any(own.is_relative_to(above / ".git/modules") for above in top.parents)
            return Repository(top, own, own) if is_submodule else None
    return None


def pointed_to(file: Path) -> Path:
    """The path that a `.git` or `gitdir` file holds."""
    text = os.fsdecode(file.read_bytes()) if file.is_file() else ""
    return real(file.parent / text.removeprefix("gitdir:").replace("\0", "").strip())


def _run(folder: Path, arguments: Iterable[str | Path], stdin: bytes) -> subprocess.CompletedProcess[bytes]:
    kept = ("PATH", "HOME", "XDG_CONFIG_HOME", "SYSTEMROOT", "USERPROFILE")
    try:
        return subprocess.run(
            ["git", "-C", folder, "-c", "core.fsmonitor=false", "-c", "safe.bareRepository=all", *arguments],
            env={name: os.environ[name] for name in kept if name in os.environ},
            input=stdin,
            capture_output=True,
            check=False,
        )
    except FileNotFoundError as error:
        raise UserError("git is not installed", "install it, or put it on PATH") from error


def git(folder: Path, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Run git outside any sandbox. It starts no file monitor and sees no key."""
    ran = _run(folder, arguments, b"")
    stdout, stderr = (data.decode(errors="surrogateescape") for data in (ran.stdout, ran.stderr))
    return subprocess.CompletedProcess(ran.args, ran.returncode, stdout, stderr)


def git_bytes(folder: Path, *arguments: str | Path, stdin: bytes = b"", lines: Iterable[str] = ()) -> bytes:
    """What git prints, given `stdin` or `lines`. Raises UserError if it fails."""
    ran = _run(folder, arguments, stdin or "".join(f"{line}\n" for line in lines).encode())
    if ran.returncode:
        raise UserError(f"git cannot read {folder}: {ran.stderr.decode(errors='replace').strip()}")
    return ran.stdout


def git_problem(folder: Path, *arguments: str | Path, settings: tuple[str, ...] = ()) -> str:
    """Run git with no hooks. The result is its complaint, or empty if it succeeded."""
    settings += ("core.hooksPath=/dev/null",)
    ran = git(folder, *(word for setting in settings for word in ("-c", setting)), *arguments)
    if not ran.returncode:
        return ""
    return " ".join(ran.stderr.split()) or f"exit {ran.returncode}"


def ask_git(folder: Path, *arguments: str | Path) -> str:
    """What git prints, or nothing where it is not installed."""
    return git(folder, *arguments).stdout if shutil.which("git") else ""


def ls_files(folder: Path, *options: str, paths: Iterable[str | Path] = ()) -> list[str]:
    """The entries that `git ls-files` prints. `paths` limits them, and is never read as patterns."""
    return ask_git(folder, "--literal-pathspecs", "ls-files", "-z", *options, "--", *paths).split("\0")[:-1]


def included_configs(repository: Repository) -> list[Path]:
    """The files that the repository's config includes, each of which can make git run a program."""
    config = repository.common / "config"
    if not (config.is_file() and b"[include" in config.read_bytes().lower()):
        return []
    listed = ask_git(repository.top, "config", "-z", "--path", "--get-regexp", r"^include(if\..*)?\.path$")
    return [real(repository.common / entry.partition("\n")[2]) for entry in listed.split("\0")[:-1]]


def config_variables(repository: Repository, configs: list[str]) -> dict[str, str]:
    """Environment variables that make git read these config files too, in this checkout alone."""
    variables = {"GIT_CONFIG_COUNT": str(len(configs))}
    for number, config in enumerate(configs):
        variables[f"GIT_CONFIG_KEY_{number}"] = f"includeIf.gitdir:{_literal(repository.own)}.path"
        variables[f"GIT_CONFIG_VALUE_{number}"] = config
    return variables


def config_file(scratch: Path, ignored: str, settings: str = "") -> str:
    """A git config with this ignore list. It holds an absolute path, so a moved run needs a new one."""
    folder = scratch / hashlib.sha256(os.fsencode(f"{scratch}{ignored}{settings}")).hexdigest()[:12]
    if not (folder / "config").exists():
        ignore = folder / "ignore"
        files.write_text(ignore, ignored)
        files.write_text(folder / "config", f"{settings}[core]\nexcludesFile = {_quoted(str(ignore))}\n")
    return str(folder / "config")


@lru_cache
def committer(root: Path, run: Path) -> str:
    """The [user] section of a git config. `run` is in the cache's key, so that each run asks git anew."""
    name = ask_git(root, "config", "user.name").strip() or "foldrun"
    email = ask_git(root, "config", "user.email").strip() or "foldrun@localhost"
    return f"[user]\nname = {_quoted(name)}\nemail = {_quoted(email)}\n"


def _quoted(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def ignore_list(top: Path, paths: Iterable[Path]) -> str:
    """The person's own global ignores, and those of `paths` that lie in the checkout `top`."""
    patterns = sorted("/" + _literal(path.relative_to(top)) for path in paths if path.is_relative_to(top))
    return "\n".join([_own_ignores(), *patterns, ""])


def _literal(path: Path) -> str:
    return re.sub(r"([\\*?\[ ])", r"\\\1", path.as_posix())


@cache
def _own_ignores() -> str:
    named = ask_git(Path("/"), "config", "--global", "--path", "core.excludesFile").strip()
    file = Path(named) if named else Path.home() / ".config/git/ignore"
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
