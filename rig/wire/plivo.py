"""The `plivo` transport: a bidirectional audio stream and its signed answer webhook."""

import hmac
import re
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from secrets import randbelow
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree.ElementTree import Element

from rig.audio.codecs import FRAME_MS, SampleCodec
from rig.wire.carrier import WEBHOOK_OPTIONS, Carrier, JsonObject, MediaStreamDialect, to_base64
from rig.wire.dialect import from_json, to_json
from rig.wire.events import Event, Fault
from rig.wire.transport import Dial, Route
from rig.wire.webhook import (
    L16_8K,
    L16_16K,
    PCMU,
    MarkupWebhook,
    StreamSettings,
    find_transfer_target,
    parse_content_type,
    parse_sample_rate,
)
from rig.wire.websocket import Message

ACCOUNT_ID = "MA" + "0" * 18

_MAX_PAYLOAD_CHARACTERS = 64 * 1024


def build_signature_headers(token: str | None, url: str, form: Mapping[str, str]) -> dict[str, str]:
    """Compute Plivo's V3 signature over the sorted query, the sorted form fields and a nonce."""
    parts, nonce = urlsplit(url), f"{randbelow(10**20):020}"
    query = "&".join(map("=".join, sorted(parse_qsl(parts.query, keep_blank_values=True))))
    fields = "".join(map("".join, sorted(form.items())))
    signed_text = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if query or fields:
        signed_text += "?" + ".".join(filter(None, [query, fields]))
    digest = hmac.digest((token or "").encode(), f"{signed_text}.{nonce}".encode(), "sha256")
    return {"X-Plivo-Signature-V3": b64encode(digest).decode(), "X-Plivo-Signature-V3-Nonce": nonce}


class PlivoDialect(MediaStreamDialect):
    name = "plivo"
    formats = (PCMU, L16_8K, L16_16K)
    id_field = "streamId"
    media_event, mark_event, clear_event = "playAudio", "checkpoint", "clearAudio"

    def __init__(self, dial: Dial, codec: SampleCodec) -> None:
        super().__init__(dial, codec)
        self._extra_headers = ";".join(map("=".join, dial.parameters.items()))
        self._started_unix_ms = time.time_ns() // 10**6
        self._declared_format: object = ()

    def headers(self) -> Mapping[str, str]:
        """Plivo signs a stream's URL with its path percent-decoded, unlike a webhook's."""
        url = urlsplit(self.dial.url)
        return build_signature_headers(
            self.dial.auth_token, url._replace(path=unquote(url.path)).geturl(), {}
        )

    def opening(self) -> Sequence[Message]:
        encoding = "audio/x-mulaw" if self.format == PCMU else "audio/x-l16"
        start = {
            "callId": self.dial.call_id,
            "streamId": self.stream_id,
            "accountId": ACCOUNT_ID,
            "tracks": ["inbound"],
            "mediaFormat": {"encoding": encoding, "sampleRate": self.format.rate},
        }
        return self._serialize_sequenced_event("start", start=start, extra_headers=self._extra_headers)

    def audio(self, frame: bytes) -> Sequence[Message]:
        media = {"chunk": self.chunk_count + 1, "payload": to_base64(frame), **self._build_timestamp_fields()}
        self.chunk_count += 1
        return self._serialize_sequenced_event("media", media=media, extra_headers=self._extra_headers)

    def key(self, key: str) -> Sequence[Message]:
        return self._serialize_sequenced_event(
            "dtmf", dtmf={"digit": key, **self._build_timestamp_fields()}, extra_headers=self._extra_headers
        )

    def played(self, mark: str) -> Sequence[Message]:
        return self._serialize_sequenced_event("playedStream", name=mark)

    def cleared(self, marks: list[str], dropped_ms: float) -> Sequence[Message]:
        """Plivo does not acknowledge the checkpoints of audio that was cleared."""
        return self._serialize_sequenced_event("clearedAudio")

    def get_mark_name(self, message: JsonObject) -> object:
        return message.get("name")

    def read_payload(self, media: JsonObject, payload: str) -> list[Event]:
        declared = media.get("contentType"), media.get("sampleRate")
        faults = [] if declared == self._declared_format else self._apply_declared_format(*declared)
        self._declared_format = declared
        if len(payload) > _MAX_PAYLOAD_CHARACTERS:
            faults.append(Fault("a playAudio message is over Plivo's limit of 64 KB"))
        return [*faults, *self.read_base64_audio(payload)]

    def validate_message(self, message: JsonObject, events: list[Event]) -> Sequence[Event]:
        if message["event"] != self.media_event and message.get(self.id_field) != self.stream_id:
            events.append(Fault(self.describe_wrong_id(message)))
        return events

    def read_unknown_message(self, message: Message) -> Sequence[Event]:
        match from_json(message):
            case {"event": "sendDTMF"}:
                return ()
        return super().read_unknown_message(message)

    def _apply_declared_format(self, content_type: object, rate: object) -> list[Fault]:
        audio_format = (
            parse_content_type(content_type, parse_sample_rate(rate))
            if isinstance(content_type, str)
            else None
        )
        if not audio_format or audio_format not in self.formats:
            return [
                Fault(f"a playAudio message names no format that Plivo plays: {(content_type, rate)!r:.80}")
            ]
        self.codec = audio_format.create_codec()
        if audio_format == self.format:
            return []
        error_message = f"the agent's audio is {audio_format}, but the stream is {self.format}"
        if self.webhook_stream and self.webhook_stream.format:
            return [Fault(f"{error_message}, as its own webhook asked")]
        return [Fault(f"{error_message}. {audio_format.describe_settings()}", is_setup=True)]

    def _build_timestamp_fields(self) -> dict[str, str]:
        return {"track": "inbound", "timestamp": str(self._started_unix_ms + self.chunk_count * FRAME_MS)}

    def _serialize_sequenced_event(self, event: str, **fields: object) -> Sequence[Message]:
        sequence_number = next(self.sequence)
        return (
            to_json(
                {"event": event, "sequenceNumber": sequence_number, "streamId": self.stream_id, **fields}
            ),
        )


