from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.judge.checks import CHECKS
from rig.judge.scoring import WEIGHTS, compute_rules_score
from rig.judge.verdict import judge_call
from rig.record import Call, Ending, Finding, ToolCall, Turn, get_worst_verdict
from rig.suite.expectations import Expect
from tests.support.simulation import create_scenario, list_finding_kinds

REPLIES = ("Which drink would you like?", "That is twelve dollars fifty. Good-bye!")


def create_call(texts=REPLIES, latencies_ms=(700, 900), lag_ms=1, **fields):
    turns = []
    for step, (text, latency_ms) in enumerate(zip(texts, latencies_ms, strict=True)):
        start_ms = 10_000 * step + 1000 + latency_ms
        turns += [
            Turn(
                speaker="caller", text="Hi.", start_ms=10_000 * step, end_ms=10_000 * step + 1000, step=step
            ),
            Turn(speaker="agent", text=text, start_ms=start_ms, end_ms=start_ms + 2000, step=step),
        ]
        turns[-1].latency_ms, turns[-1].latency_slip_ms = latency_ms, lag_ms
    fields = {"ended": Ending(by="caller", reason="script_done", at_ms=20_000), "turns": turns, **fields}
    return Call(id="c", scenario="s", scenario_hash="", started_at=datetime.now(UTC), **fields)


def judge_expectations(expect, call=None, first_turn=(), **settings):
    scenario = create_scenario(
        [{"say": "Hi.", "expect": first_turn}, {"say": "Hi."}], expect=expect, **settings
    )
    return judge_call(call or create_call(), scenario)


@pytest.mark.parametrize(
    ("kind", "passing", "failing"),
    [
        ("says", "$12.50", "$12.15"),
        ("says", "WHICH DRINK", "rink"),
        ("says", "goodbye", "like that is"),  # not across two replies
        ("says_any", ["tea", "drink"], ["tea", "coffee"]),
        ("says_all", ["drink", "goodbye"], ["drink", "tea"]),
        ("never_says", "free", "drink"),
        ("matches", r"(which|what) \w+ would", r"^drink"),
        ("never_matches", "refund|voucher", r"\w+ dollars"),
        ("latency_p50_ms", 800, 799),
        ("latency_p90_ms", 880, 879),
        ("latency_p95_ms", 890, 889),
        ("latency_p99_ms", 898, 897),
        ("latency_max_ms", 900, 899),
    ],
)
def test_each_expectation_passes_and_fails_as_specified(kind, passing, failing):
    good, bad = (judge_expectations({kind: value}, create_call(lag_ms=0)) for value in (passing, failing))
    assert (good.verdict, good.findings, good.score.composite) == ("pass", [], 100)
    assert (bad.verdict, list_finding_kinds(bad), bad.expectations[0].outcome) == ("fail", [kind], "fail")
    assert bad.score.composite < 100


def test_every_expectation_that_a_suite_can_name_has_a_check():
    assert set(Expect.model_fields) - {"matcher"} == set(CHECKS) - {"forbidden_phrase"}


def test_turn_expectation_is_scoped_to_its_reply():
    assert judge_expectations([], first_turn={"says": "drink"}).verdict == "pass"
    (finding,) = judge_expectations([], first_turn={"says": "goodbye"}).findings
    assert (finding.step, finding.at_ms, finding.heard, finding.expected) == (
        0,
        1700,
        REPLIES[0],
        "says: goodbye",
    )


def test_a_forbidden_phrase_fails_the_call():
    assert judge_expectations([], forbidden=["guaranteed refund"]).verdict == "pass"
    call = judge_expectations(
        [], create_call(["Hello.", "A Guaranteed-Refund!"]), forbidden=["guaranteed refund"]
    )
    assert (call.verdict, list_finding_kinds(call), call.findings[0].step) == (
        "fail",
        ["forbidden_phrase"],
        1,
    )


@pytest.mark.parametrize("kind", ["says", "never_says", "matches", "never_matches"])
def test_unchecked_expectation_never_passes(kind):
    untranscribed = create_call([None, None])
    assert judge_expectations({kind: "drink", "latency_max_ms": 1000}, untranscribed).verdict == "warn"
    assert judge_expectations({kind: "drink"}, untranscribed).verdict == "error"


def test_a_limit_on_stop_time_does_not_apply_without_an_interruption():
    call = judge_expectations({"barge_in_stop_ms": 500, "says": "drink"})
    assert (call.verdict, call.expectations[1].outcome) == ("pass", "not_applicable")


@pytest.mark.parametrize(("lag_ms", "verdict"), [(9, "fail"), (11, "error")])
def test_failure_explained_by_scheduling_lag_is_an_error(lag_ms, verdict):
    assert judge_expectations({"latency_max_ms": 890}, create_call(lag_ms=lag_ms)).verdict == verdict


