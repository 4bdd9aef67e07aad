import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from rig.analysis.intervals import compute_mean_interval, compute_proportion_interval, compute_t_quantile
from rig.stats import compute_binomial_tail


def build_outcomes(hits, total):
    return [1] * hits + [0] * (total - hits)


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 9, 30, 199])
def test_t_quantile_matches_scipy(degrees):
    for tail in (0.025, 0.005, 0.0001):
        assert compute_t_quantile(degrees, tail) == pytest.approx(stats.t.isf(tail, degrees), rel=1e-3)


def test_mean_interval_matches_two_sample_and_paired_t_intervals():
    rng = random.Random(1)
    old, new = ([rng.gauss(mean) for _ in range(8)] for mean in (0, 1))
    two_sample = stats.ttest_ind(new, old).confidence_interval()
    assert compute_mean_interval([(old, new)], 0.025)[1:] == pytest.approx(tuple(two_sample), rel=1e-4)
    paired = stats.ttest_rel(new, old).confidence_interval()
    pairs = [([old_value], [new_value]) for old_value, new_value in zip(old, new, strict=True)]
    assert compute_mean_interval(pairs, 0.025)[1:] == pytest.approx(tuple(paired), rel=1e-4)


def test_small_discrete_sample_with_zero_variance_has_no_interval():
    assert compute_mean_interval([([100], [75])] * 3, 0.005, is_coarse=True) == (-25, None, None)
    assert compute_mean_interval([([100], [75])] * 8, 0.005, is_coarse=True).high < 0


@pytest.mark.parametrize("table", [(48, 80, 56, 70), (9, 10, 3, 10), (10, 10, 20, 20), (0, 7, 5, 6)])
def test_proportion_interval_bounds_match_score_test(table):
    x0, n0, x1, n1 = table
    change, *ends = compute_proportion_interval([(build_outcomes(x0, n0), build_outcomes(x1, n1))], 0.025)
    assert change == pytest.approx(x1 / n1 - x0 / n0)
    for delta in (end for end in ends if abs(end) < 1):
        old = optimize.minimize_scalar(
            lambda p, delta=delta: -stats.binom.logpmf([x0, x1], [n0, n1], [p, p + delta]).sum(),
            bounds=(max(0, -delta), min(1, 1 - delta)),
        ).x
        proportions = np.array([old, old + delta])
        variance = (proportions * (1 - proportions) / [n0, n1]).sum() * (n0 + n1) / (n0 + n1 - 1)
        assert (abs(change - delta) - (1 / n0 + 1 / n1) / 2) / variance**0.5 == pytest.approx(1.96, abs=0.01)


def test_single_call_strata_depend_on_discordant_pairs():
    steady = [([1], [1])] * 50 + [([0], [0])] * 40
    assert compute_proportion_interval([*steady, *[([1], [0])] * 8], 0.01).high < 0
    assert compute_proportion_interval([*steady, *[([1], [0])] * 6], 0.01).high > 0


_SIDE = st.lists(st.booleans(), min_size=1, max_size=6)


@given(st.lists(st.tuples(_SIDE, _SIDE), min_size=1, max_size=5))
def test_proportion_interval_contains_change_and_is_symmetric(strata):
    change, low, high = compute_proportion_interval(strata, 0.01)
    assert -1 <= low <= change + 1e-9 and change - 1e-9 <= high <= 1 and high - low > 0.01
    mirrored = compute_proportion_interval([(new, old) for old, new in strata], 0.01)
    assert mirrored == pytest.approx((-change, -high, -low), abs=1e-4)


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 0), (0, 9), (7, 9), (9, 9), (3100, 10_000)])
def test_the_binomial_tail_matches_scipy(success_count, trial_count):
    expected = stats.binom.sf(success_count - 1, trial_count, 0.3)
    assert compute_binomial_tail(success_count, trial_count, 0.3) == pytest.approx(expected)
