"""What is done as a run comes to rest: its outputs, its summary and its recording."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from foldrun.diagnostics import UserError
from foldrun.engine.effects import RECORD_AGAIN, Replay
from foldrun.engine.run import Run
from foldrun.journal.keys import StepKey
from foldrun.journal.records import RunStatus, Savings
from foldrun.journal.run_log import RunLog
from foldrun.journal.stored import Ending, RunSpec
from foldrun.runs.formatting import dollars
from foldrun.system import files
from foldrun.system.delivery import Delivery

REASONS_SHOWN = 8


def replay_for(spec: RunSpec, mask: Callable[[str], str]) -> Replay | None:
    if spec.record and (os.path.isdir(spec.record) or not _may_be_replaced(Path(spec.record))):
        raise UserError(f"{spec.record} exists and is not a recording", "name another file")
    if not spec.replay:
        return None
    from foldrun.journal.recording import load

    return Replay(load(Path(spec.replay)), mask)


def complete(run: Run, result: str) -> tuple[RunStatus, Ending]:
    if run.replay and (unused := _never_replayed(run, run.replay)):
        return "failed", Ending(error=f"the recording has steps that did not run: {unused} ({RECORD_AGAIN})")
    try:
        for path, content in run.replay.recording.outputs.items() if run.replay else ():
            with files.replacing(run.resources.step_env("replay", None).writable(f"outputs/{path}")) as draft:
                draft.write_bytes(content)
        delivery = _deliver(run)
    except (UserError, OSError) as error:
        return "failed", Ending(result=result, error=f"the outputs could not be copied: {error}")
    return "completed", Ending(result=result, delivered=delivery.copied, notes=delivery.notes)


def _deliver(run: Run) -> Delivery:
    if not run.ledgers.takings():
        return run.folder.deliver(replace=not run.replay)
    from foldrun.engine.steps.held_items import lock_of
    from foldrun.engine.steps.save import add_later_rows

    with lock_of(run.log.journal, run.plan.flow.name):
        add_later_rows(run)
        return run.folder.deliver()


def deliver_always_outputs(run: Run, ending: Ending) -> None:
    if run.always_outputs:
        try:
            delivery = run.folder.deliver(replace=not run.replay, only=run.always_outputs)
            ending.delivered, notes = delivery.copied, delivery.notes
        except (UserError, OSError) as error:
            notes = [f"the outputs could not be copied: {error}"]
        ending.notes += notes


def describe(run: Run, status: RunStatus, ending: Ending) -> None:
    """Add what a reader or a resume will want to know."""
    ending.lasting_notes = list(run.report.notes)
    ending.count = run.endings + 1
    ending.exhausted = sorted(run.report.exhausted)
    has_ended = status not in ("interrupted", "parked") and not run.replay
    if has_ended and (run.report.has_saved or run.log.resumed):
        ending.saved = savings(run.log)
    if run.spec.ancestors and status != "interrupted":
        ending.notes += _reuse_report(run, ending.saved or savings(run.log))
    # With --batch, a parked sample has no replies yet, so there is nothing to estimate the whole run from.
    if run.spec.sample and (status == "completed" or (status == "parked" and not run.spec.batch)):
        from foldrun.runs.estimates.sample import whole_run

        ending.projection = whole_run(run, is_parked=status == "parked")
    if run.spec.test:
        ending.notes.append(f"a test run: nothing was sent, and what it wrote is in {run.folder.path}")
    if run.spec.record:
        ending.notes.append(f"recorded in {run.spec.record}")


def publish(run: Run) -> None:
    """Hand the run, now that it is all on disk, to whoever asked for a copy."""
    if any(name.startswith("OTEL_") for name in os.environ):
        from foldrun.runs.telemetry import export

        export(run)
    if run.spec.record:
        from foldrun.journal.recording import dump

        written = (file for file in run.folder.outputs.rglob("*") if file.is_file() and not file.is_symlink())
        outputs = {file.relative_to(run.folder.outputs).as_posix(): file.read_bytes() for file in written}
        outputs = {run.mask(name): run.folder.secrets.mask_bytes(data) for name, data in outputs.items()}
        with files.replacing(Path(run.spec.record)) as draft:
            draft.write_bytes(dump(run.log.journal, run.log.id, outputs))


def _may_be_replaced(file: Path) -> bool:
    if not file.exists():
        return True
    with file.open("rb") as opened:
        head = opened.read(200)
    return not head.strip() or b"foldrun_recording" in head


def _never_replayed(run: Run, replay: Replay) -> str:
    ran = {event.step for event in run.log.journal.events(run.log.number)}
    # A fold's partial calls are not reported: how many start before one overflows the context window depends
    # on timing, so a replay may make fewer.
    unused = [step for step in replay.recording.steps if step not in ran and not StepKey(step).last.level]
    return ", ".join(unused[:REASONS_SHOWN])


def savings(log: RunLog) -> Savings:
    saved = Savings()
    for row in log.journal.steps_with_calls(log.number):
        worth = row.state.worth
        saved.reuse = None if saved.reuse is None or worth is None else round(saved.reuse + worth, 10)
        saved.cache = round(saved.cache + row.state.cache_saved, 10)
        saved.batch = round(saved.batch + row.record.batch_saved_usd, 10)
        saved.reused_steps += row.record.reused
    return saved


def _reuse_report(run: Run, saved: Savings) -> list[str]:
    paid = (row for row in run.log.journal.steps(run.log.number) if not row.record.reused)
    ran = Counter((row.record.agent, row.state.why_run) for row in paid if row.state.why_run)
    reused, amount = saved.reused_steps, "an unknown amount" if saved.reuse is None else dollars(saved.reuse)
    report = [f"reused {reused:,} of {reused + ran.total():,} steps, saving {amount}"]
    for (agent, why), times in list(ran.items())[:REASONS_SHOWN]:
        report.append(f"ran {agent} ({times:,} times): {why}" if times > 1 else f"ran {agent}: {why}")
    if len(ran) > REASONS_SHOWN:
        report.append(f"and {len(ran) - REASONS_SHOWN:,} more, which `foldrun status` lists")
    return report
