"""A workspace's journal: its runs, their steps and their events."""

import os
import time
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from msgspec.json import Decoder

from foldrun.diagnostics import UserError, missing_extra
from foldrun.journal.database import HIGHEST, Database, JournalError, Row, prefix_range
from foldrun.journal.events import Answered, B, Event, Lost, Slot
from foldrun.journal.keys import StepKey
from foldrun.journal.records import Pause, RunSummary, Savings, StepRecord, Tokens
from foldrun.journal.run_labels import labels
from foldrun.journal.sqlite import Sqlite
from foldrun.journal.stored import Ending, RunSpec, StepRow, StepState, decode, encode

URL_VARIABLE = "FOLDRUN_JOURNAL"
SHORTEST_PREFIX = 4
PROGRAM = StepKey(":program")  # the step whose events are a program's own
# Spelled exactly as in the partial index runs_unfinished, or SQLite would not use that index.
UNFINISHED = "status IN ('running', 'parked', 'interrupted')"
ADD_TEXT = "INSERT INTO texts VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_HOW_TO_NAME = "give `last`, or four or more characters of an id that `foldrun runs` lists"
_RUN = (
    "SELECT id, flow, status, started_at, ended_at, cost, unpriced, input, output, cached, test, ending, "
    "(SELECT text FROM texts WHERE texts.run = runs.n AND name = 'pauses') FROM runs"
)
_record, _state, _ending = Decoder(StepRecord), Decoder(StepState), Decoder(Ending)
_pauses = Decoder(list[Pause])


class NoSuchRun(UserError):
    pass


