"""The rows and files that a flow's fan-outs would find now. Nothing is written."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.json import encode

from foldrun.diagnostics import Span, UserError
from foldrun.system.paths import PathPolicy, real
from foldrun.workspace.plan import (
    WRITING_TOOLS,
    AgentStep,
    BaseStep,
    CliStep,
    FanOut,
    Plan,
    every_step,
    tools_of,
    with_inner_steps,
)


class ItemsNow(Struct, frozen=True):
    marks: list[bytes]  # one for each item, to tell it by; see `mark_of_file`
    size: int  # of them all, in bytes
    is_certain: bool  # no step can change them before the fan-out is reached
    answered: float = 0  # the share of them that earlier runs have replies for

    @property
    def count(self) -> int:
        return len(self.marks)


def mark_of_file(path: str, size: int) -> bytes:
    """A run tells files by their content, but reading them all would make `plan` slow."""
    return encode([path, size])


def items_now(plan: Plan) -> dict[Span, ItemsNow]:
    """By step. A fan-out is left out if its table or folder cannot be read yet."""
    found, unsure = {}, set(_may_be_changed(plan))
    for step in every_step(plan.flow):
        if step.each and step.each.path and not step.workplace.worktree:
            try:
                sized = list(islice(_listed(step.each, _policy(plan, step)), step.each.max))
            except (UserError, OSError):
                continue
            found[step.span] = ItemsNow(
                [m for m, _ in sized], sum(s for _, s in sized), step.span not in unsure
            )
    return found


def _listed(each: FanOut, policy: PathPolicy) -> Iterator[tuple[bytes, int]]:
    if each.over == "files":
        from foldrun.documents.folder import files_in

        for path in files_in(each.path or "", policy).paths:
            yield mark_of_file(path, size := policy.readable(path).stat().st_size), size
        return
    from foldrun.tables.read import read_rows

    file = policy.readable(each.path or "")
    if not file.is_file():
        raise FileNotFoundError(file)
    for row in read_rows(file, note=len, sheet=each.sheet, columns=each.columns, encoding=each.encoding):
        yield (text := encode(row)), len(text)


def _policy(plan: Plan, step: BaseStep) -> PathPolicy:
    root, workdir = real(plan.root), step.workplace.workdir
    run = root / ".foldrun/runs/none"  # a run's outputs/ and inputs/ begin empty
    return PathPolicy(
        root=root,
        library=plan.library and real(plan.library),
        run=run,
        folder=real(step.agent.folder) if isinstance(step, AgentStep) and step.agent.folder else None,
        start_folder=run / "work",
        workdir=real(root / Path(workdir).expanduser()) if workdir else None,
    )


def _may_be_changed(plan: Plan) -> Iterator[Span]:
    """The steps whose table or folder something may write before they read it."""
    outer = [step for group in plan.flow.groups for step in group.steps]
    loops = any(step.loop for step in outer)
    for step in outer:
        before = [s for s in outer if loops or step.always or (s is not step and s.group <= step.group)]
        is_changed = any(_may_write(inner) for earlier in before for inner in with_inner_steps(earlier))
        if is_changed or step.commands or _waits(step):
            yield step.span
        inside = list(with_inner_steps(step))
        if is_changed or any(map(_may_write, inside)):
            yield from (inner.span for inner in inside if inner.span != step.span)


def _may_write(step: BaseStep) -> bool:
    has_commands = step.commands or any(check.kind == "command" for check in step.verify)
    if tools_of(step) or step.saves or has_commands or _waits(step):
        return True
    if isinstance(step, CliStep):
        return step.may_write
    return isinstance(step, AgentStep) and not WRITING_TOOLS.isdisjoint(step.agent.grants.builtin)


def _waits(step: BaseStep) -> bool:
    """The items may be what it waits for."""
    return any(gate.kind in ("wait", "event") for gate in step.gates)
