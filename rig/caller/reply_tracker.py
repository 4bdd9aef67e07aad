"""Decides when the agent's reply has started and ended, from silence, transcripts and intonation."""

from dataclasses import dataclass, field
from math import inf

from rig.caller.call_handle import CallerCoroutine, CallHandle, TranscriptFuture
from rig.record.turn import MAX_RESUMED_PAUSE_MS, MIN_CONTINUED_SPEECH_MS, NOTICE_PAUSE_MS
from rig.speech.live_transcript import LiveTranscript
from rig.suite.scenario import Step, TurnSettings
from rig.text.dialog_acts import ends_with_filler_phrase, is_presence_check
from rig.text.matching import contains_phrase
from rig.text.turn_cues import TurnCue, classify_opening_cue, classify_turn_cue, contains_approximate_phrase

MAX_TOOL_WAIT_MS = 30_000
"""The longest silence that the caller waits through for a tool result."""
_TRANSCRIBE_AFTER_MS = 500
_TRANSCRIPT_WINDOW_MS = 20_000
_TRANSCRIPT_TIMEOUT_MS = 60_000
_MAX_FILLER_MS = 2500
"""A reply with no transcript may be a filler phrase up to this duration."""
_MAX_MISRECOGNIZED_FILLER_MS = 1200
_MAX_EXTENDED_PAUSES = 6
"""Bounds the wait on a menu or an idle prompt that repeats until the caller responds."""
_DEFAULT_PAUSE_WAIT_MS: int = TurnSettings.model_fields["pause_wait_ms"].default


class EndlessReplyError(Exception):
    """The agent spoke for longer than `max_reply_ms`."""


