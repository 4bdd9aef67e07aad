"""Applies a suite's `noise` settings to the caller's audio, before the call.

Backgrounds and sound effects are either built in or read from the user's files.
"""

import hashlib
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from rig.audio import impairments
from rig.audio import noise as noise_module
from rig.audio.clip import (
    SILENCE_POWER,
    Clip,
    Samples,
    Span,
    compute_power_per_ms,
    db_to_power,
    find_runs,
    measure_level,
)
from rig.audio.codecs import FRAME_MS
from rig.audio.files import read_mono
from rig.audio.impairments import (
    NARROWBAND_RATE,
    BackgroundNoise,
    apply_codec,
    choose_pause_position,
    filter_telephone_band,
    insert_pause,
)
from rig.audio.noise import (
    compute_mean_square,
    convolve_fft,
    crossfade_loop,
    db_to_amplitude,
    fit_to_size,
    generate_room_response,
    ms_to_samples,
    normalize_power,
    slice_loop,
)
from rig.errors import BadInput, RigError
from rig.model_cache import get_or_create_entry
from rig.speech.tts import synthesize
from rig.suite.noise import Noise

StreamFactory = Callable[[str], random.Random]
"""Returns the random stream for a purpose. Each impairment has its own, so they are independent."""


CACHE_VERSION = 1
"""Part of the cache key: increment it after any change to a background that contains speech."""

_NOISE_BACKGROUNDS = {"street": noise_module.generate_street_noise, "car": noise_module.generate_car_noise}
_SPEECH_BACKGROUNDS = {
    "cafe": noise_module.generate_cafe_noise,
    "office": noise_module.generate_office_noise,
    "tv": noise_module.generate_tv_noise,
}
_SOUND_EFFECTS = {"cough": noise_module.generate_cough, "door": noise_module.generate_door_slam}
_FILE_CROSSFADE_MS = 250
_VOICES = ("en_US-kristin-medium", "en_US-bryce-medium")
_BACKGROUND_SENTENCES = (
    "Heavy rain is moving in from the coast and should reach the valley by morning.",
    "The council has voted to rebuild the old bridge across the river.",
    "Drivers are being told to expect long delays on the northern road.",
    "The home side came from behind to win the match in extra time.",
    "Scientists say the young whales have returned to the bay much earlier than usual.",
    "A painting found in a farmhouse attic goes on show this weekend.",
    "After the break we visit a garden that grows on the roof of a school.",
    "Stay with us for all the latest from around the region.",
)


def load_background(name: str) -> BackgroundNoise:
    return (
        _load_builtin_background(name)
        if name in _NOISE_BACKGROUNDS | _SPEECH_BACKGROUNDS
        else _load_file_background(name, _get_file_version(name))
    )


def load_sound_effect(name: str, rng: Generator) -> Clip:
    return (
        _SOUND_EFFECTS[name](rng)
        if name in _SOUND_EFFECTS
        else _load_recording(name, _get_file_version(name))
    )


def load_builtin_loop(name: str) -> Clip:
    """The loop is identical in every run. The run's seed selects the segments that are played."""
    rng = np.random.default_rng(list(name.encode()))
    if name in _NOISE_BACKGROUNDS:
        return _NOISE_BACKGROUNDS[name](rng)
    speech = _synthesize_background_speech()
    key = hashlib.sha256(speech.samples.tobytes()).hexdigest()[:16]
    path = get_or_create_entry(
        f"beds/{name}-{CACHE_VERSION}-{key}.npy",
        lambda temporary_path: np.save(temporary_path, _SPEECH_BACKGROUNDS[name](speech, rng).samples),
    )
    try:
        return Clip(np.load(path), noise_module.RATE)
    except (OSError, EOFError, ValueError) as error:
        raise RigError(f"Could not read the cached background {path} ({error!r}). Delete it.") from error


@cache
def _load_builtin_background(name: str) -> BackgroundNoise:
    return BackgroundNoise(load_builtin_loop(name))


