"""Whether to ask again after a fault, and when."""

from random import uniform

from foldrun.providers.errors import Fault

DEFAULT_RETRIES = 6
LONGEST_BACKOFF = 30
REST_SECONDS = 60  # after which a provider that stayed down gets another chance
LONGEST_WAIT = 600  # past this, failing and resuming later beats holding a process open


def delay_after(fault: Fault, retries_made: int, retries: int) -> float | None:
    """Seconds to wait before the next try, or None to give up."""
    if not fault.retryable or retries_made >= retries:
        return None
    if fault.wait is not None:
        # Never early, and spread out, so that a fan-out does not come back as one wave.
        return fault.wait * uniform(1, 1.1) if fault.wait <= LONGEST_WAIT else None
    # An address that answers nothing is usually a mistake, which should be reported soon.
    first = 0.1 if not fault.reached else 0.5 if fault.kind == "busy" else 0.25
    return min(first * 2.0 ** min(retries_made, 16), LONGEST_BACKOFF) * uniform(0.75, 1)
