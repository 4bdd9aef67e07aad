import hashlib
import re

import pytest

from rig.wire.addresses import AddressScope
from rig.wire.events import Fault
from rig.wire.sip.session import Opened
from tests.support.sip_endpoint import (
    AGENT,
    AGENT_MEDIA,
    build_sdp,
    create_answered_endpoint,
    create_dialling_endpoint,
)

ACCOUNT = {"username": "ann", "password": "open sesame"}


def test_invite_is_retransmitted_at_doubling_intervals_until_a_response():
    endpoint = create_dialling_endpoint()
    endpoint.clock.advance(4000)
    endpoint.receive_response(100)
    endpoint.clock.advance(20_000)
    assert [item.at_ms for item in endpoint.sent] == [0, 500, 1500, 3500]
    assert len({item.data for item in endpoint.sent}) == 1 and endpoint.events == []


@pytest.mark.parametrize(("transport", "invites"), [("UDP", 5), ("TCP", 1)])
def test_an_agent_that_never_responds_fails(transport, invites):
    endpoint = create_dialling_endpoint(transport=transport)
    endpoint.clock.advance(10_000)
    [failure] = endpoint.events
    assert failure.is_agents_fault and "did not respond" in str(failure)
    assert len(endpoint.sent) == invites


def test_answer_is_timed_once_and_each_retransmission_is_acknowledged():
    endpoint = create_dialling_endpoint()
    endpoint.clock.advance(120)
    endpoint.receive_response(180)
    endpoint.clock.advance(2000)
    endpoint.receive_data(endpoint.receive_response(200, sdp=build_sdp()))
    assert endpoint.session.ringing == {"ring_ms": 120, "answer_ms": 2120}
    assert [type(item) for item in endpoint.events] == [Opened]
    first, second = endpoint.get_sent("ACK")
    assert first.data == second.data and (first.cseq, first.to_tag) == (1, "agent")


@pytest.mark.parametrize(
    ("status", "name", "is_agents_fault"),
    [
        (486, "busy", True),
        (404, "not found", True),
        (480, "no answer", True),
        (603, "declined", True),
        (503, "the call was answered with 503", True),
        (403, "forbidden", False),
        (407, "forbidden", False),
        (488, "no common codec", False),
        (302, "redirected", False),
    ],
)
def test_error_response_is_classified_once_and_always_acknowledged(status, name, is_agents_fault):
    endpoint = create_dialling_endpoint()
    endpoint.receive_data(endpoint.receive_response(status))
    [failure] = endpoint.events
    assert str(failure).startswith(name) and failure.is_agents_fault == is_agents_fault
    assert [(item.method, item.via.branch) for item in endpoint.sent[1:]] == [
        ("ACK", endpoint.sent[0].via.branch)
    ] * 2


@pytest.mark.parametrize(
    ("answer", "expected", "is_agents_fault"),
    [
        (build_sdp("9"), "no common codec", False),
        (build_sdp(profile="RTP/SAVP"), "only plain RTP", False),
        (build_sdp("0", "a=sendonly"), "one-way audio", True),
        (build_sdp(port=70_000), "malformed", True),
        (build_sdp(port="many"), "malformed", True),
        ("", "no SDP", True),
        (build_sdp(host="169.254.169.254"), "media is at", False),
        (build_sdp(host="93.184.216.34"), "media is at", False),
        (build_sdp(host="media.example.com"), "media is at", False),
    ],
)
def test_unusable_sdp_answer_ends_the_call_with_bye(answer, expected, is_agents_fault):
    endpoint = create_dialling_endpoint()
    endpoint.receive_response(200, sdp=answer)
    [failure] = endpoint.events
    assert expected in str(failure) and failure.is_agents_fault == is_agents_fault
    assert [item.method for item in endpoint.sent] == [
        "INVITE",
        "ACK",
        "BYE",
    ] and endpoint.media.remote is None


