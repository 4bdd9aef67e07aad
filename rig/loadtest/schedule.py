"""A load test's stages, arrival times and call order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Literal

from rig.record.metrics import LoadStage
from rig.runner.plan import PlannedCall
from rig.stats import create_rng
from rig.suite.schema import Load


def build_stages(load: Load) -> list[LoadStage]:
    level = load.calls or load.rate or 0
    hold_s = load.hold_s / 2 if load.spike else load.hold_s
    parts: list[tuple[Literal["ramp", "hold", "spike"], float, float, float]] = [
        ("ramp", load.ramp_s, 0, level),
        ("hold", hold_s, level, level),
    ]
    if load.spike:
        parts += [("spike", load.spike_s, load.spike, load.spike), ("hold", hold_s, level, level)]
    stages: list[LoadStage] = []
    for kind, duration_s, start, end in parts:
        if duration_s:
            start_s = stages[-1].end_s if stages else 0
            stages.append(
                LoadStage(kind=kind, start_s=start_s, end_s=start_s + duration_s, start=start, end=end)
            )
    return stages


def get_peak_load(stages: Sequence[LoadStage]) -> float:
    return max(stage.end for stage in stages)


def find_stage(stages: Sequence[LoadStage], at_s: float) -> LoadStage | None:
    return next((stage for stage in stages if stage.start_s <= at_s < stage.end_s), None)


def compute_target_load(stages: Sequence[LoadStage], at_s: float) -> float:
    if not (stage := find_stage(stages, at_s)):
        return 0
    return stage.start + (stage.end - stage.start) * (at_s - stage.start_s) / (stage.end_s - stage.start_s)


def generate_arrival_times(stages: Sequence[LoadStage], seed: int) -> Iterator[float]:
    """Yield the arrival times of a Poisson process, thinned to each stage's target rate."""
    rng = create_rng(seed, "load", "arrivals")
    for stage in stages:
        at_s = stage.start_s
        while (at_s := at_s + rng.expovariate(stage.end)) < stage.end_s:
            if rng.random() * stage.end < compute_target_load([stage], at_s):
                yield at_s


def cycle_calls(calls: Sequence[PlannedCall], seed: int) -> Iterator[PlannedCall]:
    """Yield shuffled rounds, so that every load level has the same mix. Each round has new repeat indexes."""
    repeat_count = max(call.repeat for call in calls) + 1
    for round_index in count():
        for call in create_rng(seed, "load", "round", round_index).sample(calls, len(calls)):
            yield replace(call, repeat=call.repeat + round_index * repeat_count)


def is_sampled(seed: int, index: int, fraction: float) -> bool:
    """One draw serves every `fraction`, so the transcribed sample and the recorded sample overlap."""
    return create_rng(seed, "load", "sample", index).random() < fraction
