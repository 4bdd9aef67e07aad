"""The `rig` command.

Every command module is imported for `rig --help`, so those modules import numpy, pydantic, asyncio and
whatever depends on them inside their functions.
"""

import os
from typing import Annotated, Literal

import typer
from typer import Option

from rig.cli import (
    calls,
    cases,
    compare,
    gate,
    history,
    importing,
    judging,
    onboarding,
    operations,
    search,
    serve,
)

_HELP_PANELS = {
    "Getting started": [onboarding.app],
    "Calling": [calls.app],
    "Diagnosing a failure": [search.app],
    "Judging": [judging.app],
    "History and the gate": [history.app, gate.app, history.runs_app, serve.app],
    "Comparing": [compare.app],
    "Production": [importing.app, cases.app, operations.app],
}
"""In the order of `rig --help`. A `Typer` with a name is a command group; any other adds its commands."""

app = typer.Typer(
    help="Call a voice agent as its real callers do, measure what they hear, and give a verdict.\n\n"
    "Exit codes: 0 pass or warn, 1 fail, 2 bad input, 3 the rig's own error.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _panel, _groups in _HELP_PANELS.items():
    for _group in _groups:
        if not _group.info.name:
            for _command in _group.registered_commands:
                _command.rich_help_panel = _panel
        app.add_typer(_group, rich_help_panel=_panel)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"voicerig {version('voicerig')}")
        raise typer.Exit


@app.callback()
def main(
    context: typer.Context,
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"] | None,
        Option(
            case_sensitive=False,
            envvar="RIG_LOG_LEVEL",
            help="Also print the run's log to stderr, from this level.",
        ),
    ] = None,
) -> None:
    if log_level:
        os.environ["RIG_LOG_LEVEL"] = log_level  # worker processes inherit it
    operations.enforce_retention(context.invoked_subcommand)
