"""UDP, TCP and TLS sockets, and the event loop clock, for SIP calls."""

import asyncio
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext
from typing import cast

from rig.clock import now_ms
from rig.wire.sip.message import MAX_MESSAGE_BYTES, Address, StreamFramer
from rig.wire.sip.transactions import Flow, Timer

OnData = Callable[[bytes, Address], None]
OnPacket = Callable[[bytes, Address, float], None]

_SO_TIMESTAMP = 0x400 if sys.platform == "darwin" else 29  # not exported by the socket module
_TIMEVAL = struct.Struct("@li")
_ANCILLARY_BYTES = socket.CMSG_SPACE(16)
_MAX_PACKET_BYTES = 4096
_MAX_PACKETS_PER_DRAIN = 200
_BUFFER_BYTES = 1 << 20


class LoopClock:
    now_ms = staticmethod(now_ms)

    def call_later(self, delay_ms: float, callback: Callable[[], None]) -> Timer:
        return asyncio.get_running_loop().call_later(max(delay_ms, 0) / 1000, callback)


def create_udp_socket(host: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)


def find_local_address(remote: Address) -> str:
    """Return the local address that routes to `remote`. No packet is sent."""
    with create_udp_socket(remote[0]) as probe:
        probe.connect(remote)
        return str(probe.getsockname()[0])


class UdpPort:
    """One UDP socket for both sending and receiving, so that a NAT admits the replies."""

    def __init__(self, host: str, port: int = 0) -> None:
        """Raises OSError."""
        self._socket = create_udp_socket(host)
        try:
            self._socket.bind((host, port))
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        self.address: Address = host, self._socket.getsockname()[1]
        self._loop = asyncio.get_running_loop()

    def listen(self, on_data: OnData) -> None:
        def read_datagram() -> None:
            try:
                data, source = self._socket.recvfrom(MAX_MESSAGE_BYTES)
            except OSError:
                return
            on_data(data, source[:2])

        self._loop.add_reader(self._socket.fileno(), read_datagram)

    def send(self, data: bytes, destination: Address) -> None:
        try:  # noqa: SIM105  (`suppress` would cost as much as the send)
            self._socket.sendto(data, destination)
        except OSError:
            pass  # equivalent to packet loss

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()


class MediaPort(UdpPort):
    """Uses kernel receive timestamps, which exclude scheduling lag and allow batched reads."""

    def __init__(self, host: str, port: int = 0) -> None:
        super().__init__(host, port)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self._drained_ms = now_ms()

    def drain_packets(self, on_packet: OnPacket) -> None:
        started_ms = now_ms()
        clock_offset_ms = started_ms - time.time() * 1000
        for _ in range(_MAX_PACKETS_PER_DRAIN):
            try:
                data, ancillary_data, _, source = self._socket.recvmsg(_MAX_PACKET_BYTES, _ANCILLARY_BYTES)
            except OSError:
                self._drained_ms = started_ms
                return
            seconds, microseconds = _TIMEVAL.unpack_from(ancillary_data[0][2])
            at_ms = seconds * 1000 + microseconds / 1000 + clock_offset_ms
            # Kernel timestamps use the wall clock, which may have stepped, so clamp them.
            on_packet(data, source[:2], min(max(at_ms, self._drained_ms), now_ms()))

    def start_reading(self, on_packet: OnPacket) -> None:
        self._loop.add_reader(self._socket.fileno(), self.drain_packets, on_packet)

    def stop_reading(self) -> None:
        self._loop.remove_reader(self._socket.fileno())


def bind_media_ports(host: str) -> tuple[MediaPort, MediaPort]:
    """Bind an even RTP port and the next port, so that the agent's RTCP cannot reach another call."""
    for _ in range(20):
        first = MediaPort(host)
        with suppress(OSError):
            second = MediaPort(host, first.address[1] ^ 1)
            return (second, first) if first.address[1] % 2 else (first, second)
        first.close()
    return MediaPort(host), MediaPort(host)


class StreamConnection(asyncio.Protocol):
    """SIP over TCP or TLS."""

    flow: Flow

    def __init__(self, transport_name: str, on_data: Callable[[bytes, Flow], None]) -> None:
        self._transport_name, self._on_data = transport_name, on_data
        self._framer = StreamFramer()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        local, remote = (transport.get_extra_info(name) or ("", 0) for name in ("sockname", "peername"))
        self.flow = Flow(self._transport_name, local[:2], remote[:2], self.send)

    def data_received(self, data: bytes) -> None:
        try:
            messages = list(self._framer.feed(data))
        except ValueError:
            self.close()
            return
        for message in messages:
            self._on_data(message, self.flow)

    def connection_lost(self, exc: Exception | None) -> None:
        self.flow.is_closed = True

    def close(self) -> None:
        self._transport.close()

    def send(self, data: bytes, destination: Address) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


class ReconnectingClient:
    """A TCP or TLS client that reconnects on the next send, since a call can outlive its connection."""

    def __init__(
        self, transport_name: str, address: Address, tls: SSLContext | None, on_data: OnData
    ) -> None:
        self._transport_name, self._address, self._tls, self._on_data = transport_name, address, tls, on_data
        self._unsent: list[bytes] = []
        self._reconnect_task: asyncio.Task[None] | None = None

    async def open(self) -> Flow:
        """Raises OSError. The flow's `is_closed` reflects only the first connection."""
        await self._open_connection()
        flow = self._connection.flow
        flow.send = self._send_data
        return flow

    def close(self) -> None:
        if self._reconnect_task:
            self._reconnect_task.cancel()
        self._connection.close()

    async def _open_connection(self) -> None:
        _, self._connection = await asyncio.get_running_loop().create_connection(
            lambda: StreamConnection(
                self._transport_name, lambda data, flow: self._on_data(data, flow.remote)
            ),
            *self._address,
            ssl=self._tls,
        )

    def _send_data(self, data: bytes, destination: Address) -> None:
        if not self._connection.flow.is_closed:
            self._connection.send(data, destination)
            return
        self._unsent.append(data)
        self._reconnect_task = self._reconnect_task or asyncio.create_task(self._reconnect_and_flush())

    async def _reconnect_and_flush(self) -> None:
        with suppress(OSError):
            await self._open_connection()
            self._connection.send(b"".join(self._unsent), self._address)
        self._unsent, self._reconnect_task = [], None
