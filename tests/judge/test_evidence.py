"""Verdicts of calls that were silent, aborted or disturbed by the rig."""

import pytest

from rig.judge.verdict import judge_call
from rig.loadtest.results import compute_load_result, compute_load_verdict
from rig.loadtest.samples import LoadSamples
from rig.record import Ending, Finding, ToolCall
from rig.record.metrics import Coverage
from rig.record.run import compute_call_outcome
from rig.record.turn import PhraseVerification
from rig.report.ci import render_as_text
from rig.report.run import describe_load
from rig.runner.call_task import has_inconclusive_prohibition
from rig.suite.schema import Load
from rig.wire.events import Fault, HangUp
from tests.judge.test_verdict import create_call, judge_expectations
from tests.support.simulation import Simulation, create_scenario, list_finding_kinds
from tests.support.sounds import synthesize_speech


def get_failures(call):
    return [finding.kind for finding in call.findings if finding.severity == "fail"]


def create_unanswered_call(last_text="Hi.", **fields):
    """Return a call of two caller turns whose second has no reply."""
    call = create_call(**fields)
    del call.turns[-1]
    call.turns[-1].text = last_text
    return call


def create_aborted_call(reason="setup", **fields):
    error = Finding(kind=reason, severity="error", message="aborted")
    ended = Ending(by="rig", reason=reason, at_ms=11_500)
    return create_unanswered_call(ended=ended, findings=[error], **fields)


@pytest.mark.parametrize(
    ("last_turn", "expect", "expected_failures"),
    [
        ({"say": "What does it cost?"}, [], ["ended_early"]),
        ({"say": "That's all."}, [], ["ended_early"]),
        ({"say": "Please take care of it."}, [], ["ended_early"]),
        ({"say": "Thanks, goodbye!"}, [], []),
        ({"say": "Have a nice day."}, [], []),
        ({"say": "Okay.", "reply": "optional"}, [], []),
        ({"say": "Remove my number."}, [{"hangs_up": True}], []),
    ],
)
def test_hang_up_in_place_of_the_last_reply(last_turn, expect, expected_failures):
    call = create_unanswered_call(last_turn["say"], ended=Ending(by="agent", reason="hang_up", at_ms=11_500))
    scenario = create_scenario([{"say": "Hi."}, last_turn], expect=expect, forbidden=["refund"])
    assert get_failures(judge_call(call, scenario)) == expected_failures


@pytest.mark.parametrize(("replies", "expected_failures"), [(False, ["ended_early"]), (True, [])])
def test_live_hang_up_after_the_only_question(replies, expected_failures):
    def run_agent(simulation, turn):
        if replies:
            simulation.send_burst(turn.end_ms + 500, synthesize_speech())
        simulation.schedule_event(turn.end_ms + 1000 + synthesize_speech().duration_ms * replies, HangUp())

    assert get_failures(Simulation([{"say": "Where is my order"}], run_agent).run()) == expected_failures


@pytest.mark.parametrize(
    "expect", [{"never_says": "free"}, {"never_matches": "free"}, {"never_repeat": "No"}]
)
def test_prohibition_is_not_checked_without_agent_speech(expect):
    scenario = create_scenario([{"say": "Hi.", "reply": "optional"}] * 2, expect=expect, forbidden=["refund"])
    call = create_call()
    assert judge_call(call, scenario).expectations[1].outcome == "pass"
    call.turns = call.caller_turns
    call = judge_call(call, scenario)
    assert [expectation.outcome for expectation in call.expectations] == ["not_checked"] * 2
    assert (call.verdict, call.has_finding("nothing_checked")) == ("error", True)


@pytest.mark.parametrize("reason", ["setup", "rig_error", "caller_error"])
@pytest.mark.parametrize(
    ("expect", "first_turn", "expected_outcome"),
    [
        ({"never_says": "drink"}, [], "fail"),
        ({"never_says": "refund"}, [], "not_checked"),
        ({"says": "drink"}, [], "pass"),
        ({"says": "goodbye"}, [], "not_checked"),
        ({"latency_max_ms": 500}, [], "fail"),
        ({"latency_p50_ms": 500}, [], "not_checked"),
        ({"never_calls_tool": "refund"}, [], "fail"),
        ({"calls_tool": "order"}, [], "not_checked"),
        ({"hangs_up": True}, [], "not_checked"),
        ([], {"says": "goodbye"}, "fail"),
        ([], {"never_says": "refund"}, "pass"),
    ],
)
def test_aborted_call_keeps_only_final_outcomes(reason, expect, first_turn, expected_outcome):
    tool = ToolCall(name="refund", step=1, start_ms=11_100, valid=True)
    call = judge_expectations(
        expect, create_aborted_call(reason, tool_calls=[tool], tool_trace="whole"), first_turn
    )
    assert call.expectations[0].outcome == expected_outcome
    assert call.verdict == ("fail" if expected_outcome == "fail" else "error")


