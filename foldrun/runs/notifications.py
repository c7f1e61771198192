"""Tells the channels of `notify:` that a run has failed, waits for a person or has completed."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.run import Run
from foldrun.journal import control
from foldrun.journal import notifications as outbox
from foldrun.journal.notifications import Notification, Pending
from foldrun.journal.records import RunStatus, Waiting
from foldrun.journal.store import Journal
from foldrun.journal.stored import Ending
from foldrun.runs.control import VERBS
from foldrun.runs.read import NOT_ENDED
from foldrun.system import channels
from foldrun.system.channels import inert
from foldrun.system.secrets import Secrets
from foldrun.workspace.keys import notify_of
from foldrun.workspace.names import VARIABLE
from foldrun.workspace.plan import Notify
from foldrun.workspace.resolving.index import Workspace

if TYPE_CHECKING:
    from apprise import NotifyBase

URL_VARIABLE = "FOLDRUN_PUBLIC_URL"
# These limits keep a message within the 1,000 characters that Microsoft Teams accepts.
LONGEST_CAUSE, LONGEST_QUESTION, LONGEST_NAME, QUESTIONS_SHOWN = 500, 180, 80, 3
# Other senders wait this long, so that the run's own process sends first and can show the user a failure to
# send.
OWNER_GRACE_SECONDS = 10
# How long an unsent message stays valid. With no server, only the next run sends it, which may be after a
# weekend.
STALE_SECONDS = 3 * 86400
RETRY_SECONDS = (30, 120, 600, 3600, 6 * 3600)
# How often a persistent fault is reported again. It is under a day, so that a nightly flow's fault is
# reported every night.
REPEAT_SECONDS = 12 * 3600
_EVENTS = {"failed": "failed", "parked": "waiting", "completed": "completed"}  # by status
_STATES = {"waiting": "is waiting", "stalled": "cannot go on"}
_KINDS = {"failed": "failure", "stalled": "failure", "waiting": "warning", "completed": "success"}
_WANTED = {"ask": "an answer", "event": "an event", "pause": "a person to resume it"}
log = logging.getLogger("foldrun.notifications")


def queue(run: Run, status: RunStatus, ending: Ending) -> None:
    """Call this just before the ending is written, so that no crash can record that and lose this."""
    notify, run_id = run.plan.flow.notify, run.log.id
    event = _EVENTS.get(status, "")
    if not notify or not notify.channels_for(event):
        return
    run.folder.secrets.declare(VARIABLE.findall(" ".join(notify.to)))
    serial, lines, command = ending.count, [], f"foldrun status {run_id}"
    if event == "waiting":
        waiting = control.waiting_gates(run.log.journal.db, run.log.number)
        gates = [gate for gate in waiting if gate.id in run.report.open_gates and gate.kind != "wait"]
        serials = outbox.gate_serials(run.log.journal, run.log.number)
        # The newest gate's number identifies this notification, so none is repeated: a message that covered
        # that gate also covered the older ones.
        if not (serial := max((serials.get(gate.id, 0) for gate in gates), default=0)):
            return
        lines = list(_questions(run, gates))
        if len(gates) == 1:
            verb = VERBS[gates[0].kind][0]
            # With the gate's id, an old message cannot decide a gate that the run has reached since.
            command += f", then foldrun {verb} {run_id} --gate {gates[0].id}"
            if verb != "approve":
                command += " TEXT"
    elif ending.error:
        lines = [inert(run.mask(ending.error), LONGEST_CAUSE)]
    notification = Notification(
        flow=run.plan.flow.name, run=run_id, event=event, lines=lines, command=command, to=notify.to
    )
    run.log.queue(outbox.add(notification, f"{run_id} {event}", serial, time.time()))


def queue_stall(journal: Journal, run_id: str, error: Exception) -> None:
    """For a run that a server cannot continue. It has not failed, but it needs a person as much."""
    spec, flow = journal.spec(run_id), journal.summary(run_id).flow
    notify = stored_notify(journal, run_id, flow)
    if spec.test or spec.replay or not (to := notify.channels_for("failed") if notify else ()):
        return
    (secrets := Secrets(journal.root)).declare([*spec.secrets, *VARIABLE.findall(" ".join(to))])
    lines, now = [inert(secrets.mask(str(error)), LONGEST_CAUSE)], time.time()
    notification = Notification(
        flow=flow, run=run_id, event="stalled", lines=lines, command=f"foldrun resume {run_id}", to=to
    )
    journal.db.run(outbox.add(notification, f"{run_id} stalled", 0, now, since=now - REPEAT_SECONDS))


def stored_notify(journal: Journal, run_id: str, flow: str) -> Notify | None:
    """The `notify:` that the run started with."""
    workspace = Workspace(journal.root, snapshot=journal.sources(run_id))
    own = [workspace.definition("flow", entry.path).settings for entry in workspace.find("flow", flow)]
    return notify_of(*own, workspace.defaults.settings)


def _questions(run: Run, gates: list[Waiting]) -> Iterator[str]:
    """What a gate shows of the work stays out, since a channel may have more readers than the run."""
    alike = Counter((gate.agent, gate.kind, gate.question) for gate in gates)
    shown = list(alike.items())[:QUESTIONS_SHOWN]
    for (agent, kind, question), count in shown:
        times = f" ({count:,} times)" if count > 1 else ""
        line = f"{agent} waits for {_WANTED.get(kind, 'approval')}{times}"
        yield inert(run.mask(f"{line}: {question}" if question else line), LONGEST_QUESTION)
    if others := len(gates) - sum(count for _, count in shown):
        yield f"and {others:,} more"


async def send_pending(journal: Journal, own_run: str = "") -> None:
    """Send the messages of that run, and those that another process has left behind."""
    now, secrets = time.time(), Secrets(journal.root)
    await asyncio.gather(
        *(
            _send(journal, due, secrets, own_run)
            for due in outbox.pending(journal, now - STALE_SECONDS, now)
            if due.notification.run in (own_run, "") or due.at < now - OWNER_GRACE_SECONDS
        )
    )


async def _send(journal: Journal, due: Pending, secrets: Secrets, own_run: str) -> None:
    sent, urls, problems = due.notification, {}, []
    for index, written in enumerate(sent.to, 1):
        try:
            urls[label_of(written, index)] = secrets.expand(written)
        except UserError as error:
            problems.append(f"{label_of(written, index)}: {error.message}")
    # No URL could be resolved here. The message stays in the outbox, for a server that has the variables.
    if not urls:
        for problem in problems if own_run and sent.run == own_run else ():
            _note(journal, sent, f"was not sent to {problem}")
        return
    services: dict[tuple[str, int], NotifyBase] = {}
    for label, url in urls.items():
        try:
            found = await asyncio.to_thread(channels.services_of, url)
            services |= {(label, index): each for index, each in enumerate(found)}
        except UserError as error:
            problems.append(f"{label}: {error.message}")
    if outbox.claim(journal, due) and _is_still_so(journal, due):
        for problem in problems:
            _note(journal, sent, f"was not sent to {problem}")
        await _post(journal, due, services)


async def _post(journal: Journal, due: Pending, services: "dict[tuple[str, int], NotifyBase]") -> None:
    sent = due.notification
    title, body = _message(sent)
    keys = [key for key in services if not sent.untold or key in sent.untold]
    faults = await asyncio.gather(
        *(channels.send(services[key], title, body, _KINDS[sent.event]) for key in keys)
    )
    untold = tuple(key for key, fault in zip(keys, faults, strict=True) if fault and fault.may_retry)
    if untold and sent.tries < len(RETRY_SECONDS):
        again = replace(sent, tries=sent.tries + 1, untold=untold)
        outbox.put_back(journal, due.number, again, time.time() + RETRY_SECONDS[sent.tries])
    for (label, _), fault in zip(keys, faults, strict=True):
        if fault:
            _note(journal, sent, f"was not sent to {label}: {fault.words}")
        elif sent.tries:
            _note(journal, sent, f"was sent to {label} on a later try")


def _note(journal: Journal, sent: Notification, what: str) -> None:
    # Only a server has a log handler. Elsewhere the run's closing summary shows the note, so it is logged
    # only if there is no run.
    if log.hasHandlers() or not sent.run:
        log.warning("%s: a notification %s", f"run {sent.run}" if sent.run else sent.flow, what)
    outbox.add_note(journal, sent.run, f"a notification {what}")


def label_of(written: str, index: int) -> str:
    """Names a channel without showing its URL."""
    return written if VARIABLE.fullmatch(written) else f"channel {index}"


def _is_still_so(journal: Journal, due: Pending) -> bool:
    sent = due.notification
    if not sent.run:  # a late message that a flow could not start is dropped if the flow has run since
        is_late = sent.tries or due.at < time.time() - RETRY_SECONDS[0]
        return not is_late or outbox.last_run(journal, sent.flow)[0] <= due.serial
    # A running run may still have waiting gates, since deciding just one gate resumes it.
    if sent.event == "waiting":
        gates = control.waiting_gates(journal.db, journal.number(sent.run))
        is_live = journal.summary(sent.run).status in ("parked", "running")
        return is_live and any(gate.kind != "wait" for gate in gates)
    statuses = NOT_ENDED if sent.event == "stalled" else (sent.event,)
    return journal.summary(sent.run).status in statuses


def _message(sent: Notification) -> tuple[str, str]:
    """The title and the body. Some services show no title, so the body repeats it."""
    flow = inert(sent.flow, LONGEST_NAME)
    state = _STATES.get(sent.event, sent.event) if sent.run else "could not start"
    first = f"Run {sent.run} of {flow} {state}." if sent.run else f"The flow {flow} {state}."
    last = f"In the workspace: {sent.command}"
    if (base := os.environ.get(URL_VARIABLE, "").rstrip("/")) and sent.run:
        last = f"{base}/console/runs/{sent.run}"
    return f"foldrun: {flow} {state}", "\n".join([first, *sent.lines, last])
