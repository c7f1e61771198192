"""The ledger of outward calls, which a run shares with its reruns."""

from msgspec import Struct
from msgspec.json import decode

from foldrun.journal.database import Database, Row
from foldrun.journal.stored import Ran, encode


class Sending(Struct, frozen=True, kw_only=True):
    id: str
    round: str  # the step's key, whichever attempt or agent it was
    attempt: str
    digest: str  # of the arguments
    occurrence: int  # how many calls with these arguments the attempt had made before
    ordinal: int  # and how many calls of this tool


def sendings(db: Database, lineage: str, place: str) -> list[tuple[Sending, Ran | None]]:
    """Each with its result, or None while its outcome is unknown."""
    rows = db.rows(
        "SELECT call, result FROM outward WHERE lineage = ? AND place = ? ORDER BY id", lineage, place
    )
    return [(decode(call, type=Sending), result and decode(result, type=Ran)) for call, result in rows]


def beginning(lineage: str, place: str, call: Sending) -> tuple[str, Row]:
    return "INSERT INTO outward VALUES (?, ?, ?, ?, NULL)", (lineage, place, call.id, encode(call))


def ending(lineage: str, place: str, call: Sending, result: Ran | None) -> tuple[str, Row]:
    """With no result the call is struck out: it is known not to have taken effect."""
    which = "WHERE lineage = ? AND place = ? AND id = ?"
    if result is None:
        return f"DELETE FROM outward {which}", (lineage, place, call.id)
    return f"UPDATE outward SET result = ? {which}", (encode(result), lineage, place, call.id)
