"""Detectors of turn-taking faults: talking over the caller, and stopping without a barge-in."""

from collections.abc import Iterator
from itertools import pairwise

from rig.judge.base import Detection
from rig.judge.metrics import find_abrupt_stops_ms, find_backchannels, find_barge_ins
from rig.record import Call, Turn
from rig.record.turn import REACTION_MS
from rig.suite.scenario import Scenario

_LAST_SYLLABLE_MS = 150
_MAX_BACKCHANNEL_MS = 600
_CALLER_LOOKBACK_MS = 2500
_SPLICE_MS = 250
_CLEAR_TOLERANCE_MS = 30
_ECHO_CLEAR_TOLERANCE_MS = 400


def detect_ignored_barge_ins(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Greetings are exempt, since many are intentionally uninterruptible."""
    for barge_in, reply in find_barge_ins(call):
        stop_ms = reply.stop_ms or 0
        min_stop_ms = stop_ms - (reply.stop_slip_ms or 0) - (reply.stop_doubt_ms or 0)
        if reply is not call.greeting and min_stop_ms > scenario.limits.stop_ms:
            yield Detection(
                at_ms=barge_in.start_ms,
                step=barge_in.step,
                message=f"the agent talked on for {stop_ms:.0f} ms after the caller cut in",
                heard=reply.text,
            )


def detect_early_turn_taking(call: Call, scenario: Scenario) -> Iterator[Detection]:
    voicemails = {index for index, step in enumerate(scenario.turns) if step.beep}
    for prompt in (turn for turn in call.caller_turns if turn.step in voicemails):
        yield from _detect_speech_before_beep(call, prompt)
    for prompt, reply in pairwise(call.turns):
        is_exchange = (prompt.speaker, prompt.kind, reply.speaker) == ("caller", "speech", "agent")
        if not is_exchange or prompt.step in voicemails or prompt.collision_ms is not None:
            continue
        at_ms = reply.span[0]
        if not prompt.span[0] + REACTION_MS < at_ms < prompt.span[1] - _LAST_SYLLABLE_MS or _is_backchannel(
            reply
        ):
            continue
        pauses_ms = [after[0] - before[1] for before, after in pairwise(prompt.spans) if before[1] < at_ms]
        if (pause_ms := max(pauses_ms, default=0)) <= scenario.limits.pause_ms:
            timing = f"at a pause of {pause_ms} ms" if pause_ms else "while the caller was speaking"
            yield Detection(
                at_ms=at_ms,
                step=prompt.step,
                message=f"the agent took the turn {timing}, {prompt.span[1] - at_ms} ms before its end",
                heard=reply.text,
                usual_cause="It ends the caller's turn after too short a silence." if pause_ms else None,
            )


def _detect_speech_before_beep(call: Call, greeting: Turn) -> Iterator[Detection]:
    """Voicemail records nothing before the beep, so `limits.pause_ms` does not apply."""
    start_ms, end_ms = greeting.span
    overlapping = (turn for turn in call.agent_turns if turn.span[1] > start_ms and not _is_backchannel(turn))
    if (reply := next(overlapping, None)) and reply.span[0] < end_ms - _LAST_SYLLABLE_MS:
        yield Detection(
            at_ms=reply.span[0],
            step=greeting.step,
            message="the agent spoke before the voicemail's beep, where no message is kept",
            heard=reply.text,
            usual_cause="It takes the machine for a person, or a pause in the greeting for the beep.",
        )


def _is_backchannel(reply: Turn) -> bool:
    """The agent's own backchannel does not take the turn."""
    start_ms, end_ms = reply.spans[0] if reply.spans else reply.span
    return end_ms - start_ms < _MAX_BACKCHANNEL_MS and not reply.cuts_ms and not reply.clears_ms


def detect_false_stops(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn, has_stopped in find_backchannels(call):
        if has_stopped:
            trigger = "a noise" if (turn.text or "").startswith("[") else "a backchannel"
            message = f"the agent broke off for {trigger}, where it should have talked on"
            yield Detection(at_ms=turn.start_ms, step=turn.step, message=message)


def detect_self_interruption(call: Call, scenario: Scenario) -> Iterator[Detection]:
    has_echo = any(section.noise.echo_db is not None for section in (scenario, *scenario.turns))
    for reply in call.agent_turns:
        for at_ms in find_abrupt_stops_ms(reply):
            tolerance_ms = _ECHO_CLEAR_TOLERANCE_MS if has_echo else _CLEAR_TOLERANCE_MS
            is_cleared = any(abs(ms - at_ms) < tolerance_ms for ms in reply.clears_ms)
            is_dropped = has_echo and reply.sound and at_ms in reply.sound.drops_ms
            if (is_cleared or is_dropped) and not _has_reason_to_stop(call, reply, at_ms):
                yield Detection(
                    at_ms=at_ms,
                    step=reply.step,
                    message="the agent broke off while the caller was silent",
                    heard=reply.text,
                    usual_cause="It takes its own echo for the caller." if has_echo else None,
                )
                return


def _has_reason_to_stop(call: Call, reply: Turn, at_ms: int) -> bool:
    """Whether the caller made a sound, the call ended, or an answer replaced a filler phrase."""
    caller_spans = [
        span
        for turn in call.caller_turns
        if not turn.is_silent
        for span in (turn.span, *((injection.start_ms, injection.end_ms) for injection in turn.injections))
    ]
    return (
        any(
            max(reply.span[0], at_ms - _CALLER_LOOKBACK_MS) < end and start < at_ms + _SPLICE_MS
            for start, end in caller_spans
        )
        or (call.ended.at_ms or 0) - at_ms < _SPLICE_MS
        or any(0 <= start - at_ms <= _SPLICE_MS for start, _ in reply.spans)
        or any(
            sentence.holds and sentence.start_ms < at_ms <= sentence.end_ms for sentence in reply.sentences
        )
    )
