"""The watcher's jobs. Each derives its due work from the clock and the store, so restarts are safe."""

import asyncio
import logging
import time
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Event

from rig.config import Settings, read_settings
from rig.errors import BadInput, RigError
from rig.production.api import CallInbox, import_calls_async, judge_pending_calls
from rig.production.classification import classify_calls
from rig.production.erasure import apply_retention
from rig.production.runs import load_expectations
from rig.quality.sampling import assess_calls
from rig.record import Call
from rig.record.quality import Heartbeat
from rig.report.formatting import format_count
from rig.store.store import Store
from rig.store.watch import edit_states, try_job_lock
from rig.watch.alarms import check_alarms
from rig.watch.delivery import deliver_alerts, update_incident
from rig.watch.directory import WatchedDirectory
from rig.watch.drift import DriftChecker, RunSuite, run_suite_in_subprocess
from rig.watch.operations import create_due_reports, sync_schedule

_ASSESSMENT_LOOKBACK = timedelta(days=31)
"""Limits the LLM cost of importing old calls. A report assesses its own period."""
_JUDGE_BATCH_SIZE = 100
_POLL_S = 0.2

log = logging.getLogger(__name__)


class WatcherStopped(BaseException):
    """Raised inside a job when the watcher shuts down."""


@dataclass(frozen=True)
class WatcherJob:
    task: str
    """Completes the sentence "The watcher cannot". It is also the stored key of the job's incident."""
    interval_s: int
    callback: Callable[[], None]
    lock_name: str | None = None
    """A lock name. If set, only one watcher per store runs the job at a time."""


