"""The command of a `case: run:` or a `when: run:`."""

from functools import partial

from foldrun.diagnostics import UserError
from foldrun.engine.effects import Drift, EffectRequest
from foldrun.engine.job import Failed, Job, latest, work_of
from foldrun.engine.run import ActiveStep, Run, environment_of
from foldrun.engine.steps.attempts import SETTLED
from foldrun.engine.steps.handoff import as_result, handed_in
from foldrun.engine.steps.verify import ask_command
from foldrun.journal.database import JournalError
from foldrun.journal.events import Checked, Failure
from foldrun.journal.stored import encode
from foldrun.workspace.plan import Verify


async def run_condition(run: Run, job: Job, option: str) -> bool | Failed:
    active, command, failed_key = ActiveStep(run, job), job.step.commands[option], f"{option}/failed"
    earlier = run.replay.get(job.key, failed_key, Failure) if run.replay else None
    if active.log.has(SETTLED) or not run.retries_failures:
        earlier = earlier or active.log.get(failed_key, Failure)
    try:
        active.compare(option, lambda: {option: command.argument})
        if earlier and not active.has(option):
            answer: Checked | Failed = Failed(earlier.reason)
        else:
            answer = await active.effect(option, EffectRequest(Checked), partial(_ask, run, job, command))
    except JournalError:
        raise
    except (UserError, OSError) as error:
        answer = Failed(str(error), "final" if isinstance(error, Drift) else "work")
    if isinstance(answer, Checked):
        return answer.passed
    if not (earlier and answer.reason == earlier.reason):  # a recorded failure has the prefix already
        answer = Failed(run.mask(f"{option}: {answer.reason}"), answer.cause)
    active.fail(answer, failed_key)
    return answer


async def _ask(run: Run, job: Job, command: Verify) -> Checked | Failed:
    return await ask_command(command, await environment_of(run, job), await _previous(run, job))


async def _previous(run: Run, job: Job) -> str:
    """The previous JSON value or reply. Several JSON values make an array. A first step gets its item."""
    group = work_of(latest(job.results))
    if (item := job.frame.item) and (not group or group.depth <= job.frame.shared_depth):
        return item.value if isinstance(item.value, str) else encode(item.value)
    records = await handed_in(run.log, group)
    if not group or not all(ref.json or ref.row for ref in group.refs if ref.produced):
        return as_result(records).text
    values = [record.data for record in records]
    return encode(values if len(values) != 1 or any(ref.fanned for ref in group.refs) else values[0])
