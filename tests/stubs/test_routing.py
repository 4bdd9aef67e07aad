import pytest

pytestmark = pytest.mark.anyio

TOOLS = {"who": {"response": "{{ context.name }}", "route": "GET /who"}}
CALL_B_IDENTIFIERS = [
    {"headers": {"X-Rig-Call-Id": "b"}},
    {"headers": {"X-Call-Sid": "CA-000000b"}},
    {"headers": {"X-From-Number": "+12025550102"}},
    {"params": {"rig_call_id": "b"}},
    {"params": {"CallSid": "CA-000000b"}},
    {"json": {"rig_call_id": "b"}},
    {"json": {"call_id": "b"}},
    {"json": {"phone": "+1 (202) 555-0102"}},
    {"data": {"From": "+12025550102"}},
]


@pytest.fixture
async def harness(start_stubs):
    harness = await start_stubs(TOOLS, calls=())
    for n, name in enumerate("ab", start=1):
        key = {"carrier_call_id": f"CA-000000{name}", "from_number": f"+1202555010{n}"}
        harness.open_call(name, context={"name": name}, **key)
    return harness


@pytest.mark.parametrize("naming", CALL_B_IDENTIFIERS)
async def test_request_is_routed_only_to_identified_call(harness, naming):
    assert (await harness.send_request("POST", "/tools/who", **naming)).json() == "b"
    harness.close_call("b")
    assert (await harness.send_request("POST", "/tools/who", **naming)).status_code == 410
    assert harness.close_call("a").requests == []
    assert "had ended" in harness.service.routing_errors[0]


async def test_call_id_is_optional_only_with_one_active_call(harness):
    assert [(await harness.send_request("GET", "/who")).status_code for _ in range(2)] == [409, 409]
    [error_message] = harness.service.routing_errors
    assert "several live calls" in error_message and "rig_tools_url" in error_message
    assert harness.service.request_count == 0
    harness.close_call("b")
    assert (await harness.send_request("GET", "/who")).json() == "a"


@pytest.mark.parametrize("field", ["rig_call_id", "call_sid", "from_number"])
async def test_unknown_call_id_is_not_routed_to_only_active_call(harness, field):
    harness.close_call("b")
    assert (await harness.send_request("GET", "/who", params={field: "+12025550199"})).status_code == 404


async def test_call_ids_must_agree_and_take_precedence_over_number(harness):
    assert (await harness.call_tool("who", {"call_sid": "CA-000000b"})).status_code == 409
    assert await harness.call_tool_json("who", {"call_sid": "CA-000000a", "phone": "+12025550102"}) == "a"
    assert harness.close_call().requests[0].arguments == {"phone": "+12025550102"}


async def test_number_shared_by_two_calls_is_ambiguous(harness):
    harness.open_call("c", from_number="+12025550102", context={"name": "c"})
    assert (await harness.send_request("GET", "/who?from_number=+12025550102")).status_code == 409
    harness.close_call("b")
    assert (await harness.send_request("GET", "/who?from_number=+12025550102")).json() == "c"


async def test_declared_parameter_is_not_treated_as_call_id(start_stubs):
    harness = await start_stubs(
        {"t": {"response": "{{ args }}", "parameters": {"properties": {"call_id": {}}}}}
    )
    assert (await harness.send_request("POST", "/tools/t", json={"call_id": "77"})).json() == {
        "call_id": "77"
    }


async def test_routing_error_list_is_bounded(harness):
    for n in range(25):
        assert (await harness.call_tool(f"unknown{n}")).status_code == 404
    assert len(harness.service.routing_errors) == 20


def build_vapi_message(*tool_calls, **call):
    return {"message": {"type": "tool-calls", "toolCallList": list(tool_calls), "call": {"id": "v1", **call}}}


@pytest.mark.parametrize(
    "call",
    [
        {"customer": {"number": "+12025550102"}},
        {"phoneCallProviderId": "CA-000000b"},
        {"assistantOverrides": {"variableValues": {"rig_call_id": "b"}}},
    ],
)
async def test_vapi_response_has_result_or_error_per_tool_call(harness, call):
    body = build_vapi_message(
        {"id": "1", "name": "who", "arguments": {"x": 1}},
        {"id": "2", "function": {"name": "who", "arguments": '{"x": 2}'}},
        {"id": "3", "function": {"name": "who", "arguments": "{"}},
        **call,
    )
    response = await harness.send_request("POST", "/webhook", json=body)
    first, second, third = response.json()["results"]
    assert (response.status_code, first) == (200, {"name": "who", "toolCallId": "1", "result": "b"})
    assert (second["result"], third["toolCallId"]) == ("b", "3")
    assert "not JSON" in third["error"]
    assert [entry.arguments for entry in harness.close_call("b").requests] == [{"x": 1}, {"x": 2}, "{"]


async def test_vapi_events_are_acknowledged_unless_malformed(harness):
    event = {"message": {"type": "status-update", "call": {"id": "v1"}}}
    assert (await harness.send_request("POST", "/webhook", json=event)).json() == {}
    assert harness.service.routing_errors == []
    assert (
        await harness.send_request("POST", "/webhook", json=build_vapi_message("nonsense"))
    ).status_code == 400


@pytest.mark.parametrize("path", ["/webhook", "/tools/who"])
async def test_retell_response_has_no_envelope(harness, path):
    def build_body(**call):
        return {"name": "who", "args": {"x": 1}, "call": {"call_id": "call_of_retells_own", **call}}

    assert (
        await harness.send_request("POST", path, json=build_body(from_number="+12025550102"))
    ).json() == "b"
    assert [entry.arguments for entry in harness.close_call("b").requests] == [{"x": 1}]
    assert (await harness.send_request("POST", path, json=build_body())).json() == "a"
