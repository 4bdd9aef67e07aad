"""Authentication of stub requests, and their dispatch to a call and a tool."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hmac import compare_digest
from urllib.parse import quote, unquote, unquote_plus

from aiohttp import web

from rig.network import is_loopback
from rig.stubs.call_state import StubCall
from rig.stubs.messages import (
    MAX_BODY_BYTES,
    CorrelationKeys,
    HttpRequest,
    StubResponse,
    ToolInvocation,
    UnroutedRequestError,
    is_rig_field,
    normalize_phone_number,
    strip_correlation_fields,
)
from rig.stubs.tools import Stub

_PREFIX = re.compile(r"(?:/rig-token/(?P<token>[^/]+))?(?:/rig-call/(?P<call>[^/]+))?(?P<path>.*)", re.DOTALL)
_READ_BYTES = 65_536


@dataclass(frozen=True)
class RequestContext:
    """An authenticated request. The token is removed, so it cannot reach a log or an upstream."""

    path: str
    """Percent-encoded, without the token and call prefix."""
    http_request: HttpRequest
    correlation_keys: CorrelationKeys


def build_url_prefix(token: str | None, call_id: str) -> str:
    call = f"/rig-call/{quote(call_id, safe='')}"
    return f"/rig-token/{quote(token, safe='')}{call}" if token else call


async def authenticate_request(request: web.BaseRequest, token: str | None) -> RequestContext:
    """Check the origin and token, then read the request. Raise UnroutedRequestError to reject it."""
    parts = _PREFIX.fullmatch(request.rel_url.raw_path)
    assert parts
    _reject_browser_request(request, token)
    if token:
        _check_token(request, unquote(parts["token"] or ""), token)
    keys = CorrelationKeys(rig_ids={unquote(parts["call"])} if parts["call"] else set())
    keys.add_fields(request.headers.items())
    keys.add_fields((name, value) for name, value in request.query.items() if is_rig_field(name))
    headers = [
        (name, value) for name, value in request.headers.items() if _is_forwardable(name, value, token)
    ]
    query = "&".join(
        field
        for field in request.rel_url.raw_query_string.split("&")
        if _is_forwardable(unquote_plus(field.partition("=")[0]), field, token)
    )
    body = await _read_body(request)
    path = parts["path"]
    for encoding in _get_token_encodings(token):
        body, path = body.replace(encoding.encode(), b"HIDDEN"), path.replace(encoding, "HIDDEN")
    return RequestContext(path, HttpRequest(request.method, query, headers, body), keys)


def _reject_browser_request(request: web.BaseRequest, token: str | None) -> None:
    # Node's fetch sends Sec-Fetch-Mode too, but only a browser sends these.
    if "Origin" in request.headers or "Sec-Fetch-Site" in request.headers:
        raise UnroutedRequestError(
            403, "A request came from a web page. If it was the agent's, drop its Origin header."
        )
    # A DNS rebinding page sends neither header, but its Host header is not a loopback name.
    host = re.sub(r":\d+$", "", request.headers.get("Host", "localhost")).strip("[]")
    if not token and not is_loopback(host):
        fix = "Use 127.0.0.1, or set stubs.token for a tunnel or a container."
        raise UnroutedRequestError(403, f"A request's Host header is not a loopback address. {fix}")


def _check_token(request: web.BaseRequest, path_token: str, token: str) -> None:
    candidates = (
        path_token,
        request.headers.get("Authorization", "").rpartition(" ")[2],
        request.headers.get("X-Rig-Token", ""),
        request.headers.get("X-Vapi-Secret", ""),
        request.query.get("rig_token", ""),
    )
    if not any(compare_digest(text.encode(errors="replace"), token.encode()) for text in candidates):
        fix = "Have the agent use rig_tools_url, or send stubs.token in the header X-Rig-Token."
        raise UnroutedRequestError(401, f"A request lacked the stubs' token. {fix}")


def _get_token_encodings(token: str | None) -> set[str]:
    return {token, quote(token, safe="")} if token else set()


def _is_forwardable(name: str, value: str, token: str | None) -> bool:
    return not is_rig_field(name) and not (token and (token in value or token in unquote(value)))


async def _read_body(request: web.BaseRequest) -> bytes:
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    while request.can_read_body and (chunk := await request.content.read(_READ_BYTES)):
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise UnroutedRequestError(
                413, f"A request was over {MAX_BODY_BYTES:,} bytes. Have the agent send less."
            )
    return bytes(body)


MAX_ROUTING_ERRORS = 20

_MAX_ENDED_CALLS = 20_000
_CORRELATION_HINT = (
    "Have the agent use the custom parameter rig_tools_url or rig_mcp_url, "
    "or send rig_call_id in the header X-Rig-Call-Id."
)


class RequestRouter:
    def __init__(self) -> None:
        self.stubs: Mapping[str, Stub] = {}
        self.active_calls: dict[str, StubCall] = {}
        self.routing_errors: list[str] = []
        self.request_count = 0
        # Both indexes retain recently ended calls, so that a late request is not routed to a new call.
        self._by_id: dict[str, set[str]] = {}
        self._by_number: dict[str, set[str]] = {}
        self._ended: deque[tuple[str, list[tuple[dict[str, set[str]], str]]]] = deque()

    def add_call(self, call: StubCall) -> None:
        self.active_calls[call.config.id] = call
        for index, name in self._get_index_entries(call):
            index.setdefault(name, set()).add(call.config.id)

    def remove_call(self, call_id: str) -> StubCall | None:
        if call := self.active_calls.pop(call_id, None):
            self._ended.append((call_id, self._get_index_entries(call)))
        if len(self._ended) > _MAX_ENDED_CALLS:
            self._remove_index_entries(*self._ended.popleft())
        return call

    async def dispatch_request(self, invocation: ToolInvocation, keys: CorrelationKeys) -> StubResponse:
        try:
            stub = self.stubs.get(invocation.name)
            if stub is None:
                fix = "Add it under stubs.tools, or correct the name in the agent."
                raise UnroutedRequestError(
                    404, f"The agent asked for the tool {invocation.name!r:.80}, which has no stub. {fix}"
                )
            if isinstance(invocation.arguments, dict):
                keys = keys.copy()
                keys.add_fields(invocation.arguments.items(), stub.schema.properties)
                invocation = replace(
                    invocation,
                    arguments=strip_correlation_fields(invocation.arguments, stub.schema.properties),
                )
            call = self._find_call(keys, f"A request for {invocation.name}")
            call.check_request_limit()
        except UnroutedRequestError as error:
            return self.reject_request(error)
        self.request_count += 1
        return await call.handle_request(stub, invocation)

    def reject_request(self, error: UnroutedRequestError) -> StubResponse:
        if str(error) not in self.routing_errors and len(self.routing_errors) < MAX_ROUTING_ERRORS:
            self.routing_errors.append(str(error))
        return StubResponse.from_error(error.status, str(error))

    def _find_call(self, keys: CorrelationKeys, subject: str) -> StubCall:
        unknown = f"{subject} named a call that the rig did not place."
        if not keys.rig_ids <= self._by_id.keys():
            raise UnroutedRequestError(404, f"{unknown} {_CORRELATION_HINT}")
        ids = keys.rig_ids | keys.ids | keys.candidates
        matches = [self._by_id[text] for text in ids if text in self._by_id]
        if not matches:
            mentioned = filter(str.isdigit, map(normalize_phone_number, keys.candidates))
            numbers = {*map(normalize_phone_number, keys.numbers), *mentioned}
            matches = [self._by_number[number] for number in numbers if number in self._by_number]
        if not matches and (keys.ids or keys.numbers):
            other_fix = "If that id or number is an ordinary argument, list it in the tool's parameters."
            raise UnroutedRequestError(404, f"{unknown} {_CORRELATION_HINT} {other_fix}")
        candidates = [self.active_calls.keys() & calls for calls in matches] or [set(self.active_calls)]
        if not all(candidates):
            when = "named a call that had ended" if matches else "came while no call was live"
            raise UnroutedRequestError(
                410,
                f"{subject} {when}. If the agent works on after a call, this is harmless. "
                f"{_CORRELATION_HINT}",
            )
        common = set.intersection(*candidates)
        if len(common) != 1:
            cause = "could belong to several live calls" if common else "named two different calls"
            raise UnroutedRequestError(
                409, f"{subject} {cause}. {_CORRELATION_HINT} Or run one call at a time."
            )
        return self.active_calls[common.pop()]

    def _get_index_entries(self, call: StubCall) -> list[tuple[dict[str, set[str]], str]]:
        config = call.config
        entries = [(self._by_id, name) for name in {config.id, config.carrier_call_id} if name]
        return (
            [*entries, (self._by_number, normalize_phone_number(config.from_number))]
            if config.from_number
            else entries
        )

    def _remove_index_entries(self, call_id: str, entries: list[tuple[dict[str, set[str]], str]]) -> None:
        for index, name in entries if call_id not in self.active_calls else ():
            index.get(name, set()).discard(call_id)
            if not index.get(name):
                index.pop(name, None)
