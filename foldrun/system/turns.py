"""Keeps confined commands and unconfined processes of a workspace from running at the same time.

A confined command's links are checked when it ends. Until then, a script could follow one out of the grant.
"""

import asyncio
import os
import random
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@asynccontextmanager
async def turn(folder: Path, *, confined: bool) -> AsyncIterator[None]:
    """Those of one kind run together. Each locks its kind's file, and waits until the other is free."""
    # A run that a script has started would wait for that script for ever.
    if sys.platform == "win32" or "FOLDRUN_RUN_ID" in os.environ:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    own, other = ("confined.lock", "unconfined.lock")[:: 1 if confined else -1]
    with open(folder / own, "a") as held:
        while True:
            try:
                fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB)
                with open(folder / other, "a") as probed:
                    fcntl.flock(probed, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                fcntl.flock(held, fcntl.LOCK_UN)
                await asyncio.sleep(random.uniform(0.01, 0.04))  # two that collide must not do so again
        yield
