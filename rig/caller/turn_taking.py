"""Turn taking for every kind of caller."""

from rig.audio.codecs import FRAME_MS
from rig.audio.tones import DTMF_PERIOD_MS
from rig.caller.call_handle import CallerCoroutine, CallHandle
from rig.caller.reply_tracker import EndlessReplyError, ReplyTracker
from rig.caller.synthesis import Utterance
from rig.record import Finding, Turn
from rig.record.call import WAIT_FOR_TIMEOUT
from rig.record.turn import REACTION_MS, Injection
from rig.suite.scenario import Scenario, Step, TurnSettings

_INITIAL_SILENCE_MS = 300
"""The minimum delay before the first turn: an agent's VAD needs some initial silence."""
_MAX_UNANSWERED_TURNS = 2


class _AgentSilentError(Exception):
    """The agent left `_MAX_UNANSWERED_TURNS` consecutive turns unanswered."""


class _PhraseTimeoutError(Exception):
    """The agent did not say a turn's `wait_for` phrase."""


class Conversation:
    waits_for_replies = True
    """Whether turns are timed by the agent's speech, so that an unplanned overlap is a collision."""

    def __init__(self, call: CallHandle, scenario: Scenario, greeting_wait_ms: int) -> None:
        self.call, self.scenario = call, scenario
        self.reply = self.create_reply_tracker(scenario, 0, max(greeting_wait_ms, _INITIAL_SILENCE_MS))
        self.reply.expects_notice = True
        self._waits_through_pauses = True
        self._has_collided = False
        self.turns_taken = self._unanswered_count = 0
        self._expects_reply = False

    def run_turns(self, utterances: list[Utterance]) -> CallerCoroutine[str]:
        """Run the conversation, and return the caller's reason for hanging up."""
        call, scenario = self.call, self.scenario
        call.set_echo(scenario.noise.echo_db, scenario.noise.echo_delay_ms)
        try:
            for index, (step, utterance) in enumerate(zip(scenario.turns, utterances, strict=True)):
                yield from self.play_step(index, step, utterance)
            return (yield from self.finish_conversation())
        except _AgentSilentError:
            return "agent_silent"
        except _PhraseTimeoutError:
            return WAIT_FOR_TIMEOUT
        except EndlessReplyError:
            limit_s = self.reply.settings.max_reply_ms / 1000
            message = f"the agent spoke for {limit_s:g} s without giving way"
            call.report_finding(
                Finding(kind="endless_reply", severity="fail", at_ms=call.now_ms, message=message)
            )
            return "endless_reply"

    def play_step(self, index: int, step: Step, utterance: Utterance) -> CallerCoroutine[None]:
        self.reply.expects_menu_response = step.kind == "dtmf"
        if step.wait_for:
            if not (yield from self.reply.await_phrase(step)):
                raise _PhraseTimeoutError
            self._unanswered_count = 0
            yield from self.await_turn_start(step, utterance)
        elif step.beep and index == 0 and step.overlap_after_ms is None:
            yield from self.wait_until(
                _INITIAL_SILENCE_MS + step.wait_ms
            )  # voicemail does not wait for a greeting
        else:
            yield from self.await_reply(or_tool=step.interrupt_tool_after_ms is not None)
            yield from self.await_turn_start(step, utterance)
        yield from self.take_turn(step, utterance)

    def finish_conversation(self) -> CallerCoroutine[str]:
        yield from self.await_final_reply()
        return "script_done"

    def await_final_reply(self) -> CallerCoroutine[None]:
        if self._has_collided:
            yield from self.reply.skip_resumed_speech()
        yield from self.reply.await_start()
        yield from self.reply.await_end()
        if self.scenario.expects_hang_up_or_transfer:
            yield from self.wait_until(self.call.now_ms + self.reply.settings.reply_timeout_ms)

    def create_reply_tracker(
        self, settings: TurnSettings, since_ms: float, timeout_ms: float
    ) -> ReplyTracker:
        return ReplyTracker(self.call, settings, self.scenario.language, since_ms, timeout_ms)

    def await_reply(self, *, or_tool: bool = False) -> CallerCoroutine[None]:
        if self._has_collided:
            yield from self.reply.skip_resumed_speech()
        begun = yield from (self.reply.await_tool_call() if or_tool else self.reply.await_start())
        self._unanswered_count = self._unanswered_count + 1 if self._expects_reply and not begun else 0
        if self._unanswered_count >= _MAX_UNANSWERED_TURNS:
            raise _AgentSilentError

    def await_turn_start(self, step: Step, utterance: Utterance) -> CallerCoroutine[None]:
        call, reply = self.call, self.reply
        if step.overlap_after_ms is not None:
            start_ms = reply.since_ms if reply.start_ms is None else reply.start_ms
            if step.interrupt_tool_after_ms is not None:
                start_ms = max(call.tool_began_ms, reply.since_ms)
            yield from self.wait_until(
                start_ms + step.overlap_after_ms - utterance.spans[0].start_ms - FRAME_MS / 2
            )
            return
        yield from reply.await_end()
        if step.wait_ms:
            last_speech_ms = call.agent.last_speech_ms
            yield from self.wait_until(call.now_ms + step.wait_ms)
            if call.agent.last_speech_ms != last_speech_ms:
                yield from reply.await_end()

    def take_turn(self, step: Step, utterance: Utterance) -> CallerCoroutine[None]:
        start_ms = self.call.now_ms
        turn = self.begin_turn(step, utterance, start_ms)
        for position, digit in enumerate(utterance.keys):
            yield from self.wait_until(start_ms + position * DTMF_PERIOD_MS)
            self.call.send_dtmf(digit)
        yield from self.end_turn(step, turn, start_ms + len(utterance.frames) * FRAME_MS)

    def begin_turn(self, step: Step, utterance: Utterance, start_ms: int) -> Turn:
        spans = _offset_spans(utterance, start_ms)
        turn = Turn(
            speaker="caller",
            kind=step.kind,
            text=utterance.text,
            intended=step.intended_text,
            edits=utterance.edits,
            injections=_offset_injections(utterance, start_ms),
            start_ms=spans[0][0],
            end_ms=spans[-1][1],
            step=self.turns_taken,
            spans=[] if step.kind == "silence" else spans,
        )
        is_unplanned = step.kind == "speech" and step.overlap_after_ms is None and not step.beep
        if self.waits_for_replies and is_unplanned:
            turn.resumption_deadline_ms = round(
                max(turn.span[0] + REACTION_MS, self.reply.resumption_deadline_ms)
            )
        self.turns_taken += 1
        self.call.set_echo(step.noise.echo_db, step.noise.echo_delay_ms)
        self.call.begin_turn(turn, utterance)
        return turn

    def extend_turn(self, turn: Turn, utterance: Utterance, from_ms: int) -> None:
        self.call.enqueue_utterance(utterance)
        turn.spans += _offset_spans(utterance, from_ms)
        turn.injections += _offset_injections(utterance, from_ms)
        turn.end_ms = turn.spans[-1][1]

    def end_turn(self, step: Step, turn: Turn, last_frame_ms: int) -> CallerCoroutine[None]:
        start_ms, end_ms = turn.span
        yield from self.wait_until(max(end_ms, last_frame_ms))
        self._has_collided = any(
            end > start_ms and turn.is_resumption(start) for start, end in self.call.agent.spans[-3:]
        )
        self._expects_reply = step.expects_reply and not self._has_collided
        if step.kind == "backchannel":
            return
        previous = self.reply
        if step.kind == "silence":
            self.reply = self.create_reply_tracker(step, start_ms, 0)
        else:
            timeout_ms = step.required_reply_timeout_ms if step.expects_reply else step.reply_timeout_ms
            self.reply = self.create_reply_tracker(step, end_ms, timeout_ms)
        self._waits_through_pauses &= not previous.has_idle_prompt
        self.reply.waits_through_pauses = self._waits_through_pauses
        self.reply.expects_notice = previous.expects_notice and step.kind != "speech"

    def wait_until(self, at_ms: float) -> CallerCoroutine[None]:
        while self.call.now_ms < at_ms:
            yield at_ms


def _offset_spans(utterance: Utterance, from_ms: int) -> list[tuple[int, int]]:
    return [(from_ms + start, from_ms + end) for start, end in utterance.spans]


def _offset_injections(utterance: Utterance, from_ms: int) -> list[Injection]:
    return [
        Injection(kind=kind, start_ms=from_ms + start, end_ms=from_ms + end)
        for kind, start, end in utterance.injections
    ]
