"""One attempt at a tool step, and what its script is given."""

from collections.abc import Iterator
from functools import cache
from os import SEEK_END
from tempfile import SpooledTemporaryFile
from typing import IO

from msgspec import Struct

from foldrun.engine.effects import EffectRequest, Found, taken
from foldrun.engine.gates import GateRequest
from foldrun.engine.job import Done, Failed, Job, work_of
from foldrun.engine.outward import OutwardCall, send_once
from foldrun.engine.replies import read_value
from foldrun.engine.run import ActiveStep, Run, environment_of
from foldrun.engine.steps.files import check_unchanged
from foldrun.engine.steps.handoff import as_text, handed, label
from foldrun.journal.earlier_runs import EarlierRuns, index_entry
from foldrun.journal.events import Fed, Items, Ran, ResultRef
from foldrun.journal.items import levels_of
from foldrun.journal.keys import StepKey
from foldrun.journal.records import StepRecord, Waiting
from foldrun.journal.stored import digest, encode
from foldrun.messages import Json
from foldrun.system.processes import Finished
from foldrun.tools.script import run_script
from foldrun.tools.toolbox import not_made
from foldrun.workspace.plan import ToolStep

OUTPUT_IN_A_FAILURE = 20_000
# How many bytes of a script's stdin the journal keeps, not counting the task and inputs.
STDIN_KEPT, STDIN_KEPT_FOR_AN_ITEM = 20_000, 4_000
STDIN_IN_MEMORY = 2**18  # bytes; a longer input waits in a temporary file


class ScriptInput(Struct, frozen=True):
    stdin: IO[bytes]
    shown: str  # the item and the replies, if a person may be asked about them
    digest: str  # of the script's input, without the item, labels, ids, times or costs
    head: str  # the task, inputs, item and answer


class ScriptSteps:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._numbers = cache(self._item_numbers)

    async def attempt(self, active: ActiveStep, step: ToolStep) -> Done | Failed:
        with SpooledTemporaryFile(STDIN_IN_MEMORY) as stdin:
            is_shown = bool(step.tool.outward or step.gates)
            return await self._attempt(active, step, await self._input(active.job, stdin, is_shown=is_shown))

    async def _attempt(self, active: ActiveStep, step: ToolStep, given: ScriptInput) -> Done | Failed:
        run, job, key = self._run, active.job, f"{active.attempt}/script"
        if step.tool.outward and run.spec.test:
            return Done(not_made(step.name, given.shown), described_only=True)
        active.compare(key, lambda: {"input": encode({"task": job.frame.task, "inputs": job.frame.inputs})})

        async def execute(idempotency_key: str = "") -> Ran:
            again = "its folder or input changed" if step.tool.reuse else "a script runs again in every rerun"
            active.not_reused(lambda: "what it sends is new" if step.tool.outward else again)
            step_env = await environment_of(run, job, active.row.record)
            run.folder.changes += 1
            active.log.write("", _as_fed(active, given.stdin))
            given.stdin.seek(0)
            finished = await run_script(
                step.tool, step_env, stdin=given.stdin, idempotency_key=idempotency_key
            )
            run.folder.changes += 1
            return as_ran(finished, "the script")

        async def perform() -> Ran | Failed:
            if job.frame.file:
                await check_unchanged(job.frame.file, await environment_of(run, job))
            elif step.tool.outward and job.frame.item and (file := job.frame.item.file):
                # The file may be gone, since an earlier step may have moved it. If it is still there, it must
                # be unchanged, so that what is sent is what was read and approved.
                await check_unchanged(file, await environment_of(run, job), may_be_gone=True)
            if not step.tool.outward:
                return await _approved_again(active, given) or await execute()
            from foldrun.journal.format_1 import script_digest

            item, name = job.frame.item and job.frame.item.value, step.tool.name
            old_digest = script_digest(given.head, given.shown)
            call = OutwardCall(
                name, given.digest, given.shown, item, declared=name, format_1_digest=old_digest
            )
            return await send_once(active, key, call, execute)

        ran = await active.effect(key, _ScriptRequest(active, step, given), perform)
        if isinstance(ran, Failed):
            return ran
        if ran.declined and job.frame.item:
            return Failed(ran.reason, "rejected")
        if not ran.passed:
            return Failed(ran.reason, "check", ran.output or None)
        return read_value(ran.output, step.schema) if step.json else Done(ran.output)

    async def previous(self, job: Job) -> Iterator[StepRecord]:
        """The records of the previous group. An item gets only its own from a fan-out around or before it."""
        item = job.frame.item
        group = None if job.fan_out or job.step.each or job.starts_pipeline else work_of(job.results)
        found: list[Iterator[StepRecord]] = []
        for ref in group.refs if group else ():
            if ref.key not in job.frame.hidden:
                depth = sum(part.item is not None for part in ref.key.parts)
                levels = levels_of(job.item_id)
                is_outside = item and ref.fanned and depth < len(levels)
                found.append(
                    self._of_item(ref, levels[depth]) if is_outside else await handed(self._run.log, ref)
                )
        return (record for records in found for record in records)

    async def _input(self, job: Job, stdin: IO[bytes], *, is_shown: bool) -> ScriptInput:
        run, item = self._run, job.frame.item
        replies, digests = [], []
        head = {"task": job.frame.task, "inputs": job.frame.inputs, "item": item and item.value}
        said = [
            (gate.kind, words) for gate, words in zip(job.step.gates, job.gate_words, strict=False) if words
        ]
        # An approver's note is left out of the digest, or a different note would send the same thing again.
        answer = next((words for kind, words in reversed(said) if kind != "approve"), None)
        files = run.folder.version_of_inputs(job.frame.inputs)
        # With `key:`, an edited file is still the same item, so its content must be part of the digest.
        if item and item.file:
            files.append(item.file.digest)
        extra: dict[str, Json] = {"gate": said[-1][1]} if said else {}
        if run.spec.after:
            extra["after"] = run.spec.after
        if ending := job.frame.ending:
            flow = run.plan.flow.name
            extra["run"] = {"id": run.log.id, "flow": flow, "status": ending.status, "error": ending.error}
            digests.append(encode([ending.status, ending.error]))
        stdin.write(f'{encode(head | extra)[:-1]},"previous":['.encode())
        for index, record in enumerate(await self.previous(job)):
            stdin.write(f"{',' if index else ''}{encode(record)}".encode())
            digests.append(result_digest(run, job, record))
            if is_shown:
                replies.append(f"{label(record)} ({record.status}):\n{record.result or ''}")
        stdin.write(b"]}")
        return ScriptInput(
            stdin,
            "\n\n".join([*([as_text(item.value)] if item else []), *replies]),
            digest(
                encode([job.frame.task, sorted(job.frame.inputs.items()), files, answer, sorted(digests)])
            ),
            encode(head | {"gate": answer}),
        )

    def _of_item(self, ref: ResultRef, item_id: str) -> Iterator[StepRecord]:
        log, number = self._run.log, self._numbers(ref.key).get(item_id)
        rows = log.journal.instance(log.number, ref.key.for_item(number)) if number else []
        return (row.record for row in rows if row.record.status != "skipped" and not row.state.replaced)

    def _item_numbers(self, fan_out: StepKey) -> dict[str, int]:
        log = self._run.log
        items = log.journal.last_event(log.number, fan_out, Items)
        return {item_id: number for number, item_id in enumerate(items.ids() if items else (), 1)}


