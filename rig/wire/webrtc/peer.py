"""A WebRTC peer built from aiortc's ICE, DTLS and SCTP transports, with its SDP offer and answer.

RTCPeerConnection is not used: it would add a sender, a receiver with an 80 ms jitter buffer, and a thread.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import pylibsrtp
from aioice import Candidate, stun
from aioice.ice import Connection, StunProtocol
from aiortc import (
    RTCCertificate,
    RTCDataChannel,
    RTCDataChannelParameters,
    RTCDtlsParameters,
    RTCDtlsTransport,
    RTCIceCandidate,
    RTCIceGatherer,
    RTCIceParameters,
    RTCIceServer,
    RTCIceTransport,
    RTCSctpTransport,
)
from aiortc.rtcdtlstransport import SRTP_PROFILES
from aiortc.rtcicetransport import connection_kwargs
from aiortc.rtp import RtcpByePacket, RtcpPacket, is_rtcp
from aiortc.sdp import MediaDescription, SessionDescription, candidate_to_sdp

from rig.audio.codecs import FRAME_MS
from rig.clock import now_ms
from rig.network import is_loopback
from rig.wire.addresses import LOOPBACK, AddressScope, is_port_unbound
from rig.wire.events import Fault, HangUp
from rig.wire.rtp import PayloadFormat
from rig.wire.transport import Dial, DialFailed, SetupError
from rig.wire.webrtc.transports import build_codec_error, build_invalid_answer_error

SCTP_PORT = 5000
_MAX_SDP_CHARACTERS = 20_000
"""Bounds the parse time of an answer, since parsing blocks the other live calls."""
_FIRST_DYNAMIC_TYPE = 96


@dataclass(frozen=True)
class NegotiatedSession:
    payload_type: int
    ice: RTCIceParameters
    candidates: list[RTCIceCandidate]
    dtls: RTCDtlsParameters
    data: MediaDescription | None


def write_offer(
    payload_format: PayloadFormat,
    ssrc: int,
    ice: RTCIceParameters,
    candidates: list[RTCIceCandidate],
    dtls: RTCDtlsParameters,
    *,
    with_data: bool,
) -> str:
    """Offer one codec, since the caller's speech is already encoded."""
    fingerprint = next(
        candidate_fingerprint
        for candidate_fingerprint in dtls.fingerprints
        if candidate_fingerprint.algorithm == "sha-256"
    )
    transport = [
        "c=IN IP4 0.0.0.0",
        f"a=ice-ufrag:{ice.usernameFragment}",
        f"a=ice-pwd:{ice.password}",
        f"a=fingerprint:sha-256 {fingerprint.value}",
        "a=setup:actpass",
        *(f"a=candidate:{candidate_to_sdp(candidate)}" for candidate in candidates),
        "a=end-of-candidates",
    ]
    session = [
        "v=0",
        f"o=- {secrets.randbits(62)} 1 IN IP4 0.0.0.0",
        "s=-",
        "t=0 0",
        "a=group:BUNDLE 0 1" if with_data else "a=group:BUNDLE 0",
        "a=msid-semantic:WMS *",
    ]
    audio = [
        f"m=audio 9 UDP/TLS/RTP/SAVPF {payload_format.payload_type}",
        *transport,
        "a=mid:0",
        "a=sendrecv",
        "a=msid:caller microphone",
        "a=rtcp:9 IN IP4 0.0.0.0",
        "a=rtcp-mux",
        f"a=rtpmap:{payload_format.payload_type} {payload_format.rtpmap}",
        f"a=ptime:{FRAME_MS}",
        f"a=ssrc:{ssrc} cname:{ssrc:x}",
    ]
    data = ["m=application 9 UDP/DTLS/SCTP webrtc-datachannel", *transport, "a=mid:1"]
    data += [f"a=sctp-port:{SCTP_PORT}", "a=max-message-size:65536"]
    return "\r\n".join([*session, *audio, *(data if with_data else []), ""])


def parse_answer(sdp: str, payload_format: PayloadFormat) -> NegotiatedSession:
    """Raises DialFailed."""
    if not sdp.lstrip().startswith("v=0") or len(sdp) > _MAX_SDP_CHARACTERS:
        raise build_invalid_answer_error("SDP", sdp)
    try:
        sections = SessionDescription.parse(sdp.lstrip()).media
    except Exception as error:  # the parser raises many exception types
        raise DialFailed(f"the agent's SDP answer is malformed: {error}.") from error
    sections_by_kind = {media.kind: media for media in reversed(sections) if media.port or media.bundle_only}
    audio = sections_by_kind.get("audio")
    if audio is None or (payload_type := _find_payload_type(audio, payload_format)) is None:
        names = [codec.name for codec in audio.rtp.codecs] if audio else []
        raise build_codec_error(payload_format, f"it answered with {', '.join(names) or 'no audio'}")
    if audio.direction not in (None, "sendrecv"):
        raise DialFailed(f"the agent's answer is {audio.direction}, and a call needs audio both ways.")
    if not (audio.ice and audio.ice.usernameFragment and audio.ice.password):
        raise DialFailed("the agent's SDP answer has no ICE credentials, so it is not WebRTC.")
    if not (audio.dtls and audio.dtls.fingerprints):
        raise DialFailed("the agent's SDP answer has no DTLS fingerprint and role, so it is not WebRTC.")
    return NegotiatedSession(
        payload_type, audio.ice, audio.ice_candidates, audio.dtls, sections_by_kind.get("application")
    )


