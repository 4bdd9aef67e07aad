"""Statistics: stratified confidence intervals for a difference, and agreement between a judge and labels.

The intervals are implemented here because importing scipy takes about 0.5 s, half of a comparison's time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import acos, copysign, cos, pi, sin, sqrt, tan
from statistics import NormalDist, fmean
from typing import NamedTuple

from rig.record.judgement import UNANSWERED, Agreement, CalibrationCase
from rig.stats import compute_wilson_interval


def compute_agreements(
    cases: Iterable[CalibrationCase], key: Callable[[CalibrationCase], str]
) -> list[Agreement]:
    grouped: dict[str, list[CalibrationCase]] = defaultdict(list)
    for case in cases:
        grouped[key(case)].append(case)
    return [_compute_agreement(name, group) for name, group in grouped.items()]


def compute_kappa(pairs: Sequence[tuple[str, str]]) -> float | None:
    """Return Cohen's kappa of (label, answer) pairs. An answer that is not a label counts as wrong."""
    labels, answers = (Counter(side) for side in zip(*pairs, strict=True))
    if len(labels) < 2:
        return None
    agreed = sum(label == answer for label, answer in pairs)
    expected_agreements = sum(count * answers[label] for label, count in labels.items()) / len(pairs)
    return (agreed - expected_agreements) / (len(pairs) - expected_agreements)


def _compute_agreement(name: str, cases: Sequence[CalibrationCase]) -> Agreement:
    agreed = sum(case.judged == case.label for case in cases)
    low, high = compute_wilson_interval(agreed, len(cases))
    confusion: dict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        confusion[case.label][case.judged] += 1
    stable = sum(len(set(case.repeats)) == 1 and UNANSWERED not in case.repeats for case in cases)
    return Agreement(
        name=name,
        labels=len(cases),
        agreed=agreed,
        low=low,
        high=high,
        kappa=compute_kappa([(case.label, case.judged) for case in cases]),
        stable=stable if len(cases[0].repeats) > 1 else None,
        confusion={label: dict(row) for label, row in confusion.items()},
    )


Stratum = tuple[Sequence[float], Sequence[float]]
"""(baseline values, other run's values), with one value per call. Neither is empty."""

_BISECTION_STEPS = 24
_MAX_DEGREES_OF_FREEDOM = 200
"""More degrees of freedom would narrow an interval by less than 1%."""


class Interval(NamedTuple):
    change: float
    low: float | None = None
    high: float | None = None


def compute_mean_interval(strata: Sequence[Stratum], tail: float, *, is_coarse: bool = False) -> Interval:
    """Fit a linear model with one term per stratum. `tail` is the one-sided significance level.

    Discrete values often have zero sample variance, so `is_coarse` uses the permutation variance.
    """
    weights = [_compute_weight(len(old), len(new)) for old, new in strata]
    changes = [fmean(new) - fmean(old) for old, new in strata]
    change = fmean(changes, weights)
    squares = sum(
        weight * (stratum_change - change) ** 2
        for weight, stratum_change in zip(weights, changes, strict=True)
    )
    squares += sum(_sum_squared_deviations(side) for stratum in strata for side in stratum)
    degrees = sum(len(old) + len(new) - 1 for old, new in strata) - 1
    z = NormalDist().inv_cdf(1 - tail)
    if degrees < 1 or (is_coarse and degrees + 1 <= z * z):
        return Interval(change)
    critical_value = compute_t_quantile(min(degrees, _MAX_DEGREES_OF_FREEDOM), tail)
    if is_coarse:
        critical_value = max(critical_value, z * sqrt(degrees / (degrees + 1 - z * z)))
    half_width = critical_value * sqrt(squares / degrees / sum(weights))
    return Interval(change, change - half_width, change + half_width)


def compute_baseline_mean(strata: Sequence[Stratum]) -> float:
    """Uses the same stratum weights as `compute_mean_interval`."""
    return fmean(
        [fmean(old) for old, _ in strata], [_compute_weight(len(old), len(new)) for old, new in strata]
    )


def compute_proportion_interval(strata: Iterable[Stratum], tail: float) -> Interval:
    """Miettinen and Nurminen's stratified score interval, with a continuity correction.

    It excludes zero exactly when the Cochran-Mantel-Haenszel test (McNemar's, for single calls) rejects.
    """
    tables = Counter((sum(old), len(old), sum(new), len(new)) for old, new in strata)
    return _compute_score_interval(frozenset(tables.items()), tail)


@cache
def _compute_score_interval(
    tables: frozenset[tuple[tuple[float, int, float, int], int]], tail: float
) -> Interval:
    weight = sum(count * _compute_weight(n0, n1) for (_, n0, _, n1), count in tables)
    change = (
        sum(count * _compute_weight(n0, n1) * (x1 / n1 - x0 / n0) for (x0, n0, x1, n1), count in tables)
        / weight
    )
    z = NormalDist().inv_cdf(1 - tail)

    def is_within_interval(delta: float) -> bool:
        variance = sum(count * _compute_weighted_variance(*table, delta) for table, count in tables)
        return abs(change - delta) * weight - 0.5 <= z * sqrt(variance)

    return Interval(
        change,
        _bisect_boundary(is_within_interval, change, -1),
        _bisect_boundary(is_within_interval, change, 1),
    )


def _compute_weighted_variance(x0: float, n0: int, x1: float, n1: int, delta: float) -> float:
    """Evaluated at the maximum-likelihood proportions that differ by `delta` (Farrington and Manning)."""
    p0, p1, ratio = x0 / n0, x1 / n1, n0 / n1
    a = 1 + ratio
    b = -(a + p1 + ratio * p0 + delta * (ratio + 2))
    c = delta**2 + delta * (2 * p1 + a) + p1 + ratio * p0
    d = -p1 * delta * (1 + delta)
    v = (b / (3 * a)) ** 3 - b * c / (6 * a * a) + d / (2 * a)
    u = copysign(sqrt(max(0, (b / (3 * a)) ** 2 - c / (3 * a))), v)
    angle = (pi + acos(max(-1, min(1, v / u**3)))) / 3 if u else 0
    new = 2 * u * cos(angle) - b / (3 * a)
    old = new - delta
    variance = (new * (1 - new) / n1 + old * (1 - old) / n0) * (n0 + n1) / (n0 + n1 - 1)
    return _compute_weight(n0, n1) ** 2 * max(0, variance)


@cache
def compute_t_quantile(degrees: int, tail: float) -> float:
    """Return Student's t quantile, from the finite series in Abramowitz and Stegun, 26.7.3 and 26.7.4."""
    odd = degrees % 2

    def is_within(angle: float) -> bool:
        total, term = 0.0, cos(angle) ** odd
        for power in range(odd, degrees - 1, 2):
            total += term
            term *= cos(angle) ** 2 * (power + 1) / (power + 2)
        central = (angle + sin(angle) * total) * 2 / pi if odd else sin(angle) * total
        return central <= 1 - 2 * tail

    return sqrt(degrees) * tan(_bisect_boundary(is_within, 0, pi / 2))


def _bisect_boundary(predicate: Callable[[float], bool], inside: float, outside: float) -> float:
    for _ in range(_BISECTION_STEPS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if predicate(middle) else (inside, middle)
    return outside


def _compute_weight(old: int, new: int) -> float:
    return old * new / (old + new)


def _sum_squared_deviations(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)
