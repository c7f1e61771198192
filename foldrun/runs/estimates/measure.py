"""Reads what a run's steps used from the journal, as a tree of steps and items."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf
from random import Random
from statistics import median_low

from msgspec import Raw, Struct
from msgspec.json import decode as decode_json
from msgspec.structs import replace

from foldrun.journal.database import Database, Row
from foldrun.journal.events import Answered, Opened, Opening, Population, Returned, Said, Window
from foldrun.journal.items import ListedFile
from foldrun.journal.keys import StepKey
from foldrun.journal.records import StepRecord
from foldrun.journal.stored import decode
from foldrun.messages import Usage
from foldrun.workspace.plan import FlowStep, Step

# To keep `plan` quick, only some of a fan-out's items are read, and fewer if they hold very many steps.
MOST_READ, FEWEST_READ, MOST_RECORDS = 200, 10, 2_000
USUAL_TOKENS_A_BYTE = 0.25
_LAST = "\U0010ffff"  # sorts after every other character
_BETWEEN = "{column} >= ? AND {column} < ?"
_EVENTS = (
    "SELECT seq, step, kind, data, original FROM events "
    "WHERE run = ? AND kind IN ('reply', 'result', 'items', 'window')"
)


class Call(Struct):
    """A model call as it was when it was paid for, even if this run only reused it."""

    model: str
    usage: Usage | None
    cost: float | None  # at list price
    is_own: bool  # made by the step's own model, not by a judge, a colleague or an `on-fail` agent
    # Set only for the call that wrote the prompt cache: its usage if it had read from the cache instead.
    warm: Usage | None = None


class Listing(Struct, frozen=True):
    """An `Items` event, with its values left as JSON since only their sizes are wanted."""

    values: list[Raw]
    dropped: int
    sources: list[str]
    files: list[ListedFile] = []
    sample_of: Population | None = None

    @property
    def sizes(self) -> list[int]:
        return [file.size for file in self.files] or list(map(len, self.values))


class Node(Struct):
    """A step, or one item of a fan-out. Its rounds, attempts, rescuer and delegates are added together."""

    ran: bool = False
    calls: list[Call] = []
    tools: set[str] = set()  # the names of those that it called
    seconds: float = 0
    reply: int = 0  # in bytes
    part_replies: list[int] = []  # the sizes in bytes of a fold's partial replies
    window: int | None = None  # the bytes given to each call under `fold: true`
    listing: Listing | None = None
    items: dict[int, "Node"] = {}
    steps: dict[str, "Node"] = {}  # of the flow that it called, by id

    def nested(self, step: Step) -> Iterator[tuple[Step, "Node"]]:
        """The steps of the flow that `step` calls, if they ran here, each with its node."""
        for group in step.flow.groups if isinstance(step, FlowStep) else ():
            yield from ((inner, self.steps[inner.id]) for inner in group.steps if inner.id in self.steps)


class Measured:
    def __init__(self, db: Database, run: int, *, only_finished: bool = False) -> None:
        """`only_finished` leaves out the flow's steps and items that failed or were cut short."""
        self._db, self._run, self._only_finished = db, run, only_finished
        self.top = Node()
        self._records: dict[str, StepRecord] = {}
        self._first_calls: defaultdict[str, dict[str, Call]] = defaultdict(dict)  # by declared step, then key
        for key in self._read_outside_items():
            self._read_items(key)
        for calls in self._first_calls.values():
            _mark_warm_up(list(calls.values()))
        self.tokens_a_byte = self._tokens_a_byte()

    def _read_outside_items(self) -> list[StepKey]:
        """Returns the keys of the outermost fan-outs."""
        fan_outs = []
        for key in sorted({*self._outer_keys("steps", "key"), *self._outer_keys("events", "step")}):
            self._read("{column} = ?", key)
            if key.last.level:
                self._read(_BETWEEN, key.item_prefix, key.item_prefix + _LAST)
            elif self._node(key).listing:
                fan_outs.append(key)
        return fan_outs

    def _outer_keys(self, table: str, column: str) -> Iterator[StepKey]:
        """Walks the table's index, and jumps over each fan-out's items."""
        sql, after = f"SELECT min({column}) FROM {table} WHERE run = ? AND {column} > ?", ""
        while (key := self._db.value(sql, self._run, after)) is not None:
            outer = StepKey(key).fan_out
            after = outer.item_prefix + _LAST if outer else key
            yield outer or StepKey(key)

    def _read_items(self, key: StepKey) -> None:
        listing = self._node(key).listing
        assert listing
        if listing.sample_of:
            self._read(_BETWEEN, key.item_prefix, key.item_prefix + _LAST)
            return
        sizes, most_records = listing.sizes, len(self._records) + MOST_RECORDS
        by_size, bands = sorted(range(len(sizes)), key=sizes.__getitem__), min(len(sizes), MOST_READ)
        # Items are sorted by size and split into bands, and one item is read from each. Ordering the bands by
        # the golden ratio spreads them evenly over the sizes, even if reading stops early.
        order = sorted(range(bands), key=lambda band: band * 0.6180339887 % 1)
        # Each band's item is chosen at random. Always taking the middle one could bias the sample if the
        # table's rows follow a repeating pattern.
        choose, total = Random(0).randrange, len(sizes)
        places = [by_size[choose(total * band // bands, total * (band + 1) // bands)] for band in order]
        for read, at in enumerate(places):
            if read >= FEWEST_READ and len(self._records) > most_records:
                break
            # Read the keys under item 7 but not those under item 70. The two ranges cover every key in which
            # the item's number is followed by something other than a digit.
            item = key.for_item(at + 1)
            self._read(_BETWEEN, item, f"{item}0")
            self._read(_BETWEEN, f"{item}:", item + _LAST)

    def _read(self, where: str, *keys: str) -> None:
        sql = f"SELECT record FROM steps WHERE run = ? AND {where.format(column='key')} ORDER BY key"
        for (text,) in self._db.rows(sql, self._run, *map(str, keys)):
            self._add_record(decode(text, StepRecord))
        sql = f"{_EVENTS} AND {where.format(column='step')}"
        for row in sorted(self._db.rows(sql, self._run, *map(str, keys))):
            self._add_event(row)

    def _node(self, key: StepKey) -> Node:
        node = self.top
        for part in key.parts:
            node = node.steps.setdefault(part.step, Node())
            if part.item and not part.level:
                node = node.items.setdefault(part.item, Node())
        return node

    def _add_record(self, record: StepRecord) -> None:
        key = StepKey(record.key)
        node, reply = self._node(key), len((record.result or "").encode())
        self._records[key] = record
        is_share = bool(key.last.level and key.last.item)
        is_finished = record.status in ("completed", "skipped") and not is_share
        node.ran |= record.started_at is not None and (is_finished or "/" in key or not self._only_finished)
        if is_share:
            node.part_replies.append(reply)
        elif not key.last.is_pick:
            node.reply = reply or node.reply
        if record.agent.startswith("tool:") and record.started_at and record.ended_at:
            node.seconds += record.ended_at - record.started_at

    def _add_event(self, row: Row) -> None:
        _, step, kind, data, original = row
        key = StepKey(step)
        node = self._node(key)
        if kind == "items" and not key.last.level:
            node.listing, node.ran = decode_json(data, type=Listing), True
        elif kind == "window":
            node.window = decode(data, Window).size
        elif kind == "result":
            returned = decode(data, Returned)
            node.tools.add(returned.tool)
            node.seconds += returned.took
        elif kind == "reply":
            paid, record = self._as_paid(data, original), self._records.get(step)
            cost = paid.reused.cost if paid.reused else paid.cost and paid.cost + paid.batch_saved
            is_own = not key.last.others and record is not None and record.model == paid.model
            call = Call(paid.model, None if paid.reused else paid.reply.usage, cost, is_own)
            node.calls.append(call)
            node.seconds += paid.took
            if "#" in step:
                self._first_calls[key.without_rounds.without_items].setdefault(step, call)

    def _as_paid(self, data: str, original: int | None) -> Answered:
        """A reused reply has no usage of its own. It stays as it is if the run that paid has been pruned."""
        sql = "SELECT data FROM events WHERE seq = ? AND kind = 'reply'"
        return decode((original and self._db.value(sql, original)) or data, Answered)

    def _tokens_a_byte(self) -> float:
        """From first prompts with no tools or files, whose every token is in the journal's text."""
        tokens = size = 0
        for calls in self._first_calls.values():
            step, call = next(iter(calls.items()))
            opened, said = self._first(step, Opened.kind_name), self._first(step, Said.kind_name)
            if not (opened and said and call.usage):
                continue
            opening, prompt = decode(self._text(decode(opened, Opened).opening), Opening), decode(said, Said)
            if not (opening.tools or prompt.files):
                shared = prompt.shared and self._text(prompt.shared)
                tokens += call.usage.input
                size += len(f"{opening.system}{shared}{prompt.text}".encode())
        # Real tokenizers give 0.1 to 1 tokens a byte. Outside that range the provider's count is not of this
        # text alone, so the usual ratio is used.
        return tokens / size if size and 0.1 <= tokens / size <= 1 else USUAL_TOKENS_A_BYTE

    def _first(self, step: str, kind: str) -> str:
        sql = "SELECT data FROM events WHERE run = ? AND step = ? AND kind = ? ORDER BY seq LIMIT 1"
        return str(self._db.value(sql, self._run, step, kind) or "")

    def _text(self, name: str) -> str:
        return str(self._db.value("SELECT text FROM texts WHERE run = ? AND name = ?", self._run, name))


def _mark_warm_up(calls: list[Call]) -> None:
    """One item's call fills the provider's cache for the others. A whole run too has only one such call."""
    first, *rest = sorted(calls, key=lambda call: call.usage.cache_read if call.usage else inf)
    if first.usage and (reads := [call.usage.cache_read for call in rest if call.usage]):
        shared = min(median_low(reads), first.usage.input)
        if (more := shared - first.usage.cache_read) > 0:
            first.warm = replace(
                first.usage, cache_read=shared, cache_write=max(0, first.usage.cache_write - more)
            )
