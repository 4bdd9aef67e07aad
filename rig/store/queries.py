"""Paginated and filtered queries over runs and calls."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import orjson
from sqlalchemy import case, func, select

from rig.errors import BadInput
from rig.record import Call, Run
from rig.record.judgement import BEST_TO_WORST
from rig.store.rows import to_utc
from rig.store.store import NEWEST_FIRST, Store
from rig.store.tables import calls, production, runs

_RECENT_RUN_COUNT = 2000
_MAX_CALLS_PER_VERDICT = 8


def list_recent_values(store: Store, *columns: str) -> dict[str, list[str]]:
    """Return the distinct values of `columns` among the newest runs, as filter options."""
    query = NEWEST_FIRST.with_only_columns(*(runs.c[name] for name in columns)).limit(_RECENT_RUN_COUNT)
    rows = store.fetch_rows(query)
    return {name: sorted({row[index] for row in rows}) for index, name in enumerate(columns)}


def list_run_ids_since(store: Store, since: datetime) -> list[str]:
    """Oldest first."""
    query = select(runs.c.id).where(runs.c.started_at >= to_utc(since)).order_by(runs.c.started_at)
    return store.fetch_values(query)


def count_verdicts_by_scenario(store: Store, run_id: str, *, as_one: bool = False) -> dict[str, Counter[str]]:
    """With `as_one`, all calls are counted under `run_id`."""
    group_columns = calls.c.run_id if as_one else calls.c.scenario, calls.c.verdict
    query = select(*group_columns, func.count()).where(calls.c.run_id == run_id).group_by(*group_columns)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for scenario, verdict, count in store.fetch_rows(query):
        counts[scenario][verdict] = count
    return dict(counts)


def list_calls_worst_first(
    store: Store, run_id: str, verdicts: Mapping[str, int], *, scenario: str | None, skip: int, limit: int
) -> list[Call]:
    """`verdicts` has the call count of each requested verdict, so that pagination needs no sort."""
    query = select(calls.c.record).where(calls.c.run_id == run_id).order_by(calls.c.position)
    query = query.where(calls.c.scenario == scenario) if scenario else query
    records: list[str] = []
    for verdict in reversed(BEST_TO_WORST):
        count = verdicts.get(verdict, 0)
        if (page_size := min(count - skip, limit - len(records))) > 0:
            records += store.fetch_values(
                query.where(calls.c.verdict == verdict).offset(skip).limit(page_size)
            )
        skip = max(0, skip - count)
    return list(map(Call.model_validate_json, records))


def sample_calls_by_verdict(store: Store, run_id: str, scenario: str) -> list[Call]:
    """Return up to `_MAX_CALLS_PER_VERDICT` of the scenario's calls for each verdict."""
    query = select(calls.c.record).where(calls.c.run_id == run_id, calls.c.scenario == scenario)
    return [
        Call.model_validate_json(record)
        for verdict in BEST_TO_WORST
        for record in store.fetch_values(
            query.where(calls.c.verdict == verdict).limit(_MAX_CALLS_PER_VERDICT)
        )
    ]


def locate_call(store: Store, call_id: str) -> tuple[str, str | None, str | None]:
    """Return the call's run id, and the ids of the previous and next calls in that run."""
    with store.transaction() as connection:
        row = connection.execute(select(calls.c.run_id, calls.c.position).where(calls.c.id == call_id)).one()
        others, position = select(calls.c.id).where(calls.c.run_id == row.run_id).limit(1), calls.c.position
        before = connection.scalar(others.where(position < row.position).order_by(position.desc()))
        after = connection.scalar(others.where(position > row.position).order_by(position))
    return row.run_id, before, after


@dataclass(frozen=True)
class RunListEntry:
    run: Run
    """Loaded without its calls."""
    verdicts: Counter[str]
    """The number of calls with each verdict."""


def list_runs(store: Store, *, limit: int = 20, skip: int = 0, **filters: str | None) -> list[RunListEntry]:
    """Newest first. Filter by `suite`, `agent`, `reason`, `label` or a full `git_commit`."""
    query = NEWEST_FIRST.where(*(runs.c[name] == value for name, value in filters.items() if value))
    ids = store.fetch_values(query.offset(skip).limit(limit))
    return [
        RunListEntry(store.load(run_id, with_calls=False), _count_verdicts(store, run_id)) for run_id in ids
    ]


