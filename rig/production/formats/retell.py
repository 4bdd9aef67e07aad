"""Retell's call object, bare or in a webhook."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from rig.production.formats.base import (
    ROLES,
    JsonFormat,
    Timestamp,
    VendorModel,
    compute_elapsed_ms,
    has_keys,
    map_end_reason,
    to_ms,
)
from rig.production.transcript import NotACallError, Transcript
from rig.record.call import Rating

_PAUSE_MS = 300
_SENTIMENTS: dict[str, Rating] = {"Positive": "positive", "Neutral": "neutral", "Negative": "negative"}
_ENDINGS = {
    "user_hangup": "caller_left",
    **dict.fromkeys(("agent_hangup", "scam_detected"), "hang_up"),
    "call_transfer": "transfer",
    "transfer_bridged": "transfer",
    "inactivity": "silence",
    "max_duration": "time_limit",
    **dict.fromkeys(("voicemail", "machine_detected", "ivr_reached"), "voicemail"),
    **dict.fromkeys(("dial_", "user_not_joined", "user_declined", "registered_call"), "not_connected"),
    "error_": "error",
}
_ENDING_BY_STATUS = {"not_connected": "not_connected", "error": "error"}
"""The fallback for reasons that `_ENDINGS` lacks, such as `invalid_destination`."""


@dataclass(slots=True)
class _Word:
    start: float | None = None
    end: float | None = None


class _Entry(VendorModel):
    role: str = ""
    content: Any = None
    words: tuple[_Word, ...] = ()
    metadata: dict[str, Any] = Field(default_factory=dict)
    tool_call_id: str | None = None
    name: str = ""
    arguments: Any = None
    successful: bool = True
    time_sec: float | None = None
    digit: str | None = None


class _Analysis(VendorModel):
    user_sentiment: str = ""


class _Call(VendorModel):
    call_id: str
    call_status: str = "ended"
    agent_id: str | None = None
    agent_name: str | None = None
    direction: str = "inbound"
    from_number: str | None = None
    to_number: str | None = None
    start_timestamp: Timestamp = None
    end_timestamp: Timestamp = None
    duration_ms: float | None = None
    disconnection_reason: str | None = None
    transfer_destination: Any = None
    transcript_with_tool_calls: list[_Entry] = []
    scrubbed_transcript_with_tool_calls: list[_Entry] = []
    pre_session_transcript_with_tool_calls: list[_Entry] = []
    scrubbed_pre_session_transcript_with_tool_calls: list[_Entry] = []
    transcript_object: list[_Entry] = []
    call_analysis: _Analysis = Field(default_factory=_Analysis)


def matches_format(data: Any) -> bool:
    return has_keys(data, "call_id", "agent_id", "call_status") or (
        has_keys(data, "event", "call") and has_keys(data["call"], "call_id")
    )


def parse_call(data: dict[str, Any]) -> Transcript:
    call = _Call.model_validate(data if "call_id" in data else data["call"])
    if call.call_status in ("registered", "ongoing") and data.get("event") not in (
        "call_ended",
        "call_analyzed",
    ):
        raise NotACallError("this Retell call has not ended. Export it again when it has.")
    entries_with_tools = call.transcript_with_tool_calls or call.scrubbed_transcript_with_tool_calls
    numbers = call.from_number, call.to_number
    caller, agent = numbers[::-1] if call.direction == "outbound" else numbers
    ending = map_end_reason(call.disconnection_reason, _ENDINGS)
    transcript = Transcript(
        "retell",
        call.call_id,
        agent=call.agent_name or call.agent_id,
        started_at=call.start_timestamp,
        duration_ms=call.duration_ms or compute_elapsed_ms(call.start_timestamp, call.end_timestamp),
        from_number=caller,
        to_number=agent,
        sentiment=_SENTIMENTS.get(call.call_analysis.user_sentiment),
        ending=_ENDING_BY_STATUS.get(call.call_status, ending) if ending == "unknown" else ending,
        end_reason=call.disconnection_reason,
        target=call.transfer_destination if isinstance(call.transfer_destination, str) else None,
        logs_tools=bool(entries_with_tools),
    )
    # Tool calls made before the session began. Their timestamps use a different clock.
    for entry in (
        call.pre_session_transcript_with_tool_calls or call.scrubbed_pre_session_transcript_with_tool_calls
    ):
        _add_entry(transcript, entry.model_copy(update={"time_sec": None}))
    for entry in entries_with_tools or call.transcript_object:
        if entry.role == "transfer_target" and transcript.ending == "transfer":
            transcript.notes.append("What was said after the transfer is left out.")
            break
        _add_entry(transcript, entry)
    return transcript


def _add_entry(transcript: Transcript, entry: _Entry) -> None:
    at_ms = to_ms(entry.time_sec)
    if entry.role == "tool_call_invocation":
        transcript.add_tool_call(entry.tool_call_id, entry.name, entry.arguments, at_ms)
    elif entry.role == "tool_call_result":
        transcript.add_tool_result(entry.tool_call_id, entry.content, at_ms, is_error=not entry.successful)
    elif entry.role == "dtmf":
        last = transcript.turns[-1] if transcript.turns else None
        if last and last.kind == "dtmf":  # Retell logs one entry per digit
            transcript.turns.pop()
            transcript.add_utterance(
                "caller", f"{last.text}{entry.digit or ''}", last.start_ms, at_ms, kind="dtmf"
            )
        else:
            transcript.add_utterance("caller", entry.digit, at_ms, at_ms, kind="dtmf")
    elif (speaker := ROLES.get(entry.role)) and isinstance(entry.content, str):
        spans = _merge_word_spans(entry.words)
        times = (spans[0][0], spans[-1][1]) if spans else (None, None)
        is_backchannel = entry.metadata.get("is_backchannel")
        turn = transcript.add_utterance(
            speaker, entry.content, *times, kind="backchannel" if is_backchannel else "speech"
        )
        if turn and turn.end_ms is not None:
            turn.spans = spans


def _merge_word_spans(words: tuple[_Word, ...]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for word in words:
        start_s, end_s = word.start, word.end
        if start_s is None or end_s is None or not 0 <= start_s <= end_s < 1e6:
            continue
        start_ms, end_ms = round(start_s * 1000), round(end_s * 1000)
        if spans and start_ms - spans[-1][1] < _PAUSE_MS:
            spans[-1] = (spans[-1][0], max(spans[-1][1], end_ms))
        else:
            spans.append((start_ms, end_ms))
    return spans


FORMATS = (JsonFormat(matches_format, parse_call, title="Retell"),)
