"""An agent's first message: its task, item and hand-off, and how to write markers or JSON in its reply."""

from collections.abc import Iterator

from msgspec import Struct

from foldrun.engine.effects import Parts
from foldrun.engine.job import FlowEnding, Job, Share
from foldrun.engine.replies import defused
from foldrun.engine.run import Run
from foldrun.engine.steps.handoff import Handoff, Handoffs, as_text, from_a_person, quote
from foldrun.journal.stored import encode
from foldrun.messages import User
from foldrun.workspace.plan import MOST_PICKS, AgentStep, Marker, own_markers

_TOLD = {
    "approve": "A person approved this step, with a note",
    "event": "The event that this step waited for has come, with this payload",
}
_EFFECTS = {"stop-if": ", which ends the flow early", "skip-if": ", which skips the remaining steps"}


class Briefing(Struct, frozen=True):
    """The part of the message that every instance and attempt of a step shares."""

    text: str
    own: str  # the part about one item, which goes last so that `text` can be cached
    withheld: bool
    notes: tuple[str, ...]
    parts: Parts


async def make_briefing(run: Run, handoffs: Handoffs, job: Job, step: AgentStep) -> Briefing:
    handoff = Handoff("", "") if job.share else await handoffs.for_job(job)
    told = [*job.frame.briefing, *told_at_gates(job), await critique(handoffs, job) if job.revision else None]
    is_per_item = job.frame.item is not None and job.fan_out is None
    shared = [
        _followed(run, job),
        job.frame.task and f"Task:\n{job.frame.task}",
        (inputs := _inputs(job)) and f"Inputs:\n{inputs}",
        handoff.text,
        *(f"What the flow {name} was asked to do:\n{text}" for name, text in job.frame.instructions),
        step.instruction if job.memory else step.instruction and f"Your step:\n{step.instruction}",
        *(() if is_per_item else told),
        _ended(job.frame.ending) if job.frame.ending else None,
        *_expectations(job, step),
    ]
    own = [handoff.own, *(told if is_per_item else ())]
    text, own_text = run.mask("\n\n".join(filter(None, shared))), run.mask("\n\n".join(filter(None, own)))
    parts = _parts(job, step) if run.replay or run.spec.record else {}
    return Briefing(text, own_text, handoff.withheld, handoff.notes, parts)


def _followed(run: Run, job: Job) -> str | None:
    if not (after := run.spec.after):
        return None
    # The run's id is left out under `reuse:`. It differs every time, so no later run would have the same
    # prompt and be able to reuse the reply.
    which = "a run" if job.frame.item and job.step.reuse else f"run {after.id}"
    return f"This flow was started because {which} of the flow {after.flow} {after.status}."


def _ended(ending: FlowEnding) -> str:
    return defused(f"The flow has ended, with the status {ending.status}. {ending.error or ''}".strip())


def told_at_gates(job: Job) -> Iterator[str]:
    for gate, words in zip(job.step.gates, job.gate_words, strict=False):
        if words:
            asked = f'A person was asked "{gate.question}" and answered'
            yield from_a_person(
                job.step.name, f"{asked if gate.kind == 'ask' else _TOLD[gate.kind]}:\n{words}"
            )


async def first_message(run: Run, job: Job, briefing: Briefing, feedback: str | None) -> User:
    item = job.frame.item
    parts = [
        f"Your item:\n{defused(as_text(item.value))}" if item else None,
        briefing.own,
        await _share(run, job.share) if job.share else None,
        await own_last_work(run, job),
        job.takeover and defused(job.takeover),
        feedback and f"Your last attempt failed: {defused(feedback)}",
    ]
    own = "\n\n".join(filter(None, parts))
    if (item or job.share) and briefing.text:
        return User(own, shared=briefing.text)
    return User("\n\n".join(filter(None, [briefing.text, own])) or "Do your job as described.")


async def _share(run: Run, share: Share) -> str:
    await run.log.writer.durable()
    material = "your own results for the parts of the material" if share.are_parts else "the material"
    if share.is_whole:
        return f"Here is all of {material}:\n\n{run.log.text(share.text)}\n\nYour reply is the whole result."
    return (
        f"Here is one share of {material}:\n\n{run.log.text(share.text)}\n\nYour reply is only a part, and "
        "will be combined with the other parts. Keep every fact, name and count that the whole will need."
    )


