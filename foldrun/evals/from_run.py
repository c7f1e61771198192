"""Writes a run that has happened as an eval's case, with its replies and decisions as `given:`."""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from foldrun.check.selection import is_own
from foldrun.diagnostics import UserError
from foldrun.evals import coverage, expectations
from foldrun.evals.given import GivenReplies
from foldrun.journal.events import Answered, Decision, Event, Items
from foldrun.journal.keys import StepKey
from foldrun.journal.records import FanOutBegan, RunRecord, StepChanged, StepRecord
from foldrun.journal.store import Journal
from foldrun.journal.stored import encode
from foldrun.runs.read import record
from foldrun.runs.request import is_program
from foldrun.scaffold import file_name
from foldrun.system.files import write_text
from foldrun.workspace.names import DefinitionKind, fold
from foldrun.workspace.parsing import parse
from foldrun.workspace.plan import AgentStep, Flow, every_step
from foldrun.workspace.resolving import eval_names, load_plan
from foldrun.workspace.resolving.index import Workspace
from foldrun.workspace.text import read_text

# Text that a case reads back as it is when it follows a key on the same line.
_FITS_A_LINE = re.compile(r"(?!.*<!--)[\w{\[][^\x00-\x1f\x7f-\xa0\u2028\u2029]*(?<!\s)")
_REPLY_KEY = re.compile(r"a\d+/(?:t\d+|(?P<judge>verify\d+))")
_GATE_KEY = re.compile(r"gate(\d+)")


class Written(Struct, frozen=True):
    eval: str
    path: str
    notes: list[str]


def add_case(journal: Journal, run_name: str, name: str | None) -> Written:
    """Starts the eval, or adds to one that tests the same flow. It is named after the flow by default."""
    run, workspace = _ended_run(journal, run_name), Workspace(journal.root)
    spec = journal.spec(run.id)
    flow = load_plan(journal.root, spec.target)[0].flow
    if why := run.error and expectations.outage(journal.failed_steps(journal.number(run.id)), flow):
        raise UserError(f"run {run.id} got no reply from {why}", f"first: foldrun resume {run.id}")
    name = file_name(name or spec.target.partition(":")[2])
    path, head = _eval_file(workspace, name, spec.target)
    if any(case.name == f"run {run.id}" for case in parse("eval", path, head).cases):
        raise UserError(f"run {run.id} is already a case of {path}")

    notes: list[str] = []
    if "[[" in (spec.task or ""):
        notes.append("its task has [[brackets]], which were text in the run but are a link in a case")
    copies = {key: f"evals/inputs/{run.id}/{key}/{Path(file).name}" for key, file in spec.files.items()}
    inputs = [
        (key, copies.get(key, spec.inputs[key])) for key in spec.inputs if key in spec.stated or key in copies
    ]
    given = _given(journal, run, flow, notes)
    lines = [f"## run {run.id}"]
    if spec.task:
        lines.append(_entry("task", spec.task, ""))
    for part, entries in (("inputs", inputs), ("given", given), ("expect", _expected(run, flow))):
        texts = [
            _entry(key, value if isinstance(value, str) else encode(value), "  - ") for key, value in entries
        ]
        if texts:
            lines += [f"{part}:", *texts]
    text = head.rstrip("\n") + "\n\n" + "\n".join(lines) + "\n"
    if errors := parse("eval", path, text).errors:
        raise UserError(f"run {run.id} cannot be added to {path}: {errors[0].message}", errors[0].hint)
    for key, copy in copies.items():
        (journal.root / copy).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(journal.folder / "runs" / run.id / "inputs" / key, journal.root / copy)
        notes.append(f"its input {key} is copied to {copy}")
    write_text(journal.root / path, text)
    return Written(name, path, notes)


def _eval_file(workspace: Workspace, name: str, target: str) -> tuple[str, str]:
    """The path and text of the eval of that name, or of a new one. It must test `target`."""
    prefix, _, tested = target.partition(":")
    kind: DefinitionKind = "flow" if prefix == "flow" else "agent"
    existing = [entry.path for entry in workspace.find("eval", name) if is_own(workspace, entry.path)]
    if not existing:
        return f"evals/{name}.md", f"---\n{kind}: {encode(tested)}\n---\n"
    path = existing[0]
    text = read_text(workspace.root / path)
    settings = parse("eval", path, text).settings
    ref = settings.flow if kind == "flow" else settings.agent
    if not ref or fold(tested) not in (fold(entry.name) for entry in workspace.find(kind, ref.name)):
        raise UserError(f"{path} does not test {target}", "name another: foldrun new eval NAME --from RUN")
    return path, text


def _ended_run(journal: Journal, name: str) -> RunRecord:
    run = record(journal, journal.find(name))
    if is_program(journal.spec(run.id).target):
        raise UserError(f"run {run.id} is of a Python program, and an eval tests a flow or an agent")
    if run.sample:
        raise UserError(f"run {run.id} was a sample, so it has no replies for the other items")
    if run.status not in ("completed", "failed"):
        raise UserError(f"run {run.id} is {run.status}", "a case needs a run that has completed or failed")
    return run


