"""Quality metrics for any time range, from cached daily aggregates. No LLM is called.

A complete day's aggregate is valid until one of its calls or the assessment configuration changes.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np
import orjson

from rig.config import Settings
from rig.errors import BadInput, RigError
from rig.production.classification import classify_calls
from rig.quality.assessment import AssessmentConfig
from rig.quality.metrics import QualityCounts, compute_quality_metrics, count_by_agent, sum_counts
from rig.record.quality import Overview, Quality, UnsupportedAnswer
from rig.store.quality import (
    CachedDay,
    compute_cache_keys,
    count_test_runs,
    find_unsupported_turns,
    get_call_time_range,
    load_cached_days,
    query_assessed_rows,
    save_cached_days,
)
from rig.store.rows import to_utc
from rig.store.store import Store

_PERIOD_NAME = re.compile(r"((?:19[7-9]|2\d\d)\d)-(?:Q([1-4])|(0?[1-9]|1[0-2]))", re.IGNORECASE | re.ASCII)
_EARLIEST = datetime(1970, 1, 2, tzinfo=UTC)


@dataclass(frozen=True, order=True)
class Period:
    """A calendar month or quarter."""

    first_month: int
    """Months since January of the year 0."""
    months: int

    @staticmethod
    def parse(name: str) -> Period:
        if not (match := _PERIOD_NAME.fullmatch(name.strip())):
            raise BadInput(f"invalid period {name!r}. Give a quarter as 2026-Q4, or a month as 2026-12.")
        january = int(match[1]) * 12
        return (
            Period(january + 3 * int(match[2]) - 3, 3) if match[2] else Period(january + int(match[3]) - 1, 1)
        )

    @staticmethod
    def from_timestamp(timestamp: datetime, zone: ZoneInfo, kind: Literal["monthly", "quarterly"]) -> Period:
        local, months = timestamp.astimezone(zone), 3 if kind == "quarterly" else 1
        return Period((local.year * 12 + local.month - 1) // months * months, months)

    @property
    def name(self) -> str:
        year, month = divmod(self.first_month, 12)
        return f"{year}-Q{month // 3 + 1}" if self.months == 3 else f"{year}-{month + 1:02}"

    @property
    def previous(self) -> Period:
        return Period(self.first_month - self.months, self.months)

    @property
    def next(self) -> Period:
        return Period(self.first_month + self.months, self.months)

    def get_bounds(self, zone: ZoneInfo) -> tuple[datetime, datetime]:
        """Return the half-open interval [start, end), in UTC."""
        return get_day_start(self._first_day, zone), get_day_start(self.next._first_day, zone)

    @property
    def _first_day(self) -> date:
        return date(self.first_month // 12, self.first_month % 12 + 1, 1)


def list_periods_with_calls(store: Store, zone: ZoneInfo, now: datetime) -> list[Period]:
    """Return the months, then the quarters, from the first call to the last, each newest first.

    Future months are excluded, since an export may have wrong timestamps.
    """
    _, end_of_month = Period.from_timestamp(now, zone, "monthly").get_bounds(zone)
    if not (span := get_call_time_range(store, _EARLIEST, end_of_month)):
        return []
    first, last = (Period.from_timestamp(timestamp, zone, "monthly").first_month for timestamp in span)
    return [
        Period(first_month, months)
        for months in (1, 3)
        for first_month in range(last // months * months, first - months, -months)
    ]


def get_day_start(day: date, zone: ZoneInfo) -> datetime:
    return datetime.combine(day, time(), zone).astimezone(UTC)


def iterate_days(since: datetime, until: datetime, zone: ZoneInfo) -> Iterator[tuple[datetime, datetime]]:
    """Yield the start and end of each calendar day that overlaps [`since`, `until`)."""
    day = since.astimezone(zone).date()
    while (start := get_day_start(day, zone)) < until:
        day += timedelta(1)
        yield start, get_day_start(day, zone)


_CACHE_VERSION = 2
"""The cache version of daily aggregates. Increment it whenever the counts change meaning."""
_LATENCY_DTYPE = "<i4"


@dataclass(frozen=True)
class DailyCounts:
    counts_by_day: dict[datetime, dict[str, QualityCounts]]
    """By day start, then by agent. Days without calls are omitted."""
    limited_from: datetime | None
    """The start of the day that reached `read_limit`. That day and earlier days are incomplete."""


def load_daily_counts(
    store: Store,
    config: AssessmentConfig,
    zone: ZoneInfo,
    since: datetime,
    until: datetime,
    progress: Callable[[str], None],
) -> DailyCounts:
    span = get_call_time_range(store, since, until)
    days = list(iterate_days(span[0], span[1] + timedelta.resolution, zone))[::-1] if span else []
    intervals = [(max(start, since), min(end, until)) for start, end in days]
    cached, new_entries = load_cached_days(store, since, until), []
    counts_by_day, remaining_calls = {}, config.settings.read_limit
    limited_from = None
    # Cache keys are read before the rows, so an aggregate that misses a later change is never current.
    for day, interval, (call_count, row_key) in zip(
        days, intervals, compute_cache_keys(store, intervals), strict=True
    ):
        if not call_count:
            continue
        cache_key = f"{_CACHE_VERSION} {config.config_hash} {day[1].timestamp()} {row_key}"
        is_complete = interval == day and call_count <= remaining_calls
        if is_complete and (entry := cached.get(day[0])) and entry.stamp == cache_key:
            counts_by_day[day[0]] = _deserialize_day(entry)
        elif remaining_calls:
            progress(f"Reading {day[0].astimezone(zone):%Y-%m-%d}")
            classify_calls(store, config.settings, *interval)
            rows = query_assessed_rows(
                store,
                *interval,
                config.sample,
                limit=remaining_calls if call_count > remaining_calls else None,
            )
            counts_by_day[day[0]] = count_by_agent(rows, config)
            if is_complete and not any(
                agent_counts.counts["behind"] for agent_counts in counts_by_day[day[0]].values()
            ):
                new_entries.append(_serialize_day(day[0], cache_key, counts_by_day[day[0]]))
        if (remaining_calls := remaining_calls - call_count) < 0:
            limited_from = day[0]
            break
    with suppress(RigError):  # the cache is optional
        save_cached_days(store, new_entries)
    return DailyCounts(counts_by_day, limited_from)


def _serialize_day(start: datetime, cache_key: str, by_agent: Mapping[str, QualityCounts]) -> CachedDay:
    counts = orjson.dumps(
        [
            (agent, agent_counts.counts, len(agent_counts.latencies_ms))
            for agent, agent_counts in by_agent.items()
        ]
    )
    latencies = sum_counts(by_agent.values()).latencies_ms.astype(_LATENCY_DTYPE)
    return CachedDay(start, cache_key, counts.decode(), latencies.tobytes())


def _deserialize_day(day: CachedDay) -> dict[str, QualityCounts]:
    remaining, by_agent = np.frombuffer(day.latencies_ms, _LATENCY_DTYPE), {}
    for agent, counts, reply_count in orjson.loads(day.counts):
        by_agent[agent], remaining = (
            QualityCounts(Counter(counts), remaining[:reply_count]),
            remaining[reply_count:],
        )
    return by_agent


def list_unsupported_answers(
    store: Store, settings: Settings, period: Period, agent: str | None, call_limit: int
) -> list[UnsupportedAnswer]:
    """Return the unsupported answers of the newest `call_limit` calls that have any."""
    documents_hashes, bounds = (
        AssessmentConfig(settings.quality).documents_hashes,
        period.get_bounds(settings.project.zone),
    )
    matches = find_unsupported_turns(store, documents_hashes, *bounds, agent, call_limit)
    return [
        UnsupportedAnswer(call_id=call.id, started_at=call.started_at, turn=index, text=turn.caption)
        for call, indexes in ((store.load_call(call_id), indexes) for call_id, indexes in matches)
        for index, turn in enumerate(call.turns)
        if index in indexes
    ]


def compute_quality(
    store: Store, settings: Settings, since: datetime, until: datetime, agent: str | None = None
) -> Quality:
    """Covers the calls that started in [`since`, `until`), for `agent` or else the whole project."""
    return _RangeMetrics(store, settings, since, until).compute_total(agent)


def compute_quality_by_agent(
    store: Store, settings: Settings, since: datetime, until: datetime
) -> tuple[Quality, list[Quality]]:
    """Return the project's metrics and each agent's, reading the store once."""
    range_metrics = _RangeMetrics(store, settings, since, until)
    return range_metrics.compute_total(None), range_metrics.compute_by_agent()


def build_overview(
    store: Store,
    settings: Settings,
    period: Period,
    *,
    trend_agent: str | None = None,
    now: datetime | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> Overview:
    """`trend_agent` selects an agent's trend instead of the project's."""
    now, zone, target = now or datetime.now(UTC), settings.project.zone, settings.report.target
    since, until = period.get_bounds(zone)
    range_metrics = _RangeMetrics(store, settings, since, until, progress)
    project = range_metrics.compute_total(None)
    headline = project.no_person_asked
    return Overview(
        period=period.name,
        timezone=settings.project.timezone,
        is_over=until <= now,
        target=target,
        is_target_met=None if target is None or not headline else headline.share >= target,
        project=project,
        agents=range_metrics.compute_by_agent(),
        trend=[
            range_metrics.compute_day(start, end, trend_agent)
            for start, end in iterate_days(since, until, zone)
            if start <= max([now, *range_metrics.days.counts_by_day])
        ],
    )


class _RangeMetrics:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        since: datetime,
        until: datetime,
        progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._since, self._until = to_utc(since), to_utc(until)
        self._config = AssessmentConfig(settings.quality)
        zone = settings.project.zone
        self.days = load_daily_counts(store, self._config, zone, self._since, self._until, progress)
        self._runs = count_test_runs(store, self._since, self._until)

    def compute_total(self, agent: str | None) -> Quality:
        quality = self._compute_metrics(self.days.counts_by_day.values(), self._since, self._until, agent)
        runs = (verdicts for name, verdicts in self._runs.items() if agent in (None, name))
        quality.test_runs = dict(sum(runs, Counter()))
        return quality

    def compute_by_agent(self) -> list[Quality]:
        """Sorted by call count, descending."""
        names = {name for day in self.days.counts_by_day.values() for name in day} | set(self._runs)
        return sorted(map(self.compute_total, names), key=lambda quality: (-quality.calls, quality.agent))

    def compute_day(self, start: datetime, end: datetime, agent: str | None) -> Quality:
        return self._compute_metrics([self.days.counts_by_day.get(start, {})], start, end, agent)

    def _compute_metrics(
        self, days: Iterable[Mapping[str, QualityCounts]], since: datetime, until: datetime, agent: str | None
    ) -> Quality:
        totals = sum_counts(
            agent_counts for day in days for name, agent_counts in day.items() if agent in (None, name)
        )
        limit = self.days.limited_from
        is_limited = limit is not None and since <= max(limit, self._since)
        return compute_quality_metrics(
            totals, self._config, since=since, until=until, agent=agent, is_limited=is_limited
        )
