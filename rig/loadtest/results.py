"""A load test's result: levels, timeline, limits and verdict, and whether the target load was reached.

A limit is "not checked" if the rig's own lag or errors could decide it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import timedelta
from math import ceil
from typing import Any

import numpy as np

from rig.judge.scoring import HARD_GATES
from rig.judge.verdict import PROHIBITED_SPEECH
from rig.loadtest.samples import CallSamples, LoadSamples, Mask, ReplySamples, find_knee
from rig.loadtest.schedule import (
    build_stages,
    compute_target_load,
    find_stage,
    generate_arrival_times,
    get_peak_load,
)
from rig.record import Call, Run
from rig.record.judgement import Verdict
from rig.record.metrics import ConcurrencyLevel, LimitResult, LoadResult, LoadStage, Percentiles, TimeBucket
from rig.suite.schema import Load


def check_limits(load: Load, result: LoadResult, replies: ReplySamples) -> Iterator[LimitResult]:
    for rank, limit_ms in get_latency_limits(load).items():
        yield _check_latency(rank, limit_ms, replies)
    yield _check_failure_rate(load.failure_rate, result)
    for gate in HARD_GATES:
        if load.failure_rate and (failed_count := result.failures.get(gate)):
            reason = f"{gate} is a hard gate, and failed {failed_count:,} of the calls"
            yield LimitResult(kind=gate, limit=0, measured=failed_count, outcome="fail", reason=reason)


def get_latency_limits(load: Load) -> dict[int, int]:
    by_rank = {50: load.latency_p50_ms, 95: load.latency_p95_ms, 99: load.latency_p99_ms}
    return {rank: limit_ms for rank, limit_ms in by_rank.items() if limit_ms is not None}


def compute_load_verdict(result: LoadResult, *, is_complete: bool) -> Verdict:
    """A test that was interrupted, or did not reach its target load, cannot pass."""
    outcomes = {limit.outcome for limit in result.limits}
    if "fail" in outcomes:
        return "fail"
    if "not_checked" in outcomes or not is_complete:
        return "error"
    has_unchecked_prohibition = any(
        coverage.kind in PROHIBITED_SPEECH for coverage in result.incomplete_coverage
    )
    return (
        "warn" if result.failed or result.errors or result.rig_limit or has_unchecked_prohibition else "pass"
    )


def _check_latency(rank: int, limit_ms: int, replies: ReplySamples) -> LimitResult:
    limit = LimitResult(
        kind=f"latency_p{rank}_ms",
        limit=limit_ms,
        measured=None,
        outcome="not_checked",
        reason="there was no reply to time, of those that call no tool",
    )
    if not len(replies.latencies_ms):
        return limit
    # Scheduling lag only adds latency, so the true value lies between these bounds.
    upper_ms, lower_ms = (
        float(np.percentile(ms, rank)) for ms in (replies.latencies_ms, replies.latencies_ms - replies.lag_ms)
    )
    limit.measured = round(upper_ms, 1)
    if upper_ms <= limit_ms:
        limit.outcome, comparison = "pass", f"within the limit of {limit_ms} ms"
    elif lower_ms > limit_ms:
        limit.outcome, comparison = "fail", f"over the limit of {limit_ms} ms"
    else:
        comparison = f"against {limit_ms} ms, but up to {upper_ms - lower_ms:.0f} ms of it was the rig's own"
    qualifier = "at most " * (not replies.are_accurate.all() and limit.outcome == "pass")
    limit.reason = (
        f"p{rank} latency over {len(replies.latencies_ms):,} replies was "
        f"{qualifier}{upper_ms:.0f} ms, {comparison}"
    )
    return limit


def _check_failure_rate(max_rate: float, result: LoadResult) -> LimitResult:
    limit = LimitResult(
        kind="failure_rate", limit=max_rate, measured=None, outcome="not_checked", reason="no call ended"
    )
    if not result.calls:
        return limit
    limit.measured = rate = result.failed / result.calls
    if rate > max_rate:
        limit.outcome, comparison = "fail", "over the limit of"
    elif (result.failed + result.errors) / result.calls <= max_rate:
        limit.outcome, comparison = "pass", "within the limit of"
    else:
        comparison = f"but {result.errors:,} gave no result, and would decide the limit of"
    limit.reason = (
        f"{result.failed:,} of {result.calls:,} calls failed ({rate:.1%}), {comparison} {max_rate * 100:g}%"
    )
    return limit


DIAL_GRACE_S = 2
"""The maximum delay between a call's due time and its dial."""
_MIN_LOAD_FRACTION = 0.95
_MAX_BEHIND_FRACTION = 0.2


