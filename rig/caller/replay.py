"""Replays a recorded caller, at the original timing or retimed to the new agent.

Retiming can drop backchannels and split turns, so a turn's `step` is the index of its source cue.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from rig.audio.clip import Clip, Span, sum_durations_ms
from rig.audio.codecs import FRAME_MS
from rig.caller.call_handle import CallerCoroutine, CallHandle
from rig.caller.reply_tracker import ReplyTracker
from rig.caller.synthesis import Utterance
from rig.caller.turn_taking import Conversation
from rig.record import Finding, Turn
from rig.record.call import ReplayedTurn, ReplayTiming
from rig.suite.scenario import Scenario, Step


class OriginalTimingReplay(Conversation):
    """Keeps the recording's timing, whatever the agent does."""

    waits_for_replies = False
    _next_ms: int
    """The start of the next utterance."""

    def run_turns(self, utterances: list[Utterance]) -> CallerCoroutine[str]:
        # Queue all audio now, so that scheduling lag cannot introduce a gap.
        self._next_ms = self.call.now_ms
        for utterance in utterances:
            self.call.enqueue_utterance(utterance)
        return (yield from super().run_turns(utterances))

    def play_step(self, index: int, step: Step, utterance: Utterance) -> CallerCoroutine[None]:
        start_ms, self._next_ms = self._next_ms, self._next_ms + len(utterance.frames) * FRAME_MS
        yield from self.wait_until(start_ms + utterance.spans[0].start_ms)
        turn = self.begin_turn(step, replace(utterance, frames=[]), start_ms)
        yield from self.end_turn(step, turn, 0)


@dataclass(frozen=True)
class Excerpt:
    clip: Clip
    spans: list[Span]
    """Relative to the start of `clip`."""


@dataclass(frozen=True, eq=False)
class RecordedCaller:
    """The caller's side of a recorded call: each turn's text, audio and cue."""

    timing: ReplayTiming
    cues: list[ReplayedTurn]
    texts: list[str | None]
    excerpts: list[Excerpt]
    """One per cue, or empty if only text is sent."""
    first_word_ms: int


_MIN_PAUSE_MS = 200
_PUNCTUATION_BONUS = 0.12
"""The bonus for splitting at punctuation, as a fraction of the turn's length."""


def split_at_pause(utterance: Utterance) -> tuple[Utterance, Utterance | None]:
    """Split `utterance` at the end of its first pause. Both parts keep the full text."""
    pauses = enumerate(pairwise(utterance.spans), start=1)
    count = next(
        (index for index, (previous, following) in pauses if following[0] - previous[1] >= _MIN_PAUSE_MS),
        None,
    )
    if count is None:
        return utterance, None
    frame = utterance.spans[count][0] // FRAME_MS - 1
    at_ms = frame * FRAME_MS
    first = replace(
        utterance,
        frames=utterance.frames[:frame],
        spans=utterance.spans[:count],
        delays_ms=utterance.delays_ms[:frame],
        injections=[injection for injection in utterance.injections if injection[1] < at_ms],
    )
    return first, replace(
        utterance,
        frames=utterance.frames[frame:],
        spans=[Span(start - at_ms, end - at_ms) for start, end in utterance.spans[count:]],
        delays_ms=utterance.delays_ms[frame:],
        injections=[
            (kind, start - at_ms, end - at_ms) for kind, start, end in utterance.injections if start >= at_ms
        ],
    )


def split_text(text: str | None, fraction: float) -> tuple[str | None, str | None]:
    """Split `text` at the word boundary nearest to `fraction` of its characters."""
    words = (text or "").split()
    if len(words) < 2:
        return text, text and "…"
    cumulative_fractions = [
        size / len(" ".join(words)) for size in accumulate(len(word) + 1 for word in words)
    ]
    last = min(
        range(len(words) - 1),
        key=lambda index: (
            abs(cumulative_fractions[index] - fraction) - _PUNCTUATION_BONUS * (words[index][-1] in ",.?!")
        ),
    )
    return " ".join(words[: last + 1]), " ".join(words[last + 1 :])


_MIN_SILENCE_MS = 250
"""Shorter gaps occur between the agent's words."""
_MAX_BACKCHANNEL_MS = 600
_MAX_VAD_WAIT_MS = 300


