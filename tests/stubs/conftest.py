import asyncio
from contextlib import AsyncExitStack

import httpx2
import pytest
from aiohttp import web

from rig.stubs.log import StubCallConfig
from rig.stubs.server import StubService
from rig.suite.stubs import Stubs


class StubHarness:
    """A stub service on a loopback port, with an HTTP client."""

    def __init__(self, service, client):
        self.service, self.client = service, client
        self.pending_counts = {}
        self.base_url = service.get_tools_url("x").partition("/rig-")[0]

    def open_call(self, call_id, **config):
        self.service.open_call(
            StubCallConfig(call_id, **config), self.pending_counts.setdefault(call_id, []).append
        )

    async def call_tool(self, name, arguments=None, call_id="a"):
        return await self.client.post(f"{self.service.get_tools_url(call_id)}/{name}", json=arguments or {})

    async def call_tool_json(self, name, arguments=None, call_id="a"):
        return (await self.call_tool(name, arguments, call_id)).json()

    async def send_request(self, method, path, **request):
        return await self.client.request(method, self.base_url + path, **request)

    async def wait_for_pending_count(self, count, call_id="a"):
        async with asyncio.timeout(5):
            while self.pending_counts[call_id][-1:] != [count]:
                await asyncio.sleep(0.005)

    def close_call(self, call_id="a"):
        return self.service.close_call(call_id)


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def exit_stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start_stubs(exit_stack):
    async def start_stubs(tools, functions=None, calls=("a",), **settings):
        service = StubService(Stubs(tools=tools, **settings), (functions or {}).__getitem__)
        await service.start()
        exit_stack.push_async_callback(service.aclose)
        client = await exit_stack.enter_async_context(httpx2.AsyncClient(trust_env=False, verify=False))
        harness = StubHarness(service, client)
        for call_id in calls:
            harness.open_call(call_id)
        return harness

    return start_stubs


@pytest.fixture
def start_upstream(exit_stack):
    async def start_upstream(respond=lambda: web.json_response({"real": True})):
        """Return the server's URL and a list that collects each request with its body."""
        requests = []

        async def handle_request(request):
            requests.append((request, await request.read()))
            return respond()

        runner = web.ServerRunner(web.Server(handle_request))
        await runner.setup()
        exit_stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}", requests

    return start_upstream
