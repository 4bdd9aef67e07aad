"""Sans-I/O RTP audio (RFC 3550): packetization, reordering and loss concealment. No encryption."""

import secrets
import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from rig.audio import opus
from rig.audio.codecs import FRAME_MS, G711, Codec
from rig.wire.events import Audio, Fault, Listener

REORDER_MS = 40
"""How long later packets wait for a missing packet. Playout tolerates the same lateness."""
PAUSE_MS = 200
"""Maximum played duration of a pause. Audio after a longer pause plays on arrival."""

_HEADER = struct.Struct("!BBHII")
_DTMF_EVENT = struct.Struct("!BBH")
_DTMF_VOLUME = 10
_COMFORT_NOISE_TYPE = 13
_MAX_BUFFERED_PACKETS = 50
_MAX_MISORDER = 100
"""A packet further behind than this means that the sender restarted its sequence (RFC 3550, appendix A.1)."""
_CLOCK_JUMP_MS = 1000
_SILENT_PEAK = 16
"""Silence is not all zeros: A-law cannot encode zero, and Opus dithers."""
_QUIET_PEAK_RATIO = 1 / 8


class Decoder(Protocol):
    def decode(self, payload: bytes) -> bytes: ...
    def conceal_loss(self, samples: int) -> bytes: ...


class _G711Decoder(G711):
    def conceal_loss(self, samples: int) -> bytes:
        return bytes(2 * samples)


@dataclass(frozen=True)
class PayloadFormat:
    rtpmap: str
    payload_type: int
    """The payload type in the rig's SDP offer."""
    clock_rate: int
    codec: Codec
    decoder: Callable[[], Decoder]
    delay_ms: float = 0
    """Algorithmic delay of the sender's encoder."""


FORMATS = {
    "opus": PayloadFormat("opus/48000/2", 111, 48_000, opus.Opus(), opus.OpusDecoder, opus.DELAY_MS),
    "pcmu": PayloadFormat("PCMU/8000", 0, 8000, G711("ULAW"), lambda: _G711Decoder("ULAW")),
    "pcma": PayloadFormat("PCMA/8000", 8, 8000, G711("ALAW"), lambda: _G711Decoder("ALAW")),
}


class Packet(NamedTuple):
    payload_type: int
    sequence: int
    timestamp: int
    ssrc: int
    payload: bytes
    arrived_ms: float


def parse_packet(data: bytes, arrived_ms: float) -> Packet:
    """Raises ValueError if `data` is not an RTP packet."""
    if len(data) < _HEADER.size or data[0] >> 6 != 2:
        raise ValueError("it is not RTP")
    flags, marker_and_type, sequence, timestamp, ssrc = _HEADER.unpack_from(data)
    start = _HEADER.size + 4 * (flags & 0x0F)
    if flags & 0x10:
        start += 4 + 4 * int.from_bytes(data[start + 2 : start + 4])
    end = len(data) - (data[-1] if flags & 0x20 else 0)
    if start > end:
        raise ValueError(f"its header and padding exceed its length of {len(data)} bytes")
    return Packet(marker_and_type & 0x7F, sequence, timestamp, ssrc, data[start:end], arrived_ms)