def _find_payload_type(audio: MediaDescription, payload_format: PayloadFormat) -> int | None:
    offered = payload_format.payload_type
    if offered < _FIRST_DYNAMIC_TYPE and offered in audio.fmt:  # a static type needs no rtpmap
        return offered
    name = payload_format.rtpmap.partition("/")[0].lower()
    return next((codec.payloadType for codec in audio.rtp.codecs if codec.name.lower() == name), None)


CHECK_INTERVAL_S = 0.5
MAX_UNANSWERED_CHECKS = 10
_MAX_UNANSWERED_IF_UNBOUND = 2


class IceConnection(Connection):
    """aioice's connection, restricted to the addresses that `scope` allows, with a fast path for media."""

    def __init__(self, scope: AddressScope, ice_servers: list[dict[str, Any]]) -> None:
        servers = connection_kwargs([RTCIceServer(**server) for server in ice_servers])
        if scope is AddressScope.LOOPBACK:
            for name in ("stun_server", "turn_server"):
                if name in servers and not is_loopback(servers[name][0], is_peer=True):
                    del servers[name]
        super().__init__(ice_controlling=True, **servers)
        self.scope = scope
        self.on_media: Callable[[bytes, float], None] | None = None
        """Receives each SRTP or SRTCP packet and its arrival time in ms."""
        self._has_received = True

    @property
    def remote_address(self) -> tuple[str, int]:
        return self._nominated[1].remote_addr

    def send_now(self, data: bytes) -> None:
        if pair := self._nominated.get(1):
            pair.protocol.transport.sendto(data, pair.remote_addr)

    async def wait_until_lost(self) -> str:
        """Return the reason once the agent is unresponsive. aioice's consent checks would take about 30 s.

        Checks are counted, not timed, so that the rig's scheduling lag is not attributed to the agent.
        """
        pair, unanswered_count = self._nominated[1], 0
        while unanswered_count < MAX_UNANSWERED_CHECKS:
            if self._has_received:
                self._has_received = False
                await asyncio.sleep(CHECK_INTERVAL_S)
            else:
                with suppress(stun.TransactionError, TimeoutError):
                    async with asyncio.timeout(CHECK_INTERVAL_S):
                        await self._pair_request(pair, self.build_request(pair, nominate=False), consent=True)
                        self._has_received = True
                unanswered_count += 1
            if self._has_received:
                unanswered_count = 0
            elif unanswered_count >= _MAX_UNANSWERED_IF_UNBOUND and is_port_unbound(*pair.remote_addr):
                return "the agent's media port closed without a goodbye, as in a crash"
        silent_s = MAX_UNANSWERED_CHECKS * CHECK_INTERVAL_S
        return (
            f"the agent sent nothing and answered no ICE check for {silent_s:.0f} s, as in a crash or a hang"
        )

    async def get_component_candidates(
        self, component: int, addresses: list[str], timeout: int = 5
    ) -> list[Candidate]:
        addresses = list(LOOPBACK) if self.scope is AddressScope.LOOPBACK else addresses
        return await super().get_component_candidates(component, addresses, timeout)

    def request_received(self, message: stun.Message, addr: tuple[str, int], protocol: StunProtocol) -> None:
        # A check from an unknown address would add that address as a peer-reflexive candidate.
        if self.is_paired(protocol, addr) or self.scope.allows(addr[0]):
            super().request_received(message, addr, protocol)

    def data_received(self, data: bytes, component: int) -> None:
        self._has_received = True
        if data and not 127 < data[0] < 192:  # RFC 7983
            super().data_received(data, component)
        elif data and self.on_media:
            self.on_media(data, now_ms())


_MAX_EARLY_PACKETS = 100
_MAX_CANDIDATES = 20
_CLOSE_TIMEOUT_S = 1


@cache
def get_certificate() -> RTCCertificate:
    certificate = RTCCertificate.generateCertificate()
    certificate._create_ssl_context(SRTP_PROFILES)  # the first call takes about 20 ms
    return certificate


