"""Records the results of the batches that have ended, and cancels those of a run that is over."""

import asyncio
import time
from contextlib import aclosing, suppress
from itertools import chain

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.agent.model_calls import fit_to_record
from foldrun.engine.batches.calls import Batches
from foldrun.engine.batches.servers import endpoint_of, status_of
from foldrun.journal import batches as stored
from foldrun.journal.batches import Batch, BatchedCall
from foldrun.journal.events import Answered, Lost, Unanswered
from foldrun.journal.keys import StepKey
from foldrun.journal.records import BatchChanged
from foldrun.journal.run_log import RunLog, StepLog
from foldrun.journal.step_totals import add_call, clear_totals
from foldrun.providers.batches import BatchStatus, Result
from foldrun.providers.endpoint import Endpoint
from foldrun.providers.errors import Fault
from foldrun.providers.wires import JsonObject

CANCEL_SECONDS = 8  # how long a cancelled batch is waited for; OpenAI may take ten minutes
CANCEL_POLL_SECONDS = 0.5
CANCELLED = "its batch was cancelled at the provider; resume the run to send the call again"


async def collect(batches: Batches) -> None:
    """A batch that cannot be reached stays open, since sending its calls again might pay for them twice."""
    run = batches.run
    for batch in list(batches.state.batches):
        try:
            endpoint = _endpoint(batches, batch)
        except UserError as error:
            batches.notes.append(str(error))
            continue
        try:
            await _collect_if_ended(batches, endpoint, batch)
        except Fault as fault:
            batches.notes.append(why_unreachable(endpoint, fault, run.log.id))
    await run.log.writer.durable()
    batches.read_open_calls()


async def cancel(batches: Batches) -> None:
    """Cancels the open batches, and records the replies that they had already been billed for."""
    deadline = time.monotonic() + CANCEL_SECONDS
    asked = [(batch, await _cancel(batches, batch)) for batch in list(batches.state.batches)]
    for batch, endpoint in asked:
        with suppress(Fault):
            while endpoint and not await _collect_if_ended(batches, endpoint, batch):
                if time.monotonic() > deadline or not batch.id:
                    break
                await asyncio.sleep(CANCEL_POLL_SECONDS)


async def update_step_totals(log: RunLog) -> None:
    """A step counts a batch's replies when it is next walked, and those of an ended run may never be."""
    await log.writer.durable()
    for row in chain(log.journal.open_steps(log.number), log.journal.failed_steps(log.number)):
        bodies = (event.body for event in log.journal.events_of_step(log.number, row.record.key))
        if calls := [body for body in bodies if isinstance(body, Answered | Lost)]:
            clear_totals(row)
            for call in calls:
                add_call(row, call)
            row.record.reused &= row.record.cost_usd == 0
            log.save(row)
            await log.writer.keep_up()
    await log.writer.durable()


def why_unreachable(endpoint: Endpoint, fault: Fault, run_id: str) -> str:
    hint = f"check that the key is the one that sent it; `foldrun stop {run_id}` gives it up"
    words = f"a batch could not be looked up: {endpoint.batch_api.error(fault).message}"
    return words if fault.retryable else f"{words} ({hint})"


async def close_batch(batches: Batches, endpoint: Endpoint | None, batch: Batch, *files: str) -> None:
    """The batch's calls are free to be sent again. Its files are deleted once its results are on disk."""
    log = batches.run.log
    if not batch.collected:
        batch.collected, batch.files = True, [*filter(None, [batch.upload, *files])]
        for statement in stored.delete_calls(log.number, batch):
            log.queue(statement)
        if endpoint and not (batch.upload or batch.id):
            with suppress(Fault):
                batch.files = await endpoint.batch_api.uploads_of(batch.token)
    if endpoint and batch.files:
        batches.save()
        await log.writer.durable()
        for file in batch.files:
            try:
                await endpoint.batch_api.delete(file)
            except Fault as fault:
                if fault.retryable:
                    return  # the batch stays on the record, so the next collection tries again
                batches.run.warn(f"{file} could not be deleted: {endpoint.batch_api.error(fault).message}")
    batches.state.batches.remove(batch)
    batches.save()


def _endpoint(batches: Batches, batch: Batch) -> Endpoint:
    run = batches.run
    return endpoint_of(batch, run.resources.models.providers, run.plan, run.spec)


async def _cancel(batches: Batches, batch: Batch) -> Endpoint | None:
    """None if the batch had to be given up."""
    batch.cancelled = True
    batches.save()
    await batches.run.log.writer.durable()
    try:
        endpoint = _endpoint(batches, batch)
    except UserError as error:
        why = error.message
    else:
        try:
            status = None if batch.collected else await _status(batches, endpoint, batch)
            if status and batch.id and not status.ended:
                await endpoint.batch_api.cancel(batch.id)
            return endpoint
        except Fault as fault:
            why = endpoint.batch_api.error(fault).message
            if fault.status != 404:
                batches.notes.append(f"the batch {batch.id} could not be cancelled: {why}")
                return endpoint
    batches.run.warn(f"the batch {batch.id} was given up, and may still be billed: {why}")
    await close_batch(batches, None, batch)
    return None


