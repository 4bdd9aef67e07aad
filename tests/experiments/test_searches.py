"""`rig rerun`, `rig shrink` and `rig stress`, run against a mock chat agent with no latency."""

import json
from contextlib import ExitStack
from itertools import count

import pytest

from tests.support.chat_agent import serve_chat_agent, take_order
from tests.support.command import run_rig

SUITE = """\
agent: {transport: chat, url: "${AGENT_URL}"}   # a comment to keep
stubs:
  tools:
    place_order: {response: {order_id: A17}, latency_ms: [1, 5]}
    look_up: {response: {}, error_rate: 0.5}
scenarios:
  - id: order
    faults: {place_order: {fail_first: 1}}
    turns:
      - say: Hello there.
      - say: A cheeseburger, please.
      - say: What a nice day it is today.
        noise: {text: 1}
      - say: That is all.
      - say: Goodbye.
    expect: [{says: A17}, {says: anything else}]
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    def start(answer=take_order, suite=SUITE):
        agent, _ = stack.enter_context(serve_chat_agent(answer))
        monkeypatch.setenv("AGENT_URL", agent["url"])
        monkeypatch.chdir(tmp_path)
        (tmp_path / "suite.yaml").write_text(suite)

    with ExitStack() as stack:
        yield start


def extract_stimulus(result):
    calls = json.loads(result.stdout)["calls"]
    return [
        (
            [item["text"] for item in call["turns"]],
            [(item["fault"], item["added_latency_ms"]) for item in call["tool_calls"]],
        )
        for call in calls
    ]


def test_rerun_reproduces_noise_and_faults_without_the_suite_file(project, tmp_path):
    project()
    first = run_rig("run", "suite.yaml", "--seed", 5, "--repeat", 3, "--json", "-")
    other = run_rig("run", "suite.yaml", "--seed", 6, "--repeat", 3, "--json", "-")
    (tmp_path / "suite.yaml").unlink()
    rerun = run_rig("rerun", json.loads(first.stdout)["id"], "--json", "-")
    assert extract_stimulus(rerun) == extract_stimulus(first) != extract_stimulus(other)
    failure = next(
        finding
        for finding in json.loads(rerun.stdout)["calls"][0]["findings"]
        if finding["severity"] == "fail"
    )
    assert "place_order: status 500" in failure["preceded_by"][-1]


def test_shrink_keeps_required_turns_and_condition(project, tmp_path):
    project()
    assert run_rig("run", "suite.yaml").returncode == 1
    result = run_rig("shrink", "last", "order")
    assert (result.returncode, "with 2 turns of 5 and 1 condition" in result.stdout) == (0, True), (
        result.stdout
    )
    text = (tmp_path / "suite.order.shrunk.yaml").read_text()
    assert "${AGENT_URL}" in text and "a comment to keep" in text
    (call,) = json.loads(run_rig("run", "suite.order.shrunk.yaml", "--json", "-").stdout)["calls"]
    assert [turn["text"] for turn in call["turns"][::2]] == ["A cheeseburger, please.", "That is all."]
    assert [(tool["fault"], tool["added_latency_ms"]) for tool in call["tool_calls"]] == [("status 500", 0)]
    assert [finding["expected"] for finding in call["findings"]] == ["says: A17"]


def test_unreproducible_failure_is_flaky(project, tmp_path):
    requests = count()
    project(lambda _: "Anything else? A17." if next(requests) >= 5 else "Anything else?")
    assert run_rig("run", "suite.yaml").returncode == 1
    result = run_rig("shrink", "last", "order")
    assert (result.returncode, "is flaky" in result.stdout) == (1, True)
    assert not list(tmp_path.glob("*shrunk*"))


def test_search_stops_at_max_calls(project):
    project()
    run_rig("run", "suite.yaml")
    result = run_rig("shrink", "last", "order", "--max-calls", 5)
    assert "it reached --max-calls 5" in result.stdout


def test_stress_finds_failure_threshold(project):
    # The rig is the model's client here, and abandons a tool call after the reply timeout.
    project(suite=SUITE.replace("faults: {place_order: {fail_first: 1}}", "reply_timeout_ms: 750"))
    result = run_rig(
        "stress", "suite.yaml", "--knob", "tool_latency_ms", "--to", 2000, "--concurrency", 2, "--json", "-"
    )
    (scenario_result,) = json.loads(result.stdout)["scenarios"]
    assert (result.returncode, scenario_result["holds_at"], scenario_result["fails_at"]) == (0, 500, 1000)


def test_stress_is_inconclusive_if_no_stub_is_called(project):
    project(lambda _: "Anything else? A17.")
    result = run_rig("stress", "suite.yaml", "--knob", "tool_latency_ms")
    assert (result.returncode, "called no stub" in result.stdout, "holds" in result.stdout) == (
        3,
        True,
        False,
    )


def test_shrink_of_built_in_finding_keeps_variable_references(project, tmp_path, monkeypatch):
    monkeypatch.setenv("CVV", "731")
    turns = '[{say: Hello}, {say: "It is ${CVV}"}]'
    suite = f"{SUITE.splitlines()[0]}\nscenarios: [{{id: a, turns: {turns}, expect: {{never_says: free}}}}]"
    project(lambda messages: "" if "731" in messages[-1]["content"] else "Hi.", suite)
    run_rig("run", "suite.yaml")
    assert "with 1 turn of 2" in run_rig("shrink", "last", "a").stdout
    text = (tmp_path / "suite.a.shrunk.yaml").read_text()
    assert ("It is ${CVV}" in text, "no_finding: no_reply" in text) == (True, True)
