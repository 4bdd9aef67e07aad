"""The input and output types of checks and detectors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rig.judge.scoring import Criterion
from rig.record import Call, ToolCall, Turn
from rig.record.call import ExpectationOutcome, PhraseReview
from rig.record.turn import MIN_CONTINUED_SPEECH_MS, group_turns_by_step, join_transcripts
from rig.suite.scenario import Scenario


@dataclass(frozen=True)
class CheckResult:
    outcome: ExpectationOutcome
    reason: str
    turn: Turn | None = None
    """The agent turn that is the evidence."""
    heard: str | None = None
    at_ms: int | None = None
    is_lag_affected: bool = False
    """The outcome is `not_checked` because of the rig's scheduling lag."""
    error: str | None = None
    """The kind of the rig error that prevented the check, such as `judge_error`."""
    clip: str | None = None
    review: PhraseReview | None = None
    is_final: bool = False
    """No continuation of the call could change the outcome."""


@dataclass(frozen=True)
class CheckScope:
    """A complete call or, if `step` is set, the reply to that scripted turn."""

    call: Call
    scenario: Scenario
    step: int | None = None

    @cached_property
    def prompt(self) -> Turn | None:
        return next((turn for turn in self.call.caller_turns if turn.step == self.step), None)

    @cached_property
    def turns(self) -> list[Turn]:
        """The agent turns in scope."""
        turns = self.call.agent_turns
        if self.step is None:
            return turns
        if not self.prompt:
            return []
        if self.prompt.kind == "backchannel":
            before = self.call.turns[: self.call.turns.index(self.prompt)]
            return [turn for turn in before if turn.speaker == "agent"][-1:]
        step_turns = [turn for turn in turns if turn.step == self.step]
        if step_turns or self.call.medium == "text" or self.prompt.collision_ms is not None:
            return step_turns
        start_ms, end_ms = self.prompt.span
        return [
            turn
            for turn in turns
            if turn.span[0] < start_ms and turn.span[1] > end_ms + MIN_CONTINUED_SPEECH_MS
        ]

    @cached_property
    def tool_calls(self) -> list[ToolCall]:
        return [tool for tool in self.call.tool_calls if self.step in (None, tool.step)]

    @cached_property
    def replies(self) -> list[tuple[Turn, str]]:
        """The first turn and the combined transcript of each reply."""
        return [(turns[0], join_transcripts(turns)) for turns in group_turns_by_step(self.turns)]

    @cached_property
    def unreliable_turns(self) -> list[Turn]:
        return [turn for turn in self.call.unreliable_replies if turn in self.turns]

    @property
    def lacks_transcript(self) -> bool:
        """Whether any speech in scope has no transcript, or an unreliable one."""
        return bool(self.unreliable_turns) or any(turn.text is None for turn in self.turns)

    def report_missing_transcript(self) -> CheckResult:
        for turn in self.unreliable_turns[:1]:
            return CheckResult("not_checked", "the transcript of the reply is unreliable", turn, turn.caption)
        return CheckResult("not_checked", "there is no transcript of what the agent said")


class Detection(NamedTuple):
    """One occurrence of a fault. The detector's entry in `BUILT_IN` supplies the kind and the severity."""

    message: str
    at_ms: int | None = None
    step: int | None = None
    heard: str | None = None
    usual_cause: str | None = None
    """Overrides the usual cause of the kind."""


@dataclass(frozen=True)
class Check:
    criterion: Criterion
    run: Callable[[CheckScope, Any], CheckResult]
    needs_audio: bool = False
    requires_action: bool = False
    """The check requires an agent action, so it also fails on a call that never prompted the action."""
    validate: Callable[[Any], None] | None = None
    """Raises BadInput for a value that could never be checked."""
