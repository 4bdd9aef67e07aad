"""Operations reports: listing, creating and downloading."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import HTTPException, Query
from fastapi.responses import HTMLResponse, JSONResponse, Response
from pydantic import BaseModel

from rig.console.pages.dashboard import METRIC_FORMATTERS
from rig.console.project import Project
from rig.console.web import Page, PageNumber, Pagination, ProjectDependency, Visit
from rig.quality.calculation import Period
from rig.quality.operations import ReportRateLimitError
from rig.record.quality import OperationsReport
from rig.store.quality import list_reports, load_report, load_spreadsheet
from rig.watch.operations import create_on_demand_report

_PAGE_SIZE = 15
_XLSX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"

page = Page("Reports", "/reports", "file-text")


class ReportRequest(BaseModel, extra="forbid", use_attribute_docstrings=True):
    period: str
    """A quarter, as 2026-Q4, or a month, as 2026-12."""
    send: bool = False
    """Mail it to the addresses in `rig.toml`."""


@page.api.get("/reports")
def get_reports(
    project: ProjectDependency,
    skip: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = _PAGE_SIZE,
) -> list[OperationsReport]:
    """The stored reports, newest first, each without its days and its test runs."""
    return list_reports(project.store, limit=limit, skip=skip)


@page.api.post("/reports", status_code=201, response_model=OperationsReport)
def create_report(project: ProjectDependency, request: ReportRequest) -> OperationsReport | Response:
    """Create and store a report. Beyond ten in an hour, returns 429 with Retry-After."""
    try:
        period = Period.parse(request.period)
        new_report, delivery_error = create_on_demand_report(
            project.store, project.read_settings(), period, send=request.send
        )
    except ReportRateLimitError as error:
        return JSONResponse({"detail": str(error)}, 429, {"Retry-After": str(error.wait_s)})
    if delivery_error:
        raise HTTPException(
            502, f"Report {new_report.id} was stored, but has not been mailed yet. {delivery_error}"
        )
    return new_report


@page.api.get("/reports/{report_id}")
def get_report(project: ProjectDependency, report_id: str) -> OperationsReport:
    """A report's metrics, as computed when it was created."""
    return _find_report(project, report_id)


@page.api.get("/reports/{report_id}/xlsx", response_class=Response)
def download_spreadsheet(project: ProjectDependency, report_id: str) -> Response:
    """A report's spreadsheet."""
    headers = {"Content-Disposition": f'attachment; filename="{_find_report(project, report_id).file_name}"'}
    return Response(load_spreadsheet(project.store, report_id), headers=headers, media_type=_XLSX_MEDIA_TYPE)


@page.html.get("/reports")
def render_reports(visit: Visit, page: PageNumber = 1) -> HTMLResponse:
    paged = Pagination[OperationsReport](page, _PAGE_SIZE)
    paged.set_items(list_reports(visit.project.store, limit=_PAGE_SIZE + 1, skip=paged.skip))
    return visit.render(
        "reports.html", paged=paged, **METRIC_FORMATTERS, report=visit.project.read_settings().report
    )


@page.html.get("/parts/report")
def render_report_form(visit: Visit, period: str = "") -> HTMLResponse:
    settings = visit.project.read_settings()
    last_month = Period.from_timestamp(datetime.now(UTC), settings.project.zone, "monthly").previous
    return visit.render("report_form.html", period=period or last_month.name, settings=settings)


def _find_report(project: Project, report_id: str) -> OperationsReport:
    if not (stored_report := load_report(project.store, report_id)):
        raise HTTPException(404, f"There is no report {report_id!r}.")
    return stored_report
