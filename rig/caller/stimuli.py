"""Seeded audio that the caller does not address to the agent: side talk and hold music."""

from random import Random

import numpy as np

from rig.audio.clip import Clip, Samples, compute_power_per_ms, db_to_power, measure_level
from rig.audio.noise import (
    GainCurve,
    apply_gain_curve,
    convolve_fft,
    generate_decay,
    generate_room_response,
    ms_to_samples,
    to_samples,
)
from rig.caller.audio_noise import SPEECH_LEVEL

CORRECTION_PAUSE_MS = (400, 800)
"""The range of the pause before a self-correction. It is below the default `limits.pause_ms`."""

SIDE_TALK_LEVEL = SPEECH_LEVEL * db_to_power(-10)
SIDE_TALK_WAIT_MS = 4000
"""The silence after side talk, so that a response to it is attributed to that turn and not to the next."""
_OFF_AXIS_CURVE: GainCurve = {500: 0, 2000: -4, 4000: -9}
_ROOM_RT60_MS = (300, 500)


def apply_side_talk_acoustics(speech: Clip, rng: Random) -> Clip:
    """Return `speech` as from a speaker who faces away: attenuated, low-passed and reverberant."""
    response = generate_room_response(
        rng.randint(*_ROOM_RT60_MS), speech.rate, np.random.default_rng(rng.getrandbits(128))
    )
    samples = convolve_fft(apply_gain_curve(speech, _OFF_AXIS_CURVE), response)
    return _scale_to_level(Clip(samples, speech.rate), SIDE_TALK_LEVEL)


_CHORDS = ((0, 4, 7), (-3, 0, 4), (-7, -3, 0), (-5, -1, 2))
"""I, vi, IV and V, in semitones from the tonic."""
_TONIC_HZ = (330, 440)
_BEAT_MS = (280, 400)
_BEATS_PER_CHORD = 8
_HARMONIC_GAINS = (1, 0.4, 0.15)
_ATTACK_MS = 10
_FADE_OUT_MS = 50


def generate_hold_music(duration_ms: int, rate: int, rng: Random) -> Clip:
    """Return a looped melody over four chords, at speech level. `rng` selects the key, tempo and notes."""
    tonic_hz, beat_size = rng.uniform(*_TONIC_HZ), ms_to_samples(rng.randint(*_BEAT_MS), rate)
    bars = []
    for chord in _CHORDS:
        melody = [
            _generate_note(tonic_hz * 2 ** (rng.choice(chord) / 12 + rng.randint(0, 1)), beat_size, rate)
            for _ in range(_BEATS_PER_CHORD)
        ]
        bar_size = beat_size * _BEATS_PER_CHORD
        harmony = [_generate_note(tonic_hz * 2 ** (semitones / 12), bar_size, rate) for semitones in chord]
        bars.append(np.concatenate(melody) + 0.4 * np.sum(harmony, axis=0))
    loop = _scale_to_level(Clip(to_samples(np.concatenate(bars)), rate), SPEECH_LEVEL)
    samples = np.resize(loop.samples, ms_to_samples(duration_ms, rate))
    fade_size = ms_to_samples(_FADE_OUT_MS, rate)
    samples[-fade_size:] *= np.linspace(1, 0, fade_size, dtype=np.float32)
    return Clip(samples, rate)


def _generate_note(hz: float, size: int, rate: int) -> Samples:
    indices = np.arange(size)
    tone = sum(
        gain * np.sin(2 * np.pi * hz * harmonic * indices / rate)
        for harmonic, gain in enumerate(_HARMONIC_GAINS, start=1)
    )
    # The ramp at both ends prevents a click. The note decays by 20 dB over its duration.
    ramp = np.minimum(1, np.minimum(indices, indices[::-1]) / ms_to_samples(_ATTACK_MS, rate))
    return to_samples(tone * ramp * generate_decay(size, rate, 3000 * size / rate))


def _scale_to_level(clip: Clip, level: float) -> Clip:
    gain = (level / measure_level(compute_power_per_ms(clip))) ** 0.5
    return Clip(clip.samples * np.float32(gain), clip.rate)
