"""`rig cases`: creating, listing, importing and exporting scenarios."""

import os
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from rig.cli.options import JsonPath, SuitePath, Tags
from rig.cli.output import exit_on_error, write_json
from rig.errors import BadInput
from rig.outputs import check_output, is_stream, write_output

if TYPE_CHECKING:
    from rich.text import Text

    from rig.cases.exporting import Export
    from rig.cases.files import Changes


app = typer.Typer(
    name="cases",
    help="Create scenarios from real calls and reports; import and export them.",
    no_args_is_help=True,
)

_TARGET_SUITE_OPTION = Option(
    "--suite", metavar="SUITE", help="The suite to write to. Created if it does not exist."
)
TargetSuite = Annotated[Path, _TARGET_SUITE_OPTION]
DryRun = Annotated[bool, Option("--dry-run", help="Show the changes without writing them.")]

_FIELDS_WITH_CREDENTIALS: Any = {"matchers": True, "contexts": True, "scenarios": {"__all__": {"written"}}}


@app.command("list")
@exit_on_error()
def list_cases(
    suite: SuitePath,
    drafts: Annotated[bool, Option("--drafts", help="Only the drafts.")] = False,
    json_path: JsonPath = None,
) -> None:
    """List a suite's scenarios, with each one's file and each draft's missing matchers."""
    from rich.text import Text

    from rig.cases.listing import read_cases
    from rig.report.formatting import format_count, sanitize_text
    from rig.suite.loader import parse_resource_name

    cases = read_cases(suite)
    total, draft_cases = len(cases.scenarios), [case for case in cases.scenarios if case.draft]
    cases.scenarios = draft_cases if drafts else cases.scenarios
    if json_path:
        check_output(json_path, "case_list", [suite])
        write_json(json_path, cases.model_dump_json(indent=1, exclude=_FIELDS_WITH_CREDENTIALS))
    width = min(40, max((len(case.id) for case in cases.scenarios), default=0))
    lines = [
        Text.assemble(
            sanitize_text(f"{case.id.ljust(width)}  ", "bold"),
            case.caller.ljust(9),
            sanitize_text(f"{os.path.relpath(case.file)}:{case.line}", "dim"),
            sanitize_text(
                f"  draft, lacks {', '.join(map(parse_resource_name, case.draft))}" if case.draft else "",
                "yellow",
            ),
        )
        for case in cases.scenarios
    ]
    counts = {
        "scenario": total,
        "draft": len(draft_cases),
        "matcher": len(cases.matchers),
        "context": len(cases.contexts),
    }
    summary = ", ".join(
        format_count(number, noun) for noun, number in counts.items() if number or noun == "scenario"
    )
    _print_lines([*lines, sanitize_text(summary)], to_stderr=str(json_path) == "-")


@app.command("from-call")
@exit_on_error()
def create_from_call(
    call: Annotated[str, Argument(help="An imported call's id, a suffix of it, or the vendor's id.")],
    suite: Annotated[Path | None, _TARGET_SUITE_OPTION] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A separate file, which SUITE includes.")
    ] = None,
    mode: Annotated[
        Literal["clips", "replay", "text"] | None,
        Option("--as", help="A clip per turn (the default with audio), the whole recording, or text."),
    ] = None,
    name: Annotated[str | None, Option("--id", metavar="ID", help="The scenario's id.")] = None,
    context: Annotated[
        list[str] | None, Option(metavar="NAME[=VALUE]", help="A named context, or a variable.")
    ] = None,
    expect: Annotated[
        list[str] | None,
        Option("--expect", "--matcher", metavar="WHAT", help="A matcher's name, or e.g. 'says: refund'."),
    ] = None,
    tags: Annotated[list[str] | None, Option("--tag", metavar="TAG", help="Add this tag.")] = None,
    commit_audio: Annotated[
        bool, Option("--commit-audio", help="Put the caller's audio where git does not ignore it.")
    ] = False,
) -> None:
    """Create an editable scenario from a production call, with the caller's audio or as text."""
    from rig.cases.from_call import from_call
    from rig.store.production import load_production_call
    from rig.store.store import Store

    with closing(Store()) as store:
        production_call = load_production_call(store, call)
    changes = from_call(
        production_call,
        suite,
        mode=mode,
        id=name,
        context=parse_context_options(context or []),
        expect=list(map(parse_expectation_option, expect or [])),
        tags=tags or [],
        file=output,
        commit_audio=commit_audio,
    )
    print_changes(changes, output or suite)


def parse_context_options(options: list[str]) -> list[Any]:
    variables = {
        name: value for name, _, value in (option.partition("=") for option in options if "=" in option)
    }
    return [*(option for option in options if "=" not in option), *filter(None, [variables])]


def parse_expectation_option(option: str) -> Any:
    """Parse a matcher's name or `kind: value`. The value is text unless it starts with a bracket."""
    from rig.suite.fields import Unquoted
    from rig.suite.writer import parse_raw

    kind, colon, value = (part.strip() for part in option.partition(":"))
    if not colon:
        return kind
    is_data = value.startswith(("[", "{")) and not kind.endswith("matches")
    return parse_raw(Path("--expect"), option).data if is_data else {kind: Unquoted(value)}


