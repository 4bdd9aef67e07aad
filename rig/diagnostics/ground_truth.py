"""The reference agent's turn taking, and the ground-truth latency and stop times computed from its log.

The agent answers any sound with a clip after a known delay, and logs its real timing. The ground truth
applies the definition of audible to the audio as sent, using values that the rig has to estimate: which
samples are speech, the speech level and the noise floor.

This module is the reference for the rig's measurements, so it shares no code with the rig. It has its own
clock, G.711 mu-law codec and level calculation.
"""

import asyncio
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Pcm = NDArray[np.int16]

FRAME_S = 0.02


@dataclass(frozen=True)
class ReferenceAgentConfig:
    rate: int
    replies: list[Pcm]
    """Played in rotation. Call number N starts at index N."""
    delay_s: float
    """From the caller's last sample to the start of the reply's clip."""
    stop_s: float
    """From the first sample of a barge-in to the end of the interrupted reply."""
    paced: bool
    bed: Pcm | None
    """Background noise, streamed for the whole call with the replies mixed in."""
    greets: bool
    hears_over: int = 8
    """Amplitude above which a caller's sample counts as sound."""
    capacity: int | None = None
    """Number of concurrent calls before the agent is overloaded."""
    overloaded_delay_s: float | None = None
    """Reply delay while overloaded. If None, calls beyond `capacity` are rejected with HTTP 429."""


@dataclass
class ReplyTiming:
    """One reply's actual timing, in seconds on the machine's monotonic clock."""

    clip: int
    asked_s: float | None
    bed_at: int = 0
    due_s: float = 0
    """When the first sample was due, derived from the start of the stream."""
    sent_s: list[float] = field(default_factory=list)
    """When each frame was sent. A burst has one entry."""
    cut_in_s: float | None = None
    cleared_s: float | None = None


class AudioOutput(Protocol):
    def send_frame(self, frame: Pcm) -> None: ...
    def send_burst(self, reply_index: int) -> None: ...
    def clear_audio(self) -> None: ...


def mix_noise(clip: Pcm, noise: Pcm, noise_offset: int) -> Pcm:
    noise_samples = noise.take(np.arange(noise_offset, noise_offset + len(clip)), mode="wrap")
    return (clip.astype(np.int32) + noise_samples).clip(-32767, 32767).astype(np.int16)


class Responder:
    active_count = 0
    """Number of active calls in this process."""

    def __init__(self, config: ReferenceAgentConfig, output: AudioOutput, call_index: int) -> None:
        self.reply_timings: list[ReplyTiming] = []
        self._config, self._output, self._call_index = config, output, call_index
        self._frame_samples = round(config.rate * FRAME_S)
        self._loop = asyncio.get_running_loop()
        self._last_sound_s: float | None = None
        self._unsent_samples: Pcm = np.zeros(0, np.int16)
        self._playing_until_s = 0.0
        self._stream_start_s: float | None = None
        self._frames_sent = 0
        self._is_ended = False
        Responder.active_count += 1
        if config.bed is not None:
            self._stream_frame()
        if config.greets:
            self._start_reply(None)

    def receive_audio(self, samples: Pcm, arrived_s: float) -> None:
        """`arrived_s` is taken as the time of the last sample."""
        sound_indices = np.flatnonzero(np.abs(samples) > self._config.hears_over)
        if not len(sound_indices):
            return
        first_s, last_s = (
            arrived_s - (len(samples) - index) / self._config.rate
            for index in (sound_indices[0], sound_indices[-1] + 1)
        )
        is_new_turn, self._last_sound_s = self._last_sound_s is None, float(last_s)
        if is_new_turn:
            self._reply_after_silence()
            if first_s < self._playing_until_s:
                self.reply_timings[-1].cut_in_s = float(first_s)
                self._loop.call_later(first_s + self._config.stop_s - time.monotonic(), self._stop_reply)

    def hang_up(self) -> None:
        self._is_ended = True
        Responder.active_count -= 1

    def _reply_after_silence(self) -> None:
        assert self._last_sound_s is not None
        is_overloaded = Responder.active_count > (self._config.capacity or Responder.active_count)
        delay_s = (is_overloaded and self._config.overloaded_delay_s) or self._config.delay_s
        if (wait_s := self._last_sound_s + delay_s - time.monotonic()) > 0.0005:
            self._loop.call_later(wait_s, self._reply_after_silence)
        elif not self._is_ended:
            turn_end_s, self._last_sound_s = self._last_sound_s, None
            self._start_reply(turn_end_s)

    def _stop_reply(self) -> None:
        if not self._is_ended:
            self._unsent_samples = self._unsent_samples[:0]
            self._playing_until_s = self.reply_timings[-1].cleared_s = time.monotonic()
            self._output.clear_audio()

    def _start_reply(self, turn_end_s: float | None) -> None:
        timing = ReplyTiming(
            (self._call_index + len(self.reply_timings)) % len(self._config.replies), turn_end_s
        )
        self.reply_timings.append(timing)
        clip = self._config.replies[timing.clip]
        self._playing_until_s = time.monotonic() + len(clip) / self._config.rate
        if not self._config.paced:
            self._output.send_burst(timing.clip)
            timing.due_s = time.monotonic()
            timing.sent_s.append(timing.due_s)
            return
        self._unsent_samples = clip
        if self._stream_start_s is None:
            self._stream_frame()

    def _stream_frame(self) -> None:
        noise = self._config.bed
        if self._is_ended or (noise is None and not len(self._unsent_samples)):
            self._stream_start_s = None
            return
        frame = np.zeros(self._frame_samples, np.int16)
        speech, self._unsent_samples = (
            self._unsent_samples[: self._frame_samples],
            self._unsent_samples[self._frame_samples :],
        )
        frame[: len(speech)] = speech
        if self._stream_start_s is None:
            self._frames_sent = 0
        noise_offset = self._call_index * 7919 + self._frames_sent * self._frame_samples
        self._output.send_frame(frame if noise is None else mix_noise(frame, noise, noise_offset))
        sent_s = time.monotonic()
        self._stream_start_s = self._stream_start_s or sent_s
        due_s = self._stream_start_s + self._frames_sent * FRAME_S
        if len(speech):
            timing = self.reply_timings[-1]
            if not timing.sent_s:
                timing.bed_at, timing.due_s = noise_offset, due_s
            timing.sent_s.append(sent_s)
        self._frames_sent += 1
        self._loop.call_later(due_s + FRAME_S - sent_s, self._stream_frame)


