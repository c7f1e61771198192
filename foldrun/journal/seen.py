"""What the `each: new` steps of a flow have taken and finished. Pruning leaves all of it."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.json import Decoder

from foldrun.journal.database import Database, Row, prefix_range
from foldrun.journal.keys import StepKey
from foldrun.journal.stored import decode, encode
from foldrun.messages import Json

# The prefix of a ledger (a record of outward calls) that is kept across runs. No run id begins with it, so it
# cannot clash with a lineage's ledger.
LASTING = "new/"
_TAKING = "new/"  # the name prefix of a run's stored texts that hold a Taking


class Seen(Struct, array_like=True):
    """An item that some run has taken."""

    name: str  # sorts in the order of first sight, and stays when the item's fields change
    source: str  # the step's `each:`
    value: Json  # as it was last taken
    ids: list[str]  # the id of each version of the item that a run has taken, the latest first
    runs: list[str]  # the last few that took it, the latest first
    since: str = ""  # the first run to take it since a run that took it last completed
    finished: bool = False


class Taking(Struct, frozen=True):
    """One fan-out's share of new items, as the later steps of its run need to know it."""

    step: StepKey
    position: str
    digest: str  # of the items' names; empty if it took none
    since: str  # the `Seen.since` of the oldest item
    earlier: list[str]  # the other runs that have taken any of them


_seen = Decoder(Seen)
PUT_SEEN = "INSERT INTO seen VALUES {} ON CONFLICT (flow, name) DO UPDATE SET item = excluded.item"
PUT_SAVED_ROWS = (
    "INSERT INTO saved_rows VALUES {} "
    "ON CONFLICT (flow, name, path) DO UPDATE SET cells = excluded.cells, at = excluded.at"
)


def items_of(db: Database, flow: str) -> list[Seen]:
    rows = db.rows("SELECT item FROM seen WHERE flow = ? ORDER BY name", flow)
    return [_seen.decode(item) for (item,) in rows]


def named(db: Database, flow: str, names: Sequence[str]) -> list[Seen]:
    rows = db.rows_with_keys("SELECT item FROM seen WHERE flow = ? AND name IN ({})", flow, names)
    return [_seen.decode(item) for (item,) in rows]


def as_rows(flow: str, items: Iterable[Seen]) -> list[Row]:
    return [(flow, item.name, encode(item)) for item in items]


def flows(db: Database) -> list[str]:
    return [flow for (flow,) in db.rows("SELECT DISTINCT flow FROM seen")]


def taking_as_text(taking: Taking) -> dict[str, str]:
    return {_TAKING + taking.step: encode(taking)}


def takings(db: Database, run: int) -> list[Taking]:
    """In the order of the flow."""
    sql = "SELECT text FROM texts WHERE run = ? AND name >= ? AND name < ?"
    found = [decode(text, Taking) for (text,) in db.rows(sql, run, *prefix_range(_TAKING))]
    return sorted(found, key=lambda taking: taking.position)


def ledger(flow: str, part: str = "") -> str:
    """With no `part`, the ledger of the calls that were made for the new items themselves."""
    return f"{LASTING}{flow}/{part}"


def saved_rows(db: Database, flow: str, path: str) -> Iterator[tuple[str, dict[str, Json]]]:
    """The rows that `save:` has written to the path in any run, each after its item's name."""
    sql = "SELECT name, cells FROM saved_rows WHERE flow = ? AND path = ? ORDER BY name"
    return ((name, decode(cells, dict[str, Json])) for name, cells in db.rows(sql, flow, path))


def last_saved(db: Database, flow: str, path: str, name: str | None = None) -> float | None:
    """When a row, or that item's row, was last saved to the path."""
    sql = "SELECT max(at) FROM saved_rows WHERE flow = ? AND path = ?"
    at: float | None = (
        db.value(f"{sql} AND name = ?", flow, path, name) if name else db.value(sql, flow, path)
    )
    return at


def forget(db: Database, flow: str, items: Sequence[Seen], *, everything: bool, result: str) -> None:
    """Call this in a transaction. Each call that was made for the items gets `result` in place of its own."""
    if everything:
        db.change("DELETE FROM seen WHERE flow = ?", flow)
        db.change("DELETE FROM saved_rows WHERE flow = ?", flow)
        sql = "UPDATE sends SET result = ? WHERE lineage >= ? AND lineage < ?"
        db.change(sql, result, *prefix_range(ledger(flow)))
        return
    for item in items:
        db.change("DELETE FROM seen WHERE flow = ? AND name = ?", flow, item.name)
        db.change("DELETE FROM saved_rows WHERE flow = ? AND name = ?", flow, item.name)
        for item_id in item.ids:
            # "/" sorts just after ".", so the range covers the item's id and the nested ids "<id>.<inner>".
            sql = "UPDATE sends SET result = ? WHERE lineage = ? AND item >= ? AND item < ?"
            db.change(sql, result, ledger(flow), item_id, f"{item_id}/")
            sql = (
                "UPDATE events SET request = NULL WHERE run = (SELECT n FROM runs WHERE id = ?) "
                "AND kind = 'gate' AND request LIKE ?"
            )
            for run_id in item.runs:
                db.change(sql, run_id, f"% {item_id}%")
