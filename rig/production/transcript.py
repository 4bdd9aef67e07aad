"""The intermediate form that import formats produce, and the derivation of its steps and latencies."""

import json
import re
from bisect import bisect_left
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import Any, Literal

from rig.errors import BadInput
from rig.record import Call, Ending, ToolCall, Turn
from rig.record.call import Rating
from rig.record.turn import MIN_CONTINUED_SPEECH_MS, TurnKind
from rig.speech.turns import add_sentences, annotate_tool_call
from rig.text.dialog_acts import expects_response, is_backchannel
from rig.text.formatting import parse_embedded_json

Speaker = Literal["caller", "agent"]

MAX_ENTRIES = 20_000
TOO_MANY_ENTRIES = f"this call has over {MAX_ENTRIES:,} turns. If it is several calls, give each an `id`."
MAX_TURN_CHARACTERS = 100_000
_MAX_CALL_MS = 7 * 24 * 3_600_000
_MAX_JSON_DEPTH = 50
"""Much deeper JSON could be stored, but not loaded again."""
_CONTROL = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f]")
_TURN_LIST_FIELDS = [name for name, field_info in Turn.model_fields.items() if field_info.default == []]
"""Passed explicitly, because pydantic's deep copy of each default is slower than parsing the turn."""
_ENDED_BY: dict[str, Literal["caller", "agent"]] = {
    "caller_left": "caller",
    **dict.fromkeys(("hang_up", "transfer", "silence", "time_limit", "voicemail", "error"), "agent"),
}
ENDINGS = (*_ENDED_BY, "not_connected")


class NotACallError(BadInput):
    """Input in a known format that is not a finished call, such as a status update or a test definition."""


@dataclass
class Transcript:
    format: str
    vendor_id: str | None = None
    is_id_unique: bool = True
    """True for a vendor's id. A user's id, such as `1`, may be reused for another call."""
    key: str | None = None
    """The key from an earlier import into any store."""
    agent: str | None = None
    started_at: datetime | None = None
    duration_ms: float | None = None
    from_number: str | None = None
    to_number: str | None = None
    language: str | None = None
    rating: Rating | None = None
    sentiment: Rating | None = None
    ending: str = "unknown"
    """One of `ENDINGS`, or "unknown"."""
    end_reason: str | None = None
    target: str | None = None
    logs_tools: bool = True
    """Whether the export includes tool calls."""
    starts_at_speech: bool = False
    """Offsets count from the first turn, because the export has no call start time."""
    uses_seconds: bool = False
    """Offsets were written in seconds, so whole seconds are probably rounded."""
    may_use_time_of_day: bool = False
    """Offsets may be times of day instead of times since the call began."""
    requires_recording: bool = False
    """The export only describes a recording, and is not a call without that file."""
    turns: list[Turn] = field(default_factory=list)
    interrupted: list[int] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _pending_tool_calls: dict[str | None, list[ToolCall]] = field(default_factory=dict)

    @property
    def is_call(self) -> bool:
        """A vendor's call counts even if it has no turns, as when its transcript was withheld."""
        has_vendor_id = self.vendor_id and self.is_id_unique
        return bool(self.turns or self.key or (has_vendor_id and not self.requires_recording))

    @property
    def ended(self) -> Ending:
        by = _ENDED_BY.get(self.ending, "unknown")
        return Ending(
            by=by, reason=self.ending, at_ms=_normalize_offset_ms(self.duration_ms), target=self.target
        )

    def add_utterance(
        self,
        speaker: Speaker,
        text: str | None,
        start_ms: float | None = None,
        end_ms: float | None = None,
        *,
        kind: TurnKind = "speech",
        is_interrupted: bool = False,
    ) -> Turn | None:
        """Append a turn, or return None if `text` is empty."""
        if text and len(text) > MAX_TURN_CHARACTERS:
            raise BadInput(
                f"a turn has over {MAX_TURN_CHARACTERS:,} characters. Check that it is a transcript."
            )
        if not (normalized := normalize_whitespace(text)):
            return None
        if is_interrupted:
            self.interrupted.append(len(self.turns))
        return self.add_turn(speaker, normalized, start_ms, end_ms, kind)

    def add_turn(
        self,
        speaker: Speaker,
        text: str | None,
        start_ms: float | None,
        end_ms: float | None,
        kind: TurnKind,
    ) -> Turn:
        self._check_entry_limit()
        start, end = _normalize_offset_ms(start_ms), _normalize_offset_ms(end_ms)
        end = None if start is None or end is None or end < start else end
        empty: dict[str, Any] = {name: [] for name in _TURN_LIST_FIELDS}
        self.turns.append(Turn(speaker=speaker, kind=kind, text=text, start_ms=start, end_ms=end, **empty))
        return self.turns[-1]

    def add_tool_call(
        self, id: str | None, name: str, arguments: Any, at_ms: float | None = None
    ) -> ToolCall:
        self._check_entry_limit()
        tool = ToolCall(
            name=normalize_whitespace(name) or "unnamed",
            arguments=_parse_tool_value(arguments or {}),
            start_ms=_normalize_offset_ms(at_ms),
            turns_before=len(self.turns),
        )
        self.tool_calls.append(tool)
        self._pending_tool_calls.setdefault(id, []).append(tool)
        return tool

    def add_tool_result(
        self, id: str | None, result: Any, at_ms: float | None = None, *, is_error: bool = False
    ) -> ToolCall | None:
        if not (pending := self._pending_tool_calls.get(id)):
            return None
        tool = pending.pop(0)
        tool.response, tool.status = _parse_tool_value(result), 500 if is_error else 200
        if (
            tool.start_ms is not None
            and (end_ms := _normalize_offset_ms(at_ms)) is not None
            and end_ms >= tool.start_ms
        ):
            tool.end_ms = end_ms
        return tool

    def _check_entry_limit(self) -> None:
        if len(self.turns) + len(self.tool_calls) >= MAX_ENTRIES:
            raise BadInput(TOO_MANY_ENTRIES)


