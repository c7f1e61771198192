"""Everything that costs money, touches the world or comes from outside goes through `effect`.

An effect has a key that is the same whenever its step is walked again. Before it is performed, the run's
sources are asked in order: its own journal, a recording, an eval's replies, and earlier runs.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Generic, Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.job import Failed, Job
from foldrun.journal.earlier_runs import EarlierRuns, Recorded, index_entry
from foldrun.journal.events import Answered, B, Body, Decision, Requested
from foldrun.journal.records import Waiting
from foldrun.journal.run_log import StepLog

if TYPE_CHECKING:
    from foldrun.journal.recording import Recording

FOUND_BETWEEN_YIELDS = 32
DIFF_LINES = 60
RECORD_AGAIN = "if the change is meant, record it again with --record"
# The parts of a request that come from the user's files, by name. The engine's own wording is left out, so
# that a change to it does not invalidate recordings.
Parts = dict[str, str]


class Drift(UserError):
    """A replay has left the path that was recorded."""


class NotRecorded(Drift):
    """A replay asks for something that the recording lacks."""


class StandIn(Protocol):
    """Stands in for models and people, so that an eval can test a flow for nothing."""

    def reply(self, agent: str, step_key: str) -> str | None:
        """What the agent says, or None to ask its model."""
        ...

    def decide(self, waiting: Waiting) -> Decision: ...


class Found(Struct, Generic[B], frozen=True):
    value: B
    entry: str | None = None  # the index entry under which a later rerun finds it
    original: int | None = None  # the event of an earlier run that it copies


class EffectRequest(Generic[B]):
    """What an effect asks for. A kind of effect overrides the methods for the sources that can answer it."""

    # Where a replay gets the result: "play" requires it to be in the recording, "perform" always runs the
    # effect, and "either" uses the recording if it has the result.
    in_replay: Literal["play", "perform", "either"] = "play"

    def __init__(self, shape: type[B]) -> None:
        self.shape = shape

    def given(self, stand_in: StandIn) -> B | None:
        return None

    def reused(self, earlier: EarlierRuns) -> Found[B] | None:
        return None

    def reused_from_flow(self, earlier: EarlierRuns) -> Found[B] | None:
        """What `reuse:` takes from the flow's other runs. Unlike in a rerun, it must not be out of date."""
        return None

    def entry(self, result: B) -> str | None:
        """The index entry under which a rerun may find this new result."""
        return None


def taken(recorded: Recorded[B], value: B, digest: str, item_id: str) -> Found[B]:
    """An earlier run's result, indexed again so that a rerun of this run finds it too."""
    return Found(value, index_entry(digest, item_id), recorded.original)


class ResultSource:
    def answer(self, step: "Effects", key: str, request: EffectRequest[B]) -> Found[B] | None:
        return None

    def has(self, step: str, key: str) -> bool:
        """Whether it knows that the step got as far as `key`."""
        return False

    def compare(self, step: "Effects", key: str, parts: Callable[[], Parts]) -> None:
        """Called with what the user's files put into the request at `key`, to record or compare it."""


class Effects:
    """Gets one step's results: from its journal, from another source, or by performing the effect."""

    def __init__(self, job: Job, log: StepLog, sources: Sequence[ResultSource]) -> None:
        self.job, self.log, self._sources = job, log, sources

    async def effect(
        self, key: str, request: EffectRequest[B], perform: Callable[[], Awaitable[B | Failed]]
    ) -> B | Failed:
        """The result that a source has, or a new one that is on disk before anything can act on it.

        `perform` may give PENDING, or another failure. Nothing is recorded then, so a resume asks again.
        """
        if (recorded := self.log.get(key, request.shape)) is not None:
            return recorded
        for source in self._sources:
            if found := source.answer(self, key, request):
                self.record(key, found.value, found.entry, found.original)
                # A run that only reuses results must still commit and see Ctrl-C. Yielding every time would
                # leave each item half done at a commit, so that its rows were written twice.
                if next(self.log.run.results_found) % FOUND_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)
                return found.value
        if not isinstance(result := await perform(), Failed):
            self.record(key, result, request.entry(result))
            await self.log.run.writer.durable()
        return result

    def record(self, key: str, result: Body, entry: str | None = None, original: int | None = None) -> None:
        self.log.write(key, result, entry, original)

    def has(self, key: str) -> bool:
        """Whether this step got as far as `key` before a resume, or in the recording that it replays."""
        return self.log.has(key) or any(source.has(self.log.key, key) for source in self._sources)

    def compare(self, key: str, parts: Callable[[], Parts]) -> None:
        """A recording keeps these parts of a request, and a replay raises Drift if they have changed."""
        for source in self._sources:
            source.compare(self, key, parts)


