"""Queries for the history of scenario results in gated runs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, func, select

from rig.errors import BadInput, RigError
from rig.record import Run
from rig.record.run import OutcomeCounts
from rig.store.rows import (
    BATCH_SIZE,
    compute_history_key,
    compute_result_rows,
    compute_version,
    parse_outcome_counts,
    to_utc,
)
from rig.store.store import Store
from rig.store.tables import results, runs


class LatestResult(NamedTuple):
    run: str
    at: datetime
    verdict: str
    hash: str


def get_latest_results(store: Store, suite: str, scenarios: Collection[str]) -> dict[str, LatestResult]:
    """Considers only gated runs that have ended. `suite` is the suite's name."""
    newest = func.row_number().over(partition_by=results.c.scenario, order_by=results.c.at.desc())
    ranked = (
        select(results.c.scenario, results.c.run_id, newest.label("rank"))
        .where(results.c.run_id.in_(select(runs.c.id).where(runs.c.suite == suite)))
        .where(results.c.scenario.in_(scenarios))
        .subquery()
    )
    rows = store.fetch_rows(select(ranked.c.scenario, ranked.c.run_id).where(ranked.c.rank == 1))
    run_ids = {row.scenario: row.run_id for row in rows}
    latest_runs = (store.load(run_id, with_calls=False) for run_id in set(run_ids.values()))
    return {
        scenario.id: LatestResult(run.id, to_utc(run.started_at), scenario.verdict, scenario.hash)
        for run in latest_runs
        for scenario in run.scenarios
        if run_ids.get(scenario.id) == run.id
    }


@dataclass(frozen=True)
class HistoryKey:
    """Selects a result history by agent, transport and profile, with optional filters."""

    agent: str
    transport: str
    profile: str | None = None
    commit: str | None = None
    """A full hash. Runs with a dirty working tree do not match."""
    label: str | None = None
    before: datetime | None = None
    version: str | None = None
    """The hash of a run's fingerprint."""

    @property
    def key(self) -> str:
        return compute_history_key(self.agent, self.transport, self.profile)


@dataclass(frozen=True)
class StoredResult:
    """One scenario in one run."""

    run_id: str
    at: datetime
    is_finished: bool
    """Whether the run finished."""
    outcome_counts: OutcomeCounts
    commit: str | None = None
    dirty: bool = False
    label: str | None = None
    prompt_hash: str | None = None
    started_at: datetime | None = None
    """The run's start time. It precedes `at` if some calls were made after the run was resumed."""


def load_histories(
    store: Store, history_key: HistoryKey, hashes: Collection[str]
) -> dict[str, list[StoredResult]]:
    """Return results by scenario hash, oldest first. Among equal results, only the newest is relevant."""
    by_hash: dict[str, list[StoredResult]] = defaultdict(list)
    _finalize_killed_runs(store, history_key)
    with store.transaction() as connection:
        # Open runs are read first, so a run that ends between the queries is seen twice rather than missed.
        for row in (
            *_query_open_runs(connection, history_key, hashes),
            *_query_ended_runs(connection, history_key, hashes),
        ):
            by_hash[row["scenario_hash"]].append(_parse_result(row))
    return {
        scenario_hash: sorted(
            by_hash[scenario_hash], key=lambda result: (result.at, result.run_id, result.is_finished)
        )
        for scenario_hash in hashes
    }


def load_run_results(store: Store, run: Run) -> dict[tuple[str, str], StoredResult]:
    """Keyed by (scenario id, scenario hash)."""
    with store.transaction() as connection:
        return {
            (row["scenario"], row["scenario_hash"]): _parse_result(row)
            for row in _compute_run_rows(connection, run)
        }


def get_latest_hashes(store: Store, history_key: HistoryKey) -> dict[str, str]:
    """Return the hash that each scenario had when it last ran, by scenario id."""
    columns = results.c.scenario, results.c.scenario_hash
    query = (
        select(*columns)
        .where(*_build_conditions(history_key))
        .group_by(*columns)
        .order_by(func.max(results.c.at))
    )
    return dict(store.fetch_rows(query))


def _compute_run_rows(connection: Connection, run: Run) -> Iterator[dict[str, Any]]:
    return (row | {"started_at": run.started_at} for row in compute_result_rows(connection, run))


def _parse_result(row: Mapping[Any, Any]) -> StoredResult:
    provenance = row["git_commit"], row["dirty"], row["label"], row["prompt_hash"], to_utc(row["started_at"])
    return StoredResult(
        row["run_id"], to_utc(row["at"]), row["is_finished"], parse_outcome_counts(row["tally"]), *provenance
    )


def _finalize_killed_runs(store: Store, history_key: HistoryKey) -> None:
    """Mark killed runs as interrupted, so that their calls are aggregated once and not on every query."""
    ids = store.fetch_values(select(runs.c.id).where(*_build_open_run_conditions(history_key)))
    for run_id in ids:
        with suppress(BadInput, RigError):  # the run was just resumed, or the store is read-only
            if store.load(run_id, with_calls=False).status == "interrupted":
                with store.lock_run(run_id) as run:
                    store.update_run(run)


def _build_open_run_conditions(history_key: HistoryKey) -> tuple[ColumnElement[bool], ...]:
    return runs.c.status == "running", runs.c.track == history_key.key


def _query_ended_runs(
    connection: Connection, history_key: HistoryKey, hashes: Collection[str]
) -> Iterator[Mapping[Any, Any]]:
    ordered, group_columns = sorted(hashes), (results.c.track, results.c.scenario_hash, results.c.shape)
    started_at = select(runs.c.started_at).where(runs.c.id == results.c.run_id).scalar_subquery()
    for start in range(0, len(ordered), BATCH_SIZE):
        conditions = (
            *_build_conditions(history_key),
            results.c.scenario_hash.in_(ordered[start : start + BATCH_SIZE]),
        )
        newest = (
            select(*group_columns, func.max(results.c.at).label("at"))
            .where(*conditions)
            .group_by(*group_columns)
            .subquery()
        )
        join_condition = and_(
            *(results.c[column.name] == column for column in newest.c), *_build_filters(history_key)
        )
        query = select(results, started_at.label("started_at")).join_from(newest, results, join_condition)
        yield from connection.execute(query).mappings()


def _query_open_runs(
    connection: Connection, history_key: HistoryKey, hashes: Collection[str]
) -> Iterator[Mapping[Any, Any]]:
    """Runs in progress have no rows in `results`, but their failures count."""
    query = select(runs.c.record).where(*_build_open_run_conditions(history_key))
    hash_set = set(hashes)
    for run in map(Run.model_validate_json, connection.scalars(query).all()):
        matches_commit = not history_key.commit or (run.commit == history_key.commit and not run.dirty)
        matches_version = history_key.version in (None, compute_version(run.fingerprint))
        if matches_commit and matches_version and history_key.label in (None, run.label):
            for row in _compute_run_rows(connection, run):
                if row["scenario_hash"] in hash_set and not (
                    history_key.before and row["at"] >= to_utc(history_key.before)
                ):
                    yield row


def _build_conditions(history_key: HistoryKey) -> Iterator[ColumnElement[bool]]:
    yield results.c.track == history_key.key
    yield from _build_filters(history_key)


def _build_filters(history_key: HistoryKey) -> Iterator[ColumnElement[bool]]:
    if history_key.commit:
        yield and_(results.c.git_commit == history_key.commit, ~results.c.dirty)
    if history_key.label:
        yield results.c.label == history_key.label
    if history_key.version:
        yield results.c.version == history_key.version
    if history_key.before:
        yield results.c.at < to_utc(history_key.before)
