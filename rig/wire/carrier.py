"""Base classes for telephone carriers, and detection of an agent that uses another transport's protocol.

To add a carrier, subclass `MediaStreamDialect` (JSON with base64 audio) or `CarrierDialect`, then `Webhook`
and `Carrier`, in one new module, and list the `Carrier` subclass in `registry`. `exotel` is a short example.
"""

import re
from abc import abstractmethod
from binascii import b2a_base64
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, ClassVar
from uuid import uuid4

import numpy as np

from rig.audio.codecs import SampleCodec
from rig.wire.dialect import Dialect, WebSocketTransport, from_json, to_json
from rig.wire.events import Clear, Event, Fault, HangUp, Mark, Transfer
from rig.wire.transport import Dial, Route, SetupError
from rig.wire.webhook import AudioFormat, StreamSettings, Webhook, describe_wrong_transport, is_webhook
from rig.wire.websocket import Message

_PCM_PROBE_BYTES = 320
_MAX_MEAN_SAMPLE_DELTA = 4000
"""Upper bound of the mean difference between speech samples. Mu-law or junk read as PCM far exceeds it."""

# The tag of one of the five members of pipecat's `Frame`, its length as a varint, and its first field's tag.
# Matching the header avoids importing protobuf (about 60 ms) during a call on another transport.
_PIPECAT_HEADER = re.compile(
    rb"[\x0a\x12\x1a\x22\x2a]([\x80-\xff]{0,4}[\x00-\x7f])(?=[\x08\x0a\x12\x1a\x20\x28]|\Z)"
)
_MISMATCH_HINTS = {
    "telnyx": " If it was written for this one, its messages lack the stream's id.",
    "vonage": " For plain PCM with no carrier, set `transport: pcm`.",
}


def detect_message_transport(message: Message) -> str | None:
    if isinstance(message, bytes):
        if _is_pipecat_frame(message):
            return "pipecat"
        return "vonage" if _is_pcm(message) else None
    match from_json(message):
        case {"event": "playAudio" | "clearAudio" | "checkpoint"}:
            return "plivo"
        case {"event": "media" | "mark" | "clear", "stream_sid": _}:
            return "exotel"
        case {"event": "media" | "mark" | "clear", "streamSid": _}:
            return "twilio"
        case {"event": "media", "media": {"payload": str()}}:
            return "telnyx"
        case {"action": "clear" | "notify"}:
            return "vonage"
        case {"type": "session.created", "session": _}:
            return "realtime"
    return None


def _is_pipecat_frame(message: bytes) -> bool:
    if not (header := _PIPECAT_HEADER.match(message)):
        return False
    body_bytes = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(header[1]))
    return header.end() + body_bytes == len(message)


def _is_pcm(message: bytes) -> bool:
    if len(message) < _PCM_PROBE_BYTES or len(message) % 2:
        return False
    samples = np.frombuffer(message[:_PCM_PROBE_BYTES], "<i2").astype(int)
    return not samples.any() or bool(0 < np.abs(np.diff(samples)).mean() < _MAX_MEAN_SAMPLE_DELTA)


class ProviderDialect(Dialect):
    """A dialect that reports a setup fault if the agent's first messages are in another protocol."""

    name: ClassVar[str]
    """The value of `agent.transport`."""
    confusable_transports: ClassVar[tuple[str, ...]] = ()
    """Transports that protocol detection may return for this dialect's messages, or for common bugs."""
    stream_id = ""
    _is_protocol_confirmed = _has_received_message = False

    @abstractmethod
    def deserialize_message(self, message: Message) -> Sequence[Event]: ...

    def read(self, message: Message) -> Sequence[Event]:
        if not self._is_protocol_confirmed:
            self._has_received_message = True
            detected = detect_message_transport(message)
            # An agent that echoes `stream_id` has parsed the handshake, whatever it names the field.
            echoes_stream_id = self.stream_id and isinstance(message, str) and self.stream_id in message
            if detected == self.name or detected in self.confusable_transports or echoes_stream_id:
                self._is_protocol_confirmed = True
            elif detected:
                return (
                    Fault(
                        describe_wrong_transport(detected, self.name) + _MISMATCH_HINTS.get(detected, ""),
                        is_setup=True,
                    ),
                )
        return self.deserialize_message(message)

    def ending(self, event: Event) -> Sequence[Event]:
        if self._has_received_message:
            return (event,)
        hint = f"the agent left before sending anything. If it does not speak {self.name}, change `transport`"
        return Fault(hint), event


WEBHOOK_OPTIONS = frozenset({"webhook_method", "allow_origins", "keep_origin"})
DTMF_DURATION_MS = 120

_STREAM_OPTION = "answered_stream"
_INVALID_SIZE_THRESHOLD = 5


class CarrierDialect(ProviderDialect):
    formats: ClassVar[tuple[AudioFormat, ...]]
    """Supported audio formats, the default first."""

    def __init__(self, dial: Dial, codec: SampleCodec) -> None:
        super().__init__(dial, codec)
        self.format = self.filter_formats(dial)[0]
        self.webhook_stream: StreamSettings | None = dial.options.get(_STREAM_OPTION)
        """The stream settings from the webhook's response. None if `agent.url` is a websocket."""
        self._invalid_size_count = 0

    @classmethod
    def filter_formats(cls, dial: Dial) -> list[AudioFormat]:
        return [
            audio_format
            for audio_format in cls.formats
            if dial.codec in (None, audio_format.name) and dial.sample_rate in (None, audio_format.rate)
        ]

    def ending(self, event: Event) -> Sequence[Event]:
        if event == HangUp() and self.webhook_stream and self.webhook_stream.transfer_to is not None:
            event = Transfer(self.webhook_stream.transfer_to)
        return super().ending(event)

    def check_chunk_size(self, *, is_valid: bool, error_message: str) -> list[Event]:
        """Report only consecutive chunks of invalid size, since the last chunk of a reply may be short."""
        self._invalid_size_count = 0 if is_valid else self._invalid_size_count + 1
        return [Fault(error_message)] if self._invalid_size_count == _INVALID_SIZE_THRESHOLD else []