def find_latest_run_of_file(store: Store, suite: str, file_name: str) -> Run | None:
    """Considers only gated runs. `file_name` tells a suite from its copies, such as a shrunk one."""
    # Match only the end of `suite_path`: another checkout has the file in another directory.
    matches_file = runs.c.record.contains(f'/{file_name}"', autoescape=True)
    query = NEWEST_FIRST.where(runs.c.suite == suite, runs.c.track.is_not(None), matches_file)
    return next((store.load(run_id, with_calls=False) for run_id in store.fetch_values(query.limit(1))), None)


def _count_verdicts(store: Store, run_id: str) -> Counter[str]:
    query = select(calls.c.verdict, func.count()).where(calls.c.run_id == run_id).group_by(calls.c.verdict)
    return Counter(dict(store.fetch_rows(query)))


def find_latest_unfinished_run(store: Store, suite: str | None) -> Run | None:
    """Return the newest gated run that is unfinished and not locked by any process."""
    query = NEWEST_FIRST.where(runs.c.status.in_(("running", "interrupted")), runs.c.track.is_not(None))
    ids = store.fetch_values(query.where(runs.c.suite == suite) if suite else query)
    loaded = (store.load(run_id, with_calls=False) for run_id in ids)
    return next((run for run in loaded if run.status == "interrupted"), None)


def expand_commit_prefix(store: Store, prefix: str) -> str:
    """Expand a hash prefix to the commit of a stored run. Return `prefix` if no run matches."""
    has_prefix = runs.c.git_commit.between(prefix, prefix.ljust(64, "f"))
    first, last = (
        store.fetch_value(select(end(runs.c.git_commit)).where(has_prefix)) for end in (func.min, func.max)
    )
    if first != last:
        raise BadInput(f"more than one commit begins with {prefix}. Give more of its hash.")
    return str(first or prefix)


class RunsCacheKey(NamedTuple):
    calls: int
    records: int
    """A hash of the run records."""
    changes: int
    """The total modification count of the runs' production calls."""
    forgotten: int
    """Erased calls in the whole store, since erasure also anonymizes copies and replays in other runs."""


def compute_runs_cache_key(store: Store, run_ids: Sequence[str]) -> RunsCacheKey:
    """Return a cheap cache key for values derived from these runs."""
    row = production.c
    sums = select(
        func.sum(case((row.run_id.in_(run_ids), row.changes))), func.count(case((row.is_forgotten, 1)))
    )
    with store.transaction() as connection:
        count = connection.scalar(select(func.count()).where(calls.c.run_id.in_(run_ids)))
        records = frozenset(connection.scalars(select(runs.c.record).where(runs.c.id.in_(run_ids))))
        changes, forgotten = connection.execute(sums).one()
    return RunsCacheKey(count or 0, hash(records), changes or 0, forgotten)


_RECENT_POINT_COUNT = 1000


@dataclass
class StoredSweep:
    id: str
    suite: str
    started_at: datetime
    runs: list[str]
    """One run id per evaluated point, in execution order."""


def find_sweeps(store: Store, sweep_id: str | None = None) -> list[StoredSweep]:
    """Return the sweep with `sweep_id`, or else the recent sweeps, newest first."""
    query = select(runs.c.id, runs.c.suite, runs.c.started_at, runs.c.record).where(runs.c.reason == "sweep")
    query = query.where(runs.c.record.contains(sweep_id, autoescape=True)) if sweep_id else query
    rows = store.fetch_rows(query.order_by(runs.c.started_at.desc()).limit(_RECENT_POINT_COUNT))
    sweeps: dict[str, StoredSweep] = {}
    for run_id, suite, started_at, record in reversed(rows):
        if (name := (orjson.loads(record).get("profile") or {}).get("sweep")) and sweep_id in (None, name):
            sweeps.setdefault(name, StoredSweep(name, suite, to_utc(started_at), [])).runs.append(run_id)
    return list(reversed(sweeps.values()))
