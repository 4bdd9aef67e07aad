"""Idempotent ingestion of production calls, and merging duplicate versions of one call."""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sqlalchemy import BindParameter, bindparam, delete, func, select, update

from rig.record import Call, Run, get_worst_verdict
from rig.record.call import Origin, Review
from rig.store.rows import BATCH_SIZE, RecordWriter
from rig.store.store import Store
from rig.store.tables import calls, production, runs

_TIME_SOURCES_BY_PRECISION = ("none", "coarse", "reported", "measured")


def get_deduplication_keys(call: Call) -> set[str]:
    return {call.origin.key, call.origin.recording_key or call.origin.key} if call.origin else set()


def batch_without_duplicates[Offered](
    items: Iterable[Offered], get_call: Callable[[Offered], Call], batch_size: int
) -> Iterator[list[Offered]]:
    """Yield batches of at most `batch_size` items, with no duplicate key within a batch."""
    batch: list[Offered] = []
    keys: set[str] = set()
    for item in items:
        item_keys = get_deduplication_keys(get_call(item))
        # Transcribing a recording takes minutes, so it ends its batch and is committed without delay.
        if batch and (
            len(batch) == batch_size or not keys.isdisjoint(item_keys) or _has_recording(get_call(batch[-1]))
        ):
            yield batch
            batch, keys = [], set()
        batch.append(item)
        keys |= item_keys
    if batch:
        yield batch


def _has_recording(call: Call) -> bool:
    return bool(call.origin and call.origin.recording_key)


def is_recording_only(call: Call) -> bool:
    return bool(call.origin and call.origin.key == call.origin.recording_key)


def is_more_complete(new: Call, old: Call) -> bool:
    """Whether `new` has more data than `old` and lacks none. A call with reviewed turns is never replaced."""
    assert new.origin and old.origin
    if old.review and old.review.wrong:
        return False
    if old.origin.recording_key:
        return bool(new.origin.recording_key) and is_recording_only(old) and not is_recording_only(new)
    differences = [
        new_value - old_value
        for new_value, old_value in zip(_measure_completeness(new), _measure_completeness(old), strict=True)
    ]
    return bool(new.origin.recording_key) or (min(differences) >= 0 and max(differences) > 0)


def merge_metadata(call: Call, other: Call) -> Call:
    """Return `call` with any missing rating and sentiment copied from `other`. No verdict depends on them."""
    assert call.origin and other.origin
    if other.review and other.review.rating and not (call.review and call.review.rating):
        review = (call.review or Review()).model_copy(update={"rating": other.review.rating})
        call = call.model_copy(update={"review": review})
    if call.origin and other.origin.sentiment and not call.origin.sentiment:
        origin = call.origin.model_copy(update={"sentiment": other.origin.sentiment})
        call = call.model_copy(update={"origin": origin})
    return call


def _measure_completeness(call: Call) -> tuple[int, ...]:
    assert call.origin
    return (
        len(call.turns),
        len(call.tool_calls),
        _TIME_SOURCES_BY_PRECISION.index(call.origin.times),
        call.ended.reason != "unknown",
    )


# Built once: on the webhook path, constructing these statements takes longer than executing them.
_KEYS: BindParameter[list[str]] = bindparam("keys", expanding=True)
_SELECT_BY_KEYS = (
    select(production.c.run_id, calls.c.record)
    .join_from(production, calls)
    .where(production.c.key.in_(_KEYS) | production.c.recording_key.in_(_KEYS))
)
_SELECT_LAST_POSITION = select(func.max(calls.c.position)).where(calls.c.run_id == bindparam("run"))


@dataclass(frozen=True)
class IngestResult:
    outcome: Literal["new", "known", "richer", "forgotten"]
    call: Call
    """The call as now stored."""
    run_id: str


