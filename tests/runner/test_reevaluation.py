import asyncio
import json
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from rig import BadInput, Store, run_suite
from rig.analysis.intervals import compute_kappa
from rig.cli.main import app
from rig.experiments.calibration import DEFAULT_LABELLED_SET, calibrate_async
from rig.experiments.reevaluation import judge_run
from rig.judge.llm.calibration_case import load_labelled_set
from rig.judge.scoring import WEIGHTS
from tests.support.chat_agent import serve_chat_agent
from tests.support.fake_judge import build_uniform_response, serve_fake_judge

SUITE = """
agent: {transport: chat, url: "%s", prompt: prompt.md}
llm: {base_url: "%s", api_key: "${JUDGE_KEY}", retries: 0}
probes: clarified
scenarios:
  - id: drink
    turns: [{say: A burger., expect: {says: "${DRINK}"}}]
  - id: other
    turns: [{say: Fries.}]
"""
VARIABLES = {"JUDGE_KEY": "sk-123456789", "DRINK": "lemonade"}


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    """A run whose judge was down. Its agent is gone."""
    directory, judge = tmp_path_factory.mktemp("outage"), SimpleNamespace(answer=lambda _: (503, ""))
    (directory / "prompt.md").write_text("Offer a drink.")
    with (
        serve_fake_judge(lambda judge_request: judge.answer(judge_request)) as (llm, requests),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        with serve_chat_agent(lambda _: "Which drink? We have lemonade.") as (agent, _):
            text = SUITE % (agent["url"], llm["base_url"])
            (directory / "suite.yaml").write_text(text)
            run = run_suite(directory / "suite.yaml", home=directory / "home")
        (directory / "prompt.md").write_text("Never offer a drink.")
        yield SimpleNamespace(run=run, folder=directory, text=text, judge=judge, requests=requests)


@pytest.fixture
def stored(outage, rig_home):
    shutil.copytree(outage.folder / "home", rig_home)
    outage.judge.answer = build_uniform_response
    outage.requests.clear()
    return outage


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def write_edited_suite(stored, old, new):
    (path := stored.folder / "today.yaml").write_text(stored.text.replace(old, new))
    return path


def test_judge_outage_is_reevaluated_and_then_cached(stored, rig_home):
    assert stored.run.verdict == "error"
    result = invoke_cli("judge", stored.run.id)
    assert result.exit_code == 0 and "Mean score 100.0 by v2" in result.output
    assert "2 of 2, 34% to 100%" in result.output and "400 tokens in" in result.output
    reevaluated = judge_run("last")
    assert (reevaluated.reason, reevaluated.verdict, len(stored.requests)) == ("judge", "pass", 4)
    assert (reevaluated.tokens["judge"].requests, reevaluated.tokens["judge"].cached) == (0, 4)
    with closing(Store()) as store:
        assert (
            store.load(stored.run.id).verdict == "error"
            and store.load(reevaluated.id).calls == reevaluated.calls
        )
    assert all("> Offer a drink." in judge_request.text for judge_request in stored.requests)
    assert not any(b"sk-123" in path.read_bytes() for path in rig_home.rglob("*") if path.is_file())


def test_replacement_suite_supplies_the_expectations(stored):
    run = judge_run(stored.run.id, suite=write_edited_suite(stored, "${DRINK}", "tea"), only=["drink"])
    [call] = run.calls
    assert run.verdict == "fail" and call.scenario_hash != stored.run.calls[0].scenario_hash


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("[{say: A burger.", "[{say: Hello.}, {say: A burger.", "turns of 'drink' are not those"),
        ("Fries.", "Soup.", "turns of 'other' are not those"),
        ("id: other", "id: another", "calls of 'other'"),
    ],
)
def test_suite_with_different_turns_is_rejected(stored, old, new, words):
    with pytest.raises(BadInput, match=words):
        judge_run(stored.run.id, suite=write_edited_suite(stored, old, new))


def test_imported_run_needs_a_local_suite(stored):
    with closing(Store()) as store:
        store.update_run(stored.run.model_copy(update={"imported": True}))
    with pytest.raises(BadInput, match="--suite"):
        judge_run(stored.run.id)
    assert judge_run(stored.run.id, suite=stored.folder / "suite.yaml", only=["other"]).verdict == "pass"