class Peer:
    def __init__(self, dial: Dial, scope: AddressScope, channel_label: str | None) -> None:
        self.ssrc = secrets.randbits(31) + 1
        # Half of `connect_timeout_ms`; signalling gets the other half.
        self._timeout_s = dial.connect_timeout_ms / 2000
        self._connection = IceConnection(scope, dial.ice_servers)
        self._gatherer = RTCIceGatherer(iceServers=[])
        self._gatherer._connection = self._connection
        self._ice = RTCIceTransport(self._gatherer)
        self._dtls = RTCDtlsTransport(self._ice, [get_certificate()])
        self._sctp = RTCSctpTransport(self._dtls, SCTP_PORT) if channel_label else None
        self._channel_label = channel_label
        self.channel: RTCDataChannel | None = None
        # The agent can finish its handshake first and start its greeting.
        self._early_packets: deque[tuple[bytes, float]] = deque(maxlen=_MAX_EARLY_PACKETS)
        self._connection.on_media = lambda data, at_ms: self._early_packets.append((data, at_ms))
        self._has_received_bye = False
        self._monitor_task: asyncio.Task[None] | None = None

    @property
    def remote_address(self) -> tuple[str, int]:
        return self._connection.remote_address

    async def create_offer(self, payload_format: PayloadFormat) -> str:
        await self._gatherer.gather()
        if not (candidates := self._gatherer.getLocalCandidates()):
            raise SetupError("could not open a UDP port for media. Check the open file limit (`ulimit -n`).")
        ice, dtls = self._gatherer.getLocalParameters(), self._dtls.getLocalParameters()
        return write_offer(payload_format, self.ssrc, ice, candidates, dtls, with_data=bool(self._sctp))

    async def connect(self, negotiated: NegotiatedSession) -> None:
        """Raises DialFailed."""
        if self._sctp and not negotiated.data:
            raise DialFailed("the agent's answer has no data channel. Check `agent.transport`.")
        deadline = asyncio.get_running_loop().time() + self._timeout_s
        await self._connect_ice(negotiated, deadline)
        self._dtls._set_role("client" if negotiated.dtls.role == "server" else "server")
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._dtls.start(negotiated.dtls)
        if self._dtls.state != "connected":
            raise DialFailed(
                "ICE connected, but the DTLS handshake failed. Check the fingerprint in the agent's answer."
            )
        if self._sctp and self._channel_label and negotiated.data:
            await self._sctp.start(negotiated.data.sctpCapabilities, negotiated.data.sctp_port or SCTP_PORT)
            self.channel = RTCDataChannel(self._sctp, RTCDataChannelParameters(label=self._channel_label))

    def listen(
        self, on_rtp: Callable[[bytes, float], None], on_end: Callable[[HangUp | Fault], None]
    ) -> None:
        session = self._dtls._rx_srtp

        def decrypt_packet(data: bytes, arrived_ms: float) -> None:
            try:
                if is_rtcp(data):
                    reports = RtcpPacket.parse(session.unprotect_rtcp(data))
                    self._has_received_bye |= any(isinstance(report, RtcpByePacket) for report in reports)
                    return
                packet = session.unprotect(data)
            except pylibsrtp.Error, ValueError:
                return  # a replayed or unauthenticated packet
            on_rtp(packet, arrived_ms)

        async def monitor_liveness() -> None:
            reason = await self._connection.wait_until_lost()
            on_end(HangUp() if self._has_received_bye else Fault(reason, fatal=True))

        self._connection.on_media = decrypt_packet
        while self._early_packets:
            decrypt_packet(*self._early_packets.popleft())
        self._dtls.on("statechange", lambda: on_end(HangUp()))  # the only state after connected is closed
        self._monitor_task = asyncio.create_task(monitor_liveness())

    def send_rtp(self, packet: bytes) -> None:
        self._connection.send_now(self._dtls._tx_srtp.protect(packet))

    async def close(self) -> None:
        """Also breaks reference cycles, since the GC does not run while other calls are live."""
        self._connection.on_media = None
        for emitter in filter(None, (self._dtls, self.channel)):
            emitter.remove_all_listeners()
        if monitor_task := self._monitor_task:
            self._monitor_task = None
            monitor_task.cancel()
        for stop in (*([self._sctp.stop] if self._sctp else []), self._dtls.stop, self._ice.stop):
            with suppress(Exception):
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await stop()

    async def _connect_ice(self, negotiated: NegotiatedSession, deadline: float) -> None:
        scope = self._connection.scope
        offered = [item for item in negotiated.candidates if item.protocol.lower() == "udp"][:_MAX_CANDIDATES]
        if not offered:
            raise DialFailed(
                "ICE failed: the agent's answer has no UDP candidate. "
                "An agent on aiortc offers none on a machine that has only loopback."
            )
        if not (allowed := [item for item in offered if scope.allows(item.ip)]):
            rejected_hosts = ", ".join(sorted({item.ip[:60] for item in offered}))
            raise SetupError(
                f"ICE failed: the agent's media is at {rejected_hosts}, and {scope.value}. "
                "Put the agent's own address in `agent.url`, or have it offer one that is allowed."
            )
        for candidate in (*allowed, None):
            await self._ice.addRemoteCandidate(candidate)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._ice.start(negotiated.ice)
        if self._ice.state != "completed":
            tried = ", ".join(f"{item.ip} port {item.port}" for item in allowed)
            raise DialFailed(
                f"ICE failed: no check was answered at {tried} within {self._timeout_s:g} s. "
                "Let UDP through, or name a TURN server in `agent.ice_servers`."
            )
