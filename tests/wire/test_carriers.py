import asyncio
import hmac
import json
from base64 import b64encode
from itertools import permutations

import numpy as np
import pytest
from google.protobuf.internal.encoder import _VarintBytes
from hypothesis import given
from hypothesis import strategies as st
from pipecat.audio.utils import pcm_to_wav
from pipecat.frames.frames import InterruptionFrame, OutputAudioRawFrame, OutputTransportMessageUrgentFrame
from pipecat.runner.utils import _detect_transport_type_from_message
from pipecat.serializers.exotel import ExotelFrameSerializer
from pipecat.serializers.plivo import PlivoFrameSerializer
from pipecat.serializers.protobuf import ProtobufFrameSerializer
from pipecat.serializers.telnyx import TelnyxFrameSerializer
from pipecat.serializers.twilio import TwilioFrameSerializer
from pipecat.serializers.vonage import VonageFrameSerializer

from rig.audio.codecs import G711
from rig.wire.events import Audio, Clear, Fault, HangUp, Mark
from rig.wire.registry import find_audio_transport
from rig.wire.transport import Dial

TRANSPORT_NAMES = ["twilio", "telnyx", "plivo", "exotel", "vonage", "pipecat"]
TONE = (np.sin(np.arange(1600) * 0.2) * 8000).astype("<i2").tobytes()


def create_dialect(name, **settings):
    transport = find_audio_transport(name)
    dial = Dial("ws://127.0.0.1/ws", "c1", "+15550100", "+15550199", {"tenant": "acme"}, **settings)
    return transport.dialect(dial, transport.codec(dial))


def create_pipecat_serializer(name, stream_id, law="PCMU"):
    def build_params(serializer_class):
        return serializer_class.InputParams(auto_hang_up=False)

    serializer = {
        "twilio": lambda: TwilioFrameSerializer(stream_id, params=build_params(TwilioFrameSerializer)),
        "telnyx": lambda: TelnyxFrameSerializer(
            stream_id, law, law, params=build_params(TelnyxFrameSerializer)
        ),
        "plivo": lambda: PlivoFrameSerializer(stream_id, params=build_params(PlivoFrameSerializer)),
        "exotel": lambda: ExotelFrameSerializer(stream_id),
        "vonage": VonageFrameSerializer,
        "pipecat": ProtobufFrameSerializer,
    }[name]()
    serializer._sample_rate = find_audio_transport(name).sample_rates[0]  # normally set by the pipeline
    return serializer


def unwrap_result(result):
    """From pipecat 1.19, a serializer returns a list."""
    return next(iter(result), None) if isinstance(result, list) else result


def serialize_frame(agent, frame):
    return unwrap_result(asyncio.run(agent.serialize(frame)))


def deserialize_messages(agent, messages):
    return [unwrap_result(asyncio.run(agent.deserialize(message))) for message in messages]


def matches_tone(pcm):
    received, sent = (np.frombuffer(data, "<i2").astype(int) for data in (pcm, TONE))
    return len(received) == len(sent) and np.abs(received - sent).max() < 300


def build_media_message(pcm, **fields):
    return json.dumps({"event": "media", "media": {"payload": b64encode(pcm).decode()}, **fields})


def build_play_audio_message(content_type, rate):
    body = {"contentType": content_type, "sampleRate": rate, "payload": "AAAAAA=="}
    return json.dumps({"event": "playAudio", "media": body})


@pytest.mark.parametrize(("name", "codec"), [*((name, None) for name in TRANSPORT_NAMES), ("telnyx", "pcma")])
def test_dialect_interoperates_with_pipecats_serializer(name, codec):
    carrier_dialect = create_dialect(name, codec=codec)
    agent = create_pipecat_serializer(name, carrier_dialect.stream_id, (codec or "pcmu").upper())
    size = carrier_dialect.codec.rate // 25
    frames = (
        carrier_dialect.codec.encode(TONE[offset : offset + size]) for offset in range(0, len(TONE), size)
    )
    arrived = deserialize_messages(
        agent, [message for frame in frames for message in carrier_dialect.audio(frame)]
    )
    assert matches_tone(b"".join(frame.audio for frame in arrived))
    (key,) = deserialize_messages(agent, carrier_dialect.key("#"))
    assert (key.message["data"]["buttons"][0] if name == "pipecat" else key.button.value) == "#"

    (audio,) = carrier_dialect.read(
        serialize_frame(agent, OutputAudioRawFrame(TONE, carrier_dialect.codec.rate, 1))
    )
    assert (matches_tone(audio.pcm), audio.rate) == (True, carrier_dialect.codec.rate)
    assert list(carrier_dialect.read(serialize_frame(agent, InterruptionFrame()))) == [Clear()]


