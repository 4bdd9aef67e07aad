"""Queries for production quality: assessments, cached daily aggregates, reports and test runs."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    bindparam,
    case,
    delete,
    false,
    func,
    insert,
    select,
    update,
)

from rig.record import Run, Verdict
from rig.record.quality import OperationsReport, PeriodRun
from rig.store.rows import to_utc
from rig.store.store import Store
from rig.store.tables import assessments, calls, production, quality_days, report_requests, reports, runs

DRAW_RANGE = 1_000_000
_BATCH_SIZE = 2000

_production, _assessment = production.c, assessments.c
_WITH_ASSESSMENTS = production.outerjoin(assessments)
IS_JUDGED = _assessment.judged_words == _assessment.words
NEWEST_FIRST = _production.started_at.desc(), _production.number.desc()
JUDGE_COLUMNS = (
    "model",
    "topics_basis",
    "topic",
    "mood_at_start",
    "mood_at_end",
    "documents_basis",
    "supported",
    "unsupported",
)


class Sample(NamedTuple):
    """The calls for which `(draw + offset) % DRAW_RANGE < size`."""

    offset: int
    size: int

    @property
    def rank(self) -> ColumnElement[int]:
        return (_assessment.draw + self.offset) % DRAW_RANGE

    @property
    def condition(self) -> ColumnElement[bool]:
        return _assessment.has_request & (self.rank < self.size)


def compute_draw(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) % DRAW_RANGE


@cache
def build_upsert(dialect: str, table: Table, column_names: tuple[str, ...]) -> Any:
    statement = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    return statement.on_conflict_do_update(
        table.primary_key, set_={name: statement.excluded[name] for name in column_names}
    )


def find_unassessed_calls(
    store: Store, rules: str, since: datetime | None, until: datetime | None
) -> Iterator[Sequence[Any]]:
    """Yield batches of (number, changes, record) with a missing or stale assessment. Skips erased calls."""
    is_stale = (
        _assessment.number.is_(None)
        | (_assessment.changes != _production.changes)
        | (_assessment.rules != rules)
    )
    stale_query = (
        select(_production.number).select_from(_WITH_ASSESSMENTS).where(is_stale, ~_production.is_forgotten)
    )
    numbers = sorted(store.fetch_values(stale_query.where(*build_time_conditions(since, until))))
    records = select(_production.number, _production.changes, calls.c.record).join_from(production, calls)
    for start in range(0, len(numbers), _BATCH_SIZE):
        conditions = _production.number.in_(numbers[start : start + _BATCH_SIZE]), ~_production.is_forgotten
        batch = store.fetch_rows(records.where(*conditions).order_by(_production.number))
        if batch:
            yield batch


def save_assessments(store: Store, rows: Sequence[Mapping[str, Any]]) -> None:
    with store.transaction() as connection:
        connection.execute(build_upsert(connection.dialect.name, assessments, tuple(rows[0])), rows)


def query_assessed_rows(
    store: Store, since: datetime, until: datetime, sample: Sample, limit: int | None
) -> Sequence[Sequence[Any]]:
    query = select(
        *_production["latencies_ms", "agent", "rating", "ended_reason", "has_wrong_answers"],
        _assessment.changes == _production.changes,
        *_assessment["rules", "has_request", "asks_for_person", "announces_transfer", "intents"],
        _production.is_forgotten,
        sample.condition,
        IS_JUDGED,
        *_assessment[JUDGE_COLUMNS],
    )
    query = query.select_from(_WITH_ASSESSMENTS).where(*build_time_conditions(since, until))
    return store.fetch_rows(query.order_by(*NEWEST_FIRST).limit(limit) if limit else query)


def build_time_conditions(since: datetime | None, until: datetime | None) -> Iterator[ColumnElement[bool]]:
    if since:
        yield _production.started_at >= to_utc(since)
    if until:
        yield _production.started_at < to_utc(until)


def admit_report_request(
    store: Store, now: datetime, max_requests: int, window: timedelta
) -> datetime | None:
    """Rate-limit report requests. Return None if admitted, or else the earliest time to retry."""
    at = report_requests.c.at
    with store.exclusive_transaction() as rows:
        rows.connection.execute(delete(report_requests).where(at <= to_utc(now) - window))
        request_times = rows.connection.scalars(select(at).order_by(at.desc()).limit(max_requests)).all()
        if len(request_times) == max_requests:
            return to_utc(request_times[-1]) + window
        rows.connection.execute(insert(report_requests), {"at": to_utc(now)})
    return None


def add_report(
    store: Store, report: OperationsReport, spreadsheet: bytes, on_insert: Callable[[Connection], None]
) -> OperationsReport:
    """`on_insert` runs in the same transaction. A period that is scheduled twice keeps its first report."""
    period = report.period if report.trigger == "scheduled" else None
    with store.exclusive_transaction() as rows:
        if period and (existing := _find_report(rows.connection, reports.c.scheduled_period == period)):
            return existing
        row = {"id": report.id, "made_at": to_utc(report.made_at), "scheduled_period": period}
        rows.connection.execute(
            insert(reports), row | {"record": report.model_dump_json(), "spreadsheet": spreadsheet}
        )
        on_insert(rows.connection)
    return report


def find_scheduled_report(store: Store, period: str) -> OperationsReport | None:
    with store.transaction() as connection:
        return _find_report(connection, reports.c.scheduled_period == period)


def list_reports(store: Store, *, limit: int = 20, skip: int = 0) -> list[OperationsReport]:
    """Newest first, without `trend` and `runs`."""
    query = (
        select(reports.c.record).order_by(reports.c.made_at.desc(), reports.c.id).offset(skip).limit(limit)
    )
    records = map(orjson.loads, store.fetch_values(query))
    return [OperationsReport.model_validate(record | {"trend": [], "runs": []}) for record in records]


def load_report(store: Store, report_id: str) -> OperationsReport | None:
    with store.transaction() as connection:
        return _find_report(connection, reports.c.id == report_id)


def load_spreadsheet(store: Store, report_id: str) -> bytes:
    with store.transaction() as connection:
        return bytes(connection.scalars(select(reports.c.spreadsheet).where(reports.c.id == report_id)).one())


def _find_report(connection: Connection, condition: ColumnElement[bool]) -> OperationsReport | None:
    record = connection.scalar(select(reports.c.record).where(condition))
    return OperationsReport.model_validate_json(record) if record else None


def count_test_runs(store: Store, since: datetime, until: datetime) -> dict[str, Counter[Verdict]]:
    """Return verdict counts by agent."""
    query = select(runs.c.agent, runs.c.verdict, func.count()).where(
        *_build_test_run_conditions(since, until)
    )
    counts: defaultdict[str, Counter[Verdict]] = defaultdict(Counter)
    for agent, verdict, count in store.fetch_rows(query.group_by(runs.c.agent, runs.c.verdict)):
        counts[agent][verdict] = count
    return dict(counts)


def list_test_runs(store: Store, since: datetime, until: datetime) -> list[PeriodRun]:
    """The oldest first."""
    query = select(runs.c.record).where(*_build_test_run_conditions(since, until)).order_by(runs.c.started_at)
    return [
        PeriodRun(
            **run.model_dump(include={"id", "started_at", "agent", "suite", "reason", "verdict"}),
            scenarios=len(run.scenarios),
            passed=sum(scenario.verdict in ("pass", "warn") for scenario in run.scenarios),
            began_to_fail=run.changes.began_to_fail if run.changes else [],
        )
        for run in map(Run.model_validate_json, store.fetch_values(query))
    ]


def _build_test_run_conditions(since: datetime, until: datetime) -> tuple[ColumnElement[bool], ...]:
    has_ended = runs.c.status != "running"
    return runs.c.started_at >= since, runs.c.started_at < until, runs.c.track.is_not(None), has_ended


_IN_TIME_RANGE = _production.started_at >= bindparam("since"), _production.started_at < bindparam("until")
_SELECT_CACHE_KEY = select(func.count(), func.sum(_production.changes), func.sum(_production.number)).where(
    *_IN_TIME_RANGE
)


class CachedDay(NamedTuple):
    """A row of `quality_days`. The field names are its column names."""

    start: datetime
    stamp: str
    counts: str
    latencies_ms: bytes


def get_call_time_range(store: Store, since: datetime, until: datetime) -> tuple[datetime, datetime] | None:
    """Return the start times of the first and last calls in [`since`, `until`)."""
    ends = (select(end(_production.started_at)).where(*_IN_TIME_RANGE) for end in (func.min, func.max))
    with store.transaction() as connection:
        first, last = (connection.scalar(end, {"since": since, "until": until}) for end in ends)
    return (to_utc(first), to_utc(last)) if first and last else None


def compute_cache_keys(store: Store, intervals: Sequence[tuple[datetime, datetime]]) -> list[tuple[int, str]]:
    """Return each interval's call count and a cache key that changes if a call is added, edited or moved."""
    with store.transaction() as connection:
        rows = [
            connection.execute(_SELECT_CACHE_KEY, {"since": start, "until": end}).one()
            for start, end in intervals
        ]
    return [(row[0], " ".join(map(str, row))) for row in rows]


