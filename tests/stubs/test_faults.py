import asyncio
import json

import httpx2
import pytest

from rig.suite.stubs import Faults

pytestmark = pytest.mark.anyio

TEA = {"item": "tea"}


async def test_latency_delays_response(start_stubs):
    harness = await start_stubs({"t": {"response": 1, "latency_ms": [30, 50]}})
    await harness.call_tool("t")
    [entry] = harness.close_call().requests
    assert 30 <= entry.added_latency_ms <= 50
    assert entry.end_ms - entry.start_ms >= entry.added_latency_ms


async def test_fail_first_counts_valid_requests_and_preserves_state(start_stubs):
    harness = await start_stubs({"add": {"cart": "add", "fail_first": 2, "error_status": 503}}, calls="ab")
    assert [(await harness.call_tool("add", body)).status_code for body in ({}, TEA, TEA, TEA)] == [
        422,
        503,
        503,
        200,
    ]
    assert (await harness.call_tool("add", TEA, call_id="b")).status_code == 503
    log = harness.close_call()
    assert [entry.fault for entry in log.requests] == [None, "status 503", "status 503", None]
    assert log.state["cart"][0]["quantity"] == 1


async def test_reset_fault_sends_tcp_reset(start_stubs):
    harness = await start_stubs({"t": {"response": 1, "fail_first": 1, "error_kind": "reset"}})
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx2.URL(harness.base_url).port)
    writer.write(b"POST /tools/t HTTP/1.1\r\nHost: localhost\r\n\r\n")
    with pytest.raises(ConnectionResetError):
        await reader.read()
    assert await harness.call_tool_json("t") == 1
    assert [(entry.fault, entry.status) for entry in harness.close_call().requests] == [
        ("reset", None),
        (None, 200),
    ]


async def test_malformed_fault_returns_invalid_json(start_stubs):
    harness = await start_stubs({"add": {"cart": "add", "error_rate": 1, "error_kind": "malformed"}})
    response = await harness.call_tool("add", TEA)
    assert response.status_code == 200
    with pytest.raises(json.JSONDecodeError):
        response.json()
    assert harness.close_call().state == {"cart": []}


async def test_hang_lasts_until_disconnect_or_call_end(start_stubs):
    harness = await start_stubs({"t": {"response": 1, "error_rate": 1, "error_kind": "hang"}})
    cancelled_request = asyncio.create_task(harness.call_tool("t"))
    await harness.wait_for_pending_count(1)
    cancelled_request.cancel()
    await harness.wait_for_pending_count(0)
    over_http = asyncio.create_task(harness.call_tool("t"))
    in_band = asyncio.create_task(harness.service.invoke_tool("a", "t", "{}"))
    await harness.wait_for_pending_count(2)
    assert not over_http.done() and not in_band.done()
    log = harness.close_call()
    assert [(entry.status, entry.end_ms is None) for entry in log.requests] == [
        (None, False),
        *[(None, True)] * 2,
    ]
    assert harness.pending_counts["a"] == [1, 0, 1, 2, 0]
    assert "error" in await in_band
    with pytest.raises(httpx2.TransportError):
        await over_http


async def test_state_change_survives_client_disconnect(start_stubs):
    harness = await start_stubs({"add": {"cart": "add", "latency_ms": 60_000}})
    request = asyncio.create_task(harness.call_tool("add", TEA))
    await harness.wait_for_pending_count(1)
    request.cancel()
    await harness.wait_for_pending_count(0)
    assert len(harness.close_call().state["cart"]) == 1


async def test_in_band_response_is_text(start_stubs):
    harness = await start_stubs(
        {"t": {"response": "Booked.", "fail_first": 1, "parameters": {"required": ["a"]}}}
    )
    texts = [
        await harness.service.invoke_tool("a", "t", text) for text in ("", "{\ud800", '{"a": 1}', '{"a": 1}')
    ]
    assert [json.loads(text)["status"] for text in texts[:3]] == [422, 422, 500]
    assert texts[3] == "Booked."
    assert "no stub" in await harness.service.invoke_tool("a", "invented", "{}")


async def test_fault_sampling_is_determined_by_seed(start_stubs):
    harness = await start_stubs({"t": {"response": 1, "latency_ms": [0, 2], "error_rate": 0.5}}, calls=())

    async def sample_faults(call_id, **key):
        harness.open_call(call_id, **key)
        await asyncio.gather(*(harness.service.invoke_tool(call_id, "t", "{}") for _ in range(40)))
        requests = harness.close_call(call_id).requests
        return [entry.added_latency_ms for entry in requests], [entry.fault for entry in requests]

    latencies, errors = baseline = await sample_faults("alone")
    assert 10 < errors.count(None) < 30
    assert await asyncio.gather(*(sample_faults(str(n)) for n in range(20))) == [baseline] * 20
    for other in ({"seed": 1}, {"scenario": "other"}, {"repeat": 1}):
        assert (await sample_faults("other", **other))[1] != errors
    assert await sample_faults("sound", faults={"t": Faults(error_rate=0)}) == (latencies, [None] * 40)
    assert await sample_faults("quick", faults={"t": Faults(latency_ms=0)}) == ([0] * 40, errors)
    assert (await sample_faults("first", faults={"t": Faults(fail_first=3)}))[1][3:] == errors[3:]
