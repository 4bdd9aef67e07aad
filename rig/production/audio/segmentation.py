"""Finds speech in one channel of a production recording, including short backchannels and speech in noise.

In noise, a level threshold misses the decay of a word, which would inflate every latency. Part of the decay
still shows in the bands with the least noise. A small dilated convolutional network uses those bands to
estimate the clean speech's boundary. Its input runs outward from the speech, so onsets are time-reversed.
scripts/make_edge_net.py trains it.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain, filterfalse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import fft
from numpy.lib.stride_tricks import sliding_window_view

from rig.audio.clip import (
    MIN_FLOOR_RATIO,
    MIN_LEVEL_RATIO,
    Clip,
    Power,
    Samples,
    Span,
    average_blocks,
    compute_audible_threshold,
    compute_power_per_ms,
    compute_presence_per_ms,
    db_to_power,
    find_runs,
    measure_level,
    sum_durations_ms,
)
from rig.production.audio.decoding import find_overlapping, merge_spans
from rig.speech.segmentation import PAUSE_MS, Mask, find_speech
from rig.speech.vad import CHUNK_MS, VadState, compute_speech_probabilities

RATE = 8000
HOP_MS = 8
INSIDE_FRAMES, OUTSIDE_FRAMES = 40, 56
"""Frames on the speech side and the noise side of the level-based boundary."""
DILATIONS = (1, 2, 4, 8, 16, 24, 2)
"""The dilation of each layer's three-frame kernel."""
WEIGHTS_FILE = Path(__file__).with_name("edge_net.npz")

_HOP = HOP_MS * RATE // 1000
_TAPER = np.hanning(4 * _HOP).astype(np.float32)
_BANDS = (2, 4, 6, 8, 10, 12, 14, 17, 20, 24, 29, 35, 42, 50, 60, 72, 86, 102, 116)
"""The first FFT bin of each band. The low bands are narrow enough to isolate one harmonic."""
_POWER_EPSILON = MIN_LEVEL_RATIO / 1000

Weights = Mapping[str, Samples]


def compute_band_powers(samples: Samples) -> Power:
    """Return (frames, bands). The last two, full-band and high-pass, span one hop to resolve sharp edges."""
    frames = sliding_window_view(np.pad(samples, 2 * _HOP), 4 * _HOP)[::_HOP]
    spectra = np.square(np.abs(fft.rfft(frames * _TAPER))) * (2 / len(_TAPER) / np.square(_TAPER).sum())
    middles = frames[:, 3 * _HOP // 2 : 5 * _HOP // 2]
    short_powers = [np.square(signal).mean(axis=1) for signal in (middles, np.diff(middles))]
    return np.column_stack([np.add.reduceat(spectra, _BANDS, axis=1), *short_powers])


def compute_noise_profile(noise: Power) -> Power:
    """Return the median and 90th percentile power of each band."""
    return np.asarray(np.percentile(noise, [50, 90], axis=0), np.float32)


def compute_features(frames: Power, profiles: Power, is_onset: Samples) -> Samples:
    """Take a batch of frame sequences, with all powers relative to the speech level."""
    median, high = profiles[:, :1] + _POWER_EPSILON, profiles[:, 1:] + _POWER_EPSILON
    parts = (
        np.log1p(frames / median) / 2 - 0.5,
        np.log1p((frames - high).clip(0) / MIN_LEVEL_RATIO) / 3,
        np.log(median / MIN_LEVEL_RATIO) / 4,
        np.log(high / median).clip(max=8) / 2 - 0.5,
        is_onset[:, np.newaxis, np.newaxis],
    )
    broadcast_parts = [np.broadcast_to(part, (*frames.shape[:2], part.shape[2])) for part in parts]
    return np.concatenate(broadcast_parts, axis=2, dtype=np.float32)


def stack_neighbours(state: Samples, dilation: int) -> Samples:
    width = state.shape[2]
    wide = np.zeros((*state.shape[:2], 3 * width), np.float32)
    wide[:, dilation:, :width] = state[:, :-dilation]
    wide[:, :, width : 2 * width] = state
    wide[:, :-dilation, 2 * width :] = state[:, dilation:]
    return wide


def compute_activations(features: Samples, weights: Weights) -> list[Samples]:
    """Return the activations before each layer and after the last."""
    states = [np.maximum(features @ weights["in"] + weights["in_bias"], 0)]
    for layer, bias, dilation in zip(weights["layers"], weights["biases"], DILATIONS, strict=True):
        states.append(states[-1] + np.maximum(stack_neighbours(states[-1], dilation) @ layer + bias, 0))
    return states


def compute_probabilities(state: Samples, weights: Weights) -> Samples:
    """Return, for each sequence, the probability that the boundary is at each frame."""
    scores = state @ weights["out"]
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))


