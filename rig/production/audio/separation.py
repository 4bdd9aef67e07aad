"""Separates the speakers of a recording: echo removal, and splitting a mono mix by transcript times.

Linear echo is subtracted, which also works during double talk. Residual and codec-distorted echo is
attenuated wherever the other channel's level accounts for it.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy import fft
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rig.audio.clip import (
    SILENCE_POWER,
    Clip,
    Power,
    Samples,
    Span,
    average_blocks,
    compute_power_per_ms,
    db_to_power,
    measure_level,
    sum_durations_ms,
)
from rig.audio.files import StoredTrack, open_stereo_flac
from rig.production.audio.decoding import clip_spans, find_overlapping, merge_spans, split_windows
from rig.record import Turn

_BLOCK_MS = 10
_MIN_DELAY_MS, _MAX_DELAY_MS = -40, 1000
_FRAME_MS = 256
_MIN_BLOCKS = 30
_MIN_PEAK_HEIGHT = 12
"""In standard deviations of the cross-correlation. Unrelated voices stay well below this."""
_MIN_ENVELOPE_CORRELATION = 0.45
_MAX_LEVEL_INCREASE = db_to_power(3)
_HEADROOM = db_to_power(12)
_DECAY = db_to_power(-1.5)
"""Per block: the reverberation decay of a small room."""
_TAIL_BLOCKS, _LEAD_BLOCKS = 30, 3


def remove_echo(first: Clip, second: Clip) -> tuple[Clip, Clip]:
    """Remove each channel's echo from the other. A clip with no echo is returned unchanged."""
    clean_first = _subtract_echo(first, second)
    clean_second = _subtract_echo(second, clean_first)
    if clean_first is not first and clean_second is not second:  # repeat with an echo-free reference
        clean_first = _subtract_echo(first, clean_second)
    return (
        _restore_louder_blocks(_suppress_residual_echo(clean_first, clean_second), first),
        _restore_louder_blocks(_suppress_residual_echo(clean_second, clean_first), second),
    )


