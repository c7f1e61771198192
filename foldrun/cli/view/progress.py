"""Follows a run's progress events. It keeps only unfinished work, so memory does not grow with a fan-out."""

import math
import re
import time
from collections.abc import Callable
from typing import assert_never

from msgspec import Struct, field

from foldrun.cli.view import Screen, one_line, spaced
from foldrun.journal import records
from foldrun.journal.keys import StepKey
from foldrun.runs.formatting import Spend, duration, plural, took

_FAILURES_SHOWN = 5
_REPORT_SECONDS = 10.0
_NO_SPEND = Spend()
_NUMBER = re.compile(r"\d[\d.,]*")
_WORDINGS_PER_FAN_OUT = 5


class RunningStep(Struct):
    began_at: float
    model: str = ""
    attempts: int = 0
    activity: str = ""
    spend: Spend = field(default_factory=Spend)


class FanOutProgress(Struct):
    total: int
    done: int  # failures included
    done_before: int
    began_at: float
    reported_at: float
    failed: int = 0
    failures_seen: int = 0  # also counts the items that an `on-fail` agent then completed
    spend: Spend = field(default_factory=Spend)

    def count(self) -> str:
        return f"{self.done:,}/{self.total:,}"

    def failures(self) -> str:
        return f"{self.failed:,} failed" if self.failed else ""

    def pace(self, now: float) -> list[str]:
        """The rate and the time left, once an item has ended and half a second has passed."""
        done, elapsed = self.done - self.done_before, now - self.began_at
        if not done or elapsed < 0.5:
            return []
        rate = done / elapsed
        speed = f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min"
        return [speed, f"{duration((self.total - self.done) / rate)} left"]


class DownloadProgress(Struct):
    latest: records.Download
    reported_at: float

    def amount(self) -> str:
        total = f"/{self.latest.total / 1e6:,.0f}" if self.latest.total else ""
        return f"{self.latest.done / 1e6:,.0f}{total} MB"


class _RepeatedNotice(Struct):
    latest: records.Notice
    shown_at: float
    unshown: int = 0


