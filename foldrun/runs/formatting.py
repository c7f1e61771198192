"""Times, tokens and money, written the same way in every view."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from foldrun.journal.records import Pause, RunSummary, Savings, StepRecord, Tokens


class Timed(Protocol):
    status: Any
    started_at: Any
    ended_at: float | None


class Spend(Struct):
    """A running sum of tokens and dollars, which remembers whether any part had no price."""

    input: int = 0
    output: int = 0
    dollars: float = 0.0
    unpriced: int = 0

    @classmethod
    def of(cls, record: StepRecord | RunSummary) -> "Spend":
        used, cost = record.tokens, record.cost_usd
        return cls(used.input, used.output, cost or 0.0, int(cost is None))

    def add(self, other: "Spend", sign: int = 1) -> None:
        self.input += sign * other.input
        self.output += sign * other.output
        self.dollars += sign * other.dollars
        self.unpriced += sign * other.unpriced

    @property
    def cost(self) -> float | None:
        return None if self.unpriced else self.dollars

    def facts(self) -> list[str]:
        """Tokens and cost, or nothing for work that called no model."""
        total = self.input + self.output
        if not (total or self.dollars):
            return []
        return [f"{short_count(total)} tokens", cost_phrase(self.cost)]


def counts_phrase(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_count(count: int) -> str:
    if count < 1000:
        return str(count)
    return f"{count / 1e3:.1f}k" if count < 999_950 else f"{count / 1e6:.1f}M"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    if cost == 0:
        return "$0"
    if cost < 0.0001:
        return "<$0.0001"
    return f"${cost:.4f}" if cost < 1 else f"${cost:,.2f}"


def cost_phrase(cost: float | None) -> str:
    return "cost unknown" if cost is None else dollars(cost)


def savings_phrase(saved: Savings) -> str:
    """Empty if nothing was saved."""
    steps = f" of {plural(saved.reused_steps, 'step')}" if saved.reused_steps else ""
    reuse = "an unknown amount" if saved.reuse is None else dollars(saved.reuse)
    parts = [f"{reuse} by reuse{steps}"] if steps or saved.reuse != 0 else []
    others = {"the provider's cache": saved.cache, "batches": saved.batch}
    return ", ".join(parts + [f"{dollars(amount)} by {how}" for how, amount in others.items() if amount > 0])


def token_phrase(tokens: Tokens) -> str:
    cached = f" ({tokens.cached:,} cached)" if tokens.cached else ""
    return f"{plural(tokens.input, 'token')} in{cached}, {tokens.output:,} out"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h"
    return f"{hour}h{minute:02}m" if hour else f"{minute}m{second:02}s"


def took(record: Timed) -> str:
    """How long it has been at work, which leaves out the run's pauses; empty when that is not known."""
    ended_at = time.time() if record.status == "running" else record.ended_at
    if not (record.started_at and ended_at):
        return ""
    return duration(working_time(record.started_at, ended_at, getattr(record, "pauses", ())))


def working_time(start: float, end: float, pauses: Sequence[Pause]) -> float:
    return end - start - sum(max(min(end, p.ended_at) - max(start, p.started_at), 0) for p in pauses)


def pauses_phrase(pauses: Sequence[Pause]) -> str:
    """Such as "2h05m waiting, 10m00s failed"."""
    seconds: dict[str, float] = defaultdict(float)
    for pause in pauses:
        seconds["waiting" if pause.status == "parked" else pause.status] += pause.ended_at - pause.started_at
    return ", ".join(f"{duration(total)} {status}" for status, total in seconds.items())


def local_time(at: float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return time.strftime(pattern, time.localtime(at))
