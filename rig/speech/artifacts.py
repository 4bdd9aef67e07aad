"""Finds sounds in a reply that a voice cannot make: clicks, a looping buffer, hum, tones and noise.

All audio is at 8 kHz. `level` is the mean power of the reply's speech.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rig.audio.clip import Clip, Samples, db_to_power, find_runs
from rig.record.turn import AudioArtifact

_RATE = 8000
_PER_MS = _RATE // 1000
_MIN_SPEECH_MS = 600


def find_artifacts(clip: Clip, origin_ms: int, span: tuple[int, int], level: float) -> list[AudioArtifact]:
    """`clip` starts at `origin_ms` in the call, and surrounds the speech at `span`."""
    speech = clip.slice_ms(span[0] - origin_ms, span[1] - origin_ms)
    if speech.duration_ms < _MIN_SPEECH_MS or not level:
        return []
    loops = list(_find_loops(clip.samples, level))
    # These measurements overlap: a loop has a click at each joint, and periodic clicks have spectral lines.
    crackle = [] if loops else list(_find_crackle(speech.samples, level))
    hum = [] if crackle else list(_find_hum(speech.samples, level))
    tones = [] if hum else loops or list(_find_tones(clip.samples, level))
    noise = list(_find_hiss(speech.samples, level)) if not (crackle or hum) else []
    by_origin = [
        (origin_ms, [*tones, *([] if noise else _find_noise_bursts(clip.samples, level))]),
        (span[0], [*crackle, *hum, *noise]),
    ]
    return [
        artifact.model_copy(update={"start_ms": artifact.start_ms + ms, "end_ms": artifact.end_ms + ms})
        for ms, artifacts in by_origin
        for artifact in artifacts
    ]


def _split_frames(samples: Samples, size: int) -> Samples:
    return samples[: len(samples) // size * size].reshape(-1, size)


def _compute_spectra(samples: Samples, size: int, hop: int) -> Samples:
    """Return one power spectrum per hop, scaled so that it sums to the frame's mean square."""
    window = np.hanning(size).astype(np.float32)
    spectra = np.abs(np.fft.rfft(sliding_window_view(samples, size)[::hop] * window)) ** 2
    return np.asarray(spectra * (2 / size / window.dot(window)) + 1e-14)


_LPC_ORDER, _LPC_FRAME = 10, 256
_CLICK_PROMINENCE = 3.0
_CLICK_NEIGHBOURHOOD_MS = 16
"""Longer than a pitch period, so that a glottal pulse is never the only peak."""
_MIN_CLICKS, _MIN_CLICKS_PER_S = 6, 2.0
_CLICK_LAGS = slice(50 * _PER_MS, 520 * _PER_MS)
_MIN_PERIODIC_CLICKS = 8


def _find_crackle(samples: Samples, level: float) -> Iterator[AudioArtifact]:
    """A click is a peak in the linear prediction residual that is isolated, or recurs at an exact period."""
    residual = np.abs(_compute_residual(samples))
    peaks = _split_frames(residual, _PER_MS).max(axis=1)
    reach = _CLICK_NEIGHBOURHOOD_MS
    windows = sliding_window_view(np.pad(peaks, reach, constant_values=np.inf), 2 * reach + 1)
    neighbours = np.maximum(windows[:, : reach - 2].max(axis=1), windows[:, reach + 4 :].max(axis=1))
    is_loud = peaks > np.sqrt(level * db_to_power(-10))
    clicks_ms = [ms for ms, _ in find_runs(is_loud & (peaks > _CLICK_PROMINENCE * neighbours), max_gap=5)]
    if len(clicks_ms) < max(_MIN_CLICKS, _MIN_CLICKS_PER_S * min(len(peaks), 5000) / 1000) or (
        np.median(np.diff(clicks_ms)) > 1000 / _MIN_CLICKS_PER_S
    ):
        clicks_ms = _find_periodic_clicks(residual, level)
    if clicks_ms:
        yield AudioArtifact(
            kind="crackle", start_ms=clicks_ms[0], end_ms=clicks_ms[-1] + 1, value=len(clicks_ms)
        )