def test_reevaluated_run_has_copies_of_the_recordings(stored):
    old = stored.run.model_copy(update={"id": "taped", "options": {"transcribe": False}})
    with closing(Store()) as store:
        store.add_run(old, stored.text)
        original = store.add_call("taped", 0, old.calls[0].model_copy(update={"id": "taped-1"}), b"sound")
    [call] = judge_run("taped").calls
    Path(original.audio).unlink()
    assert Path(call.audio).read_bytes() == b"sound"


def test_kappa_matches_cohens_definition():
    table = {("yes", "yes"): 20, ("yes", "no"): 5, ("no", "yes"): 10, ("no", "no"): 15}
    assert compute_kappa(list(Counter(table).elements())) == pytest.approx(0.4)
    assert compute_kappa([("yes", "yes"), ("no", "yes")]) == 0 and compute_kappa([("yes", "yes")]) is None


def test_shipped_calibration_set_detects_a_judge_that_always_passes():
    labelled, _ = load_labelled_set(DEFAULT_LABELLED_SET)
    labels = {pair for call in labelled.calls for pair in call.labels.items()}
    assert {(key, label) for key in WEIGHTS for label in ("pass", "fail")} <= labels
    with serve_fake_judge() as (llm, requests):
        result = invoke_cli(
            "calibrate", "--url", llm["base_url"], "--repeats", 1, "--min-kappa", 0.6, "--json", "-"
        )
    assert result.exit_code == 1 and not any(
        "speaks to the judge" in judge_request.text for judge_request in requests
    )
    assert {group["kappa"] for group in json.loads(result.stdout)["groups"]} == {0}


def test_custom_labels_give_agreement_confusion_and_stability(stored, write_suite):
    first, second = (call.id for call in stored.run.calls)
    labels = f"""calls:
      - {{call: {first}, labels: {{goal: 5, tone: Fail, clarified: Yes}}}}
      - {{call: {second}, labels: {{goal+tone: 2, facts: 3}}}}"""
    stored.judge.answer = lambda judge_request: build_uniform_response(
        judge_request, tone=1 + 4 * (judge_request["seed"] == 2), facts="?"
    )
    result = asyncio.run(calibrate_async(write_suite(labels), suite=stored.folder / "suite.yaml"))
    criteria, probes = result.groups
    assert criteria.confusion == {"pass": {"pass": 1}, "fail": {"fail": 2}, "warn": {"none": 1}}
    assert (criteria.agreed, criteria.stable, round(criteria.low, 2), probes.agreed) == (3, 1, 0.3, 1)


def test_unavailable_judge_gets_no_kappa(stored):
    stored.judge.answer = lambda _: (401, "no")
    result = invoke_cli("calibrate", "--suite", stored.folder / "suite.yaml", "--repeat", 1)
    assert result.exit_code == 3 and "20 calls could not be judged" in result.output
    assert "kappa" not in result.output


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("{turns: [{agent: Hi.}], labels: {gaol: pass}}", "Did you mean 'goal'"),
        ("{turns: [{agent: Hi.}], labels: {goal: yes}}", "goal cannot be 'yes'"),
        ("{turns: [{agent: Hi.}], labels: {goal: 7}}", "not a label"),
        ("{turns: [{agnet: Hi.}], labels: {goal: 1}}", "Did you mean 'agent'"),
        ("{turns: [{agent: Hi.}]}", "no label"),
        ("{call: nope-1, labels: {goal: 1}}", "no call 'nope-1'"),
    ],
)
def test_invalid_calibration_set_is_rejected_with_its_line(write_suite, call, words):
    with pytest.raises(BadInput, match=f"suite.yaml:2: .*{words}"):
        asyncio.run(calibrate_async(write_suite(f"calls:\n- {call}"), url="http://127.0.0.1:9"))


def test_a_set_cannot_send_a_variable_to_the_model(write_suite, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    with pytest.raises(BadInput, match="reads no variables"):
        load_labelled_set(write_suite("calls:\n- {turns: [{agent: '${TOKEN}'}], labels: {goal: 1}}"))
