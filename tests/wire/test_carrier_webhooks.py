import asyncio
import hashlib
import hmac
import json
import pickle
from base64 import urlsafe_b64decode
from contextlib import suppress
from itertools import permutations
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.wire import plivo
from rig.wire.events import Fault, HangUp, Transfer
from rig.wire.http import HttpResponse
from rig.wire.registry import find_audio_transport
from rig.wire.transport import Dial, DialFailed, Route, SetupError
from rig.wire.twilio import parse_transfer_target
from tests.support.servers import serve_http, serve_websocket

PARAMETER = '<Parameter name="tenant" value="acme"/>'
TRANSFER_VERB = "<Dial><Number>+15550123</Number></Dial>"
TELNYX_24K = 'bidirectionalCodec="L16" bidirectionalSamplingRate="24000"'
RESPONSES = {
    "twilio": (
        f'<Response><Connect><Stream url="URL">{PARAMETER}</Stream></Connect>{TRANSFER_VERB}</Response>'
    ),
    "telnyx": (
        f'<Response><Connect><Stream url="URL" bidirectionalMode="rtp">{PARAMETER}</Stream></Connect>'
        f"{TRANSFER_VERB}</Response>"
    ),
    "plivo": (
        '<Response><Stream bidirectional="true" keepCallAlive="true" contentType="audio/x-mulaw;rate=8000" '
        f'extraHeaders="tenant=acme">URL</Stream>{TRANSFER_VERB}</Response>'
    ),
    "exotel": '{"url": "URL?tenant=acme"}',
    "vonage": (
        '[{"action": "connect", "endpoint": [{"type": "websocket", "uri": "URL", '
        '"content-type": "audio/l16;rate=16000", "headers": {"tenant": "acme"}}]}, '
        '{"action": "connect", "endpoint": [{"type": "phone", "number": "+15550123"}]}]'
    ),
}


def resolve_route_at_port(name, port, **settings):
    dial = Dial(f"http://127.0.0.1:{port}/answer", "c1", "+15550100", "+15550199", **settings)
    return asyncio.run(find_audio_transport(name).route(dial))


def resolve_mocked_route(name, response_body, stream="ws://127.0.0.1:2/ws", **settings):
    with patch(
        "rig.wire.webhook.send_request",
        return_value=HttpResponse(response_body.replace("URL", stream).encode(), None),
    ):
        return resolve_route_at_port(name, 2, **settings)


def resolve_route_over_http(name, **settings):
    """Return the route and the HTTP request that the webhook received."""
    requests = []

    def handle_request(request):
        requests.append(request)
        return 200, RESPONSES[name].replace("URL", f"ws://{request.headers['Host']}/ws")

    with serve_http(handle_request) as port:
        return resolve_route_at_port(name, port, **settings), requests[0]


@pytest.mark.parametrize(
    ("name", "method"), [("telnyx", "POST"), ("plivo", "POST"), ("exotel", "GET"), ("vonage", "GET")]
)
def test_webhook_receives_call_fields_and_returns_parameters(name, method):
    resolved, request = resolve_route_over_http(name, webhook_method=method, parameters={"store": "7"})
    assert (resolved.dial.parameters, resolved.faults) == ({"tenant": "acme", "store": "7"}, [])
    assert resolved.dial.url.partition("?")[0].endswith("/ws")
    assert all(part in request.path + request.body for part in ("c1", "15550100", "15550199"))


@pytest.mark.parametrize("name", RESPONSES)
def test_other_origin_is_rejected_by_default(name):
    with pytest.raises(SetupError, match="keep_origin"):
        resolve_mocked_route(name, RESPONSES[name], "ws://127.0.0.1:1/ws")


# TeXML is valid TwiML, so that mismatch is detected only from the agent's first message.
@pytest.mark.parametrize(
    ("configured", "actual"), sorted(set(permutations(RESPONSES, 2)) - {("twilio", "telnyx")})
)
def test_other_carriers_response_suggests_its_transport(configured, actual):
    with pytest.raises(SetupError, match=f"`transport: {actual}`"):
        resolve_mocked_route(configured, RESPONSES[actual])


@pytest.mark.parametrize(
    ("name", "old", "new", "codec", "rate"),
    [
        ("telnyx", '"rtp"', '"rtp" codec="PCMA"', "pcma", 8000),
        ("telnyx", '"rtp"', f'"rtp" codec="L16" {TELNYX_24K}', "l16", 24000),
        ("plivo", "x-mulaw;rate=8000", "x-l16;rate=16000", "l16", 16000),
        ("exotel", "?", "?sample-rate=24000&", "l16", 24000),
        ("vonage", "16000", "8000", "l16", 8000),
    ],
)
def test_format_mismatch_error_names_the_settings(name, old, new, codec, rate):
    response_body = RESPONSES[name].replace(old, new)
    with pytest.raises(SetupError, match=f"`codec: {codec}` and `sample_rate: {rate}`"):
        resolve_mocked_route(name, response_body)
    assert resolve_mocked_route(name, response_body, codec=codec, sample_rate=rate).faults == []


