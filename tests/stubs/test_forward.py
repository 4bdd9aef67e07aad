import json
import socket

import pytest
from aiohttp import web

pytestmark = pytest.mark.anyio

TOKEN = "0123456789abcdef"


async def test_request_is_forwarded_unchanged_except_for_token(start_stubs, start_upstream):
    url, requests = await start_upstream(
        lambda: web.Response(status=202, text="ok", headers={"Set-Cookie": "s=1"})
    )
    harness = await start_stubs(
        {"t": {"forward": f"{url}/api", "route": "PUT /o/{id}", "fail_first": 1}}, token=TOKEN
    )
    headers = {"Authorization": "Bearer theirs", "X-Rig-Token": TOKEN, "X-Vapi-Secret": TOKEN}
    request = {"headers": headers, "data": {"n": "1", "echo": TOKEN}}
    path = f"/o/a%20b?x=1&rig_token={TOKEN}"
    assert (await harness.send_request("PUT", path, **request)).status_code == 500
    assert requests == []
    response = await harness.send_request("PUT", path, **request)
    assert (response.status_code, response.text) == (202, "ok")
    [(sent, body)] = requests
    assert (sent.method, sent.raw_path, body) == ("PUT", "/api/o/a%20b?x=1", b"n=1&echo=HIDDEN")
    assert sent.headers["Authorization"] == "Bearer theirs"
    assert TOKEN not in repr(sent.raw_headers)


async def test_in_band_arguments_fill_route(start_stubs, start_upstream):
    url, requests = await start_upstream()
    harness = await start_stubs(
        {"get": {"forward": url, "route": "GET /o/{id}"}, "post": {"forward": f"{url}/p"}}
    )
    assert await harness.service.invoke_tool("a", "get", '{"id": "a?b", "full": true}') == '{"real":true}'
    await harness.service.invoke_tool("a", "post", '{"n": 1}')
    assert "422" in await harness.service.invoke_tool("a", "get", '{"id": "../admin"}')
    assert (await harness.send_request("GET", "/o/..%2Fadmin")).status_code == 404
    assert [(sent.raw_path, body) for sent, body in requests] == [
        ("/o/a%3Fb?full=true", b""),
        ("/p", b'{"n":1}'),
    ]


async def test_redirect_is_not_followed(start_stubs, start_upstream):
    redirect_url, requests = await start_upstream()
    url, _ = await start_upstream(lambda: web.Response(status=307, headers={"Location": redirect_url}))
    response = await (await start_stubs({"t": {"forward": url}})).call_tool("t")
    assert (response.status_code, response.headers.get("Location"), requests) == (307, None, [])


async def test_unreachable_upstream_is_stub_error(start_stubs):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        harness = await start_stubs({"t": {"forward": f"http://127.0.0.1:{bound_socket.getsockname()[1]}"}})
        assert (await harness.call_tool("t")).status_code == 500
    assert "its upstream" in harness.close_call().requests[0].error


async def test_vapi_upstream_receives_only_its_tool_call(start_stubs, start_upstream):
    url, requests = await start_upstream(
        lambda: web.json_response({"results": [{"toolCallId": "2", "result": "real"}]})
    )
    harness = await start_stubs({"fake": {"response": "fake"}, "real": {"forward": url}})
    calls = [{"id": "1", "name": "fake"}, {"id": "2", "name": "real"}]
    response = await harness.send_request(
        "POST", "/", json={"message": {"type": "tool-calls", "toolCallList": calls}}
    )
    assert [result["result"] for result in response.json()["results"]] == ["fake", "real"]
    assert json.loads(requests[0][1])["message"]["toolCallList"] == calls[1:]
