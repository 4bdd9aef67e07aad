"""`rig import`: judging production calls."""

import gc
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rig.cli.options import HtmlPath, JsonPath, JunitPath, MarkdownPath, NoTranscribe, Verbose
from rig.cli.output import exit_on_error
from rig.errors import BadInput

app = typer.Typer()

_MAX_LISTED_ERRORS = 100
_GC_THRESHOLD = 200_000
"""Imported records accumulate and contain no cycles. Scanning them took a seventh of an import's time."""


@app.command("import")
@exit_on_error()
def import_production_calls(
    paths: Annotated[
        list[Path], Argument(metavar="FILE...", help="Recordings and transcripts, or directories of them.")
    ],
    suite: Annotated[
        Path | None, Option(metavar="FILE", help="Apply this suite's top-level expectations and judge.")
    ] = None,
    agent: Annotated[
        str | None, Option(metavar="NAME", help="The agent's name, instead of the suite's or the export's.")
    ] = None,
    caller_channel: Annotated[
        int, Option(min=0, max=1, metavar="0|1", help="The caller's channel: 0 is left, 1 is right.")
    ] = 0,
    language: Annotated[
        str | None, Option(metavar="TAG", help="The calls' language, such as de. English by default.")
    ] = None,
    redact: Annotated[
        list[str] | None,
        Option(metavar="WHAT", help="Also redact phones, emails or all. none also keeps card numbers."),
    ] = None,
    no_transcribe: NoTranscribe = False,
    label: Annotated[str | None, Option(metavar="TEXT", help="A name to find this run by.")] = None,
    json_path: JsonPath = None,
    junit: JunitPath = None,
    markdown: MarkdownPath = None,
    html: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Import and judge production calls, as an ordinary run. No agent is called."""
    from rig.cli.job import OutputOptions, run_and_report
    from rig.observer import Observer
    from rig.production.api import import_calls_async
    from rig.production.discovery import ImportFiles
    from rig.record import Run

    gc.set_threshold(_GC_THRESHOLD)
    outputs = OutputOptions(json_path, junit, markdown, verbose, html)
    inputs = ImportFiles(paths).transcripts if any(path.is_file() for path in outputs.paths) else []

    async def job(progress: Observer) -> Run:
        imported = await import_calls_async(
            paths,
            suite=suite,
            agent=agent,
            language=language,
            caller_channel=caller_channel,
            redact=redact or None,
            transcribe=not no_transcribe,
            label=label,
            observer=progress,
        )
        if errors := imported.problems:
            overflow_lines = [f"…and {len(errors) - _MAX_LISTED_ERRORS:,} more."] * (
                len(errors) > _MAX_LISTED_ERRORS
            )
            raise BadInput(
                "\n".join([f"Not imported: {len(errors):,}", *errors[:_MAX_LISTED_ERRORS], *overflow_lines])
            )
        return imported.run

    raise typer.Exit(run_and_report(job, outputs, inputs))