@app.command("from-reports")
@exit_on_error()
def create_from_reports(
    suite: TargetSuite,
    files: Annotated[
        list[Path] | None, Argument(help="CSV or JSON Lines. By default, the answers marked in the store.")
    ] = None,
    calls: Annotated[list[str] | None, Option("--call", metavar="ID", help="Only this stored call.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only this agent's stored calls.")] = None,
    dry_run: DryRun = False,
) -> None:
    """Create a `never_repeat` scenario for each answer confirmed as wrong, skipping existing ones."""
    from rig.cases.reports import from_reports
    from rig.store.store import Store

    if files and (calls or agent):
        raise BadInput("--call and --agent choose from the store. Drop them, or the files.")
    with nullcontext(files) if files else closing(Store()) as reports:
        changes = from_reports(reports, suite, calls=calls or [], agent=agent, dry_run=dry_run)
    print_changes(changes, suite, dry_run=dry_run)


@app.command("import")
@exit_on_error()
def import_scenarios(
    files: Annotated[list[Path], Argument(help="Native YAML, or Google's format in YAML or JSON.")],
    suite: TargetSuite,
    dry_run: DryRun = False,
) -> None:
    """Import datasets, cases, matchers and contexts, creating or updating them by name."""
    from rig.cases.importing import import_cases

    print_changes(import_cases(files, suite, dry_run=dry_run), suite, dry_run=dry_run)


@app.command("export")
@exit_on_error()
def export_scenarios(
    suite: SuitePath,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A YAML or .json file. Default: stdout.")
    ] = None,
    shape: Annotated[
        Literal["rig", "google"], Option(help="The native format, or that of Google's ordering agent.")
    ] = "rig",
    only: Annotated[list[str] | None, Option(metavar="ID", help="Only this scenario.")] = None,
    tags: Tags = None,
    part: Annotated[
        Literal["datasets", "cases", "matchers", "contexts"] | None,
        Option(help="With --shape google, export only this resource type."),
    ] = None,
    parent: Annotated[
        str | None, Option(metavar="PATH", help="Google's resource prefix: projects/P/locations/L/brands/B.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace FILE if it is an earlier export.")] = False,
) -> None:
    """Export a suite's scenarios with their matchers and contexts, and list what is omitted."""
    from rig.cases.exporting import export_cases

    export = export_cases(
        suite,
        shape,
        only=only or [],
        tags=tags or [],
        as_json=bool(output and output.suffix.lower() == ".json"),
        folder=output.parent if output else Path(),
        part=part,
        parent=parent,
    )
    write_export(export, output, suite, force=force)


def write_export(export: Export, output: Path | None, suite: Path, *, force: bool) -> None:
    from rig.report.formatting import format_count, sanitize_text
    from rig.suite.loader import load_suite
    from rig.suite.writer import Rewrite, save_files
    from rig.text.files import read_text

    lines = [sanitize_text(note, "yellow") for note in export.notes]
    if not output or str(output) == "-":
        sys.stdout.write(export.text)
    elif is_stream(output):
        write_output(output, export.text.encode())
    else:
        source = load_suite(suite, for_editing=True)
        check_output(
            output, "case_export", [suite, *(document.path for document in source.included.values())]
        )
        if output.exists() and output.stat().st_size and not force:
            raise BadInput(f"{output} exists already. Name another file, or add --force.")
        save_files([Rewrite(output, read_text(output) if output.exists() else None, export.text)])
        lines.append(sanitize_text(f"Wrote {format_count(len(export.scenarios), 'scenario')} to {output}."))
    _print_lines(lines, to_stderr=not output or is_stream(output))


def print_changes(changes: Changes, path: Path | None, *, dry_run: bool = False) -> None:
    from rich.text import Text

    from rig.cases.files import format_names
    from rig.report.formatting import sanitize_text

    rows = {
        "added": changes.added,
        "updated": changes.updated,
        "there already": changes.unchanged,
        "matchers": changes.matchers,
        "contexts": changes.contexts,
        "completed": changes.completed,
        "drafts": changes.drafts,
    }
    lines = [
        Text.assemble((label.ljust(15), "dim"), f"{len(names):,}: ", sanitize_text(format_names(names)))
        for label, names in rows.items()
        if names
    ]
    if changes.drafts:
        lines.append(sanitize_text("Drafts are skipped until their matchers are imported.", "yellow"))
    lines += [sanitize_text(note, "yellow") for note in changes.notes]
    is_changed = changes.version != changes.version_before
    summary = (
        "A dry run: nothing was written."
        if dry_run
        else f"Wrote {path}."
        if is_changed
        else "Nothing to change."
    )
    _print_lines([*lines, sanitize_text(summary)])


def _print_lines(lines: list[Text], *, to_stderr: bool = False) -> None:
    from rich.console import Console
    from rich.text import Text

    if lines:
        Console(stderr=to_stderr, highlight=False).print(Text("\n").join(lines), soft_wrap=True)