@pytest.mark.parametrize("name", TRANSPORT_NAMES[:4])
def test_pipecats_runner_detects_the_carrier_from_the_handshake(name):
    start = create_dialect(name).opening()[-1]
    assert _detect_transport_type_from_message(json.loads(start)) == name
    assert all(part in start for part in ("tenant", "acme", '"c1"'))


@pytest.mark.parametrize(("configured", "actual"), list(permutations(TRANSPORT_NAMES, 2)))
def test_other_providers_protocol_is_a_setup_fault(configured, actual):
    agent = create_pipecat_serializer(actual, "its-own-id")
    (fault,) = create_dialect(configured).read(
        serialize_frame(agent, OutputAudioRawFrame(TONE, agent._sample_rate, 1))
    )
    assert f"`transport: {actual}`" in fault.message
    # A missing streamSid is far more often a bug in a Twilio agent than a wrong `transport`.
    assert fault.is_setup == ((configured, actual) != ("twilio", "telnyx"))


def test_invalid_message_after_protocol_confirmation_is_the_agents_fault():
    twilio = create_dialect("twilio")
    twilio.read(build_media_message(b"\xff", streamSid=twilio.stream_id))
    (fault,) = twilio.read(build_media_message(b"\xff"))
    assert (fault.unusable, fault.is_setup) == (True, False)
    exotel = create_dialect("exotel")
    audio, fault = exotel.read(build_media_message(TONE, streamSid=exotel.stream_id))
    assert (audio.pcm, fault.unusable, fault.is_setup) == (TONE, False, False)


@pytest.mark.parametrize(
    "junk", [G711("ULAW").encode(TONE), b"\xff" * 320, np.random.default_rng(1).bytes(640)]
)
def test_binary_that_is_not_pcm_is_the_agents_own_fault(junk):
    (fault,) = create_dialect("twilio").read(junk)
    assert (fault.unusable, fault.is_setup) == (True, False)


def test_close_before_any_message_suggests_a_wrong_transport():
    vonage = create_dialect("vonage")
    hint, ending = vonage.ending(HangUp())
    assert ("speak vonage" in hint.message, hint.fatal, ending) == (True, False, HangUp())
    vonage.read(bytes(640))
    assert list(vonage.ending(HangUp())) == [HangUp()]


def test_telnyx_messages_and_errors_match_its_protocol():
    telnyx = create_dialect("telnyx", sample_rate=16000)
    sent = [*telnyx.opening(), *telnyx.audio(b"\0\0"), *telnyx.played("a"), *telnyx.closing()]
    _, start, audio, mark, stop = map(json.loads, sent)
    assert start["start"]["media_format"] == {"encoding": "L16", "sample_rate": 16000, "channels": 1}
    assert audio["media"] == {"track": "inbound", "chunk": "1", "timestamp": "0", "payload": "AAA="}
    assert (mark["mark"], mark["sequence_number"], stop["event"]) == ({"name": "a"}, "3", "stop")
    telnyx.read("hello")
    telnyx.read('{"event":"media","media":{"payload":"!"}}')
    assert [json.loads(error)["payload"]["code"] for error in telnyx.replies] == [100003, 100004]


def test_telnyx_can_take_replies_in_another_codec():
    telnyx = create_dialect("telnyx", codec="pcma", options={"reply_codec": "pcmu"})
    assert telnyx.read(build_media_message(b"\xff" * 160)) == [Audio(bytes(320), 8000)]


def test_plivo_messages_and_checkpoints_match_its_protocol():
    plivo = create_dialect("plivo")
    assert plivo.read(json.dumps({"event": "checkpoint", "streamId": plivo.stream_id, "name": "a"})) == [
        Mark("a")
    ]
    assert not plivo.read('{"event":"sendDTMF","dtmf":"12#"}')
    sent = [
        *plivo.opening(),
        *plivo.audio(b"\xff"),
        *plivo.played("a"),
        *plivo.cleared(["b"], 80),
        *plivo.closing(),
    ]
    start, audio, played, cleared = map(json.loads, sent)
    assert (start["extra_headers"], audio["media"]["chunk"]) == ("tenant=acme", 1)
    assert played == {"event": "playedStream", "sequenceNumber": 3, "streamId": plivo.stream_id, "name": "a"}
    assert cleared["event"] == "clearedAudio"


