"""Mono audio with its sample rate, and level measurement.

Levels are mean squares, with full scale at 1. Audio is audible when it is within 30 dB of the utterance's
level and at least 10 dB above the noise floor.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]

FULL_SCALE = 32768


@dataclass(frozen=True, eq=False)
class Clip:
    samples: Samples
    """In the range -1 to 1."""
    rate: int

    @classmethod
    def from_pcm16(cls, pcm: bytes | bytearray, rate: int) -> Self:
        return cls(np.frombuffer(pcm, "<i2") * np.float32(1 / FULL_SCALE), rate)

    @property
    def duration_ms(self) -> float:
        return len(self.samples) * 1000 / self.rate

    @property
    def power(self) -> float:
        """The mean square."""
        return float(self.samples.dot(self.samples)) / max(1, len(self.samples))

    def to_pcm16(self) -> bytes:
        return np.rint(self.samples * FULL_SCALE).clip(-FULL_SCALE, FULL_SCALE - 1).astype("<i2").tobytes()

    def resample(self, rate: int) -> Clip:
        return self if rate == self.rate else Clip(soxr.resample(self.samples, self.rate, rate), rate)

    def slice_ms(self, start_ms: float, end_ms: float) -> Clip:
        start, end = (max(0, round(ms * self.rate / 1000)) for ms in (start_ms, end_ms))
        return Clip(self.samples[start:end], self.rate)


Power = NDArray[np.float32]

BLOCK_MS = 20
MIN_LEVEL_RATIO = 1e-3
MIN_FLOOR_RATIO = 10.0
SILENCE_POWER = 1e-7
"""-70 dBFS: digital silence, and the smallest quantization step of G.711."""
_SMOOTHING_MS = 5


class Span(NamedTuple):
    start_ms: int
    end_ms: int


def sum_durations_ms(spans: Iterable[tuple[int, int]]) -> int:
    return sum(end_ms - start_ms for start_ms, end_ms in spans)


def db_to_power(db: float) -> float:
    return float(10 ** (db / 10))


def compute_power_per_ms(clip: Clip) -> Power:
    squares = _square_samples_per_ms(clip)
    return np.asarray(squares @ np.full(squares.shape[1], 1 / squares.shape[1], np.float32))


def compute_presence_per_ms(clip: Clip) -> Power:
    """Return, for each millisecond, the highest power threshold at which it is audible.

    Both a sample and the mean of the 5 ms around it must exceed the threshold. The mean rejects noise spikes,
    and the sample preserves the position of a sharp onset.
    """
    squares = _square_samples_per_ms(clip)
    if not squares.size:
        return np.zeros(0, np.float32)
    width = _SMOOTHING_MS * squares.shape[1]
    smoothed = np.convolve(squares.ravel(), np.full(width, 1 / width, np.float32))[width // 2 :][
        : squares.size
    ]
    return np.asarray(np.minimum(squares, smoothed.reshape(squares.shape)).max(axis=1))


def _square_samples_per_ms(clip: Clip) -> Power:
    per_ms = -(-clip.rate // 1000)
    samples = clip.resample(per_ms * 1000).samples
    return np.square(samples[: len(samples) // per_ms * per_ms]).reshape(-1, per_ms)


def average_blocks(power: Power, block_ms: int = BLOCK_MS) -> Power:
    return np.asarray(power[: len(power) // block_ms * block_ms].reshape(-1, block_ms).mean(axis=1))


def measure_level(power: Power) -> float:
    """Return the mean power of the 20 ms blocks within 30 dB of the loudest, which excludes pauses."""
    block_power = average_blocks(power) if len(power) >= BLOCK_MS else power
    if not block_power.any():
        return 0.0
    return float(block_power[block_power >= block_power.max() * MIN_LEVEL_RATIO].mean())


def compute_audible_threshold(level: float, floor: float) -> float:
    return max(level * MIN_LEVEL_RATIO, floor * MIN_FLOOR_RATIO, SILENCE_POWER)


def find_runs(mask: NDArray[np.bool_], max_gap: int = 0) -> list[Span]:
    """Return the index ranges where `mask` is true, merged across gaps of at most `max_gap`."""
    indices = np.flatnonzero(mask)
    if not len(indices):
        return []
    breaks = np.flatnonzero(np.diff(indices) > max_gap + 1)
    starts, ends = indices[np.r_[0, breaks + 1]], indices[np.r_[breaks, -1]] + 1
    return list(map(Span, starts.tolist(), ends.tolist(), strict=False))


_INVERTED_CORRELATION = -0.5
_MIN_REFERENCE_ENERGY = 0.1
"""Relative to the loudest channel."""


def downmix_channels(block: Samples) -> Samples:
    """Average the columns of `block`, after correcting any with inverted polarity, which would cancel."""
    if block.shape[1] > 1:
        energies = np.square(block).sum(axis=0, dtype=np.float64)
        # Not the loudest channel: that can alternate between blocks, and flip the polarity of the mix.
        reference = int(np.argmax(energies >= _MIN_REFERENCE_ENERGY * energies.max()))
        products = (block * block[:, [reference]]).sum(axis=0, dtype=np.float64)
        is_inverted = products < _INVERTED_CORRELATION * np.sqrt(energies * energies[reference])
        block = np.where(is_inverted, -block, block)
    return np.asarray(block.mean(axis=1, dtype=np.float32))
