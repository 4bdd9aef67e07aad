"""Transports by name: the built-in ones and installed plug-ins. Each is imported on first use."""

from functools import cache
from pkgutil import resolve_name
from typing import Literal, cast, get_args

from rig.wire.transport import AudioTransport, Transport


class Chat(Transport):
    """An OpenAI-compatible chat endpoint as a text-only agent."""

    schemes = ("http", "https")
    keys = None
    options = frozenset({"model"})


ENTRY_POINT_GROUP = "voicerig.transports"

BuiltInName = Literal[
    "twilio", "telnyx", "plivo", "exotel", "vonage", "pcm", "pipecat",
    "smallwebrtc", "sdp", "sip", "realtime", "chat",
]  # fmt: skip
_BUILT_IN = get_args(BuiltInName)


def _import_built_in(name: BuiltInName) -> type[Transport]:
    """mypy checks each class, and that every BuiltInName has a case."""
    match name:
        case "twilio":
            from rig.wire.twilio import Twilio

            return Twilio
        case "telnyx":
            from rig.wire.telnyx import Telnyx

            return Telnyx
        case "plivo":
            from rig.wire.plivo import Plivo

            return Plivo
        case "exotel":
            from rig.wire.exotel import Exotel

            return Exotel
        case "vonage":
            from rig.wire.vonage import Vonage

            return Vonage
        case "pcm":
            from rig.wire.pcm import Pcm

            return Pcm
        case "pipecat":
            from rig.wire.pipecat import Pipecat

            return Pipecat
        case "smallwebrtc":
            from rig.wire.webrtc.transports import SmallWebRtc

            return SmallWebRtc
        case "sdp":
            from rig.wire.webrtc.transports import Sdp

            return Sdp
        case "sip":
            from rig.wire.sip.transport import Sip

            return Sip
        case "realtime":
            from rig.wire.realtime import Realtime

            return Realtime
        case "chat":
            return Chat


def list_transport_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *_find_plugin_transports()]))


@cache
def find_transport(name: str) -> Transport:
    """Raises KeyError if no transport is registered as `name`."""
    if name in _BUILT_IN:
        return _import_built_in(cast(BuiltInName, name))()
    transport: Transport = resolve_name(_find_plugin_transports()[name])()
    return transport


def find_audio_transport(name: str) -> AudioTransport:
    transport = find_transport(name)
    assert isinstance(transport, AudioTransport)
    return transport


def _find_plugin_transports() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
