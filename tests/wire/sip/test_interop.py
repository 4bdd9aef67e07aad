"""Interoperability with baresip, SIPp and Kamailio: concurrent calls on real sockets, with no runner."""

import asyncio
import socket
from contextlib import ExitStack, asynccontextmanager

import numpy as np
import pytest

from rig.audio.clip import Clip
from rig.wire.events import Audio, Fault, HangUp, Transfer
from rig.wire.sip.message import Message
from rig.wire.sip.transport import Sip
from rig.wire.transport import Dial, DialFailed
from tests.support import sip_peers as peers
from tests.support import sipp_scenarios as steps
from tests.support.sip_endpoint import build_sdp
from tests.support.sip_peers import HOST, PASSWORD, USER

ACCOUNT = {"username": USER, "password": PASSWORD}


def build_dial(url, **settings):
    defaults = {"from_number": "+12025550100", "to_number": "+12025550199", "connect_timeout_ms": 30_000}
    return Dial(url, Sip().new_call_id(), **defaults | settings)


class ToneCaller:
    """A caller that sends a 440 Hz tone."""

    def __init__(self, connection, dial):
        self.connection, self.events, codec = connection, [], Sip().codec(dial)
        tone = 0.3 * np.sin(2 * np.pi * 440 * np.arange(codec.rate) / codec.rate)
        self._frames = codec.encode_frames(Clip(tone.astype(np.float32), codec.rate))
        connection.start(lambda event, at_ms: self.events.append(event))

    def get_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    def has_received_speech(self):
        """Check all the audio, since after a stall the whole greeting arrives in one batch."""
        return (
            np.frombuffer(b"".join(item.pcm for item in self.get_events(Audio)), "<i2").max(initial=0) > 2000
        )

    async def stream_until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                self.connection.send_audio(self._frames[0])
                self._frames.append(self._frames.pop(0))
                await asyncio.sleep(0.02)
                self.connection.catch_up()


@asynccontextmanager
async def connect_caller(dial):
    connection = await Sip().connect(dial)
    try:
        yield ToneCaller(connection, dial)
    finally:
        await connection.close()


async def expect_dial_failure(dial):
    with pytest.raises(DialFailed) as raised:
        await Sip().connect(dial)
    return raised.value


async def check_two_way_audio(dial, phone):
    async with connect_caller(dial) as caller:
        await caller.stream_until(caller.has_received_speech)
        assert {item.laddr.ip for item in phone.process.net_connections()} <= {HOST, "::1"}
        caller.connection.press("7")
        await caller.stream_until(
            lambda: phone.dtmf_digits == "7" and len(phone.read_received_audio()) > 8000
        )
    await asyncio.to_thread(peers.wait_until, lambda: phone.has_event("CALL_CLOSED"))
    assert np.abs(phone.read_received_audio()).max() > 0.2 and caller.get_events(Fault) == []


async def check_opus_over_tcp(remote_peers):
    phone = remote_peers.start_baresip("opus/48000/2")
    await check_two_way_audio(build_dial(f"{phone.url};transport=tcp", codec="opus"), phone)


async def check_authenticated_proxy(remote_peers):
    phone = remote_peers.start_baresip()
    dial = build_dial(f"sip:{phone.port}@agents.invalid", proxy=f"sip:{HOST}:{remote_peers.proxy}", **ACCOUNT)
    await check_two_way_audio(dial, phone)


async def check_hold_and_transfer(remote_peers):
    phone = remote_peers.start_baresip()
    async with connect_caller(build_dial(phone.url)) as caller:
        await caller.stream_until(caller.has_received_speech)
        phone.send_command("hold")
        await caller.stream_until(
            lambda: (
                caller.connection.media.is_held and not caller.connection.session.leg.transactions.is_waiting
            )
        )
        phone.send_command("resume")
        await caller.stream_until(lambda: not caller.connection.media.is_held)
        phone.send_command("transfer", f"sip:+12025550142@{HOST}")
        await caller.stream_until(lambda: caller.get_events(Transfer))
    await asyncio.to_thread(peers.wait_until, lambda: phone.has_event("CALL_CLOSED"))
    assert caller.get_events(Transfer | Fault) == [Transfer("+12025550142")]


async def check_codec_mismatch(remote_peers):
    assert str(await expect_dial_failure(build_dial(remote_peers.start_baresip("GSM").url))).startswith(
        "no common codec"
    )


async def check_wrong_password(remote_peers):
    failure = await expect_dial_failure(
        build_dial(f"sip:1@{HOST}:{remote_peers.proxy}", username=USER, password="wrong")
    )
    assert str(failure).startswith("forbidden") and not failure.is_agents_fault


async def check_untrusted_certificate(remote_peers):
    failure = await expect_dial_failure(build_dial(f"sips:1@{HOST}:{remote_peers.proxy + 1}", **ACCOUNT))
    assert "is not trusted" in str(failure) and not failure.is_agents_fault


async def check_closed_port(remote_peers):
    for transport, expected in (("udp", "nothing listens"), ("tcp", "refused the connection")):
        failure = await expect_dial_failure(
            build_dial(f"sip:{HOST}:{peers.find_free_port_block()};transport={transport}")
        )
        assert expected in str(failure) and failure.is_agents_fault


async def check_ring_timeout(remote_peers):
    scenario = (
        steps.expect_invite() + steps.send_tagged_response("180 Ringing") + steps.expect_message("CANCEL")
    )
    terminated = steps.send_tagged_response("487 Request Terminated").replace(
        "[last_CSeq:]", "CSeq: 1 INVITE"
    )
    url, process = remote_peers.start_sipp(
        scenario + steps.send_tagged_response("200 OK") + terminated + steps.expect_message("ACK")
    )
    assert str(await expect_dial_failure(build_dial(url, ring_timeout_ms=300))).startswith("no answer")
    assert await asyncio.to_thread(process.wait, 60) == 0


