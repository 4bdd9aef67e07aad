"""Filtering, searching and reviewing production calls."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import orjson
from sqlalchemy import ColumnElement, Connection, func, or_, select

from rig.errors import BadInput
from rig.record import Call, Verdict
from rig.record.call import Rating, Review, WrongAnswer
from rig.store.rows import build_text_condition, extract_digits, to_utc
from rig.store.store import Store
from rig.store.tables import calls, production

_EXACT_MATCH_COLUMNS = ("agent", "run_id", "format", "verdict", "rating", "ended_by", "ended_reason")
_FLAG_COLUMNS = ("is_handed_off", "has_wrong_answers", "has_audio", "is_pending", "is_forgotten")


@dataclass(frozen=True)
class CallFilter:
    """A field that is None or empty matches every call. Most field names are `production` column names."""

    text: str | None = None
    """Transcript words, a tool name, or a complete call id or vendor id."""
    agent: str | None = None
    run_id: str | None = None
    format: str | None = None
    verdict: str | None = None
    rating: str | None = None
    ended_by: str | None = None
    ended_reason: str | None = None
    finding: str | None = None
    """A finding kind."""
    caller_number: str | None = None
    """The complete number, or its last digits."""
    since: datetime | None = None
    before: datetime | None = None
    is_handed_off: bool | None = None
    has_wrong_answers: bool | None = None
    has_audio: bool | None = None
    is_pending: bool | None = None
    is_forgotten: bool | None = False


@dataclass(frozen=True, slots=True)
class ProductionCall:
    """A row of `production`. The field names are its column names."""

    number: int
    """The row number, which increases in insertion order."""
    call_id: str
    run_id: str
    key: str
    recording_key: str | None
    vendor_id: str | None
    format: str
    agent: str
    started_at: datetime
    caller_number: str | None
    """Digits only."""
    duration_ms: int | None
    verdict: Verdict
    findings: list[str]
    """The kinds of the call's findings."""
    latencies_ms: list[int]
    """Covers replies without a tool call."""
    rating: Rating | None
    ended_by: str
    ended_reason: str
    is_handed_off: bool
    has_wrong_answers: bool
    has_audio: bool
    is_pending: bool
    """The call has not been judged, so `verdict` is meaningless."""
    is_forgotten: bool
    changes: int
    """A modification counter that invalidates cached aggregates."""


def load_production_call(store: Store, name: str) -> Call:
    """`name` is a call id, a vendor id, the name that the import printed, or a suffix of the call id."""
    return store.load_call(find_production_call(store, name))


def find_production_call(store: Store, name: str) -> str:
    ids, columns = select(production.c.call_id).limit(2), production.c
    named = select(calls.c.id).where(calls.c.scenario == name)
    criteria = [columns.call_id == name, columns.vendor_id == name, columns.call_id.in_(named)]
    if not name.lstrip("-").isdecimal():  # a mistyped `77` must not erase the 177th call of some run
        criteria.append(columns.call_id.endswith(name, autoescape=True))
    matches = next(
        filter(None, (store.fetch_values(ids.where(criterion)) for criterion in criteria if name)), []
    )
    if len(matches) != 1:
        quantity = "more than one imported call" if matches else "no imported call"
        fix = "Give the id that `rig import` or `rig show` printed, or the vendor's."
        raise BadInput(f"there is {quantity} {name!r} in {store.location}. {fix}")
    return str(matches[0])


def list_production_calls(
    store: Store, call_filter: CallFilter | None = None, *, limit: int | None = 50, skip: int = 0
) -> list[ProductionCall]:
    """Newest first."""
    page = select(production).order_by(production.c.started_at.desc(), production.c.number.desc())
    with store.transaction() as connection:
        query = (
            page.where(*build_filter_conditions(connection, call_filter or CallFilter()))
            .offset(skip)
            .limit(limit)
        )
        return [_parse_row(row) for row in connection.execute(query).mappings()]


def count_production_calls(store: Store, call_filter: CallFilter | None = None) -> int:
    query = select(func.count()).select_from(production)
    with store.transaction() as connection:
        return (
            connection.scalar(query.where(*build_filter_conditions(connection, call_filter or CallFilter())))
            or 0
        )


def list_production_agents(store: Store) -> list[str]:
    return store.fetch_values(select(production.c.agent).distinct().order_by(production.c.agent))


