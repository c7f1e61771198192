"""`foldrun eval`."""

import re
import signal
import sys
from pathlib import Path

import click

from foldrun.cli.common import EXIT_FAILED, FILE, json_option, print_json, workspace_root
from foldrun.diagnostics import UserError


def _share(ctx: click.Context, param: click.Parameter, typed: str | None) -> float | None:
    if typed is None:
        return None
    # The sign is required: 0.9 might mean 90% or 0.9%, and the second would let anything pass.
    if not (number := re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]+)?) ?%", typed)) or float(number[1]) > 100:
        raise click.BadParameter("write a percentage up to 100%, such as 90%")
    return float(number[1]) / 100


@click.command("eval")
@click.argument("name", required=False)
@click.option("--against", metavar="last|PROFILE", help="Compare with the previous results, or a profile.")
@click.option("--model", metavar="MODEL", help="Put every agent on this tier or model id.")
@click.option("--repeat", metavar="N", type=click.IntRange(1, 1000), default=1, help="Run each case N times.")
@click.option("--reuse", is_flag=True, help="Pay only for the requests that have changed.")
@click.option("--min-pass", metavar="90%", callback=_share, help="Exit with 0 if this share of runs pass.")
@click.option("--html", metavar="FILE", type=FILE, help="Also write the report as one page.")
@click.option("--junit", metavar="FILE", type=FILE, help="Also write JUnit XML.")
@click.option("--provider", metavar="NAME", help="Use this provider instead of the files' own.")
@click.option("--profile", metavar="NAME", help="Bind roles to models by this profile.")
@json_option
def evaluate(
    *,
    name: str | None,
    against: str | None,
    model: str | None,
    repeat: int,
    reuse: bool,
    min_pass: float | None,
    html: Path | None,
    junit: Path | None,
    provider: str | None,
    profile: str | None,
    as_json: bool,
) -> None:
    """Run the cases in evals/, or those of one file.

    Each case is a test run. The exit code is 1 if a case fails or has no verdict.

    \b
    Examples:
      foldrun eval triage --junit report.xml
      foldrun eval triage --model fast --against last --html report.html
    """
    import asyncio

    from foldrun import evals
    from foldrun.cli.view.evals import percent, print_report, report_page
    from foldrun.evals import results

    if "" in (against, model):
        raise UserError("--against and --model each need a name")
    root, setup = workspace_root(), results.Setup(provider=provider, profile=profile, model=model)
    options = evals.Options(setup=setup, against=against, repeat=repeat, reuse=reuse)
    chosen = evals.load(root, name, options)
    # SIGTERM is handled like Ctrl-C, so that the runs are cancelled and end their child processes.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        report = asyncio.run(evals.evaluate(root, chosen, options))
    except KeyboardInterrupt:
        click.echo("Interrupted. The previous results stay, and --reuse takes the replies so far.", err=True)
        raise
    (print_json if as_json else print_report)(report)
    if junit:
        _write(junit, results.junit(report))
    if html:
        _write(html, report_page(report).encode())
    is_short = round(report.pass_rate, 12) < (1 if min_pass is None else round(min_pass, 12))
    if is_short and min_pass is not None:
        click.echo(f"{percent(report.pass_rate)} passed, and --min-pass is {min_pass * 100:g}%", err=True)
    sys.exit(EXIT_FAILED if is_short else 0)


def _write(file: Path, content: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}") from error
