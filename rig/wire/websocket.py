"""A websocket client that timestamps messages on arrival and sends without an intermediate task or queue.

`websockets` handles the handshake, control frames, fragments and protocol errors. Unfragmented data frames
(RFC 6455, section 5.2), which are nearly all of a call's traffic, are parsed and serialized here for speed.
Process CPU time per 20 ms frame, with websockets 17.4 and Python 3.14 on an AMD EPYC:

                      send, here / library    receive, here / library
    Twilio JSON       0.9 / 4.3 µs            1.8 / 6.2 µs
    640 bytes of PCM  0.6 / 2.7 µs            1.0 / 3.4 µs

The call worker spends about 30 µs per frame in total, so the library would add 15 to 26% to its CPU time,
and lower the number of concurrent calls per core by 13 to 21%.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from random import getrandbits
from struct import pack
from typing import cast

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus, InvalidURI
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from rig.clock import now_ms
from rig.wire.events import Event, Fault, HangUp
from rig.wire.transport import (
    Dial,
    DialFailed,
    classify_connection_error,
    classify_http_status,
    get_tls_context,
)

try:
    from websockets.speedups import apply_mask
except ImportError:  # the C extension is optional
    from websockets.utils import apply_mask

Message = str | bytes

_TEXT, _BINARY, _MASKED = 0x81, 0x82, 0x80


class RawFrame(bytes):
    """A raw frame that `websockets` must parse: a control frame, a fragment or an invalid frame."""


def serialize_frame(message: Message) -> bytes:
    first_byte, data = (_TEXT, message.encode()) if isinstance(message, str) else (_BINARY, message)
    mask, size = getrandbits(32).to_bytes(4), len(data)
    if size < 126:
        return pack("!BB4s", first_byte, _MASKED | size, mask) + apply_mask(data, mask)
    if size < 2**16:
        return pack("!BBH4s", first_byte, _MASKED | 126, size, mask) + apply_mask(data, mask)
    return pack("!BBQ4s", first_byte, _MASKED | 127, size, mask) + apply_mask(data, mask)


def pop_frames(buffer: bytearray, max_bytes: int) -> list[Message]:
    """Remove and return the complete frames at the start of `buffer`."""
    frames: list[Message] = []
    offset, available = 0, len(buffer)
    while offset + 2 <= available:
        first_byte, size, start = buffer[offset], buffer[offset + 1], offset + 2
        if size in (126, 127):
            start += 2 if size == 126 else 8
            if start > available:
                break
            size = int.from_bytes(buffer[offset + 2 : start])
        if size > max_bytes or buffer[offset + 1] & _MASKED:
            start, size, first_byte = available, 0, 0  # the library rejects the frame from its header alone
        if (end := start + size) > available:
            break
        if first_byte == _TEXT:
            frames.append(buffer[start:end].decode(errors="replace"))
        else:
            frames.append(bytes(buffer[start:end]) if first_byte == _BINARY else RawFrame(buffer[offset:end]))
        offset = end
    del buffer[:offset]
    return frames


MAX_MESSAGE_BYTES = 8_000_000
_SLICE_BYTES = 8192
"""Bytes parsed per event loop iteration, so that one agent's burst does not delay the other calls."""
# Flood limits: a burst of ten minutes of audio, then ten times the rate of real-time speech.
_BURST_FRAMES, _FRAMES_PER_MS = 40_000, 1
_BURST_BYTES, _BYTES_PER_MS = 64_000_000, 1000
_CLOSE_TIMEOUT_S = 1
_NORMAL_CLOSE_CODES = (CloseCode.NORMAL_CLOSURE, CloseCode.GOING_AWAY, CloseCode.NO_STATUS_RCVD)

Receiver = Callable[[list[Message], Event | None, float], None]
"""Receives a batch of messages, the event that ended the connection (if any), and the arrival time in ms."""


