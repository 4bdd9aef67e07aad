import pickle
import struct

import numpy as np
import pytest

from rig.audio.codecs import G711, MULAW
from rig.caller.synthesis import TurnSynthesizer
from rig.suite.scenario import Scenario
from rig.wire.addresses import AddressScope
from rig.wire.events import Audio
from rig.wire.rtp import parse_packet
from tests.support.sip_endpoint import (
    AGENT_MEDIA,
    build_sdp,
    create_answered_endpoint,
    create_dialling_endpoint,
)

PCM = (8000 * np.sin(np.arange(160))).astype("<i2").tobytes()
FRAME = MULAW.encode(PCM)
UNEXPECTED_SOURCE = ("127.0.0.1", 4444)


def build_packet(sequence, payload=FRAME, payload_type=0):
    return struct.pack("!BBHII", 0x80, payload_type, sequence, 160 * sequence, 7) + payload


def get_sent_packets(endpoint):
    return [parse_packet(data, 0) for data, _ in endpoint.packets]


def test_media_from_an_unexpected_source_is_ignored():
    endpoint = create_answered_endpoint()
    for number, source in enumerate([UNEXPECTED_SOURCE, ("127.0.0.2", 4000), AGENT_MEDIA, UNEXPECTED_SOURCE]):
        endpoint.media.receive_packet(build_packet(number), source, endpoint.clock.ms)
    endpoint.send_frames(*[FRAME] * 200)
    assert endpoint.media_events == [Audio(MULAW.decode(FRAME), 8000)]
    assert {to for _, to in endpoint.packets} == {
        AGENT_MEDIA
    } and endpoint.media.detect_one_way_audio() is None


@pytest.mark.parametrize("has_stranger", [False, True])
def test_one_way_audio_is_a_setup_fault_only_with_an_unexpected_source(has_stranger):
    endpoint = create_answered_endpoint()
    endpoint.send_frames(FRAME)
    assert endpoint.media.detect_one_way_audio() is None
    if has_stranger:
        endpoint.media.receive_packet(build_packet(0), UNEXPECTED_SOURCE, endpoint.clock.ms)
    endpoint.send_frames(*[FRAME] * 200)
    fault = endpoint.media.detect_one_way_audio()
    assert fault.message.startswith("one-way audio") and fault.is_setup == has_stranger


def test_media_latches_to_the_first_source_behind_nat():
    public = "93.184.216.34"
    endpoint = create_answered_endpoint(
        answer=build_sdp(host="10.0.0.9"),
        reach=AddressScope.PUBLIC,
        ends=(("10.0.0.5", 5070), (public, 5060)),
    )
    endpoint.send_frames(FRAME)
    for number, source in enumerate([("93.184.216.35", 1), (public, 61_000), (public, 62_000)]):
        endpoint.media.receive_packet(build_packet(number), source, endpoint.clock.ms)
    endpoint.send_frames(FRAME)
    assert [to for _, to in endpoint.packets] == [(public, 4000), (public, 61_000)] and len(
        endpoint.media_events
    ) == 1


def test_rtp_that_precedes_the_answer_is_played():
    endpoint = create_dialling_endpoint()
    endpoint.media.receive_packet(build_packet(0), AGENT_MEDIA, endpoint.clock.ms)
    endpoint.receive_response(200, sdp=build_sdp())
    endpoint.start_media()
    assert len(endpoint.media_events) == 1


def test_both_g711_laws_are_sent_and_received():
    endpoint, alaw = create_answered_endpoint(answer=build_sdp("8 0")), G711("ALAW")
    endpoint.send_frames(FRAME)
    endpoint.media.receive_packet(
        build_packet(0, get_sent_packets(endpoint)[0].payload, payload_type=8), AGENT_MEDIA, endpoint.clock.ms
    )
    endpoint.media.receive_packet(build_packet(1), AGENT_MEDIA, endpoint.clock.ms)
    assert (get_sent_packets(endpoint)[0].payload_type, get_sent_packets(endpoint)[0].payload) == (
        8,
        alaw.encode(MULAW.decode(FRAME)),
    )
    for audio in endpoint.media_events:
        assert np.abs(np.frombuffer(audio.pcm, "<i2") - np.frombuffer(PCM, "<i2")).max() < 400
    assert len(endpoint.media_events) == 2


def test_dtmf_event_has_one_timestamp_and_three_end_packets():
    endpoint = create_answered_endpoint()
    endpoint.media.send_dtmf("#")
    endpoint.send_frames(*[FRAME] * 6)
    *events, after = get_sent_packets(endpoint)
    assert [struct.unpack("!BBH", item.payload) for item in events] == [
        *((11, 10, ticks) for ticks in (160, 320, 480, 640)),
        *[(11, 0x80 | 10, 800)] * 3,
    ]
    assert [data[1] for data, _ in endpoint.packets] == [0x80 | 101, *[101] * 6, 0x80]
    assert {(after.timestamp - item.timestamp) % 2**32 for item in events} == {800}
    assert after.sequence - events[0].sequence == 7


def test_dtmf_falls_back_to_tones_without_telephone_event():
    endpoint = create_answered_endpoint(answer=build_sdp("0"))
    endpoint.media.send_dtmf("5")
    endpoint.send_frames(*[MULAW.encode_silence()] * 5)
    spectrum = np.abs(
        np.fft.rfft(MULAW.decode_frames([item.payload for item in get_sent_packets(endpoint)]).samples, 8000)
    )
    assert (spectrum[:1000].argmax(), 1000 + spectrum[1000:].argmax()) == (770, 1336)


def test_dtmf_from_the_agent_is_noted_without_a_fault():
    endpoint = create_answered_endpoint()
    for number in range(3):
        press = struct.pack("!BBHIIBBH", 0x80, 101, number, 0, 7, 1, 0x80, 800)
        endpoint.media.receive_packet(press, AGENT_MEDIA, endpoint.clock.ms)
    assert endpoint.media_events == [] and "The agent pressed 1." in endpoint.media.notes


def test_a_lost_frame_is_a_missing_packet():
    scenario = Scenario(id="lossy", turns=[], noise={"packet_loss": "0.2", "background": "car"})
    frames = pickle.loads(pickle.dumps(TurnSynthesizer(scenario, MULAW).synthesize_gap())).frames
    endpoint = create_answered_endpoint()
    endpoint.send_frames(FRAME, *frames)
    first, *rest = get_sent_packets(endpoint)
    arrived = [item.sequence - first.sequence - 1 for item in rest]
    assert arrived == [index for index, frame in enumerate(frames) if frame != MULAW.encode_silence()]
    assert 0.1 < 1 - len(arrived) / len(frames) < 0.3
    assert [(item.timestamp - first.timestamp) % 2**32 // 160 - 1 for item in rest] == arrived
