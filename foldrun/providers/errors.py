"""Why a model call failed: its kind, which decides what happens next, and the words for the user."""

import re
from typing import Literal
from urllib.parse import urlsplit

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.providers.target import Target

FaultKind = Literal["auth", "quota", "busy", "down", "overflow", "rejected"]

# Matched in order against an error's type, code and message. They take precedence over the HTTP status, which
# providers use inconsistently.
KIND_PATTERNS: dict[FaultKind, str] = {
    "quota": r"insufficient_quota|credit.balance|spend(ing)?.limit|billing_(error|hard_limit)"
    r"|insufficient (balance|credits)|reached your specified .{0,20}usage limits"
    r"|(key|budget) limit exceeded",
    "busy": r"rate_limit|overloaded_error",
    "overflow": r"context_length_exceeded|exceed_context_size|request_too_large"
    r"|context window|maximum context length|available context size|context size has been exceeded"
    r"|input token count|reduce the length|(prompt|input) (is )?too long|maximum prompt length"
    r"|too much media|too many images|maximum of \d+ pdf pages"
    r"|(exceeds?|longer than|greater than) (the )?(model.s )?context (length|limit)",
    "auth": r"authentication_error|invalid_api_key|api key not valid|pass a valid api key|incorrect api key"
    r"|organization has been disabled",
    "down": r"tool_use_failed",  # the model garbled a tool call, and may not the next time
}
# Matches a daily or monthly quota that is used up. Google names the period only in the quota's id, such as
# GenerateRequestsPerDayPerProjectPerModel.
SPENT_PERIOD = r"(per.?|by)(day|month)|(daily|monthly) (\w+ )?(limit|quota)"
# Matches a request that by itself exceeds the limit on tokens per minute, so that waiting cannot help.
OVER_ALLOWANCE = r"request too large.*limit (\d+), requested (\d+)"
# Matches a per-minute rate limit. Bedrock says only "too many tokens", and names no period.
PER_MINUTE = r"per.?min|too many tokens"
# OpenRouter holds credit back for the calls under way, and answers 402 until they have ended.
CREDIT_HELD = r"in.flight.budget.exhausted|current in-flight requests"
# Matches a content filter's refusal of one prompt. OpenRouter sends it with status 403, which must not be
# taken for a bad API key.
FILTERED = r"content.(filter|policy|management)|(input|prompt) was flagged|request blocked: "
STATED_WAIT = (
    r"(?:(?:retry|try again) (?:in|after) |please wait |retrydelay\W+)"
    r"((?:\d+(?:\.\d+)?(?:ms|h|m|s| s(?=econd)))+)"
)
SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
REJECTION_PATTERN = r"invalid_|not_found|permission_|content_(filter|policy)"  # for an error with no status
KIND_OF_STATUS: dict[int, FaultKind] = {
    **dict.fromkeys((401, 403), "auth"),
    402: "quota",
    **dict.fromkeys((408, 409), "down"),
    413: "overflow",
    **dict.fromkeys((429, 503, 529), "busy"),
}
LONGEST_QUOTE = 600
# What reading a reply raises when its JSON has another shape than its format says.
SHAPE_ERRORS = (LookupError, TypeError, AttributeError, ValueError, RecursionError)
HEADLINES = {
    "auth": "refused the key",
    "quota": "is out of credit",
    "busy": "is busy",
    "down": "failed",
    "overflow": "says the prompt is too long",
    "rejected": "rejected the request",
}


class ProviderError(UserError):
    """A model call that has failed for good."""

    def __init__(self, kind: FaultKind, message: str, hint: str = "", *, every_model: bool = False) -> None:
        super().__init__(message, hint)
        self.kind = kind
        self.every_model = every_model  # whether the provider's other models would fail alike


class Fault(Exception):
    """One failed try. `words` are the provider's own, or the network's."""

    def __init__(
        self, kind: FaultKind, words: str, *, status: int | None = None, reached: bool = True, hint: str = ""
    ) -> None:
        super().__init__(words)
        self.kind = kind
        self.words = words
        self.status = status
        self.reached = reached  # False when no connection was made
        self.hint = hint  # for a fault whose kind does not tell the fix
        self.retryable = kind in ("busy", "down")
        self.wait: float | None = None  # the seconds that the provider asked for
        self.per_minute = kind == "busy" and bool(re.search(PER_MINUTE, words.lower()))


def unexpected_format(why: str) -> Fault:
    return Fault("rejected", f"the reply is not in the expected format ({why})")


