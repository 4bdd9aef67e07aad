"""The `pipecat` transport: protobuf frames on a websocket, and the RTVI messages that SmallWebRTC shares."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any
from uuid import uuid4

import numpy as np

from rig.audio.codecs import Pcm16
from rig.wire.carrier import ProviderDialect
from rig.wire.dialect import WebSocketTransport, from_json, to_json
from rig.wire.events import Audio, Clear, Event, Fault
from rig.wire.transport import Dial, Route
from rig.wire.webhook import add_query
from rig.wire.websocket import Message

# pipecat's frames.proto: each message's fields, numbered from 1. Strings are declared as bytes and integers
# as uint64, so that invalid UTF-8 or an oversized value reaches validation unchanged.
_FRAME_SCHEMA = {
    "IgnoredFrame": {},
    "AudioRawFrame": {
        "id": "uint64",
        "name": "bytes",
        "audio": "bytes",
        "sample_rate": "uint64",
        "num_channels": "uint64",
        "pts": "uint64",
    },
    "MessageFrame": {"data": "bytes"},
    "Frame": {
        "text": "IgnoredFrame",
        "audio": "AudioRawFrame",
        "transcription": "IgnoredFrame",
        "message": "MessageFrame",
        "interruption": "IgnoredFrame",
    },
}
_PLAYABLE_RATES, _PLAYABLE_CHANNELS = range(8000, 96_001), range(1, 9)


def serialize_client_ready() -> str:
    return _serialize_rtvi_message("client-ready", {"version": "2.3.0", "about": {"library": "voicerig"}})


def serialize_dtmf(digit: str) -> str:
    return _serialize_rtvi_message("dtmf", {"buttons": [digit]})


def parse_rtvi_fault(message: str | bytes) -> Fault | None:
    """Return the fault in an RTVI error message. Other RTVI messages are self-reports, not evidence."""
    match from_json(message):
        case {"label": "rtvi-ai", "type": "error-response", "data": {"error": str(error)}}:
            return Fault(f"the agent refused an RTVI message: {error!r:.200}")
        case {"label": "rtvi-ai", "type": "error", "data": {"error": str(error), "fatal": True}}:
            return Fault(f"the agent reported a fatal error: {error!r:.200}", fatal=True)
    return None


def _serialize_rtvi_message(message_type: str, data: object) -> str:
    return to_json({"label": "rtvi-ai", "type": message_type, "id": str(uuid4()), "data": data})


@cache
def _load_frame_class() -> Any:
    """Build pipecat's `Frame` message class, without importing pipecat, which takes seconds.

    A private descriptor pool avoids a clash with pipecat's descriptors when both are in one process.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="frames.proto", syntax="proto2")  # for field presence
    for message_name, fields in _FRAME_SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, (name, type_name) in enumerate(fields.items(), start=1):
            field = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
            if type_name in _FRAME_SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = field.Type.Value(f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Frame"))


def _serialize_frame(**member: dict[str, object]) -> Sequence[Message]:
    return (_load_frame_class()(**member).SerializeToString(),)


def _parse_frame(message: Message) -> tuple[str, Any] | None:
    """Return the name and value of a frame's member. None unless `message` is a frame with one member."""
    from google.protobuf.message import DecodeError

    try:
        members = _load_frame_class().FromString(message).ListFields() if isinstance(message, bytes) else []
    except DecodeError:
        return None
    return (members[0][0].name, members[0][1]) if len(members) == 1 else None


class PipecatDialect(ProviderDialect):
    name = "pipecat"

    def opening(self) -> Sequence[Message]:
        return _serialize_frame(message={"data": serialize_client_ready().encode()})

    def audio(self, frame: bytes) -> Sequence[Message]:
        return _serialize_frame(audio={"audio": frame, "sample_rate": self.codec.rate, "num_channels": 1})

    def key(self, key: str) -> Sequence[Message]:
        return _serialize_frame(message={"data": serialize_dtmf(key).encode()})

    def deserialize_message(self, message: Message) -> Sequence[Event]:
        match _parse_frame(message):
            case "audio", frame:
                return (_read_audio(frame),)
            case "interruption", _:
                return (Clear(),)
            case "message", frame:
                fault = parse_rtvi_fault(frame.data.decode(errors="replace"))
                return (fault,) if fault else ()
            case "text" | "transcription", _:
                return ()  # the agent's own transcript is not evidence
        return (
            Fault(f"expected one of pipecat's protobuf frames, got {message[:100]!r:.100}", unusable=True),
        )


def _has_mistyped_field(frame: Any) -> bool:
    """protobuf parses a field of the wrong wire type as an unknown field, and leaves the known one unset."""
    if all(map(frame.HasField, ("audio", "sample_rate", "num_channels"))):
        return False
    size = frame.ByteSize()
    frame.DiscardUnknownFields()
    return bool(frame.ByteSize() != size)


def _read_audio(frame: Any) -> Event:
    if _has_mistyped_field(frame):
        return Fault("an audio frame has a field of the wrong type", unusable=True)
    pcm, rate = frame.audio, frame.sample_rate
    channels = frame.num_channels if frame.HasField("num_channels") else 1
    if rate not in _PLAYABLE_RATES or channels not in _PLAYABLE_CHANNELS:
        return Fault(f"an audio frame cannot be played: {rate} Hz, {channels} channels", unusable=True)
    if pcm.startswith(b"RIFF") and pcm.startswith(b"WAVE", 8):
        pcm = pcm[12:].partition(b"data")[2][4:]  # pipecat's `add_wav_header` prefixes every frame
    pcm = pcm[: len(pcm) - len(pcm) % (2 * channels)]
    if channels > 1:
        pcm = np.frombuffer(pcm, "<i2").reshape(-1, channels).mean(axis=1).astype("<i2").tobytes()
    return Audio(pcm, rate)


class Pipecat(WebSocketTransport):
    dialect = PipecatDialect
    sample_rates = (16000, 8000, 22050, 24000, 32000, 44100, 48000)

    def codec(self, dial: Dial) -> Pcm16:
        return Pcm16(self.rate(dial))

    def warm_up(self, dial: Dial) -> None:
        super().warm_up(dial)
        _load_frame_class()

    async def route(self, dial: Dial) -> Route:
        return Route(replace(dial, url=add_query(dial.url, dial.parameters)))
