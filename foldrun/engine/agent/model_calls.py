"""One call of a model, as an effect. Turns, consults, judges and summaries all come through here."""

import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from foldrun.engine.agent.attachments import files_of, tokens_of, with_files
from foldrun.engine.agent.system_prompt import SystemPrompt
from foldrun.engine.budget import Budget, CostRange
from foldrun.engine.effects import EffectRequest, Found, Parts, StandIn, taken
from foldrun.engine.job import PENDING, Failed
from foldrun.engine.models import Candidate, CannotTake
from foldrun.engine.replies import without_thinking
from foldrun.engine.run import ActiveStep, Run
from foldrun.journal.earlier_runs import EarlierRuns, Recorded, index_entry
from foldrun.journal.events import Answered, InFlight, Lost, Opened, Reused
from foldrun.journal.stored import digest, encode
from foldrun.messages import (
    CHARACTERS_A_TOKEN,
    Assistant,
    ModelRequest,
    Reply,
    Usage,
    User,
)
from foldrun.providers.errors import ProviderError
from foldrun.workspace.plan import CliStep, ModelChoice

if TYPE_CHECKING:
    from foldrun.engine.batches.calls import Batches

Call = Callable[[], Awaitable[Answered | Failed]]
GIVEN = "given"  # stands for the model of a reply that an eval supplied
EMPTY = "the model's reply was empty"
UNUSABLE = {
    "truncated": "the reply hit the model's token limit before it was finished; ask for less, or raise "
    "`max-output-tokens:` or the limit under the provider's `params:`",
    "refused": "the model refused to answer",
}
COUNTED_AT_WORST = (
    "a model call timed out or broke off, so the cost includes the most that it can have been billed"
)


class ReplyRequest(EffectRequest[Answered]):
    """Lets a later run reuse a reply if the request and the model are the same, and its step completed.

    `content` is a digest of the request, or empty if no reply to it may be reused. `models` gives the
    identity of each model that might answer it today, and `answered_by` is set to the one that did. `memory`
    is the index of memory/ in the system prompt, which `content` leaves out. `sent` is the call itself, if
    it goes to a model's API.
    """

    def __init__(
        self,
        active: ActiveStep,
        who: str,
        content: str,
        models: Callable[[], Sequence[str]],
        *,
        memory: str = "",
        item_id: str | None = None,
        sent: tuple[ModelChoice, ModelRequest] | None = None,
    ) -> None:
        super().__init__(Answered)
        if content and active.reuse:
            content += active.run.spec.target  # so that only this flow's runs find the reply
        self._sent = sent
        self._active, self.who, self._content, self._models, self.memory = (
            active,
            who,
            content,
            models,
            memory,
        )
        self._item_id = active.job.item_id if item_id is None else item_id
        self.answered_by = ""

    def given(self, stand_in: StandIn) -> Answered | None:
        text = stand_in.reply(self.who, self._active.log.key)
        return None if text is None else Answered(Reply(Assistant(text), "done", Usage()), GIVEN, 0.0)

    def reused(self, earlier: EarlierRuns) -> Found[Answered] | None:
        for model in self._models() if self._content else ():
            request = digest(self._content + model, 12)
            for found in earlier.find(request, Answered, self._active.log.key, self._item_id):
                if found.completed and self._memory_has_only_grown(earlier, found):
                    memory = found.value.memory and earlier.text(found.run, found.value.memory)
                    return taken(found, self._copied(found, memory), request, self._item_id)
        return None

    def lasting(self, earlier: EarlierRuns) -> Found[Answered] | None:
        active, batches = self._active, self._active.run.batches
        if not (active.reuse and self._content and self._sent) or (batches and batches.holds(active.log.key)):
            return None  # a call that is with the provider will be paid for anyway
        (choice, sent), models = self._sent, active.run.resources.models
        for each in models.candidates(choice):
            request = digest(self._content + each.identity, 12)
            found = earlier.latest(request, Answered, active.log.key, self._item_id)
            if (
                found
                and self._is_current(found)
                and not each.endpoint.searched(each.model, sent, found.value.reply)
            ):
                return taken(found, self._copied(found, self.memory), request, self._item_id)
            if each is models.resolve(choice):
                break  # a fallback's reply stands only while the models before it are down
        return None

    def _is_current(self, found: Recorded[Answered]) -> bool:
        memory = self.memory and self._active.run.log.keep(self.memory)
        return found.value.memory == memory and time.time() - _paid_at(found) <= self._active.reuse

    def entry(self, result: Answered | None) -> str | None:
        return (
            index_entry(digest(self._content + self.answered_by, 12), self._item_id)
            if self._content
            else None
        )

    def _memory_has_only_grown(self, earlier: EarlierRuns, found: Recorded[Answered]) -> bool:
        if not found.value.memory:
            return True
        return set(earlier.text(found.run, found.value.memory).splitlines()).issubset(
            self.memory.splitlines()
        )

    def _copied(self, found: Recorded[Answered], memory: str) -> Answered:
        then, log = found.value, self._active.run.log
        # A reply may hold a path in its run's folder, so the old run's id is replaced by this one's.
        message = _rewritten(then.reply.message, lambda text: text.replace(found.run_id, log.id))
        searches = then.reply.usage and then.reply.usage.searches
        cost = then.reused.cost if then.reused else then.cost
        return replace(
            then,
            reply=Reply(message, then.reply.stop, Usage(searches=searches) if searches else None),
            cost=0.0,
            worst=0,
            took=0,
            cache_saved=0,
            batch_saved=0,
            memory=memory and log.keep(memory),
            reused=Reused(found.run, str(found.step), found.key, cost, _paid_at(found)),
        )


