"""Audio defects in the agent's speech: level, clipping, dropouts, clicks, wrong encoding and wrong rate.

The VAD may reject audio in the wrong encoding or at the wrong rate, so those checks use all loud audio.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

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
    measure_level,
    sum_durations_ms,
)
from rig.audio.files import StoredTrack
from rig.record import Finding, Turn
from rig.record.turn import AudioArtifact, AudioQuality
from rig.speech.artifacts import find_artifacts
from rig.speech.capture import PlayoutLog
from rig.speech.continuity import find_inserted_silences, find_stutter, find_sustained_sounds
from rig.speech.splices import find_stale_audio, measure_end_drop_db
from rig.speech.vad import VadState, compute_speech_probabilities

RATE = 8000
_HOP = 40
_FFT = 512
_BANDS_HZ = np.linspace(300, 2400, 22)
_SCALES = 1.5 ** np.linspace(-2, 1.25, 27)
"""At larger scales the bands would exceed the telephone bandwidth."""
_ORDERS = np.arange(1, 9)
_DCT_MATRIX = (
    np.cos(np.pi * np.outer(np.arange(len(_BANDS_HZ)) + 0.5, _ORDERS) / len(_BANDS_HZ)) * _ORDERS**0.5
)
_MIN_FRAMES, _MANY_FRAMES = 160, 320
_PITCH_FRAME = 400
_MAX_PITCH_PERIOD = 200


@dataclass(frozen=True)
class VoiceFeatures:
    """Three features that playback at the wrong sample rate scales together: pitch, formants and tempo."""

    pitch_hz: float
    vowel_scale: float
    """Formant frequencies relative to a male voice. A female voice is near 1.2."""
    phone_duration_ms: float
    """The typical duration of a phone."""
    has_many_vowels: bool
    """With few vowels, `vowel_scale` is unreliable."""


def measure_voice(speech: Clip) -> VoiceFeatures | None:
    """Returns None if there is too little voiced audio to measure."""
    samples = speech.resample(RATE).samples
    if len(samples) < _MIN_FRAMES * _HOP:
        return None
    spectra, is_loud = compute_spectra(samples)
    if is_loud.sum() < _MIN_FRAMES or not (pitch_hz := _estimate_pitch_hz(samples)):
        return None
    loud = spectra[is_loud][::3]
    similarities = [
        (compute_cepstra(loud, scale) @ _load_vowel_centroids().T).max(axis=1).mean() for scale in _SCALES
    ]
    scale, phone_duration_ms = (
        float(_SCALES[np.argmax(similarities)]),
        _estimate_phone_duration_ms(compute_cepstra(spectra, 1.2), is_loud),
    )
    return VoiceFeatures(
        pitch_hz, scale, phone_duration_ms, has_many_vowels=bool(is_loud.sum() >= _MANY_FRAMES)
    )


def compute_spectra(samples: Samples) -> tuple[Samples, np.ndarray]:
    """Return one power spectrum per 5 ms, and a mask of the loud ones."""
    frames = sliding_window_view(samples, 200)[::_HOP]
    spectra = np.abs(np.fft.rfft(frames * np.hanning(200).astype(np.float32), _FFT)) ** 2
    power = spectra.sum(axis=1)
    return spectra, power > np.percentile(power, 90) / 20


def compute_cepstra(spectra: Samples, scale: float) -> Samples:
    """Return unit-length, mean-normalized cepstra, from a filter bank scaled in frequency by `scale`."""
    hz = np.fft.rfftfreq(_FFT, 1 / RATE)[:, np.newaxis]
    bands = np.exp(-0.5 * ((hz / scale - _BANDS_HZ) / 75) ** 2).astype(np.float32)
    cepstra = np.log(spectra @ bands + 1e-7) @ _DCT_MATRIX
    cepstra -= cepstra.mean(axis=0)
    return np.asarray(cepstra / (np.linalg.norm(cepstra, axis=1, keepdims=True) + 1e-9), np.float32)


@cache
def _load_vowel_centroids() -> Samples:
    with (files("rig.speech") / "vowels.txt").open() as table:
        return np.loadtxt(table, np.float32)


def _estimate_pitch_hz(samples: Samples) -> float | None:
    frames = sliding_window_view(samples, _PITCH_FRAME)[::160]
    power = np.square(frames).mean(axis=1)
    window = np.hanning(_PITCH_FRAME)

    def autocorrelate(signal: np.ndarray) -> np.ndarray:
        values = np.fft.irfft(np.abs(np.fft.rfft(signal, 1024)) ** 2)[..., :_MAX_PITCH_PERIOD]
        return np.asarray(values / values[..., :1])

    correlation = autocorrelate(frames[power > np.percentile(power, 90) / 10] * window)
    correlation /= np.maximum(autocorrelate(window), 0.3)
    correlation *= np.maximum.accumulate(correlation < 0, axis=1)  # no period lies before the first trough
    best = correlation.max(axis=1, keepdims=True)
    periods = np.argmax(
        (correlation > 0.85 * best) & (correlation >= np.roll(correlation, -1, axis=1)), axis=1
    )
    voiced = periods[best[:, 0] > 0.6]
    return RATE / float(np.median(voiced)) if len(voiced) > len(periods) / 3 else None


def _estimate_phone_duration_ms(cepstra: Samples, is_loud: np.ndarray) -> float:
    """Return the lag at which the spectral self-similarity falls to 0.4."""
    lags = np.arange(2, 60, 2)
    cepstra = cepstra - cepstra[is_loud].mean(axis=0)
    cepstra /= np.linalg.norm(cepstra, axis=1, keepdims=True) + 1e-9
    similarities = [(cepstra[lag:] * cepstra[:-lag]).sum(axis=1)[is_loud[lag:]].mean() for lag in lags]
    return float(np.interp(-0.4, -np.minimum.accumulate(similarities), lags)) * _HOP * 1000 / RATE


_LEAD_MS = 500
_TAIL_MS = 1000
_SUSTAINED_TAIL_MS = 4000
_MAX_ARTIFACT_SEARCH_MS = 30_000
_MIN_DROPOUT_MS = 40
_MIN_GAP_MS = 15
_MAX_PADDED_DROPOUT_MS = 300
_EDGE_MS = 6
_MAX_HEADER_MS = 9
_HEADER_POWER = db_to_power(-22)
_NEAR_FULL_SCALE = 0.95


def measure_audio_quality(
    track: Clip | StoredTrack, turn: Turn, playout_log: PlayoutLog | None
) -> AudioQuality:
    """If `playout_log` is None, no playout queue was observed, and no dropout is reported."""
    start_ms, end_ms = turn.span
    origin_ms = max(0, start_ms - _LEAD_MS)
    clip = track.slice_ms(origin_ms, end_ms)
    power = compute_power_per_ms(clip)
    level = measure_level(
        np.concatenate([power[start - origin_ms : end - origin_ms] for start, end in turn.spans])
    )
    speech_samples = sum_durations_ms(turn.spans) * clip.rate / 1000
    dropouts = [(origin_ms + start, origin_ms + end) for start, end in _find_dropouts(power, level)]
    surroundings = track.slice_ms(origin_ms, min(end_ms + _TAIL_MS, origin_ms + _MAX_ARTIFACT_SEARCH_MS))
    surroundings = surroundings.resample(RATE)
    artifacts = find_artifacts(surroundings, origin_ms, turn.span, level)
    if all(artifact.kind == "crackle" for artifact in artifacts):  # each joint of a stutter is a click
        artifacts = find_stutter(surroundings, origin_ms, turn.spans, level) or artifacts
    extended_power = compute_power_per_ms(track.slice_ms(start_ms, end_ms + _SUSTAINED_TAIL_MS))
    artifacts += [
        AudioArtifact(kind="sustained", start_ms=start_ms + start, end_ms=start_ms + end)
        for start, end in find_sustained_sounds(extended_power, level)
    ]
    silences = [(origin_ms + start, origin_ms + end) for start, end in find_inserted_silences(power, level)]
    if playout_log:
        artifacts += find_stale_audio(track, turn.span, playout_log.clears_ms, level)
    return AudioQuality(
        loudness_db=round(10 * float(np.log10(max(level, 1e-10))), 1),
        clipped=round(np.count_nonzero(np.abs(clip.samples) > _NEAR_FULL_SCALE) / max(1, speech_samples), 4),
        holes=[
            dropout
            for dropout in dropouts
            if playout_log and dropout[0] > start_ms and _is_underrun(*dropout, playout_log)
        ],
        starts_abruptly=_starts_abruptly(power, start_ms - origin_ms, level),
        drops_ms=[ms for ms in turn.cuts_ms if _ends_at_full_level(power[: ms - origin_ms], level)],
        clicks_ms=[origin_ms + at_ms for at_ms in _find_clicks(power)],
        saturated=_measure_saturation(clip, speech_samples),
        gaps=[(origin_ms + start, origin_ms + end) for start, end in _find_gaps(power, level)],
        inserted_silences=[
            silence for silence in silences if playout_log and not _was_queue_empty(*silence, playout_log)
        ],
        end_drop_db=measure_end_drop_db(track, end_ms, level),
        artifacts=artifacts,
    )


def _measure_saturation(clip: Clip, speech_samples: float) -> float:
    """The peak is a percentile, because resampling after clipping overshoots the clipping level."""
    magnitudes = np.abs(clip.samples)
    if not (peak_count := round(speech_samples / 200)) or peak_count > len(magnitudes):
        return 0.0
    peak = np.partition(magnitudes, -peak_count)[-peak_count]
    return round(int(np.count_nonzero(magnitudes > 0.8 * peak)) / speech_samples, 4)


def _find_gaps(power: Power, level: float) -> list[Span]:
    """The closure of a plosive is neither as silent nor as abrupt on both sides."""
    return [
        Span(start, end)
        for start, end in find_runs(power < level * db_to_power(-45))
        if end - start >= _MIN_GAP_MS
        and start >= _EDGE_MS
        and end < len(power)
        and min(power[start - _EDGE_MS : start].mean(), power[end : end + _EDGE_MS].mean())
        > level * db_to_power(-12)
    ]


def _find_dropouts(power: Power, level: float) -> list[tuple[int, int]]:
    """Speech fades into and out of a pause. A dropout has abrupt boundaries."""
    dropouts = []
    for start, end in find_runs(power < level * db_to_power(-38)):
        if end - start >= _MIN_DROPOUT_MS and start >= _EDGE_MS and end < len(power):
            softer, louder = sorted((power[start - _EDGE_MS : start].mean(), power[end:][:_EDGE_MS].mean()))
            if softer > level * db_to_power(-20) and louder > level * db_to_power(-12):
                dropouts.append((start, end))
    return dropouts


def _is_underrun(start_ms: int, end_ms: int, playout_log: PlayoutLog) -> bool:
    """Silence that arrived ahead of playout is a pause. A stream that pads with silence has short gaps."""
    if playout_log.get_arrival_ms(end_ms) < start_ms:
        return False
    return _was_queue_empty(start_ms, end_ms, playout_log) or end_ms - start_ms <= _MAX_PADDED_DROPOUT_MS


def _was_queue_empty(start_ms: int, end_ms: int, playout_log: PlayoutLog) -> bool:
    return any(start_ms < at_ms <= end_ms + _EDGE_MS for at_ms in playout_log.restarts_ms)


def _starts_abruptly(power: Power, start_ms: int, level: float) -> bool:
    """A plosive has an equally sudden onset, but is not sustained."""
    before, first = power[max(0, start_ms - 20) : max(0, start_ms - 1)], power[start_ms : start_ms + 24]
    if len(first) < 24 or (len(before) and before.mean() > level * db_to_power(-30)):
        return False
    return bool(min(first[:4].mean(), first[4:14].mean(), first[14:].mean()) > level * db_to_power(-9))


def _ends_at_full_level(power: Power, level: float) -> bool:
    """Whether the last 30 ms are at full level, unlike a fast decay or an adjacent keystroke."""
    return len(power) >= 30 and bool(average_blocks(power[-30:], 10).min() > level * db_to_power(-12))


def _find_clicks(power: Power) -> list[int]:
    """Find WAV headers played as audio: loud, a few milliseconds long, and with no decay."""
    clicks_ms = []
    for start, end in find_runs(power > _HEADER_POWER, max_gap=3):
        before, after = power[max(0, start - 20) : max(0, start - 2)], power[end + 2 : end + 8]
        if end - start <= _MAX_HEADER_MS and len(after):
            peak = power[start:end].max()
            if before.max(initial=0) < peak * db_to_power(-25) and after.mean() < peak * db_to_power(-22):
                clicks_ms.append(start)
    return clicks_ms


_STATIC_POWER = db_to_power(-20)
_STATIC_FLATNESS = 0.2
_MIN_STATIC_MS = 400
_OVERDRIVEN_POWER = db_to_power(-9)
_COMPRESSED_CREST_FACTOR = 3.6
_LOUD_POWER = db_to_power(-32)
_SAMPLE_MS = 7000
_RATIOS = (2, 3, 1 / 2, 1 / 3)
_FAST, _SLOW = "too fast and too high", "too slow and too deep"


def detect_format_errors(track: Clip, speech: Sequence[Span]) -> Iterator[Finding]:
    track = track.resample(RATE)
    power = average_blocks(compute_power_per_ms(track))
    loud, overdriven = (
        _find_block_spans(power > threshold, max_gap=12) for threshold in (_LOUD_POWER, _OVERDRIVEN_POWER)
    )
    voice = measure_voice(_extract_sample(track, speech)) if speech else None
    # A-law decoded as mu-law keeps a voice's spectral peaks, but is far louder than speech or music.
    is_overdriven = sum_durations_ms(overdriven) > max(1000, sum_durations_ms(loud) / 2) and (
        4 * sum_durations_ms(speech) < sum_durations_ms(overdriven)
        or _is_compressed(_extract_sample(track, overdriven), voice)
    )
    if static := _find_static(track, power > _STATIC_POWER) or (overdriven if is_overdriven else []):
        message = f"the agent sent {sum_durations_ms(static) / 1000:.1f} s of loud static in place of speech"
        yield Finding(kind="unintelligible", severity="fail", at_ms=static[0].start_ms, message=message)
        return
    rate_error = _classify_rate_error(voice)
    if loud and not rate_error and (not voice or 2 * sum_durations_ms(speech) < sum_durations_ms(loud)):
        rate_error = _detect_speech_at_other_rate(_extract_sample(track, loud))
    if rate_error:
        message = f"the agent's voice is {rate_error}" + (
            f", at a pitch of {voice.pitch_hz:.0f} Hz" if voice else ""
        )
        at_ms = (loud or speech)[0].start_ms
        yield Finding(kind="wrong_sample_rate", severity="warn", at_ms=at_ms, message=message)


def _is_compressed(sample: Clip, voice: VoiceFeatures | None) -> bool:
    """Whether the crest factor is low and the spectrum is never stationary."""
    has_no_peaks = float(np.abs(sample.samples).max()) ** 2 < _COMPRESSED_CREST_FACTOR**2 * sample.power
    return has_no_peaks and (not voice or voice.phone_duration_ms < 26)


def _find_static(track: Clip, is_loud: np.ndarray) -> list[Span]:
    """Find loud, spectrally flat audio. Vowels have spectral peaks; a loud "s" is short and high-pitched."""
    size = RATE * BLOCK_MS // 1000
    frames = track.samples[: len(is_loud) * size].reshape(-1, size)[is_loud]
    spectra = np.abs(np.fft.rfft(frames * np.hanning(size).astype(np.float32))[:, 2:-6]) ** 2 + 1e-9
    is_static = np.zeros_like(is_loud)
    is_static[is_loud] = np.exp(np.log(spectra).mean(axis=1)) > _STATIC_FLATNESS * spectra.mean(axis=1)
    return [
        Span(start * BLOCK_MS, end * BLOCK_MS)
        for start, end in find_runs(is_static, max_gap=5)
        if (end - start) * BLOCK_MS >= _MIN_STATIC_MS and is_static[start:end].mean() > 0.7
    ]


def _find_block_spans(block_mask: np.ndarray, max_gap: int) -> list[Span]:
    return [Span(start * BLOCK_MS, end * BLOCK_MS) for start, end in find_runs(block_mask, max_gap)]


def _extract_sample(track: Clip, spans: Sequence[Span]) -> Clip:
    segments, remaining_ms = [], _SAMPLE_MS
    for start, end in spans:
        segments.append(track.slice_ms(start, min(end, start + remaining_ms)).samples)
        if (remaining_ms := remaining_ms - (end - start)) <= 0:
            break
    return Clip(np.concatenate(segments), track.rate)


def _classify_rate_error(voice: VoiceFeatures | None) -> str | None:
    """Describe the rate error, if any. Fast speech has normal formants, and a deep voice a normal tempo.

    With few vowels, `vowel_scale` counts only if the tempo or the pitch is also abnormal.
    """
    if not voice:
        return None
    pitch_hz, scale, phone_duration_ms = voice.pitch_hz, voice.vowel_scale, voice.phone_duration_ms
    if (
        (scale > 1.33 and phone_duration_ms / scale < 37)
        or (phone_duration_ms < 28 and pitch_hz > 150)
        or pitch_hz > 400
    ):
        return _FAST if voice.has_many_vowels or phone_duration_ms < 42 or pitch_hz > 300 else None
    is_slow = phone_duration_ms / scale > 74
    if (is_slow and scale < (0.84 if phone_duration_ms > 60 else 0.7)) or (
        phone_duration_ms > 85 and pitch_hz < 80
    ):
        return _SLOW if voice.has_many_vowels or phone_duration_ms > 60 or pitch_hz < 130 else None
    return None


def _detect_speech_at_other_rate(sample: Clip) -> str | None:
    """Hold music and typing are not detected as speech at any rate."""
    if sample.duration_ms < 600:
        return None
    variants = [Clip(sample.samples, round(RATE / ratio)).slice_ms(0, _SAMPLE_MS) for ratio in (1, *_RATIOS)]
    baseline, *others = (
        float(probabilities.mean())
        for probabilities in compute_speech_probabilities([(VadState(), clip) for clip in variants])
    )
    best = int(np.argmax(others))
    if others[best] < 0.8 or baseline > 0.7:
        return None
    return _FAST if _RATIOS[best] > 1 else _SLOW
