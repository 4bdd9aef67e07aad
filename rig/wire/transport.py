"""The interfaces that a transport implements, their connection parameters, and dial errors."""

import errno
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit
from uuid import uuid4

from rig.audio.codecs import Codec
from rig.wire.events import Fault, Listener
from rig.wire.sip.message import format_host_port, is_sip, parse_url


@dataclass(frozen=True)
class Origin:
    """Equality ignores `scheme`: http equals ws, and https equals wss."""

    secure: bool
    host: str
    port: int
    scheme: str = field(compare=False)

    def __str__(self) -> str:
        return f"{get_url_prefix(self.scheme)}{format_host_port(self.host, self.port)}"


def get_url_prefix(scheme: str) -> str:
    return f"{scheme}:" if is_sip(f"{scheme}:") else f"{scheme}://"


def parse_agent_origin(url: str) -> Origin:
    """Like `parse_origin`, but also accepts SIP URLs, which the user may configure and a webhook may not."""
    if not is_sip(url):
        return parse_origin(url)
    parts = parse_url(url)
    return Origin(parts.transport == "TLS", parts.host, parts.port, parts.scheme)


def parse_origin(url: str) -> Origin:
    """Raises ValueError unless `url` is a well-formed http, https, ws or wss URL."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname:
        raise ValueError("the URL needs a host and one of the schemes http, https, ws or wss")
    # URL parsers disagree on where the host ends when the URL has these characters.
    if "\\" in parts.netloc or not url.isprintable() or " " in url:
        raise ValueError("the URL contains a space, a backslash or a control character")
    parts.hostname.encode("idna")
    secure = parts.scheme in ("https", "wss")
    return Origin(secure, parts.hostname, parts.port or (443 if secure else 80), parts.scheme)


@cache  # loading the certificates takes as long as several frames
def get_tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Trust the system's and certifi's certificate authorities, plus those in `ca_file`."""
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    if ca_file:
        context.load_verify_locations(ca_file)
    return context


@dataclass
class Dial:
    """Connection parameters for one call. Most fields mirror the suite's `agent` settings."""

    url: str
    call_id: str = ""
    from_number: str = ""
    to_number: str = ""
    parameters: dict[str, str] = field(default_factory=dict)
    """Custom parameters that are passed to the agent."""
    headers: dict[str, str] = field(default_factory=dict)
    """Includes the bearer token's `Authorization` header."""
    sample_rate: int | None = None
    codec: str | None = None
    auth_token: str | None = None
    webhook_method: str | None = None
    allow_origins: list[str] = field(default_factory=list)
    keep_origin: bool = False
    ca_file: Path | None = None
    connect_timeout_ms: int = 10_000
    ice_servers: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)

    # For SIP.
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    proxy: str | None = None
    ring_timeout_ms: int = 30_000
    early_media: bool = False
    answer: dict[str, Any] | None = None

    # For transports on which the rig configures the model.
    prompt: str | None = None
    model: str | None = None
    request_fields: dict[str, Any] = field(default_factory=dict)
    speaks_first: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Each has a `name`, a `description` and `parameters`."""


@dataclass
class Route:
    """The connection parameters after the agent's webhook has been resolved."""

    dial: Dial
    notes: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


class Line(ABC):
    """One call's open connection. No method may block, since the pacer calls them for every frame."""

    notes: Sequence[str] = ()
    """Remarks about the connection, for the call record."""
    ringing: Mapping[str, float] = {}
    """Field values for the record's `Ringing`, on a transport that has a ringing phase."""

    @abstractmethod
    def start(self, listener: Listener) -> None:
        """Send the handshake and start delivering the agent's events to `listener`."""

    @abstractmethod
    def send_audio(self, frame: bytes) -> None: ...

    def catch_up(self) -> None:  # noqa: B027  (most transports deliver events on arrival)
        """Deliver pending events, on a transport that polls a socket with kernel timestamps."""

    def press(self, key: str) -> None:
        raise NotImplementedError

    def played(self, mark: str) -> None:  # noqa: B027  (not every transport has marks)
        """Playout has reached a mark."""

    def cleared(self, marks: list[str], dropped_ms: float) -> None:
        """The playout queue was cleared, discarding `marks` and `dropped_ms` of audio."""
        for mark in marks:
            self.played(mark)

    def answer_tool(self, request_id: str, output: str) -> None:
        raise NotImplementedError

    def hindsight(self) -> Fault | None:
        """Return a fault that is detectable only after the call. Called after `close`."""
        return None

    @abstractmethod
    async def close(self) -> None:
        """Hang up. Returns in bounded time whatever the agent does, and never raises."""


