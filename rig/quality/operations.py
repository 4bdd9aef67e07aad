"""Making and storing a period's operations report."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from secrets import token_hex

from sqlalchemy import Connection

from rig.config import Settings
from rig.errors import BadInput
from rig.quality.calculation import Period, build_overview
from rig.quality.sampling import assess_calls
from rig.record.quality import OperationsReport
from rig.report.formatting import format_count
from rig.report.operations import format_headline, format_summary
from rig.store.quality import add_report, admit_report_request, find_scheduled_report, list_test_runs
from rig.store.store import Store

_MAX_ON_DEMAND_REPORTS, _RATE_LIMIT_WINDOW = 10, timedelta(hours=1)


class ReportRateLimitError(BadInput):
    def __init__(self, message: str, wait_s: int) -> None:
        super().__init__(message)
        self.wait_s = wait_s


@dataclass(frozen=True)
class ReportMail:
    report_id: str
    to: list[str]
    subject: str
    body: str
    file_name: str
    spreadsheet: bytes


MailEnqueuer = Callable[[Connection, ReportMail], None]
"""Queues a mail in the transaction that stores its report, so that the two are atomic."""


def create_report(
    store: Store,
    settings: Settings,
    period: Period,
    *,
    scheduled: bool = False,
    send: MailEnqueuer | None = None,
    now: datetime | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> OperationsReport:
    """A scheduled report is created once per period. An on-demand report may raise ReportRateLimitError."""
    from rig.report.workbook import build_workbook

    now = now or datetime.now(UTC)
    since, until = period.get_bounds(settings.project.zone)
    if now < since:
        raise BadInput(f"{period.name} has not begun. Name a past period.")
    if not scheduled:
        _enforce_rate_limit(store, settings, now)
    elif existing := find_scheduled_report(store, period.name):
        return existing
    assessed = assess_calls(store, settings, since, until, progress=progress)
    report = OperationsReport(
        **dict(build_overview(store, settings, period, now=now, progress=progress)),
        id=f"{period.name}-{token_hex(4)}",
        made_at=now,
        trigger="scheduled" if scheduled else "on_demand",
        sent_to=settings.report.to if send else [],
        runs=list_test_runs(store, since, until),
        problems=[assessed.problem] if assessed.problem else [],
    )
    spreadsheet = build_workbook(report)
    subject = f"Operations report {report.period}: {format_headline(report)}"
    mail = ReportMail(
        report.id, report.sent_to, subject, format_summary(report), report.file_name, spreadsheet
    )
    return add_report(
        store, report, spreadsheet, lambda connection: send(connection, mail) if send and mail.to else None
    )


def _enforce_rate_limit(store: Store, settings: Settings, now: datetime) -> None:
    if retry_at := admit_report_request(store, now, _MAX_ON_DEMAND_REPORTS, _RATE_LIMIT_WINDOW):
        wait_s = math.ceil((retry_at - now).total_seconds())
        local_retry_at = (now + timedelta(seconds=wait_s)).astimezone(settings.project.zone)
        raise ReportRateLimitError(
            f"{_MAX_ON_DEMAND_REPORTS} reports have been made on demand "
            "in the last hour, which is the limit. "
            f"Try again in {format_count(math.ceil(wait_s / 60), 'minute')}, "
            f"at {local_retry_at:%H:%M:%S %Z}. "
            "Scheduled reports go on as usual.",
            wait_s,
        )
