"""The path policy: what a path that an agent names means, and what the agent may do there."""

import os
import posixpath
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.system.credentials import is_key_file

SHARED_FOLDERS = ("state", "storage")
WORKDIR_ALIASES = ("outputs", "inputs", "workspace")  # linked or mounted into a workdir
SHOWN_IN_WORKSPACE = ("state", "storage", "memory", "knowledge", "skills", "scripts", "outputs")
# While a run's link takes the name outputs/ in the workspace, the real outputs/ folder is renamed to this.
DELIVERED_ASIDE = ".outputs-delivered"
DELIVERY_LOCK = ".foldrun/delivered.lock"  # held while the workspace's outputs/ is filled or renamed
# This folder in .foldrun/ has a file for each sandboxed command, until the symlinks that the command made
# have been checked.
UNCHECKED_LINKS = "unchecked"
RESULTS = "tool-results"  # the folder that keeps the full text of tool results that were shortened

DEFINITIONS = ("AGENTS.md", "agents", "flows", "tools", "skills", "evals", "knowledge", ".agents", ".claude")
# Entries of .git/ that can make git run a program, or read its settings from elsewhere.
GIT_CONFIGS = ("config", "config.worktree")
GIT_CONTROLS = {"hooks", *GIT_CONFIGS, "commondir", "gitdir"}


