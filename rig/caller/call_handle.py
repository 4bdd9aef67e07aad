"""The caller's interface to a call, and the messages between a dynamic caller and the runner."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from rig.caller.synthesis import Utterance
from rig.record import Finding, Turn
from rig.record.call import GeneratedTurn
from rig.speech.capture import CallCapture
from rig.speech.live_transcript import LiveTranscript
from rig.speech.vad import StreamingVad

CALLER_ERROR = "caller_error"


@dataclass(frozen=True)
class EarlyActionRequest:
    """Requests an action to take before the agent's reply to the caller's last turn ends."""

    turns: list[Turn]


@dataclass(frozen=True)
class ResponseRequest:
    """Requests the caller's response to `turns`."""

    turns: list[Turn]
    elapsed_ms: float
    """Excludes the time spent generating the caller's turns."""
    is_barge_in: bool = False
    capture: CallCapture | None = None
    """The call so far, for an interactive caller, who is shown exact metrics."""


@dataclass(frozen=True)
class RemainderRequest:
    """Requests the audio that follows a turn's first clause."""

    text: str


CallerRequest = EarlyActionRequest | ResponseRequest | RemainderRequest


@dataclass(frozen=True)
class BargeIn:
    """Start generating a response once the agent has spoken for `after_ms`."""

    after_ms: int


@dataclass(frozen=True)
class PreparedTurn:
    turn: GeneratedTurn | None = None
    utterance: Utterance | None = None
    end_reason: str | None = None
    """The reason for hanging up after this turn and its reply, if any."""
    error_message: str | None = None
    """Why the rig could not produce a turn."""
    remainder: RemainderRequest | None = None
    """Set if `utterance` is only the first clause."""
    head_start_ms: float = 0
    """How long synthesis of the remainder should run before the first clause starts."""
    requires_agent_speech: bool = False
    """The turn is dropped unless the agent is speaking when it is due."""


def count_caller_turns(turns: list[Turn]) -> int:
    """Return the key of the next turn's random streams. Silences depend on timing, so are not counted."""
    return sum(turn.speaker == "caller" and turn.kind != "silence" for turn in turns)


Result = TypeVar("Result")
Awaited_co = TypeVar("Awaited_co", covariant=True)
CallerCoroutine = Generator[float | None, None, Result]
"""A caller is a generator, with no clock or socket of its own.

It resumes whenever more agent audio has been processed, and at the first frame after a time (ms) it yields.
"""


class TranscriptFuture(Protocol):
    """A transcript that another process is computing. The result is None on an untranscribed call."""

    def done(self) -> bool: ...
    def result(self) -> LiveTranscript | None: ...


class ResponseFuture(Protocol[Awaited_co]):
    """A response that the runner is computing."""

    def done(self) -> bool: ...
    def result(self) -> Awaited_co: ...
    def cancel(self) -> bool: ...


class CallHandle(Protocol):
    """The caller's interface to a call in progress."""

    agent: StreamingVad
    pending_tool_count: int
    """The number of the agent's tool requests that the stubs have not yet answered."""
    tool_began_ms: float
    tool_ended_ms: float

    @property
    def now_ms(self) -> int:
        """The start time of the next frame."""

    def begin_turn(self, turn: Turn, utterance: Utterance) -> None: ...
    def enqueue_utterance(self, utterance: Utterance) -> None: ...
    def set_echo(self, gain_db: float | None, delay_ms: int) -> None: ...
    def send_dtmf(self, key: str) -> None: ...
    def request_transcript(
        self, spans: Sequence[Sequence[float]], *, is_opening: bool = False, is_required: bool = False
    ) -> TranscriptFuture: ...
    def send_request(self, request: CallerRequest) -> ResponseFuture[Any]: ...
    def snapshot_capture(self) -> CallCapture: ...
    def report_finding(self, finding: Finding) -> None: ...
