"""SIP URLs, message parsing and serialization, and digest authentication (RFC 3261 section 22, RFC 8760)."""

import logging
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from aiosipua import SipMessage, SipResponse
from aiosipua.auth import SipDigestAuth, build_credentials
from aiosipua.headers import AuthChallenge, parse_address, parse_auth, parse_via, stringify_auth

_URL = re.compile(
    r"(?P<scheme>sips?):(?://)?(?:(?P<user>[\w!$%&'()*+,./:;=~#-]+)@)?"
    r"(?P<host>\[[0-9a-f:.]+\]|[\w.-]+)(?::(?P<port>\d{1,5}))?(?P<parameters>(?:;[\w!%*+./:=~-]+)*)",
    re.ASCII | re.IGNORECASE,
)
_TRANSPORT = re.compile(r";transport=([^;]*)", re.IGNORECASE)


@dataclass(frozen=True)
class SipUrl:
    scheme: str
    user: str
    host: str
    explicit_port: int | None
    parameters: str
    transport: str
    """UDP, TCP or TLS."""

    @property
    def port(self) -> int:
        return self.explicit_port or (5061 if self.transport == "TLS" else 5060)

    @property
    def has_explicit_transport(self) -> bool:
        return self.scheme == "sips" or bool(_TRANSPORT.search(self.parameters))

    def __str__(self) -> str:
        user = f"{self.user}@" if self.user else ""
        return f"{self.scheme}:{user}{format_host_port(self.host, self.explicit_port)}{self.parameters}"


def is_sip(url: str) -> bool:
    return url.lower().startswith(("sip:", "sips:"))


