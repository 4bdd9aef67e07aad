"""The watcher's persisted state, its job locks, and the transactional outbox for alerts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

from sqlalchemy import Connection, Select, delete, insert, select, update

from rig.record import Run
from rig.record.quality import Alert, AlertKind, Delivery, WatcherState
from rig.store.database import RunLocks
from rig.store.rows import compute_history_key, to_utc
from rig.store.store import Store
from rig.store.tables import alerts, outbox, runs, watch_memory


def add_alert(
    connection: Connection,
    channels: Iterable[str],
    at: datetime,
    kind: AlertKind,
    topic: str,
    title: str,
    body: str,
    report_id: str | None = None,
) -> None:
    row = {
        "at": to_utc(at),
        "kind": kind,
        "topic": topic,
        "title": title,
        "body": body,
        "report_id": report_id,
    }
    number = connection.execute(insert(alerts).returning(alerts.c.number), row).scalar_one()
    delivery_row = {"alert": number, "state": "waiting", "attempts": 0, "next_at": to_utc(at)}
    for channel in dict.fromkeys(channels):
        connection.execute(insert(outbox), delivery_row | {"channel": channel})


def update_delivery(store: Store, alert: Alert, delivery: Delivery) -> None:
    values = delivery.model_dump() | {"next_at": to_utc(delivery.next_at)}
    with store.transaction() as connection:
        connection.execute(update(outbox).filter_by(alert=alert.number, channel=delivery.channel), values)


def list_unsent_alerts(store: Store) -> list[Alert]:
    """Return the alerts with a pending delivery, oldest first."""
    return _load_alerts(store, select(outbox.c.alert).filter_by(state="waiting"))


def list_recent_alerts(store: Store, limit: int = 30) -> list[Alert]:
    """The newest first."""
    return _load_alerts(store, select(alerts.c.number).order_by(alerts.c.number.desc()).limit(limit))[::-1]


def _load_alerts(store: Store, numbers: Select[int]) -> list[Alert]:
    query = (
        select(alerts, outbox)
        .outerjoin_from(alerts, outbox)
        .where(alerts.c.number.in_(numbers.correlate(None)))
    )
    by_number: dict[int, Alert] = {}
    for row in store.fetch_rows(query.order_by(alerts.c.number, outbox.c.channel)):
        alert = by_number.setdefault(row.number, Alert(**row._asdict() | {"at": to_utc(row.at)}))
        if row.channel:
            alert.deliveries.append(Delivery(**row._asdict() | {"next_at": to_utc(row.next_at)}))
    return list(by_number.values())


_MAX_EARLIER_RUNS = 200


def load_states[Kept: WatcherState](store: Store, state_type: type[Kept]) -> dict[str, Kept]:
    """Return the states of one type, by name."""
    with store.transaction() as connection:
        return _load_states(connection, state_type)


@contextmanager
def edit_states[Kept: WatcherState](
    store: Store, state_type: type[Kept]
) -> Iterator[tuple[dict[str, Kept], Connection]]:
    """Yield the states and a connection. Changes to both commit together, in an exclusive transaction."""
    with store.exclusive_transaction() as rows:
        connection, states = rows.connection, _load_states(rows.connection, state_type)
        before = {name: state.model_dump_json() for name, state in states.items()}
        yield states, connection
        after = {name: state.model_dump_json() for name, state in states.items()}
        for name, _ in before.items() - after.items():
            connection.execute(delete(watch_memory).filter_by(kind=state_type.kind, name=name))
        for name, record in after.items() - before.items():
            connection.execute(
                insert(watch_memory), {"kind": state_type.kind, "name": name, "record": record}
            )


@contextmanager
def try_job_lock(store: Store, job: str) -> Iterator[bool]:
    """Yield whether the job's lock was acquired. The lock is released if the process dies."""
    with store.transaction() as connection:
        locks = RunLocks(connection.engine, store.home / "watch")
    try:
        with store.translate_errors():
            is_acquired = locks.acquire(job)
        yield is_acquired
    finally:
        locks.release_all()


def find_drift_run(store: Store, ticket: str) -> Run | None:
    """Return the drift run with this `ticket`, without its calls."""
    query = select(runs.c.id).where(runs.c.reason == "drift", runs.c.record.contains(ticket))
    run_id = store.fetch_value(query.order_by(runs.c.started_at.desc()).limit(1))
    return store.load(run_id, with_calls=False) if run_id else None


def list_earlier_runs(store: Store, run: Run) -> list[Run]:
    """Return the same agent's earlier finished, gated runs, newest first."""
    query = select(runs.c.record).where(
        runs.c.track == compute_history_key(run.agent, run.transport, None),
        runs.c.status == "finished",
        runs.c.started_at < to_utc(run.started_at),
    )
    records = store.fetch_values(query.order_by(runs.c.started_at.desc()).limit(_MAX_EARLIER_RUNS))
    return list(map(Run.model_validate_json, records))


def _load_states[Kept: WatcherState](connection: Connection, state_type: type[Kept]) -> dict[str, Kept]:
    query = (
        select(watch_memory.c.name, watch_memory.c.record).filter_by(kind=state_type.kind).order_by("name")
    )
    return {name: state_type.model_validate_json(record) for name, record in connection.execute(query)}
