"""`Dialect`, a provider's sans-I/O serializer, and the websocket transport that runs any dialect."""

from abc import ABC, abstractmethod
from binascii import a2b_base64
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, cast

import orjson

from rig.audio.codecs import SampleCodec
from rig.wire.events import Audio, Event, Fault, Listener
from rig.wire.transport import AudioTransport, Dial, Line, get_tls_context, parse_origin
from rig.wire.websocket import Message, WebSocket


class Dialect(ABC):
    """Serializer for one call. `read*` and `ending` return events; other hooks return messages to send."""

    def __init__(self, dial: Dial, codec: SampleCodec) -> None:
        self.dial = dial
        self.codec = codec
        self.replies: list[Message] = []
        """Messages to send immediately. `read` appends here when an incoming message needs a response."""
        self._trailing_byte = b""

    def headers(self) -> Mapping[str, str]:
        """Return extra headers for the websocket's HTTP request."""
        return {}

    def opening(self) -> Sequence[Message]:
        return ()

    @abstractmethod
    def audio(self, frame: bytes) -> Sequence[Message]: ...

    def key(self, key: str) -> Sequence[Message]:
        raise NotImplementedError

    def played(self, mark: str) -> Sequence[Message]:
        return ()

    def cleared(self, marks: list[str], dropped_ms: float) -> Sequence[Message]:
        return [message for mark in marks for message in self.played(mark)]

    def answer_tool(self, request_id: str, output: str) -> Sequence[Message]:
        raise NotImplementedError

    def closing(self) -> Sequence[Message]:
        return ()

    @abstractmethod
    def read(self, message: Message) -> Sequence[Event]: ...

    def read_all(self, messages: list[Message]) -> list[Event]:
        """Deserialize a batch of messages that arrived together."""
        return [event for message in messages for event in self.read(message)]

    def ending(self, event: Event) -> Sequence[Event]:
        """Map the event that ended the connection to the events to report."""
        return (event,)

    def read_audio(self, payload: bytes) -> list[Event]:
        pcm = self._trailing_byte + self.codec.decode(payload)
        aligned_length = len(pcm) & ~1
        self._trailing_byte = pcm[aligned_length:]
        events: list[Event] = [Audio(pcm[:aligned_length], self.codec.rate)]
        if payload.startswith(b"RIFF") and payload.startswith(b"WAVE", 8):
            events.append(Fault("the audio has a WAV header in it, which plays as a click", "audio_header"))
        return events

    def read_base64_audio(self, payload: str) -> list[Event]:
        try:
            return self.read_audio(a2b_base64(payload, strict_mode=True))
        except ValueError:
            return [Fault(f"an audio payload is not base64: {payload!r:.60}", unusable=True)]


def to_json(message: object) -> str:
    return orjson.dumps(message).decode()


def from_json(message: Message) -> Any:
    """Parse a text message. Returns None for a binary message or invalid JSON."""
    try:
        return orjson.loads(message) if isinstance(message, str) else None
    except orjson.JSONDecodeError:
        return None


class WebSocketTransport(AudioTransport):
    dialect: type[Dialect]

    @abstractmethod
    def codec(self, dial: Dial) -> SampleCodec: ...

    def warm_up(self, dial: Dial) -> None:
        if parse_origin(dial.url).secure:
            get_tls_context(dial.ca_file)

    async def connect(self, dial: Dial) -> Line:
        dialect = self.dialect(dial, self.codec(dial))
        return DialectConnection(await WebSocket.open(dial, {**dialect.headers(), **dial.headers}), dialect)


class DialectConnection(Line):
    def __init__(self, socket: WebSocket, dialect: Dialect) -> None:
        self._socket = socket
        self._dialect = dialect

    def start(self, listener: Listener) -> None:
        def on_messages(messages: list[Message], close_event: Event | None, arrived_ms: float) -> None:
            events = self._dialect.read_all(messages)
            if replies := self._dialect.replies:
                self._send_messages(replies)
                replies.clear()
            for event in _merge_audio_events(events) if len(events) > 1 else events:
                listener(event, arrived_ms)
            for event in self._dialect.ending(close_event) if close_event else ():
                listener(event, arrived_ms)

        self._send_messages(self._dialect.opening())
        self._socket.listen(on_messages)

    def send_audio(self, frame: bytes) -> None:
        for message in self._dialect.audio(frame):
            self._socket.send(message)

    def press(self, key: str) -> None:
        self._send_messages(self._dialect.key(key))

    def played(self, mark: str) -> None:
        self._send_messages(self._dialect.played(mark))

    def cleared(self, marks: list[str], dropped_ms: float) -> None:
        self._send_messages(self._dialect.cleared(marks, dropped_ms))

    def answer_tool(self, request_id: str, output: str) -> None:
        self._send_messages(self._dialect.answer_tool(request_id, output))

    async def close(self) -> None:
        self._send_messages(self._dialect.closing())
        await self._socket.close()

    def _send_messages(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._socket.send(message)


def _merge_audio_events(events: list[Event]) -> Iterator[Event]:
    """Merge consecutive `Audio` events of the same rate, so that playout enqueues a burst once."""
    for rate, group in groupby(events, key=lambda event: event.rate if isinstance(event, Audio) else 0):
        if rate:
            yield Audio(b"".join([cast(Audio, event).pcm for event in group]), rate)
        else:
            yield from group
