"""The call worker's side of a dynamic caller, whose turns the runner generates during the call.

The agent's reply is transcribed incrementally, and the response is requested during the silence that ends
the reply. Any further wait is recorded in `caller.thinking`. Agent speech during such a wait is recorded as
the reply to a caller silence.
"""

from dataclasses import dataclass, replace
from math import inf

from rig.audio.clip import Span
from rig.audio.codecs import FRAME_MS
from rig.caller.call_handle import (
    CALLER_ERROR,
    BargeIn,
    CallerCoroutine,
    CallHandle,
    EarlyActionRequest,
    PreparedTurn,
    ResponseFuture,
    ResponseRequest,
    TranscriptFuture,
)
from rig.caller.reply_tracker import ReplyTracker
from rig.caller.synthesis import Utterance
from rig.caller.turn_taking import Conversation
from rig.record import Finding, Turn
from rig.record.call import Caller, GeneratedTurn
from rig.record.turn import NOTICE_PAUSE_MS
from rig.speech.live_transcript import LiveTranscript
from rig.suite.scenario import Scenario, Step, TurnSettings, build_step

_PAUSE_MS = 190
_FINAL_SEGMENT_MS = 2500
"""The transcript of a segment this long is final. A shorter one is transcribed again with later speech."""
_MAX_SEGMENT_MS = 12_000


@dataclass(frozen=True)
class CombinedTranscript:
    segments: list[TranscriptFuture]

    def done(self) -> bool:
        return all(segment.done() for segment in self.segments)

    def result(self) -> LiveTranscript | None:
        """The text is None if there was speech but none of it was recognized."""
        results = [result for segment in self.segments if (result := segment.result())]
        if not results:
            return None if self.segments else LiveTranscript("")
        return replace(results[-1], text=" ".join(result.text for result in results if result.text) or None)


class IncrementalTranscriber:
    """Transcribes the agent's reply while it plays, so that little work remains when it ends."""

    def __init__(self, call: CallHandle) -> None:
        self._call = call
        self._final: list[TranscriptFuture] = []
        self._provisional: list[TranscriptFuture] = []
        self._from_ms = 0.0
        """The start of the speech whose transcript is not yet final."""
        self._requested_until_ms = -inf
        self.is_opening = True

    def request_if_due(self) -> None:
        """Request a transcript if the agent has paused, or the pending speech is too long."""
        agent = self._call.agent
        if agent.last_speech_ms <= self._requested_until_ms or not all(
            transcript.done() for transcript in self._provisional
        ):
            return
        has_paused = agent.processed_ms - agent.last_speech_ms >= _PAUSE_MS and not agent.is_undecided
        if has_paused or self._measure_pending_ms() >= _MAX_SEGMENT_MS:
            self._request_transcript(may_finalize=True)

    def get_transcript(self, until_ms: float = inf) -> CombinedTranscript:
        """Return the transcript of the reply so far, excluding speech that began after `until_ms`."""
        if any(start_ms < until_ms for start_ms, _ in self._get_spans_since(self._requested_until_ms)):
            self._request_transcript(may_finalize=False)
        return CombinedTranscript([*self._final, *self._provisional])

    def reset(self, from_ms: float) -> None:
        self._final, self._provisional = [], []
        self._from_ms = self._requested_until_ms = from_ms

    def skip_interrupted_speech(self) -> None:
        """Exclude what an interrupted agent says before it stops from its next reply."""
        if (spans := self._get_spans_since(self._from_ms)) and spans[0][0] == self._from_ms:
            self.reset(spans[0][1])

    def _request_transcript(self, *, may_finalize: bool) -> None:
        agent = self._call.agent
        new_spans = self._get_spans_since(self._requested_until_ms)
        if (
            self.is_opening
            and self._provisional
            and new_spans[0][0] - self._requested_until_ms >= NOTICE_PAUSE_MS
        ):
            # The parts of an opening can differ in language, so each is transcribed separately.
            self._final, self._from_ms = self._final + self._provisional, new_spans[0][0]
        self._requested_until_ms = agent.last_speech_ms
        self._provisional = [
            self._call.request_transcript(self._get_spans_since(self._from_ms), is_opening=self.is_opening)
        ]
        if may_finalize and self._measure_pending_ms() >= _FINAL_SEGMENT_MS:
            self._final, self._provisional, self._from_ms = (
                self._final + self._provisional,
                [],
                agent.processed_ms,
            )

    def _get_spans_since(self, from_ms: float) -> list[tuple[float, float]]:
        spans = []
        for start_ms, end_ms in reversed(self._call.agent.spans):
            if end_ms <= from_ms:
                break
            spans.append((max(start_ms, from_ms), end_ms))
        return spans[::-1]

    def _measure_pending_ms(self) -> float:
        return sum(end_ms - start_ms for start_ms, end_ms in self._get_spans_since(self._from_ms))


