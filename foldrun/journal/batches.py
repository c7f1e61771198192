"""What a run has sent to providers' batch APIs. It is kept among the run's texts, by its owner."""

from msgspec import Struct

from foldrun.journal.database import Statement
from foldrun.journal.records import Waiting
from foldrun.journal.store import UNFINISHED, Journal
from foldrun.journal.stored import decode, encode

STATE = "batches"
_PUT = "INSERT INTO texts VALUES (?, ?, ?) ON CONFLICT (run, name) DO UPDATE SET text = excluded.text"
# An SQL condition, true for a row of `runs` that has batches. The stored JSON omits an empty list, so testing
# how it begins is enough.
HAS_BATCHES = f"""EXISTS (SELECT 1 FROM texts
    WHERE run = runs.n AND name = '{STATE}' AND substr(text, 1, 11) = '{{"batches":')"""
_CALLS_A_TEXT = 2000  # a batch's calls are stored in chunks of this many, to avoid one huge value


class BatchedCall(Struct, frozen=True, array_like=True, gc=False):
    """What it takes to record a reply without walking to the step that asked for it."""

    step: str
    key: str
    model: str
    effort: str | None
    entry: str | None  # the index entry under which a later run finds the reply
    memory: str  # the name of the stored index of memory/ that the model is shown
    messages: int  # how many the request has
    worst: float  # the most that it can cost


class Batch(Struct, kw_only=True, omit_defaults=True):
    """It is stored before the provider hears of it, so a crash leaves something to look for."""

    token: str  # random; the id of each of its calls starts with it
    server: str
    provider: str | None  # the run's `--provider` when it was sent
    agent: str  # the agent of the batch's first call
    step: str
    count: int
    sent_at: float
    reserved: dict[str, float] = {}  # dollars, by the scope of each budget
    upload: str = ""  # the id of the file that holds its requests, where the API takes one
    id: str = ""  # empty until the provider is known to have it
    cancelled: bool = False
    collections: int = 0  # how many times recording its results has been started
    collected: bool = False  # the results are recorded, and only deleting `files` remains
    files: list[str] = []


class BatchState(Struct, kw_only=True, omit_defaults=True):
    batches: list[Batch] = []
    # By step: the cost of its first call, which is made outside a batch and has succeeded.
    proven: dict[str, float] = {}
    without_api: list[str] = []  # the servers that turned out to have no batch API
    # By server: the most calls to have queued there at once, learnt when it refused a larger batch.
    queue_limits: dict[str, int] = {}
    retried_at: int = 0  # the run's fence (ownership counter) at the last resume that retried failures

    @property
    def open(self) -> list[Batch]:
        return [batch for batch in self.batches if not batch.collected]


def state_of(journal: Journal, run: int) -> BatchState:
    return decode(journal.text(run, STATE, "{}"), BatchState)


def ended_with_batches(journal: Journal, flow: str | None = None) -> list[str]:
    """The runs that are over, while a provider still has a batch of theirs or its files."""
    sql = f"SELECT id FROM runs WHERE NOT ({UNFINISHED}) AND {HAS_BATCHES}"
    rows = journal.db.rows(sql) if flow is None else journal.db.rows(f"{sql} AND flow = ?", flow)
    return [run_id for (run_id,) in rows]


def leftovers_note(journal: Journal, run_id: str) -> list[str]:
    """For a run that is over."""
    state = state_of(journal, journal.number(run_id))
    if calls := sum(batch.count for batch in state.open):
        left = f"{calls:,} of its calls are in a batch that has not ended, and the cost leaves them out"
    elif state.batches:
        left = "the provider still has a batch's files"
    else:
        return []
    return [f"{left}; `foldrun stop {run_id}`, the flow's next run or `foldrun serve` sees to that"]


def save_state(run: int, state: BatchState) -> Statement:
    return _PUT, (run, STATE, encode(state))


def calls_of(journal: Journal, run: int, batch: Batch) -> list[BatchedCall]:
    texts = (journal.text(run, name) for name in _names(batch).values())
    return [call for text in texts for call in decode(text, list[BatchedCall])]


def save_calls(run: int, batch: Batch, calls: list[BatchedCall]) -> list[Statement]:
    return [(_PUT, (run, name, encode(calls[at : at + _CALLS_A_TEXT]))) for at, name in _names(batch).items()]


def delete_calls(run: int, batch: Batch) -> list[Statement]:
    return [("DELETE FROM texts WHERE run = ? AND name = ?", (run, name)) for name in _names(batch).values()]


def _names(batch: Batch) -> dict[int, str]:
    return {at: f"batch {batch.token} {at}" for at in range(0, batch.count, _CALLS_A_TEXT)}


def waiting_batches(journal: Journal, run: int) -> list[Waiting]:
    return [_waiting(batch) for batch in state_of(journal, run).open]


def _waiting(batch: Batch) -> Waiting:
    calls = "1 call" if batch.count == 1 else f"{batch.count:,} calls"
    where = f" in {batch.id}" if batch.id else ", which the provider has not yet acknowledged"
    return Waiting(
        id=batch.id or batch.token, agent=batch.agent, step=batch.step, kind="batch", preview=calls + where
    )
