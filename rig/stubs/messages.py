"""Tool requests and responses: correlation keys, bounded JSON, and Vapi's and Retell's webhook envelopes."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from rig.clock import now_ms
from rig.text.formatting import to_text

_ID_FIELDS = {"callid", "callsid", "carriercallid", "callcontrolid", "calluuid", "twiliocallsid"}
_NUMBER_FIELDS = {"fromnumber", "callernumber", "callerid"}
_RIG_FIELDS = {"rigcallid", "rigtoken", "rigtoolsurl", "rigmcpurl"}
# Fields with unknown names are matched by value; a shorter value could equal an id by chance.
_CANDIDATE_LENGTHS = range(8, 200)


@dataclass
class CorrelationKeys:
    """The values in a request that can identify its call."""

    rig_ids: set[str] = field(default_factory=set)
    """From `rig_call_id` fields. Each must identify an active call."""
    ids: set[str] = field(default_factory=set)
    """From call id fields. If none of these or of `numbers` is known, the call is not the rig's."""
    numbers: set[str] = field(default_factory=set)
    """From caller number fields."""
    candidates: set[str] = field(default_factory=set)
    """From other fields. Used only if they equal a known call id or number."""

    def add_fields(self, fields: Iterable[tuple[str, Any]], parameters: Container[str] = ()) -> None:
        """Collect keys from `fields`. Names in `parameters` are tool arguments, and match by value only."""
        for name, value in fields:
            if not isinstance(value, str) or not value:
                continue
            normalized_name = _normalize_field_name(name)
            if normalized_name == "rigcallid":
                self.rig_ids.add(value)
            elif normalized_name in _ID_FIELDS and name not in parameters:
                self.ids.add(value)
            elif normalized_name in _NUMBER_FIELDS and name not in parameters:
                self.numbers.add(value)
            elif normalized_name in _ID_FIELDS or len(value) in _CANDIDATE_LENGTHS:
                self.candidates.add(value)

    def copy(self) -> CorrelationKeys:
        return CorrelationKeys(set(self.rig_ids), set(self.ids), set(self.numbers), set(self.candidates))


def is_rig_field(name: str) -> bool:
    return _normalize_field_name(name) in _RIG_FIELDS


def strip_correlation_fields(arguments: dict[str, Any], parameters: Container[str]) -> dict[str, Any]:
    """Drop correlation fields, unless the tool declares them in `parameters`."""
    return {
        name: value
        for name, value in arguments.items()
        if name in parameters or not (is_rig_field(name) or _normalize_field_name(name) in _ID_FIELDS)
    }


def normalize_phone_number(text: str) -> str:
    """Strip formatting and `+`, which a query string decodes as a space."""
    return re.sub(r"[\s()+.-]", "", text)


def _normalize_field_name(name: str) -> str:
    """Map `X-Call-Sid`, `call_sid` and `CallSid` to `callsid`."""
    return name.lower().removeprefix("x-").replace("-", "").replace("_", "")


MAX_BODY_BYTES = 1_000_000
MAX_DEPTH = 32

Arguments = dict[str, Any]


def parse_json(text: str | bytes) -> Any:
    """Parse JSON within the size and depth limits. A ValueError's text completes "the arguments are"."""
    if len(text) > MAX_BODY_BYTES:
        raise ValueError(f"over {MAX_BODY_BYTES:,} bytes")
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg})") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = (item.values() if isinstance(item, dict) else item for item in level if _is_container(item))
        if not (level := [child for group in groups for child in group]):
            return value
    raise ValueError(f"nested over {MAX_DEPTH} deep")


def parse_json_or_text(body: str | bytes) -> Any:
    try:
        return parse_json(body)
    except ValueError:
        return body if isinstance(body, str) else body.decode(errors="replace")


def copy_json(value: Any) -> Any:
    """Deep-copy through JSON. Raise TypeError or ValueError if `value` is not serializable."""
    return parse_json(orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS))


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list)


Headers = Sequence[tuple[str, str]]

MALFORMED_BODY = '{"result": {"status": "o'


class StubError(Exception):
    """An error in the stub itself, as opposed to an injected fault."""


class UnroutedRequestError(Exception):
    """A request that reaches no tool. The message omits call ids, so that repeats can be deduplicated."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class HttpRequest:
    """The agent's HTTP request without the rig's token, for forwarding."""

    method: str
    query: str
    headers: Headers
    body: bytes
    route_path: str | None = None
    """The percent-encoded path, if the request matched the tool's route."""
    vapi_id: str | None = None
    """The tool call id, if the body is a Vapi envelope."""


@dataclass
class ToolInvocation:
    name: str
    arguments: Any
    parse_error: str | None = None
    """The parse error, if the arguments are not valid JSON."""
    http_request: HttpRequest | None = None
    start_ms: float = field(default_factory=now_ms)

    @classmethod
    def from_json(cls, name: str, text: str | bytes) -> ToolInvocation:
        try:
            return cls(name, parse_json(text) if text.strip() else {})
        except ValueError as error:
            prefix = text[:200] if isinstance(text, bytes) else text[:200].encode(errors="replace")
            return cls(name, prefix.decode(errors="replace"), f"the arguments are {error}")