def _paid_at(found: Recorded[Answered]) -> float:
    """Reusing a reply does not make it younger."""
    return found.value.reused.paid_at if found.value.reused else found.at


async def call_model(
    active: ActiveStep,
    key: str,
    who: str,
    choice: ModelChoice,
    request: ModelRequest,
    content: str,
    *,
    memory: str = "",
    item_id: str | None = None,
) -> Answered | Failed:
    """The reply that the agent `who` gives to `request`, whose model and effort come from `choice`."""
    models, request = active.run.resources.models, replace(request, output_cap=choice.output_cap)

    def identities() -> list[str]:
        return [candidate.identity for candidate in models.candidates(choice)]

    wanted = ReplyRequest(
        active, who, content, identities, memory=memory, item_id=item_id, sent=(choice, request)
    )
    call = partial(_call, active, key, wanted, choice, request)
    # A summary belongs to no item, and goes directly since the call that overflowed waits for it.
    batches, detour = active.run.batches, None
    if batches and item_id is None and batches.takes(active.job):
        detour = partial(_in_batch, batches, active, key, wanted, choice, request)
    return await reply_to(active, key, wanted, call, lambda: _price(models.resolve(choice), request), detour)


async def reply_to(
    active: ActiveStep,
    key: str,
    request: ReplyRequest,
    call: Call,
    price: Callable[[], CostRange],
    detour: Callable[[Call], Awaitable[Answered | Failed]] | None = None,
) -> Answered | Failed:
    """`detour` gets the reply in another way, or makes the direct call that it is given."""

    async def perform() -> Answered | Failed:
        active.not_reused(lambda: _why_not_reused(active))
        return await (detour(directly) if detour else directly())

    async def directly() -> Answered | Failed:
        async with active.warm_up.turn(active.off_the_clock) if active.warm_up else nullcontext():
            if active.budgets:
                return await _within_budgets(active, key, request.who, call, cache(price))
            return await call()

    return await active.effect(key, request, perform)


async def ask_once(
    active: ActiveStep,
    key: str,
    who: str,
    choice: ModelChoice,
    system: SystemPrompt,
    question: str,
    *,
    item_id: str | None = None,
) -> str | Failed:
    """One toolless call outside the step's own conversation, charged to the step."""
    run = active.run
    request = ModelRequest(model="", system=run.mask(system.text), messages=[User(run.mask(question))])
    active.compare(key, lambda: model_parts(choice) | system.parts)
    content = digest(encode([system.steady, request.messages]).replace(run.log.id, ""))
    answered = await call_model(active, key, who, choice, request, content, item_id=item_id)
    if isinstance(answered, Failed):
        return answered
    return why_unusable(answered.reply) or answered.reply.message.text


