"""Suite models for tool stubs and the faults that they inject."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from rig.network import is_loopback
from rig.suite.fields import Data, Scalar, Section, Text

_KINDS = ("rules", "cart", "store", "python", "forward")
_MAX_LATENCY_MS = 3_600_000


def _parse_latency_range(value: Any) -> tuple[float, float]:
    try:
        low, high = map(float, value if isinstance(value, list | tuple) else (value, value))
    except TypeError, ValueError:
        raise ValueError(f"{value!r:.60} is not a latency. Write 300, or a range as [300, 2500]") from None
    if not 0 <= low <= high <= _MAX_LATENCY_MS:
        raise ValueError(f"{value!r:.60} must be from 0 to {_MAX_LATENCY_MS}, with the lower end first")
    return low, high


def validate_http_url(text: str) -> str:
    try:
        url = urlsplit(text)
        is_http = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_http = False
    if not is_http or " " in text or not text.isprintable():
        raise ValueError("this is not an HTTP URL. Write it as https://api.example.com")
    return text


def _validate_base_url(text: str) -> str:
    if "@" in urlsplit(validate_http_url(text)).netloc or "?" in text or "#" in text:
        raise ValueError("this URL has a login, a query or a fragment. Keep only its host, port and path")
    return text


def _validate_tool_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,127}", text, re.ASCII):
        raise ValueError(f"{text!r:.60} is not a valid tool name. Use letters, digits, _, . and -")
    return text


def _validate_token(text: str) -> str:
    if not re.fullmatch(r"[!-~]{16,512}", text):
        raise ValueError("a token takes 16 to 512 ASCII characters and no space. Try `openssl rand -hex 16`")
    return text


def _validate_condition(value: Any) -> Any:
    if value is None or isinstance(value, dict) or (isinstance(value, str) and "{{" in value):
        return value
    raise ValueError('write arguments to match, as {size: 2}, or a test, as "{{ args.size > 8 }}"')


_NUMBER = {"type": "number", "minimum": 0}
_PAIR = {"type": "array", "items": _NUMBER, "minItems": 2, "maxItems": 2}

Latency = Annotated[
    tuple[float, float], BeforeValidator(_parse_latency_range), WithJsonSchema({"anyOf": [_NUMBER, _PAIR]})
]
Status = Annotated[int, Field(ge=200, le=599)]
BaseUrl = Annotated[Text, AfterValidator(_validate_base_url)]
ToolName = Annotated[str, AfterValidator(_validate_tool_name)]


class Faults(Section):
    """Fault injection settings. They are set on a tool, and a scenario can override them."""

    latency_ms: Latency = (0, 0)
    """The latency added to each response: a number, or `[low, high]` for a uniform distribution."""
    error_rate: Annotated[float, Field(ge=0, le=1)] = 0
    """The fraction of requests that fail, from 0 to 1."""
    error_status: Annotated[int, Field(ge=400, le=599)] = 500
    """The HTTP status returned when `error_kind` is `status`."""
    error_kind: Literal["status", "hang", "reset", "malformed"] = "status"
    """How a request fails: `error_status`, no response, a connection reset, or a body that is not JSON."""
    fail_first: Annotated[int, Field(ge=0)] = 0
    """Fail this many valid requests at the start of each call."""


class Rule(Section):
    when: Annotated[Data, AfterValidator(_validate_condition)] = None
    """Arguments that must match, or a `{{ }}` condition. The last rule omits it, and is the default."""
    response: Data = None
    """The response body, which may contain templates."""
    status: Status | None = None
    """The HTTP status. Defaults to the tool's `status`."""


