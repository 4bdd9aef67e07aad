"""`rig serve`."""

from contextlib import ExitStack
from typing import Annotated

import typer
from typer import Option

from rig.cli.output import exit_on_error

app = typer.Typer()


@app.command("serve")
@exit_on_error()
def serve_console(
    port: Annotated[
        int | None,
        Option(
            min=0, max=65535, metavar="N", help="The port. Default: 8600, or a free one if that is in use."
        ),
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Also run `rig watch`.")] = False,
) -> None:
    """Serve the console: browse runs, listen to calls, and start a suite."""
    from rig.console.server import run_server

    with ExitStack() as stack:
        if watch:
            from rig.watch.service import start_watcher

            stack.enter_context(start_watcher())
        run_server(port, lambda link: typer.echo(f"The console is at {link}\nCtrl-C stops it."))
