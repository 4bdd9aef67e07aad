"""The voicemail beep, and in-band DTMF tones for transports that have no DTMF message."""

import numpy as np

from rig.audio.clip import Clip, Span

_BEEP_DELAY_MS = 400
_BEEP_MS = 500
_BEEP_HZ = 1000


def append_beep(greeting: Clip, spans: list[Span]) -> tuple[Clip, list[Span]]:
    start_ms = spans[-1].end_ms + _BEEP_DELAY_MS
    start, seconds = (
        start_ms * greeting.rate // 1000,
        np.arange(_BEEP_MS * greeting.rate // 1000) / greeting.rate,
    )
    lead_in = np.pad(greeting.samples, (0, start))[:start]
    samples = np.concatenate([lead_in, 0.2 * np.sin(2 * np.pi * _BEEP_HZ * seconds)], dtype=np.float32)
    return Clip(samples, greeting.rate), [*spans, Span(start_ms, start_ms + _BEEP_MS)]


DTMF_TONE_MS = 100
DTMF_PERIOD_MS = 200

DTMF_LAYOUT = "123A456B789C*0#D"
ROW_HZ = (697, 770, 852, 941)
COLUMN_HZ = (1209, 1336, 1477, 1633)


def generate_dtmf_tones(digits: str, rate: int) -> Clip:
    seconds = np.arange(rate * DTMF_TONE_MS // 1000) / rate
    tones = np.zeros((len(digits), rate * DTMF_PERIOD_MS // 1000), np.float32)
    for tone, digit in zip(tones, digits, strict=True):
        row, column = divmod(DTMF_LAYOUT.index(digit), 4)
        for hz in (ROW_HZ[row], COLUMN_HZ[column]):
            tone[: len(seconds)] += 0.2 * np.sin(2 * np.pi * hz * seconds)
    return Clip(tones.ravel(), rate)
