"""Terminal output, output files and exit codes, shared by all commands."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from rig.errors import BadInput, RigError
from rig.outputs import write_output

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from rig.record import Run


EXIT_CODES = {"pass": 0, "warn": 0, "fail": 1, "error": 3}
INTERRUPTED_EXIT_CODE = 130


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Convert an exception to a message on stderr and an exit code. Decorates every command."""
    try:
        yield
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED_EXIT_CODE) from None
    except (BadInput, RigError) as error:
        _exit_with_message(str(error), error.exit_code)
    except Exception:
        import traceback

        # Python exits with 1 on an uncaught exception, which would mean that the agent failed.
        _exit_with_message(f"{traceback.format_exc()}This is a fault in voicerig itself.", RigError.exit_code)


def _exit_with_message(message: str, exit_code: int) -> None:
    from rich.console import Console

    from rig.report.formatting import sanitize_text

    Console(stderr=True).print(sanitize_text(message, "red"), soft_wrap=True)
    raise typer.Exit(exit_code)


def create_console(*output_paths: Path | None) -> Console:
    """Return a console on stdout, or on stderr if any of `output_paths` is stdout."""
    from rich.console import Console

    console = Console(stderr=not {"-", "/dev/stdout"}.isdisjoint(map(str, output_paths)), highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 140
    return console


def print_lines(lines: Iterable[Text], json_path: Path | None = None) -> None:
    from rich.text import Text

    create_console(json_path).print(Text("\n").join(lines), soft_wrap=True)


def write_json(path: Path | None, text: str) -> None:
    if path:
        write_text(path, text)


def write_html(
    path: Path, run: Run | None, error_message: str | None = None, mode: int | None = None
) -> None:
    from rig.report.html.document import render_html_report

    write_text(path, render_html_report(run, error_message), mode)


def write_text(path: Path, text: str, mode: int | None = None) -> None:
    try:
        write_output(path, f"{text}\n".encode(), mode)
    except OSError as error:
        raise RigError(f"could not write {path}: {error.strerror}. The run is in the store.") from error