@dataclass(frozen=True)
class StubResponse:
    status: int | None
    body: Any = None
    transport_fault: Literal["reset", "malformed"] | None = None
    raw: tuple[Headers, bytes] | None = None
    """Headers and body to send verbatim."""

    @classmethod
    def from_error(cls, status: int, message: str) -> StubResponse:
        return cls(status, {"error": message})

    @property
    def is_error(self) -> bool:
        return self.status is None or self.status >= 400

    @property
    def text(self) -> str:
        """The body as text for a language model. Errors include the HTTP status, which it cannot see."""
        if self.status is None:
            return to_text({"error": "the connection was reset"})
        if not self.is_error:
            return to_text(self.body)
        fields = self.body if isinstance(self.body, dict) else {"error": self.body}
        return to_text({"status": self.status} | fields)


RESET = StubResponse(None, transport_fault="reset")


_MAX_TOOL_CALLS = 50


@dataclass(frozen=True)
class VapiToolCall:
    id: str
    invocation: ToolInvocation
    envelope: bytes
    """The Vapi message reduced to this tool call, for forwarding."""


def parse_retell_request(body: Any, keys: CorrelationKeys) -> ToolInvocation | None:
    match body:
        case {"name": str(name), "args": arguments, "call": dict(call)}:
            keys.add_fields([("from_number", call.get("from_number")), ("id", call.get("call_id"))])
            _collect_keys(keys, call, "metadata", "retell_llm_dynamic_variables", "telephony_identifier")
            _collect_keys(keys, call, "custom_sip_headers")
            return _create_invocation(name, arguments)
    return None


def parse_vapi_request(body: Any, keys: CorrelationKeys) -> list[VapiToolCall] | None:
    """Return None if `body` is not from Vapi, and [] for other Vapi events, such as a status update.

    Raises UnroutedRequestError if the tool call list is malformed.
    """
    match body:
        case {"message": {"type": "tool-calls"} as message}:
            pass
        case {"message": {"type": str(), "call": dict()}}:
            return []
        case _:
            return None
    call = _get_object(message, "call")
    number = _get_object(call, "customer").get("number") or _get_object(message, "customer").get("number")
    keys.add_fields([("from_number", number), ("id", call.get("id"))])
    keys.add_fields([("call_sid", call.get("phoneCallProviderId"))])
    _collect_keys(keys, call, "metadata", "transport")
    _collect_keys(keys, _get_object(call, "assistantOverrides"), "metadata", "variableValues")
    entries = message.get("toolCallList") or message.get("toolCalls")
    if not isinstance(entries, list) or len(entries) > _MAX_TOOL_CALLS:
        raise UnroutedRequestError(
            400, f"A Vapi message needs a toolCallList of 1 to {_MAX_TOOL_CALLS} tool calls."
        )
    return [_parse_vapi_tool_call(body, entry) for entry in entries]


def build_vapi_response(calls: list[VapiToolCall], responses: list[StubResponse]) -> StubResponse:
    """Vapi expects a tool error as `error` in a 200. A reset or malformed body fails the whole batch."""
    if broken := next((response for response in responses if response.transport_fault), None):
        return broken
    results = [
        {
            "name": call.invocation.name,
            "toolCallId": call.id,
            "error" if response.is_error else "result": response.text,
        }
        for call, response in zip(calls, responses, strict=True)
    ]
    return StubResponse(200, {"results": results} if calls else {})


def extract_vapi_result(response: StubResponse, tool_call_id: str) -> StubResponse:
    """Extract the result for `tool_call_id` from an upstream's Vapi response."""
    results = _get_object({"body": response.body}, "body").get("results")
    for result in results if isinstance(results, list) else ():
        if isinstance(result, dict) and result.get("toolCallId") == tool_call_id:
            error = result.get("error")
            return (
                StubResponse.from_error(500, error)
                if error
                else StubResponse(response.status, result.get("result"))
            )
    return response


def _parse_vapi_tool_call(body: dict[str, Any], entry: Any) -> VapiToolCall:
    function = _get_object(entry, "function") or entry
    match entry, function:
        case {"id": str(tool_call_id)}, {"name": str(name)}:
            single_call_lists = {
                key: [entry] for key in ("toolCallList", "toolCalls") if key in body["message"]
            }
            envelope = orjson.dumps(body | {"message": body["message"] | single_call_lists})
            invocation = _create_invocation(name, function.get("arguments", function.get("parameters")))
            return VapiToolCall(tool_call_id, invocation, envelope)
    raise UnroutedRequestError(400, "A tool call in a Vapi message has no `id` or no `name`. Send both.")


def _create_invocation(name: str, arguments: Any) -> ToolInvocation:
    if isinstance(arguments, str):
        return ToolInvocation.from_json(name, arguments)
    return ToolInvocation(name, {} if arguments is None else arguments)


def _get_object(value: Any, name: str) -> dict[str, Any]:
    child = value.get(name) if isinstance(value, dict) else None
    return child if isinstance(child, dict) else {}


def _collect_keys(keys: CorrelationKeys, parent: dict[str, Any], *names: str) -> None:
    for name in names:
        keys.add_fields(_get_object(parent, name).items())
