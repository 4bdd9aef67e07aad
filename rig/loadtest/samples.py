"""Per-call samples of a load test, kept in place of the call records, and knee detection over them."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from math import inf
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rig.judge.verdict import LAG_WARNING_MS, PROHIBITED_SPEECH, REQUIRED_SPEECH, STALL_MS
from rig.record import Call
from rig.record.metrics import Coverage, Knee
from rig.stats import compute_binomial_tail, compute_wilson_interval

FloatArray = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class ReplySamples:
    at_s: FloatArray
    """When the caller stopped speaking."""
    concurrency: FloatArray
    """The number of concurrent calls at that time."""
    latencies_ms: FloatArray
    lag_ms: FloatArray
    """The upper bound of the rig's scheduling lag within `latencies_ms`."""
    step: FloatArray

    @property
    def are_accurate(self) -> Mask:
        return self.lag_ms <= LAG_WARNING_MS


@dataclass(frozen=True)
class CallSamples:
    at_s: FloatArray
    """The time of the first failure, or else the call's midpoint."""
    concurrency: FloatArray
    failed: Mask
    errors: Mask


class LoadSamples:
    def __init__(self, start_time: datetime) -> None:
        self.failures: Counter[str] = Counter()
        self.transcribed_count = self.recorded_count = 0
        self.coverage: dict[str, Coverage] = {}
        self._start_time = start_time
        self._starts_s, self._ends_s = array("d"), array("d")
        self._replies = {used_tool: array("d") for used_tool in (False, True)}
        self._outcomes = array("d")

    def record_dial(self, at_s: float) -> None:
        """Record a dial. A call's index is its position in the order of dials."""
        self._starts_s.append(at_s)
        self._ends_s.append(inf)

    def record_hang_up(self, index: int, at_s: float) -> None:
        self._ends_s[index] = min(self._ends_s[index], at_s)

    def add_call(self, index: int, call: Call) -> None:
        call_start_s = (call.started_at - self._start_time).total_seconds()
        if call.ended.at_ms is None:
            at_s = self._starts_s[index]
        else:  # the runner may be notified of the hang-up late, which would overstate concurrency
            self._ends_s[index] = call_start_s + call.ended.at_ms / 1000
            failures_ms = [
                finding.at_ms for finding in call.findings if finding.severity == "fail" and finding.at_ms
            ]
            at_s = call_start_s + min(min(failures_ms, default=call.ended.at_ms / 2), call.ended.at_ms) / 1000
        self._outcomes.extend((at_s, call.verdict == "fail", call.verdict == "error"))
        self.failures.update({finding.kind for finding in call.findings if finding.severity == "fail"})
        self.transcribed_count += not call.timed_only and any(turn.text for turn in call.agent_turns)
        self.recorded_count += bool(call.audio)
        self._add_coverage(call)
        stall_ms = lag_ms if (lag_ms := call.pacing_max_ms or 0) > STALL_MS else 0
        for turn in call.turns:
            if turn.latency_ms is not None:
                asked_s = call_start_s + (turn.span[0] - turn.latency_ms) / 1000
                reply_lag_ms = max(stall_ms, turn.latency_slip_ms or 0)
                self._replies[call.has_tool_call_for(turn)].extend(
                    (asked_s, turn.latency_ms, reply_lag_ms, turn.step or 0)
                )

    def _add_coverage(self, call: Call) -> None:
        outcomes: dict[str, set[str]] = defaultdict(set)
        for expectation in call.expectations:
            if expectation.kind in PROHIBITED_SPEECH | REQUIRED_SPEECH:
                outcomes[expectation.kind].add(expectation.outcome)
        for kind, kind_outcomes in outcomes.items():
            coverage = self.coverage.setdefault(kind, Coverage(kind=kind))
            if "not_checked" in kind_outcomes and "fail" not in kind_outcomes:
                coverage.not_checked += 1
            else:
                coverage.checked += 1

    def compute_concurrency(self, times_s: FloatArray) -> FloatArray:
        started_count = np.searchsorted(np.sort(self._starts_s), times_s, "right")
        return (started_count - np.searchsorted(np.sort(self._ends_s), times_s, "left")).astype(float)

    def get_dial_times(self) -> FloatArray:
        return np.array(self._starts_s)

    def get_reply_samples(self, *, used_tool: bool = False) -> ReplySamples:
        at_s, latencies_ms, lag_ms, step = np.array(self._replies[used_tool]).reshape(-1, 4).T
        return ReplySamples(at_s, self.compute_concurrency(at_s).clip(1), latencies_ms, lag_ms, step)

    def get_call_samples(self) -> CallSamples:
        at_s, failed, errors = np.array(self._outcomes).reshape(-1, 3).T
        return CallSamples(at_s, self.compute_concurrency(at_s).clip(1), failed > 0, errors > 0)