class ProgressTracker:
    """Takes a run's events, and calls `print_line` with each line that stays on the screen.

    `narrate` is for output that cannot be redrawn: it adds lines for starts, and for progress at intervals.
    """

    def __init__(
        self,
        screen: Screen,
        print_line: Callable[[str], None],
        *,
        narrate: bool,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.clock = clock
        self.began_at = clock()
        self.steps: dict[str, RunningStep] = {}
        self.fan_outs: dict[str, FanOutProgress] = {}
        self.downloads: dict[str, DownloadProgress] = {}
        self.batches: dict[str, records.BatchChanged] = {}  # those being waited for, by label
        self.spend = Spend()
        self.steps_done = 0
        self.screen = screen
        self._print_line = print_line
        self._narrate = narrate
        self._resumed = False
        self._counted: dict[str, Spend] = {}  # what each unfinished step has added to the totals
        self._flow_spend: dict[str, Spend] = {}  # of each unfinished nested flow, with its steps
        self._notices: dict[str, dict[str, _RepeatedNotice]] = {}  # by step, then by wording

    def __call__(self, event: records.Progress) -> None:
        match event:
            case records.StepChanged():
                self._step_changed(event)
            case records.Activity():
                if running := self.steps.get(event.key):
                    running.activity = event.text
            case records.Notice():
                self._notice(event)
            case records.Download():
                self._download(event)
            case records.BatchChanged():
                self._batch_changed(event)
            case records.FanOutBegan():
                self._fan_out_began(event)
            case records.FanOutEnded():
                self._fan_out_ended(event)
            case records.RunBegan():
                self._run_began(event)
            case _:
                assert_never(event)

    def close(self) -> None:
        """Print the notices that were held back, and how far each unfinished fan-out had come."""
        for key in list(self._notices):
            self._flush_notices(key)
        for key, fan_out in self.fan_outs.items():
            self._line("interrupted", key, [f"{fan_out.count()} done", fan_out.failures()])

    def _line(self, status: str, key: str, facts: list[str], reason: str | None = None) -> None:
        screen = self.screen
        title = f"{screen.mark(status)} {screen.bold(one_line(key))}"
        why = screen.tint(one_line(reason or "", 300), status)
        self._print_line(spaced(title, screen.dim(screen.facts(facts)), why))

    def _run_began(self, event: records.RunBegan) -> None:
        self._resumed = event.resumed
        self.batches.clear()
        provider = f"provider: {one_line(event.provider, 300)}" if event.provider else ""
        run = f"{'resuming run' if event.resumed else 'run'} {one_line(event.id)}"
        facts = self.screen.dim(self.screen.facts([run, provider]))
        self._print_line(f"{self.screen.bold(one_line(event.flow))}  {facts}")

    def _step_changed(self, event: records.StepChanged) -> None:
        step = event.step
        if step.status == "pending":
            return
        fan_out = self.fan_outs.get(event.fan_out or "")
        # Total a nested flow's cost only if it began after this start or resume. For an older one the total
        # would be too low, since its finished steps send no events.
        if not fan_out and step.agent.startswith("flow:") and (step.started_at or 0) >= self.began_at:
            self._flow_spend.setdefault(step.key, Spend())
        if step.cost_usd != 0 or step.tokens.input or step.tokens.output or step.key in self._counted:
            self._count(event, fan_out)
        if self._resumed and step.status != "running" and 0 < (step.ended_at or 0) < self.began_at:
            return
        if fan_out is not None:
            has_ended = step.status in ("completed", "failed") or (step.status == "skipped" and step.attempts)
            if event.instance and has_ended:
                self._item_ended(step, event.fan_out or "", fan_out)
        else:
            show = self._step_running if step.status == "running" else self._step_ended
            show(step, self._flow_spend.get(step.key) or Spend.of(step))

    def _count(self, event: records.StepChanged, fan_out: FanOutProgress | None) -> None:
        """Add what a step has spent since its last event. Each event gives the step's total so far."""
        step, spend = event.step, Spend.of(event.step)
        before = self._counted.pop(step.key, _NO_SPEND)
        if step.status in ("running", "waiting") and spend != _NO_SPEND:
            self._counted[step.key] = spend
        if spend != before:
            totals = [self.spend, fan_out.spend] if fan_out else [self.spend]
            key = StepKey(event.fan_out or step.key)
            while key and self._flow_spend:
                totals += [self._flow_spend[key]] if key in self._flow_spend else []
                key = key.caller
            for total in totals:
                total.add(before, -1)
                total.add(spend)

    def _step_running(self, step: records.StepRecord, spend: Spend) -> None:
        running = self.steps.get(step.key)
        if running is None:
            running = self.steps[step.key] = RunningStep(self.clock())
            if self._narrate:
                self._line("running", step.key, ["started", one_line(step.model or "")])
        running.model, running.attempts, running.spend = step.model or "", step.attempts, spend

    def _step_ended(self, step: records.StepRecord, spend: Spend) -> None:
        self.steps.pop(step.key, None)
        self._flow_spend.pop(step.key, None)
        self._flush_notices(step.key)
        self.steps_done += step.status == "completed"
        facts: list[str] = ["reused" if step.reused else step.status]
        if step.status in ("completed", "failed") and not step.reused:
            attempts = f"{step.attempts} attempts" if step.attempts > 1 else ""
            facts += [took(step), attempts, one_line(step.model or ""), *spend.facts()]
        if step.status == "failed":
            self._line(step.status, step.key, facts, step.error)
        else:
            self._line(step.status, step.key, [*facts, one_line(step.note or "")])

    def _fan_out_began(self, event: records.FanOutBegan) -> None:
        now = self.clock()
        self.fan_outs[event.key] = FanOutProgress(event.total, event.done, event.done, now, now)
        if self._narrate and event.done < event.total:
            self._line("running", event.key, ["started", f"{event.done:,}/{event.total:,} done"])

    def _item_ended(self, step: records.StepRecord, key: str, fan_out: FanOutProgress) -> None:
        failed = step.status == "failed"
        if not StepKey(step.key).taken_over:
            fan_out.done += 1
            fan_out.failed += failed
        elif not failed:  # an `on-fail` agent completed an item that was counted as failed
            fan_out.failed = max(fan_out.failed - 1, 0)
        if failed:
            fan_out.failures_seen += 1
            if fan_out.failures_seen <= _FAILURES_SHOWN:
                self._line("failed", step.key, ["failed"], step.error)
            elif fan_out.failures_seen == _FAILURES_SHOWN + 1:
                self._line("warning", key, ["further failures are only counted here"])
        if self._narrate and (now := self.clock()) - fan_out.reported_at >= _REPORT_SECONDS:
            fan_out.reported_at = now
            facts = [f"{fan_out.count()} done", fan_out.failures(), *fan_out.pace(now)]
            self._line("running", key, facts + fan_out.spend.facts())

    def _fan_out_ended(self, event: records.FanOutEnded) -> None:
        fan_out = self.fan_outs.pop(event.key, None)
        if fan_out is None or fan_out.done_before == fan_out.total > 0:
            return
        self._flush_notices(event.key)
        left = fan_out.total - event.completed - event.failed - event.skipped
        # If an item fails its check and so starts another loop round, the event counts it as completed, but
        # this view has counted it as failed. Once all items have ended, the higher count is shown, so that
        # the summary includes those failures.
        fan_out.failed = event.failed if left else max(event.failed, fan_out.failed)
        completed = fan_out.total - left - fan_out.failed - event.skipped
        if event.is_batched:
            status = "waiting"
        elif event.is_failure:
            status = "failed"
        else:
            status = "warning" if left or fan_out.failed else "completed"
        self.steps_done += status == "completed"
        facts = [
            f"{completed:,}/{fan_out.total:,} completed",
            fan_out.failures(),
            f"{event.skipped:,} skipped" if event.skipped else "",
            f"{left:,} {'waiting' if event.is_batched else 'unfinished'}" if left > 0 else "",
            duration(self.clock() - fan_out.began_at),
        ]
        self._line(status, event.key, facts + fan_out.spend.facts())

    def _batch_changed(self, event: records.BatchChanged) -> None:
        label, count = f"{event.agent}: batch {event.id[:6]}", f"{event.done:,}/{event.total:,}"
        if event.stage == "sent":
            self._line("waiting", label, [f"sent {plural(event.total, 'call')}"])
        elif event.stage == "ended":
            self._line("completed" if event.done == event.total else "warning", label, [f"{count} answered"])
        else:
            before, self.batches[label] = self.batches.get(label), event
            if self._narrate and (before is None or before.done != event.done):
                self._line("waiting", label, [f"{count} done", duration(self.clock() - event.sent_at)])

    def _download(self, event: records.Download) -> None:
        now = self.clock()
        download = self.downloads.get(event.label)
        if 0 < event.total <= event.done:
            if self.downloads.pop(event.label, None):
                self._line("completed", event.label, [f"downloaded {event.total / 1e6:,.0f} MB"])
            return
        if download is None:
            download = self.downloads[event.label] = DownloadProgress(event, now - 2 * _REPORT_SECONDS)
        download.latest = event
        if self._narrate and now - download.reported_at >= _REPORT_SECONDS:
            download.reported_at = now
            self._line("running", event.label, ["downloading", download.amount()])

    def _notice(self, notice: records.Notice) -> None:
        """Show a notice at once. Repeats that differ only in numbers are counted and shown at intervals."""
        key, now = StepKey(notice.key or ""), self.clock()
        seen = self._notices.setdefault(key.fan_out or key, {})
        wording = _NUMBER.sub("", notice.text[:200])
        if key.fan_out and wording not in seen and len(seen) >= _WORDINGS_PER_FAN_OUT:
            # Each item could word its notice differently and flood the screen, so past the limit all new
            # wordings are treated as one repeated notice.
            wording = ""
        repeated = seen.setdefault(wording, _RepeatedNotice(notice, -math.inf))
        repeated.latest = notice
        repeated.unshown += 1
        if now - repeated.shown_at >= _REPORT_SECONDS:
            repeated.shown_at = now
            self._show_notice(repeated)

    def _flush_notices(self, key: str) -> None:
        for repeated in self._notices.pop(key, {}).values():
            if repeated.unshown:
                self._show_notice(repeated)

    def _show_notice(self, repeated: _RepeatedNotice) -> None:
        notice, others, repeated.unshown = repeated.latest, repeated.unshown - 1, 0
        about = f"{one_line(notice.key)}: " if notice.key else ""
        about = "" if notice.text.startswith(about) else about
        more = f" (and {others:,} more)" if others else ""
        self._print_line(f"{self.screen.mark('warning')} {about}{one_line(notice.text, 500)}{more}")
