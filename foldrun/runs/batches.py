"""A run's batches while no step runs: waits for a parked run's, and collects those that outlast a run."""

import asyncio
import time

from foldrun.diagnostics import UserError
from foldrun.engine.batches.calls import Batches
from foldrun.engine.batches.collect import cancel, collect, update_step_totals, why_unreachable
from foldrun.engine.batches.servers import endpoint_of, status_of
from foldrun.engine.inbox import Inbox
from foldrun.engine.run import Resources, Run
from foldrun.journal.batches import BatchState, state_of
from foldrun.journal.records import BatchChanged, Notice, Watcher
from foldrun.journal.run_log import RunLog
from foldrun.journal.store import Journal
from foldrun.providers.choice import Variables
from foldrun.providers.errors import Fault
from foldrun.providers.registry import Providers
from foldrun.runs.endings import savings
from foldrun.runs.read import NOT_ENDED, summary
from foldrun.system.secrets import Secrets
from foldrun.workspace.plan import Plan

FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 1.0, 60.0
JOURNAL_POLL_SECONDS = 0.5


class BatchWait:
    """It only reads, so the run stays free to be decided or stopped."""

    def __init__(self, journal: Journal, run_id: str, plan: Plan, watch: Watcher) -> None:
        self._journal, self._run_id, self._plan, self._watch = journal, run_id, plan, watch
        self._secrets = Secrets(plan.root)
        self._providers = Providers(
            Variables.of(self._secrets), self._secrets.withhold, lambda *_: None, plan.root
        )

    async def until_one_ends(self) -> bool:
        """True if the run can now go on. False if it has no batch left, because another process had it."""
        journal, run_id = self._journal, self._run_id
        number = journal.number(run_id)
        # Back off by the number of failed tries to read a batch's results. Such a batch has already ended, so
        # it would otherwise be retried every second.
        failed = max((batch.collections for batch in state_of(journal, number).open), default=0)
        delay = FIRST_POLL_SECONDS * 2 ** min(failed, 10)
        try:
            while True:
                due = time.monotonic() + min(delay, LONGEST_POLL_SECONDS)
                # While another process has the run, that one looks after its batches.
                while (left := due - time.monotonic()) > 0 or summary(journal, run_id).status == "running":
                    await asyncio.sleep(min(left, JOURNAL_POLL_SECONDS) if left > 0 else JOURNAL_POLL_SECONDS)
                    if journal.summary(run_id).status not in NOT_ENDED:
                        return False
                if not (state := state_of(journal, number)).open:
                    return False
                if await self._has_ended(state):
                    return True
                delay = min(delay * 1.5, LONGEST_POLL_SECONDS)
        finally:
            await self._providers.aclose()

    async def _has_ended(self, state: BatchState) -> bool:
        spec = self._journal.spec(self._run_id)
        for batch in state.open:
            endpoint = endpoint_of(batch, self._providers, self._plan, spec)
            try:
                status = await status_of(batch, endpoint, state)
            except Fault as fault:
                words = self._secrets.mask(why_unreachable(endpoint, fault, self._run_id))
                if not fault.retryable:
                    raise UserError(words) from None
                self._watch(Notice(words))
                continue
            if status is None or status.ended or status.id != batch.id:
                return True
            self._watch(
                BatchChanged(batch.token, batch.agent, batch.count, "waiting", status.done, batch.sent_at)
            )
        return False


async def collect_leftovers(journal: Journal, run_id: str, plan: Plan, watch: Watcher, *, stop: bool) -> None:
    """Records the cost of an ended run's batches, which a provider may take minutes to cancel.

    Their files are deleted. No step runs, so no trigger or notification repeats.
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
