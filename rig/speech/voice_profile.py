"""Speaker comparison between the replies of one call, without a model.

A mean spectrum depends more on the words than on the speaker. So each voiced frame is matched to its nearest
neighbour in the other reply, and only the closest matches count: they are phones that both replies contain.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rig.audio.clip import Clip, Samples
from rig.audio.files import StoredTrack
from rig.record.turn import Turn, VoiceProfile

_RATE = 8000
_FRAME, _HOP, _FFT = 320, 80, 512
_MIN_PERIOD, _MAX_PERIOD = 16, 140
_MIN_PERIODICITY = 0.7
_MIN_VOICED_FRAMES = 80
_BAND_COUNT = 32
_ORDERS = np.arange(1, 14)
_SEMITONE_WEIGHT = 0.3
_MATCHED_FRACTION = 0.15
_SYLLABLE_FRAMES = 12
_COMPARED_REPLY_COUNT = 6
_MAX_SAMPLE_MS = 6000
_MIN_SAMPLE_MS = 1000
_SPEAKER_PAUSE_MS = 1000
"""A recorded notice and the greeting after it can be one turn, with at least this pause between them."""


@dataclass(frozen=True)
class _VoicedFrames:
    features: Samples
    """One row per frame: the mel cepstrum and the pitch."""
    pitch_hz: float
    spread: float
    """The distance between matching frames of this reply, which is large for an expressive voice."""


def add_voice_profiles(track: Clip | StoredTrack, replies: Sequence[Turn]) -> None:
    """Set `sound.voice` on each reply that has enough voiced speech."""
    recent: deque[tuple[int, _VoicedFrames]] = deque(maxlen=_COMPARED_REPLY_COUNT)
    for reply in replies:
        if reply.sound and (frames := _extract_voiced_frames(track, reply.spans)):
            distances = [(start_ms, round(_compare_voices(frames, other), 2)) for start_ms, other in recent]
            reply.sound.voice = VoiceProfile(pitch_hz=round(frames.pitch_hz, 1), distances=distances)
            recent.append((reply.span[0], frames))


def _compare_voices(first: _VoicedFrames, second: _VoicedFrames) -> float:
    distances = _compute_distances(first.features, second.features)
    mean = sum(_average_smallest(distances.min(axis=axis), _MATCHED_FRACTION) for axis in (0, 1)) / 2
    return float(mean * _correct_for_size(distances.size**0.5) / (first.spread * second.spread) ** 0.15)


def _compute_distances(first: Samples, second: Samples) -> Samples:
    squares = np.square(first).sum(axis=1, keepdims=True) + np.square(second).sum(axis=1)
    return np.asarray(np.sqrt(np.maximum(0, squares - 2 * first @ second.T)))


def _average_smallest(values: Samples, fraction: float) -> float:
    return float(np.sort(values)[: int(len(values) * fraction)].mean())


def _correct_for_size(frame_count: float) -> float:
    """The nearest of many frames is nearer than the nearest of few. The factor is 1 for 2 s of voice."""
    return float((frame_count / 200) ** 0.15)


def _extract_voiced_frames(
    track: Clip | StoredTrack, spans: Sequence[tuple[int, int]]
) -> _VoicedFrames | None:
    samples = _extract_ending(track, spans)
    if len(samples) < _MIN_VOICED_FRAMES * _HOP + _FRAME:
        return None
    frames = sliding_window_view(samples, _FRAME)[::_HOP]
    power = np.square(frames).mean(axis=1)
    window = np.hanning(_FRAME).astype(np.float32)
    spectra = np.abs(np.fft.rfft(frames[power > np.percentile(power, 90) / 30] * window, _FFT)) ** 2
    periods, is_voiced = _estimate_periods(spectra, np.abs(np.fft.rfft(window, _FFT)) ** 2)
    if is_voiced.sum() < _MIN_VOICED_FRAMES:
        return None
    bands = spectra[is_voiced] @ _create_mel_filters()
    dct_matrix = np.cos(np.pi * np.outer(np.arange(_BAND_COUNT) + 0.5, _ORDERS) / _BAND_COUNT) * _ORDERS**0.5
    cepstra = np.log(bands + 1e-4 * bands.mean(axis=1, keepdims=True)) @ dct_matrix / _BAND_COUNT
    pitches_hz = _RATE / periods[is_voiced]
    features = np.column_stack([cepstra, _SEMITONE_WEIGHT * 12 * np.log2(pitches_hz / 150)]).astype(
        np.float32
    )
    distances, indices = _compute_distances(features, features), np.arange(len(features))
    distances[np.abs(indices[:, np.newaxis] - indices) < _SYLLABLE_FRAMES] = np.inf
    spread = _average_smallest(distances.min(axis=1), 2 * _MATCHED_FRACTION) * _correct_for_size(
        len(features)
    )
    # Repeated audio matches itself exactly.
    return _VoicedFrames(features, float(np.median(pitches_hz)), max(spread, 0.6))


def _extract_ending(track: Clip | StoredTrack, spans: Sequence[tuple[int, int]]) -> Samples:
    segments, total_ms, next_start_ms = [], 0, spans[-1][1]
    for start_ms, end_ms in reversed(spans):
        is_after_pause = next_start_ms - end_ms >= _SPEAKER_PAUSE_MS and total_ms >= _MIN_SAMPLE_MS
        if is_after_pause or total_ms >= _MAX_SAMPLE_MS:
            break
        next_start_ms = max(start_ms, end_ms - (_MAX_SAMPLE_MS - total_ms))
        segments.append(track.slice_ms(next_start_ms, end_ms).samples)
        total_ms += end_ms - next_start_ms
    return Clip(np.concatenate(segments[::-1]), track.rate).resample(_RATE).samples


def _estimate_periods(spectra: Samples, window_spectrum: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's pitch period in samples, by autocorrelation, and a mask of the voiced frames."""
    correlation = np.fft.irfft(spectra)[:, :_MAX_PERIOD]
    window_correlation = np.fft.irfft(window_spectrum)[:_MAX_PERIOD]
    correlation = correlation / correlation[:, :1] / (window_correlation / window_correlation[0])
    correlation *= np.maximum.accumulate(correlation < 0, axis=1)  # no period lies before the first trough
    correlation[:, :_MIN_PERIOD] = 0
    best = correlation.max(axis=1, keepdims=True)
    is_peak = (correlation > 0.85 * best) & (correlation >= np.roll(correlation, -1, axis=1))
    return np.argmax(is_peak, axis=1), best[:, 0] > _MIN_PERIODICITY


@cache
def _create_mel_filters() -> Samples:
    mels = np.log1p(np.fft.rfftfreq(_FFT, 1 / _RATE) / 700)[:, np.newaxis]
    centers, step = np.linspace(np.log1p(150 / 700), np.log1p(3400 / 700), _BAND_COUNT, retstep=True)
    return np.asarray(np.maximum(0, 1 - np.abs(mels - centers) / step), np.float32)
