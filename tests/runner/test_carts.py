import asyncio
import json
import threading

import pytest

import rig
from rig.judge.verdict import judge_call
from rig.runner.external_checks import fetch_carts
from rig.runner.plan import make_plan
from rig.suite.loader import load_suite
from tests.support.chat_agent import create_tool_call, serve_chat_agent
from tests.support.servers import serve_http
from tests.support.simulation import create_scenario
from tests.support.tool_calls import create_call_with_tools

SUITE = """
agent: {prompt: prompt.md}
contexts: {noon: {menu: {tea: 2.5}}}
context: noon
stubs:
  tools:
    add: {cart: add, response: {price: "{{ (context.menu | from_json).tea }}"}}
matchers:
  tea: [{order: [{item: tea, modifiers: no ice}]}, {state: {cart: [{quantity: 1}]}}]
expect: [tea, {python: "own.py:priced"}]
scenarios:
  - {id: right, turns: [say: no ice]}
  - {id: wrong, turns: [say: extra ice]}
  - {id: down, turns: [say: no ice], faults: {add: {error_rate: 1}}}
  - id: url
    turns: [say: no ice]
    expect: {order: {items: [pie], url: "URL/{{ rig_call_id }}", headers: {Authorization: Bearer tok-12345}}}
"""


def test_order_state_and_custom_checks_use_each_calls_data(write_suite):
    def answer(messages):
        last = messages[-1]
        return (
            last["content"]
            if last["role"] == "tool"
            else create_tool_call("add", item="Tea", modifiers=[last["content"]])
        )

    def cart(request):
        return 200, json.dumps(
            {"items": ["pie"], "path": request.path, "by": request.headers["Authorization"]}
        )

    write_suite("Sell {{ menu }}.", "prompt.md")
    write_suite(
        "def priced(call):\n    assert call.tool_calls[0].fault or '2.5' in call.turns[-1].text", "own.py"
    )
    with serve_chat_agent(answer) as (agent, requests), serve_http(cart) as port:
        run = rig.run_suite(write_suite(SUITE.replace("URL", f"http://127.0.0.1:{port}")), agent=agent)
    assert [[result.outcome for result in call.expectations] for call in run.calls] == [
        ["pass", "pass", "pass"],
        ["fail", "pass", "pass"],
        ["not_applicable", "not_applicable", "pass"],
        ["pass", "pass", "pass", "pass"],
    ]
    assert [result.matcher for result in run.calls[1].expectations] == ["tea", "tea", None]
    assert [
        (result.kind, result.matcher) for result in run.calls[1].findings if result.severity == "fail"
    ] == [("order", "tea")]
    assert requests[0]["messages"][0]["content"] == 'Sell {"tea": 2.5}.'
    [fetched] = run.calls[3].observed.carts.values()
    assert (fetched.body["path"], fetched.body["by"]) == (f"/{run.calls[3].id}", "Bearer REDACTED")


def fetch_and_judge(respond, context="a", **settings):
    paths = []
    with serve_http(lambda request: paths.append(request.path) or respond()) as port:
        order = {
            "items": ["tea"],
            "url": f"http://127.0.0.1:{port}/c/{{{{ who }}}}?n={{{{who}}}}",
            **settings,
        }
        scenario, call = (
            create_scenario([{"say": "Hi."}], expect={"order": order}),
            create_call_with_tools(context={"who": context}),
        )
        call = asyncio.run(fetch_carts(call, scenario))
    return judge_call(call, scenario), paths


def test_cart_url_is_escaped_and_bypasses_the_proxy(monkeypatch):
    with serve_http(lambda _: (200, "[]")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        call, paths = fetch_and_judge(lambda: (200, '["tea"]'), "../x?y=#{{ who }}")
    escaped = "..%2Fx%3Fy%3D%23%7B%7B%20who%20%7D%7D"
    assert (call.verdict, paths) == ("pass", [f"/c/{escaped}?n={escaped}"])


@pytest.mark.parametrize(
    ("respond", "settings", "cause"),
    [
        (lambda: (500, ""), {}, "HTTP 500"),
        (lambda: (302, "", {"Location": "/other"}), {}, "redirects"),
        (lambda: (200, "<html>"), {}, "not JSON"),
        (lambda: (200, " " * 1_100_000), {}, "more than 1 MB"),
        (lambda: threading.Event().wait(0.3) or (200, "[]"), {"timeout_ms": 50}, "within 50 ms"),
        (lambda: (200, "[]"), {"context": ".."}, "is not allowed in a URL"),
    ],
)
def test_cart_fetch_failure_is_an_error(respond, settings, cause):
    call, paths = fetch_and_judge(respond, **settings)
    assert (call.verdict, call.findings[0].kind, len(paths) <= 1) == ("error", "cart_unreachable", True)
    assert cause in call.findings[0].message


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("scenarios: [{id: a, turns: [], expect: {order: [tea]}}]", "where this cart comes from"),
        (
            "concurrency: 2\n"
            "scenarios: [{id: a, turns: [], expect: {order: {items: a, url: 'http://127.0.0.1:1'}}}]",
            "one another's cart",
        ),
        (
            "stubs: {initial_state: {x: 1}}\n"
            "scenarios: [{id: a, turns: [{say: a, expect: {state: {x: 1}}}, say: b]}]",
            "only when the call ends",
        ),
    ],
)
def test_ambiguous_cart_or_state_expectation_is_rejected(write_suite, rest, message):
    with pytest.raises(rig.BadInput, match=message):
        make_plan(load_suite(write_suite(f"agent: {{transport: chat, url: 'http://127.0.0.1:1'}}\n{rest}")))
