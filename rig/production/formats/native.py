"""The rig's native import formats: JSON, CSV and plain text.

JSON is a call as in a rig result, of which only `turns` is required. CSV has one row per turn or tool call,
for one or more calls, and is converted to that JSON. Plain text starts each turn with a speaker name.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, ValidationError, model_validator

from rig.errors import BadInput
from rig.production.formats.base import (
    CLOCK_PATTERN,
    ROLES,
    JsonFormat,
    TextFormat,
    Timestamp,
    VendorModel,
    format_validation_error,
    has_keys,
    parse_offset_ms,
)
from rig.production.transcript import (
    ENDINGS,
    MAX_ENTRIES,
    TOO_MANY_ENTRIES,
    NotACallError,
    Speaker,
    Transcript,
    normalize_whitespace,
    strip_control_characters,
)
from rig.record.call import Origin, Rating
from rig.record.turn import TurnKind
from rig.text.files import CsvError, CsvTable, find_table

_ENDING_BY_SPEAKER = {"caller": "caller_left", "agent": "hang_up"}


def _parse_speaker(name: Any) -> Any:
    if (word := str(name).strip().lower()) not in ("tool", "system", *ROLES):
        raise ValueError("this is no speaker. Write caller, agent or tool")
    return ROLES.get(word, word)


def _parse_ending(value: Any) -> Any:
    if isinstance(value, dict):  # from a rig result, which has more reasons than `ENDINGS`
        return value
    if (word := str(value).strip().lower()) not in (*_ENDING_BY_SPEAKER, *ENDINGS, "unknown"):
        raise ValueError(f"unknown ending. Write one of {', '.join([*_ENDING_BY_SPEAKER, *ENDINGS[2:]])}")
    return {"by": word, "reason": word}


def _normalize_case(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


Ms = Annotated[float, Field(ge=0, le=7 * 24 * 3_600_000)] | None


class _Entry(VendorModel):
    """A turn, or a tool call."""

    speaker: Annotated[Speaker | Literal["tool", "system"], BeforeValidator(_parse_speaker)] = Field(
        "tool", validation_alias=AliasChoices("speaker", "role")
    )
    text: str | None = Field(None, validation_alias=AliasChoices("text", "content", "message"))
    kind: Annotated[TurnKind, BeforeValidator(_normalize_case)] = "speech"
    start_ms: Ms = None
    end_ms: Ms = None
    interrupted: bool = False
    tool: str | None = Field(None, validation_alias=AliasChoices("tool", "name"))
    arguments: Any = None
    response: Any = Field(None, validation_alias=AliasChoices("response", "result"))
    status: Annotated[int, Field(ge=100, le=599)] | None = None
    turns_before: Annotated[int, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _validate_entry(self) -> Self:
        if self.speaker == "tool" and (
            not self.tool or (self.text and "speaker" not in self.model_fields_set)
        ):
            raise ValueError(
                "this is neither a turn nor a tool call. Give it a `speaker`, or name its `tool`"
            )
        if self.end_ms is not None and self.end_ms < (self.start_ms or 0):
            raise ValueError("`end_ms` is before `start_ms`. Count both times from the start of the call")
        return self


class _Ended(VendorModel):
    by: str = ""
    reason: str = ""
    at_ms: Ms = None
    target: str | None = None


class _Review(VendorModel):
    rating: Annotated[Rating, BeforeValidator(_normalize_case)] | None = None


class _Call(_Review):
    id: str | None = Field(None, validation_alias=AliasChoices("id", "call_id"))
    agent: str | None = None
    started_at: Timestamp = None
    duration_ms: Ms = None
    language: str | None = None
    from_number: str | None = Field(None, validation_alias=AliasChoices("from_number", "from"))
    to_number: str | None = Field(None, validation_alias=AliasChoices("to_number", "to"))
    ended: Annotated[_Ended, BeforeValidator(_parse_ending)] = Field(default_factory=_Ended)
    review: _Review = Field(default_factory=_Review)
    origin: Origin | None = None
    tool_trace: str | None = None
    turns: list[_Entry]
    tool_calls: list[_Entry] | None = None


def matches_format(data: Any) -> bool:
    return has_keys(data, "turns") or (
        isinstance(data, list) and any(has_keys(item, "speaker") for item in data)
    )


def parse_call(data: Any, format: str = "json") -> Transcript:
    call = _Call.model_validate({"turns": data} if isinstance(data, list) else data)
    ended = call.ended
    transcript = Transcript(
        format,
        call.id,
        is_id_unique=False,
        agent=call.agent,
        started_at=call.started_at,
        duration_ms=call.duration_ms or ended.at_ms,
        from_number=call.from_number,
        to_number=call.to_number,
        language=call.language,
        rating=call.rating or call.review.rating,
        ending=ended.reason if ended.reason in ENDINGS else _ENDING_BY_SPEAKER.get(ended.by, "unknown"),
        target=ended.target,
    )
    if ended.by == "caller":
        transcript.ending = "caller_left"
    for entry in call.turns:
        _add_entry(transcript, entry)
    for entry in call.tool_calls or ():
        _add_tool(transcript, entry, _find_tool_position(transcript, entry))
    transcript.tool_calls.sort(key=lambda tool: tool.turns_before or 0)
    has_tools = bool(transcript.tool_calls) or call.tool_calls is not None
    transcript.logs_tools = has_tools and call.tool_trace in (None, "whole")
    if call.origin:
        _copy_origin(transcript, call.origin)
    return transcript


def _add_entry(transcript: Transcript, entry: _Entry) -> None:
    if entry.speaker == "tool":
        _add_tool(transcript, entry, len(transcript.turns))
    elif entry.speaker != "system" and entry.kind != "silence":
        times = entry.start_ms, entry.end_ms
        if entry.text is None and None not in times:  # speech that was never transcribed
            transcript.add_turn(entry.speaker, None, *times, entry.kind)
        else:
            transcript.add_utterance(
                entry.speaker, entry.text, *times, kind=entry.kind, is_interrupted=entry.interrupted
            )


def _add_tool(transcript: Transcript, entry: _Entry, turns_before: int) -> None:
    tool = transcript.add_tool_call(None, entry.tool or "", entry.arguments, entry.start_ms)
    transcript.add_tool_result(None, entry.response, entry.end_ms)
    tool.turns_before, tool.status = turns_before, entry.status or 200


def _find_tool_position(transcript: Transcript, tool: _Entry) -> int:
    """Return `turns_before` for an entry of `tool_calls`. With no time it goes last, and affects no reply."""
    turns = transcript.turns
    if tool.turns_before is not None:
        return min(tool.turns_before, len(turns))
    later_indexes = (
        index
        for index, turn in enumerate(turns)
        if tool.start_ms is not None and (turn.start_ms or 0) > tool.start_ms
    )
    return next(later_indexes, len(turns))


def _copy_origin(transcript: Transcript, origin: Origin) -> None:
    if origin.forgotten:
        raise NotACallError("this call has been forgotten, and only its counts are left.")
    transcript.key = origin.key if re.fullmatch(r"[0-9a-f]{32}", origin.key) else None
    transcript.vendor_id, transcript.agent = origin.vendor_id, normalize_whitespace(origin.agent)
    transcript.end_reason, transcript.sentiment = origin.end_reason, origin.sentiment
    transcript.starts_at_speech = origin.starts_at_speech


_TIMES = rf"[\[(]?({CLOCK_PATTERN})(?:\s*(?:-+>?|\u2013)\s*({CLOCK_PATTERN}))?[\])]?"
_TURN = re.compile(
    rf"[\s>*_-]*+(?:{_TIMES}[\s*_-]*+)?([^\W\d_]+(?: \w+){{0,2}})[\s*_]*+"
    rf"(?:{_TIMES}[\s*_]*+)?[:\uff1a](?!//)(?:\*\*|__)?(.*)"
)
_TIME_OF_DAY = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?"
_MERIDIEM = r"\s?(?i:[ap]\.?m\b\.?)"
_DATE_TIME = rf"\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}(?:T|,? ){_TIME_OF_DAY}(?:{_MERIDIEM}|Z|[+-]\d\d:?\d\d)?"
_TIMESTAMP = re.compile(rf"^([^:]{{0,24}}?)[\[(]?(?<!\d)(?:{_DATE_TIME}|{_TIME_OF_DAY}{_MERIDIEM})[\])]?")
"""A chat or log timestamp, before or after the speaker. It is the time of writing, not of speech."""
_NOT_SPEECH = ("system", "tool", "note")
_NAMES = {*ROLES, *_NOT_SPEECH}


@dataclass
class _RawTurn:
    speaker: Speaker | None
    lines: list[str]
    start_ms: float | None
    end_ms: float | None


def parse_plain_text(text: str) -> Transcript:
    """Ignore the lines before the first turn. Raise BadInput if there is no turn or a speaker is unknown."""
    raw_turns: list[_RawTurn] = []
    for number, line in enumerate(strip_control_characters(text).splitlines(), 1):
        match_without_timestamp = _TURN.fullmatch(_TIMESTAMP.sub(r"\1", line))
        turn = (
            match_without_timestamp
            if match_without_timestamp and match_without_timestamp[3].lower() in _NAMES
            else _TURN.fullmatch(line)
        )
        name = turn[3].lower() if turn else ""
        if turn and (name in ROLES or (raw_turns and name in _NOT_SPEECH)):
            times = (parse_offset_ms(turn[group] or turn[group + 3] or "") for group in (1, 2))
            raw_turns.append(_RawTurn(ROLES.get(name), [turn[6]], *times))
            if len(raw_turns) > MAX_ENTRIES:
                raise BadInput(TOO_MANY_ENTRIES)
        elif raw_turns and turn and turn[3][0].isupper() and not line[0].isspace():
            fix = "Begin it with `Agent:` or `Caller:`, or indent it if it goes on from the line before."
            raise BadInput(f"line {number}: it is not clear who says this. {fix}")
        elif raw_turns:
            raw_turns[-1].lines.append(line)
    transcript = Transcript("text", logs_tools=False, uses_seconds=True, may_use_time_of_day=True)
    for raw_turn in raw_turns:
        if raw_turn.speaker:
            transcript.add_utterance(
                raw_turn.speaker, " ".join(raw_turn.lines), raw_turn.start_ms, raw_turn.end_ms
            )
    if not transcript.turns:
        raise BadInput("this is no transcript. Begin each turn with `Agent:` or `Caller:`.")
    return transcript


_CALL_COLUMNS = ("id", "agent", "started_at", "duration_ms", "language", "from", "to", "rating", "ended")
_COLUMN_ALIASES = {
    **dict.fromkeys(("call_id", "call", "conversation_id", "session_id"), "id"),
    **dict.fromkeys(("role", "party"), "speaker"),
    **dict.fromkeys(("message", "content", "utterance", "transcript"), "text"),
    **dict.fromkeys(("start_s", "start_time", "start_seconds"), "start"),
    **dict.fromkeys(("end_s", "end_time", "end_seconds"), "end"),
    "from_number": "from",
    "to_number": "to",
    "result": "response",
}
_SPEAKER = re.compile("(?i)speaker|role|party")
_WITH_THOUSANDS_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_SERIAL_DATE = re.compile(r"\d{5}(?:[.,]\d+)?")


@dataclass
class _CallRows:
    call: dict[str, Any] = field(default_factory=dict)
    entries: list[dict[str, Any]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    error_message: str | None = None


def parse_csv(text: str) -> Iterator[Transcript | BadInput]:
    """An invalid row yields an error for its call only."""
    if not (table := find_transcript_table(text)):
        raise BadInput("this has no header with the columns `speaker` and `text`. Add one, as its first row.")
    names = list(map(_normalize_column_name, table.header))
    if duplicate := next((name for name in names if name and names.count(name) > 1), None):
        raise BadInput(
            f"line {table.header_line}: two columns stand for `{duplicate:.40}`. Remove or rename one."
        )
    calls: dict[str, _CallRows] = {}
    call_id = ""
    try:
        for line, cells in table.iter_rows():
            row = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if cell.strip()}
            # Skip totals rows, and headers repeated by concatenating files.
            if (
                row.keys() & {"speaker", "text", "tool"}
                and _normalize_column_name(row.get("speaker", "")) != "speaker"
            ):
                call_id = row.get("id", call_id)
                rows = calls.setdefault(call_id, _CallRows())
                if error_message := table.describe_overflow(cells):
                    rows.error_message = rows.error_message or f"line {line}: {error_message}"
                if len(rows.entries) > MAX_ENTRIES:
                    rows.error_message = rows.error_message or TOO_MANY_ENTRIES
                else:
                    _add_row(rows, row, line)
    except CsvError as error:
        raise BadInput(f"line {error.line}: {error.message}") from error
    if not calls:
        raise BadInput("this has a header and no rows. Add a row for each turn.")
    return (_build_transcript(rows, names) for rows in calls.values())


def find_transcript_table(text: str) -> CsvTable | None:
    return find_table(
        text,
        lambda cells: (
            any(map(_SPEAKER.search, cells))
            and {"speaker", "text"} <= set(map(_normalize_column_name, cells))
        ),
    )


def _normalize_column_name(heading: str) -> str:
    name = "_".join(re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))
    return _COLUMN_ALIASES.get(name, name)


def _add_row(rows: _CallRows, row: dict[str, Any], line: int) -> None:
    for name in row.keys() & {"start", "end"}:
        if (ms := parse_offset_ms(row[name])) is None:
            fix = "Write the seconds since the call began, as 62.5 or 1:02.5."
            rows.error_message = (
                rows.error_message or f"line {line}: `{name}` is not a time in the call. {fix}"
            )
        row.setdefault(f"{name}_ms", ms)
    if row.get("tool") and row.get("speaker", "tool").lower() != "tool":  # a turn, then a tool call
        rows.entries.append({name: cell for name, cell in row.items() if name != "tool"})
        rows.lines.append(line)
        row = {name: cell for name, cell in row.items() if name not in ("speaker", "start_ms", "end_ms")}
    rows.call = {name: row[name] for name in _CALL_COLUMNS if name in row} | rows.call
    rows.entries.append({name: cell for name, cell in row.items() if name != "name"})
    rows.lines.append(line)


def _build_transcript(rows: _CallRows, names: list[str]) -> Transcript | BadInput:
    if error_message := rows.error_message or _detect_spreadsheet_format(rows):
        return BadInput(error_message)
    try:
        transcript = parse_call(rows.call | {"turns": rows.entries}, "csv")
    except ValidationError as error:
        key_path = error.errors()[0]["loc"]
        is_row_error = key_path[0] == "turns" and isinstance(key_path[1], int)
        line = rows.lines[int(key_path[1])] if is_row_error else next(iter(rows.lines), 1)
        return BadInput(f"line {line}: {format_validation_error(error, skip=2 * is_row_error)}")
    except BadInput as error:
        return error
    transcript.logs_tools, transcript.uses_seconds = "tool" in names, "start_ms" not in names
    transcript.may_use_time_of_day = True
    return transcript


def _detect_spreadsheet_format(rows: _CallRows) -> str | None:
    """Return an error if a spreadsheet reformatted a date or time so that it would be misread."""
    if _SERIAL_DATE.fullmatch(rows.call.get("started_at", "")):
        cause = "`started_at` is a spreadsheet's number for a day"
        return f"line {rows.lines[0]}: {cause}. Write it as 2027-01-31T09:30:00Z."
    ambiguous_line = None
    for line, entry in zip(rows.lines, rows.entries, strict=True):
        for ms in (entry.get("start_ms"), entry.get("end_ms")):
            if isinstance(ms, str) and _WITH_THOUSANDS_POINT.fullmatch(ms):
                ambiguous_line = ambiguous_line or line
            elif isinstance(ms, str) and ms[:4].isdigit() and len(ms) > 3:
                return None  # this file has no thousands separators, so a point is a decimal point
    fix = "Write milliseconds as 1500, or name the columns `start` and `end` for seconds."
    return (
        f"line {ambiguous_line}: a time such as 1.500 would be under 2 ms. {fix}" if ambiguous_line else None
    )


FORMATS = (
    JsonFormat(matches_format, parse_call),
    TextFormat((".csv", ".tsv"), parse_csv, matches=lambda text: bool(find_transcript_table(text))),
    TextFormat((".txt",), lambda text: [parse_plain_text(text)], matches=lambda text: True),
)