def normalize_whitespace(text: str | None) -> str | None:
    return " ".join(strip_control_characters(text or "").split()) or None


def strip_control_characters(text: str) -> str:
    """Remove control characters and the ANSI colour codes of a log copied from a terminal."""
    return _CONTROL.sub("", text)


def _normalize_offset_ms(ms: float | None) -> int | None:
    return round(ms) if ms is not None and 0 <= ms <= _MAX_CALL_MS else None


def _parse_tool_value(value: Any) -> Any:
    """Parse a JSON string. Other strings are unchanged, and data nested too deeply becomes a string."""
    if _is_within_depth(data := parse_embedded_json(value), _MAX_JSON_DEPTH):
        return data
    return value if isinstance(value, str) else json.dumps(value)


def _is_within_depth(data: Any, depth: int) -> bool:
    if not isinstance(data, dict | list):
        return True
    items = data.values() if isinstance(data, dict) else data
    return depth > 0 and all(_is_within_depth(item, depth - 1) for item in items)


TimePrecision = Literal["reported", "coarse", "none"]

_HOUR_MS = 3_600_000
_MAX_OPTIONAL_REPLY_MS = 3000
"""After a caller's "thanks" or "bye", agent speech later than this is not counted as a reply."""


def _get_time_precision(turns: list[Turn], is_rounded: bool) -> TimePrecision:
    """A single turn without times makes the result "coarse": it could hide an overlap or a silence."""
    if all(turn.start_ms is None for turn in turns):
        return "none"
    return "coarse" if is_rounded or any(turn.end_ms is None for turn in turns) else "reported"


def rebase_times_of_day(transcript: Transcript) -> None:
    """Convert times of day, as in `[09:30:04]`, to offsets. A first turn after one hour indicates them."""
    zero_ms = min((turn.start_ms for turn in transcript.turns if turn.start_ms is not None), default=0)
    if zero_ms < _HOUR_MS or not transcript.may_use_time_of_day:
        return
    transcript.starts_at_speech = True
    entries: list[Turn | ToolCall] = [*transcript.turns, *transcript.tool_calls]
    for entry in entries:
        entry.start_ms, entry.end_ms = (
            None if ms is None or ms < zero_ms else ms - zero_ms for ms in (entry.start_ms, entry.end_ms)
        )


def compute_timings(transcript: Transcript, language: str) -> TimePrecision:
    """Set the steps, latencies and stop times in place, and return the precision of the times."""
    turns = transcript.turns
    # With whole seconds, the rounding error is as large as a typical latency.
    is_rounded = transcript.uses_seconds and not any(
        (ms or 0) % 1000 for turn in turns for ms in (turn.start_ms, turn.end_ms)
    )
    if (times := _get_time_precision(turns, is_rounded)) == "reported":
        _sort_turns(transcript)
        _mark_backchannels(turns, language)
    _assign_steps(turns)
    if not is_rounded:
        _compute_latencies(turns)
    if times == "reported":
        _compute_stop_times(turns)
        for turn in turns:
            turn.spans = turn.spans or [turn.span]
    assign_tool_steps(transcript.tool_calls, turns, is_timed=times == "reported")
    return times


