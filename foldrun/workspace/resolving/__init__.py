"""Resolving definitions into a plan. This file leads from a target's name to its plan."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import asdict

from foldrun.diagnostics import CheckFailed, Diagnostic, UserError
from foldrun.workspace.names import DefinitionKind, quoted, split_target, suggest
from foldrun.workspace.plan import Flow, Plan
from foldrun.workspace.resolving.agents import AgentResolver
from foldrun.workspace.resolving.flows import FlowResolver
from foldrun.workspace.resolving.index import IndexEntry, Lookup, Workspace

_RUNNABLE: tuple[DefinitionKind, ...] = ("flow", "agent")


def load_plan(
    root: Path,
    target: str,
    *,
    sources: Mapping[str, str] | None = None,
    edited: Mapping[str, str] | None = None,
) -> tuple[Plan, list[Diagnostic]]:
    """The plan and its warnings. Only errors in the files that the target uses raise CheckFailed.

    Given an earlier plan's `sources`, only the provider settings are read from the disk. `edited` texts
    replace some of those sources, and only they are held to today's rules.
    """
    lookup = Lookup(Workspace(root, snapshot=sources, overrides=edited))
    on_disk = None if sources is None else Workspace(root)
    plan = draft_plan(lookup, AgentResolver(lookup, on_disk), target)
    return plan, warnings_or_refusal(lookup.findings, target)


def draft_plan(lookup: Lookup, agents: AgentResolver, target: str) -> Plan:
    """A plan that is safe to run only if the lookup's findings hold no error."""
    workspace = lookup.workspace
    entry, name = _find_target(lookup, target)
    flows = FlowResolver(lookup, agents)
    flow = flows.resolve(entry) if entry.kind == "flow" else flows.of_agent(entry)
    # The run records the flow's or agent's own name. If a resume would find another file by that name, it
    # records the name that the user typed.
    if workspace.find(entry.kind, entry.name) == [entry]:
        name = entry.name
    return plan_around(lookup, agents, f"{entry.kind}:{name}", flow)


def plan_around(lookup: Lookup, agents: AgentResolver, target: str, flow: Flow) -> Plan:
    return Plan(
        **asdict(agents.model_tables()),
        root=lookup.workspace.root,
        library=lookup.workspace.library,
        target=target,
        flow=flow,
        sources=lookup.sources,
    )


def warnings_or_refusal(found: list[Diagnostic], target: str) -> list[Diagnostic]:
    """The warnings. Raises CheckFailed if there is an error."""
    findings = [finding for finding in found if finding.severity != "note"]
    if any(finding.severity == "error" for finding in findings):
        raise CheckFailed(target, findings)
    return findings


def _find_target(lookup: Lookup, target: str) -> tuple[IndexEntry, str]:
    workspace = lookup.workspace
    prefix, name = split_target(target)
    kinds = [kind for kind in _RUNNABLE if prefix in (None, kind)] or _RUNNABLE
    for kind in kinds:
        if prefix != "tool" and (entry := lookup.find(kind, name)):
            return entry, name
    entries = [entry for kind in kinds for entry in workspace.entries(kind)]
    for entry in entries:  # the target may be a file's path, as shell completion writes it
        if name.removeprefix("./") in (entry.path, entry.path.removeprefix("flows/")):
            return entry, entry.name
    # A broken AGENTS.md or a missing library may be why the target was not found, so such errors are raised
    # first.
    warnings_or_refusal(lookup.findings, target)
    known = list(dict.fromkeys(entry.name for entry in entries))
    listed = ", ".join(known[:10]) + (", ..." if len(known) > 10 else "")
    otherwise = f"there are: {listed}" if known else "write flows/<name>.md or agents/<name>/agent.md"
    moves = (lookup.misplaced(kind, name.removesuffix(".md")) for kind in kinds)
    hint = next(filter(None, moves), None) or suggest(name, known, otherwise)
    raise UserError(f"no {' or '.join(kinds)} is named {quoted(target)}", hint)
