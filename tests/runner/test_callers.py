"""Dynamic callers through the runner: personas, answers, their reruns, and interactive calls."""

import asyncio
import json
from contextlib import closing

import pytest

from rig.api import rerun_async, run_suite
from rig.api.interactive import CallOver, open_call
from rig.api.rerun import plan_rerun
from rig.errors import BadInput
from rig.store.store import Store
from tests.support.chat_agent import create_tool_call, serve_chat_agent, take_order
from tests.support.servers import TwilioCall, serve_http, serve_websocket
from tests.support.sounds import synthesize_speech

SUITE = """
agent: {transport: chat, url: "%s"}
personas: {llm: {base_url: "%s", retries: 0}}
context: {store: Elm Street, api_token: tok-12345678}
stubs: {tools: {place_order: {response: {order_id: A17}}}}
expect: [{says: A17}]
scenarios:
  - {id: orders, persona: {goal: Order., type: busy, facts: {pin: "${PIN}"}}}
  - {id: down, persona: Break down.}
  - {id: nonsense, persona: Babble.}
  - {id: loops, expect: [{never_says: free}], answers: [{say: A salad.}]}
  - id: answers
    turns: [{say: A cheeseburger.}]
    answers: [{when: anything else, say: That is all.}, {when: order number, hang_up: true}]
"""
CALLER_ACTIONS = [("say", "A cheeseburger, PIN 4711."), ("say", "That is all."), ("hang_up", "")]


def play_caller(messages):
    if "Break down." in messages[0]["content"]:
        return 400
    action, text = CALLER_ACTIONS[len(messages) // 2 - 1]
    return "Blah." if "Babble." in messages[0]["content"] else json.dumps({"action": action, "text": text})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run, its rerun with the caller's model gone and the agent changed, and what each was sent."""
    directory, changed = tmp_path_factory.mktemp("callers"), []

    def agent(messages):
        is_done = "that is all" in messages[-1]["content"].lower()
        return "Any dessert?" if changed and is_done else take_order(messages)

    with pytest.MonkeyPatch.context() as patch, serve_chat_agent(agent) as (agent_settings, to_agent):
        patch.setenv("PIN", "4711")
        with serve_chat_agent(play_caller) as (model, to_model):
            (directory / "suite.yaml").write_text(SUITE % (agent_settings["url"], model["url"]))
            first = run_suite(directory / "suite.yaml", home=directory)
        changed.append(to_agent.clear())
        rerun = asyncio.run(rerun_async(first.id, "orders", home=directory))
        yield first, rerun, to_model, to_agent, directory


def test_each_dynamic_call_has_its_verdict_and_end_reason(runs):
    assert {call.scenario: (call.verdict, call.ended.reason) for call in runs[0].calls} == {
        "orders": ("pass", "caller_done"),
        "down": ("error", "caller_error"),
        "nonsense": ("error", "caller_error"),
        "loops": ("fail", "loop"),
        "answers": ("pass", "caller_done"),
    }


def test_the_record_has_the_persona_and_the_tokens_and_no_secret(runs):
    first, _, to_model, _, _ = runs
    caller = first.calls[0].caller
    assert (caller.type, caller.facts, first.calls[-1].caller.type) == ("busy", {"pin": "${PIN}"}, None)
    assert "PIN 4711" not in first.model_dump_json()
    assert list(first.tokens) == ["caller"]  # this agent reports no token usage
    assert "Elm Street" in str(to_model)
    assert "tok-12345678" not in str(to_model)


def test_rerun_needs_no_model_and_reports_the_divergence(runs):
    _, rerun, _, to_agent, _ = runs
    caller_texts = [message["content"] for message in to_agent[-1]["messages"] if message["role"] == "user"]
    assert caller_texts == [text for _, text in CALLER_ACTIONS[:2]]
    [call] = rerun.calls
    assert (call.verdict, "caller" in rerun.tokens) == ("fail", False)
    assert any("at turn 4" in note and "Any dessert?" in note for note in call.notes)


def test_an_imported_run_is_repeated_only_from_a_local_suite(runs):
    first, *_, directory = runs
    with closing(Store(directory)) as store:
        store.update_run(first.model_copy(update={"imported": True, "options": {"agent": {"command": "x"}}}))
    with pytest.raises(BadInput, match="--suite"):
        plan_rerun(first.id, "answers", {}, None, directory)
    plan, _ = plan_rerun(first.id, "answers", {}, None, directory, directory / "suite.yaml")
    assert plan.source.suite.agent.command is None
    assert [step.say for step in plan.calls[0].scenario.turns] == ["A cheeseburger.", "That is all."]


def test_persona_without_a_model_is_rejected(write_suite):
    text = "agent: {url: 'ws://127.0.0.1:9'}\nscenarios:\n- {id: a, persona: Go., expect: [says: x]}"
    with pytest.raises(BadInput, match=r"suite.yaml:3: a persona is played by a language model"):
        run_suite(write_suite(text))


def test_interactive_chat_is_stored_even_if_the_block_raises():
    def agent(request):
        message = create_tool_call("end_call") if "Bye." in request.body else {"content": "That is $12.50."}
        usage = {"prompt_tokens": 30, "completion_tokens": 4}
        return 200, json.dumps({"choices": [{"message": message}], "usage": usage})

    async def run_call(to):
        with pytest.raises(CallOver, match="hang_up"):
            async with open_call(to, expect=[{"hangs_up": True}]) as call:
                assert (await call.say("How much?")).says("twelve dollars and fifty cents")
                assert (await call.say("Bye.")).text == ""
                await call.say("Hello?")
        return call

    with serve_http(agent) as port:
        call = asyncio.run(run_call({"transport": "chat", "url": f"http://127.0.0.1:{port}/v1"}))
    with closing(Store(None)) as store:
        run = store.load(call.run.id)
    assert (run.reason, run.verdict, run.calls[0].id) == ("by_hand", "pass", call.record.id)
    assert (run.tokens["agent"].input, run.tokens["agent"].output) == (60, 8)


def test_interactive_audio_reply_matches_the_record():
    async def run_call(url):
        async with open_call({"url": url, "greeting": "none"}, end_of_turn_ms=400) as call:
            return await call.say("Hello."), call

    with serve_websocket(
        lambda socket: TwilioCall(socket).reply_to_every_turn(
            synthesize_speech("Your order will be ready in ten minutes.")
        )
    ) as port:
        reply, call = asyncio.run(run_call(f"ws://127.0.0.1:{port}"))
    assert reply.says("10 minutes")
    assert [reply.latency_ms] == call.record.latencies_ms
