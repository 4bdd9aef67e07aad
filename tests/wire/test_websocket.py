import asyncio
import errno
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from rig.wire.events import HangUp
from rig.wire.transport import Dial, DialFailed, classify_connection_error
from rig.wire.websocket import WebSocket, pop_frames
from rig.workers.agent_process import find_free_port
from tests.support.servers import serve_websocket


def exchange_messages(port, *messages, **settings):
    """Send `messages`. Return the received messages and the event that ended the connection."""

    async def run_client():
        arrived, ended = [], asyncio.Future()
        websocket = await WebSocket.open(Dial(f"ws://127.0.0.1:{port}/", **settings), {})
        websocket.listen(lambda new, ending, _: (arrived.extend(new), ending and ended.set_result(ending)))
        for message in messages:
            websocket.send(message)
        await asyncio.wait_for(ended, 30)
        await websocket.close()
        return arrived, ended.result()

    return asyncio.run(run_client())


def test_messages_of_every_size_round_trip():
    messages = ["", "é" * 62, b"\1" * 125, b"\2" * 126, "a" * 65_535, b"\3" * 65_536, b"\4" * 900_000]

    def echo_messages(agent):
        agent.ping().wait()
        for _ in messages:
            agent.send(agent.recv())
        agent.send(["in ", "pieces"])

    with serve_websocket(echo_messages) as port:
        assert exchange_messages(port, *messages) == ([*messages, "in pieces"], HangUp())


def send_flood(agent):
    while True:
        agent.send(b"x" * 1_000_000)


@pytest.mark.parametrize(
    ("misbehave", "expected"),
    [
        (lambda agent: agent.socket.shutdown(socket.SHUT_RDWR), "without a close frame"),
        (lambda agent: agent.close(1011), "code 1011"),
        (lambda agent: (agent.socket.sendall(b"\x09\x00"), agent.recv()), "fragmented control frame"),
        (lambda agent: agent.send(b"x" * 9_000_000), "exceeds limit"),
        (send_flood, "flooded"),
    ],
    ids=["drop", "crash", "violation", "huge", "flood"],
)
def test_a_broken_connection_is_a_fatal_fault(misbehave, expected):
    with serve_websocket(misbehave) as port:
        _, fault = exchange_messages(port)
    assert fault.fatal
    assert expected in fault.message


@pytest.mark.parametrize(
    ("status", "agents_fault"), [(404, True), (503, True), (302, True), (401, False), (429, False)]
)
def test_http_error_is_classified_as_agent_or_setup_fault(status, agents_fault):
    with (
        serve_websocket(None, process_request=lambda agent, _: agent.respond(status, "")) as port,
        pytest.raises(DialFailed, match=f"HTTP {status}") as failure,
    ):
        exchange_messages(port)
    assert failure.value.is_agents_fault == agents_fault


def test_a_closed_port_and_a_hung_handshake_are_unreachable():
    with pytest.raises(DialFailed, match="refused the connection"):
        exchange_messages(find_free_port())
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(DialFailed, match="within 200 ms"):
        exchange_messages(server.getsockname()[1], connect_timeout_ms=200)


@pytest.mark.parametrize(
    "error", [socket.gaierror(-2, "unknown"), OSError(errno.EMFILE, "Too many open files")]
)
def test_dns_and_local_resource_errors_are_setup_errors(error):
    assert not classify_connection_error(error, "ws://127.0.0.1/").is_agents_fault


@given(st.lists(st.text(max_size=300) | st.binary(max_size=300)), st.integers(1, 400))
def test_frame_parsing_is_independent_of_chunk_size(messages, size):
    frames = [
        Frame(Opcode.TEXT, m.encode()) if isinstance(m, str) else Frame(Opcode.BINARY, m) for m in messages
    ]
    stream, buffer, parsed = b"".join(frame.serialize(mask=False) for frame in frames), bytearray(), []
    for offset in range(0, len(stream), size):
        buffer += stream[offset : offset + size]
        parsed += pop_frames(buffer, 2000)
    assert (parsed, buffer) == (messages, b"")
