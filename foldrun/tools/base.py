"""What every tool is to the agent loop."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.messages import Attachment, Json, ToolSpec


class CutOff(UserError):
    """A call ended without an answer, and may have taken effect."""


class Output(Struct, frozen=True):
    text: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()
    unsure: bool = False  # it was cut off, so it may have taken effect all the same
    wrote: str | None = None  # the file that a built-in changed, such as outputs/a.md or workspace/state/b


class Tool(Struct, frozen=True, kw_only=True):
    spec: ToolSpec
    # Gets arguments that fit the spec. May raise UserError or OSError, which become an error result.
    run: Callable[[dict[str, Json]], Awaitable[Output]]
    read_only: bool = False  # safe to run beside other calls, and to repeat after a crash
    outward: bool = False
    # For a tool whose calls differ, such as GET and POST: whether these arguments only read.
    only_reads: Callable[[dict[str, Json]], bool] | None = None
    source: str = ""  # the declared tool that it comes from; empty for a built-in
    unavailable: bool = False  # it stands in for a server that could not be reached

    def reads(self, arguments: dict[str, Json]) -> bool:
        return self.read_only or (self.only_reads is not None and self.only_reads(arguments))
