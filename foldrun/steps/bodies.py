"""One attempt at an agent step or a tool step."""

from functools import partial

from msgspec import Struct
from msgspec.json import decode

from foldrun.agent.context import Done, Failed, Run, Seat
from foldrun.agent.conversation import Conversation
from foldrun.agent.structured import read_value
from foldrun.agent.system_prompt import system_prompt
from foldrun.agent.tool_calls import Kit
from foldrun.journal.stored import Ran, encode
from foldrun.steps.briefing import Briefing, first_message
from foldrun.steps.handoff import Handoffs
from foldrun.steps.job import Job, work_of
from foldrun.steps.results import records_of
from foldrun.steps.workplace import bench_for
from foldrun.system.processes import Finished
from foldrun.tools.script import run_script
from foldrun.tools.toolbox import not_made
from foldrun.workspace.documents import documents_in_scope
from foldrun.workspace.plan import AgentStep, Document, ToolStep

OUTPUT_IN_A_FAILURE = 20_000


class Prepared(Struct, frozen=True):
    """What every instance and attempt of an agent step shares."""

    briefing: Briefing
    documents: tuple[Document, ...]


def documents_for(run: Run, step: AgentStep) -> tuple[Document, ...]:
    return (*step.agent.skills, *documents_in_scope(run.plan.root, run.plan.library, step.agent.folder))


async def attempt_agent(
    seat: Seat, handoffs: Handoffs, job: Job, step: AgentStep, shared: Prepared
) -> Done | Failed:
    run, record = seat.run, seat.row.record
    for note in shared.briefing.notes:
        run.note(seat.log, note)
    bench = await bench_for(run, job, record)
    held = partial(handoffs.open, job) if shared.briefing.withheld else None
    kit = Kit(
        step.agent, step.model, bench, await run.toolbox.tools_for(step.agent, bench, shared.documents, held)
    )
    readable = not kit.tools.keys().isdisjoint(("open_document", "Read", "Bash"))
    system = system_prompt(step.agent, shared.documents if readable else (), run.spec.date, kit.tools)
    conversation = Conversation(seat, f"a{record.attempts}", run.secrets.mask(system), kit)
    prompt = await first_message(run, job, shared.briefing, seat.row.state.feedback)
    return await conversation.ask(prompt, step.limits, json=step.json, schema=step.schema)


async def attempt_script(seat: Seat, job: Job, step: ToolStep) -> Done | Failed:
    rehearsed = step.tool.outward and seat.run.spec.test

    async def perform() -> Ran:
        stdin = await _script_input(seat.run, job)
        if rehearsed:
            return Ran(True, not_made(step.name, [s["result"] for s in decode(stdin)["previous"]]))
        bench = await bench_for(seat.run, job, seat.row.record)
        return as_ran(await run_script(step.tool, bench, stdin=stdin), "the script")

    ran = await seat.log.effect(f"a{seat.row.record.attempts}/script", "script", Ran, perform)
    if rehearsed:
        return Done(ran.output, rehearsed=True)
    if not ran.passed:
        return Failed(ran.reason, "check", ran.output or None)
    return read_value(ran.output, step.schema) if step.json else Done(ran.output)


def as_ran(finished: Finished, what: str) -> Ran:
    stdout = finished.stdout.removesuffix("\n")
    if finished.code == 0 and not finished.timed_out:
        return Ran(True, stdout)
    ending = "ran out of time" if finished.timed_out else f"exited with {finished.code}"
    output = "\n".join(
        _both_ends(text.strip()) for text in (finished.stdout, finished.stderr) if text.strip()
    )
    return Ran(False, stdout, f"{what} {ending}:\n{output}" if output else f"{what} {ending}")


def _both_ends(text: str) -> str:
    if len(text) <= OUTPUT_IN_A_FAILURE:
        return text
    half = OUTPUT_IN_A_FAILURE // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


async def _script_input(run: Run, job: Job) -> str:
    group = None if job.fan_out else work_of(job.trail)
    handles = [handle for handle in (group.handles if group else ()) if handle.key not in job.frame.hidden]
    # Encoded one at a time: a fan-out's records would take several times the room as objects.
    previous = ",".join(
        [encode(record) for handle in handles for record in await records_of(run.log, handle)]
    )
    item = job.frame.item
    inputs = job.frame.defaults | run.spec.inputs
    head = encode({"task": run.spec.task, "inputs": inputs, "item": item.value if item else None})
    return f'{head[:-1]},"previous":[{previous}]}}'