@cache
def load_weights() -> Weights:
    with np.load(WEIGHTS_FILE) as file:
        return {name: file[name].astype(np.float32) for name in file}


_CLEAR_BEFORE_MS, _CLEAR_AFTER_MS = 200, 350
_MIN_NOISE_MS, _NOISE_AROUND_MS = 300, 6000
_NEIGHBOUR_MS = 80
"""A sound this close to an adjacent span belongs to that span's onset or decay."""
_TOLERANCE_KERNEL = np.array([0.5, 1, 1, 1, 1, 1, 0.5])
_MIN_SPAN_MS = 60
_BURST = db_to_power(-12)
_BURSTS_AROUND_MS, _BURST_UNCERTAINTY_MS = 3000, 200
_TAIL_PROBABILITY = 0.025
"""The probability, on each side, that a boundary lies outside its uncertainty interval."""


class DetectedSpeech(NamedTuple):
    spans: list[Span]
    uncertainties_ms: dict[int, int]
    """The uncertainty of each boundary that noise masks, keyed by the boundary's offset."""


def refine_boundaries(clip: Clip, spans: Sequence[Span]) -> DetectedSpeech:
    clip = clip.resample(RATE)
    power = compute_power_per_ms(clip)
    is_noise = np.ones(len(power), np.bool_)
    for start, end in spans:
        is_noise[max(0, start - _CLEAR_BEFORE_MS) : end + _CLEAR_AFTER_MS] = False
    if not spans or is_noise.sum() < _MIN_NOISE_MS:
        return DetectedSpeech(list(spans), {})
    levels = [measure_level(power[slice(*span)]) for span in spans]
    median = float(np.median(levels))
    if np.median(average_blocks(power[is_noise])) * MIN_FLOOR_RATIO < median * MIN_LEVEL_RATIO:
        return DetectedSpeech(
            list(spans), _find_burst_uncertainties(is_noise & (power > median * _BURST), spans)
        )
    bands, noise = compute_band_powers(clip.samples), np.flatnonzero(is_noise[::HOP_MS])
    uncertainties_ms: dict[int, int] = {}

    def refine_boundary(rough_ms: int, direction: int, level: float, limit_ms: int) -> int:
        rough_frame = round(rough_ms / HOP_MS)
        noise_index, around = np.searchsorted(noise, rough_frame), _NOISE_AROUND_MS // HOP_MS
        near = noise[max(0, noise_index - around) : noise_index + around]
        run = rough_frame + direction * np.arange(-INSIDE_FRAMES, OUTSIDE_FRAMES)
        is_valid = (direction * (limit_ms - run * HOP_MS) > 0) & (run >= 0) & (run < len(bands))
        run = np.where(is_valid, run, np.resize(near, len(run)))
        frame, uncertainty = _estimate_boundary(
            _predict_boundary(bands[run] / level, bands[near] / level, direction) * is_valid
        )
        boundary_ms = int(
            np.clip(round((rough_frame + direction * (frame - INSIDE_FRAMES)) * HOP_MS), 0, len(power))
        )
        uncertainties_ms[boundary_ms] = round(uncertainty * HOP_MS)
        return boundary_ms

    earliest = [0, *(end + _NEIGHBOUR_MS for _, end in spans)]
    latest = [*(start - _NEIGHBOUR_MS for start, _ in spans[1:]), len(power)]
    refined = []
    for span, level, first_ms, last_ms in zip(spans, levels, earliest, latest, strict=False):
        if sum_durations_ms([span]) < _MIN_SPAN_MS:  # a click has no decay
            refined.append(span)
            continue
        start = refine_boundary(span.start_ms, -1, level, first_ms) if span.start_ms else 0
        end = refine_boundary(span.end_ms, 1, level, last_ms) if span.end_ms < len(power) else span.end_ms
        refined.append(Span(start, end) if end - start >= _MIN_SPAN_MS else span)
    return DetectedSpeech(merge_spans(refined), uncertainties_ms)


