"""The gate and the change history, on a real store."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from rig.analysis.changes import compute_state
from rig.analysis.gate import build_history_key, find_failing_scenarios
from rig.record import Score, ToolCall
from rig.record.comparison import ProfileVersion
from rig.record.run import Changes, compute_call_outcome, count_outcomes
from rig.store.results import StoredResult
from tests.support.history import build_judged_call

FAST = ProfileVersion(name="fast", version="1", parameters={})
A, B = "a" * 40, "b" * 40


def test_block_mode_blocks_until_pass_and_warn_mode_only_reports(history):
    history.add_run()
    assert (history.evaluate_gate().decision, history.evaluate_gate().exit_code) == ("go", 0)
    failed = history.add_run("fail", commit=A, label="v2")
    failed_entry = history.get_combo_entry()
    assert (history.evaluate_gate().decision, history.evaluate_gate().exit_code) == ("blocked", 1)
    assert (failed_entry.run, failed_entry.commit, failed_entry.at) == (failed.id, A, failed.started_at)
    assert failed_entry.failed == ["says: drink"]
    assert (history.evaluate_gate("warn").exit_code, history.evaluate_gate("warn").scenarios[0]) == (
        0,
        failed_entry,
    )
    passed = history.add_run(salad="")
    assert (history.evaluate_gate().decision, history.get_combo_entry().run) == ("go", passed.id)


NON_CLEARING_RUNS = {
    "the rig's error": {"combo": "error"},
    "an error among passes": {"combo": "pass error"},
    "no transcript": {"combo": "untranscribed"},
    "no transcript of one repeat": {"combo": "pass untranscribed"},
    "other scenarios": {"combo": ""},
    "interrupted": {"status": "interrupted"},
    "under way": {"status": "running"},
    "another profile": {"profile": FAST},
    "another agent": {"agent": "pizza"},
    "another transport": {"transport": "chat"},
    "imported": {"imported": True},
    "begun before the failure": {"started_at": datetime(2019, 1, 1, tzinfo=UTC)},
} | {
    reason: {"reason": reason}
    for reason in ("rerun", "shrink", "stress", "sweep", "judge", "checkup", "import", "load")
}


def test_only_finished_run_that_repeats_check_clears_failure(history):
    failed = history.add_run("fail")
    for name, run in NON_CLEARING_RUNS.items():
        assert not (history.add_run(**run).changes or Changes()).recovered, name
        assert (history.evaluate_gate().decision, history.get_combo_entry().run) == ("blocked", failed.id), (
            name
        )
    history.add_run(reason="drift")
    assert history.evaluate_gate().decision == "go"


def test_only_agent_failure_in_gated_run_blocks(history):
    passed = history.add_run()
    for name, run in NON_CLEARING_RUNS.items():
        if "status" not in run:
            history.add_run(**{"combo": "fail"} | run)
            assert history.evaluate_gate().decision == "go", name
        if name == "the rig's error":
            assert (
                history.get_combo_entry().run == passed.id
                and "own error" in history.get_combo_entry().notes[0]
            )


@pytest.mark.parametrize("status", ["interrupted", "running"])
def test_a_failure_counts_though_its_run_never_finished(history, status):
    history.add_run()
    history.add_run("fail", "", status=status)
    assert history.evaluate_gate().decision == "blocked"


def test_untranscribed_run_clears_only_evaluated_checks(history):
    history.add_run("slow")
    history.add_run("untranscribed")
    assert (history.get_combo_entry().status, history.get_combo_entry().failed) == ("unsettled", [])
    first = history.add_run("fail")
    history.add_run("untranscribed_slow")
    history.add_run("untranscribed")
    assert (history.get_combo_entry().run, history.get_combo_entry().failed) == (first.id, ["says: drink"])
    history.add_run("slow")
    history.add_run("untranscribed")
    assert (history.get_combo_entry().status, history.get_combo_entry().failed) == ("unsettled", [])


def test_a_call_that_never_connected_clears_no_earlier_failure(history):
    history.add_run("forbidden")
    history.add_run("unreachable")
    history.add_run("untranscribed")
    assert history.get_combo_entry().failed == ["forbidden_phrase: guaranteed refund"]


def test_an_invalid_tool_call_is_not_cleared_by_a_run_that_reached_no_stub(history):
    bad = ToolCall(name="order", valid=False, start_ms=1100, end_ms=1200)
    history.add_run([{"tool_calls": [bad], "tool_trace": "whole"}])
    history.add_run([{"tool_trace": "unreached"}])
    assert history.get_combo_entry().failed == ["invalid_tool_call"]
    history.add_run([{"tool_trace": "whole"}])
    assert history.get_combo_entry().status == "passed"


@pytest.mark.parametrize("kind", ["safety", "low_score"])
def test_llm_failure_is_cleared_only_by_complete_score(history, kind):
    call = build_judged_call(history.scenarios["combo"])
    failure = compute_call_outcome(call)._replace(verdict="fail", failed=frozenset([kind]))
    failed = StoredResult("1", call.started_at, True, [{failure: 1}])

    def is_cleared(score, by_model=True):
        later = replace(failed, outcome_counts=count_outcomes([call.model_copy(update={"score": score})]))
        return not compute_state([failed, later], None, by_model=by_model).failures

    assert is_cleared(Score(rubric="v2", composite=80))
    assert not is_cleared(Score(rubric="v2", composite=80, partial=True))
    assert not is_cleared(call.score)
    assert is_cleared(call.score, by_model=False)


def test_too_few_repeats_do_not_clear_failure(history):
    history.write_suite("repeat: 3")
    history.add_run("pass pass fail")
    history.add_run("pass")
    assert history.get_combo_entry().status == "failed" and "1 of the 3" in history.get_combo_entry().notes[0]
    history.write_suite("repeat: 3, min_pass: 2")
    assert history.get_combo_entry().status == "passed"
    history.add_run("pass fail fail")
    history.add_run("pass")
    assert history.get_combo_entry().status == "failed" and "too few" in history.get_combo_entry().notes[0]
    history.add_run("pass fail pass")
    assert history.get_combo_entry().status == "passed"
    history.add_run("pass forbidden pass")
    assert history.get_combo_entry().status == "failed"


def test_raising_repeat_does_not_bring_an_old_failure_back(history):
    history.add_run("fail")
    history.add_run("pass")
    history.write_suite("repeat: 5")
    assert history.get_combo_entry().status == "passed"


def test_known_failure_follows_current_suite(history):
    history.add_run("fail")
    history.write_suite("known_failure: no sizes yet")
    assert (history.evaluate_gate().decision, history.get_combo_entry().status) == ("go", "known_failure")
    history.add_run("fail")
    history.write_suite()
    assert history.evaluate_gate().decision == "blocked"
    history.write_suite("known_failure: no sizes yet")
    history.add_run()
    assert "Remove its known_failure" in history.get_combo_entry().notes[0]


def test_only_rig_errors_pass_gate_as_inconclusive(history):
    errored = history.add_run("error")
    assert (history.evaluate_gate().exit_code, history.get_combo_entry().status) == (0, "inconclusive")
    assert history.get_combo_entry().run == errored.id


def test_edited_scenario_counts_as_never_run(history):
    assert (history.evaluate_gate().exit_code, history.evaluate_gate("warn").exit_code) == (2, 0)
    history.add_run("fail")
    history.write_suite(says="beverage")
    assert [entry.status for entry in history.evaluate_gate().scenarios] == ["never_run", "passed"]
    assert history.evaluate_gate().exit_code == 2
    history.add_run("", "fail")
    assert history.evaluate_gate().exit_code == 1


def test_gate_filters_by_commit_label_or_profile(history):
    history.add_run(commit=A, label="v1")
    history.add_run("fail", commit=B, label="v2")
    history.add_run(commit=B, dirty=True)
    history.add_run(commit=B, label="v2", status="running")
    history.add_run("fail", profile=FAST)
    filter_sets = [{}, {"commit": A}, {"commit": B}, {"commit": "c" * 40}, {"label": "v1"}, {"label": "v2"}]
    assert [history.evaluate_gate(**filters).exit_code for filters in filter_sets] == [0, 0, 1, 2, 0, 1]
    assert history.evaluate_gate(profile="fast").exit_code == 1


def test_a_failure_found_by_resuming_is_newer_than_the_runs_in_between(history):
    old = history.add_run("", status="interrupted")
    failed = history.add_run("fail").calls[0]
    history.add_run()
    old.status, old.resumed_at = "running", datetime.now(UTC)
    history.store.update_run(old)
    history.store.add_call(old.id, 1, failed.model_copy(update={"id": "late"}), None)
    assert (history.get_combo_entry().status, history.get_combo_entry().run) == ("failed", old.id)


def test_each_run_shows_what_began_to_fail_recovered_and_is_new(history):
    assert history.add_run(salad="").changes == Changes(new=["combo"])
    assert history.add_run("fail").changes == Changes(began_to_fail=["combo"], new=["salad"])
    assert history.add_run("error", "").changes == Changes()
    assert history.add_run("fail").changes == Changes()
    assert history.add_run("pass", "slow").changes == Changes(began_to_fail=["salad"], recovered=["combo"])
    history.write_suite(says="which")
    assert history.add_run(salad="").changes == Changes(edited=["combo"])


def test_failed_option_selects_failed_and_inconclusive_scenarios_after_edit(history):
    def select_scenarios():
        return find_failing_scenarios(history.store, history.source, build_history_key(history.source))

    assert select_scenarios() is None
    history.add_run()
    assert select_scenarios() == []
    history.add_run("fail", "error")
    assert select_scenarios() == ["combo", "salad"]
    history.add_run("")
    history.write_suite(says="beverage")
    assert select_scenarios() == ["combo"]
    history.write_suite("known_failure: later")
    assert select_scenarios() == []