def load_cached_days(store: Store, since: datetime, until: datetime) -> dict[datetime, CachedDay]:
    query = select(quality_days).where(quality_days.c.start >= since, quality_days.c.start < until)
    return {to_utc(row.start): CachedDay(*row) for row in store.fetch_rows(query)}


def save_cached_days(store: Store, days: Sequence[CachedDay]) -> None:
    if days:
        with store.transaction() as connection:
            statement = build_upsert(connection.dialect.name, quality_days, CachedDay._fields)
            connection.execute(statement, [day._asdict() for day in days])


class PendingJudgement(NamedTuple):
    number: int
    call_id: str
    agent: str
    transcript_hash: str
    judgement: dict[str, Any]
    """The LLM judge's stored result for this transcript, or empty."""


def find_calls_to_judge(
    store: Store,
    sample: Sample,
    model: str,
    topics_hash: str,
    documents_hashes: Mapping[str | None, str | None],
    since: datetime | None,
    until: datetime | None,
    limit: int,
) -> tuple[list[PendingJudgement], int]:
    """Return up to `limit` calls to judge, and the total. A call that failed is retried with another model.

    Calls are ordered newest first. With `until` the order is random, so a partial result is unbiased.
    """

    def needs_support_check(documents_hash: str | None) -> ColumnElement[bool]:
        is_unjudged = _assessment.supported.is_(None) & (_assessment.model != model)
        return (
            _assessment.documents_basis.is_distinct_from(documents_hash) | is_unjudged
            if documents_hash
            else false()
        )

    agent_cases = [
        (_production.agent == agent, needs_support_check(documents_hash))
        for agent, documents_hash in documents_hashes.items()
        if agent
    ]
    default_case = needs_support_check(documents_hashes[None])
    is_due = (
        _assessment.judged_words.is_distinct_from(_assessment.words)
        | _assessment.topics_basis.is_distinct_from(topics_hash)
        | (_assessment.topic.is_(None) & (_assessment.model != model))
        | (case(*agent_cases, else_=default_case) if agent_cases else default_case)
    )
    query = select(
        _production.number,
        _production.call_id,
        _production.agent,
        _assessment.words,
        IS_JUDGED,
        *_assessment[JUDGE_COLUMNS],
    )
    query = query.join_from(production, assessments)
    query = query.where(
        sample.condition, ~_production.is_forgotten, is_due, *build_time_conditions(since, until)
    )
    with store.transaction() as connection:
        rows = connection.execute(query.order_by(*([sample.rank] if until else NEWEST_FIRST)).limit(limit))
        pending = [
            PendingJudgement(
                number,
                call_id,
                agent,
                transcript_hash,
                dict(zip(JUDGE_COLUMNS, values, strict=True)) if is_judged else {},
            )
            for number, call_id, agent, transcript_hash, is_judged, *values in rows
        ]
        return pending, connection.scalar(select(func.count()).select_from(query.subquery())) or 0


