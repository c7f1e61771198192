"""Lists the files that an agent may read and that git does not ignore, in a stable order."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.encoding import as_text, guess
from foldrun.system.credentials import may_be_key
from foldrun.system.git import ls_files, repository_of
from foldrun.system.paths import PathPolicy, real

_ANY_NAME = "\x01"  # no file has this name, so a rule that matches it matches every name


def files_in(
    starts: Sequence[Path], policy: PathPolicy, ignored: list[str] | None = None
) -> Iterator[tuple[str, str]]:
    """Each file's full path, and its path from the start that it is under. Starts may overlap.

    The files and folders that an ignore rule hides are added to `ignored`.
    """
    never_ignored = {str(place) for place in (*policy.document_folders, policy.root / "outputs")}
    # Asking the policy about every file is slow. An ordinary file has its folder's access unless a rule names
    # it, so the names in rules are collected here.
    ruled = {rule.path.name.casefold() for rule in policy.rules}
    for start in dict.fromkeys(starts):
        if not policy.access(real(start)):
            continue
        if os.path.isfile(start):
            yield str(start), start.name
            continue
        above = _ignore_files_above(start, (policy.root, policy.workdir, policy.library))
        pending = [(str(start), "", [file.sparing(str(start)) for file in above])]
        tracked = _tracked_but_ignored(start, policy)
        while pending:
            folder, prefix, ignores = pending.pop()
            entries = _entries(folder)
            if any(entry.name in (".git", ".gitignore") for entry in entries):
                ignores = [*ignores, *_ignore_files(folder)]
            # An ignore rule that covers a whole folder, such as `*`, is dropped if the agent asked for that
            # folder. At the top of the workspace or workdir it is kept, since there it is followed by `!`
            # exceptions.
            if folder in never_ignored or (not prefix and start not in (policy.root, policy.workdir)):
                ignores = [file.sparing(folder) for file in ignores]
            below: list[tuple[str, str, list[IgnoreFile]]] = []
            for entry in entries:
                name, path = entry.name, entry.path
                slash = "/" if entry.is_dir(follow_symlinks=False) else ""
                if ignores and path not in never_ignored and _is_ignored(ignores, path + slash, name + slash):
                    if ignored is not None and path not in tracked:
                        ignored.append(path)
                    continue
                special = name[0] == "." or name.casefold() in ruled or entry.is_symlink() or may_be_key(name)
                if special and (name == ".git" or not policy.access(real(Path(path)))):
                    continue
                if slash:
                    below.append((path, f"{prefix}{name}/", ignores))
                elif os.path.isfile(path) if special else entry.is_file():
                    tracked.pop(path, None)
                    yield path, prefix + name
            pending += reversed(below)
        yield from tracked.items()


def _tracked_but_ignored(start: Path, policy: PathPolicy) -> dict[str, str]:
    """Git's ignore rules do not hold for a file that it tracks."""
    repository = repository_of(policy.workdir or policy.root)
    if not (repository and start.is_relative_to(repository.top) and repository_of(start) == repository):
        return {}
    names = ls_files(start, "--cached", "--ignored", "--exclude-standard")
    paths = {start / name: name for name in names}
    return {str(path): name for path, name in paths.items() if path.is_file() and policy.access(real(path))}


def name_of(file: str, policy: PathPolicy) -> str:
    """The shortest path that Read takes back to this file."""
    path = Path(file)
    if policy.workdir and path.is_relative_to(policy.workdir):
        inside = path.relative_to(policy.workdir)
        if inside.parts[0].casefold() not in (*policy.aliases, "~"):
            return inside.as_posix()
    return policy.shown(path)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=attrgetter("name"))
    except OSError:
        return []


class IgnoreRule(Struct, frozen=True):
    pattern: re.Pattern[str]
    ignores: bool
    by_path: bool  # the rule has a slash, so it matches a path and not a bare name


class IgnoreFile:
    def __init__(self, folder: str, rules: Sequence[IgnoreRule]) -> None:
        self._folder, self._rules = folder, rules
        self._prefix = len(os.path.join(folder, ""))
        # Most entries match no rule. One combined regex finds that out much faster than pathspec's own
        # matcher, which tries each rule in turn.
        self._any_name = _union(rule for rule in rules if not rule.by_path)
        self._any_path = _union(rule for rule in rules if rule.by_path)

    def verdict(self, path: str, name: str) -> bool | None:
        """Whether the entry is ignored, or None if no rule matches it. A folder ends with a slash."""
        path = self._relative(path)
        if self._any_name.match(name) or self._any_path.match(path):
            for rule in reversed(self._rules):
                if rule.pattern.search(path if rule.by_path else name):
                    return rule.ignores
        return None

    def sparing(self, folder: str) -> "IgnoreFile":
        """Without the rules that would ignore all of `folder`."""
        entry = self._relative(os.path.join(folder, _ANY_NAME))
        kept = [
            rule
            for rule in self._rules
            if not (rule.ignores and rule.pattern.search(entry if rule.by_path else _ANY_NAME))
        ]
        return self if len(kept) == len(self._rules) else IgnoreFile(self._folder, kept)

    def _relative(self, path: str) -> str:
        return path[self._prefix :].replace(os.sep, "/")


def _ignore_files(folder: str) -> list[IgnoreFile]:
    """The ignore files of one folder, weakest first."""
    found = []
    for name in (".git/info/exclude", ".gitignore"):
        if os.path.isfile(file := os.path.join(folder, name)) and not os.path.islink(file):
            with suppress(UserError, OSError):
                data = Path(file).read_bytes()
                found.append(IgnoreFile(folder, _rules(as_text(data, guess(data).likeliest))))
    return found


def _ignore_files_above(start: Path, tops: Iterable[Path | None]) -> list[IgnoreFile]:
    """The ignore files from the top of the repository down or, outside one, from the outermost of `tops`."""
    chain: list[Path] = []
    for folder in (start, *start.parents):
        if folder.name == ".foldrun":
            break
        chain.append(folder)
        if os.path.lexists(folder / ".git"):
            tops = [folder]
            break
    depth = max((chain.index(top) for top in tops if top and top in chain), default=0)
    return [file for folder in reversed(chain[1 : depth + 1]) for file in _ignore_files(str(folder))]


def _is_ignored(files: Sequence[IgnoreFile], path: str, name: str) -> bool:
    for file in reversed(files):
        if (verdict := file.verdict(path, name)) is not None:
            return verdict
    return False


def _rules(text: str) -> list[IgnoreRule]:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    rules = []
    for line in text.split("\n"):
        with suppress(ValueError, re.error):  # git passes over a line that it cannot parse, too
            pattern, ignores = GitIgnoreSpecPattern.pattern_to_regex(line)
            if pattern is not None and ignores is not None:
                # The pattern is made to match the folder itself and not what is in it, since the walk already
                # skips an ignored folder.
                pattern = pattern.replace("(?P<ps_d>/)", "/$")
                rules.append(IgnoreRule(re.compile(pattern), ignores, "/" in line.rstrip("/ ")))
    return rules


def _union(rules: Iterable[IgnoreRule]) -> re.Pattern[str]:
    """One pattern that matches wherever any of the rules does."""
    patterns = []
    for rule in rules:
        pattern = re.sub(r"\(\?P<\w+>", "(?:", rule.pattern.pattern)
        pattern = pattern if rule.by_path else pattern.replace("^(?:.+/)?", "^", 1)
        patterns.append(pattern[1:] if pattern.startswith("^") else f".*?{pattern}")
    return re.compile("|".join(patterns) or "(?!)")