async def _status(batches: Batches, endpoint: Endpoint, batch: Batch) -> BatchStatus | None:
    """Also saves the id of a batch that was made just before a crash."""
    status = await status_of(batch, endpoint, batches.state)
    if status and status.id and not batch.id:
        batch.id = status.id
        batches.save()
    return status


async def _collect_if_ended(batches: Batches, endpoint: Endpoint, batch: Batch) -> bool:
    status = None if batch.collected else await _status(batches, endpoint, batch)
    if status and not status.ended:
        return False
    if status:
        await _Collection(batches, endpoint, batch).record(status)
        batches.run.watch(BatchChanged(batch.token, batch.agent, batch.count, "ended", status.answered))
    await close_batch(batches, endpoint, batch, *(status.files if status else ()))
    return True


class _Collection:
    """Writes one ended batch's results to the journal. After a crash it skips those already there."""

    def __init__(self, batches: Batches, endpoint: Endpoint, batch: Batch) -> None:
        self._batches, self._endpoint, self._batch, self._log = batches, endpoint, batch, batches.run.log
        self._was_begun = batch.collections > 0

    async def record(self, status: BatchStatus) -> None:
        batch, log = self._batch, self._log
        if status.failure and self._sends_fewer(status):
            return
        await log.writer.durable()  # so that what an earlier try recorded can be read
        batch.collections += 1
        self._batches.save()
        calls = stored.calls_of(log.journal, log.number, batch)
        seen, replies = bytearray(len(calls)), 0
        async with aclosing(self._endpoint.batch_api.results(status)) as results:
            async for call_id, result in results:
                token, _, place = call_id.partition("-")
                if token != batch.token or not place.isdecimal():
                    continue
                if (at := int(place)) < len(calls) and not seen[at]:
                    seen[at] = True
                    # A string result is no reply: the call expired or was cancelled.
                    if not isinstance(result, str):
                        replies += 1
                    await self._record(calls[at], result)
        if replies < status.answered:
            raise Fault("down", f"it gave {replies:,} of the batch's {status.answered:,} replies")
        for call in (call for call, was_seen in zip(calls, seen, strict=True) if not was_seen):
            await self._record(call, status.failure or ("cancelled" if status.cancelled else "expired"))

    def _sends_fewer(self, status: BatchStatus) -> bool:
        """After a batch that was over the account's limit, its calls go half as many at a time."""
        limits, batch = self._batches.state.queue_limits, self._batch
        if not status.is_over_limit or batch.count == 1:
            limits.pop(batch.server, None)
            return False
        limits[batch.server] = min(batch.count // 2, limits.get(batch.server, batch.count))
        name = self._endpoint.name
        self._batches.run.warn(f"{name} limits the tokens in its queue, so smaller batches went in turn")
        return True

    async def _record(self, call: BatchedCall, result: Result) -> None:
        batches, batch, log = self._batches, self._batch, self._log
        step, lost = StepKey(call.step), f"{call.key}/lost-{batch.token}"
        if self._was_begun and any(
            event.key in (call.key, lost) for event in log.journal.events_of_step(log.number, step)
        ):
            return
        if isinstance(result, dict):
            try:
                self._record_reply(step, call, result)
            except Fault as fault:
                StepLog(log, step).write(lost, Lost(None, call.worst or None))
                log.charge(None, call.worst or None, 0)
                words = str(self._endpoint.batch_api.error(fault, call.model))
                batches.record_unanswered(call, Unanswered("failed", words), batch.token)
        elif isinstance(result, Fault):
            why = Unanswered(result.kind, result.words, result.status, result.hint)
            batches.record_unanswered(call, why, batch.token)
        elif not batch.cancelled:
            why = Unanswered("expired") if result == "expired" else Unanswered("failed", CANCELLED)
            batches.record_unanswered(call, why, batch.token)
        await log.writer.keep_up()

    def _record_reply(self, step: StepKey, call: BatchedCall, body: JsonObject) -> None:
        endpoint = self._endpoint
        reply = fit_to_record(self._batches.run, endpoint.batch_api.reply(body, call.model))
        # The reply may report the batch service tier. `cost_in_batch` applies the batch discount itself, so
        # the tier is reset to avoid discounting twice.
        usage = reply.usage and replace(reply.usage, service_tier="standard")
        cost, saved = endpoint.cost_in_batch(call.model, usage)
        answered = Answered(
            reply,
            call.model,
            cost,
            endpoint.name,
            call.effort,
            # The cost is None if the model's price was removed while the batch ran. Budgets then count the
            # worst case.
            worst=call.worst if cost is None else 0,
            memory=call.memory,
            cache_saved=endpoint.cache_saving(call.model, usage),
            batch_saved=saved,
        )
        StepLog(self._log, step).write(call.key, answered, call.entry)
        self._log.charge(reply.usage, cost, answered.worst)
