"""The dashboard: production metrics by period and agent."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import Query
from fastapi.responses import HTMLResponse

from rig.config import Settings
from rig.console.web import Page, ProjectDependency, Visit
from rig.errors import BadInput
from rig.quality.calculation import (
    Period,
    build_overview,
    compute_quality,
    list_periods_with_calls,
    list_unsupported_answers,
)
from rig.record.quality import Overview, Quality, UnsupportedAnswer
from rig.report import operations
from rig.report.formatting import format_percent
from rig.store.rows import to_utc

PeriodName = Annotated[str, Query(description="A quarter, as 2026-Q4, or a month, as 2026-12.")]
Timestamp = Annotated[datetime, Query(description="In UTC, unless it has an offset.")]

_MAX_SHOWN_ANSWERS = 10

METRIC_FORMATTERS: dict[str, Any] = {
    "METRIC_LABELS": operations.METRIC_LABELS,
    "format_metric": operations.format_metric,
    "format_counts": operations.format_counts,
    "format_dates": operations.format_dates,
    "format_percent": format_percent,
    "format_target_status": operations.format_target_status,
}
"""Template variables for the pages that show production metrics."""

page = Page("Dashboard", "/dashboard", "chart-line")


@page.api.get("/quality")
def get_quality(
    project: ProjectDependency, since: Timestamp, until: Timestamp, agent: str | None = None
) -> Quality:
    """Metrics of the calls that started at or after `since` and before `until`. Null means not measured."""
    if not all(1970 <= timestamp.year < 3000 for timestamp in (since, until)):
        raise BadInput("`since` or `until` is out of range. Give times in the years 1970 to 2999.")
    if to_utc(since) > to_utc(until):
        raise BadInput("`since` is later than `until`. Swap them.")
    return compute_quality(project.store, project.read_settings(), since, until, agent)


@page.api.get("/quality/overview")
def get_overview(project: ProjectDependency, period: PeriodName, agent: str | None = None) -> Overview:
    """A period's metrics for the project, for each agent, and by day. `agent` filters the daily metrics."""
    return build_overview(project.store, project.read_settings(), Period.parse(period), trend_agent=agent)


@page.api.get("/quality/unsupported")
def get_unsupported_answers(
    project: ProjectDependency,
    period: PeriodName,
    agent: str | None = None,
    calls: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> list[UnsupportedAnswer]:
    """The answers that the documents do not support, from the newest calls that have any."""
    return list_unsupported_answers(
        project.store, project.read_settings(), Period.parse(period), agent, calls
    )


@page.html.get("/dashboard")
def render_dashboard(visit: Visit, period: str = "", agent: str = "") -> HTMLResponse:
    store, settings = visit.project.store, visit.project.read_settings()
    periods = list_periods_with_calls(store, settings.project.zone, now := datetime.now(UTC))
    this_month = Period.from_timestamp(now, settings.project.zone, "monthly")
    selected_period = Period.parse(period) if period else next(iter(periods), this_month)
    period_overview = build_overview(store, settings, selected_period, trend_agent=agent or None)
    shown_quality = (
        next(
            (agent_quality for agent_quality in period_overview.agents if agent_quality.agent == agent), None
        )
        if agent
        else period_overview.project
    )
    has_unsupported = shown_quality and shown_quality.hallucinated and shown_quality.hallucinated.count
    return visit.render(
        "dashboard.html",
        **METRIC_FORMATTERS,
        overview=period_overview,
        quality=shown_quality,
        agent=agent,
        periods=[
            listed_period.name
            for listed_period in (periods if selected_period in periods else [selected_period, *periods])
        ],
        has_calls=bool(periods),
        trends=_build_trend_charts(period_overview, settings),
        unsupported=list_unsupported_answers(store, settings, selected_period, agent, _MAX_SHOWN_ANSWERS)
        if has_unsupported
        else [],
    )


def _build_trend_charts(period_overview: Overview, settings: Settings) -> dict[str, dict[str, Any]]:
    """Return the charts that have data, keyed by title."""

    def build_series(name: str, value: Callable[[Any], float]) -> list[float | None]:
        return [
            None if (metric := getattr(day, name)) is None else value(metric) for day in period_overview.trend
        ]

    def build_rate_chart(**names: str) -> dict[str, Any]:
        lines = {
            label: build_series(name, lambda rate: round(100 * rate.share, 1))
            for name, label in names.items()
        }
        return {"unit": "%", "series": lines}

    charts = {
        "Without a person": build_rate_chart(no_person_asked="No one asked", resolved="Resolved")
        | {
            "max": 100,
            "limit": period_overview.target and round(100 * period_overview.target, 1),
            "limitLabel": "Target",
        },
        "Calls handled": {"bars": True, "series": {"Calls": build_series("calls", int)}},
        "What went wrong": build_rate_chart(
            handed_off="Handed off", hallucinated="Unsupported answers", negative_ratings="Negative ratings"
        ),
        "Latency": {
            "unit": " ms",
            "series": {
                "p95": build_series("latency", lambda times: round(times.p95_ms)),
                "p50": build_series("latency", lambda times: round(times.p50_ms)),
            },
        },
    }
    labels = [f"{day.since.astimezone(settings.project.zone):%b %-d}" for day in period_overview.trend]
    return {
        title: chart | {"labels": labels, "series": measured}
        for title, chart in charts.items()
        if (measured := {name: values for name, values in chart["series"].items() if set(values) - {None}})
    }
