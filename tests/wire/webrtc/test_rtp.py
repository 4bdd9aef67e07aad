import pickle
import struct
from contextlib import suppress

import numpy as np
import pytest
from aiortc.rtp import RtpPacket
from hypothesis import given
from hypothesis import strategies as st

from rig.audio.clip import Clip
from rig.audio.codecs import MULAW
from rig.audio.opus import Opus, OpusDecoder
from rig.call.playout import Playout
from rig.wire.events import Audio
from rig.wire.rtp import FORMATS, REORDER_MS, RtpReceiver, RtpSender, parse_packet
from tests.wire.webrtc.peers import generate_tone

SILENCE = 0xFF


class ReceiverHarness:
    """Each frame repeats one mu-law code, so the recording shows which frame played at each position."""

    def __init__(self, name="pcmu", first_sequence=0, first_timestamp=0):
        self.playout, self.faults = Playout(8000), []
        self.receiver = RtpReceiver(FORMATS[name], {0}, self._on_event)
        self._first = first_sequence, first_timestamp

    def _on_event(self, event, at_ms):
        if isinstance(event, Audio):
            self.playout.enqueue_audio(self.playout.resample_audio(event.pcm, event.rate), at_ms, gate=1e-6)
        else:
            self.faults.append(event)

    def receive_packet(self, number, at_ms, code=None, *, frame=None, ssrc=1, payload_type=0, payload=None):
        sequence = (self._first[0] + number) % 2**16
        timestamp = (self._first[1] + 160 * (number if frame is None else frame)) % 2**32
        payload = bytes([number + 1 if code is None else code]) * 160 if payload is None else payload
        self.receiver.receive_packet(
            RtpPacket(payload_type, 0, sequence, timestamp, ssrc, payload).serialize(), at_ms
        )

    def get_played_codes(self):
        return list(MULAW.encode(self.playout.get_recording(1e6))[80::160])


@given(
    fates=st.lists(st.lists(st.integers(0, REORDER_MS - 1), max_size=2), min_size=1, max_size=60),
    first_sequence=st.sampled_from([0, 2**15 - 9, 2**16 - 9]),
    first_timestamp=st.sampled_from([0, 2**31 - 999, 2**32 - 999]),
)
def test_each_frame_plays_once_in_order_despite_impairments(fates, first_sequence, first_timestamp):
    """Each frame has the delays of its 0 to 2 copies. Every fifth arrives, so no gap reaches `PAUSE_MS`."""
    fates = [[0], *(fate or ([0] if number % 5 == 0 else []) for number, fate in enumerate(fates)), [0]]
    harness = ReceiverHarness("pcmu", first_sequence, first_timestamp)
    for at_ms, number in sorted((20 * n + late_ms, n) for n, fate in enumerate(fates) for late_ms in fate):
        harness.receiver.flush_ready_packets(at_ms)
        harness.receive_packet(number, at_ms)
    harness.receiver.flush_ready_packets(1e6)
    assert harness.get_played_codes() == [
        number + 1 if fate else SILENCE for number, fate in enumerate(fates)
    ]


def test_in_order_packet_plays_on_arrival():
    harness = ReceiverHarness()
    harness.receive_packet(0, 100)
    assert harness.playout.end_ms == 120


def test_missing_packet_is_skipped_after_the_reorder_timeout():
    harness = ReceiverHarness()
    harness.receive_packet(0, 0)
    harness.receive_packet(2, 40)
    harness.receiver.flush_ready_packets(40 + REORDER_MS - 1)
    assert harness.get_played_codes() == [1]
    harness.receiver.flush_ready_packets(40 + REORDER_MS)
    harness.receive_packet(1, 90)
    assert harness.get_played_codes() == [1, SILENCE, 3]


@pytest.mark.parametrize("frame", [3, 100])
def test_a_gap_in_sending_stays_a_gap(frame):
    harness = ReceiverHarness()
    harness.receive_packet(0, 0)
    harness.receive_packet(1, 20 * frame, frame=frame)
    assert harness.get_played_codes() == [1, *[SILENCE] * (frame - 1), 2]


