"""The `telnyx` transport: a bidirectional media stream in `rtp` mode, and its TeXML webhook."""

from collections.abc import Sequence
from datetime import UTC, datetime
from secrets import token_urlsafe
from uuid import UUID, uuid4
from xml.etree.ElementTree import Element

from rig.audio.codecs import FRAME_MS, SampleCodec
from rig.wire.carrier import WEBHOOK_OPTIONS, Carrier, JsonObject, MediaStreamDialect, to_base64
from rig.wire.dialect import to_json
from rig.wire.events import Audio, Event, Fault
from rig.wire.transport import Dial, Route, SetupError
from rig.wire.webhook import (
    L16_8K,
    L16_16K,
    L16_24K,
    PCMA,
    PCMU,
    AudioFormat,
    MarkupWebhook,
    StreamSettings,
    parse_sample_rate,
    parse_stream_element,
)
from rig.wire.websocket import Message

USER_ID = str(UUID(int=0))

_FORMATS_BY_NAME = {audio_format.name: audio_format for audio_format in (PCMU, PCMA, L16_16K)}
_MIN_CHUNK_MS, _MAX_CHUNK_MS = 20, 30_000


class TelnyxDialect(MediaStreamDialect):
    name = "telnyx"
    formats = (PCMU, PCMA, L16_16K, L16_8K, L16_24K)
    id_field = "stream_id"

    def __init__(self, dial: Dial, codec: SampleCodec) -> None:
        super().__init__(dial, codec)
        # Each direction has its own codec. `self.codec` decodes the agent's audio.
        reply_format = (
            self.webhook_stream.reply_format
            if self.webhook_stream
            else _FORMATS_BY_NAME.get(dial.options.get("reply_codec", ""))
        )
        if reply_format:
            self.codec = reply_format.create_codec()

    def opening(self) -> Sequence[Message]:
        start = {
            "user_id": USER_ID,
            "call_control_id": self.dial.call_id,
            "call_session_id": str(uuid4()),
            "from": self.dial.from_number,
            "to": self.dial.to_number,
            "custom_parameters": self.dial.parameters,
            "media_format": {
                "encoding": self.format.name.upper(),
                "sample_rate": self.format.rate,
                "channels": 1,
            },
        }
        return to_json({"event": "connected", "version": "1.0.0"}), self.serialize_event("start", start)

    def audio(self, frame: bytes) -> Sequence[Message]:
        self.chunk_count += 1
        position = {"chunk": str(self.chunk_count), "timestamp": str((self.chunk_count - 1) * FRAME_MS)}
        return (self.serialize_event("media", {"track": "inbound", **position, "payload": to_base64(frame)}),)

    def key(self, key: str) -> Sequence[Message]:
        return (
            self.serialize_event(
                "dtmf", {"digit": key}, occurred_at=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
            ),
        )

    def closing(self) -> Sequence[Message]:
        return (self.serialize_event("stop", {"user_id": USER_ID, "call_control_id": self.dial.call_id}),)

    def validate_message(self, message: JsonObject, events: list[Event]) -> Sequence[Event]:
        match events[0]:
            case Fault(message=error_message):
                self._send_error(100004, "invalid_media", error_message)
            case Audio(pcm=pcm, rate=rate):
                length_ms = len(pcm) * 500 / rate
                if length_ms > _MAX_CHUNK_MS:
                    events.append(Fault("a media message holds more than Telnyx's limit of 30 s"))
                error_message = "media messages hold less than Telnyx's minimum of 20 ms"
                events += self.check_chunk_size(
                    is_valid=length_ms >= _MIN_CHUNK_MS, error_message=error_message
                )
        return events

    def read_unknown_message(self, message: Message) -> Sequence[Event]:
        self._send_error(100003, "malformed_frame", self.describe_unknown_message(message))
        return super().read_unknown_message(message)

    def _send_error(self, code: int, title: str, detail: str) -> None:
        payload = {"code": code, "title": title, "detail": detail}
        self.replies.append(to_json({"event": "error", "stream_id": self.stream_id, "payload": payload}))


class TelnyxWebhook(MarkupWebhook):
    """Requests are unsigned, since only Telnyx has the private key."""

    language = "TeXML"
    stream_verb = '<Stream bidirectionalMode="rtp">'

    def build_fields(self, dial: Dial) -> dict[str, str]:
        call = {"AccountSid": USER_ID, "CallSid": dial.call_id, "CallStatus": "ringing"}
        return call | {"Direction": "inbound", "From": dial.from_number, "To": dial.to_number}

    def parse_stream(
        self, verb: Element, later_verbs: Sequence[Element], route: Route
    ) -> StreamSettings | None:
        element = verb.find("Stream") if verb.tag in ("Connect", "Start") else None
        if element is None or not (mode := element.get("bidirectionalMode")):
            return None
        if mode.lower() != "rtp":
            fix = 'Use bidirectionalMode="rtp".'
            raise SetupError(f"the webhook requests {mode!r:.20} mode, which is not supported. {fix}")
        stream = parse_stream_element(verb, element, later_verbs)
        reply_codec = element.get("bidirectionalCodec", "PCMU").lower()
        default_format = _get_format(reply_codec)
        stream.reply_format = AudioFormat(
            reply_codec, parse_sample_rate(element.get("bidirectionalSamplingRate"), default_format.rate)
        )
        if (name := element.get("codec", "default").lower()) != "default":
            stream.format = stream.reply_format if name == reply_codec else _get_format(name)
        return stream


def _get_format(name: str) -> AudioFormat:
    return _FORMATS_BY_NAME.get(name, AudioFormat(name, 8000))


class Telnyx(Carrier):
    dialect = TelnyxDialect
    webhook = TelnyxWebhook()
    options = WEBHOOK_OPTIONS | {"options"}
    start_has_numbers = True

    def check(self, dial: Dial) -> str | None:
        if (reply_codec := dial.options.get("reply_codec", "pcmu")) not in self.codecs:
            return f"`options.reply_codec` is {reply_codec!r:.40}. Use one of: {', '.join(self.codecs)}."
        return super().check(dial)

    def new_call_id(self) -> str:
        return f"v3:{token_urlsafe(40)}"
