import pytest

from rig.judge.scoring import compute_scenario_results
from rig.suite.scenario import Scenario
from tests.support.history import build_judged_call


def compute_result(*cells, is_finished=True, **settings):
    defaults = {
        "id": "combo",
        "turns": [{"say": "Hi"}],
        "expect": [{"says": "drink"}, {"latency_max_ms": 1000}],
    }
    scenario = Scenario.model_validate(defaults | {"forbidden": ["guaranteed refund"]} | settings)
    calls = [
        build_judged_call(scenario, outcome, variant={"seed": index})
        for index, cell in enumerate(cells)
        for outcome in cell.split()
    ]
    (scenario_result,) = compute_scenario_results(calls, {"combo": scenario}, is_finished=is_finished)
    return scenario_result


@pytest.mark.parametrize(
    ("cells", "verdict"),
    [
        (["pass pass", "pass"], "pass"),
        (["pass untranscribed"], "warn"),
        (["untranscribed error"], "error"),
        (["pass error", "pass fail"], "fail"),
    ],
)
def test_scenario_verdict_is_the_worst_of_its_calls(cells, verdict):
    assert (compute_result(*cells).verdict, compute_result(*cells).note) == (verdict, None)


@pytest.mark.parametrize(
    ("calls", "verdict"),
    [
        ("pass pass pass pass pass", "pass"),
        ("pass pass pass pass fail", "warn"),
        ("pass pass pass pass error", "warn"),
        ("pass pass pass fail slow", "fail"),
        ("pass pass pass pass forbidden", "fail"),
        ("pass pass pass fail error", "error"),
        ("pass pass fail fail error", "fail"),
        ("pass pass pass untranscribed fail", "error"),
        ("pass pass pass untranscribed slow", "warn"),
        ("fail", "fail"),
        ("pass " * 8 + "fail " * 2, "warn"),
        ("pass " * 7 + "fail " * 3, "fail"),
    ],
)
def test_min_pass_tolerates_only_flaky_failures(calls, verdict):
    assert compute_result(calls, repeat=5, min_pass=4).verdict == verdict


def test_min_pass_applies_to_each_matrix_cell():
    assert compute_result("pass pass", "fail fail", repeat=2, min_pass=1).verdict == "fail"
    assert compute_result("pass fail", "fail pass", repeat=2, min_pass=1).verdict == "warn"


def test_unmade_calls_of_an_interrupted_run_are_not_failures():
    assert compute_result("pass fail", repeat=5, min_pass=4, is_finished=False).verdict == "error"
    assert compute_result("fail fail", repeat=5, min_pass=4, is_finished=False).verdict == "fail"


@pytest.mark.parametrize(
    ("calls", "verdict", "note"),
    [
        ("pass fail", "warn", "a known failure: no sizes yet"),
        ("fail error", "error", "a known failure: no sizes yet"),
        ("pass", "pass", "it passes now. Remove its known_failure (no sizes yet)"),
        ("untranscribed", "warn", None),
        ("error", "error", None),
    ],
)
def test_a_known_failure_warns_and_says_when_it_starts_to_pass(calls, verdict, note):
    known = compute_result(calls, known_failure="no sizes yet")
    assert (known.verdict, known.note) == (verdict, note)
