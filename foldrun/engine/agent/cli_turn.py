"""One run of a coding CLI's process: reads what it prints, passes steering on, and holds its limits."""

import shutil
import time
from pathlib import Path

from msgspec.structs import replace

from foldrun.engine.run import ActiveStep
from foldrun.journal.events import Doing, SessionBegan
from foldrun.runners.base import CliCall, Runner
from foldrun.runners.output import (
    CliReport,
    CliSignal,
    CloseStdin,
    ModelReplied,
    SessionOpened,
    ToolCalled,
    WriteStdin,
)
from foldrun.system.processes import ChildProcess, child_process
from foldrun.workspace.plan import Limits

POLL_SECONDS = 0.1
# How long the CLI may take to exit by itself once its turn is over.
LINGER_SECONDS = 5


class CliTurn:
    def __init__(self, active: ActiveStep, key: str, runner: Runner, call: CliCall, limits: Limits) -> None:
        self._active, self._key, self._runner, self._call, self._limits = active, key, runner, call, limits
        self._reader = runner.reader(call)
        self._turns = self._tool_calls = 0
        self._closed_at: float | None = None
        self.limit: str | None = None  # the soft limit that ended the turn, if one did

    async def take(self, env: dict[str, str]) -> CliReport:
        command, scratch = self._runner.command(self._call), self._call.scratch
        try:
            scratch.mkdir(parents=True, mode=0o700)  # its settings files may hold secrets
            self._call.sessions.mkdir(parents=True, exist_ok=True)
            for file, text in command.files.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text, encoding="utf-8")
            async with child_process(command.argv, self._call.cwd, env | command.env) as process:
                process.write(command.stdin)
                if not command.interactive:
                    process.close_stdin()
                await self._follow(process)
            await self._read(process, 0)
            # A CLI that lingered after its turn was over has been killed, which is no failure.
            code = 0 if self._closed_at and process.code < 0 else process.code
            report = self._reader.report(code, process.stderr, _text_of)
            return replace(report, error="it printed a line of over 32 MB") if process.overflowed else report
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    async def _follow(self, process: ChildProcess) -> None:
        while not process.is_over:
            await self._read(process, POLL_SECONDS)
            if self._closed_at is not None:
                if time.monotonic() > self._closed_at + LINGER_SECONDS:
                    return
            elif not process.is_over:
                if limit := self._limit_passed():
                    self.limit = limit
                    return
                await self._pass_steering_on(process)

    async def _read(self, process: ChildProcess, patience: float) -> None:
        for line in await process.lines(patience):
            for signal in self._reader.line(line):
                self._act_on(signal, process)

    def _act_on(self, signal: CliSignal, process: ChildProcess) -> None:
        active = self._active
        match signal:
            case ToolCalled():
                self._tool_calls += 1
                active.doing(signal.tool)
                active.log.write("", Doing(active.run.mask(f"{signal.tool} {signal.detail}".strip())))
            case ModelReplied():
                self._turns += 1
            case SessionOpened():
                active.log.write(f"{self._key}/session", SessionBegan(signal.session))
            case WriteStdin():
                process.write(signal.text)
            case CloseStdin():
                self._closed_at = time.monotonic()
                process.close_stdin()

    def _limit_passed(self) -> str | None:
        """foldrun cannot pause a CLI between its turns, so a limit stops it only after it has been passed."""
        limits = self._limits
        for name, used, most in (
            ("max-turns", self._turns, limits.max_turns),
            ("max-tool-calls", self._tool_calls, limits.max_tool_calls),
            ("wrap-up-after", self._active.age, limits.wrap_up_after),
        ):
            if most is not None and used > most:
                return f"{name}: {most:g}"
        return None

    async def _pass_steering_on(self, process: ChildProcess) -> None:
        heard = self._active.unheard() if self._runner.steers else None
        if heard and (write := self._reader.steer(heard.text)):
            await self._active.hear(f"{self._key}/heard-{heard.ids[0]}", heard)
            process.write(write.text)
            self._reader.steered()


def _text_of(file: Path) -> str | None:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else None
