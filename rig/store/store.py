"""The store: runs and calls in a database, their files under RIG_HOME, and a spool for failed writes."""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any

from pydantic import BaseModel, ValidationError
from sqlalchemy import Connection, Executable, func, select
from sqlalchemy.exc import DBAPIError

from rig.errors import BadInput, RigError
from rig.files import prepare_data_directory, remove_stale_scratch, write_atomically
from rig.record import Call, Run
from rig.store.database import RunLocks, format_safe_url, get_configured_url, open_database, parse_url
from rig.store.rows import RecordWriter, build_production_results
from rig.store.tables import PRODUCTION, calls, runs

NEWEST_FIRST = select(runs.c.id).order_by(runs.c.started_at.desc())

_AUXILIARY_REASONS = ("shrink", "stress", "checkup")
"""Auxiliary runs. `last` skips them and keeps referring to the run under investigation."""


def find_run(connection: Connection, name: str, location: str) -> str:
    local_runs = NEWEST_FIRST.where(runs.c.reason.not_in(_AUXILIARY_REASONS), runs.c.imported.is_not(True))
    if last := re.fullmatch(r"last(?:~(\d{1,9}))?", name):
        queries = [local_runs.offset(int(last[1] or 0)).limit(1)]
    else:
        ids = select(runs.c.id)
        queries = [
            ids.where(runs.c.id == name),
            local_runs.where(runs.c.label == name, runs.c.track.is_not(None)).limit(1),  # prefer a gated run
            local_runs.where(runs.c.label == name).limit(1),
            ids.where(runs.c.id.endswith(name, autoescape=True)).limit(2),
        ]
    matches = next(filter(None, (connection.scalars(query).all() for query in queries)), [])
    if last and not matches:
        hint = "`last` skips checkups, searches and imported runs"
        raise BadInput(f"there is no run {name!r} in {location}. {hint}: give an id from `rig runs`.")
    if len(matches) != 1:
        quantity = "more than one run" if matches else "no run"
        raise BadInput(
            f"there is {quantity} {name!r} in {location}. Give an id from `rig runs`, a label, or `last`."
        )
    return str(matches[0])


_RESERVE_BYTES = 256_000
_BYTES_PER_CALL = 16_000


class SpooledCall(BaseModel):
    run_id: str
    position: int
    call: Call


