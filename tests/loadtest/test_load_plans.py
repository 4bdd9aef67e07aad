"""Load test schedules, options and shortfall detection."""

from collections import Counter
from itertools import islice

import pytest

from rig.errors import BadInput
from rig.loadtest.api import plan_load
from rig.loadtest.results import ShortfallTracker
from rig.loadtest.schedule import (
    build_stages,
    compute_target_load,
    cycle_calls,
    generate_arrival_times,
    is_sampled,
)
from rig.suite.schema import Load

SUITE = """\
agent: {url: "ws://127.0.0.1:1"}
expect: {latency_p95_ms: 900}
scenarios:
  - {id: a, repeat: 2, turns: [{silence_ms: 1}]}
  - {id: b, turns: [{silence_ms: 1}]}
  - {id: broken, known_failure: It is., turns: [{silence_ms: 1}]}
"""


def test_a_spike_is_in_the_middle_of_the_hold_stage():
    stages = build_stages(Load(calls=10, ramp_s=10, hold_s=20, spike=50, spike_s=5))
    assert [compute_target_load(stages, at_s) for at_s in (0, 5, 19, 20, 24, 25, 34, 35)] == [
        0,
        5,
        10,
        50,
        50,
        10,
        10,
        0,
    ]


def test_arrivals_are_seeded_and_follow_the_rate():
    stages = build_stages(Load(rate=20, ramp_s=100, hold_s=100))
    arrivals = list(generate_arrival_times(stages, 7))
    assert (
        arrivals
        == sorted(arrivals)
        == list(generate_arrival_times(stages, 7))
        != list(generate_arrival_times(stages, 8))
    )
    by_half = Counter(at_s // 50 for at_s in arrivals)
    assert [by_half[half] for half in range(4)] == pytest.approx([250, 750, 1000, 1000], rel=0.15)


def test_the_sample_is_seeded_and_a_smaller_one_lies_within_a_larger():
    small, large = (
        {index for index in range(2000) if is_sampled(7, index, fraction)} for fraction in (0.05, 0.2)
    )
    assert small < large and len(small) == pytest.approx(100, rel=0.3)


def test_options_win_over_the_suite_and_every_round_has_the_same_mix(write_suite):
    suite = write_suite(SUITE + "load: {calls: 10, spike: 30, hold_s: 5, transcribe: 0}")
    plan, load = plan_load(suite, {"rate": 2, "ramp_s": 0, "hold_s": None})
    assert load == Load(rate=2, ramp_s=0, hold_s=5, transcribe=0)
    assert (plan.reason, plan.transcribe) == ("load", False)
    calls = [(call.scenario.id, call.repeat) for call in islice(cycle_calls(plan.calls, 7), 30)]
    assert len(set(calls)) == 30 and Counter(name for name, _ in calls) == {"a": 20, "b": 10}


@pytest.mark.parametrize(
    ("suite_settings", "options", "message"),
    [
        ("", {}, "no load is set"),
        ("", {"calls": 5, "rate": 1}, "are set. Keep one"),
        ("", {"calls": 5, "failure_rate": 5}, "failure_rate is 5"),
        ("", {"calls": 5, "hold_s": float("nan")}, "hold_s is nan"),
        ("", {"calls": 5, "ramp_s": 0, "hold_s": 0}, "are both 0"),
        ("load: {calls: 9, spike: 9}", {}, r"suite.yaml:7.*no higher"),
        ("load: {call: 9}", {}, r"suite.yaml:7.*calls"),
        ("", {"rate": 0.001, "ramp_s": 1, "hold_s": 1}, "no call arrives"),
    ],
)
def test_invalid_load_settings_are_rejected(write_suite, suite_settings, options, message):
    with pytest.raises(BadInput, match=message):
        plan_load(write_suite(SUITE + suite_settings), options)


@pytest.mark.parametrize(
    ("callers", "message"),
    [
        (lambda at_s: 100 if at_s > 1 else 0, None),
        (lambda at_s: 80, "it reached 80 of the 100 calls at once that were asked"),
        (lambda at_s: 100 if at_s < 10 else 50, "it had fewer calls than were asked for 20 s of a 30 s hold"),
    ],
)
def test_a_concurrency_shortfall_is_reported(callers, message):
    shortfall = ShortfallTracker(build_stages(Load(calls=100, ramp_s=0, hold_s=30)))
    for tenths in range(301):
        shortfall.count_callers(callers(tenths / 10), tenths / 10)
    assert shortfall.describe_shortfall() == message


def test_dropped_arrivals_are_reported():
    shortfall = ShortfallTracker(build_stages(Load(rate=1)))
    for index in range(50):
        shortfall.count_arrival(is_missed=index >= 40)
        assert (shortfall.describe_shortfall() is None) == (index < 42)
