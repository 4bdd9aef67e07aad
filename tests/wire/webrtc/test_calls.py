"""Calls to stock aiortc. They also cover the aiortc and aioice internals that the rig depends on."""

import asyncio
import gc
import json
import re
import socket
import ssl
import weakref
from functools import wraps

import aioice.ice
import numpy as np
import pytest
import trustme
import uvloop
from aioice import stun

from rig.wire.addresses import AddressScope
from rig.wire.events import Fault, HangUp
from rig.wire.transport import Dial, DialFailed, SetupError
from rig.wire.webrtc import peer
from rig.wire.webrtc.transports import Sdp, SmallWebRtc
from tests.wire.webrtc.peers import (
    AGENT_HZ,
    CALLER_HZ,
    Agent,
    connect_call,
    generate_tone,
    measure_pitch_hz,
    serve_http,
    wait_until,
)

BOTH_TRANSPORTS = pytest.mark.parametrize("transport", [SmallWebRtc(), Sdp()], ids=["smallwebrtc", "sdp"])


def run_in_uvloop(test):
    return wraps(test)(lambda **arguments: uvloop.run(test(**arguments)))


@BOTH_TRANSPORTS
@pytest.mark.parametrize("name", Sdp.codecs)
@run_in_uvloop
async def test_audio_flows_in_both_directions_without_buffering(transport, name):
    agent, dial = Agent(), Dial("http://127.0.0.1", codec=name)
    transport.warm_up(dial)
    codec = transport.codec(dial)
    async with connect_call(transport, agent, codec=name) as (connection, events):
        await wait_until(lambda: agent.peer.connectionState == "connected")
        for frame in codec.encode_frames(generate_tone(CALLER_HZ, codec.rate, 400)):
            await asyncio.sleep(0.002)
            connection.send_audio(frame)
        await wait_until(
            lambda: len(agent.received_frames) >= 10 and len(events.pcm) >= 2 * codec.rate * 0.48
        )
    assert measure_pitch_hz(np.frombuffer(events.pcm, "<i2"), codec.rate) == pytest.approx(AGENT_HZ, abs=5)
    received = np.concatenate(
        [frame.to_ndarray()[0, :: frame.layout.nb_channels] for frame in agent.received_frames]
    )
    assert measure_pitch_hz(received, agent.received_frames[0].sample_rate) == pytest.approx(
        CALLER_HZ, abs=10
    )


@run_in_uvloop
async def test_the_agent_may_take_either_dtls_role():
    agent = Agent(edit_offer=lambda sdp: sdp.replace("actpass", "active"))
    async with connect_call(SmallWebRtc(), agent) as (_, events):
        await wait_until(lambda: events.pcm and agent.messages)
        assert "a=setup:passive" in agent.peer.localDescription.sdp


@run_in_uvloop
async def test_data_channel_carries_client_ready_dtmf_and_hang_up():
    agent = Agent()
    async with connect_call(SmallWebRtc(), agent, parameters={"order": "A17"}) as (connection, events):
        connection.press("7")
        await wait_until(lambda: len(agent.messages) == 2)
        agent.channel.send("not JSON")
        agent.channel.send(json.dumps({"type": "signalling", "message": {"type": "peerLeft"}}))
        await wait_until(lambda: HangUp() in events)
    assert [message["type"] for message in agent.messages] == ["client-ready", "dtmf"]
    assert agent.messages[1]["data"] == {"buttons": ["7"]}
    assert json.loads(agent.requests[0].body)["request_data"] == {"order": "A17"}


@pytest.mark.parametrize(
    ("path", "expected_paths"),
    [("", ["/api/offer"]), ("/bot/start", ["/bot/start", "/bot/sessions/s%201/api/offer"])],
)
@run_in_uvloop
async def test_offer_url_is_derived_from_an_origin_or_start_url(path, expected_paths):
    agent = Agent()
    async with connect_call(SmallWebRtc(), agent, path, headers={"X-Key": "k"}):
        assert [(item.path, item.headers["X-Key"]) for item in agent.requests] == [
            (url, "k") for url in expected_paths
        ]


