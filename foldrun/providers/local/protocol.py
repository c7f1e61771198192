"""What foldrun and the model's process tell each other, one JSON value a line."""

from typing import TypeAlias

from msgspec import Struct


class Serve(Struct, frozen=True):
    model: str
    token: str


class Downloading(Struct, frozen=True, tag=True):
    label: str
    done: int
    total: int


class Listening(Struct, frozen=True, tag=True):
    address: str


class Failed(Struct, frozen=True, tag=True):
    message: str
    hint: str


Report: TypeAlias = Downloading | Listening | Failed
