"""The runner's side of a dynamic caller.

A `CallerPolicy` chooses the next action from text alone. `CallerController` enforces the call's limits and
synthesizes the action.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from rig.audio.codecs import FRAME_MS
from rig.caller.call_handle import (
    BargeIn,
    CallerRequest,
    EarlyActionRequest,
    PreparedTurn,
    RemainderRequest,
    ResponseRequest,
    count_caller_turns,
)
from rig.caller.synthesis import TurnSynthesizer, Utterance
from rig.clock import now_ms
from rig.errors import BadInput, RigError
from rig.record import Turn
from rig.record.call import GeneratedTurn
from rig.suite.callers import Answer
from rig.suite.scenario import Scenario, build_step
from rig.text.matching import contains_phrase
from rig.text.tokenizer import split_sentences
from rig.text.variants import is_loop


class CallerError(Exception):
    """The rig could not produce the next turn. This is never the agent's fault."""


@dataclass(frozen=True)
class CallerAction:
    turn: GeneratedTurn | None = None
    end_reason: str | None = None
    """The reason for hanging up after this turn and its reply, if any."""
    requires_agent_speech: bool = False
    """The action is dropped unless the agent is speaking when it is due."""


class CallerPolicy(ABC):
    has_limits = True
    """Whether a loop, `max_turns` and `max_call_ms` end the call."""

    async def choose_early_action(self, caller_turns: list[Turn]) -> CallerAction | BargeIn | None:
        """Return an action that does not wait for the end of the agent's current reply, if any."""
        return None

    @abstractmethod
    async def choose_response(self, request: ResponseRequest) -> CallerAction:
        """Raises CallerError. Called speculatively: the result is discarded if the agent says more."""


def create_final_action(say: str | None = None, dtmf: str | None = None) -> CallerAction:
    """Return a final turn, to which the agent's reply is optional."""
    return CallerAction(
        GeneratedTurn(say=say, dtmf=dtmf, reply="optional") if say or dtmf else None, end_reason="caller_done"
    )


class RuleBasedPolicy(CallerPolicy):
    """Selects from the scenario's `answers` by phrase matching, with no language model."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario

    async def choose_response(self, request: ResponseRequest) -> CallerAction:
        turns = request.turns
        if not (answers := self._match_answers(_get_latest_agent_text(turns))):
            if not any(turn.speaker == "caller" for turn in turns):
                raise CallerError(
                    "none of the `answers` opens the call. Add `turns`, or an answer with no `when`"
                )
            return CallerAction(end_reason="no_answer")
        generated_turns = [turn for turn in turns if turn.speaker == "caller"][len(self._scenario.turns) :]
        answer = _select_next_answer(answers, [turn.intended or turn.text for turn in generated_turns])
        if answer.hang_up:
            return create_final_action(answer.say, answer.dtmf)
        return CallerAction(GeneratedTurn(say=answer.say, dtmf=answer.dtmf))

    def _match_answers(self, agent_text: str) -> list[Answer]:
        """Match the last sentence first, because an agent reads details back before it asks a question."""
        answers, language = self._scenario.answers, self._scenario.language
        for text in (*reversed(split_sentences(agent_text)), agent_text):
            for answer in answers:
                if any(contains_phrase(text, phrase, language) for phrase in answer.when):
                    return [candidate for candidate in answers if candidate.when == answer.when]
        return [answer for answer in answers if not answer.when]


def _select_next_answer(answers: list[Answer], previous_texts: list[str | None]) -> Answer:
    """Answers with the same `when` are given in order, and the last one then repeats."""
    index = 0
    for text in previous_texts:
        index += index < len(answers) - 1 and text == (answers[index].say or answers[index].dtmf)
    return answers[index]


def _get_latest_agent_text(turns: list[Turn]) -> str:
    """Return all agent speech since the caller last spoke: an idle prompt does not cancel a question."""
    texts: list[str] = []
    for turn in reversed(turns):
        if turn.speaker == "agent":
            texts.insert(0, turn.text or "")
        elif turn.kind in ("speech", "dtmf"):
            break
    return " ".join(texts)


Executor = Callable[..., Awaitable[Any]]
"""Runs a function with its arguments outside the event loop."""

_SYNTHESIS_SAFETY_FACTOR = 2
"""Multiplies the synthesis time of a turn's remainder, as estimated from its first clause."""


