"""The `sip` transport."""

from importlib import import_module
from ipaddress import ip_address

from rig.audio.codecs import Codec
from rig.wire.rtp import FORMATS
from rig.wire.sip.message import parse_url
from rig.wire.transport import AudioTransport, Dial, Line, get_tls_context

_RESERVED_HEADERS = {"via", "from", "to", "call-id", "cseq", "contact", "route", "max-forwards"}
_RESERVED_HEADERS |= {"content-length", "content-type", *"vftimlc"}


class Sip(AudioTransport):
    schemes = ("sip", "sips")
    codecs = ("pcmu", "pcma", "opus")
    options = frozenset({"username", "password", "proxy", "ring_timeout_ms", "early_media", "answer"})

    def check(self, dial: Dial) -> str | None:
        if reserved_header := next(
            (name for name in dial.headers if name.lower() in _RESERVED_HEADERS), None
        ):
            return f"the rig writes the {reserved_header} header itself. Remove it from `headers`."
        if bool(dial.password) != bool(dial.username):
            return "`username` and `password` go together. Set both."
        if dial.answer:
            return _validate_inbound_settings(dial)
        try:
            proxy = parse_url(dial.proxy) if dial.proxy else None
        except ValueError as error:
            return f"`proxy` is not a SIP URL: {error}. Write it as sip:host:port."
        is_secure = parse_url(dial.url).transport == "TLS"
        if proxy and is_secure and proxy.has_explicit_transport and proxy.transport != "TLS":
            return (
                f"`url` asks for TLS, and `proxy` for {proxy.transport}. Write the proxy as sips:host:port."
            )
        return None

    def codec(self, dial: Dial) -> Codec:
        return FORMATS[dial.codec or "pcmu"].codec

    def rate(self, dial: Dial) -> int:
        return self.codec(dial).rate

    def warm_up(self, dial: Dial) -> None:
        from rig.wire.sip import media
        from rig.wire.sip.outbound import get_first_hop

        import_module("rig.wire.sip.inbound")
        import_module("aioice.ice")  # used to list the local addresses
        if get_first_hop(dial.url, dial.proxy).transport == "TLS":
            get_tls_context(dial.ca_file)
        media.get_alaw_table()
        media.get_dtmf_frames(dial.codec or "pcmu")
        for payload_format in (
            FORMATS.values() if dial.codec == "opus" else (FORMATS["pcmu"], FORMATS["pcma"])
        ):
            payload_format.decoder().decode(payload_format.codec.encode_silence())

    async def connect(self, dial: Dial) -> Line:
        from rig.wire.sip.inbound import get_listener
        from rig.wire.sip.outbound import dial_agent

        return await (await get_listener(dial)).answer_call(dial) if dial.answer else await dial_agent(dial)


def _validate_inbound_settings(dial: Dial) -> str | None:
    assert dial.answer
    url = parse_url(dial.url)
    if url.transport == "TLS":
        return "the rig answers over UDP and TCP, and has no certificate for TLS. Use sip: in `url`."
    if dial.proxy:
        return "with `answer` the agent places the call, so there is no use for `proxy`. Remove it."
    try:
        is_local = url.host == "localhost" or ip_address(url.host).is_loopback
    except ValueError:
        return "with `answer`, `url` is where the rig listens. Write it as sip:127.0.0.1:5070."
    if not (is_local or dial.answer["allow"]):
        return (
            f"anyone who reaches {url.host} could call the rig. Name the agent's address in `answer.allow`."
        )
    return None
