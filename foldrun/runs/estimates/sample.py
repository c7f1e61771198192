"""Projects a whole run from a run of `--sample`."""

from msgspec.structs import replace

from foldrun.analysis.costs import Pricing
from foldrun.engine.run import Run
from foldrun.journal.records import Estimate
from foldrun.runs.estimates.measure import Measured
from foldrun.runs.estimates.projection import Projector
from foldrun.runs.estimates.rates import Rates
from foldrun.runs.estimates.totals import not_counted, step_estimate, total_of
from foldrun.runs.preflight import providers_foreseen
from foldrun.workspace.plan import every_step


def whole_run(run: Run, *, is_parked: bool) -> Estimate:
    plan, spec = run.plan, run.spec
    by_key = providers_foreseen(plan, spec.provider, spec.profile)[1]
    rates, measured = (
        Rates(Pricing(plan, spec.profile, spec.provider, by_key)),
        Measured(run.log.journal.db, run.log.number),
    )
    projector = Projector(measured, rates, batch=spec.batch)
    groups = projector.steps(plan.flow)
    parts = [(step, replace(p.figures, cost=p.figures.cost + p.once), p) for g in groups for step, p in g]
    notes = [*projector.notes, *not_counted(every_step(plan.flow), projector.seen, "the sample")]
    if is_parked:
        notes.append("the sample waits at a gate, and what lies beyond that is not counted yet")
    steps = [step_estimate(step, figures, part.items, part.measured) for step, figures, part in parts]
    estimate = total_of(steps, (figures for _, figures, _ in parts), notes)
    estimate.reuse_saves_usd = None  # a few items cannot tell, and `plan` looks at them all
    if spec.batch:  # the provider decides how long a batch takes
        return estimate
    estimate.seconds = round(sum(max(part.seconds for _, part in group) for group in groups), 3)
    # The sample shows only that the provider takes as many calls at once as the sample made.
    narrow = Projector(measured, rates, widest=spec.sample).steps(plan.flow)
    estimate.high_seconds = round(sum(max(part.seconds for _, part in group) for group in narrow), 3)
    return estimate
