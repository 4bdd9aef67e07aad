"""Route templates such as `GET /v1/orders/{id}`, and forwarding of tool requests to an upstream service."""

import asyncio
import re
from contextlib import aclosing
from dataclasses import replace
from urllib.parse import quote, unquote, urlencode

import httpx2
import orjson
from yarl import URL

from rig.stubs import messages
from rig.stubs.messages import (
    Arguments,
    Headers,
    HttpRequest,
    StubError,
    StubResponse,
    ToolInvocation,
    extract_vapi_result,
)
from rig.text.formatting import to_text

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")

_PARAMETER = re.compile(r"\{([\w-]+)\}")


class Route:
    def __init__(self, text: str) -> None:
        """Raise ValueError if `text` is not a valid method and path template."""
        method, _, path = " ".join(text.split()).partition(" ")
        self.method, self._path = method.upper(), path
        if self.method not in METHODS or not path.startswith("/"):
            raise ValueError(f"write one of {', '.join(METHODS)} and a path, as in GET /v1/orders/{{id}}.")
        pieces = _PARAMETER.split(path.rstrip("/"))
        literals, self.parameter_names = pieces[::2], pieces[1::2]
        if re.search(r"[{}?#\s]|/:", "".join(literals)):
            raise ValueError("write each variable part of the path as {name}, and leave out the query.")
        if any(segment.count("{") > 1 for segment in path.split("/")):
            raise ValueError("a path segment has more than one {name}. Use one parameter per segment.")
        if len(set(self.parameter_names)) < len(self.parameter_names):
            raise ValueError(
                f"the path parameters {', '.join(self.parameter_names)} are not unique. Rename one."
            )
        if re.match(r"/(mcp/?$|rig-)", path):
            raise ValueError("/mcp and paths that begin with /rig- are reserved. Choose another path.")
        self._pattern = re.compile("([^/]+)".join(map(re.escape, literals)) + "/?")

    def match_request(self, method: str, encoded_path: str) -> list[tuple[str, str]] | None:
        if method != self.method or not (match := self._pattern.fullmatch(encoded_path)):
            return None
        values = list(map(unquote, match.groups()))
        return (
            None
            if any(map(_has_path_traversal, values))
            else list(zip(self.parameter_names, values, strict=True))
        )

    def validate_arguments(self, arguments: Arguments) -> str | None:
        """Return an error message if a path parameter is missing or unsafe."""
        for name in self.parameter_names:
            if arguments.get(name) in (None, "") or _has_path_traversal(to_text(arguments[name])):
                return f"{name!r} is required, and must not be empty or contain a `.` or `..` path segment"
        return None

    def build_path(self, arguments: Arguments) -> tuple[str, Arguments]:
        """Return the percent-encoded path and the remaining arguments."""
        path = _PARAMETER.sub(lambda name: quote(to_text(arguments[name[1]]), safe=""), self._path)
        return path, {name: value for name, value in arguments.items() if name not in self.parameter_names}


def _has_path_traversal(text: str) -> bool:
    """Whether `text` has a `.` or `..` segment, which an upstream would resolve to outside the route."""
    return not {".", ".."}.isdisjoint(re.split(r"[/\\]", text))


TIMEOUT_S = 30

# Hop-by-hop headers, and headers that describe the body's encoding.
_HOP_HEADERS = {
    *("accept-encoding", "connection", "content-encoding", "content-length", "expect", "host", "keep-alive"),
    *("proxy-authorization", "te", "trailer", "transfer-encoding", "upgrade"),
}


class UpstreamClient:
    def __init__(self) -> None:
        self._transport: httpx2.AsyncHTTPTransport | None = None

    async def aclose(self) -> None:
        if self._transport:
            await self._transport.aclose()

    async def forward_request(
        self, upstream: str, route: Route | None, invocation: ToolInvocation
    ) -> StubResponse:
        """Raise StubError if the upstream is unreachable, times out or exceeds `MAX_BODY_BYTES`."""
        request = _build_request(route, invocation)
        base = URL(upstream)
        path = base.raw_path.rstrip("/") + request.route_path if request.route_path else base.raw_path
        url = URL.build(
            scheme=base.scheme,
            authority=base.raw_authority,
            path=path,
            query_string=request.query,
            encoded=True,
        )
        try:
            async with asyncio.timeout(TIMEOUT_S):
                reply = await self._send_request(url, request)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            cause = f"no answer in {TIMEOUT_S} s" if isinstance(error, TimeoutError) else type(error).__name__
            fix = "Start it, or correct `forward`"
            raise StubError(f"its upstream {base.origin()} failed ({cause}). {fix}") from error
        return extract_vapi_result(reply, request.vapi_id) if request.vapi_id else reply

    async def _send_request(self, url: URL, request: HttpRequest) -> StubResponse:
        # A bare transport keeps no cookies between calls and follows no redirects.
        self._transport = self._transport or httpx2.AsyncHTTPTransport(
            limits=httpx2.Limits(max_connections=None)
        )
        headers = [
            (name.encode(), value.encode(errors="surrogateescape"))
            for name, value in _strip_hop_headers(request.headers)
        ]
        upstream_request = httpx2.Request(request.method, str(url), headers=headers, content=request.body)
        if url.user:
            next(httpx2.BasicAuth(url.user, url.password or "").auth_flow(upstream_request))
        async with aclosing(await self._transport.handle_async_request(upstream_request)) as response:
            body = bytearray()
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > messages.MAX_BODY_BYTES:
                    raise StubError(f"its upstream answered with over {messages.MAX_BODY_BYTES:,} bytes")
        # Drop Location: the agent would follow the redirect itself, and could leak the token.
        response_headers = _strip_hop_headers(response.headers.multi_items(), "location")
        return StubResponse(
            response.status_code,
            messages.parse_json_or_text(bytes(body)),
            raw=(response_headers, bytes(body)),
        )


def _strip_hop_headers(headers: Headers, *dropped: str) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in {*_HOP_HEADERS, *dropped}]


def _build_request(route: Route | None, invocation: ToolInvocation) -> HttpRequest:
    if invocation.http_request and (route is None or invocation.http_request.route_path):
        return invocation.http_request
    headers = [
        *_strip_hop_headers(
            invocation.http_request.headers if invocation.http_request else (), "content-type"
        )
    ]
    path, arguments = route.build_path(invocation.arguments) if route else (None, invocation.arguments)
    request = HttpRequest(route.method if route else "POST", "", headers, b"", path)
    if request.method not in ("GET", "DELETE"):
        headers.append(("Content-Type", "application/json"))
        return replace(request, body=orjson.dumps(arguments))
    fields = [
        (name, to_text(item))
        for name, value in arguments.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]
    return replace(request, query=urlencode(fields))
