"""What git ignores, judged one folder entry at a time."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.workspace.text import read_text

_ANY_NAME = "\x01"  # only a rule that ignores every name ignores this one


class Rule(Struct, frozen=True):
    pattern: re.Pattern[str]
    ignores: bool
    by_path: bool  # it has a slash in it, so it is not about a bare name


class IgnoreFile:
    def __init__(self, folder: str, rules: Sequence[Rule]) -> None:
        self._folder, self._rules = folder, rules
        self._prefix = len(os.path.join(folder, ""))
        # Most entries match no rule, which one pattern finds out far sooner than hundreds.
        self._any_name = _union(rule for rule in rules if not rule.by_path)
        self._any_path = _union(rule for rule in rules if rule.by_path)

    def verdict(self, path: str, name: str) -> bool | None:
        """Whether the entry is ignored, or None if no rule speaks of it. A folder ends with a slash."""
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


def ignore_files(folder: str, names: Sequence[str] = (".git/info/exclude", ".gitignore")) -> list[IgnoreFile]:
    """Those of one folder, weakest first."""
    found = []
    for name in names:
        if os.path.isfile(file := os.path.join(folder, name)) and not os.path.islink(file):
            with suppress(UserError):
                found.append(IgnoreFile(folder, _rules(read_text(Path(file)))))
    return found


def ignore_files_above(start: Path, tops: Iterable[Path | None]) -> list[IgnoreFile]:
    """From the top of the repository or, outside one, from the outermost of `tops`."""
    chain: list[Path] = []
    for folder in (start, *start.parents):
        if folder.name == ".foldrun":
            break
        chain.append(folder)
        if os.path.lexists(folder / ".git"):
            tops = [folder]
            break
    depth = max((chain.index(top) for top in tops if top and top in chain), default=0)
    return [file for folder in reversed(chain[1 : depth + 1]) for file in ignore_files(str(folder))]


def is_ignored(files: Sequence[IgnoreFile], path: str, name: str) -> bool:
    for file in reversed(files):
        if (verdict := file.verdict(path, name)) is not None:
            return verdict
    return False


def _rules(text: str) -> list[Rule]:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    rules = []
    for line in text.split("\n"):
        with suppress(ValueError, re.error):  # git passes over a line that it cannot parse, too
            pattern, ignores = GitIgnoreSpecPattern.pattern_to_regex(line)
            if pattern is not None and ignores is not None:
                # A rule about a folder says nothing of its entries: the walk decides whether to go in.
                pattern = pattern.replace("(?P<ps_d>/)", "/$")
                rules.append(Rule(re.compile(pattern), ignores, "/" in line.rstrip("/ ")))
    return rules


def _union(rules: Iterable[Rule]) -> re.Pattern[str]:
    patterns = []
    for rule in rules:
        pattern = re.sub(r"\(\?P<\w+>", "(?:", rule.pattern.pattern)
        pattern = pattern if rule.by_path else pattern.replace("^(?:.+/)?", "^", 1)
        patterns.append(pattern[1:] if pattern.startswith("^") else f".*?{pattern}")
    return re.compile("|".join(patterns) or "(?!)")
