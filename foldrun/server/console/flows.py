"""The pages about flows."""

from foldrun.check import checked_plan, findings_in
from foldrun.diagnostics import CheckFailed
from foldrun.pages.drawing import columns_of
from foldrun.pages.form import fields_of
from foldrun.server.console.visit import Missing, Visit
from foldrun.workspace.index import Workspace


def listing(visit: Visit) -> str:
    workspace = Workspace(visit.journal.root)
    entries = workspace.entries("flow")
    shown = [entry for entry in entries if visit.may("read", entry.name)]
    flows = [
        (entry.name, entry.path, workspace.definition("flow", entry.path).settings.get("description", ""))
        for entry in shown
    ]
    # A finding may quote any file, so a caller who is kept to some flows sees only theirs.
    paths = {entry.path for entry in shown}
    findings = [f for f in findings_in(workspace) if not visit.caller.flows or f.span.path in paths]
    broken = {finding.span.path for finding in findings if finding.severity == "error"}
    return visit.render("flows", "Flows", flows=flows, findings=findings, broken=broken)


def one(visit: Visit) -> str:
    root, wanted = visit.journal.root, visit.request.path_params["name"]
    if not (found := Workspace(root).find("flow", wanted)):
        raise Missing(f"no flow is named {wanted!r}")
    name = found[0].name
    visit.require(name)
    try:
        plan, findings = checked_plan(root, f"flow:{name}")
    except CheckFailed as failure:
        return visit.render("flow", "Flows", name=name, flow=None, findings=failure.findings)
    flow = plan.flow
    return visit.render(
        "flow",
        "Flows",
        name=name,
        flow=flow,
        findings=findings,
        columns=columns_of(flow),
        fields=fields_of(flow.inputs),
    )
