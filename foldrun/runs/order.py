"""What someone asks to have run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from foldrun.messages import Json

if TYPE_CHECKING:
    from foldrun.agent.rehearsal import Rehearsal
    from foldrun.workspace.plan import Verify


def new_run_id() -> str:
    return os.urandom(6).hex()


class Order(Struct, frozen=True, kw_only=True):
    target: str
    id: str | None = None  # for a caller that must know the run's id before it starts
    origin: str = "command line"  # who or what started it
    task: str | None = None
    inputs: Mapping[str, Json] = {}
    typed: bool = False  # the inputs are JSON values already, not text from a command line
    provider: str | None = None
    profile: str | None = None
    budget: float | None = None
    test: bool = False
    record: Path | None = None
    replay: Path | None = None
    rehearsal: "Rehearsal | None" = None
    checks: "tuple[Verify, ...]" = ()  # an eval's assertions on the result