class Transport:
    """A transport's capabilities, against which a suite is validated."""

    schemes: ClassVar[tuple[str, ...]] = ("ws", "wss")
    sample_rates: ClassVar[tuple[int, ...]] = ()
    """Supported sample rates in Hz, the default first."""
    codecs: ClassVar[tuple[str, ...]] = ()
    """The choices for `agent.codec`, the default first."""
    keys: ClassVar[Literal["events", "tones"] | None] = "events"
    """How DTMF digits are sent: as protocol events or in-band tones. None if unsupported."""
    options: ClassVar[frozenset[str]] = frozenset()
    """The transport-specific `agent` settings that are accepted."""

    @property
    def is_model(self) -> bool:
        """Whether the remote end is a bare model, whose prompt and tools the rig supplies."""
        return "model" in self.options

    def check(self, dial: Dial) -> str | None:
        """Return an error message, with a fix, if individually valid settings conflict."""
        return None

    def new_call_id(self) -> str:
        return str(uuid4())


class AudioTransport(Transport, ABC):
    @abstractmethod
    def codec(self, dial: Dial) -> Codec:
        """Return the codec that encodes the caller's audio before the call. It must be picklable."""

    def rate(self, dial: Dial) -> int:
        return dial.sample_rate or self.sample_rates[0]

    def warm_up(self, dial: Dial) -> None:
        """Load slow resources before the call worker has live calls that the load would delay."""

    async def route(self, dial: Dial) -> Route:
        """Resolve webhooks and other pre-media requests, outside the call worker. Raises DialFailed."""
        return Route(dial)

    @abstractmethod
    async def connect(self, dial: Dial) -> Line:
        """Raises DialFailed."""


_LOCAL_RESOURCE_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL}


class DialFailed(Exception):
    """The agent could not be reached."""

    kind = "unreachable"
    is_agents_fault = True
    status: int | None = None

    def to_load_test_error(self) -> DialFailed:
        """Return this error as a load test classifies it: HTTP 429 is then the agent's failure."""
        return DialFailed("the agent turned the call away with HTTP 429.") if self.status == 429 else self


class CallRejectedError(DialFailed):
    """The agent explicitly rejected the call, which the rig's scheduling lag cannot explain."""


class SetupError(DialFailed):
    """The call failed because of the configuration or the local machine, not the agent."""

    kind = "setup"
    is_agents_fault = False


class DialStalledError(DialFailed):
    """The rig's scheduling lag during the dial can explain the failure."""

    kind = "rig_slipped"
    is_agents_fault = False


def classify_http_status(status: int, description: str) -> DialFailed:
    """Classify an HTTP error status. `description` names the request, as in "the webhook"."""
    if status in (401, 403, 407):
        fix = "Check the URL's path, and `bearer_token`, `headers` or a carrier's `auth_token`."
        return SetupError(f"{description} was refused with HTTP {status}. {fix}")
    if status == 429:
        error = SetupError(f"{description} was rate-limited with HTTP 429. Make fewer calls at once.")
        error.status = status
        return error
    hint = " Check `agent.url` and `agent.transport`." if status < 500 else ""
    return DialFailed(f"{description} was answered with HTTP {status}.{hint}")


def classify_connection_error(error: BaseException, url: str) -> DialFailed:
    origin = parse_agent_origin(url)
    for cause in _iter_causes(error):
        if isinstance(cause, socket.gaierror):
            return SetupError(f"the name {origin.host} does not resolve. Check `agent.url`.")
        if isinstance(cause, ssl.SSLCertVerificationError):
            fix = "For a private authority, set `agent.ca_file`."
            return SetupError(f"the certificate of {origin} is not trusted: {cause.verify_message}. {fix}")
        if isinstance(cause, ssl.SSLError) and cause.reason in (
            "WRONG_VERSION_NUMBER",
            "RECORD_LAYER_FAILURE",
        ):
            plaintext_scheme = "sip: and TCP" if origin.scheme.startswith("sip") else "ws:// or http://"
            return SetupError(f"{origin} does not speak TLS. Use {plaintext_scheme} in `agent.url`.")
        if isinstance(cause, OSError) and cause.errno in _LOCAL_RESOURCE_ERRNOS:
            return SetupError(f"this machine could not open a connection: {cause.strerror}.")
        if isinstance(cause, ConnectionRefusedError):
            return DialFailed(f"{origin} refused the connection. Is the agent running on that port?")
    if isinstance(error, TimeoutError):
        fix = "Check the port, and whether it takes TLS, or raise `agent.connect_timeout_ms`."
        return DialFailed(f"could not connect to {origin} in time. {fix}")
    return DialFailed(f"could not connect to {origin}: {str(error) or type(error).__name__}.")


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = (
            error.exceptions[0]
            if isinstance(error, BaseExceptionGroup)
            else error.__cause__ or error.__context__
        )
