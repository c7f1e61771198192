"""When a reply that an earlier run paid for may answer a model call."""

import time
from collections.abc import Callable, Sequence
from itertools import product

from msgspec.structs import replace

from foldrun.engine.effects import EffectRequest, Found, StandIn, taken
from foldrun.engine.run import ActiveStep
from foldrun.journal.earlier_runs import EarlierRuns, Recorded, index_entry
from foldrun.journal.events import Answered, Opened, Reused
from foldrun.journal.stored import digest, encode
from foldrun.messages import Assistant, ModelRequest, Reply, Usage
from foldrun.workspace.plan import CliStep, ModelChoice

OPEN_DOCUMENT = "open_document"
GIVEN = "given"  # used as the model's name for a reply that an eval supplied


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
        self.who, self.memory = who, memory
        self._active, self._content, self._models, self._sent = active, content, models, sent
        self._item_id = active.job.item_id if item_id is None else item_id
        self._can_open = not sent or any(tool.name == OPEN_DOCUMENT for tool in sent[1].tools)
        self.answered_by = ""

    def given(self, stand_in: StandIn) -> Answered | None:
        text = stand_in.reply(self.who, self._active.log.key)
        return None if text is None else Answered(Reply(Assistant(text), "done", Usage()), GIVEN, 0.0)

    def reused(self, earlier: EarlierRuns) -> Found[Answered] | None:
        # A run's own files give agents `open_document`, so the same request may have been made without it.
        with_or_without = (self._can_open, not self._can_open) if self._sent else (True,)
        for model, could_open in product(self._models() if self._content else (), with_or_without):
            request = self._digest(model, could_open)
            for found in earlier.find(request, Answered, self._active.log.key, self._item_id):
                is_usable = found.completed and self._memory_has_only_grown(earlier, found)
                if is_usable and (could_open == self._can_open or self._suits_todays_files(found.value)):
                    memory = found.value.memory and earlier.text(found.run, found.value.memory)
                    return taken(found, self._copied(found, memory), request, self._item_id)
        return None

    def _suits_todays_files(self, then: Answered) -> bool:
        """For a reply that was made before the agent gained or lost `open_document`."""
        if not self._can_open:
            return all(call.name != OPEN_DOCUMENT for call in then.reply.message.calls)
        # This is decided once for a step, since its own tools may write files between its turns.
        if (active := self._active).ignores_stored_files is None:
            active.ignores_stored_files = active.run.stored_files.are_all_leftovers()
        return active.ignores_stored_files

    def reused_from_flow(self, earlier: EarlierRuns) -> Found[Answered] | None:
        active, batches = self._active, self._active.run.batches
        if not (active.reuse and self._content and self._sent):
            return None
        if batches and batches.holds(active.log.key):
            # The call is already in a batch and will be billed, so reusing a reply would save nothing.
            return None
        (choice, sent), models = self._sent, active.run.resources.models
        for each in models.candidates(choice):
            request = self._digest(each.identity)
            found = earlier.latest(request, Answered, active.log.key, self._item_id)
            if (
                found
                and self._is_current(found)
                and not each.endpoint.searched(each.model, sent, found.value.reply)
            ):
                return taken(found, self._copied(found, self.memory), request, self._item_id)
            if each is models.resolve(choice):
                # A fallback model's reply is reused only while the models listed before it are down.
                break
        return None

    def _is_current(self, found: Recorded[Answered]) -> bool:
        memory = self.memory and self._active.run.log.keep(self.memory)
        return found.value.memory == memory and time.time() - _paid_at(found) <= self._active.reuse

    def entry(self, result: Answered | None) -> str | None:
        return index_entry(self._digest(self.answered_by), self._item_id) if self._content else None

    def _digest(self, model: str, can_open: bool | None = None) -> str:
        can_open = self._can_open if can_open is None else can_open
        return digest(f"{self._content}{model}{'' if can_open else ' with nothing to open'}", 12)

    def _memory_has_only_grown(self, earlier: EarlierRuns, found: Recorded[Answered]) -> bool:
        if not found.value.memory:
            return True
        then = earlier.text(found.run, found.value.memory)
        return set(then.splitlines()).issubset(self.memory.splitlines())

    def _copied(self, found: Recorded[Answered], memory: str) -> Answered:
        then, log = found.value, self._active.run.log
        # A reply may hold a path in its run's folder, so the old run's id is replaced by this one's.
        message = rewritten(then.reply.message, lambda text: text.replace(found.run_id, log.id))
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


def rewritten(message: Assistant, change: Callable[[str], str]) -> Assistant:
    calls = tuple(replace(call, arguments=change(call.arguments)) for call in message.calls)
    message = replace(message, text=change(message.text), calls=calls)
    # The provider signs its raw form of a turn, so that is dropped if the change would alter it.
    if message.raw is not None and change(raw := encode(message.raw)) != raw:
        return replace(message, raw=None, origin="")
    return message


def why_not_reused(active: ActiveStep) -> str:
    """For the summary only: it compares the step with the one that had its key in the run before."""
    run, record = active.run, active.row.record
    if not run.spec.reuses:
        return "nothing could be reused"
    if isinstance(step := active.job.step, CliStep):
        return "its coding CLI may write" if step.may_write else "its prompt or the files it can read changed"
    if active.ignores_stored_files is False:
        return "there is now a file for it to open"
    if record.reused:
        return "a tool's result or a check changed"
    journal, before = run.log.journal, next(iter(run.earlier.runs.ids), 0)
    then = journal.step(before, record.key)
    if not (then and then.record.status == "completed" and then.record.item == record.item):
        return "it had not completed before" if record.item is None else "its item or its hand-off is new"
    if (then.record.model, then.record.effort) != (record.model, record.effort):
        return "its model changed"
    openings = (event.read(Opened) for event in journal.events_of_step(before, record.key))
    opened = next(filter(None, openings), None)
    if opened and not opened.digest:
        return "an older foldrun made its reply"
    system, tools = opened.digest.split() if opened else ("", "")
    if opened and not active.opening_digest.startswith(system):
        return "its system prompt changed"
    return "its prompt or hand-off changed" if active.opening_digest.endswith(tools) else "its tools changed"
