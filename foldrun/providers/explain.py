"""A fault in the words that a user reads."""

from urllib.parse import urlsplit

from foldrun.providers.errors import Fault, ProviderError
from foldrun.providers.target import Target

LONGEST_QUOTE = 600
HEADLINES = {
    "auth": "refused the key",
    "quota": "is out of credit",
    "busy": "is busy",
    "down": "failed",
    "overflow": "says the prompt is too long",
    "rejected": "rejected the request",
}


def describe(fault: Fault, target: Target) -> str:
    words = fault.words
    for secret in target.secrets:  # before the cut, which could leave half a key for the mask to miss
        words = words.replace(secret, "***") if len(secret) >= 8 else words
    words = " ".join("".join(c if c.isprintable() else " " for c in words[: 4 * LONGEST_QUOTE]).split())
    if len(words) > LONGEST_QUOTE:
        words = words[:LONGEST_QUOTE] + "…"
    host = urlsplit(target.base_url).netloc
    if not fault.reached:
        return f"cannot reach {target.name}{f' at {host}' if host and host != target.name else ''}: {words}"
    status = f" (HTTP {fault.status})" if fault.status else ""
    return f"{target.name} {HEADLINES[fault.kind]}{status}{f': {words}' if words else ''}"


def final_error(fault: Fault, target: Target, model_id: str, tries: int) -> ProviderError:
    message = describe(fault, target) + (f" (tried {tries} times)" if tries > 1 else "")
    every_model = not fault.reached or fault.kind == "quota" or (fault.kind == "auth" and fault.status != 403)
    return ProviderError(fault.kind, message, _hint(fault, target, model_id), every_model=every_model)


def _hint(fault: Fault, target: Target, model_id: str) -> str:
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
    return f"check the model id {model_id}" + (
        " and the provider's `params:`" if target.settings.params else ""
    )
