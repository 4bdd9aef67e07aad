"""The Jinja environment, with the filters and view models that templates use for runs and load tests."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime, timedelta, tzinfo
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from rig.record import Run
from rig.record.judgement import BEST_TO_WORST, get_worst_verdict
from rig.record.metrics import LoadMetrics, LoadResult
from rig.report.call import DIVERGENCE_REASONS, format_uncertainty
from rig.report.formatting import build_metric_rows, format_count, format_percent, format_timecode
from rig.report.history import format_age, format_commit


class VerdictCounts(Counter[str]):
    """Call counts by verdict."""

    @property
    def passed(self) -> int:
        return self["pass"] + self["warn"]

    @property
    def conclusive(self) -> int:
        return self.passed + self["fail"]

    @property
    def pass_rate(self) -> float | None:
        """As in a comparison, `warn` counts as a pass and `error` is excluded."""
        return self.passed / self.conclusive if self.conclusive else None

    @property
    def worst(self) -> str:
        return get_worst_verdict(verdict for verdict in BEST_TO_WORST if self[verdict])

    def iter_in_order(self) -> Iterator[tuple[str, int]]:
        return ((verdict, self[verdict]) for verdict in BEST_TO_WORST if self[verdict])


Chart = dict[str, Any]
Interval = tuple[float, float, LoadMetrics]


def build_load_charts(load: LoadResult) -> dict[str, Chart]:
    """Return chart.js data keyed by title. Latency against concurrency comes first."""
    charts: dict[str, Chart] = {}
    if any(level.latency_ms for level in load.levels):
        bands = _build_lag_bands(
            (point.calls_from - 0.5, point.calls_to + 0.5, point) for point in load.levels
        )
        if knee := load.knee:
            bands.append({"from": knee.holds, "to": knee.gives_way, "label": "knee", "colour": "--fail"})
        axis = {"x": [level.calls_to for level in load.levels], "xLabel": "Calls at once", "bands": bands}
        charts["Latency against concurrency"] = (
            axis | _build_latency_series(load, load.levels) | {"height": 240}
        )
    if buckets := load.timeline:
        bands = _build_lag_bands((point.start_s, point.end_s, point) for point in buckets)
        midpoints_s = [round((point.start_s + point.end_s) / 2, 1) for point in buckets]
        axis = {"x": midpoints_s, "xLabel": "Second", "bands": bands}
        series = {
            "Live": [point.live for point in buckets],
            "Asked" if load.by == "calls" else "Asked, a second": [
                round(point.asked, 1) for point in buckets
            ],
            "Failed": [point.failed for point in buckets],
        }
        colours = dict(zip(series, ("--accent", "--dim", "--fail"), strict=True))
        charts["Calls over time"] = axis | {"series": series, "colours": colours}
        if any(point.latency_ms for point in buckets):
            charts["Latency over time"] = axis | _build_latency_series(load, buckets)
    return charts


def _build_latency_series(load: LoadResult, points: Sequence[LoadMetrics]) -> Chart:
    series = {
        percentile_name: [
            point.latency_ms and round(getattr(point.latency_ms, percentile_name)) for point in points
        ]
        for percentile_name in ("p95", "p50")
    }
    limit = next(
        (limit_result.limit for limit_result in load.limits if limit_result.kind == "latency_p95_ms"), None
    )
    return {"series": series, "unit": " ms", "limit": limit}


def _build_lag_bands(intervals: Iterable[Interval]) -> list[Chart]:
    """Return the intervals in which the rig lagged or had errors, merging adjacent ones."""
    bands: list[Chart] = []
    for start, end, measured in intervals:
        if not (measured.doubtful_replies or measured.errors):
            continue
        if bands and bands[-1]["to"] >= start:
            bands[-1]["to"] = end
        else:
            bands.append({"from": start, "to": end, "label": "rig", "colour": "--warn"})
    return bands


class ScenarioRow(NamedTuple):
    id: str
    verdict: str
    """`pending` before its first call, and the worst so far until the run has ended."""
    tally: VerdictCounts
    note: str | None
    change: str | None
    """A field of `Changes`."""


def build_scenario_rows(run: Run, counts_by_scenario: Mapping[str, VerdictCounts]) -> list[ScenarioRow]:
    """Return one row per scenario, worst verdict first."""
    results = {result.id: result for result in run.scenarios}
    changes = {name: change for change, names in run.changes or () for name in names}
    rows = []
    for name in dict.fromkeys([*run.planned, *results, *counts_by_scenario]):
        counts, result = counts_by_scenario.get(name, VerdictCounts()), results.get(name)
        verdict = result.verdict if result else counts.worst if counts else "pending"
        rows.append(ScenarioRow(name, verdict, counts, result.note if result else None, changes.get(name)))
    order = [*reversed(BEST_TO_WORST), "pending"]
    return sorted(rows, key=lambda row: order.index(row.verdict))


STATIC_DIRECTORY = Path(__file__).with_name("static")
STYLES = ("css/theme.css", "css/layout.css", "css/parts.css", "css/controls.css")
CALL_STYLES = ("css/call.css", "css/timeline.css")
CALL_SCRIPTS = ("vendor/wavesurfer/wavesurfer.min.js", "js/recording.js", "js/timeline.js", "js/call.js")
"""In load order."""
CHART_STYLES = ("vendor/uplot/uPlot.min.css", "css/chart.css")
CHART_SCRIPTS = ("vendor/uplot/uPlot.iife.min.js", "js/chart.js")

display_time_zone = ContextVar[tzinfo | None]("shown_zone", default=None)
"""The time zone of the page being rendered. None is the system's zone."""