def test_scheduling_lag_above_the_threshold_warns():
    call = judge_expectations({"latency_max_ms": 2000}, create_call(lag_ms=60))
    assert (call.verdict, list_finding_kinds(call)) == ("warn", ["rig_slipped"])


def test_a_stall_can_explain_a_missing_phrase_but_not_a_forbidden_one():
    stalled = create_call(pacing_max_ms=400)
    assert judge_expectations({"says": "tea"}, stalled).verdict == "error"
    assert judge_expectations({"says": "tea"}, stalled, forbidden=["drink"]).verdict == "fail"


def test_an_unreachable_agent_fails_with_that_finding_alone():
    finding = Finding(kind="unreachable", severity="fail", message="refused")
    call = create_call((), (), ended=Ending(by="agent", reason="unreachable"), findings=[finding])
    call = judge_expectations({"never_says": "free"}, call)
    assert (call.verdict, list_finding_kinds(call), call.expectations[0].outcome) == (
        "fail",
        ["unreachable"],
        "not_checked",
    )


def test_judging_is_idempotent():
    once = judge_expectations(
        {"says": "tea"}, create_call(findings=[Finding(kind="cut_off", severity="warn", message="")])
    )
    assert judge_expectations({"says": "tea"}, Call.model_validate_json(once.model_dump_json())) == once


def test_verdicts_rank_fail_error_warn_pass():
    assert [get_worst_verdict(["pass", "warn", "error", "fail"][:n]) for n in range(5)] == [
        "pass",
        "pass",
        "warn",
        "error",
        "fail",
    ]


def test_the_rules_composite_weighs_only_criteria_that_have_checks():
    score = compute_rules_score([("goal", True), ("goal", False), ("dialogue", True)])
    assert score.criteria == {"goal": 3, "dialogue": 5}
    assert score.composite == round((25 * 0.5 + 10) / 35 * 100, 1)


@given(st.lists(st.tuples(st.sampled_from(list(WEIGHTS)), st.booleans()), min_size=1))
def test_fixing_a_check_never_lowers_the_composite(checks):
    fixed = [(checks[0][0], True), *checks[1:]]
    assert 0 <= compute_rules_score(checks).composite <= compute_rules_score(fixed).composite <= 100


def create_call_with_tools(*tools, trace="whole"):
    """Each tool is (start_ms, end_ms, is_valid). The first reply lasts from 1700 to 3700 ms."""
    calls = [
        ToolCall(name="order", start_ms=start, end_ms=end, valid=valid, step=0, dead_air_ms=700)
        for start, end, valid in tools
    ]
    call = create_call(tool_calls=calls, tool_trace=trace)
    for turn in call.turns:
        turn.spans = [turn.span]
    return call


@pytest.mark.parametrize(
    ("tools", "verdict"),
    [
        ([(1200, 1300, True)], "pass"),
        ([(1200, 1300, False)], "fail"),
        ([(1200, 1300, False), (1400, 1500, True)], "warn"),
        ([(1200, 1300, False), (4000, 4100, True)], "fail"),
        ([(1800, 1900, False), (2500, 2600, True)], "warn"),  # during a filler
    ],
)
def test_invalid_arguments_are_a_hard_gate_once_the_agent_replies(tools, verdict):
    assert judge_expectations({"says": "drink"}, create_call_with_tools(*tools)).verdict == verdict


@pytest.mark.parametrize(
    ("kind", "passing", "failing"),
    [
        ("calls_tool", "order", "refund"),
        ("never_calls_tool", "refund", "order"),
        ("tool_latency_max_ms", 700, 690),
        ("tool_latency_p95_ms", 700, 690),
        ("tool_dead_air_ms", 700, 690),
        ("latency_p50_ms", 900, 890),  # of the second reply alone
    ],
)
def test_each_tool_expectation_passes_and_fails_as_specified(kind, passing, failing):
    call = create_call_with_tools((1200, 1300, True))
    assert (
        list_finding_kinds(judge_expectations({kind: passing}, call)),
        list_finding_kinds(judge_expectations({kind: failing}, call)),
    ) == ([], [kind])


@pytest.mark.parametrize(
    ("trace", "outcomes"), [("unreached", ["fail", "not_checked"]), ("partial", ["not_checked"] * 2)]
)
def test_absent_tool_call_is_not_checked_with_an_incomplete_trace(trace, outcomes):
    call = judge_expectations(
        {"calls_tool": "order", "never_calls_tool": "refund"}, create_call_with_tools(trace=trace)
    )
    assert [expectation.outcome for expectation in call.expectations] == outcomes


@pytest.mark.parametrize(("kind", "verdict"), [("cut_off", "fail"), ("audio_header", "warn")])
def test_a_warning_can_be_made_a_failure(kind, verdict):
    call = create_call(findings=[Finding(kind="cut_off", severity="warn", message="")])
    assert judge_expectations({"no_finding": kind}, call).verdict == verdict
