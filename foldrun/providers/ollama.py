"""Finds out whether Ollama has cut a prompt.

Its Chat Completions route drops what its window cannot hold and answers as usual. Only its own /api/chat can
be told to refuse instead, so a prompt that may not have fitted is put to that route too.
"""

import msgspec
from msgspec import Struct

from foldrun.messages import Assistant, Message, ModelRequest, Usage, User
from foldrun.providers.errors import Fault, fault_from
from foldrun.providers.transport import Transport
from foldrun.providers.wires import JsonObject, arguments_object, prompt_text

HINT = "raise the context length on the server (on Ollama, OLLAMA_CONTEXT_LENGTH), or send less"
TEMPLATE_TOKENS = 500  # allowed for what a model's template adds to the messages


class _LoadedModel(Struct):
    name: str = ""
    context_length: int = 0


class _Loaded(Struct):
    models: list[_LoadedModel]


async def require_uncut(
    transport: Transport, headers: dict[str, str], request: ModelRequest, usage: Usage
) -> None:
    """Raises Fault if the reply, which had this usage, was made from only a part of the request."""
    texts = [request.system, *(prompt_text(m) if isinstance(m, User) else m.text for m in request.messages)]
    # A word takes at least one token, so fewer tokens than words means that the prompt was cut. This is the
    # only check possible if the server lacks Ollama's own /api routes.
    if 0 < usage.input < (words := sum(len(text.split()) for text in texts)):
        raise Fault("overflow", f"it read only {usage.input:,} tokens of {words:,} words", hint=HINT)
    root = transport.base_url.rstrip("/").removesuffix("/v1")
    if (windows := await _windows(transport, root, headers)) is None:
        return
    name = request.model.lower()
    # The window is None if Ollama has unloaded the model since it replied.
    window = windows.get(name) or windows.get(f"{name}:latest")
    if window and usage.input + usage.output > window:
        # When a reply fills the window, Ollama drops the start of the prompt, so the reply is not trusted.
        raise Fault("overflow", f"with its reply it passed the window of {window:,} tokens", hint=HINT)
    probe = msgspec.json.encode(_probe(request))
    if window and len(probe) + TEMPLATE_TOKENS <= window and b'"images"' not in probe:
        return  # the prompt must fit, since a token takes at least one byte
    async with transport.post(f"{root}/api/chat", headers, probe) as response:
        said = (await response.read_all()).decode(errors="replace")
    if response.status == 200:
        return
    if (fault := fault_from(said, response.status)).kind == "overflow":
        raise Fault("overflow", fault.words, hint=HINT)
    if fault.kind == "busy":  # the server was too busy to check the prompt, which may still have been cut
        raise fault


async def _windows(transport: Transport, root: str, headers: dict[str, str]) -> dict[str, int] | None:
    """The window of each model that is loaded, or None if the server does not tell."""
    async with transport.get(f"{root}/api/ps", headers) as response:
        said = await response.read_all()
    try:
        loaded = msgspec.json.decode(said, type=_Loaded)
    except msgspec.DecodeError:
        return None
    return {model.name.lower(): model.context_length for model in loaded.models}


def _probe(request: ModelRequest) -> JsonObject:
    """The same prompt for /api/chat, with a reply of one token. The server has it cached."""
    system = [{"role": "system", "content": request.system}] if request.system else []
    return {
        "model": request.model,
        "messages": [*system, *map(_message, request.messages)],
        "tools": [{"type": "function", "function": tool} for tool in request.tools],
        "stream": False,
        "truncate": False,
        "options": {"num_predict": 1},
    }


def _message(message: Message) -> JsonObject:
    if isinstance(message, Assistant):
        calls = [
            {"function": {"name": c.name, "arguments": arguments_object(c.arguments)}} for c in message.calls
        ]
        return {"role": "assistant", "content": message.text, "tool_calls": calls}
    role, text = ("user", prompt_text(message)) if isinstance(message, User) else ("tool", message.text)
    images = [file.base64 for file in message.attachments if file.media_type.startswith("image/")]
    return {"role": role, "content": text} | ({"images": images} if images else {})
