"""Seeded background noise for the benchmarks and the audio fixtures."""

import numpy as np

from rig.audio.clip import Clip
from rig.speech.tts import synthesize

_BABBLE_SENTENCES = (
    "Did you see the figures that came in this morning?",
    "I will send the report over once the meeting has finished.",
    "We could move it to the afternoon if that suits everybody.",
    "The printer on the second floor has run out of paper again.",
)


def generate_hiss(seconds, rate, seed=0):
    return Clip(np.random.default_rng(seed).standard_normal(seconds * rate).astype(np.float32), rate)


def generate_typing(seconds, rate, seed=0):
    rng = np.random.default_rng(seed)
    samples = np.zeros(seconds * rate, np.float32)
    decay = np.exp(-np.arange(rate // 40) / (rate * 0.004))
    offset = 0
    while (offset := offset + round(rate * rng.choice([0.09, 0.13, 0.2, 0.7]))) < len(samples) - len(decay):
        samples[offset : offset + len(decay)] = rng.uniform(0.3, 1) * decay * rng.standard_normal(len(decay))
    return Clip(samples, rate)


def generate_music(seconds, rate, seed=0):
    rng = np.random.default_rng(seed)
    time = np.arange(rate * 2 // 5) / rate
    notes = []
    for _ in range(seconds * 5 // 2):
        chord = 262 * 2 ** ((rng.choice([0, 2, 4, 7, 9]) + np.array([0, 7, 12])) / 12)
        partials = [np.sin(2 * np.pi * hz * n * time) / n**2 for hz in chord for n in (1, 2, 3)]
        notes.append(sum(partials) * np.exp(-3 * time) * np.minimum(1, time * 100))
    return Clip(np.concatenate(notes).astype(np.float32), rate)


def generate_office_noise(seconds, rate, seed=0, voices=("en_US-john-medium", "en_US-kristin-medium")):
    """Ventilation, eight distant speakers and a keyboard."""
    rng = np.random.default_rng(seed)
    size = seconds * rate
    speech = np.concatenate(
        [synthesize(text, voice).resample(rate).samples for text in _BABBLE_SENTENCES for voice in voices]
    )
    babble = sum(np.resize(np.roll(speech, rng.integers(len(speech))), size) for _ in range(8))
    impulse_response = rng.standard_normal(size) * np.exp(-np.arange(size) / (rate * 0.08))
    hz = np.fft.rfftfreq(size, 1 / rate)
    distant = np.fft.irfft(np.fft.rfft(babble) * np.fft.rfft(impulse_response), size)
    ventilation = np.fft.irfft(np.fft.rfft(rng.standard_normal(size)) * (hz > 60) / np.sqrt(hz + 100), size)
    parts = ((distant, 1), (ventilation, 1), (generate_typing(seconds, rate, seed).samples, 0.5))
    return Clip(sum(gain * part / part.std() for part, gain in parts).astype(np.float32), rate)


def scale_to_dbfs(clip, dbfs):
    return Clip(clip.samples * np.float32(10 ** (dbfs / 20) / np.sqrt(np.mean(clip.samples**2))), clip.rate)


GENERATORS = {
    "hiss": generate_hiss,
    "typing": generate_typing,
    "music": generate_music,
    "office": generate_office_noise,
}
