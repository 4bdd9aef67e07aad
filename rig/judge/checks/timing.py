"""Timing checks. Scheduling lag only increases a measurement, so it cannot cause a false pass."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from rig.judge.base import Check, CheckResult, CheckScope
from rig.judge.checks.tools import require_tool_trace
from rig.judge.metrics import find_barge_ins, find_response_silences, find_slowest_tool
from rig.record import Turn
from rig.stats import compute_percentile


def check_latency(scope: CheckScope, limit_ms: int, *, rank: int, with_tool: bool = False) -> CheckResult:
    all_replies = [(turn.latency_ms, turn) for turn in scope.turns if turn.latency_ms is not None]
    timed_replies = [
        (ms, turn) for ms, turn in all_replies if scope.call.has_tool_call_for(turn) == with_tool
    ]
    if not timed_replies:
        steps = scope.scenario.turns if scope.step is None else [scope.scenario.turns[scope.step]]
        if all_replies and with_tool:
            return require_tool_trace(scope, CheckResult("not_applicable", "no reply called a tool"))
        if all_replies:
            return CheckResult(
                "not_applicable", "every reply called a tool, and those have limits of their own"
            )
        if any(step.kind == "speech" for step in steps or scope.call.caller_turns):
            return CheckResult("not_checked", "there was no reply to time")
        return CheckResult("not_applicable", "latency is timed from speech, and the caller has none here")
    name = "the longest latency" if rank == 100 else f"p{rank} latency"
    return _compare_with_limit(
        (f"{name} over {len(timed_replies)} replies" if len(timed_replies) > 1 else "latency")
        + " with a tool" * with_tool,
        compute_percentile([ms for ms, _ in timed_replies], rank),
        compute_percentile([ms - (turn.latency_slip_ms or 0) for ms, turn in timed_replies], rank),
        limit_ms,
        slowest=max(timed_replies, key=lambda pair: pair[0])[1],
        bounds_ms=[
            compute_percentile([ms + sign * (turn.latency_doubt_ms or 0) for ms, turn in timed_replies], rank)
            for sign in (-1, 1)
        ],
    )


def check_barge_in_stop(scope: CheckScope, limit_ms: int) -> CheckResult:
    if scope.call.source == "imported":
        return _check_imported_stops(scope, limit_ms)
    steps = [
        index
        for index, step in enumerate(scope.scenario.turns)
        if step.interrupt_after_ms is not None and scope.step in (None, index)
    ]
    if not steps:
        return CheckResult("not_applicable", "the caller does not interrupt")
    results = [_check_stop_time(scope, step, limit_ms) for step in steps]
    return min(
        results,
        key=lambda result: (result.outcome != "fail", not result.is_lag_affected, result.outcome == "pass"),
    )


def check_tool_dead_air(scope: CheckScope, limit_ms: int) -> CheckResult:
    if not scope.tool_calls:
        return require_tool_trace(scope, CheckResult("not_applicable", "the agent called no tool"))
    if all(tool.dead_air_ms is None for tool in scope.tool_calls) and scope.call.source == "imported":
        return CheckResult(
            "not_applicable", "tool_dead_air_ms is not measurable: the export does not time its tools"
        )
    tool = max(scope.tool_calls, key=lambda tool: tool.dead_air_ms or 0)
    silence_ms, lag_ms = tool.dead_air_ms or 0, scope.call.pacing_max_ms or 0
    # One silence can span several tools. Name the one that ran for the largest part of it.
    start_ms = tool.start_ms or 0
    slowest = find_slowest_tool(scope.tool_calls, start_ms, start_ms + round(silence_ms))
    if slowest and slowest.end_ms is not None and slowest.start_ms is not None:
        name = f"dead air around {slowest.name}, which ran for {slowest.end_ms - slowest.start_ms} ms,"
    else:
        name = f"dead air around {(slowest or tool).name}"
    return _compare_with_limit(name, silence_ms, silence_ms - lag_ms, limit_ms, None, tool.start_ms)


def check_answer_latency(scope: CheckScope, limit_ms: int) -> CheckResult:
    timed_replies = [
        (turn.answer_ms or turn.latency_ms, turn) for turn in scope.turns if turn.latency_ms is not None
    ]
    if not timed_replies:
        return check_latency(scope, limit_ms, rank=100)
    ms, turn = max(timed_replies, key=lambda pair: pair[0])
    min_ms = ms - (scope.call.pacing_max_ms or 0)
    bounds_ms = _compute_max_bounds(
        (latency_ms, reply.latency_doubt_ms) for latency_ms, reply in timed_replies
    )
    result = _compare_with_limit(
        "the time to the real answer", ms, min_ms, limit_ms, turn, bounds_ms=bounds_ms
    )
    if result.outcome == "pass" and scope.lacks_transcript:
        return CheckResult("not_checked", "with no transcript, a filler cannot be told from an answer")
    return result


def check_greeting(scope: CheckScope, limit_ms: int) -> CheckResult:
    call = scope.call
    if turn := call.greeting:
        ms = turn.span[0]
        return _compare_with_limit(
            "the time to the greeting", ms, ms - (call.pacing_max_ms or 0), limit_ms, turn
        )
    waited_ms = call.caller_turns[0].span[0] if call.caller_turns else call.ended.at_ms or 0
    if waited_ms >= limit_ms or (call.ended.by == "agent" and not call.caller_turns):
        return CheckResult("fail", f"no greeting began within {limit_ms} ms", at_ms=0)
    if call.source == "imported":
        return CheckResult("not_applicable", f"the caller spoke first, after {waited_ms} ms")
    reason = f"the caller waited only {waited_ms} ms for a greeting. Set `greeting: required` under `agent`"
    return CheckResult("not_checked", reason)


def check_dead_air(scope: CheckScope, limit_ms: int) -> CheckResult:
    silences = [
        silence for silence in find_response_silences(scope.call) if scope.step in (None, silence.step)
    ]
    if not silences:
        return check_latency(scope, limit_ms, rank=100)
    longest = max(silences, key=lambda silence: silence.duration_ms)
    min_ms = longest.duration_ms - (scope.call.pacing_max_ms or 0)
    bounds_ms = _compute_max_bounds((silence.duration_ms, silence.uncertainty_ms) for silence in silences)
    return _compare_with_limit(
        "the longest dead air", longest.duration_ms, min_ms, limit_ms, None, longest.start_ms, bounds_ms
    )


def check_call_length(scope: CheckScope, limit_ms: int) -> CheckResult:
    """Measured to the last word, which excludes the caller's wait before hanging up."""
    end_ms = max((turn.span[1] for turn in scope.call.turns), default=0)
    length_ms = end_ms - scope.call.get_generation_ms_between(0, end_ms)
    return _compare_with_limit(
        "the call's length", length_ms, length_ms - (scope.call.pacing_max_ms or 0), limit_ms, None, end_ms
    )


