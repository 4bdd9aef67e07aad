"""Included files, single-scenario files and drafts."""

from contextlib import closing
from pathlib import Path

import pytest

import rig
from rig.analysis.gate import evaluate_gate
from rig.api.rerun import plan_rerun
from rig.errors import BadInput
from rig.experiments.reevaluation import load_run_suite
from rig.runner.plan import make_plan
from rig.store.store import Store
from rig.suite.loader import load_suite
from tests.support.chat_agent import serve_chat_agent

SUITE = "agent: {url: ws://127.0.0.1:9}\ninclude: [cases/*.yaml]\n"
SINGLE_SCENARIO = "# Its own file.\nturns:\n  - say: Hello.\nexpect: [{says: hello}]\n"
MULTIPLE_SCENARIOS = """\
matchers: {polite: {says: hello}}
scenarios:
  - {id: second, turns: [{say: Hi.}], expect: polite}
  - {id: later, turns: [{say: Hi.}], expect: [cart], draft: [brands/b/evaluationMatchers/cart]}
"""


@pytest.fixture
def suite(write_suite, tmp_path):
    (tmp_path / "cases").mkdir()
    write_suite(SINGLE_SCENARIO, "cases/alone.yaml")
    write_suite(MULTIPLE_SCENARIOS, "cases/several.yaml")
    return write_suite(SUITE)


def compute_hashes(path, **options):
    return {call.scenario.id: call.scenario_hash for call in make_plan(load_suite(path, **options)).calls}


def test_hash_is_the_same_standalone_included_and_inline(suite, write_suite):
    alone = compute_hashes(suite.parent / "cases/alone.yaml", agent={"url": "ws://127.0.0.1:9"})
    scenario = "{id: alone, turns: [{say: Hello.}], expect: [{says: hello}]}"
    inline = compute_hashes(
        write_suite(f"agent: {{url: ws://127.0.0.1:9}}\nscenarios: [{scenario}]", "other.yaml")
    )
    assert alone == inline == {"alone": compute_hashes(suite)["alone"]}


def test_paths_are_relative_to_the_included_file(suite, write_suite):
    write_suite("turns: [{audio: a.wav}]\nbefore_call: h.py:f\nforbidden: [a.wav]", "cases/alone.yaml")
    scenario = load_suite(suite).suite.scenarios[0]
    assert scenario.turns[0].audio == suite.parent / "cases/a.wav"
    assert (scenario.before_call, scenario.forbidden) == ("cases/h.py:f", ["a.wav"])


@pytest.mark.parametrize(
    ("name", "text", "line", "message"),
    [
        ("alone", SINGLE_SCENARIO.replace("say:", "sya:"), 3, "Did you mean 'say'"),
        ("alone", SINGLE_SCENARIO.replace("Hello.", "Note: this"), 3, "not valid YAML"),
        ("alone", SINGLE_SCENARIO + "voice: kristn\n", 5, "Did you mean 'kristin'"),
        (
            "several",
            MULTIPLE_SCENARIOS.replace("expect: polite", "expect: polit"),
            3,
            "Did you mean 'polite'",
        ),
        ("several", MULTIPLE_SCENARIOS.replace("second", "alone"), 3, "two scenarios have the id"),
        ("several", MULTIPLE_SCENARIOS.replace("says", "sayz"), 1, "Did you mean 'says'"),
        ("several", MULTIPLE_SCENARIOS + "forbidden: [free]\n", 5, "would reach no scenario"),
        ("several", MULTIPLE_SCENARIOS + "include: x.yaml\n", 5, "cannot include others"),
        ("third", "\nmatchers: {polite: {says: bye}}", 2, "several.yaml has another matcher named 'polite'"),
    ],
)
def test_error_in_included_file_names_that_file_and_line(suite, write_suite, name, text, line, message):
    path = write_suite(text, f"cases/{name}.yaml")
    with pytest.raises(BadInput) as raised:
        make_plan(load_suite(suite))
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert message in str(raised.value)


def test_included_agent_is_ignored_and_its_credentials_masked(suite, write_suite):
    write_suite(
        SINGLE_SCENARIO + "agent: {url: 'ws://127.0.0.1:8/?key=typed-key', auth_token: typed-token}",
        "cases/alone.yaml",
    )
    loaded = load_suite(suite)
    assert loaded.suite.agent.url == "ws://127.0.0.1:9"
    assert "Its own file" in loaded.stored_text and "typed-" not in loaded.stored_text


def test_include_without_matches_is_rejected(write_suite):
    with pytest.raises(BadInput, match=r"suite.yaml:2: include: no file matches cases/\*.yaml"):
        load_suite(write_suite(SUITE))


def test_suite_of_drafts_neither_runs_nor_passes_the_gate(suite, write_suite):
    write_suite("agent: {url: ws://127.0.0.1:9}\nscenarios: [{id: a, turns: [], draft: cart}]")
    with pytest.raises(BadInput, match="'a' is a draft, which lacks cart"):
        make_plan(load_suite(suite))
    with closing(Store()) as store:
        assert evaluate_gate(store, load_suite(suite), "block").decision == "no_run"


def test_run_stores_included_files_and_lists_drafts(suite):
    with serve_chat_agent(lambda _: "Hello there.") as (agent, _):
        run = rig.run_suite(suite, agent=agent)
    assert ([call.scenario for call in run.calls], run.verdict) == (["alone", "second"], "pass")
    assert "Skipped as drafts: later." in run.notes[0]
    with closing(Store()) as store:
        gate = evaluate_gate(store, load_suite(suite, agent), "block")
        assert (gate.decision, [scenario.status for scenario in gate.scenarios]) == (
            "go",
            ["passed", "passed", "draft"],
        )

        stored_text = store.load_suite_text(run.id)
        Path(suite.parent, "cases/alone.yaml").write_text(SINGLE_SCENARIO.replace("Hello.", "Bye."))
        assert load_suite(suite).stored_text != stored_text  # so the run could not be resumed
        assert evaluate_gate(store, load_suite(suite, agent), "block").decision == "no_run"
        Path(suite.parent, "cases/several.yaml").unlink()
        assert load_run_suite(run, store, None).suite.scenarios[0].turns[0].say == "Hello."
    plan, _ = plan_rerun(run.id, None, {}, None, None)
    assert [call.scenario_hash for call in plan.calls] == [call.scenario_hash for call in run.calls]
