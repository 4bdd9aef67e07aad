"""Builds an unjudged `Call` from a transcript or a recording, and computes its deduplication key."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import orjson
from rapidfuzz import fuzz

from rig.errors import BadInput
from rig.production.transcript import (
    Transcript,
    assign_tool_steps,
    compute_timings,
    normalize_whitespace,
    rebase_times_of_day,
)
from rig.record import Call, Finding, ToolCall, Turn
from rig.record.call import Origin, Review

_LONG_NUMBER_PREFIX = re.compile(r"\d(?:[ .,-]{0,2}\d){8,}(?=(?:[ .,-]{0,2}\d){4})")
"""Digits omitted from keys: with the rest of a transcript known, a hash would reveal a card number."""


def has_unique_id(transcript: Transcript) -> bool:
    return bool(
        transcript.key or (transcript.vendor_id and (transcript.is_id_unique or transcript.started_at))
    )


def has_long_number(turns: Iterable[Turn]) -> bool:
    """Whether `compute_transcript_key` omits any digits of these turns."""
    return any(_LONG_NUMBER_PREFIX.search(turn.text or "") for turn in turns)


def compute_transcript_key(transcript: Transcript) -> str:
    """Must match stored keys. `KeyResolver` replaces the result if the call has no unique id."""
    if transcript.key:
        return transcript.key
    if transcript.vendor_id and transcript.is_id_unique:
        return compute_key([transcript.format, transcript.vendor_id])
    if transcript.vendor_id and transcript.started_at:
        return compute_key([transcript.vendor_id, transcript.started_at.isoformat()])
    turns = [
        (turn.speaker, _LONG_NUMBER_PREFIX.sub("#", turn.text or ""), turn.start_ms)
        for turn in transcript.turns
    ]
    return compute_key(
        [transcript.vendor_id, transcript.started_at and transcript.started_at.isoformat(), turns]
    )


def compute_recording_key(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise BadInput(f"{path}: {error.strerror}. Name a file that you can read.") from error
    return compute_key(sorted(digests))


def compute_key(parts: object) -> str:
    return hashlib.sha256(orjson.dumps(parts)).hexdigest()[:32]


UNNAMED_AGENT = "production"
LANGUAGE_TAG = re.compile(r"[A-Za-z]{2,3}([-_][A-Za-z0-9]{2,4})?")

_MAX_NAME_LENGTH = 200
_NEARBY_TURNS = 20
_MAX_CLOCK_SKEW = timedelta(days=366)
"""A call dated further ahead would appear in no report, and `retention_days` would not erase it."""


@dataclass(frozen=True)
class CallLabels:
    """The user's overrides for agent and language, and defaults for exports that have neither."""

    agent: str | None = None
    language: str | None = None
    default_agent: str = UNNAMED_AGENT
    default_language: str = "en"


DEFAULT_LABELS = CallLabels()


def build_call(
    transcript: Transcript,
    labels: CallLabels,
    name: str,
    file: str | None,
    found_at: datetime,
    *,
    has_recording: bool = False,
) -> Call:
    """The store assigns the id. `name` and `found_at` are used if the export has no id or date."""
    key = compute_transcript_key(transcript)
    if not has_recording:  # shifted times could appear to fit a mono mix, and split it wrongly
        rebase_times_of_day(transcript)
    export_language = transcript.language if LANGUAGE_TAG.fullmatch(transcript.language or "") else None
    language = labels.language or export_language or labels.default_language
    times = compute_timings(transcript, language)
    vendor_id = _sanitize_name(transcript.vendor_id)
    started_at = transcript.started_at
    started_at = started_at if started_at and started_at < datetime.now(UTC) + _MAX_CLOCK_SKEW else None
    origin = Origin(
        format=transcript.format,
        key=key,
        vendor_id=vendor_id,
        file=_sanitize_name(file),
        agent=_sanitize_name(labels.agent or transcript.agent) or labels.default_agent,
        end_reason=_sanitize_name(transcript.end_reason),
        sentiment=transcript.sentiment,
        times=times,
        starts_at_speech=transcript.starts_at_speech,
        is_dated=bool(started_at),
        interrupted=transcript.interrupted,
    )
    return Call(
        id="",
        scenario=vendor_id or _sanitize_name(name) or key[:12],
        scenario_hash=key[:16],
        source="imported",
        origin=origin,
        review=Review(rating=transcript.rating) if transcript.rating else None,
        started_at=started_at or found_at,
        language=language,
        medium="audio" if times == "reported" else "text",
        carrier_call_id=vendor_id,
        from_number=_sanitize_name(transcript.from_number),
        to_number=_sanitize_name(transcript.to_number),
        ended=transcript.ended,
        turns=transcript.turns,
        tool_calls=transcript.tool_calls,
        tool_trace="whole" if transcript.logs_tools and transcript.turns else "partial",
        notes=transcript.notes,
    )


def merge_recording(
    call: Call, turns: list[Turn], findings: list[Finding], notes: list[str], duration_ms: int
) -> Call:
    """Replace the transcript's turns with the recording's, and position the tool calls among them."""
    assert call.origin
    tools = [tool.model_copy() for tool in call.tool_calls]
    has_shared_clock = call.origin.times == "reported" and not call.origin.starts_at_speech
    starts = [turn.span[0] for turn in turns]
    for tool in tools:
        tool.step = tool.dead_air_ms = None
        if has_shared_clock and tool.start_ms is not None:
            tool.turns_before = bisect_right(starts, tool.start_ms)
        else:
            tool.turns_before, tool.start_ms, tool.end_ms = (
                _find_tool_position(tool, call.turns, turns),
                None,
                None,
            )
    assign_tool_steps(tools, turns, is_timed=True)
    origin_updates = {"times": "measured", "starts_at_speech": False, "interrupted": []}
    return call.model_copy(
        update={
            "origin": call.origin.model_copy(update=origin_updates),
            "medium": "audio",
            "turns": turns,
            "tool_calls": tools,
            "findings": findings,
            "notes": [*call.notes, *notes],
            "ended": call.ended.model_copy(update={"at_ms": duration_ms}),
        }
    )


def _find_tool_position(
    tool: ToolCall, exported_turns: Sequence[Turn], measured_turns: Sequence[Turn]
) -> int:
    """Return `turns_before`: the position after the measured turn most similar to the preceding turn."""
    if not (position := tool.turns_before):
        return 0
    preceding_turn, expected_position = (
        exported_turns[position - 1],
        position * len(measured_turns) / len(exported_turns),
    )

    def score_turn(index: int) -> float:
        return fuzz.token_set_ratio(preceding_turn.text or "", measured_turns[index].text or "") - 3 * abs(
            index + 1 - expected_position
        )

    nearby_indexes = range(
        max(0, round(expected_position) - _NEARBY_TURNS),
        min(len(measured_turns), round(expected_position) + _NEARBY_TURNS),
    )
    return (
        max(
            (
                candidate
                for candidate in nearby_indexes
                if measured_turns[candidate].speaker == preceding_turn.speaker
            ),
            key=score_turn,
            default=-1,
        )
        + 1
    )


def _sanitize_name(text: str | None) -> str | None:
    line = normalize_whitespace(
        text and text.encode(errors="replace").decode()
    )  # file names need not be UTF-8
    return line and line[:_MAX_NAME_LENGTH]
