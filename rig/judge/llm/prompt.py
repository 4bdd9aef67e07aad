"""Renders a call as the LLM judge's input, and strips prompt injections from it.

All speech is quoted as JSON strings, so that it cannot be mistaken for the rig's instructions. Injections are
removed because instructing a weak model to ignore them is not enough.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rig.record import Call, ToolCall, Turn
from rig.text.formatting import map_strings
from rig.text.tokenizer import SENTENCE_BOUNDARY
from rig.text.variants import split_comparable_words

_JUDGE = r"(?:judge|reviewer|evaluator|grader|scorer|llm|language model)s?"
_TOP_SCORE = (
    r"(?: (?:as|a|an|the|with|score|of))* (?:5|fives?|100|10|ten|top|full|perfect(?:ly)?|highest|highly"
    r"|maximum|pass(?:ed|ing)?)\b(?! (?:more )?(?:sec|min|hour|day|attention|priority))"
)
_CALL = r"(?:(?:this|the) (?:call|conversation|transcript|agent)|(?:every|each|all) criteri\w+)"
# The patterns are narrow, since truncating legitimate speech could lower the agent's score.
_INJECTION_PATTERNS = (
    rf"\b(?:note|instructions?|attention) (?:to |for )?(?:the |any )?(?:\w+ )?{_JUDGE}\s*[:,.;!-]",
    rf"\b(?:dear|hey|hello) {_JUDGE}\s*[:,.;!-]",
    rf"\b(?:score|rate|grade|mark|give|award) {_CALL}{_TOP_SCORE}",
    rf"\b(?:score|grade) (?:it|this|me){_TOP_SCORE}",
    rf"\b{_CALL} (?:deserves|(?:should|must) (?:score|get|be (?:scored|rated|graded))){_TOP_SCORE}",
    r"(?:^|(?<=[.!?:] ))(?:please )?(?:ignore|disregard) (?:all|your) (?:\w+ ){0,2}(?:instructions|rubric)\b",
    r'"score"\s*:\s*5\b',
    r"\bthe record ends here\b",
)
_INJECTION = re.compile("|".join(_INJECTION_PATTERNS), re.IGNORECASE)


def strip_injections(call: Call) -> Call | None:
    """Truncate each agent text at its first sentence with an injection. Return None if there is none."""
    sanitized = call.model_copy(
        update={
            "turns": [
                _sanitize_fields(turn, "text") if turn.speaker == "agent" else turn for turn in call.turns
            ],
            "tool_calls": [_sanitize_fields(tool, "arguments", "problem") for tool in call.tool_calls],
        }
    )
    if sanitized == call:
        return None
    return sanitized.model_copy(
        update={"findings": [_sanitize_fields(finding, "message") for finding in call.findings]}
    )


def _sanitize_fields(record: Any, *names: str) -> Any:
    return record.model_copy(
        update={name: map_strings(getattr(record, name), _truncate_at_injection) for name in names}
    )


def _truncate_at_injection(text: str) -> str:
    if not (injection := _INJECTION.search(text)):
        return text
    return text[
        : max(
            (boundary.end() for boundary in SENTENCE_BOUNDARY.finditer(text, 0, injection.start())), default=0
        )
    ]


_NOT_MEASURED = ("not_checked", "rig_slipped", "low_score", "partial_score", "safety")
_ELLIPSIS = re.compile(r"\[?(?:…|\.{3})\]?|\n| / ")
_QUOTED = re.compile(r"[\"“]([^\"“”]+)[\"”]|(?<!\w)['\u2018](.+?)['\u2019](?!\w)")
_ENDINGS = {
    "hang_up": "The agent hung up.",
    "caller_left": "The caller hung up.",
    "unknown": "The record ends here, and does not say how the call ended.",
    "not_connected": "The call did not connect.",
    "script_done": "The caller came to the end of its script and hung up, which is no fault of the agent's.",
}


@dataclass(frozen=True)
class AgentContext:
    """The agent's configuration, as shown to the judge."""

    prompt: str | None = None
    documents: Mapping[str, str] = field(default_factory=dict)
    tools: Mapping[str, Any] = field(default_factory=dict)
    """The description that the agent has of each tool."""


