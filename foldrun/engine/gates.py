"""Asking a person, or waiting for an event or a time. Until there is a decision, the effect is pending."""

import asyncio
import time
from collections.abc import Iterator

from msgspec.structs import replace

from foldrun.engine.effects import EffectRequest, Found, StandIn, taken
from foldrun.engine.job import PENDING, Failed
from foldrun.engine.run import ActiveStep
from foldrun.journal import control
from foldrun.journal.earlier_runs import EarlierRuns, Recorded, index_entry
from foldrun.journal.events import Asked, Decision
from foldrun.journal.records import Rejection, Waiting
from foldrun.journal.stored import digest, encode
from foldrun.workspace.plan import every_step

LONGEST_SLEEP = 60  # seconds; a longer `wait:` parks the run


class GateRequest(EffectRequest[Decision]):
    """A question at a gate. A rerun keeps its decision if the step's item and `shown` are the same.

    `shown` is all that the person sees, without the names of steps. With `spends_approval`, the action that
    an approval allowed is about to happen again, so only a rejection is kept. `files` is a digest of the
    files that it shows: if they change while it waits, it becomes another gate, with no decision yet.
    """

    in_replay = "either"

    def __init__(
        self,
        active: ActiveStep,
        waiting: Waiting,
        shown: object,
        *,
        seconds: float | None = None,
        spends_approval: bool = False,
        files: str = "",
    ) -> None:
        super().__init__(Decision)
        self.active, self.waiting, self._seconds, self._files = active, waiting, seconds, files
        about = ["gate", waiting.kind, shown]
        # After an `each: new` step, the digest includes which new items the run took. A decision on one set
        # of items is then not reused for another, even if the gate shows the same text.
        if ledger := active.run.ledgers.after(active.job):
            about.append(ledger)
        self.digest, self.spends_approval = digest(encode(about)), spends_approval

    async def ask(self, key: str) -> Decision | Failed:
        active, job = self.active, self.active.job
        # The gate's id includes the run's id, so that a gate id copied from an earlier run cannot decide a
        # different item's gate in this run.
        place, run = f"{job.key}\n{key}", active.run
        self.waiting.id = (
            digest(place, 4) if run.spec.format == 1 else digest(run.log.id + place + self._files, 6)
        )
        self.waiting.step = str(job.key)
        self.waiting.on_reject = self.waiting.on_reject or _what_a_rejection_ends(active)
        decision = await active.effect(key, self, self.wait)
        if isinstance(decision, Decision) and decision.reused and not decision.passes:
            again = f"`rerun --from {job.top_group}` asks again"
            active.note(f"{job.step.name}: a rejection was kept from an earlier run; {again}")
        return decision

    def given(self, stand_in: StandIn) -> Decision:
        return stand_in.decide(self.waiting)

    def reused(self, earlier: EarlierRuns) -> Found[Decision] | None:
        found = next(self.earlier_decisions(earlier), None)
        if found is None or self.was_asked() or not self.still_holds(found.value):
            return None
        return taken(found, replace(found.value, reused=True), self.digest, self.active.job.item_id)

    def entry(self, result: Decision) -> str:
        return index_entry(self.digest, self.active.job.item_id)

    def was_asked(self) -> bool:
        """Whether this run has already asked. If so, no earlier run's decision may replace the answer."""
        log = self.active.run.log
        return control.find_gate(log.journal.db, log.number, self.waiting.id) is not None

    def still_holds(self, decision: Decision) -> bool:
        return decision.verdict != "expired" and not (decision.passes and self.spends_approval)

    def earlier_decisions(self, earlier: EarlierRuns) -> Iterator[Recorded[Decision]]:
        """Earlier runs' decisions, newest first.

        Another step's count only if that step is no longer in the flow.
        """
        job, flow = self.active.job, self.active.run.plan.flow
        decisions = earlier.find(self.digest, Decision, job.key, job.item_id, any_item=False)
        for found in sorted(decisions, key=lambda found: -found.run):
            then = found.step.last.step
            if then == job.key.last.step or all(step.id != then for step in every_step(flow)):
                yield found

    async def wait(self) -> Decision | Failed:
        run, gate = self.active.run, self.waiting
        db, number = run.log.journal.db, run.log.number
        if (found := control.find_gate(db, number, gate.id)) is None:
            gate.due_at = None if self._seconds is None else time.time() + self._seconds
            run.log.queue(control.open_gate(number, gate))
            asked = Asked(f"{gate.agent} waits: {gate.question or gate.kind}")
            if self._files and run.log.journal.last_event(number, gate.step, Asked) == asked:
                run.warn(f"{gate.agent} asks again, since a file that it showed has changed")
            await self.active.log.commit("", asked)
        gate, decision = found or (gate, None)
        left = None if decision or gate.due_at is None else gate.due_at - time.time()
        if left is not None and left <= (LONGEST_SLEEP if gate.kind == "wait" else 0):
            await asyncio.sleep(left)
            # A person may have decided just before the time ran out. Only the first decision is stored, so it
            # is read back below.
            lapsed = Decision("elapsed" if gate.kind == "wait" else "expired", at=gate.due_at)
            run.log.queue(control.decide_gate(number, gate.id, lapsed))
            await run.log.writer.durable()
            _, decision = control.find_gate(db, number, gate.id) or (gate, None)
        if decision is None:
            run.report.open_gates.add(gate.id)
            return PENDING
        return replace(decision, words=run.mask(decision.words))


def _what_a_rejection_ends(active: ActiveStep) -> Rejection:
    if active.job.fan_out or active.job.frame.fan_out:
        return "skips-item"
    return "ends-run" if active.run.plan.flow.groups else "tells-program"
