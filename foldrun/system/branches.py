"""Keeps a person's branches, tags and stashes whole while an agent works in their own repository."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from foldrun.system import files
from foldrun.system.git import Repository, ask_git, git_problem

_Refs = dict[str, str]  # each ref's object, by its full name


class Branches:
    """One run's watch on one repository. An agent may add commits, and rewrite or drop those of the run."""

    def __init__(self, repository: Repository, run: Path) -> None:
        self._repository, self._common = repository, repository.common
        self._file = run / "branches" / files.short_digest(str(repository.common), 12)
        # `_kept` is what each ref must still lead to, and `_left` is how the run's last command left it.
        saved: list[_Refs] = json.loads(self._file.read_bytes()) if self._file.exists() else [{}, {}]
        self._kept, self._left = saved
        self._users, self._head, self._stashes = 0, b"", list[str]()

    @contextmanager
    def watched(self, notes: list[str]) -> Iterator[None]:
        if not self._users:
            self._take_stock()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            notes += self._restore()

    def _take_stock(self) -> None:
        now, kept = self._refs(), self._kept
        theirs = {ref: tip for ref, tip in now.items() if self._left.get(ref) != tip}
        self._kept = {ref: kept[ref] for ref in now if ref in kept} | theirs
        self._head = (self._repository.own / "HEAD").read_bytes()
        self._stashes = self._stash_list() if "refs/stash" in self._kept else []
        if self._kept.get("refs/stash") in (commits := [entry.split()[0] for entry in self._stashes]):
            del self._stashes[: commits.index(self._kept["refs/stash"])]  # the newer ones are the run's
        if theirs:
            # A sandbox can hold a few packs read-only, but not thousands of loose objects.
            git_problem(self._common, "repack", "-d", "-l", "-n", "-q", "--no-write-bitmap-index")

    def _restore(self) -> Iterator[str]:
        if not (head := self._repository.own / "HEAD").exists():
            head.write_bytes(self._head)
        (self._common / "refs").mkdir(exist_ok=True)
        now, undone = self._refs(), []
        for ref, tip in self._kept.items():
            if ref != "refs/stash" and not self._has_grown(ref, tip, now.get(ref)):
                problem = git_problem(self._common, "update-ref", "--no-deref", ref, tip)
                change = f"moved to {now[ref][:12]}" if ref in now else "deleted"
                undone.append(f"{ref} was {change}, and {_outcome(tip, problem)}")
        present = {entry.split()[0] for entry in self._stash_list()} if self._stashes else set()
        for commit, _, title in (entry.partition(" ") for entry in reversed(self._stashes)):
            if commit not in present:
                store = ("update-ref", "--create-reflog", "-m", title or "stash", "refs/stash", commit)
                undone.append(
                    f"a stash was dropped, and {_outcome(commit, git_problem(self._common, *store))}"
                )
                self._kept["refs/stash"] = commit
        if undone or now != self._left:
            self._left = self._refs() if undone else now
            files.write_text(self._file, json.dumps([self._kept, self._left]))
        yield from undone

    def _has_grown(self, ref: str, old: str, new: str | None) -> bool:
        if new is None or new == old or ref.startswith("refs/tags/"):
            return new == old
        return not git_problem(self._common, "merge-base", "--is-ancestor", old, new)

    def _refs(self) -> _Refs:
        kinds = ("refs/heads", "refs/tags", "refs/notes", "refs/stash")
        rows = ask_git(self._common, "for-each-ref", "--format=%(refname) %(objectname)", *kinds)
        # Other runs rewrite their own branches meanwhile.
        pairs = (row.rpartition(" ")[::2] for row in rows.split("\n")[:-1])
        return {ref: tip for ref, tip in pairs if not ref.startswith("refs/heads/foldrun/")}

    def _stash_list(self) -> list[str]:
        listed = ask_git(
            self._common, "log", "-g", "--no-show-signature", "--format=%H %gs", "refs/stash", "--"
        )
        return listed.split("\n")[:-1]


def _outcome(commit: str, problem: str) -> str:
    if problem:
        return f"cannot be put back at {commit}: {problem}"
    return "was put back: only the run's own commits may be rewritten or dropped"