class RtpSender:
    def __init__(self, payload_format: PayloadFormat, payload_type: int, ssrc: int) -> None:
        self.payload_type, self._ssrc = payload_type, ssrc
        self._ticks_per_frame = payload_format.clock_rate * FRAME_MS // 1000
        # 15 bits, since SRTP's rollover counter desynchronizes if the sequence wraps before a packet arrives.
        self._sequence, self._timestamp = secrets.randbits(15), secrets.randbits(32)
        self._marker = 0x80

    def build_packet(self, frame: bytes) -> bytes:
        marker_and_type, self._marker = self._marker | self.payload_type, 0
        self._timestamp += self._ticks_per_frame
        return self._build_header(marker_and_type, self._timestamp) + frame

    def skip_frame(self) -> None:
        """Advance the timestamp by one frame without sending a packet."""
        self._timestamp += self._ticks_per_frame
        self._marker = 0x80

    def build_dtmf_packets(
        self, payload_type: int, code: int, frame_index: int, duration_ticks: int, *, end_copies: int
    ) -> list[bytes]:
        """Build one frame of a DTMF event (RFC 4733). If `end_copies` > 0, repeat it as the end packet."""
        self.skip_frame()
        payload = _DTMF_EVENT.pack(code, 0x80 * bool(end_copies) | _DTMF_VOLUME, duration_ticks)
        marker_and_type, start_timestamp = (
            payload_type | 0x80 * (frame_index == 0),
            self._timestamp - frame_index * self._ticks_per_frame,
        )
        return [
            self._build_header(marker_and_type, start_timestamp) + payload for _ in range(end_copies or 1)
        ]

    def _build_header(self, marker_and_type: int, timestamp: int) -> bytes:
        self._sequence = (self._sequence + 1) & 0xFFFF
        return _HEADER.pack(0x80, marker_and_type, self._sequence, timestamp & 0xFFFFFFFF, self._ssrc)


class ReorderBuffer:
    """Reorders packets and drops duplicates. Unlike a jitter buffer, it never delays an in-order packet."""

    def __init__(self) -> None:
        self._ssrc: int | None = None
        self._next_sequence = 0
        self._buffered: dict[int, Packet] = {}

    def add_packet(self, packet: Packet) -> list[Packet]:
        if packet.sequence == self._next_sequence and packet.ssrc == self._ssrc and not self._buffered:
            self._next_sequence = (self._next_sequence + 1) & 0xFFFF
            return [packet]
        ready = []
        sequence_offset = _subtract_wrapping(packet.sequence, self._next_sequence, 16)
        if packet.ssrc != self._ssrc or sequence_offset < -_MAX_MISORDER:
            ready = self.pop_ready_packets(float("inf"))
            self._ssrc, self._next_sequence, sequence_offset = packet.ssrc, packet.sequence, 0
        if sequence_offset >= 0:
            self._buffered.setdefault(self._next_sequence + sequence_offset, packet)
        return ready + self.pop_ready_packets(packet.arrived_ms)

    def pop_ready_packets(self, now_ms: float) -> list[Packet]:
        ready = []
        while buffered := self._buffered:
            if self._next_sequence not in buffered:
                waited_ms = now_ms - min(packet.arrived_ms for packet in buffered.values())
                if waited_ms < REORDER_MS and len(buffered) < _MAX_BUFFERED_PACKETS:
                    break
                self._next_sequence = min(buffered)
            ready.append(buffered.pop(self._next_sequence))
            self._next_sequence += 1
        return ready


class PauseTrimmer:
    """Shortens long pauses so that playout catches up, as an adaptive jitter buffer does.

    An agent that streams between replies never drains playout, so one stall would delay all later audio.
    """

    def __init__(self) -> None:
        self._pcm = b""
        self._peak = self._max_peak = 0
        self._silent_ms = self._quiet_ms = 0.0
        self._plays_until_ms = float("-inf")

    def admit_audio(self, audio: Audio, at_ms: float) -> bool:
        if audio.pcm != self._pcm:  # a pause usually repeats one payload, so reuse its peak
            samples = np.frombuffer(audio.pcm, "<i2")
            self._pcm, self._peak = audio.pcm, max(int(samples.max()), -int(samples.min()))
        peak, length_ms = self._peak, len(audio.pcm) * 500 / audio.rate
        self._max_peak = max(self._max_peak, peak)
        self._silent_ms = self._silent_ms + length_ms if peak <= _SILENT_PEAK else 0
        self._quiet_ms = self._quiet_ms + length_ms if peak <= self._max_peak * _QUIET_PEAK_RATIO else 0
        # Drop background noise only while playout is behind, so that no gap is audible.
        is_behind = self._plays_until_ms - at_ms >= length_ms
        if max(self._silent_ms, self._quiet_ms if is_behind else 0) - length_ms >= PAUSE_MS:
            return False
        if at_ms - self._plays_until_ms > REORDER_MS:
            self._plays_until_ms = at_ms
        self._plays_until_ms += length_ms
        return True