def format_host_port(host: str, port: int | None = None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def parse_url(url: str) -> SipUrl:
    """Raises ValueError. The message never includes `url`, which may contain a password."""
    if not (parts := _URL.fullmatch(url)):
        raise ValueError("the URL needs sip: and a host, with no space or query")
    if ":" in (user := parts["user"] or ""):
        raise ValueError("the URL contains a password, which belongs in `agent.password`")
    if (port := int(parts["port"]) if parts["port"] else None) is not None and not 0 < port < 2**16:
        raise ValueError(f"port {port} is outside the range 1 to 65535")
    scheme, host = parts["scheme"].lower(), parts["host"].strip("[]").lower()
    host.encode("idna")
    transport = match[1].upper() if (match := _TRANSPORT.search(parts["parameters"])) else None
    if transport not in (None, "TCP", "TLS", *["UDP"] * (scheme == "sip")):
        raise ValueError("`;transport=` must be udp, tcp or tls, and sips: is always tls")
    transport = "TLS" if scheme == "sips" else transport or "UDP"
    return SipUrl(scheme, user.replace("#", "%23"), host, port, parts["parameters"], transport)


Address = tuple[str, int]
Headers = Sequence[tuple[str, str]]

MAX_MESSAGE_BYTES = 65_000

_CONTENT_LENGTH = re.compile(rb"^(?:content-length|l)[ \t]*:[ \t]*(\d{1,9})", re.IGNORECASE | re.MULTILINE)
_SDP_CONTENT_TYPES = ("application/sdp", "multipart/")
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_REASONS = {
    180: "Ringing",
    200: "OK",
    202: "Accepted",
    400: "Bad Request",
    405: "Method Not Allowed",
    420: "Bad Extension",
    480: "Temporarily Unavailable",
    481: "Call/Transaction Does Not Exist",
    482: "Loop Detected",
    486: "Busy Here",
    487: "Request Terminated",
    488: "Not Acceptable Here",
    491: "Request Pending",
    500: "Server Internal Error",
}

logging.getLogger("aiosipua").addHandler(logging.NullHandler())


def generate_token() -> str:
    return secrets.token_hex(8)


@dataclass
class Request:
    """An outgoing request."""

    method: str
    uri: str
    call_id: str
    cseq: int
    local: str
    remote: str
    routes: Sequence[str]
    headers: Headers = ()
    sdp: str = ""
    fragment: str = ""
    """The body of a NOTIFY."""
    branch: str = field(default_factory=lambda: f"z9hG4bK{generate_token()}")

    def encode(self, transport: str, local: Address) -> bytes:
        headers = [
            ("Via", f"SIP/2.0/{transport} {format_host_port(*local)};rport;branch={self.branch}"),
            ("Max-Forwards", "70"),
            *(("Route", route) for route in self.routes),
            ("From", self.local),
            ("To", self.remote),
            ("Call-ID", self.call_id),
            ("CSeq", f"{self.cseq} {self.method}"),
            *self.headers,
        ]
        body = (self.fragment, "message/sipfrag") if self.fragment else (self.sdp, "application/sdp")
        return _encode_message(f"{self.method} {self.uri} SIP/2.0", headers, *body)


class Message:
    """An incoming request or response."""

    def __init__(self, data: bytes, source: Address) -> None:
        """Raises ValueError."""
        self._parsed = parsed = SipMessage.parse(data.lstrip(b"\r\n"))
        cseq = parsed.cseq
        if not (cseq and cseq.method and all(map(self.get_header, ("via", "from", "to", "call-id")))):
            raise ValueError("the SIP message lacks Via, From, To, Call-ID or CSeq")
        if len(parsed.body) < parsed.content_length:
            raise ValueError(
                f"the body has {len(parsed.body)} bytes; Content-Length is {parsed.content_length}"
            )
        self.source, self.call_id, self.cseq, self.method = (
            source,
            self.get_header("call-id"),
            cseq.seq,
            cseq.method,
        )
        self.status, self.reason, self.uri = 0, "", ""
        if isinstance(parsed, SipResponse):
            self.status, self.reason = parsed.status_code, parsed.reason_phrase
            if not 100 <= self.status < 700:
                raise ValueError(f"SIP status {self.status} is outside the range 100 to 699")
        else:
            self.uri = parsed.uri
        self.via = parse_via(self.get_header("via"))
        self.from_tag, self.to_tag = (_extract_tag(self.get_header(name)) for name in ("from", "to"))

    def get_header(self, name: str) -> str:
        return self._parsed.get_header(name) or ""

    def get_header_values(self, name: str) -> list[str]:
        return list(self._parsed.get_header_values(name))

    def get_header_tokens(self, name: str) -> list[str]:
        return ",".join(self.get_header_values(name)).lower().replace(",", " ").split()

    @property
    def sdp(self) -> str:
        """A multipart body is returned whole, since the SDP parser skips the other parts' lines."""
        return (
            self._parsed.text
            if self.get_header("content-type").lower().startswith(_SDP_CONTENT_TYPES)
            else ""
        )

    def get_response_address(self) -> Address:
        """The host is always the packet's source, whatever Via names (RFC 3581)."""
        port = self.via.port or 5060
        return self.source if "rport" in self.via.params or not 0 < port < 2**16 else (self.source[0], port)

    def build_response(self, status: int, tag: str, headers: Headers = (), sdp: str = "") -> bytes:
        top, *others = self.get_header_values("via")
        top = re.sub(r";\s*rport(?=\s*(;|$))", f";rport={self.source[1]}", top, flags=re.IGNORECASE)
        copied = [
            *(("Via", via) for via in (f"{top};received={self.source[0]}", *others)),
            *(("Record-Route", route) for route in self.get_header_values("record-route") if status < 300),
            ("From", self.get_header("from")),
            ("To", self.get_header("to") if self.to_tag else f"{self.get_header('to')};tag={tag}"),
            ("Call-ID", self.call_id),
            ("CSeq", f"{self.cseq} {self.method}"),
        ]
        return _encode_message(
            f"SIP/2.0 {status} {_REASONS[status]}", [*copied, *headers], sdp, "application/sdp"
        )


class StreamFramer:
    """Splits a TCP byte stream into SIP messages."""

    def __init__(self) -> None:
        self._buffer = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Raises ValueError when an incomplete message exceeds `MAX_MESSAGE_BYTES`."""
        self._buffer = (self._buffer + data).lstrip(b"\r\n")
        while (end := self._buffer.find(b"\r\n\r\n")) >= 0:
            end += 4 + (int(length[1]) if (length := _CONTENT_LENGTH.search(self._buffer, 0, end)) else 0)
            if end > len(self._buffer):
                break
            message, self._buffer = self._buffer[:end], self._buffer[end:].lstrip(b"\r\n")
            yield message
        if len(self._buffer) > MAX_MESSAGE_BYTES:
            raise ValueError(f"the SIP message exceeds {MAX_MESSAGE_BYTES} bytes")


def extract_uri(address: str) -> str:
    """Return the URI verbatim, since the remote party may not recognize a normalized form."""
    bare = _QUOTED.sub("", address)
    return bare.partition("<")[2].partition(">")[0] if "<" in bare else bare.partition(";")[0].strip()


def extract_user(uri: str) -> str:
    rest = uri.partition(":")[2]
    return unquote(rest.partition("@")[0].partition(";")[0]) if "@" in rest or uri[:4] == "tel:" else ""


def _extract_tag(address: str) -> str:
    return parse_address(_QUOTED.sub("", address)).tag or ""


def _encode_message(start_line: str, headers: Headers, body: str, content_type: str) -> bytes:
    content = body.encode()
    lines = [
        _escape_control_characters(start_line),
        *(f"{quote(name, '!*+')}: {_escape_control_characters(value)}" for name, value in headers),
    ]
    lines += [f"Content-Type: {content_type}"] * bool(body) + [f"Content-Length: {len(content)}"]
    return "\r\n".join([*lines, "", ""]).encode() + content


def _escape_control_characters(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() or character == "\t" else quote(character, errors="replace")
        for character in text
    )


_AUTHORIZATION_HEADERS = {"www-authenticate": "Authorization", "proxy-authenticate": "Proxy-Authorization"}


class DigestAuth:
    """One call's credentials. Challenges are stored per realm, so a proxy's and the agent's both apply."""

    def __init__(self, username: str | None, password: str | None) -> None:
        self._account = SipDigestAuth(username or "", password or "") if password else None
        self._challenges: dict[tuple[str, str], AuthChallenge] = {}
        self._nonce_count = 0

    def store_challenges(self, response: Message, tried: set[tuple[str, str]]) -> bool:
        """Store new challenges, and return whether to retry. `tried` has the realms already answered."""
        fresh: dict[tuple[str, str], AuthChallenge] = {}
        for name, header_name in _AUTHORIZATION_HEADERS.items():
            for challenge in map(parse_auth, response.get_header_values(name)):
                challenge.params = {key.lower(): value for key, value in challenge.params.items()}
                realm = header_name, challenge.params.get("realm", "")
                is_stale = challenge.params.get("stale", "").lower() == "true"
                if (is_stale or realm not in tried) and self._format_credentials(challenge, "", ""):
                    fresh.setdefault(realm, challenge)  # challenges are listed in order of preference
        if fresh:
            # The nonce count restarts when every stored nonce is replaced.
            self._nonce_count *= bool(self._challenges.keys() - fresh.keys())
            self._challenges |= fresh
            tried.update(fresh)
        return bool(fresh)

    def build_headers(self, method: str, uri: str) -> Headers:
        self._nonce_count += 1
        return [
            (header_name, self._format_credentials(challenge, method, uri))
            for (header_name, _), challenge in self._challenges.items()
        ]

    def _format_credentials(self, challenge: AuthChallenge, method: str, uri: str) -> str:
        credentials = self._account and build_credentials(
            self._account, challenge, method, uri, nonce_count=self._nonce_count
        )
        return stringify_auth(credentials) if credentials else ""
