"""A SIP call's media: SDP offer/answer (RFC 3264), outbound RTP and DTMF, and inbound source filtering."""

import secrets
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address
from itertools import islice

from aiosipua.sdp import MediaDescription, parse_sdp

from rig.audio.codecs import FRAME_MS, G711, LostFrame
from rig.audio.tones import DTMF_TONE_MS, generate_dtmf_tones
from rig.wire.addresses import AddressScope
from rig.wire.events import Fault, Listener
from rig.wire.rtp import FORMATS, RtpReceiver, RtpSender, parse_packet
from rig.wire.sip.message import Address, format_host_port
from rig.wire.transport import DialFailed, SetupError

_G711 = ("pcmu", "pcma")
_DTMF_PAYLOAD_TYPES = {8000: 101, 48_000: 102}
_ANSWER_DIRECTIONS = {
    "sendrecv": "sendrecv",
    "sendonly": "recvonly",
    "recvonly": "sendonly",
    "inactive": "inactive",
}


@dataclass(frozen=True)
class RemoteSdp:
    """The parsed audio section of the agent's SDP."""

    address: Address
    codecs: dict[int, str]
    """Codecs that both ends support, by payload type, in the agent's order of preference."""
    dtmf_types: dict[int, int]
    """Clock rate of each telephone-event payload type, the preferred type first."""
    direction: str
    sections: list[str | None]
    """A rejecting `m=` line for each other stream. None marks the position of the audio stream."""

    @property
    def is_agent_receiving(self) -> bool:
        return self.direction in ("sendrecv", "recvonly")


class SdpNegotiator:
    """Writes the local SDP, and parses the remote SDP against the local codecs."""

    def __init__(self, address: Address, codec: str | None) -> None:
        """If `codec` is None, offer both G.711 laws, since transcoding between them is a table lookup."""
        self._address, self._codec_names = address, (codec,) if codec else _G711
        self.codecs = {FORMATS[name].payload_type: name for name in self._codec_names}
        self.dtmf_types = {
            _DTMF_PAYLOAD_TYPES[rate]: rate for rate in (FORMATS[self._codec_names[0]].clock_rate, 8000)
        }
        self._sections: list[str | None] = [None]
        self._id, self._version = secrets.randbits(31), 0
        self._last_media_lines: list[str] = []

    def create_offer(self) -> str:
        return self._serialize_sdp("sendrecv")

    def create_answer(self, remote_sdp: RemoteSdp) -> str:
        self.codecs, self.dtmf_types = (
            dict(islice(remote_sdp.codecs.items(), 1)),
            dict(islice(remote_sdp.dtmf_types.items(), 1)),
        )
        self._sections = remote_sdp.sections
        return self._serialize_sdp(_ANSWER_DIRECTIONS[remote_sdp.direction])

    def parse_remote_sdp(self, sdp: str) -> RemoteSdp:
        """Raises DialFailed."""
        try:
            session = parse_sdp(sdp)
        except ValueError as error:
            raise DialFailed(f"the agent's SDP is malformed: {error}.") from error
        if not session.media:
            raise DialFailed("the agent sent no SDP, so there is nowhere to send audio.")
        streams = [item for item in session.media if item.media == "audio" and item.port]
        rtp_streams = [item for item in streams if item.proto.upper() in ("RTP/AVP", "RTP/AVPF")]
        if streams and not rtp_streams:
            raise SetupError(
                f"the agent requires {streams[0].proto!r:.40}, and the rig sends only plain RTP."
            )
        if not (audio := next(filter(self._find_common_codecs, rtp_streams), None)):
            names = [
                item.encoding_name or str(item.payload_type)
                for stream in rtp_streams
                for item in stream.codecs
            ]
            raise self.build_codec_error(f"the agent has {', '.join(names) or 'no audio':.200}")
        if not (connection := audio.connection or session.connection) or not 0 < audio.port < 2**16:
            raise DialFailed("the agent's SDP is malformed: its audio has no address.")
        directions = (
            name for item in (audio, session) for name in _ANSWER_DIRECTIONS if name in item.attributes
        )
        direction = next(directions, "sendrecv")
        if connection.address == "0.0.0.0":  # RFC 2543 call hold
            direction = "sendonly" if direction.startswith("send") else "inactive"
        rate = FORMATS[self._codec_names[0]].clock_rate
        dtmf_codecs = [item for item in audio.codecs if item.encoding_name.lower() == "telephone-event"]
        dtmf_codecs = [
            item for item in dtmf_codecs if item.clock_rate in (rate, 8000) and 0 <= item.payload_type < 128
        ]
        return RemoteSdp(
            (connection.address, audio.port),
            self._find_common_codecs(audio),
            {
                item.payload_type: item.clock_rate
                for item in sorted(dtmf_codecs, key=lambda key: -key.clock_rate)
            },
            direction,
            [
                None if item is audio else f"m={item.media} 0 {item.proto} {' '.join(item.formats) or 0}"
                for item in session.media
            ],
        )

    def build_codec_error(self, evidence: str) -> DialFailed:
        others = " or ".join(name for name in FORMATS if name not in self._codec_names)
        return SetupError(
            f"no common codec: the rig has {' and '.join(self._codec_names)}, and {evidence}. "
            f"Set `agent.codec` to {others}, or let the agent take G.711 over plain RTP."
        )

    def _find_common_codecs(self, audio: MediaDescription) -> dict[int, str]:
        return {
            codec.payload_type: name
            for codec in audio.codecs
            if (name := codec.encoding_name.lower()) in self._codec_names
            and codec.clock_rate == FORMATS[name].clock_rate
            and 0 <= codec.payload_type < 128
        }

    def _serialize_sdp(self, direction: str) -> str:
        host, port = self._address
        audio = [f"m=audio {port} RTP/AVP {' '.join(map(str, [*self.codecs, *self.dtmf_types]))}"]
        audio += [
            f"a=rtpmap:{payload_type} {FORMATS[name].rtpmap}" for payload_type, name in self.codecs.items()
        ]
        for payload_type, rate in self.dtmf_types.items():
            audio += [f"a=rtpmap:{payload_type} telephone-event/{rate}", f"a=fmtp:{payload_type} 0-15"]
        audio += [f"a=ptime:{FRAME_MS}", f"a={direction}"]
        media = [line for section in self._sections for line in ([section] if section else audio)]
        self._version += media != self._last_media_lines
        self._last_media_lines = media
        connection_address = f"IN {'IP6' if ':' in host else 'IP4'} {host}"
        head = [
            "v=0",
            f"o=- {self._id} {self._version} {connection_address}",
            "s=-",
            f"c={connection_address}",
            "t=0 0",
        ]
        return "\r\n".join([*head, *media, ""])


