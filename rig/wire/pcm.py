"""The `pcm` transport: raw 16-bit PCM in binary websocket messages."""

from collections.abc import Sequence
from dataclasses import replace

from rig.audio.codecs import Pcm16
from rig.wire.carrier import ProviderDialect
from rig.wire.dialect import WebSocketTransport, from_json
from rig.wire.events import Clear, Event
from rig.wire.transport import Dial, Route
from rig.wire.webhook import add_query
from rig.wire.websocket import Message


class PcmDialect(ProviderDialect):
    name = "pcm"
    confusable_transports = ("vonage",)

    def audio(self, frame: bytes) -> Sequence[Message]:
        return (frame,)

    def deserialize_message(self, message: Message) -> Sequence[Event]:
        if isinstance(message, bytes):
            return self.read_audio(message)
        match from_json(message):
            case {"type": "clear"} | {"event": "clear"}:
                return (Clear(),)
        return ()  # no standard defines other text messages, so they are ignored


class Pcm(WebSocketTransport):
    dialect = PcmDialect
    sample_rates = (16000, 8000, 22050, 24000, 32000, 44100, 48000)
    keys = "tones"

    def codec(self, dial: Dial) -> Pcm16:
        return Pcm16(self.rate(dial))

    async def route(self, dial: Dial) -> Route:
        return Route(replace(dial, url=add_query(dial.url, dial.parameters)))
