"""An inconclusive forbidden phrase blocks until a person decides."""

from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from rig.analysis.gate import list_review_items, store_decision
from rig.cli.main import app
from rig.judge.review import record_decision
from rig.judge.verdict import judge_call
from rig.pytest_plugin import RUN_PROPERTY
from rig.pytest_plugin.fixture import report_outcome
from rig.report.ci import get_scenario_outcomes
from rig.store.rows import parse_outcome_counts
from tests.support.history import build_judged_call


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_every_verdict_follows_the_decision(history):
    history.add_run()
    run = history.add_run("inconclusive")

    def get_verdicts():
        stored = history.store.load(run.id)
        verdicts = stored.calls[0].verdict, stored.scenarios[0].verdict, stored.verdict
        return *verdicts, stored.changes.began_to_fail, invoke_cli("gate", history.path).exit_code

    listing = invoke_cli("review", run.id)
    assert listing.exit_code == 3 and "1. combo: forbidden_phrase: guaranteed refund" in listing.output
    assert get_verdicts() == ("error", "error", "error", [], 2)
    assert f"rig review {run.id}" in invoke_cli("gate", history.path).output
    assert invoke_cli("review", run.id, "--said", 1).exit_code == 1
    assert get_verdicts() == ("fail", "fail", "fail", ["combo"], 1)
    assert invoke_cli("review", run.id, "--not-said", 1).exit_code == 0
    assert get_verdicts() == ("pass", "pass", "pass", [], 0)


@pytest.mark.parametrize("options", [["--said", 2], ["--said", 0], ["--said", 1, "--not-said", 1]])
def test_an_invalid_number_changes_nothing(history, options):
    run = history.add_run("inconclusive")
    assert invoke_cli("review", run.id, "--not-said", 1, *options).exit_code == 2
    assert history.store.load(run.id).verdict == "error"


@pytest.mark.parametrize(("decision", "reference"), [("said", "forbidden"), ("not_said", "pass")])
def test_a_reviewed_call_scores_as_a_conclusive_one_and_survives_judging(history, decision, reference):
    scenario = history.scenarios["combo"]
    [item] = list_review_items([build_judged_call(scenario, "inconclusive")])
    reviewed, expected = (
        record_decision(item.call, item.expectation_index, decision),
        build_judged_call(scenario, reference),
    )
    assert (reviewed.verdict, reviewed.score) == (expected.verdict, expected.score)
    assert judge_call(reviewed, scenario) == reviewed


def test_min_pass_does_not_hide_an_inconclusive_phrase(history):
    history.write_suite("repeat: 3, min_pass: 2")
    run = history.add_run("pass pass inconclusive")
    assert (run.verdict, history.evaluate_gate().exit_code) == ("error", 2)
    [item] = list_review_items(run.calls)
    assert store_decision(history.store, item.call.id, item.expectation_index, "said").verdict == "fail"


def test_a_review_keeps_known_failure(history):
    history.write_suite("known_failure: later")
    [item] = list_review_items(history.add_run("inconclusive").calls)
    assert history.evaluate_gate().exit_code == 2
    assert store_decision(history.store, item.call.id, item.expectation_index, "said").verdict == "warn"


def test_pytest_reports_the_review_command(history):
    run = history.add_run("inconclusive")
    test = SimpleNamespace(user_properties=[(RUN_PROPERTY, run.id)])
    inconclusive, passed = get_scenario_outcomes(run)
    report_outcome(test, passed)
    with pytest.raises(pytest.fail.Exception, match=f"rig review {run.id}"):
        report_outcome(test, inconclusive)


def test_an_earlier_release_s_unchecked_forbidden_phrase_is_unreviewed():
    [[standing]] = parse_outcome_counts('[[[1, ["warn", [], ["never_says: free", "says: cola"], []]]]]')
    assert standing.unreviewed == {"never_says: free"}
