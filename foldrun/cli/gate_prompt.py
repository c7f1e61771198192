"""Steps a person through a parked run's gates on the terminal."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Literal

import click

from foldrun.cli.common import this_user
from foldrun.cli.view import harmless, one_line
from foldrun.cli.view.runs import print_bulk_decision
from foldrun.journal.keys import StepKey
from foldrun.journal.records import Waiting
from foldrun.journal.store import Journal
from foldrun.runs.control import (
    VERBS,
    BulkDecision,
    Conflict,
    GateChoice,
    Verb,
    covered_by_all,
    record_choices,
)
from foldrun.runs.read import summary

_SHORT_VERBS: dict[str, Verb] = {"y": "approve", "yes": "approve", "n": "reject", "no": "reject"}
_prompt = partial(click.prompt, default="", show_default=False, err=True)
_say = partial(click.echo, err=True)


class GatePrompt:
    """Each decision is recorded as it is made, so leaving half-way loses none."""

    def __init__(self, journal: Journal, run_id: str, held: Collection[str]) -> None:
        self._journal, self._run_id = journal, run_id
        self._passed = set(held)  # ids of the gates not to ask about again
        self._has_quit = self._has_decided = self.was_interrupted = False

    def ask(self) -> bool:
        """Go through the open gates once. True if the run should now be carried on."""
        self._has_decided = False
        try:
            self._step_through([] if self._has_quit else self._open_gates())
        # After Ctrl-C the run is not resumed, so sends that were already approved do not go out.
        except click.Abort:
            self.was_interrupted = True
            _say()
            if self._has_decided:
                _say(f"what you decided is saved; `foldrun resume {self._run_id}` acts on it")
            return False
        return self._has_decided

    def _open_gates(self) -> list[Waiting]:
        run = summary(self._journal, self._run_id)
        askable = (gate for gate in run.waiting if gate.kind not in ("event", "wait", "pause", "batch"))
        return [gate for gate in askable if run.status == "parked" and gate.id not in self._passed]

    def _step_through(self, gates: Sequence[Waiting]) -> None:
        several = len(gates) > 1
        for index, gate in enumerate(gates):
            if gate.id in self._passed:
                continue
            _show(gate, f" ({index + 1:,} of {len(gates):,})" if several else "")
            rest = covered_by_all([each for each in gates[index:] if each.id not in self._passed], "approve")
            reply = _ask(gate, several=several, rest=len(rest) if rest and rest[0] is gate else 0)
            if reply == "quit":
                self._has_quit = True
                return
            if reply == "later":
                self._passed.add(gate.id)
            elif reply == "all":
                self._approve_all(rest)
            elif self._record(reply) and reply.verb == "reject" and not StepKey(gate.step).fan_out:
                # Outside a fan-out a rejection may close the other gates, so resume the run before asking
                # about them.
                return

    def _record(self, choice: GateChoice) -> bool:
        try:
            (decision,) = record_choices(self._journal, self._run_id, [choice], this_user())
        except Conflict:
            _say("that gate was closed from elsewhere, so your reply was not recorded")
            return False
        if decision.verdict == "expired":
            _say("that gate had already expired")
        self._has_decided = True
        return True

    def _approve_all(self, gates: Sequence[Waiting]) -> None:
        still_open = {gate.id for gate in self._open_gates()}
        if chosen := [gate for gate in gates if gate.id in still_open]:
            choices = [GateChoice(gate, "approve") for gate in chosen]
            decisions = record_choices(self._journal, self._run_id, choices, this_user())
            print_bulk_decision("approve", BulkDecision(chosen, decisions, [], []))
            self._has_decided = True
        self._passed.update(gate.id for gate in gates)


def _show(gate: Waiting, place: str) -> None:
    from rich.console import Console
    from rich.markdown import Markdown
    from rich.padding import Padding
    from rich.text import Text

    console = Console(stderr=True)
    console.print()
    console.rule(Text(f"{one_line(gate.agent)} is waiting for you{place}"), align="left")
    preview = harmless(gate.preview)
    # Rendering hides link targets and HTML, so what may be sent or run is shown exactly as it is.
    exact = gate.agent.startswith("tool:") or bool(gate.question and gate.kind != "ask") or "<" in preview
    if preview:
        console.print(Padding(Text(preview) if exact else Markdown(preview, hyperlinks=False), (1, 2)))
    console.rule()
    if gate.question:
        console.print(Text(harmless(gate.question), style="bold"))


def _ask(gate: Waiting, *, several: bool, rest: int) -> GateChoice | Literal["later", "all", "quit"]:
    """`rest` is how many gates "all" would approve, this one among them."""
    if gate.kind == "ask":
        text = _prompt(f"Your answer (empty to answer later{', or quit' if several else ''})")
        if several and text.strip().lower() == "quit":
            return "quit"
        return GateChoice(gate, "answer", text) if text.strip() else "later"
    verbs = _SHORT_VERBS | {verb: verb for verb in VERBS[gate.kind]}
    asks_why = not several and not gate.agent.startswith("tool:")
    offered = [*VERBS[gate.kind], "later"]
    if rest > 1:
        offered.append(f"all ({rest:,})")
    if several:
        offered.append("quit")
    keys = "y/n/Enter; a note may follow y or n"
    while True:
        typed = _prompt(f"{', '.join(offered[:-1])} or {offered[-1]}? [{keys}]").strip()
        # These words are commands only when typed alone: "all good" must not approve all the other gates.
        if typed.lower() in ("", "later"):
            return "later"
        if typed.lower() in ("q", "quit"):
            return "quit"
        if typed.lower() == "all" and rest:
            return "all"
        word, _, note = typed.partition(" ")
        if (verb := verbs.get(word.lower().rstrip(",:"))) == "answer":
            if (note := note or _prompt("Its result")).strip():
                return GateChoice(gate, verb, note)
        elif verb:
            # Only a rejection prompts for a note. After an approval the user expects no prompt, and the next
            # command that they type would be read as the note.
            ask_now = asks_why and verb == "reject" and not note
            return GateChoice(gate, verb, _prompt("A note for the agents (optional)") if ask_now else note)
