"""Starts `rig` subprocesses at the priority that the parent had before it lowered its own.

A process cannot raise its priority again, and children inherit it. They are therefore forked from a fork
server that was started first.
"""

import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path

_ENTRY_POINT = "from rig.cli.main import app; app(prog_name='rig')"


def start_fork_server() -> None:
    forkserver.ensure_running()


def launch_rig(
    arguments: Sequence[str], directory: Path, environment: Mapping[str, str], log_path: Path
) -> BaseProcess:
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_exec_rig, args=(arguments, directory, environment, log_path))
    process.start()
    return process


def _exec_rig(
    arguments: Sequence[str], directory: Path, environment: Mapping[str, str], log_path: Path
) -> None:
    os.setsid()  # so that Ctrl-C reaches it once, from the console, and not from the terminal too
    os.chdir(directory)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), stream)
    os.execve(sys.executable, [sys.executable, "-P", "-c", _ENTRY_POINT, *arguments], environment)
