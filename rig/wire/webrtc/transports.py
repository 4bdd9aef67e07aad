"""The `smallwebrtc` and `sdp` transports. Their HTTP signalling never leaves the origin of `agent.url`."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import quote, urljoin, urlsplit

from rig.audio.codecs import Codec
from rig.clock import now_ms
from rig.wire import pipecat
from rig.wire.addresses import resolve_address_scope
from rig.wire.dialect import from_json, to_json
from rig.wire.events import Event, HangUp, Listener
from rig.wire.http import send_request
from rig.wire.rtp import FORMATS, PayloadFormat, RtpReceiver, RtpSender
from rig.wire.transport import (
    AudioTransport,
    Dial,
    DialFailed,
    Line,
    Route,
    SetupError,
    get_tls_context,
    parse_origin,
)
from rig.wire.webhook import add_query

if TYPE_CHECKING:
    from rig.wire.webrtc.peer import Peer


_MAX_REDIRECTS = 3
_NOT_ACCEPTABLE = (406, 488)


@dataclass(frozen=True)
class SignallingResponse:
    text: str
    location: str | None
    """None if the header is absent or names another origin."""


async def post_signalling(dial: Dial, description: str, content_type: str, body: str) -> SignallingResponse:
    """`description` names the request in error messages. Raises DialFailed."""
    has_type = any(name.lower() == "content-type" for name in dial.headers)
    headers = dial.headers if has_type else {"Content-Type": content_type, **dial.headers}
    url = dial.url
    for _ in range(_MAX_REDIRECTS + 1):
        try:
            response = await send_request(dial, description, "POST", url, headers, content=body)
        except DialFailed as failure:
            if failure.status in _NOT_ACCEPTABLE:
                raise build_codec_error(
                    get_payload_format(dial), f"it answered with HTTP {failure.status}"
                ) from failure
            raise
        if response.redirect is None:
            location = _resolve_same_origin_url(url, response.location) if response.location else None
            return SignallingResponse(response.body.decode(errors="replace"), location)
        if not (target := _resolve_same_origin_url(url, response.redirect)):
            redirect_url = response.redirect.partition("?")[0]
            raise SetupError(
                f"{description} was redirected from {parse_origin(url)} to "
                f"{redirect_url!r:.100}, which is another origin. "
                "To call that one, put it in `agent.url`."
            )
        url = target
    raise DialFailed(f"{description} was redirected more than {_MAX_REDIRECTS} times.")


def get_payload_format(dial: Dial) -> PayloadFormat:
    return FORMATS[dial.codec or next(iter(FORMATS))]


def build_invalid_answer_error(expected: str, text: str) -> DialFailed:
    return DialFailed(
        f"the agent did not answer with {expected}, but with {text!r:.80}. "
        "Check `agent.url` and `agent.transport`."
    )


def build_codec_error(payload_format: PayloadFormat, evidence: str) -> DialFailed:
    offered = next(name for name, candidate in FORMATS.items() if candidate is payload_format)
    others = " or ".join(name for name in FORMATS if name != offered)
    return SetupError(
        f"codec mismatch: the agent was offered {offered}, and {evidence}. Set `agent.codec` to {others}."
    )


def _resolve_same_origin_url(url: str, reference: str) -> str | None:
    try:
        target = urljoin(url, reference)
        return target if parse_origin(target) == parse_origin(url) else None
    except ValueError:
        return None


class WebRtcConnection(Line):
    channel_label: ClassVar[str | None] = None
    """None for a connection with no data channel."""

    def __init__(self, dial: Dial, peer: Peer) -> None:
        self.dial, self.peer = dial, peer
        self.payload_format = get_payload_format(dial)
        self._receiver: RtpReceiver | None = None

    @abstractmethod
    async def exchange_sdp(self, offer: str) -> str:
        """Send the SDP offer and return the answer. Raises DialFailed."""

    async def open(self) -> None:
        from rig.wire.webrtc.peer import parse_answer

        answer = await self.exchange_sdp(await self.peer.create_offer(self.payload_format))
        negotiated = parse_answer(answer, self.payload_format)
        await self.peer.connect(negotiated)
        self._payload_types = {negotiated.payload_type, self.payload_format.payload_type}
        self._sender = RtpSender(self.payload_format, negotiated.payload_type, self.peer.ssrc)
        self.notes = [f"Media went to {self.peer.remote_address[0]}."]

    def start(self, listener: Listener) -> None:
        self._receiver = RtpReceiver(self.payload_format, self._payload_types, listener)
        self.peer.listen(self._receiver.receive_packet, lambda close_event: listener(close_event, now_ms()))

    def send_audio(self, frame: bytes) -> None:
        self.peer.send_rtp(self._sender.build_packet(frame))
        if self._receiver:
            self._receiver.flush_ready_packets(now_ms())

    async def close(self) -> None:
        self._receiver = None
        await self.peer.close()


class WebRtcTransport(AudioTransport, ABC):
    schemes = ("http", "https")
    codecs = ("opus", "pcmu", "pcma")
    options = frozenset({"ice_servers"})
    connection_class: type[WebRtcConnection]

    def check(self, dial: Dial) -> str | None:
        for url in (url for server in dial.ice_servers for url in server["urls"]):
            from aiortc.rtcicetransport import parse_stun_turn_uri

            try:
                parse_stun_turn_uri(url)
            except ValueError:
                return f"{url!r} in ice_servers is malformed. Write stun:host:port or turn:host:port."
        return None

    def codec(self, dial: Dial) -> Codec:
        return get_payload_format(dial).codec

    def rate(self, dial: Dial) -> int:
        return self.codec(dial).rate

    def warm_up(self, dial: Dial) -> None:
        from rig.wire.webrtc.peer import get_certificate

        # httpx2 otherwise imports these during its first request.
        for module in ("httpx2", "httpcore", "anyio._backends._asyncio", "anyio._core._sockets"):
            import_module(module)
        get_tls_context(dial.ca_file)
        get_certificate()
        get_payload_format(dial).decoder().decode(self.codec(dial).encode_silence())

    async def connect(self, dial: Dial) -> Line:
        from rig.wire.webrtc.peer import Peer

        connection = self.connection_class(
            dial, Peer(dial, await resolve_address_scope(dial.url), self.connection_class.channel_label)
        )
        try:
            await connection.open()
        except BaseException:
            await connection.close()
            raise
        return connection


_DELETE_TIMEOUT_MS = 1000


class _SdpConnection(WebRtcConnection):
    _session_url: str | None = None

    async def exchange_sdp(self, offer: str) -> str:
        response = await post_signalling(self.dial, "the SDP offer", "application/sdp", offer)
        self._session_url = response.location
        return response.text

    async def close(self) -> None:
        await super().close()
        if url := self._session_url:
            self._session_url = None
            short_timeout_dial = replace(self.dial, connect_timeout_ms=_DELETE_TIMEOUT_MS)
            with suppress(DialFailed):
                await send_request(short_timeout_dial, "the hang-up", "DELETE", url, self.dial.headers)


class Sdp(WebRtcTransport):
    """POSTs an SDP offer, as in WHIP (RFC 9725) and OpenAI Realtime."""

    keys = "tones"
    connection_class = _SdpConnection

    async def route(self, dial: Dial) -> Route:
        return Route(replace(dial, url=add_query(dial.url, dial.parameters)))


def parse_channel_message(message: str | bytes) -> Event | None:
    match from_json(message):
        case {"type": "signalling", "message": {"type": "peerLeft"}}:
            return HangUp()
    return pipecat.parse_rtvi_fault(message)


class _SmallWebRtcConnection(WebRtcConnection):
    """Sends no pings: after the first ping, pipecat stops sending audio whenever a ping is 3 s late."""

    channel_label = "chat"

    async def exchange_sdp(self, offer: str) -> str:
        body = {"sdp": offer, "type": "offer", "request_data": self.dial.parameters}
        return await _post_json_for_field("sdp", self.dial, "the SmallWebRTC offer", body)

    def start(self, listener: Listener) -> None:
        def on_message(message: str | bytes) -> None:
            if event := parse_channel_message(message):
                listener(event, now_ms())

        assert self.peer.channel
        self._unsent: list[str] = []
        self.peer.channel.on("message", on_message)
        self.peer.channel.on("open", self._flush_messages)
        self._send_message(pipecat.serialize_client_ready())
        super().start(listener)

    def press(self, key: str) -> None:
        self._send_message(pipecat.serialize_dtmf(key))

    def _send_message(self, message: str) -> None:
        self._unsent.append(message)
        self._flush_messages()

    def _flush_messages(self) -> None:
        channel = self.peer.channel
        while self._unsent and channel and channel.readyState == "open":
            channel.send(self._unsent.pop(0))


class SmallWebRtc(WebRtcTransport):
    """pipecat's SmallWebRTC: an offer in JSON, and RTVI on a data channel."""

    connection_class = _SmallWebRtcConnection

    async def route(self, dial: Dial) -> Route:
        url = urlsplit(dial.url)
        path = url.path.rstrip("/")
        if path.endswith("/start"):
            # The ICE servers in the response are ignored, since the user did not configure them.
            body = {"transport": "webrtc", "body": dial.parameters}
            session = await _post_json_for_field("sessionId", dial, "the start request", body)
            path = f"{path.removesuffix('/start')}/sessions/{quote(session, safe='')}/api/offer"
        elif path:
            return Route(dial)
        return Route(replace(dial, url=url._replace(path=path or "/api/offer").geturl()))


async def _post_json_for_field(field: str, dial: Dial, description: str, body: object) -> str:
    response = await post_signalling(dial, description, "application/json", to_json(body))
    fields = from_json(response.text)
    if isinstance(fields, dict) and isinstance(value := fields.get(field), str):
        return value
    raise build_invalid_answer_error(f"JSON that has `{field}`", response.text)