DTMF_DIGITS = "0123456789*#ABCD"
"""In the order of their event codes (RFC 4733)."""

_DTMF_FRAMES = DTMF_TONE_MS // FRAME_MS
_END_COPIES = 3


class OutboundRtpStream:
    def __init__(self, codec: str) -> None:
        """`codec` is the encoding of the frames passed to `build_packets`."""
        self._codec = codec
        self._sender = RtpSender(FORMATS[codec], FORMATS[codec].payload_type, secrets.randbits(32))
        self._to_other_law: bytes | None = None
        self._dtmf_type: tuple[int, int] | None = None
        self._pending_dtmf: deque[tuple[str, int]] = deque()
        self._is_sending = False

    @property
    def has_dtmf_events(self) -> bool:
        return self._dtmf_type is not None

    def apply_sdp(self, remote_sdp: RemoteSdp) -> None:
        self._sender.payload_type, name = next(iter(remote_sdp.codecs.items()))
        self._to_other_law = None if name == self._codec else get_alaw_table()
        self._dtmf_type = next(iter(remote_sdp.dtmf_types.items()), None)
        self._is_sending = remote_sdp.is_agent_receiving

    def send_dtmf(self, digit: str) -> None:
        self._pending_dtmf += ((digit, frame) for frame in range(_DTMF_FRAMES))

    def build_packets(self, frame: bytes) -> Sequence[bytes]:
        """Return the packets for one frame interval. A pending DTMF digit replaces the audio."""
        dtmf = self._pending_dtmf.popleft() if self._pending_dtmf else None
        if not self._is_sending:
            self._sender.skip_frame()
            return ()
        if dtmf:
            digit, frame_index = dtmf
            if self._dtmf_type:
                (payload_type, rate), is_end = self._dtmf_type, frame_index == _DTMF_FRAMES - 1
                ticks = (frame_index + 1) * FRAME_MS * rate // 1000
                copies = _END_COPIES if is_end else 0
                return self._sender.build_dtmf_packets(
                    payload_type, DTMF_DIGITS.index(digit), frame_index, ticks, end_copies=copies
                )
            frame = get_dtmf_frames(self._codec)[digit][frame_index]
        packet = self._sender.build_packet(
            frame.translate(self._to_other_law) if self._to_other_law else frame
        )
        return () if isinstance(frame, LostFrame) else (packet,)