class ShortfallTracker:
    def __init__(self, stages: list[LoadStage]) -> None:
        self._stages = stages
        self._behind_s: defaultdict[float, float] = defaultdict(float)
        self._last_sample_s = 0.0
        self._max_caller_count = self._arrival_count = self._missed_count = 0

    def count_callers(self, caller_count: int, at_s: float) -> None:
        """Record the active caller count of a concurrency-driven test. Call this on every tick."""
        self._max_caller_count = max(self._max_caller_count, caller_count)
        stage = find_stage(self._stages, self._last_sample_s)
        if stage and caller_count < int(
            _MIN_LOAD_FRACTION * compute_target_load(self._stages, self._last_sample_s)
        ):
            self._behind_s[stage.start_s] += min(at_s, stage.end_s) - self._last_sample_s
        self._last_sample_s = at_s

    def count_arrival(self, *, is_missed: bool) -> None:
        self._arrival_count += 1
        self._missed_count += is_missed

    def describe_shortfall(self) -> str | None:
        if self._missed_count > (1 - _MIN_LOAD_FRACTION) * self._arrival_count:
            return (
                f"it left out {self._missed_count:,} of {self._arrival_count:,} "
                "calls, which it could not dial in time"
            )
        peak = get_peak_load(self._stages)
        if self._last_sample_s >= self._stages[-1].end_s and self._max_caller_count < int(
            _MIN_LOAD_FRACTION * peak
        ):
            return f"it reached {self._max_caller_count:,} of the {peak:,.0f} calls at once that were asked"
        for stage in self._stages:
            duration_s, behind_s = stage.end_s - stage.start_s, self._behind_s[stage.start_s]
            if behind_s > max(DIAL_GRACE_S, _MAX_BEHIND_FRACTION * duration_s):
                return (
                    "it had fewer calls than were asked for "
                    f"{behind_s:.0f} s of a {duration_s:g} s {stage.kind}"
                )
        return None


_MAX_LEVELS, _MAX_TIME_BUCKETS = 12, 60


def compute_load_result(
    load: Load, samples: LoadSamples, now_s: float, stages: list[LoadStage] | None = None
) -> LoadResult:
    replies, outcomes, stages = (
        samples.get_reply_samples(),
        samples.get_call_samples(),
        stages or build_stages(load),
    )
    tool_replies = samples.get_reply_samples(used_tool=True)
    max_concurrency = int(samples.compute_concurrency(samples.get_dial_times()).max(initial=0))
    width = max(1, ceil(max_concurrency / _MAX_LEVELS))
    bands = [
        (bottom + 1, min(bottom + width, max_concurrency)) for bottom in range(0, max_concurrency, width)
    ]
    levels = [
        ConcurrencyLevel(
            calls_from=low,
            calls_to=high,
            **_summarize_samples(
                replies,
                outcomes,
                *(
                    (low <= series.concurrency) & (series.concurrency <= high)
                    for series in (replies, outcomes)
                ),
            ),
        )
        for low, high in bands
    ]
    knee, conclusion = find_knee([high for _, high in bands], replies, tool_replies, outcomes)
    if len(tool_replies.latencies_ms):
        conclusion += (
            " The table and the limits leave out the replies that called a tool: "
            f"{len(tool_replies.latencies_ms):,}."
        )
    result = LoadResult(
        **_summarize_samples(replies, outcomes, replies.concurrency > 0, outcomes.concurrency > 0),
        by="rate" if load.rate else "calls",
        stages=stages,
        most_live=max_concurrency,
        levels=[level for level in levels if level.calls or level.latency_ms or level.doubtful_replies],
        timeline=list(_build_timeline(stages, samples, replies, outcomes, now_s)),
        knee=knee,
        conclusion=conclusion,
        failures=dict(samples.failures.most_common()),
        transcribed=samples.transcribed_count,
        recorded=samples.recorded_count,
        coverage=[coverage.model_copy() for coverage in samples.coverage.values()],
    )
    result.limits = list(check_limits(load, result, replies))
    return result