_MIN_SAMPLE_COUNT = 12
"""Adjacent levels are merged until each has this many replies or calls."""
_SLOWDOWN_MS, _SLOWDOWN_FRACTION = 100, 0.2
_MIN_DEGRADED_FRACTION = 0.02
_MAX_UNCERTAIN_FRACTION = 0.25
_MAX_P_VALUE = 0.001


@dataclass(frozen=True)
class _KneeSearch:
    knee: Knee | None = None
    lowest_level: int = 0
    highest_level: int = 0
    """The maximum concurrency of the lowest and of the highest comparable level."""
    is_unsteady: bool = False
    is_truncated: bool = False
    """Scheduling lag invalidated the level above `highest_level`."""


def find_knee(
    level_maxima: Sequence[int], replies: ReplySamples, tool_replies: ReplySamples, outcomes: CallSamples
) -> tuple[Knee | None, str]:
    """Return the knee and a sentence that describes it. `level_maxima` is each level's top concurrency."""
    without_tools, with_tools = (
        _search_by_latency(level_maxima, replies),
        _search_by_latency(level_maxima, tool_replies),
    )
    searches = [without_tools, with_tools, by_failures := _search_by_failures(level_maxima, outcomes)]
    if knees := [search.knee for search in searches if search.knee]:
        knee = min(knees, key=lambda knee: knee.gives_way)
        metric_name = "p95 latency with tools" if knee is with_tools.knee else "p95 latency"
        change = (
            f"{metric_name} went from {knee.before:.0f} to {knee.after:.0f} ms"
            if knee.by == "latency"
            else f"failures went from {knee.before:.0%} to {knee.after:.0%} of calls"
        )
        return knee, f"The knee is between {knee.holds} and {knee.gives_way} calls at once: {change}."
    larger_search = (
        with_tools if len(tool_replies.latencies_ms) > len(replies.latencies_ms) else without_tools
    )
    return None, _explain_missing_knee(
        larger_search if len(replies.latencies_ms) or len(tool_replies.latencies_ms) else by_failures,
        searches,
        outcomes,
    )


def _explain_missing_knee(search: _KneeSearch, searches: list[_KneeSearch], outcomes: CallSamples) -> str:
    """`search` is the one with the most samples."""
    if outcomes.failed.any() and outcomes.failed.sum() == (~outcomes.errors).sum():
        return "No knee is named: every call failed, whatever the load."
    if any(other_search.is_unsteady for other_search in searches):
        return (
            "No knee is named: some levels were worse, but not steadily enough to be sure. Ramp for longer."
        )
    if search.highest_level <= search.lowest_level:
        if search.is_truncated:
            return "No knee is named: the rig itself ran too late to compare one load with another."
        return "No knee is named: there is too little at different loads to compare. Ramp for longer."
    above = " Above that, the rig itself ran too late to tell." if search.is_truncated else ""
    level = f"the agent was no worse there than with up to {search.lowest_level}"
    return f"No knee up to {search.highest_level} calls at once: {level}.{above}"


