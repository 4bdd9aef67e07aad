"""The run page, and the routes that start, poll and cancel a run."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated
from urllib.parse import quote

from fastapi import HTTPException, Query
from fastapi.responses import HTMLResponse, Response
from pydantic import BaseModel, ConfigDict, Field

from rig.console.jobs import Job
from rig.console.web import Page, PageNumber, Pagination, ProjectDependency, Visit
from rig.errors import BadInput, suggest_name
from rig.record import Call, Run
from rig.record.judgement import Verdict
from rig.report.html.document import render_html_report
from rig.report.html.environment import VerdictCounts, build_scenario_rows
from rig.runner.context import MAX_LABEL_LENGTH
from rig.store.queries import count_verdicts_by_scenario, list_calls_worst_first
from rig.store.store import Store
from rig.store.tables import PRODUCTION

_CALLS_PER_PAGE = 50
_SCENARIOS_PER_PAGE = 10

page = Page("Runs")


class CallList(BaseModel):
    total: int
    calls: list[Call]


def find_run(store: Store, name: str) -> Run:
    """Load a run without its calls, or raise a 404."""
    try:
        return store.load(store.resolve_run_id(name), with_calls=False)
    except BadInput as error:
        raise HTTPException(404, str(error)) from None


@page.api.get("/runs/{run_id}")
def get_run(project: ProjectDependency, run_id: str) -> Run:
    """A run without its calls. `run_id` may be a suffix of the id, or `last`."""
    return find_run(project.store, run_id)


@page.api.get("/runs/{run_id}/calls")
def list_run_calls(
    project: ProjectDependency,
    run_id: str,
    scenario: str | None = None,
    verdict: Verdict | None = None,
    skip: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = _CALLS_PER_PAGE,
) -> CallList:
    """A run's calls, the worst first."""
    store, run = project.store, find_run(project.store, run_id)
    selected_counts = _sum_verdicts(_count_verdicts_by_scenario(store, run, scenario), scenario, verdict)
    calls = list_calls_worst_first(store, run.id, selected_counts, scenario=scenario, skip=skip, limit=limit)
    return CallList(total=selected_counts.total(), calls=calls)


@page.api.get("/runs/{run_id}/report", response_class=HTMLResponse)
def download_report(project: ProjectDependency, run_id: str) -> Response:
    """The run as one HTML file with its audio inside, as `--html` writes it."""
    run = project.store.load(find_run(project.store, run_id).id)
    for call in run.calls:
        call.audio = call.audio if project.resolve_stored_file(call.audio) else None
    download = {"Content-Disposition": f"attachment; filename*=utf-8''{quote(run.id, safe='')}.html"}
    return HTMLResponse(render_html_report(run), headers=download)


@page.html.get("/runs/{run_id}")
def render_run(
    visit: Visit,
    run_id: str,
    scenario: str | None = None,
    verdict: Verdict | None = None,
    page: PageNumber = 1,
    scenarios_page: PageNumber = 1,
) -> HTMLResponse:
    project, store = visit.project, visit.project.store
    run = find_run(store, run_id)
    counts_by_scenario = _count_verdicts_by_scenario(store, run, scenario)
    selected_counts = _sum_verdicts(counts_by_scenario, scenario, verdict)
    calls = Pagination[Call](page, _CALLS_PER_PAGE, selected_counts.total())
    calls.set_items(
        list_calls_worst_first(
            store, run.id, selected_counts, scenario=scenario, skip=calls.skip, limit=calls.size
        )
    )
    rows = [] if run.transport == PRODUCTION else build_scenario_rows(run, counts_by_scenario)
    job = project.jobs.get_newest()
    return visit.render(
        "run.html",
        run=run,
        tally=_sum_verdicts(counts_by_scenario),
        filtered_tally=_sum_verdicts(counts_by_scenario, scenario),
        scenarios=Pagination.from_items(rows, scenarios_page, _SCENARIOS_PER_PAGE),
        scenario_link=lambda name: visit.with_query(scenario=name, verdict=None, page=None) + "#calls",
        calls=calls,
        scenario=scenario,
        verdict=verdict,
        job=job if job and job.run == run.id else None,
        suite=None if run.imported else project.get_relative_path(run.suite_path),
    )


def _count_verdicts_by_scenario(store: Store, run: Run, scenario: str | None) -> dict[str, VerdictCounts]:
    """Count verdicts by scenario. An import has one scenario per call, so its counts are pooled."""
    is_pooled = run.transport == PRODUCTION and not scenario
    return {
        name: VerdictCounts(verdicts)
        for name, verdicts in count_verdicts_by_scenario(store, run.id, as_one=is_pooled).items()
    }


def _sum_verdicts(
    counts_by_scenario: Mapping[str, Counter[str]], scenario: str | None = None, verdict: str | None = None
) -> VerdictCounts:
    total = VerdictCounts()
    for name, verdicts in counts_by_scenario.items():
        if name == (scenario or name):
            total.update({verdict: verdicts[verdict]} if verdict else verdicts)
    return total


class StartRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    suite: str
    """Its path in the project."""
    only: Annotated[list[str], Field(min_length=1)] | None = None
    """Scenario ids. All of them by default."""
    repeat: Annotated[int, Field(ge=1)] | None = None
    concurrency: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=0)] | None = None
    label: Annotated[str, Field(max_length=MAX_LABEL_LENGTH, pattern=r"^[^\x00]*$")] | None = None


@page.api.post("/runs", status_code=202)
def start_run(project: ProjectDependency, request: StartRequest) -> Job:
    """Start `rig run` in a separate process. Returns 409 while another job is running."""
    path, suite = project.inside(request.suite), project.suite(request.suite).suite
    ids = [scenario.id for scenario in suite.scenarios]
    if unknown := sorted(set(request.only or ()) - set(ids)):
        raise BadInput(
            f"{request.suite}: there is no scenario {unknown[0]!r}. {suggest_name(unknown[0], ids)}"
        )
    options = request.model_dump(exclude={"suite", "only"}, exclude_none=True)
    only = (
        request.only
        if request.only
        and set(request.only) != {scenario.id for scenario in suite.scenarios if not scenario.draft}
        else []
    )
    arguments = [
        *(f"--{name}={value}" for name, value in options.items()),
        *(f"--only={scenario_id}" for scenario_id in only),
    ]
    return project.jobs.start(f"A run of {suite.name}", ["run", str(path), *arguments], path)


@page.api.get("/jobs/{job_id}")
def get_job(project: ProjectDependency, job_id: str) -> Job:
    """A job's state. Once `run` is set, that run reports the progress."""
    if not (job := project.jobs.get(job_id)):
        raise HTTPException(404, f"this console has started no job {job_id!r}.")
    return job


@page.api.post("/jobs/{job_id}/cancel")
def cancel_job(project: ProjectDependency, job_id: str) -> Job:
    """Hang up, and keep the finished calls. `rig run --resume` makes the remaining calls."""
    project.jobs.cancel(job_id)
    return get_job(project, job_id)


@page.html.get("/parts/start")
def render_start_form(visit: Visit, suite: str = "") -> HTMLResponse:
    project, names = visit.project, visit.project.list_suite_paths()
    suite, scenarios, error_message = suite or next(iter(names), ""), [], None
    try:
        scenarios = project.suite(suite).suite.scenarios if suite else []
    except BadInput as error:
        error_message = str(error)
    ready = [scenario for scenario in scenarios if not scenario.draft]
    suites = sorted({*names, suite} - {""})
    return visit.render(
        "start.html", suites=suites, suite=suite, scenarios=ready, error_message=error_message
    )