def _build_timeline(
    stages: list[LoadStage], samples: LoadSamples, replies: ReplySamples, outcomes: CallSamples, now_s: float
) -> Iterator[TimeBucket]:
    bucket_s, dials_s = ceil(max(now_s, stages[-1].end_s) / _MAX_TIME_BUCKETS), samples.get_dial_times()
    starts_s = np.arange(0.0, now_s, bucket_s)
    max_concurrency = samples.compute_concurrency(starts_s)
    np.maximum.at(
        max_concurrency, np.searchsorted(starts_s, dials_s, "right") - 1, samples.compute_concurrency(dials_s)
    )
    for start_s, concurrency in zip(starts_s.tolist(), max_concurrency.tolist(), strict=True):
        end_s = start_s + bucket_s
        yield TimeBucket(
            start_s=start_s,
            end_s=round(min(end_s, now_s), 1),
            asked=round(compute_target_load(stages, start_s + bucket_s / 2), 2),
            live=concurrency,
            **_summarize_samples(
                replies,
                outcomes,
                *((start_s <= series.at_s) & (series.at_s < end_s) for series in (replies, outcomes)),
            ),
        )


def _summarize_samples(
    replies: ReplySamples, outcomes: CallSamples, reply_mask: Mask, call_mask: Mask
) -> dict[str, Any]:
    accurate_ms, latency = replies.latencies_ms[reply_mask & replies.are_accurate], None
    if len(accurate_ms):
        p50, p90, p95, p99, maximum = np.percentile(accurate_ms, [50, 90, 95, 99, 100]).round(1).tolist()
        latency = Percentiles(count=len(accurate_ms), p50=p50, p90=p90, p95=p95, p99=p99, max=maximum)
    return {
        "latency_ms": latency,
        "doubtful_replies": int(reply_mask.sum()) - len(accurate_ms),
        "calls": int(call_mask.sum()),
        "failed": int(outcomes.failed[call_mask].sum()),
        "errors": int(outcomes.errors[call_mask].sum()),
    }


_LIMIT_NAMES = {"latency_p50_ms", "latency_p95_ms", "latency_p99_ms", "failure_rate"}


def recompute_load_result(
    run: Run, original_run: Run, judged_calls: Mapping[str, Call], load: Load | None
) -> None:
    """Recompute `run.load` from `judged_calls`, keyed by original call id. `load` overrides stored limits."""
    assert original_run.load
    # Read the limits from the result, because a run imported from another store has no options.
    limits: dict[str, Any] = {
        limit.kind: limit.limit for limit in original_run.load.limits if limit.kind in _LIMIT_NAMES
    }
    limits |= load.model_dump(include=_LIMIT_NAMES, exclude_unset=True) if load else {}
    stages, is_by_rate = original_run.load.stages, original_run.load.by == "rate"
    first_dial_s = next(generate_arrival_times(stages, original_run.seed), 0) if is_by_rate else 0
    start_time = min(call.started_at for call in original_run.calls) - timedelta(seconds=first_dial_s)
    samples, end_s = LoadSamples(start_time), 0.0
    for index, call in enumerate(original_run.calls):  # calls that were not judged again still count as load
        dialled_s = (call.started_at - start_time).total_seconds()
        hung_up_s = dialled_s + (call.ended.at_ms or 0) / 1000
        samples.record_dial(dialled_s)
        samples.record_hang_up(index, hung_up_s)
        end_s = max(end_s, hung_up_s)
        if call.id in judged_calls:
            samples.add_call(index, judged_calls[call.id])
    run.load = compute_load_result(Load.model_validate(limits), samples, end_s + 0.1, stages)
    run.load.by, run.load.rig_limit = original_run.load.by, original_run.load.rig_limit
    if all(call.ended.at_ms is None for call in original_run.calls):
        run.load.levels, run.load.timeline, run.load.knee = [], [], None
        run.load.most_live = original_run.load.most_live
        run.load.conclusion = (
            f"These calls' records have no times, so only run {original_run.id} has their levels."
        )
    may_have_fallen_short = original_run.load.rig_limit and original_run.verdict != "warn"
    run.verdict = compute_load_verdict(
        run.load, is_complete=run.status == "finished" and not may_have_fallen_short
    )
    if run.figures:
        run.figures.latency_ms = run.load.latency_ms
