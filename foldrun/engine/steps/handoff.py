"""Reading earlier steps' results back from the journal, and what a step is shown of them."""

import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, islice

from msgspec import Struct

from foldrun.engine.job import Done, GroupResults, Job, groups_of, latest
from foldrun.engine.markers import Presence, is_value, presence
from foldrun.engine.replies import defused
from foldrun.engine.steps.item_rows import ItemRows
from foldrun.journal.events import ResultRef
from foldrun.journal.keys import StepKey
from foldrun.journal.records import StepRecord
from foldrun.journal.run_log import RunLog
from foldrun.journal.stored import StepRow, encode
from foldrun.messages import Json

EARLIER_CHARACTERS = 30_000
REMEMBERED_GROUPS = 512
LONGEST_LABEL = 300


class Handoff(Struct, frozen=True):
    text: str
    own: str  # in a flow that runs for each item, the part that is about this item
    withheld: bool = False  # some results were left out, and the agent can read them with open_document
    notes: tuple[str, ...] = ()


class Handoffs:
    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._earlier: dict[tuple[ResultRef, ...], str] = {}
        self._opened: tuple[Sequence[ResultRef], str] = ((), "")

    async def for_job(self, job: Job) -> Handoff:
        if job.results is None:
            return Handoff("", "")
        previous = latest(job.results)
        texts: list[tuple[GroupResults, str]] = []
        # The hand-off goes back to the last group that produced a result. Later groups that only failed are
        # included, so that the step sees their failures.
        for group in groups_of(job.results):
            texts.append((group, await self.render(_visible(job, group), job)))
            if group is previous:
                break
        left_out = None
        earlier: list[tuple[GroupResults, str]] = []
        if previous and previous.earlier and job.step.context != "previous":
            earlier, left_out = await self._earlier_groups(job, previous.earlier)

        def side(*, own: bool) -> str:
            now, before = (
                [text for group, text in pairs if text and _is_own(job, group) == own]
                for pairs in (texts, earlier)
            )
            rest = [_left_out(left_out)] if left_out and _is_own(job, left_out) == own else []
            heading = ["Earlier work, newest first:"] if before else []
            return "\n\n".join([*now, *heading, *before, *rest])

        note = (
            f"{job.step.name} was not sent all the earlier groups, which pass {EARLIER_CHARACTERS:,} "
            "characters; `context: all` sends them, and `context: previous` none"
        )
        return Handoff(side(own=False), side(own=True), bool(left_out), (note,) if left_out else ())

    async def open(self, job: Job, name: str) -> str | None:
        """All of the group that `handoff/N` names."""
        for group in groups_of(job.results):
            if name.strip().lower() == f"handoff/{group.depth}":
                if self._opened[0] != (refs := _visible(job, group)):
                    self._opened = (refs, await self.render(refs, job))
                return self._opened[1]
        return None

    async def render(self, refs: Sequence[ResultRef], job: Job, limit: int = sys.maxsize) -> str:
        """The labelled replies. The text is longer than `limit` if they do not fit, but may be partial."""
        return "\n\n".join(filter(None, [await self._render_one(ref, job, limit) for ref in refs]))

    async def _earlier_groups(
        self, job: Job, newest: GroupResults
    ) -> tuple[list[tuple[GroupResults, str]], GroupResults | None]:
        """The groups that fit, and the newest one that does not."""
        everything = job.step.context == "all"
        room = EARLIER_CHARACTERS
        texts: list[tuple[GroupResults, str]] = []
        for group in groups_of(newest):
            refs = _visible(job, group)
            text = await self.render(refs, job) if everything else self._earlier.get(refs)
            if text is None:
                if len(self._earlier) >= REMEMBERED_GROUPS:
                    self._earlier.clear()
                text = self._earlier[refs] = await self.render(refs, job, EARLIER_CHARACTERS)
            room -= len(text)
            if room < 0 and not everything:
                return texts, group
            texts.append((group, text))
        return texts, None

    async def _render_one(self, ref: ResultRef, job: Job, limit: int) -> str:
        if ref.words:
            return from_a_person(ref.agent, ref.words)
        # A single buffer keeps memory low: Python would not return the memory of a large fan-out's many small
        # strings to the system.
        text, size, gap = bytearray(), 0, b"\n" if ref.row else b"\n\n"
        for record in await handed(self._log, ref):
            part = quote_row(record) if ref.row else quote(record, job)
            text += (gap if text else b"") + part.encode(errors="surrogatepass")
            size += len(part)
            if size > limit:
                break
        return text.decode(errors="surrogatepass")


def quote_row(record: StepRecord) -> str:
    """Empty cells are left out, since they would cost tokens and say nothing."""
    cells = record.data.items() if isinstance(record.data, dict) else ()
    row = encode({name: value for name, value in cells if value is not None})
    return f"<reply from=item>{defused(row)}</reply>"


