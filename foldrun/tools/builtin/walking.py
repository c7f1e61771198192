"""The files that an agent can find: in its reach, not ignored by git, in a stable order."""

import os
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from foldrun.system.paths import PathPolicy, real
from foldrun.tools.builtin.ignoring import IgnoreFile, ignore_files, ignore_files_above, is_ignored
from foldrun.tools.documents import folders_to_open


def files_in(starts: Sequence[Path], policy: PathPolicy) -> Iterator[tuple[str, str]]:
    """Each file's full path, and its path from the start that it is under. Starts may overlap."""
    places = {str(place) for place in (*folders_to_open(policy), policy.root / "outputs")}
    # The policy is slow to ask, and a plain file has its folder's access unless a rule names it.
    ruled = {rule.path.name.casefold() for rule in policy.rules}
    for start in dict.fromkeys(starts):
        if not policy.access(real(start)):
            continue
        if os.path.isfile(start):
            yield str(start), start.name
            continue
        above = ignore_files_above(start, (policy.root, policy.workdir, policy.library))
        pending = [(str(start), "", [file.sparing(str(start)) for file in above])]
        while pending:
            folder, prefix, ignores = pending.pop()
            entries = _entries(folder)
            if any(entry.name in (".git", ".gitignore") for entry in entries):
                ignores = [*ignores, *ignore_files(folder)]
            # At the top, a rule that ignores everything begins a list of exceptions.
            if folder in places or not (prefix or start in (policy.root, policy.workdir)):
                ignores = [file.sparing(folder) for file in ignores]
            below: list[tuple[str, str, list[IgnoreFile]]] = []
            for entry in entries:
                name, path = entry.name, entry.path
                slash = "/" if entry.is_dir(follow_symlinks=False) else ""
                if ignores and path not in places and is_ignored(ignores, path + slash, name + slash):
                    continue
                special = name[0] == "." or name.casefold() in ruled or entry.is_symlink()
                if special and (name == ".git" or not policy.access(real(Path(path)))):
                    continue
                if slash:
                    below.append((path, f"{prefix}{name}/", ignores))
                elif os.path.isfile(path) if special else entry.is_file():
                    yield path, prefix + name
            pending += reversed(below)


def name_of(file: str, policy: PathPolicy) -> str:
    """The shortest path that Read takes back to this file."""
    path = Path(file)
    if policy.workdir and path.is_relative_to(policy.workdir):
        inside = path.relative_to(policy.workdir)
        if inside.parts[0].casefold() not in (*policy.aliases, "~"):
            return inside.as_posix()
    return policy.shown(path)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=attrgetter("name"))
    except OSError:
        return []
