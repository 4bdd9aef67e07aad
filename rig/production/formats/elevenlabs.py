"""An ElevenLabs conversation, bare or in a webhook."""

from typing import Any

from pydantic import Field

from rig.production.formats.base import (
    ROLES,
    JsonFormat,
    Timestamp,
    VendorModel,
    has_keys,
    map_end_reason,
    to_ms,
)
from rig.production.transcript import NotACallError, Transcript
from rig.record.call import Rating
from rig.record.turn import TurnKind

_WEBHOOKS = ("post_call_transcription", "post_call_audio", "call_initiation_failure")
_SENTIMENTS: dict[str, Rating] = {"positive": "positive", "neutral": "neutral", "negative": "negative"}
_THUMBS: dict[str, Rating] = {"like": "positive", "dislike": "negative"}
_ENDINGS = {
    **dict.fromkeys(("client disconnected", "remote party"), "caller_left"),
    "end_call": "hang_up",
    "transfer": "transfer",
    "voicemail": "voicemail",
    **dict.fromkeys(("silence", "inactivity"), "silence"),
    "maximum duration": "time_limit",
}


class _Request(VendorModel):
    request_id: str | None = None
    tool_name: str = ""
    params_as_json: Any = None


class _Result(VendorModel):
    request_id: str | None = None
    result_value: Any = None
    is_error: bool = False
    tool_latency_secs: float | None = None


class _Entry(VendorModel):
    role: str = ""
    message: str | None = None
    time_in_call_secs: float | None = None
    interrupted: bool = False
    ignored_as_backchannel: bool = False
    source_medium: str = "audio"
    tool_calls: tuple[_Request, ...] = ()
    tool_results: tuple[_Result, ...] = ()


class _Feedback(VendorModel):
    overall_score: str = ""
    rating: float | None = None


class _PhoneCall(VendorModel):
    external_number: str | None = None
    agent_number: str | None = None


class _Metadata(VendorModel):
    start_time_unix_secs: Timestamp = None
    call_duration_secs: float | None = None
    termination_reason: str = ""
    main_language: str | None = None
    error: Any = None
    feedback: _Feedback = Field(default_factory=_Feedback)
    phone_call: _PhoneCall = Field(default_factory=_PhoneCall)


class _Analysis(VendorModel):
    sentiment_analysis: dict[str, Any] = {}


class _Conversation(VendorModel):
    conversation_id: str
    agent_id: str | None = None
    agent_name: str | None = None
    status: str = "done"
    transcript: list[_Entry] = []
    metadata: _Metadata = Field(default_factory=_Metadata)
    analysis: _Analysis = Field(default_factory=_Analysis)


def matches_format(data: Any) -> bool:
    return has_keys(data, "conversation_id", "agent_id", "transcript") or (
        has_keys(data, "type", "data") and data["type"] in _WEBHOOKS
    )


def parse_call(data: dict[str, Any]) -> Transcript:
    if "conversation_id" not in data and data["type"] != _WEBHOOKS[0]:
        raise NotACallError(f"this message of ElevenLabs' has no transcript. Import its {_WEBHOOKS[0]}.")
    call = _Conversation.model_validate(data if "conversation_id" in data else data["data"])
    if call.status in ("initiated", "in-progress"):
        raise NotACallError("this ElevenLabs conversation has not ended. Export it again when it has.")
    metadata = call.metadata
    ending = map_end_reason(metadata.termination_reason, _ENDINGS)
    transcript = Transcript(
        "elevenlabs",
        call.conversation_id,
        agent=call.agent_name or call.agent_id,
        started_at=metadata.start_time_unix_secs,
        duration_ms=to_ms(metadata.call_duration_secs),
        from_number=metadata.phone_call.external_number,
        to_number=metadata.phone_call.agent_number,
        language=metadata.main_language,
        rating=_THUMBS.get(metadata.feedback.overall_score) or _map_star_rating(metadata.feedback.rating),
        sentiment=_SENTIMENTS.get(str(call.analysis.sentiment_analysis.get("overall_label"))),
        ending="error" if ending == "unknown" and (metadata.error or call.status == "failed") else ending,
        end_reason=metadata.termination_reason or None,
    )
    for entry in call.transcript:
        at_ms = to_ms(entry.time_in_call_secs)
        if speaker := ROLES.get(entry.role):
            transcript.add_utterance(
                speaker, entry.message, at_ms, kind=_get_turn_kind(entry), is_interrupted=entry.interrupted
            )
        for request in entry.tool_calls:
            transcript.add_tool_call(request.request_id, request.tool_name, request.params_as_json, at_ms)
        for result in entry.tool_results:
            tool = transcript.add_tool_result(
                result.request_id, result.result_value, is_error=result.is_error
            )
            if tool and tool.start_ms is not None and 0 < (latency_s := result.tool_latency_secs or 0) < 1e6:
                tool.end_ms = tool.start_ms + round(latency_s * 1000)
    return transcript


def _get_turn_kind(entry: _Entry) -> TurnKind:
    if entry.source_medium == "dtmf" and entry.role == "user":
        return "dtmf"
    return "backchannel" if entry.ignored_as_backchannel else "speech"


def _map_star_rating(rating: float | None) -> Rating | None:
    if not rating:
        return None
    return "positive" if rating >= 4 else "negative" if rating <= 2 else "neutral"


FORMATS = (JsonFormat(matches_format, parse_call, title="ElevenLabs"),)
