"""Training examples for make_edge_net.py: clean speech boundaries mixed with synthetic noise.

It uses no recorded noise, no held-out voice and no sentence from bench_recordings.py.
"""

import beds
import numpy as np
import soxr
from bench_words import generate_synthetic_trials
from built_calls import HELD_OUT_VOICE
from scipy.signal import butter, fftconvolve, sosfilt

from rig.audio.clip import (
    MIN_LEVEL_RATIO,
    Clip,
    compute_audible_threshold,
    compute_power_per_ms,
    compute_presence_per_ms,
    find_runs,
    measure_level,
)
from rig.production.audio.segmentation import (
    HOP_MS,
    INSIDE_FRAMES,
    OUTSIDE_FRAMES,
    RATE,
    compute_band_powers,
    compute_noise_profile,
)
from rig.speech.segmentation import PAUSE_MS

PER_MS = RATE // 1000
NOISE_S = 8
TELEPHONE = butter(4, (300, 3400), "bandpass", fs=RATE, output="sos")
MARGIN = 2
"""Frames dropped at each end of a sequence, where the analysis window crosses the cut."""
EXAMPLES_PER_UTTERANCE = 10
EXAMPLES_PER_NOISE = 100


def apply_random_filter(samples, random, range_db):
    """Apply a filter with random slope and ripple."""
    size = 1 << len(samples).bit_length()
    octaves = np.log2(np.fft.rfftfreq(size, 1 / RATE) + 40)
    knots_db = random.normal(0, range_db / 2, 9) + random.normal(0, range_db / 2) * np.arange(9)
    gain = 10 ** (np.interp(octaves, np.linspace(5.3, 12, 9), knots_db) / 20)
    return np.fft.irfft(np.fft.rfft(samples, size) * gain)[: len(samples)]


def add_reverb(samples, random, ring_s, wet_db):
    taps = np.arange(round(ring_s * RATE))
    room = random.standard_normal(len(taps)) * 10 ** (-3 * taps / len(taps))
    room *= 10 ** (wet_db / 20) / np.linalg.norm(room)
    room[0] = 1
    return fftconvolve(samples, room)[: len(samples)]


def change_speed(clip, factor):
    return soxr.resample(clip.samples, clip.rate * factor, RATE)


