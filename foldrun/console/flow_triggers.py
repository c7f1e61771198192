"""What a flow's page says of its triggers: what each waits for, what stops it, and how past fires ended."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from cronsim import CronSim, CronSimError
from msgspec import Struct

from foldrun.diagnostics import Diagnostic, UserError
from foldrun.journal import triggers
from foldrun.journal.records import RunSummary
from foldrun.journal.store import Journal, NoSuchRun
from foldrun.runs.read import summary
from foldrun.system.secrets import Secrets
from foldrun.workspace.keys import Settings
from foldrun.workspace.parsing.definitions import Definition

_ENDINGS = {"completed": "completes", "failed": "fails", "any": "completes or fails"}


class TriggerView(Struct, kw_only=True):
    kind: triggers.TriggerKind
    rule: str = ""  # the cron line, the flow that it follows, or the signature's scheme
    meaning: str = ""
    next_at: float | None = None
    obstacles: list[str] = []  # why it cannot start the flow now


class FireView(Struct):
    fire: triggers.Fire
    run: RunSummary | None  # None if the trigger started no run, or the run has been pruned


def triggers_of(
    root: Path, definition: Definition, zone: str, next_at: float | None, findings: Sequence[Diagnostic]
) -> Iterator[TriggerView]:
    """Each comes with the errors on its own keys."""
    settings = definition.settings

    def errors_at(*keys: str) -> list[str]:
        lines = {key: settings.by_key[key] for key in keys if key in settings}.values()
        spans = {(span.path, span.line) for each in lines for span in (each.span, each.key_span)}
        found = (f for f in findings if f.severity == "error" and (f.span.path, f.span.line) in spans)
        return [finding.message for finding in found]

    if cron := settings.schedule:
        obstacles = errors_at("schedule", "timezone") or ([] if next_at else ["its schedule never comes due"])
        meaning = f"{_in_words(cron)}, {zone} time"
        yield TriggerView(kind="schedule", rule=cron, meaning=meaning, next_at=next_at, obstacles=obstacles)
    if settings.trigger == "webhook":
        obstacles = [*errors_at("trigger", "signature", "signing-secret"), *_unset_secret(root, settings)]
        yield TriggerView(kind="webhook", rule=settings.signature or "", obstacles=obstacles)
    if after := settings.after:
        ending = _ENDINGS[settings.on or "completed"]
        yield TriggerView(kind="after", rule=after.name, meaning=ending, obstacles=errors_at("after"))


def fires_of(
    journal: Journal, flows: Sequence[str], limit: int, before: int | None = None
) -> Iterator[FireView]:
    for fire in triggers.newest_fires(journal, limit, flows, before):
        run = None
        if fire.run:
            with suppress(NoSuchRun):
                run = summary(journal, fire.run)
        yield FireView(fire, run)


def _in_words(cron: str) -> str:
    try:
        return CronSim(cron, datetime.now()).explain()
    except (CronSimError, ValueError):
        return "Not a schedule"


def _unset_secret(root: Path, settings: Settings) -> Iterator[str]:
    try:
        Secrets(root).expand(settings.signing_secret or "")
    except UserError as error:
        yield f"{error.message} on the server, so every delivery is refused"
