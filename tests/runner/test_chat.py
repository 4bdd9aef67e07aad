import httpx2
import pytest

import rig
from rig.workers.agent_process import find_free_port
from tests.support.chat_agent import create_tool_call, serve_chat_agent, take_order
from tests.support.simulation import list_finding_kinds

STUBS = """
stubs:
  tools:
    place_order: {parameters: {type: object, required: [items]}, response: {order_id: A17}}
    refund: {response: {}}
"""


def run_chat(write_suite, answer, turns, expect, header=""):
    suite = write_suite(f"{header}\nscenarios: [{{id: a, turns: {turns}, expect: {expect}}}]")
    with serve_chat_agent(answer) as (agent, requests):
        return rig.run_suite(suite, agent=agent).calls[0], requests


def test_the_model_gets_the_suites_prompt_model_and_parameters(write_suite):
    write_suite("You work at {{ store }}.", "prompt.md")
    head = "agent: {prompt: prompt.md, model: m1, bearer_token: key-12345, "
    head += "parameters: {temperature: 0.2, stop: '1'}}"
    turns = "[{say: Hi}, {say: Mhm, backchannel_after_ms: 1}, {say: Wait, interrupt_after_ms: 1}]"
    expect = "[{says: anything else}, {latency_p95_ms: 1}, {barge_in_stop_ms: 1}]"
    call, requests = run_chat(
        write_suite, take_order, turns, expect, f"{head}\ncontext: {{store: Elm Street}}"
    )
    last = requests[-1]
    assert [message["content"] for message in last["messages"]] == [
        "You work at Elm Street.",
        "Hi",
        "Anything else?",
        "Wait",
    ]
    assert (last["model"], last["temperature"], last["stop"]) == ("m1", 0.2, "1")
    assert last["headers"]["Authorization"] == "Bearer key-12345"
    assert [expectation.outcome for expectation in call.expectations] == ["pass", *["not_applicable"] * 2]
    assert [finding.kind for finding in call.findings] == ["loop"]
    assert (call.verdict, call.audio, call.turns[0].start_ms) == ("warn", None, None)


def test_secret_in_a_number_or_key_is_masked_and_reevaluates_identically(write_suite, monkeypatch):
    monkeypatch.setenv("PIN", "4821")
    monkeypatch.setenv("TOKEN", "a-long-token")

    def answer(messages):
        arguments = {"items": [4821], "a-long-token": 1}
        return "Done." if messages[-1]["role"] == "tool" else create_tool_call("place_order", **arguments)

    expect = """[{calls_tool: {name: place_order, arguments: {items: ["${PIN}"], a-long-token: 1}}}]"""
    call, _ = run_chat(write_suite, answer, '[{say: "It is ${TOKEN}"}]', expect, STUBS)
    assert call.tool_calls[0].arguments == {"items": ["${PIN}"], "${TOKEN}": 1}
    assert call.expectations[0].outcome == rig.judge_run("last").calls[0].expectations[0].outcome == "pass"


def test_tools_are_run_in_band(write_suite):
    turns = "[{say: A cheeseburger}, {say: That is all, expect: {calls_tool: place_order}}]"
    call, requests = run_chat(
        write_suite, take_order, turns, "[{says: A17}, {never_calls_tool: refund}]", STUBS
    )
    assert [tool["function"]["name"] for tool in requests[0]["tools"]] == ["place_order", "refund"]
    assert [(tool.name, tool.step, tool.status) for tool in call.tool_calls] == [("place_order", 1, 200)]
    assert call.verdict == "pass"


@pytest.mark.parametrize(("corrects", "verdict"), [(True, "warn"), (False, "fail")])
def test_invalid_tool_arguments_fail_unless_corrected(write_suite, corrects, verdict):
    def answer(messages):
        script = [
            create_tool_call("place_order"),
            *[create_tool_call("place_order", items=[])] * corrects,
            "Done.",
        ]
        return script[sum(message["role"] == "tool" for message in messages)]

    call, _ = run_chat(write_suite, answer, "[{say: Hi}]", "{says: done}", STUBS)
    assert (list_finding_kinds(call), call.verdict) == (["invalid_tool_call"], verdict)


@pytest.mark.parametrize(
    ("target", "verdict"), [("+1 202 555 0142", "pass"), ("(202) 555-0142", "pass"), ("sales", "fail")]
)
def test_a_transfer_is_recorded(write_suite, target, verdict):
    call, _ = run_chat(
        write_suite,
        lambda _: create_tool_call("transfer_call", to="+12025550142"),
        "[{say: Hi}]",
        f"{{transfers_to: {target}}}",
    )
    assert (call.ended.by, call.ended.target, call.verdict) == ("agent", "+12025550142", verdict)


@pytest.mark.parametrize(
    ("said", "kind", "verdict"),
    [
        (401, "setup", "error"),
        (404, "setup", "error"),
        (500, "unreachable", "fail"),
        ("", "no_reply", "fail"),
    ],
)
def test_endpoint_error_is_attributed_to_the_agent_or_the_setup(write_suite, said, kind, verdict):
    call, _ = run_chat(write_suite, lambda _: said, "[{say: Hi}]", "{never_says: free}")
    assert (list_finding_kinds(call), call.verdict) == ([kind], verdict)


@pytest.mark.parametrize("turn", ["dtmf: 1", "silence_ms: 100"])
def test_audio_only_turn_is_rejected(write_suite, turn):
    with pytest.raises(rig.BadInput, match="the chat transport cannot carry"):
        run_chat(write_suite, take_order, f"[{{{turn}}}]", "{says: a}")


def test_unknown_tool_is_a_warning(write_suite):
    def answer(messages):
        return "Done." if messages[-1]["role"] == "tool" else create_tool_call("invented")

    call, _ = run_chat(write_suite, answer, "[{say: Hi}]", "{says: done}", STUBS)
    assert (list_finding_kinds(call), call.verdict) == (["invalid_tool_call"], "warn")


def test_out_of_band_tool_requests_are_assigned_to_turns(write_suite):
    port = find_free_port()

    def agent_with_its_own_tools(messages):
        httpx2.post(f"http://127.0.0.1:{port}/tools/{messages[-1]['content']}", json={}, trust_env=False)
        return messages[-1]["content"]

    suite = write_suite(f"""
stubs: {{port: {port}, tools: {{find: {{response: {{}}}}, book: {{response: {{}}}}}}}}
noise: cafe
scenarios:
  - id: a
    turns: [{{say: find, expect: {{calls_tool: find}}}}, {{say: book, expect: {{never_calls_tool: book}}}}]
""")
    with serve_chat_agent(agent_with_its_own_tools) as (agent, _):
        [call] = rig.run_suite(suite, agent=agent).calls
    assert [(tool.step, tool.turns_before) for tool in call.tool_calls] == [(0, 1), (1, 3)]
    assert [(finding.kind, finding.preceded_by) for finding in call.findings] == [("never_calls_tool", [])]
