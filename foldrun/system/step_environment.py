"""Where one agent or tool step works: the paths it may name and the processes it starts."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.system import files
from foldrun.system.paths import SHARED_FOLDERS, PathPolicy, document_folders, real
from foldrun.system.processes import Finished, Stdin, run_process, with_note
from foldrun.system.run_folder import RunFolder

if TYPE_CHECKING:
    from foldrun.system.git import Repository

_NEVER_LINKED = (".env", ".git", ".foldrun")


class StepEnvironment:
    def __init__(
        self,
        run_folder: RunFolder,
        name: str,
        folder: Path | None,
        *,
        secrets: tuple[str, ...] = (),
        workdir: Path | None = None,
        sandbox: bool = True,
        network: bool = False,
    ) -> None:
        self.run_folder, self.name, self.secrets = run_folder, name, run_folder.secrets
        self.sandbox, self.network = sandbox, network  # whether commands are confined, and may connect
        self._folder, self._workdir, self._declared = folder, workdir, secrets

    @cached_property
    def policy(self) -> PathPolicy:
        run = self.run_folder
        return PathPolicy(
            root=run.located(run.root),
            real_root=run.root if run.test else None,
            library=run.library,
            run=run.path,
            folder=run.located(self._folder) if self._folder else None,
            # The name .benches cannot change, since runs that are parked have files under it.
            start_folder=run.path / "work" / ".benches" / re.sub(r"[^\w-]", "+", self.name),
            workdir=run.located_workdir(self._workdir) if self._workdir else None,
        )

    def folders_to_list(self) -> list[Path]:
        """The document folders, only to look in: until a test run has made its copy, the originals.

        Most cases of an eval open no file, and copying the workspace would take most of their time.
        """
        run = self.run_folder
        if run.test and not run.has_test_copy():
            return document_folders(run.root, self._folder, run.library, run.path)
        return self.policy.document_folders

    def readable(self, path: str) -> Path:
        return self.policy.readable(path)

    def writable(self, path: str) -> Path:
        return self.policy.writable(path)

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdin: Stdin = "",
        secrets: Sequence[str] = (),
        variables: dict[str, str] | None = None,
        timeout: float | None = None,
        confined: bool = False,
        network: bool | None = None,
        readable: Sequence[Path] = (),
    ) -> Finished:
        """Run a program. Raises UserError if it cannot start.

        `network`, by default the step's, and the extra `readable` paths apply only to a confined program.
        """
        try:
            env, notes = self.environment(secrets)
            async with AsyncExitStack() as stack:
                await stack.enter_async_context(self.process_slot())
                env |= await stack.enter_async_context(self._paths_in_workdir(confined))
                env |= variables or {}
                cwd, undone = self.cwd, list[str]()
                stack.callback(self._restore_links)
                stack.enter_context(self.run_folder.running_a_process())
                if confined:
                    from foldrun.system.sandbox import confinement

                    network = self.network if network is None else network
                    box = await stack.enter_async_context(
                        confinement(self.policy, cwd, env, network, readable)
                    )
                    argv, env, undone = [*box.prefix, *argv], box.env, box.notes
                else:
                    self.run_folder.remove_stray_links()
                if not confined and self.run_folder.guards_workspace:
                    from foldrun.system.sandbox.read_only import run_read_only

                    finished = await run_read_only(self.run_folder, argv, cwd, env, stdin, timeout)
                else:
                    finished = await run_process(argv, cwd, env, self.secrets, stdin=stdin, timeout=timeout)
        except OSError as error:
            raise UserError(f"cannot set up the folder that {self.name} works in: {error}") from error
        if undone or (finished.code and notes):
            stderr = with_note(finished.stderr, "; ".join(notes + undone))
            return replace(finished, code=finished.code or 1, stderr=stderr)
        return finished

    async def shell(
        self, command: str, *, stdin: Stdin = "", timeout: float | None = None, confined: bool = False
    ) -> Finished:
        argv = [system_shell(), "-c", command]
        return await self.run(argv, stdin=stdin, timeout=timeout, confined=confined)

    @cached_property
    def cwd(self) -> Path:
        """Where processes start: the workdir, else a folder in which the agent's paths are links."""
        policy = self.policy
        root, start_folder = policy.root, policy.start_folder
        self.run_folder.outputs.mkdir(parents=True, exist_ok=True)
        if policy.workdir:
            from foldrun.system.git import repository_of

            if not policy.workdir.is_dir():
                raise UserError(f"the workdir {policy.workdir} is not a folder", "it is a path from the root")
            if repository := repository_of(policy.workdir):
                self.secrets.protect_git_config(repository.common / "config")
                self.secrets.protect_key_files(repository.top)
                self.secrets.protect_committed_key_files(repository.top)
            return policy.workdir
        for name in SHARED_FOLDERS:
            # The folder is created before it is linked, since a command can neither write through a dangling
            # link nor mkdir over it.
            (root / name).mkdir(exist_ok=True)
        # Commands reach the workspace as ../.. from the start folder, so the folder two levels up gets a link
        # to each of the workspace's entries.
        files.link_entries(start_folder.parents[1], root, but=_NEVER_LINKED)
        start_folder.mkdir(parents=True, exist_ok=True)
        for name, target in policy.aliases.items():
            files.link(start_folder / name, target)
        if policy.folder:
            files.link_entries(start_folder, policy.folder, but=_NEVER_LINKED)
        for name in ("knowledge", "memory", "skills", "scripts", "tools"):
            if (root / name).is_dir():
                files.link(start_folder / name, root / name)
        return start_folder

    def repository(self) -> "Repository | None":
        """The git repository that the workdir is in."""
        if not self._workdir:
            return None
        from foldrun.system.git import repository_of

        return repository_of(self.cwd)

    @asynccontextmanager
    async def process_slot(self) -> AsyncIterator[None]:
        """Waits until another process may start, and masks the keys that it could find in git's history."""
        async with self.run_folder.process_slots:
            await self._mask_key_history()
            yield

    async def _mask_key_history(self) -> None:
        if repository := self.repository():
            from foldrun.system.key_history import key_blobs
            from foldrun.system.worktrees import source_of

            run = self.policy.run
            async with self.run_folder.history_lock:
                blobs = await asyncio.to_thread(key_blobs, source_of(repository, run), run)
            for value in (value for blob in blobs for value in blob.secrets):
                self.secrets.protect(value)

    def _paths_in_workdir(self, confined: bool) -> AbstractAsyncContextManager[dict[str, str]]:
        """A sandbox mounts the run's paths for itself. Any other process needs links to them."""
        if not self._workdir or sys.platform == "win32":
            return nullcontext({})
        from foldrun.system.workdir_links import WorkdirLinks, without_links

        if confined:
            return without_links(self.cwd)
        if not os.access(self.cwd, os.W_OK):
            return nullcontext({})
        return self.run_folder.workdir_links.setdefault(self.cwd, WorkdirLinks(self.policy, self.cwd)).held()

    def _restore_links(self) -> None:
        """Restore the links that a command such as `rm -rf outputs; mkdir outputs` has replaced."""
        if self._workdir:
            return
        for name in ("outputs", *SHARED_FOLDERS):
            at, target = self.cwd / name, self.policy.aliases[name]
            if real(at) != real(target):
                files.reclaim(at, target)
                files.link(at, target)

    def environment(self, required: Sequence[str]) -> tuple[dict[str, str], list[str]]:
        """A process's variables, and why any secret that was declared is not among them."""
        env, notes = {**self.run_folder.environment, "FOLDRUN_AGENT": self.name}, []
        for name in dict.fromkeys((*required, *self._declared)):
            if self.secrets.is_provider_key(name):
                notes.append(f"{name} is a model provider's key, which no process is given")
            elif name in required or self.secrets.get(name):
                env[name] = self.secrets.require(name)
            else:
                notes.append(f"the secret {name} is not set")
        return env, notes


@cache
def system_shell() -> str:
    """Bash if it is installed, since people write `[[` and `pipefail`, which sh may lack."""
    return shutil.which("bash") or "sh"
