"""The `vonage` transport: a voice websocket and its NCCO webhook."""

import hmac
import time
from base64 import urlsafe_b64encode
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any
from uuid import uuid4

import orjson

from rig.audio.codecs import FRAME_MS
from rig.wire.carrier import DTMF_DURATION_MS, WEBHOOK_OPTIONS, Carrier, CarrierDialect
from rig.wire.dialect import from_json, to_json
from rig.wire.events import Clear, Event, Fault, Mark
from rig.wire.transport import Dial, DialFailed, Route
from rig.wire.webhook import L16_8K, L16_16K, L16_24K, StreamSettings, Webhook, parse_content_type
from rig.wire.websocket import Message


def build_signature_header(secret: str | None, form: Mapping[str, str]) -> dict[str, str]:
    """Build a bearer JWT signed with the account's signature secret. Empty without `secret`."""
    if not secret:
        return {}
    claims = {"iat": int(time.time()), "jti": str(uuid4()), "iss": "Vonage"}
    if form:
        claims["payload_hash"] = sha256(orjson.dumps(form)).hexdigest()
    signing_input = b".".join(
        _encode_base64url(orjson.dumps(part)) for part in ({"alg": "HS256", "typ": "JWT"}, claims)
    )
    token = signing_input + b"." + _encode_base64url(hmac.digest(secret.encode(), signing_input, "sha256"))
    return {"Authorization": f"Bearer {token.decode()}"}


def _encode_base64url(data: bytes) -> bytes:
    return urlsafe_b64encode(data).rstrip(b"=")


def _to_json_or_null(value: object) -> str:
    try:
        return to_json(value)
    except orjson.JSONEncodeError:  # orjson parses deeper nesting than it serializes
        return "null"


class VonageDialect(CarrierDialect):
    name = "vonage"
    formats = (L16_16K, L16_8K, L16_24K)

    def headers(self) -> Mapping[str, str]:
        return build_signature_header(self.dial.auth_token, {}) | (
            self.webhook_stream.headers if self.webhook_stream else {}
        )

    def opening(self) -> Sequence[Message]:
        connected = {"event": "websocket:connected", "content-type": f"audio/l16;rate={self.format.rate}"}
        return (to_json(self.dial.parameters | connected),)

    def audio(self, frame: bytes) -> Sequence[Message]:
        return (frame,)

    def key(self, key: str) -> Sequence[Message]:
        return (to_json({"event": "websocket:dtmf", "digit": key, "duration": DTMF_DURATION_MS}),)

    def played(self, mark: str) -> Sequence[Message]:
        """`mark` is the notify action's complete payload, as JSON."""
        return (f'{{"event":"websocket:notify","payload":{mark}}}',)

    def cleared(self, marks: list[str], dropped_ms: float) -> Sequence[Message]:
        return to_json({"event": "websocket:cleared"}), *super().cleared(marks, dropped_ms)

    def deserialize_message(self, message: Message) -> Sequence[Event]:
        if isinstance(message, bytes):
            size = self.format.rate * FRAME_MS // 500
            error_message = (
                f"Vonage asks for audio in messages of 20 ms, {size} bytes, and got {len(message):,}"
            )
            return self.read_audio(message) + self.check_chunk_size(
                is_valid=len(message) == size, error_message=error_message
            )
        match from_json(message):
            case {"action": "clear"}:
                return (Clear(),)
            case {"action": "notify", **fields}:
                return (Mark(_to_json_or_null(fields.get("payload", {}))),)
        return (Fault(f"expected audio, or a clear or notify action, got {message!r:.100}", unusable=True),)


class VonageWebhook(Webhook):
    default_method = "GET"

    def build_fields(self, dial: Dial) -> dict[str, str]:
        numbers = {"from": dial.from_number.lstrip("+"), "to": dial.to_number.lstrip("+")}
        return numbers | {"uuid": dial.call_id, "conversation_uuid": f"CON-{dial.call_id}"}

    def build_headers(self, dial: Dial, url: str, form: Mapping[str, str]) -> dict[str, str]:
        content_type = {"Content-Type": "application/json"} if form else {}
        return content_type | build_signature_header(dial.auth_token, form)

    def build_body(self, form: Mapping[str, str]) -> dict[str, Any]:
        return {"content": orjson.dumps(form)}

    def parse_response(self, body: bytes, route: Route) -> StreamSettings:
        if not isinstance(ncco := from_json(body.decode(errors="replace")), list):
            raise DialFailed(f"the webhook's answer is not an NCCO, a JSON list: {body[:80]!r}")
        actions = iter(ncco)
        for action in actions:
            match action:
                case {"action": "connect", "endpoint": [{"type": "websocket", "uri": str()} as endpoint, *_]}:
                    return _parse_endpoint(endpoint, actions)
                case {"action": str(name)}:
                    route.notes.append(
                        f"The NCCO has {name!r:.40} ahead of its stream, which the rig leaves out."
                    )
        raise DialFailed("the webhook's NCCO has no connect action with a websocket endpoint and its uri.")


def _parse_endpoint(endpoint: dict[str, Any], later_actions: Iterator[object]) -> StreamSettings:
    stream = StreamSettings(endpoint["uri"], transfer_to=_find_transfer_target(later_actions))
    if isinstance(content_type := endpoint.get("content-type"), str):
        stream.format = parse_content_type(content_type, L16_16K.rate)
    if isinstance(headers := endpoint.get("headers"), dict):
        stream.parameters = {
            name: value if isinstance(value, str) else _to_json_or_null(value)
            for name, value in headers.items()
        }
    match endpoint.get("authorization"):
        case {"type": "custom", "value": str(value)} if value.isascii() and value.isprintable():
            stream.headers = {"Authorization": value}
    return stream


def _find_transfer_target(actions: Iterator[object]) -> str | None:
    for action in actions:
        match action:
            case {"action": "connect", "endpoint": [{"type": "websocket"}, *_]}:
                break
            case {
                "action": "connect",
                "endpoint": [{"number": target} | {"uri": target} | {"user": target}, *_],
            }:
                return f"{target!s:.200}"
    return None


class Vonage(Carrier):
    dialect = VonageDialect
    webhook = VonageWebhook()
    options = WEBHOOK_OPTIONS | {"auth_token"}
