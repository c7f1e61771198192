"""What has been decided at a run's gates, and why a run could not act on it."""

from foldrun.journal.events import Decision
from foldrun.journal.keys import StepKey
from foldrun.journal.records import Decided, Waiting
from foldrun.journal.store import UNFINISHED, Journal
from foldrun.journal.stored import decode, encode

_STALL = "stall"


def decided_gates(journal: Journal, run: int) -> list[tuple[Waiting, Decision]]:
    """In the order in which they were asked."""
    sql = "SELECT question, decision FROM gates WHERE run = ? AND decision IS NOT NULL ORDER BY seq"
    return [(decode(gate, Waiting), decode(said, Decision)) for gate, said in journal.db.rows(sql, run)]


def expired_steps(journal: Journal, run: int) -> list[StepKey]:
    """The steps whose gate expired, and was not decided in a later round."""
    gates = [(StepKey(gate.step), decision) for gate, decision in decided_gates(journal, run)]
    last = {step.without_rounds: (step, decision) for step, decision in gates}
    return [step for step, decision in last.values() if decision.verdict == "expired"]


def rejected_steps(journal: Journal, run: int) -> list[str]:
    """The steps that met a rejection, including one that the run kept from an earlier run."""
    rows = journal.db.rows("SELECT step, data FROM events WHERE run = ? AND kind = 'gate'", run)
    return [step for step, data in rows if decode(data, Decision).verdict == "rejected"]


def decisions_of(journal: Journal, run: int) -> list[Decided]:
    """Those that a rerun kept from an earlier run, then its own."""
    found: list[tuple[str, str, Decision]] = []
    if journal.db.row("SELECT 1 FROM runs WHERE n = ? AND lineage != id", run):
        rows = journal.db.rows(
            "SELECT step, data FROM events WHERE run = ? AND kind = 'gate' ORDER BY seq", run
        )
        found += [("", step, said) for step, data in rows if (said := decode(data, Decision)).reused]
    found += [(gate.id, gate.step, said) for gate, said in decided_gates(journal, run)]
    return [
        Decided(gate, step, it.verdict, it.words, it.author, it.at, it.reused) for gate, step, it in found
    ]


def save_stall(journal: Journal, run_id: str, reason: str) -> None:
    """The reason is kept with the run's fence, so it lapses as soon as any process takes the run over."""
    journal.put_texts(journal.number(run_id), **{_STALL: encode([journal.fence(run_id), reason])})


def stall_of(journal: Journal, run_id: str) -> str | None:
    if not (text := journal.text(journal.number(run_id), _STALL, "")):
        return None
    fence, reason = decode(text, tuple[int, str])
    return reason if fence == journal.fence(run_id) else None


def stalled_runs(journal: Journal) -> list[str]:
    has_stalled = "EXISTS (SELECT 1 FROM texts WHERE run = runs.n AND name = ?)"
    sql = f"SELECT id FROM runs WHERE {UNFINISHED} AND listed = 1 AND {has_stalled}"
    return [run_id for (run_id,) in journal.db.rows(sql, _STALL) if stall_of(journal, run_id)]
