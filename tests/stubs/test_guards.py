import subprocess
import sys

import httpx2
import pytest

from rig.errors import BadInput
from rig.stubs.messages import StubError
from rig.stubs.schema import ArgumentSchema

pytestmark = pytest.mark.anyio

TOKEN = "a/long+secret=0123456789"
ECHO = {"t": {"response": "{{ args }}"}}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example:8700"}, 403),
        ({"Host": "localhost:8700", "Sec-Fetch-Mode": "cors"}, 200),
    ],
)
async def test_browser_requests_are_rejected(start_stubs, headers, status):
    harness = await start_stubs(ECHO)
    assert (await harness.send_request("POST", "/tools/t", headers=headers)).status_code == status
    assert harness.service.request_count == (status == 200)


async def test_token_is_required_and_never_logged(start_stubs):
    harness = await start_stubs(ECHO, token=TOKEN)
    for path in ("/tools/t", "/mcp", "/rig-token/wrong/tools/t", "/tools/t?rig_token=é"):
        assert (await harness.send_request("POST", path)).status_code == 401
    for credentials in (
        {"headers": {"Authorization": f"Bearer {TOKEN}", "Host": "tunnel.example"}},
        {"headers": {"X-Rig-Token": TOKEN}},
        {"params": {"rig_token": TOKEN}},
    ):
        assert (await harness.send_request("POST", "/tools/t", **credentials)).status_code == 200
    assert (await harness.call_tool("t", {"note": harness.service.get_tools_url("a")})).status_code == 200
    assert "0123456789" not in repr((harness.close_call(), harness.service.routing_errors))


async def test_urls_use_public_url(start_stubs):
    harness = await start_stubs(ECHO, token="x" * 16, public_url="https://stubs.example/")
    assert harness.service.get_mcp_url("a") == f"https://stubs.example/rig-token/{'x' * 16}/rig-call/a/mcp"


async def test_size_and_log_length_are_bounded(start_stubs):
    harness = await start_stubs(ECHO)
    assert (await harness.call_tool("t", {"text": "x" * 1_000_000})).status_code == 413
    for _ in range(999):
        await harness.service.invoke_tool("a", "t", "{}")
    assert [(await harness.call_tool("t")).status_code for _ in range(2)] == [200, 429]
    assert len(harness.close_call().requests) == 1000


async def test_remote_ref_is_never_fetched(start_stubs, start_upstream):
    url, requests = await start_upstream()
    with pytest.raises(BadInput, match="none is fetched"):
        await start_stubs({"t": {"response": 1, "parameters": {"$ref": url}}})
    with pytest.raises(StubError):
        ArgumentSchema({"$ref": url}).validate_arguments({})
    assert requests == []
    assert ArgumentSchema({"$ref": "#/$defs/a", "$defs": {"a": {"required": ["x"]}}}).validate_arguments({})


async def test_port_in_use_raises_bad_input(start_stubs):
    harness = await start_stubs(ECHO)
    with pytest.raises(BadInput, match=r"change stubs\.port"):
        await start_stubs(ECHO, port=httpx2.URL(harness.base_url).port)


def test_mcp_sdk_is_imported_lazily():
    code = "import sys, rig.stubs.server; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
