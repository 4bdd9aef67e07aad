"""Line impairments: echo, band limiting, codecs, packet loss, jitter, hesitations and background noise.

Filters and codecs add no delay. Only echo is mixed during the call; the rest is applied before dialling.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from io import BytesIO
from typing import Literal

import numpy as np
import soundfile
from numpy.random import Generator
from numpy.typing import NDArray

from rig.audio.clip import FULL_SCALE, SILENCE_POWER, Clip, Span, compute_power_per_ms
from rig.audio.codecs import FRAME_MS, G711
from rig.audio.noise import (
    compute_mean_square,
    convolve_fft,
    db_to_amplitude,
    fit_to_size,
    ms_to_samples,
    slice_loop,
    to_samples,
)
from rig.audio.opus import DELAY_MS, Opus

_MIN_SAMPLE, _MAX_SAMPLE = np.float32(-FULL_SCALE), np.float32(FULL_SCALE - 1)


def mix_echo(frame_pcm: bytes, agent_pcm: bytes, gain: float) -> bytes:
    """Mix 16-bit PCM of one sample rate, with `gain` as an amplitude ratio. The frame keeps its length."""
    size = len(frame_pcm)
    mixed = np.frombuffer(agent_pcm[:size].ljust(size, b"\0"), "<i2") * np.float32(gain)
    mixed += np.frombuffer(frame_pcm, "<i2")
    np.minimum(np.maximum(np.rint(mixed), _MIN_SAMPLE), _MAX_SAMPLE, out=mixed)  # faster than clip()
    return np.asarray(mixed, "<i2").tobytes()


NARROWBAND_RATE = 8000

_BAND_HZ = (300, 3400)
_BAND_FILTER_MS = 8
"""The filter's half-length. A longer filter audibly smears speech boundaries."""
_OPUS_BITS_PER_S = 6000


def filter_telephone_band(clip: Clip) -> Clip:
    half_length = ms_to_samples(_BAND_FILTER_MS, clip.rate)
    filtered_samples = convolve_fft(clip.samples, _design_band_filter(clip.rate, half_length).samples)
    return Clip(filtered_samples[half_length : half_length + len(clip.samples)], clip.rate)


@cache
def _design_band_filter(rate: int, half_length: int) -> Clip:
    taps = np.arange(-half_length, half_length + 1)
    low, high = (2 * hz / rate * np.sinc(2 * hz / rate * taps) for hz in _BAND_HZ)
    return Clip(to_samples((high - low) * np.hamming(len(taps))), rate)


def apply_codec(clip: Clip, codec: str) -> Clip:
    """Encode and decode `clip` with `codec` at 8 kHz."""
    narrowband = clip.resample(NARROWBAND_RATE)
    if not narrowband.samples.any():
        return narrowband
    return Clip(
        fit_to_size(_CODECS[codec](narrowband).resample(NARROWBAND_RATE).samples, len(narrowband.samples)),
        NARROWBAND_RATE,
    )


def _apply_g711(law: Literal["ULAW", "ALAW"], clip: Clip) -> Clip:
    codec = G711(law)
    return codec.decode_frames([codec.encode(clip.to_pcm16())])


def _apply_gsm(clip: Clip) -> Clip:
    encoded, pcm = BytesIO(), np.frombuffer(clip.to_pcm16(), "<i2")
    soundfile.write(encoded, pcm, clip.rate, format="RAW", subtype="GSM610")
    encoded.seek(0)
    samples, _ = soundfile.read(
        encoded, len(pcm), dtype="float32", format="RAW", subtype="GSM610", samplerate=clip.rate, channels=1
    )
    return Clip(samples, clip.rate)


def _apply_opus(clip: Clip) -> Clip:
    import av

    encoder = av.CodecContext.create("libopus", "w")
    encoder.sample_rate, encoder.layout, encoder.format = clip.rate, "mono", "s16"
    encoder.bit_rate = _OPUS_BITS_PER_S
    encoder.options = {"application": "voip", "compression_level": "0", "frame_duration": "60"}
    encoder.open()
    frame = av.AudioFrame.from_ndarray(np.frombuffer(clip.to_pcm16(), "<i2")[None], "s16", "mono")
    frame.sample_rate, frame.pts = clip.rate, 0
    # FFmpeg's decoder is avoided: its versions differ in how much of the encoder delay they remove.
    decoded = Opus().decode_frames([bytes(packet) for packet in encoder.encode(frame) + encoder.encode(None)])
    return decoded.slice_ms(DELAY_MS, decoded.duration_ms)


_CODECS: dict[str, Callable[[Clip], Clip]] = {
    "pcmu": partial(_apply_g711, "ULAW"),
    "pcma": partial(_apply_g711, "ALAW"),
    "gsm": _apply_gsm,
    "opus": _apply_opus,
}


PacketDelays = NDArray[np.int64]
"""The delay of each packet, in packet intervals."""


def sample_lost_packets(count: int, loss_rate: float, mean_burst: float, rng: Generator) -> list[int]:
    """Return the indices of lost packets under the two-state Gilbert model.

    Bursts are longer than `mean_burst` where `loss_rate` is otherwise unreachable. Raising `count` does not
    change the outcome of earlier packets, here or in `sample_jitter` and `sample_stalls`.
    """
    if loss_rate >= 1:
        return list(range(count))
    recovery_probability = min(1 / mean_burst, (1 - loss_rate) / loss_rate) if loss_rate else 1
    failure_probability = recovery_probability * loss_rate / (1 - loss_rate)
    lost, loss_probability = [], loss_rate
    for packet, random_value in enumerate(rng.random(count).tolist()):
        if random_value < loss_probability:
            lost.append(packet)
        loss_probability = (
            1 - recovery_probability if random_value < loss_probability else failure_probability
        )
    return lost


