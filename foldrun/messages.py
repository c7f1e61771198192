"""A conversation in terms that belong to no provider."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct

Json: TypeAlias = Any
Stop = Literal["done", "tools", "paused", "truncated", "refused"]
TEXT = "text/plain"
# For estimates of a request's cost. Providers bill a PDF's page as its text and its picture.
CHARACTERS_A_TOKEN, PAGE_TOKENS = 3, 4_600


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Json]


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON as the model wrote it, which may be invalid


class Attachment(Struct, frozen=True):
    """An image or a PDF."""

    name: str
    media_type: str
    base64: str


class StoredFile(Struct, frozen=True, omit_defaults=True):
    """A file that a step was given. The journal holds its text, image or PDF under `digest`."""

    name: str
    media_type: str
    digest: str
    tokens: int  # an estimate
    shared: bool = False  # it is the same for every instance of a fan-out


class User(Struct, frozen=True, tag="user", tag_field="role", omit_defaults=True):
    text: str
    shared: str = ""  # goes before `text`, and is the same for every instance of a fan-out
    files: tuple[StoredFile, ...] = ()  # the engine turns these into text and attachments for each call
    attachments: tuple[Attachment, ...] = ()  # go between `shared` and `text`


class Assistant(Struct, frozen=True, tag="assistant", tag_field="role", omit_defaults=True):
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    # The turn as its provider sent it. It is kept only if it holds reasoning or web searches, which later
    # requests must send back unchanged.
    raw: Json = None
    origin: str = ""  # the endpoint and model that wrote `raw`; it is sent back only to them


class ToolResult(Struct, frozen=True, tag="tool", tag_field="role", omit_defaults=True):
    call_id: str
    text: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()


class FileUse(Struct, frozen=True, array_like=True):
    """The versions of a file before and after a file tool's call. A missing file's version is empty."""

    path: str
    before: str
    after: str


Message: TypeAlias = User | Assistant | ToolResult


class Usage(Struct, frozen=True, omit_defaults=True):
    input: int = 0  # the whole prompt, including what was read from or written to the cache
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    service_tier: str = ""  # as the provider reported it
    searches: int = 0  # how many web searches the provider made
    charged: float | None = None  # the call's whole cost, if the reply stated one

    @property
    def counts(self) -> tuple[int, int, int, int]:
        return self.input, self.output, self.cache_read, self.cache_write


class ModelRequest(Struct, frozen=True, kw_only=True):
    model: str
    system: str
    messages: Sequence[Message]
    tools: tuple[ToolSpec, ...] = ()
    # The model may not call tools. They stay listed, so that the provider's prompt cache still matches.
    tools_refused: bool = False
    web_search: bool = False  # offer the provider's own search, if it has one
    effort: str | None = None
    output_cap: int | None = None  # replaces the provider's own cap on the reply's tokens
    # The JSON Schema of the reply. It is already in the prompt, and is also sent to providers that can
    # enforce it.
    schema: dict[str, Json] | None = None


class Reply(Struct, frozen=True):
    message: Assistant
    stop: Stop
    usage: Usage | None  # None when the provider reported none
