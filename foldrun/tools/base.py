"""What every tool looks like to the agent loop, and shorthand for writing one."""

import json
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.messages import Attachment, FileUse, Json, ToolSpec
from foldrun.system.processes import Finished
from foldrun.workspace.names import LONGEST_TOOL_NAME

# Every tool takes this argument to page through a result that was cut, since an agent may have no Read.
REST_OF = "rest_of_result"
_SURROGATE_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


class CutOff(UserError):
    """A call ended without an answer, and may have taken effect."""


class Output(Struct, frozen=True):
    text: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()
    unsure: bool = False  # the call got no answer, but may have taken effect
    file: FileUse | None = None
    saved: str | None = None  # for a result that was cut: the path of its whole text in the run's folder


class Tool(Struct, frozen=True, kw_only=True):
    spec: ToolSpec
    # Is called with arguments that match the spec. A UserError or OSError that it raises becomes an error
    # result.
    run: Callable[[dict[str, Json]], Awaitable[Output]]
    read_only: bool = False  # safe to run beside other calls, and to repeat after a crash
    outward: bool = False
    # For a tool whose calls differ, such as GET and POST: whether these arguments only read.
    only_reads: Callable[[dict[str, Json]], bool] | None = None
    # For a script: `run`, with an idempotency key.
    send: Callable[[dict[str, Json], str], Awaitable[Output]] | None = None
    # For a file tool: the one file that these arguments read or change.
    file: Callable[[dict[str, Json]], Path] | None = None
    content: Callable[[dict[str, Json]], bytes] | None = None  # for Write: the file's new content
    # For a tool whose recorded results a rerun may reuse: a digest of all that they depend on, besides the
    # arguments.
    definition: Callable[[], str] | None = None
    source: str = ""  # the declared tool that it comes from; empty for a built-in
    # For a tool whose spec was adapted for providers: the schema that its calls are checked against, and the
    # original names of the arguments that were renamed.
    schema: dict[str, Json] | None = None
    renamed: dict[str, str] = {}
    listed_as: str = ""  # for a server's tool: the name that the server gives it
    unavailable: bool = False  # it only reports that its server could not be reached

    def reads(self, arguments: dict[str, Json]) -> bool:
        return self.read_only or (self.only_reads is not None and self.only_reads(arguments))


def process_output(finished: Finished, subject: str) -> Output:
    stderr = f"stderr:\n{finished.stderr}" if finished.stderr.strip() else ""
    parts = [finished.stdout, stderr]
    if finished.code:
        # The cause goes first, so that cutting a long result cannot remove it.
        ending = "timed out" if finished.timed_out else f"exited with {finished.code}"
        stdout = f"stdout:\n{finished.stdout}" if finished.stdout.strip() else ""
        parts = [f"{subject} {ending}", stderr, stdout]
    return Output("\n".join(filter(None, parts)) or "(no output)", is_error=bool(finished.code))


def text_or_json(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def whole_characters(json_text: str) -> str:
    """JSON without the half of a surrogate pair that JavaScript leaves when it cuts an emoji in two."""
    return _SURROGATE_ESCAPE.sub(lambda found: r"\ufffd" if found[1] else found[0], json_text)


def unique_name(stem: str, taken: set[str]) -> str:
    """`stem`, with a number if it is taken, and short enough for a provider. It is added to `taken`."""
    name, count = stem[:LONGEST_TOOL_NAME], 1
    while name in taken:
        count += 1
        name = stem[: LONGEST_TOOL_NAME - len(f"_{count}")] + f"_{count}"
    taken.add(name)
    return name


def unique_identifier(wanted: str, taken: set[str]) -> str:
    """As `unique_name`, for any text: each run of other characters becomes one underscore."""
    return unique_name(re.sub(r"[^A-Za-z0-9_-]+", "_", wanted).strip("_") or "value", taken)


def spec(name: str, description: str, required: dict[str, Json], **optional: Json) -> ToolSpec:
    parameters: dict[str, Json] = {"type": "object", "properties": required | optional}
    if required:
        parameters["required"] = list(required)
    return ToolSpec(name, description, parameters)


def text(description: str) -> Json:
    return {"type": "string", "description": description}


def number(description: str, minimum: int = 0) -> Json:
    return {"type": "integer", "minimum": minimum, "description": description}


def flag(description: str) -> Json:
    return {"type": "boolean", "description": description}