def generate_noise(random, speech):
    size, seed = NOISE_S * RATE, random.integers(1 << 30)

    def generate_envelope(per_s, spread):
        knots = random.normal(0, spread, round(NOISE_S * per_s) + 2)
        return np.exp(np.interp(np.linspace(0, len(knots) - 1, size), np.arange(len(knots)), knots))

    def generate_rumble():
        rumble = (
            np.fft.rfft(random.standard_normal(size)) / (np.arange(size // 2 + 1) + 500) ** random.random()
        )
        return apply_random_filter(np.fft.irfft(rumble), random, 5)

    def generate_gusts():
        return generate_rumble() * generate_envelope(random.uniform(1, 25), random.uniform(0.1, 0.9))

    def generate_babble():
        talkers = (
            np.resize(speech[index], size)
            for index in random.integers(len(speech), size=random.integers(4, 16))
        )
        talk = sum(np.roll(talker, random.integers(size)) for talker in talkers)
        return apply_random_filter(add_reverb(talk, random, 0.6, 10), random, 3)

    def generate_knocks():
        keys = beds.generate_typing(NOISE_S, RATE, seed).samples
        return apply_random_filter(add_reverb(keys, random, random.uniform(0.02, 0.4), 5), random, 6)

    def generate_music():
        return np.resize(change_speed(beds.generate_music(4, RATE, seed), random.uniform(0.4, 1.5)), size)

    def generate_cries():
        phase = np.cumsum(random.uniform(250, 700) * generate_envelope(6, 0.15)) * 2 * np.pi / RATE
        voice = (
            sum(np.sin(n * phase) * random.random() for n in range(1, 7))
            + random.random() * generate_gusts() / 50
        )
        return add_reverb(
            voice * (generate_envelope(random.uniform(2, 7), 1) - 1.2).clip(0, 2), random, 0.3, -5
        )

    if random.random() < 0.15:
        return random.standard_normal(size)
    kinds = random.choice(
        [
            generate_rumble,
            generate_rumble,
            generate_gusts,
            generate_gusts,
            generate_babble,
            generate_knocks,
            generate_music,
            generate_cries,
        ],
        random.integers(1, 4),
    )
    parts = [(kind(), random.uniform(-12, 0)) for kind in kinds] + [
        (generate_rumble(), random.uniform(-60, -5))
    ]
    return sum(part / (part.std() + 1e-12) * 10 ** (db / 20) for part, db in parts)


def augment_speech(speech, random):
    """Randomize speed, spectrum, reverberation, gating and truncation. The result has level 1."""
    samples = np.pad(change_speed(speech, random.uniform(0.85, 1.18)), RATE)
    samples = apply_random_filter(samples, random, random.uniform(0, 3))
    if random.random() < 0.15:
        samples = sosfilt(TELEPHONE, samples)
    if random.random() < 0.15:
        samples = add_reverb(samples, random, random.uniform(0.05, 0.35), random.uniform(-20, -3))
    clip = Clip(samples.astype(np.float32), RATE)
    level = measure_level(compute_power_per_ms(clip))
    if (truncation_draw := random.random()) < 0.2:
        loud = (
            np.flatnonzero(compute_presence_per_ms(clip) > level * 10 ** random.uniform(-2.5, -0.5)) * PER_MS
        )
        first, last = np.sort(random.choice(loud, 2)) if truncation_draw < 0.1 else loud[[0, -1]]
        if last - first > 150 * PER_MS:
            samples[:first] = samples[last:] = 0
    return (samples / level**0.5).astype(np.float32)


def generate_examples(count, random):
    """Yield (frames, noise profile, is onset, true boundary in frames)."""
    sets = ("tuning", "more_tuning", "third_tuning")
    trials = (
        trial for name in sets for trial in generate_synthetic_trials(name, apply_channel=lambda clip: clip)
    )
    speech = [trial.clip for trial in trials if trial.voice != HELD_OUT_VOICE]
    chatter = [clip.resample(RATE).samples for clip in speech]
    noises = [generate_noise(random, chatter) for _ in range(count // EXAMPLES_PER_NOISE)]
    noises = [(noise / noise.std()).astype(np.float32) for noise in noises]
    profiles = [compute_noise_profile(compute_band_powers(noise)) for noise in noises]
    music = beds.generate_music(NOISE_S, RATE).samples
    while True:
        utterance = augment_speech(speech[random.integers(len(speech))], random)
        presence = compute_presence_per_ms(Clip(utterance, RATE))
        spans = find_runs(presence > MIN_LEVEL_RATIO, max_gap=PAUSE_MS)
        for _ in range(EXAMPLES_PER_UTTERANCE):
            start, end = spans[random.integers(len(spans))]
            noise_index, is_onset = random.integers(len(noises)), random.random() < 0.3
            floor = 10 ** (-(random.uniform(8, 22) if random.random() < 0.7 else random.uniform(20, 42)) / 10)
            if not len(loud := np.flatnonzero(presence[start:end] > compute_audible_threshold(1, floor))):
                continue
            direction, true_ms, rough_ms = (
                (-1, start, start + loud[0]) if is_onset else (1, end, start + loud[-1])
            )
            if (draw := random.random()) < 0.3:  # intermittent noise masks less, or is taken for speech
                rough_ms = true_ms + direction * random.integers(300) * (draw < 0.2)
            rough_ms += random.integers(-8, 8)
            boundary = INSIDE_FRAMES + direction * (true_ms - rough_ms) / HOP_MS
            before, after = (INSIDE_FRAMES, OUTSIDE_FRAMES - 1)[::direction]
            at_ms = np.arange(
                (rough_ms - (before + MARGIN) * HOP_MS) * PER_MS,
                (rough_ms + (after + MARGIN) * HOP_MS) * PER_MS,
            )
            if not 0 <= boundary < INSIDE_FRAMES + OUTSIDE_FRAMES - 1:
                continue
            beyond_ms = direction * (at_ms / PER_MS - true_ms)
            mixture = utterance.take(at_ms, mode="clip") * (beyond_ms < PAUSE_MS)
            shift = random.integers(len(music) - len(mixture))
            mixture += noises[noise_index][shift:][: len(mixture)] * floor**0.5
            if random.random() < 0.04:  # hold music that stops for the voice
                mixture += (
                    music[shift:][: len(mixture)]
                    * (beyond_ms > random.uniform(20, 300))
                    * random.uniform(0.1, 1)
                )
            level_error = 10 ** random.normal(0, 0.1)
            frames = compute_band_powers(mixture.astype(np.float32))[MARGIN:-MARGIN][::direction]
            yield frames * level_error, profiles[noise_index] * floor * level_error, is_onset, boundary
