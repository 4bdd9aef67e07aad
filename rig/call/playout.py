"""A call's two audio directions: playout of the agent's audio, and the caller's outbound frames.

Times are milliseconds from the start of the stream.
"""

from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, repeat

import numpy as np

from rig.audio.clip import Clip
from rig.audio.codecs import FRAME_MS, Codec, LostFrame, SampleCodec
from rig.audio.impairments import mix_echo
from rig.audio.noise import db_to_amplitude
from rig.caller.synthesis import Utterance
from rig.speech.capture import PlayoutLog

JITTER_MS = 40
"""Audio that is at most this late is joined to the preceding audio, as by a jitter buffer."""
_ONSET_LOOKBACK_MS = 120


class Playout:
    """A queue of the agent's audio that drains in real time, as at the carrier.

    Audio is written at its playout position, so the buffer's past is the recording and its future is the
    queue.
    """

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._pcm = bytearray()
        self._marks: deque[tuple[float, str]] = deque()
        self._starts_ms, self._arrivals_ms = array("d"), array("d")
        self._restarts_ms: list[float] = []
        self._clears_ms: list[float] = []
        self._is_running = False

    @property
    def end_ms(self) -> float:
        """When the queue becomes empty."""
        return len(self._pcm) * 500 / self.rate

    @property
    def next_mark_ms(self) -> float:
        return self._marks[0][0] if self._marks else float("inf")

    def resample_audio(self, pcm: bytes, rate: int) -> bytes:
        """The agent's first audio sets the rate, which need not be the caller's."""
        if not self._pcm:
            self.rate = rate
        return pcm if rate == self.rate else Clip.from_pcm16(pcm, rate).resample(self.rate).to_pcm16()

    def enqueue_audio(self, pcm: bytes, at_ms: float, *, gate: float, lag_ms: float = 0) -> None:
        """`gate` is the power that separates sound from the noise floor. `lag_ms` is the rig's own lag."""
        if (gap_bytes := self._to_byte_offset(at_ms) - len(self._pcm)) > 0:
            if not self._is_running or at_ms - self.end_ms > JITTER_MS + lag_ms:
                self._restart_playout(bytes(gap_bytes), at_ms)
            elif self._is_onset(pcm, gate):
                # Never place an onset before its arrival. Fill the gap with mirrored noise floor.
                mirrored = np.frombuffer(self._pcm[-gap_bytes:], "<i2")[::-1].tobytes()
                self._restart_playout(mirrored.ljust(gap_bytes, b"\0"), at_ms)
        self._is_running = True
        self._starts_ms.append(self.end_ms)
        self._arrivals_ms.append(at_ms)
        self._pcm += pcm

    def enqueue_mark(self, name: str) -> None:
        self._marks.append((self.end_ms, name))

    def pop_reached_marks(self, at_ms: float) -> list[str]:
        reached = []
        while self._marks and self._marks[0][0] <= at_ms:
            reached.append(self._marks.popleft()[1])
        return reached

    def clear(self, at_ms: float) -> list[str]:
        """Drop the unplayed audio, and return the pending marks."""
        del self._pcm[self._to_byte_offset(at_ms) :]
        dropped = bisect_left(self._starts_ms, at_ms)
        del self._starts_ms[dropped:], self._arrivals_ms[dropped:]
        self._clears_ms.append(at_ms)
        self._is_running = False
        return self.pop_reached_marks(float("inf"))

    def get_clip(self, start_ms: float, end_ms: float) -> Clip | None:
        """Return None if the agent sent no audio at or after `start_ms`."""
        start, end = self._to_byte_offset(start_ms), self._to_byte_offset(end_ms)
        if start >= len(self._pcm):
            return None
        return Clip.from_pcm16(self._pcm[start:end].ljust(end - start, b"\0"), self.rate)

    def get_recording(self, until_ms: float) -> bytes:
        return bytes(memoryview(self._pcm)[: self._to_byte_offset(until_ms)])

    def get_log(self) -> PlayoutLog:
        return PlayoutLog(self._starts_ms, self._arrivals_ms, self._restarts_ms, self._clears_ms)

    def _to_byte_offset(self, at_ms: float) -> int:
        return max(0, round(at_ms * self.rate / 1000)) * 2

    def _restart_playout(self, padding: bytes, at_ms: float) -> None:
        self._pcm += padding
        self._restarts_ms.append(at_ms)

    def _is_onset(self, pcm: bytes, gate: float) -> bool:
        return (
            self._measure_power(pcm)
            > gate
            >= self._measure_power(self._pcm[-self._to_byte_offset(_ONSET_LOOKBACK_MS) :])
        )

    def _measure_power(self, pcm: bytes | bytearray) -> float:
        return Clip.from_pcm16(pcm, self.rate).power


class OutboundAudio:
    """Produces each 20 ms frame from the current turn or the background, with any echo and delay."""

    def __init__(self, codec: Codec, gap: Utterance | None, playout: Playout) -> None:
        self.frames: list[bytes] = []
        """Every frame so far on the call's timeline, regardless of its delivery delay."""
        self._codec, self._playout = codec, playout
        self._background_frames = cycle(_pair_with_delays(gap or Utterance([codec.encode_silence()])))
        self._turn_frames: deque[tuple[bytes, int]] = deque()
        self._delayed_frames: deque[tuple[int, bytes]] = deque()
        self.has_echo = False
        self._echo_gain = 0.0
        self._echo_delay_ms = 0

    def enqueue_utterance(self, utterance: Utterance) -> None:
        self._turn_frames += _pair_with_delays(utterance)

    def set_echo(self, gain_db: float | None, delay_ms: int) -> None:
        self.has_echo = gain_db is not None
        self._echo_gain, self._echo_delay_ms = db_to_amplitude(gain_db or 0), delay_ms

    def pop_due_frames(self, now_ms: int) -> Sequence[bytes]:
        """Produce the frame that ends at `now_ms`, and return the frames that are due for delivery."""
        frame, delay_ms = self._turn_frames.popleft() if self._turn_frames else next(self._background_frames)
        if self.has_echo and not isinstance(frame, LostFrame):
            frame = self._add_echo(frame, now_ms - self._echo_delay_ms)
        self.frames.append(frame)
        if not (delay_ms or self._delayed_frames):
            return (frame,)
        self._delayed_frames.append((now_ms + delay_ms, frame))
        due = []
        while self._delayed_frames and self._delayed_frames[0][0] <= now_ms:
            due.append(self._delayed_frames.popleft()[1])
        return due

    def _add_echo(self, frame: bytes, until_ms: int) -> bytes:
        if until_ms < FRAME_MS or not (played := self._playout.get_clip(until_ms - FRAME_MS, until_ms)):
            return frame
        codec = self._codec
        assert isinstance(codec, SampleCodec)
        pcm = codec.decode(frame)
        echo = played.resample(codec.rate).to_pcm16()[: len(pcm)].ljust(len(pcm), b"\0")
        return codec.encode(mix_echo(pcm, echo, self._echo_gain))


def _pair_with_delays(utterance: Utterance) -> Iterator[tuple[bytes, int]]:
    return zip(utterance.frames, chain(utterance.delays_ms, repeat(0)), strict=False)
