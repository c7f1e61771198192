"""Flows that start by themselves: on a schedule, on a webhook, or after another flow."""

from typing import Any

routes: list[Any] = []


async def keep_watch(hub: Any) -> None:
    """The interface that the server starts. It acts on nothing yet."""
