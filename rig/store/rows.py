"""Writing records together with their derived rows: call summaries, results and production calls.

The full-text index uses FTS5 in SQLite and a tsvector in PostgreSQL. Text is tokenized here, so that both
databases return the same matches.
"""

import hashlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    column,
    delete,
    false,
    func,
    insert,
    select,
    table,
    update,
)
from sqlalchemy import text as sql

from rig.record import Call, Run
from rig.record.judgement import Verdict
from rig.record.run import (
    TRANSCRIPT_EVIDENCE,
    CallOutcome,
    OutcomeCounts,
    ScenarioResult,
    compute_call_outcome,
    get_cell_key,
    get_check_kind,
)
from rig.store.tables import PRODUCTION, calls, digests, production, results, runs

BATCH_SIZE = 1000
_NEGATIVE_CHECKS = ("forbidden_phrase", "never_says", "never_matches")


def compute_history_key(agent: str, transport: str, profile: str | None) -> str:
    """Results are comparable only within one history key."""
    return _compute_short_hash(json.dumps([agent, transport, profile]))


def compute_version(fingerprint: Mapping[str, str]) -> str | None:
    return _compute_short_hash(json.dumps(fingerprint, sort_keys=True)) if fingerprint else None


def to_utc(timestamp: datetime) -> datetime:
    """SQLite stores no time zone, so every timestamp is converted to UTC."""
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def build_run_columns(run: Run) -> dict[str, Any]:
    profile = run.profile.name if run.profile else None
    field_names = {"id", "suite", "agent", "transport", "reason", "status", "verdict", "label", "imported"}
    return run.model_dump(include=field_names) | {
        "started_at": to_utc(run.started_at),
        "active_at": to_utc(run.resumed_at or run.started_at),
        "git_commit": run.commit,
        "track": compute_history_key(run.agent, run.transport, profile) if run.is_gated else None,
    }


def build_production_results(production_calls: Sequence[Call]) -> list[ScenarioResult]:
    """Each production call is its own scenario. These results are not stored, since a call may be erased."""
    return [
        ScenarioResult(id=call.scenario, hash=call.scenario_hash, verdict=call.verdict)
        for call in production_calls
    ]


def build_call_summary(call: Call) -> dict[str, Any]:
    verdict, *checks = compute_call_outcome(call)
    return {
        "call_id": call.id,
        "scenario": call.scenario,
        "scenario_hash": call.scenario_hash,
        "cell": get_cell_key(call),
        "standing": json.dumps([verdict, *map(sorted, checks)]),
    }


def update_results(connection: Connection, run: Run, scenario_hash: str | None = None) -> None:
    """Recompute the `results` rows of a run, or of one scenario, from its call summaries."""
    statement = delete(results).where(results.c.run_id == run.id)
    connection.execute(
        statement.where(results.c.scenario_hash == scenario_hash) if scenario_hash else statement
    )
    if (
        run.is_gated
        and run.status != "running"
        and (rows := list(compute_result_rows(connection, run, scenario_hash)))
    ):
        connection.execute(insert(results), rows)


def compute_result_rows(
    connection: Connection, run: Run, only_hash: str | None = None
) -> Iterator[dict[str, Any]]:
    group_columns = digests.c.scenario, digests.c.scenario_hash, digests.c.cell, digests.c.standing
    query = select(*group_columns, func.count(), func.max(digests.c.at)).where(digests.c.run_id == run.id)
    if only_hash:
        query = query.where(digests.c.scenario_hash == only_hash)
    cells: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    times: dict[tuple[str, str], datetime] = {}
    for name, scenario_hash, cell, outcome, count, at in connection.execute(query.group_by(*group_columns)):
        cells[name, scenario_hash][cell].append(f"[{count},{outcome}]")
        times[name, scenario_hash] = max(at, times.get((name, scenario_hash), at))
    shared_columns = {
        "run_id": run.id,
        "track": build_run_columns(run)["track"],
        "is_finished": run.status == "finished",
        "git_commit": run.commit,
        "dirty": bool(run.dirty),
        "label": run.label,
        "prompt_hash": run.prompt_hash,
        "version": compute_version(run.fingerprint),
    }
    # A resumed run clears fewer failures than a new run, so it must not share a new run's `shape`.
    kind = run.status + (run.id if run.resumed_at else "")
    for (name, scenario_hash), scenario_cells in cells.items():
        # A scenario's verdict is that of its worst cell, so equal cells are stored once.
        distinct = sorted({f"[{','.join(sorted(cell))}]" for cell in scenario_cells.values()})
        counts_json = f"[{','.join(distinct)}]"
        yield shared_columns | {
            "scenario": name,
            "scenario_hash": scenario_hash,
            "at": to_utc(times[name, scenario_hash]),
            "shape": _compute_short_hash(kind + counts_json),
            "tally": counts_json,
        }


