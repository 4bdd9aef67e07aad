"""Starting a watcher: settings validation, the job scheduler, the HTTP listener and logging."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from rig.config import FILE_NAME, Settings, find_settings
from rig.config.watch import substitute_variables
from rig.errors import BadInput
from rig.logs import get_terminal_level
from rig.record.quality import Incident
from rig.report.formatting import sanitize_text
from rig.store.store import Store
from rig.store.watch import list_unsent_alerts, load_states
from rig.suite.loader import load_suite
from rig.watch.alarms import ALARM_METRICS
from rig.watch.delivery import collect_secrets, list_alert_channels, open_channel
from rig.watch.directory import validate_directory
from rig.watch.watcher import Watcher
from rig.watch.webhook import serve_webhook


def validate_settings(settings: Settings, store: Store) -> None:
    """Raise BadInput for settings that would otherwise fail at the first alert. Opens no connection."""
    for channel in (
        *list_alert_channels(settings),
        *(settings.report.to if settings.report.schedule else ()),
    ):
        open_channel(settings, channel)
    if settings.watch.folder:
        validate_directory(settings.watch.folder, store)
    if (drift := settings.drift).enabled:
        substitute_variables(drift.models_url or "", "drift.models_url")
        substitute_variables(drift.models_token or "", "drift.models_token")
        for path in drift.suites:
            load_suite(path)


def describe_settings(settings: Settings) -> Iterator[str]:
    alarms, drift, report = settings.alarms, settings.drift, settings.report
    if settings.watch.folder:
        yield f"Watching {settings.watch.folder}."
    thresholds = [
        f"{metric.label} over {metric.format_value(threshold)}"
        for name, metric in ALARM_METRICS.items()
        if (threshold := getattr(alarms, name)) is not None
    ]
    yield f"Alarms: {', '.join(thresholds) or 'none'}."
    if alarms.hallucination_rate is not None and not settings.quality.has_model:
        yield "Hallucinations cannot be measured without a model. Name one under [quality.llm]."
    yield f"Drift detection: {', '.join(path.name for path in drift.suites) if drift.enabled else 'off'}."
    yield f"Reports: {', '.join(report.schedule) or 'none'}."
    yield f"Alerts go to {', '.join(list_alert_channels(settings)) or 'this log and the console alone'}."


log = logging.getLogger(__name__)


@contextmanager
def start_watcher(port: int | None = None, host: str | None = None) -> Iterator[Watcher]:
    """Run the jobs in the background until the block exits. An interrupted job resumes at the next start."""
    with _open_watcher() as watcher, ExitStack() as stack:
        watch = watcher.settings.watch
        host, port = host or watch.host, watch.port if port is None else port
        if port is not None:
            port = stack.enter_context(serve_webhook(watcher, host, port))
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            log.info("Taking calls at %s/calls, with metrics at %s/metrics", url, url)
        scheduler_logger = logging.Logger("apscheduler", logging.ERROR)  # jobs may outlast their interval
        scheduler = BackgroundScheduler(
            executors={"default": ThreadPoolExecutor(len(watcher.jobs))},
            job_defaults={"coalesce": True, "max_instances": 1, "misfire_grace_time": None},
            timezone=UTC,
            logger=scheduler_logger,
        )
        for name, job in watcher.jobs.items():
            scheduler.add_job(
                watcher.run_job, "interval", [name], seconds=job.interval_s, next_run_time=datetime.now(UTC)
            )
        scheduler.start()
        stack.callback(scheduler.shutdown)
        stack.callback(watcher.stop_event.set)
        yield watcher


def run_jobs_once() -> bool:
    """Run each job once, in order. Return whether all jobs succeeded and all alerts were sent."""
    with _open_watcher() as watcher:
        if (watch := watcher.settings.watch).folder:
            watcher.directory.find_ready_files(watch, watcher.clock())
            watcher.directory.waits_for_transcripts = False
            time.sleep(watch.settle_s if watcher.directory.has_backlog(watcher.clock()) else 0)
        results = [watcher.run_job(name) for name in watcher.jobs if name != "heartbeat"]
        return (
            all(results)
            and not list_unsent_alerts(watcher.store)
            and not load_states(watcher.store, Incident)
        )


@contextmanager
def _open_watcher() -> Iterator[Watcher]:
    if not (path := find_settings()):
        raise BadInput(f"there is no {FILE_NAME} here, so nothing says what to watch. See docs/watch.md.")
    with closing(Store()) as store:
        watcher = Watcher(path, store)
        validate_settings(watcher.settings, store)
        with _configure_logging(lambda text: collect_secrets(watcher.settings).mask(text)):
            for line in describe_settings(watcher.settings):
                log.info("%s", line)
            yield watcher


@contextmanager
def _configure_logging(mask: Callable[[str], str]) -> Iterator[None]:
    class MaskingFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return sanitize_text(mask(super().format(record))).plain.replace("\n", "\n    ")

    handler, logger = logging.StreamHandler(sys.stderr), logging.getLogger("rig.watch")
    handler.setFormatter(MaskingFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(get_terminal_level(default=logging.INFO))
    try:
        yield
    finally:
        logger.removeHandler(handler)
