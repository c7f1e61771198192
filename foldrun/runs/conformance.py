"""A few small calls that show whether a real model and its provider do what foldrun relies on."""

import asyncio
import json
import os
from base64 import b64encode
from collections.abc import Callable
from io import BytesIO
from typing import Literal

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.engine.job import Failed
from foldrun.engine.replies import read_value, without_thinking
from foldrun.messages import Attachment, Json, Message, ModelRequest, Reply, ToolResult, ToolSpec, Usage, User
from foldrun.providers.endpoint import Endpoint

Status = Literal["completed", "failed", "skipped"]
Outcome = tuple[Status, str]

_SYSTEM = "You are a helpful assistant. Be brief."
_LOCKER: dict[str, Json] = {
    "type": "object",
    "properties": {"number": {"type": "integer"}},
    "required": ["number"],
}
_TOOL = ToolSpec("open_locker", "Opens a locker and shows what is in it.", _LOCKER)
_SCHEMA = _LOCKER | {"additionalProperties": False}
_SHARED_LINES = 450  # about 5,000 tokens; some models cache nothing under 4,096


class Check(Struct, frozen=True):
    name: str
    status: Status
    detail: str


class Conformance:
    def __init__(self, endpoint: Endpoint, model: str, seconds: float, mask: Callable[[str], str]) -> None:
        self._endpoint, self._model, self._seconds, self._mask = endpoint, model, seconds, mask
        self._usages: list[Usage | None] = []
        self._until_the_call: list[Message] = []
        self._call_ids: list[str] = []

    async def run(self) -> tuple[Check, ...]:
        checks = []
        for check in (self.tools, self.schema, self.image, self.cache, self.cost):
            try:
                status, detail = await check()
            except UserError as error:
                status, detail = "failed", str(error)
            except TimeoutError:
                status, detail = "failed", f"no reply within {self._seconds:g}s"
            checks.append(Check(check.__name__, status, self._mask(detail)))
            if not self._usages:  # no call has been answered, so the other checks would fail too
                break
        return tuple(checks)

    async def tools(self) -> Outcome:
        question = User(f"Call {_TOOL.name} with the number 7. Then tell me what is in the locker.")
        turn = (await self._ask(question, tools=(_TOOL,))).message
        if not any(call.name == _TOOL.name for call in turn.calls):
            return "failed", "it replied, but did not call the tool"
        self._until_the_call, self._call_ids = [question, turn], [call.id for call in turn.calls]
        return await self._after_the_call("The locker holds a trombone.", (), "trombone")

    async def schema(self) -> Outcome:
        question = f"What is 3 + 4? Reply with JSON alone, in this schema: {json.dumps(_SCHEMA)}"
        reply = await self._ask(User(question), schema=_SCHEMA)
        value = read_value(without_thinking(reply.message.text), _SCHEMA)
        return ("failed", value.reason) if isinstance(value, Failed) else ("completed", "the reply fits")

    async def image(self) -> Outcome:
        if not self._endpoint.accepts("image/png"):
            return "skipped", "the provider takes no images"
        if not self._call_ids:
            return "skipped", "an image comes as a tool's result, and no tool was called"
        from PIL import Image

        Image.new("RGB", (64, 64), "yellow").save(file := BytesIO(), "PNG")
        card = Attachment("card.png", "image/png", b64encode(file.getvalue()).decode())
        return await self._after_the_call("The locker holds this card. Name its colour.", (card,), "yellow")

    async def cache(self) -> Outcome:
        # The text includes a random value, so that a cache hit cannot come from an earlier run of this check.
        lines = (f"Locker {number} is empty today." for number in range(_SHARED_LINES))
        shared = "\n".join([f"Stock list {os.urandom(4).hex()}", *lines])
        for number in (1, 2):
            usage = (await self._ask(User(f"Is locker {number} empty? Say yes or no.", shared))).usage
        if usage and usage.cache_read > usage.input / 2:
            return "completed", f"{usage.cache_read:,} of {usage.input:,} tokens were read from the cache"
        return "failed", f"the second call read {usage.cache_read if usage else 0} tokens from the cache"

    async def cost(self) -> Outcome:
        if None in self._usages:
            return "failed", "a reply reported no token counts"
        costs = [self._endpoint.cost(self._model, usage) for usage in self._usages]
        if None in costs:
            status: Status = "skipped" if self._endpoint.is_self_hosted else "failed"
            return status, "tokens are counted, but no price is known; add it to the provider's `prices:`"
        return "completed", f"{len(costs)} calls cost ${sum(cost or 0 for cost in costs):.4f}"

    async def _after_the_call(self, text: str, files: tuple[Attachment, ...], expected: str) -> Outcome:
        results = [ToolResult(call_id, text, attachments=files) for call_id in self._call_ids]
        reply = await self._ask(*self._until_the_call, *results, tools=(_TOOL,), tools_refused=True)
        if expected in reply.message.text.lower():
            return "completed", "it read the tool's result"
        return "failed", f"expected {expected!r} in its reply, which was {reply.message.text[:200]!r}"

    async def _ask(self, *messages: Message, **fields: Json) -> Reply:
        request = ModelRequest(model=self._model, system=_SYSTEM, messages=messages, **fields)
        async with asyncio.timeout(self._seconds):
            reply = await self._endpoint.complete(request, lambda *_: None)
        self._usages.append(reply.usage)
        return reply