def _search_by_latency(level_maxima: Sequence[int], replies: ReplySamples) -> _KneeSearch:
    if not (groups := _group_levels(level_maxima, replies.concurrency)):
        return _KneeSearch()
    # Subtract each step's baseline: later turns occur only under load in a ramp, and may be slow anyway.
    extra_ms = replies.latencies_ms.copy()
    for step in np.unique(replies.step):
        step_indexes = np.flatnonzero(replies.step == step)
        extra_ms[step_indexes] -= np.median(
            replies.latencies_ms[
                step_indexes[np.argsort(replies.concurrency[step_indexes], kind="stable")[:_MIN_SAMPLE_COUNT]]
            ]
        )
    lowest = groups[0]
    margin_ms = max(_SLOWDOWN_MS, _SLOWDOWN_FRACTION * float(np.median(replies.latencies_ms[lowest])))
    over_ms = extra_ms - np.percentile(extra_ms[lowest], 90) - margin_ms
    is_slow = over_ms > replies.lag_ms
    is_uncertain = ~is_slow & ((over_ms > 0) | (replies.lag_ms > margin_ms))
    return _search_knee("latency", groups, replies.concurrency, is_slow, is_uncertain, replies.latencies_ms)


def _search_by_failures(level_maxima: Sequence[int], outcomes: CallSamples) -> _KneeSearch:
    groups = _group_levels(level_maxima, outcomes.concurrency)
    return _search_knee(
        "failures",
        groups,
        outcomes.concurrency,
        outcomes.failed,
        outcomes.errors,
        outcomes.failed.astype(float),
    )


def _group_levels(level_maxima: Sequence[int], concurrency: FloatArray) -> list[Mask]:
    groups: list[Mask] = []
    bottom = 0
    for top in level_maxima:
        if (group := (bottom < concurrency) & (concurrency <= top)).sum() >= _MIN_SAMPLE_COUNT:
            groups.append(group)
            bottom = top
    if groups:
        groups[-1] |= concurrency > bottom
    return groups


def _search_knee(
    by: Literal["latency", "failures"],
    groups: list[Mask],
    concurrency: FloatArray,
    is_degraded: Mask,
    is_uncertain: Mask,
    values: FloatArray,
) -> _KneeSearch:
    invalid_indexes = (
        index for index, group in enumerate(groups) if is_uncertain[group].mean() > _MAX_UNCERTAIN_FRACTION
    )
    valid_groups = [group & ~is_uncertain for group in groups[: next(invalid_indexes, len(groups))]]
    level_maxima = [int(concurrency[group].max()) for group in valid_groups] or [0]
    is_unsteady = False

    def compute_interval(group: Mask) -> tuple[float, float]:
        return compute_wilson_interval(int(is_degraded[group].sum()), int(group.sum()))

    def compute_metric(group: Mask) -> float:
        return round(float(np.percentile(values[group], 95) if by == "latency" else values[group].mean()), 3)

    for index in range(1, len(valid_groups)):
        below, above = np.any(valid_groups[:index], axis=0), np.any(valid_groups[index:], axis=0)
        baseline_fraction = max(compute_interval(below)[1], _MIN_DEGRADED_FRACTION)
        is_worse = [is_degraded[group].mean() > baseline_fraction for group in valid_groups[index:]]
        # The p-value of this many degraded samples above the split, if load has no effect.
        either = below | above
        p_value = compute_binomial_tail(
            int(is_degraded[above].sum()), int(is_degraded[either].sum()), above.sum() / either.sum()
        )
        if (
            all(is_worse)
            and compute_interval(valid_groups[index])[0] > baseline_fraction
            and p_value < _MAX_P_VALUE
        ):
            before, after = compute_metric(below), compute_metric(valid_groups[index])
            return _KneeSearch(
                Knee(
                    holds=level_maxima[index - 1],
                    gives_way=level_maxima[index],
                    by=by,
                    before=before,
                    after=after,
                )
            )
        is_unsteady |= bool(is_worse[0])
    return _KneeSearch(None, level_maxima[0], level_maxima[-1], is_unsteady, len(valid_groups) < len(groups))