@dataclass
class ReplyTracker:
    """Tracks the agent's speech after a caller turn, or after the call is answered."""

    call: CallHandle
    settings: TurnSettings
    language: str
    since_ms: float
    timeout_ms: float
    """The time allowed for the reply to start."""
    expects_notice: bool = field(default=False, kw_only=True)
    """The caller has not spoken yet, so a notice or a menu may precede the greeting."""
    expects_menu_response: bool = field(default=False, kw_only=True)
    """The caller's next turn may be a response to a menu, so it does not wait for a greeting after one."""
    menu_phrases: tuple[str, ...] = field(default=(), kw_only=True)
    """Like `expects_menu_response`, but only if the agent says one of these."""
    waits_through_pauses: bool = field(default=True, kw_only=True)
    """False after `wait_for` is satisfied, or once a longer wait has provoked an idle prompt."""
    cue: TurnCue | None = field(default=None, init=False)
    """The class of the last transcribed sentence."""
    _extended_texts: list[str] = field(default_factory=list, init=False)
    """The transcript at each pause that the caller waited through beyond `end_of_turn_ms`."""
    has_idle_prompt: bool = field(default=False, init=False)

    @property
    def start_ms(self) -> float | None:
        start_ms = None
        for span in reversed(self.call.agent.spans):
            if span[0] < self.since_ms:
                break
            start_ms = span[0]
        return start_ms

    @property
    def resumption_deadline_ms(self) -> float:
        """The time until which new agent speech can be the continuation of this reply."""
        if self.cue in ("question", "goodbye"):
            return -inf
        may_be_notice = self.expects_notice and self.cue in ("notice", "menu", None)
        pause_ms = max(_DEFAULT_PAUSE_WAIT_MS, self.settings.notice_wait_ms * may_be_notice)
        return self.call.agent.last_speech_ms + pause_ms

    def await_start(self) -> CallerCoroutine[bool]:
        """Wait for the reply to start, and return whether it did."""
        agent = self.call.agent
        while self.start_ms is None:
            if agent.last_speech_ms > self.since_ms + MIN_CONTINUED_SPEECH_MS:
                return True
            if agent.processed_ms >= self.since_ms + self.timeout_ms and not agent.is_undecided:
                return False
            yield None
        return True

    def skip_resumed_speech(self) -> CallerCoroutine[None]:
        """After a collision, wait for the end of the agent's earlier reply. Later speech is the new one."""
        agent, limit_ms = self.call.agent, self.since_ms + self.settings.max_reply_ms
        while agent.processed_ms < self.since_ms + _TRANSCRIBE_AFTER_MS:
            yield None
        if not any(start_ms < self.since_ms < end_ms for start_ms, end_ms in agent.spans):
            return
        while agent.processed_ms - agent.last_speech_ms < MAX_RESUMED_PAUSE_MS or agent.is_undecided:
            if agent.processed_ms > limit_ms:
                raise EndlessReplyError
            yield None
        self.since_ms = agent.last_speech_ms

    def await_tool_call(self) -> CallerCoroutine[bool]:
        """Wait for the agent to call a stub, and return whether it did so or spoke."""
        call = self.call
        while call.tool_began_ms < self.since_ms and call.now_ms < self.since_ms + self.timeout_ms:
            yield call.now_ms + 1
        return call.tool_began_ms >= self.since_ms or self.start_ms is not None

    def await_phrase(self, step: Step) -> CallerCoroutine[bool]:
        """Wait until the agent says `step.wait_for`. Return False if it stays silent for the reply timeout.

        A call that is not transcribed waits for `step.filler_wait_ms` of silence instead.
        """
        agent, limit_ms = self.call.agent, self.since_ms + step.max_reply_ms
        transcribed_ms, text = self.since_ms, ""
        while True:
            ended_ms = max(agent.last_speech_ms, self.since_ms)
            silence_ms = agent.processed_ms - ended_ms
            if ended_ms > transcribed_ms and (silence_ms >= _TRANSCRIBE_AFTER_MS or ended_ms > limit_ms):
                spans = [
                    (max(start, transcribed_ms), end) for start, end in agent.spans if end > transcribed_ms
                ]
                future = self.call.request_transcript(spans, is_required=True)
                transcribed_ms, deadline_ms = ended_ms, self.call.now_ms + _TRANSCRIPT_TIMEOUT_MS
                while not future.done():
                    if self.call.now_ms > deadline_ms:
                        return False
                    yield None
                if not (transcript := future.result()):
                    yield from self._await_end_of_turn(limit_ms, min_silence_ms=step.filler_wait_ms)
                    return True
                text = f"{text} {transcript.text or ''}"
                if contains_approximate_phrase(text, step.wait_for or "", self.language):
                    self.waits_through_pauses = False
                    return True
                if ended_ms > limit_ms:
                    return False
            elif silence_ms >= step.required_reply_timeout_ms and not agent.is_undecided:
                return False
            yield None

    def await_end(self) -> CallerCoroutine[None]:
        """Wait until the agent has been silent for long enough and no tool result is outstanding."""
        agent = self.call.agent
        limit_ms = agent.processed_ms + self.settings.max_reply_ms
        while True:
            yield from self._await_end_of_turn(limit_ms)
            ended_ms = agent.last_speech_ms
            deadline_ms = max(ended_ms, self.since_ms) + MAX_TOOL_WAIT_MS
            while (
                agent.last_speech_ms == ended_ms
                and agent.processed_ms < deadline_ms
                and self._is_tool_result_pending()
            ):
                yield None
            if agent.last_speech_ms == ended_ms:
                return

    def request_transcript(self, spans: list[tuple[float, float]]) -> TranscriptFuture:
        return self.call.request_transcript(spans, is_opening=self.expects_notice)

    def _is_tool_result_pending(self) -> bool:
        call, agent = self.call, self.call.agent
        if call.pending_tool_count:
            return True
        ended_ms = call.tool_ended_ms
        spoke_since = agent.spans and (
            agent.spans[-1][0] > ended_ms or agent.last_speech_ms > ended_ms + MIN_CONTINUED_SPEECH_MS
        )
        return not spoke_since and agent.processed_ms < ended_ms + self.settings.reply_timeout_ms

    def _await_end_of_turn(self, limit_ms: float, min_silence_ms: float = 0) -> CallerCoroutine[None]:
        agent, settings = self.call.agent, self.settings
        transcribe_after_ms = min(_TRANSCRIBE_AFTER_MS, settings.end_of_turn_ms / 2)
        while agent.spans:
            while agent.processed_ms - agent.last_speech_ms < transcribe_after_ms:
                if agent.last_speech_ms > limit_ms:
                    raise EndlessReplyError
                yield None
            ended_ms = agent.last_speech_ms
            if not (spans := self._select_spans()):
                return
            transcript, self.cue = self.request_transcript(spans), None
            speech_ms = sum(end - start for start, end in spans)
            yield from self._await_silence(ended_ms, max(settings.end_of_turn_ms, min_silence_ms))
            yield from self._await_silence(ended_ms, self._get_transcript_timeout_ms(), or_until=transcript)
            if agent.last_speech_ms == ended_ms:
                result = transcript.result() if transcript.done() else None
                pause_wait_ms = self._select_pause_wait_ms(result)
                filler_wait_ms = self._get_filler_wait_ms(result, speech_ms)
                yield from self._await_silence(ended_ms, max(filler_wait_ms, pause_wait_ms or 0))
                if result and pause_wait_ms is not None:
                    yield from self._await_greeting(ended_ms, result)
            if agent.last_speech_ms == ended_ms:
                return

    def _get_transcript_timeout_ms(self) -> float:
        """Return the silence after which the caller proceeds without a late transcript."""
        settings = self.settings
        may_be_notice = self.expects_notice and self.waits_through_pauses and not self.expects_menu_response
        is_extended = may_be_notice and "end_of_turn_ms" not in settings.model_fields_set
        return max(settings.filler_end_of_turn_ms, settings.notice_wait_ms * is_extended)

    def _await_greeting(self, ended_ms: float, transcript: LiveTranscript) -> CallerCoroutine[None]:
        """After a notice or a menu, wait up to `notice_wait_ms`, unless the caller responds to the menu."""
        if not (self.expects_notice and self.cue in ("notice", "menu")):
            return
        if any(contains_phrase(transcript.text or "", phrase, self.language) for phrase in self.menu_phrases):
            return
        for wake_ms in self._await_silence(ended_ms, self.settings.notice_wait_ms):
            if self.expects_menu_response and self.cue == "menu":
                return
            yield wake_ms

    def _select_spans(self) -> list[tuple[float, float]]:
        """Select the speech to transcribe: of an opening only the last part, since languages can differ."""
        window_start_ms = self.call.agent.last_speech_ms - _TRANSCRIPT_WINDOW_MS
        spans: list[tuple[float, float]] = []
        for start_ms, end_ms in reversed(self.call.agent.spans):
            is_earlier_part = self.expects_notice and spans and spans[-1][0] - end_ms >= NOTICE_PAUSE_MS
            if end_ms <= max(self.since_ms, window_start_ms) or is_earlier_part:
                break
            spans.append((max(start_ms, window_start_ms), end_ms))
        return spans[::-1]

    def _await_silence(
        self, ended_ms: float, duration_ms: float, or_until: TranscriptFuture | None = None
    ) -> CallerCoroutine[None]:
        agent = self.call.agent
        while agent.last_speech_ms == ended_ms and not (or_until and or_until.done()):
            waited_ms = agent.processed_ms - ended_ms
            # Continuous typing is a series of new sounds, and must not block the caller indefinitely.
            if waited_ms >= duration_ms and not (
                agent.is_undecided and waited_ms < duration_ms + _TRANSCRIBE_AFTER_MS
            ):
                return
            yield None

    def _get_filler_wait_ms(self, transcript: LiveTranscript | None, speech_ms: float) -> float:
        text = (transcript.text if transcript else None) or ""
        is_filler = ends_with_filler_phrase(text, self.language) if text else None
        if is_filler:
            is_wait_request = ends_with_filler_phrase(text, self.language, include_fillers=False)
            return (
                self.settings.required_reply_timeout_ms if is_wait_request else self.settings.reply_timeout_ms
            )
        if is_filler is None:
            may_be_filler = speech_ms < _MAX_FILLER_MS
        else:
            may_be_filler = speech_ms < _MAX_MISRECOGNIZED_FILLER_MS
        # If the agent spoke through the caller's turn, its reply may still follow.
        spoke_through_turn = self.start_ms is None
        is_incomplete = (may_be_filler and not text.endswith("?")) or spoke_through_turn
        return self.settings.filler_end_of_turn_ms if is_incomplete else 0

    def _select_pause_wait_ms(self, transcript: LiveTranscript | None) -> float | None:
        """Set `cue`. Return the silence to wait for if the agent may have only paused, or else None."""
        if not transcript:
            return None
        text = transcript.text or ""
        if self.expects_notice:
            self.cue = "menu" if transcript.is_foreign else classify_opening_cue(text)
        else:
            self.cue = classify_turn_cue(text)
        self.has_idle_prompt |= bool(self._extended_texts) and is_presence_check(text[-60:])
        is_repeated = self.cue == "menu" and any(
            earlier[-40:] == text[-40:] for earlier in self._extended_texts
        )
        if not self.waits_through_pauses or is_repeated or len(self._extended_texts) >= _MAX_EXTENDED_PAUSES:
            return None
        if self.cue in ("question", "goodbye") or (
            self.cue == "request" and not transcript.sounds_incomplete
        ):
            return None
        self._extended_texts.append(text)
        return self.settings.statement_end_of_turn_ms
