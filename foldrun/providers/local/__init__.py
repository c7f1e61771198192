"""The embedded model: llama.cpp in a child process. The two sides exchange these structs as lines of JSON."""

from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXTRA_MODULES = ("xllamacpp", "huggingface_hub", "gguf", "numpy")
# The server handles one request at a time, so that each has the whole context window and can reuse the cached
# start of the previous prompt.
CONCURRENCY = 1

OnDownload = Callable[[str, int, int], None]  # takes a label, the bytes so far and the bytes in all


class ServeModel(Struct, frozen=True):
    model: str
    token: str


class Downloading(Struct, frozen=True, tag=True):
    label: str
    done: int
    total: int


class Listening(Struct, frozen=True, tag=True):
    address: str


class StartFailed(Struct, frozen=True, tag=True):
    message: str
    hint: str


WorkerMessage: TypeAlias = Downloading | Listening | StartFailed
