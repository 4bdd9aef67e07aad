"""Synthesized speech with sharp boundaries, so that its onset and offset are known to the millisecond."""

from functools import cache
from pathlib import Path

import numpy as np

from rig.audio.clip import Clip
from rig.audio.files import read_mono
from rig.speech.tts import synthesize

FIXTURES = Path(__file__).parents[2] / "audio_fixtures"
RATE = 8000

SHORT = "One moment."
ANSWER = "Your order will be ready in ten minutes at the main window beside the old station."
LONG = "We have a long and varied menu of meals and we will now go over all of them one by one in order."


@cache
def synthesize_speech(text=ANSWER, rate=RATE):
    samples = synthesize(text, "en_US-kristin-medium").resample(rate).samples
    samples = samples * np.float32(0.1 / samples.std())
    loud = np.flatnonzero(np.abs(samples) > 0.1)
    samples = samples[loud[0] : loud[-1] + 1]
    return Clip(samples[: len(samples) // (rate // 1000) * (rate // 1000)], rate)


def create_silence(ms):
    return Clip(np.zeros(round(ms * RATE / 1000), np.float32), RATE)


def create_background(name, dbfs, ms):
    if name == "hiss":
        samples = np.random.default_rng(0).standard_normal(ms * RATE // 1000)
    else:
        samples = np.resize(read_mono(FIXTURES / f"{name}.flac").samples, ms * RATE // 1000)
    return Clip((samples * 10 ** (dbfs / 20) / samples.std()).astype(np.float32), RATE)


def concatenate_clips(*clips):
    return Clip(np.concatenate([clip.samples for clip in clips]), RATE)


def overlay_clips(base, *overlays):
    """Mix each (start in ms, clip) pair of `overlays` into `base`."""
    samples = base.samples.copy()
    for at_ms, clip in overlays:
        start = round(at_ms * RATE / 1000)
        samples[start : start + len(clip.samples)] += clip.samples
    return Clip(samples, RATE)