@run_in_uvloop
async def test_hanging_up_closes_the_connection_and_deletes_the_session():
    agent = Agent()
    async with connect_call(Sdp(), agent, headers={"Authorization": "Bearer k"}, parameters={"a": "b"}) as (
        connection,
        events,
    ):
        await wait_until(lambda: events.pcm)
        await connection.close()
        await wait_until(lambda: agent.peer.connectionState == "closed")
    assert [(item.command, item.path, item.headers["Authorization"]) for item in agent.requests] == [
        ("POST", "/offer?a=b", "Bearer k"),
        ("DELETE", "/calls/1", "Bearer k"),
    ]


@run_in_uvloop
async def test_another_origin_is_sent_neither_a_delete_nor_a_redirected_offer():
    requests = []
    async with serve_http(lambda request: (requests.append(request), (200, ""))[1]) as other_origin:
        async with connect_call(Sdp(), Agent(location=f"{other_origin}/calls/1")):
            pass
        async with serve_http(lambda _: (307, "", {"Location": other_origin})) as origin:
            with pytest.raises(SetupError, match="another origin"):
                await Sdp().connect(Dial(origin))
    assert not requests


@run_in_uvloop
async def test_a_redirect_within_the_origin_is_followed():
    agent = Agent()
    answer = agent.handle_request
    agent.handle_request = lambda request: (
        (307, "", {"Location": "/b"}) if request.path == "/a" else answer(request)
    )
    async with connect_call(Sdp(), agent, "/a") as (_, events):
        await wait_until(lambda: events.pcm)


@BOTH_TRANSPORTS
@run_in_uvloop
async def test_an_agent_that_closes_has_hung_up(transport):
    agent = Agent()
    async with connect_call(transport, agent) as (_, events):
        await wait_until(lambda: events.pcm)
        await agent.peer.close()
        assert await events.wait_for_close_event() == HangUp()


@pytest.mark.parametrize("death", ["port closed", "answered no ICE check"])
@run_in_uvloop
async def test_an_agent_that_dies_is_a_fatal_fault(death, monkeypatch):
    monkeypatch.setattr(peer, "CHECK_INTERVAL_S", 0.02)
    agent = Agent()
    async with connect_call(Sdp(), agent) as (_, events):
        await wait_until(lambda: events.pcm)
        for protocol in agent.ice._protocols:
            if death == "port closed":
                protocol.transport.abort()
            else:
                protocol.send_stun = lambda *_: None
        ending = await events.wait_for_close_event()
    assert isinstance(ending, Fault) and ending.fatal and death in ending.message


@run_in_uvloop
async def test_an_agent_that_sends_no_audio_but_answers_checks_is_alive(monkeypatch):
    monkeypatch.setattr(peer, "CHECK_INTERVAL_S", 0.05)
    agent = Agent()
    async with connect_call(Sdp(), agent) as (_, events):
        await wait_until(lambda: events.pcm)
        await wait_until(
            lambda: agent.ice.get_statistics()[0].requests_received > peer.MAX_UNANSWERED_CHECKS + 3
        )
        assert not any(isinstance(event, Fault | HangUp) for event in events)


@BOTH_TRANSPORTS
@run_in_uvloop
async def test_closed_connection_is_released_without_garbage_collection(transport):
    gc.disable()
    try:
        async with connect_call(transport, Agent()) as (connection, events):
            await wait_until(lambda: events.pcm)  # noqa: F821
        call = weakref.ref(events)
        del events
        await wait_until(lambda: call() is None and len(asyncio.all_tasks()) == 1)
        connection.send_audio(b"late")
    finally:
        gc.enable()


@BOTH_TRANSPORTS
@pytest.mark.parametrize(
    ("status", "body", "kind", "expected"),
    [
        (401, "", "setup", "HTTP 401"),
        (404, "", "unreachable", "agent.transport"),
        (200, "<Response/>", "unreachable", "agent.transport"),
    ],
)
@run_in_uvloop
async def test_signalling_error_is_classified(transport, status, body, kind, expected):
    async with serve_http(lambda _: (status, body)) as origin:
        with pytest.raises(DialFailed, match=expected) as failure:
            await transport.connect(Dial(origin))
    assert failure.value.kind == kind


