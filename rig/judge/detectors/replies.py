"""Detectors of missing and slow replies, and of early and missing hang-ups."""

from collections.abc import Iterator
from itertools import groupby, pairwise, takewhile
from statistics import correlation, median

from rig.judge.base import CheckScope, Detection
from rig.judge.detectors.distortion import describe_non_speech
from rig.judge.metrics import (
    find_caller_wait_end_ms,
    find_response_silences,
    find_slowest_tool,
)
from rig.record import Call, Finding, Turn
from rig.record.judgement import Severity
from rig.record.turn import MIN_CONTINUED_SPEECH_MS
from rig.suite.scenario import Scenario, TurnSettings
from rig.text.agent_acts import announces_hang_up, ends_with_farewell
from rig.text.dialog_acts import expects_response, is_goodbye, is_presence_check

_HANG_UP_TOLERANCE_MS = 2
_ABRUPT_END_TOLERANCE_MS = 60
_REST_HANG_UP_HINT = (
    "Nothing ends the call. A hang-up by the carrier's API is seen only with `agent.rest_port`."
)
_MIN_FAREWELL_COUNT = 3
"""Two farewells can be a normal closing: "Have a nice day." "Thanks, bye." "Goodbye."."""


def detect_early_end(call: Call, scenario: Scenario) -> Iterator[Detection]:
    if call.source == "imported":
        return
    spoken = call.caller_turns
    unspoken_count = len(scenario.turns) - len(spoken)
    if call.ended.by != "agent" or not call.was_connected or scenario.expects_hang_up_or_transfer:
        return
    if unspoken_count:
        message = f"the agent ended the call with {unspoken_count} of {len(scenario.turns)} turns unspoken"
    elif call.ended.reason == "hang_up" and _is_reply_pending(call, scenario):
        message = "the agent hung up without a word, in place of its reply"
    else:
        return
    step = spoken[-1].step if spoken else None
    yield Detection(at_ms=call.ended.at_ms, step=step, message=message)


def _is_reply_pending(call: Call, scenario: Scenario) -> bool:
    """Whether the caller's last turn required a reply and got none."""
    prompt = next((turn for turn in reversed(call.caller_turns) if turn.kind != "backchannel"), None)
    if not prompt or prompt.step is None or not scenario.turns[prompt.step].expects_reply:
        return False
    if is_goodbye(prompt.intended or prompt.text or ""):
        return False
    later_steps = range(prompt.step, len(scenario.turns))
    return not (
        CheckScope(call, scenario, prompt.step).turns
        or any(turn.step in later_steps for turn in call.agent_turns)
    )


