"""Rules for `notify:`."""

import re
from collections.abc import Iterator

from foldrun.diagnostics import Diagnostic
from foldrun.workspace.names import quoted, suggest
from foldrun.workspace.parsing.definitions import Definition


def unreachable(definition: Definition, defaults: Definition) -> Iterator[Diagnostic]:
    if not (notify := definition.settings.notify) or notify.events == ():
        return
    span, inherited = definition.settings.by_key["notify"].key_span, defaults.settings.notify
    if definition.kind == "flow" and not notify.to and not (inherited and inherited.to):
        hint = "add to: with a channel's URL, here or in AGENTS.md"
        yield Diagnostic("no-channel", span, "notify: names no channel, so nobody is told", hint, "warning")
    for scheme in (found[1].lower() for url in notify.to if (found := re.match(r"(\w+)://", url))):
        from apprise import NotificationManager

        known = {"http", "https", *NotificationManager().schemas()}  # type: ignore[no-untyped-call]
        # A service's own https:// address, such as a Slack webhook's, is recognised only as a whole.
        if scheme not in known:
            hint = suggest(scheme, sorted(known), "https://appriseit.com lists the services")
            yield Diagnostic("no-channel", span, f"Apprise has no service {quoted(scheme)}", hint, "warning")