def test_answer_that_crosses_the_ring_timeout_cancel_gets_bye():
    endpoint = create_dialling_endpoint(ring_timeout_ms=5000)
    endpoint.receive_response(180)
    endpoint.clock.advance(5000)
    endpoint.receive_response(200, sdp=build_sdp())
    [failure] = endpoint.events
    assert str(failure).startswith("no answer") and failure.is_agents_fault
    assert [item.method for item in endpoint.sent] == ["INVITE", "CANCEL", "ACK", "BYE"]
    assert endpoint.get_last_sent("CANCEL").via.branch == endpoint.sent[0].via.branch


def test_a_cancel_waits_for_the_first_response():
    endpoint = create_dialling_endpoint()
    endpoint.session.hang_up()
    assert endpoint.get_sent("CANCEL") == []
    endpoint.receive_data(endpoint.receive_response(180))
    assert len(endpoint.get_sent("CANCEL")) == 1


def test_second_forked_answer_gets_bye():
    endpoint = create_answered_endpoint()
    endpoint.receive_response(200, sdp=build_sdp(port=4002), tag="other")
    assert [item.to_tag for item in endpoint.get_sent("BYE")] == ["other"]
    assert endpoint.events == [] and endpoint.media.remote == AGENT_MEDIA


def receive_challenge(endpoint, status, algorithm, extra="", to="INVITE"):
    name = "WWW-Authenticate" if status == 401 else "Proxy-Authenticate"
    offers = [
        f'Digest realm="r{status}", nonce="n", qop="auth,auth-int", algorithm={item}{extra}'
        for item in ("X", algorithm)
    ]
    endpoint.receive_response(status, *((name, item) for item in offers), to=to)


def check_digest(request, header, realm, hashing):
    def compute_hash(text):
        return hashing(text.encode()).hexdigest()

    fields = dict(re.findall(r'(\w+)="?([^",]*)', request.get_header(header)))
    account_hash, request_hash = (
        compute_hash(f"ann:{realm}:open sesame"),
        compute_hash(f"{request.method}:{request.uri}"),
    )
    assert fields["response"] == compute_hash(
        f"{account_hash}:n:{fields['nc']}:{fields['cnonce']}:auth:{request_hash}"
    )
    return int(fields["nc"], 16)


def test_proxy_and_agent_challenges_each_get_a_digest():
    endpoint = create_dialling_endpoint(**ACCOUNT)
    receive_challenge(endpoint, 407, "MD5")
    receive_challenge(endpoint, 401, "SHA-256")
    _, second, third = endpoint.get_sent("INVITE")
    counts = [check_digest(item, "proxy-authorization", "r407", hashlib.md5) for item in (second, third)]
    check_digest(third, "authorization", "r401", hashlib.sha256)
    assert counts == [1, 2] and third.cseq == 3 and "<sip:ann@" in third.get_header("from")
    endpoint.receive_response(200, sdp=build_sdp())
    endpoint.session.hang_up()
    check_digest(endpoint.get_last_sent("BYE"), "authorization", "r401", hashlib.sha256)
    assert endpoint.get_last_sent("BYE").cseq == 4
    assert "sesame" not in repr(endpoint.dial) + "".join(item.data.decode() for item in endpoint.sent)


@pytest.mark.parametrize(("extra", "invites"), [("", 2), (", stale=true", 5)])
def test_authentication_retries_are_limited(extra, invites):
    endpoint = create_dialling_endpoint(**ACCOUNT)
    while not endpoint.events:
        receive_challenge(endpoint, 401, "MD5", extra)
    assert len(endpoint.get_sent("INVITE")) == invites and not endpoint.events[0].is_agents_fault


def test_contact_uses_the_observed_address_behind_nat():
    endpoint = create_dialling_endpoint(**ACCOUNT)
    assert "rport" in endpoint.sent[0].via.params
    endpoint.sent[0].source = "203.0.113.7", 61_000
    receive_challenge(endpoint, 401, "MD5")
    assert endpoint.get_last_sent("INVITE").get_header("contact") == "<sip:rig@203.0.113.7:61000>"


