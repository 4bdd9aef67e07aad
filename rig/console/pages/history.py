"""The history page: the list of runs, their trend, and each suite's gate decision."""

from collections.abc import Sequence
from datetime import tzinfo
from typing import Annotated, Any

from fastapi import Query
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from rig.analysis.gate import Gate, evaluate_gate
from rig.config import GateMode
from rig.console.project import Project, update_settings
from rig.console.web import Page, PageNumber, Pagination, ProjectDependency, Visit
from rig.errors import BadInput, RigError
from rig.record import Run
from rig.report.html.environment import VerdictCounts
from rig.store.queries import RunListEntry, list_recent_values, list_runs

_PAGE_SIZE = 25
_TREND_RUN_COUNT = 40

page = Page("History", "/", "history")


class ListedRun(BaseModel):
    run: Run
    """Without its calls."""
    verdicts: dict[str, int]
    """The number of calls with each verdict."""


@page.api.get("/runs")
def get_runs(
    project: ProjectDependency,
    suite: str | None = None,
    agent: str | None = None,
    reason: str | None = None,
    label: str | None = None,
    skip: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = _PAGE_SIZE,
) -> list[ListedRun]:
    """The runs, newest first, each without its calls and with a count of their verdicts."""
    listed = list_runs(
        project.store, limit=limit, skip=skip, suite=suite, agent=agent, reason=reason, label=label
    )
    return [ListedRun(run=row.run, verdicts=row.verdicts) for row in listed]


@page.html.get("/")
def render_history(
    visit: Visit, suite: str = "", agent: str = "", reason: str = "", page: PageNumber = 1
) -> HTMLResponse:
    store, filters = visit.project.store, {"suite": suite, "agent": agent, "reason": reason}
    paged = Pagination[RunListEntry](page, _PAGE_SIZE)
    paged.set_items(list_runs(store, limit=_PAGE_SIZE + 1, skip=paged.skip, **filters))
    latest_run = (
        next((row.run for row in paged.items if row.run.is_gated or reason), None) if page == 1 else None
    )
    similar_runs = latest_run and list_runs(
        store, limit=_TREND_RUN_COUNT, suite=latest_run.suite, agent=latest_run.agent, reason=reason
    )
    return visit.render(
        "history.html",
        paged=paged,
        selected=filters,
        choices=list_recent_values(store, *filters),
        job=visit.project.jobs.get_newest(),
        latest_run=latest_run,
        trends=_build_trend_charts(similar_runs, latest_run, visit.project.get_time_zone())
        if latest_run and similar_runs
        else None,
    )


def _build_trend_charts(
    listed: Sequence[RunListEntry], latest_run: Run, zone: tzinfo | None
) -> dict[str, Any] | None:
    """Chart the finished runs comparable to the newest; a search or another profile would skew the trend."""

    def get_comparability_key(run: Run) -> object:
        return run.is_gated, run.transport, run.profile and run.profile.name

    comparable = [
        row
        for row in reversed(listed)
        if row.run.status == "finished"
        and get_comparability_key(row.run) == get_comparability_key(latest_run)
    ]
    rates = [VerdictCounts(row.verdicts).pass_rate for row in comparable]
    latencies = [row.run.figures and row.run.figures.latency_ms for row in comparable]
    axis = {
        "labels": [f"{row.run.started_at.astimezone(zone):%b %-d, %H:%M}" for row in comparable],
        "links": [f"/runs/{row.run.id}" for row in comparable],
    }
    if len(comparable) < 2:
        return None
    return {
        "runs": len(comparable),
        "pass_rate": axis
        | {"unit": "%", "max": 100, "series": {"Passed": [rate and round(100 * rate, 1) for rate in rates]}},
        "latency": any(latencies)
        and axis
        | {
            "unit": " ms",
            "series": {
                percentile_name: [row and round(getattr(row, percentile_name)) for row in latencies]
                for percentile_name in ("p95", "p50")
            },
        },
    }


_MAX_GATE_SUITES = 12


class GateModeSetting(BaseModel):
    mode: GateMode


@page.api.get("/gate")
def get_gate(project: ProjectDependency, suite: str, any_version: bool = False) -> Gate:
    """The gate's decision, as from `rig gate --json`. `suite` is a path in the project."""
    return evaluate_gate(
        project.store, project.suite(suite), project.read_settings().gate.mode, any_version=any_version
    )


@page.api.get("/gate/mode")
def get_mode(project: ProjectDependency) -> GateModeSetting:
    """The gate's mode, which decides whether a failed run blocks the deploy."""
    return GateModeSetting(mode=project.read_settings().gate.mode)


@page.api.put("/gate/mode")
def set_mode(project: ProjectDependency, setting: GateModeSetting) -> GateModeSetting:
    """Write the mode to `rig.toml`, preserving its other lines."""
    update_settings(project, "gate", {"mode": setting.mode})
    return get_mode(project)


@page.html.get("/parts/gate")
def render_gate_card(visit: Visit) -> HTMLResponse:
    project, names = visit.project, visit.project.list_suite_paths()
    mode = project.read_settings().gate.mode
    shown = [] if mode == "off" else names[:_MAX_GATE_SUITES]
    gates = {name: _get_gate_or_error(project, name) for name in shown}
    return visit.render("gate.html", mode=mode, gates=gates, suites=len(names))


def _get_gate_or_error(project: Project, suite: str) -> Gate | str:
    try:
        return get_gate(project, suite)
    except (BadInput, RigError) as error:
        return str(error)
