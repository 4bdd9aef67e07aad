"""The list of suites, a suite's page, and bulk operations on its scenarios."""

import re
from pathlib import Path
from typing import Annotated

from fastapi import Query
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from rig.cases import edits
from rig.cases.editor import Kind
from rig.cases.edits import create_suite
from rig.console import suite_listing
from rig.console.project import OutsideProjectError
from rig.console.suite_documents import (
    EditRequest,
    RequestBody,
    SaveResponse,
    SuiteDependency,
    create_field_error,
    list_suite_files,
    open_suite,
)
from rig.console.suite_listing import NamedRow, ScenarioRow, SuiteRow
from rig.console.web import Page, PageNumber, Pagination, ProjectDependency, Visit
from rig.errors import BadInput
from rig.store.queries import find_latest_run_of_file
from rig.wire.registry import list_transport_names

_SUITES_PER_PAGE = 25
_ROWS_PER_PAGE = 100

page = Page("Suites", "/suites", "list-checks")


class NewSuiteRequest(RequestBody):
    name: str = ""
    url: str = ""
    """The agent's URL."""
    transport: str | None = None
    file: Annotated[str, Field(max_length=200)] | None = None
    """Its path in the project. By default it is named after the suite."""


class SuiteContents(BaseModel):
    suite: SuiteRow
    scenarios: list[ScenarioRow]
    matchers: list[NamedRow]
    contexts: list[NamedRow]


@page.api.get("/suites")
def list_suites(project: ProjectDependency) -> list[SuiteRow]:
    """The project's suites, with those that do not load."""
    return suite_listing.build_suite_rows(project, list_suite_files(project))


@page.api.post("/suites", status_code=201)
def add_suite(project: ProjectDependency, request: NewSuiteRequest) -> SuiteRow:
    """Write a suite with an agent, and no scenario yet."""
    if not (stem := re.sub(r"\W+", "-", request.name.lower()).strip("-")):
        raise create_field_error("name", "Give the suite a name.")
    if not re.fullmatch(r"(?:\w+:|\$\{)\S+", request.url.strip()):
        raise create_field_error("url", "Give the agent's address, such as ws://127.0.0.1:7860/ws.")
    if request.transport not in (None, *list_transport_names()):
        raise create_field_error("transport", f"Use one of: {', '.join(list_transport_names())}.")
    file = (request.file or f"{stem[:80]}.yaml").strip()
    try:
        path = project.inside(file)
    except OutsideProjectError as error:
        raise create_field_error("file", str(error)) from None
    if Path(file).suffix.lower() not in (".yaml", ".yml"):
        raise create_field_error("file", f"{file} is not a YAML file name. End it in .yaml.")
    if path.exists():
        raise create_field_error("file", f"{file} exists already. Choose another name.")
    agent = {"url": request.url.strip()} | ({"transport": request.transport} if request.transport else {})
    create_suite(path, {"name": request.name.strip(), "agent": agent})
    return suite_listing.build_suite_row(open_suite(project, file))


@page.api.get("/suite")
def get_suite_contents(
    project: ProjectDependency,
    opened: SuiteDependency,
    skip: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> SuiteContents:
    """A suite's scenarios, each with its last result, and its matchers and contexts."""
    window = slice(skip, skip + limit)
    return SuiteContents(
        suite=suite_listing.build_suite_row(opened),
        scenarios=suite_listing.build_scenario_rows(project, opened, opened.list_names("scenarios")[window]),
        matchers=suite_listing.build_named_rows(opened, "matchers", opened.list_names("matchers")[window]),
        contexts=suite_listing.build_named_rows(opened, "contexts", opened.list_names("contexts")[window]),
    )


@page.html.get("/suites")
def render_suite_list(visit: Visit, page: PageNumber = 1) -> HTMLResponse:
    project = visit.project
    paged = Pagination.from_items(list_suite_files(project), page, _SUITES_PER_PAGE)
    rows = suite_listing.build_suite_rows(project, paged.items)
    last_runs = {
        row.file: find_latest_run_of_file(project.store, row.name, Path(row.file).name) for row in rows
    }
    return visit.render(
        "suites/list.html", paged=paged, rows=rows, last_runs=last_runs, transports=list_transport_names()
    )


@page.html.get("/suite")
def render_suite(
    visit: Visit,
    opened: SuiteDependency,
    kind: Kind = "scenarios",
    q: str = "",
    tag: str = "",
    drafts: bool = False,
    page: PageNumber | None = None,
    at: str | None = None,
) -> HTMLResponse:
    """`at` selects the page that contains the row with that name."""
    project, names = visit.project, suite_listing.search_parts(opened, kind, q, tag, drafts=drafts)
    row = (page - 1) * _ROWS_PER_PAGE if page else names.index(at) if at in names else 0
    paged = Pagination.from_items(
        names, max(0, min(row, len(names) - 1)) // _ROWS_PER_PAGE + 1, _ROWS_PER_PAGE
    )
    job = project.jobs.get_newest()
    return visit.render(
        "suites/suite.html",
        suite=suite_listing.build_suite_row(opened),
        is_editable=bool(opened.parts),
        kind=kind,
        paged=paged,
        rows=suite_listing.build_scenario_rows(project, opened, paged.items)
        if kind == "scenarios"
        else suite_listing.build_named_rows(opened, kind, paged.items),
        selected={"q": q, "tag": tag, "drafts": drafts, "at": at},
        tags=suite_listing.list_tags(opened),
        other_suites=[file for file in list_suite_files(project) if file != opened.file],
        job=job if job and job.suite == str(opened.path) else None,
    )


class SelectionRequest(EditRequest):
    names: Annotated[list[str], Field(min_length=1)]


class MoveRequest(SelectionRequest):
    to: str
    """The other suite's path in the project."""
    keep: bool = False
    """Copy the scenarios instead of moving them."""


class DeleteRequest(SelectionRequest):
    kind: Kind = "scenarios"
    """Matchers and contexts are deleted one at a time."""


@page.api.post("/suite/duplicate")
def duplicate_selection(opened: SuiteDependency, selection: SelectionRequest) -> SaveResponse:
    """Copy scenarios within their suite. Each copy's id ends in `-copy`."""
    with opened.guard_edit(selection.version):
        return SaveResponse(
            version=edits.duplicate_scenarios(opened.path, selection.version, selection.names)
        )


@page.api.post("/suite/move")
def move_selection(project: ProjectDependency, opened: SuiteDependency, move: MoveRequest) -> SaveResponse:
    """Append scenarios to another suite, with their comments, matchers and contexts."""
    target = open_suite(project, move.to)
    with target.guard_edit(), opened.guard_edit(move.version):
        version, _ = edits.move_scenarios(
            opened.path, move.version, move.names, target.path, target.version, copy=move.keep
        )
    return SaveResponse(version=version)


@page.api.post("/suite/delete")
def delete_selection(opened: SuiteDependency, deletion: DeleteRequest) -> SaveResponse:
    """Remove scenarios, or a matcher or a context that no scenario names."""
    with opened.guard_edit(deletion.version):
        if deletion.kind == "scenarios":
            return SaveResponse(version=edits.remove_scenarios(opened.path, deletion.version, deletion.names))
        if len(deletion.names) > 1:
            raise BadInput(f"Delete {deletion.kind} one at a time.")
        return SaveResponse(
            version=edits.remove_named(opened.path, deletion.version, deletion.kind, deletion.names[0])
        )
