"""Production calls: searching, rating, marking wrong answers, and converting them to scenarios."""

from datetime import date, datetime, time, timedelta, tzinfo
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from fastapi import HTTPException, Query
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field, JsonValue, model_validator

from rig.cases.editor import SuiteEditor
from rig.cases.files import Changes
from rig.cases.from_call import COMMITTED_DIRECTORY, IGNORED_DIRECTORY, Mode, from_call
from rig.cases.reports import from_reports
from rig.console.pages.call import find_call
from rig.console.project import Project, is_suite
from rig.console.web import Page, Pagination, ProjectDependency, Visit
from rig.errors import BadInput
from rig.record import Call, Verdict
from rig.record.call import Rating, Review
from rig.store.production import (
    CallFilter,
    ProductionCall,
    count_production_calls,
    find_excerpts,
    find_production_call,
    list_production_agents,
    list_production_calls,
    list_recent_finding_kinds,
    mark_answer,
    rate_call,
)
from rig.suite.writer import escape_variables

CallCategory = Literal["wrong", "handed_off", "recorded", "pending", "forgotten"]
Day = Annotated[date, Field(gt=date(1970, 1, 1), lt=date(9999, 1, 1))]

_PAGE_SIZE = 25
_CURLY_QUOTES = str.maketrans("“”", '""')
"""Phone keyboards insert curly quotes."""
_CATEGORY_FILTERS: dict[CallCategory, tuple[str, str]] = {
    "wrong": ("has_wrong_answers", "With a wrong answer"),
    "handed_off": ("is_handed_off", "Handed off"),
    "recorded": ("has_audio", "With a recording"),
    "pending": ("is_pending", "Yet to be judged"),
    "forgotten": ("is_forgotten", "Forgotten"),
}

page = Page("Production calls", "/production", "phone")


class SearchQuery(BaseModel):
    text: str | None = Field(
        None, max_length=500, description='Words that were said, a "phrase", a tool\'s name, or a whole id.'
    )
    agent: str | None = None
    verdict: Verdict | None = None
    rating: Rating | None = None
    finding: str | None = Field(None, description="A kind of finding.")
    caller_number: str | None = Field(None, description="All of it, or its last digits.")
    since: Day | None = Field(None, description="The first day, in the project's time zone.")
    until: Day | None = Field(None, description="The last day.")
    only: CallCategory | None = Field(
        None, description="Forgotten calls are left out, unless they are asked for."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, values: dict[str, Any]) -> dict[str, Any]:
        """An HTML form also submits its empty fields."""
        return {name: value for name, value in values.items() if value != ""}

    def to_filter(self, zone: tzinfo | None) -> CallFilter:
        values = self.model_dump(include=set(SearchQuery.model_fields) - {"since", "until", "only"})
        values |= {_CATEGORY_FILTERS[self.only][0]: True} if self.only else {}
        values |= {"is_pending": False} if self.verdict and self.only != "pending" else {}
        values["text"] = self.text and self.text.translate(_CURLY_QUOTES)
        before = self.until + timedelta(days=1) if self.until else None
        return CallFilter(since=_get_midnight(self.since, zone), before=_get_midnight(before, zone), **values)


class OffsetSearchQuery(SearchQuery):
    skip: int = Field(0, ge=0, le=10**9)
    limit: int = Field(_PAGE_SIZE, ge=1, le=1000)


class PagedSearchQuery(SearchQuery):
    page: int = Field(1, ge=1, le=10**7)


class SearchResult(BaseModel):
    total: int
    calls: list[ProductionCall]


@page.api.get("/production")
def search_production_calls(
    project: ProjectDependency, search: Annotated[OffsetSearchQuery, Query()]
) -> SearchResult:
    """Imported calls, newest first. `/api/calls/{call_id}` returns a complete call."""
    store, call_filter = project.store, search.to_filter(project.get_time_zone())
    calls = list_production_calls(store, call_filter, limit=search.limit, skip=search.skip)
    return SearchResult(total=count_production_calls(store, call_filter), calls=calls)


@page.html.get("/production")
def render_production_calls(visit: Visit, search: Annotated[PagedSearchQuery, Query()]) -> HTMLResponse:
    store, call_filter = visit.project.store, search.to_filter(visit.project.get_time_zone())
    paged = Pagination[ProductionCall](search.page, _PAGE_SIZE, count_production_calls(store, call_filter))
    if paged.total:
        paged.set_items(list_production_calls(store, call_filter, limit=paged.size, skip=paged.skip))
    return visit.render(
        "production.html",
        paged=paged,
        search=search,
        is_filtered=search.model_dump() != PagedSearchQuery().model_dump(),
        excerpts=find_excerpts(store, [call.call_id for call in paged.items], search.text),
        choices={
            "agent": list_production_agents(store),
            "verdict": list(get_args(Verdict)),
            "rating": list(get_args(Rating)),
            "finding": list_recent_finding_kinds(store),
        },
        kinds={kind: label for kind, (_, label) in _CATEGORY_FILTERS.items()},
    )


def _get_midnight(day: date | None, zone: tzinfo | None) -> datetime | None:
    return datetime.combine(day, time(), zone).astimezone() if day else None


class TargetSuiteRequest(BaseModel, extra="forbid"):
    suite: str = Field(description="Its path in the project. Created if it does not exist.")
    version: str | None = Field(None, description="If the suite has changed since, returns 409.")


class WrongAnswersRequest(TargetSuiteRequest):
    calls: list[str] = Field([], description="Only these calls' answers.")
    agent: str | None = Field(None, description="Only this agent's answers.")


