"""What the flows' files say about triggers, kept up to date as they are edited."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock

from msgspec import Struct

from foldrun.journal.triggers import Trigger
from foldrun.workspace.keys import Settings, notify_of
from foldrun.workspace.names import fold
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import Notify
from foldrun.workspace.resolving import layout
from foldrun.workspace.resolving.index import DEFAULTS_FILE, Workspace

FileVersion = tuple[int, int, int]  # mtime, ctime and size
(FLOWS,) = layout.definition_folders("flow", "")


class FlowSettings(Struct, frozen=True):
    name: str
    settings: Settings
    timezone: str
    follows: str | None  # the flow that `after` names, spelled as in that flow's runs
    unreadable: bool  # if so, `settings` are from the last version that could be read


class AllFlowSettings(Struct, frozen=True):
    by_name: dict[str, FlowSettings] = {}
    by_alias: dict[str, FlowSettings] = {}
    defaults: Settings = Settings()  # from the last version of AGENTS.md that could be read
    defaults_unreadable: bool = False

    def notify(self, name: str) -> Notify | None:
        flow = self.by_name.get(name)
        return notify_of(flow.settings if flow else Settings(), self.defaults)

    def may_hide_notify(self, name: str) -> bool:
        """Whether the flow's file or AGENTS.md cannot be read."""
        return self.defaults_unreadable or (name in self.by_name and self.by_name[name].unreadable)

    def overlap(self, name: str) -> str:
        flow = self.by_name.get(name)
        return (flow.settings.overlap or "queue") if flow else "queue"

    def triggers(self) -> Iterator[Trigger]:
        for flow in self.by_name.values():
            if cron := flow.settings.schedule:
                yield Trigger(flow.name, "schedule", cron, flow.timezone)
            if flow.follows:
                yield Trigger(flow.name, "after", flow.follows, flow.settings.on or "completed")


class FlowFiles:
    """Reads only the workspace's own flows: a library's flows would fire in every workspace that uses it."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, Lock()
        self._versions: dict[str, FileVersion] = {}
        self._settings: dict[str, tuple[Settings, bool]] = {}  # by path, with `unreadable`
        self._flows = AllFlowSettings()

    def current(self) -> AllFlowSettings:
        """The flows' settings. The same object is returned for as long as no file changes."""
        with self._lock:
            if (versions := self._current_versions()) != self._versions:
                unchanged = {path for path in versions if versions[path] == self._versions.get(path)}
                self._flows = self._read(unchanged)
                self._versions = versions
            return self._flows

    def _current_versions(self) -> dict[str, FileVersion]:
        paths, versions, root = [DEFAULTS_FILE], {}, str(self._root)
        with suppress(FileNotFoundError, NotADirectoryError):
            paths += (f"{FLOWS.folder}/{name}" for name in os.listdir(self._root / FLOWS.folder))
        for path in paths:
            with suppress(OSError):
                found = os.stat(f"{root}/{path}")
                versions[path] = (found.st_mtime_ns, found.st_ctime_ns, found.st_size)
        return versions

    def _read(self, unchanged: set[str]) -> AllFlowSettings:
        workspace, known = Workspace(self._root), {}
        defaults = self._flows.defaults if workspace.defaults.broken else workspace.defaults.settings
        flows = AllFlowSettings(defaults=defaults, defaults_unreadable=workspace.defaults.broken)
        default_zone = defaults.timezone or "UTC"
        for entry in workspace.entries_in(FLOWS):
            if entry.path in unchanged and entry.path in self._settings:
                known[entry.path] = self._settings[entry.path]
            else:
                known[entry.path] = self._last_readable(workspace.definition("flow", entry.path))
            settings, unreadable = known[entry.path]
            followed = workspace.find("flow", after.name) if (after := settings.after) else []
            zone, follows = settings.timezone or default_zone, followed[0].name if followed else None
            flows.by_name[entry.name] = flow = FlowSettings(entry.name, settings, zone, follows, unreadable)
            flows.by_alias.update(dict.fromkeys(map(fold, entry.names), flow))
        self._settings = known
        return flows

    def _last_readable(self, definition: Definition) -> tuple[Settings, bool]:
        if definition.broken and definition.path in self._settings:
            return self._settings[definition.path][0], True
        return definition.settings, definition.broken


@cache
def flow_files(root: Path) -> FlowFiles:
    return FlowFiles(root)