def quote(record: StepRecord, job: Job) -> str:
    """A reply or failure in its tag. The label leaves out the item if `job` works on that same item."""
    item = job.frame.item
    is_inside = item and record.item == item.value and not StepKey(record.key).last.item
    name = defused(record.agent if is_inside else label(record))
    if record.status == "completed":
        return f"<reply from={name}>\n{defused(record.result or '')}\n</reply>"
    error = defused(record.error or "").replace("</failure", "<\\/failure")
    return f"<failure of={name}>\n{error}\n</failure>"


def from_a_person(step: str, words: str) -> str:
    return f"<gate before={step}>\n{defused(words)}\n</gate>"


def _is_own(job: Job, group: GroupResults) -> bool:
    return job.frame.item is not None and group.depth > job.frame.shared_depth


def _visible(job: Job, group: GroupResults) -> tuple[ResultRef, ...]:
    hidden = job.frame.hidden
    return tuple(ref for ref in group.refs if ref.key not in hidden) if hidden else group.refs


def _left_out(newest: GroupResults) -> str:
    named = 10
    groups = zip(range(named), groups_of(newest), strict=False)
    names = [f"handoff/{g.depth} ({', '.join(dict.fromkeys(h.agent for h in g.refs))})" for _, g in groups]
    rest = ", and so on down to handoff/1" if newest.depth > named else ""
    return f"Left out for length, and available through open_document: {', '.join(names)}{rest}."


async def records_of(log: RunLog, ref: ResultRef) -> Iterator[StepRecord]:
    """Its final records in item order: no skipped instance, and none that was taken over."""
    rows = await log.rows(ref.key, fanned=ref.fanned)
    # The completed parts of a failed fold are left out, or they would be mistaken for its full result.
    left_out = ("skipped", "completed") if ref.fanned and not ref.produced else ("skipped",)
    return (row.record for row in rows if row.record.status not in left_out and not row.state.replaced)


async def handed(log: RunLog, ref: ResultRef) -> Iterator[StepRecord]:
    """What the next step is given: the records, or after a pipeline the row of every item."""
    if not ref.row:
        return await records_of(log, ref)
    await log.writer.durable()
    return ItemRows(log, ref.key, ref.row).records()


async def handed_in(log: RunLog, group: GroupResults | None, hidden: Container[str] = ()) -> list[StepRecord]:
    """The replies and rows that a group hands on, without its failures."""
    refs = [ref for ref in (group.refs if group else ()) if ref.key not in hidden]
    return [
        r for ref in refs for r in await handed(log, ref) if ref.row or (r.status == "completed" and r.result)
    ]


async def replies_of(log: RunLog, ref: ResultRef) -> Iterator[StepRecord]:
    return (record for record in await records_of(log, ref) if record.status == "completed")


def presence_in(marker: str, row: StepRow, *, json: bool) -> Presence:
    decided = row.state.markers or {}
    if json or row.record.data is not None:
        return Presence.LEADS if is_value(marker, row.record.data) else Presence(decided.get(marker, 0))
    if marker in decided:
        return Presence(decided[marker])
    return presence(marker, row.record.result or "")


async def find_markers(log: RunLog, refs: Iterable[ResultRef], markers: Sequence[str]) -> dict[str, Presence]:
    found = dict.fromkeys(markers, Presence.ABSENT)
    for ref in refs:
        for row in await log.rows(ref.key, fanned=ref.fanned):
            if row.record.status != "completed" or row.state.replaced:
                continue
            for marker in markers:
                found[marker] = max(found[marker], presence_in(marker, row, json=ref.json))
    return found


async def replies_in(log: RunLog, group: GroupResults | None) -> Iterator[StepRecord]:
    found = [await replies_of(log, ref) for ref in (group.refs if group else ())]
    return (record for records in found for record in records if record.result)


def as_result(records: Iterable[StepRecord]) -> Done:
    """A flow's result: its one reply as it is, or several under headings."""
    # Iterated and not listed, since a large fan-out's records take several times the memory of their text.
    rest = iter(records)
    if len(first := list(islice(rest, 2))) == 1:
        return Done(first[0].result or "", first[0].data)
    return Done("\n\n".join(f"## {label(record)}\n\n{record.result}" for record in chain(first, rest)))


def label(record: StepRecord) -> str:
    if record.item is None:
        return record.agent
    item = " ".join(as_text(record.item).split())
    item = item if len(item) <= LONGEST_LABEL else f"{item[:LONGEST_LABEL]}…"
    return item if record.agent.startswith("each:") else f"{record.agent}, on {item}"


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else encode(value)
