"""`foldrun doctor`, and the report that it prints."""

import sys
from typing import TYPE_CHECKING

import click

from foldrun.cli.common import EXIT_FAILED, json_option, print_json, start_folder, workspace_root
from foldrun.cli.view import Screen, one_line
from foldrun.diagnostics import UserError

if TYPE_CHECKING:
    from foldrun.runs.doctor import Checkup, ModelTrial
    from foldrun.system.cli_probe import Probe

_Row = tuple[str, str, str]  # a status, a name and an explanation


@click.command()
@click.option("--probe", is_flag=True, help="Have each configured model make one tool call, which is billed.")
@click.option(
    "--conformance",
    is_flag=True,
    help="Try tools, a schema, an image, the cache and the cost on each provider, which is billed.",
)
@click.option("--provider", metavar="NAME", help="Look at this provider only.")
@click.option(
    "--timeout",
    "seconds",
    metavar="SECONDS",
    type=click.FloatRange(0, min_open=True),
    default=60,
    help="How long to wait for each coding CLI or model.",
)
@json_option
def doctor(probe: bool, conformance: bool, provider: str | None, seconds: float, as_json: bool) -> None:
    """Show which coding CLIs, providers and extras are ready.

    \b
    Example:
      foldrun doctor --probe
    """
    import asyncio

    from foldrun.runs.doctor import examine

    try:
        folder, is_workspace = workspace_root(), True
    except UserError:
        folder, is_workspace = start_folder(), False
    checkup = asyncio.run(
        examine(
            folder,
            is_workspace=is_workspace,
            call_models=probe,
            seconds=seconds,
            conformance=conformance,
            provider=provider,
        )
    )
    (print_json if as_json else _print_checkup)(checkup)
    sys.exit(0 if all(trial.ok for trial in checkup.models or ()) else EXIT_FAILED)


def _print_checkup(checkup: "Checkup") -> None:
    screen, blocks = Screen(err=False), []
    for title, rows in _sections(checkup).items():
        cells = [
            (f"  {screen.mark(status)} {one_line(name)}", one_line(text, 1000)) for status, name, text in rows
        ]
        if cells:
            blocks.append("\n".join([screen.bold(title), *screen.table(cells)]))
    screen.print("\n\n".join(blocks))


def _sections(checkup: "Checkup") -> dict[str, list[_Row]]:
    names = ", ".join(name for name, is_set in checkup.keys.items() if is_set)
    keys = ("completed", "keys", names) if names else ("skipped", "keys", "no preset's key is set")
    models = [row for trial in checkup.models or () for row in _trial(trial)]
    if checkup.models == []:
        models = [("skipped", "none", "there is no model to call")]
    return {
        "Coding CLIs": list(map(_runner, checkup.runners)),
        "Providers": [*(_verdict(p.name, p.problem, "set up") for p in checkup.providers), keys],
        "Models": models,
        "Notifications": [_verdict(c.name, c.problem, ", ".join(c.services)) for c in checkup.channels],
        "Extras": [_extra(*each) for each in checkup.extras.items()],
        "This machine": [_verdict("sandbox", checkup.sandbox.problem, "works"), _journal(checkup)],
    }


def _trial(trial: "ModelTrial") -> list[_Row]:
    name = f"{trial.provider}/{trial.model}"
    checks: list[_Row] = [(check.status, f"{name}: {check.name}", check.detail) for check in trial.checks]
    return checks or [_verdict(name, trial.problem, "called the tool")]


def _verdict(name: str, problem: str | None, otherwise: str) -> _Row:
    return ("failed", name, problem) if problem else ("completed", name, otherwise)


def _runner(probe: "Probe") -> _Row:
    if not probe.installed:
        return "skipped", probe.name, "not installed"
    signed_in = "signed in" if probe.authenticated else "only a run can tell if it is signed in"
    text = ", ".join(filter(None, (probe.version, probe.problem or signed_in)))
    if not probe.usable:
        return "failed", probe.name, text
    return "completed" if probe.authenticated else "waiting", probe.name, text


def _extra(name: str, is_installed: bool) -> _Row:
    if is_installed:
        return "completed", name, "installed"
    return "skipped", name, f"not installed; in a clone of foldrun, run `pip install '.[{name}]'`"


def _journal(checkup: "Checkup") -> _Row:
    if not (journal := checkup.journal):
        return "skipped", "journal", "no workspace here"
    runs = f"{journal.runs or 'no'} run{'' if journal.runs == 1 else 's'} in {journal.path}"
    return _verdict("journal", journal.problem and f"{journal.path}: {journal.problem}", runs)