def assign_tool_steps(tools: list[ToolCall], turns: list[Turn], *, is_timed: bool) -> None:
    """Set each tool call's step, and its dead air if its start and end are known."""
    caller_indexes = [
        index for index, turn in enumerate(turns) if turn.speaker == "caller" and turn.kind != "backchannel"
    ]
    for tool in tools:
        if is_timed and tool.end_ms is not None:
            annotate_tool_call(tool, turns, tool.end_ms)
        elif preceding_count := bisect_left(caller_indexes, tool.turns_before or 0):
            tool.step = turns[caller_indexes[preceding_count - 1]].step


def apply_text_timings(call: Call) -> None:
    """Add sentence timings and clear idle latencies. This is slow, so it runs just before judging."""
    for turn in call.agent_turns:
        if turn.spans and not turn.sentences:
            add_sentences(turn, call.language)
    _clear_idle_latencies(call.turns, call.language)


def _clear_idle_latencies(turns: list[Turn], language: str) -> None:
    """Clear the latency after a caller's "thanks" or "hold on", unless the agent had asked them to wait."""
    last: dict[str, Turn] = {}
    for turn in (turn for turn in turns if turn.kind != "backchannel"):
        caller_turn, agent_turn = last.get("caller"), last.get("agent")
        is_late = (turn.latency_ms or 0) > _MAX_OPTIONAL_REPLY_MS and not (
            agent_turn and agent_turn.ends_on_hold
        )
        if (
            is_late
            and caller_turn
            and caller_turn.text
            and not expects_response(caller_turn.text, agent_turn.text if agent_turn else None, language)
        ):
            turn.latency_ms = turn.answer_ms = None
        last[turn.speaker] = turn


def _sort_turns(transcript: Transcript) -> None:
    turns = transcript.turns
    order = sorted(range(len(turns)), key=lambda index: turns[index].span[0])
    new_indexes = {index: new_index for new_index, index in enumerate(order)}
    transcript.interrupted = sorted(new_indexes[index] for index in transcript.interrupted)
    turns[:] = [turns[index] for index in order]


def _mark_backchannels(turns: list[Turn], language: str) -> None:
    """Mark acknowledgements, such as "uh-huh", that the other speaker talks through."""
    floor: Turn | None = None
    for turn in turns:
        is_overlapped = (
            floor
            and floor.speaker != turn.speaker
            and floor.span[1] > turn.span[1] + MIN_CONTINUED_SPEECH_MS / 2
        )
        if is_overlapped and turn.kind == "speech" and turn.text and is_backchannel(turn.text, language):
            turn.kind = "backchannel"
        elif turn.kind == "speech":
            floor = turn


def _assign_steps(turns: list[Turn]) -> None:
    count, current_step = 0, None
    for turn in turns:
        if turn.speaker == "caller":
            turn.step, count = count, count + 1
            current_step = current_step if turn.kind == "backchannel" else turn.step
        else:
            turn.step = current_step


def _compute_latencies(turns: list[Turn]) -> None:
    """Compute latencies from turn times. A vendor's reported latency stays only if times are missing."""
    agent_until_ms = 0
    for previous, turn in pairwise(turn for turn in turns if turn.kind != "backchannel"):
        if previous.speaker == "agent":
            agent_until_ms = previous.end_ms or 0
        if (previous.speaker, previous.kind, turn.speaker) != ("caller", "speech", "agent"):
            turn.latency_ms = None
        elif previous.end_ms is not None and turn.start_ms is not None:
            # There is no gap to measure if the agent was still speaking after the caller stopped.
            is_gap = (
                turn.start_ms >= previous.end_ms
                and agent_until_ms <= previous.end_ms + MIN_CONTINUED_SPEECH_MS
            )
            turn.latency_ms = float(turn.start_ms - previous.end_ms) if is_gap else None


def _compute_stop_times(turns: list[Turn]) -> None:
    for turn, following in pairwise(turn for turn in turns if turn.kind != "backchannel"):
        if (turn.speaker, following.speaker) == ("agent", "caller") and following.span[0] < turn.span[1]:
            turn.stop_ms = float(turn.span[1] - following.span[0])
