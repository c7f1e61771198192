"""Removes old runs from the journal and the disk."""

import os
import shutil
import stat
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.journal import queries, seen
from foldrun.journal.batches import state_of
from foldrun.journal.control import AlreadyDriven, is_driven, lock_file, run_lock
from foldrun.journal.store import Journal

LOCKS_AT_ONCE = 100  # each lock holds a file open


class KeptRun(Struct, frozen=True):
    id: str
    reason: str


class Pruned(Struct):
    removed: list[str] = []
    kept: list[KeptRun] = []  # the runs that were old enough to remove but were kept
    worktrees: list[str] = []  # those of removed runs, which are left on the disk
    freed_bytes: int = 0
    notes: list[str] = []


def prune(journal: Journal, age: float) -> Pruned:
    if (runs := journal.folder / "runs").is_symlink():
        raise UserError(f"{runs} is a symlink, and pruning follows none", "link .foldrun itself instead")
    cutoff, pruned = time.time() - age, Pruned()
    old = [run.id for run in queries.old_runs(journal, cutoff)]
    needed = _needed_by_new_items(journal) | _needed_by_reruns(journal, set(old))
    pruned.kept += [KeptRun(run_id, needed[run_id]) for run_id in old if run_id in needed]
    old = [run_id for run_id in old if run_id not in needed]
    size = journal.db.size()
    for first in range(0, len(old), LOCKS_AT_ONCE):
        _remove_runs(journal, old[first : first + LOCKS_AT_ONCE], cutoff, pruned)
    queries.delete_unused_lineages(journal)
    queries.delete_unused_files(journal)
    if not queries.shrink(journal):
        pruned.notes.append("a run is live, so the journal keeps its size until the next prune")
    pruned.freed_bytes += max(0, size - journal.db.size())
    return pruned


def _needed_by_new_items(journal: Journal) -> dict[str, str]:
    """An item that comes back needs its drafts and decisions, or it is paid for and asked about again."""
    return {
        run_id: f"{flow} has not finished an item that it took; `foldrun forget {flow} --item KEY` drops one"
        for flow in seen.flows(journal.db)
        for item in seen.items_of(journal.db, flow)
        if not item.finished
        for run_id in item.runs
    }


def _needed_by_reruns(journal: Journal, old: set[str]) -> dict[str, str]:
    """The runs whose results an unfinished rerun may still reuse, each with the reason to keep it."""
    return {
        ancestor: f"the unfinished rerun {run.id} reuses it"
        for run in queries.unfinished_reruns(journal)
        if run.id not in old or run.is_parked or is_driven(journal.folder, run.id)
        for ancestor in journal.spec(run.id).reuses
    }


def _remove_runs(journal: Journal, run_ids: list[str], cutoff: float, pruned: Pruned) -> None:
    gone: dict[str, int] = {}
    with ExitStack() as locks:
        for run_id in run_ids:
            try:
                locks.enter_context(run_lock(journal.folder, run_id, patience=0))
                # Read again under the lock: it may have been resumed, or pruned by someone else.
                if (run := queries.run_if_old(journal, run_id, cutoff)) is None:
                    continue
                if run.is_parked:
                    pruned.kept.append(KeptRun(run_id, "it is parked"))
                    continue
                if state_of(journal, run.number).batches:
                    reason = f"a provider still has its batch: `foldrun stop {run_id}` collects it"
                    pruned.kept.append(KeptRun(run_id, reason))
                    continue
                # The folder is removed before the journal's rows, so that if this is interrupted, the next
                # prune still finds the run.
                _remove_folder(journal.folder / "runs" / run_id, pruned)
                gone[run_id] = run.number
            except AlreadyDriven:
                pruned.kept.append(KeptRun(run_id, "it is running"))
            except OSError as error:
                pruned.kept.append(KeptRun(run_id, f"its folder could not be removed: {error}"))
        queries.delete_runs(journal, gone.values())
    for run_id in gone:
        with suppress(OSError):
            lock_file(journal.folder, run_id).unlink()
    pruned.removed += gone


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _remove_folder(folder: Path, pruned: Pruned) -> None:
    home = folder / "worktrees"
    if _is_folder(folder) and _is_folder(home) and (trees := sorted(filter(_is_folder, home.glob("*/*")))):
        pruned.freed_bytes += sum(_remove(path) for path in list(folder.iterdir()) if path != home)
        pruned.worktrees += [str(tree) for tree in trees if tree.name.startswith(folder.name)]
    elif os.path.lexists(folder):
        pruned.freed_bytes += _remove(folder)


def _remove(path: Path) -> int:
    """Return how many bytes that freed."""
    if not _is_folder(path):
        size = path.lstat().st_size
        path.unlink()
        return size
    size, pending = 0, [path]
    while pending:
        if stat.S_ISDIR((found := (entry := pending.pop()).lstat()).st_mode):
            if ~found.st_mode & stat.S_IRWXU:
                entry.chmod(stat.S_IRWXU)  # some build tools leave read-only folders
            pending += entry.iterdir()
        elif found.st_nlink == 1:
            size += found.st_size
    shutil.rmtree(path)
    return size
