"""Outward calls: each is made at most once within a run and its reruns, unless a person says otherwise.

A call is known by its tool, its item and what it sends. Where a step stands in the flow plays no part.
Under `each: new`, later runs remember it too: see `ledgers.py`.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from foldrun.engine.gates import GateRequest
from foldrun.engine.job import Failed
from foldrun.engine.run import ActiveStep
from foldrun.journal import outward
from foldrun.journal.events import Decision, Ran
from foldrun.journal.items import levels_of
from foldrun.journal.outward import Entry, Send
from foldrun.journal.records import Waiting
from foldrun.journal.stored import digest
from foldrun.messages import Json
from foldrun.workspace.item_keys import fields_of
from foldrun.workspace.plan import AgentStep, Flow, FlowStep, every_step, tools_of

UNKNOWN = (
    "{tool} was cut off in mid-call, so it may or may not have taken effect. If it did, answer with its "
    "result. If it did not, approve to call it again, or reject to leave it."
)
DIFFERENT = (
    "{tool} has already been called here with something different. Approve to send this as well. To go on "
    "without sending, answer with a result. Rejecting makes the call fail."
)
RENAMED = (
    "A call has already gone out through {old}, which the flow no longer uses. Approve to send this through "
    "{tool} as well, or answer to give the step a result without sending."
)
NOT_SENT = Ran(False)


class OutwardCall(Struct, frozen=True):
    tool: str
    digest: str  # a digest of what the call sends, excluding the item
    shown: str  # what the call sends, as shown to a person
    item: Json = None  # the item's fields, if it sends those too
    declared: str = ""  # the name of the tool's definition
    format_1_digest: str = ""  # the digest that journal format 1 gave this call, if it differs


async def send_once(
    active: ActiveStep,
    key: str,
    call: OutwardCall,
    perform: Callable[[str], Awaitable[Ran]],
    permit: Callable[[], Awaitable[Ran | Failed | None]] | None = None,
) -> Ran | Failed:
    """`perform` gets the idempotency key. `permit` may refuse a call that is really about to go out.

    The caller must record the result before it awaits anything, so that one commit holds both.
    """
    log, ending = active.run.log, active.job.frame.ending
    # An `always:` step sends again each time the run ends, so its calls are recorded under that ending's id.
    entered = replace(call, tool=f"{call.tool} {ending.id}", declared="") if ending else call
    while True:
        history = _History(active, key, entered)
        if history.own and history.own.result:
            return history.own.result
        if not (history.same or ending):
            await history.look_at_other_depths()
        known, decided = None, None
        if history.same and history.same.result:
            known = replace(history.same.result, reused=True)
        elif history.same and ending:
            return Ran(False, reason=f"{call.tool} was cut off in mid-call, and is not called again")
        elif not ending and (history.same or history.differs or history.other_tool):
            decided = await _ask(active, key, call, history)
            if not isinstance(decided, Decision):
                return decided
            known = Ran(True, decided.words) if decided.verdict == "answered" else None
        elif permit and (refusal := await permit()):
            return refusal
        entry = history.next_entry(known)
        if history.same and decided:
            log.queue(outward.set_result(history.same, known or NOT_SENT))
        log.queue(outward.add(entry))
        await log.writer.durable()
        # Another step, worker or rerun may have added a call since the history was read.
        if outward.was_added(log.journal.db, entry):
            break
    if known:
        if known.reused:
            active.note(f"{call.tool} had already made this call, and was not called again")
        return known
    _note_overlap(active, entered.tool)
    ran = await perform(entry.send.idempotency_key)
    if not ran.unsure:
        log.queue(outward.set_result(entry, ran if ran.passed else NOT_SENT))
    return ran


def _note_overlap(active: ActiveStep, tool: str) -> None:
    """A call for another set of new items goes out, but its recipient may have heard of some of them."""
    run, job = active.run, active.job
    for run_id, ledger in run.ledgers.of_other_sets(job):
        calls = outward.entries(run.log.journal.db, ledger, [job.item_id])
        if any(entry.tool == tool and entry.may_have_gone_out for entry in calls):
            active.note(
                f"{tool} was called for this set of items, and run {run_id} had called it for some of them"
            )


async def _ask(
    active: ActiveStep, key: str, call: OutwardCall, history: "_History"
) -> Decision | Ran | Failed:
    """A decision that lets the step go on, or else what the step gets instead."""
    cut_off = history.same
    if cut_off:
        text = UNKNOWN.format(tool=call.tool)
    elif history.differs:
        text = DIFFERENT.format(tool=call.tool)
    else:
        text = RENAMED.format(tool=call.tool, old=history.other_tool)
    waiting = Waiting(
        agent=active.row.record.agent, kind="outward", question=text, preview=call.shown, resends=True
    )
    if isinstance(active.job.step, AgentStep):
        waiting.tool, waiting.on_reject = call.tool, "tells-agent"
    elif not active.job.frame.item:
        waiting.on_reject = "fails-step"
    question = GateRequest(active, waiting, [text, call.digest], spends_approval=True)
    decision = await question.ask(f"{key}/unknown-{cut_off.send.id}" if cut_off else f"{key}/instead")
    if isinstance(decision, Decision) and not decision.passes:
        again = " again, after an earlier call" if history.differs and not cut_off else ""
        reason = f"a person chose not to have {call.tool} called{again}. {decision.words}".strip()
        return Ran(False, reason=reason, declined=True)
    return decision


class _History:
    """The item's calls of the tool so far, as they bear on the call that is about to be made."""

    def __init__(self, active: ActiveStep, key: str, call: OutwardCall) -> None:
        self._active, self._key, self._call = active, key, call
        run, item = active.run, active.job.frame.item
        pruned = outward.unknown_item(call.format_1_digest or call.digest)
        ids = [*(item.all_ids if item else [""]), pruned]
        self._ledgers = run.ledgers.of(active.job)
        of_any_tool = [
            e for ledger in self._ledgers for e in outward.entries(run.log.journal.db, ledger, ids)
        ]
        self._all = [entry for entry in of_any_tool if entry.tool == call.tool]
        sent = [entry for entry in self._all if entry.may_have_gone_out]
        self.own = next((e for e in sent if self._is_this_attempt(e.send) and e.send.effect == key), None)
        before = [entry.send for entry in sent if self._came_before(entry)]
        self._occurrence = 1 + max((send.occurrence for send in before), default=0)
        # Each recorded send can match only one call of this run. If the run makes an identical call again,
        # that counts as a new call and is sent.
        self._used = {send.idempotency_key for send in before if not self._is_another_ask(send)}
        alike = [entry for entry in sent if self._sends_the_same(entry.send)]
        self._keys_in_use = {entry.send.idempotency_key for entry in self._all if entry.result != NOT_SENT}
        unused = [entry for entry in alike if entry.send.idempotency_key not in self._used]
        self.same = min(unused, key=lambda entry: entry.result is None, default=None)
        self.differs = any(entry.send.occurrence >= self._occurrence for entry in sent)
        self.other_tool = next((entry.tool for entry in of_any_tool if self._went_another_way(entry)), None)

    async def look_at_other_depths(self) -> None:
        """Finds the same call from before its step was turned into a fan-out, or back.

        Only an agent's call can be the same there, since a script is given its item. One such call stands for
        one item's only, since other items may be meant to send the same.
        """
        run, call, item_id = self._active.run, self._call, self._active.job.item_id
        has_past = run.spec.lineage or len(self._ledgers) > 1
        if not (has_past and run.plan.flow.groups and call.item is None):
            return
        db = run.log.journal.db
        found = [
            e for name in self._ledgers for e in outward.around(db, name, item_id, call.tool, call.digest)
        ]
        places = set(_places(run.plan.flow, 0)) if found else ()
        for entry in sorted(found, key=lambda entry: entry.result is None):
            send = entry.send
            if not entry.may_have_gone_out or send.run == run.log.id or send.idempotency_key in self._used:
                continue
            still_runs_there = (send.step.last.step, len(levels_of(entry.item))) in places
            if not still_runs_there and await self._claim(entry):
                self.same = entry
                return

    async def _claim(self, entry: Entry) -> bool:
        """Of the items that claim an earlier call at the same moment, only one succeeds."""
        log, item_id = self._active.run.log, self._active.job.item_id
        name = outward.claim_of(entry.send.idempotency_key, len(levels_of(item_id)))
        claim = Entry(entry.lineage, name, self._call.tool, 1, replace(entry.send, item=item_id))
        log.queue(outward.add(claim))
        await log.writer.durable()
        return bool(outward.entries(log.journal.db, entry.lineage, [name])[0].send.item == item_id)

    def next_entry(self, result: Ran | None) -> Entry:
        active, call, job = self._active, self._call, self._active.job
        lineage, item_id = self._ledgers[0], job.item_id
        if self.same:
            idempotency_key = self.same.send.idempotency_key
        else:
            keys = (digest(f"{lineage} {call.tool} {item_id} {call.digest} {n}") for n in count())
            idempotency_key = next(key for key in keys if key not in self._keys_in_use)
        send = Send(
            id=str(time.time_ns()),
            idempotency_key=idempotency_key,
            digest=call.digest,
            item=call.item,
            occurrence=self._occurrence,
            run=active.run.log.id,
            step=job.key,
            position=job.position,
            attempt=active.row.record.attempts,
            effect=self._key,
            declared=call.declared,
        )
        number = 1 + sum((entry.lineage, entry.item) == (lineage, item_id) for entry in self._all)
        return Entry(lineage, item_id, call.tool, number, send, result)

    def _is_this_attempt(self, send: Send) -> bool:
        active, attempt = self._active, self._active.row.record.attempts
        return send.run == active.run.log.id and send.step == active.job.key and send.attempt == attempt

    def _came_before(self, entry: Entry) -> bool:
        """Whether the call is an earlier one of this run, and not one that a retry or a round now repeats."""
        send, job = entry.send, self._active.job
        if self._is_this_attempt(send):
            return entry.result is not None or not self._sends_the_same(send)
        return (
            send.run == self._active.run.log.id
            and send.step.without_attempts != job.key.without_attempts
            and not any(first <= send.position < end for first, end in job.frame.redone)
        )

    def _went_another_way(self, entry: Entry) -> bool:
        """Whether the item had a call through a tool that has since been renamed or replaced."""
        send, flow = entry.send, self._active.run.plan.flow
        if entry.tool == self._call.tool or not (entry.may_have_gone_out and send.declared and flow.groups):
            return False
        in_use = (tool.name for step in every_step(flow) for tool in tools_of(step))
        return send.declared not in in_use and (
            send.occurrence >= self._occurrence or self._sends_the_same(send)
        )

    def _is_another_ask(self, send: Send) -> bool:
        """Whether the call came from another `ask` of the same agent in a program.

        foldrun cannot see a program's loops, so that agent may be repeating its work.
        """
        key = self._active.job.key
        return send.step != key and send.step.without_rounds == key.without_rounds

    def _sends_the_same(self, send: Send) -> bool:
        call = self._call
        if send.digest != call.digest:
            return send.digest == call.format_1_digest
        if (item := self._active.job.frame.item) and item.file:
            return True  # a renamed file is the same item, so it is not sent again
        then, now = fields_of(send.item), fields_of(call.item)
        if isinstance(then, dict) and isinstance(now, dict):
            # Only shared columns outside the key are compared, so that adding or removing a column, or
            # changing a key's letter case, does not send the item again.
            return all(
                then[name] == now[name] for name in (then.keys() & now.keys()) - set(item.key if item else ())
            )
        return bool(then == now)


def _places(flow: Flow, depth: int) -> Iterator[tuple[str, int]]:
    """Each step's id, with the number of fan-outs that it runs in."""
    for step in flow.steps:
        yield step.id, (inner := depth + bool(step.each))
        if isinstance(step, FlowStep):
            yield from _places(step.flow, inner)