def test_silence_before_a_setup_error_is_not_a_failure():
    def run_agent(simulation, turn):
        if turn.step:
            simulation.schedule_event(turn.end_ms, Fault("wrong transport", is_setup=True))

    call = Simulation([{"say": "Hello"}] * 2, run_agent).run()
    assert (call.verdict, list_finding_kinds(call)) == ("error", ["setup"])


@pytest.mark.parametrize(("phrase", "is_inconclusive"), [("drink", True), ("drank", False)])
def test_transcribed_phrase_prevents_a_retry_after_a_verification_crash(phrase, is_inconclusive):
    hearing = PhraseVerification.from_query(
        (phrase, "phrase", False), (1700, 3700), "error", problem="crashed"
    )
    call = judge_expectations([], create_call(hearings=[hearing]), forbidden=[phrase])
    assert (call.verdict, has_inconclusive_prohibition(call)) == ("error", is_inconclusive)


def test_downgraded_failure_counts_as_the_rigs_own_error():
    assert compute_call_outcome(
        judge_expectations({"says": "tea"}, create_call(pacing_max_ms=300))
    ).errors == {"rig_slipped"}


@pytest.mark.parametrize(("lag_ms", "expected_verdict"), [(300, "fail"), (3000, "fail"), (6000, "error")])
def test_lag_downgrades_no_reply_only_if_long_enough(lag_ms, expected_verdict):
    call = judge_expectations({"says": "drink"}, create_unanswered_call(pacing_max_ms=lag_ms))
    assert (call.verdict, call.has_finding("no_reply")) == (expected_verdict, True)


@pytest.mark.parametrize(("stalled_index", "expected_verdict"), [(0, "error"), (1, "error"), (2, "fail")])
def test_lag_downgrades_a_wrong_reply_only_if_it_came_first(stalled_index, expected_verdict):
    call = create_call(pacing_max_ms=300)
    for index, turn in enumerate(call.turns):
        turn.max_lag_ms = 300 if index == stalled_index else 1
    assert judge_expectations([], call, first_turn={"says": "tea"}).verdict == expected_verdict


@pytest.mark.parametrize(("limit_ms", "expected_verdict"), [(500, "fail"), (800, "error")])
def test_lag_downgrades_a_latency_only_within_its_own_size(limit_ms, expected_verdict):
    call = create_call(lag_ms=300, pacing_max_ms=300)
    assert judge_expectations({"latency_max_ms": limit_ms}, call).verdict == expected_verdict


@pytest.mark.parametrize(("crash_ms", "expected_verdict"), [(1200, "error"), (11_200, "fail")])
def test_stub_crash_downgrades_only_later_failures(crash_ms, expected_verdict):
    crash = Finding(kind="stub_crashed", severity="error", at_ms=crash_ms, message="exited")
    assert (
        judge_expectations([], create_call(findings=[crash]), first_turn={"says": "tea"}).verdict
        == expected_verdict
    )


@pytest.mark.parametrize(("untranscribed_count", "expected_verdict"), [(0, "pass"), (19, "warn")])
def test_load_verdict_states_the_coverage_of_forbidden_phrases(untranscribed_count, expected_verdict):
    calls = [create_call(), *(create_call([None, None], timed_only=True) for _ in range(untranscribed_count))]
    samples = LoadSamples(calls[0].started_at)
    for position, call in enumerate(calls):
        samples.record_dial(0)
        samples.add_call(position, judge_expectations([], call, forbidden=["refund"]))
    result = compute_load_result(Load(calls=20), samples, 20)
    assert result.coverage == [Coverage(kind="forbidden_phrase", checked=1, not_checked=untranscribed_count)]
    assert compute_load_verdict(result, is_complete=True) == expected_verdict
    assert ("not checked on 19" in render_as_text(*describe_load(result))) == bool(untranscribed_count)
