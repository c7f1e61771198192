"""Sends a message to chat, mail and push services, through Apprise. No error here repeats a URL."""

import asyncio
import logging
import re
import threading
import unicodedata
from concurrent.futures import Future
from typing import TYPE_CHECKING

from msgspec import Struct

from foldrun.diagnostics import UserError

if TYPE_CHECKING:
    from apprise import NotifyBase

PATIENCE_SECONDS = 10
_BUSY_STATUSES = ("429", "500", "502", "503")
# How requests and smtplib word a connection that was never made, and a mail server's "try later".
_NOT_REACHED = (
    r"Socket Exception: (\(4\d\d, "
    r"|.*(Max retries exceeded|Connection refused|unreachable|No route to host|name resolution))"
)


class Undelivered(Struct, frozen=True):
    words: str
    may_retry: bool = False  # False after a timeout, since the message may have arrived


def inert(text: str, limit: int) -> str:
    """One line of at most `limit` characters that can mention nobody, nor pass a link off as other words."""
    line = " ".join(
        (text if len(text) <= 20 * limit else f"{text[: 10 * limit]} … {text[-10 * limit :]}").split()
    )
    line = "".join(each for each in line if unicodedata.category(each) not in ("Cc", "Cf", "Cs"))
    # Chat services turn @name, <!channel>, <@id>, <at>, <url|label> and [label](url) into mentions or links,
    # so these forms are broken up.
    line = re.sub(r"<(?! )", "‹", line).replace("@", "@\N{ZERO WIDTH SPACE}").replace("](", "] (")
    # The end is kept, since a traceback or a script's output gives its cause last.
    return line if len(line) <= limit else f"{line[: limit // 2 - 3]} … {line[-(limit // 2) :]}"


def services_of(urls: str) -> "list[NotifyBase]":
    """The services that the URLs name. None is contacted, but Apprise is slow to load the first time."""
    import apprise

    # Apprise's warnings can quote a URL, and a URL is a credential.
    logger = logging.getLogger("apprise")
    logger.propagate = False
    logger.setLevel(logging.DEBUG)  # the only level that says why a connection failed
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    # With a timeout of its own, Apprise would send from a pool of threads that Python waits for at exit.
    asset = apprise.AppriseAsset(app_id="foldrun", app_desc="foldrun", async_mode=False, service_timeout=0)
    found = apprise.Apprise(asset=asset)
    if not found.add(urls) or not found:
        raise UserError("Apprise cannot read the URL", "https://appriseit.com has each service's form")
    return list(found)


async def send(service: "NotifyBase", title: str, body: str, kind: str) -> Undelivered | None:
    """Returns what went wrong, if anything. `kind` is failure, warning or success."""
    outcome: Future[Undelivered | None] = Future()
    outcome.set_running_or_notify_cancel()
    # A daemon thread, because the process must be able to end while a service is slow to answer.
    threading.Thread(
        target=lambda: outcome.set_result(_post(service, title, body, kind)), daemon=True
    ).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), PATIENCE_SECONDS)
    except TimeoutError:
        return Undelivered(f"it did not answer within {PATIENCE_SECONDS}s")


def _post(service: "NotifyBase", title: str, body: str, kind: str) -> Undelivered | None:
    import apprise

    try:
        # Declared as text, the body is escaped for the services that take Markdown or HTML.
        result = apprise.Apprise(service).notify(
            body, title, kind, body_format=apprise.NotifyFormat.TEXT, log_level=logging.DEBUG
        )
    except Exception as error:
        return Undelivered(f"Apprise failed with {type(error).__name__}")
    with result:
        if result:
            return None
        entries = list(result.logs())
    # The status is not looked for in debug entries: they quote the notification's text, which could itself
    # hold "error=500".
    warnings = " ".join(entry.message for entry in entries if entry.level != "DEBUG")
    if status := re.search(r"error=(\d{3})\b", warnings):
        return Undelivered(f"it answered with status {status[1]}", status[1] in _BUSY_STATUSES)
    if any(re.match(_NOT_REACHED, entry.message) for entry in entries):
        return Undelivered("it could not be reached", may_retry=True)
    return Undelivered("it refused the message, or did not answer")
