"""`rig show` and `rig runs`: showing, listing, exporting, importing, pruning and deleting stored runs."""

import re
import shutil
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rig.cli.options import CommitFilter, HtmlPath, JsonPath, LabelFilter, RunId, Verbose
from rig.cli.output import create_console, exit_on_error, print_lines, write_html, write_json
from rig.errors import BadInput, RigError, suggest_name
from rig.outputs import check_output, check_outputs

if TYPE_CHECKING:
    from rig.record import Run
    from rig.store.store import Store


app = typer.Typer()
runs_app = typer.Typer(name="runs")


@app.command("show")
@exit_on_error()
def show_run(
    run: RunId = "last",
    scenario: Annotated[str | None, Argument(help="Only this scenario's calls, in full.")] = None,
    suite: Annotated[bool, Option("--suite", help="Print the suite as it ran, and nothing else.")] = False,
    json_path: JsonPath = None,
    html: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Show a stored run: its calls, what changed, and which version it tested."""
    from rig.report.formatting import sanitize_text
    from rig.store.store import Store

    if suite:
        with closing(Store()) as store:
            text = store.load_suite_text(store.resolve_run_id(run))
        print_lines(map(sanitize_text, text.splitlines()))
    else:
        _print_run(run, scenario, json_path, html, verbose=verbose)


def _print_run(
    name: str, scenario: str | None, json_path: Path | None, html: Path | None, *, verbose: bool
) -> None:
    from rig.report.call import describe_call
    from rig.report.history import describe_provenance
    from rig.report.run import summarize_run
    from rig.store.store import Store

    check_outputs((json_path, "run"), (html, "html"))
    with closing(Store()) as store:
        run = store.load(store.resolve_run_id(name))
        _backfill_changes(store, [run])
    ids = list(dict.fromkeys(call.scenario for call in run.calls))
    if scenario and scenario not in ids:
        hint = suggest_name(scenario, ids) if ids else "Name another run."
        raise BadInput(f"run {run.id} has no call of the scenario {scenario!r}. {hint}")
    run.calls = [call for call in run.calls if scenario in (None, call.scenario)]
    if json_path:
        write_json(json_path, run.model_dump_json(indent=1))
    if html:
        write_html(html, run)
    output = create_console(json_path, html)
    call_details = (describe_call(call, with_transcript=True) for call in run.calls)
    for part in call_details if scenario else summarize_run(run, verbose=verbose):
        output.print(part)
    output.print(describe_provenance(run))


@runs_app.callback(invoke_without_command=True)
@exit_on_error()
def print_runs(
    context: typer.Context,
    limit: Annotated[
        int, Option("--limit", "-n", min=1, max=10**9, metavar="N", help="List this many.")
    ] = 20,
    skip: Annotated[int, Option(min=0, max=10**9, metavar="N", help="Skip this many runs first.")] = 0,
    suite: Annotated[str | None, Option(metavar="NAME", help="Only runs of this suite.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only runs of this agent.")] = None,
    reason: Annotated[str | None, Option(metavar="WHY", help="Only runs with this reason.")] = None,
    commit: CommitFilter = None,
    label: LabelFilter = None,
    json_path: JsonPath = None,
) -> None:
    """List runs, with their regressions, fixes and new scenarios. Export, import, prune or delete runs."""
    from rig.suite.parser import pause_gc

    if context.invoked_subcommand:
        return
    with pause_gc(freeze=True):
        _print_run_list(limit, skip, commit, json_path, suite=suite, agent=agent, reason=reason, label=label)


def _print_run_list(
    limit: int, skip: int, commit: str | None, json_path: Path | None, **filters: str | None
) -> None:
    import json

    from rich.text import Text

    from rig.report.formatting import sanitize_text
    from rig.report.history import describe_runs
    from rig.store.queries import list_runs
    from rig.store.store import Store

    check_output(json_path, "run_list")
    with closing(Store()) as store:
        commit = commit and resolve_commit(store, commit, Path.cwd())
        listed = list_runs(store, limit=limit + 1, skip=skip, git_commit=commit, **filters)
        listed, has_more = listed[:limit], len(listed) > limit
        _backfill_changes(store, [row.run for row in listed])
    rows = (row.run.model_dump(mode="json", exclude={"calls"}) | {"verdicts": row.verdicts} for row in listed)
    if json_path:
        write_json(json_path, json.dumps({"format": 1, "runs": list(rows)}, indent=1))
    lines = list(describe_runs(listed))
    if has_more:
        lines.append(Text(f"There are older runs: --skip {skip + limit} shows the next.", "dim"))
    if not listed:
        is_filtered = skip or commit or any(filters.values())
        hint = "Ask for less." if is_filtered else "`rig run SUITE` makes one."
        lines.append(
            sanitize_text(f"There is no {'such ' * bool(is_filtered)}run in {store.location}. {hint}")
        )
    print_lines(lines, json_path)


@runs_app.command("export")
@exit_on_error()
def export_archive(
    run: RunId,
    file: Annotated[Path | None, Argument(help="The file to write. RUN.zip by default.")] = None,
    no_audio: Annotated[bool, Option("--no-audio", help="Leave the recordings out.")] = False,
) -> None:
    """Write a run, its suite and its recordings to one archive."""
    from rich.filesize import decimal

    from rig.report.formatting import sanitize_text
    from rig.store.archive import export_run
    from rig.store.store import Store

    with closing(Store()) as store:
        run_id = store.resolve_run_id(run)
        path = file or Path(f"{run_id}.zip")
        with create_console().status("Exporting"):
            export_run(store, run_id, path, with_audio=not no_audio)
    print_lines([sanitize_text(f"Wrote run {run_id} to {path} ({decimal(path.stat().st_size)}).")])


@runs_app.command("import")
@exit_on_error()
def import_archive(file: Annotated[Path, Argument(help="An archive from `rig runs export`.")]) -> None:
    """Import an exported run, as data only. The gate ignores imported runs."""
    from rig.report.formatting import sanitize_text
    from rig.store.archive import import_run
    from rig.store.store import Store

    with closing(Store()) as store, create_console().status("Importing"):
        run_id, is_new = import_run(store, file)
    summary = f"Imported run {run_id}" if is_new else f"Run {run_id} is here already, and was left as it is"
    print_lines([sanitize_text(f"{summary}. `rig show {run_id}` shows it.")])


@runs_app.command("prune")
@exit_on_error()
def prune_audio(
    run: Annotated[list[str] | None, Argument(help="Only these runs.")] = None,
    older_than: Annotated[
        float | None, Option(min=0, max=10**5, metavar="DAYS", help="Only runs older than this.")
    ] = None,
    keep_failures: Annotated[bool, Option("--keep-failures", help="Keep the failed calls' audio.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show how much would be deleted.")] = False,
) -> None:
    """Delete recordings. Results and transcripts are kept."""
    from rich.filesize import decimal

    from rig.report.formatting import format_count, sanitize_text
    from rig.store.archive import find_audio_to_prune
    from rig.store.store import Store

    if not run and older_than is None:
        raise BadInput("no recordings are selected for pruning. Name runs, or give --older-than DAYS.")
    cutoff = None if older_than is None else datetime.now(UTC) - timedelta(older_than)
    file_count = byte_count = 0
    with closing(Store()) as store, store.translate_errors(), create_console().status("Pruning"):
        run_ids = list(map(store.resolve_run_id, run or []))
        for path in find_audio_to_prune(store, run_ids, cutoff, keep_failures=keep_failures):
            file_count, byte_count = file_count + 1, byte_count + path.stat().st_size
            if not dry_run:
                path.unlink()
    verb = "Would delete" if dry_run else "Deleted"
    summary = f"{verb} {format_count(file_count, 'audio file')} ({decimal(byte_count)})"
    print_lines([sanitize_text(f"{summary}. All results stay.")])


@runs_app.command("delete")
@exit_on_error()
def delete_runs(run: Annotated[list[str], Argument(help="The runs to delete: ids, or `last`.")]) -> None:
    """Permanently delete runs: results, transcripts, recordings and logs."""
    from rig.files import REPLAY_CACHE_DIRECTORY
    from rig.report.formatting import format_count, sanitize_text
    from rig.store.erasure import delete_run, purge_deleted_data
    from rig.store.store import Store

    with closing(Store()) as store:
        # Resolve every name first: `last~1` means another run once `last` is deleted.
        run_ids = list(dict.fromkeys(map(store.resolve_run_id, run)))
        if running := next(filter(store.is_running, run_ids), None):
            raise BadInput(f"run {running} is still under way. Wait for it, or stop it.")
        shutil.rmtree(store.home / REPLAY_CACHE_DIRECTORY, ignore_errors=True)
        for run_id in run_ids:
            gate_warning = _format_gate_warning(store.load(run_id, with_calls=False))
            deleted = delete_run(store, run_id)
            contents = (
                f"{format_count(deleted.call_count, 'call')} and {format_count(deleted.file_count, 'file')}"
            )
            print_lines([sanitize_text(f"Deleted run {run_id}, with {contents}.")])
            if gate_warning:
                print_lines([sanitize_text(gate_warning, "yellow")])
        with create_console().status("Rewriting the database"):
            purge_deleted_data(store)


def _format_gate_warning(run: Run) -> str | None:
    """Return the warning for deleting `run`, or None if its verdict cannot block the gate."""
    if not run.is_gated or run.verdict not in ("fail", "error"):
        return None
    return (
        f"Its verdict was {run.verdict.upper()}. `rig gate` no longer counts it, and may now accept an "
        f"earlier pass of {run.suite}. Run the suite again before you deploy."
    )


def resolve_commit(store: Store, revision: str, directory: Path) -> str:
    """Return the full hash of `revision`: from git, or from the store if git cannot resolve it."""
    from rig.analysis.fingerprint import resolve_revision
    from rig.store.queries import expand_commit_prefix

    if commit := resolve_revision(directory, revision):
        return commit
    if not re.fullmatch("[0-9a-f]{4,64}", revision.lower()):
        raise BadInput(f"git knows no commit {revision!r} here. Give its hash, with four digits or more.")
    return expand_commit_prefix(store, revision.lower())


def _backfill_changes(store: Store, runs: Sequence[Run]) -> None:
    """Compute `changes` for runs that lack them, and warn if results are still in the spool."""
    from rig.report.formatting import sanitize_text

    if incomplete_runs := [run for run in runs if run.is_gated and run.changes is None]:
        from rig.analysis.changes import backfill_changes

        for run in incomplete_runs:
            backfill_changes(store, run)
    try:
        store.check_spool_empty()
    except RigError as error:
        create_console(Path("-")).print(sanitize_text(str(error), "yellow"), soft_wrap=True)
