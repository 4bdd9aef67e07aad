"""The database connection: URL parsing, per-run locks and schema migration."""

import fcntl
import hashlib
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from urllib.parse import quote

from sqlalchemy import (
    URL,
    BigInteger,
    Connection,
    Engine,
    cast,
    create_engine,
    func,
    inspect,
    make_url,
    select,
    text,
)
from sqlalchemy.exc import ArgumentError, DBAPIError

from rig.config import find_settings, read_settings
from rig.config.watch import VARIABLE
from rig.errors import BadInput, RigError
from rig.store.rows import rebuild_derived_rows
from rig.store.tables import DERIVED_SINCE, REVISIONS

_URL_FORMAT_HINT = (
    "Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with an @ in the password as %40."
)


def get_configured_url() -> URL | None:
    if text := os.environ.get("RIG_STORE_URL"):
        return parse_url(text, "RIG_STORE_URL")
    path = find_settings()
    if not (text := read_settings(path).store.url):
        return None

    def substitute_variable(match: re.Match[str]) -> str:
        if not (value := os.environ.get(match[1])):
            raise BadInput(f"{path}: store.url needs the environment variable {match[1]}. Set it.")
        is_password = match.string[: match.start()].endswith(":") and match.string[match.end() :][:1] == "@"
        return quote(value, safe="") if is_password else value

    return parse_url(VARIABLE.sub(substitute_variable, text), f"{path}: store.url")


def parse_url(text: str, source: str) -> URL:
    try:
        url = make_url(text.strip())
    except ArgumentError, ValueError:
        raise BadInput(f"{source} is not a database URL. {_URL_FORMAT_HINT}") from None
    # After an unescaped @, the rest of the password would be parsed as the host, resolved and displayed.
    if url.get_backend_name() not in ("postgresql", "postgres") or "@" in f"{url.host}{url.database}":
        raise BadInput(f"{source} is not a PostgreSQL URL. {_URL_FORMAT_HINT}")
    if not find_spec("psycopg"):
        raise RigError(f"{source} names PostgreSQL, whose driver is missing. Install voicerig[postgres].")
    return url.set(drivername="postgresql+psycopg")


def format_safe_url(url: URL) -> str:
    """Omit the password and the query string, which can also contain a password."""
    return URL.create("postgresql", url.username, None, url.host, url.port, url.database).render_as_string()


_MAX_LOCK_ATTEMPTS, _LOCK_RETRY_DELAY_S = 10, 0.02
"""Acquisition is retried because a process that checks a lock holds it briefly."""


class RunLocks:
    """Per-run locks that are released when their process dies, to distinguish live runs from killed runs."""

    def __init__(self, engine: Engine, runs_directory: Path) -> None:
        self._engine, self._runs_directory = engine, runs_directory
        self._locks: dict[str, AbstractContextManager[object]] = {}

    def acquire(self, run_id: str) -> bool:
        (self._runs_directory / run_id).mkdir(parents=True, exist_ok=True)
        for _ in range(_MAX_LOCK_ATTEMPTS):
            if lock := self._try_lock(run_id, shared=False):
                self._locks[run_id] = lock
                return True
            time.sleep(_LOCK_RETRY_DELAY_S)
        return False

    def release(self, run_id: str) -> None:
        if lock := self._locks.pop(run_id, None):
            with suppress(DBAPIError), lock:  # a lost connection has already released its lock
                pass

    def release_all(self) -> None:
        for run_id in list(self._locks):
            self.release(run_id)

    def is_locked(self, run_id: str) -> bool:
        if run_id in self._locks or not (lock := self._try_lock(run_id, shared=True)):
            return True
        with lock:
            return False

    def _try_lock(self, run_id: str, *, shared: bool) -> ExitStack | None:
        with ExitStack() as stack:
            try_lock = self._lock_file if self._engine.name == "sqlite" else self._lock_on_server
            return stack.pop_all() if try_lock(stack, run_id, shared) else None

    def _lock_file(self, stack: ExitStack, run_id: str, shared: bool) -> bool:
        try:
            file = stack.enter_context((self._runs_directory / run_id / ".lock").open("r" if shared else "a"))
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except FileNotFoundError:
            return shared
        except BlockingIOError:
            return False
        return True

    def _lock_on_server(self, stack: ExitStack, run_id: str, shared: bool) -> bool:
        key = cast(int.from_bytes(hashlib.sha256(run_id.encode()).digest()[:8], signed=True), BigInteger)
        try_lock = func.pg_try_advisory_lock_shared if shared else func.pg_try_advisory_lock
        connection = stack.enter_context(
            self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        )
        stack.callback(lambda: connection.execute(select(func.pg_advisory_unlock_all())))
        return bool(connection.scalar(select(try_lock(key))))


_BUSY_TIMEOUT_S = 30
_CONNECT_TIMEOUT_S = 10
_MIGRATION_LOCK_KEY = 0x766F696365726967
"""An arbitrary advisory lock key that other programs on the server are unlikely to use."""
_migration_lock = Lock()
"""Serializes migrations across stores, because Alembic keeps its connection in a global."""


def open_database(location: Path | URL) -> Engine:
    if isinstance(location, Path):
        url, name = URL.create("sqlite", database=str(location)), str(location)
        engine = create_engine(url, connect_args={"timeout": _BUSY_TIMEOUT_S})
    else:
        url = location.set(query={"connect_timeout": str(_CONNECT_TIMEOUT_S), **location.query})
        engine, name = create_engine(url, pool_pre_ping=True), format_safe_url(location)
    try:
        with engine.connect() as connection:
            is_current = _read_revision(connection, name) == REVISIONS[-1]
        if not is_current:
            with _begin_migration(engine, location) as connection:
                _upgrade_schema(connection, _read_revision(connection, name), name)
    except BaseException:
        engine.dispose()
        raise
    return engine


def _read_revision(connection: Connection, name: str) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if revision and revision not in REVISIONS:
        fix = "The database was not changed. Upgrade, or use another store."
        raise RigError(
            f"{name} has the unknown schema revision {revision!r:.40}: "
            f"it was written by a newer voicerig, or by another program. {fix}"
        )
    return revision


@contextmanager
def _begin_migration(engine: Engine, location: Path | URL) -> Iterator[Connection]:
    """Open a transaction that covers schema changes and excludes other migrating processes."""
    if isinstance(location, Path):
        from filelock import FileLock

        with FileLock(f"{location}.lock"), engine.begin() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # sqlite3 does not begin a transaction for DDL
            yield connection
    else:
        with engine.begin() as connection:
            connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK_KEY)))
            yield connection


def _upgrade_schema(connection: Connection, revision: str | None, name: str) -> None:
    if revision == REVISIONS[-1]:
        return

    from alembic import command
    from alembic.config import Config

    if revision:
        print(f"Bringing {name} up to date. This happens once.", file=sys.stderr)
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "rig.store:migrations")
    with _migration_lock:
        command.upgrade(config, "head")
    if revision and revision < DERIVED_SINCE:
        rebuild_derived_rows(connection)