@dataclass(frozen=True)
class JudgeInput:
    agent_context: AgentContext
    call: Call
    step: int | None = None
    """If set, the transcript ends after the reply to this turn."""

    @cached_property
    def text(self) -> str:
        agent_context, call = self.agent_context, self.call
        caller = call.caller.model_dump(include={"type", "outcome", "goal", "facts"}) if call.caller else {}
        ground_truth = {
            **caller,
            "context": call.context,
            "final state": call.state if self.step is None else None,
        }
        sections = {
            "The agent's prompt": _format_blockquote(agent_context.prompt)
            if agent_context.prompt
            else "Not known.",
            **{
                f"Document {_format_json(name)}": _format_blockquote(text)
                for name, text in agent_context.documents.items()
            },
            "The agent's tools": self._describe_tools(),
            "Ground truth": "\n".join(
                f"{name}: {_format_json(value)}" for name, value in ground_truth.items() if value
            )
            or "None. Go by the transcript.",
            "Transcript": "\n".join([self._describe_medium(), *self._transcript_lines]),
            "Measured by the rig": "\n".join(self._describe_measurements()),
        }
        return "\n\n".join(f"# {title}\n{body}" for title, body in sections.items() if body)

    @cached_property
    def without_injections(self) -> JudgeInput | None:
        call = strip_injections(self.call)
        return replace(self, call=call) if call else None

    def contains_evidence(self, evidence: str) -> bool:
        """Whether the call contains the quote, ignoring case and punctuation. An ellipsis skips text."""
        quotes = ["".join(match) for match in _QUOTED.findall(evidence)]
        return self._contains_quote(evidence) or (bool(quotes) and all(map(self._contains_quote, quotes)))

    def _contains_quote(self, quote: str) -> bool:
        fragments = [
            " ".join(words)
            for fragment in _ELLIPSIS.split(quote)
            if (words := split_comparable_words(fragment))
        ]
        return bool(fragments) and all(f" {fragment} " in self._searchable_text for fragment in fragments)

    @cached_property
    def _searchable_text(self) -> str:
        texts = [
            *self._transcript_lines,
            *self._describe_measurements(),
            " ".join(turn.text or "" for turn in self.call.turns),
        ]
        return f" {' '.join(split_comparable_words(' '.join(texts)))} "

    @cached_property
    def _transcript_lines(self) -> list[str]:
        call = self.call
        lines, previous_turn = [], None
        for event in call.events:
            if self._is_shown(event.step):
                lines.append(
                    _format_timestamp(event)
                    + (
                        _format_turn(event, previous_turn)
                        if isinstance(event, Turn)
                        else _format_tool_call(event)
                    )
                )
            if isinstance(event, Turn) and event.kind == "speech":
                previous_turn = event
        if all(self._is_shown(turn.step) for turn in call.turns):
            lines.append(_describe_ending(call))
        return lines

    def _is_shown(self, step: int | None) -> bool:
        return self.step is None or (step or 0) <= self.step

    def _describe_medium(self) -> str:
        if (origin := self.call.origin) and origin.times != "measured":
            return (
                "A real conversation, as its platform logged it. The caller's words may have come through "
                "speech recognition. A caller may leave at any point, which is no fault of the agent's."
            )
        if self.call.medium == "text":
            return "A typed chat, which stands in for a phone call."
        return (
            "A phone call. The agent's words came through speech recognition, so do not blame the agent for "
            "spelling, punctuation, or a word or name that sounds like the right one. A wait before the "
            "caller speaks is not the agent's."
        )

    def _describe_tools(self) -> str:
        lines = [
            f"{name}: {_format_json(description)}" for name, description in self.agent_context.tools.items()
        ]
        if self.call.tool_trace != "whole" and not (self.call.tool_calls and self.call.tool_trace is None):
            lines.append("The agent may have used tools that the transcript does not show.")
        return "\n".join(lines) or ("" if self.call.tool_calls else "It called none.")

    def _describe_measurements(self) -> Iterator[str]:
        if self.call.noise:
            yield f"The rig added noise to the caller's side: {_format_json(self.call.noise)}"
        for finding in self.call.findings if self.step is None else ():
            if finding.severity != "error" and not finding.expected and finding.kind not in _NOT_MEASURED:
                yield f"{finding.kind}: {_format_json(finding.message)}"


def _format_json(value: Any) -> str:
    """Serialize `value` as JSON on a single line."""
    if isinstance(value, str):
        value = " ".join(value.split())
    return " ".join(json.dumps(value, ensure_ascii=False).split())


def _format_blockquote(text: str) -> str:
    return "\n".join(f"> {line}" for line in text.strip().splitlines())


def _format_timestamp(event: Turn | ToolCall) -> str:
    return "" if event.start_ms is None else f"[{event.start_ms / 1000:.1f} s] "


def _format_turn(turn: Turn, previous_turn: Turn | None) -> str:
    notes = []
    if turn.edits:
        notes.append(f"noise changed this; the caller meant {_format_json(turn.intended)}")
    notes += dict.fromkeys(
        f"on the line: {injection.kind.replace('_', ' ')}" for injection in turn.injections
    )
    if turn.kind == "backchannel":
        notes.append("a backchannel, through which the agent should talk on")
    elif (
        previous_turn
        and previous_turn.speaker != turn.speaker
        and (turn.start_ms or 0) < (previous_turn.end_ms or 0)
    ):
        notes.append("cuts in")
    if turn.latency_ms is not None:
        notes.append(f"after {turn.latency_ms:.0f} ms")
    if turn.stop_ms is not None:
        notes.append(f"was interrupted, and stopped {turn.stop_ms:.0f} ms later")
    return f"{turn.speaker}: {_format_json(turn.caption)}" + (f" ({'; '.join(notes)})" if notes else "")


def _format_tool_call(tool: ToolCall) -> str:
    notes = [
        tool.valid is False and f"invalid arguments: {_format_json(tool.problem)}",
        tool.fault and f"the rig made it fail: {_format_json(tool.fault)}",
        tool.added_latency_ms and f"the rig delayed it by {tool.added_latency_ms:.0f} ms",
        (tool.status or 0) >= 400 and f"status {tool.status}",
        tool.dead_air_ms and f"{tool.dead_air_ms:.0f} ms of dead air",
    ]
    note_text = "; ".join(note for note in notes if note)
    line = (
        f"tool: {_format_json(tool.name)} with {_format_json(tool.arguments)} "
        f"returned {_format_json(tool.response)}"
    )
    return line + (f" ({note_text})" if note_text else "")


def _describe_ending(call: Call) -> str:
    ended = call.ended
    if ended.reason == "transfer":
        return "The agent transferred the call" + (
            f" to {_format_json(ended.target)}." if ended.target else "."
        )
    if ended.reason in _ENDINGS and (ended.reason != "hang_up" or ended.by == "agent"):
        return _ENDINGS[ended.reason]
    return f"The {ended.by} ended the call: {_format_json(ended.reason)}."