def test_context_is_sent_as_escaped_headers():
    context = {"orderId": "Zoë, 50%", "X-note": "a\r\nVia: evil\r\n\r\nb", "two words:\n": "x"}
    [invite] = create_dialling_endpoint(
        parameters=context, headers={"User-Agent": "mine"}, url="sip:127.0.0.1"
    ).sent
    assert "X-orderId: Zoë, 50%\r\n".encode() in invite.data
    assert (
        invite.get_header("x-note") == "a%0D%0AVia: evil%0D%0A%0D%0Ab"
        and len(invite.get_header_values("via")) == 1
    )
    assert invite.get_header("X-two%20words%3A%0A") == "x" and invite.get_header_values("user-agent") == [
        "mine"
    ]
    assert invite.uri == "sip:+12025550199@127.0.0.1" and invite.sdp.startswith("v=0")


def test_later_requests_follow_the_route_set_backwards():
    routes = ["<sip:127.0.0.1:5064;lr>", "<sip:127.0.0.1:5062;lr=on;ftag=a>"]
    endpoint = create_answered_endpoint(("Record-Route", ", ".join(routes)), proxy="sip:127.0.0.1")
    endpoint.session.hang_up()
    assert endpoint.sent[0].get_header_values("route") == ["<sip:127.0.0.1;lr>"]
    for request in endpoint.sent[1:]:
        assert (request.get_header_values("route"), request.to) == (routes[::-1], ("127.0.0.1", 5062))


@pytest.mark.parametrize("host", ["169.254.169.254", "93.184.216.34", "10.9.8.7", "elsewhere.example.com"])
def test_contact_outside_the_address_scope_is_not_used(host):
    endpoint = create_answered_endpoint(("Contact", f"<sip:agent@{host}>"))
    endpoint.session.hang_up()
    assert endpoint.get_last_sent("BYE").uri == f"sip:agent@{host}" and {
        item.to for item in endpoint.sent
    } == {AGENT}


def test_public_agent_cannot_direct_media_to_loopback():
    endpoint = create_dialling_endpoint(
        reach=AddressScope.PUBLIC, ends=(("10.0.0.5", 5070), ("93.184.216.34", 5060))
    )
    endpoint.receive_response(200, sdp=build_sdp())
    assert "media is at" in str(endpoint.events[0]) and endpoint.media.remote is None


def test_an_update_before_the_answer_does_not_end_the_call():
    endpoint = create_dialling_endpoint()
    endpoint.receive_response(180)
    endpoint.receive_request("UPDATE")
    assert endpoint.sent[-1].status == 200 and endpoint.events == []


def receive_early_media(**settings):
    endpoint = create_dialling_endpoint(**settings)
    endpoint.receive_response(183, sdp=build_sdp())
    endpoint.clock.advance(40)
    endpoint.media.receive_packet(b"\x80\0" + bytes(170), AGENT_MEDIA, endpoint.clock.ms)
    endpoint.clock.advance(1000)
    return endpoint


def test_early_media_is_timed_and_discarded():
    endpoint = receive_early_media()
    assert endpoint.events == []
    endpoint.receive_response(200)
    endpoint.start_media()
    assert endpoint.session.ringing == {"ring_ms": 0, "early_media_ms": 40, "answer_ms": 1040}
    assert endpoint.media_events == [] and any("before the answer" in note for note in endpoint.media.notes)


def test_error_response_after_early_media_is_a_fatal_fault():
    endpoint = receive_early_media(early_media=True)
    endpoint.receive_response(486)
    opened, fault = endpoint.events
    assert isinstance(opened, Opened) and isinstance(fault, Fault) and fault.fatal and "busy" in fault.message