def sample_jitter(count: int, max_jitter_ms: int, rng: Generator) -> PacketDelays:
    fraction, rounding = rng.random((count, 2)).T
    # Stochastic rounding; otherwise jitter below half a packet interval would round to zero.
    return np.asarray(fraction * max_jitter_ms / FRAME_MS + rounding, np.int64)


def sample_stalls(count: int, per_second: float, stall_ms: int, rng: Generator) -> PacketDelays:
    return (rng.random(count) < per_second * FRAME_MS / 1000) * np.int64(-(-stall_ms // FRAME_MS))


def enforce_packet_order(delays: PacketDelays) -> PacketDelays:
    """Extend `delays` so that no packet overtakes a delayed one."""
    due = np.arange(len(delays))
    return np.asarray(np.maximum.accumulate(due + delays) - due)


_MIN_SPEECH_MS = 600
"""Shorter speech is a single word."""
_DIP_MS = 60
_FADE_MS = 4


def choose_pause_position(clip: Clip, spans: list[Span], rng: Generator) -> int | None:
    """Return the quietest position (ms) in a random middle section, usually a word boundary."""
    power = compute_power_per_ms(clip)
    if not spans or not power.any():
        return None
    start_ms = spans[0].start_ms
    duration_ms = min(spans[-1].end_ms, len(power)) - start_ms
    if duration_ms < _MIN_SPEECH_MS:
        return None
    from_ms = start_ms + round(duration_ms * rng.uniform(0.2, 0.45))
    totals = np.cumsum(power[from_ms : from_ms + round(duration_ms * 0.35)], dtype=np.float64)
    dip_ms = from_ms + int(np.argmin(totals[_DIP_MS:] - totals[:-_DIP_MS]))
    return dip_ms + _DIP_MS // 2


def insert_pause(clip: Clip, spans: list[Span], at_ms: int, pause_ms: int) -> tuple[Clip, list[Span]]:
    before, after = np.split(clip.samples.copy(), [ms_to_samples(at_ms, clip.rate)])
    fade = np.linspace(0, 1, ms_to_samples(_FADE_MS, clip.rate), dtype=np.float32)
    before[-len(fade) :] *= fade[::-1]
    after[: len(fade)] *= fade
    silence = np.zeros(ms_to_samples(pause_ms, clip.rate), np.float32)
    shifted_spans = [Span(start, min(end, at_ms)) for start, end in spans if start < at_ms]
    shifted_spans += [
        Span(max(start, at_ms) + pause_ms, end + pause_ms) for start, end in spans if end > at_ms
    ]
    return Clip(np.concatenate([before, silence, after]), clip.rate), shifted_spans


_STEP_MS = 20
_TURN_LENGTHS_MS = (500, 1000, 2000, 4000)
_TYPICAL_QUANTILE = 0.5
_MARGIN_MS = 40
"""Extra audio on each side, trimmed after filtering to remove edge transients."""
_MAX_GAIN = db_to_amplitude(12)
"""Limits the gain, so that a quiet section of a recording stays quiet."""


class BackgroundNoise:
    """A noise loop from which segments of about its average loudness are sampled."""

    def __init__(self, loop: Clip) -> None:
        self._loop = loop
        self._powers: dict[tuple[int, bool], float] = {}

    def sample_segment(self, size: int, rate: int, rng: Generator, *, power: float, narrowband: bool) -> Clip:
        """`power` is the target mean square at `rate`, within the telephone band if `narrowband` is set."""
        start_ms = int(rng.choice(self._typical_starts)) * _STEP_MS + rng.uniform(0, _STEP_MS)
        samples = self._extract_segment(start_ms, size, rate, narrowband).samples
        if (rate, narrowband) not in self._powers:
            full_loop = self._extract_segment(
                0, ms_to_samples(self._loop.duration_ms, rate) + 1, rate, narrowband
            )
            self._powers[rate, narrowband] = max(compute_mean_square(full_loop.samples), SILENCE_POWER**2)
        measured_power = max(compute_mean_square(samples), self._powers[rate, narrowband] / _MAX_GAIN**2)
        return Clip(to_samples(samples * (power / measured_power) ** 0.5), rate)

    def _extract_segment(self, start_ms: float, size: int, rate: int, narrowband: bool) -> Clip:
        loop_rate = self._loop.rate
        length = ms_to_samples(size * 1000 / rate + 2 * _MARGIN_MS, loop_rate)
        clip = Clip(
            slice_loop(self._loop.samples, ms_to_samples(start_ms - _MARGIN_MS, loop_rate), length), loop_rate
        )
        clip = filter_telephone_band(clip.resample(rate)) if narrowband else clip.resample(rate)
        return Clip(fit_to_size(clip.samples[ms_to_samples(_MARGIN_MS, rate) :], size), rate)

    @cached_property
    def _typical_starts(self) -> NDArray[np.intp]:
        """The start steps at which a turn of any length needs the least gain correction."""
        step = ms_to_samples(_STEP_MS, self._loop.rate)
        count = max(1, len(self._loop.samples) // step)
        power = np.square(slice_loop(self._loop.samples, 0, count * step)).reshape(count, step).mean(axis=1)
        totals = np.cumsum(np.resize(power, count + max(_TURN_LENGTHS_MS) // _STEP_MS), dtype=np.float64)
        means = [(totals[n : n + count] - totals[:count]) / n for n in np.array(_TURN_LENGTHS_MS) // _STEP_MS]
        gain_error = np.abs(np.log(np.array(means) / power.mean() + SILENCE_POWER)).max(axis=0)
        return np.flatnonzero(gain_error <= np.quantile(gain_error, _TYPICAL_QUANTILE))
