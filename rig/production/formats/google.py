"""A session record of Google's food ordering agent."""

import re
from datetime import datetime
from typing import Any

from pydantic import Field

from rig.production.formats.base import CamelCaseModel, JsonFormat, Timestamp, compute_elapsed_ms, has_keys
from rig.production.transcript import NotACallError, Speaker, Transcript

_NAME = re.compile(r"projects/[^/]+/locations/[^/]+/brands/([^/]+)/(\w+)/([^/]+)")
_TOOLS = ("resolve_order", "match_intent", "client_execution", "submit_order")


class _Utterance(CamelCaseModel):
    text: str | None = None
    create_time: Timestamp = None


class _Payload(CamelCaseModel):
    payload: Any = None


class _Tool(CamelCaseModel):
    input: _Payload = Field(default_factory=_Payload)
    output: _Payload = Field(default_factory=_Payload)


class _Interaction(CamelCaseModel):
    turn_position: int = 0
    user_utterance: _Utterance | None = None
    agent_utterance: _Utterance | None = None
    resolve_order: _Tool | None = None
    match_intent: _Tool | None = None
    client_execution: _Tool | None = None
    submit_order: _Tool | None = None


class _Session(CamelCaseModel):
    interactions: list[_Interaction] = []
    session_start_time: Timestamp = None
    session_duration: str = ""
    outcome_label: str | None = None
    order: Any = None


def matches_format(data: Any) -> bool:
    return has_keys(data, "name") and bool(_NAME.fullmatch(str(data["name"])))


def parse_call(data: dict[str, Any]) -> Transcript:
    name = _NAME.fullmatch(data["name"])
    assert name
    brand, collection, session_id = name.groups()
    if collection != "sessionRecords":
        raise NotACallError("this is part of a test, and not a call. `rig cases import` takes it.")
    session = _Session.model_validate(data)
    interactions = sorted(session.interactions, key=lambda interaction: interaction.turn_position)
    timestamps = (
        utterance.create_time for interaction in interactions for _, utterance in _get_utterances(interaction)
    )
    start_time = session.session_start_time or min(filter(None, timestamps), default=None)
    seconds = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)s", session.session_duration)
    transcript = Transcript(
        "google",
        session_id,
        agent=brand,
        started_at=start_time,
        duration_ms=float(seconds[1]) * 1000 if seconds else None,
        ending="transfer" if "ESCALAT" in (session.outcome_label or "").upper() else "unknown",
        end_reason=session.outcome_label,
        starts_at_speech=not session.session_start_time,
    )
    for interaction in interactions:
        _add_interaction(transcript, interaction, start_time, session.order)
    return transcript


def _add_interaction(
    transcript: Transcript, interaction: _Interaction, start_time: datetime | None, order: Any
) -> None:
    for speaker, utterance in _get_utterances(interaction):
        transcript.add_utterance(
            speaker, utterance.text, compute_elapsed_ms(start_time, utterance.create_time)
        )
    for name in _TOOLS:
        if tool := getattr(interaction, name):
            # submit_order has no input payload; the submitted order is on the session record.
            arguments = order if name == "submit_order" else tool.input.payload
            transcript.add_tool_call(None, _Interaction.model_fields[name].alias or name, arguments)
            transcript.add_tool_result(None, tool.output.payload)


def _get_utterances(interaction: _Interaction) -> list[tuple[Speaker, _Utterance]]:
    by_speaker: dict[Speaker, _Utterance | None]
    by_speaker = {"caller": interaction.user_utterance, "agent": interaction.agent_utterance}
    return [(speaker, utterance) for speaker, utterance in by_speaker.items() if utterance]


FORMATS = (JsonFormat(matches_format, parse_call, title="Google's ordering agent"),)
