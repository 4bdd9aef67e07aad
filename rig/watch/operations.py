"""Creating and mailing operations reports, on demand and on a schedule."""

import logging
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlalchemy import Connection

from rig.config import Settings, find_settings, read_settings
from rig.errors import BadInput, RigError
from rig.outputs import check_output, write_output
from rig.quality.calculation import Period
from rig.quality.operations import MailEnqueuer, ReportMail, create_report
from rig.record.quality import NextReport, OperationsReport
from rig.store.quality import load_spreadsheet
from rig.store.store import Store
from rig.store.watch import add_alert, edit_states, load_states
from rig.watch.delivery import deliver_alerts, describe_pending_deliveries, open_channel

_PERIOD_END_DELAY = timedelta(minutes=15)
"""The delay after a period ends, so that calls that started before midnight can end and be imported."""

log = logging.getLogger(__name__)


def create_and_send_report(
    store: Store, settings: Settings, period: Period, progress: Callable[[str], None] = lambda text: None
) -> tuple[OperationsReport, str | None]:
    """Return the report and any delivery error. Invalid mail settings raise BadInput first."""
    if not settings.report.to:
        raise BadInput('report.to is empty. Add to = ["ops@example.com"] under [report] in rig.toml.')
    open_channel(settings, settings.report.to[0])
    now = datetime.now(UTC)
    report = create_report(
        store, settings, period, send=_create_mail_enqueuer(now), now=now, progress=progress
    )
    deliver_alerts(store, settings, datetime.now(UTC), progress)
    return report, describe_pending_deliveries(store, report.id)


def sync_schedule(store: Store, settings: Settings, now: datetime) -> None:
    """Persist the configured schedules. A new schedule starts with the current period."""
    zone, schedule = settings.project.zone, settings.report.schedule
    if load_states(store, NextReport).keys() == set(schedule):
        return
    with edit_states(store, NextReport) as (states, _):
        for dropped in states.keys() - schedule:
            del states[dropped]
        for kind in schedule:
            states.setdefault(kind, NextReport(period=Period.from_timestamp(now, zone, kind).name))


def create_due_reports(
    store: Store, settings: Settings, now: datetime, progress: Callable[[str], None]
) -> None:
    """Create the report of each period that has ended since its schedule started."""
    zone = settings.project.zone
    for name, upcoming in load_states(store, NextReport).items():
        period = Period.parse(upcoming.period)
        while period.get_bounds(zone)[1] + _PERIOD_END_DELAY <= now:
            report = create_report(
                store,
                settings,
                period,
                scheduled=True,
                send=_create_mail_enqueuer(now),
                now=now,
                progress=progress,
            )
            log.info("Stored the operations report %s.", report.id)
            period = period.next
            with edit_states(store, NextReport) as (latest, _):
                latest[name] = NextReport(period=period.name)


def _create_mail_enqueuer(now: datetime) -> MailEnqueuer:
    def enqueue_mail(connection: Connection, mail: ReportMail) -> None:
        add_alert(connection, mail.to, now, "report", mail.report_id, mail.subject, mail.body, mail.report_id)

    return enqueue_mail


def create_on_demand_report(
    store: Store,
    settings: Settings,
    period: Period,
    *,
    send: bool = False,
    progress: Callable[[str], None] = lambda text: None,
) -> tuple[OperationsReport, str | None]:
    """Return the report and any delivery error."""
    if send:
        return create_and_send_report(store, settings, period, progress)
    return create_report(store, settings, period, progress=progress), None


def operations_report(
    period: str, *, out: str | Path | None = None, send: bool = False, home: str | Path | None = None
) -> OperationsReport:
    """Create and store the report of a quarter (`2026-Q4`) or a month. `out` is the spreadsheet's path."""
    parsed_period, settings = Period.parse(period), read_settings(find_settings())
    check_output(Path(out) if out else None, "spreadsheet")
    with closing(Store(home)) as store:
        report, delivery_error = create_on_demand_report(store, settings, parsed_period, send=send)
        if out:
            try:
                write_output(Path(out), load_spreadsheet(store, report.id))
            except OSError as error:
                raise RigError(
                    f"cannot write {out}: {error.strerror}. The report is in the store."
                ) from error
    if delivery_error:
        raise RigError(delivery_error)
    return report