def build_filter_conditions(connection: Connection, call_filter: CallFilter) -> Iterator[ColumnElement[bool]]:
    columns = production.c
    for name in (*_EXACT_MATCH_COLUMNS, *_FLAG_COLUMNS):
        if (value := getattr(call_filter, name)) not in (None, ""):
            yield columns[name] == value
    if call_filter.since:
        yield columns.started_at >= to_utc(call_filter.since)
    if call_filter.before:
        yield columns.started_at < to_utc(call_filter.before)
    if call_filter.finding:
        yield columns.findings.contains(json.dumps(call_filter.finding), autoescape=True)
    if call_filter.caller_number:
        digits = extract_digits(call_filter.caller_number).lstrip("0")
        yield columns.caller_number.endswith(digits) if digits else columns.caller_number == ""
    if text := (call_filter.text or "").replace("\0", " ").strip():
        yield or_(build_text_condition(connection, text), columns.call_id == text, columns.vendor_id == text)


def _parse_row(row: Mapping[Any, Any]) -> ProductionCall:
    lists = {name: json.loads(row[name]) for name in ("findings", "latencies_ms")}
    return ProductionCall(**{**row, **lists, "started_at": to_utc(row["started_at"])})


def find_call_by_recording(store: Store, key: str) -> str | None:
    """Return the id of a call with this recording key, preferring an erased call."""
    columns = production.c
    ids = select(columns.call_id).where(columns.recording_key == key)
    found: str | None = store.fetch_value(ids.order_by(columns.is_forgotten.desc(), columns.number))
    return found


_RECENT_CALL_COUNT = 5000


def is_production_call(store: Store, call_id: str) -> bool:
    """False for the copy of a production call in a re-evaluation run."""
    return store.fetch_value(select(production.c.number).where(production.c.call_id == call_id)) is not None


def list_recent_finding_kinds(store: Store) -> list[str]:
    """Return the finding kinds of the most recently stored calls, as filter options."""
    query = select(production.c.findings).order_by(production.c.number.desc()).limit(_RECENT_CALL_COUNT)
    lists = set(store.fetch_values(query))
    return sorted({kind for kinds_json in lists for kind in orjson.loads(kinds_json)})


def find_excerpts(store: Store, call_ids: Sequence[str], query: str | None) -> dict[str, tuple[int, str]]:
    """Return (turn index, text) by call id: the best match for `query`, or else the first caller turn."""
    words = re.findall(r"\w+", (query or "").casefold())

    def get_relevance(indexed_turn: tuple[int, dict[str, Any]]) -> tuple[int, bool, bool]:
        turn = indexed_turn[1]
        text = turn["text"].casefold()
        return sum(word in text for word in words), turn["speaker"] == "caller", text.count(" ") > 1

    rows = store.fetch_rows(select(calls.c.id, calls.c.record).where(calls.c.id.in_(call_ids)))
    excerpts = {}
    for call_id, record in rows:
        if transcribed_turns := [
            indexed_turn
            for indexed_turn in enumerate(orjson.loads(record)["turns"])
            if indexed_turn[1]["text"]
        ]:
            index, turn = max(transcribed_turns, key=get_relevance)
            excerpts[call_id] = index, turn["text"]
    return excerpts


def rate_call(store: Store, name: str, rating: Rating | None) -> Review:
    """A `rating` of None removes the rating."""
    with _edit_review(store, name) as (_, review):
        review.rating = rating
    return review


def mark_answer(
    store: Store, name: str, turn: int, *, is_wrong: bool = True, note: str | None = None
) -> Review:
    """`turn` is an index into the call's turns."""
    with _edit_review(store, name) as (call, review):
        if not 0 <= turn < len(call.turns) or call.turns[turn].speaker != "agent":
            raise BadInput(f"turn {turn} of call {call.id} is not the agent's. Name one of its answers.")
        other_answers = [answer for answer in review.wrong if answer.turn != turn]
        marked = [WrongAnswer(turn=turn, note=note or None)] if is_wrong else []
        review.wrong = sorted(other_answers + marked, key=lambda answer: answer.turn)
    return review


@contextmanager
def _edit_review(store: Store, name: str) -> Iterator[tuple[Call, Review]]:
    call_id = find_production_call(store, name)
    with store.write_transaction() as rows:
        call = rows.load_call_for_update(call_id)
        if call.origin and call.origin.forgotten:
            raise BadInput(f"call {call.id} has been forgotten. Review another.")
        call.review = call.review or Review()
        yield call, call.review
        rows.update_call(call)
