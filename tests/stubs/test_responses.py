import json
import pickle

import pytest

pytestmark = pytest.mark.anyio

CART = {action: {"cart": action} for action in ("add", "remove", "update", "view", "clear")}


async def test_fixed_response_is_logged_with_timestamps(start_stubs):
    harness = await start_stubs({"order": {"response": {"id": "A17"}, "status": 201}})
    response = await harness.call_tool("order", {"n": 1})
    assert (response.status_code, response.json()) == (201, {"id": "A17"})
    [entry] = pickle.loads(pickle.dumps(harness.close_call())).requests
    assert (entry.name, entry.arguments, entry.valid, entry.status) == ("order", {"n": 1}, True, 201)
    assert entry.start_ms <= entry.end_ms
    assert (harness.pending_counts["a"], harness.service.request_count) == ([1, 0], 1)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{{ args.n * 2 }}", 6),
        ("{{ args.pin }}", "0123"),
        ("{{ args.items }}", [{"p": 1.5}, {"p": 2}]),
        ("{{ args.items | map(attribute='p') }}", [1.5, 2]),
        ("{{ args.items | sum(attribute='p') | round(2) }}", 3.5),
        ("{{ args.n }} at {{ context.store | upper }}{{ args.absent }}", "3 at SOHO"),
        ("{{ args.absent.deeper }}", None),
        ("{{ args.__class__ }}", None),
        ("{{ {'a': {'b': args.n > 2}} }}", {"a": {"b": True}}),
        ("{{ args.text }}", "{{ 7 * 7 }}"),
    ],
)
async def test_templates_keep_json_types(start_stubs, template, value):
    harness = await start_stubs({"t": {"response": {"v": template}}}, calls=())
    harness.open_call("a", context={"store": "Soho"})
    arguments = {"n": 3, "pin": "0123", "items": [{"p": 1.5}, {"p": 2}], "text": "{{ 7 * 7 }}"}
    assert await harness.call_tool_json("t", arguments) == {"v": value}


@pytest.mark.parametrize(
    "template",
    [
        "{{ 1 / 0 }}",
        "{{ args.s * 999999999 }}",
        "{{ 9 ** 999999999 }}",
        "{{ args.s | replace('x', args.s) }}",
    ],
)
async def test_template_failure_is_stub_error_and_preserves_state(start_stubs, template):
    harness = await start_stubs({"t": {"cart": "add", "response": template}})
    assert (await harness.call_tool("t", {"item": "tea", "s": "x" * 50_000})).status_code == 500
    log = harness.close_call()
    assert log.requests[0].valid
    assert "template failed" in log.requests[0].error
    assert log.state == {"cart": []}


async def test_first_matching_rule_is_used(start_stubs):
    rules = [
        {"when": {"id": "A17"}, "response": "first"},
        {"when": "{{ args.size > 8 }}", "response": "large", "status": 409},
        {"response": "default"},
    ]
    harness = await start_stubs({"t": {"rules": rules}})
    assert await harness.call_tool_json("t", {"id": "a17", "size": 9}) == "first"
    assert (await harness.call_tool("t", {"size": 9})).status_code == 409
    assert [await harness.call_tool_json("t", {"size": 8}), await harness.call_tool_json("t")] == [
        "default",
        "default",
    ]


async def test_tools_share_a_cart_within_one_call(start_stubs):
    harness = await start_stubs(CART, calls="ab")
    await harness.call_tool(
        "add", {"items": [{"item": "cola"}, {"item": "burger", "modifiers": ["no onion"]}]}
    )
    await harness.call_tool("add", {"item": "Cola", "quantity": 2, "size": None})
    await harness.call_tool("add", {"item": "burger"})
    assert (await harness.call_tool("remove", {"item": "burger"})).status_code == 409
    assert (await harness.call_tool("remove", {"item": "soup"})).status_code == 404
    await harness.call_tool("remove", {"line": 3})
    await harness.call_tool("remove", {"item": "cola", "quantity": 1})
    await harness.call_tool("update", {"item": "burger", "quantity": 4})
    lines = [
        {"line": 1, "item": "cola", "quantity": 2},
        {"line": 2, "item": "burger", "modifiers": ["no onion"], "quantity": 4},
    ]
    assert await harness.call_tool_json("view") == {"items": lines}
    await harness.call_tool("add", {"item": "tea"}, call_id="b")
    assert await harness.call_tool_json("clear", call_id="b") == {"items": []}
    assert harness.close_call().state == {"cart": lines}


