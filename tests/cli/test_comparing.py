import json
from contextlib import closing, contextmanager

import pytest
from typer.testing import CliRunner

from rig.cli.main import app
from rig.store.store import Store
from tests.support.chat_agent import serve_chat_agent
from tests.support.runs import create_call, create_repeats, create_run
from tests.support.servers import serve_http

SWEEP = """
agent: {transport: chat, url: 'http://127.0.0.1:%d/v1'}
sweep: {parameters: {temperature: [2, 0, 1]}, scenarios: short}
scenarios:
  - {id: short, turns: [{say: Hello}], expect: [{says: welcome}]}
  - {id: long, turns: [{say: Goodbye}], expect: [{says: bye}]}
"""
JUDGED_SUITE = (
    "agent: {url: 'ws://x'}\nllm: {base_url: '%s', model: m}\nscenarios: [{id: a, turns: []}]\nforbidden: x"
)


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


def store_run(calls, suite_text="", **fields):
    record = create_run([], suite_path="/nowhere/suite.yaml", **fields)
    with closing(Store()) as store:
        store.add_run(record, suite_text)
        for position, stored_call in enumerate(calls):
            store.add_call(record.id, position, stored_call, None)
    return record.id


@contextmanager
def serve_sweep_agent(write_suite):
    """The agent answers correctly below temperature 2, and uses 400 tokens per answer."""

    def respond(request):
        text = "Welcome in" if json.loads(request.body)["temperature"] < 2 else "Purple monkey"
        usage = {"prompt_tokens": 390, "completion_tokens": 10}
        return 200, json.dumps({"choices": [{"message": {"content": text}}], "usage": usage})

    with serve_http(respond) as port:
        yield write_suite(SWEEP % port)


def test_sweep_ranks_points_within_token_cap(write_suite):
    with serve_sweep_agent(write_suite) as suite:
        assert "3 points, 3 calls" in invoke_cli("sweep", suite, "--dry-run").output
        rejected = invoke_cli("sweep", suite, "--max-tokens", 50)
        assert rejected.exit_code == 2 and "the first point would take about" in rejected.output
        result = invoke_cli("sweep", suite, "--max-tokens", 1100, "--json", "-")
    ranking = json.loads(result.stdout)
    assert (result.exit_code, ranking["stopped"], ranking["not_run"]) == (0, "token_cap", ["temperature=1"])
    best, worst = ranking["points"]
    assert (best["rank"], best["profile"]["parameters"], best["tokens"]) == (1, {"temperature": 0}, 400)
    [row] = json.loads(invoke_cli("compare", best["run"], worst["run"], "--json", "-").stdout)["scenarios"]
    assert (row["id"], row["comparable"], row["spread"] > 0) == ("short", True, True)
    assert (row["divergence"]["turn"], row["divergence"]["reason"]) == (1, "wording")


def test_a_sweep_stops_early_when_its_first_point_is_under_the_threshold(write_suite):
    with serve_sweep_agent(write_suite) as suite:
        result = invoke_cli("sweep", suite, "--stop-below", 90)
    assert result.exit_code == 1 and "Stopped early" in result.stdout and "2 points did not" in result.stdout


def test_compare_fails_on_regression_only_with_option():
    old = store_run(create_repeats("a", 6, 0, says=["Hi", "What can I get you?"]))
    new = store_run(create_repeats("a", 0, 6, says=["Hi", "[red]No\x1b[2J such luck"]))
    result = invoke_cli("compare", old, new)
    assert result.exit_code == 0 and "B is worse than A in pass rate" in result.stdout
    [side_by_side] = [line for line in result.stdout.splitlines() if line.startswith("> 2")]
    assert "turn 2: wording" in result.stdout and "a, turn 2: the wording" in result.stdout
    assert "What can I get you?" in side_by_side and r"[red]No\x1b[2J such luck" in side_by_side
    assert [
        invoke_cli("compare", *pair, "--fail-on-regression").exit_code for pair in ((old, new), (new, old))
    ] == [
        1,
        0,
    ]


def test_runs_that_cannot_be_compared_are_bad_input():
    first_run, second_run = (store_run([create_call(score=50, rubric=rubric)]) for rubric in ("v1", "v2"))
    for runs, cause in (
        ([first_run], "two runs"),
        ([first_run, second_run], "rubric"),
        ([first_run, store_run([])], "no calls"),
    ):
        result = invoke_cli("compare", *runs)
        assert result.exit_code == 2 and cause in result.output


def compare_with_analysis(answer, *options, **fields):
    with serve_chat_agent(lambda messages: answer) as (server, requests):
        text = JUDGED_SUITE % server["url"]
        runs = [
            store_run([create_call(score=score)], text, models={"judge": "m"}, **fields) for score in (90, 40)
        ]
        return json.loads(invoke_cli("compare", *runs, "--json", "-", *options).stdout), requests


def test_the_judges_model_writes_the_analysis_from_the_summary():
    comparison, [request] = compare_with_analysis("B scores 40 against 90.")
    assert comparison["analysis"] == {"text": "B scores 40 against 90.", "model": "m"}
    assert "mean score 40 of 100" in request["messages"][-1]["content"]


@pytest.mark.parametrize(("answer", "cause"), [("B is 37% worse.", "a figure, 37,"), (401, "401")])
def test_analysis_falls_back_when_model_invents_number_or_fails(answer, cause):
    comparison, _ = compare_with_analysis(answer)
    assert comparison["analysis"]["model"] is None and cause in comparison["notes"][-1]


def test_imported_run_or_no_model_skips_model_analysis():
    for comparison, requests in (
        compare_with_analysis("Hm.", imported=True),
        compare_with_analysis("Hm.", "--no-model"),
    ):
        assert (comparison["analysis"]["model"], requests) == (None, [])
