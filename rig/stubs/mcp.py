"""The stubs as a stateless MCP server over streamable HTTP. Each request identifies its call."""

import asyncio
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import httpx2
import orjson
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from rig.stubs import messages
from rig.stubs.messages import RESET, StubResponse, ToolInvocation
from rig.stubs.routing import RequestContext, RequestRouter
from rig.stubs.state import get_advertised_schema

_SCOPE_KEY = "rig.exchange"


@dataclass
class _Exchange:
    """Passed through the MCP SDK in the ASGI scope."""

    request_context: RequestContext
    start_ms: float
    response: StubResponse | None = None


class McpServer:
    def __init__(self, router: RequestRouter) -> None:
        self._router = router
        self._pending: dict[asyncio.Task[StubResponse], tuple[set[str], Any]] = {}
        server = Server("voicerig-stubs", on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        server.middleware.clear()  # OpenTelemetry spans, on by default
        self.sessions = StreamableHTTPSessionManager(server, json_response=True, stateless=True)

    async def handle_request(self, request_context: RequestContext, start_ms: float) -> StubResponse:
        exchange, original = _Exchange(request_context, start_ms), request_context.http_request
        if original.method != "POST":
            # A stateless server has no stream to open (GET) and no session to end (DELETE).
            return StubResponse(405, raw=([("Allow", "POST")], b""))
        self._handle_cancellation(request_context)

        async def app(scope: MutableMapping[str, Any], receive: Any, send: Any) -> None:
            await self.sessions.handle_request({**scope, _SCOPE_KEY: exchange}, receive, send)

        headers = [(name.encode(), value.encode(errors="replace")) for name, value in original.headers]
        request = httpx2.Request("POST", "http://localhost/mcp", headers=headers, content=original.body)
        response = await httpx2.ASGITransport(app).handle_async_request(request)
        if exchange.response and exchange.response.transport_fault:
            return exchange.response
        return StubResponse(
            response.status_code, raw=(response.headers.multi_items(), await response.aread())
        )

    def _handle_cancellation(self, request_context: RequestContext) -> None:
        """Older clients cancel with a notification, which the SDK cannot route without a session."""
        match messages.parse_json_or_text(request_context.http_request.body):
            case {"method": "notifications/cancelled", "params": {"requestId": request_id}}:
                tasks = [
                    task
                    for task, key in self._pending.items()
                    if key == (request_context.correlation_keys.rig_ids, request_id)
                ]
                if len(tasks) == 1:
                    tasks[0].cancel()

    async def _list_tools(self, context: ServerRequestContext[Any], params: Any) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=name, description=stub.tool.description, input_schema=get_advertised_schema(stub.tool)
            )
            for name, stub in self._router.stubs.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        assert context.request
        exchange: _Exchange = context.request.scope[_SCOPE_KEY]
        exchange.request_context.correlation_keys.add_fields((params.meta or {}).items())
        try:
            invocation = ToolInvocation.from_json(params.name, orjson.dumps(params.arguments or {}))
        except TypeError as error:
            invocation = ToolInvocation(params.name, None, f"the arguments are not plain JSON ({error})")
        invocation.start_ms = exchange.start_ms
        task = asyncio.create_task(
            self._router.dispatch_request(invocation, exchange.request_context.correlation_keys)
        )
        self._pending[task] = exchange.request_context.correlation_keys.rig_ids, context.request_id
        try:
            await asyncio.wait([task])
        finally:
            del self._pending[task]
            task.cancel()
        if not task.cancelled():
            exchange.response = task.result()
        reply = exchange.response or RESET
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=reply.text)],
            structured_content=reply.body if isinstance(reply.body, dict) and not reply.is_error else None,
            is_error=reply.is_error,
        )