def _as_fed(active: ActiveStep, stdin: IO[bytes]) -> Fed:
    """The task and inputs come first and are the same for every item, so they are stored once."""
    run, frame = active.run, active.job.frame
    shared = encode({"task": frame.task, "inputs": frame.inputs})[:-1]
    size, margin = stdin.seek(0, SEEK_END), run.folder.secrets.margin
    stdin.seek(len(shared.encode()))
    start = stdin.read((STDIN_KEPT_FOR_AN_ITEM if frame.item else STDIN_KEPT) + margin)
    text, is_cut = run.mask(start.decode(errors="ignore")), stdin.tell() < size
    if is_cut:
        text = text[: max(len(text) - margin, 0)]
    return Fed(run.log.keep(run.mask(shared)), text, size if is_cut else 0)


def result_digest(run: Run, job: Job, record: StepRecord) -> str:
    """A digest of an earlier record's content, which is the same whichever step, row or run made it."""
    is_own = job.frame.item and record.item == job.frame.item.value
    return digest(
        encode([None if is_own else record.item, record.status, record.result]).replace(run.log.id, ""), 8
    )


class _ScriptRequest(EffectRequest[Ran]):
    """A script runs again in a rerun, unless it says `reuse: true`."""

    def __init__(self, active: ActiveStep, step: ToolStep, given: ScriptInput) -> None:
        super().__init__(Ran)
        run, self._job, self._digest = active.run, active.job, ""
        if step.tool.reuse and not run.replay:
            definition = run.resources.toolbox.definition(step.tool, run.folder)
            # A renamed file is the same item, but the script's output may hold its name.
            name = [item.value] if (item := active.job.frame.item) and item.file else []
            self._digest = digest(encode([definition, given.digest, step.workplace.workdir, *name]), 12)

    def entry(self, result: Ran) -> str | None:
        return index_entry(self._digest, self._job.item_id) if self._digest and result.passed else None

    def reused(self, earlier: EarlierRuns) -> Found[Ran] | None:
        job = self._job
        if not self._digest:
            return None
        for found in earlier.find(self._digest, Ran, job.key, job.item_id, any_item=False):
            if found.completed:
                return taken(found, Ran(True, found.value.output, reused=True), self._digest, job.item_id)
        return None


async def _approved_again(active: ActiveStep, given: ScriptInput) -> Failed | None:
    """Asks again if a `reuse: true` script has to run, and its approval was only kept from an earlier run."""
    job = active.job
    said = zip(job.step.gates, job.gate_result.said, strict=True) if job.gate_result else ()
    if not any(gate.kind == "approve" and words.is_earlier(job.frame.item) for gate, words in said):
        return None
    waiting = Waiting(agent=job.step.name, kind="approve", preview=given.shown)
    question = GateRequest(active, waiting, [job.step.name, given.digest], spends_approval=True)
    decision = await question.ask("again")
    if isinstance(decision, Failed):
        return decision
    return None if decision.passes else Failed(f"rejected by {decision.author or 'a person'}", "rejected")


def as_ran(finished: Finished, what: str) -> Ran:
    stdout = finished.stdout.removesuffix("\n")
    if finished.code == 0 and not finished.timed_out:
        return Ran(True, stdout)
    ending = "ran out of time" if finished.timed_out else f"exited with {finished.code}"
    output = "\n".join(
        _both_ends(text.strip()) for text in (finished.stdout, finished.stderr) if text.strip()
    )
    reason = f"{what} {ending}:\n{output}" if output else f"{what} {ending}"
    return Ran(False, stdout, reason, unsure=finished.timed_out or finished.code < 0)


def _both_ends(text: str) -> str:
    if len(text) <= OUTPUT_IN_A_FAILURE:
        return text
    half = OUTPUT_IN_A_FAILURE // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
