"""Jobs: `rig` commands that the console runs as child processes."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from multiprocessing.process import BaseProcess
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Literal

from pydantic import BaseModel

from rig.errors import BadInput
from rig.store.queries import list_run_ids_since
from rig.store.store import Store
from rig.workers.launch import launch_rig

_MAX_OUTPUT_BYTES = 4000


class JobRunningError(BadInput):
    """Another job is running."""


class Job(BaseModel, use_attribute_docstrings=True):
    id: str
    title: str
    suite: str | None
    """The path of the suite file."""
    started_at: datetime
    state: Literal["running", "cancelling", "cancelled", "ended"] = "running"
    exit_code: int | None = None
    output: str = ""
    """The tail of the job's stdout and stderr."""
    run: str | None = None
    """The id of the job's run, once the run exists."""

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "cancelling")

    @property
    def has_crashed(self) -> bool:
        return self.state == "ended" and (self.exit_code not in (0, 1, 3) or not self.run)


@dataclass
class _JobProcess:
    job: Job
    process: BaseProcess
    log: Path


@dataclass
class Jobs:
    """Runs one job at a time: two would compete for the agent, its ports and the CPU that paces audio."""

    directory: Path
    store: Store
    _processes: dict[str, _JobProcess] = field(default_factory=dict)
    _logs: TemporaryDirectory[str] = field(default_factory=lambda: TemporaryDirectory(prefix="rig-console-"))
    _lock: AbstractContextManager[object] = field(default_factory=RLock)

    def start(self, title: str, arguments: Sequence[str], suite: Path | None = None) -> Job:
        """Run `rig` with `arguments`. Pass user input as `--name=value`, so that it stays a value."""
        with self._lock:
            if (newest := self.get_newest()) and newest.is_live:
                raise JobRunningError(f"{newest.title} is under way. Wait for it, or cancel it.")
            job = Job(id=token_hex(6), title=title, suite=suite and str(suite), started_at=datetime.now(UTC))
            (log := Path(self._logs.name, job.id)).touch()
            environment = os.environ | {"RIG_HOME": str(self.store.home), "NO_COLOR": "1"}
            self._processes[job.id] = _JobProcess(
                job, launch_rig(arguments, self.directory, environment, log), log
            )
            return job

    def get(self, job_id: str) -> Job | None:
        with self._lock:
            if not (started := self._processes.get(job_id)):
                return None
            job = started.job
            if job.is_live:
                if (exit_code := started.process.exitcode) is not None:
                    job.exit_code, job.state = exit_code, "ended" if job.state == "running" else "cancelled"
                job.output, job.run = _read_log_tail(started.log), job.run or self._find_run_id(job)
            return job

    def get_newest(self) -> Job | None:
        with self._lock:
            return self.get(next(reversed(self._processes), ""))

    def cancel(self, job_id: str) -> None:
        """Stop the job as Ctrl-C does: it hangs up, and keeps the finished calls."""
        with self._lock:
            if (job := self.get(job_id)) and job.state == "running":
                job.state = "cancelling"
                self._processes[job_id].process.terminate()

    def close(self) -> None:
        for job_id, started in self._processes.items():
            self.cancel(job_id)
            started.process.join()
        self._logs.cleanup()

    def _find_run_id(self, job: Job) -> str | None:
        """Return the first run of the job's suite that started after the job."""
        runs = (
            self.store.load(run_id, with_calls=False)
            for run_id in list_run_ids_since(self.store, job.started_at)
        )
        return next((run.id for run in runs if job.suite in (None, run.suite_path)), None)


def _read_log_tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _MAX_OUTPUT_BYTES))
        return file.read().decode(errors="replace").strip()
