"""The cases that an eval takes from a table with `cases: rows of PATH`."""

import os
import re
from collections import Counter
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from foldrun.diagnostics import Span, UserError
from foldrun.messages import Json
from foldrun.tables.read import read_rows
from foldrun.tables.write import cell_text
from foldrun.workspace.keys import Setting
from foldrun.workspace.names import fold, quoted, suggest
from foldrun.workspace.parsing import assertions
from foldrun.workspace.parsing.definitions import Definition, EvalCase, Prose
from foldrun.workspace.plan import Flow
from foldrun.workspace.text import DiagnosticError

_LONGEST_NAME = 60  # characters, for a case that is named after its task
_COPY_NUMBER = re.compile(r" [0-9]+$")  # the number that the table reader adds to a repeated column name


def table_cases(
    root: Path, definition: Definition, flow: Flow, note: Callable[[str], object]
) -> list[EvalCase]:
    """Raises UserError for the first fault. `note` hears of rows that were left out or are in doubt."""
    settings = definition.settings
    if not ((table := settings.cases) and table.path):
        return []
    file, span = _file(root, table.path), settings.by_key["cases"].span
    options = {"sheet": table.sheet, "encoding": settings.encoding, "name": table.path}
    doubts: list[str] = []
    rows = read_rows(file, note=doubts.append, columns=settings.columns or (), **options)
    cases: list[EvalCase] = []
    taken = Counter(case.name for case in definition.cases)
    for number, row in enumerate(list(rows), 1):
        try:
            case = _case(row, flow, span)
            name = case.name or _name_from_content(case)
            taken[name] += 1
            # If the flow has an input called `name`, that column is data, so its values may repeat.
            if taken[name] > 1 and case.name and "name" not in map(fold, flow.inputs):
                raise UserError(f"two cases are named {quoted(name)}", "rename one")
        except (UserError, DiagnosticError) as error:
            fault = error.finding if isinstance(error, DiagnosticError) else error
            raise UserError(f"{table.path}, case {number}: {fault.message}", fault.hint) from None
        cases.append(replace(case, name=name if taken[name] == 1 else f"{name} ({taken[name]})"))
    if not cases:
        raise UserError(f"{table.path} has no rows", "add one for each case")
    for doubt in doubts:
        # The reader's doubt about which row is the header is not passed on: the column names were all
        # recognised, so the row is right.
        if "as the header" not in doubt:
            note(doubt)
    return cases


def _file(root: Path, written: str) -> Path:
    """Cells are quoted in findings and sent to models, so a hidden or outside file is refused."""
    file = Path(os.path.realpath(root / written.removeprefix("workspace/").replace("\0", "")))
    if not file.is_relative_to(home := root.resolve()) or "/." in f"/{file.relative_to(home).as_posix()}":
        raise UserError(f"{quoted(written)} is hidden, or outside the workspace", "keep the table in evals/")
    if not file.is_file():
        raise UserError(f"there is no file {quoted(written)}", "give its path from the workspace's root")
    return file


def _case(row: Json, flow: Flow, span: Span) -> EvalCase:
    if not isinstance(row, dict):
        raise UserError("it has no named fields", 'write each case like {"task": "...", "equals": "..."}')
    declared = set(map(fold, flow.inputs))
    cells = {fold(column): cell_text(cell) for column, cell in row.items()}
    inputs: list[Setting] = []
    expect: list[Setting] = []
    for column, cell in row.items():
        base = _COPY_NUMBER.sub("", column)
        text, word = cell_text(cell), assertions.assertion_named(base if base in row else column)
        if fold(column) in declared:
            if text:
                inputs.append(Setting(column, span, text, span))
        elif word and word.startswith(assertions.FIELD) and cell is None:
            expect += assertions.read_assertion(word, span, "null", span)
        elif word:
            if text.strip():
                expect += assertions.read_assertion(word, span, text, span)
        elif fold(column) not in ("name", "task"):
            known = ["name", "task", *flow.inputs, *assertions.ASSERTIONS]
            as_field = f"to check that field of a JSON result, call it {quoted(f'field {column}')}"
            hint = suggest(column, known, f"{as_field}; the columns are: {', '.join(known)}")
            raise UserError(f"the column {quoted(column)} is no input or assertion", hint)
    if not expect:
        raise UserError("it asserts nothing", "fill in a column such as equals or contains")
    if unchecked := assertions.never_checked(expect):
        raise UserError(f"a run that fails has no result for {unchecked[0].key}: to check", "empty one")
    return EvalCase(
        name=cells.get("name", "").strip(),
        span=span,
        task=Prose(cells["task"]) if cells.get("task") and "task" not in declared else None,
        inputs=tuple(inputs),
        given=(),
        expect=tuple(expect),
    )


def _name_from_content(case: EvalCase) -> str:
    """Unlike a row's number, this stays the same when rows are added or sorted."""
    parts = [case.task.text] if case.task else []
    text = ", ".join([*parts, *(each.value for each in sorted(case.inputs, key=lambda each: each.key))])
    if len(line := " ".join(text.split())) <= _LONGEST_NAME:
        return line or "no task"
    return f"{line[: _LONGEST_NAME - 10]}... {sha256(text.encode(errors='replace')).hexdigest()[:6]}"
