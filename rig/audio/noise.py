"""Synthesized noise: DSP primitives, reverberation, seamless background loops and sound effects.

`scripts/bench_noise.py --real` compares the backgrounds with recordings.
"""

from collections.abc import Mapping

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from rig.audio.clip import Clip, Samples

GainCurve = Mapping[float, float]
"""Gain in dB by frequency in Hz, interpolated linearly over log frequency."""


def to_samples(values: ArrayLike) -> Samples:
    return np.asarray(values, np.float32)


def db_to_amplitude(db: float) -> float:
    return float(10 ** (db / 20))


def ms_to_samples(ms: float, rate: int) -> int:
    return round(ms * rate / 1000)


def compute_mean_square(samples: Samples) -> float:
    return float(np.square(samples).mean(dtype=np.float64)) if len(samples) else 0.0


def normalize_power(samples: Samples) -> Samples:
    """Scale `samples` to a mean square of 1."""
    return to_samples(samples / compute_mean_square(samples) ** 0.5)


def fit_to_size(samples: Samples, size: int, start: int = 0) -> Samples:
    """Return `size` samples of silence with `samples` copied in at `start`."""
    output = np.zeros(size, np.float32)
    part = samples[: max(0, size - start)]
    output[start : start + len(part)] = part
    return output


def slice_loop(loop: Samples, start: int, size: int) -> Samples:
    """Return `size` samples of `loop` from `start`, wrapping around as needed."""
    start %= len(loop)
    head = loop[start : start + size]
    return np.concatenate([head, np.resize(loop[: size - len(head)], size - len(head))])


def crossfade_loop(samples: Samples, overlap: int) -> Samples:
    """Crossfade the last `overlap` samples into the start at constant power, shortening the audio."""
    size = len(samples) - overlap
    angle = np.linspace(0, np.pi / 2, overlap, dtype=np.float32)
    loop = samples[:size].copy()
    loop[:overlap] = loop[:overlap] * np.sin(angle) + samples[size:] * np.cos(angle)
    return loop