async def test_store_is_per_call_and_maps_arguments_with_using(start_stubs):
    using = {"key": "{{ args.day }}", "value": "{{ args.who }}"}
    tools = {action: {"store": action, "state": "diary"} for action in ("get", "delete", "list")}
    tools["book"] = {"store": "set", "state": "diary", "using": using, "response": "{{ result.key }} held"}
    harness = await start_stubs(tools, calls="ab", initial_state={"diary": {"mon": "Bo"}})
    assert await harness.call_tool_json("book", {"day": "tue", "who": "Al"}) == "tue held"
    assert await harness.call_tool_json("delete", {"key": "mon"}) == {"key": "mon", "value": "Bo"}
    assert (await harness.call_tool("get", {"key": "mon"})).status_code == 404
    assert [await harness.call_tool_json("list"), await harness.call_tool_json("list", call_id="b")] == [
        {"tue": "Al"},
        {"mon": "Bo"},
    ]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('{"quantity": 1}', "'item' is a required"),
        ('{"item": "tea", "quantity": 0}', "quantity: 0 is less"),
        (json.dumps({"item": "tea", "code": "a" * 60 + "!"}), "does not match"),
        ("[1]", "must be a JSON object"),
        ('{"item": ', "not JSON"),
        ('{"item": "tea", "x": ' + "[" * 40 + "]" * 40 + "}", "nested over"),
    ],
)
async def test_invalid_arguments_return_422_and_preserve_state(start_stubs, body, reason):
    parameters = {"properties": {"code": {"pattern": "^(a+)+$"}}}
    harness = await start_stubs({"add": {"cart": "add", "parameters": parameters}})
    response = await harness.send_request("POST", "/tools/add", content=body)
    log = harness.close_call()
    assert response.status_code == 422
    assert reason in response.json()["error"]
    assert reason in log.requests[0].problem
    assert (log.requests[0].valid, log.state) == (False, {"cart": []})


async def test_python_stub_results_state_and_errors_are_logged(start_stubs):
    def increment_counter(request):
        request.state["n"] = request.state.get("n", 0) + request.args.pop("by")
        return request.state["n"]

    async def return_conflict(request):
        return 409, {"call": request.call_id}

    functions = {"count": increment_counter, "refuse": return_conflict, "odd": lambda request: object()}
    harness = await start_stubs({name: {"python": name} for name in functions}, functions)
    assert [await harness.call_tool_json("count", {"by": 2}) for _ in range(2)] == [2, 4]
    assert [(await harness.call_tool(name)).status_code for name in ("refuse", "count", "odd")] == [
        409,
        500,
        500,
    ]
    log = harness.close_call()
    assert (log.state, log.requests[0].arguments, log.requests[2].error) == ({"n": 4}, {"by": 2}, None)
    assert "KeyError: 'by' (test_responses.py:" in log.requests[3].error
    assert "not JSON" in log.requests[4].error


async def test_route_coerces_arguments_from_path_query_and_body(start_stubs):
    types = {"id": "integer", "rush": "boolean", "zip": "string", "tags": "array"}
    parameters = {"properties": {name: {"type": kind} for name, kind in types.items()}}
    echo = {"response": "{{ args }}", "parameters": parameters}
    latest = {"response": "latest", "route": "PUT /orders/latest"}
    harness = await start_stubs({"edit": echo | {"route": "PUT /orders/{id}"}, "latest": latest})
    expected = {"id": 7, "rush": True, "zip": "10001", "tags": ["x"]}
    for body in ({"json": {"zip": "10001"}}, {"data": {"zip": "10001"}}):
        for prefix in ("", "/rig-call/a/tools"):
            response = await harness.send_request(
                "PUT", f"{prefix}/orders/7?rush=true&tags=x&rig_call_id=a", **body
            )
            assert response.json() == expected
    assert (await harness.send_request("PUT", "/orders/latest")).json() == "latest"
    assert (await harness.send_request("PUT", "/orders/seven")).status_code == 422
    assert (await harness.send_request("GET", "/orders/7")).status_code == 404
