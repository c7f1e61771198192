"""Whether a webhook's sender knows the secret. Every scheme is a hex HMAC-SHA256 over the raw body."""

import hmac
import re
from collections.abc import Mapping

TOLERANCE_SECONDS = 300


def is_signed(scheme: str, secret: str, headers: Mapping[str, str], body: bytes, now: float) -> bool:
    """`headers` answers to lower-case names."""
    stamp: str | None = None
    match scheme:
        case "github":
            lead, label, offered = "", "sha256=", [headers.get("x-hub-signature-256", "")]
        case "stripe":  # it sends several v1 values while a secret is being replaced
            offered = [part.strip() for part in headers.get("stripe-signature", "").split(",")]
            stamp = next((part[2:] for part in offered if part.startswith("t=")), "")
            lead, label = f"{stamp}.", "v1="
        case "slack":
            stamp = headers.get("x-slack-request-timestamp", "")
            lead, label, offered = f"v0:{stamp}:", "v0=", [headers.get("x-slack-signature", "")]
        case "hmac":
            lead, label, offered = "", "", [headers.get("x-signature", "").lower().removeprefix("sha256=")]
        case _:
            return False
    if not secret.strip() or (stamp is not None and not _is_recent(stamp, now)):
        return False
    expected = label + hmac.new(secret.encode(), lead.encode() + body, "sha256").hexdigest()
    return any(hmac.compare_digest(expected.encode(), given.encode()) for given in offered)


def _is_recent(stamp: str, now: float) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,12}", stamp)) and abs(now - int(stamp)) <= TOLERANCE_SECONDS