def _synthesize_background_speech() -> Clip:
    lines = [
        synthesize(line, _VOICES[index % 2]).resample(noise_module.RATE).samples
        for index, line in enumerate(_BACKGROUND_SENTENCES)
    ]
    return Clip(
        np.concatenate([np.pad(normalize_power(line), (0, noise_module.RATE // 8)) for line in lines]),
        noise_module.RATE,
    )


def _get_file_version(path: str) -> tuple[int, int] | None:
    """Return a cache key that changes when the file is replaced, for long-lived processes."""
    try:
        stat = Path(path).stat()
    except OSError:
        return None  # `read_mono` reports the error
    return stat.st_size, stat.st_mtime_ns


@lru_cache(maxsize=8)
def _load_recording(path: str, _version: object) -> Clip:
    clip = read_mono(Path(path))
    samples = clip.samples - clip.samples.mean()
    if compute_mean_square(samples) < SILENCE_POWER / 100:
        raise BadInput(f"{path} is silent, so it would add no noise. Use another recording.")
    return Clip(samples, clip.rate)


@lru_cache(maxsize=8)
def _load_file_background(path: str, version: object) -> BackgroundNoise:
    clip = _load_recording(path, version)
    overlap = min(ms_to_samples(_FILE_CROSSFADE_MS, clip.rate), len(clip.samples) // 4)
    return BackgroundNoise(Clip(crossfade_loop(clip.samples, overlap), clip.rate))


SPEECH_LEVEL = db_to_power(-20)
"""A typical speech level on a telephone line."""

_GAP_MS = 8000
_GAP_CROSSFADE_MS = 200

InjectionEvent = tuple[str, int, int]


@dataclass(frozen=True)
class ImpairedAudio:
    clip: Clip
    """A whole number of frames."""
    spans: list[Span]
    """The speech spans of the clean audio, shifted by any inserted pause."""
    lost: list[int]
    """Indices of the lost frames, which are silent in `clip`."""
    delays_ms: list[int]
    """The delay of each frame. Empty if no frame is delayed."""
    events: list[InjectionEvent]
    """Each injection's kind (`pause`, `packet_loss`, `stall` or a sound's name), start and end in ms."""


def has_audio_noise(noise: Noise) -> bool:
    """Whether `impair_turn` would change the audio. Text noise is applied earlier, and echo later."""
    return any(switch not in ("text", "echo_db") for switch, *_ in noise.list_conditions())


def impair_turn(
    clean: Clip, spans: list[Span], noise: Noise, create_stream: StreamFactory, level: float = SPEECH_LEVEL
) -> ImpairedAudio:
    """Against a background, `clean` is scaled to `level`, a mean square."""
    noise = noise.expand_preset()
    rate = _get_working_rate(clean.rate, noise)
    speech = clean.resample(rate)
    events: list[InjectionEvent] = []
    if (
        noise.pause_ms
        and (at_ms := choose_pause_position(clean, spans, _create_rng(create_stream, "pause"))) is not None
    ):
        speech, spans = insert_pause(speech, spans, at_ms, noise.pause_ms)
        events.append(("pause", at_ms, at_ms + noise.pause_ms))
    # The background level is constant for the call, so the speech is scaled to reach `snr_db`.
    parts = [(_apply_acoustics(speech, level if noise.background else None, noise, create_stream), 0)]
    speech_span = Span(spans[0].start_ms, spans[-1].end_ms) if spans else Span(0, int(speech.duration_ms))
    if noise.sound:
        sound = load_sound_effect(noise.sound, _create_rng(create_stream, "sound")).resample(rate)
        at_ms = _choose_sound_start_ms(speech_span, noise, create_stream)
        parts.append(
            (_apply_acoustics(sound, SPEECH_LEVEL, noise, create_stream), ms_to_samples(at_ms, rate))
        )
        events.append((Path(noise.sound).name, at_ms, at_ms + round(sound.duration_ms)))
    size = max(ms_to_samples(speech_span.end_ms, rate), *(start + len(part) for part, start in parts))
    frame_count = -(-size // ms_to_samples(FRAME_MS, rate))
    size = frame_count * ms_to_samples(FRAME_MS, rate)
    mix = _sample_background(size, rate, noise, create_stream)
    for part, start in parts:
        mix += fit_to_size(part, size, start)
    return _apply_network_impairments(
        _apply_gain_and_codec(Clip(mix, rate), noise).resample(clean.rate),
        frame_count,
        spans,
        events,
        noise,
        create_stream,
    )


def impair_gap(rate: int, noise: Noise, create_stream: StreamFactory) -> ImpairedAudio:
    """Return a seamless loop to send between the caller's turns."""
    noise = noise.expand_preset()
    working_rate = _get_working_rate(rate, noise)
    size, overlap = ms_to_samples(_GAP_MS, working_rate), ms_to_samples(_GAP_CROSSFADE_MS, working_rate)
    loop = crossfade_loop(_sample_background(size + overlap, working_rate, noise, create_stream), overlap)
    # Codecs and resamplers are stateful, so the loop is extended at both ends and trimmed afterwards.
    sent = _apply_gain_and_codec(
        Clip(slice_loop(loop, -overlap, size + 2 * overlap), working_rate), noise
    ).resample(rate)
    gap = _apply_network_impairments(
        sent.slice_ms(_GAP_CROSSFADE_MS, _GAP_CROSSFADE_MS + _GAP_MS),
        _GAP_MS // FRAME_MS,
        [],
        [],
        noise,
        create_stream,
    )
    # No frame may still be delayed when the loop restarts.
    delays_ms = [
        min(ms, _GAP_MS - FRAME_MS * frame_number) for frame_number, ms in enumerate(gap.delays_ms, start=1)
    ]
    return replace(gap, delays_ms=delays_ms)


def _create_rng(create_stream: StreamFactory, purpose: str) -> Generator:
    return np.random.default_rng(create_stream(f"noise/{purpose}").getrandbits(128))


def _get_working_rate(rate: int, noise: Noise) -> int:
    """Downsample first for a narrowband line, so that out-of-band energy counts in no level."""
    return NARROWBAND_RATE if noise.telephone_band or noise.codec else rate


def _apply_acoustics(
    source: Clip, level: float | None, noise: Noise, create_stream: StreamFactory
) -> Samples:
    """Apply reverberation and band limiting, then scale to `level`, or to the source's level if None."""
    processed = source
    if not source.samples.any():
        return source.samples
    if noise.reverb_ms:
        impulse_response = generate_room_response(
            noise.reverb_ms, source.rate, _create_rng(create_stream, "reverb")
        )
        processed = Clip(convolve_fft(processed.samples, impulse_response), source.rate)
    if noise.telephone_band:
        processed = filter_telephone_band(processed)
    if (processed is source and level is None) or not (
        measured_level := measure_level(compute_power_per_ms(processed))
    ):
        return processed.samples
    return processed.samples * np.float32(
        ((level or measure_level(compute_power_per_ms(source))) / measured_level) ** 0.5
    )


def _choose_sound_start_ms(speech_span: Span, noise: Noise, create_stream: StreamFactory) -> int:
    if noise.sound_at_ms is None:
        return round(_create_rng(create_stream, "sound_at").uniform(*speech_span))
    return max(0, speech_span.end_ms + noise.sound_at_ms)


def _sample_background(size: int, rate: int, noise: Noise, create_stream: StreamFactory) -> Samples:
    if not noise.background or not size:
        return np.zeros(size, np.float32)
    power = SPEECH_LEVEL / db_to_power(noise.snr_db)
    background = load_background(noise.background)
    return background.sample_segment(
        size, rate, _create_rng(create_stream, "background"), power=power, narrowband=noise.telephone_band
    ).samples


def _apply_gain_and_codec(mix: Clip, noise: Noise) -> Clip:
    clip_level = db_to_amplitude(noise.clip_db)
    clipped = Clip(
        (mix.samples * np.float32(db_to_amplitude(noise.gain_db))).clip(-clip_level, clip_level), mix.rate
    )
    return apply_codec(clipped, noise.codec) if noise.codec else clipped


def _apply_network_impairments(
    sent: Clip,
    frame_count: int,
    spans: list[Span],
    events: list[InjectionEvent],
    noise: Noise,
    create_stream: StreamFactory,
) -> ImpairedAudio:
    frame_size = ms_to_samples(FRAME_MS, sent.rate)
    packets = fit_to_size(sent.samples, frame_count * frame_size).clip(-1, 1).reshape(frame_count, frame_size)
    lost = impairments.sample_lost_packets(
        frame_count, noise.packet_loss, noise.loss_burst, _create_rng(create_stream, "loss")
    )
    packets[lost] = 0
    stalls = impairments.sample_stalls(
        frame_count, noise.stall_rate, noise.stall_ms, _create_rng(create_stream, "stall")
    )
    delays = impairments.enforce_packet_order(
        np.maximum(
            stalls,
            impairments.sample_jitter(frame_count, noise.jitter_ms, _create_rng(create_stream, "jitter")),
        )
    )
    network_events = [
        (name, start * FRAME_MS, end * FRAME_MS)
        for name, affected in (
            ("packet_loss", np.isin(np.arange(frame_count), lost)),
            ("stall", impairments.enforce_packet_order(stalls)),
        )
        for start, end in find_runs(affected > 0)
    ]
    delays_ms = (delays * FRAME_MS).tolist() if delays.any() else []
    timeline = sorted(events + network_events, key=lambda event: event[1])
    return ImpairedAudio(Clip(packets.ravel(), sent.rate), spans, lost, delays_ms, timeline)
