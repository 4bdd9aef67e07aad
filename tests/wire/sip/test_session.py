import struct
import subprocess
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.wire.events import HangUp, Transfer
from rig.wire.sip.inbound import InboundSession
from rig.wire.sip.message import Message, StreamFramer
from rig.wire.sip.session import Opened
from tests.support.programs import require_program
from tests.support.sip_endpoint import (
    AGENT,
    RIG,
    FakeClock,
    SipEndpoint,
    build_sdp,
    create_answered_endpoint,
    create_dialling_endpoint,
)

FRAME = bytes(range(160))


def test_duplicate_bye_is_answered_twice_and_reported_once():
    endpoint = create_answered_endpoint()
    endpoint.receive_data(endpoint.receive_request("BYE"))
    endpoint.session.hang_up()
    assert (
        endpoint.events == [HangUp()] and len(endpoint.get_sent(200)) == 2 and endpoint.get_sent("BYE") == []
    )


def test_bye_is_retransmitted_until_answered():
    endpoint = create_answered_endpoint()
    endpoint.session.hang_up()
    endpoint.clock.advance(12_000)
    endpoint.receive_response(200, to="BYE")
    endpoint.clock.advance(60_000)
    assert [item.at_ms for item in endpoint.get_sent("BYE")] == [0, 500, 1500, 3500, 7500, 11_500]
    assert not endpoint.session.leg.transactions.is_waiting


@pytest.mark.parametrize(
    ("method", "settings", "status"),
    [("OPTIONS", {}, 200), ("INFO", {}, 200), ("PUBLISH", {}, 405), ("BYE", {"to_tag": "other"}, 481)],
)
def test_other_requests_are_answered_and_change_nothing(method, settings, status):
    endpoint = create_answered_endpoint()
    endpoint.receive_request(method, **settings)
    assert endpoint.sent[-1].status == status and endpoint.events == []


@pytest.mark.parametrize("method", ["INVITE", "UPDATE"])
@pytest.mark.parametrize("hold", [build_sdp("0", "a=sendonly"), build_sdp("0", host="0.0.0.0")])
def test_hold_pauses_rtp_and_resume_uses_the_new_address(method, hold):
    endpoint = create_answered_endpoint()
    endpoint.send_frames(FRAME)
    endpoint.receive_request(method, sdp=hold)
    assert "a=recvonly" in endpoint.get_last_sent(200).sdp
    endpoint.send_frames(FRAME, FRAME)
    endpoint.receive_request(method, sdp=build_sdp("0", port=4008))
    endpoint.send_frames(FRAME)
    before, after = (struct.unpack("!xBHI", packet[:8]) for packet, _ in endpoint.packets)
    assert (after[0], after[1] - before[1], (after[2] - before[2]) % 2**32) == (0x80, 1, 480)
    assert endpoint.packets[-1][1][1] == 4008 and sum("hold" in note for note in endpoint.media.notes) == 2


def test_reinvite_without_sdp_takes_the_answer_from_the_ack():
    endpoint = create_answered_endpoint()
    endpoint.receive_request("INVITE")
    endpoint.clock.advance(600)
    endpoint.receive_request("ACK", cseq=1, sdp=build_sdp(port=4010))
    endpoint.clock.advance(60_000)
    assert len(endpoint.get_sent(200)) == 2 and endpoint.get_last_sent(200).sdp == endpoint.sent[0].sdp
    assert endpoint.media.remote[1] == 4010 and endpoint.events == []


def test_reinvite_to_a_disallowed_address_is_rejected():
    endpoint = create_answered_endpoint()
    endpoint.receive_request("INVITE", sdp=build_sdp(host="169.254.169.254"))
    assert (
        endpoint.sent[-1].status == 488
        and endpoint.media.remote[0] == "127.0.0.1"
        and endpoint.events[0].is_setup
    )


def test_non_audio_streams_are_rejected_in_offer_order():
    endpoint = create_answered_endpoint()
    endpoint.receive_request("INVITE", sdp=build_sdp("8 0", "m=video 4002 RTP/AVP 31"))
    assert [line for line in endpoint.get_last_sent(200).sdp.splitlines() if line[0] == "m"] == [
        "m=audio 6070 RTP/AVP 8",
        "m=video 0 RTP/AVP 31",
    ]


@pytest.mark.parametrize(("allow", "method"), [("INVITE, UPDATE", "UPDATE"), ("INVITE", "INVITE")])
def test_session_is_refreshed_at_half_interval_until_481(allow, method):
    timer = ("Session-Expires", "90;refresher=uac")
    endpoint = create_answered_endpoint(timer, ("Allow", allow))
    for status in (200, 481):
        endpoint.clock.advance(45_000)
        assert endpoint.events == []
        endpoint.receive_response(status, timer, to=method, sdp=build_sdp() * (method == "INVITE"))
    assert [item.at_ms for item in endpoint.get_sent(method) if item.to_tag] == [45_000, 90_000]
    assert endpoint.events[0].fatal


