"""Finds faults in the continuity of speech: repeated fragments, inserted silence and a sustained sound.

All audio is at 8 kHz. `level` is the mean power of the reply's speech.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rig.audio.clip import (
    BLOCK_MS,
    Clip,
    Power,
    Samples,
    Span,
    average_blocks,
    compute_power_per_ms,
    db_to_power,
    find_runs,
)
from rig.record.turn import AudioArtifact

_SAMPLES_PER_MS = 8

_COPY_WINDOW = 16 * _SAMPLES_PER_MS
_COPY_CONTEXT = 256 * _SAMPLES_PER_MS
"""Shorter than a word, which a prompt that is assembled from recordings can repeat exactly."""
_MIN_PITCH_PERIOD, _MIN_COPY_LAG = 2 * _SAMPLES_PER_MS, 19 * _SAMPLES_PER_MS
_MIN_COPY_SIMILARITY = 0.98
_MIN_ERROR_RATIO = 10
_MIN_FRAGMENT_COUNT = 3
"""Healthy telephone speech has at most one match in 10 s."""
_MAX_MS_PER_FRAGMENT = 3000


def find_stutter(
    clip: Clip, origin_ms: int, spans: Sequence[tuple[int, int]], level: float
) -> list[AudioArtifact]:
    """`clip` starts at `origin_ms` in the call. `spans` and the result are offsets in the call."""
    onsets_ms = [
        origin_ms + fragment.start_ms
        for fragment in find_repeated_fragments(clip.samples, level)
        if any(start_ms <= origin_ms + fragment.start_ms < end_ms for start_ms, end_ms in spans)
    ]
    if len(onsets_ms) < _MIN_FRAGMENT_COUNT or np.median(np.diff(onsets_ms)) > _MAX_MS_PER_FRAGMENT:
        return []
    return [AudioArtifact(kind="stutter", start_ms=onsets_ms[0], end_ms=onsets_ms[-1], value=len(onsets_ms))]


def find_repeated_fragments(samples: Samples, level: float) -> list[Span]:
    """Find audio that matches earlier audio far better than it matches its own previous pitch period.

    In a vowel or a tone, the similarity does not increase with the lag.
    """
    if len(samples) <= _COPY_WINDOW:
        return []
    window_count = len(samples) // _COPY_WINDOW
    squares = np.square(samples[: window_count * _COPY_WINDOW]).reshape(window_count, -1)
    powers = np.median(squares, axis=1)  # the median excludes identical clicks in a pause
    indices = np.flatnonzero(powers > level * db_to_power(-28))
    lag_count = _COPY_CONTEXT - _COPY_WINDOW
    whitened = np.diff(samples, prepend=np.zeros(lag_count + 1, np.float32))
    limit = np.float32(np.sqrt(level) / 3)
    whitened = whitened.clip(-limit, limit)  # otherwise identical clicks would outweigh the speech
    contexts = sliding_window_view(whitened, _COPY_CONTEXT)[::_COPY_WINDOW][indices]
    products = np.fft.irfft(
        np.fft.rfft(contexts) * np.fft.rfft(contexts[:, -_COPY_WINDOW:], _COPY_CONTEXT).conj()
    )[:, : lag_count + 1]
    cumulative = np.concatenate([[0], np.cumsum(np.square(whitened), dtype=np.float64)])
    window_energies = (cumulative[_COPY_WINDOW:] - cumulative[:-_COPY_WINDOW]).astype(np.float32)
    energies = sliding_window_view(window_energies, lag_count + 1)[::_COPY_WINDOW][indices]
    errors_by_lag = (1 - 2 * products / (energies + energies[:, -1:] + 1e-12))[:, ::-1]
    copy_errors = errors_by_lag[:, _MIN_COPY_LAG:].min(axis=1)
    pitch_errors = errors_by_lag[:, _MIN_PITCH_PERIOD:_MIN_COPY_LAG].min(axis=1)
    is_copy = np.zeros(window_count, bool)
    is_copy[indices] = (copy_errors < 1 - _MIN_COPY_SIMILARITY) & (
        pitch_errors > _MIN_ERROR_RATIO * np.maximum(copy_errors, 1e-3)
    )
    window_ms = _COPY_WINDOW // _SAMPLES_PER_MS
    return [Span(start * window_ms, end * window_ms) for start, end in find_runs(is_copy, max_gap=3)]


_MIN_SILENCE_MS, _MAX_SILENCE_MS = 3, 60
_EDGE_MS = 4


def find_inserted_silences(power: Power, level: float) -> list[Span]:
    """Find short digital silences with speech directly on both sides. A plosive's closure has a decay."""
    return [
        Span(start, end)
        for start, end in find_runs(power < level * db_to_power(-50))
        if _MIN_SILENCE_MS <= end - start <= _MAX_SILENCE_MS
        and start >= _EDGE_MS
        and end < len(power)
        and min(power[start - _EDGE_MS : start].mean(), power[end : end + _EDGE_MS].mean())
        > level * db_to_power(-15)
    ]


_STEADY_BLOCK_MS = 100
_MIN_SUSTAINED_MS = 3000
"""Longer than the 2 s of a ringback tone."""
_MAX_STEADY_RATIO = db_to_power(3)


def find_sustained_sounds(power: Power, level: float) -> list[Span]:
    """Find sound at the speech level with a constant envelope. Syllables modulate speech by over 10 dB."""
    blocks, block_count = average_blocks(power, _STEADY_BLOCK_MS), _MIN_SUSTAINED_MS // _STEADY_BLOCK_MS
    if len(blocks) < block_count:
        return []
    windows = sliding_window_view(blocks, block_count)
    minima = windows.min(axis=1)
    is_steady = (minima > level * db_to_power(-8)) & (windows.max(axis=1) < minima * _MAX_STEADY_RATIO)
    return [
        Span(start * _STEADY_BLOCK_MS, (end - 1) * _STEADY_BLOCK_MS + _MIN_SUSTAINED_MS)
        for start, end in find_runs(is_steady, max_gap=block_count)
    ]


_MIN_SOUND_POWER = db_to_power(-40)
_SPEECH_MARGIN_MS = 500
_MAX_SOUND_COUNT = 100


def find_non_speech_sounds(track: Clip, speech: Sequence[Span]) -> list[tuple[int, int]]:
    """Return the first `_MAX_SOUND_COUNT` audible spans of `track` that are not adjacent to `speech`."""
    is_audible = average_blocks(compute_power_per_ms(track)) > _MIN_SOUND_POWER
    for start_ms, end_ms in speech:
        first_block = max(0, start_ms - _SPEECH_MARGIN_MS) // BLOCK_MS
        is_audible[first_block : (end_ms + _SPEECH_MARGIN_MS) // BLOCK_MS] = False
    runs = find_runs(is_audible, max_gap=10)[:_MAX_SOUND_COUNT]
    return [(start * BLOCK_MS, end * BLOCK_MS) for start, end in runs]
