"""A LiveKit session: its history, its report, or its events alone."""

import re
from datetime import datetime
from typing import Any

from pydantic import AliasChoices, Field

from rig.production.formats.base import (
    ROLES,
    CamelCaseModel,
    JsonFormat,
    Timestamp,
    VendorModel,
    compute_elapsed_ms,
    extract_text,
    has_keys,
)
from rig.production.transcript import Transcript

# In `user_initiated`, the user is the application, not the caller.
_ENDINGS = {
    "participant_disconnected": "caller_left",
    **dict.fromkeys(("user_initiated", "task_completed"), "hang_up"),
    "error": "error",
}
_PROSODY_TAG = re.compile(r"</?expr\b[^<>]*>")
"""Prosody markup for TTS, which is not spoken."""


class _Metrics(CamelCaseModel):
    started_speaking_at: Timestamp = None
    stopped_speaking_at: Timestamp = None
    e2e_latency: float | None = Field(None, alias="e2eLatency")


class _Item(CamelCaseModel):
    """In camel case from the Node library, and in snake case from Python's."""

    type: str = ""
    role: str = ""
    content: Any = None
    interrupted: bool = False
    created_at: Timestamp = None
    metrics: _Metrics = Field(default_factory=_Metrics)
    call_id: str | None = None
    name: str = ""
    arguments: Any = Field(None, validation_alias=AliasChoices("arguments", "args"))
    output: Any = None
    is_error: bool = False


class _History(VendorModel):
    items: list[_Item] = []


class _Event(VendorModel):
    type: str = ""
    created_at: Timestamp = None
    reason: Any = None
    item: _Item | None = None
    function_calls: list[_Item] = []
    function_call_outputs: list[_Item | None] = []


class _Session(_History):
    job_id: str | None = None
    agent_name: str | None = None
    chat_history: _History = Field(default_factory=_History)
    events: list[_Event] = []
    audio_recording_started_at: Timestamp = None
    started_at: Timestamp = None
    close_reason: str | None = None


def matches_format(data: Any) -> bool:
    def has_item_type(key: str, *kinds: str) -> bool:
        items = data[key] if has_keys(data, key) and isinstance(data[key], list) else []
        return any(has_keys(item, "type") and item["type"] in kinds for item in items)

    return (
        has_keys(data, "chat_history")
        or has_item_type("items", "message")
        or has_item_type("events", "conversation_item_added")
    )


def parse_call(data: dict[str, Any]) -> Transcript:
    session = _Session.model_validate(data)
    items = session.items or session.chat_history.items or _extract_items(session.events)
    close = next((event for event in session.events if event.type == "close"), None)
    reason = str(close.reason) if close and close.reason else session.close_reason
    reported_start = session.audio_recording_started_at or session.started_at
    reported_start = reported_start or _find_earliest([event.created_at for event in session.events])
    timestamps = [
        timestamp for item in items for timestamp in (item.created_at, item.metrics.started_speaking_at)
    ]
    start_time = reported_start or _find_earliest(timestamps)
    transcript = Transcript(
        "livekit",
        session.job_id,
        agent=session.agent_name or None,
        started_at=start_time,
        duration_ms=compute_elapsed_ms(start_time, close.created_at if close else None),
        ending=_ENDINGS.get((reason or "").lower().removeprefix("cr_"), "unknown"),
        end_reason=reason,
        starts_at_speech=not reported_start,
    )
    is_timed = any(item.metrics.started_speaking_at for item in items)
    for item in items:
        _add_item(transcript, item, start_time if is_timed else None)
    return transcript


def _add_item(transcript: Transcript, item: _Item, start_time: datetime | None) -> None:
    at_ms, metrics = compute_elapsed_ms(start_time, item.created_at), item.metrics
    if item.type == "function_call":
        transcript.add_tool_call(item.call_id, item.name, item.arguments, at_ms)
    elif item.type == "function_call_output":
        transcript.add_tool_result(item.call_id, item.output, at_ms, is_error=item.is_error)
    elif item.type == "message" and (speaker := ROLES.get(item.role)):
        times = (
            compute_elapsed_ms(start_time, metrics.started_speaking_at),
            compute_elapsed_ms(start_time, metrics.stopped_speaking_at),
        )
        text = _PROSODY_TAG.sub("", extract_text(item.content))
        turn = transcript.add_utterance(speaker, text, *times, is_interrupted=item.interrupted)
        if turn and speaker == "agent" and 0 < (latency_s := metrics.e2e_latency or 0) < 1e6:
            turn.latency_ms = float(round(latency_s * 1000))


def _extract_items(events: list[_Event]) -> list[_Item]:
    items: list[_Item] = []
    for event in events:
        if event.type == "conversation_item_added" and event.item:
            items.append(event.item)
        items += [item.model_copy(update={"type": "function_call"}) for item in event.function_calls]
        outputs = filter(None, event.function_call_outputs)
        items += [item.model_copy(update={"type": "function_call_output"}) for item in outputs]
    return items


def _find_earliest(timestamps: list[datetime | None]) -> datetime | None:
    return min(filter(None, timestamps), default=None)


FORMATS = (JsonFormat(matches_format, parse_call, title="LiveKit"),)
