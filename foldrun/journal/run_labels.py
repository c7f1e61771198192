"""The columns by which a run is shown in a list and found. They repeat a little of its spec."""

import unicodedata

from foldrun.journal.database import Database
from foldrun.journal.stored import RunSpec, decode, encode

LONGEST_SUBJECT, LONGEST_VALUE = 300, 100
AFTER_ORIGIN = "server: after"  # in a run of format 1, the only sign that `after:` started it


def labels(run_id: str, flow: str, spec: RunSpec) -> tuple[str, str, str]:
    """The values of `origin`, `subject` and `words`."""
    given = ((name, spec.inputs.get(name)) for name in spec.stated if name not in spec.files)
    parts = [f"{name}: {(v if isinstance(v, str) else encode(v))[:LONGEST_VALUE]}" for name, v in given]
    subject = _one_line(" · ".join(filter(None, [*parts, _task_label(spec)]))[:LONGEST_SUBJECT])
    return spec.origin, subject, searchable(f"{run_id} {flow} {subject}")


def _task_label(spec: RunSpec) -> str | None:
    """With `after:`, the task is another flow's text, which not everyone who lists this run may read."""
    if spec.after:
        return f"after {spec.after.flow} {spec.after.id[:6]}"
    return None if spec.origin == AFTER_ORIGIN else spec.task


def searchable(text: str) -> str:
    """Neither database ignores the case of letters outside ASCII, so both sides are folded here."""
    return _one_line(unicodedata.normalize("NFC", text).casefold())


def label_earlier_runs(db: Database) -> None:
    """Fill the columns in for the runs of a journal that was written without them."""
    for number, run_id, flow in list(db.rows("SELECT n, id, flow FROM runs")):
        if stored := db.value("SELECT text FROM texts WHERE run = ? AND name = 'spec'", number):
            sql = "UPDATE runs SET origin = ?, subject = ?, words = ? WHERE n = ?"
            db.change(sql, *labels(run_id, flow, decode(stored, RunSpec)), number)


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