def save_agent_config(config: ReferenceAgentConfig, directory: Path) -> None:
    np.savez(directory / "replies.npz", *config.replies)
    if config.bed is not None:
        np.save(directory / "bed.npy", config.bed)
    settings = {name: value for name, value in vars(config).items() if name not in ("replies", "bed")}
    (directory / "manner.json").write_text(json.dumps(settings))


def load_agent_config(directory: Path) -> ReferenceAgentConfig:
    noise_path = directory / "bed.npy"
    return ReferenceAgentConfig(
        replies=list(np.load(directory / "replies.npz").values()),
        bed=np.load(noise_path) if noise_path.exists() else None,
        **json.loads((directory / "manner.json").read_text()),
    )


_BIAS = 132

_inverted = 255 - np.arange(256)
_magnitudes = ((((_inverted & 15) << 3) + _BIAS) << ((_inverted >> 4) & 7)) - _BIAS
FROM_MULAW: Pcm = np.where(_inverted & 128, -_magnitudes, _magnitudes).astype(np.int16)

_samples = np.arange(1 << 16, dtype=np.uint16).view(np.int16).astype(np.int32)
_biased = np.minimum(np.abs(_samples) + _BIAS, 32767)
_segments = np.log2(_biased).astype(np.int32) - 7
_CODES = (255 - ((_samples < 0) << 7 | _segments << 4 | (_biased >> (_segments + 3)) & 15)).astype(np.uint8)


def to_mulaw(samples: Pcm) -> NDArray[np.uint8]:
    return np.asarray(_CODES.take(samples.view(np.uint16)))


@dataclass(frozen=True)
class GroundTruth:
    latencies_ms: list[float]
    stops_ms: list[float]


def read_ground_truth(
    directory: Path, config: ReferenceAgentConfig, *, is_mulaw: bool
) -> dict[str, GroundTruth]:
    """Return the ground truth by call id."""
    log = directory / "answers.jsonl"
    records = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    noise_floor = 0.0 if config.bed is None else float(np.mean(config.bed.astype(float) ** 2))
    truths = {}
    for record in records:
        truth = truths[record["call"]] = GroundTruth([], [])
        for timing in (ReplyTiming(**fields) for fields in record["answers"] if fields["sent_s"]):
            played_s = _compute_audible_times(timing, config, noise_floor, is_mulaw)
            if timing.asked_s is not None and len(played_s):
                truth.latencies_ms.append((played_s[0] - timing.asked_s) * 1000)
            if timing.cut_in_s is not None and len(played_s) and played_s[-1] > timing.cut_in_s:
                truth.stops_ms.append((played_s[-1] - timing.cut_in_s) * 1000)
    return truths


def _compute_audible_times(
    timing: ReplyTiming, config: ReferenceAgentConfig, noise_floor: float, is_mulaw: bool
) -> NDArray[np.float64]:
    """Return the playout time in seconds of each audible sample of a reply."""
    voice, frame_samples = config.replies[timing.clip], config.rate // 50
    if timing.cleared_s is not None:
        voice = voice[: round((timing.cleared_s - timing.due_s) * config.rate)]
    sent = voice if config.bed is None else mix_noise(voice, config.bed, timing.bed_at)
    if is_mulaw:
        voice, sent = FROM_MULAW[to_mulaw(voice)], FROM_MULAW[to_mulaw(sent)]
    frame_powers = (
        (voice[: len(voice) // frame_samples * frame_samples].astype(float) ** 2)
        .reshape(-1, frame_samples)
        .mean(axis=1)
    )
    level = frame_powers[frame_powers >= frame_powers.max() / 1000].mean()
    is_voice = _exceeds_power(voice, level / 1000, config.rate)
    audible = np.flatnonzero(
        is_voice & _exceeds_power(sent, max(level / 1000, noise_floor * 10), config.rate)
    )
    start_s = timing.due_s
    if config.paced and len(audible):  # nothing plays before it has been sent
        first = min(audible[0] // frame_samples, len(timing.sent_s) - 1)
        start_s = max(start_s, timing.sent_s[first] - first * 0.02)
    return start_s + audible / config.rate


def _exceeds_power(samples: Pcm, threshold: float, rate: int) -> NDArray[np.bool_]:
    squares, window_samples = samples.astype(float) ** 2, rate // 200
    smoothed = np.convolve(squares, np.ones(window_samples) / window_samples, "same")
    return np.asarray((squares > threshold) & (smoothed > threshold))
