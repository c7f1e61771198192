"""Reports a flow that a trigger or a cron job cannot start, to the channels of `notify:` and in the log."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from foldrun.check import checked_plan
from foldrun.diagnostics import CheckFailed, UserError
from foldrun.journal import notifications as outbox
from foldrun.journal import queries, triggers
from foldrun.journal.store import Journal
from foldrun.runs.notifications import LONGEST_CAUSE, REPEAT_SECONDS, send_pending, stored_notify
from foldrun.runs.request import RunRequest
from foldrun.system.channels import inert
from foldrun.system.secrets import Secrets
from foldrun.triggers.flow_files import AllFlowSettings, flow_files
from foldrun.workspace.names import VARIABLE, fold

BROKEN = "broken flow"
SETTLE_SECONDS = 2  # the wait after an edit before checking a flow, as the file may be half written
CHECKS_PER_POLL = 5
log = logging.getLogger("foldrun.triggers")


def reason_of(error: UserError) -> str:
    if not isinstance(error, CheckFailed):
        return error.message
    first = next(finding for finding in error.findings if finding.severity == "error")
    return f"{BROKEN}: {first.span.path}:{first.span.line}: {first.message}; see `foldrun check`"


def report(journal: Journal, flow: str, reason: str) -> None:
    """Call it inside a transaction. A kind of reason is not repeated until the flow has started again."""
    flows, (serial, last_run) = flow_files(journal.root).current(), outbox.last_run(journal, flow)
    notify = flows.notify(flow)
    if not notify and last_run and flows.may_hide_notify(flow):
        notify = stored_notify(journal, last_run, flow)
    to = notify.channels_for("failed") if notify else ()
    # An unreadable .env may be the very error being reported, so it must not stop the report.
    with suppress(UserError):
        (secrets := Secrets(journal.root)).declare(VARIABLE.findall(" ".join(to)))
        reason = secrets.mask(reason)
    line, now = inert(reason, LONGEST_CAUSE), time.time()
    notification = outbox.Notification(
        flow=flow, event="failed", lines=[line], command="foldrun check", to=to
    )
    subject = f"{flow}: {line.partition(':')[0]}"
    is_new = journal.db.run(outbox.add(notification, subject, serial, now, since=now - REPEAT_SECONDS))
    if is_new and log.hasHandlers():  # a command has no handler, and prints the error itself
        log.warning("%r cannot start: %s", flow, line)


async def report_command(root: Path, request: RunRequest, error: UserError) -> None:
    """For a `foldrun run` whose error nobody is there to read."""
    flows, name = flow_files(root).current(), Path(request.target.removeprefix("flow:")).name
    name = found.name if (found := flows.by_alias.get(fold(name))) else name
    if not flows.notify(name) and not (flows.may_hide_notify(name) and (root / ".foldrun").is_dir()):
        return
    with suppress(UserError), closing(Journal(root)) as journal:  # the journal may be what refused the run
        if not (request.id and queries.exists(journal, request.id)):
            with journal.db.transaction():
                report(journal, name, reason_of(error))
            await send_pending(journal)


class EditedSchedules:
    """Checks a scheduled flow once it has been edited, so that nobody learns of a mistake the night after."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._edited_at: dict[str, float] = {}

    def note(self, before: AllFlowSettings | None, after: AllFlowSettings, now: float) -> None:
        """Call it before the triggers are registered anew: an edit may have misspelt `schedule:` itself."""
        known = {*triggers.registered(self._journal), *after.triggers()}
        for name in {each.flow for each in known if each.kind == "schedule"} & after.by_name.keys():
            old, new = before and before.by_name.get(name), after.by_name[name]
            # `is not` detects any edit: each change to the file, even to its steps alone, makes a new
            # settings object.
            if not old or old.settings is not new.settings or old != new:
                self._edited_at[name] = now

    async def check(self, now: float) -> None:
        settled = (name for name, at in self._edited_at.items() if abs(now - at) >= SETTLE_SECONDS)
        for name in list(islice(settled, CHECKS_PER_POLL)):
            del self._edited_at[name]
            try:
                await asyncio.to_thread(checked_plan, self._journal.root, f"flow:{name}")
            except UserError as error:
                with self._journal.db.transaction():
                    report(self._journal, name, reason_of(error))
            else:
                outbox.forget(self._journal, f"{name}: {BROKEN}")
