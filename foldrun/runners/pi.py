"""pi, driven in its rpc mode so that it can be steered."""

import json
from collections.abc import Sequence

from foldrun.messages import Json
from foldrun.runners.base import Began, Call, Command, Doing, Runner, Signal, Turned
from foldrun.runners.streamed import StreamReader, detail, dig

TOOLS = {"Read": "read", "Glob": "find", "Grep": "grep", "Write": "write", "Edit": "edit", "Bash": "bash"}


def command(call: Call) -> Command:
    tools = [TOOLS[tool] for tool in call.tools if tool in TOOLS]
    argv = ["pi", "--mode", "rpc", *(["--tools", ",".join(tools)] if tools else ["--no-tools"])]
    return Command(
        argv=tuple(argv),
        stdin=json.dumps({"type": "prompt", "message": call.prompt}) + "\n",
        interactive=True,
    )


class PiReader(StreamReader):
    """Reads the events that pi prints in both its json and its rpc mode."""

    def event(self, event: dict[str, Json]) -> Sequence[Signal]:
        match event["type"]:
            case "session":
                self.session = str(event["id"])
                return [Began(self.session)]
            case "tool_execution_start":
                return [Doing(str(event["toolName"]), detail(event.get("args")))]
            case "message_end" if dig(event, "message", "role") == "assistant":
                return self._replied(event["message"])
        return ()

    def _replied(self, message: dict[str, Json]) -> Sequence[Signal]:
        if usage := message.get("usage"):
            read, written = usage.get("cacheRead", 0), usage.get("cacheWrite", 0)
            whole = usage["input"] + read + written
            self.count(input=whole, output=usage["output"], cache_read=read, cache_write=written)
            self.charge(dig(usage, "cost", "total"))
        self.model = message.get("model")
        stop, blocks = message.get("stopReason"), message["content"]
        self.text = "".join(block["text"] for block in blocks if block["type"] == "text")
        # A reply that follows a failure is a retry that worked.
        self.error = str(message.get("errorMessage") or stop) if stop in ("error", "aborted") else None
        self.finished = not any(block["type"] == "toolCall" for block in blocks)
        return () if self.finished else [Turned()]


RUNNER = Runner(name="pi", program="pi", command=command, reader=PiReader, cannot_enforce=lambda tools: None)
