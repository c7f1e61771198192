"""Decides a run's gates, steers it and stops it. This only writes to the journal, so any process may."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from foldrun.diagnostics import UserError
from foldrun.journal.batches import state_of
from foldrun.journal.control import (
    LONGEST_MESSAGE_BYTES,
    AlreadyDriven,
    SteeringMessage,
    decide_gate,
    post_message,
    run_lock,
    waiting_gates,
)
from foldrun.journal.decisions import save_stall
from foldrun.journal.events import Decision
from foldrun.journal.records import AgentSlot, Steering, Waiting
from foldrun.journal.store import Journal
from foldrun.runs.read import summary
from foldrun.workspace.names import fold

Verb = Literal["approve", "reject", "answer", "send"]
# The verbs that each kind of gate takes. The first one passes the gate.
VERBS: dict[str, tuple[Verb, ...]] = {
    "approve": ("approve", "reject"),
    "ask": ("answer", "reject"),
    "event": ("send", "reject"),
    "wait": ("reject",),
    "pause": ("approve", "reject"),
    "outward": ("approve", "answer", "reject"),
    "batch": (),
}
_VERDICTS: dict[Verb, Literal["approved", "rejected"]] = {"approve": "approved", "reject": "rejected"}
STOP_PATIENCE_SECONDS = 20


class Conflict(UserError):
    """The run is not in a state that allows this."""


class TooLong(UserError):
    """A steering message is over the size limit."""


class Unsteerable(UserError):
    """The agent's file says `steerable: false`."""


class GateChoice(NamedTuple):
    gate: Waiting
    verb: Verb
    words: str = ""


class BulkDecision(NamedTuple):
    """What `decide_all` did with the gates that were waiting."""

    gates: list[Waiting]
    decisions: list[Decision]  # one for each of `gates`
    excepted: list[Waiting]
    left: list[Waiting]  # those that `covered_by_all` leaves out


def decide(
    journal: Journal, run_id: str, verb: Verb, words: str, author: str, gate_id: str | None = None
) -> Decision:
    """Decide the named gate, or the only one."""
    waiting = _waiting(journal, run_id)
    found = waiting if gate_id is None else _by_name(waiting).get(gate_id, [])
    if len(found) != 1:
        problem = "several gates are waiting" if found else f"no waiting gate is named {gate_id!r}"
        or_all = "use --all, or " if found and verb in _VERDICTS else ""
        raise Conflict(problem, f"{or_all}pick one with --gate: {_listed(found or waiting)}")
    return record_choices(journal, run_id, [GateChoice(found[0], verb, words)], author)[0]


def decide_all(
    journal: Journal, run_id: str, verb: Verb, words: str, author: str, except_names: Collection[str] = ()
) -> BulkDecision:
    """Approve or reject every gate that `covered_by_all` takes. A name holds back each gate that has it."""
    waiting = _waiting(journal, run_id)
    named = _by_name(waiting)
    if unknown := [name for name in except_names if name not in named]:
        problem = f"no waiting gate is named {unknown[0]!r}, so nothing was decided"
        raise Conflict(problem, f"those that wait: {_listed(waiting)}")
    excepted = {gate.id: gate for name in set(except_names) for gate in named[name]}
    others = [gate for gate in waiting if gate.id not in excepted]
    if not (covered := {gate.id: gate for gate in covered_by_all(others, verb)}):
        reason = f"`{verb}` fits none of those that are left" if others else "every waiting gate is excepted"
        raise Conflict(f"there is no gate to {verb}: {reason}", f"see `foldrun status {run_id}`")
    choices = [GateChoice(gate, verb, words) for gate in covered.values()]
    decisions = record_choices(journal, run_id, choices, author)
    left = [gate for gate in others if gate.id not in covered]
    return BulkDecision([*covered.values()], decisions, [*excepted.values()], left)


def decide_selected(
    journal: Journal, run_id: str, verb: Verb, words: str, author: str, gate_ids: Collection[str]
) -> list[Decision]:
    """Decide exactly the gates with these ids, or else none of them."""
    waiting = {gate.id: gate for gate in _waiting(journal, run_id)}
    if closed := [gate_id for gate_id in gate_ids if gate_id not in waiting]:
        raise Conflict(f"no waiting gate has the id {closed[0]!r}, so nothing was decided")
    choices = [GateChoice(waiting[gate_id], verb, words) for gate_id in dict.fromkeys(gate_ids)]
    return record_choices(journal, run_id, choices, author)