class Access(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class PathRule(NamedTuple):
    path: Path
    access: Access


class PathPolicy(Struct, frozen=True, kw_only=True, dict=True):
    """Every path here is absolute, with symlinks resolved."""

    root: Path
    library: Path | None
    run: Path  # the run's folder
    folder: Path | None  # the agent's own folder, if it has one
    start_folder: Path  # where its processes start, unless it has a workdir
    workdir: Path | None = None
    real_root: Path | None = None  # set in a test run, where `root` is a copy of it

    @cached_property
    def rules(self) -> list[PathRule]:
        """Shallow first. Each rule holds for its path and all below it, unless a later rule overrides it."""
        root, workdir = self.root, self.workdir
        read = [self.library, self.real_root, self.start_folder, self.run / "inputs", self.run / RESULTS]
        write = [self.run / "outputs", *(root / name for name in (*SHARED_FOLDERS, "memory"))]
        if self.folder and self.folder.is_relative_to(root):
            write.append(self.folder / "memory")
        if not (workdir and root.is_relative_to(workdir)):
            read.append(root)
        fixed = [self.library, *(root / name for name in (*DEFINITIONS, "outputs"))]
        hidden = [root / ".foldrun", root / ".env", real(root / ".env")]
        if self.real_root:
            hidden += [self.real_root / ".foldrun", self.real_root / ".git", real(self.real_root / ".env")]
        if workdir:
            fixed += [workdir / ".git" / name for name in sorted(GIT_CONTROLS)]
        if workdir and not is_under(workdir, *(root / name for name in DEFINITIONS)):
            write.append(workdir)
        if workdir != root:
            hidden.append(root / ".git")
        if is_under(real(Path.home()), root, workdir) and logins_folder().is_dir():
            hidden.append(real(logins_folder()))
        ranked = ((Access.READ, read), (Access.WRITE, write), (Access.READ, fixed), (Access.NONE, hidden))
        rules = [PathRule(path, access) for access, paths in ranked for path in paths if path]
        return sorted(rules, key=lambda rule: len(rule.path.parts))

    @cached_property
    def aliases(self) -> dict[str, Path]:
        """The first segments of a path that lead out of the working folder, and where each leads."""
        aliases = {"workspace": self.root}
        aliases |= {name: self.run / name for name in ("outputs", "inputs", RESULTS)}
        if self.library:
            aliases["library"] = self.library
        if not self.workdir:
            aliases |= {name: self.root / name for name in SHARED_FOLDERS}
        return aliases

    @cached_property
    def document_folders(self) -> list[Path]:
        return document_folders(self.root, self.folder, self.library, self.run)

    def readable(self, path: str) -> Path:
        """The real file or folder that `path` names. It need not exist."""
        candidates = self._candidates(path)
        target = next((file for file in candidates if os.path.lexists(file)), candidates[0])
        return self._allowed(path, target, Access.READ)

    def writable(self, path: str) -> Path:
        """The real file that a write to `path` changes. Its folder need not exist."""
        candidates = self._candidates(path)
        target = candidates[0]
        if not self.workdir and self.folder and target.is_relative_to(self.folder / "memory"):
            # A write to memory/ goes to the agent's own memory folder only if that exists, and otherwise to
            # the workspace's.
            target = target if (self.folder / "memory").is_dir() else candidates[-1]
        return self._allowed(path, target, Access.WRITE)

    def access(self, file: Path) -> Access:
        """What may be done to a real path."""
        exact = folded = Access.NONE
        names, depth = file.parts, 0
        lowered = tuple(name.casefold() for name in names)
        for path, access in self.rules:
            parts = path.parts
            if names[: len(parts)] == parts:
                exact, depth = access, len(parts)
            if lowered[: len(parts)] == tuple(name.casefold() for name in parts):
                folded = access
        # Many file systems ignore letter case, so the rules are matched both with and without case, and the
        # lower access applies.
        return min(exact, folded, self._access_by_name(file, lowered, depth))

    def hides_key(self, file: Path) -> bool:
        """Whether it is a key file to hide. A prod.env or an .npmrc in outputs/ is the run's own work."""
        return is_key_file(file) and (file.name == ".env" or not file.is_relative_to(self.run / "outputs"))

    def shown(self, file: Path) -> str:
        """How an agent would name a real path."""
        for name, base in sorted(self.aliases.items(), key=lambda alias: -len(alias[1].parts)):
            if file.is_relative_to(base):
                return (name / file.relative_to(base)).as_posix()
        return str(file)

    def keeps_state(self, file: Path) -> bool:
        """Whether the file is in state/ or a memory/, where each write builds on those before it."""
        own_memory = self.folder / "memory" if self.folder else None
        return is_under(file, self.root / "state", self.root / "memory", own_memory)

    def missing(self, path: str) -> UserError:
        """The error for a path that names nothing, with the one that was probably meant."""
        from difflib import get_close_matches

        wanted = self._candidates(path)[0]
        shared = (self.root / name for name in (*SHARED_FOLDERS, "knowledge", "memory"))
        near: dict[str, Path] = {}
        for folder in (wanted.parent, self.run / "outputs", self.run / "inputs", *shared):
            if os.path.isdir(folder) and self.access(real(folder)):
                near = {name.casefold(): folder / name for name in os.listdir(folder)} | near
        for name in get_close_matches(wanted.name.casefold(), near):
            if self.access(real(near[name])):
                return UserError(f"{path} does not exist", f"did you mean {self.shown(near[name])}?")
        return UserError(f"{path} does not exist")

    def _candidates(self, path: str) -> list[Path]:
        """Where `path` may point, nearest first, before symlinks are followed."""
        if not path.strip() or "\0" in path:
            raise UserError(f"{path!r} is not a path", "name a file, such as storage/notes.md")
        text = posixpath.normpath(path.strip().replace("\\", "/"))
        first, _, rest = text.partition("/")
        if first == "~" or Path(text).anchor:
            file = Path(os.path.abspath(os.path.expanduser(text)))
            if self.real_root and file.is_relative_to(self.real_root) and not file.is_relative_to(self.run):
                return [self.root / file.relative_to(self.real_root)]
            return [file]
        if alias := self.aliases.get(first.casefold()):
            # The workdir may have its own folder with an alias's name, such as inputs/, so that path is the
            # second candidate.
            own = [self.workdir / text] if self.workdir and first.casefold() != "outputs" else []
            return [alias / rest, *own]
        if self.workdir:
            return [Path(os.path.normpath(self.workdir / text))]
        if first == "..":
            # An agent's path that starts with .. is resolved from agents/NAME/, even if the agent is defined
            # elsewhere. So ../../storage always means the workspace's storage/.
            return [Path(os.path.normpath(self.root / "agents" / self.start_folder.name / text))]
        bases = (self.folder, self.start_folder, self.root) if self.folder else (self.root, self.start_folder)
        return [base / text for base in bases]

    def _access_by_name(self, file: Path, lowered: tuple[str, ...], depth: int) -> Access:
        """Key files, .foldrun/ and .git/ are protected at any depth, not only at the root."""
        if self.hides_key(file) or ".foldrun" in lowered[depth:]:
            return Access.NONE
        if self.workdir and file.is_relative_to(self.workdir):
            inside = lowered[len(self.workdir.parts) :]
            if ".git" in inside:
                below = inside[inside.index(".git") + 1 :]
                if below and below[-1] in GIT_CONFIGS:  # git's config may hold an access token
                    return Access.NONE
                return Access.READ
        return Access.NONE if ".git" in lowered[depth:] else Access.WRITE

    def _allowed(self, path: str, target: Path, needed: Access) -> Path:
        file = real(target)
        granted = self.access(file)
        if granted >= needed:
            return file
        if granted is Access.READ:
            meant = "outputs" if "outputs" in target.parts[-2:] else "storage"
            raise UserError(
                f"{path} is read-only",
                f"write to outputs/, storage/, state/ or memory/, such as "
                f"{self.shown(self.aliases.get(meant, self.root / meant) / target.name)}",
            )
        if is_under(file, self.root, self.real_root, self.library, self.workdir):
            raise UserError(
                f"{path} is out of an agent's reach", "so are key files such as .env, .git/ and .foldrun/"
            )
        if file != target and self.access(target):
            raise UserError(f"{path} is a symlink that leads outside the workspace")
        hint = "paths start with storage/, outputs/ or workspace/"
        if alias := next((name for name in reversed(target.parts) if name in self.aliases), None):
            hint = f"did you mean {'/'.join(target.parts[target.parts.index(alias) :])}?"
        raise UserError(f"{path} is outside the workspace", hint)


def document_folders(root: Path, folder: Path | None, library: Path | None, run: Path) -> list[Path]:
    """state/, storage/, each knowledge/ and memory/ in scope, and the run's file inputs."""
    scopes = [scope for scope in (folder, root, library) if scope]
    return [
        *(root / name for name in SHARED_FOLDERS),
        *(scope / name for scope in scopes for name in ("knowledge", "memory")),
        run / "inputs",
    ]


def real(path: Path) -> Path:
    """`Path.resolve`, without its error on a loop of symlinks."""
    return Path(os.path.realpath(path))


def is_under(path: Path, *folders: Path | None) -> bool:
    return any(folder and path.is_relative_to(folder) for folder in folders)


def logins_folder() -> Path:
    """Where OAuth tokens are kept: with the user, so that no workspace or repository holds them."""
    from platformdirs import user_data_path

    return user_data_path("foldrun") / "logins"


def is_run_link(path: Path) -> bool:
    """Whether some run made this link for its processes in a workdir."""
    return path.is_symlink() and path.readlink().match(f".foldrun/runs/*/{path.name}")