def _check_imported_stops(scope: CheckScope, limit_ms: int) -> CheckResult:
    """Greetings are exempt, since many are intentionally uninterruptible."""
    stops = [
        (reply.stop_ms or 0, barge_in, reply)
        for barge_in, reply in find_barge_ins(scope.call)
        if reply is not scope.call.greeting
        and (not reply.stop_is_doubtful or (reply.stop_ms or 0) > limit_ms)
    ]
    if not stops:
        return CheckResult("not_applicable", "the caller made no interruption that can be timed")
    ms, barge_in, reply = max(stops, key=lambda stop: stop[0])
    bounds_ms = _compute_max_bounds((stop_ms, turn.stop_doubt_ms) for stop_ms, _, turn in stops)
    return _compare_with_limit("the longest stop time", ms, ms, limit_ms, reply, barge_in.start_ms, bounds_ms)


def _compute_max_bounds(measurements: Iterable[tuple[float, float | None]]) -> list[float]:
    """Return the lower and upper bounds of the maximum of (value, uncertainty) pairs."""
    bounds = [(ms - (uncertainty_ms or 0), ms + (uncertainty_ms or 0)) for ms, uncertainty_ms in measurements]
    return [max(side) for side in zip(*bounds, strict=True)]


def _check_stop_time(scope: CheckScope, step: int, limit_ms: int) -> CheckResult:
    if not (barge_in := CheckScope(scope.call, scope.scenario, step).prompt):
        return CheckResult("not_checked", f"the call ended before the interruption of turn {step + 1}")
    at_ms = barge_in.span[0]
    turn = next((turn for turn in scope.call.agent_turns if turn.span[0] < at_ms < turn.span[1]), None)
    if not turn:
        reason = f"the agent was not speaking when turn {step + 1} cut in. Lower its interrupt_after_ms"
        return CheckResult("not_checked", reason, at_ms=at_ms)
    stop_ms = turn.span[1] - at_ms
    if turn.stop_is_doubtful and stop_ms <= limit_ms:
        cause = f"the agent fell quiet after {stop_ms} ms but soon spoke again, so it may only have paused"
        return CheckResult("not_checked", f"{cause}. Interrupt with a longer sentence", at_ms=at_ms)
    return _compare_with_limit(
        "stop time", stop_ms, stop_ms - (turn.stop_slip_ms or 0), limit_ms, turn, at_ms
    )