class Carrier(WebSocketTransport):
    dialect: type[CarrierDialect]
    webhook: Webhook
    schemes = ("ws", "wss", "http", "https")
    start_has_numbers: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.codecs = tuple(dict.fromkeys(audio_format.name for audio_format in cls.dialect.formats))
        cls.sample_rates = tuple(dict.fromkeys(audio_format.rate for audio_format in cls.dialect.formats))

    def check(self, dial: Dial) -> str | None:
        if self.dialect.filter_formats(dial):
            return None
        return f"{self._describe_formats()}. Change `codec` or `sample_rate`, or leave one of them out."

    def rate(self, dial: Dial) -> int:
        return self.dialect.filter_formats(dial)[0].rate

    def codec(self, dial: Dial) -> SampleCodec:
        return self.dialect.filter_formats(dial)[0].create_codec()

    async def route(self, dial: Dial) -> Route:
        if not is_webhook(dial.url):
            # This carrier's handshake has no phone numbers, so pass them where pipecat reads them.
            numbers = {"from_number": dial.from_number, "to_number": dial.to_number}
            return Route(
                dial if self.start_has_numbers else replace(dial, parameters=numbers | dial.parameters)
            )
        route, stream = await self.webhook.resolve_stream(dial, self.dialect.name)
        for requested_format in filter(None, (stream.format, stream.reply_format)):
            if requested_format not in self.dialect.formats:
                raise SetupError(
                    f"the webhook requests {requested_format}, but {self._describe_formats()}. "
                    "Request one of those formats."
                )
        if stream.format not in (None, caller_format := self.dialect.filter_formats(dial)[0]):
            assert stream.format
            raise SetupError(
                f"the webhook requests {stream.format}, but the caller's "
                f"audio is encoded as {caller_format}. " + stream.format.describe_settings()
            )
        parameters, options = stream.parameters | dial.parameters, dial.options | {_STREAM_OPTION: stream}
        route.dial = replace(route.dial, parameters=parameters, options=options)
        return route

    def _describe_formats(self) -> str:
        return f"the {self.dialect.name} transport carries {', '.join(map(str, self.dialect.formats))}"


JsonObject = dict[str, Any]


class MediaStreamDialect(CarrierDialect):
    """JSON messages with base64 audio, modelled on Twilio's Media Streams."""

    id_field: ClassVar[str]
    sequence_field: ClassVar[str] = "sequence_number"
    media_event: ClassVar[str] = "media"
    mark_event: ClassVar[str] = "mark"
    clear_event: ClassVar[str] = "clear"

    def __init__(self, dial: Dial, codec: SampleCodec) -> None:
        super().__init__(dial, codec)
        self.stream_id = str(uuid4())
        self.sequence = count(1)
        self.chunk_count = 0

    def played(self, mark: str) -> Sequence[Message]:
        return (self.serialize_event("mark", {"name": mark}),)

    def serialize_event(self, name: str, body: object, **extra_fields: object) -> str:
        sequence = str(next(self.sequence))
        return to_json(
            {
                "event": name,
                self.sequence_field: sequence,
                name: body,
                self.id_field: self.stream_id,
                **extra_fields,
            }
        )

    def deserialize_message(self, message: Message) -> Sequence[Event]:
        parsed = from_json(message)
        match parsed:
            case {"event": self.media_event, "media": {"payload": str(payload)}}:
                return self.validate_message(parsed, self.read_payload(parsed["media"], payload))
            case {"event": self.mark_event} if isinstance(name := self.get_mark_name(parsed), str):
                return self.validate_message(parsed, [Mark(name)])
            case {"event": self.clear_event}:
                return self.validate_message(parsed, [Clear()])
        return self.read_unknown_message(message)

    def read_payload(self, media: JsonObject, payload: str) -> list[Event]:
        return self.read_base64_audio(payload)

    def get_mark_name(self, message: JsonObject) -> object:
        return mark.get("name") if isinstance(mark := message.get("mark"), dict) else None

    @abstractmethod
    def validate_message(self, message: JsonObject, events: list[Event]) -> Sequence[Event]:
        """Check a parsed message against the carrier's rules. Returns `events` with any faults."""

    def read_unknown_message(self, message: Message) -> Sequence[Event]:
        return (Fault(self.describe_unknown_message(message), unusable=True),)

    def describe_unknown_message(self, message: Message) -> str:
        if isinstance(message, bytes):
            return f"a binary message, where {self.name.title()} takes JSON text"
        event_names = f"{self.media_event}, {self.mark_event} or {self.clear_event}"
        return f"expected a {event_names} message, got {message!r:.100}"

    def describe_wrong_id(self, message: JsonObject) -> str:
        received_id = message.get(self.id_field)
        return f"a {message['event']} message has the {self.id_field} {received_id!r:.50}, not this stream's"


def to_base64(audio: bytes) -> str:
    return b2a_base64(audio, newline=False).decode()
