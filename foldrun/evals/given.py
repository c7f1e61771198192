"""Answers for models and people from a case's `given:` list."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from foldrun.evals.coverage import KeyLevel, key_levels
from foldrun.journal.events import Decision
from foldrun.journal.records import FanOutBegan, Progress, StepChanged, Waiting
from foldrun.workspace.keys import Setting
from foldrun.workspace.names import fold
from foldrun.workspace.plan import Flow
from foldrun.workspace.resolving import eval_names


class GivenReplies:
    """Hands out a name's replies in order.

    Steps that run at once get theirs round-robin, by their position in the group and then by item, so the
    order in which they happen to ask makes no difference.
    """

    def __init__(self, entries: Iterable[Setting], flow: Flow) -> None:
        self._flow = flow
        self._agents = set(map(fold, eval_names.agent_names(flow)))
        self._given: dict[str, list[str]] = defaultdict(list)
        for given in entries:
            self._given[fold(given.key)].append(given.value)
        self.asked: set[str] = set()
        self._skipped: set[str] = set()
        self._item_counts: dict[str, int] = {}
        # Replies are counted by scope: either a name, or one of several steps or items that ask for that
        # name's replies in parallel.
        self._next: Counter[Hashable] = Counter()  # for each scope, the first reply not yet handed out
        self._round_starts: dict[Hashable, int] = {}  # the first index of each group's round

    def watch(self, progress: Progress) -> None:
        if isinstance(progress, FanOutBegan):
            self._item_counts[progress.key] = progress.total
        elif isinstance(progress, StepChanged) and progress.step.status == "skipped":
            self._skipped.add(progress.step.key)

    def reply(self, agent: str, step_key: str) -> str | None:
        # The judge of `expect:` belongs to no step of the flow. It never gets a given reply, or the case
        # would be supplying its own verdict.
        if not any(key_levels(self._flow, step_key)):
            return None
        self.asked.add(agent)
        return self._take(agent, step_key)

    def decide(self, waiting: Waiting) -> Decision:
        if waiting.kind == "wait":
            return Decision(verdict="elapsed")
        name = eval_names.DECISIONS.get(waiting.kind, "gate")
        text = None if name in self._agents else self._take(name, waiting.step)
        if name != "gate":
            return Decision(verdict="answered", words=text or "")
        verdict, note = eval_names.verdict_of(text or "approve")
        return Decision(verdict="rejected" if verdict == "rejected" else "approved", words=note)

    def place(self, name: str, step_key: str) -> int:
        """Which of the name's replies the step takes now."""
        return self._index(name, list(key_levels(self._flow, step_key)), name)

    def _take(self, name: str, step_key: str) -> str | None:
        replies = self._given.get(fold(name), [])
        if len(replies) < 2:
            return next(iter(replies), None)
        return replies[min(self.place(name, step_key), len(replies) - 1)]

    def _index(self, name: str, path: list[KeyLevel], scope: Hashable) -> int:
        """Each of those that ask at once counts its own turns in the same way, so fan-outs may nest."""
        index = self._next[scope]
        for depth, level in enumerate(path):
            position, askers = self._position(name, level)
            if askers > 1:
                round_key = (scope, level.caller, level.group.number, level.part.round, level.part.level)
                turn = self._index(name, path[depth + 1 :], (round_key, level.step.id, level.part.item))
                index = self._round_starts.setdefault(round_key, index) + turn * askers + position
                break
        self._next[scope] = max(self._next[scope], index + 1)
        return index

    def _position(self, name: str, level: KeyLevel) -> tuple[int, int]:
        """Its position among the steps that may ask at once, and their number. Items follow plain steps."""
        is_gate = name in eval_names.DECISIONS.values()  # a gate is asked once, even on a fan-out
        plain = [
            step.id
            for step in level.group.steps
            if (not step.each or (is_gate and not level.part.item))
            and level.key_of(step) not in self._skipped
            and name in eval_names.given_names_of(step)
        ]
        if level.part.item:
            key = level.key_of(level.step)
            if level.part.level:  # in a fold, only the partial calls of this level ask in parallel
                return level.part.item - 1, self._item_counts.get(key.in_level(level.part.level), 1)
            total = self._item_counts.get(key, level.part.item)
            return len(plain) + level.part.item - 1, len(plain) + total
        fanned = any(step.each and name in eval_names.given_names_of(step) for step in level.group.steps)
        position = plain.index(level.step.id) if level.step.id in plain else 0
        return position, max(len(plain), 2 if fanned and not is_gate else 1)
