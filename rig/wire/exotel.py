"""The `exotel` transport: the Voicebot applet's stream and its dynamic URL webhook."""

from collections.abc import Sequence
from dataclasses import replace
from secrets import token_hex
from urllib.parse import parse_qsl

from rig.audio.codecs import FRAME_MS, SampleCodec
from rig.wire.carrier import (
    DTMF_DURATION_MS,
    WEBHOOK_OPTIONS,
    Carrier,
    JsonObject,
    MediaStreamDialect,
    to_base64,
)
from rig.wire.dialect import from_json, to_json
from rig.wire.events import Audio, Event, Fault
from rig.wire.transport import Dial, DialFailed, Route
from rig.wire.webhook import (
    L16_8K,
    L16_16K,
    L16_24K,
    AudioFormat,
    StreamSettings,
    Webhook,
    add_query,
    is_webhook,
    parse_sample_rate,
)
from rig.wire.websocket import Message

ACCOUNT_SID = "voicerig"
CHUNK_MS = 100
"""Caller audio is buffered into chunks of this duration. Measured latency includes the buffering."""

_RATE_KEY = "sample-rate"
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES, _CHUNK_STEP_BYTES = 3200, 100_000, 320
_MAX_PARAMETERS, _MAX_PARAMETER_CHARACTERS = 3, 256


class ExotelDialect(MediaStreamDialect):
    name = "exotel"
    formats = (L16_8K, L16_16K, L16_24K)
    id_field = "stream_sid"

    def __init__(self, dial: Dial, codec: SampleCodec) -> None:
        super().__init__(dial, codec)
        self._buffered_frames: list[bytes] = []
        self._call_fields = {"call_sid": dial.call_id, "account_sid": ACCOUNT_SID}

    def opening(self) -> Sequence[Message]:
        start = {
            "stream_sid": self.stream_id,
            **self._call_fields,
            "from": self.dial.from_number,
            "to": self.dial.to_number,
            "custom_parameters": _parse_stream_url(self.dial.url).parameters | self.dial.parameters,
            "media_format": {
                "encoding": "audio/x-raw",
                "sample_rate": str(self.format.rate),
                "bit_rate": "16",
            },
        }
        return to_json({"event": "connected"}), self.serialize_event("start", start)

    def audio(self, frame: bytes) -> Sequence[Message]:
        self._buffered_frames.append(frame)
        if len(self._buffered_frames) * FRAME_MS < CHUNK_MS:
            return ()
        payload, self._buffered_frames = to_base64(b"".join(self._buffered_frames)), []
        self.chunk_count += 1
        media = {
            "chunk": str(self.chunk_count),
            "timestamp": str(self.chunk_count * CHUNK_MS),
            "payload": payload,
        }
        return (self.serialize_event("media", media),)

    def key(self, key: str) -> Sequence[Message]:
        return (self.serialize_event("dtmf", {"digit": key, "duration": str(DTMF_DURATION_MS)}),)

    def closing(self) -> Sequence[Message]:
        return (self.serialize_event("stop", self._call_fields | {"reason": "callended"}),)

    def validate_message(self, message: JsonObject, events: list[Event]) -> Sequence[Event]:
        if isinstance(audio := events[0], Audio):
            size = len(audio.pcm)
            if size > _MAX_CHUNK_BYTES:
                events.append(Fault("a media message is over Exotel's limit of 100,000 bytes"))
            events += self.check_chunk_size(
                is_valid=size >= _MIN_CHUNK_BYTES and size % _CHUNK_STEP_BYTES == 0,
                error_message=(
                    f"Exotel asks for 3,200 bytes of audio or more, in steps of 320, and got {size:,}"
                ),
            )
        if message.get(self.id_field) != self.stream_id:
            events.append(Fault(self.describe_wrong_id(message)))
        return events


def _parse_stream_url(url: str) -> StreamSettings:
    """Exotel passes all stream settings in the URL's query."""
    parameters = dict(parse_qsl(url.partition("#")[0].partition("?")[2], keep_blank_values=True))
    return StreamSettings(
        url, parameters, AudioFormat("l16", parse_sample_rate(parameters.pop(_RATE_KEY, None)))
    )


class ExotelWebhook(Webhook):
    default_method = "GET"

    def build_fields(self, dial: Dial) -> dict[str, str]:
        numbers = {"From": dial.from_number, "To": dial.to_number}
        aliases = {f"Call{name}": number for name, number in numbers.items()}
        return {"CallSid": dial.call_id, "Direction": "incoming", **numbers, **aliases}

    def parse_response(self, body: bytes, route: Route) -> StreamSettings:
        text = body.decode(errors="replace").strip()
        match from_json(text) or text:
            case {"url": str(url)}:
                stream = _parse_stream_url(url)
            case str(url) if url.startswith(("ws://", "wss://")):
                stream = _parse_stream_url(url)
            case _:
                raise DialFailed(f'the webhook\'s answer is not {{"url": "wss://…"}}: {body[:80]!r}')
        character_count = sum(len(name + value) for name, value in stream.parameters.items())
        if len(stream.parameters) > _MAX_PARAMETERS or character_count > _MAX_PARAMETER_CHARACTERS:
            route.faults.append(Fault("the stream's URL is over Exotel's 3 parameters or 256 characters"))
        return stream


class Exotel(Carrier):
    dialect = ExotelDialect
    webhook = ExotelWebhook()
    options = WEBHOOK_OPTIONS
    start_has_numbers = True

    def check(self, dial: Dial) -> str | None:
        if _has_rate_parameter(dial.url) and (url_format := _parse_stream_url(dial.url).format) != (
            "l16",
            self.rate(dial),
        ):
            return (
                f"`url` requests {url_format}. "
                f"Set `sample_rate` and the URL's `{_RATE_KEY}` to the same value."
            )
        return super().check(dial)

    def new_call_id(self) -> str:
        return token_hex(16)

    async def route(self, dial: Dial) -> Route:
        if not (is_webhook(dial.url) or _has_rate_parameter(dial.url) or self.rate(dial) == L16_8K.rate):
            dial = replace(dial, url=add_query(dial.url, {_RATE_KEY: str(self.rate(dial))}))
        return await super().route(dial)


def _has_rate_parameter(url: str) -> bool:
    return not is_webhook(url) and f"{_RATE_KEY}=" in url
