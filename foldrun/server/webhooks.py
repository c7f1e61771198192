"""Receives a webhook and queues its fire. `senders` checks signatures."""

import asyncio
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from foldrun.check import checked_plan
from foldrun.diagnostics import UserError
from foldrun.journal import triggers
from foldrun.server import senders
from foldrun.server.auth import require
from foldrun.server.http import as_json
from foldrun.system.secrets import Secrets
from foldrun.triggers.flow_files import FlowSettings, flow_files
from foldrun.triggers.queue import QUEUE_FULL, enqueue, start_queued
from foldrun.workspace.names import fold
from foldrun.workspace.plan import secrets_used


async def receive_webhook(request: Request) -> Response:
    background = request.app.state.background
    flows = await asyncio.to_thread(flow_files(background.root).current)
    flow = flows.by_alias.get(fold(request.path_params["flow"]))
    if flow is None or flow.settings.trigger != "webhook":
        raise HTTPException(404, "no flow of that name has `trigger: webhook`")
    secrets = Secrets(background.root)
    text = senders.event_text(flow.settings.signature, await _authenticated_body(request, flow, secrets))
    if flow.settings.signature == "slack" and (challenge := senders.slack_challenge(text)):
        return as_json({"challenge": challenge})
    task = await asyncio.to_thread(_masked, background.root, flow.name, secrets, text)
    delivery = _delivery_hash(request, flow, text)
    received = triggers.NewFire(flow.name, "webhook", time.time(), task or None, delivery)
    journal = background.journal()
    with journal.db.transaction():
        if flow.settings.signature == "github" and request.headers.get("x-github-event") == "ping":
            number = triggers.add_fire(journal, received, "skipped", "GitHub's ping only tests the address")
        else:
            number = enqueue(journal, received, flows.overlap(flow.name))
    # An error in starting the run is not returned: the delivery is already queued, and an error reply would
    # make the sender repeat it.
    with suppress(UserError):
        await start_queued(background, journal, flows, flow.name)
    fire = triggers.fire_numbered(journal, number)
    if fire.outcome == "refused":
        raise HTTPException(429 if fire.reason == QUEUE_FULL else 422, fire.reason)
    answer = {"id": fire.run, "outcome": fire.outcome, "reason": fire.reason}
    return as_json(answer, 202 if fire.outcome in ("queued", "started") else 200)


async def _authenticated_body(request: Request, flow: FlowSettings, secrets: Secrets) -> str:
    if "signature" in flow.settings:
        scheme, secret = flow.settings.signature or "", ""
        with suppress(UserError):  # an unset secret stays empty, and then no signature is accepted
            secret = secrets.expand(flow.settings.signing_secret or "")
        if not senders.is_signed(scheme, secret, request.headers, await request.body(), time.time()):
            message = "the signature is missing, wrong or stale, or the flow's secret is not set"
            raise HTTPException(401, message)
    else:
        require(request, "run", flow.name)
    try:
        return (await request.body()).decode()
    except UnicodeDecodeError:
        raise HTTPException(400, "the body must be UTF-8 text") from None


def _delivery_hash(request: Request, flow: FlowSettings, text: str) -> str | None:
    delivery = senders.event_id(flow.settings.signature, request.headers, text)
    if not delivery and (header := flow.settings.idempotency) and header.isascii():
        delivery = request.headers.get(header)
    return sha256(delivery.encode()).hexdigest() if delivery else None


def _masked(root: Path, flow: str, secrets: Secrets, text: str) -> str:
    """Mask the flow's secrets in the body, since it is stored in the journal while it is queued."""
    with suppress(UserError):  # a broken flow is reported later, when the queued run starts
        secrets.declare(secrets_used(checked_plan(root, f"flow:{flow}")[0].flow))
    return secrets.mask(text)


routes = [Route("/hooks/{flow}", receive_webhook, methods=["POST"])]
