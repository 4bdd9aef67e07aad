"""Synthesizes two-channel calls with known response gaps, and adds noise, echo and codec distortion."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bench_recognition import load_recorded_calls
from bench_words import TUNED_VOICES, generate_synthetic_trials

from rig.audio.clip import (
    MIN_LEVEL_RATIO,
    Clip,
    compute_power_per_ms,
    compute_presence_per_ms,
    find_runs,
    measure_level,
)
from rig.audio.codecs import MULAW
from rig.speech.segmentation import PAUSE_MS
from rig.speech.tts import synthesize
from rig.speech.voices import SHORT_NAMES

RATE = 8000
PER_MS = RATE // 1000
LEVEL = 0.05
LINES = Path(__file__).with_name("agent_replies.txt").read_text().splitlines()
VOICES = list(SHORT_NAMES.values())
HELD_OUT_VOICE = SHORT_NAMES["cori"]
"""Excluded from the training data of the speech boundary network."""


class SyntheticCall(NamedTuple):
    channels: np.ndarray
    gaps: list[tuple[int, int]]
    """From the caller's last audible millisecond to the agent's first, in the clean speech."""


@cache
def load_speech(speakers: str) -> list[Clip]:
    """`speakers` is "voices" (all), "held-out", or a directory of labelled calls."""
    if speakers == "voices":
        return [synthesize(line, VOICES[number % len(VOICES)]) for number, line in enumerate(LINES)]
    if speakers == "held-out":
        trials = generate_synthetic_trials("held_out", voices=TUNED_VOICES)
        return [trial.clip for trial in trials if trial.voice == HELD_OUT_VOICE]
    clips = [reply.clip for call in load_recorded_calls(Path(speakers)) for reply in call]
    # Ground truth is known only for clips with no long pause and no other sound.
    return [clip for clip in clips if _is_isolated_utterance(clip)]


def _is_isolated_utterance(clip: Clip) -> bool:
    audible = find_runs(
        compute_presence_per_ms(clip) > measure_level(compute_power_per_ms(clip)) * MIN_LEVEL_RATIO,
        max_gap=PAUSE_MS,
    )
    return len(audible) == 1 and audible[0].start_ms > 60 and audible[0].end_ms < clip.duration_ms - 60


@cache
def prepare_utterance(speech: Clip, trim_db: float | None) -> tuple[np.ndarray, int, int]:
    """Return the normalized samples, and the first and last ms within 30 dB of the speech level.

    `trim_db` removes the onset and decay that are more than that far below the level.
    """
    samples = speech.resample(RATE).samples
    power = np.convolve(samples**2, np.ones(5 * PER_MS) / (5 * PER_MS), "same")
    level = power[power > power.max() / 1000].mean()
    if trim_db is not None:
        retained = np.flatnonzero(power > level / 10 ** (trim_db / 10))
        samples, power = samples[retained[0] : retained[-1]], power[retained[0] : retained[-1]]
    audible = np.flatnonzero(np.minimum(power, samples**2) > level / 1000)
    return samples * LEVEL / level**0.5, audible[0] // PER_MS, audible[-1] // PER_MS + 1


def build_call(
    exchanges: int, seed: int, trim_db: float | None = None, speakers: str = "voices"
) -> SyntheticCall:
    random, speech = np.random.default_rng(seed), load_speech(speakers)
    utterances, gaps, now_ms = [], [], 0
    for turn in range(2 * exchanges):
        samples, first_ms, last_ms = prepare_utterance(speech[random.integers(len(speech))], trim_db)
        start_ms = now_ms + int(random.integers(150, 2500) if turn % 2 else random.integers(900, 1800))
        if turn % 2:
            gaps.append((now_ms, start_ms))
        utterances.append((turn % 2, (start_ms - first_ms) * PER_MS, samples))
        now_ms = start_ms + last_ms - first_ms
    channels = np.zeros(((now_ms + 2000) * PER_MS, 2), np.float32)
    for side, offset, samples in utterances:
        channels[offset : offset + len(samples), side] += samples
    return SyntheticCall(channels, gaps)


def add_noise(channels: np.ndarray, noise: Clip, snr_db: float) -> np.ndarray:
    samples = noise.resample(RATE).samples
    loop = np.concatenate([samples, samples[::-1]]) * LEVEL / samples.std() / 10 ** (snr_db / 20)
    noise_channels = [np.resize(np.roll(loop, side * len(loop) // 3), len(channels)) for side in (0, 1)]
    return channels + np.column_stack(noise_channels)


def add_echo(channels: np.ndarray, db: float, delay_ms: int, ring_ms: int = 0) -> np.ndarray:
    """Add each channel to the other, through a room response that decays over `ring_ms`."""
    from scipy.signal import fftconvolve

    taps = np.arange(ring_ms * PER_MS + 1)
    room = np.random.default_rng(0).standard_normal(len(taps)) * 10 ** (-3 * taps / len(taps))
    path = np.pad(room / np.linalg.norm(room) * 10 ** (db / 20), (delay_ms * PER_MS, 0))
    return channels + fftconvolve(channels[:, ::-1], path[:, np.newaxis], axes=0)[: len(channels)]


def add_hold_music(call: SyntheticCall, music: Clip) -> np.ndarray:
    """Add music at half the speech amplitude to the agent's channel in each gap over 700 ms."""
    channels, samples = call.channels.copy(), music.resample(RATE).samples
    for start_ms, end_ms in (gap for gap in call.gaps if gap[1] - gap[0] > 700):
        gap_samples = channels[start_ms * PER_MS : (end_ms - 100) * PER_MS, 1]
        gap_samples += np.resize(samples, len(gap_samples)) * LEVEL / 2 / samples.std()
    return channels


def round_trip_mulaw(channels: np.ndarray) -> np.ndarray:
    pcm = Clip(channels.ravel().astype(np.float32), RATE).to_pcm16()
    return Clip.from_pcm16(MULAW.decode(MULAW.encode(pcm)), RATE).samples.reshape(-1, 2)