@dataclass
class TranscribedReply(ReplyTracker):
    """A reply whose transcript comes from an `IncrementalTranscriber`."""

    transcriber: IncrementalTranscriber

    def request_transcript(self, spans: list[tuple[float, float]]) -> TranscriptFuture:
        return self.transcriber.get_transcript()


@dataclass(frozen=True)
class DialogHistory:
    """The turns of a call in progress. An agent turn's transcript may still be pending."""

    entries: tuple[tuple[Turn, CombinedTranscript | None], ...] = ()
    replying_to: int | None = None

    @property
    def caller_turns(self) -> list[Turn]:
        return [turn for turn, _ in self.entries if turn.speaker == "caller"]

    def with_turn(self, turn: Turn) -> DialogHistory:
        replying_to = self.replying_to if turn.kind == "backchannel" else turn.step
        return DialogHistory((*self.entries, (turn, None)), replying_to)

    def with_reply(self, transcript: CombinedTranscript) -> DialogHistory:
        reply = Turn(speaker="agent", step=self.replying_to), transcript
        return DialogHistory((*self.entries, reply), self.replying_to) if transcript.segments else self

    def done(self) -> bool:
        return all(transcript.done() for _, transcript in reversed(self.entries) if transcript)

    def resolve_turns(self) -> list[Turn]:
        for turn, transcript in self.entries:
            if transcript and turn.text is None and (result := transcript.result()):
                turn.text = result.text
        return [turn for turn, _ in self.entries]


class PendingResponse:
    """A response in three stages: the agent's transcript, the first clause, then the remaining audio."""

    def __init__(self, call: CallHandle, transcript: DialogHistory, request: ResponseRequest) -> None:
        """`request` is sent once every transcript in `transcript` is complete."""
        self.transcribed_until_ms = call.agent.last_speech_ms
        self.remainder: ResponseFuture[Utterance] | None = None
        self._call, self._transcript, self._request = call, transcript, request
        self._prepared_turn: ResponseFuture[PreparedTurn] | None = None
        self._remainder_requested_ms = 0

    def poll_turn(self) -> PreparedTurn | None:
        """Advance the stages. Returns None until the caller can start speaking."""
        if not self._prepared_turn and self._transcript.done():
            self._prepared_turn = self._call.send_request(
                replace(self._request, turns=self._transcript.resolve_turns())
            )
        if not (self._prepared_turn and self._prepared_turn.done()):
            return None
        prepared = self._prepared_turn.result()
        if prepared.remainder and not self.remainder:
            self.remainder, self._remainder_requested_ms = (
                self._call.send_request(prepared.remainder),
                self._call.now_ms,
            )
        is_too_soon = self._call.now_ms < self._remainder_requested_ms + prepared.head_start_ms
        return None if self.remainder and is_too_soon and not self.remainder.done() else prepared

    def cancel(self) -> None:
        for pending in filter(None, (self._prepared_turn, self.remainder)):
            pending.cancel()


_PREFETCH_AFTER_MS = 500
_STILL_SPEAKING_MS = 100
_MAX_VAD_WAIT_MS = 500
_MAX_REMAINDER_DELAY_MS = 140
"""The maximum lateness of a turn's remainder. After a longer gap the agent may fairly end the turn."""


