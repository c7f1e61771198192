"""Sends the queued calls, in as few batches as the limits allow, and never makes one batch twice."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Iterator

from foldrun.engine.batches.calls import Batches
from foldrun.engine.batches.collect import close_batch
from foldrun.engine.batches.reserve import cut_to_budgets
from foldrun.engine.batches.servers import status_of
from foldrun.engine.batches.spool import QueuedCall
from foldrun.journal import batches as stored
from foldrun.journal.batches import Batch
from foldrun.journal.events import Unanswered
from foldrun.journal.keys import StepKey
from foldrun.journal.records import BatchChanged
from foldrun.providers.batches import NO_SUCH_API, BatchApi, LargeBody, may_have_acted
from foldrun.providers.endpoint import Endpoint
from foldrun.providers.errors import Fault

RETRY_SECONDS = (0.5, 2, 8)
LONGEST_RETRY_SECONDS = 60
FRAMING_BYTES = 128  # an upper bound on what a line of the batch file adds to a request's body


async def submit(batches: Batches) -> None:
    cut_to_budgets(batches)
    state = batches.state
    for (endpoint, _), queue in batches.spool.queues.items():
        if limit := state.queue_limits.get(endpoint.server):
            # The provider limits how many calls this account may have queued, so only one batch of that size
            # is open at a time. The calls dropped here are queued again the next time the flow is walked.
            is_full = any(batch.server == endpoint.server for batch in state.open)
            del queue[0 if is_full else limit :]
        for calls in _split(endpoint.batch_api, queue):
            if fault := await _send(batches, endpoint, calls):
                _give_back(batches, endpoint, calls, fault)
                break


def _split(api: BatchApi, queue: list[QueuedCall]) -> Iterator[list[QueuedCall]]:
    start = size = 0
    for index, queued in enumerate(queue):
        size += queued.size + FRAMING_BYTES
        if index > start and (index - start == api.most_calls or size > api.most_bytes):
            yield queue[start:index]
            start, size = index, queued.size + FRAMING_BYTES
    if queue:
        yield queue[start:]


async def _send(batches: Batches, endpoint: Endpoint, calls: list[QueuedCall]) -> Fault | None:
    """Gives the fault if the batch is known not to have been made."""
    run, log = batches.run, batches.run.log
    reserved: defaultdict[str, float] = defaultdict(float)
    for queued in calls:
        for budget in queued.budgets:
            reserved[budget.scope] += queued.call.worst
    batch = Batch(
        token=os.urandom(8).hex(),
        server=endpoint.server,
        provider=run.spec.provider,
        agent=calls[0].agent,
        step=str(StepKey(calls[0].call.step).without_items),
        count=len(calls),
        sent_at=time.time(),
        reserved=dict(reserved),
    )
    for statement in stored.save_calls(log.number, batch, [queued.call for queued in calls]):
        log.queue(statement)
    batches.state.batches.append(batch)
    batches.save()
    await log.writer.durable()
    lines = batches.spool.lines(endpoint.batch_api, batch.token, calls)
    for delay in (*RETRY_SECONDS, None):
        if not (fault := await _try_once(batches, endpoint, batch, lines)):
            run.watch(BatchChanged(batch.token, batch.agent, batch.count, "sent"))
            return None
        if delay is None or not fault.retryable or fault.status in NO_SUCH_API:
            break
        await asyncio.sleep(min(max(delay, fault.wait or 0), LONGEST_RETRY_SECONDS))
    if fault and fault.status in NO_SUCH_API:
        batches.state.without_api.append(endpoint.server)
    await close_batch(batches, endpoint, batch)
    return fault


async def _try_once(batches: Batches, endpoint: Endpoint, batch: Batch, lines: LargeBody) -> Fault | None:
    api, writer = endpoint.batch_api, batches.run.log.writer
    try:
        if not batch.upload and (upload := await api.upload(batch.token, lines)):
            batch.upload = upload
            batches.save()
            await writer.durable()
    except Fault as fault:
        return fault
    try:
        batch.id = (await api.create(batch.token, lines, batch.upload)).id
    except Fault as fault:
        if not may_have_acted(fault):
            return fault
        try:
            if (found := await status_of(batch, endpoint, batches.state)) is None:
                return fault
        except Fault as unlisted:
            # A server that cannot list batches has no batch API, so the send failed. After any other error
            # the batch may exist, so it stays on record and is looked for again later.
            return unlisted if unlisted.status in NO_SUCH_API else None
        batch.id = found.id
    batches.save()
    await writer.durable()
    return None


def _give_back(batches: Batches, endpoint: Endpoint, calls: list[QueuedCall], fault: Fault) -> None:
    batches.walks_again = True
    if fault.status in NO_SUCH_API:
        return
    error = endpoint.batch_api.error(fault, calls[0].call.model)
    hint = error.hint if fault.kind != "rejected" else "`batch: false` sends the calls directly"
    why = Unanswered("failed", f"the batch was not taken: {error.message} ({hint})")
    for queued in calls:
        batches.record_unanswered(queued.call, why)
