"""Scorecards, and significance tests of each run against the baseline.

Turns within a call are correlated, so the call is the sampling unit. Tests are stratified by scenario.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import asinh, sinh, sqrt
from operator import attrgetter
from statistics import fmean

from rig.analysis.alignment import AlignedRuns, CallSummary, get_run_letter, group_calls
from rig.analysis.intervals import (
    Interval,
    Stratum,
    compute_baseline_mean,
    compute_mean_interval,
    compute_proportion_interval,
)
from rig.record.comparison import Difference, Metric, PassRate, ProbeRates, Scorecard, TimingSummary
from rig.stats import compute_percentile, compute_wilson_interval


def build_scorecard(calls: Sequence[CallSummary]) -> Scorecard:
    valid_calls = [call for call in calls if not call.is_error]
    scores = [call.score for call in valid_calls if call.score is not None]
    mean = fmean(scores) if scores else 0
    criteria = defaultdict(list)
    for call in valid_calls:
        if call.rubric and call.score is not None:
            for name, score in call.record["score"]["criteria"].items():
                criteria[name].append(score)
    findings = Counter(
        kind
        for call in valid_calls
        for kind in sorted({finding["kind"] for finding in call.record["findings"]})
    )
    del findings["rig_slipped"]  # scheduling lag is not the agent's fault
    return Scorecard(
        calls=len(calls),
        errors=len(calls) - len(valid_calls),
        pass_rate=compute_rate([call.passed for call in valid_calls if call.passed is not None]),
        score=round(mean, 1) if scores else None,
        score_deviation=round(sqrt(fmean((value - mean) ** 2 for value in scores)), 1) if scores else None,
        criteria={name: round(fmean(scores), 2) for name, scores in criteria.items()},
        latency_ms=_summarize_times([ms for call in valid_calls for ms in call.latency_ms]),
        tool_latency_ms=_summarize_times([ms for call in valid_calls for ms in call.tool_latency_ms]),
        stop_ms=_summarize_times([ms for call in valid_calls for ms in call.stop_ms]),
        findings=dict(findings.most_common()),
    )


def compute_rate(outcomes: Sequence[bool]) -> PassRate | None:
    if not outcomes:
        return None
    hits, total = sum(outcomes), len(outcomes)
    low, high = compute_wilson_interval(hits, total)
    return PassRate(
        hits=hits, total=total, share=round(hits / total, 4), low=round(low, 4), high=round(high, 4)
    )


def _summarize_times(values_ms: list[float]) -> TimingSummary | None:
    if not values_ms:
        return None
    p50, p95 = (round(compute_percentile(values_ms, rank), 1) for rank in (50, 95))
    return TimingSummary(count=len(values_ms), p50=p50, p95=p95)


def compute_probe_rates(sides: Sequence[Sequence[CallSummary]]) -> list[ProbeRates]:
    wordings: dict[str, list[set[tuple[str, str]]]] = defaultdict(lambda: [set() for _ in sides])
    for index, calls in enumerate(sides):
        for call in calls:
            for probe in call.record.get("probes", ()):
                wordings[probe["name"]][index].add((probe["hash"], probe["good"]))
    return [
        ProbeRates(
            name=name,
            comparable=all(len(wording) == 1 and wording == by_run[0] for wording in by_run),
            compliance=[
                compute_rate(
                    [good for call in calls if (good := get_probe_compliance(call, name)) is not None]
                )
                for calls in sides
            ],
        )
        for name, by_run in wordings.items()
    ]


def get_probe_compliance(call: CallSummary, name: str) -> bool | None:
    """None if the probe did not apply or was not answered."""
    for probe in () if call.is_error else call.record.get("probes", ()):
        if probe["name"] == name and probe["answer"] in ("yes", "no"):
            return bool(probe["answer"] == probe["good"])
    return None


PairedCells = list[list[list[CallSummary]]]
"""For each cell, the baseline's calls and the other run's."""

PRIMARY_ALPHA: dict[Metric, float] = {"latency_ms": 0.025, "pass_rate": 0.01, "score": 0.005}
"""One-sided significance levels. With SECONDARY_ALPHA, the family-wise error rate is under 5%."""
SECONDARY_ALPHA = 0.005
MIN_CHANGE_MS = 10
"""The smallest significant change: the difference of two measurements that are each accurate to 5 ms."""

_TIME_METRICS: tuple[Metric, ...] = ("latency_ms", "tool_latency_ms", "stop_ms")
_LINEAR_BELOW_MS = 100
_SMALL_SAMPLE_SIZE = 16
_MIN_CALLS_PER_SCENARIO = 10
"""With fewer calls across both runs, no outcome can be significant."""


@dataclass(frozen=True)
class _SignificanceTest:
    metric: Metric
    strata: list[Stratum]
    scope: dict[str, str] = field(default_factory=dict)

    @property
    def primary_alpha(self) -> float | None:
        return None if self.scope else PRIMARY_ALPHA.get(self.metric)

    @property
    def is_underpowered(self) -> bool:
        """Whether this is a latency test with too few calls for a reliable variance estimate."""
        return (
            self.metric == "latency_ms"
            and sum(len(old) + len(new) for old, new in self.strata) < _SMALL_SAMPLE_SIZE
        )


def compute_differences(aligned: AlignedRuns, probes: Sequence[str]) -> list[Difference]:
    """`probes` has the names of the comparable probes."""
    is_production = any(call.record["source"] != "simulated" for calls in aligned.calls for call in calls[:1])
    if not (aligned.is_paired or is_production):
        return []
    comparison_count = len(aligned.runs) - 1
    differences = []
    for index in range(1, comparison_count + 1):
        cells = list(group_calls([aligned.calls[0], aligned.calls[index]], attrgetter("cell")).values())
        tests = [test for test in _build_tests(cells, probes, aligned.is_paired) if test.strata]
        differences += [
            _run_test(test, get_run_letter(index), alpha / comparison_count)
            for test, alpha in zip(tests, _allocate_alpha(tests), strict=True)
        ]
    return differences


def _allocate_alpha(tests: Sequence[_SignificanceTest]) -> list[float]:
    """A metric that is constant in every cell cannot be significant, so latency may reuse its alpha."""
    secondary_count = sum(test.primary_alpha is None for test in tests)
    unused_alpha = sum(
        test.primary_alpha or 0
        for test in tests
        if test.metric != "latency_ms" and all(len({*old, *new}) == 1 for old, new in test.strata)
    )
    return [
        (test.primary_alpha or SECONDARY_ALPHA / secondary_count) + unused_alpha * test.is_underpowered
        for test in tests
    ]


def _build_tests(cells: PairedCells, probes: Sequence[str], is_paired: bool) -> Iterator[_SignificanceTest]:
    build_strata = partial(_build_strata, is_paired=is_paired)
    passed, score = attrgetter("passed"), attrgetter("score")
    yield _SignificanceTest("pass_rate", build_strata(cells, passed))
    yield _SignificanceTest("score", build_strata(cells, score))
    for metric in _TIME_METRICS:
        yield _SignificanceTest(metric, build_strata(cells, partial(_compute_scaled_mean, metric)))
    for name in probes:
        yield _SignificanceTest(
            "probe", build_strata(cells, partial(get_probe_compliance, name=name)), {"probe": name}
        )
    for persona, group_cells in _group_cells(cells, attrgetter("persona")).items():
        yield _SignificanceTest("pass_rate", build_strata(group_cells, passed), {"persona": persona})
        yield _SignificanceTest("score", build_strata(group_cells, score), {"persona": persona})
    scenarios = _group_cells(cells, attrgetter("scenario"))
    for scenario, group_cells in scenarios.items() if is_paired and len(scenarios) > 1 else ():
        outcomes = [call.passed for cell in group_cells for calls in cell for call in calls]
        # The selection of tests must not depend on which run did better.
        if len(outcomes) >= _MIN_CALLS_PER_SCENARIO and {True, False} <= set(outcomes):
            yield _SignificanceTest("pass_rate", build_strata(group_cells, passed), {"scenario": scenario})


def _group_cells(cells: PairedCells, key: Callable[[CallSummary], str | None]) -> dict[str, PairedCells]:
    parts: dict[str, PairedCells] = {}
    for old, new in cells:
        if name := key((old or new)[0]):
            parts.setdefault(name, []).append([old, new])
    return parts


def _build_strata(
    cells: PairedCells, get_value: Callable[[CallSummary], float | None], is_paired: bool
) -> list[Stratum]:
    strata = [
        (
            [value for call in old if (value := get_value(call)) is not None],
            [value for call in new if (value := get_value(call)) is not None],
        )
        for old, new in cells
    ]
    if not is_paired:  # production calls are unpaired, so each run is one sample
        strata = [([fmean(old) for old, _ in strata if old], [fmean(new) for _, new in strata if new])]
    return [(old, new) for old, new in strata if old and new]


def _compute_scaled_mean(metric: Metric, call: CallSummary) -> float | None:
    """Return the mean of the call's times on an asinh scale, so that one outlier does not dominate."""
    times_ms = getattr(call, metric)
    return sum([asinh(ms / _LINEAR_BELOW_MS) for ms in times_ms]) / len(times_ms) if times_ms else None


def _run_test(test: _SignificanceTest, run: str, tail: float) -> Difference:
    is_time = test.metric in _TIME_METRICS
    if is_time:
        base = compute_baseline_mean(test.strata)
        ends = (end for end in compute_mean_interval(test.strata, tail) if end is not None)
        interval = Interval(*((sinh(min(base + end, 50)) - sinh(base)) * _LINEAR_BELOW_MS for end in ends))
    elif test.metric == "score":
        ends = (end for end in compute_mean_interval(test.strata, tail, is_coarse=True) if end is not None)
        interval = Interval(*(max(-100, min(100, end)) for end in ends))
    else:
        interval = compute_proportion_interval(test.strata, tail)
    change, low, high = (None if end is None else round(end, 1 if is_time else 4) + 0.0 for end in interval)
    assert change is not None
    is_significant = low is not None and high is not None and (low > 0 or high < 0)
    is_significant &= not is_time or abs(change) >= MIN_CHANGE_MS
    return Difference(
        run=run,
        metric=test.metric,
        change=change,
        low=low,
        high=high,
        confidence=round(1 - 2 * tail, 6),
        verdict=("worse" if (change > 0) == is_time else "better") if is_significant else "unclear",
        **test.scope,
    )
