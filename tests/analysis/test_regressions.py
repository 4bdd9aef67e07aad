"""Regressions that need no statistics, divergence in values and outcomes, and rubric versions."""

import pytest

from rig.analysis.divergence import divergence_of
from rig.judge.detectors import BUILT_IN, FindingKind
from rig.judge.llm.versions import compute_rules_hash
from rig.record import Expectation, Finding, Score
from tests.support.runs import compare_sides, create_call, create_repeats

REPLY = "Thank you for calling, I have that booked for you, and it comes to {} as we discussed on the phone."


def build_forbidden_call(phrase):
    finding = Finding(kind="forbidden_phrase", severity="fail", message="", expected=f"forbidden: {phrase}")
    return create_call("a", "fail", findings=[finding])


def test_a_newly_failed_hard_gate_is_a_regression():
    refund, free = build_forbidden_call("refund"), build_forbidden_call("free")
    comparison = compare_sides(create_repeats("a", 5, 0), [*create_repeats("a", 4, 0), refund])
    assert comparison.regressed and "hard gate (forbidden: refund)" in comparison.analysis.text
    assert compare_sides([refund], [free]).regressed
    assert not compare_sides([refund], [refund]).regressed
    assert not compare_sides([refund], create_repeats("a", 1, 0)).regressed


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [((1, 0), (0, 1), True), ((2, 0), (1, 1), False), ((1, 1), (0, 2), False), ((0, 1), (1, 0), False)],
)
def test_all_passes_to_all_failures_is_a_regression(before, after, expected):
    assert compare_sides(create_repeats("a", *before), create_repeats("a", *after)).regressed is expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("$12.50", "$18.75", "number"),
        ("$12.50", "$1250", "number"),
        ("$12.50", "$50.12", "number"),
        ("7:30 pm", "7:30 am", "number"),
        ("seven thirty", "eight thirty", "number"),
        ("Monday", "Tuesday", "number"),
        ("May 5th", "June 5th", "number"),
        ("$12.50", "twelve dollars and fifty cents", None),
        ("$12.50", "twelve fifty", None),
        ("7:30 pm", "seven thirty p.m.", None),
        ("4071", "four zero seven one", None),
        ("that much", "this much", None),
    ],
)
def test_a_long_reply_diverges_on_its_values(first, second, expected):
    divergence = divergence_of(
        *(create_call(says=["How much?", REPLY.format(value)]) for value in (first, second))
    )
    assert (divergence and divergence.reason) == expected


def test_calls_diverge_where_an_expectation_differs():
    def build_call(outcome):
        expectation = Expectation(kind="says", outcome=outcome, reason="", expected="says: cola", step=0)
        return create_call(latencies=[500, 500], expectations=[expectation])

    divergence = divergence_of(build_call("pass"), build_call("fail"))
    assert (divergence.reason, divergence.turn) == ("expectation", 0)
    assert divergence_of(build_call("fail"), build_call("fail")) is None


def test_a_new_detector_changes_the_rules_version(monkeypatch):
    assert compute_rules_hash.__wrapped__() == compute_rules_hash()
    monkeypatch.setitem(BUILT_IN, "new_detector", FindingKind("tone", ""))
    assert compute_rules_hash.__wrapped__() != compute_rules_hash()


@pytest.mark.parametrize(
    ("hashes", "is_compared"),
    [(("a", "a"), True), (("a", "b"), False), ((None, "a"), False), ((None, None), False)],
)
def test_scores_compare_only_within_one_known_version(hashes, is_compared):
    sides = [create_repeats("a", 5, 0), create_repeats("a", 5, 0)]
    for calls, rubric_hash, composite in zip(sides, hashes, (94.4, 100), strict=True):
        for scored in calls:
            scored.score = Score(rubric="rules", rubric_hash=rubric_hash, composite=composite)
    comparison = compare_sides(*sides)
    metrics = {difference.metric for difference in comparison.differences}
    assert metrics == ({"pass_rate", "score"} if is_compared else {"pass_rate"})
    assert any("rig judge" in note for note in comparison.notes) is not is_compared
