import asyncio
from urllib.parse import parse_qsl

import pytest
from twilio.request_validator import RequestValidator
from twilio.twiml.voice_response import VoiceResponse

from rig.wire.transport import Dial, DialFailed, SetupError
from rig.wire.twilio import Twilio
from tests.support.servers import serve_http


def build_twiml(url, **parameters):
    response = VoiceResponse()
    stream = response.connect().stream(url=url)
    for name, value in parameters.items():
        stream.parameter(name=name, value=value)
    return str(response)


def resolve_route(respond, **settings):
    with serve_http(respond) as port:
        dial = Dial(f"http://127.0.0.1:{port}/voice", "CA1", "+12025550100", "+12025550199", **settings)
        return asyncio.run(Twilio().route(dial)), port


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_the_webhook_is_signed_and_its_stream_is_followed(method):
    received_forms = []

    def handle_request(request):
        url, form = f"http://{request.headers['Host']}{request.path}", dict(parse_qsl(request.body))
        received_forms.append(form or dict(parse_qsl(request.path.partition("?")[2])))
        if not RequestValidator("token").validate(url, form, request.headers["X-Twilio-Signature"]):
            return 403, ""
        return 200, build_twiml(f"ws://{request.headers['Host']}/ws", tenant="acme")

    resolved, port = resolve_route(
        handle_request, auth_token="token", webhook_method=method, parameters={"store": "7"}
    )
    assert (resolved.dial.url, resolved.dial.parameters) == (
        f"ws://127.0.0.1:{port}/ws",
        {"tenant": "acme", "store": "7"},
    )
    assert {"CallSid": "CA1", "From": "+12025550100", "To": "+12025550199"}.items() <= received_forms[
        0
    ].items()
    assert resolved.faults == []
    with pytest.raises(SetupError, match="auth_token"):
        resolve_route(handle_request, auth_token="wrong", webhook_method=method)


OTHER_ORIGIN = "ws://127.0.0.1:1"


@pytest.mark.parametrize(
    "answer",
    [
        (200, build_twiml(f"{OTHER_ORIGIN}/ws")),
        (200, "<Response><Redirect>http://127.0.0.1:1/next</Redirect></Response>"),
        (307, "", {"Location": "http://127.0.0.1:1/next"}),
    ],
)
def test_other_origin_is_rejected_by_default(answer):
    with pytest.raises(
        SetupError, match=r"127.0.0.1:1, which the rig did not dial.*keep_origin.*allow_origins"
    ):
        resolve_route(lambda _: answer)


def test_allowed_origin_receives_no_configured_headers():
    resolved, _ = resolve_route(
        lambda _: (200, build_twiml(f"{OTHER_ORIGIN}/ws")),
        allow_origins=[OTHER_ORIGIN],
        headers={"X-Key": "k"},
    )
    assert (resolved.dial.url, resolved.dial.headers) == (f"{OTHER_ORIGIN}/ws", {})


def test_keep_origin_rewrites_the_stream_url():
    resolved, port = resolve_route(lambda _: (200, build_twiml("wss://None/ws")), keep_origin=True)
    assert resolved.dial.url == f"ws://127.0.0.1:{port}/ws"
    assert "keep_origin" in resolved.notes[0]


def test_a_redirect_and_a_relative_stream_stay_at_the_origin():
    first = "<Response><Say>Hello</Say><Redirect>/next</Redirect></Response>"
    resolved, port = resolve_route(
        lambda request: (200, build_twiml("/ws?a=1") if request.path == "/next" else first)
    )
    assert resolved.dial.url == f"ws://127.0.0.1:{port}/ws?a=1"
    assert "<Say>" in resolved.notes[0]
    assert "query string" in resolved.faults[0].message


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((500, ""), "HTTP 500"),
        ((200, "{}"), "not TwiML"),
        ((200, '<!DOCTYPE r [<!ENTITY a "b">]><Response>&a;</Response>'), "not TwiML"),
        ((200, "<Response><Start><Stream url='/ws'/></Start></Response>"), "no <Connect><Stream>"),
        ((200, "<Response><Reject/></Response>"), "turned the call away"),
        ((200, "<Response><Redirect>/voice</Redirect></Response>"), "redirected 10 times"),
        ((200, " " * 2_000_000), "more than 1 MB"),
    ],
    ids=range(7),
)
def test_a_broken_webhook_is_the_agents_failure(answer, expected):
    with pytest.raises(DialFailed, match=expected) as failure:
        resolve_route(lambda _: answer)
    assert failure.value.is_agents_fault