def _restore_louder_blocks(cleaned: Clip, original: Clip) -> Clip:
    """Restore blocks that became louder: subtracting residual echo from silence adds sound."""
    if cleaned is not original:
        is_worse = _compute_levels(cleaned) > _MAX_LEVEL_INCREASE * _compute_levels(original)
        worse = np.flatnonzero(np.repeat(is_worse, _BLOCK_MS * original.rate // 1000))
        cleaned.samples[worse] = original.samples[worse]
    return cleaned


def _compute_levels(clip: Clip) -> Power:
    return average_blocks(compute_power_per_ms(clip), _BLOCK_MS)


def _find_dominant_blocks(reference: Power, target: Power) -> NDArray[np.bool_]:
    """Return the blocks where `reference` is active and louder than `target`, and so cannot be its echo."""
    return (
        reference > max(measure_level(np.repeat(reference, _BLOCK_MS)) * db_to_power(-15), SILENCE_POWER)
    ) & (reference > target)


def _delay_signal(values: Samples, delay: int) -> Samples:
    return np.pad(values, (max(0, delay), max(0, -delay)))[max(0, -delay) :][: len(values)]


def _subtract_echo(target: Clip, reference: Clip) -> Clip:
    target_levels = _compute_levels(target)
    is_dominant = _find_dominant_blocks(_compute_levels(reference), target_levels)
    if is_dominant.sum() < _MIN_BLOCKS or target_levels.max() <= SILENCE_POWER:
        return target
    per_ms = target.rate // 1000
    leading = np.repeat(is_dominant, _BLOCK_MS * per_ms)
    if (
        delay := _estimate_delay(target.samples, reference.samples[: len(leading)] * leading, per_ms)
    ) is None:
        return target
    hop = _FRAME_MS * per_ms // 2
    target_spectra, reference_spectra = (
        _compute_stft(samples, hop) for samples in (target.samples, _delay_signal(reference.samples, delay))
    )
    target_power, reference_power = (
        np.square(np.abs(spectra)).sum(axis=1) for spectra in (target_spectra, reference_spectra)
    )
    loud = reference_power > reference_power.max() * db_to_power(-25)
    ratio = target_power / (reference_power + 1e-12)
    is_echo_only = loud & (ratio <= min(1.0, 3 * float(np.median(ratio[loud]))))
    weight = np.square(np.abs(reference_spectra[is_echo_only])).sum(axis=0)
    echo_path = (target_spectra[is_echo_only] * reference_spectra[is_echo_only].conj()).sum(axis=0) / (
        weight + weight.max() * 1e-5 + 1e-12
    )
    halves = (fft.irfft(reference_spectra * echo_path) * _create_sine_window(hop)).reshape(-1, 2, hop)
    echo = (halves[1:, 0] + halves[:-1, 1]).ravel()[: len(target.samples)]
    return Clip(target.samples - echo.astype(np.float32), target.rate)


def _create_sine_window(hop: int) -> Samples:
    return np.sin(np.pi * (np.arange(2 * hop) + 0.5) / (2 * hop)).astype(np.float32)


def _compute_stft(samples: Samples, hop: int) -> NDArray[np.complex64]:
    frames = sliding_window_view(np.pad(samples, (hop, 2 * hop)), 2 * hop)[::hop]
    return np.asarray(fft.rfft(frames * _create_sine_window(hop)))


def _estimate_delay(target: Samples, reference: Samples, per_ms: int) -> int | None:
    """Return the delay in samples by GCC-PHAT, whose spectral whitening sharpens the peak."""
    hop = 2048 * per_ms
    cross = (_compute_stft(target[: len(reference)], hop) * _compute_stft(reference, hop).conj()).sum(axis=0)
    lags = np.arange(_MIN_DELAY_MS * per_ms, _MAX_DELAY_MS * per_ms)
    correlation = np.abs(fft.irfft(cross / (np.abs(cross) + 1e-12))[lags])
    return (
        int(lags[correlation.argmax()])
        if correlation.max() > _MIN_PEAK_HEIGHT * np.sqrt(np.square(correlation).mean())
        else None
    )


def _suppress_residual_echo(target: Clip, reference: Clip) -> Clip:
    target_levels, reference_levels = _compute_levels(target), _compute_levels(reference)
    if (lag := _estimate_envelope_lag(target_levels, reference_levels)) is None:
        return target
    echo_envelope = _delay_signal(reference_levels, lag)
    is_dominant = _find_dominant_blocks(echo_envelope, target_levels)
    decays = _DECAY ** np.arange(_TAIL_BLOCKS, -2 * _LEAD_BLOCKS, -1).clip(0)
    around = sliding_window_view(
        np.pad(echo_envelope, (_TAIL_BLOCKS + _LEAD_BLOCKS, _LEAD_BLOCKS - 1)), len(decays)
    )
    echo_envelope = (around * decays).max(axis=1)
    max_echo_level = (
        echo_envelope * np.median(target_levels[is_dominant] / echo_envelope[is_dominant]) * _HEADROOM
    )
    # Attenuate only to the noise floor; otherwise the background noise would fluctuate.
    noise_floor = np.percentile(target_levels, 20)
    gain = np.where(
        (target_levels < max_echo_level) & (target_levels > noise_floor),
        np.sqrt(noise_floor / (target_levels + 1e-20)),
        1,
    )
    samples = target.samples.copy()
    by_sample = np.repeat(gain.astype(np.float32), _BLOCK_MS * target.rate // 1000)
    samples[: len(by_sample)] *= by_sample
    return Clip(samples, target.rate)


def _estimate_envelope_lag(target: Power, reference: Power) -> int | None:
    """Return the lag in blocks at which this channel's envelope follows the other's, or None."""
    if _find_dominant_blocks(reference, target).sum() < _MIN_BLOCKS:
        return None
    active_blocks = np.flatnonzero(
        reference > measure_level(np.repeat(reference, _BLOCK_MS)) * db_to_power(-25)
    )
    target_deltas, reference_deltas = (
        _compute_level_deltas(target),
        _compute_level_deltas(reference)[active_blocks],
    )

    def correlate_at(lag: int) -> float:
        deltas = target_deltas[(active_blocks + lag).clip(0, len(target) - 1)]
        spread = np.sqrt(np.square(deltas).sum() * np.square(reference_deltas).sum())
        return float((deltas * reference_deltas).sum() / (spread + 1e-9))

    lag = max(range(_MIN_DELAY_MS // _BLOCK_MS, _MAX_DELAY_MS // _BLOCK_MS), key=correlate_at)
    significance_threshold = 8 / np.sqrt(len(active_blocks))
    is_echo = (
        correlate_at(lag) > max(_MIN_ENVELOPE_CORRELATION, significance_threshold)
        and _find_dominant_blocks(_delay_signal(reference, lag), target).any()
    )
    return lag if is_echo else None


def _compute_level_deltas(levels: Power) -> Power:
    """Return the log-level change over 50 ms, clipped so that a few sharp onsets do not dominate."""
    logs = np.log10(levels + SILENCE_POWER / 10)
    return np.asarray((logs - _delay_signal(logs, 5)).clip(-0.5, 0.5))


SPEAKERS = ("caller", "agent")
_TOLERANCE_MS = 400
"""A transcript turn may overlap the other speaker's speech by this much without being assigned any."""
_SEARCH_MARGIN_MS = 1000
_CALLER_PADDING_MS = 120


def estimate_turn_spans(transcript: Sequence[Turn], speech: Sequence[Span]) -> list[tuple[Turn, Span]]:
    """Return each turn's span. A turn with no end, or only whole seconds, lasts until the next starts."""
    turns = sorted(
        (turn for turn in transcript if turn.start_ms is not None), key=lambda turn: turn.start_ms or 0
    )
    is_coarse = all(ms % 1000 == 0 for turn in turns for ms in (turn.start_ms or 0, turn.end_ms or 0))
    starts = [turn.start_ms or 0 for turn in turns]
    ends = [
        turn.end_ms if turn.end_ms and turn.end_ms > start_ms and not is_coarse else None
        for turn, start_ms in zip(turns, starts, strict=True)
    ]
    late_ms = _TOLERANCE_MS + 1000 * is_coarse
    starts = [
        ms if end_ms else _find_nearby_onset(ms, late_ms, speech)
        for ms, end_ms in zip(starts, ends, strict=True)
    ]
    last_ms = speech[-1].end_ms if speech else 0
    return [
        (turn, Span(start_ms, end_ms or max(start_ms + 1, next_ms)))
        for turn, start_ms, end_ms, next_ms in zip(turns, starts, ends, [*starts[1:], last_ms], strict=False)
    ]


def _find_nearby_onset(at_ms: int, late_ms: int, speech: Sequence[Span]) -> int:
    """Return the nearby onset after the longest pause, which is the most likely start of a turn."""

    def measure_pause(start_ms: int) -> int:
        earlier = find_overlapping(speech, start_ms - 3000, start_ms)
        return start_ms - earlier[-1].end_ms if earlier else 3000

    earliest_ms = at_ms - _TOLERANCE_MS
    onsets = [
        start for start, _ in find_overlapping(speech, earliest_ms, at_ms + late_ms) if start >= earliest_ms
    ]
    return max(onsets, key=measure_pause, default=at_ms)


def get_transcript_spans(transcript: Sequence[Turn], speech: Sequence[Span]) -> list[list[Span]]:
    """Return each speaker's spans according to the transcript."""
    spoken = estimate_turn_spans(transcript, speech)
    return [
        merge_spans((span for turn, span in spoken if turn.speaker == speaker), 0) for speaker in SPEAKERS
    ]


def assign_speakers(speech: Sequence[Span], transcript_spans: list[list[Span]]) -> list[list[Span]]:
    """Assign each span to one speaker. Split a span with both speakers at the transcript's times."""
    sides: list[list[Span]] = [[], []]
    for span in speech:
        parts = [clip_spans(spans, span) for spans in transcript_spans]
        if all(_has_significant_overlap(span, spans) for spans in transcript_spans):
            first = min(parts, key=lambda spans: spans[0].start_ms)
            first[0] = first[0]._replace(start_ms=span.start_ms)
            last = max(parts, key=lambda spans: spans[-1].end_ms)
            last[-1] = last[-1]._replace(end_ms=span.end_ms)
            for side, spans in zip(sides, parts, strict=True):
                side += spans
        else:
            near = (span.start_ms - _SEARCH_MARGIN_MS, span.end_ms + _SEARCH_MARGIN_MS)
            weights = [
                (sum_durations_ms(clip_spans(spans, span)), sum_durations_ms(clip_spans(spans, near)))
                for spans in transcript_spans
            ]
            if any(max(weights)):
                sides[weights.index(max(weights))].append(span)
    return [merge_spans(spans) for spans in sides]


def _has_significant_overlap(span: Span, transcript_spans: Sequence[Span]) -> bool:
    return any(
        sum_durations_ms(clip_spans([transcript_span], span))
        > min(_TOLERANCE_MS, 0.8 * sum_durations_ms([transcript_span]))
        > 1
        for transcript_span in find_overlapping(transcript_spans, *span)
    )


def write_split_mix(mix: StoredTrack, sides: list[list[Span]], duration_ms: int, flac: Path) -> None:
    """Write the caller's speech to channel 0, and the agent's speech and all other audio to channel 1."""
    per_ms = mix.rate // 1000
    with open_stereo_flac(flac, mix.rate) as file:
        for (zero_ms, until_ms), _ in split_windows(duration_ms):
            samples = mix.slice_ms(zero_ms, until_ms).samples
            mask = np.zeros((len(samples), 2), np.bool_)
            for side, edge_ms in enumerate((_CALLER_PADDING_MS, 0)):
                for start_ms, end_ms in find_overlapping(sides[side], zero_ms - edge_ms, until_ms + edge_ms):
                    first, last = max(0, start_ms - edge_ms - zero_ms), end_ms + edge_ms - zero_ms
                    mask[first * per_ms : last * per_ms, side] = True
            mask[:, 1] |= ~mask[:, 0]
            file.write(samples[:, np.newaxis] * mask)
