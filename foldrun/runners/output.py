"""Reads what a coding CLI prints: signals while it works, and a report once it has ended."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from foldrun.messages import Json, Usage

DETAIL_ARGUMENTS = ("command", "pattern", "query", "url", "path", "filePath", "file_path")
LONGEST_ERROR = 2000  # characters, from the end of the output


class ToolCalled(Struct, frozen=True):
    tool: str
    detail: str = ""


class ModelReplied(Struct, frozen=True):
    """The CLI's model has finished a reply that calls tools. `max-turns` counts these."""


class SessionOpened(Struct, frozen=True):
    session: str  # from now on the CLI can be resumed by this id


class WriteStdin(Struct, frozen=True):
    text: str


class CloseStdin(Struct, frozen=True):
    """The call is over. The engine closes the CLI's stdin, and ends the process if it lingers."""


CliSignal: TypeAlias = ToolCalled | ModelReplied | SessionOpened | WriteStdin | CloseStdin
Signals: TypeAlias = Sequence[CliSignal]
ReadFile: TypeAlias = Callable[[Path], str | None]


class CliReport(Struct, frozen=True, kw_only=True):
    text: str = ""
    error: str | None = None  # in the CLI's own words, whatever its exit code
    session: str | None = None
    model: str | None = None
    usage: Usage | None = None  # of this call alone
    cost: float | None = None
    carry: Json = None  # for the session's next call, such as totals that the CLI will count again


class OutputReader(ABC):
    """Reads the output of one call."""

    @abstractmethod
    def line(self, line: str) -> Signals:
        """Must not raise on a line that it does not understand."""

    @abstractmethod
    def report(self, code: int, stderr: str, files: ReadFile) -> CliReport:
        """Also called when the process was ended early. `files` reads a file that the CLI wrote."""

    def steer(self, text: str) -> WriteStdin | None:
        """The input that gives the working CLI a message, or None if it cannot take one now."""
        return None

    def steered(self) -> None:  # noqa: B027 (only a CLI that can be steered needs it)
        """Called once the input from `steer` has been written. `steer` itself changes no state."""


class EventReader(OutputReader):
    """For a CLI that prints one JSON event a line. A subclass fills in the report's fields as they come."""

    text = ""
    error: str | None = None
    session: str | None = None
    model: str | None = None
    usage: Usage | None = None
    cost: float | None = None
    carry: Json = None
    finished = False
    _other_output = ""

    @abstractmethod
    def event(self, event: dict[str, Json]) -> Signals: ...

    def line(self, line: str) -> Signals:
        try:
            event = json.loads(line)
            if isinstance(event, dict) and "type" in event:
                return self.event(event)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        self._other_output = f"{self._other_output}\n{line.rstrip()}"[-LONGEST_ERROR:]
        return ()

    def open_session(self, session: Json) -> Signals:
        self.session = str(session)
        return [SessionOpened(self.session)]

    def count(self, usage: Usage, dollars: float | None = None) -> None:
        sums: list[Json] = [a + b for a, b in zip((self.usage or Usage()).counts, usage.counts, strict=True)]
        self.usage = Usage(*sums)
        if dollars:  # the CLIs print 0 for a model whose price they do not know, which is not free
            self.cost = (self.cost or 0.0) + dollars

    def report(self, code: int, stderr: str, files: ReadFile) -> CliReport:
        report = {field: getattr(self, field) for field in CliReport.__struct_fields__}
        if self.error is None and not self.finished:
            printed = f"{self._other_output}\n{stderr}".strip()[-LONGEST_ERROR:]
            report["error"] = printed or f"it ended with code {code} before it had replied"
        return CliReport(**report)


def dig(value: Json, *keys: str) -> Json:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def tool_called(name: Json, arguments: Json) -> ToolCalled:
    """The signal's detail is the argument that says most about the call."""
    details = (str(found) for key in DETAIL_ARGUMENTS if (found := dig(arguments, key)))
    return ToolCalled(str(name), next(details, ""))


def usage_of(uncached: int, output: int, cache_read: int, cache_write: int) -> Usage:
    """For a CLI whose count of input leaves out the cached tokens, which `Usage.input` includes."""
    return Usage(uncached + cache_read + cache_write, output, cache_read, cache_write)
