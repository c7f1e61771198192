"""Which steps of a group `case:`, `else:` and `when:` leave out."""

from collections.abc import Mapping, Sequence

from foldrun.engine.flow.host import Host, Visit
from foldrun.engine.job import Failed, GroupResults, Job, failed_outcome, latest
from foldrun.engine.markers import Presence
from foldrun.workspace.plan import Group, Step


async def route(
    host: Host, group: Group, jobs: Sequence[Job], results: GroupResults | None
) -> tuple[dict[str, str], Visit]:
    """The ids of the steps that are skipped, each with the reason, and the steps whose command failed."""
    found: dict[str, Presence] = {}
    if markers := [marker.text for marker in group.markers]:
        previous = latest(results)
        found = await host.find_markers(previous.refs if previous else (), markers)
    branches = [step for step in group.steps if step.case or step.otherwise]
    failed = await _run_cases(host, group, jobs, found) if branches else []
    skipped = skipped_by_routing(group.steps, found)
    if branches and not failed and all(step.id in skipped for step in branches):
        names = ", ".join(step.name for step in branches)
        host.warn(f"no case of group {group.number} matched, and it has no `else:`; skipped: {names}")
    for job, _ in failed:
        reason = f"the case: of {job.step.name} could not be decided"
        skipped |= {step.id: reason for step in branches}
        del skipped[job.step.id]
    decided = {*skipped, *(job.step.id for job, _ in failed)}
    for job in jobs:
        if "when" in job.step.commands and job.step.id not in decided:
            if isinstance(answer := await host.run_condition(job, "when"), Failed):
                failed.append((job, failed_outcome(job, answer)))
            elif not answer:
                skipped[job.step.id] = "the command of its when: said no"
    return skipped, failed


async def _run_cases(host: Host, group: Group, jobs: Sequence[Job], found: dict[str, Presence]) -> Visit:
    """Run the cases' commands in file order, until a case is taken or a command fails."""
    by_id = {job.step.id: job for job in jobs}
    for step in (step for step in group.steps if step.case):
        case = step.case or ""
        if "case" in step.commands:
            # A step with no job is a case that was chosen in an earlier round, while only another step of its
            # group repeats. It stays chosen, and its command is not run again.
            job = by_id.get(step.id)
            answer = await host.run_condition(job, "case") if job else True
            if job and isinstance(answer, Failed):
                return [(job, failed_outcome(job, answer))]
            found[case] = Presence.LEADS if answer else Presence.ABSENT
        if found[case] == Presence.LEADS:
            break
    return []


def skipped_by_routing(steps: Sequence[Step], found: Mapping[str, Presence]) -> dict[str, str]:
    present = [step for step in steps if step.case and found.get(step.case)]
    # In a tie, max() keeps the first case, so the order in the file decides.
    taken = max(present, key=lambda step: found[step.case or ""], default=None)
    skipped = {}
    for step in steps:
        if taken and (step.otherwise or (step.case and step is not taken)):
            skipped[step.id] = f"case {taken.case} was taken"
        elif step.case and not taken:
            by_command = "case" in step.commands
            skipped[step.id] = (
                "the command of its case: said no" if by_command else f"no {step.case} in the hand-off"
            )
        elif step.when and "when" not in step.commands and not found[step.when]:
            skipped[step.id] = f"no {step.when} in the hand-off"
    return skipped