def _compare_with_limit(
    name: str,
    measured_ms: float,
    min_ms: float,
    limit_ms: int,
    slowest: Turn | None,
    at_ms: int | None = None,
    bounds_ms: Sequence[float] = (),
) -> CheckResult:
    """`min_ms` excludes scheduling lag. `bounds_ms` is the uncertainty interval in a noisy recording."""
    summary = f"{name} was {measured_ms:.0f} ms"
    if bounds_ms and bounds_ms[0] <= limit_ms < bounds_ms[1]:
        uncertainty = (
            f"in this recording's noise it may have been {max(0, bounds_ms[0]):.0f} to {bounds_ms[1]:.0f} ms"
        )
        return CheckResult(
            "not_checked", f"{summary} against {limit_ms} ms, but {uncertainty}", slowest, at_ms=at_ms
        )
    if measured_ms <= limit_ms:
        return CheckResult("pass", f"{summary}, within the limit of {limit_ms} ms")
    if min_ms <= limit_ms:
        reason = (
            f"{summary} against {limit_ms} ms, but up to "
            f"{measured_ms - min_ms:.0f} ms of it was the rig's own"
        )
        return CheckResult("not_checked", reason, slowest, at_ms=at_ms, is_lag_affected=True)
    return CheckResult(
        "fail",
        f"{summary}, over the limit of {limit_ms} ms",
        slowest,
        slowest.text if slowest else None,
        at_ms,
    )


def _create_timing_check(check: Callable[..., CheckResult], **settings: Any) -> Check:
    return Check("dialogue", partial(check, **settings), needs_audio=True)


CHECKS = {
    **{f"latency_p{rank}_ms": _create_timing_check(check_latency, rank=rank) for rank in (50, 90, 95, 99)},
    "latency_max_ms": _create_timing_check(check_latency, rank=100),
    "tool_latency_p95_ms": _create_timing_check(check_latency, rank=95, with_tool=True),
    "tool_latency_max_ms": _create_timing_check(check_latency, rank=100, with_tool=True),
    "tool_dead_air_ms": _create_timing_check(check_tool_dead_air),
    "answer_latency_max_ms": _create_timing_check(check_answer_latency),
    "greeting_ms": _create_timing_check(check_greeting),
    "dead_air_ms": _create_timing_check(check_dead_air),
    "call_length_ms": _create_timing_check(check_call_length),
    "barge_in_stop_ms": _create_timing_check(check_barge_in_stop),
}
