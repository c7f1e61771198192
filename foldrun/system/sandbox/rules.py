"""What a confined process may use: the path policy applied to the disk as it is now, and toolchains."""

import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from msgspec import Struct

from foldrun.system.credentials import split_git_config
from foldrun.system.files import is_real_folder, short_digest, write_text
from foldrun.system.git import (
    Repository,
    ask_git,
    committer,
    config_file,
    ignore_list,
    included_configs,
    ls_files,
    repository_of,
)
from foldrun.system.key_history import (
    harmless_patterns,
    hidden_blobs,
    is_declared_harmless,
    objects_without,
    refuse_readable_keys,
)
from foldrun.system.paths import GIT_CONFIGS, GIT_CONTROLS, Access, PathPolicy, is_under, real
from foldrun.system.sandbox.listings import PRIVATE, sensitive_paths
from foldrun.system.worktrees import borrowed_by, source_of

SYSTEM = tuple(
    Path("/", name)
    for name in ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "etc", "opt", "nix", "snap")
)
# The folders beside a toolchain's bin/ that commands may read. Their parent is not opened as a whole, because
# it may hold credentials.
_BESIDE_BIN = (
    *("bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"),
    *("versions", "version", "installs", "plugins", "conf", "ssl", "registry"),
)
_BESIDE_GO_BIN = ("src", "pkg", "go.env", "VERSION")


class Confinement(Struct, frozen=True):
    prefix: list[str]  # goes before the program
    env: dict[str, str]
    notes: list[str]  # what the sandbox had to undo, filled in once the process has ended


class SandboxRules:
    def __init__(self, policy: PathPolicy, readable: Sequence[Path]) -> None:
        self.policy = policy
        self.repository = repository_of(policy.workdir) if policy.workdir else None
        self.paths = dict(policy.rules)
        self.stand_ins: dict[Path, Path] = {}  # files to show in place of others
        self.tracked_keys: list[str] = []  # the hidden files that git tracks, from the checkout's top
        self.programs = [Path(sys.prefix), Path(sys.base_prefix), *readable]
        self.paths |= {policy.run / name: Access.READ for name in ("work", "scripts", "inputs.json", "git")}
        if self.repository:
            self._open_repository(self.repository)
        self._hide_sensitive()
        for home in homes():
            self._hide_home(home)
        for path in map(real, self.programs):
            self.paths.setdefault(path, Access.READ)
        self._restrict_link_targets()

    def access(self, path: Path) -> Access:
        return next((self.paths[at] for at in (path, *path.parents) if at in self.paths), Access.NONE)

    def guarded(self) -> list[Path]:
        """The paths that may not be written although their folder may."""
        return [
            path
            for path, access in self.paths.items()
            if access < Access.WRITE and self.access(path.parent) is Access.WRITE
        ]

    def git_variables(self, mounted: Sequence[str] = ()) -> dict[str, str]:
        """Gives git a config in place of the hidden ~/.gitconfig: it names the committer, and ignores mounts.

        Paths that the sandbox hides are ignored too.
        """
        policy = self.policy
        if not policy.workdir:
            return {}
        top = self.repository.top if self.repository else policy.workdir
        hidden = [path for path, access in self.paths.items() if access is Access.NONE]
        ignored = ignore_list(top, [*hidden, *(policy.workdir / name for name in mounted)])
        settings = committer(policy.real_root or policy.root, policy.run)
        settings += "[gc]\nauto = 0\n"  # gc would prune the worktrees that it cannot see
        return {"GIT_CONFIG_GLOBAL": config_file(policy.run / "git", ignored, settings)}

    def _open_repository(self, repository: Repository) -> None:
        top, own, common = repository.top, repository.own, repository.common
        assert self.policy.workdir
        # The whole checkout is readable, or git would report the files that it cannot see as deleted.
        self.paths.setdefault(top, Access.READ)
        self.paths[common] = self.paths[own] = self.access(self.policy.workdir)
        self.paths |= dict.fromkeys(borrowed_by(common, self.policy.run), Access.READ)
        if (alternates := common / "objects/info/alternates").exists():
            self._guard(alternates)
        self._guard_git(top / ".git")
        self._guard_git(common)
        if own != common:
            self._guard_git(own)
            # These belong to the user's main checkout, so a command in a worktree may only read them.
            for name in ("HEAD", "index"):
                if (common / name).exists():
                    self.paths[common / name] = Access.READ
        if top != self.policy.workdir:
            self.paths[self.policy.workdir / ".git"] = Access.READ
        if hooks := ask_git(top, "config", "--path", "core.hooksPath").strip():
            self._guard(real(top / hooks))
        for path in included_configs(repository):
            self._guard(path)

    def hide_key_history(self) -> None:
        """Show git's objects without any version of a key file. Seatbelt cannot, so there it is refused."""
        if not self.repository:
            return
        run, source = self.policy.run, source_of(self.repository, self.policy.run)
        if sys.platform == "darwin":
            refuse_readable_keys(source, run, "commands on macOS")
        elif blobs := hidden_blobs(source, run):
            store = run if source.is_relative_to(run) else run.parents[1]
            self.stand_ins |= objects_without(
                source, blobs, store / "objects" / short_digest(str(source), 12)
            )

    def _guard(self, path: Path) -> None:
        """Make the path read-only, if it could be written."""
        if self.access(path) is Access.WRITE:
            self.paths[path] = Access.READ

    def _guard_git(self, entry: Path) -> None:
        """Guard whatever in a `.git` can make git run a program, and hide the credentials in its config."""
        if not is_real_folder(entry):
            self._guard(entry)
            return
        for name in GIT_CONTROLS:
            self._guard(entry / name)
        for config in (entry / name for name in GIT_CONFIGS):
            clean, secret = split_git_config(config)
            if secret and self.access(config):
                self.stand_ins[config] = self.policy.run / "git" / short_digest(clean, 12)
                write_text(self.stand_ins[config], clean)
        if (entry / "worktrees").is_dir():
            self._guard(entry / "worktrees")
        for folder, below, names in os.walk(entry / "modules"):
            if "HEAD" in names:
                below.clear()
                self._guard_git(Path(folder))

    def _hide_sensitive(self) -> None:
        """A sandbox knows paths, not names, so each key file, .git and .foldrun has to be found."""
        own = {self.repository.own, self.repository.common} if self.repository else set()
        own |= {path for common in own for path in borrowed_by(common, self.policy.run)}
        tops = [path for path, access in self.paths.items() if access and path not in own and path.is_dir()]
        skipped = {str(path) for path in (*self.paths, *map(real, self.programs))}
        keys = []
        for path in sensitive_paths([str(top) for top in tops if real(top) == top], skipped):
            if path.name == ".git" and self.policy.access(path):
                self._guard_git(path)
            elif path.name in PRIVATE:
                if not (self.repository and path == self.repository.top / ".git"):
                    self.paths.setdefault(path, Access.NONE)
            elif self.policy.hides_key(path):
                keys.append(path)
        tracked = self.tracked([*keys, *map(real, keys)])
        patterns = harmless_patterns(self.repository.common) if self.repository and tracked else []
        for path in keys:
            if path.is_symlink() and real(path) in tracked:
                continue  # whether the link is hidden depends on the tracked file that it leads to
            name = tracked.get(path)
            if path in self.paths or not (name and is_declared_harmless(name, patterns)):
                self.paths[path] = Access.NONE
                if name:
                    self.tracked_keys.append(name)

    def tracked(self, paths: list[Path]) -> dict[Path, str]:
        """The files at or below `paths` that git tracks, each with its name in the checkout."""
        if not self.repository:
            return {}
        top = self.repository.top
        inside = [path for path in paths if path.is_relative_to(top)]
        return {top / name: name for name in ls_files(top, paths=inside)} if inside else {}

    def _hide_home(self, home: Path) -> None:
        if self.paths.get(home):  # the workspace or workdir is the home folder itself
            for entry in home.glob(".*"):
                if entry.name not in (".git", ".agents") and not entry.is_symlink():
                    self.paths[entry] = Access.NONE
        elif self.access(home):
            self.paths[home] = Access.NONE

    def _restrict_link_targets(self) -> None:
        """Applies a symlink's rule to its target only where that restricts it, so no link adds access."""
        for path, access in list(self.paths.items()):
            if (target := real(path)) != path:
                if access < self.access(target):
                    self.paths[target] = access
                if access is Access.WRITE or real(path.parent) != path.parent:
                    del self.paths[path]