async def critique(handoffs: Handoffs, job: Job) -> str | None:
    if not job.revision:
        return None
    own = job.revision.own
    text = await handoffs.render(job.revision.critique, job)
    if own in job.revision.critique and job.step.loop and job.step.loop.until and not job.revision.alone:
        return f"This is round {job.round}. Your review of the last round was:\n{text}"
    return f"This is round {job.round}. The last round was sent back:\n{text}"


async def own_last_work(run: Run, job: Job) -> str | None:
    own = job.revision and job.revision.own
    if not job.revision or not own or own in job.revision.critique:
        return None
    item = job.frame.item
    key = own.key.for_item(item.index) if own.fanned and item else own.key
    for row in await run.log.rows(key, fanned=False):
        # A loop may have repeated the step that lists the items, so this index may now be a different item.
        if row.record.status == "completed" and not (own.fanned and item and row.record.item != item.value):
            return f"Your work in the last round, to revise:\n{quote(row.record, job)}"
    return None


def _inputs(job: Job) -> str:
    lines = []
    for name, value in job.frame.inputs.items():
        is_file = isinstance(value, str) and value.startswith(f"inputs/{name}")
        lines.append(f"- {name}: {as_text(value)}{' (a file)' if is_file else ''}")
    return "\n".join(lines)


def _expectations(job: Job, step: AgentStep) -> list[str]:
    """What the flow will do with the reply, which the agent cannot know unless it is told."""
    said = []
    as_json = step.json or step.schema is not None
    place = "as a top-level value" if as_json else "alone on the last line"
    if step.schema is not None:
        said.append(f"Reply with one JSON value that fits this schema:\n{encode(step.schema)}")
    elif as_json:
        said.append("Reply with one JSON value.")
    said += _about_markers((*job.markers, *own_markers(step)), place)
    if step.delegates:
        said.append(
            f"You may hand work on by ending your reply with up to {MOST_PICKS} lines of the form "
            f"`agent: instruction`. Choose among these, or choose nobody:\n{_team(step)}"
        )
    return said


def _about_markers(markers: tuple[Marker, ...], place: str) -> Iterator[str]:
    cases: dict[str, list[str]] = {}
    for marker in markers:
        if marker.option == "case":
            cases.setdefault(marker.group, []).append(marker.text)
    for words in cases.values():
        yield f"Choose the one that fits, if any does, and write it {place}: {' or '.join(words)}."
    for marker in markers:
        if marker.option == "until":
            yield f"Only if nothing needs changing, write {marker.text} {place}."
        elif marker.option != "case":
            ends = _EFFECTS.get(marker.option, "")
            yield f"Only if {marker.text} applies{ends}, write it {place}."
    if any(marker.option != "until" for marker in markers):
        yield "If none applies, leave these words out: the flow then takes its other way."


def _team(step: AgentStep) -> str:
    return "\n".join(f"- {each.name}: {' '.join(each.agent.description.split())}" for each in step.delegates)


def _parts(job: Job, step: AgentStep) -> Parts:
    """What a recording compares of the message. Of the hand-off, that is only the steps' names."""
    return {
        "task": job.frame.task or "",
        "inputs": "\n".join(f"- {name}: {as_text(value)}" for name, value in job.frame.inputs.items()),
        "after": ", ".join(ref.key for ref in job.results.refs) if job.results else "",
        "context": step.context if job.results else "",
        "continues": step.continues or "",
        "caller's instruction": job.frame.instructions[-1][1] if job.frame.instructions else "",
        "instruction": step.instruction,
        "questions": "\n".join(gate.question for gate in step.gates if gate.question),
        "output": "json" if step.json else "",
        "schema": "" if step.schema is None else encode(step.schema),
        "markers": ", ".join(dict.fromkeys(marker.text for marker in job.markers)),
        "until": (step.loop and step.loop.until) or "",
        "stop-if": step.stop_if or "",
        "skip-if": step.skip_if or "",
        "delegates": _team(step),
    }