def why_unusable(reply: Reply) -> Failed | None:
    if reply.stop in UNUSABLE:
        return Failed(UNUSABLE[reply.stop], kind="reply")
    if reply.stop != "paused" and not reply.message.calls and not reply.message.text.strip():
        return Failed(EMPTY, kind="reply")
    return None


def model_parts(choice: ModelChoice) -> Parts:
    return {"model": f"{choice.model}, effort: {choice.effort or 'unset'}"}


def charge_lost(active: ActiveStep, key: str, lost: Lost) -> None:
    active.record(f"{key}/lost-{os.urandom(4).hex()}", lost)
    for budget in active.budgets:
        budget.settle(lost.cost or lost.worst)


def charge_calls_in_flight(active: ActiveStep) -> None:
    """On a resume, charges the calls that were in flight when the step's process was killed."""
    for left in active.log.all(InFlight):
        if left.worst and not active.log.has(left.call):
            active.log.write(f"{left.call}/in-flight", InFlight(left.call, 0))
            # A coding CLI's worst case is the whole budget, which is no estimate of its cost.
            cost = None if isinstance(active.job.step, CliStep) else left.worst
            charge_lost(active, left.call, Lost(None, cost, left.worst))
            active.run.warn(COUNTED_AT_WORST, active.row.record.key)


async def _within_budgets(
    active: ActiveStep,
    key: str,
    who: str,
    call: Call,
    price: Callable[[], CostRange],
) -> Answered | Failed:
    estimate = active.run.resources.estimates[active.job.key.without_rounds.without_items, who]
    reserved: dict[Budget, float] = {}
    cost, is_in_flight = 0.0, False
    try:
        for budget in active.budgets:
            if budget.held and budget.spent + budget.held + estimate.of(price()) > budget.limit:
                return PENDING  # the batch that holds the rest may leave some
            if (dollars := await budget.reserve(lambda: estimate.of(price()))) is None:
                return _spent(active, budget)
            reserved[budget] = dollars
        is_in_flight = True
        await active.log.commit(f"{key}/in-flight", InFlight(key, price().worst))
        if isinstance(answered := await call(), Answered):
            is_in_flight = False  # its reply, which is recorded next, says so
            estimate.learn(price(), cost := answered.cost or answered.worst)
        return answered
    finally:
        if is_in_flight:
            active.log.write(f"{key}/in-flight", InFlight(key, 0))
        for budget, dollars in reserved.items():
            budget.settle(cost, dollars)


class _BudgetSpent(Exception):
    """The tries that broke off have used the budget up, so no further one is made."""


async def _call(
    active: ActiveStep, key: str, wanted: ReplyRequest, choice: ModelChoice, request: ModelRequest
) -> Answered | Failed:
    run, began = active.run, time.monotonic()

    def on_retry(reason: str, delay: float) -> None:
        if budget := next((budget for budget in active.budgets if budget.is_spent), None):
            raise _BudgetSpent(budget)
        active.retrying(f"{reason}; asking again in {delay:.1f} s" if delay else reason)

    def on_lost(candidate: Candidate, usage: Usage | None) -> None:
        if active.budgets or not run.interrupted:
            cost = candidate.endpoint.cost(candidate.model, _worst_usage(candidate, request, usage))
            charge_lost(active, key, Lost(usage, cost))
            if cost:
                run.warn(COUNTED_AT_WORST, active.row.record.key)

    try:
        sent = partial(_fitted, run, request) if any(files_of(request.messages)) else request
        used, reply = await run.resources.models.complete(choice, sent, on_retry, on_lost)
    except ProviderError as error:
        return Failed(str(error), "paused", kind="provider", overflow=error.kind == "overflow")
    except _BudgetSpent as spent:
        return _spent(active, spent.args[0])
    if used.note:
        run.warn(used.note)
    wanted.answered_by, took = used.identity, round(time.monotonic() - began, 3)
    run.log.writer.pace(len(run.active_steps), took)
    cost = used.endpoint.cost(used.model, reply.usage)
    reply = fit_to_record(run, reply)
    worst = _price(used, request).worst if cost is None and reply.usage is None else 0
    return Answered(
        reply,
        used.model,
        cost,
        used.endpoint.name,
        used.effort,
        took,
        worst=worst,
        memory=wanted.memory and run.log.keep(wanted.memory),
        cache_saved=used.endpoint.cache_saving(used.model, reply.usage),
    )


