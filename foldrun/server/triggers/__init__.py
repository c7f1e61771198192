"""Flows that start by themselves: on a schedule, on a webhook, or after another flow."""

from foldrun.server.triggers.firing import Fire, fires
from foldrun.server.triggers.hooks import routes
from foldrun.server.triggers.watch import keep_watch

__all__ = ["Fire", "fires", "keep_watch", "routes"]