def convolve_fft(samples: Samples, response: Samples) -> Samples:
    size = len(samples) + len(response) - 1
    # The FFT is several times slower at a length with a large prime factor.
    padded = min(odd << (-(-size // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))
    return to_samples(
        np.fft.irfft(np.fft.rfft(samples, padded) * np.fft.rfft(response, padded), padded)[:size]
    )


def _interpolate_gains(curve: GainCurve, hz: NDArray[np.floating]) -> Samples:
    db = np.interp(np.log2(np.maximum(hz, 1)), np.log2(list(curve)), list(curve.values()))
    return to_samples(10 ** (db / 20))


def apply_gain_curve(clip: Clip, curve: GainCurve) -> Samples:
    """The convolution is circular, so a loop stays seamless."""
    size = len(clip.samples)
    gains = _interpolate_gains(curve, np.fft.rfftfreq(size, 1 / clip.rate))
    return to_samples(np.fft.irfft(np.fft.rfft(clip.samples) * gains, size))


def generate_colored_noise(size: int, rate: int, octaves: GainCurve, rng: Generator) -> Samples:
    """Return a noise loop with a mean square of 1, whose power per octave follows `octaves`."""
    density = {hz: db - 10 * float(np.log10(hz)) for hz, db in octaves.items()}
    return normalize_power(apply_gain_curve(Clip(rng.standard_normal(size, np.float32), rate), density))


def generate_gain_envelope(size: int, knots: int, spread_db: float, rng: Generator) -> Samples:
    """Return a periodic gain envelope interpolated through `knots` random values."""
    db = rng.standard_normal(knots)
    db = (db - db.mean()) * spread_db / db.std()
    gains = 10 ** (np.append(db, db[0]) / 20)
    return to_samples(np.interp(np.arange(size) * (knots / size), np.arange(knots + 1), gains))


def generate_decay(size: int, rate: int, ms: float) -> Samples:
    """Return an envelope that falls by 60 dB in `ms`."""
    return to_samples(10 ** (-3 * np.arange(size) / (ms * rate / 1000)))


def generate_resonance(size: int, rate: int, modes_hz: NDArray[np.float64], ms: float) -> Samples:
    """Return the decaying resonance of a struck object."""
    phases = 2 * np.pi * np.outer(modes_hz, np.arange(size) / rate)
    return to_samples(np.sin(phases).mean(axis=0) * generate_decay(size, rate, ms))


_FIRST_REFLECTION_MS = 3
_REFERENCE_RT60_MS = 600
"""At this RT60, a speaker about a metre away has a direct-to-reverberant ratio of 0 dB."""


def generate_room_response(rt60_ms: int, rate: int, rng: Generator) -> Samples:
    """The direct path has no delay, so speech onsets do not move."""
    first = ms_to_samples(_FIRST_REFLECTION_MS, rate)
    size = ms_to_samples(rt60_ms, rate)
    tail = rng.standard_normal(size, "float32") * generate_decay(size, rate, rt60_ms)
    tail *= (rt60_ms / _REFERENCE_RT60_MS / (compute_mean_square(tail) * size)) ** 0.5
    response = fit_to_size(tail, first + size, first)
    response[0] = 1
    return response


def reverberate_loop(loop: Clip, rt60_ms: int, rng: Generator) -> Samples:
    response = generate_room_response(rt60_ms, loop.rate, rng)
    lead_in, size = len(response), len(loop.samples)
    return convolve_fft(slice_loop(loop.samples, -lead_in, lead_in + size), response)[
        lead_in : lead_in + size
    ]


RATE = 24_000
_LOOP_DURATION_S = 30
_LOOP_SAMPLES = _LOOP_DURATION_S * RATE

_TRAFFIC: GainCurve = {
    8: -40,
    31: -12,
    63: -6,
    125: -7.5,
    250: -7,
    500: -9,
    1000: -9,
    2000: -13,
    4000: -22,
    8000: -26,
}
_CABIN: GainCurve = {
    8: -60,
    31: -18,
    63: -12,
    125: -5,
    230: -1,
    450: -16,
    1000: -22,
    2000: -31,
    4000: -46,
    8000: -54,
}
_VENTILATION: GainCurve = {8: -40, 31: -12, 125: -5, 500: -8, 2000: -16, 8000: -28}
_BABBLE_CURVE: GainCurve = {125: 1, 250: 3, 500: -3, 1000: -5, 2000: -6.5, 4000: -8.5}
_PARTITION_CURVE: GainCurve = {400: 0, 1000: -4, 4000: -14}
_SMALL_LOUDSPEAKER: GainCurve = {60: -24, 220: -2, 2500: 3, 6000: -3, 10_000: -15}


def generate_street_noise(rng: Generator) -> Clip:
    """Distant traffic, with the tyre noise of passing cars."""
    traffic = generate_colored_noise(_LOOP_SAMPLES, RATE, _TRAFFIC, rng) * generate_gain_envelope(
        _LOOP_SAMPLES, 40, 0.8, rng
    )
    passing = generate_colored_noise(
        _LOOP_SAMPLES, RATE, {**_TRAFFIC, 31: -20, 63: -7}, rng
    ) * generate_gain_envelope(_LOOP_SAMPLES, 10, 4, rng)
    return _mix_sources((traffic, 1), (passing, 0.6))


def generate_car_noise(rng: Generator) -> Clip:
    """Road noise in the cabin, with engine harmonics."""
    road = generate_colored_noise(_LOOP_SAMPLES, RATE, _CABIN, rng) * generate_gain_envelope(
        _LOOP_SAMPLES, 60, 0.8, rng
    )
    revolutions = np.cumsum(generate_gain_envelope(_LOOP_SAMPLES, 6, 0.4, rng), dtype=np.float64)
    phase = 2 * np.pi * 70 * _LOOP_DURATION_S * revolutions / revolutions[-1]
    engine = to_samples(np.sin(phase) + np.sin(2 * phase) + 0.7 * np.sin(3 * phase))
    return _mix_sources((road, 1), (engine, 0.2))


def generate_cafe_noise(speech: Clip, rng: Generator) -> Clip:
    """Babble and crockery."""
    babble = apply_gain_curve(_generate_babble(speech, 14, rng), _BABBLE_CURVE) * generate_gain_envelope(
        _LOOP_SAMPLES, 50, 2.5, rng
    )
    crockery = np.zeros(_LOOP_SAMPLES, np.float32)
    for start in rng.integers(_LOOP_SAMPLES - RATE // 4, size=45):
        clink = generate_resonance(RATE // 4, RATE, rng.uniform(2000, 7500, 4), rng.uniform(80, 250))
        crockery[start : start + len(clink)] += rng.uniform(0.2, 1) ** 2 * clink
    reverberant = reverberate_loop(_mix_sources((babble, 1), (crockery, 0.05)), 800, rng)
    return _mix_sources(
        (reverberant, 1), (generate_colored_noise(_LOOP_SAMPLES, RATE, _VENTILATION, rng), 0.2)
    )


def generate_office_noise(speech: Clip, rng: Generator) -> Clip:
    """Ventilation, distant speech and a keyboard."""
    babble = reverberate_loop(
        Clip(apply_gain_curve(_generate_babble(speech, 6, rng), _PARTITION_CURVE), RATE), 600, rng
    )
    return _mix_sources(
        (generate_colored_noise(_LOOP_SAMPLES, RATE, _VENTILATION, rng), 1),
        (babble, 0.8),
        (_generate_typing(rng), 0.25),
    )


def generate_tv_noise(speech: Clip, rng: Generator) -> Clip:
    """Intelligible speech from a loudspeaker across the room."""
    programme = Clip(apply_gain_curve(speech.resample(RATE), _SMALL_LOUDSPEAKER), RATE)
    ventilation = generate_colored_noise(len(programme.samples), RATE, _VENTILATION, rng)
    return _mix_sources((reverberate_loop(programme, 350, rng), 1), (ventilation, 0.08))


def _mix_sources(*parts: tuple[Samples, float]) -> Clip:
    return Clip(
        0.05 * normalize_power(to_samples(sum(gain * normalize_power(part) for part, gain in parts))), RATE
    )


def _generate_babble(speech: Clip, speaker_count: int, rng: Generator) -> Clip:
    """Mix speakers at different pitches and gains. Time reversal keeps ASR from finding words in it."""
    babble = np.zeros(_LOOP_SAMPLES, np.float32)
    fade = np.minimum(1, np.minimum(np.arange(_LOOP_SAMPLES), np.arange(_LOOP_SAMPLES)[::-1]) / (RATE / 20))
    for pitch in np.linspace(0.85, 1.15, speaker_count):
        voice = Clip(speech.samples[::-1].copy(), round(speech.rate * pitch)).resample(RATE).samples
        segment = slice_loop(voice, int(rng.integers(len(voice))), _LOOP_SAMPLES) * fade * rng.uniform(0.4, 1)
        babble += np.roll(segment, rng.integers(_LOOP_SAMPLES))
    return Clip(babble, RATE)


def _generate_typing(rng: Generator) -> Samples:
    keystrokes, size = np.zeros(_LOOP_SAMPLES, np.float32), ms_to_samples(30, RATE)
    starts = np.cumsum(rng.choice([0.09, 0.12, 0.16, 0.22, 1.5], 200, p=[0.25, 0.3, 0.2, 0.15, 0.1])) * RATE
    for start in starts[starts < _LOOP_SAMPLES - size].astype(int):
        keystrokes[start : start + size] = (
            rng.uniform(0.3, 1) * rng.standard_normal(size) * generate_decay(size, RATE, 30)
        )
    return apply_gain_curve(Clip(keystrokes, RATE), {200: -12, 1500: 0, 4000: 0, 10_000: -12})


_VOCAL_TRACT_CURVE: GainCurve = {
    80: -25,
    300: -4,
    550: 4,
    950: -8,
    1450: 1,
    1950: -9,
    2500: -3,
    3100: -13,
    3700: -9,
    6000: -20,
    11_000: -36,
}
_WOOD: GainCurve = {20: -25, 70: 0, 200: 0, 600: -3, 2000: -10, 8000: -26}


def generate_cough(rng: Generator) -> Clip:
    """Two coughs on one breath, the second quieter."""
    formant_scale, pitch_hz = rng.uniform(0.9, 1.15), rng.uniform(170, 280)
    first, second = (_generate_cough_burst(ms * rng.uniform(0.9, 1.1), pitch_hz, rng) for ms in (300, 260))
    breath = np.zeros(ms_to_samples(rng.uniform(30, 80), RATE), np.float32)
    source = Clip(np.concatenate([first, breath, 0.65 * second, breath]), RATE)
    return Clip(
        apply_gain_curve(source, {hz * formant_scale: db for hz, db in _VOCAL_TRACT_CURVE.items()}), RATE
    )


def _generate_cough_burst(ms: float, pitch_hz: float, rng: Generator) -> Samples:
    """Model the glottal burst, the turbulent airflow and the final voiced phase."""
    size = ms_to_samples(ms, RATE)
    progress = np.linspace(0, 1, size)
    airflow = np.interp(progress, [0, 0.025, 0.12, 0.3, 0.65, 1], [0, 1, 0.75, 0.3, 0.15, 0])
    voicing = np.interp(progress, [0, 0.03, 0.15, 0.3, 0.6, 0.75, 1], [0, 0.5, 0.3, 0, 0.03, 0.35, 0])
    roughness = np.interp(progress, np.linspace(0, 1, 60), rng.normal(1, 0.07, 60))
    cycles = np.cumsum(pitch_hz * (1.35 - 0.6 * progress) * roughness) / RATE
    glottal_source = normalize_power(to_samples(cycles % 1 - 0.5))
    return to_samples(airflow * rng.standard_normal(size) + 0.6 * voicing * glottal_source)


def generate_door_slam(rng: Generator) -> Clip:
    """Model the latch strike, the panel impact, the latch release and the room's reverberation."""
    size = ms_to_samples(400, RATE)
    knock = generate_colored_noise(size, RATE, _WOOD, rng) * generate_decay(size, RATE, 170)
    resonance = generate_resonance(
        size, RATE, rng.uniform(0.85, 1.15) * np.array([62, 97, 148, 215, 340, 470]), 380
    )
    latch = generate_resonance(size, RATE, rng.uniform(1400, 5200, 6), 50)
    latch += 0.4 * rng.standard_normal(size, np.float32) * generate_decay(size, RATE, 15)
    hit_ms = rng.uniform(35, 60)
    parts = (
        (0.8 * latch, 0),
        (knock + 2.5 * resonance, hit_ms),
        (1.8 * latch, hit_ms + rng.uniform(25, 45)),
        (0.2 * knock, hit_ms + rng.uniform(80, 110)),
    )
    slam = to_samples(sum(fit_to_size(part, size, ms_to_samples(ms, RATE)) for part, ms in parts))
    return Clip(convolve_fft(slam, generate_room_response(450, RATE, rng))[: ms_to_samples(650, RATE)], RATE)
