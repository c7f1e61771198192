"""Collects the batches that outlast their run, since a provider may take minutes to cancel one."""

from foldrun.engine.batches.calls import Batches
from foldrun.engine.batches.collect import cancel, collect, update_step_totals
from foldrun.engine.run import Resources, Run
from foldrun.engine.steering import Inbox
from foldrun.journal.records import Notice, Watcher
from foldrun.journal.run_log import RunLog
from foldrun.journal.store import Journal
from foldrun.runs.endings import savings
from foldrun.workspace.plan import Plan


async def collect_leftovers(journal: Journal, run_id: str, plan: Plan, watch: Watcher, *, stop: bool) -> None:
    """Records their cost and deletes their files. No step runs, so no trigger or notification repeats.

    The caller holds the run's lock. Only with `stop` is a batch waited for, or given up if it is not found.
    """
    resources, log = Resources(run_id, plan, journal.spec(run_id), watch), RunLog(journal, run_id)
    try:
        batches = Batches(run := Run(resources, log, watch, Inbox(log)))
        await (cancel if stop else collect)(batches)
        await update_step_totals(log)
        ending = journal.ending(run_id)
        ending.saved = savings(log)
        ending.lasting_notes = list(dict.fromkeys([*ending.lasting_notes, *run.report.notes]))
        log.amend(ending)
        for note in batches.notes:
            watch(Notice(run.mask(note)))
    finally:
        log.writer.close()
        await resources.aclose()
