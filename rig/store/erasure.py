"""Deleting runs, locating every stored copy of a production call, and purging overwritten data."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sqlalchemy import ColumnElement, Connection, delete, or_, select, update

from rig.errors import RigError
from rig.llm.client import ResponseCache
from rig.record import Call
from rig.store.archive import list_candidate_call_ids
from rig.store.rows import delete_index_entry, purge_text_index, to_utc
from rig.store.store import Store
from rig.store.tables import assessments, calls, digests, production, quality_days, results, runs


@dataclass(frozen=True)
class DeletedRun:
    call_count: int
    file_count: int


def delete_run(store: Store, run_id: str) -> DeletedRun:
    """Raises BadInput if the run is in progress. Call `purge_deleted_data` afterwards to clear free pages."""
    with store.lock_run(run_id), store.translate_errors():
        call_ids = store.fetch_values(select(calls.c.id).where(calls.c.run_id == run_id))
        # Rows go last, so that the command still finds the run after an interruption.
        for path, spooled in store.spool:
            if spooled.run_id == run_id:
                call_ids.append(spooled.call.id)
                path.unlink(missing_ok=True)
        for call_id in (*call_ids, None):  # the analysis of a comparison can quote any call
            ResponseCache(store.home).erase(call_id)
        directory = store.folder_of(run_id)
        paths = [path for path in directory.iterdir() if path.name != ".lock"]
        for path in paths:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        with store.exclusive_transaction() as rows:
            _delete_production_rows(rows.connection, run_id)
            for table in (results, digests, calls):
                rows.connection.execute(delete(table).where(table.c.run_id == run_id))
            rows.connection.execute(delete(runs).where(runs.c.id == run_id))
        shutil.rmtree(directory)
    return DeletedRun(len(call_ids), len(paths))


def _delete_production_rows(connection: Connection, run_id: str) -> None:
    query = select(production.c.number).where(production.c.run_id == run_id)
    if not (numbers := connection.scalars(query).all()):
        return
    for number in numbers:
        delete_index_entry(connection, number)
    connection.execute(delete(assessments).where(assessments.c.number.in_(query)))
    connection.execute(delete(production).where(production.c.run_id == run_id))
    # Daily sums are a cache keyed by row numbers, which SQLite reuses after a deletion.
    connection.execute(delete(quality_days))


_BATCH_SIZE = 200
_TABLES_WITH_CALL_DATA = "calls, digests, production, results, runs, spoken"


def find_call_ids_before(store: Store, cutoff: datetime, limit: int | None = None) -> list[str]:
    """Return the ids of the production calls that started before `cutoff` and are not erased."""
    conditions = production.c.started_at < to_utc(cutoff), ~production.c.is_forgotten
    return store.fetch_values(select(production.c.call_id).where(*conditions).limit(limit))


def find_calls_by_number(store: Store, numbers: Collection[str]) -> Iterator[Call]:
    """Yield the calls whose caller number may be in `numbers`, including those with a redacted number."""
    number = production.c.caller_number
    suffixes = {digits[-6:] for digits in numbers}
    is_redacted = number.is_(None) & calls.c.record.contains('"from_number":"[')
    rows = select(production.c.call_id).where(production.c.call_id == calls.c.id)
    return _query_calls(store, rows.where(or_(is_redacted, *map(number.contains, suffixes))).exists())


def load_calls(store: Store, ids: Collection[str]) -> Iterator[Call]:
    ordered = sorted(ids)
    for start in range(0, len(ordered), _BATCH_SIZE):
        query = select(calls.c.record).where(calls.c.id.in_(ordered[start : start + _BATCH_SIZE]))
        yield from map(Call.model_validate_json, store.fetch_values(query))


def find_copies_and_replays(store: Store) -> Iterator[Call]:
    """Yield the copies and replays of all production calls."""
    is_original = select(production.c.call_id).where(production.c.call_id == calls.c.id).exists()
    is_derived = calls.c.record.contains('"origin":{') | calls.c.record.contains('"replayed":{')
    return _query_calls(store, ~is_original & is_derived)


def group_call_ids_by_scenario(store: Store, run_id: str) -> dict[str, set[str]]:
    ids = defaultdict(set)
    for scenario, call_id in store.fetch_rows(
        select(calls.c.scenario, calls.c.id).where(calls.c.run_id == run_id)
    ):
        ids[scenario].add(call_id)
    return dict(ids)


def find_runs_with_production_data(store: Store) -> list[str]:
    """Return the runs whose suite may have a scenario derived from, or replaying, a production call."""
    text = runs.c.suite_text
    return store.fetch_values(select(runs.c.id).where(text.contains("source") | text.contains("replay")))


def find_earliest_import_time(store: Store, ids: Collection[str]) -> datetime | None:
    """Return the earliest start time of the runs that contain these production calls."""
    query = select(production.c.call_id, runs.c.started_at).join(runs, runs.c.id == production.c.run_id)
    return min(
        (to_utc(started_at) for call_id, started_at in store.fetch_rows(query) if call_id in ids),
        default=None,
    )


def replace_suite_text(store: Store, run_id: str, text: str) -> None:
    with store.transaction() as connection:
        connection.execute(update(runs).where(runs.c.id == run_id).values(suite_text=text))


def find_running_runs(store: Store) -> list[str]:
    """Imports are excluded, because they deduplicate calls and cannot restore an erased one."""
    query = select(runs.c.id).where(runs.c.status == "running", runs.c.reason != "import")
    return list(filter(store.is_running, store.fetch_values(query)))


def find_call_files(store: Store, ids: Collection[str]) -> Iterator[Path]:
    """Yield recordings and clips, including partial files, and logs, which may quote any call."""
    run_ids = {run for call, run in store.fetch_rows(select(calls.c.id, calls.c.run_id)) if call in ids}
    for run_id in run_ids:
        for path in store.folder_of(run_id).glob("*"):
            if path.suffix == ".log" or any(
                call_id in ids for call_id in list_candidate_call_ids(path.name.lstrip("."))
            ):
                yield path


def purge_deleted_data(store: Store) -> None:
    """Vacuum the database. Both engines retain overwritten data in free pages and logs until then."""
    with store.transaction() as connection:
        purge_text_index(connection)
        engine = connection.engine
    with store.translate_errors(), engine.connect() as connection:
        execute = connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql
        if engine.name != "sqlite":
            execute("SET lock_timeout = '30s'")  # otherwise all other clients queue behind the vacuum
            try:
                execute(f"VACUUM (FULL, ANALYZE) {_TABLES_WITH_CALL_DATA}")
            finally:
                execute("RESET lock_timeout")
            return
        execute("VACUUM")
        if execute("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
            fix = "Close what is reading it, and run the command again."
            raise RigError(f"old copies of the calls may be left in {store.home}, which is in use. {fix}")


def _query_calls(store: Store, condition: ColumnElement[bool]) -> Iterator[Call]:
    return load_calls(store, store.fetch_values(select(calls.c.id).where(condition)))
