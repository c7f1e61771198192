"""Which definitions to check: all of a workspace's own, or those that can affect one file's findings."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from foldrun.workspace.names import DefinitionKind, fold
from foldrun.workspace.resolving import layout
from foldrun.workspace.resolving.index import DEFAULTS_FILE, IndexEntry, Workspace
from foldrun.workspace.text import DiagnosticError

_KINDS: tuple[DefinitionKind, ...] = ("agent", "flow", "tool", "skill", "eval")
_KINDS_OF_AGENTS: tuple[DefinitionKind, ...] = ("tool", "skill")

# The folders to search for two definitions of one name, and the definitions to check.
Selection = tuple[list[layout.DefinitionFolder], list[IndexEntry]]


def is_own(workspace: Workspace, path: str) -> bool:
    """False for a file of the shared library."""
    return workspace.shown(path).startswith("workspace/")


def definition_folders(agent_folders: Iterable[str]) -> list[layout.DefinitionFolder]:
    """The workspace's own folders of definitions, then those inside these agents' folders."""
    scopes = [(kind, "") for kind in _KINDS]
    scopes += ((kind, folder) for folder in agent_folders for kind in _KINDS_OF_AGENTS)
    return [folder for kind, scope in scopes for folder in layout.definition_folders(kind, scope)]


def agent_folders(workspace: Workspace) -> Iterator[str]:
    folders = (layout.own_folder("agent", entry.path) for entry in workspace.entries("agent"))
    return (folder for folder in folders if folder and is_own(workspace, folder))


def everything(workspace: Workspace) -> Selection:
    folders = definition_folders(agent_folders(workspace))
    return folders, [entry for folder in folders for entry in workspace.entries_in(folder)]


def affecting(workspace: Workspace, path: str) -> Selection:
    # A mistake in AGENTS.md, a library's file, a script or a schema may show only in the definitions that use
    # it, so the whole workspace is checked.
    if path == DEFAULTS_FILE or not is_own(workspace, path) or not path.lower().endswith(".md"):
        return everything(workspace)
    agents = agent_folders(workspace) if "/tools/" in path or "/skills/" in path else ()
    folders = definition_folders(folder for folder in agents if path.startswith(f"{folder}/"))
    folders = [folder for folder in folders if path.startswith(f"{folder.folder}/")]
    entries = [entry for folder in folders for entry in workspace.entries_in(folder) if entry.path == path]
    if entries:
        entry = entries[0]
        if any(len(workspace.find(entry.kind, name)) > 1 for name in entry.names):
            return everything(workspace)
        fan_outs = (step.options.each for step in workspace.definition(entry.kind, path).steps)
        # `each: items` may take its JSON from a flow that calls this one, so the callers are checked too.
        if any(each and each.over == "items" for each in fan_outs):
            entries += FlowCallers(workspace).above(entry)
    return folders, entries


class FlowCallers:
    """Which flows call which. The text is searched first, so that only likely callers are parsed."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def is_called(self, flow: IndexEntry) -> bool:
        return any(is_own(self._workspace, caller.path) for caller in self._of(flow))

    def above(self, flow: IndexEntry) -> list[IndexEntry]:
        """The workspace's own flows that call this one, directly or through others."""
        found, seen = [flow], {flow}
        for callee in found:
            for caller in self._of(callee):
                if caller not in seen:
                    seen.add(caller)
                    found.append(caller)
        return [caller for caller in found[1:] if is_own(self._workspace, caller.path)]

    def _of(self, flow: IndexEntry) -> Iterator[IndexEntry]:
        for name in flow.names:
            for caller in self._mentions.get(fold(name), ()):
                steps = self._workspace.definition("flow", caller.path).steps
                called = (step.target.name for step in steps if step.kind == "flow")
                if any(flow in self._workspace.find("flow", target) for target in called):
                    yield caller

    @cached_property
    def _mentions(self) -> dict[str, list[IndexEntry]]:
        mention = re.compile(r"(?i)\[\[\s*+flow\s*+:([^\]|\\\n]++)")
        mentions: dict[str, list[IndexEntry]] = {}
        for entry in self._workspace.entries("flow"):
            with suppress(DiagnosticError):
                for name in set(map(fold, mention.findall(self._workspace.text(entry.path)))):
                    mentions.setdefault(name, []).append(entry)
        return mentions