@pytest.mark.parametrize(
    ("new", "expected"), [('"mp3"', "'mp3' mode"), ('"rtp" bidirectionalCodec="OPUS"', "opus")]
)
def test_unsupported_stream_format_is_a_setup_error(new, expected):
    with pytest.raises(SetupError, match=expected):
        resolve_mocked_route("telnyx", RESPONSES["telnyx"].replace('"rtp"', new))


def test_exotel_puts_the_rate_in_a_socket_url():
    dial = Dial("ws://127.0.0.1/ws?a=1", sample_rate=16000)
    assert asyncio.run(find_audio_transport("exotel").route(dial)).dial.url.endswith("?a=1&sample-rate=16000")


@pytest.mark.parametrize(
    ("name", "code", "ending"),
    [
        *((name, 1000, Transfer) for name in ("twilio", "telnyx", "plivo", "vonage")),
        ("exotel", 1000, HangUp),
        ("twilio", 1011, Fault),
    ],
)
def test_normal_close_runs_the_transfer_after_the_stream(name, code, ending):
    async def receive_close_event(dial):
        events = asyncio.Queue()
        connection = await find_audio_transport(name).connect(dial)
        connection.start(lambda event, _: events.put_nowait(event))
        try:
            return [await asyncio.wait_for(events.get(), 30) for _ in range(2)][1]
        finally:
            await connection.close()

    with serve_websocket(lambda agent: (agent.send("a stray message"), agent.close(code))) as port:
        origin = f"ws://127.0.0.1:{port}"
        resolved = resolve_mocked_route(name, RESPONSES[name], f"{origin}/ws", allow_origins=[origin])
        event = asyncio.run(receive_close_event(pickle.loads(pickle.dumps(resolved.dial))))
    assert (type(event), getattr(event, "target", "+15550123")) == (ending, "+15550123")


@pytest.mark.parametrize(
    ("verbs", "target"),
    [
        ("<Say>One moment.</Say><Dial> +15550123 </Dial>", "+15550123"),
        ("<Dial>\n<Sip>sip:desk@pbx.example</Sip></Dial>", "sip:desk@pbx.example"),
        ("<Enqueue>support</Enqueue>", "support"),
        ("<Hangup/><Dial>+15550123</Dial>", None),
        ("<Say>Goodbye.</Say>", None),
        ("<Dial", None),
    ],
)
def test_the_target_of_a_transfer_is_read_from_twiml(verbs, target):
    assert parse_transfer_target(f"<Response>{verbs}</Response>".encode()) == target


@pytest.mark.parametrize(
    ("query", "is_post", "signature"),
    [
        ("/v", False, "F9Etb+uM02w1vtUlX8vW9rYavY/8ZYyY+HSrBZdhIn4="),
        ("/v", True, "G9YEyFBVCATxno2IQTvpYjci2kViWfi+DKWCBGa6vHc="),
        (":8443/v?z=1&a=%2B2&a=1", False, "ZUNPB7U1f3VBfckhZ7VeW2hcC3Jwwq+igrVJLdS4O1o="),
        (":8443/v?z=1&a=%2B2&a=1", True, "TTDkXbxna0y1bC8WmxI5zpcwOYsuqz0yrcWRun/KJkE="),
    ],
)
def test_plivo_signatures_are_those_that_its_sdk_accepted(monkeypatch, query, is_post, signature):
    monkeypatch.setattr(plivo, "randbelow", lambda _: 7)
    posted = {"To": "+2", "CallUUID": "c"} if is_post else {}
    assert (
        plivo.build_signature_headers("token", f"https://a.example{query}", posted)["X-Plivo-Signature-V3"]
        == signature
    )


def test_vonage_signs_a_token_over_the_body():
    _, request = resolve_route_over_http("vonage", auth_token="secret", webhook_method="POST")
    signed, _, signature = request.headers["Authorization"].removeprefix("Bearer ").rpartition(".")
    assert urlsafe_b64decode(signature + "==") == hmac.digest(b"secret", signed.encode(), "sha256")
    claims = json.loads(urlsafe_b64decode(signed.partition(".")[2] + "=="))
    assert claims["payload_hash"] == hashlib.sha256(request.body.encode()).hexdigest()


@pytest.mark.parametrize("name", RESPONSES)
@given(st.integers(0, 250), st.integers(0, 20), st.text(max_size=8) | st.sampled_from(["null", "[]", "1"]))
def test_corrupt_response_raises_only_dial_failed(name, offset, length, replacement):
    response_body = RESPONSES[name][:offset] + replacement + RESPONSES[name][offset + length :]
    with suppress(DialFailed):
        find_audio_transport(name).webhook.parse_response(response_body.encode(), Route(Dial("")))
