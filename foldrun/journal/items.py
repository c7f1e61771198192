"""What an item of a fan-out is known by, and the items that a run and its reruns have listed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.json import Encoder, decode

from foldrun.journal.database import Database, Row, marks
from foldrun.journal.stored import digest, encode
from foldrun.messages import Json
from foldrun.workspace.item_keys import fields_of

_sorted = Encoder(order="sorted")


class ListedFile(Struct, frozen=True, array_like=True):
    """A file as it was when a fan-out listed it."""

    path: str  # as an agent would name it
    digest: str = ""  # of its content; empty if it could not be read
    size: int = 0

    @property
    def identity(self) -> Json:
        return ["file", self.digest or self.path]


class Item(Struct, frozen=True):
    index: int  # from 1
    value: Json
    id: str = ""  # see `ids_of`
    earlier_ids: tuple[str, ...] = ()  # the ids that this item had in earlier runs, matched by its `key:`
    key: tuple[str, ...] = ()  # the names of the `key:` fields, in lower case
    file: ListedFile | None = None

    @property
    def all_ids(self) -> tuple[str, ...]:
        return self.id or ids_of([self.value])[0], *self.earlier_ids


def ids_of(values: Iterable[Json], parent: str = "") -> list[str]:
    """A digest of each item's content, numbered if it repeats, after the id of the item that it lies in.

    Journals hold these ids, so the way that they are made may not change.
    """
    seen: Counter[str] = Counter()
    ids, prefix = [], parent and f"{parent}."
    for value in values:
        own = digest(_sorted.encode(fields_of(value)), 10)
        seen[own] += 1
        ids.append(f"{prefix}{own}~{seen[own]}" if seen[own] > 1 else prefix + own)
    return ids


def levels_of(item_id: str) -> list[str]:
    """The part that each enclosing item adds to an id, outermost first."""
    return item_id.split(".") if item_id else []


class ListedItem(Struct, frozen=True):
    """An item of a fan-out that can make outward calls."""

    id: str
    value: Json
    source: str  # the step's `each:`
    step: str  # its key, without rounds and item numbers
    retired: bool = False  # a person has agreed that it is gone from the list


_SELECT = "SELECT id, fields, source, step, retired FROM items WHERE lineage = ?"
PUT_ITEMS = (
    "INSERT INTO items (lineage, parent, depth, id, source, step, fields, retired) VALUES {} "
    "ON CONFLICT (lineage, parent, id, source, step) DO UPDATE SET retired = excluded.retired"
)


def as_row(lineage: str, item: ListedItem) -> Row:
    parent, depth = item.id.rpartition(".")[0], len(levels_of(item.id))
    return lineage, parent, depth, item.id, item.source, item.step, encode(item.value), int(item.retired)


def listed_under(db: Database, lineage: str, parents: Sequence[str]) -> Iterator[ListedItem]:
    return map(_listed, db.rows(f"{_SELECT} AND parent IN ({marks(parents)})", lineage, *parents))


def listed_at_other_depths(db: Database, lineage: str, source: str, depth: int) -> Iterator[ListedItem]:
    return map(_listed, db.rows(f"{_SELECT} AND source = ? AND depth != ?", lineage, source, depth))


def _listed(row: Row) -> ListedItem:
    return ListedItem(row[0], decode(row[1]), row[2], row[3], bool(row[4]))
