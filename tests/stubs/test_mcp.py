import asyncio

import pytest
from mcp import Client

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("mode", ["auto", "legacy"])]


async def test_tools_are_listed_and_routed_by_url(start_stubs, mode):
    add = {"cart": "add", "description": "Adds an item.", "fail_first": 1, "error_status": 503}
    harness = await start_stubs({"add": add}, calls="ab", token="x" * 16)
    async with Client(harness.service.get_mcp_url("b"), mode=mode) as client:
        [tool] = (await client.list_tools()).tools
        invalid, failed, added = [await client.call_tool("add", a) for a in ({}, *[{"item": "tea"}] * 2)]
        unknown = await client.call_tool("invented", {})
    assert (tool.description, "item" in tool.input_schema["properties"]) == ("Adds an item.", True)
    assert [result.is_error for result in (invalid, failed, added, unknown)] == [True, True, False, True]
    assert added.structured_content == {"items": [{"line": 1, "item": "tea", "quantity": 1}]}
    assert [entry.status for entry in harness.close_call("b").requests] == [422, 503, 200]
    assert harness.close_call("a").requests == []


@pytest.mark.parametrize("kind", ["reset", "malformed"])
async def test_transport_fault_reaches_client(start_stubs, mode, kind):
    harness = await start_stubs({"t": {"response": 1, "error_rate": 1, "error_kind": kind}}, preload_mcp=True)
    with pytest.raises(ExceptionGroup):
        async with Client(f"{harness.base_url}/mcp", mode=mode) as client:
            await client.call_tool("t", {})
    assert harness.close_call().requests[0].fault == kind


async def test_hang_ends_on_client_cancellation(start_stubs, mode):
    harness = await start_stubs({"t": {"response": 1, "fail_first": 1, "error_kind": "hang"}})
    async with Client(harness.service.get_mcp_url("a"), mode=mode) as client:
        request = asyncio.create_task(client.call_tool("t", {}))
        await harness.wait_for_pending_count(1)
        request.cancel()
        await harness.wait_for_pending_count(0)
        assert (await client.call_tool("t", {})).content[0].text == "1"