def _request_text(parts: Parts, mask: Callable[[str], str]) -> str:
    return mask("\n".join(f"{name}: {text}" for name, text in parts.items() if text))


class Recorder(ResultSource):
    """Stores each request for `--record`, and never supplies a result."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask

    def compare(self, step: Effects, key: str, parts: Callable[[], Parts]) -> None:
        if not step.log.has(f"{key}?"):
            step.log.write(f"{key}?", Requested(step.log.run.keep(_request_text(parts(), self._mask))))


class Replay(ResultSource):
    def __init__(self, recording: "Recording", mask: Callable[[str], str]) -> None:
        self.recording, self._mask = recording, mask

    def answer(self, step: Effects, key: str, request: EffectRequest[B]) -> Found[B] | None:
        if request.in_replay == "perform":
            return None
        if (value := self.get(step.log.key, key, request.shape)) is not None:
            return Found(replace(value, cost=0.0) if isinstance(value, Answered) else value)
        if request.in_replay == "play":
            raise NotRecorded(f"the recording has no result for {step.log.key} at {key}", RECORD_AGAIN)
        return None

    def get(self, step: str, key: str, shape: type[B]) -> B | None:
        event = self.recording.steps.get(step, {}).get(key)
        return event.read(shape) if event else None

    def all(self, step: str, shape: type[B]) -> list[B]:
        return [body for event in self.recording.steps.get(step, {}).values() if (body := event.read(shape))]

    def has(self, step: str, key: str) -> bool:
        return key in self.recording.steps.get(step, ()) or (step, key) in self.recording.requests

    def compare(self, step: Effects, key: str, parts: Callable[[], Parts]) -> None:
        from difflib import unified_diff

        from foldrun.journal.format_1 import is_same_request

        then, now = self.recording.requests.get((step.log.key, key)), _request_text(parts(), self._mask)
        if then is not None and self.recording.format == 1:
            masked = {name: self._mask(text) for name, text in parts().items() if text}
            then = now if is_same_request(key, then, masked) else then
        if then == now:
            return
        lines = unified_diff((then or "").splitlines(), now.splitlines(), "recorded", "now", lineterm="")
        diff = "\n".join(islice(lines, DIFF_LINES))
        if next(lines, None) is not None:
            diff += "\n…"
        problem = "the recording does not have" if then is None else "differs from the recording"
        error = NotRecorded if then is None else Drift
        raise error(f"{step.log.key} makes a request that {problem}:\n{diff}\n", RECORD_AGAIN)


class Given(ResultSource):
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in

    def answer(self, step: Effects, key: str, request: EffectRequest[B]) -> Found[B] | None:
        return None if (value := request.given(self._stand_in)) is None else Found(value)


class Earlier(ResultSource):
    """A rerun's lineage, and then, if `of_flow`, whatever `reuse:` allows from the flow's other runs."""

    def __init__(self, runs: EarlierRuns, redo_from: int | None, *, of_flow: bool) -> None:
        self.runs, self._redo_from, self._of_flow = runs, redo_from, of_flow

    def answer(self, step: Effects, key: str, request: EffectRequest[B]) -> Found[B] | None:
        if step.job.is_redone(self._redo_from):
            return None
        found = request.reused(self.runs) if self.runs.ids else None
        if found is None and self._of_flow:
            found = request.reused_from_flow(self.runs)
        if found and found.original:
            self.runs.taken.add(found.original)
        return found
