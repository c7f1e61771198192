"""Why a model call failed, told apart by what can be done about it."""

import re
from typing import Literal

from foldrun.diagnostics import UserError
from foldrun.messages import Json

Kind = Literal["auth", "quota", "busy", "down", "overflow", "rejected"]


class ProviderError(UserError):
    """A model call that has failed for good."""

    def __init__(self, kind: Kind, message: str, hint: str = "", *, every_model: bool = False) -> None:
        super().__init__(message, hint)
        self.kind = kind
        self.every_model = every_model  # whether the provider's other models would fail alike


class MissingKey(UserError):
    """A provider needs a variable that is not set, so another candidate may stand in."""


class Fault(Exception):
    """One failed try. `words` are the provider's own, or the network's."""

    def __init__(self, kind: Kind, words: str, *, status: int | None = None, reached: bool = True) -> None:
        super().__init__(words)
        self.kind = kind
        self.words = words
        self.status = status
        self.reached = reached  # False when no connection was made
        self.retryable = kind in ("busy", "down")
        self.wait: float | None = None  # the seconds that the provider asked for


# Signs in an error's type, code or message. They outrank the status, which providers use loosely.
SIGNS: tuple[tuple[Kind, str], ...] = (
    (
        "quota",
        r"insufficient_quota|credit.balance|spend(ing)?.limit|billing_(error|hard_limit)"
        r"|insufficient (balance|credits)|reached your specified .{0,20}usage limits",
    ),
    ("busy", r"rate_limit|overloaded_error"),
    (
        "overflow",
        r"context_length_exceeded|exceed_context_size|request_too_large|prompt is too long|context window"
        r"|maximum context length|available context size|context size has been exceeded"
        r"|input token count|reduce the length",
    ),
    ("auth", r"authentication_error|invalid_api_key|api key not valid|pass a valid api key"),
    ("down", r"tool_use_failed"),  # the model garbled a call, and may not the next time
)
KIND_OF_STATUS: dict[int, Kind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    408: "down",
    409: "down",
    413: "overflow",
    429: "busy",
    503: "busy",
    529: "busy",
}


def fault_from(body: Json, status: int | None = None) -> Fault:
    """Read an error body, or an error event, which has no status of its own."""
    if isinstance(body, list) and body:
        body = body[0]
    error = (body.get("error") or body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        error = {"message": error}
    words = str(error.get("message", error.get("detail", error)))
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
        words += f": {metadata['raw']}"  # OpenRouter keeps the upstream provider's words here
    if status is None and isinstance(error.get("code"), int) and 400 <= error["code"] < 600:
        status = error["code"]
    return Fault(
        _kind(f"{error.get('type')} {error.get('code')} {words}".lower(), status), words, status=status
    )


def _kind(signs: str, status: int | None) -> Kind:
    if status in (401, 402):
        return KIND_OF_STATUS[status]
    for kind, pattern in SIGNS:
        # A limit on tokens a minute is often worded like an overflow.
        if re.search(pattern, signs) and (kind, status) != ("overflow", 429):
            return kind
    if status is None:
        return (
            "rejected"
            if re.search(r"invalid_|not_found|permission_|content_(filter|policy)", signs)
            else "down"
        )
    return KIND_OF_STATUS.get(status, "down" if status >= 500 else "rejected")