@lru_cache(maxsize=4096)
def parse_outcome_counts(text: str) -> OutcomeCounts:
    cells: list[Counter[CallOutcome]] = []
    for rows in json.loads(text):
        cells.append(Counter())
        for count, (verdict, *checks) in rows:
            cells[-1][_parse_call_outcome(verdict, checks)] += count
    return cells


def _parse_call_outcome(verdict: Verdict, checks: list[list[str]]) -> CallOutcome:
    outcome = CallOutcome(verdict, *map(frozenset, checks))
    if len(checks) == 3 and verdict == "warn" and TRANSCRIPT_EVIDENCE not in outcome.missing_evidence:
        # Before revision 0007, an inconclusive forbidden phrase was stored only as an unchecked one.
        phrases = frozenset(check for check in outcome.unchecked if get_check_kind(check) in _NEGATIVE_CHECKS)
        return outcome._replace(unreviewed=phrases)
    return outcome


def rebuild_derived_rows(connection: Connection) -> None:
    """Recompute all derived rows after a migration. The records are not modified."""
    connection.execute(delete(digests))
    for run_id in connection.scalars(select(runs.c.id)).all():
        run = Run.model_validate_json(
            connection.scalar(select(runs.c.record).where(runs.c.id == run_id)) or ""
        )
        columns = build_run_columns(run)
        connection.execute(update(runs).where(runs.c.id == run_id), columns)
        query = select(calls.c.record).where(calls.c.run_id == run_id).execution_options(yield_per=BATCH_SIZE)
        for records in connection.scalars(query).partitions():
            shared = {"run_id": run_id, "at": columns["active_at"]}
            rows = [build_call_summary(Call.model_validate_json(record)) | shared for record in records]
            connection.execute(insert(digests), rows)
        update_results(connection, run)


def _compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


