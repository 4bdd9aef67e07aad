"""Vapi's call object, and its end-of-call report."""

from datetime import UTC, datetime
from typing import Any

from pydantic import Field

from rig.production.formats.base import (
    ROLES,
    CamelCaseModel,
    JsonFormat,
    Timestamp,
    compute_elapsed_ms,
    extract_text,
    has_keys,
    map_end_reason,
    to_ms,
)
from rig.production.formats.openai import OpenAiToolCall
from rig.production.transcript import NotACallError, Transcript

_ENDINGS = {
    "customer-ended": "caller_left",
    "assistant-ended": "hang_up",
    "assistant-said": "hang_up",
    **dict.fromkeys(("forwarded-call", "returned-forwarding", "hook-executed-transfer"), "transfer"),
    "silence-timed-out": "silence",
    "exceeded-max-duration": "time_limit",
    "voicemail": "voicemail",
    # Match these before "error": their full names can contain it, but they are not agent errors.
    **dict.fromkeys(("customer-", "failed-to-connect", "misdialed", "outbound-"), "not_connected"),
    **dict.fromkeys(("before-call-connect", "vonage-rejected", "scheduled-call-deleted"), "not_connected"),
    **dict.fromkeys(
        ("error", "worker-shutdown", "assistant-request-", "assistant-not-", "join-timed"), "error"
    ),
}
_CALL_KEYS = {"type", "status", "endedReason", "artifact", "messages"}
"""Keys that distinguish a call from an assistant, which also has `id` and `orgId`."""


class _Message(CamelCaseModel):
    role: str = ""
    message: Any = None
    time: float | None = None
    end_time: float | None = None
    seconds_from_start: float | None = None
    tool_calls: tuple[OpenAiToolCall, ...] = ()
    tool_call_id: str | None = None
    result: Any = None
    error: Any = None


class _Artifact(CamelCaseModel):
    messages: list[_Message] = []


class _Party(CamelCaseModel):
    number: str | None = None
    sip_uri: str | None = None
    name: str | None = None


class _Call(CamelCaseModel):
    id: str | None = None
    status: str = "ended"
    assistant_id: str | None = None
    assistant: _Party = Field(default_factory=_Party)
    customer: _Party = Field(default_factory=_Party)
    phone_number: _Party = Field(default_factory=_Party)
    destination: _Party = Field(default_factory=_Party)
    created_at: Timestamp = None
    started_at: Timestamp = None
    ended_at: Timestamp = None
    ended_reason: str | None = None
    artifact: _Artifact = Field(default_factory=_Artifact)
    messages: list[_Message] = []


def matches_format(data: Any) -> bool:
    return has_keys(data, "id", "orgId") or (has_keys(data, "message") and has_keys(data["message"], "type"))


def parse_call(data: dict[str, Any]) -> Transcript:
    if "orgId" in data and _CALL_KEYS.isdisjoint(data):
        raise NotACallError(
            "this is Vapi's, but it is not a call. Export calls, or their end-of-call reports."
        )
    call = _Call.model_validate(data if "orgId" in data else _unwrap_report(data["message"]))
    if call.status != "ended":
        raise NotACallError("this Vapi call has not ended. Export it again when it has.")
    messages = call.artifact.messages or call.messages
    call_start_ms = _find_start_ms(call, messages)
    transcript = Transcript(
        "vapi",
        call.id,
        agent=call.assistant.name or call.assistant_id,
        started_at=call.started_at or call.created_at or _to_datetime(call_start_ms),
        duration_ms=compute_elapsed_ms(call.started_at, call.ended_at),
        from_number=call.customer.number,
        to_number=call.phone_number.number,
        ending=map_end_reason(call.ended_reason, _ENDINGS),
        end_reason=call.ended_reason,
        target=call.destination.number or call.destination.sip_uri,
    )
    if call_start_ms is None and (
        call_start_ms := min((message.time for message in messages if message.time), default=None)
    ):
        transcript.starts_at_speech = True
    for message in messages:
        start_ms = (
            max(0, message.time - call_start_ms)
            if message.time and call_start_ms
            else to_ms(message.seconds_from_start)
        )
        if speaker := ROLES.get(message.role):
            end_ms = message.end_time - call_start_ms if message.end_time and call_start_ms else None
            transcript.add_utterance(speaker, extract_text(message.message), start_ms, end_ms)
        elif message.role == "tool_call_result":
            transcript.add_tool_result(
                message.tool_call_id, message.error or message.result, start_ms, is_error=bool(message.error)
            )
        for tool in message.tool_calls:
            transcript.add_tool_call(tool.id, tool.function.name, tool.function.arguments, start_ms)
    return transcript


def _unwrap_report(report: dict[str, Any]) -> dict[str, Any]:
    """The report's `call` is a snapshot from the start of the call, so top-level fields override it."""
    if report["type"] != "end-of-call-report":
        raise NotACallError("this message of Vapi's is not an end-of-call report. Import that one.")
    call = report["call"] if isinstance(report.get("call"), dict) else {}
    return {**call, **{key: item for key, item in report.items() if item}, "status": "ended"}


def _find_start_ms(call: _Call, messages: list[_Message]) -> float | None:
    """Return the call's start in Unix ms. Prefer the turns' offsets, which best match the recording."""
    start_times = (
        message.time - message.seconds_from_start * 1000
        for message in messages
        if message.time and message.seconds_from_start is not None and message.role in ROLES
    )
    return next(start_times, call.started_at.timestamp() * 1000 if call.started_at else None)


def _to_datetime(ms: float | None) -> datetime | None:
    return datetime.fromtimestamp(ms / 1000, UTC) if ms and 1e11 < ms < 1e14 else None


FORMATS = (JsonFormat(matches_format, parse_call, title="Vapi"),)
