"""Provider-independent events that a transport receives from the agent."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class Audio:
    pcm: bytes
    """16-bit little-endian mono."""
    rate: int


@dataclass(frozen=True)
class Mark:
    """Requests a notification when playout reaches this position in the audio."""

    name: str


@dataclass(frozen=True)
class Clear:
    """Discards the queued audio that has not played yet."""


@dataclass(frozen=True)
class Fault:
    """A protocol violation. It is an event, not an exception, because it is evidence about the agent."""

    message: str
    kind: str = "protocol_error"
    unusable: bool = False
    """The message could not be interpreted and was discarded."""
    fatal: bool = False
    """The fault ends the call."""
    is_setup: bool = False
    """The cause is the configuration, such as a rejected API key. The call's verdict is `error`."""


@dataclass(frozen=True)
class HangUp:
    """The agent ended the call normally."""


@dataclass(frozen=True)
class Transfer:
    """The agent transferred the call. The rig records `target` and never dials it."""

    target: str


@dataclass(frozen=True)
class ToolRequest:
    """A tool call on a transport whose client runs the tools. Respond with `Line.answer_tool`."""

    id: str
    name: str
    arguments: str
    """JSON text from the agent, not yet validated."""


Event = Audio | Mark | Clear | Fault | HangUp | Transfer | ToolRequest
Listener = Callable[[Event, float], None]
"""Receives an event and its arrival time on the `now_ms` clock."""