class Journal:
    """Methods take a run's id as `run_id`, and its row number as `run`."""

    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / ".foldrun"
        try:
            self.folder.mkdir(exist_ok=True, mode=0o700)
            if not (ignore := self.folder / ".gitignore").exists():
                ignore.write_text("*\n")
        except OSError as error:
            raise JournalError(
                f"cannot create {self.folder}: {error.strerror}",
                "runs need a workspace that they can write to",
            ) from error
        self.url = postgres_url()
        self.db = self.connect()

    def connect(self, *, only_writes: bool = False) -> Database:
        if self.url is None:
            return Sqlite(self.folder / "journal.db", only_writes=only_writes)
        from foldrun.journal.postgres import Postgres

        return Postgres(self.url)

    def close(self) -> None:
        self.db.close()

    def find(self, name: str) -> str:
        """The id of the run that `name` means: an id, a prefix of one, or `last`."""
        name = name.strip().lower()
        if name == "last":
            if run_id := self.db.value("SELECT id FROM runs WHERE listed = 1 ORDER BY n DESC LIMIT 1"):
                return str(run_id)
            raise NoSuchRun("there are no runs yet", "`foldrun run NAME` starts one")
        if len(name) < SHORTEST_PREFIX:
            raise NoSuchRun(f"{name!r} is too short to name a run", _HOW_TO_NAME)
        rows = self.db.rows("SELECT id FROM runs WHERE id >= ? AND id < ? LIMIT 5", *prefix_range(name))
        if not (found := [str(run_id) for (run_id,) in rows]):
            raise NoSuchRun(f"no run is named {name!r}", _HOW_TO_NAME)
        if len(found) > 1:
            raise NoSuchRun(f"{name!r} fits several runs: {', '.join(found)}", "give more of the id")
        return found[0]

    def create(
        self, run_id: str, flow: str, spec: RunSpec, sources: dict[str, str], *, listed: bool = True
    ) -> None:
        """A run that is not `listed`, such as an eval's, is left out of lists and found only by id."""

        def work() -> None:
            self.db.change(
                "INSERT INTO runs "
                "(id, flow, status, test, listed, lineage, started_at, origin, subject, words) "
                "VALUES (?, ?, 'running', ?, ?, ?, ?, ?, ?, ?)",
                *(run_id, flow, int(spec.test), int(listed), spec.lineage or run_id, time.time()),
                *labels(run_id, flow, spec),
            )
            self.save_setup(run_id, spec, sources)

        self.db.atomically(work)

    def save_setup(self, run_id: str, spec: RunSpec, sources: dict[str, str]) -> None:
        self.put_texts(self.number(run_id), spec=encode(spec), sources=encode(sources))

    def take_over(self, run_id: str, *, walks_again: bool = True) -> None:
        """Make the caller the run's only writer: an earlier owner's next write fails on the fence."""

        def work() -> None:
            self._end_pause(run_id, time.time())
            sql = "UPDATE runs SET status = 'running', fence = fence + 1, stop = 0, ended_at = NULL"
            self.db.change(f"{sql} WHERE id = ?", run_id)
            # Forget the steps that were skipped without starting, so that the resumed run decides again.
            if walks_again:
                sql = "DELETE FROM steps WHERE run = ? AND status = 'skipped' AND state = '{}'"
                self.db.change(sql, self.number(run_id))

        self.db.atomically(work)

    def ask_to_stop(self, run_id: str) -> None:
        self.db.change("UPDATE runs SET stop = 1 WHERE id = ?", run_id)

    def is_asked_to_stop(self, run: int) -> bool:
        return self.db.row("SELECT 1 FROM runs WHERE n = ? AND stop = 1", run) is not None

    def mark_stopped(self, run_id: str) -> None:
        """Only for a run that no process owns. An owner records its own ending."""
        sql = f"UPDATE runs SET status = 'stopped', ended_at = ? WHERE id = ? AND {UNFINISHED}"

        def work() -> None:
            now = time.time()
            if self.db.row(f"SELECT 1 FROM runs WHERE id = ? AND {UNFINISHED}", run_id):
                self._end_pause(run_id, now)
            self.db.change(sql, now, run_id)

        self.db.atomically(work)

    def _end_pause(self, run_id: str, now: float) -> None:
        run, status, began, ended = self._run_row("SELECT n, status, started_at, ended_at FROM runs", run_id)
        pauses = _pauses.decode(self.text(run, "pauses", "[]"))
        if status == "running":
            if ended:
                return  # the same process continues the run at once, so there was no pause
            # A killed process recorded no end time, so the time of its last event is used.
            last = self.db.value("SELECT at FROM events WHERE run = ? ORDER BY seq DESC LIMIT 1", run)
            status, ended = "interrupted", max(last or began, pauses[-1].ended_at if pauses else 0)
        self.put_texts(run, pauses=encode([*pauses, Pause(status, min(ended or now, now), now)]))

    def ending(self, run_id: str) -> Ending:
        return _ending.decode(self._run_row("SELECT ending FROM runs", run_id)[0] or "{}")

    def result_of(self, run_id: str, ending: Ending) -> str | None:
        if not ending.result_parts:
            return ending.result
        run = self.number(run_id)
        return "".join(self.text(run, name) for name in ending.result_parts)

    def spent(self, run: int, flow_step: StepKey | None = None) -> float:
        """The dollars that budgets count for the run, or for the steps of one nested flow."""
        if flow_step is None:
            return float(self.db.value("SELECT cost FROM runs WHERE n = ?", run))
        condition = "step >= ? AND step < ? AND kind IN ('reply', 'lost')"
        events = (self._events(run, condition, *prefix_range(start)) for start in flow_step.inner_prefixes)
        calls = (event.body for event in chain.from_iterable(events))
        return sum(call.cost or call.worst for call in calls if isinstance(call, Answered | Lost))

    def lineage(self, first: str) -> list[str]:
        """The run `first` and all its reruns, newest first."""
        rows = self.db.rows("SELECT id FROM runs WHERE lineage = ? ORDER BY n DESC", first)
        return [run_id for (run_id,) in rows]

    def number(self, run_id: str) -> int:
        return int(self._run_row("SELECT n FROM runs", run_id)[0])

    def fence(self, run_id: str) -> int:
        return int(self._run_row("SELECT fence FROM runs", run_id)[0])

    def summary(self, run_id: str) -> RunSummary:
        return self._summary(self._run_row(_RUN, run_id))

    def summaries(self, limit: int | None = None) -> list[RunSummary]:
        rows = self.db.rows(f"{_RUN} WHERE listed = 1 ORDER BY n DESC LIMIT ?", limit or HIGHEST)
        return [self._summary(row) for row in rows]

    def spec(self, run_id: str) -> RunSpec:
        return decode(self.text(self.number(run_id), "spec"), RunSpec)

    def slots(self, run_id: str) -> dict[str, bool]:
        """Each steering slot, and whether it is steerable. A program adds one for each agent it spawns."""
        events = self.events_of_step(self.number(run_id), PROGRAM)
        spawned = filter(None, (event.read(Slot) for event in events))
        return self.spec(run_id).slots | {slot.name: slot.steerable for slot in spawned}

    def sources(self, run_id: str) -> dict[str, str]:
        return decode(self.text(self.number(run_id), "sources"), dict[str, str])

    def text(self, run: int, name: str, default: str | None = None) -> str:
        """A named text that is stored with the run, and pruned with it."""
        row = self.db.row("SELECT text FROM texts WHERE run = ? AND name = ?", run, name)
        if (text := row[0] if row else default) is None:
            raise JournalError(f"the journal has lost the text {name}")
        return text

    def file(self, digest: str, default: bytes | None = None) -> bytes:
        row = self.db.row("SELECT data FROM files WHERE digest = ?", digest)
        if (data := row[0] if row else default) is None:
            raise JournalError(f"the journal has lost the file {digest}")
        return bytes(data)

    def put_texts(self, run: int, **texts: str) -> None:
        sql = "INSERT INTO texts VALUES {} ON CONFLICT (run, name) DO UPDATE SET text = excluded.text"
        self.db.insert(sql, [(run, *named) for named in texts.items()])

    def put_text_if_absent(self, run: int, name: str, text: str) -> str:
        """Return the stored text, which is the first writer's."""
        self.db.change(ADD_TEXT, run, name, text)
        return self.text(run, name)

    def step(self, run: int, key: str) -> StepRow | None:
        found = list(self._steps(run, "AND key = ?", key))
        return found[0] if found else None

    def steps(self, run: int) -> Iterator[StepRow]:
        return self._steps(run, "ORDER BY position")

    def steps_with_calls(self, run: int) -> Iterator[StepRow]:
        """In no order, since sorting would take longer than reading. A pipeline's own row has no calls."""
        return self._steps(run, "AND substr(agent, 1, 5) != 'each:'")

    def failed_steps(self, run: int) -> Iterator[StepRow]:
        return self._steps(run, "AND status = 'failed' ORDER BY position")

    def open_steps(self, run: int) -> Iterator[StepRow]:
        return self._steps(run, "AND status IN ('running', 'waiting')")

    def instances(self, run: int, fan_out: str) -> Iterator[StepRow]:
        return self._steps(run, "AND fan_out = ? ORDER BY position", fan_out)

    def within_items(self, run: int, fan_out: StepKey) -> Iterator[StepRow]:
        """The rows of its items and of every step nested in them, item by item."""
        return self._steps(
            run, "AND key >= ? AND key < ? ORDER BY position", *prefix_range(fan_out.item_prefix)
        )

    def instance(self, run: int, key: StepKey) -> list[StepRow]:
        """The rows of one step or item: its own, and that of an agent that took it over."""
        others = self._steps(run, "AND key >= ? AND key < ?", *prefix_range(key.taken_over_by("")))
        takeovers = (row for row in others if not StepKey(row.record.key).last.is_pick)
        return [*filter(None, [self.step(run, key)]), *takeovers]

    def plainly_finished(self, run: int, fan_out: str) -> Iterator[tuple[StepKey, bool]]:
        """The instances that left the flow nothing to act on, and whether each was skipped by a rule."""
        sql = "SELECT key, status, state FROM steps WHERE run = ? AND fan_out = ? AND status IN (?, ?)"
        for key, status, stored in self.db.rows(sql, run, fan_out, "completed", "skipped"):
            state = _state.decode(stored)
            if (status == "completed" or state.skips) and not (state.again or state.stops or state.picks):
                yield StepKey(key), status == "skipped"

    def latest_step(self, run: int, agent: str, first: str, before: str) -> StepRow | None:
        """The agent's last step between those positions that has a reply."""
        sql = "AND agent = ? AND position >= ? AND position < ? ORDER BY position DESC LIMIT ? OFFSET ?"
        seen = 0
        # Read in pages of growing size: the first row usually matches, and without a LIMIT PostgreSQL would
        # send every row.
        while page := list(self._steps(run, sql, agent, first, before, seen + 1, seen)):
            for row in page:
                if row.record.result is not None and row.record.attempts:
                    return row
            seen += len(page)
        return None

    def events(self, run: int, after: int = 0, limit: int = HIGHEST) -> Iterator[Event]:
        return self._events(run, "seq > ? ORDER BY seq LIMIT ?", after, limit)

    def events_of_step(self, run: int, step: str) -> list[Event]:
        return list(self._events(run, "step = ? ORDER BY seq", step))

    def last_event(self, run: int, step: str, shape: type[B]) -> B | None:
        found = list(
            self._events(run, "step = ? AND kind = ? ORDER BY seq DESC LIMIT 1", step, shape.kind_name)
        )
        return found[0].read(shape) if found else None

    def _steps(self, run: int, clauses: str, *values: object) -> Iterator[StepRow]:
        sql = f"SELECT record, state, position, fan_out FROM steps WHERE run = ? {clauses}"
        rows = self.db.rows(sql, run, *values)
        return (
            StepRow(_record.decode(record), _state.decode(state), *place) for record, state, *place in rows
        )

    def _events(self, run: int, clauses: str, *values: object) -> Iterator[Event]:
        sql = f"SELECT seq, step, key, kind, at, data FROM events WHERE run = ? AND {clauses}"
        return (Event(*row) for row in self.db.rows(sql, run, *values))

    def _run_row(self, select: str, run_id: str) -> Row:
        row = self.db.row(f"{select} WHERE id = ?", run_id)
        if row is None:
            raise NoSuchRun(f"no run is named {run_id!r}")
        return row

    def _summary(self, row: Row) -> RunSummary:
        run_id, flow, status, started_at, ended_at, cost, unpriced, *tokens, test, stored, pauses = row
        # A resumed run still stores its previous ending, which is ignored while it is running.
        ending = _ending.decode(stored) if stored and status != "running" else Ending()
        return RunSummary(
            id=run_id,
            flow=flow,
            status=status,
            result=self.result_of(run_id, ending),
            error=ending.error,
            cost_usd=None if unpriced else round(cost, 10),
            tokens=Tokens(*tokens),
            saved=ending.saved or Savings(),
            outputs=f"{self.folder}/runs/{run_id}/outputs",
            started_at=started_at,
            ended_at=ended_at,
            pauses=_pauses.decode(pauses or "[]"),
            resumable=status not in ("running", "completed") and not ending.final,
            test=bool(test),
            sample=self.spec(run_id).sample if test else None,
            projection=ending.projection,
            notes=[*ending.lasting_notes, *ending.notes],
            delivered=ending.delivered,
        )


def postgres_url() -> str | None:
    """None if the journal is the workspace's SQLite file. The URL may hold a password, so never show it."""
    if not (url := os.environ.get(URL_VARIABLE, "").strip()):
        return None
    if not url.startswith(("postgresql://", "postgres://")):
        raise JournalError(
            f"{URL_VARIABLE} is not a PostgreSQL URL",
            "set it to postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or unset it to use .foldrun/journal.db",
        )
    if find_spec("psycopg") is None:
        raise missing_extra("cluster", URL_VARIABLE)
    return url
