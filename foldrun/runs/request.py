"""A request to start a run, and where its target's workspace is."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.workspace import find_root

if TYPE_CHECKING:
    from foldrun.engine.effects import StandIn
    from foldrun.journal.stored import FollowedRun
    from foldrun.workspace.plan import Verify

SERVER_ORIGIN = "server: "  # the prefix of `RunSpec.origin` for every run that a server starts


def new_run_id() -> str:
    return os.urandom(6).hex()


def is_program(target: str) -> bool:
    """FILE.py, or FILE.py:NAME."""
    return not target.startswith(("flow:", "agent:")) and (target.endswith(".py") or ".py:" in target)


def root_for(target: str, start: Path) -> Path:
    """A program needs no workspace: without one, its runs are kept in the folder that it is run from."""
    try:
        return find_root(start)
    except UserError:
        if is_program(target):
            return start.resolve()
        raise


class RunRequest(Struct, frozen=True, kw_only=True):
    target: str
    id: str | None = None  # for a caller that must know the run's id before it starts
    origin: str = "command line"  # who or what started it
    author: str = ""  # of a resume, which counts as their decision to end a pause
    task: str | None = None
    after: "FollowedRun | None" = None
    inputs: Mapping[str, Json] = {}
    typed: bool = False  # the inputs are JSON values already, not text from a command line
    provider: str | None = None
    profile: str | None = None
    host_session: str | None = None
    budget: float | None = None
    test: bool = False
    sample: int | None = None  # makes it a test run of so many items of each fan-out
    batch: bool = False
    fresh: bool = False  # pay again for the replies that `reuse:` would take
    mark_seen: bool = False
    record: Path | None = None
    replay: Path | None = None
    stand_in: "StandIn | None" = None
    checks: "tuple[Verify, ...]" = ()  # an eval's assertions on the result
