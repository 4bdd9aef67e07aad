"""The raw data captured during a call. Times are milliseconds from the start of the stream."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rig.audio.codecs import FRAME_MS, Codec
from rig.record import Ending, Finding, Turn


@dataclass
class PlayoutLog:
    """How the agent's audio reached the playout queue."""

    starts_ms: Sequence[float] = ()
    """The position of each audio chunk in the capture."""
    arrivals_ms: Sequence[float] = ()
    restarts_ms: Sequence[float] = ()
    """When audio arrived at an empty queue. Each restart sets the timing of all audio until the next."""
    clears_ms: Sequence[float] = ()

    def get_arrival_ms(self, position_ms: float) -> float:
        index = bisect_right(self.starts_ms, position_ms + 1) - 1  # positions are rounded down
        return self.arrivals_ms[index] if index >= 0 else position_ms


@dataclass
class CallCapture:
    codec: Codec
    zero_ms: float
    """The start of the stream on the monotonic clock."""
    caller_frames: list[bytes]
    caller_turns: list[Turn]
    agent_pcm: bytes
    """The audio that was played, excluding cleared audio."""
    agent_rate: int
    playout_log: PlayoutLog
    lags_ms: Sequence[float]
    """The maximum scheduling lag during each frame."""
    findings: list[Finding]
    notes: Sequence[str]
    ended: Ending
    ringing: Mapping[str, float] = field(default_factory=dict)

    def get_max_lag_ms(self, start_ms: float, end_ms: float) -> float:
        """Return the maximum by which scheduling lag can have lengthened this interval."""
        restarts = self.playout_log.restarts_ms
        last_restart = restarts[: bisect_right(restarts, end_ms)][-1:]
        windows = [(start_ms, end_ms), *((at_ms, at_ms) for at_ms in last_restart)]
        return max(
            max(self.lags_ms[max(0, int(start // FRAME_MS) - 1) : int(end // FRAME_MS) + 2], default=0)
            for start, end in windows
        )
