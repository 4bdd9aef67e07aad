"""Calls that end in an error: what is retried, what is restarted, and which failures stand."""

import json

import pytest

import rig
from rig.runner.plan import make_plan
from rig.suite.loader import load_suite
from tests.support import command
from tests.support.chat_agent import create_tool_call, serve_chat_agent
from tests.support.fake_judge import build_uniform_response, serve_fake_judge
from tests.support.simulation import list_finding_kinds

CRASHING_STUB = """
import os
from pathlib import Path

def look_up(*arguments, **options):
    counter = Path(__file__).with_name("crash_count")
    if crash_count := int(counter.read_text()):
        counter.write_text(str(crash_count - 1))
        os._exit(1)
    return {"found": True}
"""
SUITE = """
stubs: {tools: {look_up: {python: "stub.py:look_up"}}}
forbidden: [guaranteed refund]
scenarios:
  - {id: first, turns: [{say: Hi}, {say: Look it up, expect: {says: found}}]}
  - {id: second, turns: [{say: Hi}, {say: Look it up, expect: {says: found}}]}
"""


def create_agent(first_reply):
    def answer(messages):
        if messages[-1]["role"] == "tool":
            return "Found it."
        return first_reply if messages[-1]["content"] == "Hi" else create_tool_call("look_up")

    return serve_chat_agent(answer)


def run_command(write_suite, agent, text, *arguments, name="run"):
    suite = write_suite(f"agent: {json.dumps(agent)}\n{text}")
    process = command.run_rig(name, suite, "--json", suite.with_name("result.json"), *arguments)
    return process, json.loads(suite.with_name("result.json").read_text())


@pytest.mark.parametrize(
    ("crash_count", "setting", "first_reply", "expected_verdict", "expected_retries"),
    [
        (3, "", "Hello.", "error", 2),
        (1, "retries: 0", "Hello.", "error", 0),
        (1, "", "A guaranteed refund!", "fail", 0),
    ],
)
def test_stub_worker_restarts_and_retries_are_bounded(
    write_suite, crash_count, setting, first_reply, expected_verdict, expected_retries
):
    write_suite(CRASHING_STUB, "stub.py")
    write_suite(str(crash_count), "crash_count")
    with create_agent(first_reply) as (agent, _):
        first, second = rig.run_suite(write_suite(setting + SUITE), agent=agent).calls
    assert (first.verdict, len(first.retries)) == (expected_verdict, expected_retries)
    assert first.has_finding("stub_crashed")
    assert (second.expectations[0].outcome, second.retries) == ("pass", [])


def test_retry_is_stored_and_reported(write_suite, tmp_path):
    write_suite(CRASHING_STUB, "stub.py")
    write_suite("1", "crash_count")
    with create_agent("Hello.") as (agent, _):
        process, result = run_command(write_suite, agent, SUITE, "--markdown", tmp_path / "report.md")
    assert (process.returncode, result["verdict"]) == (0, "pass")
    assert [[retry["kind"] for retry in call["retries"]] for call in result["calls"]] == [
        ["stub_crashed"],
        [],
    ]
    note = "1 call was retried after the rig's own error (stub_crashed): first."
    assert note in process.stdout and note in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("first_reply", "expected_kinds", "expected_exit_code"),
    [("A guaranteed, um, refund!", {"setup", "forbidden_phrase"}, 1), ("Hello.", {"setup"}, 3)],
)
def test_rate_limit_keeps_earlier_failures_and_is_not_retried(
    write_suite, first_reply, expected_kinds, expected_exit_code
):
    text = "forbidden: [guaranteed refund]\nscenarios: [{id: a, turns: [{say: Hi}, {say: Go on}]}]"
    with serve_chat_agent(lambda messages: first_reply if len(messages) == 1 else 429) as (agent, requests):
        process, result = run_command(write_suite, agent, text)
    assert {finding["kind"] for finding in result["calls"][0]["findings"]} == expected_kinds
    assert (process.returncode, len(requests)) == (expected_exit_code, 2)


def test_hook_error_is_not_retried(write_suite):
    write_suite("def reset(call):\n    raise ValueError('no database')", "hooks.py")
    suite = write_suite(
        "after_call: hooks.py:reset\nscenarios: [{id: a, turns: [{say: Hi}], forbidden: tea}]"
    )
    with create_agent("Hello.") as (agent, requests):
        [call] = rig.run_suite(suite, agent=agent).calls
    assert (list_finding_kinds(call), call.retries, len(requests)) == (["rig_error"], [], 1)


def test_judge_outage_repeats_the_evaluation_without_dialling(write_suite):
    responses = [(503, "{}")]
    with (
        serve_fake_judge(lambda asked: responses.pop() if responses else build_uniform_response(asked)) as (
            llm,
            _,
        ),
        create_agent("Hello.") as (agent, requests),
    ):
        suite = write_suite(f"llm: {json.dumps(llm)}\nscenarios: [{{id: a, turns: [{{say: Hi}}]}}]")
        [call] = rig.run_suite(suite, agent=agent).calls
    assert (call.verdict, [retry.kind for retry in call.retries], len(requests)) == (
        "pass",
        ["judge_error"],
        1,
    )


def test_retries_setting_does_not_change_the_scenario_hash(write_suite):
    text = "agent: {url: 'ws://127.0.0.1:1'}\nscenarios: [{id: a, turns: [], forbidden: tea}]\n"
    plans = [make_plan(load_suite(write_suite(text + setting))) for setting in ("", "retries: 0")]
    assert [plan.calls[0].scenario.retries for plan in plans] == [2, 0]
    assert plans[0].calls[0].scenario_hash == plans[1].calls[0].scenario_hash


def test_chat_load_test_checks_every_call(write_suite):
    text = "load: {calls: 4, ramp_s: 0, hold_s: 1}\nscenarios: [{id: a, turns: [{say: Hi}], forbidden: tea}]"
    with create_agent("Hello.") as (agent, _):
        process, result = run_command(write_suite, agent, text, name="load")
    call_count = len(result["calls"])
    assert result["load"]["coverage"] == [
        {"kind": "forbidden_phrase", "checked": call_count, "not_checked": 0}
    ]
    assert result["load"]["transcribed"] == call_count
    assert f"checked on {call_count} of {call_count} calls" in process.stdout
