"""The gates before a step."""

from collections.abc import Container
from textwrap import indent

from msgspec import Struct
from msgspec.structs import replace

from foldrun.engine.effects import Found, taken
from foldrun.engine.gates import GateRequest
from foldrun.engine.job import Failed, GateResult, GateWords, Job, latest, work_of
from foldrun.engine.run import ActiveStep, Run
from foldrun.engine.steps.gate_files import with_its_files
from foldrun.engine.steps.handoff import as_result, as_text, handed_in
from foldrun.engine.steps.items import listed_items
from foldrun.engine.steps.script_step import ScriptSteps, result_digest
from foldrun.journal.earlier_runs import EarlierRuns
from foldrun.journal.events import Decision, Items
from foldrun.journal.records import StepRecord, Waiting
from foldrun.journal.stored import digest, encode
from foldrun.workspace.plan import BaseStep, Gate, ToolStep, tools_of, with_inner_steps


async def pass_gates(run: Run, job: Job, scripts: ScriptSteps) -> GateResult:
    active = ActiveStep(run, job)
    said: list[GateWords] = []
    items: Items | Failed | None = None
    for index, gate in enumerate(job.step.gates):
        if (decision := active.log.get(key := f"gate{index}", Decision)) is None:
            # A `wait:` or event gate does not list the items, since they may not exist until it has passed.
            if job.step.each and gate.kind in ("approve", "ask"):
                items = items or await listed_items(active, job.step.each)
            if isinstance(items, Failed):
                return GateResult("failed", reason=items.reason)
            if items and job.step.each and job.step.each.new and not items.values:
                break  # the step will be skipped, so nobody is asked
            answer = await (await _question(active, gate, items, scripts)).ask(key)
            if isinstance(answer, Failed):
                active.row.record.status = "waiting"
                active.save()
                return GateResult("parked")
            decision = answer
        if decision.verdict == "expired":
            return GateResult("expired", reason="its gate expired with no decision, and counts as rejected")
        if not decision.passes:
            words = f": {decision.words}" if decision.words else ""
            return GateResult("rejected", reason=f"rejected by {decision.author or 'a person'}{words}")
        by_item = {label.partition(" ")[0]: words for label, words in decision.passed_earlier.items()}
        said.append(GateWords(decision.words, by_item, decision.reused))
    return GateResult("passed", tuple(said))


async def _question(active: ActiveStep, gate: Gate, items: Items | None, scripts: ScriptSteps) -> GateRequest:
    run, job, step = active.run, active.job, active.job.step
    groups = await _handed_over(run, job, items, scripts)
    files = ""
    if gate.kind == "approve" and _action(run, step) and not run.replay:
        await run.log.writer.durable()
        bare, groups = groups, [[with_its_files(run, record) for record in records] for records in groups]
        files = "" if groups == bare else digest(encode([[r.result for r in records] for records in groups]))
    listed = _listed(run, job, items, groups) if items else None
    if listed:
        groups = [[record for record in records if not _is_about(record, listed)] for records in groups]
    texts = [text for records in groups if (text := as_result(records).text)]
    given = [job.frame.task, *(f"{name}: {as_text(value)}" for name, value in job.frame.inputs.items())]
    item = job.frame.item
    about = f"Item: {item.file.path if item.file else as_text(item.value)}" if item else None
    preview = "\n\n".join(filter(None, [about, *(texts or given)]))
    shown = [
        gate.question or (gate.kind == "wait" and gate.seconds),
        # Sorted, so that the order of a table's rows makes no difference.
        sorted(result_digest(run, job, record) for records in groups for record in records),
        None if texts else [given, run.folder.version_of_inputs(job.frame.inputs)],
        _action(run, step),
        bool(items),
    ]
    scripts_inside = (inner.tool for inner in with_inner_steps(step) if isinstance(inner, ToolStep))
    runs_again = gate.kind == "approve" and any(not (tool.outward or tool.reuse) for tool in scripts_inside)
    waiting = Waiting(agent=step.name, kind=gate.kind, question=gate.question, preview=preview)
    waiting.on_reject = "sends-back" if job.rejection_repeats else None
    if listed is None:
        return GateRequest(
            active, waiting, shown, seconds=gate.seconds, spends_approval=runs_again, files=files
        )
    request = _FanOutGateRequest(
        active, waiting, shown, seconds=gate.seconds, spends_approval=runs_again, files=files
    )
    request.items = {each.label: each.text for same in listed.values() for each in same}
    return request


