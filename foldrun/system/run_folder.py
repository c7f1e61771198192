"""A run's own folder, .foldrun/runs/<id>/, made when first needed, and what its steps share."""

import asyncio
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system import files
from foldrun.system.delivery import Delivery, deliver
from foldrun.system.paths import UNCHECKED_LINKS, real
from foldrun.system.processes import INHERITED_VARIABLES, most_processes
from foldrun.system.secrets import Secrets

if TYPE_CHECKING:
    from foldrun.system.workdir_links import WorkdirLinks
    from foldrun.system.workspace_copy import WorkspaceCopy
    from foldrun.system.worktrees import Worktree

_CLOCK_SLACK = 0.02  # seconds; file times come from a coarser clock than time.time()
_INPUTS_LIMIT = 100_000  # bytes; Linux starts no process that has a variable over 128 KiB


class RunFolder:
    def __init__(
        self,
        root: Path,
        run_id: str,
        *,
        library: Path | None,
        secrets: Secrets,
        date: str,
        inputs: dict[str, Json],
        test: bool = False,
        confine_scripts: bool = False,
        confine_checks: bool = False,
    ) -> None:
        self.root = real(root)
        self.library = real(library) if library else None
        self.secrets = secrets
        self.path = real(self.root / ".foldrun") / "runs" / run_id
        self.outputs = self.path / "outputs"
        self.id, self.test = run_id, test
        self.confine_scripts, self.confine_checks = confine_scripts, confine_checks
        self.warn: Callable[[str], None] = lambda text: None  # shows a warning to the user, never to a model
        self._process_times: list[list[float]] = []  # the start and end time of each process
        self._date, self._inputs = date, inputs
        self._worktrees: dict[tuple[Path, str], Worktree] = {}  # by workdir and key
        self.changes = 0  # goes up whenever a tool or a script may have changed a file
        self.workdir_links: dict[Path, WorkdirLinks] = {}  # by workdir
        self.history_lock = asyncio.Lock()  # so that parallel steps search git's history once

    def add_input(self, name: str, file: Path) -> None:
        """Copy `file` into the run, read-only, as inputs/<name>."""
        if Path(name).name != name or name in ("", ".."):
            raise UserError(f"the input {name!r} cannot be a file's name", "rename it, with no slash")
        try:
            with files.replacing(self.path / "inputs" / name) as draft:
                with file.open("rb") as source, draft.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
                shutil.copystat(file, draft)  # the version of a very large file depends on its time
                draft.chmod(0o444)
        except OSError as error:
            raise UserError(f"cannot read {file} for the input {name}: {error.strerror}") from error

    def deliver(self, *, replace: bool = True, only: Container[Path] | None = None) -> Delivery:
        """Copy the outputs to the workspace's outputs/; without `replace`, only the files that it lacks."""
        return Delivery([], []) if self.test else deliver(self.outputs, self.root, replace, only)

    def version_of_inputs(self, inputs: dict[str, Json]) -> list[str]:
        """The version of each file input, since its name stays the same when its content changes."""
        names = (value for value in inputs.values() if isinstance(value, str) and value.startswith("inputs/"))
        return [files.file_version(self.path / "inputs" / Path(name).name) for name in names]

    def is_private(self, file: Path) -> bool:
        """Whether the file is one that every run starts afresh: an output, or part of a worktree."""
        return file.is_relative_to(self.path) and not file.is_relative_to(self.path / "test")

    @contextmanager
    def running_a_process(self) -> Iterator[None]:
        self._process_times.append(times := [time.time() - _CLOCK_SLACK, math.inf])
        try:
            yield
        finally:
            times[1] = time.time()

    def was_running_a_process(self, moment: float) -> bool:
        return any(start <= moment <= end for start, end in reversed(self._process_times))

    def located(self, path: Path) -> Path:
        """Where this run finds a path of the workspace: in a test run, in the copy."""
        path = real(path)
        is_copied = self.test and path.is_relative_to(self.root) and not path.is_relative_to(self.path)
        return self._copy.of(path) if is_copied else path

    def located_workdir(self, workdir: Path) -> Path:
        """The folder that `workdir`, a path from the root, stands for in this run."""
        path = real(self.root / workdir.expanduser())
        return self._copy.workdir(path) if self.test and not path.is_relative_to(self.path) else path

    async def worktree(self, workdir: str, key: str) -> "Worktree":
        """The run's shared worktree if `key` is empty, else that step's own. It is made once."""
        from foldrun.system.worktrees import make_worktree

        original = real(self.root / Path(workdir).expanduser())
        if (known := self._worktrees.get((original, key))) and known.path.is_dir():
            return known
        try:
            tree = await asyncio.to_thread(
                make_worktree, original, self.path, key, root=self.root, test=self.test
            )
        except OSError as error:
            raise UserError(f"cannot make a worktree of {original}: {error}") from error
        if tree.origin:
            self.secrets.protect_git_config(tree.origin / "config")
        self._worktrees[original, key] = tree
        # The worktree reads objects from the real repository. Its branch is copied there at once, so that git
        # does not prune them.
        await self.copy_branch(tree)
        return tree

    async def copy_branch(self, tree: "Worktree") -> None:
        from foldrun.system.worktrees import copy_branch

        if problem := await asyncio.to_thread(copy_branch, tree):
            self.warn(self.secrets.mask(problem))

    def has_test_copy(self) -> bool:
        return (self.path / "test").exists()

    def complete_test_copy(self) -> None:
        """Call this before a process starts, or it could write to a real file through a link in the copy."""
        if self.test:
            self._copy.complete()

    @cached_property
    def guards_workspace(self) -> bool:
        """Whether unconfined processes find the real workspace read-only. Ask only when one is to start.

        Where no sandbox works, a test run has been refused unless its steps say `sandbox: off`.
        """
        if not self.test:
            return False
        from foldrun.system.sandbox import require_sandbox

        try:
            require_sandbox()
        except UserError:
            self.warn(
                "no sandbox works here, so this test run's scripts and commands can change real files "
                "of the workspace; see `foldrun doctor`"
            )
            return False
        return True

    def remove_stray_links(self) -> None:
        """Call this before an unconfined process works, or it could follow a link that a sandbox left."""
        with suppress(FileNotFoundError):
            if os.listdir(folder := self.path.parents[1] / UNCHECKED_LINKS):
                from foldrun.system.sandbox.links import check_unfinished

                for note in check_unfinished(folder):
                    self.warn(note)

    async def aclose(self) -> None:
        """Leave no copy of a key, and copy the branches once more for the steps that were cut short."""
        if "_copy" in vars(self):  # `_copy` is a cached property, so reading it would make a copy
            self._copy.remove_keys()
        for tree in list(self._worktrees.values()):
            await self.copy_branch(tree)

    @cached_property
    def _copy(self) -> "WorkspaceCopy":
        from foldrun.system.workspace_copy import WorkspaceCopy

        return WorkspaceCopy(self.root, self.path / "test")

    @cached_property
    def process_slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(most_processes())

    @cached_property
    def environment(self) -> dict[str, str]:
        """The variables that every process of the run is given."""
        inputs = json.dumps(self._inputs)
        if len(inputs) > _INPUTS_LIMIT:
            files.write_text(self.path / "inputs.json", inputs)
            given = {"FOLDRUN_INPUTS_FILE": str(self.path / "inputs.json")}
        else:
            given = {"FOLDRUN_INPUTS": inputs}
        if self.test:
            self.complete_test_copy()
            # GIT_CEILING_DIRECTORIES stops git, run in the test copy, from finding the real repository above
            # it.
            given |= {"FOLDRUN_TEST": "1", "GIT_CEILING_DIRECTORIES": str(self.path)}
        return {
            **{name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ},
            # foldrun's own Python comes last, so that `python` works on a machine that has no other.
            "PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),
            "PYTHONUTF8": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "FOLDRUN_RUN_ID": self.id,
            "FOLDRUN_WORKSPACE": str(self.located(self.root)),
            "FOLDRUN_OUTPUTS": str(self.outputs),
            "FOLDRUN_DATE": self._date,
            **given,
        }
