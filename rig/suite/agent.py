"""Suite models for external services: the agent under test, language models and speech recognition."""

from ipaddress import ip_network
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from rig.suite.fields import Data, Milliseconds, NameOrPath, OneOrMany, Scalar, Section, SuitePath, Text


def _validate_header_value(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a header value must be printable ASCII. Remove line breaks and accents")
    return text


def _validate_variable_name(text: str) -> str:
    if not (text.isascii() and text.isidentifier()):
        raise ValueError(f"{text!r} is not an environment variable name. Use letters, digits and _")
    return text


def _parse_network(text: str) -> str:
    try:
        return str(ip_network(text, strict=False))
    except ValueError:
        raise ValueError(f"{text!r} is not an address. Write it as 10.0.0.5 or 10.0.0.0/24") from None


def select_transport_name(url: str, named: str | None = None) -> str:
    """Return `named`, or else the default transport for the URL's scheme."""
    return named or ("sip" if url.lower().startswith(("sip:", "sips:")) else "twilio")


EnvName = Annotated[str, AfterValidator(_validate_variable_name)]
EnvValue = Annotated[Scalar, Field(pattern=r"^[^\x00]*$")]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")]
HeaderValue = Annotated[Text, AfterValidator(_validate_header_value)]


class IceServer(Section):
    urls: OneOrMany[Annotated[Text, Field(pattern=r"^(stuns?|turns?):")]]
    """The server's `stun:` or `turn:` URLs."""
    username: Text | None = None
    """The TURN user name."""
    credential: Text | None = None
    """The TURN password."""


class Answer(Section):
    command: Text | list[Scalar] | None = None
    """A command that makes the agent dial each call. Its environment has `RIG_URL`, `RIG_TO`, `RIG_CALL_ID`
    and `RIG_CONTEXT`."""
    hook: Text | None = None
    """A Python function that makes the agent dial each call, as `file.py:function` or `module:function`."""
    wait_ms: Milliseconds = 30_000
    """The timeout for the agent's call to arrive."""
    ring_ms: Annotated[Milliseconds, Field(le=50_000)] = 1000
    """How long the call rings before the rig answers."""
    allow: OneOrMany[Annotated[Text, AfterValidator(_parse_network)]] = []
    """The IP addresses or CIDR networks that may call, in addition to loopback."""


class Agent(Section):
    name: Text | None = None
    """The agent's name in run history and reports. Defaults to the suite's name."""
    transport: Text = "twilio"
    """The protocol that the agent speaks. Defaults to `sip` for a `sip:` URL."""
    url: Text
    """The agent's endpoint. With a carrier transport, this may be the agent's voice webhook."""
    greeting: Literal["auto", "required", "none"] = "auto"
    """Whether the agent speaks first. `auto` waits up to `greeting_wait_ms` for a greeting."""
    greeting_wait_ms: Milliseconds = 4000
    """How long `greeting: auto` waits before the caller speaks first."""
    sample_rate: int | None = None
    """The audio sample rate in Hz, for transports that support several."""
    codec: Annotated[Text, AfterValidator(str.lower)] | None = None
    """The audio codec, for transports that support several."""
    bearer_token: HeaderValue | None = None
    """A token or API key, sent as `Authorization: Bearer …`."""
    headers: dict[HeaderName, HeaderValue] = {}
    """HTTP headers sent with every request to the agent's origin."""
    auth_token: Text | None = None
    """The carrier account's auth token, used to sign requests."""
    webhook_method: Literal["POST", "GET"] | None = None
    """The HTTP method of the voice webhook request. Defaults to the carrier's default."""
    allow_origins: OneOrMany[Text] = []
    """Additional origins that the webhook's stream URL may have, such as `wss://media.example.com`."""
    keep_origin: bool = False
    """Connect to the origin of `url`, using only the path of the webhook's stream URL."""
    ca_file: SuitePath | None = None
    """A PEM file with a private certificate authority to trust."""
    connect_timeout_ms: Milliseconds = 10_000
    """The timeout for the webhook request, and then for opening the connection."""
    prompt: SuitePath | None = None
    """The agent's prompt file. `chat` and `realtime` send it, with `{{name}}` filled from the context."""
    model: Text | None = None
    """The model to request on `chat` and `realtime`."""
    parameters: dict[str, Data] = {}
    """Request fields on `chat` and `realtime`, such as `temperature`. Other transports send them as custom
    parameters."""
    ice_servers: OneOrMany[IceServer] = []
    """STUN and TURN servers for WebRTC. None is used by default."""
    username: Annotated[Text, Field(pattern=r"^[A-Za-z0-9!$&'()*+,.=@_~-]+$")] | None = None
    """The user name for SIP authentication."""
    password: Scalar | None = None
    """The password for SIP authentication."""
    proxy: Text | None = None
    """The outbound SIP proxy, such as `sip:pbx.example.com;transport=tcp`."""
    ring_timeout_ms: Milliseconds = 30_000
    """The timeout for the agent to answer a SIP call."""
    early_media: bool = False
    """Start a SIP call at its early media (audio sent before the answer)."""
    answer: Answer | None = None
    """Test an outbound agent: listen at `url` for its SIP call, and play the person who answers."""
    rest_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Serve a stub of Twilio's REST API on this loopback port, to observe hang-ups and transfers."""
    options: dict[str, Data] = {}
    """Transport-specific options: those of a plug-in transport, and Telnyx's `reply_codec`."""
    command: Text | list[Scalar] | None = None
    """A command that starts the agent, run in the suite's directory. The rig waits for the agent's port to
    open, and stops the process after the run."""
    env: dict[EnvName, EnvValue] = {}
    """Environment variables added for `command`."""
    ready_url: Text | None = None
    """The URL whose port `command` opens, if that differs from `url` (for example, behind a PBX)."""
    start_timeout_ms: Milliseconds = 120_000
    """The timeout for `command` to open its port."""

    @model_validator(mode="before")
    @classmethod
    def _apply_sip_defaults(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and select_transport_name(str(data.get("url"))) == "sip"):
            return data
        # With `answer`, the rig is the callee and speaks first.
        return {"transport": "sip"} | ({} if data.get("answer") is None else {"greeting": "none"}) | data


_PUBLIC_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
_SERVER_SPECIFIC_FIELDS = {"provider", "base_url", "model", "api_key", "headers", "ca_file", "request_fields"}


def _validate_base_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("this is not an http or https URL. Write it as in http://127.0.0.1:11434/v1")
    return text


class Llm(Section):
    provider: Literal["openai", "anthropic"] | None = None
    """The API format. `openai` also covers Ollama, vLLM, llama.cpp and most gateways, and is the default for
    every host except `api.anthropic.com`."""
    base_url: Annotated[Text, AfterValidator(_validate_base_url)] | None = None
    """The API's base URL. Defaults to the public API of `provider`."""
    model: Text | None = None
    """The model's name on that server."""
    api_key: Text | None = None
    """The API key, as `${NAME}`. No environment variable is read implicitly."""
    headers: dict[str, Text] = {}
    """HTTP headers sent with each request."""
    ca_file: SuitePath | None = None
    """A certificate authority file to trust in addition to the system's."""
    request_fields: dict[str, Data] = {}
    """Fields added to each request, overriding the rig's, such as `reasoning_effort: low`. `null` removes a
    field."""
    concurrency: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The maximum number of concurrent requests. The judge (default 4) and the callers (default 32) have
    separate queues."""
    timeout_ms: Annotated[int, Field(ge=1, le=3_600_000)] = 120_000
    """The timeout for one attempt."""
    retries: Annotated[int, Field(ge=0, le=20)] = 3
    """How many times to retry, with backoff, after a 429, a 5xx, a timeout or a lost connection."""
    token_cap: Annotated[int, Field(ge=1)] | None = None
    """The maximum number of input and output tokens per run. Under the suite's `llm`, the judge and the
    callers share this budget."""
    cache: bool = True
    """Cache responses in `RIG_HOME`, so that an identical request is not sent again."""

    @property
    def url(self) -> str | None:
        """None if neither `base_url` nor `provider` is set."""
        return self.base_url or _PUBLIC_URLS.get(self.provider or "")

    @property
    def api(self) -> str:
        is_anthropic_host = urlsplit(self.base_url or "").hostname == "api.anthropic.com"
        return self.provider or ("anthropic" if is_anthropic_host else "openai")


def merge_llm_settings(shared: Llm | None, override: Llm | None) -> Llm | None:
    """Merge a role's settings over the suite's. A role on another server inherits no key, header or model."""
    if not (shared and override):
        return override or shared
    is_other_server = override.url not in (None, shared.url) and shared.url is not None
    if override.provider == shared.api and not override.base_url:
        is_other_server = False
    inherited = (
        shared.model_fields_set
        - (_SERVER_SPECIFIC_FIELDS if is_other_server else set())
        - override.model_fields_set
    )
    return override.model_copy(update={name: getattr(shared, name) for name in inherited})


_DEFAULT_MODEL = "openai/whisper-base"
_DEFAULT_SECOND_MODEL = "openai/whisper-small"


class Recognition(Section):
    model: NameOrPath = _DEFAULT_MODEL
    """A Whisper model: a Hugging Face Hub name or a directory, in CTranslate2 or Transformers format."""
    second_model: NameOrPath | None = None
    """A larger model that verifies inconclusive phrases. With the default `model`, this defaults to
    `openai/whisper-small`, loaded only when needed."""
    device: Literal["cpu", "cuda", "auto"] = "cpu"
    """The device that runs both models."""

    @property
    def verification_model(self) -> str | None:
        name = self.second_model or (_DEFAULT_SECOND_MODEL if self.model == _DEFAULT_MODEL else None)
        return None if name == self.model else name
