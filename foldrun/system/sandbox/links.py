"""Removes the symlinks that a sandboxed command made to places it may not use.

A script that runs outside the sandbox would otherwise follow them.
"""

import json
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from foldrun.system import files
from foldrun.system.paths import UNCHECKED_LINKS, WORKDIR_ALIASES, Access, is_run_link, is_under, real
from foldrun.system.sandbox.listings import links_below
from foldrun.system.sandbox.rules import SYSTEM, SandboxRules, toolchains

if sys.platform != "win32":
    import fcntl

_Link = tuple[str, str, int]  # its path, where it ends up, and when it was made
_Finder = Callable[[str, tuple[str, ...]], set[_Link]]


def _links_in(folder: str, skipped_names: tuple[str, ...]) -> set[_Link]:
    found = set()
    for link in links_below(folder, skipped_names):
        with suppress(OSError):
            found.add((link, os.path.realpath(link), os.lstat(link).st_ctime_ns))
    return found


class _Reach(Struct):
    """What one command could reach, and the links that were there when it began."""

    shared: list[str]  # the writable folders that scripts use too
    workdir: str | None
    access: dict[str, Access]
    before: set[_Link] = set()

    def links(self, find: _Finder = _links_in) -> set[_Link]:
        found = [find(folder, ()) for folder in self.shared]
        return set().union(*found, find(self.workdir, (".foldrun",)) if self.workdir else ())

    def allows(self, link: Path, target: Path) -> bool:
        if str(link.parent) == self.workdir and link.name in WORKDIR_ALIASES and is_run_link(link):
            return True  # foldrun made this link itself, for a script that runs while a coding CLI works
        rules = (self.access.get(str(at)) for at in (target, *target.parents))
        granted = next((access for access in rules if access is not None), Access.NONE)
        # A link in a shared folder must lead to a path that the command could write. Read access is enough
        # for other links, since projects link to files that they only read, and for a virtual environment's
        # link to Python.
        is_python = link.name.startswith("python") and (link.parents[1] / "pyvenv.cfg").is_file()
        may_only_read = is_python or not is_under(link, *map(Path, self.shared))
        return granted >= (Access.READ if may_only_read else Access.WRITE)

    def remove_stray_links(self, find: _Finder = _links_in) -> Iterator[str]:
        for link, target, _ in sorted(self.links(find) - self.before):
            if not self.allows(Path(link), Path(target)):
                with suppress(FileNotFoundError):
                    folder = os.path.dirname(link)
                    if not os.access(folder, os.W_OK):  # the command may have made it read-only
                        os.chmod(folder, os.stat(folder).st_mode | stat.S_IRWXU)
                    text = os.readlink(link)
                    os.unlink(link)
                    yield f"the link {link} was removed, since {text} is outside the writable folders"


@contextmanager
def links_checked(rules: SandboxRules, search_path: str, notes: list[str]) -> Iterator[None]:
    """Removes a command's stray links when it ends.

    While it runs, what it may reach is kept in a file, so `check_unfinished` can do that after a crash.
    """
    policy = rules.policy
    writable = [path for path, access in policy.rules if access is Access.WRITE and real(path) == path]
    programs = {str(real(path)): Access.READ for path in (*SYSTEM, *toolchains(search_path))}
    reach = _Reach(
        [str(path) for path in writable if path != policy.workdir],
        str(policy.workdir) if policy.workdir in writable else None,
        programs | {str(path): access for path, access in rules.paths.items()},
    )
    reach.before = reach.links()
    file = policy.run.parents[1] / UNCHECKED_LINKS / os.urandom(8).hex()
    with files.replacing(file) as draft:
        # msgspec refuses file names that are not valid Unicode, so json writes this.
        draft.write_text(json.dumps(msgspec.to_builtins(reach)))
        held = draft.open("rb")
        fcntl.flock(held, fcntl.LOCK_EX)
    with held:
        try:
            yield
        finally:
            notes += reach.remove_stray_links()
            file.unlink(missing_ok=True)


def check_unfinished(folder: Path) -> Iterator[str]:
    """Remove the stray links of the commands that are still running, or that a crash has cut short."""
    find = cache(_links_in)  # parallel commands share their folders, so each is searched once
    for file in folder.glob("[!.]*"):
        with suppress(FileNotFoundError, BlockingIOError), file.open("rb") as opened:
            yield from msgspec.convert(json.load(opened), _Reach).remove_stray_links(find)
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while the command is still running
            file.unlink()