@pytest.mark.parametrize(
    "change", [{"ssrc": 2, "frame": 5}, {"frame": 10**6}, {"frame": -500}, {"number": -999}]
)
def test_receiver_resynchronizes_after_sender_restart(change):
    harness = ReceiverHarness()
    harness.receive_packet(0, 0)
    harness.receive_packet(**{"number": 1, "at_ms": 20, "code": 2} | change)
    assert harness.get_played_codes() == [1, 2]


@pytest.mark.parametrize("between_replies", [SILENCE, 0xE0], ids=["silence", "background"])
def test_stream_stall_does_not_delay_the_next_reply(between_replies):
    harness = ReceiverHarness()
    harness.receive_packet(0, 0)
    for number in range(1, 50):
        harness.receive_packet(number, max(20 * number, 160), between_replies)
    harness.receive_packet(50, 1000)
    assert harness.get_played_codes()[8:] == [between_replies] * 42 + [51]


def test_opus_encoder_delay_is_subtracted():
    harness = ReceiverHarness("opus")
    harness.receive_packet(0, 100, payload=Opus().encode_frames(generate_tone(440, 16_000, 20))[0])
    assert harness.playout.end_ms == 120 - 6.5


def test_another_codec_or_garbage_is_a_fault_and_comfort_noise_is_not():
    harness = ReceiverHarness("opus")
    harness.receive_packet(0, 0, payload_type=13)
    harness.receive_packet(1, 20, payload_type=9)
    harness.receive_packet(2, 40, payload=b"\xff\xff\xff")
    harness.receiver.receive_packet(b"hello", 60)
    assert [fault.message.partition(": ")[2] for fault in harness.faults] == [
        "its codec is payload type 9, not opus/48000/2",
        "it is not Opus",
        "it is not RTP",
    ]


def test_payload_excludes_csrcs_extension_and_padding():
    header = struct.pack("!BBHII", 0xB1, 0x88, 7, 8, 9) + bytes(4) + b"\xbe\xde\0\1" + bytes(4)
    assert parse_packet(header + b"voice\0\0\3", 1.5) == (8, 7, 8, 9, b"voice", 1.5)


@given(st.binary(max_size=40))
def test_any_bytes_are_a_packet_or_a_value_error(data):
    with suppress(ValueError):
        assert parse_packet(b"\xb0" + data, 0).payload in data


def test_aiortc_reads_what_is_sent():
    sender = RtpSender(FORMATS["opus"], 96, 5)
    first, second = (RtpPacket.parse(sender.build_packet(frame)) for frame in (b"a", b"b"))
    assert (first.marker, second.marker, second.payload_type, second.ssrc, second.payload) == (
        1,
        0,
        96,
        5,
        b"b",
    )
    assert (second.sequence_number - first.sequence_number) % 2**16 == 1
    assert (second.timestamp - first.timestamp) % 2**32 == 960


def test_the_callers_opus_frames_have_no_delay():
    codec = pickle.loads(pickle.dumps(Opus()))
    noise = Clip(np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32), 16_000)
    frames = codec.encode_frames(noise)
    decoded = codec.decode_frames([codec.encode_silence(), *frames, codec.encode_silence()]).samples
    assert len(frames) == 25
    assert np.correlate(decoded, noise.samples).argmax() == pytest.approx(320, abs=4)


def test_opus_silence_is_silent_and_loss_is_concealed():
    codec, decoder = Opus(), OpusDecoder()
    assert np.abs(codec.decode_frames([codec.encode_silence()] * 50).samples).max() < 1e-4
    for frame in codec.encode_frames(generate_tone(440, 16_000, 200)):
        decoder.decode(frame)
    concealed = np.frombuffer(decoder.conceal_loss(3001), "<i2")
    assert len(concealed) == 3001 and concealed[:320].max() > 1000