class Spool:
    """Holds calls that the database rejected, as files, and reserves disk space for them."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._reserve_path = directory / "reserve"

    def reserve_space(self, call_count: int) -> None:
        """Reserve disk space for `call_count` records."""
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            with self._reserve_path.open("ab") as file:
                # Random bytes, because a compressing file system would allocate no space for zeros.
                file.write(os.urandom(max(0, _RESERVE_BYTES + call_count * _BYTES_PER_CALL - file.tell())))
        except OSError as error:
            if error.errno != errno.EFBIG:  # a per-file size limit needs no reserve
                self.free_reserve()
                raise

    def free_reserve(self) -> None:
        self._reserve_path.unlink(missing_ok=True)

    def add_call(self, spooled: SpooledCall) -> None:
        self.free_reserve()
        self.directory.mkdir(parents=True, exist_ok=True)
        write_atomically(self.directory / f"{spooled.call.id}.json", spooled.model_dump_json().encode())

    def __len__(self) -> int:
        return len(list(self.directory.glob("*.json")))

    def __iter__(self) -> Iterator[tuple[Path, SpooledCall]]:
        for path in sorted(self.directory.glob("*.json")):
            try:
                spooled = SpooledCall.model_validate_json(path.read_bytes())
            except FileNotFoundError, ValidationError:
                continue  # already stored by another process, or corrupt and left for `check_spool_empty`
            yield path, spooled


_EXCLUSIVE_LOCK_KEY = 0x766F696365726968
_NO_RECORDING = "Its recording could not be stored."


class StoreWriteError(RigError):
    """A call could not be stored normally, so the run must start no more calls."""

    def __init__(self, message: str, call: Call) -> None:
        super().__init__(message)
        self.call = call
        """The call as it was stored or spooled."""


class Store:
    """Without `home`, uses RIG_HOME and the database named by RIG_STORE_URL or `rig.toml`."""

    def __init__(self, home: str | Path | None = None, url: str | None = None) -> None:
        self.home = Path(home or os.environ.get("RIG_HOME") or ".rig").expanduser().absolute()
        self._url = parse_url(url, "the store's url") if url else None if home else get_configured_url()
        self.location = format_safe_url(self._url) if self._url else str(self.home)
        """For display. Contains no password."""
        self.spool = Spool(self.home / "waiting")
        self._write_error: RigError | None = None
        self._exclusive_lock = Lock()
        with self.translate_errors():
            prepare_data_directory(self.home)
            remove_stale_scratch(self.home)
            try:
                self._engine = open_database(self._url or self.home / "rig.db")
            except DBAPIError:
                if self._url:
                    raise
                self.spool.free_reserve()  # SQLite needs free disk space even to read
                self._engine = open_database(self.home / "rig.db")
        self._run_locks = RunLocks(self._engine, self.home / "runs")
        with suppress(RigError):  # a full store must still open, so that it can be pruned
            self._drain_spool()

    def close(self) -> None:
        self._run_locks.release_all()
        self._engine.dispose()

    def folder_of(self, run_id: str) -> Path:
        return self.home / "runs" / run_id

    def add_run(self, run: Run, suite_text: str) -> None:
        """A `running` run stays locked until its status changes, the store closes or the process dies."""
        with self.translate_errors():
            self.folder_of(run.id).mkdir(parents=True, exist_ok=True)
        if run.status == "running":
            self.acquire_run_lock(run.id)
        with self.write_transaction() as writer:
            writer.add_run(run, suite_text)
        self._write_error = None

    def acquire_run_lock(self, run_id: str) -> None:
        """Take the run's exclusive lock. Raises BadInput if another process holds it."""
        with self.translate_errors():
            if not self._run_locks.acquire(run_id):
                raise BadInput(f"run {run_id} is locked by another process. Wait for it, or stop it.")

    @contextmanager
    def lock_run(self, run_id: str) -> Iterator[Run]:
        """Lock a stopped run so that it cannot be resumed, and yield it without its calls."""
        self.acquire_run_lock(run_id)
        try:
            run = self.load(run_id, with_calls=False)
            yield run.model_copy(update={"status": "interrupted"}) if run.status == "running" else run
        finally:
            self._run_locks.release(run_id)

    def update_run(self, run: Run) -> None:
        with self.write_transaction() as writer:
            writer.update_run(run)
        if run.status != "running":
            self._run_locks.release(run.id)

    def add_call(self, run_id: str, position: int, call: Call, flac: bytes | None) -> Call:
        """Return the call with its recording's path. On StoreWriteError, the record is stored or spooled."""
        write_error: RigError | None = None
        if flac:
            recording = self.folder_of(run_id) / f"{call.id}.flac"
            try:
                with self.translate_errors():
                    if self._write_error:  # a recording would use up the reserve, which is for records
                        raise self._write_error
                    write_atomically(recording, flac)
                call = call.model_copy(update={"audio": str(recording)})
            except RigError as error:
                write_error, call = error, call.model_copy(update={"notes": [*call.notes, _NO_RECORDING]})
        try:
            if self._write_error:
                raise self._write_error
            self.add_calls(run_id, [(position, call)])
        except RigError as error:
            write_error = self._write_error = error
            with suppress(OSError):  # the call then exists only in the returned run
                audio = call.audio and os.path.relpath(call.audio, self.home)
                spooled_call = call.model_copy(update={"audio": audio})
                self.spool.add_call(SpooledCall(run_id=run_id, position=position, call=spooled_call))
        if write_error:
            raise StoreWriteError(str(write_error), call) from write_error
        return call

    def add_calls(self, run_id: str, positioned_calls: Iterable[tuple[int, Call]]) -> None:
        """Add (position, call) pairs atomically."""
        with self.write_transaction() as writer:
            writer.add_calls(run_id, positioned_calls)

    def update_call(self, call: Call) -> None:
        with self.write_transaction() as writer:
            writer.update_call(call)

    def resolve_run_id(self, name: str) -> str:
        """Resolve a run id, an id suffix, a label, `last` or `last~N` to a run id."""
        with self.transaction() as connection:
            return find_run(connection, name, self.location)

    def load_suite_text(self, run_id: str) -> str:
        return str(self.fetch_value(select(runs.c.suite_text).where(runs.c.id == run_id)))

    def run_ids(self) -> list[str]:
        """Newest first."""
        return self.fetch_values(NEWEST_FIRST)

    def load(self, run_id: str, *, with_calls: bool = True) -> Run:
        """A killed run loads as `interrupted`. A call whose recording was deleted has `audio=None`."""
        run = self._read_run(run_id)
        with self.translate_errors():
            if run.status == "running" and not self._run_locks.is_locked(run_id):
                run = self._read_run(run_id)  # it may just have finished
                run.status = "interrupted" if run.status == "running" else run.status
        run.agent_log = run.agent_log and str(self.home / run.agent_log)
        if with_calls:
            run.calls = [
                self._resolve_audio_paths(Call.model_validate_json(record))
                for record in self.load_call_records(run_id)
            ]
            if run.transport == PRODUCTION:
                run.scenarios = build_production_results(run.calls)
        return run

    def is_running(self, run_id: str) -> bool:
        return self.load(run_id, with_calls=False).status == "running"

    def load_call(self, call_id: str) -> Call:
        record = self.fetch_value(select(calls.c.record).where(calls.c.id == call_id))
        if record is None:
            raise BadInput(f"there is no call {call_id!r} in {self.location}. Check the id, and RIG_HOME.")
        return self._resolve_audio_paths(Call.model_validate_json(record))

    def load_call_records(self, run_id: str) -> list[str]:
        """Return the run's calls in order, as JSON. `audio` is relative to the data directory."""
        return self._fetch_call_column(run_id, "record")

    def load_call_positions(self, run_id: str) -> list[int]:
        """Return the plan index of each stored call."""
        return list(map(int, self._fetch_call_column(run_id, "position")))

    def check_spool_empty(self) -> None:
        """Raise RigError if calls are spooled. For operations that must see every call."""
        if call_count := len(self.spool):
            fix = "Free disk space, as with `rig runs prune`. If they belong to another store, move them."
            raise RigError(
                f"{self.spool.directory} has finished calls ({call_count}) that are not stored yet. {fix}"
            )

    def fetch_rows(self, query: Executable) -> Sequence[Any]:
        with self.transaction() as connection:
            return connection.execute(query).all()

    def fetch_values(self, query: Executable) -> list[Any]:
        with self.transaction() as connection:
            return list(connection.scalars(query))

    def fetch_value(self, query: Executable) -> Any:
        """Return the first column of the first row, or None."""
        with self.transaction() as connection:
            return connection.scalar(query)

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self.translate_errors(), self._engine.begin() as connection:
            yield connection

    @contextmanager
    def write_transaction(self) -> Iterator[RecordWriter]:
        with self.transaction() as connection:
            yield RecordWriter(connection, self.home)

    @contextmanager
    def exclusive_transaction(self) -> Iterator[RecordWriter]:
        """Open a write transaction that excludes other exclusive transactions, so its reads stay valid."""
        # SQLite's busy handler polls with backoff, which would starve one of many threads.
        with self._exclusive_lock, self.write_transaction() as writer:
            if self._url:
                writer.connection.execute(select(func.pg_advisory_xact_lock(_EXCLUSIVE_LOCK_KEY)))
            else:
                writer.connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield writer

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, DBAPIError) as error:
            cause = " ".join(str(error.orig if isinstance(error, DBAPIError) else error).split()).rstrip(".?")
            if self._url and isinstance(error, DBAPIError):
                fix = "Check the server, and the URL in RIG_STORE_URL or rig.toml."
                # Not chained, because the driver's exception contains the password.
                raise RigError(f"the store at {self.location} cannot be used: {cause}. {fix}") from None
            fix = "Check its disk and permissions, or set RIG_HOME to another directory."
            raise RigError(f"the store in {self.home} cannot be used: {cause}. {fix}") from error

    def _read_run(self, run_id: str) -> Run:
        record = self.fetch_value(select(runs.c.record).where(runs.c.id == run_id))
        if record is None:
            raise BadInput(f"there is no run {run_id!r} in {self.location}. Check the id, and RIG_HOME.")
        return Run.model_validate_json(record)

    def _fetch_call_column(self, run_id: str, column: str) -> list[str]:
        query = select(calls.c[column]).where(calls.c.run_id == run_id).order_by(calls.c.position)
        return self.fetch_values(query)

    def _resolve_audio_paths(self, call: Call) -> Call:
        if call.audio and (self.home / call.audio).exists():
            call.audio = str(self.home / call.audio)
        elif call.audio:
            call.audio = None
            for finding in call.findings:
                finding.clip = None
        return call

    def _drain_spool(self) -> None:
        with self.translate_errors():
            for path, spooled in self.spool:
                with self.write_transaction() as writer:
                    if not writer.has_run(spooled.run_id):
                        continue
                    if not writer.find_run_id(spooled.call.id):
                        writer.add_calls(
                            spooled.run_id, [(spooled.position, self._resolve_audio_paths(spooled.call))]
                        )
                path.unlink(missing_ok=True)