class StoredCallIndex:
    """The stored calls that share a key with a batch of candidates."""

    def __init__(self, rows: RecordWriter, candidates: Iterable[Call]) -> None:
        keys = [key for call in candidates for key in get_deduplication_keys(call)]
        self._by_key: dict[str | None, IngestResult] = {}
        self._by_recording: dict[str | None, IngestResult] = {}
        for run_id, record in rows.connection.execute(_SELECT_BY_KEYS, {"keys": keys}).all():
            origin = (call := rows.parse_call(record)).origin
            assert origin
            stored = IngestResult("forgotten" if origin.forgotten else "known", call, run_id)
            self._by_key[origin.key] = self._by_recording[origin.recording_key] = stored

    def find_duplicate(self, call: Call) -> IngestResult | None:
        """Different transcripts are different calls, even if they share a recording."""
        assert call.origin
        by_recording = self._by_recording if is_recording_only(call) else self._by_key
        return self._by_key.get(call.origin.key) or by_recording.get(call.origin.recording_key)


def find_origins(store: Store, keys: Collection[str]) -> dict[str, Origin]:
    """The origins of the stored calls that have one of these keys, by key."""
    with store.transaction() as connection:
        rows = connection.execute(_SELECT_BY_KEYS, {"keys": list(keys)}).all()
    origins = (Call.model_validate_json(record).origin for _, record in rows)
    return {origin.key: origin for origin in origins if origin}


def ingest_calls(store: Store, run: Run, candidates: Sequence[Call]) -> list[IngestResult]:
    """Store `candidates` atomically and durably, adding `run` if it does not exist.

    Each call's `audio` is moved into the store. A new call without an id is assigned one.
    """
    with store.exclusive_transaction() as rows:
        batches = batch_without_duplicates(candidates, lambda call: call, BATCH_SIZE)
        return [result for batch in batches for result in _ingest_batch(store, rows, run, batch)]


def update_run_verdict(rows: RecordWriter, run_id: str) -> None:
    """Recompute a finished import's verdict after one of its calls was judged or replaced."""
    lock_statement = (
        update(runs).where(runs.c.id == run_id).values(status=runs.c.status).returning(runs.c.record)
    )
    run = Run.model_validate_json(rows.connection.execute(lock_statement).scalar_one())
    if run.status == "finished":
        verdicts = select(calls.c.verdict).where(calls.c.run_id == run_id).distinct()
        run.verdict, run.figures = get_worst_verdict(rows.connection.scalars(verdicts)), None
        rows.update_run(run)


def delete_empty_run(store: Store, run_id: str) -> None:
    with store.transaction() as connection:
        connection.execute(delete(runs).where(runs.c.id == run_id))
    shutil.rmtree(store.folder_of(run_id), ignore_errors=True)


def _ingest_batch(store: Store, rows: RecordWriter, run: Run, candidates: list[Call]) -> list[IngestResult]:
    index, results, positioned_calls = StoredCallIndex(rows, candidates), [], []
    last_position = rows.connection.scalar(_SELECT_LAST_POSITION, {"run": run.id})
    position = -1 if last_position is None else last_position
    for call in candidates:
        if stored := index.find_duplicate(call):
            results.append(_merge_duplicate(store, rows, call, stored))
            continue
        position += 1
        call.id = call.id or f"{run.id}-{position + 1}"
        _move_recording(call, store.folder_of(run.id))
        positioned_calls.append((position, call))
        results.append(IngestResult("new", call, run.id))
    if positioned_calls:
        if last_position is None and not rows.has_run(run.id):
            rows.add_run(run, "")
        rows.add_calls(run.id, positioned_calls)
    return results


def _merge_duplicate(store: Store, rows: RecordWriter, new: Call, stored: IngestResult) -> IngestResult:
    old = rows.load_call_for_update(stored.call.id)
    assert old.origin and new.origin
    if old.origin.forgotten:
        return IngestResult("forgotten", old, stored.run_id)
    # A call with no id that is not pending only supplies metadata. It is unredacted and must not be stored.
    if (new.id or new.origin.pending) and is_more_complete(new, old):
        call = merge_metadata(
            merge_metadata(new.model_copy(update={"id": old.id, "review": old.review}), new), old
        )
        _move_recording(call, store.folder_of(stored.run_id))
        rows.update_call(call)
        update_run_verdict(rows, stored.run_id)
        return IngestResult("richer", call, stored.run_id)
    if (call := merge_metadata(old, new)) != old:
        rows.update_call(call)
    return replace(stored, call=call)


def _move_recording(call: Call, directory: Path) -> None:
    if call.audio:
        directory.mkdir(parents=True, exist_ok=True)
        call.audio = str(shutil.move(call.audio, directory / f"{call.id}.flac"))
