"""Rules for what starts a flow by itself, and for who is told how its run went."""

import re
from collections.abc import Iterator

from foldrun.diagnostics import Diagnostic, Severity
from foldrun.workspace.keys import Setting, Settings
from foldrun.workspace.names import quoted, suggest
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.schemas import required_inputs


def of_triggers(definition: Definition) -> Iterator[Diagnostic]:
    settings = definition.settings
    if settings.schedule:
        yield from _schedule(settings.by_key["schedule"])
    if settings.timezone:
        yield from _timezone(settings.by_key["timezone"])
    # In a file with other findings, a key that seems to be missing may only be misspelt.
    if not definition.findings:
        for key, message, hint, severity in _missing_partners(settings):
            yield Diagnostic("incomplete-trigger", settings.by_key[key].key_span, message, hint, severity)


def idle_triggers(definition: Definition, followed_path: str | None) -> Iterator[Diagnostic]:
    """Triggers that can never start the flow. A person still can, so these findings do not stop a run."""
    settings = definition.settings
    keys = [key for key in ("schedule", "after") if settings.get(key)]
    if settings.trigger == "webhook":
        keys.append("trigger")
    if needed := ", ".join(map(quoted, required_inputs(settings.inputs or {}))):
        for key in keys:
            what = "a webhook" if key == "trigger" else f"{key}:"
            message = f"{what} gives no inputs, so it can never start this flow, which needs {needed}"
            span = settings.by_key[key].key_span
            yield Diagnostic("idle-trigger", span, message, "give each input a default")
    if followed_path == definition.path:
        message = "this flow follows itself, and every such fire is refused as a cycle"
        yield Diagnostic("idle-trigger", settings.by_key["after"].key_span, message, "name another flow")


def _schedule(schedule: Setting) -> Iterator[Diagnostic]:
    from datetime import datetime

    from cronsim import CronSim, CronSimError

    fields = len(schedule.value.split())
    try:
        if fields != 5:  # cronsim would accept a sixth field, as seconds
            noun = "field" if fields == 1 else "fields"
            raise CronSimError(f"it has {fields} {noun}, not five")
        CronSim(schedule.value, datetime.now())
    except (CronSimError, ValueError) as error:
        message = f"{quoted(schedule.value)} is not a cron line: {str(error).lower()}"
        hint = 'give minute, hour, day, month and weekday, as in "0 9 * * mon", or a word such as @daily'
        yield Diagnostic("bad-cron", schedule.span, message, hint)


def _timezone(zone: Setting) -> Iterator[Diagnostic]:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

    try:
        ZoneInfo(zone.value)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        hint = suggest(zone.value, sorted(available_timezones()), "write a name such as Europe/Oslo or UTC")
        yield Diagnostic("bad-timezone", zone.span, f"no time zone is named {quoted(zone.value)}", hint)


def _missing_partners(settings: Settings) -> Iterator[tuple[str, str, str, Severity]]:
    of_webhooks = [key for key in ("signature", "signing-secret", "idempotency") if key in settings]
    if "signature" in settings and "signing-secret" not in settings:
        hint = "add signing-secret: ${NAME}"
        yield "signature", "a signature cannot be verified without a secret", hint, "error"
    elif "signing-secret" in settings and "signature" not in settings:
        hint = "add signature: with github, stripe, slack, standard or hmac"
        yield "signing-secret", "without signature:, no delivery is verified with this secret", hint, "error"
    elif of_webhooks and settings.trigger != "webhook":
        message = f"{of_webhooks[0]}: has no effect, since no webhook starts this flow"
        yield of_webhooks[0], message, "add trigger: webhook", "warning"
    needed = {"schedule": "schedule", "flow": "after"}.get(settings.trigger or "")
    if needed and needed not in settings:
        yield "trigger", f"nothing starts this flow without {needed}:", f"add {needed}:", "error"
    elif settings.trigger == "manual" and (key := next(filter(settings.get, ("schedule", "after")), None)):
        yield "trigger", f"{key}: starts this flow in spite of trigger: manual", "remove one", "warning"
    elif "on" in settings and "after" not in settings:
        hint = "indent it under notify:, beside to:" if "notify" in settings else "add after: [[flow]]"
        yield "on", "on: starts nothing without after:", hint, "warning"


def of_channels(definition: Definition, defaults: Definition) -> Iterator[Diagnostic]:
    if not (notify := definition.settings.notify) or notify.events == ():
        return
    span, inherited = definition.settings.by_key["notify"].key_span, defaults.settings.notify
    if definition.kind == "flow" and not notify.to and not (inherited and inherited.to):
        hint = "add to: with a channel's URL, here or in AGENTS.md"
        yield Diagnostic("no-channel", span, "notify: names no channel, so nobody is told", hint, "warning")
    for scheme in (found[1].lower() for url in notify.to if (found := re.match(r"(\w+)://", url))):
        from apprise import NotificationManager

        known = {"http", "https", *NotificationManager().schemas()}  # type: ignore[no-untyped-call]
        # Apprise recognises a service's own https:// address, such as a Slack webhook's, only from the whole
        # URL. So http and https count as known schemes.
        if scheme not in known:
            hint = suggest(scheme, sorted(known), "https://appriseit.com lists the services")
            yield Diagnostic("no-channel", span, f"Apprise has no service {quoted(scheme)}", hint, "warning")
