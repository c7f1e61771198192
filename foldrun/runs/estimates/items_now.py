"""The rows and files that a flow's fan-outs would find now. Nothing is written."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.json import encode

from foldrun.diagnostics import Span, UserError
from foldrun.journal.events import Items
from foldrun.journal.items import ListedFile
from foldrun.journal.store import Journal
from foldrun.system.paths import PathPolicy, real
from foldrun.workspace.plan import (
    WRITING_TOOLS,
    AgentStep,
    BaseStep,
    CliStep,
    FanOut,
    Flow,
    Plan,
    every_step,
    tools_of,
    with_inner_steps,
)


class ItemsNow(Struct, frozen=True):
    marks: list[bytes]  # an identifier for each item; see `mark_of_file`
    size: int  # of them all, in bytes
    is_certain: bool  # no step can change them before the fan-out is reached
    answered: float = 0  # the share of them that earlier runs have replies for

    @property
    def count(self) -> int:
        return len(self.marks)


def mark_of_file(path: str, size: int) -> bytes:
    """A run tells files by their content, but reading them all would make `plan` slow."""
    return encode([path, size])


def items_now(plan: Plan, journal: Journal | None) -> dict[Span, ItemsNow]:
    """By step. A fan-out is left out if its table or folder cannot be read yet.

    Without a journal, every item is new.
    """
    found, unsure = {}, set(may_be_changed(plan.flow))
    for step in every_step(plan.flow):
        if not (each := step.each) or not each.path or step.workplace.worktree or step.span in found:
            continue
        try:
            policy = _policy(plan, step)
            listed = _files(each, policy) if each.over == "files" else _rows(each, policy)
        except (UserError, OSError):
            continue
        places: Sequence[int] = range(len(listed.values))
        if each.new and journal:
            from foldrun.engine.steps.new_items import sort_items

            places = [item.place for item in sort_items(journal, plan.flow, each, listed).new]
        places = places[: each.max]
        if listed.files:
            files = [listed.files[at] for at in places]
            marks, size = [mark_of_file(f.path, f.size) for f in files], sum(f.size for f in files)
        else:
            marks = [encode(listed.values[at]) for at in places]
            size = sum(map(len, marks))
        found[step.span] = ItemsNow(marks, size, step.span not in unsure)
    return found


def _files(each: FanOut, policy: PathPolicy) -> Items:
    from foldrun.documents.folder import files_in
    from foldrun.engine.steps.files import file_items, listed_file

    paths = files_in(each.path or "", policy).paths
    # Files are read and hashed only for `each: new`, which recognises a file by its content.
    files = [
        listed_file(path, policy) if each.new else ListedFile(path, size=policy.readable(path).stat().st_size)
        for path in paths
    ]
    return Items(file_items(files), 0, [], files)


def _rows(each: FanOut, policy: PathPolicy) -> Items:
    from foldrun.tables.read import read_rows

    if not (file := policy.readable(each.path or "")).is_file():
        raise FileNotFoundError(file)
    rows = read_rows(
        file, note=lambda _: None, sheet=each.sheet, columns=each.columns, encoding=each.encoding
    )
    return Items(list(islice(rows, None if each.new else each.max)), 0, [])


def _policy(plan: Plan, step: BaseStep) -> PathPolicy:
    root, workdir = real(plan.root), step.workplace.workdir
    # A placeholder for the run's folder, since a new run's outputs/ and inputs/ are empty.
    run = root / ".foldrun/runs/none"
    return PathPolicy(
        root=root,
        library=plan.library and real(plan.library),
        run=run,
        folder=real(step.agent.folder) if isinstance(step, AgentStep) and step.agent.folder else None,
        start_folder=run / "work",
        workdir=real(root / Path(workdir).expanduser()) if workdir else None,
    )


def may_be_changed(flow: Flow) -> Iterator[Span]:
    """The steps whose table or folder something may write before they read it."""
    outer = flow.steps
    loops = any(step.loop for step in outer)
    writers = [step for step in outer if any(map(_may_write, with_inner_steps(step)))]
    for step in outer:
        first = next((other for other in writers if loops or other is not step), None)
        is_changed = first is not None and (loops or step.always or first.group <= step.group)
        if is_changed or step.commands or _waits(step):
            yield step.span
        inside = list(with_inner_steps(step))
        if is_changed or any(map(_may_write, inside)):
            yield from (inner.span for inner in inside if inner.span != step.span)


def _may_write(step: BaseStep) -> bool:
    has_commands = (
        step.commands or step.exit_commands or any(check.kind == "command" for check in step.verify)
    )
    if tools_of(step) or step.saves or has_commands or _waits(step):
        return True
    if isinstance(step, CliStep):
        return step.may_write
    return isinstance(step, AgentStep) and not WRITING_TOOLS.isdisjoint(step.agent.grants.builtin)


def _waits(step: BaseStep) -> bool:
    """Someone else may write the items while the step waits."""
    return any(gate.kind in ("wait", "event") for gate in step.gates)