def fault_from(body: Json, status: int | None = None) -> Fault:
    """Read an error body, or an error event, which has no status of its own."""
    if isinstance(body, list) and body:
        body = body[0]
    error = (body.get("error") or body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        error = {"message": error}
    words = str(error.get("message", error.get("detail", error)))
    metadata = error["metadata"] if isinstance(error.get("metadata"), dict) else {}
    if metadata.get("raw"):
        words += f": {metadata['raw']}"  # OpenRouter keeps the upstream provider's words here
    if status is None and isinstance(error.get("code"), int) and 400 <= error["code"] < 600:
        status = error["code"]
    labels = error.get("type"), error.get("code"), metadata.get("reason")
    text = " ".join([*map(str, labels), words]).lower()
    kind = _classify(text, status)
    details = f"{text} {error.get('details')}".lower()
    if kind == "busy" and re.search(SPENT_PERIOD, details):
        hint = "its allowance for the day or month is spent: resume the run once that is renewed or raised"
        return Fault("quota", words, status=status, hint=hint)
    if re.search(OVER_ALLOWANCE, text):
        hint = "one request is over the account's tokens a minute: send less, or raise that limit"
        return Fault("overflow", words, status=status, hint=hint)
    fault = Fault(kind, words, status=status)
    if fault.retryable and (stated := re.search(STATED_WAIT, details)):
        parts = re.findall(r"([\d.]+) ?(\D+)", stated[1])
        fault.wait = sum(float(number) * SECONDS_IN[unit] for number, unit in parts)
    return fault


def _classify(text: str, status: int | None) -> FaultKind:
    if re.search(CREDIT_HELD, text):
        return "busy"
    if status == 403 and re.search(FILTERED, text):
        return "rejected"
    if status in (401, 402, 413):
        return KIND_OF_STATUS[status]
    for kind, pattern in KIND_PATTERNS.items():
        # A rate limit on tokens is often worded like a prompt that is too long, so a 429 is never taken for
        # an overflow.
        if re.search(pattern, text) and (kind, status) != ("overflow", 429):
            return kind
    if status is None:
        return "rejected" if re.search(REJECTION_PATTERN, text) else "down"
    return KIND_OF_STATUS.get(status, "down" if status >= 500 else "rejected")


def describe(fault: Fault, target: Target) -> str:
    words = fault.words
    for secret in target.secrets:  # masked before the text is shortened, which could leave half a key
        words = words.replace(secret, "***") if len(secret) >= 8 else words
    words = " ".join("".join(c if c.isprintable() else " " for c in words[: 4 * LONGEST_QUOTE]).split())
    if len(words) > LONGEST_QUOTE:
        words = words[:LONGEST_QUOTE] + "…"
    host = urlsplit(target.base_url).netloc
    if not fault.reached:
        return f"cannot reach {target.name}{f' at {host}' if host and host != target.name else ''}: {words}"
    status = f" (HTTP {fault.status})" if fault.status else ""
    headline = "has no allowance left" if fault.kind == "quota" and fault.hint else HEADLINES[fault.kind]
    return f"{target.name} {headline}{status}{f': {words}' if words else ''}"


def final_error(fault: Fault, target: Target, model_id: str, tries: int) -> ProviderError:
    message = describe(fault, target) + (f" (tried {tries} times)" if tries > 1 else "")
    # A lack of credit affects all of the account's models, but a daily quota affects only one model.
    no_credit = fault.kind == "quota" and not fault.hint
    every_model = not fault.reached or no_credit or (fault.kind == "auth" and fault.status != 403)
    return ProviderError(fault.kind, message, _hint(fault, target, model_id), every_model=every_model)


def _hint(fault: Fault, target: Target, model_id: str) -> str:
    known = (hint for words, hint in target.preset.hints.items() if words in fault.words.lower())
    if hint := fault.hint or next(known, ""):
        return hint
    if not fault.reached:
        if "certificate" in fault.words.lower():
            return "if a private authority signed it, name that authority's file in SSL_CERT_FILE"
        return "check that the server is running, and the provider's base_url and any proxy variables"
    match fault.kind:
        case "auth" if target.key_source:
            return f"check the key in {target.key_source}, and that it may use {model_id}"
        case "auth":
            return "no key was sent to this address: give the provider `token: ${NAME}`"
        case "quota":
            return "add credit or raise the spending limit, then resume the run"
        case "overflow" if target.is_embedded:
            return "the embedded model's window is small: send less, or set an API key for a hosted model"
        case "overflow":
            return f"send less (try `context: previous`), or use a model with a larger window than {model_id}"
        case "busy" | "down" if fault.wait:
            return f"it asks for a wait of {fault.wait:.0f} s; resume the run after that"
        case "busy":
            return "resume the run later, or lower the provider's `concurrency:`"
        case "down":
            return "resume the run once the provider has recovered"
    if fault.status is not None and fault.status < 400:
        return "redirects are not followed, so that the key stays with its host; correct base_url"
    if "max_tokens" in fault.words:
        return "set a lower output cap on the provider, such as `params: {max_tokens: 4096}`"
    if fault.status in (404, 405) or "expected format" in fault.words:
        return f"check the model id {model_id}, the base_url (often ending /v1) and `format: {target.format}`"
    if re.search(FILTERED, fault.words.lower()):
        return "the provider's filter refused the prompt: change it, or the filter's settings"
    if field := next((field for field in target.settings.params if field in fault.words), None):
        return f"correct or remove `{field}` in the provider's `params:`"
    if re.search(r"support\w* (tool|function)|tool.(choice|call.parser)|--jinja", fault.words):
        return f"use a model that can call tools, or start the server of {model_id} with tool calling on"
    suspects = [f"the model id {model_id}"] if "model" in fault.words.lower() else []
    suspects += ["the provider's `params:`"] if target.settings.params else []
    return f"check {' and '.join(suspects)}" if suspects else "the step's trace shows what was sent"
