"""The files that `each: files in PATH` names."""

import os
from pathlib import Path, PurePath

from msgspec import Struct
from wcmatch import glob

from foldrun.diagnostics import UserError
from foldrun.system.paths import PathPolicy

# Scanners and cameras write .PDF and .JPG, which `*.pdf` and `*.jpg` must not pass over.
_FLAGS = glob.GLOBSTAR | glob.BRACE | glob.IGNORECASE
_HIDDEN_ON_WINDOWS = ("thumbs.db", "desktop.ini")
_UNFINISHED_DOWNLOADS = (".crdownload", ".part", ".partial")
_HOUSEKEEPING = (".DS_Store", ".git", ".keep", "._", ".~lock")  # dot files that nobody would miss


class Matches(Struct, frozen=True):
    paths: list[str]  # as an agent would name them, in name order
    subfolders: int = 0  # how many folders were left out, when the pattern is a folder and not a glob
    left_out: list[str] = []  # the names of unfinished downloads, and of a folder's dot files


def files_in(pattern: str, policy: PathPolicy) -> Matches:
    """`pattern` is a folder, a file or a glob. Raises UserError if its folder is missing or out of reach."""
    base, wanted = _split(pattern.replace("\\", "/"), policy)
    start = policy.readable(base)
    if not os.path.exists(start):
        raise UserError(f"there is no folder at {base}", "put the files there, then resume")
    if not wanted and not start.is_dir():
        return Matches([_shown(start, policy)])
    # Raises if the folder cannot be read, where a glob would silently find nothing.
    with os.scandir(start) as entries:
        dotted = [entry.name for entry in entries if not wanted and entry.name[0] == "." and entry.is_file()]
    left_out = [name for name in dotted if not name.startswith(_HOUSEKEEPING)]
    names = glob.glob(wanted or "*", flags=_FLAGS | glob.MARK, root_dir=start)
    files = [name for name in names if not name.endswith(os.sep) and not _is_hidden(name)]
    if not wanted.casefold().endswith(_UNFINISHED_DOWNLOADS):
        left_out += [name for name in files if name.casefold().endswith(_UNFINISHED_DOWNLOADS)]
        files = [name for name in files if not name.casefold().endswith(_UNFINISHED_DOWNLOADS)]
    files.sort(key=lambda name: PurePath(name).parts)
    subfolders = 0 if wanted else sum(name.endswith(os.sep) for name in names)
    return Matches([_shown(start / name, policy) for name in files], subfolders, sorted(left_out))


def from_root(shown: str) -> str:
    """The path without `workspace/`, unless it would then name the run's outputs/ or inputs/."""
    rest = shown.removeprefix("workspace/")
    return shown if rest.casefold().startswith(("outputs/", "inputs/", "library/")) else rest


def _split(pattern: str, policy: PathPolicy) -> tuple[str, str]:
    """The folder, and the glob below it. A name that exists, such as `Scans [2027]`, is no glob."""
    parts = pattern.rstrip("/").split("/")
    for at, part in enumerate(parts):
        if glob.is_magic(part, flags=_FLAGS) and not policy.readable("/".join(parts[: at + 1])).exists():
            return "/".join(parts[:at]) or ("." if policy.workdir else "workspace"), "/".join(parts[at:])
    return pattern, ""


def _is_hidden(path: str) -> bool:
    """A glob leaves out dot files by itself. `~$` begins the lock file of an open Office document."""
    name = os.path.basename(path)
    return name.startswith("~$") or name.casefold() in _HIDDEN_ON_WINDOWS


def _shown(file: Path, policy: PathPolicy) -> str:
    workdir = policy.workdir
    # A file in a worktree is named relative to the workdir, since its full path includes the run's folder,
    # which differs from run to run. So is a file in a workdir outside the workspace.
    is_apart = workdir and (workdir.is_relative_to(policy.run) or not workdir.is_relative_to(policy.root))
    if workdir and is_apart and file.is_relative_to(workdir):
        return file.relative_to(workdir).as_posix()
    return policy.shown(file)