async def check_md5_context_and_early_media(remote_peers):
    challenge = f'WWW-Authenticate: Digest realm="r", nonce="n", qop="auth"\n{steps.NO_BODY}'
    verify = f'<verifyauth assign_to="valid" username="{USER}" password="{PASSWORD}"/>'
    scenario = (
        steps.expect_message("INVITE")
        + steps.send_tagged_response("401 Unauthorized", challenge)
        + steps.expect_message("ACK")
    )
    scenario += (
        steps.expect_invite(steps.require_pattern("X-orderId: A17") + verify)
        + '<nop test="valid" next="in"/>'
    )
    scenario += steps.send_tagged_response("403 Forbidden") + '<label id="in"/>'
    scenario += (
        steps.send_tagged_response("183 Progress", steps.build_sdp())
        + steps.play_audio(remote_peers.recording)
        + steps.pause_scenario(1000)
    )
    url, process = remote_peers.start_sipp(scenario + steps.answer_call() + steps.send_bye())
    async with connect_caller(
        build_dial(url, parameters={"orderId": "A17"}, early_media=True, **ACCOUNT)
    ) as caller:
        await caller.stream_until(lambda: caller.get_events(HangUp | Fault))
    assert (
        caller.get_events(HangUp)
        and caller.get_events(Audio)
        and await asyncio.to_thread(process.wait, 60) == 0
    )


async def check_crash_detection(remote_peers):
    url, process = remote_peers.start_sipp(
        steps.expect_invite()
        + steps.answer_call()
        + steps.play_audio(remote_peers.recording)
        + steps.expect_bye()
    )
    async with connect_caller(build_dial(url)) as caller:
        await caller.stream_until(lambda: caller.get_events(Audio))
        caller.events.clear()
        await caller.stream_until(lambda: caller.get_events(Audio))
        process.kill()
        await caller.stream_until(lambda: caller.get_events(Fault))
    assert caller.get_events(Fault)[0].fatal and "crash" in caller.get_events(Fault)[0].message


async def check_bye_reconnects(remote_peers):
    methods = asyncio.Queue()

    async def handle_connection(reader, writer):
        request = Message(await reader.read(65_000), (HOST, 1))
        writer.write(request.build_response(200, "agent", sdp=build_sdp(port=media.getsockname()[1])))
        await reader.read(65_000 * (request.method == "INVITE"))
        writer.write_eof()
        await reader.read()
        writer.close()
        methods.put_nowait(request.method)

    with socket.socket(type=socket.SOCK_DGRAM) as media:
        media.bind((HOST, 0))
        async with await asyncio.start_server(handle_connection, HOST) as server, asyncio.timeout(60):
            async with connect_caller(
                build_dial(f"sip:{HOST}:{server.sockets[0].getsockname()[1]};transport=tcp")
            ):
                assert await methods.get() == "INVITE"
            assert await methods.get() == "BYE"


async def check_inbound_routing_by_number(remote_peers):
    address, answer = (
        f"{HOST}:{peers.find_free_port_block()}",
        {"wait_ms": 60_000, "ring_ms": 100, "allow": []},
    )
    phones = {
        "+12025550101": (remote_peers.start_baresip(), ""),
        "+12025550102": (remote_peers.start_baresip("PCMA"), ";transport=tcp"),
    }
    dials = {number: build_dial(f"sip:{address}", to_number=number, answer=answer) for number in phones}
    assert "no call came" in str(
        await expect_dial_failure(build_dial(f"sip:{address}", answer=answer | {"wait_ms": 1}))
    )

    async def answer_call(number):
        async with connect_caller(dials[number]) as caller:
            await caller.stream_until(caller.has_received_speech)
            caller.connection.press(number[-1])
            await caller.stream_until(lambda: phones[number][0].dtmf_digits)
        assert phones[number][0].dtmf_digits == number[-1]

    answering = asyncio.gather(*map(answer_call, phones))
    await asyncio.sleep(0)
    for number, (phone, transport_parameter) in reversed(phones.items()):
        phone.send_command("dial", f"sip:{number}@{address}{transport_parameter}")
    await answering


CASES = [
    check_opus_over_tcp,
    check_authenticated_proxy,
    check_hold_and_transfer,
    check_codec_mismatch,
    check_wrong_password,
    check_untrusted_certificate,
    check_closed_port,
    check_ring_timeout,
    check_md5_context_and_early_media,
    check_crash_detection,
    check_bye_reconnects,
    check_inbound_routing_by_number,
]


class RemotePeers:
    def __init__(self, tmp_path_factory, stack):
        self._create_directory, self._stack = lambda: tmp_path_factory.mktemp("peer") / "own", stack
        self._sounds = peers.write_sounds(tmp_path_factory.mktemp("sounds"))
        self.recording = self._sounds / "greeting.ulaw"
        peers.write_recording(self.recording, [("greeting", None, 60)])
        self.proxy = stack.enter_context(peers.run_kamailio(self._create_directory()))

    def start_baresip(self, codecs="PCMU"):
        return self._stack.enter_context(peers.run_baresip(self._create_directory(), self._sounds, codecs))

    def start_sipp(self, scenario):
        return self._stack.enter_context(peers.run_sipp(self._create_directory(), scenario))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    async def run_all(remote_peers):
        return await asyncio.gather(*(case(remote_peers) for case in CASES), return_exceptions=True)

    with ExitStack() as stack:
        return dict(zip(CASES, asyncio.run(run_all(RemotePeers(tmp_path_factory, stack))), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_third_party_interoperability(outcomes, case):
    if error := outcomes[case]:
        raise error