class PlivoWebhook(MarkupWebhook):
    language = "Plivo XML"
    stream_verb = '<Stream bidirectional="true">'

    def build_fields(self, dial: Dial) -> dict[str, str]:
        call = {"CallUUID": dial.call_id, "CallStatus": "ringing", "Event": "StartApp"}
        return call | {"From": dial.from_number, "To": dial.to_number, "Direction": "inbound"}

    def build_headers(self, dial: Dial, url: str, form: Mapping[str, str]) -> dict[str, str]:
        return build_signature_headers(dial.auth_token, url, form)

    def parse_stream(
        self, verb: Element, later_verbs: Sequence[Element], route: Route
    ) -> StreamSettings | None:
        if verb.tag != "Stream" or verb.get("bidirectional", "").lower() != "true":
            return None
        # Plivo's documentation separates the pairs with a comma on one page and a semicolon on another.
        pairs = (pair.partition("=") for pair in re.split("[;,]", verb.get("extraHeaders", "")) if pair)
        stream = StreamSettings((verb.text or "").strip(), {name.strip(): value for name, _, value in pairs})
        if content_type := verb.get("contentType"):
            stream.format = parse_content_type(content_type)
        else:
            route.notes.append("The <Stream> has no contentType, so the rig used the suite's `codec`.")
        if verb.get("keepCallAlive", "").lower() == "true":
            stream.transfer_to = find_transfer_target(later_verbs)
        return stream


class Plivo(Carrier):
    dialect = PlivoDialect
    webhook = PlivoWebhook()
    options = WEBHOOK_OPTIONS | {"auth_token"}

    def check(self, dial: Dial) -> str | None:
        for name, value in dial.parameters.items():
            if ";" in name + value or "=" in name:
                return (
                    f"parameter {name!r} has `;` in it or `=` in its name, which Plivo's `a=1;b=2` "
                    "format cannot represent. Remove the character."
                )
        return super().check(dial)
