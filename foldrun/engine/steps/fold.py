"""`fold:` gives an agent many replies a share at a time, then its own results, until one is left."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import count
from math import ceil

from msgspec import to_builtins
from msgspec.structs import replace

from foldrun.engine.effects import EffectRequest
from foldrun.engine.job import Failed, Job, Share, failed_outcome, latest, work_of
from foldrun.engine.run import ActiveStep, Run
from foldrun.engine.steps.attempts import settle
from foldrun.engine.steps.first_message import told_at_gates
from foldrun.engine.steps.handoff import handed, quote, quote_row, replies_of
from foldrun.journal.events import Items, Outcome, ResultRef, Window
from foldrun.workspace.plan import AgentStep, FanOut, Fold

RunJob = Callable[[Job], Awaitable[Outcome]]
RunLevel = Callable[[Job, FanOut, Items], Awaitable[Outcome]]

USUAL_WINDOW = 32_000  # tokens, for a model whose window is not known
LARGEST_WINDOW = 200_000  # tokens; several providers charge a higher rate for longer prompts
# A share's size in bytes for each token of the window. Few texts have under 3 bytes a token, so 2 leaves a
# third of the window for the instructions and the reply.
BYTES_A_TOKEN = 2
SMALLEST_SHARE = 1_000  # bytes
_SEPARATOR = "\n\n"


async def run_fold(
    run: Run, job: Job, step: AgentStep, fold: Fold, run_job: RunJob, run_level: RunLevel
) -> Outcome:
    replies, are_parts, has_tried_whole = await _previous(run, job), False, False
    size = None if fold.size else await _share_size(ActiveStep(run, job), step)
    most_shares: int | None = None
    levels = count(1)
    while True:
        level = next(levels)
        shares = _by_size(replies, size) if size else _by_count(replies, fold.size or 0)
        if most_shares is not None and len(shares) >= most_shares:
            return _not_shrinking(run, job)
        stored = [Share(run.log.keep(run.mask(text)), len(shares) == 1, are_parts) for text in shares]
        position = f"{job.position}.{level:03}"
        if len(shares) == 1:
            key = job.key.in_level(level) if has_tried_whole else job.key
            has_tried_whole = True
            outcome = await run_job(replace(job, key=key, position=position, share=stored[0]))
        else:
            part = _part_job(job, fold, level, position)
            outcome = await run_level(part, FanOut(over="items"), Items(to_builtins(stored), 0, []))
        if size and outcome.overflow and outcome.ref and size > SMALLEST_SHARE:
            await _set_aside(run, outcome.ref)
            size, most_shares = min(size, max(len(text.encode()) for text in shares)) // 2, None
            run.warn(f"{step.name}: a share did not fit the model's window, so the shares were made smaller")
        elif len(shares) == 1 or outcome.status != "completed" or not outcome.ref:
            if outcome.ref and outcome.ref.fanned:  # the parts that did complete are not the step's result
                return replace(outcome, ref=replace(outcome.ref, produced=False))
            return outcome
        else:
            replies = [
                quote(replace(record, item=None), job) for record in await replies_of(run.log, outcome.ref)
            ]
            are_parts, most_shares = True, len(shares)


async def _set_aside(run: Run, level: ResultRef) -> None:
    """Smaller shares take over this level's work, so its failures are not the run's."""
    for row in list(await run.log.rows(level.key, fanned=level.fanned)):
        if (record := row.record).status == "failed" and not row.state.replaced:
            record.note = f"done in smaller shares: {record.error}"
            record.status, record.error = "skipped", None
            run.log.save(row)
    settle(run, level.key)


def _part_job(job: Job, fold: Fold, level: int, position: str) -> Job:
    frame = replace(job.frame, briefing=(*job.frame.briefing, *told_at_gates(job)))
    return Job(
        step=fold.part,
        key=job.key.in_level(level),
        position=position,
        frame=frame,
        results=job.results,
        round=job.round,
        # Each partial call gets the critique, since only it sees the material that may have been missed. It
        # does not get the last round's reply, which is for the final call to revise.
        revision=job.revision and replace(job.revision, own=None),
    )


async def _previous(run: Run, job: Job) -> list[str]:
    group = work_of(latest(job.results))
    refs = [ref for ref in (group.refs if group else ()) if ref.key not in job.frame.hidden and not ref.words]
    return [quote_row(r) if ref.row else quote(r, job) for ref in refs for r in await handed(run.log, ref)]


async def _share_size(active: ActiveStep, step: AgentStep) -> int:
    async def perform() -> Window:
        candidate = active.run.candidate(step)
        tokens = min(
            (candidate and candidate.endpoint.window(candidate.model)) or USUAL_WINDOW, LARGEST_WINDOW
        )
        fixed = len(step.agent.body.encode()) + len(step.instruction.encode())
        return Window(max(tokens * BYTES_A_TOKEN - fixed, SMALLEST_SHARE))

    window = await active.effect("window", EffectRequest(Window), perform)
    assert isinstance(window, Window)
    return window.size


def _by_count(replies: Sequence[str], size: int) -> list[str]:
    """Splits the replies into shares of nearly equal count, so that the last is not left with one reply."""
    shares = max(1, ceil(len(replies) / size))
    ends = [len(replies) * number // shares for number in range(shares + 1)]
    return [_SEPARATOR.join(replies[ends[number] : ends[number + 1]]) for number in range(shares)]


def _by_size(replies: Sequence[str], size: int) -> list[str]:
    return list(
        _packed([piece for reply in replies for piece in _pieces(reply, size)], size, _SEPARATOR)
    ) or [""]


def _pieces(reply: str, size: int) -> list[str]:
    """A reply that is too large is split at line ends, and each piece keeps the reply's tags."""
    if len(reply.encode()) <= size:
        return [reply]
    opening, closing = reply[: reply.index(">") + 1], reply[reply.rindex("<") :]
    room = max(size - len(opening.encode()) - len(closing) - 2, size // 2)
    lines = reply[len(opening) : -len(closing)].strip("\n").split("\n")
    cut = [part for line in lines for part in _cut(line, room)]
    return [f"{opening}\n{text}\n{closing}" for text in _packed(cut, room, "\n")]


def _cut(line: str, size: int) -> Iterator[str]:
    """A line that is itself too large is split at a space, or failing that anywhere."""
    start = 0
    while len(line) - start > len(head := line[start : start + size].encode()[:size].decode(errors="ignore")):
        head = head[: head.rfind(" ", len(head) // 2) + 1] or head
        yield head
        start += len(head)
    yield line[start:]


def _packed(texts: Sequence[str], size: int, separator: str) -> Iterator[str]:
    share: list[str] = []
    used = 0
    for text in texts:
        length = len(text.encode())
        if share and used + length > size:
            yield separator.join(share)
            share, used = [], 0
        share.append(text)
        used += length + len(separator)
    if share:
        yield separator.join(share)


def _not_shrinking(run: Run, job: Job) -> Outcome:
    error = (
        "fold: its replies for the parts are as long as the parts were, so they would never fit in one call; "
        "ask for shorter replies, or use a model with a larger window"
    )
    ActiveStep(run, job).fail(failed := Failed(error))
    return failed_outcome(job, failed)
