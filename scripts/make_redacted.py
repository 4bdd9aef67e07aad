"""Generates rig/privacy/redacted.flac, the word that replaces redacted speech.

The clip is compressed and has no pauses, so that any excerpt has an audible onset and offset.
"""

from pathlib import Path

import numpy as np
import soundfile

from rig.audio.clip import compute_power_per_ms
from rig.speech.tts import synthesize
from rig.speech.voices import SHORT_NAMES

RATE = 8000
MAX_DIP_MS = 12

clip = synthesize("redacted,", SHORT_NAMES["ljspeech"]).resample(RATE)
power = np.convolve(compute_power_per_ms(clip), np.hanning(15) / 7, "same")
is_loud = power > power.max() / 200
is_retained = np.convolve(is_loud, np.ones(MAX_DIP_MS), "same") > 0
samples_per_ms = RATE // 1000
gain = np.interp(
    np.arange(len(power) * samples_per_ms) / samples_per_ms, np.arange(len(power)), (power + 1e-6) ** -0.25
)
samples = (clip.samples[: len(gain)] * gain)[np.repeat(is_retained, samples_per_ms)]
samples = np.roll(samples, -np.argmax(abs(samples) > abs(samples).max() / 3))
soundfile.write(
    Path(__file__).parents[1] / "rig/privacy/redacted.flac", samples / abs(samples).max() / 2, RATE
)
