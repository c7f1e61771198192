"""`save:` writes a step's reply, or a fan-out's table, to a file."""

import csv
import io
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from foldrun.diagnostics import UserError
from foldrun.engine.job import Done, Failed, Job
from foldrun.engine.replies import read_value
from foldrun.engine.run import Run
from foldrun.engine.steps.held_items import lock_of
from foldrun.engine.steps.item_rows import LAST_COLUMNS, ItemRows, row_sources
from foldrun.journal import seen
from foldrun.journal.database import JournalError
from foldrun.journal.events import Items, NewItems
from foldrun.journal.stored import encode
from foldrun.messages import Json
from foldrun.system import files
from foldrun.system.replaced_files import is_agents_own, keep_version, mark_as_agents_own
from foldrun.tables.write import write_table
from foldrun.workspace.plan import new_steps

_FENCED = re.compile(r"^ {0,3}(`{3,})[^`\n]*\n(.*?)^ {0,3}\1\s*$", re.DOTALL | re.MULTILINE)


async def save_items(run: Run, job: Job) -> Failed | None:
    await run.log.writer.durable()
    new = _new_items(run, job.key) if job.step.each and job.step.each.new else None
    for save in job.step.saves:
        rows = ItemRows(run.log, job.key, row_sources(job.step, save.group))
        try:
            if new:
                _add_rows(run, save.path, dict(zip(new.names, rows, strict=True)))
                continue
            _keep_earlier_table(run, job, save.path)
            with _replacing(run, save.path) as draft:
                write_table(draft, rows.columns, rows)
                # The source may be empty only because a download failed.
                if next(iter(rows), None) is None and _differs(run.folder.root / save.path, draft):
                    _keep_table(run, save.path, "no rows, since there were no items")
        except JournalError:
            raise
        except (UserError, OSError) as error:
            return Failed(f"save: {save.path} could not be written: {error}")
    return None


def save_reply(run: Run, job: Job, done: Done) -> None:
    for save in job.step.saves:
        if job.step.json or not save.path.lower().endswith(".md"):
            _keep_earlier_table(run, job, save.path)
        with _replacing(run, save.path) as draft:
            if draft.suffix == ".md" and not job.step.json:
                draft.write_bytes(f"{done.text.rstrip()}\n".encode())
                continue
            parsed = done if job.step.json or done.data is not None else read_value(done.text, None)
            if isinstance(parsed, Done) and draft.suffix == ".json":
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(parsed.data)) + b"\n")
                continue
            rows = _rows_in(parsed.data) if isinstance(parsed, Done) else _rows_in_text(done.text)
            write_table(draft, list(dict.fromkeys(name for row in rows for name in row)), rows)


def _new_items(run: Run, fan_out: str) -> NewItems | None:
    items = run.log.journal.last_event(run.log.number, fan_out, Items)
    return items.new if items else None


def _add_rows(run: Run, path: str, rows: dict[str, dict[str, Json]]) -> None:
    """The table of an `each: new` step holds the rows of all its runs, by the names of their items."""
    db, flow, now = run.log.journal.db, run.plan.flow.name, time.time()
    with lock_of(run.log.journal, flow):
        earlier = {} if run.stand_in else dict(seen.saved_rows(db, flow, path))
        if not earlier:
            _keep_table(run, path)
        _write_rows(run, path, earlier | rows)
        if not run.spec.test:
            stored = [(flow, name, path, encode(row), now) for name, row in rows.items()]
            db.atomically(lambda: db.insert(seen.PUT_SAVED_ROWS, stored))


def add_later_rows(run: Run) -> None:
    """Another run may have saved rows while this one was parked, and delivery must not drop them."""
    db, flow, steps = run.log.journal.db, run.plan.flow.name, dict(new_steps(run.plan.flow))
    for taking in run.ledgers.takings():
        paths = [save.path for save in steps[taking.step.declared].saves if save.path.startswith("outputs/")]
        if not (paths and taking.digest and (new := _new_items(run, taking.step))):
            continue
        for path in paths:
            own = seen.last_saved(db, flow, path, new.names[0])
            if own and own < (seen.last_saved(db, flow, path) or 0) and (run.folder.path / path).exists():
                _write_rows(run, path, dict(seen.saved_rows(db, flow, path)))


def _write_rows(run: Run, path: str, rows: dict[str, dict[str, Json]]) -> None:
    spellings: dict[str, str] = {}  # a header that was retyped in another letter case is the same column
    names = dict.fromkeys(name for row in rows.values() for name in row)
    column_of = {name: spellings.setdefault(name.strip().casefold(), name) for name in names}
    columns = list(spellings.values())
    last = [column for column in LAST_COLUMNS if column in columns]
    cells = ({column_of[name]: cell for name, cell in row.items()} for row in rows.values())
    with _replacing(run, path) as draft:
        write_table(draft, [*(c for c in columns if c not in last), *last], cells)


def _keep_earlier_table(run: Run, job: Job, path: str) -> None:
    if run.ledgers.after(job):
        _keep_table(run, path)


def _differs(file: Path, draft: Path) -> bool:
    return file.is_file() and files.file_digest(file) != files.file_digest(draft)


def _keep_table(run: Run, path: str, gets: str = "only the rows of this run's new items") -> None:
    """Keeps a table whose rows no later run may make again."""
    if not run.spec.test and (file := run.folder.root / path).is_file() and not file.is_symlink():
        kept = keep_version(file, run.folder).relative_to(run.folder.root)
        run.warn(f"save: {path} gets {gets}; the table before it is at {kept}")


@contextmanager
def _replacing(run: Run, path: str) -> Iterator[Path]:
    file = run.resources.step_env("save", None).writable(path)
    with files.replacing(file) as draft:
        named = draft.with_suffix(file.suffix.lower())  # the table writer chooses the format by the suffix
        try:
            yield named
            named.replace(draft)
            if not is_agents_own(file, run.folder) and files.file_digest(file) != files.file_digest(draft):
                kept = keep_version(file, run.folder).relative_to(run.folder.root)
                run.warn(f"save: replaced {path}, which a person had changed; that version is at {kept}")
        finally:
            named.unlink(missing_ok=True)
    mark_as_agents_own(file, run.folder)
    run.folder.changes += 1


def _rows_in(value: Json) -> Sequence[Mapping[str, Json]]:
    """A row for each value of an array, even one that an object wraps. Anything else is one row."""
    if isinstance(value, dict) and len(value) == 1 and isinstance(only := next(iter(value.values())), list):
        value = only
    values: Iterable[Json] = value if isinstance(value, list) else [value]
    return [each if isinstance(each, dict) else {"result": each} for each in values]


def _rows_in_text(reply: str) -> Sequence[Mapping[str, Json]]:
    """A reply that is a whole CSV table gives its rows, and any other text gives one cell."""
    text = blocks[0][1] if len(blocks := _FENCED.findall(reply)) == 1 else reply
    try:
        header, *rows = [row for row in csv.reader(io.StringIO(text), strict=True) if row] or [[]]
    except csv.Error:
        header, rows = [], []
    is_prose = any(name.startswith(" ") for name in header) and text is reply  # as in "Dear Bob, hello"
    is_table = len(set(header)) == len(header) > 1 and all(len(row) == len(header) for row in rows)
    if rows and is_table and not is_prose:
        return [dict(zip(header, row, strict=True)) for row in rows]
    return [{"result": reply}]