_TEXT_INDEX = table("spoken", column("rowid"), column("words"))
"""`rowid` is the call's `number` in `production`."""
_ADD_TEXT = sql("INSERT INTO spoken (rowid, words) VALUES (:at, :text)")
_ADD_VECTOR = sql("INSERT INTO spoken (rowid, words) VALUES (:at, to_tsvector('simple', :text))")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese put no space between words, so each character stands as one."""
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_COMBINING_MARKS = re.compile("[\u0300-\u036f]")
_MIN_PREFIX_LENGTH = 3
_MAX_INDEXED_CHARS = 400_000
"""A tsvector is limited to 1 MB. This is about eight hours of speech."""


def index_transcripts(connection: Connection, texts: Mapping[int, str]) -> None:
    rows = [
        {"at": row_number, "text": " ".join(_split_unaccented_words(text))[:_MAX_INDEXED_CHARS]}
        for row_number, text in texts.items()
    ]
    if rows:
        connection.execute(_ADD_TEXT if _is_sqlite(connection) else _ADD_VECTOR, rows)


def delete_index_entry(connection: Connection, number: int) -> None:
    connection.execute(delete(_TEXT_INDEX).where(_TEXT_INDEX.c.rowid == number))


def purge_text_index(connection: Connection) -> None:
    """FTS5 only marks deleted rows, and retains their terms until the index is rebuilt."""
    if _is_sqlite(connection):
        connection.exec_driver_sql("INSERT INTO spoken(spoken) VALUES('optimize')")


def build_text_condition(connection: Connection, query: str) -> ColumnElement[bool]:
    """Match all terms in any order. Double quotes delimit a phrase, and the last term may be a prefix."""
    terms = [
        words for term in re.findall(r'"[^"]*"|[^\s"]+', query) if (words := _split_unaccented_words(term))
    ]
    if not terms:
        return false()
    is_prefix = query[-1].isalnum() and len(terms[-1][-1]) >= _MIN_PREFIX_LENGTH
    if _is_sqlite(connection):
        expression = " ".join(f'"{" ".join(term)}"' for term in terms) + " *" * is_prefix
        matches = _TEXT_INDEX.c.words.op("MATCH")(expression)
    else:
        expression = " & ".join(" <-> ".join(term) for term in terms) + ":*" * is_prefix
        matches = _TEXT_INDEX.c.words.op("@@")(func.to_tsquery("simple", expression))
    # `+ 0` stops SQLite from fetching every match by row number and then sorting them all for one page.
    return (production.c.number + 0).in_(select(_TEXT_INDEX.c.rowid).where(matches))


def _split_unaccented_words(text: str) -> list[str]:
    bare = text if text.isascii() else _COMBINING_MARKS.sub("", unicodedata.normalize("NFKD", text))
    return _WORD.findall(bare.casefold())


def _is_sqlite(connection: Connection) -> bool:
    return connection.dialect.name == "sqlite"


def add_production_rows(connection: Connection, run_id: str, calls: Sequence[Call]) -> None:
    """A call whose key already has a row, as can happen with an archive, is a copy and gets no row."""
    keyed = {call.origin.key: call for call in reversed(calls) if call.origin}
    if rows := [_build_production_columns(call) | {"run_id": run_id} for call in reversed(keyed.values())]:
        added = connection.execute(_build_insert_if_new(connection.dialect.name), rows)
        index_transcripts(connection, {number: _get_searchable_text(keyed[key]) for key, number in added})


def update_production_row(connection: Connection, call: Call) -> None:
    number_query = select(production.c.number).where(production.c.call_id == call.id)
    if call.origin and (number := connection.scalar(number_query)) is not None:
        statement = update(production).where(production.c.number == number)
        connection.execute(
            statement.values(changes=production.c.changes + 1), _build_production_columns(call)
        )
        delete_index_entry(connection, number)
        index_transcripts(connection, {} if call.origin.forgotten else {number: _get_searchable_text(call)})


def extract_digits(number: str) -> str:
    """Normalize a phone number for lookup."""
    return "".join(filter(str.isdecimal, number))


@cache
def _build_insert_if_new(dialect: str) -> Any:
    statement = import_module(f"sqlalchemy.dialects.{dialect}").insert(production)
    return statement.on_conflict_do_nothing().returning(production.c.key, production.c.number)


def _build_production_columns(call: Call) -> dict[str, Any]:
    assert call.origin
    origin, review = call.origin, call.review
    return {
        "call_id": call.id,
        "key": origin.key,
        "recording_key": origin.recording_key,
        "vendor_id": origin.vendor_id,
        "format": origin.format,
        "agent": origin.agent or "",
        "started_at": to_utc(call.started_at),
        "caller_number": extract_digits(call.from_number or "") or None,
        "duration_ms": call.ended.at_ms,
        "verdict": call.verdict,
        "findings": json.dumps(sorted({finding.kind for finding in call.findings})),
        "latencies_ms": json.dumps([round(latency_ms) for latency_ms in call.latencies_ms]),
        "rating": review.rating if review else None,
        "ended_by": call.ended.by,
        "ended_reason": call.ended.reason,
        "is_handed_off": call.ended.reason == "transfer",
        "has_wrong_answers": bool(review and review.wrong),
        "has_audio": bool(call.audio),
        "is_pending": origin.pending,
        "is_forgotten": origin.forgotten,
    }


def _get_searchable_text(call: Call) -> str:
    return "\n".join([*(turn.text or "" for turn in call.turns), *(tool.name for tool in call.tool_calls)])


_SELECT_RUN_INFO = select(runs.c.active_at, runs.c.reason, runs.c.track).where(runs.c.id == bindparam("id"))


class RecordWriter:
    """Writes records in one transaction. Paths are relative to the data directory, so that it can move."""

    def __init__(self, connection: Connection, data_directory: Path) -> None:
        self.connection, self._data_directory = connection, data_directory

    def add_run(self, run: Run, suite_text: str) -> None:
        self.connection.execute(insert(runs), {**self._build_run_row(run), "suite_text": suite_text})

    def update_run(self, run: Run) -> None:
        self.connection.execute(update(runs).where(runs.c.id == run.id), self._build_run_row(run))
        update_results(self.connection, run)

    def add_calls(self, run_id: str, positioned_calls: Iterable[tuple[int, Call]]) -> None:
        """`positioned_calls` has (position in the run, call) pairs."""
        at, reason, history_key = self.connection.execute(_SELECT_RUN_INFO, {"id": run_id}).first() or (
            None,
            None,
            None,
        )
        positioned_calls, hashes = iter(positioned_calls), set()
        while batch := list(islice(positioned_calls, BATCH_SIZE)):
            rows = [
                self._build_call_row(call) | {"run_id": run_id, "position": number} for number, call in batch
            ]
            self.connection.execute(insert(calls), rows)
            rows = [build_call_summary(call) | {"run_id": run_id, "at": at} for _, call in batch]
            self.connection.execute(insert(digests), rows)
            if reason == "import":
                add_production_rows(self.connection, run_id, [call for _, call in batch])
            hashes |= {call.scenario_hash for _, call in batch}
        if history_key:
            self._update_results_if_ended(run_id, hashes.pop() if len(hashes) == 1 else None)

    def update_call(self, call: Call) -> None:
        self.connection.execute(update(calls).where(calls.c.id == call.id), self._build_call_row(call))
        self.connection.execute(update(digests).where(digests.c.call_id == call.id), build_call_summary(call))
        update_production_row(self.connection, call)
        if run_id := self.find_run_id(call.id):
            self._update_results_if_ended(run_id, call.scenario_hash)

    def load_call_for_update(self, call_id: str) -> Call:
        """Load the call and lock its row until the transaction ends."""
        # A no-op update takes the write lock in both databases.
        lock_statement = update(calls).where(calls.c.id == call_id).values(verdict=calls.c.verdict)
        return self.parse_call(self.connection.execute(lock_statement.returning(calls.c.record)).scalar_one())

    def parse_call(self, record: str) -> Call:
        call = Call.model_validate_json(record)
        call.audio = call.audio and str(self._data_directory / call.audio)
        return call

    def find_run_id(self, call_id: str) -> str | None:
        run_id: str | None = self.connection.scalar(select(calls.c.run_id).where(calls.c.id == call_id))
        return run_id

    def has_run(self, run_id: str) -> bool:
        return bool(self.connection.scalar(select(runs.c.id).where(runs.c.id == run_id)))

    def _update_results_if_ended(self, run_id: str, scenario_hash: str | None) -> None:
        ended = runs.c.id == run_id, runs.c.status != "running", runs.c.track.is_not(None)
        if record := self.connection.scalar(select(runs.c.record).where(*ended)):
            update_results(self.connection, Run.model_validate_json(record), scenario_hash)

    def _build_run_row(self, run: Run) -> dict[str, Any]:
        record = run.model_copy(update={"calls": [], "agent_log": self._to_relative_path(run.agent_log)})
        if run.transport == PRODUCTION:
            record.scenarios = []
        return build_run_columns(run) | {"record": record.model_dump_json()}

    def _build_call_row(self, call: Call) -> dict[str, Any]:
        record = call.model_copy(update={"audio": self._to_relative_path(call.audio)})
        columns = record.model_dump(include={"id", "scenario", "scenario_hash", "verdict"})
        return columns | {"record": record.model_dump_json()}

    def _to_relative_path(self, path: str | None) -> str | None:
        return path and Path(path).relative_to(self._data_directory).as_posix()