def _given(journal: Journal, run: RunRecord, flow: Flow, notes: list[str]) -> list[tuple[str, str]]:
    """Asks GivenReplies where each reply must stand, so that the case hands it to the step that gave it."""
    order, steps = GivenReplies((), flow), {step.key: step for step in run.steps}
    shares = Counter(key.item_of or "" for key in map(StepKey, steps) if key.last.level)
    # A fold records no Items event, so its size is the number of its partial calls.
    for key, count in shares.items():
        order.watch(FanOutBegan(key, "", 0, count, 0))
    for step in run.steps:
        if not step.attempts:  # it may have been skipped, and so takes no reply
            order.watch(StepChanged(step))
    events: defaultdict[str, list[Event]] = defaultdict(list)
    asked: list[tuple[int, str, str, str]] = []
    for event in journal.events(journal.number(run.id)):
        if items := event.read(Items):
            order.watch(FanOutBegan(event.step, "", 0, len(items.values), 0))
        elif event.kind in (Answered.kind_name, Decision.kind_name):
            events[event.step].append(event)
    for key, own in events.items():
        asked += ((seq, name, key, text) for seq, name, text in _said(flow, key, steps.get(key), own))
    replies: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for _, name, key, text in sorted(asked, key=lambda each: each[0]):
        if replies[name].setdefault(order.place(name, key), text) != text:
            notes.append(f"given: cannot tell all of {name}'s steps apart, so {key} gets another's reply")
    answers = (answer for own in events.values() for event in own if (answer := event.read(Answered)))
    if any(answer.reply.message.calls for answer in answers):
        notes.append(
            "its agents called tools, which a given reply does not: files that they wrote will be missing"
        )
    if any(isinstance(step, AgentStep) and step.compact is not None for step in every_step(flow)):
        notes.append("the summary for compact: cannot be given, so it calls a model")
    return [(name, text) for name, by_place in replies.items() for text in _without_gaps(by_place)]


def _said(
    flow: Flow, key: str, row: StepRecord | None, events: list[Event]
) -> Iterator[tuple[int, str, str]]:
    """When each thing was said at a step, by whom, and what. Only the step's last attempt is kept."""
    if not (levels := list(coverage.key_levels(flow, key))):
        return
    step = levels[-1].step
    last: dict[str, tuple[int, str, str]] = {}
    for event in events:
        decision, answer = event.read(Decision), event.read(Answered)
        if decision and (gate := _GATE_KEY.fullmatch(event.key)) and int(gate[1]) < len(step.gates):
            if (name := eval_names.DECISIONS.get(step.gates[int(gate[1])].kind)) == "gate":
                verdict = "approve" if decision.passes else "reject"
                yield event.seq, name, f"{verdict}: {decision.words}" if decision.words else verdict
            elif name:
                yield event.seq, name, decision.words
        elif answer and row and (reply := _REPLY_KEY.fullmatch(event.key)):
            # Keep only the agent's last reply, and the verdicts that the last attempt's judges gave after it.
            if not (reply["judge"] and event.key.startswith(f"a{row.attempts}/")):
                last.clear()
            speaker = eval_names.JUDGE if reply["judge"] else row.agent
            last[reply["judge"] or ""] = (event.seq, speaker, answer.reply.message.text)
    # A failed step's replies are repeated for each retry, so that it fails in the eval too.
    retries = step.retry if row and row.status == "failed" and not levels[-1].part.others else 0
    yield from list(last.values()) * (1 + retries)


def _without_gaps(by_place: dict[int, str]) -> list[str]:
    """No step takes a gap, such as the turn of an item that was skipped, so any reply can fill it."""
    texts: list[str] = []
    for place, text in sorted(by_place.items()):
        texts += [text] * (place + 1 - len(texts))
    # Trailing duplicates are dropped, since an eval repeats its last reply when it runs out.
    while len(texts) > 1 and texts[-1] == texts[-2]:
        texts.pop()
    return texts


def _expected(run: RunRecord, flow: Flow) -> list[tuple[str, str]]:
    known = set(eval_names.ran_names(flow).values())
    ran = [
        name
        for name in dict.fromkeys(name for name, _ in coverage.taken_branches(flow, run.steps))
        if name in known
    ]
    idle = sorted({step.name for step in every_step(flow)}.intersection(known).difference(ran))
    expect = [(key, ", ".join(names)) for key, names in {"ran": ran, "not-ran": idle}.items() if names]
    if run.error:
        # Remove the run's id and the rejecter's name from the expected error, since both differ in the eval.
        error = re.sub("rejected by [^:]*", "rejected by a person", run.error.split("\n")[0])
        return [*expect, ("fails", error.split(run.id)[0][:200].strip())]
    # The result is expected only if an agent gave it. A script's may differ, since an eval is a test run and
    # sends nothing.
    agents = eval_names.agent_names(flow)
    if (run.result or "").strip() and any(s.result == run.result and s.agent in agents for s in run.steps):
        expect.append(("equals", run.result or ""))
    return expect


def _entry(key: str, text: str, bullet: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip() or _FITS_A_LINE.fullmatch(text):
        return f"{bullet}{key}: " + (text.strip() or '""')
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    indent = " " * (len(bullet) or 2)
    return f"{bullet}{key}:\n" + "\n".join(
        indent + line if line else "" for line in (fence, *text.split("\n"), fence)
    )