def save_judgement(store: Store, number: int, transcript_hash: str, judgement: Mapping[str, Any]) -> None:
    """Increments the call's `changes`, which invalidates the cached aggregate of its day."""
    values = dict.fromkeys(JUDGE_COLUMNS) | {
        **judgement,
        "judged_words": transcript_hash,
        "changes": _assessment.changes + 1,
    }
    with store.transaction() as connection:
        connection.execute(
            update(production).where(_production.number == number).values(changes=_production.changes + 1)
        )
        connection.execute(update(assessments).where(_assessment.number == number).values(values))


def find_unsupported_turns(
    store: Store,
    documents_hashes: Mapping[str | None, str | None],
    since: datetime,
    until: datetime,
    agent: str | None,
    limit: int,
) -> list[tuple[str, list[int]]]:
    """Return (call id, turn indexes) for the newest calls that have unsupported answers."""
    agent_hashes = {name: documents_hash or "" for name, documents_hash in documents_hashes.items() if name}
    default_hash = documents_hashes[None] or ""
    is_current = _assessment.documents_basis == (
        case(agent_hashes, value=_production.agent, else_=default_hash) if agent_hashes else default_hash
    )
    query = select(_production.call_id, _assessment.unsupported).join_from(production, assessments)
    query = query.where(_assessment.unsupported != "[]", IS_JUDGED, is_current, ~_production.is_forgotten)
    query = query.where(
        *build_time_conditions(since, until), *([_production.agent == agent] if agent else [])
    )
    rows = store.fetch_rows(query.order_by(*NEWEST_FIRST).limit(limit))
    return [(call_id, json.loads(turns)) for call_id, turns in rows]