def create_environment(*directories: Path) -> Environment:
    """Create an environment that loads templates from `directories`, then from the shared directory."""
    environment = Environment(
        loader=FileSystemLoader([*directories, Path(__file__).with_name("templates")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "age": format_age,
        "by_key": group_by_key,
        "timecode": format_timecode,
        "pluralize": format_count,
        "duration": format_duration,
        "json": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
        "ms": lambda ms: "\u2013" if ms is None else f"{ms:,.0f} ms",
        "number": "{:,}".format,
        "percent": lambda fraction: "\u2013" if fraction is None else format_percent(fraction, 0),
        "settings": format_settings,
        "timestamp": format_timestamp,
        "humanize": lambda name: name.replace("_", " "),
    }
    environment.globals |= {
        "icon": render_icon,
        "format_uncertainty": format_uncertainty,
        "build_metric_rows": build_metric_rows,
        "format_commit": format_commit,
        "VerdictCounts": VerdictCounts,
        "build_load_charts": build_load_charts,
        "DIVERGENCE_REASONS": DIVERGENCE_REASONS,
        "CHART_STYLES": CHART_STYLES,
        "CHART_SCRIPTS": CHART_SCRIPTS,
        "STYLES": STYLES,
        "CALL_STYLES": CALL_STYLES,
        "CALL_SCRIPTS": CALL_SCRIPTS,
    }
    return environment


def render_icon(name: str) -> Markup:
    """Render an icon. `name` must be listed in scripts/vendor.py."""
    return Markup(f'<svg class="icon" viewBox="0 0 24 24" aria-hidden="true">{_load_icons()[name]}</svg>')


def group_by_key(tables: Iterable[Mapping[str, object]]) -> list[tuple[str, list[object]]]:
    """Return each key of any table, with its value (or None) in every table."""
    tables = list(tables)
    keys = dict.fromkeys(key for table in tables for key in table)
    return [(key, [table.get(key) for table in tables]) for key in keys]


def format_duration(elapsed: timedelta | None) -> str:
    if elapsed is None:
        return "\u2013"
    minutes, seconds = divmod(max(0, round(elapsed.total_seconds())), 60)
    hours, minutes = divmod(minutes, 60)
    return (
        f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
    )


def format_settings(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {format_settings(item) or 'empty'}" for name, item in value.items())
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp.astimezone(display_time_zone.get()):%Y-%m-%d %H:%M %Z}"


@cache
def _load_icons() -> dict[str, str]:
    return dict(json.loads((STATIC_DIRECTORY / "vendor/lucide/icons.json").read_bytes()))