class DynamicConversation(Conversation):
    def __init__(
        self,
        call: CallHandle,
        scenario: Scenario,
        greeting_wait_ms: int,
        caller: Caller,
        *,
        is_interactive: bool,
    ) -> None:
        self._transcriber, self._caller, self._is_interactive = (
            IncrementalTranscriber(call),
            caller,
            is_interactive,
        )
        self._transcript = DialogHistory()
        self._pending_response: PendingResponse | None = None
        self._is_caller_speaking = False
        super().__init__(call, scenario, greeting_wait_ms)

    def run_turns(self, utterances: list[Utterance]) -> CallerCoroutine[str]:
        conversation = super().run_turns(utterances)
        try:
            while True:
                wake_ms = next(conversation)
                if not self._is_caller_speaking:
                    self._transcriber.request_if_due()
                yield wake_ms
        except StopIteration as finished:
            return str(finished.value)
        finally:
            self._cancel_response()

    def create_reply_tracker(
        self, settings: TurnSettings, since_ms: float, timeout_ms: float
    ) -> ReplyTracker:
        return TranscribedReply(
            self.call, settings, self.scenario.language, since_ms, timeout_ms, self._transcriber
        )

    def finish_conversation(self) -> CallerCoroutine[str]:
        while True:
            prepared = yield from self._await_next_turn()
            remainder, self._pending_response = (
                self._pending_response.remainder if self._pending_response else None,
                None,
            )
            error_message = prepared.error_message
            if prepared.turn and prepared.utterance:
                error_message = yield from self._speak_turn(prepared.turn, prepared.utterance, remainder)
            if error_message:
                at_ms = self.call.now_ms
                self.call.report_finding(
                    Finding(kind=CALLER_ERROR, severity="error", at_ms=at_ms, message=error_message)
                )
                return CALLER_ERROR
            if prepared.end_reason:
                yield from self.await_final_reply()
                return prepared.end_reason

    def begin_turn(self, step: Step, utterance: Utterance, start_ms: int) -> Turn:
        if step.kind != "backchannel":
            self._transcript = self._transcript.with_reply(
                self._transcriber.get_transcript(until_ms=start_ms)
            )
            self._transcriber.reset(start_ms)
        self._transcriber.is_opening &= step.kind != "speech"
        self._is_caller_speaking = step.kind in ("speech", "dtmf")
        turn = super().begin_turn(step, utterance, start_ms)
        self._transcript = self._transcript.with_turn(turn)
        return turn

    def end_turn(self, step: Step, turn: Turn, last_frame_ms: int) -> CallerCoroutine[None]:
        yield from super().end_turn(step, turn, last_frame_ms)
        if self._is_caller_speaking and not self._is_agent_speaking():
            self._transcriber.skip_interrupted_speech()
        self._is_caller_speaking = False

    def _await_next_turn(self) -> CallerCoroutine[PreparedTurn]:
        """Return the next turn, at the time when it is due."""
        self.reply.menu_phrases = tuple(phrase for answer in self.scenario.answers for phrase in answer.when)
        pending = self.call.send_request(EarlyActionRequest(self._transcript.caller_turns))
        while not pending.done():
            yield self.call.now_ms + 1
        early_action = pending.result()
        if isinstance(early_action, PreparedTurn) and not early_action.turn:
            return early_action
        yield from self.await_reply()
        if self.reply.expects_notice and not self._is_interactive:  # a persona does not interrupt the opening
            return (yield from self._await_response())
        if isinstance(early_action, PreparedTurn) and early_action.turn and early_action.utterance:
            step = build_step(self.scenario, early_action.turn)
            if early_action.requires_agent_speech and not (
                yield from self._await_agent_speech(step.overlap_after_ms or 0)
            ):
                return (yield from self._await_response())
            yield from self.await_turn_start(step, early_action.utterance)
            return early_action
        if isinstance(early_action, BargeIn) and (
            prepared := (yield from self._prepare_barge_in(early_action))
        ):
            return prepared
        return (yield from self._await_response())

    def _await_agent_speech(self, duration_ms: int) -> CallerCoroutine[bool]:
        if (start_ms := self.reply.start_ms) is None:
            return False
        while self.call.now_ms < start_ms + duration_ms and self._is_agent_speaking(_PREFETCH_AFTER_MS):
            yield start_ms + duration_ms
        return self._is_agent_speaking()

    def _prepare_barge_in(self, plan: BargeIn) -> CallerCoroutine[PreparedTurn | None]:
        """Returns None if the agent stops before the caller is ready; the full reply is then answered."""
        call, start_ms = self.call, self.reply.start_ms
        if start_ms is None or not (yield from self._await_agent_speech(plan.after_ms)):
            return None
        self._pending_response = self._start_response(is_barge_in=True)
        limit_ms = start_ms + self.reply.settings.max_reply_ms
        while self._is_agent_speaking(_PREFETCH_AFTER_MS) and call.now_ms < limit_ms:
            if (prepared := self._pending_response.poll_turn()) and self._is_agent_speaking():
                if prepared.end_reason or not (prepared.turn and prepared.utterance):
                    break
                after_ms = round(call.now_ms + prepared.utterance.spans[0].start_ms - start_ms)
                return replace(
                    prepared, turn=prepared.turn.model_copy(update={"interrupt_after_ms": after_ms})
                )
            yield None
        self._cancel_response()
        return None

    def _await_response(self) -> CallerCoroutine[PreparedTurn]:
        call, agent = self.call, self.call.agent
        silence_count = 0
        while True:
            for wake_ms in self.reply.await_end():
                # Restart the response if the agent says more, but only once: idle prompts may never end.
                if not self._is_interactive and silence_count <= 1:
                    self._prefetch_response()
                yield wake_ms
            due_ms, ended_ms, ready_ms = call.now_ms, agent.last_speech_ms, None
            self._pending_response = self._pending_response or self._start_response()
            self._caller.thinking.append((due_ms, due_ms))
            while agent.last_speech_ms == ended_ms:
                self._caller.thinking[-1] = due_ms, call.now_ms
                if prepared := self._pending_response.poll_turn():
                    ready_ms = ready_ms or call.now_ms
                    if not agent.is_undecided or call.now_ms > ready_ms + _MAX_VAD_WAIT_MS:
                        return prepared
                yield call.now_ms + 1
            silence_count += 1
            yield from self._record_silence_turn(due_ms)

    def _prefetch_response(self) -> None:
        if (
            self._pending_response
            and self._pending_response.transcribed_until_ms != self.call.agent.last_speech_ms
        ):
            self._cancel_response()
        if not self._is_agent_speaking(min(_PREFETCH_AFTER_MS, self.reply.settings.end_of_turn_ms / 2)):
            self._pending_response = self._pending_response or self._start_response()
            prepared = self._pending_response.poll_turn()
            self.reply.expects_menu_response = bool(prepared and prepared.turn and prepared.turn.dtmf)

    def _start_response(self, *, is_barge_in: bool = False) -> PendingResponse:
        elapsed_ms = self.call.now_ms - self._caller.generation_ms
        capture = self.call.snapshot_capture() if self._is_interactive else None
        transcript = self._transcript.with_reply(self._transcriber.get_transcript())
        return PendingResponse(self.call, transcript, ResponseRequest([], elapsed_ms, is_barge_in, capture))

    def _cancel_response(self) -> None:
        if self._pending_response:
            self._pending_response.cancel()
        self._pending_response = None

    def _record_silence_turn(self, from_ms: int) -> CallerCoroutine[None]:
        start_ms = min(from_ms, max(int(self.call.agent.spans[-1][0]), from_ms - _MAX_VAD_WAIT_MS))
        silence_ms = self.call.now_ms - start_ms
        self._caller.turns.append(generated_turn := GeneratedTurn(silence_ms=silence_ms))
        step = build_step(self.scenario, generated_turn)
        turn = self.begin_turn(step, Utterance([], [Span(0, silence_ms)], ""), start_ms)
        yield from self.end_turn(step, turn, 0)

    def _speak_turn(
        self,
        generated_turn: GeneratedTurn,
        first_clause: Utterance,
        remainder: ResponseFuture[Utterance] | None,
    ) -> CallerCoroutine[str | None]:
        """Return an error message, or None on success."""
        step = build_step(self.scenario, generated_turn)
        self._caller.turns.append(generated_turn)
        if not remainder:
            yield from self.take_turn(step, first_clause)
            return None
        turn = self.begin_turn(step, first_clause, self.call.now_ms)
        due_ms = self.call.now_ms + len(first_clause.frames) * FRAME_MS
        while not remainder.done():
            if self.call.now_ms >= due_ms + _MAX_REMAINDER_DELAY_MS:
                return "the caller's speech was not synthesized in time, and broke off. Lower the concurrency"
            yield self.call.now_ms + 1
        remaining_audio, from_ms = remainder.result(), max(due_ms, self.call.now_ms)
        self.extend_turn(turn, remaining_audio, from_ms)
        yield from self.end_turn(step, turn, from_ms + len(remaining_audio.frames) * FRAME_MS)
        return None

    def _is_agent_speaking(self, within_ms: float = _STILL_SPEAKING_MS) -> bool:
        agent = self.call.agent
        return agent.processed_ms - agent.last_speech_ms < within_ms
