"""Projects a whole run from a run of `--sample`."""

from foldrun.engine.run import Run
from foldrun.journal.records import Estimate
from foldrun.runs.estimates.figures import not_counted, step_estimate, total_of
from foldrun.runs.estimates.measure import Measured
from foldrun.runs.estimates.projection import ProjectedPart, Projector
from foldrun.runs.estimates.rates import Rates
from foldrun.runs.preflight import providers_foreseen
from foldrun.workspace.plan import Step, every_step


def whole_run(run: Run, *, is_parked: bool) -> Estimate:
    plan, spec = run.plan, run.spec
    by_key = providers_foreseen(plan, spec.provider, spec.profile)[1]
    rates = Rates(plan, spec.profile, spec.provider, by_key)
    measured = Measured(run.log.journal.db, run.log.number)
    projector = Projector(measured, rates, batch=spec.batch)
    groups = projector.steps(plan.flow)
    parts = [pair for group in groups for pair in group]
    notes = [*projector.notes, *not_counted(every_step(plan.flow), projector.seen, "the sample")]
    if is_parked:
        notes.append("the sample waits at a gate, and what lies beyond that is not counted yet")
    steps = [step_estimate(step, part.total, part.items, part.measured) for step, part in parts]
    estimate = total_of(steps, (part.total for _, part in parts), notes)
    # A sample is too small to estimate reuse. `foldrun plan` does that from all items.
    estimate.reuse_saves_usd = None
    if spec.batch:  # the provider decides how long a batch takes
        return estimate
    estimate.seconds = _seconds(groups)
    # The high estimate assumes no more parallel calls than the sample had, since the provider has not been
    # seen to accept more.
    estimate.high_seconds = _seconds(Projector(measured, rates, widest=spec.sample).steps(plan.flow))
    return estimate


def _seconds(groups: list[list[tuple[Step, ProjectedPart]]]) -> float:
    return round(sum(max(part.seconds for _, part in group) for group in groups), 3)
