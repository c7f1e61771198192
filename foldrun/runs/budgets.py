"""The new budget that a resume gives to a run."""

from foldrun.diagnostics import UserError
from foldrun.journal.keys import StepKey
from foldrun.journal.store import Journal
from foldrun.runs.formatting import dollars


def new_budgets(journal: Journal, run_id: str, limit: float) -> dict[str, float]:
    """The limit, by the key of each budget that it replaces: those that ran out, or else the run's."""
    exhausted = journal.ending(run_id).exhausted
    if exhausted and limit <= (spent := _spent(journal, journal.number(run_id), exhausted)):
        raise UserError(f"the new budget must be more than the {dollars(spent)} that has been spent")
    return dict.fromkeys(exhausted or [""], limit)


def _spent(journal: Journal, run: int, exhausted: list[str]) -> float:
    """The least that any of these budgets has spent, since a limit above it lets some step go on."""
    # "" is the run's own budget, which limits every step.
    if "" in exhausted:
        return journal.spent(run)
    failed = [row.record for row in journal.steps(run) if row.record.status == "failed"]
    by_flows = [journal.spent(run, StepKey(step.key)) for step in failed if step.agent in exhausted]
    by_agents = [step.cost_usd or 0 for step in failed if f"agent:{step.agent}" in exhausted]
    return min([*by_flows, *by_agents], default=0)