class ConversionRequest(TargetSuiteRequest):
    mode: Mode | None = Field(None, description="By default `clips` where there is audio, or else `text`.")
    id: str | None = None
    context: list[str | dict[str, str]] = Field([], description="Named contexts, and variables.")
    keep_variables: bool = Field(False, description="Add the call's own variables to the context.")
    expect: list[JsonValue] = Field([], description="Named matchers, and expectations as a suite has them.")
    says: str | None = Field(None, description="Words that the agent must say, as one more expectation.")
    tags: list[str] = []
    commit_audio: bool = Field(False, description="Put the caller's audio where git does not ignore it.")


@page.api.post("/production/wrong-answers/scenarios")
def import_wrong_answers(project: ProjectDependency, request: WrongAnswersRequest) -> Changes:
    """Create a `never_repeat` scenario for each answer marked wrong, skipping existing ones."""
    path = _resolve_suite_path(project, request.suite)
    return from_reports(project.store, path, request.version, calls=request.calls, agent=request.agent)


@page.api.post("/production/{call_id}/scenario")
def convert_call(project: ProjectDependency, call_id: str, request: ConversionRequest) -> Changes:
    """Add a call to a suite as a scenario, as `rig cases from-call` does."""
    call, path = load_imported_call(project, call_id), _resolve_suite_path(project, request.suite)
    call.audio = call.audio if project.resolve_stored_file(call.audio) else None
    project.inside(
        path.parent / (COMMITTED_DIRECTORY if request.commit_audio else IGNORED_DIRECTORY) / call.id
    )
    return from_call(
        call,
        path,
        request.version,
        mode=request.mode,
        id=request.id,
        context=request.context
        + [escape_variables(call.context)] * bool(request.keep_variables and call.context),
        expect=request.expect + [{"says": escape_variables(request.says)}] * bool(request.says),
        tags=request.tags,
        commit_audio=request.commit_audio,
    )


@page.html.get("/parts/production/wrong-answers")
def render_import_form(
    visit: Visit, suite: str | None = None, call: str = "", agent: str = ""
) -> HTMLResponse:
    call_filter = CallFilter(agent=agent, has_wrong_answers=True)
    count = 1 if call else count_production_calls(visit.project.store, call_filter)
    return visit.render(
        "import_wrong.html", count=count, call_id=call, agent=agent, **_get_suite_choices(visit, suite)
    )


@page.html.get("/parts/production/{call_id}/scenario")
def render_conversion_form(visit: Visit, call_id: str, suite: str | None = None) -> HTMLResponse:
    project, choices = visit.project, _get_suite_choices(visit, suite)
    named: dict[str, list[str]] = {"contexts": [], "matchers": []}
    error_message, is_chat = None, False
    try:
        if choices["suite"]:
            opened = SuiteEditor(_resolve_suite_path(project, choices["suite"]))
            named = {kind: list(opened.get_named(kind)) for kind in named}
            is_chat = (
                isinstance(agent := opened.main_file.suite_settings.get("agent"), dict)
                and agent.get("transport") == "chat"
            )
    except BadInput as error:
        error_message = str(error)
    call = load_imported_call(project, call_id)
    return visit.render(
        "convert.html", call=call, named=named, is_chat=is_chat, error_message=error_message, **choices
    )


def _get_suite_choices(visit: Visit, suite: str | None) -> dict[str, Any]:
    """Return the suite names and the selected suite. An empty name means a new suite."""
    names = visit.project.list_suite_paths(to_edit=True)
    return {"suites": names, "suite": next(iter(names), "") if suite is None else suite}


def _resolve_suite_path(project: Project, name: str) -> Path:
    path = project.inside(name)
    if path.suffix.lower() not in (".yaml", ".yml") or (path.exists() and not is_suite(path, to_edit=True)):
        raise BadInput(f"{name} is not a suite. Name one of the project's, or a new file that ends in .yaml.")
    if path.exists():
        project.suite(name, to_edit=True)  # rejects a suite that includes a file outside the project
    return path


class RatingRequest(BaseModel, extra="forbid"):
    rating: Rating | None
    """Null removes the rating."""


class WrongAnswerRequest(BaseModel, extra="forbid"):
    note: str | None = Field(None, max_length=2000)
    """Why the answer is wrong. A scenario created from it uses this as its description."""


def load_imported_call(project: Project, name: str) -> Call:
    try:
        return find_call(project, find_production_call(project.store, name))
    except BadInput as error:
        raise HTTPException(404, str(error)) from None


@page.api.put("/production/{call_id}/rating")
def set_rating(project: ProjectDependency, call_id: str, request: RatingRequest) -> Review:
    """Rate a call, replacing any rating from its export. `call_id` may be the vendor's id."""
    return rate_call(project.store, load_imported_call(project, call_id).id, request.rating)


@page.api.put("/production/{call_id}/wrong/{turn}")
def mark_wrong_answer(
    project: ProjectDependency, call_id: str, turn: int, request: WrongAnswerRequest | None = None
) -> Review:
    """Mark one of the agent's answers as confirmed wrong. `turn` is an index into the call's turns."""
    note = request.note if request else None
    return mark_answer(project.store, load_imported_call(project, call_id).id, turn, note=note)


@page.api.delete("/production/{call_id}/wrong/{turn}")
def unmark_wrong_answer(project: ProjectDependency, call_id: str, turn: int) -> Review:
    """Remove the mark. A scenario that was created from it is kept."""
    return mark_answer(project.store, load_imported_call(project, call_id).id, turn, is_wrong=False)


@page.html.get("/parts/production/{call_id}/wrong/{turn}")
def render_mark_form(visit: Visit, call_id: str, turn: int) -> HTMLResponse:
    call = load_imported_call(visit.project, call_id)
    if not 0 <= turn < len(call.turns):
        raise HTTPException(404, f"call {call.id} has no turn {turn}.")
    return visit.render("mark_wrong.html", call=call, turn=turn)
