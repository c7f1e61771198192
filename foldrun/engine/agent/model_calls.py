"""One call of a model, as an effect. Turns, consults, judges and summaries all come through here."""

import os
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from foldrun.engine.agent.attachments import files_of, tokens_of, with_files
from foldrun.engine.agent.reply_reuse import ReplyRequest, rewritten, why_not_reused
from foldrun.engine.agent.system_prompt import SystemPrompt
from foldrun.engine.budget import Budget, CostRange
from foldrun.engine.effects import Parts
from foldrun.engine.job import PENDING, Failed
from foldrun.engine.models import Candidate, CannotTake
from foldrun.engine.replies import without_thinking
from foldrun.engine.run import ActiveStep, Run
from foldrun.journal.events import Answered, InFlight, Lost
from foldrun.journal.stored import digest, encode
from foldrun.messages import (
    CHARACTERS_A_TOKEN,
    ModelRequest,
    Reply,
    Usage,
    User,
)
from foldrun.providers.errors import ProviderError
from foldrun.workspace.plan import CliStep, ModelChoice

if TYPE_CHECKING:
    from foldrun.engine.batches.calls import Batches

DirectCall = Callable[[], Awaitable[Answered | Failed]]
EMPTY = "the model's reply was empty"
UNUSABLE = {
    "truncated": "the reply hit the model's token limit before it was finished; ask for less, or raise "
    "`max-output-tokens:` or the limit under the provider's `params:`",
    "refused": "the model refused to answer",
}
COUNTED_AT_WORST = (
    "a model call timed out or broke off, so the cost includes the most that it can have been billed"
)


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
    # Calls that pass `item_id` (summaries and an eval's judges) are never batched. A summary cannot wait for
    # a batch, because the call that overflowed the context window needs it first.
    batches, in_batch = active.run.batches, None
    if batches and item_id is None and batches.takes(active.job):
        in_batch = partial(_in_batch, batches, active, key, wanted, choice, request)
    return await reply_to(
        active, key, wanted, call, lambda: _price(models.resolve(choice), request), in_batch
    )


async def reply_to(
    active: ActiveStep,
    key: str,
    request: ReplyRequest,
    call: DirectCall,
    price: Callable[[], CostRange],
    in_batch: Callable[[DirectCall], Awaitable[Answered | Failed]] | None = None,
) -> Answered | Failed:
    """`in_batch` queues the call for a batch, or else makes the direct call that it is given."""

    async def perform() -> Answered | Failed:
        active.not_reused(lambda: why_not_reused(active))
        return await (in_batch(directly) if in_batch else directly())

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
    active: ActiveStep, key: str, who: str, call: DirectCall, price: Callable[[], CostRange]
) -> Answered | Failed:
    estimate = active.run.resources.estimates[active.job.key.without_rounds.without_items, who]
    reserved: dict[Budget, float] = {}
    cost, is_in_flight = 0.0, False
    try:
        for budget in active.budgets:
            if budget.held and budget.spent + budget.held + estimate.of(price()) > budget.limit:
                # An open batch has reserved the rest of the budget and may not use it all, so wait for it.
                return PENDING
            if (dollars := await budget.reserve(lambda: estimate.of(price()))) is None:
                return _spent(active, budget)
            reserved[budget] = dollars
        is_in_flight = True
        await active.log.commit(f"{key}/in-flight", InFlight(key, price().worst))
        if isinstance(answered := await call(), Answered):
            is_in_flight = False  # recording the reply is enough to show that the call ended
            cost = answered.cost or answered.worst
            estimate.learn(price(), cost, is_last=not answered.reply.message.calls)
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
        sent = partial(_with_files, run, request) if any(files_of(request.messages)) else request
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
    directly: DirectCall,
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
        sent = await _with_files(run, request, candidate) if any(files_of(request.messages)) else request
    except CannotTake:
        return await directly()  # a direct call can fall back to a model that takes the files
    if candidate.note:
        run.warn(candidate.note)
    wanted.answered_by, memory = candidate.identity, wanted.memory and run.log.keep(wanted.memory)
    return batches.queue(active, key, candidate, sent, _price(candidate, request), wanted.entry(None), memory)


async def _with_files(run: Run, request: ModelRequest, candidate: Candidate) -> ModelRequest:
    messages = await with_files(run, request.messages, candidate.model, candidate.endpoint.accepts)
    return replace(request, messages=messages)


def fit_to_record(run: Run, reply: Reply) -> Reply:
    """The reply is masked too, since a model can write out a secret that it saw in an image or encoded."""
    message = replace(reply.message, text=without_thinking(reply.message.text))
    return replace(reply, message=rewritten(message, run.folder.secrets.mask_long))


def _worst_usage(candidate: Candidate, request: ModelRequest, reported: Usage | None = None) -> Usage:
    usage = reported or Usage(
        len(encode([request.system, request.tools])) // CHARACTERS_A_TOKEN + tokens_of(request.messages)
    )
    output = usage.output or request.output_cap or candidate.endpoint.output_cap(candidate.model)
    return replace(usage, output=output)


def _price(candidate: Candidate, request: ModelRequest) -> CostRange:
    worst, cost = _worst_usage(candidate, request), partial(candidate.endpoint.cost, candidate.model)
    return CostRange(cost(Usage(worst.input)) or 0, cost(worst) or 0, is_capped=bool(request.output_cap))


def _spent(active: ActiveStep, budget: Budget) -> Failed:
    active.run.report.exhausted.add(budget.key)
    reason = (
        f"{budget.owner} has spent its budget of ${budget.limit:g}; "
        f"to raise it: foldrun resume {active.run.log.id} --budget DOLLARS"
    )
    return Failed(reason, "spent" if budget.key.startswith("agent:") else "final", kind="budget")
