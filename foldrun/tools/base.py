"""What every tool is to the agent loop."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from foldrun.messages import Attachment, Json, ToolSpec


class Output(Struct, frozen=True):
    text: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()


class Tool(Struct, frozen=True, kw_only=True):
    spec: ToolSpec
    # Gets arguments that fit the spec. May raise UserError or OSError, which become an error result.
    run: Callable[[dict[str, Json]], Awaitable[Output]]
    read_only: bool = False  # safe to run beside other calls, and to repeat after a crash
    outward: bool = False