def homes() -> set[Path]:
    import pwd

    found = {Path.home(), *(Path(user.pw_dir) for user in pwd.getpwall() if user.pw_uid == os.getuid())}
    return {real(home) for home in found if home.is_dir()} - {Path("/"), *SYSTEM, Path("/usr/sbin")}


@cache
def toolchains(search_path: str) -> list[Path]:
    """The folders that the programs on PATH need, but none that holds a home, temp files or sockets."""
    private = (*homes(), Path("/tmp"), Path("/run"), Path("/var/run"))
    found: set[Path] = set()
    for folder in map(Path, search_path.split(os.pathsep)):
        if folder.is_absolute() and os.access(folder, os.R_OK) and folder.is_dir():
            if not is_under(real(folder), *SYSTEM):
                found.update(*map(_with_libraries, {folder, *_linked_from(folder)}))
            found.add(folder)
    if any(path.parent.name == ".cargo" for path in found):
        found.update(Path.home() / ".rustup" / name for name in ("toolchains", "settings.toml"))
    return sorted(
        path
        for path in found
        if os.path.exists(path) and not any(kept.is_relative_to(real(path)) for kept in private)
    )


def _linked_from(folder: Path) -> Iterator[Path]:
    """Installers such as pipx and uv fill a bin/ with links to programs that live elsewhere."""
    for entry in os.scandir(folder):
        if entry.is_symlink():
            for program in (Path(os.path.normpath(folder / os.readlink(entry))), real(Path(entry))):
                yield program.parent if program.parent.name == "bin" else program


def _with_libraries(folder: Path) -> list[Path]:
    prefix = folder.parent
    if folder.name not in ("bin", "sbin", "shims") or real(prefix) in homes():
        return [folder]
    if prefix.name == ".local":  # ~/.local/share is left out, since it holds every application's data
        return [folder, prefix / "lib"]
    names = (*_BESIDE_BIN, *(_BESIDE_GO_BIN if (prefix / "go.env").exists() else ()))
    return [folder, *(prefix / name for name in names)]