def covered_by_all(gates: Sequence[Waiting], verb: Verb) -> list[Waiting]:
    """The gates that the verb fits, less those that a person deciding the others would not have in mind."""
    gates = gates_among(gates)
    if all(map(may_resend if verb == "approve" else _is_timed, gates)):
        return list(gates)
    if verb == "approve":
        return [gate for gate in gates if verb in VERBS[gate.kind] and not may_resend(gate)]
    return [gate for gate in gates if not _is_timed(gate)]


def gates_among(waiting: Sequence[Waiting]) -> list[Waiting]:
    """A run waits for a batch too, but nobody decides one."""
    return [entry for entry in waiting if entry.kind != "batch"]


def may_resend(gate: Waiting) -> bool:
    return gate.resends or gate.kind == "outward"  # journals in format 1 have only the kind


def _is_timed(gate: Waiting) -> bool:
    return gate.kind == "wait"


def apply_answers(journal: Journal, run_id: str, answers: Mapping[str, str | bool], author: str) -> None:
    """Text answers a question, True approves and False rejects. If any does not fit, none is recorded."""
    waiting = gates_among(summary(journal, run_id).waiting)
    named, choices = _by_name(waiting), []
    for key, answer in answers.items():
        if len(found := named.get(key, [])) != 1:
            keys = ", ".join(gate.agent.removeprefix("ask:") for gate in waiting[:20]) or "none"
            hint = f"those that are open: {keys}"
            raise Conflict(f"{key!r} names {len(found) or 'no'} open questions", hint)
        if isinstance(answer, str):
            wanted, words = ["answer", "send"], answer
        else:
            wanted, words = ["approve" if answer else "reject"], ""
        verb = next((verb for verb in VERBS[found[0].kind] if verb in wanted), None)
        if verb is None or answer == "":
            hint = "a question takes text, and an approval true or false"
            raise Conflict(f"{answer!r} does not fit {key}", hint)
        choices.append(GateChoice(found[0], verb, words))
    if choices:
        record_choices(journal, run_id, choices, author)


def record_choices(
    journal: Journal, run_id: str, choices: Sequence[GateChoice], author: str
) -> list[Decision]:
    """Record all or none, and return the decisions that count: a gate that is overdue has expired."""
    mask, number = _masker(journal, run_id), journal.number(run_id)
    decisions = [_decision(run_id, choice, mask(choice.words), author) for choice in choices]
    with journal.db.transaction():
        for (gate, _, _), decision in zip(choices, decisions, strict=True):
            if not journal.db.run(decide_gate(number, gate.id, decision)):
                hint = "none of the others was decided: try again" if len(choices) > 1 else ""
                raise Conflict(f"the gate at {gate.step} has just been decided", hint)
    return decisions


def _decision(run_id: str, choice: GateChoice, words: str, author: str) -> Decision:
    gate, verb, _ = choice
    if verb not in VERBS[gate.kind]:
        command, when = ("resume", " once it is due") if _is_timed(gate) else (VERBS[gate.kind][0], "")
        hint = f"use `foldrun {command} {run_id}`{when}"
        raise Conflict(f"{gate.agent} waits at a gate that `{verb}` does not fit", hint)
    if verb in ("answer", "send") and not words.strip():
        raise UserError(f"there is no text to {verb}")
    if not _is_timed(gate) and gate.due_at is not None and gate.due_at <= time.time():
        return Decision("expired", at=gate.due_at)
    return Decision(_VERDICTS.get(verb, "answered"), words, author, at=time.time())


def end_pauses(journal: Journal, run_id: str, author: str) -> None:
    for gate in waiting_gates(journal.db, number := journal.number(run_id)):
        if gate.kind == "pause":
            journal.db.run(decide_gate(number, gate.id, Decision("approved", author=author, at=time.time())))