def test_plivo_warns_of_a_message_over_its_limit_and_plays_it():
    media = {"contentType": "audio/x-mulaw", "sampleRate": 8000, "payload": "/" * 80_000}
    fault, audio = create_dialect("plivo").read(json.dumps({"event": "playAudio", "media": media}))
    assert ("64 KB" in fault.message, fault.unusable, len(audio.pcm)) == (True, False, 120_000)


def test_plivo_signs_a_streams_path_decoded():
    plivo = create_dialect("plivo", auth_token="token")
    plivo.dial.url = "wss://a.example/calls/%2B1555"
    signature, nonce = plivo.headers().values()
    signed = f"wss://a.example/calls/+1555.{nonce}".encode()
    assert signature == b64encode(hmac.digest(b"token", signed, "sha256")).decode()


def test_plivo_audio_in_another_format_names_the_setting():
    fault, _ = create_dialect("plivo").read(build_play_audio_message("audio/x-l16", 16000))
    assert (fault.is_setup, "`codec: l16` and `sample_rate: 16000`" in fault.message) == (True, True)
    assert create_dialect("plivo", sample_rate=16000).read(
        build_play_audio_message("audio/x-l16", "16000")
    ) == [Audio(bytes(4), 16000)]
    fault, audio = create_dialect("plivo").read(build_play_audio_message(None, None))
    assert (fault.is_setup, fault.unusable, audio.rate) == (False, False, 8000)


def test_exotel_sends_the_callers_audio_every_100_ms():
    exotel = create_dialect("exotel")
    assert [len(exotel.audio(bytes(320))) for _ in range(10)] == [0, 0, 0, 0, 1] * 2
    assert json.loads(exotel.opening()[1])["start"]["media_format"]["sample_rate"] == "8000"
    assert json.loads(exotel.closing()[0])["stop"]["reason"] == "callended"


def test_vonage_echoes_the_complete_notify_payload():
    vonage = create_dialect("vonage")
    connected = {"event": "websocket:connected", "content-type": "audio/l16;rate=16000", "tenant": "acme"}
    assert json.loads(*vonage.opening()) == connected
    (mark,) = vonage.read('{"action":"notify","payload":{"turn":[1]}}')
    assert list(map(json.loads, vonage.cleared([mark.name], 0))) == [
        {"event": "websocket:cleared"},
        {"event": "websocket:notify", "payload": {"turn": [1]}},
    ]


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("telnyx", 160, 80), ("exotel", 3200, 640), ("vonage", 640, 1280)]
)
def test_only_consecutive_invalid_chunk_sizes_cause_one_warning(name, good, bad):
    def collect_faults(sizes):
        carrier_dialect = create_dialect(name)
        ids = {carrier_dialect.id_field: carrier_dialect.stream_id} if carrier_dialect.stream_id else None
        messages = (build_media_message(bytes(size), **ids) if ids else bytes(size) for size in sizes)
        return [
            event
            for message in messages
            for event in carrier_dialect.read(message)
            if isinstance(event, Fault)
        ]

    assert collect_faults([good, bad] * 10) == []
    (fault,) = collect_faults([bad] * 200)
    assert not (fault.fatal or fault.unusable or fault.is_setup)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("telnyx", {"codec": "pcma", "sample_rate": 16000}, "l16 at 16000 Hz"),
        ("telnyx", {"options": {"reply_codec": "opus"}}, "reply_codec"),
        ("plivo", {"codec": "pcmu", "sample_rate": 16000}, "l16 at 16000 Hz"),
        ("plivo", {"parameters": {"a": "1;2"}}, "'a'"),
        ("exotel", {"url": "ws://127.0.0.1/?sample-rate=16000"}, "sample_rate"),
    ],
)
def test_conflicting_settings_are_rejected(name, settings, expected):
    transport = find_audio_transport(name)
    assert transport.check(Dial("ws://127.0.0.1/")) is None
    assert expected in transport.check(Dial(**{"url": "ws://127.0.0.1/", **settings}))


