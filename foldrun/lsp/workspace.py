"""A workspace as the editor sees it, with unsaved text. A change drops only the caches that it affects."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from pygls.uris import from_fs_path, to_fs_path

from foldrun.check.selection import agent_folders, definition_folders
from foldrun.diagnostics import UserError
from foldrun.workspace import find_root
from foldrun.workspace.names import DefinitionKind
from foldrun.workspace.resolving import layout
from foldrun.workspace.resolving.index import DEFAULTS_FILE, IndexEntry, Workspace
from foldrun.workspace.resolving.layout import WorkspaceFiles


class _WatchedDisk(WorkspaceFiles):
    """Records the size and times of all that it reads, so that polling can tell what has changed."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._stamps: dict[str, tuple[int, ...]] = {}
        self.listings: dict[str, tuple[list[str], list[str]]] = {}

    def listing(self, folder: str) -> tuple[list[str], list[str]]:
        if folder not in self.listings:
            self.listings[folder] = super().listing(self._watch(folder))
        return self.listings[folder]

    def is_file(self, path: str) -> bool:
        return super().is_file(self._watch(path))

    def read(self, path: str) -> str:
        return super().read(self._watch(path))

    def take_changes(self) -> list[str]:
        changed = [path for path, stamp in self._stamps.items() if self._stamp(path) != stamp]
        for path in changed:
            self._stamps[path] = self._stamp(path)
        return changed

    def _watch(self, path: str) -> str:
        if path not in self._stamps:
            self._stamps[path] = self._stamp(path)
        return path

    def _stamp(self, path: str) -> tuple[int, ...]:
        try:
            status = os.stat(f"{self._root}/{path}")
        except (OSError, ValueError):
            return ()
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


class LiveWorkspace(Workspace):
    def __init__(self, root: Path) -> None:
        super().__init__(root.resolve())
        self._editor_root = root  # with its symlinks, so that URIs match the editor's
        self.files = self._watched = _WatchedDisk(self.root)
        self.buffers: dict[str, str] = {}  # the text of each open file, by path
        self.open_uris: dict[str, str] = {}
        self._labels: dict[str, dict[str, str]] = {}
        self._entries: dict[layout.DefinitionFolder, list[IndexEntry]] = {}

    def uri(self, path: str) -> str:
        file = self.absolute(path) if path.startswith("../") else self._editor_root / path
        return self.open_uris.get(path) or from_fs_path(str(file)) or file.as_uri()

    def set_buffer(self, path: str, text: str | None) -> None:
        """With None, the file is read from the disk again."""
        was_open, labels = path in self.buffers, self.labels(path)
        if text is None:
            self.buffers.pop(path, None)
        else:
            self.buffers[path] = text
        self.files.override(dict(self.buffers))
        self._forget_text(path)
        if was_open != (text is not None) or labels != self.labels(path):
            self._forget_names([path])

    def catch_up(self) -> bool:
        """Forgets what has changed on disk, and says whether anything had."""
        changed = self._watched.take_changes()
        for path in changed:
            self._forget_text(path)
        self._forget_names(changed)
        return bool(changed)

    def labels(self, path: str) -> dict[str, str]:
        if path not in self._labels:
            self._labels[path] = super().labels(path)
        return self._labels[path]

    def entries_in(self, folder: layout.DefinitionFolder) -> list[IndexEntry]:
        if folder not in self._entries:
            self._entries[folder] = super().entries_in(folder)
        return self._entries[folder]

    def kind_of(self, path: str) -> DefinitionKind | None:
        """None for a file that is not a definition."""
        if path == DEFAULTS_FILE:
            return "workspace"
        for folder in definition_folders(filter(self._is_agent_folder, _with_parents(path))):
            if path.startswith(f"{folder.folder}/") and any(e.path == path for e in self.entries_in(folder)):
                return folder.kind
        return None

    def own_files(self) -> Iterator[tuple[DefinitionKind, str]]:
        """Every definition but the library's."""
        if self.files.is_file(DEFAULTS_FILE):
            yield "workspace", DEFAULTS_FILE
        for folder in definition_folders(agent_folders(self)):
            # Most agents have no tools/ or skills/. Every folder that is listed is then polled for changes,
            # so listing the missing ones could add thousands of paths to poll.
            if folder.folder.count("/") < 2 or self._may_exist(folder.folder):
                yield from ((entry.kind, entry.path) for entry in self.entries_in(folder))

    def _may_exist(self, folder: str) -> bool:
        return os.path.isdir(f"{self.root}/{folder}") or any(p.startswith(folder) for p in self.buffers)

    def _is_agent_folder(self, path: str) -> bool:
        parents = (each.folder for each in layout.definition_folders("agent", ""))
        if posixpath.dirname(path) not in parents:
            return False
        files, _ = self.files.listing(path)
        return "agent.md" in map(str.lower, files)

    def _forget_text(self, path: str) -> None:
        for cache in (self._texts, self._definitions, self._labels):
            cache.pop(path, None)
        if path == DEFAULTS_FILE:
            for cached_property in ("defaults", "library", "library_scope"):
                vars(self).pop(cached_property, None)

    def _forget_names(self, paths: list[str]) -> None:
        folders = {above for path in paths for above in _with_parents(path)}
        for folder in folders:
            self._watched.listings.pop(folder, None)
        for stale in [each for each in self._indexes if each.folder in folders]:
            del self._indexes[stale]
            self._entries.pop(stale, None)


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def locate(uri: str) -> tuple[Path, str] | None:
    """A markdown file's workspace root, as the editor spells it, and its path from there."""
    written = to_fs_path(uri) if uri.startswith("file:") else None
    if not written or not written.lower().endswith(".md"):
        return None
    file = Path(written)
    folders = [folder for folder in file.parents if folder.is_dir()]
    # find_root resolves symlinks, so the root that it finds may not be a parent of the editor's path. In that
    # case the search starts again from the next folder up.
    for start in folders:
        try:
            root = find_root(start)
        except UserError:
            continue
        if spelt := next((folder for folder in folders if folder.resolve() == root), None):
            return spelt, file.relative_to(spelt).as_posix()
    return None
