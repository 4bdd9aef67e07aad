"""The `twilio` transport: a bidirectional Media Stream, its signed TwiML webhook, and a REST API stub."""

import hmac
import re
from base64 import b64encode
from binascii import a2b_base64, b2a_base64
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from secrets import token_hex
from urllib.parse import urlsplit
from xml.etree.ElementTree import Element

from rig.audio.codecs import FRAME_MS, SampleCodec
from rig.errors import BadInput
from rig.wire.carrier import WEBHOOK_OPTIONS, Carrier, JsonObject, MediaStreamDialect
from rig.wire.dialect import from_json, to_json
from rig.wire.events import Audio, Event, Fault, HangUp, Transfer
from rig.wire.transport import Dial, Route
from rig.wire.webhook import (
    PCMU,
    MarkupWebhook,
    StreamSettings,
    find_transfer_target,
    parse_stream_element,
    parse_verbs,
)
from rig.wire.websocket import Message

ACCOUNT_SID = "AC" + "0" * 32

_MAX_PARAMETER_CHARACTERS = 499


def build_signature_header(token: str | None, url: str, form: Mapping[str, str]) -> dict[str, str]:
    """Twilio always signs, so the header is present even if `token` is None."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    if parts.scheme == "https":
        host = host.removesuffix(f":{parts.port}")
    signed_text = parts._replace(netloc=host).geturl() + "".join(name + form[name] for name in sorted(form))
    digest = hmac.digest((token or "").encode(), signed_text.encode(), "sha1")
    return {"X-Twilio-Signature": b64encode(digest).decode()}


def parse_transfer_target(twiml: bytes) -> str | None:
    """Return the transfer target. None if `twiml` is invalid or does not transfer the call."""
    try:
        return find_transfer_target(parse_verbs(twiml))
    except ValueError:
        return None


class TwilioWebhook(MarkupWebhook):
    language = "TwiML"
    stream_verb = "<Connect><Stream>"

    def build_fields(self, dial: Dial) -> dict[str, str]:
        return {
            "AccountSid": ACCOUNT_SID,
            "ApiVersion": "2010-04-01",
            "CallSid": dial.call_id,
            "CallStatus": "ringing",
            "Called": dial.to_number,
            "Caller": dial.from_number,
            "Direction": "inbound",
            "From": dial.from_number,
            "To": dial.to_number,
        }

    def build_headers(self, dial: Dial, url: str, form: Mapping[str, str]) -> dict[str, str]:
        return {"User-Agent": "TwilioProxy/1.1", **build_signature_header(dial.auth_token, url, form)}

    def parse_stream(
        self, verb: Element, later_verbs: Sequence[Element], route: Route
    ) -> StreamSettings | None:
        if verb.tag != "Connect" or (element := verb.find("Stream")) is None:
            return None
        stream = parse_stream_element(verb, element, later_verbs)
        if stream.url.startswith("ws:"):
            route.notes.append("The TwiML names a ws:// stream. In production Twilio takes only wss://.")
        if stream.url.partition("#")[0].partition("?")[2]:
            route.faults.append(
                Fault("the stream's URL has a query string, which Twilio refuses. Use <Parameter>")
            )
        for name, value in stream.parameters.items():
            if len(name + value) > _MAX_PARAMETER_CHARACTERS:
                route.faults.append(Fault(f"the <Parameter> {name!r:.40} is over Twilio's 500 characters"))
        return stream


class TwilioDialect(MediaStreamDialect):
    name = "twilio"
    formats = (PCMU,)
    confusable_transports = ("telnyx",)  # omitting streamSid is a common bug in Twilio agents, and must fail
    id_field, sequence_field = "streamSid", "sequenceNumber"

    def __init__(self, dial: Dial, codec: SampleCodec) -> None:
        super().__init__(dial, codec)
        self.stream_id = f"MZ{token_hex(16)}"
        self._envelope: tuple[str, str] | None = None
        """The text before and after the payload of a valid media message."""

    def headers(self) -> Mapping[str, str]:
        return {
            "User-Agent": "Twilio.TmeWs/1.0",
            **build_signature_header(self.dial.auth_token, self.dial.url, {}),
        }

    def opening(self) -> Sequence[Message]:
        start = {
            "accountSid": ACCOUNT_SID,
            "streamSid": self.stream_id,
            "callSid": self.dial.call_id,
            "tracks": ["inbound"],
            "mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1},
            "customParameters": self.dial.parameters,
        }
        connected = {"event": "connected", "protocol": "Call", "version": "1.0.0"}
        return to_json(connected), self.serialize_event("start", start)

    def audio(self, frame: bytes) -> Sequence[Message]:
        self.chunk_count += 1
        # Formatted by hand, since this runs 50 times a second on every call.
        return (
            f'{{"event":"media","sequenceNumber":"{next(self.sequence)}","media":{{"track":"inbound",'
            f'"chunk":"{self.chunk_count}","timestamp":"{(self.chunk_count - 1) * FRAME_MS}",'
            f'"payload":"{b2a_base64(frame, newline=False).decode()}"}},"streamSid":"{self.stream_id}"}}',
        )

    def key(self, key: str) -> Sequence[Message]:
        return (self.serialize_event("dtmf", {"track": "inbound_track", "digit": key}),)

    def closing(self) -> Sequence[Message]:
        return (self.serialize_event("stop", {"accountSid": ACCOUNT_SID, "callSid": self.dial.call_id}),)

    def read_all(self, messages: list[Message]) -> list[Event]:
        """An agent reuses one JSON envelope, so parse it once, then match by prefix and suffix."""
        if self._envelope and (payload := _decode_enveloped_audio(messages, *self._envelope)):
            return self.read_audio(payload)
        events = super().read_all(messages)
        if len(events) == len(messages) > 0 and all(type(event) is Audio for event in events):
            last_message = str(messages[-1])
            prefix, _, suffix = last_message.partition(
                from_json(last_message)["media"]["payload"] or last_message
            )
            if (
                re.search(r'"payload":\s*"$', prefix)
                and suffix.startswith('"')
                and last_message.count('"payload"') == 1
            ):
                self._envelope = prefix, suffix
        return events

    def validate_message(self, message: JsonObject, events: list[Event]) -> Sequence[Event]:
        if message.get("streamSid") != self.stream_id:
            hint = "" if "streamSid" in message else ", as if for `transport: telnyx`"
            return (_build_invalid_message_fault(self.describe_wrong_id(message) + hint, unusable=True),)
        event = message["event"]
        if extra := _find_extra_fields(message, event):
            events.append(
                _build_invalid_message_fault(
                    f"a {event} message has a field that does not belong: {extra[0]!r:.50}"
                )
            )
        return events

    def read_unknown_message(self, message: Message) -> Sequence[Event]:
        if isinstance(message, bytes):
            return (Fault(f"{self.describe_unknown_message(message)} (its warning 31950)", unusable=True),)
        return (_build_invalid_message_fault(self.describe_unknown_message(message), unusable=True),)


def _decode_enveloped_audio(messages: list[Message], prefix: str, suffix: str) -> bytes | None:
    """Return the decoded audio, or None unless every message is base64 between `prefix` and `suffix`."""
    start, end, payloads = len(prefix), -len(suffix), []
    for message in messages:
        if not (isinstance(message, str) and message.startswith(prefix) and message.endswith(suffix, start)):
            return None
        try:
            payloads.append(a2b_base64(message[start:end], strict_mode=True))
        except ValueError:
            return None
    return None if any(payload.startswith(b"RIFF") for payload in payloads) else b"".join(payloads)


def _find_extra_fields(message: JsonObject, event: str) -> list[str]:
    if event == "clear":
        return sorted(message.keys() - {"event", "streamSid"})
    if len(message) == 3 and len(message[event]) == 1:
        return []
    return sorted(message.keys() - {"event", "streamSid", event}) or sorted(
        message[event].keys() - {"payload" if event == "media" else "name"}
    )


def _build_invalid_message_fault(error_message: str, *, unusable: bool = False) -> Fault:
    return Fault(f"{error_message} (Twilio's warning 31951)", unusable=unusable)


class Twilio(Carrier):
    dialect = TwilioDialect
    webhook = TwilioWebhook()
    options = WEBHOOK_OPTIONS | {"auth_token", "rest_port"}

    def new_call_id(self) -> str:
        return f"CA{token_hex(16)}"


CallEventCallback = Callable[[str, HangUp | Transfer], Awaitable[object]]

_NOT_FOUND = {
    "code": 20404,
    "message": "The rig's stand-in knows only the calls that it made.",
    "status": 404,
}


@asynccontextmanager
async def serve_rest_stub(
    port: int, calls: Mapping[str, Dial], notify: CallEventCallback
) -> AsyncIterator[None]:
    """Serve a stub of Twilio's Call resource, through which an agent hangs up or transfers.

    `calls` is keyed by call SID, and may grow while the server runs.
    """
    from aiohttp import web  # slow to import, and unused in the call worker

    async def handle_call_request(request: web.Request) -> web.Response:
        if not (dial := calls.get(request.match_info.get("sid", ""))):
            return web.json_response(_NOT_FOUND, status=404)
        event = _parse_call_update({name: str(value) for name, value in (await request.post()).items()})
        if event:
            await notify(dial.call_id, event)
        return web.json_response(
            {
                "sid": dial.call_id,
                "account_sid": ACCOUNT_SID,
                "from": dial.from_number,
                "to": dial.to_number,
                "direction": "inbound",
                "status": "completed" if isinstance(event, HangUp) else "in-progress",
            }
        )

    app = web.Application()
    app.router.add_route("*", "/2010-04-01/Accounts/{account}/Calls/{sid}.json", handle_call_request)
    app.router.add_route("*", "/{anything:.*}", handle_call_request)
    server = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await server.setup()
    try:
        try:
            await web.TCPSite(server, "127.0.0.1", port).start()
        except OSError as error:
            raise BadInput(
                f"`agent.rest_port` is {port}, which cannot be bound: {error.strerror}. Choose another port."
            ) from error
        yield
    finally:
        await server.cleanup()


def _parse_call_update(form: Mapping[str, str]) -> HangUp | Transfer | None:
    """New TwiML ends the stream. `Url` is never fetched, so the URL itself is the transfer target."""
    if form.get("Status") in ("completed", "canceled"):
        return HangUp()
    if twiml := form.get("Twiml"):
        return HangUp() if (target := parse_transfer_target(twiml.encode())) is None else Transfer(target)
    return Transfer(form["Url"]) if form.get("Url") else None