class Watcher:
    """Watches the project in the working directory. `path` is its `rig.toml`."""

    def __init__(
        self,
        path: Path,
        store: Store,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
        run_suite: RunSuite = run_suite_in_subprocess,
    ) -> None:
        self.path, self.store, self.clock, self._run_suite = path, store, clock, run_suite
        self.stop_event, self.directory = Event(), WatchedDirectory(store)
        self._next_warning_s = 0.0
        self.judging_paused_until_s = 0.0
        """Judging is paused until this monotonic time, because the webhook has a backlog."""
        self._apply_settings(read_settings(path))
        self.jobs = {
            "settings": WatcherJob("read rig.toml", 2, self._reload_settings),
            "heartbeat": WatcherJob("use the store", 30, self._write_heartbeat),
            "folder": WatcherJob("import from its folder", 5, self._import_directory, "folder"),
            "judging": WatcherJob("judge calls", 5, self._judge_pending_calls, "judging"),
            "assessing": WatcherJob("assess calls", 60, self._assess_sample, "assessing"),
            "alarms": WatcherJob("check the alarms", 30, self._check_alarms, "alarms"),
            "drift": WatcherJob("check for drift", 60, self._check_drift, "drift"),
            "reports": WatcherJob("make a report", 5, self._create_reports, "reports"),
            "retention": WatcherJob("forget old calls", 600, self._apply_retention, "retention"),
            "outbox": WatcherJob("use the outbox", 3, self._deliver_alerts),
        }
        """In dependency order."""

    def run_job(self, name: str) -> bool:
        """Run one job and return whether it succeeded. Errors are recorded, and the next interval retries."""
        job, error_message = self.jobs[name], None
        try:
            if not job.lock_name:
                job.callback()
            else:
                with try_job_lock(self.store, job.lock_name) as is_acquired:
                    if not is_acquired:
                        return True
                    job.callback()
        except WatcherStopped:
            return True
        except (BadInput, RigError) as error:
            error_message = str(error)
        except Exception as error:  # the message is omitted, because it may contain call data
            stack_trace = "".join(traceback.format_tb(error.__traceback__)[-3:])
            error_message = f"{type(error).__name__}, which is a fault in voicerig itself.\n{stack_trace}"
        try:
            update_incident(self.store, self.settings, self.clock(), job.task, error_message)
        except RigError as error:
            if time.monotonic() >= self._next_warning_s:  # rate-limit the log while the store is down
                self._next_warning_s = time.monotonic() + 60
                log.warning("Cannot %s: %s", job.task, error_message or error)
        return not error_message

    def _apply_settings(self, settings: Settings) -> None:
        naming = load_expectations(settings.watch.suite).create_labels(settings.watch.agent, None)
        self.settings, self.inbox = settings, CallInbox(self.store, settings.privacy.redact, naming)

    def _reload_settings(self) -> None:
        """The last valid settings stay in effect if the file is invalid, or an editor has truncated it."""
        if (settings := read_settings(self.path)) != self.settings and settings.model_fields_set:
            self._apply_settings(settings)
            log.info("Took up the changes in %s.", self.path.name)

    def _write_heartbeat(self) -> None:
        with edit_states(self.store, Heartbeat) as (heartbeats, _):
            heartbeats["watcher"] = Heartbeat(at=self.clock())

    def _import_directory(self) -> None:
        watch = self.settings.watch
        if not (watch.folder and (paths := self.directory.find_ready_files(watch, self.clock()))):
            return
        log.info("Importing %s.", format_count(len(paths), "file"))
        job = import_calls_async(
            paths, suite=watch.suite, agent=watch.agent, caller_channel=watch.caller_channel
        )
        imported = self._run_until_stopped(job)
        self.directory.mark_imported(paths)
        for error_message in imported.problems:
            log.warning("Not imported, until it changes: %s", error_message)
        log.info(
            "Imported %s. Known before: %d.", _describe_verdicts(imported.run.calls), len(imported.known)
        )

    def _judge_pending_calls(self) -> None:
        suite = self.settings.watch.suite
        while time.monotonic() >= self.judging_paused_until_s and (
            judged := self._run_until_stopped(judge_pending_calls(self.store, suite, limit=_JUDGE_BATCH_SIZE))
        ):
            log.info("Judged %s from the webhook.", _describe_verdicts(judged))

    def _assess_sample(self) -> None:
        since = self.clock() - max(_ASSESSMENT_LOOKBACK, self.settings.alarms.window)
        assessed = assess_calls(self.store, self.settings, since, progress=self._raise_if_stopped)
        if assessed.judged:
            log.info("Assessed %s of the sample.", format_count(assessed.judged, "call"))
        if assessed.problem:
            raise RigError(assessed.problem)

    def _check_alarms(self) -> None:
        check_alarms(self.store, self.settings, self.clock())

    def _check_drift(self) -> None:
        check = DriftChecker(self.store, self.settings, self.clock, self._run_suite, self._raise_if_stopped)
        check.check_suites(self.path.parent)

    def _create_reports(self) -> None:
        """Reports wait until the files that arrived while the watcher was down are imported."""
        sync_schedule(self.store, self.settings, now := self.clock())
        if not (self.settings.watch.folder and self.directory.has_backlog(now)):
            create_due_reports(self.store, self.settings, now, self._raise_if_stopped)

    def _apply_retention(self) -> None:
        if self.settings.privacy.retention_days:
            classify_calls(
                self.store, self.settings.quality, progress=self._raise_if_stopped
            )  # before text is erased
            if calls := apply_retention(self.store, self.clock()).calls:
                log.info("Forgot %s, as older than retention_days.", format_count(len(calls), "call"))

    def _deliver_alerts(self) -> None:
        deliver_alerts(self.store, self.settings, self.clock(), self._raise_if_stopped)

    def _raise_if_stopped(self, status: str = "") -> None:
        if self.stop_event.is_set():
            raise WatcherStopped

    def _run_until_stopped[Result](self, job: Awaitable[Result]) -> Result:
        async def await_job() -> Result:
            task = asyncio.ensure_future(job)
            while not (task.done() or self.stop_event.is_set()):
                await asyncio.wait([task], timeout=_POLL_S)
            task.cancel()
            return await task

        with suppress(asyncio.CancelledError):
            return asyncio.run(await_job())
        raise WatcherStopped


def _describe_verdicts(calls: list[Call]) -> str:
    verdicts = ", ".join(
        f"{count:,} {verdict}" for verdict, count in Counter(call.verdict for call in calls).items()
    )
    return format_count(len(calls), "call") + (f" ({verdicts})" if calls else "")
