"""A fan-out: items pulled through a bounded set of workers."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from math import ceil

from msgspec import convert
from msgspec.structs import replace

from foldrun.engine.job import NOTHING_NEW, Failed, Job, Share, failed_outcome
from foldrun.engine.run import ActiveStep, Run
from foldrun.engine.steps.attempts import SETTLED, StepWork, run_step, skip
from foldrun.engine.steps.identity import Identities, ItemList
from foldrun.engine.steps.item_rows import row_sources
from foldrun.engine.steps.items import listed_items
from foldrun.journal.events import Dropped, Items, Outcome, Pick, ResultRef
from foldrun.journal.items import Item
from foldrun.journal.keys import StepKey
from foldrun.journal.records import FanOutBegan, FanOutEnded
from foldrun.journal.run_log import StepLog
from foldrun.workspace.plan import (
    CLI_WIDTH,
    DEFAULT_WIDTH,
    AgentStep,
    BaseStep,
    CliStep,
    FanOut,
    declared_steps,
    is_pipeline,
)

FAILURES_IN_A_ROW = 20


async def run_fan_out(
    run: Run,
    job: Job,
    each: FanOut,
    body: StepWork,
    identities: Identities,
    instances: "Callable[..., Instances]",
    shares: Items | None = None,
) -> Outcome:
    """`shares` are given for a level of a fold, and stand in for items."""
    active = ActiveStep(run, job)
    log, recorded = active.log, active.log.get("outcome", Outcome)
    if recorded and recorded.status != "parked":
        if recorded.status != "failed" or log.has(SETTLED) or not run.retries_failures:
            _note_dropped(active, log.get("dropped", Dropped))
            return recorded
        log.write("outcome", Outcome(status="parked"))  # replaces the old failure for later resumes
    outcome = await _run_items(active, each, body, identities, instances, shares)
    has_rows = outcome.status == "skipped" or (outcome.ref and outcome.ref.fanned)
    if job.step.saves and has_rows and not (run.replay or outcome.nothing_new):
        from foldrun.engine.steps.save import save_items

        if (failed := await save_items(run, job)) and outcome.status != "failed":
            outcome = replace(outcome, status="failed", error=failed.reason, picks=())
    if outcome.status not in ("parked", "skipped"):
        log.write("outcome", outcome)
    return outcome


async def _run_items(
    active: ActiveStep,
    each: FanOut,
    body: StepWork,
    identities: Identities,
    instances: "Callable[..., Instances]",
    shares: Items | None,
) -> Outcome:
    run, job = active.run, active.job
    # If the step has a gate, the items that the gate showed are used instead of being listed again.
    shown = run.log.journal.last_event(run.log.number, job.key, Items) if job.step.gates else None
    listed = shares or shown or await listed_items(active, each)
    if isinstance(listed, Failed):
        return failed_outcome(job, listed)
    if not listed.values:
        skip(run, job, NOTHING_NEW if each.new else "there were no items")
        return Outcome(status="skipped", nothing_new=each.new)
    if isinstance(items := await identities.recognise(active, each, listed), Failed):
        if items.cause == "parked":
            active.row.record.status = "waiting"
            active.save()
            return Outcome(status="parked")
        active.fail(items)
        return failed_outcome(job, items)
    run.log.forget(job.key)
    if listed.dropped or listed.notes:
        active.log.write("dropped", dropped := Dropped(listed.dropped, listed.notes))
        _note_dropped(active, dropped)
    depth = job.results.depth if job.results else 0
    frame = replace(
        job.frame,
        hidden=job.frame.hidden.union(listed.sources),
        fan_out=job.frame.fan_out or job.key,
        shared_depth=job.frame.shared_depth if shares else depth,
    )
    run.inbox.fan_outs_began[job.key] = time.time()
    return await instances(run, replace(job, frame=frame), each, active.log, items).run(body)


def instance_of(job: Job, item: Item) -> Job:
    is_share = job.step.each is None
    return replace(
        job,
        key=job.key.for_item(item.index),
        position=f"{job.position}.{item.index:07}",
        frame=job.frame if is_share else replace(job.frame, item=item, file=item.file or job.frame.file),
        share=convert(item.value, Share) if is_share else None,
        fan_out=job.key,
    )


def width_of(run: Run, step: BaseStep, parallel: int | None) -> int:
    """How many items the step takes at once."""
    candidate = run.candidate(step) if isinstance(step, AgentStep) else None
    if candidate and parallel and isinstance(step, AgentStep):
        for possible in run.resources.models.candidates(step.model):
            possible.endpoint.widen(parallel)
    if parallel or not candidate:
        return parallel or (CLI_WIDTH if isinstance(step, CliStep) else DEFAULT_WIDTH)
    return candidate.endpoint.concurrency


def limit_key(run: Run, step: BaseStep, key: StepKey) -> Hashable:
    """Names the limit on a pipeline's step. Steps with no `parallel:` share their model's."""
    shared = run.candidate(step) if isinstance(step, AgentStep) and not step.at_once else None
    return (shared.endpoint, shared.model) if shared else key.declared


class Instances:
    def __init__(self, run: Run, job: Job, each: FanOut, log: StepLog, items: ItemList) -> None:
        self._run, self._job, self._each, self._log, self._items = run, job, each, log, items
        self._tolerated = each.tolerate
        if each.tolerate_percent is not None:
            share = len(items) * each.tolerate_percent / 100
            # A sample rounds up. Otherwise 2% of 20 items would tolerate no failure, though the whole run
            # would tolerate many.
            self._tolerated = max(each.tolerate or 0, ceil(share) if run.spec.sample else int(share + 1e-9))
        self._completed = self._skipped = self._failed = self._in_a_row = 0
        self._again = self._stops = self._parked = self._overflow = False
        self._first_failure: tuple[int, Outcome] | None = None
        self._final: Outcome | None = None
        self._proven = asyncio.Event()  # starts the spare workers, once enough items have succeeded
        self._handed_back: list[int] = []  # items that a cluster's worker was given and did not start
        self._picks: list[tuple[int, tuple[Pick, ...]]] = []
        self._stages = list(declared_steps(job.step.flow)) if is_pipeline(job.step) else []

    async def run(self, body: StepWork) -> Outcome:
        run, job, total = self._run, self._job, len(self._items)
        done = self._finished_earlier()
        self._skipped = sum(done.values())
        self._completed = len(done) - self._skipped
        outermost = job.frame.fan_out == job.key
        # An eval needs the size of nested fan-outs too, to assign its given replies to the items.
        if outermost or run.stand_in:
            run.watch(FanOutBegan(str(job.key), job.step.name, job.step.group, total, len(done)))
        waiting = (index for index in range(1, total + 1) if job.key.for_item(index) not in done)
        async with asyncio.TaskGroup() as workers:
            width = min(self.width(), total - len(done))
            for _ in range(width):
                workers.create_task(self.work(waiting, body))
            for _ in range(min(self.spare_workers(width), total - len(done) - width)):
                workers.create_task(self._work_once_proven(waiting, body))
        unstarted = 0
        for index in chain(self._handed_back, waiting):
            unstarted += 1
            if not run.log.saved(job.key.for_item(index)):
                skip(run, self._instance(index), "the fan-out had stopped")
        if self._parked and self._halted() and run.batches and run.batches.withdraw(job.key):
            self._parked = False
        outcome = self._outcome(unstarted)
        if outermost:
            counts = self._completed, self._failed, outcome.status == "failed", self._skipped
            is_batched = bool(self._parked and run.batches and run.batches.has_calls_of(job.key))
            run.watch(FanOutEnded(str(job.key), *counts, is_batched))
        return outcome

    def _finished_earlier(self) -> dict[StepKey, bool]:
        """The instances that finished before a resume, and whether each was skipped."""
        log = self._run.log
        finished = log.journal.plainly_finished(log.number, self._job.key) if log.resumed else ()
        return {key: is_skipped for key, is_skipped in finished if not key.taken_over}

    def width(self) -> int:
        if self._stages:
            return max(width_of(self._run, stage, stage.at_once) for stage in self._stages)
        return width_of(self._run, self._job.step, self._each.parallel)

    def spare_workers(self, width: int) -> int:
        """Extra workers keep the provider busy while replies go to disk.

        They wait in line for the provider, so a step with a `timeout:` gets none: it would count that wait.
        A pipeline has enough to fill every step's limit, and twice as many to wait between the steps.
        """
        if self._stages:
            run = self._run
            limits = {limit_key(run, s, StepKey(s.id)): width_of(run, s, s.at_once) for s in self._stages}
            return 0 if any(stage.timeout for stage in self._stages) else 3 * sum(limits.values()) - width
        step = self._job.step
        return width // 8 if isinstance(step, AgentStep) and not (self._each.parallel or step.timeout) else 0

    async def _work_once_proven(self, waiting: Iterator[int], body: StepWork) -> None:
        await self._proven.wait()
        await self.work(waiting, body)

    async def work(self, waiting: Iterator[int], body: StepWork) -> None:
        while not self._halted() and (index := next(waiting, None)):
            self._count(index, await run_step(self._run, self._instance(index), body))
            if self._completed + self._skipped >= (1 if self._stages else FAILURES_IN_A_ROW):
                self._proven.set()
            await self._run.log.writer.keep_up()
        self._proven.set()

    def _instance(self, index: int) -> Job:
        return instance_of(self._job, self._items.item(index))

    def _count(self, index: int, outcome: Outcome) -> None:
        if outcome.status == "parked":
            self._parked, self._in_a_row = True, 0
            return
        self._stops |= outcome.stops
        self._again |= outcome.status == "again"
        if outcome.picks:
            self._picks.append((index, outcome.picks))
        if outcome.status != "failed":
            self._skipped += outcome.status == "skipped"
            self._completed += outcome.status != "skipped"
            self._in_a_row = 0
            return
        self._overflow |= outcome.overflow
        self._failed += 1
        self._in_a_row += 1
        if outcome.final and not self._final:
            self._final = outcome
        if self._first_failure is None or index < self._first_failure[0]:
            self._first_failure = (index, outcome)

    def _halted(self) -> bool:
        passed = self._tolerated is not None and self._failed > self._tolerated
        # A fold stops at the first overflow of the context window, then starts again with smaller shares.
        is_too_large = self._overflow and self._job.step.each is None
        return passed or is_too_large or self._final is not None or self._in_a_row >= FAILURES_IN_A_ROW

    def _outcome(self, unstarted: int) -> Outcome:
        if self._parked and not self._final:
            return Outcome(status="parked")
        job, total = self._job, len(self._items)
        row = row_sources(job.step) if is_pipeline(job.step) else ()
        # A fan-out whose items were all skipped still counts as having a result, so that the next step is not
        # handed an older group's.
        produced = self._completed + self._skipped > 0
        ref = ResultRef(
            key=job.key, agent=job.step.name, fanned=True, produced=produced, json=job.step.json, row=row
        )
        if self._first_failure:
            index, first = self._first_failure
            count = f"{self._failed:,} of {total:,} items failed"
            if self._final or unstarted or self._failed > (self._tolerated or 0):
                count += f" and {unstarted:,} were not started" if unstarted else ""
                if produced and job.step.each and self._tolerated is None and not (self._final or unstarted):
                    count += ", and there is no `tolerate:`"
                cause = self._final.error if self._final else f"item {index}: {first.error}"
                return Outcome(
                    status="failed",
                    ref=ref,
                    error=f"{count}; {cause}",
                    final=bool(self._final),
                    rejected=bool(self._final and self._final.rejected),
                    overflow=self._overflow,
                )
            self._run.note(self._log, f"{job.step.name}: {count}, within `tolerate:`")
        picks = tuple(pick for _, picks in sorted(self._picks, key=lambda pair: pair[0]) for pick in picks)
        return Outcome(
            status="again" if self._again else "completed", ref=ref, stops=self._stops, picks=picks
        )


def _note_dropped(active: ActiveStep, dropped: Dropped | None) -> None:
    if not dropped:
        return
    for text in dropped.notes:
        active.note(text)
    if dropped.items:
        noun = "item" if dropped.items == 1 else "items"
        active.note(f"{active.job.step.name}: `max:` dropped {dropped.items:,} {noun}")