def test_agent_can_be_the_session_refresher():
    endpoint = create_answered_endpoint(("Session-Expires", "90;refresher=uas"))
    endpoint.receive_request("UPDATE", ("Session-Expires", "90"), ("Supported", "timer"))
    endpoint.clock.advance(80_000)
    assert endpoint.sent[-1].get_header("session-expires") == "90;refresher=uac"


@pytest.mark.parametrize(
    ("refer_to", "target"),
    [
        ("<sip:+12025550142@pbx.example.com;user=phone>", "+12025550142"),
        ("tel:+12025550142", "+12025550142"),
        ('"A <b>" <sip:sales@pbx.example.com?Replaces=x>', "sip:sales@pbx.example.com"),
    ],
)
def test_a_refer_is_a_transfer_that_is_reported_and_never_dialled(refer_to, target):
    endpoint = create_answered_endpoint()
    endpoint.receive_request("REFER", ("Refer-To", refer_to))
    endpoint.session.hang_up()
    endpoint.receive_response(200, to="NOTIFY")
    endpoint.receive_response(200, to="NOTIFY")
    assert endpoint.events == [Transfer(target)]
    assert [item.status or item.method for item in endpoint.sent[2:]] == [202, "NOTIFY", "NOTIFY", "BYE"]
    assert endpoint.get_last_sent("NOTIFY").data.endswith(b"SIP/2.0 200 OK\r\n")


def create_ringing_endpoint(**invite):
    endpoint = SipEndpoint(InboundSession)
    endpoint.receive_request("INVITE", *invite.pop("headers", ()), to_tag="", **invite)
    return endpoint


@pytest.mark.parametrize(("offer", "answer"), [(build_sdp("8"), ""), ("", build_sdp("8"))])
def test_inbound_call_is_answered_after_ringing_and_opens_on_ack(offer, answer):
    endpoint = create_ringing_endpoint(sdp=offer)
    endpoint.session.schedule_answer(1000)
    endpoint.clock.advance(1600)
    assert [(item.status, item.at_ms) for item in endpoint.sent] == [(180, 0), (200, 1000), (200, 1500)]
    assert endpoint.events == []
    endpoint.receive_request("ACK", cseq=1, sdp=answer)
    endpoint.start_media()
    endpoint.send_frames(FRAME)
    assert [type(item) for item in endpoint.events] == [Opened] and endpoint.packets[0][0][1] & 0x7F == 8


def test_cancel_while_ringing_fails_the_call():
    endpoint = create_ringing_endpoint(sdp=build_sdp())
    endpoint.session.schedule_answer(1000)
    endpoint.receive_request("CANCEL", cseq=1, to_tag="")
    endpoint.receive_request("ACK", cseq=1)
    endpoint.clock.advance(5000)
    assert [item.status for item in endpoint.sent] == [180, 200, 487] and "gave up" in str(endpoint.events[0])


@pytest.mark.parametrize(
    ("invite", "status"), [({"sdp": build_sdp("9")}, 488), ({"headers": [("Require", "100rel")]}, 420)]
)
def test_unsupported_invite_is_a_setup_error(invite, status):
    endpoint = create_ringing_endpoint(**invite)
    assert [item.status for item in endpoint.sent] == [status] and not endpoint.events[0].is_agents_fault


def simulate_lossy_call(seed):
    """20% of messages are lost, 20% are duplicated, and each is delayed by 0 to 700 ms."""
    clock, rng = FakeClock(), Random(seed)
    caller = SipEndpoint(clock=clock, connect_timeout_ms=32_000)
    callee = SipEndpoint(InboundSession, clock=clock, ends=(AGENT, RIG))

    def deliver_message(endpoint, data):
        if endpoint is callee and not callee.sent:
            callee.session.start_ringing(Message(data, RIG))
            callee.session.schedule_answer(300)
        else:
            endpoint.receive_data(data)

    def create_sender(endpoint):
        def send_with_impairments(data):
            for _ in range(rng.choice([0, 1, 1, 1, 2])):
                clock.call_later(rng.uniform(0, 700), lambda: deliver_message(endpoint, data))

        return send_with_impairments

    caller.on_send, callee.on_send = create_sender(callee), create_sender(caller)
    caller.session.send_invite()
    clock.advance(40_000)
    return caller, callee