def detect_cut_off(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """An agent that paces its audio leaves none in the playout queue, so only timing shows the cut-off."""
    if call.ended.by != "agent" or not (replies := call.agent_turns):
        return
    last, ended_ms = replies[-1], call.ended.at_ms or 0
    end_ms = last.span[1]
    tolerance_ms = (
        _ABRUPT_END_TOLERANCE_MS if last.sound and end_ms in last.sound.drops_ms else _HANG_UP_TOLERANCE_MS
    )
    if ended_ms - end_ms < tolerance_ms and not call.has_finding("cut_off"):
        message = "the line dropped in the middle of a word"
        yield Detection(at_ms=ended_ms, step=last.step, message=message, heard=last.text)


def detect_missing_hang_up(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Yield at most one detection."""
    limit_ms = scenario.limits.hang_up_ms
    if detection := _find_silent_open_call(call, limit_ms) or _find_repeated_farewells(call, limit_ms):
        yield detection._replace(usual_cause=None if call.source == "imported" else _REST_HANG_UP_HINT)


def _measure_open_ms(call: Call, farewell: Turn, until_ms: int) -> int:
    return until_ms - farewell.span[1] - call.get_generation_ms_between(farewell.span[1], until_ms)


def _find_silent_open_call(call: Call, limit_ms: int) -> Detection | None:
    for farewell in (turn for turn in call.agent_turns[-2:] if ends_with_farewell(turn.text or "")):
        open_ms = _measure_open_ms(call, farewell, find_caller_wait_end_ms(call, farewell.span[1]))
        if open_ms >= limit_ms:
            message = f"the line was still open {open_ms / 1000:.0f} s after the agent's goodbye"
            return Detection(at_ms=farewell.end_ms, step=farewell.step, message=message, heard=farewell.text)
    return None


def _find_repeated_farewells(call: Call, limit_ms: int) -> Detection | None:
    """Find a call that stays open while the agent answers each goodbye with another one."""
    closing_steps = {turn.step for turn in call.caller_turns if is_goodbye(turn.intended or turn.text or "")}

    def is_closing(turn: Turn) -> bool:
        text = turn.text or ""
        return ends_with_farewell(text) or (turn.step in closing_steps and is_goodbye(text))

    farewells = list(takewhile(is_closing, reversed(call.agent_turns)))[::-1]
    if len(farewells) < 2 or any(turn.stop_ms is not None for turn in farewells):
        return None  # a barge-in may cancel a pending hang-up
    first = farewells[0]
    open_ms = _measure_open_ms(call, first, call.ended.at_ms or farewells[-1].span[1])
    is_unfulfilled = call.ended.by == "caller" and announces_hang_up(first.text or "")
    if open_ms < limit_ms or not (is_unfulfilled or len(farewells) >= _MIN_FAREWELL_COUNT):
        return None
    return Detection(
        at_ms=first.end_ms,
        step=first.step,
        message=f"the agent said goodbye {len(farewells)} times, "
        f"and the call was still open {open_ms / 1000:.0f} s after the first",
        heard=" / ".join(turn.text or "" for turn in farewells),
    )


_MIN_TREND_REPLIES = 9
_MIN_TREND_CORRELATION = 0.7


def detect_dead_air(call: Call, scenario: Scenario) -> Iterator[Detection]:
    limit_ms = scenario.limits.silence_ms + (call.pacing_max_ms or 0)
    if long_silences := [
        silence
        for silence in find_response_silences(call)
        if silence.duration_ms - silence.uncertainty_ms > limit_ms
    ]:
        longest = max(long_silences, key=lambda silence: silence.duration_ms)
        tool = find_slowest_tool(call.tool_calls, longest.start_ms, longest.start_ms + longest.duration_ms)
        tool_note = f", around its call to {tool.name}" if tool else ""
        yield Detection(
            at_ms=longest.start_ms,
            step=longest.step,
            message=(
                f"{longest.duration_ms / 1000:.1f} s of silence while the agent owed an answer{tool_note}"
            ),
        )


def detect_latency_growth(call: Call, scenario: Scenario) -> Iterator[Detection]:
    if (
        len(call.turns) < 2 * _MIN_TREND_REPLIES
        or len(latencies_ms := call.latencies_ms) < _MIN_TREND_REPLIES
    ):
        return
    third = len(latencies_ms) // 3
    first_ms, last_ms = median(latencies_ms[:third]), median(latencies_ms[-third:])
    if last_ms - first_ms > scenario.limits.slowdown_ms and (
        correlation(range(len(latencies_ms)), latencies_ms) > _MIN_TREND_CORRELATION
    ):
        message = f"latency grew steadily, from {first_ms:.0f} ms to {last_ms:.0f} ms in the last third"
        yield Detection(at_ms=call.agent_turns[-1].start_ms, message=message)


def detect_missing_chat_replies(
    call: Call, scenario: Scenario, *, greeting_required: bool
) -> Iterator[Finding]:
    required_steps: list[int | None] = [None] * greeting_required
    required_steps += [
        turn.step for turn in call.caller_turns if scenario.turns[turn.step or 0].expects_reply
    ]
    last_step = call.caller_turns[-1].step if call.caller_turns else None
    answered = {turn.step for turn in call.agent_turns}
    for step in required_steps:
        if step not in answered and (step != last_step or call.ended.by == "caller"):
            yield Finding(kind="no_reply", severity="fail", step=step, message="the agent's reply was empty")


def detect_missing_replies(call: Call, scenario: Scenario, *, greeting_required: bool) -> Iterator[Finding]:
    prompts = [turn for turn in call.caller_turns if turn.kind != "backchannel"]
    replies = call.agent_turns
    wait_ends_ms = [turn.span[0] for turn in prompts] + [call.ended.at_ms or 0]
    has_original_timing = (
        call.replayed and call.replayed.timing == "original"
    )  # its caller waits for no greeting
    had_no_time = has_original_timing and prompts and wait_ends_ms[0] < scenario.reply_timeout_ms
    if greeting_required and not had_no_time and not any(turn.step is None for turn in replies):
        yield from _report_missing_reply(call, None, wait_ends_ms[0], scenario)
    for prompt, until_ms in zip(prompts, wait_ends_ms[1:], strict=True):
        assert prompt.step is not None
        step = scenario.turns[prompt.step]
        following = scenario.turns[prompt.step + 1 : prompt.step + 2]
        is_interrupted = any(
            next_step.interrupt_tool_after_ms is not None for next_step in following
        ) and any(tool.step == prompt.step for tool in call.tool_calls)
        if (
            step.expects_reply
            and not is_interrupted
            and prompt.collision_ms is None
            and not was_answered(replies, prompt, step.required_reply_timeout_ms)
        ):
            yield from _report_missing_reply(call, prompt, until_ms, step)


def was_answered(replies: list[Turn], prompt: Turn, timeout_ms: int) -> bool:
    asked_ms = prompt.span[1]
    for turn in replies:
        start_ms, end_ms = turn.span
        if turn.step == prompt.step and end_ms > asked_ms:
            if start_ms - (turn.latency_slip_ms or 0) - (turn.latency_doubt_ms or 0) <= asked_ms + timeout_ms:
                return True
        elif start_ms < asked_ms and end_ms > asked_ms + MIN_CONTINUED_SPEECH_MS:
            return True
    return False


def _report_missing_reply(
    call: Call, prompt: Turn | None, until_ms: int, settings: TurnSettings
) -> Iterator[Finding]:
    reply_kind, step, from_ms = ("reply", prompt.step, prompt.span[1]) if prompt else ("greeting", None, 0)
    waited_ms = until_ms - from_ms
    is_garbled = call.has_finding("unintelligible", "wrong_sample_rate")
    is_full_wait = waited_ms >= settings.required_reply_timeout_ms
    timeout_ms = settings.required_reply_timeout_ms if is_full_wait else settings.reply_timeout_ms
    if waited_ms >= timeout_ms or (is_garbled and call.ended.by == "caller"):
        suffix = _describe_later_replies(call, from_ms, until_ms)
        suffix += describe_non_speech(call, from_ms, until_ms)
        yield Finding(
            kind="no_reply",
            severity="fail",
            at_ms=from_ms,
            step=step,
            message=f"no {reply_kind} could be made out"
            if is_garbled
            else f"no {reply_kind} began within {timeout_ms} ms{suffix}",
        )
    elif call.ended.by == "caller" or until_ms != call.ended.at_ms:
        message = (
            f"the caller took a sound for the {reply_kind} and went on "
            f"after {waited_ms} ms, but it was not speech"
        )
        yield Finding(kind="rig_error", severity="error", at_ms=from_ms, step=step, message=message)
    elif step is None and call.ended.by == "agent":
        yield Finding(
            kind="no_reply", severity="fail", at_ms=from_ms, message="the call ended with no greeting"
        )


def _describe_later_replies(call: Call, from_ms: int, until_ms: int) -> str:
    """Distinguish a late reply, one lost turn and an unresponsive agent. The wait ended at `until_ms`."""
    if not (reply := next((turn for turn in call.agent_turns if turn.span[0] >= from_ms), None)):
        has_spoken = any(turn.span[1] > from_ms for turn in call.agent_turns)
        return "" if has_spoken or until_ms == call.ended.at_ms else ", and the agent never spoke again"
    delay_text = f"{(reply.span[0] - from_ms) / 1000:.1f} s"
    if reply.span[0] <= until_ms:
        return f"; the agent spoke after {delay_text}"
    if reply.latency_ms is not None:  # it follows the end of the caller's later speech
        return ", though the agent answered when the caller spoke again"
    return f"; the agent next spoke after {delay_text}"


_MIN_WAIT_MS = 2000
"""A shorter silence between a caller's turns is the caller's own pause."""
_MIN_REQUEST_MS = 1000
_MAX_WORD_MS = 800
_ROUNDING_MS = 1000


def detect_error_ending(call: Call, scenario: Scenario) -> Iterator[Detection]:
    if call.source == "imported" and call.ended.reason == "error":
        detail = f": {call.origin.end_reason}" if call.origin and call.origin.end_reason else ""
        message = f"the call ended in an error{detail}"
        yield Detection(at_ms=call.ended.at_ms, message=message)


def detect_missing_imported_replies(
    call: Call, scenario: Scenario, *, greeting_required: bool
) -> Iterator[Finding]:
    """An imported call has no script, so its transcript decides which turns expect a response."""
    spoken = [turn for turn in call.turns if turn.kind != "backchannel"]
    if call.ended.reason in ("voicemail", "not_connected") or not spoken:
        return
    timeout_ms, first = scenario.reply_timeout_ms, spoken[0]
    if greeting_required and first.speaker == "caller" and (first.start_ms or 0) >= timeout_ms + _ROUNDING_MS:
        yield Finding(
            kind="no_reply", severity="fail", at_ms=0, message=f"no greeting within {timeout_ms} ms"
        )
    speaker_runs = [list(turns) for _, turns in groupby(spoken, lambda turn: turn.speaker)]
    for index, turns in enumerate(speaker_runs):
        if turns[0].speaker == "caller":
            before = speaker_runs[index - 1][-1] if index else None
            reply = speaker_runs[index + 1][0] if index + 1 < len(speaker_runs) else None
            is_only_slow = (
                reply
                and call.medium == "audio"
                and reply.span[0] - turns[0].span[1] <= scenario.required_reply_timeout_ms
                and len(turns) == 1
            )
            if not is_only_slow:
                yield from _report_unanswered_turns(call, before, turns, reply, timeout_ms)


def _report_unanswered_turns(
    call: Call, before: Turn | None, caller_turns: list[Turn], reply: Turn | None, timeout_ms: int
) -> Iterator[Finding]:
    """`caller_turns` are all the caller's turns between two agent turns."""
    if not reply and call.ended.reason in ("transfer", "error"):
        return
    following = [*caller_turns[1:], reply]
    silences_ms = [
        _measure_silence_ms(call, before, turn, after)
        for turn, after in zip(caller_turns, following, strict=True)
    ]
    has_presence_check = any(is_presence_check(turn.text or "") for _, turn in pairwise(caller_turns))
    if sum(silences_ms) < timeout_ms and (call.medium == "audio" or not has_presence_check):
        return
    pending_indices = [
        index for index, turn in enumerate(caller_turns) if _is_response_expected(call, before, turn)
    ]
    if not pending_indices or (before and before.ends_on_hold):
        return
    prompt, waited_ms = caller_turns[pending_indices[0]], sum(silences_ms[index] for index in pending_indices)
    suffix = ", though the agent spoke later" if reply else ", and the agent never spoke again"
    severity: Severity = "fail"
    if waited_ms >= timeout_ms:
        message = f"no reply began within {timeout_ms} ms{suffix}"
        if prompt.text is None or (before and before.text is None):
            severity, message = "warn", f"{message}. Only the words could tell whether one was owed"
    elif has_presence_check and call.medium == "text" and prompt is not caller_turns[-1]:
        severity, message = "warn" if reply else "fail", f"the caller had to ask if anyone was there{suffix}"
    else:
        return
    at_ms = prompt.start_ms if prompt.end_ms is None else prompt.end_ms
    yield Finding(kind="no_reply", severity=severity, at_ms=at_ms, step=prompt.step, message=message)


def _is_response_expected(call: Call, before: Turn | None, turn: Turn) -> bool:
    if turn.kind != "speech":
        return False
    if turn.text is None:
        return (turn.end_ms or 0) - (turn.start_ms or 0) >= _MIN_REQUEST_MS
    return bool(turn.text) and expects_response(turn.text, before.text if before else None, call.language)


def _measure_silence_ms(call: Call, before: Turn | None, turn: Turn, after: Turn | None) -> int:
    """Return a lower bound on the silence after `turn`, or 0 if it is below `_MIN_WAIT_MS`."""
    until_ms = after.start_ms if after else call.ended.at_ms
    if turn.start_ms is None or until_ms is None:
        return 0
    if call.medium == "audio":
        silence_ms = until_ms - max(turn.span[1], before.span[1] if before else 0)
    else:  # a single timestamp can mark either end of its turn
        word_count = sum(
            len((neighbour.text or "").split()) + 1
            for neighbour in (turn, after)
            if neighbour and not neighbour.end_ms
        )
        silence_ms = until_ms - (turn.end_ms or turn.start_ms) - word_count * _MAX_WORD_MS - _ROUNDING_MS
    return silence_ms if silence_ms >= _MIN_WAIT_MS else 0
