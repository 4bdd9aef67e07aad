"""`rig forget`, `report` and `watch`: data retention, reporting and monitoring in production."""

import signal
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rig.cli.output import create_console, exit_on_error, print_lines
from rig.errors import BadInput, RigError
from rig.outputs import check_outputs, is_stream, write_output

if TYPE_CHECKING:
    from rig.production.erasure import Forgotten


app = typer.Typer()

_COMMANDS_WITHOUT_RETENTION = ("demo", "doctor", "forget", "init", "lint")


@app.command("forget")
@exit_on_error()
def erase_calls(
    call: Annotated[list[str] | None, Argument(help="Imported calls, by their ids or the vendor's.")] = None,
    caller: Annotated[
        list[str] | None, Option(metavar="NUMBER", help="Every call from this number. May be repeated.")
    ] = None,
    older_than: Annotated[float | None, Option(metavar="DAYS", help="Every call older than this.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be erased.")] = False,
) -> None:
    """Permanently erase production calls' audio, transcripts and cached judgements. Counts are kept."""
    from rig.production.erasure import forget_calls
    from rig.report.formatting import sanitize_text

    with create_console().status("Forgetting") as status:
        erasure = forget_calls(
            call or (),
            callers=caller or (),
            older_than_days=older_than,
            dry_run=dry_run,
            progress=status.update,
        )
    print_lines(map(sanitize_text, _describe_erasure(erasure, dry_run=dry_run)))


def enforce_retention(command: str | None) -> None:
    """Erase expired calls before `command` reads the store, so that it cannot show or play them."""
    if command in _COMMANDS_WITHOUT_RETENTION or not {"-h", "--help"}.isdisjoint(sys.argv):
        return

    from rig.config import find_settings, read_settings

    with exit_on_error():
        if not (days := read_settings(find_settings()).privacy.retention_days):
            return

        from rig.production.erasure import apply_retention
        from rig.report.formatting import sanitize_text
        from rig.store.store import Store

        try:
            with closing(Store()) as store:
                erasure = apply_retention(store)
            lines = _describe_erasure(erasure, dry_run=False)[:-1]
        except RigError as error:  # continue: this command may be the one that frees disk space
            lines = [f"Old calls could not be forgotten: {error}"]
        if lines:
            typer.echo(
                sanitize_text("\n".join([f"rig.toml keeps production calls for {days} days.", *lines])),
                err=True,
            )


def _describe_erasure(erasure: Forgotten, *, dry_run: bool) -> list[str]:
    from rig.report.formatting import format_count

    if not erasure.calls and not erasure.copies:
        return ["No stored call matches, so nothing was forgotten."]
    counts = (
        f"{format_count(len(erasure.calls), 'call')} and {format_count(erasure.audio_files, 'audio file')}"
    )
    lines = [f"{'Would forget' if dry_run else 'Forgot'} {counts}. Verdicts and timings stay."]
    if erasure.copies:
        lines.append(
            f"That covers {format_count(len(erasure.copies), 'other call')} that copied or replayed them."
        )
    if erasure.outside:
        lines.append("These were made from them, and are yours to edit or delete:")
        lines += [f"  {path}" for path in erasure.outside]
    lines += [
        f"Run {run_id} is under way and may store a copy. Forget again after it."
        for run_id in erasure.under_way
    ]
    return [
        *lines,
        "The files that you imported, and any exports or reports, are not in the store. They stay.",
    ]


@app.command("report")
@exit_on_error()
def create_operations_report(
    period: Annotated[str, Argument(metavar="PERIOD", help="A quarter, as 2026-Q4, or a month, as 2026-12.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The spreadsheet's path. Default: in RIG_HOME/reports.")
    ] = None,
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Also write JSON here.")] = None,
    send: Annotated[bool, Option("--send/--no-send", help="Mail it to the addresses in rig.toml.")] = False,
) -> None:
    """Create and store the operations report for a month or a quarter, as a spreadsheet."""
    from rich.console import Console

    from rig.config import find_settings, read_settings
    from rig.quality.calculation import Period
    from rig.report.formatting import sanitize_text
    from rig.report.operations import format_summary
    from rig.store.quality import load_spreadsheet
    from rig.store.store import Store
    from rig.watch.operations import create_on_demand_report

    report_period, settings = Period.parse(period), read_settings(find_settings())
    check_outputs((out, "spreadsheet"), (json_path, "operations"))
    echo = partial(typer.echo, err=any(is_stream(path) for path in (out, json_path) if path))
    with closing(Store()) as store, Console(stderr=True).status("Reading the calls") as status:
        report, delivery_error = create_on_demand_report(
            store, settings, report_period, send=send, progress=status.update
        )
        spreadsheet = load_spreadsheet(store, report.id)
    echo(sanitize_text(format_summary(report)))
    _write_report_file(out := out or store.home / "reports" / f"operations-{report.id}.xlsx", spreadsheet)
    if json_path:
        _write_report_file(json_path, report.model_dump_json(indent=1).encode())
    echo(sanitize_text(f"\nThe spreadsheet is {out}."))
    if report.sent_to and not delivery_error:
        echo(sanitize_text(f"It was mailed to {', '.join(report.sent_to)}."))
    if delivery_error or report.problems:
        raise RigError(delivery_error or "The report was stored, but part of its sample could not be judged.")


def _write_report_file(path: Path, content: bytes) -> None:
    try:
        write_output(path, content)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}. The report is in the store.") from error


@app.command("watch")
@exit_on_error()
def watch_production(
    port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="Ingest calls and serve metrics on this port.")
    ] = None,
    host: Annotated[
        str | None, Option(metavar="ADDRESS", help="Listen on this address instead of loopback.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Run each job that is due, then exit.")] = False,
    test: Annotated[bool, Option("--test", help="Send a test alert to each channel, then exit.")] = False,
) -> None:
    """Monitor production as rig.toml configures: ingest calls, raise alarms, detect drift, mail reports."""
    if test:
        _send_test_alert()
        return
    from rig.watch.service import run_jobs_once, start_watcher

    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    if once:
        if not run_jobs_once():
            raise RigError("A watcher job or an alert delivery failed. The next `rig watch` tries again.")
        return
    with suppress(KeyboardInterrupt), start_watcher(port, host) as watcher:
        watcher.stop_event.wait()


@app.command("drift-run", hidden=True)
@exit_on_error()
def run_drift_suite(suite: Annotated[Path, Option()], note: Annotated[str, Option()]) -> None:
    """Run a suite for drift detection. The watcher starts this command as a child process."""
    from rig.cli.job import OutputOptions, run_and_report
    from rig.watch.drift import run_drift_suite

    raise typer.Exit(run_and_report(lambda progress: run_drift_suite(suite, note, progress), OutputOptions()))


def _send_test_alert() -> None:
    from rig.config import find_settings, read_settings
    from rig.watch.delivery import list_alert_channels, send_test_alert

    settings = read_settings(find_settings())
    if error_message := send_test_alert(settings):
        raise RigError(error_message)
    typer.echo(f"Sent a test to {', '.join(list_alert_channels(settings))}.")