@pytest.mark.parametrize("seed", range(20))
def test_call_completes_despite_loss_duplication_and_reordering(seed):
    endpoints = simulate_lossy_call(seed)
    local, remote = endpoints[:: 1 if seed % 2 else -1]
    local.session.hang_up()
    local.clock.advance(40_000)
    assert [type(item) for item in local.events + remote.events] == [Opened, Opened, HangUp]
    assert not any(item.session.leg.transactions.is_waiting for item in endpoints)


@given(st.lists(st.tuples(st.integers(0, 600), st.binary(max_size=3)), max_size=6), st.integers(0, 2))
def test_corrupt_message_raises_only_value_error(damage, which):
    endpoint = create_answered_endpoint() if which else create_dialling_endpoint()
    data = bytearray(
        [
            lambda: endpoint.sent[0].build_response(
                200, "agent", [("Contact", "<sip:a@127.0.0.1:1>")], build_sdp()
            ),
            lambda: create_answered_endpoint().receive_request(
                "INVITE", ("x", "90"), sdp=build_sdp(), to_tag=endpoint.session.leg.transactions.tag
            ),
            lambda: create_answered_endpoint().receive_request(
                "REFER", ("r", "<sip:1@a>"), to_tag=endpoint.session.leg.transactions.tag
            ),
        ][which]()
    )
    for offset, noise in damage:
        data[offset : offset + len(noise)] = noise
    try:
        message = Message(bytes(data), AGENT)
    except ValueError:
        return
    endpoint.flow.send = lambda data, to: sent.append(to)
    sent = []
    endpoint.session.leg.transactions.receive_message(message)
    assert all(host.startswith("127.") for host, _ in sent)


@given(st.integers(1, 900))
def test_stream_framing_is_independent_of_chunk_size(size):
    messages = [item.data for item in create_answered_endpoint().sent] * 2
    data, stream = b"\r\n\r\n".join(messages), StreamFramer()
    assert [
        item for offset in range(0, len(data), size) for item in stream.feed(data[offset : offset + size])
    ] == messages


def dissect_with_tshark(path, datagrams, field_names):
    """`datagrams` has tuples of a payload, a source port and a destination port."""
    with path.open("wb") as pcap:
        pcap.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 2**16, 101))
        for number, (data, source, to) in enumerate(datagrams):
            ip = struct.pack("!BBHIBBH8B", 0x45, 0, 28 + len(data), 0, 64, 17, 0, *[127, 0, 0, 1] * 2)
            packet = ip + struct.pack("!4H", source, to, 8 + len(data), 0) + data
            pcap.write(struct.pack("<4I", number, 0, len(packet), len(packet)) + packet)
    fields = [part for field in field_names for part in ("-e", field)]
    command = [require_program("tshark"), "-n", "-r", path, "-T", "fields", *fields]
    return [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]


def test_tshark_finds_nothing_malformed(tmp_path):
    endpoint = create_dialling_endpoint(
        username="ann", password="open sesame", parameters={"note": "Zoë\r\n"}
    )
    endpoint.receive_response(407, ("Proxy-Authenticate", 'Digest realm="r", nonce="n", qop="auth"'))
    endpoint.receive_response(
        200, ("Session-Expires", "2;refresher=uac"), ("Allow", "UPDATE"), sdp=build_sdp()
    )
    endpoint.start_media()
    endpoint.receive_request("UPDATE", ("Session-Expires", "2;refresher=uas"), sdp=build_sdp())
    endpoint.media.send_dtmf("#")
    endpoint.send_frames(*[FRAME] * 60)
    endpoint.receive_request("REFER", ("Refer-To", "<tel:+12025550142>"))
    endpoint.session.hang_up()
    endpoint.clock.advance(1000)
    cancelled = create_dialling_endpoint(call_id="c2")
    cancelled.receive_response(180)
    cancelled.session.hang_up()
    sent = [*endpoint.sent, *cancelled.sent, *create_ringing_endpoint(sdp=build_sdp("9")).sent]
    datagrams = [(item.data, 5070, 5060) for item in sent] + [
        (data, 6070, 4000) for data, _ in endpoint.packets
    ]
    truncated = endpoint.packets[0][0][:-2]

    field_names = ("_ws.col.Protocol", "_ws.expert.severity", "_ws.malformed", "rtpevent.event_id")
    *rows, control = dissect_with_tshark(
        tmp_path / "call.pcap", [*datagrams, (truncated, 6070, 4000)], field_names
    )
    assert {row[0] for row in rows} == {"SIP", "SIP/SDP", "SIP/sipfrag", "RTP", "RTP EVENT"}
    assert [row for row in rows if is_suspect(row)] == [] and is_suspect(control)
    assert {row[3] for row in rows} == {"", "11"}


def is_suspect(row):
    warning = 0x600000  # an X- header causes only a note, which is below this severity
    return bool(row[2]) or any(int(level) >= warning for level in row[1].split(",") if level)
