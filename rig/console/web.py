"""The framework for pages: routers, navigation, rendering, pagination and error responses."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException

from rig.console.jobs import JobRunningError
from rig.console.project import OutsideProjectError, Project
from rig.errors import BadInput, RigError
from rig.record.comparison import Difference
from rig.report.html.environment import create_environment, display_time_zone
from rig.suite.loader import SuiteValidationError
from rig.suite.writer import ChangedOnDisk

_MAX_BAR_PERCENT = 46


class IntervalBar(NamedTuple):
    """A confidence interval, in percent of the width with zero at 50. With no interval, all are equal."""

    low: float
    change: float
    high: float


def compute_interval_bars(differences: Sequence[Difference]) -> Iterator[tuple[Difference, IntervalBar]]:
    """Pair each difference with a bar around zero. Differences in the same unit share a scale."""
    max_by_unit: dict[str, float] = defaultdict(float)
    for difference in differences:
        max_by_unit[_get_unit(difference)] = max(
            max_by_unit[_get_unit(difference)], *map(abs, _get_bounds(difference))
        )
    for difference in differences:
        scale = _MAX_BAR_PERCENT / (max_by_unit[_get_unit(difference)] or 1)
        yield difference, IntervalBar(*(round(50 + end * scale, 1) for end in _get_bounds(difference)))


def _get_bounds(difference: Difference) -> list[float]:
    ends = difference.low, difference.change, difference.high
    return [difference.change if end is None else end for end in ends]


def _get_unit(difference: Difference) -> str:
    return "ms" if difference.metric.endswith("_ms") else "score" if difference.metric == "score" else "share"


Item = TypeVar("Item")
PageNumber = Annotated[int, Query(ge=1, le=10**7, description="Which page, from 1.")]

_templates = create_environment(Path(__file__).with_name("templates"))
_templates.filters["segment"] = lambda name: quote(name, safe="")
_templates.globals["STATIC_VERSION"] = token_hex(4)
"""A cache-busting query value for static files, which changes each time the console starts."""


class NavigationLink(NamedTuple):
    title: str
    path: str
    icon: str


class Page:
    """A feature's routes. `html` routes are pages; `api` routes are mounted under /api and documented."""

    def __init__(self, title: str, path: str | None = None, icon: str = "file-text") -> None:
        """A page with a `path` gets a navigation link."""
        self.link = NavigationLink(title, path, icon) if path else None
        self.html = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)
        self.api = APIRouter(prefix="/api", tags=[title])


class Pagination[Item]:
    """One page of a list, for the `pager` macro."""

    def __init__(self, number: int, size: int, total: int | None = None) -> None:
        self.number, self.size, self.total = number, size, total
        self.skip = (number - 1) * size
        self.items: Sequence[Item] = ()
        self.has_more = False

    def set_items(self, items: Sequence[Item]) -> Pagination[Item]:
        """Set the page's items. If `total` is None, pass one extra item to signal that more pages follow."""
        self.items = items[: self.size]
        self.has_more = len(items) > self.size if self.total is None else self.skip + self.size < self.total
        return self

    @staticmethod
    def from_items(items: Sequence[Item], number: int, size: int) -> Pagination[Item]:
        paged = Pagination[Item](number, size, len(items))
        return paged.set_items(items[paged.skip : paged.skip + size])


@dataclass(frozen=True)
class RequestContext:
    request: Request

    @property
    def project(self) -> Project:
        project: Project = self.request.app.state.project
        return project

    def render(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        shared = {"visit": self, "nonce": self.request.state.nonce, "links": self.request.app.state.links}
        display_time_zone.set(self.project.get_time_zone())
        return HTMLResponse(_templates.get_template(template).render(shared | values), status)

    def with_query(self, **changes: object) -> str:
        """Return this page's query string with `changes` applied. None removes a parameter."""
        retained = [
            pair for pair in self.request.query_params.multi_items() if pair[0] not in (*changes, "token")
        ]
        return "?" + urlencode([pair for pair in (*retained, *changes.items()) if pair[1] not in (None, "")])


async def _get_request_context(request: Request) -> RequestContext:
    return RequestContext(request)


async def _get_project(request: Request) -> Project:
    return RequestContext(request).project


Visit = Annotated[RequestContext, Depends(_get_request_context)]
"""The dependency for an HTML route: `visit.project` and `visit.render`."""
ProjectDependency = Annotated[Project, Depends(_get_project)]
"""The dependency for an API route."""


_STATUS_BY_ERROR: dict[type[Exception], int] = {
    OutsideProjectError: 403,
    JobRunningError: 409,
    ChangedOnDisk: 409,
    BadInput: 400,
    RigError: 503,
}


def add_error_handlers(app: FastAPI) -> None:
    for error_type in (*_STATUS_BY_ERROR, HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _build_error_response)


def _build_error_response(request: Request, error: Exception) -> Response:
    status, detail = _get_status_and_detail(error)
    if request.url.path.startswith("/api/"):
        errors = error.problems if isinstance(error, SuiteValidationError) else ()
        fields = [{"place": key_path, "problem": message} for key_path, message in errors]
        return JSONResponse({"detail": detail} | ({"fields": fields} if fields else {}), status)
    return RequestContext(request).render("problem.html", status, detail=detail, is_missing=status == 404)


def _get_status_and_detail(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        messages = (
            f"{'.'.join(map(str, entry['loc'][1:])) or 'body'}: {entry['msg']}." for entry in error.errors()
        )
        return 422, "\n".join(messages)
    return next(
        status for error_type, status in _STATUS_BY_ERROR.items() if isinstance(error, error_type)
    ), str(error)
