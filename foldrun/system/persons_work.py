"""What is done round a model's command or a coding CLI's turn, so that it loses nothing of a person's."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from foldrun.system.branches import Branches
from foldrun.system.git import repository_of
from foldrun.system.paths import DELIVERED_ASIDE, Access, PathPolicy, real
from foldrun.system.run_folder import RunFolder
from foldrun.system.spare_copies import SpareCopies


@asynccontextmanager
async def keeping_persons_work(
    run: RunFolder, policy: PathPolicy, agent: str, restored: list[str]
) -> AsyncIterator[None]:
    """`restored` is given a sentence for each branch, tag or stash that had to be put back."""

    def report(copies: SpareCopies) -> None:
        if kept := copies.keep_replaced():
            run.warn(f"{agent} changed or deleted {kept}")

    # A test run's copy, a worktree and outputs/ are all in the run's folder.
    writable = [path for path, access in policy.rules if access is Access.WRITE and real(path) == path]
    theirs = [path for path in dict.fromkeys(writable) if not path.is_relative_to(run.path)]
    with ExitStack() as stack:
        stack.callback(lambda: [run.warn(f"after {agent}'s command, {note}") for note in restored])
        for top in theirs:
            apart = [policy.root / DELIVERED_ASIDE, *(path for path, _ in policy.rules)]
            but = [path for path in apart if top in path.parents and path != policy.root]
            copies = SpareCopies(top, run, is_workdir=top == policy.workdir, but=but)
            await asyncio.to_thread(copies.take)
            stack.callback(report, copies)
        repository = repository_of(policy.workdir) if policy.workdir and policy.workdir in theirs else None
        if repository and shutil.which("git"):
            if repository.common not in run.branches:
                run.branches[repository.common] = Branches(repository, run.path)
            stack.enter_context(run.branches[repository.common].watched(restored))
        yield
