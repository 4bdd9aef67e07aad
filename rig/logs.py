"""Logging: each run's log file, the `--log-level` output, and the record of unexpected exceptions.

Worker processes forward their records to the runner, which masks secrets and writes them. While a run is
active, records do not propagate to the root logger, whose handlers would not mask them.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from threading import Lock

from rig.errors import BadInput, RigError

LEVEL_VARIABLE = "RIG_LOG_LEVEL"
RUN_LOG_NAME = "rig.log"
MAX_RUN_LOG_CHARACTERS = 20_000_000

_FORMATTER = logging.Formatter("%(asctime)s %(levelname)-7s [%(process)d] %(name)s: %(message)s")
_package_logger = logging.getLogger("rig")
_active_logs: set[RunLog] = set()
_active_logs_lock = Lock()
_current_log: ContextVar[RunLog | None] = ContextVar("current_log", default=None)


class RunLog:
    """Buffers a run's records until its directory and its secrets are known."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._mask: Callable[[str], str] | None = None
        self._pending: list[logging.LogRecord] = []
        self._character_count = 0

    def start_writing(self, run_directory: Path, mask: Callable[[str], str]) -> None:
        self._path, self._mask = run_directory / RUN_LOG_NAME, mask
        while self._pending:
            self.write_record(self._pending.pop(0))

    def write_record(self, record: logging.LogRecord) -> None:
        if not (self._path and self._mask):
            self._pending.append(record)
            return
        text = _format_record(record, self._mask)
        if record.levelno >= get_terminal_level():
            sys.stderr.write(text)
        self._character_count += len(text)
        if self._character_count <= MAX_RUN_LOG_CHARACTERS:
            # A full disk is reported when the next call is stored.
            with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
                file.write(text)


class _RunLogHandler(logging.Handler):
    """Routes a record to the run of its task, since one process can have several runs."""

    def emit(self, record: logging.LogRecord) -> None:
        if run_log := _current_log.get():
            run_log.write_record(record)


_package_logger.addHandler(_RunLogHandler())


def get_terminal_level(default: int = sys.maxsize) -> int:
    """The minimum level that is printed to stderr. By default nothing is."""
    return logging.getLevelNamesMapping().get(os.environ.get(LEVEL_VARIABLE, "").upper(), default)


def get_run_log_level() -> int:
    return min(logging.INFO, get_terminal_level())


@contextmanager
def open_run_log() -> Iterator[RunLog]:
    """Collect the records of the current task, and of the tasks and threads that it starts."""
    run_log, previous_log = RunLog(), _current_log.get()
    _current_log.set(run_log)
    with _active_logs_lock:
        _active_logs.add(run_log)
        _package_logger.setLevel(get_run_log_level())
        _package_logger.propagate = False
    try:
        yield run_log
    except Exception:
        _package_logger.exception("The run was aborted")
        raise
    finally:
        _current_log.set(previous_log)
        with _active_logs_lock:
            _active_logs.remove(run_log)
            if not _active_logs:
                _package_logger.setLevel(logging.NOTSET)
                _package_logger.propagate = True


def report_error(error: Exception, logger: logging.Logger, activity: str) -> str:
    """Log `error` with its traceback, and return the message for a finding."""
    logger.error("%s failed", activity, exc_info=error)
    if isinstance(error, RigError | BadInput):
        return str(error)
    return f"{activity} raised {type(error).__name__}: {error}. The run's {RUN_LOG_NAME} has the traceback."


def _format_record(record: logging.LogRecord, mask: Callable[[str], str]) -> str:
    """Escape control characters and indent continuation lines, so that logged text cannot forge a record."""
    lines = mask(_FORMATTER.format(record)).split("\n")
    escaped = (line if line.isprintable() else line.encode("unicode_escape").decode() for line in lines)
    return "\n    ".join(escaped) + "\n"