async def _in_batch(
    batches: "Batches",
    active: ActiveStep,
    key: str,
    wanted: ReplyRequest,
    choice: ModelChoice,
    request: ModelRequest,
    directly: Call,
) -> Answered | Failed:
    run = active.run
    models = run.resources.models
    if batches.has_api(models.resolve(choice)) and (first := await batches.first_call(active, directly)):
        return first
    if not batches.has_api(candidate := models.resolve(choice)):  # a fallback may have taken over since
        return await directly()
    if budget := next((budget for budget in active.budgets if budget.is_spent), None):
        return _spent(active, budget)
    try:
        sent = await _fitted(run, request, candidate) if any(files_of(request.messages)) else request
    except CannotTake:
        return await directly()  # which tries the other candidates
    if candidate.note:
        run.warn(candidate.note)
    wanted.answered_by, memory = candidate.identity, wanted.memory and run.log.keep(wanted.memory)
    return batches.queue(active, key, candidate, sent, _price(candidate, request), wanted.entry(None), memory)


async def _fitted(run: Run, request: ModelRequest, candidate: Candidate) -> ModelRequest:
    messages = await with_files(run, request.messages, candidate.model, candidate.endpoint.accepts)
    return replace(request, messages=messages)


def fit_to_record(run: Run, reply: Reply) -> Reply:
    """The reply is masked too, since a model can write out a secret that it saw in an image or encoded."""
    message = replace(reply.message, text=without_thinking(reply.message.text))
    return replace(reply, message=_rewritten(message, run.folder.secrets.mask_long))


def _rewritten(message: Assistant, change: Callable[[str], str]) -> Assistant:
    calls = tuple(replace(call, arguments=change(call.arguments)) for call in message.calls)
    message = replace(message, text=change(message.text), calls=calls)
    # The provider signs its raw form of a turn, so that is dropped if the change would alter it.
    if message.raw is not None and change(raw := encode(message.raw)) != raw:
        return replace(message, raw=None, origin="")
    return message


def _worst_usage(candidate: Candidate, request: ModelRequest, reported: Usage | None = None) -> Usage:
    usage = reported or Usage(
        len(encode([request.system, request.tools])) // CHARACTERS_A_TOKEN + tokens_of(request.messages)
    )
    return replace(
        usage, output=usage.output or request.output_cap or candidate.endpoint.output_cap(candidate.model)
    )


def _price(candidate: Candidate, request: ModelRequest) -> CostRange:
    worst, cost = _worst_usage(candidate, request), partial(candidate.endpoint.cost, candidate.model)
    return CostRange(cost(Usage(worst.input)) or 0, cost(worst) or 0)


def _spent(active: ActiveStep, budget: Budget) -> Failed:
    active.run.report.exhausted.add(budget.key)
    reason = (
        f"{budget.owner} has spent its budget of ${budget.limit:g}; "
        f"to raise it: foldrun resume {active.run.log.id} --budget DOLLARS"
    )
    return Failed(reason, "spent" if budget.key.startswith("agent:") else "final", kind="budget")


def _why_not_reused(active: ActiveStep) -> str:
    """For the summary only: it compares the step with the one that had its key in the run before."""
    run, record = active.run, active.row.record
    if not run.spec.reuses:
        return "nothing could be reused"
    if isinstance(step := active.job.step, CliStep):
        return "its coding CLI may write" if step.may_write else "its prompt or the files it can read changed"
    if record.reused:
        return "a tool's result or a check changed"
    journal, before = run.log.journal, next(iter(run.earlier.runs.ids), 0)
    then = journal.step(before, record.key)
    if not (then and then.record.status == "completed" and then.record.item == record.item):
        return "it had not completed before" if record.item is None else "its item or its hand-off is new"
    if (then.record.model, then.record.effort) != (record.model, record.effort):
        return "its model changed"
    opened = next(
        filter(None, (event.read(Opened) for event in journal.events_of_step(before, record.key))), None
    )
    if opened and not opened.digest:
        return "an older foldrun made its reply"
    system, tools = opened.digest.split() if opened else ("", "")
    if opened and not active.opening_digest.startswith(system):
        return "its system prompt changed"
    return "its prompt or hand-off changed" if active.opening_digest.endswith(tools) else "its tools changed"