class RetimedReplay(Conversation):
    """Times each recorded turn relative to the new agent's replies."""

    def __init__(self, call: CallHandle, scenario: Scenario, greeting_wait_ms: int) -> None:
        super().__init__(call, scenario, greeting_wait_ms)
        self._spoken_turn_count = 0
        self._awaited_reply: ReplyTracker | None = None
        self._backchannel_reply: ReplyTracker | None = None
        """The reply from an agent that treats a backchannel as a turn."""

    def play_step(self, index: int, step: Step, utterance: Utterance) -> CallerCoroutine[None]:
        if self._awaited_reply is not self.reply:
            self._awaited_reply = self.reply
            yield from self.await_reply()
        is_in_time = yield from self._await_cue(step, utterance)
        if step.kind != "backchannel":
            yield from self._speak_turn(index, step, utterance)
        elif is_in_time:
            self.turns_taken, self._spoken_turn_count = index, self._spoken_turn_count + 1
            yield from self.take_turn(step, utterance)
            self._backchannel_reply = self.create_reply_tracker(
                step, self.call.now_ms, step.filler_end_of_turn_ms
            )

    def finish_conversation(self) -> CallerCoroutine[str]:
        yield from self._await_backchannel_reply()
        return (yield from super().finish_conversation())

    def _await_cue(self, step: Step, utterance: Utterance) -> CallerCoroutine[bool]:
        """Wait until the interruption is due and return True, or until the reply ends and return False."""
        if step.overlap_after_ms is None:
            yield from self._await_reply_end()
            return False
        call = self.call
        due_ms = (
            self._find_reply_start_ms() + step.overlap_after_ms - utterance.spans[0].start_ms - FRAME_MS / 2
        )
        for _ in self._await_reply_end():
            if call.now_ms >= due_ms and (
                step.kind != "backchannel" or self._measure_silence_ms() < _MIN_SILENCE_MS
            ):
                return True
            yield due_ms if call.now_ms < due_ms else None
        return False

    def _find_reply_start_ms(self) -> float:
        if self.reply.start_ms is not None:
            return self.reply.start_ms
        began_ms: float = self.call.now_ms  # the agent may have spoken through the caller's last turn
        for start_ms, end_ms in reversed(self.call.agent.spans):
            if began_ms - end_ms >= self.reply.settings.end_of_turn_ms:
                break
            began_ms = start_ms
        return began_ms

    def _await_reply_end(self) -> CallerCoroutine[None]:
        yield from self._await_backchannel_reply()
        yield from self.reply.await_end()

    def _await_backchannel_reply(self) -> CallerCoroutine[None]:
        if self._backchannel_reply:
            yield from self._backchannel_reply.await_start()

    def _speak_turn(self, index: int, step: Step, utterance: Utterance) -> CallerCoroutine[None]:
        """If the agent takes the turn during a pause, the remainder waits and becomes a separate turn."""
        self._backchannel_reply = None
        remainder: Utterance | None = utterance
        while remainder:
            self.turns_taken, self._spoken_turn_count = index, self._spoken_turn_count + 1
            turn, remainder = yield from self._speak_until_interrupted(step, remainder)
            if remainder:
                pause_ms = self.call.now_ms + remainder.spans[0].start_ms - turn.span[1]
                fraction = sum_durations_ms(turn.spans) / sum_durations_ms([*turn.spans, *remainder.spans])
                turn.text, remaining_text = split_text(turn.text, fraction)
                remainder = replace(remainder, text=remaining_text)
                yield from self.reply.await_end()
                self._report_talk_over(turn, pause_ms)

    def _speak_until_interrupted(
        self, step: Step, utterance: Utterance
    ) -> CallerCoroutine[tuple[Turn, Utterance | None]]:
        call = self.call
        phrase, remainder = split_at_pause(utterance)
        turn = self.begin_turn(step, phrase, call.now_ms)
        until_ms = call.now_ms + len(phrase.frames) * FRAME_MS
        while remainder and not (yield from self._is_pause_taken(turn.span[1], until_ms)):
            phrase, remainder = split_at_pause(remainder)
            self.extend_turn(turn, phrase, call.now_ms)
            until_ms = call.now_ms + len(phrase.frames) * FRAME_MS
        yield from self.end_turn(step, turn, until_ms)
        return turn, remainder

    def _is_pause_taken(self, from_ms: int, until_ms: int) -> CallerCoroutine[bool]:
        """Wait through the pause. Continued speech or a finished backchannel does not take the turn."""
        call, agent = self.call, self.call.agent
        yield from self.wait_until(from_ms)
        quiet_at_ms = None
        while call.now_ms < until_ms + _MAX_VAD_WAIT_MS * agent.is_undecided:
            if self._measure_silence_ms() >= _MIN_SILENCE_MS and quiet_at_ms is None:
                quiet_at_ms = agent.processed_ms
            yield until_ms if call.now_ms < until_ms else None
        if quiet_at_ms is None or agent.last_speech_ms <= quiet_at_ms:
            return False
        return (
            self._measure_silence_ms() < _MAX_BACKCHANNEL_MS
            or self._measure_speech_ms(quiet_at_ms) >= _MAX_BACKCHANNEL_MS
        )

    def _report_talk_over(self, turn: Turn, pause_ms: int) -> None:
        if (
            pause_ms <= self.scenario.limits.pause_ms
            and self._measure_speech_ms(turn.span[1]) >= _MAX_BACKCHANNEL_MS
        ):
            self.call.report_finding(
                Finding(
                    kind="talked_over",
                    severity="warn",
                    at_ms=turn.span[1],
                    step=self._spoken_turn_count - 1,
                    message=f"the agent took the turn at a pause of about {round(pause_ms, -2)} ms, "
                    "and the caller let it finish",
                    usual_cause="It ends the caller's turn after too short a silence.",
                )
            )

    def _measure_silence_ms(self) -> float:
        return self.call.agent.processed_ms - self.call.agent.last_speech_ms

    def _measure_speech_ms(self, since_ms: float) -> float:
        return sum(end - max(start, since_ms) for start, end in self.call.agent.spans if end > since_ms)