class CallerController:
    def __init__(self, policy: CallerPolicy, synthesizer: TurnSynthesizer, executor: Executor) -> None:
        self._policy, self._synthesizer, self._executor = policy, synthesizer, executor

    async def handle_request(self, request: CallerRequest) -> PreparedTurn | BargeIn | Utterance | None:
        if isinstance(request, RemainderRequest):
            remainder: Utterance = await self._executor(self._synthesizer.synthesize_clause, request.text)
            return remainder
        return await (
            self.prepare_early_action(request)
            if isinstance(request, EarlyActionRequest)
            else self.prepare_response(request)
        )

    async def prepare_early_action(self, request: EarlyActionRequest) -> PreparedTurn | BargeIn | None:
        action = await self._policy.choose_early_action(request.turns)
        return (
            await self._synthesize_action(action, request.turns, is_incremental=False)
            if isinstance(action, CallerAction)
            else action
        )

    async def prepare_response(self, request: ResponseRequest) -> PreparedTurn:
        if self._policy.has_limits and (reason := find_stop_reason(self._synthesizer.scenario, request)):
            return PreparedTurn(end_reason=reason)
        try:
            action = await self._policy.choose_response(request)
        except CallerError as failure:
            return PreparedTurn(error_message=str(failure))
        return await self._synthesize_action(action, request.turns, is_incremental=True)

    async def _synthesize_action(
        self, action: CallerAction, turns: list[Turn], *, is_incremental: bool
    ) -> PreparedTurn:
        if not action.turn:
            return PreparedTurn(end_reason=action.end_reason)
        synthesizer, start_ms = self._synthesizer, now_ms()
        step = build_step(synthesizer.scenario, action.turn)
        turn_index = count_caller_turns(turns) + sum(
            scripted_step.kind == "silence" for scripted_step in synthesizer.scenario.turns
        )
        try:
            if not is_incremental:
                utterance = await self._executor(synthesizer.synthesize_in_clauses, step, turn_index)
                return PreparedTurn(
                    action.turn,
                    utterance,
                    action.end_reason,
                    requires_agent_speech=action.requires_agent_speech,
                )
            first_clause, remaining_text = await self._executor(
                synthesizer.synthesize_first_clause, step, turn_index
            )
        except (BadInput, RigError) as error:
            return PreparedTurn(error_message=f"the caller's turn could not be spoken: {error}")
        if not remaining_text:
            return PreparedTurn(action.turn, first_clause, action.end_reason)
        estimated_ms = (
            (now_ms() - start_ms) * len(remaining_text) / (len(first_clause.text) - len(remaining_text))
        )
        head_start_ms = _SYNTHESIS_SAFETY_FACTOR * estimated_ms - len(first_clause.frames) * FRAME_MS
        return PreparedTurn(
            action.turn,
            first_clause,
            action.end_reason,
            remainder=RemainderRequest(remaining_text),
            head_start_ms=head_start_ms,
        )


def find_stop_reason(scenario: Scenario, request: ResponseRequest) -> str | None:
    spoken = [turn for turn in request.turns if turn.speaker == "caller" and turn.kind in ("speech", "dtmf")]
    checks_loops = scenario.severities.get("loop") != "off" and not request.is_barge_in
    if checks_loops and _has_looped(request.turns, spoken, scenario.limits.loop_likeness):
        return "loop"
    if len(spoken) >= scenario.max_turns:
        return "max_turns"
    return "max_call_ms" if request.elapsed_ms >= scenario.max_call_ms else None


def _has_looped(turns: list[Turn], spoken: list[Turn], min_similarity: float) -> bool:
    """Agent speech during a silence that the rig caused does not count as a reply."""

    def get_reply_text(step: int | None) -> str:
        return " ".join(turn.text or "" for turn in turns if turn.speaker == "agent" and turn.step == step)

    if len(spoken) < 2:
        return False
    before, last = spoken[-2:]
    return is_loop(
        get_reply_text(before.step),
        last.intended or last.text or "",
        get_reply_text(last.step),
        min_similarity,
    )
