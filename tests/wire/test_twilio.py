import json
from base64 import b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from twilio.request_validator import RequestValidator

from rig.audio.codecs import MULAW, Pcm16
from rig.wire.events import Audio, Clear, Fault, Mark
from rig.wire.pcm import PcmDialect
from rig.wire.transport import Dial
from rig.wire.twilio import ACCOUNT_SID, TwilioDialect, build_signature_header


def create_dialect():
    return TwilioDialect(Dial("ws://127.0.0.1/ws", "CA1", parameters={"tenant": "acme"}), MULAW)


def read_message(**message):
    twilio = create_dialect()
    return list(twilio.read(json.dumps({"streamSid": twilio.stream_id, **message})))


def test_messages_match_twilios_schema_and_share_one_sequence():
    twilio = create_dialect()
    sid = twilio.stream_id
    sent = [*twilio.opening(), *twilio.audio(b"\xff\xff"), *twilio.key("7"), *twilio.audio(b"\xff\xff")]
    connected, *events = map(json.loads, [*sent, *twilio.played("reply-1"), *twilio.closing()])
    assert connected == {"event": "connected", "protocol": "Call", "version": "1.0.0"}
    assert [(event["sequenceNumber"], event["streamSid"]) for event in events] == [(n, sid) for n in "123456"]
    assert [event[event["event"]] for event in events] == [
        {
            "accountSid": ACCOUNT_SID,
            "streamSid": sid,
            "callSid": "CA1",
            "tracks": ["inbound"],
            "mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1},
            "customParameters": {"tenant": "acme"},
        },
        {"track": "inbound", "chunk": "1", "timestamp": "0", "payload": "//8="},
        {"track": "inbound_track", "digit": "7"},
        {"track": "inbound", "chunk": "2", "timestamp": "20", "payload": "//8="},
        {"name": "reply-1"},
        {"accountSid": ACCOUNT_SID, "callSid": "CA1"},
    ]


def test_valid_messages_cause_no_fault():
    assert read_message(event="media", media={"payload": "//8="}) == [Audio(bytes(4), 8000)]
    assert read_message(event="mark", mark={"name": "a"}) == [Mark("a")]
    assert read_message(event="clear") == [Clear()]


@pytest.mark.parametrize(
    "message",
    [
        {"event": "caption"},
        {"event": "media", "media": {}},
        {"event": "media", "media": {"payload": "not base64!"}},
        {"event": "media", "media": {"payload": "//8="}, "streamSid": "MZ-another-call"},
        {"event": "mark", "mark": {"name": 7}},
    ],
)
def test_a_message_that_twilio_could_not_use_is_a_warning(message):
    (fault,) = read_message(**message)
    assert (fault.kind, fault.unusable, fault.fatal) == ("protocol_error", True, False)


def test_an_extra_field_or_a_wav_header_is_played_and_reported():
    audio, fault = read_message(event="media", media={"payload": "//8=", "track": "outbound"})
    assert (type(audio), "'track'" in fault.message) == (Audio, True)
    audio, fault = read_message(event="media", media={"payload": b64encode(b"RIFF\0\0\0\0WAVEfmt ").decode()})
    assert (len(audio.pcm), fault.kind) == (32, "audio_header")


names = st.sampled_from(["event", "media", "mark", "clear", "payload", "name", "streamSid"])
any_json = st.recursive(
    st.none() | st.integers() | names | st.text(), lambda inner: st.dictionaries(names, inner)
)


@given(any_json.map(json.dumps) | st.text() | st.binary())
def test_any_message_without_the_stream_id_is_one_fault(message):
    assert [type(event) for event in create_dialect().read(message)] == [Fault]


@given(st.lists(st.binary()))
def test_pcm_may_be_split_anywhere(chunks):
    pcm, data = PcmDialect(Dial(""), Pcm16(16000)), b"".join(chunks)
    assert b"".join(pcm.read(chunk)[0].pcm for chunk in chunks) == data[: len(data) // 2 * 2]


@given(
    st.sampled_from(
        ["https://a.example/v", "https://a.example:8443/v?x=1", "http://a.example:81/", "wss://a.example/ws"]
    ),
    st.dictionaries(st.text(min_size=1), st.text()),
)
def test_twilios_own_validator_accepts_the_signature(url, form):
    signature = build_signature_header("token", url, form)["X-Twilio-Signature"]
    assert RequestValidator("token").validate(url, form, signature)
    assert not RequestValidator("another").validate(url, form, signature)


@given(
    st.lists(
        st.binary(max_size=9) | st.just(b"RIFF\0\0\0\0WAVE") | st.sampled_from(["", "!", '","x":"']),
        max_size=6,
    )
)
def test_envelope_fast_path_matches_full_parsing(payloads):
    def build_media_message(payload):
        text = payload if isinstance(payload, str) else b64encode(payload).decode()
        return f'{{"event": "media", "media": {{"payload": "{text}"}}, "streamSid": "{twilio.stream_id}"}}'

    def summarize_events(events):
        return b"".join(event.pcm for event in events if isinstance(event, Audio)), [
            type(e) for e in events
        ].count(Fault)

    twilio = create_dialect()
    twilio.read_all([build_media_message(b"first")])
    assert twilio._envelope
    messages = list(map(build_media_message, payloads))
    assert summarize_events(twilio.read_all(messages)) == summarize_events(
        [event for message in messages for event in twilio.read(message)]
    )
