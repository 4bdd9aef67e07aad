"""The stub HTTP server of one run: `POST /tools/NAME`, tool routes, vendor webhooks and `/mcp`."""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote

import orjson
from aiohttp import web

from rig.clock import now_ms
from rig.errors import BadInput
from rig.stubs import messages
from rig.stubs.call_state import StubCall
from rig.stubs.forwarding import UpstreamClient
from rig.stubs.log import StubCallConfig, ToolLog
from rig.stubs.messages import (
    MALFORMED_BODY,
    CorrelationKeys,
    StubResponse,
    ToolInvocation,
    UnroutedRequestError,
)
from rig.stubs.routing import RequestContext, RequestRouter, authenticate_request, build_url_prefix
from rig.stubs.state import create_initial_state
from rig.stubs.tools import Stub, validate_tool
from rig.suite.stubs import Stubs

if TYPE_CHECKING:
    from rig.stubs.mcp import McpServer


class LazyMcpServer:
    """Starts the MCP server on first use, because its SDK is slower to import than all other modules."""

    def __init__(self, router: RequestRouter) -> None:
        self._router = router
        self._ready: asyncio.Future[McpServer] | None = None
        self._server_task: asyncio.Task[None] | None = None

    async def load_server(self) -> McpServer:
        if self._ready is None:
            self._ready = asyncio.get_running_loop().create_future()
            self._server_task = asyncio.create_task(self._run_server(self._ready))
        return await asyncio.shield(self._ready)

    async def handle_request(self, request_context: RequestContext, start_ms: float) -> StubResponse:
        return await (await self.load_server()).handle_request(request_context, start_ms)

    async def aclose(self) -> None:
        if self._server_task:
            self._server_task.cancel()
            await asyncio.wait([self._server_task])

    async def _run_server(self, ready: asyncio.Future[McpServer]) -> None:
        try:
            module = await asyncio.to_thread(import_module, "rig.stubs.mcp")
            server: McpServer = module.McpServer(self._router)
        except Exception as error:
            ready.set_exception(error)
            return
        async with server.sessions.run():
            ready.set_result(server)
            await asyncio.Future()


Fields = list[tuple[str, str]]

_MAX_FIELDS = 1000


class HttpHandler:
    def __init__(self, router: RequestRouter, mcp: LazyMcpServer, token: str | None) -> None:
        self._router = router
        self._mcp = mcp
        self._token = token
        routes = [(name, stub.route) for name, stub in router.stubs.items() if stub.route]
        # Try routes with fewer parameters first: /orders/latest before /orders/{id}.
        self._routes = sorted(routes, key=lambda entry: len(entry[1].parameter_names))

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        start_ms = now_ms()
        try:
            response = await self._route_request(
                await authenticate_request(request, self._token), request.content_type, start_ms
            )
        except UnroutedRequestError as error:
            response = self._router.reject_request(error)
        return _build_http_response(request, response)

    async def _route_request(
        self, request_context: RequestContext, content_type: str, start_ms: float
    ) -> StubResponse:
        http_request, query = request_context.http_request, _parse_fields(request_context.http_request.query)
        if request_context.path.rstrip("/") == "/mcp":
            request_context.correlation_keys.add_fields(query)
            return await self._mcp.handle_request(request_context, start_ms)
        name, route_path, path_fields = self._resolve_tool(http_request.method, request_context.path)
        http_request = replace(http_request, route_path=route_path)
        is_form = content_type == "application/x-www-form-urlencoded" and not _looks_like_json(
            http_request.body
        )
        invocation = (
            ToolInvocation(name or "", {})
            if is_form
            else ToolInvocation.from_json(name or "", http_request.body)
        )

        async def dispatch_invocation(invocation: ToolInvocation, **changes: Any) -> StubResponse:
            timed = replace(invocation, http_request=replace(http_request, **changes), start_ms=start_ms)
            return await self._router.dispatch_request(timed, request_context.correlation_keys)

        stub = self._router.stubs.get(name or "")
        request_context.correlation_keys.add_fields(query, stub.schema.properties if stub else ())
        if (
            calls := messages.parse_vapi_request(invocation.arguments, request_context.correlation_keys)
        ) is not None:
            dispatches = (
                dispatch_invocation(call.invocation, body=call.envelope, vapi_id=call.id) for call in calls
            )
            return messages.build_vapi_response(calls, await asyncio.gather(*dispatches))
        if retell_invocation := messages.parse_retell_request(
            invocation.arguments, request_context.correlation_keys
        ):
            invocation = replace(retell_invocation, name=name) if name and stub else retell_invocation
        elif name is None:
            fix = "POST to /tools/NAME, or give a tool that `route`."
            raise UnroutedRequestError(
                404, f"No stub answers {http_request.method} {request_context.path!r:.80}. {fix}"
            )
        if stub and not invocation.parse_error:
            if route_path and not isinstance(invocation.arguments, dict):
                invocation.arguments = {"body": invocation.arguments}
            if isinstance(invocation.arguments, dict):
                coerce_fields = stub.schema.coerce_fields
                form = _parse_fields(http_request.body.decode(errors="replace")) if is_form else []
                invocation.arguments = (
                    coerce_fields(query if route_path else [])
                    | invocation.arguments
                    | coerce_fields(form)
                    | coerce_fields(path_fields)
                )
        return await dispatch_invocation(invocation)

    def _resolve_tool(self, method: str, path: str) -> tuple[str | None, str | None, Fields]:
        """Return the tool name and, if its route matched, the path and the path parameters."""
        tool_path = path.removeprefix("/tools") if path.startswith("/tools/") else ""
        tool_name = unquote(tool_path.strip("/")) if method == "POST" else ""
        if tool_name not in self._router.stubs:
            # An agent may use rig_tools_url as the base URL of its API.
            for candidate in filter(None, (path, tool_path)):
                for name, route in self._routes:
                    if (path_fields := route.match_request(method, candidate)) is not None:
                        return name, candidate, path_fields
        return tool_name or None, None, []


