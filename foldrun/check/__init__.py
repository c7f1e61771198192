"""Everything that can be known to be wrong with a workspace without running it."""

from pathlib import Path

from foldrun.diagnostics import Diagnostic
from foldrun.workspace import layout
from foldrun.workspace.agents import Agents
from foldrun.workspace.definitions import Kind
from foldrun.workspace.flows import Flows
from foldrun.workspace.index import Entry, Workspace
from foldrun.workspace.lookup import Lookup

_KINDS: tuple[Kind, ...] = ("agent", "flow", "tool", "skill", "eval")


def check_workspace(root: Path) -> list[Diagnostic]:
    return findings_in(Workspace(root))


def findings_in(workspace: Workspace) -> list[Diagnostic]:
    """Sorted by place, each once. Of the library, only what the workspace uses is checked."""
    lookup = Lookup(workspace)
    agents = Agents(lookup)
    flows = Flows(lookup, agents)
    own = _own_entries(lookup)
    steps = (step for entry in own for step in lookup.use(entry).steps if step.kind == "flow")
    # Such a flow may take its items from its caller's JSON, so it is judged where it is called.
    called = {callee for step in steps for callee in workspace.find("flow", step.target.name)}
    for entry in own:
        if entry.kind == "agent":
            agents.resolve(entry)
        elif entry.kind == "tool":
            agents.tools.resolve(entry)
        elif entry.kind == "flow":
            flows.resolve(entry, after_json=entry in called)
        _check_targets(lookup, entry)
    # A run's warning that it leaves a skill out would repeat that skill's own error.
    return [
        finding
        for finding in lookup.findings
        if finding.rule != "skipped-skill" or not _is_own(workspace, finding.span.path)
    ]


def _is_own(workspace: Workspace, path: str) -> bool:
    return workspace.shown(path).startswith("workspace/")


def _own_entries(lookup: Lookup) -> list[Entry]:
    workspace = lookup.workspace
    folders = filter(None, (layout.own_folder("agent", entry.path) for entry in workspace.entries("agent")))
    shelves = [shelf for kind in _KINDS for shelf in layout.shelves(kind, "")]
    for folder in folders:
        if _is_own(workspace, folder):
            shelves += (*layout.shelves("tool", folder), *layout.shelves("skill", folder))
    lookup.add(*(finding for shelf in shelves for finding in workspace.duplicates(shelf)))
    return [entry for shelf in shelves for entry in workspace.on_shelf(shelf)]


def _check_targets(lookup: Lookup, entry: Entry) -> None:
    """The flow that a trigger follows, and what an eval runs."""
    definition = lookup.use(entry)
    targets: dict[str, Kind] = {"after": "flow", "flow": "flow", "agent": "agent"}
    for key, kind in targets.items():
        if ref := definition.settings.get(key):
            lookup.require(kind, ref)
    names_one = ("flow" in definition.settings) != ("agent" in definition.settings)
    if entry.kind == "eval" and not definition.broken and not names_one:
        hint = "give its frontmatter either flow: or agent:"
        lookup.report("incomplete-eval", definition.span, "an eval runs one flow or one agent", hint)


def findings_for(workspace: Workspace, path: str) -> list[Diagnostic]:
    return [finding for finding in findings_in(workspace) if finding.span.path == path]
