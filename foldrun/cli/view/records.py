"""The tables of `foldrun runs` and `foldrun status`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from foldrun.cli.view.screen import Screen
from foldrun.cli.view.summary import details, headline
from foldrun.cli.view.text import cells, one_line, pad
from foldrun.journal.records import RunRecord, RunSummary, StepRecord
from foldrun.runs.figures import Spend, dollars, duration, local_time, short_count, took, total_spend

_FAILURES_SHOWN = 10
_NUMERIC = ("TIME", "TOKENS", "COST")
_ITEM_KEY = re.compile(r"([^#]*)#(\d+)(.*)")


class _Row(Struct):
    status: str
    cells: list[str]
    remarks: list[str] = []  # whole lines under the row


def print_runs(runs: Sequence[RunSummary]) -> None:
    screen = Screen(err=False)
    if not runs:
        screen.print("No runs yet. Start one with: foldrun run NAME")
        return
    rows = [
        _Row(
            run.status,
            [
                one_line(run.id),
                one_line(run.flow, 40),
                run.status,
                local_time(run.started_at),
                took(run),
                *_spent(Spend.of(run)),
            ],
        )
        for run in runs
    ]
    screen.print(*_table(["RUN", "FLOW", "STATUS", "STARTED", *_NUMERIC], rows, screen))


def print_status(run: RunRecord) -> None:
    screen = Screen(err=False)
    screen.print(headline(run, screen), f"  run {one_line(run.id)}, started {local_time(run.started_at)}", "")
    if run.steps:
        header = ["GROUP", "STEP", "STATUS", "MODEL", *_NUMERIC]
        screen.print(*_table(header, list(_step_rows(run.steps)), screen), "")
    screen.print(*details(run, screen))


def _step_rows(steps: Sequence[StepRecord]) -> Iterator[_Row]:
    folded: dict[str, list[StepRecord]] = {}
    for step in steps:
        folded.setdefault(step.key.partition("#")[0], []).append(step)
    for key, members in folded.items():
        parent = key.rpartition("/")[0]
        # A nested step is named by its last part only where its flow has a row to stand under.
        name = key.rpartition("/")[2] if parent in folded else key
        label = "  " * key.count("/") + one_line(name, 60)
        if "#" in members[-1].key:
            yield _fan_out_row(label, members)
        else:
            yield _step_row(label, members[0])


def _step_row(label: str, step: StepRecord) -> _Row:
    status = "reused" if step.reused else step.status
    attempts = f"{step.attempts} attempts" if step.attempts > 1 else None
    picks = f"picked {', '.join(step.picks) or 'nobody'}" if step.picks is not None else None
    return _Row(
        step.status,
        [str(step.group), label, status, one_line(step.model or "", 32), took(step), *_spent(Spend.of(step))],
        [remark for remark in (step.error, step.note, attempts, picks) if remark],
    )


def _fan_out_row(label: str, members: list[StepRecord]) -> _Row:
    items = _items(members)
    counts = Counter(item.status for item in items)
    status = next((s for s in ("running", "waiting", "failed", "pending") if counts[s]), "completed")
    failures = [item for item in items if item.status == "failed"]
    others = ", ".join(f"{count:,} {name}" for name, count in counts.items() if name != "completed")
    remarks = [others] if others else []
    remarks += [f"{item.key}: {item.error}" for item in failures[:_FAILURES_SHOWN]]
    if len(failures) > _FAILURES_SHOWN:
        remarks.append(f"and {len(failures) - _FAILURES_SHOWN:,} more failures; --json lists them all")
    starts = [step.started_at for step in members if step.started_at]
    ends = [step.ended_at for step in members if step.ended_at]
    return _Row(
        status,
        [
            str(members[0].group),
            label,
            f"{counts['completed']:,}/{len(items):,} completed",
            one_line(next((item.model for item in items if item.model), ""), 32),
            duration(max(ends) - min(starts)) if starts and ends else "",
            *_spent(total_spend(members)),
        ],
        remarks,
    )


def _items(members: list[StepRecord]) -> list[StepRecord]:
    """The record that decides each item: its own or a takeover's, not a step nested inside it."""
    deciding: dict[str, StepRecord] = {}
    for step in members:
        if (parts := _ITEM_KEY.match(step.key)) and "/" not in parts[3]:
            deciding[parts[2]] = step
    return list(deciding.values())


def _spent(spend: Spend) -> list[str]:
    return [short_count(spend.input + spend.output), dollars(spend.cost)] if spend.facts() else ["", ""]


def _table(header: list[str], rows: list[_Row], screen: Screen) -> Iterator[str]:
    columns = zip(header, *(row.cells for row in rows), strict=True)
    widths = [max(map(cells, column)) for column in columns]

    def aligned(texts: list[str], status: str | None) -> str:
        padded = []
        for title, text, width in zip(header, texts, widths, strict=True):
            cell = pad(text, width, right=title in _NUMERIC)
            padded.append(screen.tint(cell, status) if status and title == "STATUS" else cell)
        return "  ".join(padded).rstrip()

    yield screen.paint(aligned(header, None), dim=True)
    for row in rows:
        yield aligned(row.cells, row.status)
        indent = widths[0] + 4 + len(row.cells[1]) - len(row.cells[1].lstrip())
        for remark in row.remarks:
            yield " " * indent + screen.paint(one_line(remark, 300), dim=True)