def test_pipecat_frames_and_rtvi_messages_match_its_protocol():
    carrier_dialect, agent = create_dialect("pipecat"), ProtobufFrameSerializer()
    assert deserialize_messages(agent, carrier_dialect.opening())[0].message["type"] == "client-ready"
    assert carrier_dialect.audio(b"\1\0") == (bytes.fromhex("12 09 1a 02 01 00 20 80 7d 28 01"),)
    assert not carrier_dialect.read(
        serialize_frame(agent, OutputTransportMessageUrgentFrame({"label": "rtvi-ai", "type": "bot-ready"}))
    )
    error_response = {
        "label": "rtvi-ai",
        "type": "error-response",
        "data": {"error": "Unsupported type dtmf"},
    }
    assert (
        "dtmf"
        in carrier_dialect.read(serialize_frame(agent, OutputTransportMessageUrgentFrame(error_response)))[
            0
        ].message
    )


def test_pipecat_audio_is_decoded_by_its_frames_format():
    def round_trip_frame(*frame):
        return create_dialect("pipecat").read(
            serialize_frame(ProtobufFrameSerializer(), OutputAudioRawFrame(*frame))
        )[0]

    assert round_trip_frame(pcm_to_wav(TONE, 24000, 1), 24000, 1) == Audio(TONE, 24000)
    assert round_trip_frame(np.frombuffer(TONE, "<i2").repeat(2).tobytes(), 48000, 2) == Audio(TONE, 48000)
    assert round_trip_frame(TONE, 1, 1).unusable


def encode_fields(fields):
    """Encode arbitrary protobuf fields by number, including ones that pipecat's schema does not allow."""
    return b"".join(
        _VarintBytes(number << 3) + _VarintBytes(value)
        if isinstance(value, int)
        else _VarintBytes(number << 3 | 2) + _VarintBytes(len(value)) + value
        for number, value in fields.items()
    )


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({2: {3: 1, 4: 8000, 5: 1}}, "wrong type"),
        ({2: {3: TONE, 4: 8000, 5: b"1"}}, "wrong type"),
        ({2: {3: TONE, 4: 8000, 5: 0}}, "0 channels"),
        ({2: {3: TONE, 4: 2**32 + 8000}}, "cannot be played"),
        ({1: {}, 5: {}}, "expected one of pipecat's"),
        ({6: {}}, "expected one of pipecat's"),
    ],
)
def test_an_invalid_pipecat_frame_is_an_unusable_fault(members, expected):
    message = encode_fields({number: encode_fields(fields) for number, fields in members.items()})
    (fault,) = create_dialect("pipecat").read(message)
    assert fault.unusable and expected in fault.message


def test_a_pipecat_frame_without_a_channel_count_is_mono():
    assert create_dialect("pipecat").read(encode_fields({2: encode_fields({3: TONE, 4: 8000})})) == (
        Audio(TONE, 8000),
    )


leaves = st.none() | st.integers() | st.text() | st.sampled_from(["AAA=", "audio/x-l16", 8000, [], {}])
bodies = leaves | st.dictionaries(st.sampled_from(["payload", "name", "contentType", "sampleRate"]), leaves)
kinds = st.sampled_from(["media", "mark", "clear", "playAudio", "checkpoint", "clearAudio", "notify"])
json_messages = st.fixed_dictionaries(
    {"event": kinds, "action": kinds, "media": bodies},
    optional=dict.fromkeys(["mark", "name", "payload"], bodies),
)
fields = st.dictionaries(st.integers(1, 6), st.integers(0, 2**64) | st.sampled_from([2, 8000]) | st.binary())
frames = st.builds(
    lambda member, inner: encode_fields({member: encode_fields(inner)}), st.integers(0, 7), fields
)


@pytest.mark.parametrize("name", TRANSPORT_NAMES)
@given(st.lists(json_messages.map(json.dumps) | frames | st.text() | st.binary(), max_size=6))
def test_no_message_raises(name, messages):
    carrier_dialect = create_dialect(name)
    for event in (event for message in messages for event in carrier_dialect.read(message)):
        assert isinstance(event, Audio | Mark | Clear | Fault)
        if isinstance(event, Audio):
            assert len(event.pcm) % 2 == 0
        if isinstance(event, Mark):
            assert all(map(json.loads, carrier_dialect.played(event.name)))
