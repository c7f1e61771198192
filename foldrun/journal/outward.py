"""The ledger of outward calls. A lineage, which is a run and its reruns, shares one.

The calls for a flow's new items go in ledgers that `seen.ledger` names, in place of a lineage.
"""

from collections.abc import Sequence

from msgspec import Struct

from foldrun.journal.database import Database, Row, Statement, marks
from foldrun.journal.events import Ran
from foldrun.journal.items import levels_of
from foldrun.journal.keys import StepKey
from foldrun.journal.stored import decode, encode
from foldrun.messages import Json

_ONE = "WHERE lineage = ? AND item = ? AND tool = ? AND number = ?"


class Send(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An outward call that a step made, or that it found already made and so did not repeat."""

    id: str
    idempotency_key: str  # shared with the later entries that reuse or repeat this call
    digest: str  # a digest of what was sent, excluding the item
    item: Json = None  # the item's fields, where they were sent too
    occurrence: int  # n if this was the run's nth call of this tool for this item
    run: str
    step: StepKey
    position: str
    attempt: int
    effect: str = ""
    declared: str = ""  # the name of the tool's definition, which a server's tools share


class Entry(Struct, frozen=True):
    lineage: str
    item: str
    tool: str
    number: int  # counts the entries of that item and tool
    send: Send
    result: Ran | None = None  # None while the outcome is unknown

    @property
    def may_have_gone_out(self) -> bool:
        return self.result is None or self.result.passed


# Replaces the result of a call that a person wants made again. The entry stays, so that the next call gets
# another idempotency key.
FORGOTTEN = Ran(False, reason="forgotten")


def entries(db: Database, lineage: str, items: Sequence[str]) -> list[Entry]:
    return _entries(db, lineage, f"item IN ({marks(items)})", *items)


def around(db: Database, lineage: str, item: str, tool: str, digest: str) -> list[Entry]:
    """The calls with that digest for the items that this one lies in, and for those inside it."""
    levels, same = levels_of(item), (tool, f'%"digest":"{digest}"%')
    outer = [".".join(levels[:depth]) for depth in range(len(levels))]
    # The range of ids of the items nested in this one. With no item it covers all ids, which begin with a
    # hexadecimal digit.
    inner = (f"{item}.", f"{item}/") if item else ("0", "g")
    found = _entries(db, lineage, "item >= ? AND item < ? AND tool = ? AND send LIKE ?", *inner, *same)
    if outer:
        found += _entries(
            db, lineage, f"item IN ({marks(outer)}) AND tool = ? AND send LIKE ?", *outer, *same
        )
    return [entry for entry in found if not entry.item.startswith(("?", "="))]


def _entries(db: Database, lineage: str, condition: str, *values: object) -> list[Entry]:
    sql = f"SELECT item, tool, number, send, result FROM sends WHERE lineage = ? AND {condition}"
    return [
        Entry(lineage, item, tool, number, decode(send, Send), result and decode(result, Ran))
        for item, tool, number, send, result in db.rows(f"{sql} ORDER BY number", lineage, *values)
    ]


def add(entry: Entry) -> Statement:
    """Changes no row if another step or process has taken that number first."""
    values = *_place(entry), encode(entry.send), entry.result and encode(entry.result)
    return "INSERT INTO sends VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", values


def was_added(db: Database, entry: Entry) -> bool:
    return db.row(f"SELECT 1 FROM sends {_ONE} AND send = ?", *_place(entry), encode(entry.send)) is not None


def set_result(entry: Entry, result: Ran) -> Statement:
    return f"UPDATE sends SET result = ? {_ONE}", (encode(result), *_place(entry))


def was_sent_to(db: Database, lineage: str, item: str) -> bool:
    """Whether a call may have gone out for the item, or for an item inside it."""
    sql = "SELECT result FROM sends WHERE lineage = ? AND item >= ? AND item < ?"
    # "/" sorts just after ".", so the range covers the item's id and the nested ids "<item>.<inner>".
    rows = list(db.rows(sql, lineage, item, f"{item}/"))
    return any(result is None or decode(result, Ran).passed for (result,) in rows)


def last_run_that_sent(db: Database, flow: str) -> str | None:
    """The flow's newest run that made an outward call, or a rerun of it."""
    has_sent = "EXISTS (SELECT 1 FROM sends WHERE sends.lineage = runs.lineage)"
    row = db.row(f"SELECT id FROM runs WHERE flow = ? AND {has_sent} ORDER BY n DESC LIMIT 1", flow)
    return str(row[0]) if row else None


def unknown_item(digest: str) -> str:
    """Stands for the item of a call from format 1 whose run has been pruned."""
    return f"?{digest}"


def claim_of(idempotency_key: str, depth: int) -> str:
    """Stands for the item in an entry that says which item, at that depth, a call now counts for."""
    return f"={idempotency_key} {depth}"


def _place(entry: Entry) -> Row:
    return entry.lineage, entry.item, entry.tool, entry.number