class RtpReceiver:
    """Decodes packets into `Audio` events, spaced by RTP timestamp and reported with their arrival times."""

    def __init__(self, payload_format: PayloadFormat, payload_types: Collection[int], listener: Listener):
        self._format, self._listener = payload_format, listener
        self._rate = payload_format.codec.rate
        self._decoders: dict[int, Decoder | None] = {_COMFORT_NOISE_TYPE: None}
        self._decoders |= dict.fromkeys(payload_types, payload_format.decoder())
        self._reorder_buffer, self._pause_trimmer = ReorderBuffer(), PauseTrimmer()
        self._last_packet: Packet | None = None
        self._next_timestamp = 0
        self._arrival_ms = float("-inf")

    def accept_payload_type(self, payload_type: int, payload_format: PayloadFormat | None) -> None:
        """Accept another payload type of the same rate. `payload_format` is None for non-audio packets."""
        if payload_type not in self._decoders:
            self._decoders[payload_type] = payload_format.decoder() if payload_format else None

    def receive_packet(self, data: bytes, arrived_ms: float) -> None:
        try:
            packet = parse_packet(data, arrived_ms)
        except ValueError as error:
            self._report_invalid_packet(str(error), arrived_ms)
            return
        for ready_packet in self._reorder_buffer.add_packet(packet):
            self._decode_packet(ready_packet)

    def flush_ready_packets(self, now_ms: float) -> None:
        """Call every frame, or packets buffered behind a lost one wait for the agent's next packet."""
        for packet in self._reorder_buffer.pop_ready_packets(now_ms):
            self._decode_packet(packet)

    def _decode_packet(self, packet: Packet) -> None:
        if not (packet.payload and (decoder := self._decoders.get(packet.payload_type))):
            if packet.payload and packet.payload_type not in self._decoders:
                reason = f"its codec is payload type {packet.payload_type}, not {self._format.rtpmap}"
                self._report_invalid_packet(reason, packet.arrived_ms)
            return
        try:
            if self._last_packet and packet.timestamp != self._next_timestamp:
                self._fill_gap(decoder, self._last_packet, packet)
            pcm = decoder.decode(packet.payload)
        except ValueError as error:
            self._report_invalid_packet(str(error), packet.arrived_ms)
            return
        ticks = len(pcm) // 2 * self._format.clock_rate // self._rate
        self._last_packet, self._next_timestamp = packet, (packet.timestamp + ticks) & 0xFFFFFFFF
        self._emit_audio(pcm, packet.arrived_ms)

    def _fill_gap(self, decoder: Decoder, previous_packet: Packet, packet: Packet) -> None:
        gap_ms = (
            _subtract_wrapping(packet.timestamp, self._next_timestamp, 32) * 1000 / self._format.clock_rate
        )
        self._next_timestamp = packet.timestamp
        if (
            packet.ssrc != previous_packet.ssrc
            or gap_ms > packet.arrived_ms - previous_packet.arrived_ms + _CLOCK_JUMP_MS
        ):
            return
        if (sample_count := round(min(gap_ms, PAUSE_MS) * self._rate / 1000)) > 0:
            is_loss = _subtract_wrapping(packet.sequence, previous_packet.sequence, 16) > 1
            pcm = decoder.conceal_loss(sample_count) if is_loss else bytes(2 * sample_count)
            self._emit_audio(pcm, packet.arrived_ms - gap_ms)

    def _emit_audio(self, pcm: bytes, at_ms: float) -> None:
        self._arrival_ms = max(self._arrival_ms, at_ms)
        if self._pause_trimmer.admit_audio(audio := Audio(pcm, self._rate), self._arrival_ms):
            self._listener(audio, self._arrival_ms - self._format.delay_ms)

    def _report_invalid_packet(self, reason: str, at_ms: float) -> None:
        self._listener(Fault(f"an audio packet cannot be played: {reason}", unusable=True), at_ms)


def _subtract_wrapping(later: int, earlier: int, bits: int) -> int:
    """Return the signed difference of two values of a `bits`-wide wrapping counter."""
    half = 1 << (bits - 1)
    return (later - earlier + half) % (2 * half) - half