class Tool(Faults):
    description: Scalar = ""
    """The tool's description for a language model, over MCP and on `chat` and `realtime`."""
    parameters: dict[str, Data] = {"type": "object"}
    """The JSON Schema of the arguments. Invalid arguments get a 422 response."""
    route: Text | None = None
    """An additional method and path to serve, to match an existing API, such as `GET /v1/orders/{id}`."""
    status: Status = 200
    """The HTTP status of a response."""
    response: Data = None
    """The response body. `{{ }}` templates can use `args`, `context`, `state`, and the `result` of a cart or
    store operation."""
    rules: list[Rule] | None = None
    """Conditional responses: the first match wins. The default is a last rule with no `when`, or else
    `response`."""
    cart: Literal["add", "remove", "update", "view", "clear"] | None = None
    """The operation that this tool performs on the call's cart."""
    store: Literal["set", "get", "delete", "list"] | None = None
    """The operation that this tool performs on the call's key-value store."""
    state: Text | None = None
    """The name of the cart or store. Tools with the same `state` share it. Defaults to `cart` or `store`."""
    using: dict[str, Data] | None = None
    """The input of the cart or store operation, instead of the arguments: `{item: "{{ args.sku }}"}`."""
    python: Text | None = None
    """A handler function, as `file.py:function` or `module:function`. It may be async."""
    forward: BaseUrl | None = None
    """The URL of the real service. The stub validates the arguments, injects faults and forwards."""

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        kinds = [name for name in _KINDS if getattr(self, name) is not None]
        if self.response is not None and kinds in ([], ["python"], ["forward"]):
            kinds.insert(0, "response")
        if not kinds:
            raise ValueError(f"this tool has no answer. Give it one of response, {', '.join(_KINDS)}")
        if len(kinds) > 1:
            raise ValueError(f"this tool has {' and '.join(kinds)}. Keep one, or make a tool of each")
        if self.state_name is None and (self.state is not None or self.using is not None):
            raise ValueError("`state` and `using` belong to a cart or a store. Add one, or remove them")
        if self.forward and self.status != 200:
            raise ValueError("a forwarded tool has its upstream's status. Remove status, or use error_status")
        return self

    @model_validator(mode="after")
    def _validate_default_rule(self) -> Self:
        if self.rules is None:
            return self
        defaults = [rule.when is None for rule in self.rules]
        if any(defaults[:-1]) or (any(defaults) and self.response is not None):
            raise ValueError("a rule with no `when` always matches. Put it last, with no `response` beside")
        if not any(defaults) and self.response is None:
            raise ValueError("these rules have no default. End them with a rule that has no `when`")
        return self

    @property
    def state_name(self) -> str | None:
        """The key of this tool's cart or store in the call's state."""
        if self.cart or self.store:
            return self.state or ("cart" if self.cart else "store")
        return None


class Stubs(Section):
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The stub server's port. Defaults to a free port."""
    host: Text = "127.0.0.1"
    """The address to bind. A non-loopback address requires `token`."""
    public_url: BaseUrl | None = None
    """The URL at which a remote agent reaches the stubs, such as a tunnel's. Requires `token`."""
    token: Annotated[Text, AfterValidator(_validate_token)] | None = None
    """A secret that each request must carry."""
    preload_mcp: bool = False
    """Load the MCP server before the first call, so that its start-up does not delay the agent."""
    initial_state: dict[str, Data] = {}
    """The state at the start of each call, keyed by the name of the cart or store."""
    tools: dict[ToolName, Tool] = {}
    """The tools, by name. The agent calls `POST /tools/NAME` with the arguments as JSON."""

    @model_validator(mode="after")
    def _validate_exposure(self) -> Self:
        if self.token is None and (self.public_url or not is_loopback(self.host)):
            raise ValueError("other machines could reach these stubs. Add `token: ${STUBS_TOKEN}`")
        if self.host in ("0.0.0.0", "::") and not self.public_url:
            raise ValueError(f"an agent cannot dial {self.host}. Add public_url, or name one address as host")
        return self

    @model_validator(mode="after")
    def _validate_routes_and_state(self) -> Self:
        routes: dict[str, str] = {}
        state_types: dict[str, type] = {name: type(value) for name, value in self.initial_state.items()}
        for name, tool in self.tools.items():
            route = re.sub(r"\{[^{}]*\}", "{}", " ".join((tool.route or "").split())).rstrip("/")
            if route and routes.setdefault(route, name) != name:
                raise ValueError(f"{routes[route]} and {name} have the same route. Change one, or use rules")
            state_type, description = (
                (list, "a cart (a list)") if tool.cart else (dict, "a store (a mapping)")
            )
            if tool.state_name and state_types.setdefault(tool.state_name, state_type) is not state_type:
                fix = "Give it another name with `state`, or change initial_state"
                raise ValueError(
                    f"{name} needs {tool.state_name!r} to be {description}, and it is not. {fix}"
                )
            lines = self.initial_state.get(tool.state_name or "") if tool.cart else None
            if isinstance(lines, list) and not all(
                isinstance(line, dict) and "item" in line for line in lines
            ):
                raise ValueError("a line of the cart in initial_state has no item. Write it as {item: fries}")
        return self