def stop(journal: Journal, run_id: str) -> bool:
    """Return once the run has stopped. True if its `always:` steps or batches are left for the caller."""
    if (status := summary(journal, run_id).status) in ("completed", "failed"):
        if state_of(journal, journal.number(run_id)).batches:
            return True
        raise Conflict(f"run {run_id} has already ended: it {status}")
    journal.ask_to_stop(run_id)
    with suppress(AlreadyDriven), run_lock(journal.folder, run_id, STOP_PATIENCE_SECONDS):
        had_not_ended = journal.summary(run_id).status in ("parked", "running")
        journal.mark_stopped(run_id)
        has_always = had_not_ended and any(step.always for step in journal.spec(run_id).outline)
        return has_always or bool(state_of(journal, journal.number(run_id)).batches)
    raise Conflict(
        f"run {run_id} was asked to stop, but its process has not answered", "it stops when it does"
    )


def record_stall(journal: Journal, run_id: str, error: UserError) -> None:
    """Nobody may be watching the process that fails to carry a run on, so the run keeps the reason."""
    save_stall(journal, run_id, _masker(journal, run_id)(str(error)))


def _masker(journal: Journal, run_id: str) -> Callable[[str], str]:
    """What a person pastes may hold a secret, which must not reach the journal."""
    from foldrun.system.secrets import Secrets

    secrets = Secrets(journal.root)
    secrets.declare(journal.spec(run_id).secrets)
    return secrets.mask


def _waiting(journal: Journal, run_id: str) -> list[Waiting]:
    run = summary(journal, run_id)
    if not run.waiting:
        raise Conflict(
            f"run {run_id} is not waiting for anything; its status is {run.status}",
            "`foldrun runs` shows a run that waits as parked",
        )
    if not (gates := gates_among(run.waiting)):
        hint = f"`foldrun resume {run_id} --wait` collects it, and `foldrun stop {run_id}` cancels it"
        raise Conflict(f"run {run_id} waits for a batch, and has no gate to decide", hint)
    return gates


def _by_name(gates: Sequence[Waiting]) -> dict[str, list[Waiting]]:
    named = defaultdict(list)
    for gate in gates:
        for name in {gate.id, gate.step, gate.agent, gate.agent.removeprefix("ask:")} - {""}:
            named[name].append(gate)
    return dict(named)


def _listed(gates: Sequence[Waiting]) -> str:
    more = f", and {len(gates) - 20:,} more" if len(gates) > 20 else ""
    return ", ".join(f"{gate.id} ({gate.step})" for gate in gates[:20]) + more


def slots(journal: Journal, run_id: str) -> list[AgentSlot]:
    is_live = summary(journal, run_id).status in ("running", "parked")
    at_work = {row.record.slot for row in journal.open_steps(journal.number(run_id)) if row.record.attempts}
    return [
        AgentSlot(name, is_live and name in at_work, steerable)
        for name, steerable in journal.slots(run_id).items()
    ]


def steer(journal: Journal, run_id: str, slot: str, text: str, author: str) -> Steering:
    if (size := len(text.encode())) > LONGEST_MESSAGE_BYTES:
        raise TooLong(
            f"the message has {size:,} bytes, and may have 16 KiB", "put it in storage/ and name the file"
        )
    if not text.strip():
        raise UserError("the message is empty")
    ended = Conflict(f"run {run_id} has ended, so no agent of it can hear a message")
    if (run := journal.summary(run_id)).status != "running" and not run.resumable:
        raise ended
    known = journal.slots(run_id)
    name = _slot_named(slot, list(known))
    if not known[name]:
        raise Unsteerable(f"{name} cannot be steered: its file says `steerable: false`")
    text = _masker(journal, run_id)(text)
    message = SteeringMessage(id=os.urandom(6).hex(), slot=name, author=author, at=time.time(), text=text)
    if not journal.db.run(post_message(journal.number(run_id), message)):
        raise ended
    return next(each for each in summary(journal, run_id).steering if each.id == message.id)


def _slot_named(given: str, known: list[str]) -> str:
    flow, _, agent = given.rpartition("/")
    found = [
        name
        for name in known
        if fold(name.rpartition("/")[2]) == fold(agent)
        and (not flow or fold(name.rpartition("/")[0]) == fold(flow))
    ]
    if len(found) == 1:
        return found[0]
    if found:
        raise Conflict(f"several slots are named {given}", f"write one of {', '.join(found)}")
    raise Conflict(f"the run has no slot named {given!r}", f"its slots are {', '.join(known) or 'none'}")
