"""Requesting a carrier's voice webhook, parsing the stream that it names, and enforcing the origin policy."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlencode, urljoin, urlsplit
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from rig.audio.codecs import G711, MULAW, Pcm16, SampleCodec
from rig.wire.http import HttpResponse, send_request
from rig.wire.transport import Dial, DialFailed, Origin, Route, SetupError, parse_origin


class AudioFormat(NamedTuple):
    """A carrier's audio format. `name` is the value of `agent.codec`."""

    name: str
    rate: int

    def __str__(self) -> str:
        return f"{self.name:.20} at {self.rate} Hz"

    def create_codec(self) -> SampleCodec:
        return {"pcmu": MULAW, "pcma": G711("ALAW")}.get(self.name) or Pcm16(self.rate)

    def describe_settings(self) -> str:
        return f"Under `agent`, set `codec: {self.name}` and `sample_rate: {self.rate}`."


PCMU, PCMA = AudioFormat("pcmu", 8000), AudioFormat("pcma", 8000)
L16_8K, L16_16K, L16_24K = (AudioFormat("l16", rate) for rate in (8000, 16000, 24000))


def parse_sample_rate(text: object, default: int = 8000) -> int:
    return int(digits[0]) if (digits := re.search(r"[0-9]{4,6}", str(text))) else default


def parse_content_type(content_type: str, default_rate: int = 8000) -> AudioFormat:
    """Parse a content type such as `audio/x-l16;rate=16000`."""
    media_type, _, parameters = content_type.lower().partition(";")
    name = media_type.strip().removeprefix("audio/").removeprefix("x-")
    return AudioFormat("pcmu" if name == "mulaw" else name, parse_sample_rate(parameters, default_rate))


_RESPONSE_PATTERNS = {
    "telnyx": rb"\sbidirectionalMode\s*=",
    "twilio": rb"<Connect\b[^<>]*>\s*<Stream\b",
    "plivo": rb"<Stream\b[^<>]*>\s*wss?:",
    "vonage": rb'"type"\s*:\s*"websocket"',
    "exotel": rb'"url"\s*:\s*"wss?:',
}


def detect_webhook_transport(body: bytes) -> str | None:
    """Return the transport whose webhook response format `body` matches."""
    return next((name for name, pattern in _RESPONSE_PATTERNS.items() if re.search(pattern, body)), None)


def describe_wrong_transport(detected: str, configured: str) -> str:
    return (
        f"the agent's answer looks like {detected}, not {configured}. "
        f"Under `agent`, set `transport: {detected}`."
    )


_MAX_REDIRECTS = 10


@dataclass
class StreamSettings:
    """The stream settings in a webhook's response. A format is None if the response does not specify it."""

    url: str
    parameters: dict[str, str] = field(default_factory=dict)
    format: AudioFormat | None = None
    reply_format: AudioFormat | None = None
    headers: dict[str, str] = field(default_factory=dict)
    transfer_to: str | None = None
    """The transfer target that applies when the agent closes the stream."""


@dataclass
class Redirect:
    url: str
    method: str


class Webhook(ABC):
    default_method: ClassVar[str] = "POST"

    @abstractmethod
    def build_fields(self, dial: Dial) -> dict[str, str]: ...

    @abstractmethod
    def parse_response(self, body: bytes, route: Route) -> StreamSettings | Redirect:
        """Parse a response, appending notes and faults to `route`. Raises DialFailed."""

    def build_headers(self, dial: Dial, url: str, form: Mapping[str, str]) -> dict[str, str]:
        return {}

    def build_body(self, form: Mapping[str, str]) -> dict[str, Any]:
        """Return the request body as keyword arguments for httpx2."""
        return {"data": form}

    async def resolve_stream(self, configured: Dial, transport: str) -> tuple[Route, StreamSettings]:
        """Request the webhook and follow redirects until a response opens a stream."""
        route = Route(configured)
        url, method = configured.url, configured.webhook_method or self.default_method
        for _ in range(_MAX_REDIRECTS):
            response = await self._send_webhook_request(route.dial, url, method)
            if response.redirect is not None:
                step: StreamSettings | Redirect = Redirect(response.redirect, method)
            else:
                step = self._parse_or_detect_mismatch(transport, response.body, route)
            url = follow_url(route, configured, url, step.url, websocket=isinstance(step, StreamSettings))
            if isinstance(step, StreamSettings):
                return route, step
            method = step.method
        raise DialFailed(f"the webhook redirected {_MAX_REDIRECTS} times without opening a stream.")

    async def _send_webhook_request(self, dial: Dial, url: str, method: str) -> HttpResponse:
        parts, form = urlsplit(url), self.build_fields(dial)
        url = parts._replace(path=parts.path or "/", fragment="").geturl()
        if method == "GET":
            url, form = add_query(url, form), {}
        headers = self.build_headers(dial, url, form) | dial.headers
        return await send_request(
            dial, "the webhook", method, url, headers, **self.build_body(form) if form else {}
        )

    def _parse_or_detect_mismatch(
        self, transport: str, body: bytes, route: Route
    ) -> StreamSettings | Redirect:
        try:
            return self.parse_response(body, route)
        except DialFailed as failure:
            detected = detect_webhook_transport(body)
            if failure.is_agents_fault and detected and detected != transport:
                raise SetupError(describe_wrong_transport(detected, transport)) from failure
            raise