def _find_burst_uncertainties(bursts: Mask, spans: Sequence[Span]) -> dict[int, int]:
    """With little noise, boundaries are exact unless a burst, such as a bark, merged with the speech."""
    return {
        edge_ms: _BURST_UNCERTAINTY_MS
        for edge_ms in chain.from_iterable(spans)
        if bursts[max(0, edge_ms - _BURSTS_AROUND_MS) : edge_ms + _BURSTS_AROUND_MS].sum() > _MIN_SPAN_MS
    }


def _predict_boundary(run: Power, noise: Power, direction: int) -> Samples:
    weights, profile = load_weights(), compute_noise_profile(noise)
    features = compute_features(run[np.newaxis], profile[np.newaxis], np.array([direction < 0], np.float32))
    return np.asarray(compute_probabilities(compute_activations(features, weights)[-1], weights)[0] + 1e-12)


def _estimate_boundary(probabilities: Samples) -> tuple[float, float]:
    """Return the centre of the most probable seven-frame window, and its uncertainty, in frames."""
    frames = np.arange(len(probabilities))
    is_near = (
        np.abs(frames - np.convolve(probabilities, _TOLERANCE_KERNEL, "same").argmax())
        <= len(_TOLERANCE_KERNEL) // 2
    )
    position = float(np.average(frames, weights=probabilities * is_near))
    bounds = np.interp(
        [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY],
        np.cumsum(probabilities) / probabilities.sum(),
        frames + 0.5,
    )
    return position, float(np.abs(bounds - position).max())


_WORD_MS = (120, 2000)
_MIN_WORD_LEVEL = db_to_power(-12)
"""Relative to the speaker's level. Quieter speech is usually a background talker."""
_MIN_WORD_SNR = db_to_power(15)
_VAD_INPUT_LEVEL = db_to_power(-20)
_MIN_SPEECH_PROBABILITY = 0.8
_CLOSURE_MS = 50


def detect_speech(clip: Clip) -> DetectedSpeech:
    spans = find_speech(clip, chunked=True)
    return refine_boundaries(clip, merge_spans([*spans, *_find_missed_words(clip, spans)]))


def _find_missed_words(clip: Clip, spans: list[Span]) -> list[Span]:
    """Rerun the VAD with fresh state: it misses an isolated "mm-hm" or the first word after music."""
    power = compute_power_per_ms(clip)
    is_speech = np.zeros(len(power), np.bool_)
    for start, end in spans:
        is_speech[start:end] = True
    if not len(rest := average_blocks(power[~is_speech])):
        return []
    level, noise_floor = measure_level(power[is_speech] if spans else power), float(np.median(rest))
    is_audible = compute_presence_per_ms(clip) > compute_audible_threshold(level, noise_floor)

    def is_beside_speech(sound: Span) -> bool:
        return bool(find_overlapping(spans, sound.start_ms - PAUSE_MS, sound.end_ms + PAUSE_MS))

    def is_word(sound: Span) -> bool:
        sound_level = measure_level(power[slice(*sound)])
        is_loud = sound_level > max(level * _MIN_WORD_LEVEL, noise_floor * _MIN_WORD_SNR)
        if not (is_loud and _WORD_MS[0] <= sum_durations_ms([sound]) <= _WORD_MS[1]):
            return False
        start, end = max(0, sound.start_ms - 2 * CHUNK_MS), min(len(power), sound.end_ms + 3 * CHUNK_MS)
        gain = np.repeat(~is_speech[start:end], clip.rate // 1000) * np.float32(
            (_VAD_INPUT_LEVEL / sound_level) ** 0.5
        )
        isolated_clip = Clip(clip.slice_ms(start, end).samples * gain, clip.rate)
        return bool(
            compute_speech_probabilities([(VadState(), isolated_clip)])[0].max() > _MIN_SPEECH_PROBABILITY
        )

    isolated = filterfalse(is_beside_speech, find_runs(is_audible, max_gap=PAUSE_MS))
    adjacent = filter(is_beside_speech, find_runs(is_audible & ~is_speech, max_gap=_CLOSURE_MS))
    return list(filter(is_word, [*isolated, *adjacent]))
