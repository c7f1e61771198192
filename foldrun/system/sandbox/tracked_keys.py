"""Keeps git from taking a committed key file that the sandbox hides for a changed one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from foldrun.system.files import short_digest
from foldrun.system.git import Repository, git
from foldrun.system.sandbox.rules import SandboxRules

if sys.platform != "win32":
    import fcntl


@contextmanager
def passed_over_by_git(rules: SandboxRules) -> Iterator[None]:
    """Marks the files `skip-worktree`. The last command to end, in any run, takes the marks off again.

    A ledger lists them meanwhile, so that the next command does that after a crash.
    """
    repository, names = rules.repository, rules.tracked_keys
    ledger = rules.policy.run.parents[1] / "skipped" / short_digest(str(repository and repository.top), 12)
    if not (repository and (names or ledger.exists())):
        yield
        return
    ledger.parent.mkdir(parents=True, exist_ok=True)
    with ledger.open("a+b", buffering=0) as listed:
        fcntl.flock(listed, fcntl.LOCK_SH)
        if unmarked := _with_tag(repository, names, "H"):  # a mark that the person has set is theirs
            listed.write(os.fsencode("\0".join([*unmarked, ""])))
            git(repository.top, "update-index", "--skip-worktree", "--", *unmarked)
        try:
            yield
        finally:
            with suppress(BlockingIOError):
                fcntl.flock(listed, fcntl.LOCK_EX | fcntl.LOCK_NB)
                listed.seek(0)
                marked = _with_tag(repository, os.fsdecode(listed.read()).split("\0")[:-1], "S")
                unmark = ("update-index", "--no-skip-worktree", "--", *marked)
                if not (marked and git(repository.top, *unmark).returncode):
                    listed.truncate(0)


def _with_tag(repository: Repository, names: list[str], tag: str) -> list[str]:
    listed = (
        git(repository.top, "--literal-pathspecs", "ls-files", "-tz", "--", *names).stdout if names else ""
    )
    return [entry[2:] for entry in listed.split("\0") if entry.startswith(tag)]
