"""Percentiles, confidence intervals, binomial tails and seeded random streams."""

import hashlib
import math
import random
from collections.abc import Sequence
from statistics import NormalDist


def compute_percentile(values: Sequence[float], rank: float) -> float:
    """Interpolate linearly between the two nearest values. `rank` is from 0 to 100."""
    sorted_values = sorted(values)  # numpy is slow on the few values of one call
    lower_index, fraction = divmod((len(sorted_values) - 1) * rank / 100, 1)
    low, high = sorted_values[int(lower_index)], sorted_values[int(lower_index) + (fraction > 0)]
    return float(low + (high - low) * fraction)


def create_rng(seed: int, *names: str | int) -> random.Random:
    """Derive an independent generator from `seed` and `names`, identical in any process and call order."""
    digest = hashlib.sha256(repr((seed, *names)).encode()).digest()
    return random.Random(int.from_bytes(digest))


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a proportion."""
    z_squared = NormalDist().inv_cdf(0.975) ** 2
    half_width = (
        z_squared * (success_count * (trial_count - success_count) / trial_count + z_squared / 4)
    ) ** 0.5
    low, high = (
        (success_count + z_squared / 2 + sign * half_width) / (trial_count + z_squared) for sign in (-1, 1)
    )
    return low if success_count else 0.0, high if success_count < trial_count else 1.0


def compute_binomial_tail(success_count: int, trial_count: int, probability: float) -> float:
    """The probability of at least `success_count` successes. `probability` is strictly between 0 and 1."""
    return math.fsum(
        math.exp(
            math.lgamma(trial_count + 1)
            - math.lgamma(count + 1)
            - math.lgamma(trial_count - count + 1)
            + count * math.log(probability)
            + (trial_count - count) * math.log1p(-probability)
        )
        for count in range(success_count, trial_count + 1)
    )
