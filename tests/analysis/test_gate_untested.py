"""The gate does not pass an untested version."""

import json
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from rig.api.rerun import plan_rerun
from rig.cli.job import OutputOptions, run_and_report
from rig.cli.main import app
from rig.errors import BadInput
from rig.report.ci import render_junit_xml
from rig.suite.hashing import compute_legacy_scenario_hash, compute_scenario_hash
from rig.suite.loader import load_suite

A, B = "a" * 40, "b" * 40


@pytest.fixture
def invoke_cli(history, monkeypatch):
    monkeypatch.setenv("RIG_HOME", str(history.store.home))
    monkeypatch.setenv("COLUMNS", "400")
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("was_cleared", [False, True])
def test_a_resumed_run_neither_clears_a_newer_failure_nor_hides_the_run_that_did(history, was_cleared):
    history.write_suite("repeat: 2")
    old = history.add_run("pass", "", status="interrupted")
    history.add_run("fail fail")
    if was_cleared:
        history.add_run("pass pass")
    old.status, old.resumed_at = "running", datetime.now(UTC)
    history.store.update_run(old)
    history.store.add_call(old.id, 1, old.calls[0].model_copy(update={"id": "late"}), None)
    history.store.update_run(old.model_copy(update={"status": "finished"}))
    assert history.get_combo_entry().status == ("passed" if was_cleared else "failed")


@pytest.mark.parametrize("version", [{"commit": B}, {"label": "v2"}])
def test_version_that_skipped_check_does_not_clear_failure(history, version):
    failed = history.add_run("fail", commit=A)
    for outcome in ("error", "untranscribed"):
        history.add_run(outcome, **version)
        assert (history.evaluate_gate(**version).exit_code, history.get_combo_entry(**version).run) == (
            1,
            failed.id,
        )
    history.add_run(**version)
    history.add_run("fail", commit=A)
    assert history.evaluate_gate(**version).exit_code == 0


@pytest.mark.parametrize("status", ["running", "interrupted"])
def test_unfinished_run_does_not_open_gate(history, status):
    history.add_run(status=status, commit=A)
    assert [history.evaluate_gate().exit_code, history.evaluate_gate(commit=A).exit_code] == [2, 2]
    assert (history.evaluate_gate("warn").exit_code, history.get_combo_entry().status) == (0, "unsettled")
    history.add_run(commit=B)
    assert [history.evaluate_gate().exit_code, history.evaluate_gate(commit=A).exit_code] == [0, 2]


def test_known_failure_reports_waived_hard_gate(history):
    history.write_suite("known_failure: no sizes yet")
    assert "HARD GATE" not in render_junit_xml(history.add_run("fail")) + str(history.get_combo_entry().notes)
    run, expected = history.add_run("forbidden"), "HARD GATE through (forbidden_phrase: guaranteed refund)"
    assert f'message="a known failure that lets a {expected}' in render_junit_xml(run)
    assert expected in run.scenarios[0].note and expected in history.get_combo_entry().notes[0]
    assert history.evaluate_gate().exit_code == 0


WITH_VARIABLES = """
agent: {url: "ws://127.0.0.1:1/ws", parameters: {model: "${MODEL}"}}
scenarios:
  - id: hours
    context: {size: large, pass: "${PASS}"}
    turns: [say: A large combo.]
    expect: [says: "${OPENS}", never_says: "${API_KEY}"]
"""


def test_scenario_hash_uses_resolved_variables_except_secrets(tmp_path, monkeypatch):
    def compute_hash(**changed):
        defaults = {"MODEL": "small", "PASS": "first-pass", "OPENS": "nine", "API_KEY": "first-key"}
        for name, value in (defaults | changed).items():
            monkeypatch.setenv(name, value)
        source = load_suite(tmp_path / "suite.yaml", text=WITH_VARIABLES)
        return compute_scenario_hash(source.suite.resolve_scenario(source.suite.scenarios[0]), source)

    assert (
        compute_hash()
        == compute_hash(MODEL="large")
        == compute_hash(PASS="second-pass")
        == compute_hash(API_KEY="second-key")
    )
    assert compute_hash() != compute_hash(OPENS="eleven")


def test_a_run_with_the_earlier_kind_of_hash_can_be_repeated(history, monkeypatch):
    monkeypatch.setenv("WANTED", "drink")
    monkeypatch.setattr("tests.support.history.compute_scenario_hash", compute_legacy_scenario_hash)
    history.write_suite(says='"${WANTED}"')
    run = history.add_run(suite_path=str(history.path), options={"transcribe": False})
    plan, stored = plan_rerun(run.id, "combo", {}, None, history.store.home)
    assert plan.calls[0].scenario_hash != stored[0].scenario_hash


def test_stale_output_files_are_deleted_when_run_starts(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in ("run.json", "junit.xml", "step.md")]
    for path in paths:
        path.write_text("green")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(paths[2]))

    async def run_job(_):
        assert [path.exists() and path.read_text() for path in paths] == [False, False, "green"]
        raise BadInput("stop")

    with pytest.raises(BadInput):
        run_and_report(run_job, OutputOptions(*paths))


@pytest.mark.parametrize("invalid_option", ["--mode=", "--no-such-option"])
def test_usage_error_deletes_only_earlier_gate_result(history, invoke_cli, tmp_path, invalid_option):
    result_path, notes_path = tmp_path / "gate.json", tmp_path / "notes.json"
    notes_path.write_text("[1]")
    for json_option in (["--json", result_path], [f"--json={result_path}"], ["--json", notes_path]):
        result_path.write_text(history.evaluate_gate().model_dump_json(indent=1))
        assert invoke_cli("gate", "suite.yaml", invalid_option, *json_option).exit_code == 2
        assert result_path.exists() == (notes_path in json_option)
    assert notes_path.read_text() == "[1]"


def test_regression_check_requires_comparable_results(history, invoke_cli):
    def get_exit_code(*runs):
        return invoke_cli("compare", *(run.id for run in runs), "--fail-on-regression").exit_code

    good, errors = history.add_run(), history.add_run("error", "error")
    assert [
        get_exit_code(good, history.add_run()),
        get_exit_code(good, errors),
        get_exit_code(errors, good),
    ] == [0, 3, 3]
    assert get_exit_code(history.add_run(salad=""), history.add_run(combo="")) == 2
    assert invoke_cli("compare", good.id, errors.id).exit_code == 0


def test_the_gate_names_the_store_in_which_it_found_no_run(history, invoke_cli):
    assert str(history.store.home) in invoke_cli("gate", history.path).output


@pytest.mark.parametrize("mode", ["off", "warn"])
def test_non_blocking_gate_passes_when_evaluation_fails(history, invoke_cli, mode, monkeypatch):
    history.path.write_text(history.path.read_text().replace("burgers", '"${NOT_SET}"'))
    result = invoke_cli("gate", history.path, "--mode", mode, "--json", "-")
    assert result.exit_code == 0 and "NOT_SET" in json.loads(result.stdout)["trouble"]
    assert invoke_cli("gate", history.path).exit_code == 2
    history.write_suite()
    monkeypatch.setenv("RIG_HOME", str(history.path))
    assert [
        invoke_cli("gate", history.path, "--mode", gate_mode).exit_code for gate_mode in (mode, "block")
    ] == [0, 3]
