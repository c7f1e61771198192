"""Decides which calls are not streamed.

Reading a stream takes several times the CPU of reading a whole reply, which adds up in a fan-out. But a
proxy may cut a connection that stays silent, so only calls that have proved to be quick go without one.
"""

from collections import Counter

from foldrun.messages import ModelRequest, User
from foldrun.providers.errors import Fault

MANY = 4  # calls at once; with fewer, every call is streamed, since the CPU cost of that does not matter
PROOF = 16  # quick replies to similar requests, after which such requests are no longer streamed
QUICK_SECONDS = 15  # the slowest reply that counts as quick: a quarter of common proxies' 60 s timeout


class StreamChoice:
    """Tracks which of one model's requests are quick, grouped by system prompt and shared start of prompt."""

    def __init__(self, *, always: bool) -> None:
        self._always = always
        self._quick: Counter[int] = Counter()
        self._slow: set[int] = set()
        # One unstreamed call is tried first. The others stay streamed until it has succeeded.
        self._has_tried = self._is_proven = False

    def streams(self, request: ModelRequest, calls_at_once: int) -> bool:
        if calls_at_once < MANY:
            return True
        if self._always or (kind := _kind(request)) in self._slow or self._quick[kind] < PROOF:
            return True
        waits_for_proof, self._has_tried = self._has_tried and not self._is_proven, True
        return waits_for_proof

    def replied_unstreamed(self) -> None:
        self._is_proven = True

    def replied(self, request: ModelRequest, seconds: float) -> None:
        if seconds > QUICK_SECONDS:
            self._slow.add(_kind(request))
        else:
            self._quick[_kind(request)] += 1

    def failed_unstreamed(self, fault: Fault) -> bool:
        """Whether the server refused or garbled the call for not being streamed, so that it goes again."""
        refused = fault.kind == "rejected" and (fault.status is None or "stream" in fault.words.lower())
        self._has_tried = False
        self._always |= refused or fault.kind == "down"
        return refused


def _kind(request: ModelRequest) -> int:
    shared = next((each.shared for each in request.messages if isinstance(each, User) and each.shared), "")
    return hash((request.system, shared))
