"""Speech rendering and word positions, in 16-bit samples at 8 kHz."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from rig.diagnostics.doctor import normalize_level
from rig.speech.tts import synthesize
from rig.speech.voices import choose_voice

type Samples = NDArray[np.int16]

SAMPLE_RATE = 8000
SAMPLES_PER_MS = SAMPLE_RATE // 1000
SPEECH_DBFS = -21
SENTENCE_PAUSE_MS = 300


def make_silence(duration_ms: float) -> Samples:
    return np.zeros(round(duration_ms * SAMPLES_PER_MS), np.int16)


@cache
def render_sentence(sentence: str, voice: str) -> Samples:
    return normalize_level(synthesize(sentence, choose_voice("en", voice)), SAMPLE_RATE, SPEECH_DBFS)


def render_text(text: str, voice: str) -> Samples:
    """Render `text`, in which `|` separates sentences."""
    pause = make_silence(SENTENCE_PAUSE_MS)
    parts = [part for sentence in text.split("|") for part in (render_sentence(sentence, voice), pause)]
    return np.concatenate(parts[:-1])


def find_energy_extremum(samples: Samples, index: int, *, maximum: bool, radius_ms: int = 60) -> int:
    """Return the sample index within `radius_ms` of `index` with the highest or lowest 20 ms energy."""
    energy = np.convolve(samples.astype(np.float64) ** 2, np.ones(20 * SAMPLES_PER_MS), "same")
    start = max(0, index - radius_ms * SAMPLES_PER_MS)
    window = energy[start : index + radius_ms * SAMPLES_PER_MS]
    return start + int(window.argmax() if maximum else window.argmin())


def estimate_word_boundaries(sentence: str, samples: Samples) -> list[int]:
    """Return each word's onset index, then `len(samples)`.

    The voices provide no alignment, so each onset is interpolated by character count and then moved to the
    nearest energy minimum.
    """
    offsets = np.cumsum([len(word) + 1 for word in sentence.split()])
    estimates = offsets[:-1] * len(samples) // offsets[-1]
    onsets = sorted(find_energy_extremum(samples, int(index), maximum=False) for index in estimates)
    return [0, *onsets, len(samples)]


def estimate_word_midpoint(sentence: str, samples: Samples, word_index: int) -> int:
    start, end = estimate_word_boundaries(sentence, samples)[word_index : word_index + 2]
    return find_energy_extremum(samples, (start + end) // 2, maximum=True, radius_ms=40)
