"""The copy that a test run works on. Each file keeps its whole original path below it, so `..` works."""

import json
import os
import shutil
from pathlib import Path

from foldrun.diagnostics import UserError
from foldrun.system import files
from foldrun.system.credentials import is_key_file
from foldrun.system.git import Repository, git, repository_of
from foldrun.system.paths import DEFINITIONS, SHARED_FOLDERS, is_under, real

# These are copied when a test run starts. The rest of the workspace may be large, so it is only linked until
# the run first starts a process.
_COPIED = (*DEFINITIONS, *SHARED_FOLDERS, "memory", "scripts", "outputs")
_INSTALLED = (".venv", "venv", "node_modules")  # installed packages, which are linked and never copied


class WorkspaceCopy:
    def __init__(self, root: Path, folder: Path) -> None:
        self._root, self._folder, self._ledger = root, folder, folder / "copied.json"
        # Both sets hold paths as they were when the run began, since the workspace may have moved.
        self._copied, self._keys = _read_paths(self._ledger), _read_paths(folder / "keys.json")
        self._first_root = next((path.parent for path in self._copied if path.name == "AGENTS.md"), root)
        if not self._copied:
            self._copy([root / name for name in _COPIED])
        self._restore_keys()

    def of(self, original: Path) -> Path:
        first = self._as_at_first(original)
        return self._folder / first.relative_to(first.anchor)

    def workdir(self, original: Path) -> Path:
        """Copy a workdir, with all of its repository so that git works there."""
        if not original.is_dir():
            return original
        repository = repository_of(original)
        top = repository.top if repository else original
        if not self._is_copied(top):
            self._copy([top])
        return self.of(original)

    def complete(self) -> None:
        """Copy the rest of the workspace."""
        names = set(os.listdir(self._root)) - {".git", ".foldrun", *_INSTALLED}
        rest = [path for name in sorted(names) if not self._is_copied(path := self._root / name)]
        # A symlink to another place in the workspace is not copied, since it already leads to that place's
        # copy.
        self._copy([path for path in rest if not (path.is_symlink() and is_under(real(path), self._root))])

    def remove_keys(self) -> None:
        """Copies of key files last only while the run is at work."""
        for key in self._keys:
            if real(copy := self._folder / key.relative_to(key.anchor)).is_relative_to(self._folder):
                copy.unlink(missing_ok=True)

    def _restore_keys(self) -> None:
        """Copy the key files again when a run is resumed, since `remove_keys` took them out."""
        for key in self._keys:
            is_inside = key.is_relative_to(self._first_root)
            original = self._root / key.relative_to(self._first_root) if is_inside else key
            copy = self.of(original)
            if original.is_file() and copy.parent.is_dir() and not os.path.lexists(copy):
                shutil.copy2(original, copy)

    def _as_at_first(self, path: Path) -> Path:
        """Where `path` was when the run began, which differs only if the workspace has moved since."""
        if self._root == self._first_root:
            return path
        is_outside = not path.is_relative_to(self._root)
        if is_outside and not self._copied.isdisjoint((path, *path.parents)):
            return path
        return Path(os.path.normpath(self._first_root / os.path.relpath(path, self._root)))

    def _is_copied(self, path: Path) -> bool:
        first = self._as_at_first(path)
        return not self._copied.isdisjoint((first, *first.parents))

    def _copy(self, sources: list[Path]) -> None:
        try:
            for parent in {source.parent for source in sources}:
                self._make_parents(parent)
            for source in sources:
                self._fill(source, self.of(source), source, follow=True)
        except OSError as error:
            raise UserError(f"cannot make the test run's copy: {error}") from error
        self._copied.update([self._as_at_first(source) for source in sources])
        for file, paths in ((self._folder / "keys.json", self._keys), (self._ledger, self._copied)):
            files.write_text(file, json.dumps(sorted(map(str, paths))))

    def _make_parents(self, folder: Path) -> None:
        """Make a copy's parents as real folders, in which every other entry links to its original."""
        for parent in (*reversed(folder.parents), folder):
            copy = self.of(parent)
            if copy.is_symlink():
                copy.unlink()
            if parent.is_relative_to(self._root) and not self._is_copied(parent):
                copied = [name for name in os.listdir(parent) if self._is_copied(parent / name)]
                copied += _COPIED if parent == self._root else ()
                files.link_entries(copy, parent, but=(".git", ".foldrun", *copied))
            copy.mkdir(parents=True, exist_ok=True)

    def _fill(self, source: Path, copy: Path, top: Path, *, follow: bool = False) -> None:
        if source.name == ".foldrun" or source.parts[-2:] == (".git", "worktrees"):
            return
        # If .foldrun is a link to a folder in the workspace, the walk can reach the copy itself.
        if source == self._folder or self._as_at_first(source) in self._copied:
            return
        if copy.is_symlink() or copy.is_file():
            copy.unlink()
        if source.is_symlink() and not follow:
            copy.symlink_to(self._retargeted(source, copy, top))
        elif not os.access(source, os.R_OK):
            return
        elif source.is_dir():
            copy.mkdir(exist_ok=True)
            for name in os.listdir(source):
                self._fill(source / name, copy / name, top)
        elif (
            source.name == ".git"
            and (found := repository_of(source.parent))
            and (found.own != found.common or not found.common.is_relative_to(top))
        ):
            self._detach(found)
        elif source.is_file():
            shutil.copy2(source, copy)
            if is_key_file(source):
                self._keys.add(self._as_at_first(source))

    def _retargeted(self, link: Path, copy: Path, top: Path) -> Path:
        """Where the copy of a link leads: to the copy of its target, if the target is copied too."""
        text, target = link.readlink(), real(link)
        named = Path(os.path.normpath(link.parent / text))
        if not text.is_absolute() and is_under(named, top, self._root):
            return text
        is_copied = is_under(target, top, self._root)
        return Path(os.path.relpath(self.of(target), copy.parent)) if is_copied else target

    def _detach(self, repository: Repository) -> None:
        """A `.git` file leads to the real repository, so the copy gets a whole one of its own."""
        copy = self.of(repository.top) / ".git"
        left_out = shutil.ignore_patterns("worktrees", "commondir", "gitdir", "*.ipc")
        for folder in dict.fromkeys((repository.common, repository.own)):
            shutil.copytree(folder, copy, dirs_exist_ok=True, ignore=left_out)
        for setting in ("core.worktree", "core.bare"):
            git(self._folder, "config", "--file", copy / "config", "--unset", setting)


def _read_paths(file: Path) -> set[Path]:
    return set(map(Path, json.loads(file.read_bytes()))) if file.exists() else set()