def _action(run: Run, step: BaseStep) -> object:
    """What the gate lets happen. A decision is not kept for a step that now does something else."""
    if isinstance(step, ToolStep):
        reused = step.tool.reuse and not run.replay
        return step.name, reused and run.resources.toolbox.definition(step.tool, run.folder)
    outward = {tool.name for inner in with_inner_steps(step) for tool in tools_of(inner) if tool.outward}
    return outward and (sorted(outward), step.instruction)


class _ShownItem(Struct):
    label: str  # its id, then a digest of each of its results
    text: str


def _listed(run: Run, job: Job, items: Items, groups: list[list[StepRecord]]) -> dict[str, list[_ShownItem]]:
    """The items to show, keyed by their JSON. Each comes with its own results from an earlier fan-out."""
    listed: dict[str, list[_ShownItem]] = {}
    for item_id, value in zip(items.ids(job.item_id), items.values, strict=True):
        listed.setdefault(encode(value), []).append(_ShownItem(item_id, f"- {as_text(value)}"))
    for record in (record for records in groups for record in records if _is_about(record, listed)):
        for each in listed[encode(record.item)]:
            each.label += f" {result_digest(run, job, record)}"
            each.text += "\n" + indent(record.result or "", "  ")
    return listed


def _is_about(record: StepRecord, listed: Container[str]) -> bool:
    return record.item is not None and encode(record.item) in listed


async def _handed_over(
    run: Run, job: Job, items: Items | None, scripts: ScriptSteps
) -> list[list[StepRecord]]:
    """What the step is about to be handed. For a tool step that is exactly what its script will get."""
    if isinstance(job.step, ToolStep):
        records = await scripts.previous(job)
        return [[record for record in records if record.status == "completed" and record.result]]
    previous, hidden = latest(job.results), job.frame.hidden.union(items.sources if items else ())
    groups = [work_of(previous), *([previous] if previous and previous.judges else [])]
    return [await handed_in(run.log, group, hidden) for group in groups]


class _FanOutGateRequest(GateRequest):
    """A gate on a fan-out. It shows, and covers, the items that no earlier run has let through."""

    items: dict[str, str]  # each one's text, by its label
    _passed: dict[str, str] | None = None

    def reused(self, earlier: EarlierRuns) -> Found[Decision] | None:
        if (found := next(self.earlier_decisions(earlier), None)) is None:
            return None
        then = found.value
        passed = then.passed_earlier | dict.fromkeys(then.shown if then.passes else (), then.words)
        self._passed = (
            {} if self.spends_approval else {each: passed[each] for each in self.items if each in passed}
        )
        left = self._left()
        if self.was_asked():
            return None
        if self._passed and not left:
            # The items that were rejected are no longer listed.
            then = then if then.passes else Decision("approved")
        elif not (self.still_holds(then) and not then.passes and set(left) == set(then.shown)):
            return None
        decision = replace(then, reused=True, shown=left, passed_earlier=self._passed)
        return taken(found, decision, self.digest, self.active.job.item_id)

    async def wait(self) -> Decision | Failed:
        left = self._left()
        earlier = f", besides {len(self._passed):,} let through earlier" if self._passed else ""
        heading = f"{len(left):,} {'item' if len(left) == 1 else 'items'}{earlier}:"
        listing = "\n".join([heading, *map(self.items.__getitem__, left)])
        self.waiting.preview = "\n\n".join(filter(None, [listing, self.waiting.preview]))
        decision = await super().wait()
        if isinstance(decision, Failed):
            return decision
        return replace(decision, shown=left, passed_earlier=self._passed or {})

    def _left(self) -> list[str]:
        return [each for each in self.items if each not in (self._passed or ())]