def _looks_like_json(body: bytes) -> bool:
    """curl and urllib label any body as a form."""
    return body.lstrip().startswith((b"{", b"["))


def _parse_fields(text: str) -> Fields:
    try:
        return parse_qsl(text, keep_blank_values=True, max_num_fields=_MAX_FIELDS)
    except ValueError:
        raise UnroutedRequestError(
            413, f"A request had over {_MAX_FIELDS:,} fields. Have the agent send fewer."
        ) from None


def _build_http_response(request: web.BaseRequest, response: StubResponse) -> web.Response:
    if response.status is None:
        _reset_connection(request)
        return web.Response()
    if response.raw:
        return web.Response(status=response.status, headers=list(response.raw[0]), body=response.raw[1])
    body = MALFORMED_BODY.encode() if response.transport_fault else orjson.dumps(response.body)
    return web.Response(status=response.status, body=body, content_type="application/json")


def _reset_connection(request: web.BaseRequest) -> None:
    if request.transport and not request.transport.is_closing():
        # With a zero linger timeout, closing sends RST instead of FIN.
        no_linger = struct.pack("ii", 1, 0)
        request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        request.transport.abort()


_BACKLOG = 4096
_SHUTDOWN_TIMEOUT_S = 0.2


class StubService:
    def __init__(self, stubs: Stubs, find_function: Callable[[str], Callable[..., Any]]) -> None:
        self._settings = stubs
        self._find_function = find_function
        self._router = RequestRouter()
        self._upstream_client = UpstreamClient()
        self._mcp = LazyMcpServer(self._router)
        self._runner: web.ServerRunner | None = None
        self._base_url = ""

    async def start(self) -> None:
        """Validate the tools and start listening. Raise BadInput if either fails."""
        settings = self._settings
        for name, tool in settings.tools.items():
            for setting, error_message in validate_tool(tool):
                raise BadInput(f"stubs.tools.{name}.{setting}: {error_message}")
        self._router.stubs = {
            name: Stub(tool, self._find_function, self._upstream_client)
            for name, tool in settings.tools.items()
        }
        host, port = await self._start_listener()
        local_url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._base_url = (settings.public_url or local_url).rstrip("/")
        if settings.preload_mcp:
            await self._mcp.load_server()

    async def aclose(self) -> None:
        for call_id in list(self._router.active_calls):
            self.close_call(call_id)
        await asyncio.sleep(0)  # let pending requests reset their connections
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()
        await self._mcp.aclose()
        await self._upstream_client.aclose()

    def get_tools_url(self, call_id: str) -> str:
        """Return the base URL for `POST /NAME`. It contains `stubs.token`, if set."""
        return f"{self._base_url}{build_url_prefix(self._settings.token, call_id)}/tools"

    def get_mcp_url(self, call_id: str) -> str:
        return f"{self._base_url}{build_url_prefix(self._settings.token, call_id)}/mcp"

    def open_call(self, config: StubCallConfig, on_change: Callable[[int], None]) -> None:
        """Register a call. `on_change` receives the call's pending request count whenever it changes."""
        self.close_call(config.id)
        self._router.add_call(StubCall(config, create_initial_state(self._settings), on_change))

    async def invoke_tool(self, call_id: str, name: str, arguments_json: str) -> str:
        """Run a tool call that arrived over the call's transport. Return the response text for the model."""
        invocation = ToolInvocation.from_json(name, arguments_json)
        return (await self._router.dispatch_request(invocation, CorrelationKeys(rig_ids={call_id}))).text

    def close_call(self, call_id: str) -> ToolLog:
        """Reset pending requests and return the log, in which they have no `status` or `end_ms`."""
        call = self._router.remove_call(call_id)
        return call.close() if call else ToolLog()

    @property
    def routing_errors(self) -> list[str]:
        """The distinct error messages of rejected requests."""
        return list(self._router.routing_errors)

    @property
    def request_count(self) -> int:
        """The number of requests that reached a tool, excluding rejected requests."""
        return self._router.request_count

    async def _start_listener(self) -> tuple[str, int]:
        # localhost resolves to two addresses, and each would get a different ephemeral port.
        host = "127.0.0.1" if self._settings.host.lower() == "localhost" else self._settings.host
        port = self._settings.port or 0
        handler = HttpHandler(self._router, self._mcp, self._settings.token)
        # aiohttp logs the request line of a bad request, which may contain the token.
        silent_logger = logging.Logger(__name__, logging.CRITICAL)
        server = web.Server(
            handler.handle_request, handler_cancellation=True, access_log=None, logger=silent_logger
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_TIMEOUT_S)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port, backlog=_BACKLOG).start()
        except OSError as error:
            await self.aclose()
            fix = "Stop what is using the port, or change stubs.port or stubs.host."
            raise BadInput(
                f"the stubs cannot listen on {host}:{port}: {error.strerror or error}. {fix}"
            ) from error
        return host, self._runner.addresses[0][1]
