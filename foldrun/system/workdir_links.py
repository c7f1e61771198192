"""Links outputs/, inputs/ and workspace/ into a workdir for as long as unconfined processes need them."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from tempfile import NamedTemporaryFile

from foldrun.system import files
from foldrun.system.credentials import split_git_config
from foldrun.system.git import config_file, config_variables, ignore_list, ls_files, repository_of
from foldrun.system.paths import (
    DELIVERED_ASIDE,
    DELIVERY_LOCK,
    SHARED_FOLDERS,
    SHOWN_IN_WORKSPACE,
    WORKDIR_ALIASES,
    PathPolicy,
    is_run_link,
)
from foldrun.system.worktrees import origin_of

if sys.platform != "win32":
    import fcntl


class WorkdirLinks:
    """One run's links in one workdir. Its processes share them; other runs and sandboxes wait."""

    def __init__(self, policy: PathPolicy, workdir: Path) -> None:
        self._policy, self._workdir = policy, workdir
        self._users = 0  # how many processes need the links now
        self._opening, self._open = asyncio.Lock(), ExitStack()
        self._env: dict[str, str] = {}

    @asynccontextmanager
    async def held(self) -> AsyncIterator[dict[str, str]]:
        """Yields the variables that keep git from seeing the links."""
        async with self._opening:
            if not self._users:
                with ExitStack() as stack:
                    await _lock_and_clear(self._workdir, fcntl.LOCK_EX, stack)
                    self._env = stack.enter_context(self._links())
                    self._open = stack.pop_all()
            self._users += 1
        try:
            yield self._env
        finally:
            self._users -= 1
            if not self._users:
                self._open.close()

    @contextmanager
    def _links(self) -> Iterator[dict[str, str]]:
        policy, workdir, linked = self._policy, self._workdir, []
        # workspace/ is not a link to the root, which may hold the workdir and so would make a loop.
        view = policy.run / "workspace"
        view.mkdir(exist_ok=True)
        for name in SHOWN_IN_WORKSPACE:
            if name in SHARED_FOLDERS:
                (policy.root / name).mkdir(exist_ok=True)
            if name != "outputs" and (policy.root / name).is_dir():
                files.link(view / name, policy.root / name)
        try:
            with _delivery_lock(workdir):
                if self._covers_delivered_outputs():
                    (workdir / "outputs").rename(workdir / DELIVERED_ASIDE)
                for name in WORKDIR_ALIASES:
                    if files.is_placeholder(workdir / name):  # left by a sandbox that crashed
                        (workdir / name).rmdir()
                    if (policy.run / name).exists() and not os.path.lexists(workdir / name):
                        (workdir / name).symlink_to(policy.run / name)
                        linked.append(name)
            with self._git_variables([workdir / name for name in (*linked, DELIVERED_ASIDE)]) as variables:
                yield variables
        finally:
            if "outputs" in linked:
                with _delivery_lock(workdir):
                    files.reclaim(workdir / "outputs", policy.run / "outputs")
            _remove_links(workdir)

    @contextmanager
    def _git_variables(self, ignored: list[Path]) -> Iterator[dict[str, str]]:
        """Make git ignore the links and, in a worktree, use the real repository's credentials to push."""
        if not (repository := repository_of(self._workdir)):
            yield {}
            return
        run = self._policy.run
        configs = [config_file(run / "git", ignore_list(repository.top, ignored))]
        origin = None if self._policy.real_root else origin_of(repository.common, run)
        with ExitStack() as stack:
            if origin and (secret := split_git_config(origin / "config")[1]):
                config = stack.enter_context(NamedTemporaryFile(buffering=0))
                config.write(os.fsencode(secret))
                configs.append(config.name)
            yield config_variables(repository, configs)

    def _covers_delivered_outputs(self) -> bool:
        """Under `workdir: .`, outputs/ is moved aside, or a check would read an earlier run's files."""
        is_delivered = self._workdir == self._policy.root and files.is_real_folder(self._workdir / "outputs")
        return is_delivered and not ls_files(self._workdir, paths=["outputs"])


@asynccontextmanager
async def without_links(workdir: Path) -> AsyncIterator[dict[str, str]]:
    """Keeps every run's links out of the workdir, so that a sandbox can mount on their names."""
    with ExitStack() as stack:
        await _lock_and_clear(workdir, fcntl.LOCK_SH, stack)
        yield {}


def _remove_links(workdir: Path) -> None:
    """Remove the links of any run, also those that a crash left."""
    with _delivery_lock(workdir):
        for link in (workdir / name for name in WORKDIR_ALIASES):
            if is_run_link(link):
                link.unlink(missing_ok=True)
        if (workdir / DELIVERED_ASIDE).is_dir() and not os.path.lexists(workdir / "outputs"):
            (workdir / DELIVERED_ASIDE).rename(workdir / "outputs")


def _delivery_lock(workdir: Path) -> AbstractContextManager[object]:
    """Where the workdir is a workspace's root, another run may be delivering to it."""
    return files.lock(workdir / DELIVERY_LOCK) if (workdir / ".foldrun").is_dir() else nullcontext()


async def _lock_and_clear(workdir: Path, mode: int, stack: ExitStack) -> None:
    """Lock the folder itself, so that no lock file is left in it, then remove any links that a crash left."""
    handle = os.open(workdir, os.O_RDONLY)
    stack.callback(os.close, handle)
    while True:
        try:
            fcntl.flock(handle, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            await asyncio.sleep(0.02)  # unlike a blocking wait, this can be cancelled
        else:
            return _remove_links(workdir)