def _compute_residual(samples: Samples) -> Samples:
    frames = _split_frames(samples, _LPC_FRAME)
    spectra = np.abs(np.fft.rfft(frames * np.hanning(_LPC_FRAME), 2 * _LPC_FRAME)) ** 2
    correlation = np.fft.irfft(spectra)[:, : _LPC_ORDER + 1]
    correlation[:, 0] = correlation[:, 0] * 1.0001 + 1e-9
    lags = np.arange(_LPC_ORDER)
    coefficients = np.linalg.solve(correlation[:, np.abs(lags[:, None] - lags)], correlation[:, 1:, None])
    history = sliding_window_view(np.pad(samples, (_LPC_ORDER, 0)), _LPC_ORDER)[: frames.size, ::-1]
    predicted = history.reshape(*frames.shape, _LPC_ORDER) @ coefficients.astype(np.float32)
    return np.asarray(frames.ravel() - predicted.ravel())


def _find_periodic_clicks(residual: Samples, level: float) -> list[int]:
    """A fault at each chunk boundary recurs to the sample. Glottal pulses drift within 50 ms."""
    blocks = _split_frames(residual, 4 * _PER_MS)
    local_power = np.convolve(np.square(blocks).mean(axis=1), np.full(7, 1 / 7), "same")
    is_spike = np.square(blocks.max(axis=1)) > np.maximum(12 * local_power, level * db_to_power(-15))
    spikes = (np.arange(len(blocks)) * blocks.shape[1] + blocks.argmax(axis=1))[is_spike]
    intervals = (spikes[:, np.newaxis] - spikes).ravel()
    counts = np.bincount(
        intervals[(intervals >= _CLICK_LAGS.start) & (intervals < _CLICK_LAGS.stop)],
        minlength=_CLICK_LAGS.stop,
    )
    period = max(_CLICK_LAGS.start, int(counts.argmax()))
    chance_count = counts[max(_CLICK_LAGS.start, period - 80) : period + 80].mean()
    if counts[period] < _MIN_PERIODIC_CLICKS + 8 * chance_count:
        return []
    is_periodic = np.isin(spikes + period, spikes) | np.isin(spikes - period, spikes)
    return [int(index) // _PER_MS for index in spikes[is_periodic]]


_LOOP_WINDOW = 100 * _PER_MS
_MIN_LOOP_PERIOD, _MAX_LOOP_PERIOD = 20 * _PER_MS, 5 * _LOOP_WINDOW
_LOOP_FFT = 4800
_MIN_LOOP_CORRELATION = 0.997
_MIN_LOOP_MS = 300
_MIN_WORD_MS = 300


def _find_loops(samples: Samples, level: float) -> Iterator[AudioArtifact]:
    """Find audio that copies the audio up to 500 ms before it. No two glottal cycles are that similar."""
    original = samples
    samples = np.diff(samples, prepend=np.zeros(_MAX_LOOP_PERIOD + 1, np.float32))  # whitens a steady vowel
    limit = np.float32(np.sqrt(level) / 3)
    samples = samples.clip(-limit, limit)  # otherwise periodic clicks would outweigh the speech
    contexts = sliding_window_view(samples, _MAX_LOOP_PERIOD + _LOOP_WINDOW)[::_LOOP_WINDOW]
    energies = np.square(contexts[:, -_LOOP_WINDOW:]).sum(axis=1)
    indices = np.flatnonzero(energies > _LOOP_WINDOW * level * db_to_power(-28))
    contexts = contexts[indices]
    offset_count = _MAX_LOOP_PERIOD - _MIN_LOOP_PERIOD + 1
    products = np.fft.irfft(
        np.fft.rfft(contexts, _LOOP_FFT) * np.fft.rfft(contexts[:, -_LOOP_WINDOW:], _LOOP_FFT).conj()
    )[:, :offset_count]
    cumulative = np.concatenate([[0], np.cumsum(np.square(samples), dtype=np.float64)])
    window_energies = (cumulative[_LOOP_WINDOW:] - cumulative[:-_LOOP_WINDOW]).astype(np.float32)
    earlier = sliding_window_view(window_energies, offset_count)[::_LOOP_WINDOW][indices]
    is_copy = 2 * products > _MIN_LOOP_CORRELATION * (earlier + energies[indices, np.newaxis])
    periods_ms = np.zeros(len(energies))
    shortest = _MIN_LOOP_PERIOD + is_copy[:, ::-1].argmax(axis=1)
    periods_ms[indices] = np.where(is_copy.any(axis=1), shortest / _PER_MS, 0)
    window_ms = _LOOP_WINDOW // _PER_MS
    for start, end in find_runs(periods_ms > 0, max_gap=2):
        copies = periods_ms[start:end][periods_ms[start:end] > 0]
        period_ms = float(np.median(copies))
        # A prompt that is assembled from recorded words repeats one exactly, as in "five five five".
        min_duration_ms = 3 * period_ms if period_ms >= _MIN_WORD_MS else _MIN_LOOP_MS
        if len(copies) * window_ms < _MIN_LOOP_MS or (end - start) * window_ms < min_duration_ms:
            if duplicate := _find_duplicated_chunk(original, start * _LOOP_WINDOW, period_ms, level):
                yield duplicate
            continue
        looped = original[start * _LOOP_WINDOW : end * _LOOP_WINDOW]
        if np.square(looped).mean() < level * db_to_power(-10):
            continue  # a sustained note of background music
        spectrum = _compute_spectra(np.diff(looped), 2048, 1024).mean(axis=0)
        is_tone = np.sort(spectrum)[-8:].sum() > 0.95 * spectrum.sum()  # one or two frequencies
        yield AudioArtifact(
            kind="tone" if is_tone else "loop",
            start_ms=start * window_ms,
            end_ms=end * window_ms,
            value=round(int(spectrum.argmax()) * _RATE / 2048 if is_tone else period_ms),
        )


_MIN_CHUNK_MS = 200
_JOINT_MS = 10


def _find_duplicated_chunk(
    samples: Samples, copy_index: int, period_ms: float, level: float
) -> AudioArtifact | None:
    """Return the copy around `copy_index`, if it directly follows its original in the middle of a sound.

    A recorded word that is played twice has a quiet joint.
    """
    period, joint = round(period_ms * _PER_MS), _JOINT_MS * _PER_MS
    if period_ms < _MIN_CHUNK_MS or copy_index <= period:
        return None
    differs = np.abs(samples[period:] - samples[:-period]) > 0.2 * np.sqrt(level)
    mismatches = np.flatnonzero(differs[: copy_index - period])
    if not len(mismatches):
        return None
    start = int(mismatches[-1]) + period + 1
    joint_power = min(np.square(samples[index : index + joint]).mean() for index in (start - joint, start))
    if joint_power < level * db_to_power(-5) or differs[start - period : start - joint].any():
        return None
    return AudioArtifact(
        kind="loop", start_ms=start // _PER_MS, end_ms=(start + period) // _PER_MS, value=round(period_ms)
    )


_TONE_FRAME, _TONE_HOP = 512, 256
_MIN_TONE_MS = 300
_MIN_TONE_HZ = 380
"""A sustained nasal has nearly all its power in a lower fundamental."""
_HUM_FRAME = 1024
_MIN_HUM_MS = 1500
_HUM_RATIO = db_to_power(-24)
_HUM_PROMINENCE = db_to_power(13)


def _find_tones(samples: Samples, level: float) -> Iterator[AudioArtifact]:
    """Find a loud spectral line whose frequency and power are both constant."""
    spectra = _compute_spectra(samples, _TONE_FRAME, _TONE_HOP)
    hop_ms, bin_hz = _TONE_HOP // _PER_MS, _RATE / _TONE_FRAME
    windows = sliding_window_view(spectra, _MIN_TONE_MS // hop_ms, axis=0)
    lowest = windows.min(axis=2)
    is_steady = (lowest > level * db_to_power(-15)) & (windows.max(axis=2) < lowest * db_to_power(1.5))
    is_steady[:, : round(_MIN_TONE_HZ / bin_hz)] = False
    for start, end in find_runs(is_steady.any(axis=1), max_gap=8):
        hz = round(int((lowest * is_steady)[start:end].sum(axis=0).argmax()) * bin_hz)
        yield AudioArtifact(
            kind="tone", start_ms=start * hop_ms, end_ms=end * hop_ms + _MIN_TONE_MS, value=hz
        )


def _find_hum(samples: Samples, level: float) -> Iterator[AudioArtifact]:
    """Find a spectral line that lasts throughout the speech."""
    if len(samples) < _MIN_HUM_MS * _PER_MS:
        return
    spectra = _compute_spectra(samples, _HUM_FRAME, _HUM_FRAME // 2)
    floor, typical = np.sort(spectra, axis=0)[[len(spectra) // 16, len(spectra) // 3]]
    surrounding = np.median(sliding_window_view(np.pad(floor, 12, mode="reflect"), 25), axis=1)
    lines = floor * (floor > surrounding * _HUM_PROMINENCE)
    lines[typical > 2.5 * floor] = 0  # the fundamental of a monotonous voice varies in power
    lines[:5] = 0  # a DC offset is inaudible
    if lines.sum() > level * _HUM_RATIO:
        hz = round(int(lines.argmax()) * _RATE / _HUM_FRAME)
        yield AudioArtifact(kind="hum", start_ms=0, end_ms=len(samples) // _PER_MS, value=hz)


_BLOCK_MS = 20
_MIN_SNR_DB = 15
_MIN_BURST_MS = 120
_MIN_BURST_FLATNESS = 0.4


def _find_hiss(samples: Samples, level: float) -> Iterator[AudioArtifact]:
    """The quietest blocks of a reply are closures and pauses, where only the noise remains."""
    if len(samples) < _MIN_HUM_MS * _PER_MS:
        return
    size = _BLOCK_MS * _PER_MS
    spectra = _compute_spectra(samples, size, size)[:, 4:]
    quietest = spectra[np.argsort(spectra.sum(axis=1))[: len(spectra) // 10]].mean(axis=0)
    snr_db = 10 * float(np.log10(level / quietest.sum()))
    if snr_db < _MIN_SNR_DB and _compute_flatness(quietest[:-12]) > 0.3:
        yield AudioArtifact(kind="hiss", start_ms=0, end_ms=len(samples) // _PER_MS, value=round(snr_db))


def _find_noise_bursts(samples: Samples, level: float) -> Iterator[AudioArtifact]:
    """A fricative is quieter than the vowels, and has little power at low frequencies."""
    size = _BLOCK_MS * _PER_MS
    spectra = _compute_spectra(samples, size, size)
    is_noise = (spectra.sum(axis=1) > level * db_to_power(-6)) & (
        _compute_flatness(spectra[:, 6:-12]) > _MIN_BURST_FLATNESS
    )
    for start, end in find_runs(is_noise, max_gap=2):
        is_long = is_noise[start:end].sum() * _BLOCK_MS >= _MIN_BURST_MS
        if is_long and _compute_flatness(spectra[start:end, 6:-12].mean(axis=0)) > 0.75:
            yield AudioArtifact(kind="noise_burst", start_ms=start * _BLOCK_MS, end_ms=end * _BLOCK_MS)


def _compute_flatness(spectra: Samples) -> np.ndarray:
    return np.asarray(np.exp(np.log(spectra).mean(axis=-1)) / spectra.mean(axis=-1))
