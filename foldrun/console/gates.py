"""Open gates as a page shows them: a card for each, or one table for the items of a fan-out."""

import json
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cache, partial

from markupsafe import Markup
from msgspec import Struct

from foldrun.console.changes import changes
from foldrun.console.item_table import ItemTable, TablePage, TableQuery
from foldrun.console.timeline import overview
from foldrun.journal.decisions import decided_gates
from foldrun.journal.events import Decision
from foldrun.journal.keys import StepKey
from foldrun.journal.queries import OpenGate
from foldrun.journal.records import Waiting
from foldrun.journal.store import Journal
from foldrun.journal.stored import digest, encode
from foldrun.runs.status import StatusTree

ENTRIES_PER_PAGE = 20
_Decided = tuple[Waiting, Decision]


class LastRound(Struct):
    """The decision that this step's gate got the time before."""

    decision: Decision
    is_same: bool
    changes: Markup | None


class ShownGate(Struct):
    gate: Waiting
    arguments: dict[str, object]  # the arguments of the tool call, if the gate approves one
    last_round: LastRound | None


class Entry(Struct):
    """A card, or a table of the gates that one step has open for a fan-out's items."""

    id: str
    run: str
    flow: str
    # The gates by the key of their fan-out item. An entry that is a single card, and not a table, has one
    # gate under the key "".
    gates: dict[str, Waiting]
    shown: dict[str, ShownGate] = {}  # the gates on the current page of the table
    table: TablePage | None = None


def gate_entries(gates: Iterable[OpenGate], *, tables: bool = True) -> list[Entry]:
    entries: dict[Hashable, Entry] = {}
    for each in gates:
        gate, item = each.gate, _item_of(each.gate) if tables else None
        step = StepKey(gate.step).without_rounds.without_items
        place: Hashable = (each.run, item and item.item_of, step, gate.question, gate.on_reject)
        # The table has one row for each item, so an item's second open gate is shown as a separate card.
        if not item or (place in entries and item in entries[place].gates):
            item, place = None, (each.run, gate.id)
        if place not in entries:
            entries[place] = Entry(digest(encode(place), 8), each.run, each.flow, {})
        entries[place].gates[item or ""] = gate
    return list(entries.values())


def with_details(
    journal: Journal,
    entries: list[Entry],
    queries: dict[str, TableQuery] | None = None,
    tree: StatusTree | None = None,
) -> list[Entry]:
    """Reads what the entries of one page show. `queries` sorts or turns a table, by its entry's id.

    A run's own page passes the `tree` that it has already built.
    """
    tree_of = cache(lambda run_id: tree or overview(journal, run_id).tree)
    earlier_in = cache(partial(_latest_decisions, journal))
    ready = []
    for entry in entries:
        keys = list(entry.gates)
        if keys != [""]:
            nodes = tree_of(entry.run).nodes
            # A running run records a gate before its step. Until all the steps are recorded, the gates are
            # shown as cards instead of a table.
            if not all(key in nodes for key in keys):
                gates = (OpenGate(entry.run, entry.flow, gate) for gate in entry.gates.values())
                ready += with_details(journal, gate_entries(gates, tables=False)[:ENTRIES_PER_PAGE])
                continue
            fan_out = nodes[StepKey(keys[0]).item_of or ""]
            table = ItemTable(fan_out, [item for item in fan_out.items if item.key in entry.gates])
            entry.table = table.page((queries or {}).get(entry.id, TableQuery()))
            keys = [row.node.key for row in entry.table.rows]
        entry.shown = {key: _shown(entry.gates[key], earlier_in(entry.run)) for key in keys}
        ready.append(entry)
    return ready


def _item_of(gate: Waiting) -> StepKey | None:
    """The innermost item that the gate belongs to, if it is a gate that a selection may decide."""
    if gate.kind != "approve" or gate.resends:
        return None
    key = StepKey(gate.step)
    while key and not key.last.item:
        key = key.caller
    return key if key and not (key.last.others or key.last.level) else None


def _latest_decisions(journal: Journal, run_id: str) -> dict[Hashable, _Decided]:
    decided = decided_gates(journal, journal.number(run_id))
    return {_in_any_round(gate): (gate, decision) for gate, decision in decided if not gate.tool}


def _in_any_round(gate: Waiting) -> Hashable:
    return StepKey(gate.step).without_rounds, gate.kind, gate.question


def _shown(gate: Waiting, earlier: dict[Hashable, _Decided]) -> ShownGate:
    last_round = None
    if gate.kind in ("approve", "ask") and (found := earlier.get(_in_any_round(gate))):
        before, decision = found
        is_same = before.preview == gate.preview
        last_round = LastRound(decision, is_same, None if is_same else changes(before.preview, gate.preview))
    return ShownGate(gate, _arguments(gate), last_round)


def _arguments(gate: Waiting) -> dict[str, object]:
    """A call's arguments one by one, so that a command is read without JSON's escapes."""
    with suppress(ValueError, RecursionError):
        if gate.tool and isinstance(arguments := json.loads(gate.preview), dict):
            return arguments
    return {}