def add_query(url: str, fields: Mapping[str, str]) -> str:
    parts = urlsplit(url)
    return parts._replace(query="&".join(filter(None, [parts.query, urlencode(fields)]))).geturl()


def is_webhook(url: str) -> bool:
    return urlsplit(url).scheme in ("http", "https")


def follow_url(route: Route, configured: Dial, base_url: str, reference: str, *, websocket: bool) -> str:
    """Point `route` at `reference`, a URL from the agent's response, if the user allows its origin."""
    try:
        target = urlsplit(urljoin(base_url, reference.strip()))
        if websocket and not urlsplit(reference.strip()).scheme:
            target = target._replace(scheme=target.scheme.replace("http", "ws"))
        origin = parse_origin(target.geturl())
    except ValueError as error:
        raise DialFailed(f"the webhook names {reference!r:.200}, which is not a URL: {error}.") from error
    if is_webhook(target.geturl()) == websocket:
        raise DialFailed(
            f"the webhook names {origin} where a {'wss' if websocket else 'https'}:// URL belongs."
        )

    configured_origin = parse_origin(configured.url)
    headers: Mapping[str, str] = configured.headers
    if origin in map(parse_origin, configured.allow_origins):
        route.notes.append(f"The webhook sent the call to {origin}, which `allow_origins` names.")
        headers = configured.headers if origin == configured_origin else {}
    elif origin != configured_origin and configured.keep_origin:
        scheme = ("ws" if websocket else "http") + "s" * configured_origin.secure
        target = target._replace(scheme=scheme, netloc=urlsplit(configured.url).netloc)
        route.notes.append(f"The webhook named {origin}; `keep_origin` kept the call at {configured_origin}.")
    elif origin != configured_origin:
        raise SetupError(_describe_disallowed_origin(origin, configured_origin))
    route.dial = replace(route.dial, url=target.geturl(), headers=dict(headers))
    return route.dial.url


def _describe_disallowed_origin(origin: Origin, configured_origin: Origin) -> str:
    return (
        f"the webhook at {configured_origin} sends the call to {origin}, which the rig did not dial: "
        "it may be production. Under `agent`, set `keep_origin: "
        f"true` to use that path at {configured_origin}, "
        f"or `allow_origins: [{origin}]` to go there."
    )


_MAX_VERBS = 1000


class MarkupWebhook(Webhook):
    """A webhook that responds with XML verbs: TwiML, TeXML or Plivo XML."""

    language: ClassVar[str]
    stream_verb: ClassVar[str]
    """The markup that opens a bidirectional stream, for error messages."""

    @abstractmethod
    def parse_stream(
        self, verb: Element, later_verbs: Sequence[Element], route: Route
    ) -> StreamSettings | None:
        """Return the bidirectional stream that `verb` opens, if any."""

    def parse_response(self, body: bytes, route: Route) -> StreamSettings | Redirect:
        """Return the first bidirectional stream or redirect. Earlier verbs are noted and not executed."""
        try:
            verbs = parse_verbs(body)
        except ValueError as error:
            raise DialFailed(
                f"the webhook's answer is not {self.language} ({error}): {body[:80]!r}"
            ) from error
        for index, verb in enumerate(verbs[:_MAX_VERBS], start=1):
            if verb.tag == "Redirect":
                return Redirect(verb.text or "", "GET" if verb.get("method", "").upper() == "GET" else "POST")
            if stream := self.parse_stream(verb, verbs[index:], route):
                if not stream.url:
                    raise DialFailed("the webhook's <Stream> has no url.")
                return stream
            if verb.tag in ("Hangup", "Reject"):
                raise DialFailed(f"the webhook turned the call away with <{verb.tag}>.")
            route.notes.append(
                f"The {self.language} has <{verb.tag[:40]}> ahead of its stream, which the rig leaves out."
            )
        raise DialFailed(
            f"the webhook's {self.language} has no {self.stream_verb}, "
            "the only verb that opens a two-way stream."
        )


def parse_verbs(markup: bytes) -> list[Element]:
    """Raises ValueError unless `markup` is XML without entity declarations."""
    try:
        response: Element = ElementTree.fromstring(markup.strip())
    except (ParseError, LookupError) as error:
        raise ValueError(str(error)) from error
    return list(response) if response.tag == "Response" else []


def parse_stream_element(verb: Element, stream: Element, later_verbs: Sequence[Element]) -> StreamSettings:
    """Parse a TwiML or TeXML <Stream>. An `action` attribute overrides the verbs that follow."""
    runs_later_verbs = verb.tag == "Connect" and not verb.get("action")
    return StreamSettings(
        stream.get("url", "").strip(),
        {item.get("name", ""): item.get("value", "") for item in stream.findall("Parameter")},
        transfer_to=find_transfer_target(later_verbs) if runs_later_verbs else None,
    )


def find_transfer_target(verbs: Iterable[Element]) -> str | None:
    """Return the number, address, client, conference or queue to which `verbs` transfer the call."""
    for verb in verbs:
        if verb.tag in ("Hangup", "Reject", "Redirect", "Connect"):
            break
        if verb.tag in ("Dial", "Enqueue", "Refer", "Conference"):
            return next(filter(None, map(str.strip, verb.itertext())), f"<{verb.tag}>")
    return None