class WebSocket(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, protocol: ClientProtocol) -> None:
        self._protocol = protocol
        self._receiver: Receiver | None = None
        self._handshake_done, self._disconnected = asyncio.Event(), asyncio.Event()
        self._pending_slices: deque[tuple[bytes, float]] = deque()
        self._buffer = bytearray()
        self._fragments = bytearray()
        self._fragments_are_text = self._can_send = False
        self._opened_ms = now_ms()
        self._frame_count = self._byte_count = 0

    @classmethod
    async def open(cls, dial: Dial, headers: Mapping[str, str]) -> WebSocket:
        socket = None
        try:
            uri = parse_uri(dial.url)
            protocol = ClientProtocol(uri, max_size=MAX_MESSAGE_BYTES)
            request = protocol.connect()
            for name, value in headers.items():
                if name in request.headers:
                    del request.headers[name]
                request.headers[name] = value
            tls = get_tls_context(dial.ca_file) if uri.secure else None
            async with asyncio.timeout(dial.connect_timeout_ms / 1000):
                loop = asyncio.get_running_loop()
                _, socket = await loop.create_connection(lambda: cls(protocol), uri.host, uri.port, ssl=tls)
                protocol.send_request(request)
                socket._flush_protocol()
                await socket._handshake_done.wait()
            _check_handshake(protocol)
        except BaseException as error:
            if socket:
                socket._transport.abort()
            if isinstance(error, TimeoutError):
                fix = "Check the agent, or raise `agent.connect_timeout_ms`."
                message = f"the websocket did not open within {dial.connect_timeout_ms} ms. {fix}"
                raise DialFailed(message) from error
            if isinstance(error, OSError | InvalidURI):
                raise classify_connection_error(error, dial.url) from error
            raise
        return socket

    def listen(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._parse_data(b"", now_ms())

    def send(self, message: Message) -> None:
        if self._can_send and not self._transport.is_closing():
            self._transport.write(serialize_frame(message))

    async def close(self) -> None:
        self._receiver = None
        self._pending_slices.clear()
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush_protocol()
        try:
            if not self._transport.is_closing():
                self._transport.resume_reading()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._disconnected.wait(), _CLOSE_TIMEOUT_S)
        finally:
            self._transport.abort()
            self._protocol.parser.close()  # breaks a reference cycle; the call worker rarely runs the GC

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        arrived_ms = now_ms()
        if not self._receiver:
            self._receive_handshake(data)
        elif len(data) <= _SLICE_BYTES and not self._pending_slices:
            self._parse_data(data, arrived_ms)
        else:
            if not self._pending_slices:
                self._transport.pause_reading()
                asyncio.get_running_loop().call_soon(self._parse_slice)
            starts = range(0, len(data), _SLICE_BYTES)
            self._pending_slices += ((data[offset : offset + _SLICE_BYTES], arrived_ms) for offset in starts)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnected.set()
        if not self._handshake_done.is_set():
            self._protocol.receive_eof()
            self._handshake_done.set()
        elif not self._pending_slices:
            self._parse_data(b"", now_ms())

    def _receive_handshake(self, data: bytes) -> None:
        """Feed only the handshake to the library. Later bytes stay buffered until `listen` is called."""
        if self._handshake_done.is_set():
            self._buffer += data if self._can_send else b""
            return
        self._buffer += data
        while not self._handshake_done.is_set() and self._buffer:
            line_end = self._buffer.find(b"\n") + 1 or len(self._buffer)
            self._protocol.receive_data(self._buffer[:line_end])
            del self._buffer[:line_end]
            if self._protocol.events_received() or self._protocol.handshake_exc:
                self._handshake_done.set()
        self._flush_protocol()

    def _parse_slice(self) -> None:
        if self._pending_slices:
            self._parse_data(*self._pending_slices.popleft())
        if self._pending_slices:
            asyncio.get_running_loop().call_soon(self._parse_slice)
        elif not self._transport.is_closing():
            self._transport.resume_reading()

    def _parse_data(self, data: bytes, arrived_ms: float) -> None:
        if not (receiver := self._receiver):
            return
        self._buffer += data
        messages = pop_frames(self._buffer, MAX_MESSAGE_BYTES)
        self._frame_count += len(messages)
        self._byte_count += len(data)
        if RawFrame in map(type, messages):
            messages = self._parse_raw_frames(messages)
        close_event = None
        if not self._can_send or (self._disconnected.is_set() and not self._pending_slices):
            close_event = _get_close_event(self._protocol)
        elif self._frame_count > _BURST_FRAMES or self._byte_count > _BURST_BYTES:
            close_event = self._detect_flood(arrived_ms - self._opened_ms)
        if close_event:
            self._receiver = None
        receiver(messages, close_event, arrived_ms)

    def _parse_raw_frames(self, items: list[Message]) -> list[Message]:
        messages: list[Message] = []
        for item in items:
            if self._protocol.state is not State.OPEN:
                break
            if isinstance(item, RawFrame):
                self._protocol.receive_data(item)
                frames = cast(list[Frame], self._protocol.events_received())
                messages += filter(None, map(self._reassemble_fragment, frames))
            else:
                messages.append(item)
        self._flush_protocol()
        return messages

    def _reassemble_fragment(self, fragment: Frame) -> Message | None:
        if fragment.opcode not in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
            return None
        if fragment.opcode is not Opcode.CONT:
            self._fragments, self._fragments_are_text = bytearray(), fragment.opcode is Opcode.TEXT
        self._fragments += fragment.data
        if not fragment.fin:
            return None
        return (
            self._fragments.decode(errors="replace") if self._fragments_are_text else bytes(self._fragments)
        )

    def _detect_flood(self, age_ms: float) -> Fault | None:
        too_many = self._frame_count > _BURST_FRAMES + age_ms * _FRAMES_PER_MS
        if not too_many and self._byte_count <= _BURST_BYTES + age_ms * _BYTES_PER_MS:
            return None
        totals = (
            f"{self._frame_count:,} messages, {self._byte_count / 1e6:.0f} "
            f"MB in all, in {age_ms / 1000:.1f} s"
        )
        return Fault(f"the agent flooded the line with {totals}", fatal=True)

    def _flush_protocol(self) -> None:
        self._can_send = self._protocol.state is State.OPEN
        for data in self._protocol.data_to_send():
            if data and not self._transport.is_closing():
                self._transport.write(data)


def _check_handshake(protocol: ClientProtocol) -> None:
    error = protocol.handshake_exc
    if isinstance(error, InvalidStatus):
        raise classify_http_status(error.response.status_code, "the websocket request")
    if error:
        raise DialFailed(f"the agent did not open a websocket: {error}. Check `agent.url`.")


def _get_close_event(protocol: ClientProtocol) -> Event:
    if protocol.close_rcvd and protocol.close_rcvd.code in _NORMAL_CLOSE_CODES:
        return HangUp()
    if protocol.close_rcvd:
        return Fault(f"the agent closed the websocket with code {protocol.close_rcvd}", fatal=True)
    if protocol.parser_exc:
        return Fault(f"the agent broke the websocket protocol: {protocol.parser_exc}", fatal=True)
    return Fault("the connection dropped without a close frame, as in a crash", fatal=True)
