"""Finished runs written straight into a journal, for the lists that show many."""

from foldrun.journal.stored import RunSpec


def add_run(journal, flow="main", *, status="completed", at=1e9, cost=0.0, unpriced=0, by="ann", **spec):
    """`spec` has further fields of RunSpec. The ids count up, and start with their number."""
    number = (journal.db.value("SELECT max(n) FROM runs") or 0) + 1
    run_id, origin = f"{number:06}abcdef", by if by == "command line" else f"server: {by}"
    spec = RunSpec(target=f"flow:{flow}", date="", origin=origin, stated=list(spec.get("inputs", ())), **spec)
    journal.create(run_id, flow, spec, {})
    sql = "UPDATE runs SET status = ?, started_at = ?, ended_at = ?, cost = ?, unpriced = ? WHERE id = ?"
    journal.db.change(sql, status, at, at + 5, cost, unpriced, run_id)
    return run_id
