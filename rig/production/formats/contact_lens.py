"""Amazon Connect Contact Lens: an analysed call's file, or the real-time API's segments."""

from typing import Any

from pydantic import Field

from rig.production.formats.base import JsonFormat, PascalCaseModel, has_keys
from rig.production.transcript import Speaker, Transcript
from rig.record.call import Rating

_ROLES: dict[str, Speaker] = {
    "CUSTOMER": "caller",
    **dict.fromkeys(("AGENT", "SYSTEM", "CUSTOM_BOT"), "agent"),
}
_SENTIMENT_THRESHOLD = 1
"""On Contact Lens's scale of -5 to 5."""


class _Turn(PascalCaseModel):
    content: str | None = None
    participant_id: str = ""
    participant_role: str | None = None
    begin_offset_millis: float | None = None
    end_offset_millis: float | None = None


class _Participant(PascalCaseModel):
    participant_id: str = ""
    participant_role: str = ""


class _Segment(PascalCaseModel):
    transcript: _Turn | None = None


class _Sentiment(PascalCaseModel):
    overall_sentiment: dict[str, Any] = {}


class _Characteristics(PascalCaseModel):
    total_conversation_duration_millis: float | None = None
    sentiment: _Sentiment = Field(default_factory=_Sentiment)


class _Customer(PascalCaseModel):
    contact_id: str | None = None


class _Contact(PascalCaseModel):
    language_code: str | None = None
    participants: list[_Participant] = []
    transcript: list[_Turn] = []
    segments: list[_Segment] = []
    customer_metadata: _Customer = Field(default_factory=_Customer)
    conversation_characteristics: _Characteristics = Field(default_factory=_Characteristics)


def matches_format(data: Any) -> bool:
    return has_keys(data, "Participants", "Transcript") or has_keys(data, "Segments")


def parse_call(data: dict[str, Any]) -> Transcript:
    contact = _Contact.model_validate(data)
    characteristics = contact.conversation_characteristics
    transcript = Transcript(
        "contact-lens",
        contact.customer_metadata.contact_id,
        duration_ms=characteristics.total_conversation_duration_millis,
        language=contact.language_code,
        sentiment=_map_sentiment(characteristics.sentiment.overall_sentiment.get("CUSTOMER")),
        logs_tools=False,
    )
    roles = {participant.participant_id: participant.participant_role for participant in contact.participants}
    for turn in contact.transcript or [
        segment.transcript for segment in contact.segments if segment.transcript
    ]:
        if speaker := _ROLES.get(
            turn.participant_role or roles.get(turn.participant_id, turn.participant_id)
        ):
            transcript.add_utterance(speaker, turn.content, turn.begin_offset_millis, turn.end_offset_millis)
    return transcript


def _map_sentiment(score: Any) -> Rating | None:
    if not isinstance(score, int | float):
        return None
    return (
        "positive"
        if score >= _SENTIMENT_THRESHOLD
        else "negative"
        if score <= -_SENTIMENT_THRESHOLD
        else "neutral"
    )


FORMATS = (JsonFormat(matches_format, parse_call, title="Contact Lens"),)
