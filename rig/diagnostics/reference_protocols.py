"""The reference agent's side of each websocket protocol. The URL's path selects the protocol."""

import json
from base64 import b64decode, b64encode
from typing import Any
from urllib.parse import parse_qs, urlsplit
from uuid import uuid4

import numpy as np

from rig.diagnostics.ground_truth import FROM_MULAW, Pcm, to_mulaw

_SILENT_MULAW = b64encode(b"\xff" * 159)


def is_mulaw(transport: str, rate: int) -> bool:
    """Above 8 kHz, a carrier that has a choice streams PCM."""
    return (
        issubclass(serializer_class := SERIALIZERS.get(transport, Serializer), Twilio)
        and serializer_class.has_mulaw
        and rate == 8000
    )


class Serializer:
    """Plain PCM. The call id is the `call` query parameter."""

    stream_id = ""
    """The only part of an audio message that differs between calls."""

    def __init__(self, rate: int, path: str) -> None:
        self.rate = rate
        self.call_id = parse_qs(urlsplit(path).query).get("call", ["unnamed"])[0]
        self.replies: list[str] = []
        """Messages to send immediately."""

    def deserialize_audio(self, message: bytes) -> Pcm | None:
        return np.frombuffer(message, "<i2")

    def begin_reply(self) -> None:
        pass

    def serialize_audio(self, frame: Pcm) -> str | bytes:
        return frame.tobytes()

    def serialize_clear(self) -> str | bytes:
        return '{"type":"clear"}'


class Twilio(Serializer):
    has_mulaw = True
    call_field, stream_field = "callSid", "streamSid"

    def __init__(self, rate: int, path: str) -> None:
        super().__init__(rate, path)
        self.call_id = ""
        self.is_mulaw = self.has_mulaw and rate == 8000

    def deserialize_audio(self, message: bytes) -> Pcm | None:
        if self.is_mulaw and _SILENT_MULAW in message:
            return None  # skip parsing silence, which is most frames
        parsed = json.loads(message)
        if parsed["event"] == "start":
            self.call_id, self.stream_id = parsed["start"][self.call_field], parsed[self.stream_field]
        if parsed["event"] != "media":
            return None
        data = b64decode(parsed["media"]["payload"])
        return FROM_MULAW[np.frombuffer(data, np.uint8)] if self.is_mulaw else super().deserialize_audio(data)

    def encode_payload(self, frame: Pcm) -> str:
        return b64encode((to_mulaw(frame) if self.is_mulaw else frame).tobytes()).decode()

    def serialize_audio(self, frame: Pcm) -> str:
        return self.serialize_event("media", f',"media":{{"payload":"{self.encode_payload(frame)}"}}')

    def serialize_clear(self) -> str:
        return self.serialize_event("clear")

    def serialize_event(self, name: str, extra_json: str = "") -> str:
        return f'{{"event":"{name}","{self.stream_field}":"{self.stream_id}"{extra_json}}}'


class Telnyx(Twilio):
    call_field, stream_field = "call_control_id", "stream_id"


class Exotel(Twilio):
    has_mulaw = False
    call_field, stream_field = "call_sid", "stream_sid"


class Plivo(Twilio):
    call_field, stream_field = "callId", "streamId"

    def serialize_audio(self, frame: Pcm) -> str:
        content_type = "audio/x-mulaw" if self.is_mulaw else "audio/x-l16"
        media = {"contentType": content_type, "sampleRate": self.rate, "payload": self.encode_payload(frame)}
        return json.dumps({"event": "playAudio", "media": media})

    def serialize_clear(self) -> str:
        return self.serialize_event("clearAudio")


class Vonage(Serializer):
    """The call id is the `call` field of the first message."""

    def __init__(self, rate: int, path: str) -> None:
        super().__init__(rate, path)
        self.call_id = ""

    def deserialize_audio(self, message: bytes) -> Pcm | None:
        if not self.call_id:
            self.call_id = json.loads(message).get("call", "unnamed")
            return None
        return None if message.startswith(b'{"event"') else super().deserialize_audio(message)

    def serialize_audio(self, frame: Pcm) -> bytes:
        return frame.tobytes().ljust(self.rate // 25, b"\0")

    def serialize_clear(self) -> str:
        return '{"action":"clear"}'


class Pipecat(Serializer):
    """Hand-encoded protobuf. A tag is the field number times 8, plus 2 for a length-delimited field."""

    def deserialize_audio(self, message: bytes) -> Pcm | None:
        if message[0] != 0x12:
            return None
        size = self.rate // 25
        start = message.index(b"\x1a" + _encode_varint(size)) + 1 + len(_encode_varint(size))
        return super().deserialize_audio(message[start : start + size])

    def serialize_audio(self, frame: Pcm) -> bytes:
        body = (
            b"\x1a"
            + _encode_varint(frame.nbytes)
            + frame.tobytes()
            + b"\x20"
            + _encode_varint(self.rate)
            + b"\x28\x01"
        )
        return b"\x12" + _encode_varint(len(body)) + body

    def serialize_clear(self) -> bytes:
        return b"\x2a\x00"


def _encode_varint(value: int) -> bytes:
    septets = [value >> shift & 0x7F for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([*(septet | 0x80 for septet in septets[:-1]), septets[-1]])


class Realtime(Serializer):
    """OpenAI's Realtime protocol. Each reply is a separate conversation item."""

    def __init__(self, rate: int, path: str) -> None:
        super().__init__(rate, path)
        self._session: dict[str, Any] = {"type": "realtime"}
        self._received_sample_count = 0
        self.begin_reply()
        self.replies.append(_serialize_realtime_event("session.created", session=self._session))

    def deserialize_audio(self, message: bytes) -> Pcm | None:
        parsed = json.loads(message)
        if parsed["type"] == "session.update":
            self._session |= parsed["session"]
            self.replies.append(_serialize_realtime_event("session.updated", session=self._session))
        if parsed["type"] != "input_audio_buffer.append":
            return None
        samples = np.frombuffer(b64decode(parsed["audio"]), "<i2")
        self._received_sample_count += len(samples)
        return samples

    def begin_reply(self) -> None:
        self.stream_id = uuid4().hex

    def serialize_audio(self, frame: Pcm) -> str:
        ids = {"response_id": f"resp_{self.stream_id}", "item_id": f"item_{self.stream_id}"}
        delta = b64encode(frame.tobytes()).decode()
        return _serialize_realtime_event(
            "response.output_audio.delta", **ids, output_index=0, content_index=0, delta=delta
        )

    def serialize_clear(self) -> str:
        at_ms = self._received_sample_count * 1000 // self.rate
        return _serialize_realtime_event(
            "input_audio_buffer.speech_started", audio_start_ms=at_ms, item_id="item_caller"
        )


def _serialize_realtime_event(event_type: str, **fields: object) -> str:
    return json.dumps({"type": event_type, "event_id": "event_1", **fields})


SERIALIZERS: dict[str, type[Serializer]] = {"pcm": Serializer} | {
    serializer_class.__name__.lower(): serializer_class
    for serializer_class in (Twilio, Telnyx, Plivo, Exotel, Vonage, Pipecat, Realtime)
}
