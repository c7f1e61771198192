"""The columns by which a run is shown in a list and found. They repeat a little of its spec."""

import unicodedata

from foldrun.journal.database import Database
from foldrun.journal.stored import RunSpec, decode, encode

LONGEST_SUBJECT, LONGEST_VALUE = 300, 100


def labels(run_id: str, flow: str, spec: RunSpec) -> tuple[str, str, str]:
    """The values of `origin`, `subject` and `words`."""
    given = ((name, spec.inputs.get(name)) for name in spec.stated if name not in spec.files)
    parts = [f"{name}: {(v if isinstance(v, str) else encode(v))[:LONGEST_VALUE]}" for name, v in given]
    # With `after:`, the task is another flow's text, which not everyone who lists this run may read.
    task = f"after {spec.after.flow} {spec.after.id[:6]}" if spec.after else spec.task
    subject = _one_line(" · ".join(filter(None, [*parts, task]))[:LONGEST_SUBJECT])
    return spec.origin, subject, searchable(f"{run_id} {flow} {subject}")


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