@cache
def get_alaw_table() -> bytes:
    """Return the byte translation table from mu-law to A-law."""
    return G711("ALAW").encode(G711("ULAW").decode(bytes(range(256))))


@cache
def get_dtmf_frames(codec: str) -> dict[str, list[bytes]]:
    encoder = FORMATS[codec].codec
    return {digit: encoder.encode_frames(generate_dtmf_tones(digit, encoder.rate)) for digit in DTMF_DIGITS}


_MAX_EARLY_PACKETS = 50
_MIN_ONE_WAY_MS = 2000
_MAX_DTMF_DIGITS = 100
_RTCP_PACKET_TYPES = range(192, 224)
_MAX_KEEPALIVE_BYTE = 19
"""Maximum first byte of a STUN or ZRTP packet (RFC 7983)."""


class MediaSession:
    def __init__(
        self,
        local: Address,
        codec: str | None,
        scope: AddressScope,
        signalling_host: str,
        send: Callable[[bytes, Address], None],
    ) -> None:
        """`signalling_host` is the first hop of the SIP messages."""
        self.negotiator = SdpNegotiator(local, codec)
        self.scope = scope
        self.remote: Address | None = None
        self.is_held = False
        self.first_received_ms: float | None = None
        self.last_received_ms: float | None = None
        self._codec, self._signalling_host, self._send = codec or "pcmu", signalling_host, send
        self._outbound = OutboundRtpStream(self._codec)
        self._remote_sdp: RemoteSdp | None = None
        self._may_be_behind_nat = False
        self._receiver: RtpReceiver | None = None
        self._early_packets: deque[tuple[bytes, Address]] = deque(maxlen=_MAX_EARLY_PACKETS)
        self._started_ms = self._now_ms = 0.0
        self._unexpected_source: Address | None = None
        self._received_digits: dict[int, str] = {}
        self._notes: dict[str, None] = {}

    def apply_sdp(self, sdp: str, *, may_hold: bool = True) -> RemoteSdp:
        """Apply the agent's offer or answer. Raises DialFailed without changing any state."""
        remote_sdp = self.negotiator.parse_remote_sdp(sdp)
        if remote_sdp.direction != "sendrecv" and not may_hold:
            raise DialFailed(
                f"one-way audio: the agent's SDP is {remote_sdp.direction}, and a call needs audio both ways."
            )
        if remote_sdp.address[0] != "0.0.0.0" and not (
            self._remote_sdp and self._remote_sdp.address == remote_sdp.address
        ):
            self._set_destination(*remote_sdp.address)
        if (is_held := remote_sdp.direction != "sendrecv") != self.is_held and self._receiver:
            at_s = (self._now_ms - self._started_ms) / 1000
            self.add_note(f"The agent {'began a' if is_held else 'ended the'} hold at {at_s:.0f} s.")
        self._remote_sdp, self.is_held = remote_sdp, is_held
        self._outbound.apply_sdp(remote_sdp)
        self._accept_payload_types(remote_sdp)
        return remote_sdp

    def start(self, listener: Listener, now_ms: float) -> None:
        """Replay buffered packets first, since the greeting's RTP can arrive before the SIP answer."""
        assert self._remote_sdp
        self._started_ms = self._now_ms = now_ms
        self.last_received_ms = None
        self._receiver = RtpReceiver(FORMATS[self._codec], (), listener)
        self._accept_payload_types(self._remote_sdp)
        while self._early_packets:
            self.receive_packet(*self._early_packets.popleft(), now_ms)

    def discard_early_packets(self) -> None:
        self._early_packets.clear()

    def stop(self) -> None:
        self._receiver = None

    def send_frame(self, frame: bytes) -> None:
        if self._receiver and self.remote:
            for packet in self._outbound.build_packets(frame):
                self._send(packet, self.remote)

    def advance_time(self, now_ms: float) -> None:
        """Call after all packets that arrived before `now_ms` have been passed to `receive_packet`."""
        self._now_ms = now_ms
        if self._receiver:
            self._receiver.flush_ready_packets(now_ms)

    def send_dtmf(self, digit: str) -> None:
        self._outbound.send_dtmf(digit)
        if not self._outbound.has_dtmf_events:
            self.add_note("The agent takes no telephone-event, so keys were sent as tones.")

    def receive_packet(self, data: bytes, source: Address, at_ms: float) -> None:
        if len(data) < 2 or data[0] <= _MAX_KEEPALIVE_BYTE or data[1] in _RTCP_PACKET_TYPES:
            return
        if not self._receiver:
            self._early_packets.append((data, source))
        if source != self.remote:
            if not (self._may_be_behind_nat and source[0] == self._signalling_host):
                self._unexpected_source = source if self._receiver else None
                return
            self.remote = source
        self._may_be_behind_nat = False
        self.last_received_ms = at_ms
        if self.first_received_ms is None:
            self.first_received_ms = at_ms
        if self._receiver and self._remote_sdp:
            self._receiver.receive_packet(data, at_ms)
            if data[1] & 0x7F in self._remote_sdp.dtmf_types:
                self._record_dtmf(data)

    def add_note(self, text: str) -> None:
        self._notes[text] = None

    @property
    def notes(self) -> list[str]:
        notes = [f"Media went to {self.remote[0]}."] if self.remote else []
        if self._unexpected_source:
            notes.append(
                f"Packets from {format_host_port(*self._unexpected_source)} were ignored: "
                "the agent did not name it."
            )
        if self._received_digits:
            notes.append(f"The agent pressed {''.join(self._received_digits.values())}.")
        return [*notes, *self._notes]

    def detect_one_way_audio(self) -> Fault | None:
        """Valid only after the call, since an agent need not send RTP until it speaks."""
        if (
            self.last_received_ms is not None
            or self._now_ms - self._started_ms < _MIN_ONE_WAY_MS
            or not self.remote
        ):
            return None
        summary = (
            f"one-way audio: no RTP came from {format_host_port(*self.remote)}, where the agent's SDP has it"
        )
        if self._unexpected_source:
            fix = "Have the agent send from the address that it names."
            return Fault(
                f"{summary}, but some came from {format_host_port(*self._unexpected_source)}. {fix}",
                is_setup=True,
            )
        return Fault(f"{summary}. If it did speak, a firewall or NAT is in the way.", kind="one_way_audio")

    def _set_destination(self, host: str, port: int) -> None:
        """Send to `host` if the scope allows it. For a disallowed private address, assume NAT at the peer."""
        is_allowed, is_private = self.scope.allows(host), AddressScope.PRIVATE.allows(host)
        is_private &= not AddressScope.PUBLIC.allows(host)
        if not (is_allowed or is_private):
            raise SetupError(
                f"the agent's media is at {host!r:.60}, and {self.scope.value}. "
                "Put the agent's own address in `agent.url`, or have it name one that is allowed."
            )
        host = str(ip_address(host))
        self._may_be_behind_nat = is_private and host != self._signalling_host
        self.remote = host if is_allowed else self._signalling_host, port

    def _accept_payload_types(self, remote_sdp: RemoteSdp) -> None:
        if self._receiver:
            for side in (self.negotiator, remote_sdp):
                for payload_type, name in side.codecs.items():
                    self._receiver.accept_payload_type(payload_type, FORMATS[name])
                for payload_type in side.dtmf_types:
                    self._receiver.accept_payload_type(payload_type, None)

    def _record_dtmf(self, data: bytes) -> None:
        try:
            packet = parse_packet(data, 0)
            digit = DTMF_DIGITS[packet.payload[0]]
        except ValueError, IndexError:
            return
        if len(self._received_digits) < _MAX_DTMF_DIGITS:
            self._received_digits[packet.timestamp] = digit  # all packets of one DTMF event share a timestamp