@pytest.mark.parametrize(
    ("pattern", "replacement", "kind", "expected"),
    [
        (r"m=audio \d+", "m=audio 0", "setup", "codec mismatch.*offered opus.*pcmu or pcma"),
        ("opus/48000/2", "G729/8000", "setup", "codec mismatch.*G729"),
        ("a=sendrecv", "a=recvonly", "unreachable", "both ways"),
        (r"a=candidate.*\n", "", "unreachable", "ICE failed.*no UDP candidate"),
        (r"(a=candidate.*)127\.0\.0\.1", r"\g<1>203.0.113.9", "setup", "ICE failed.*203.0.113.9.*own addr"),
        (r"a=ice-pwd:.*", "a=ice-pwd:" + "x" * 22, "unreachable", "ICE failed: no check was answered"),
        (r"a=ice-pwd:.*\n", "", "unreachable", "not WebRTC"),
        (r"(sha-256 )..:..", r"\g<1>00:00", "unreachable", "DTLS"),
        (r"m=audio \d+", "m=audio x", "unreachable", "malformed"),
    ],
)
@run_in_uvloop
async def test_invalid_answer_is_reported_and_its_session_deleted(pattern, replacement, kind, expected):
    agent = Agent(edit_answer=lambda sdp: re.sub(pattern, replacement, sdp))
    with pytest.raises(DialFailed, match=expected) as failure:
        async with connect_call(Sdp(), agent, connect_timeout_ms=2000):
            pass
    assert failure.value.kind == kind
    assert agent.requests[-1].command == "DELETE"


@run_in_uvloop
async def test_http_488_is_a_codec_mismatch():
    async with serve_http(lambda _: (488, "")) as origin:
        with pytest.raises(SetupError, match=r"codec mismatch.*HTTP 488"):
            await Sdp().connect(Dial(origin))


@run_in_uvloop
async def test_for_a_loopback_agent_the_rig_listens_on_loopback_alone(monkeypatch):
    monkeypatch.setattr(aioice.ice, "get_host_addresses", lambda use_ipv4, use_ipv6: ["127.0.0.2"])
    servers = [{"urls": ["stun:stun.invalid", "turn:turn.invalid"]}]
    connection = peer.IceConnection(AddressScope.LOOPBACK, servers)
    assert connection.stun_server is connection.turn_server is None
    await connection.gather_candidates()
    assert {"127.0.0.1"} <= {item.host for item in connection.local_candidates} <= {"127.0.0.1", "::1"}
    await connection.close()


@run_in_uvloop
async def test_stun_server_is_used_only_if_configured():
    assert peer.IceConnection(AddressScope.PUBLIC, []).stun_server is None

    class Stun(asyncio.DatagramProtocol):
        def datagram_received(self, data, address):
            reply = stun.Message(
                stun.Method.BINDING, stun.Class.RESPONSE, stun.parse_message(data).transaction_id
            )
            reply.attributes["XOR-MAPPED-ADDRESS"] = address
            server.sendto(bytes(reply), address)

    loop, agent = asyncio.get_running_loop(), Agent()
    server, _ = await loop.create_datagram_endpoint(Stun, ("127.0.0.1", 0), family=socket.AF_INET)
    urls = ["stun:{}:{}".format(*server.get_extra_info("sockname"))]
    async with connect_call(Sdp(), agent, ice_servers=[{"urls": urls, "username": None, "credential": None}]):
        assert "typ srflx" in agent.offer
    server.close()


def test_malformed_ice_server_is_rejected_in_preflight():
    assert "malformed" in Sdp().check(Dial("http://127.0.0.1", ice_servers=[{"urls": ["stun:a:b"]}]))


@run_in_uvloop
async def test_private_ca_is_trusted_only_with_ca_file(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    async def reject_request(reader, writer):
        await reader.readuntil(b"a=end-of-candidates")
        writer.write(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(reject_request, "127.0.0.1", 0, ssl=context) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for ca_file, expected in ((None, "not trusted"), (tmp_path / "ca.pem", "HTTP 401")):
            with pytest.raises(SetupError, match=expected):
                await Sdp().connect(Dial(url, ca_file=ca_file))
