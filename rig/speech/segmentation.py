"""Finds speech boundaries in a track, to the millisecond.

The VAD classifies sounds as speech with a resolution of about 100 ms. Signal power against the noise floor
then gives the exact onset and offset.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile

import numpy as np
from numpy.typing import NDArray

from rig.audio.clip import (
    MIN_FLOOR_RATIO,
    SILENCE_POWER,
    Clip,
    Power,
    Span,
    average_blocks,
    compute_audible_threshold,
    compute_power_per_ms,
    compute_presence_per_ms,
    db_to_power,
    find_runs,
    measure_level,
)
from rig.audio.files import StoredTrack
from rig.speech.vad import CHUNK_MS, VadState, compute_speech_probabilities

Mask = NDArray[np.bool_]

_SYLLABLE_MS = 40
"""A sound of at least this duration is not a click."""
_PITCH_GAP_MS = 12
_VAD_LAG_MS = 3 * CHUNK_MS
_PROMINENT_POWER_RATIO = 60
CLEAR_LAG_MS = 400
_FAINT_SPEECH_RATIO = 2.5
"""A multiple of the background power. A consonant below the audibility threshold still reaches it."""


@dataclass(frozen=True)
class TrackFeatures:
    """Each array has one value per millisecond."""

    power: Power
    presence: Power
    likely: Mask
    confident: Mask
    background: Mask
    cleared: Mask
    """True where the agent cleared its audio, so that a short sound there is a truncated syllable."""

    def __getitem__(self, part: slice) -> TrackFeatures:
        return TrackFeatures(*(values[part] for values in vars(self).values()))


def trim_to_voice(
    span: Span, track: TrackFeatures, audible: Mask, other_sounds: Mask, background_power: float
) -> Span | None:
    """Trim `span` to the voice, excluding adjacent keystrokes and music."""
    sounds = [
        Span(span.start_ms + start, span.start_ms + end)
        for start, end in find_runs(audible[span.start_ms : span.end_ms], max_gap=_PITCH_GAP_MS)
    ]
    syllables = [
        index
        for index, sound in enumerate(sounds)
        if _is_syllable(sound, track, background_power, is_first=not index)
    ]
    if not syllables:
        return None

    def joins_next(index: int) -> bool:
        between = track.power[sounds[index].end_ms : sounds[index + 1].start_ms]
        return (
            float(np.median(between)) > background_power * _FAINT_SPEECH_RATIO
            if background_power
            else len(between) < _SYLLABLE_MS
        )

    first, last = syllables[0], syllables[-1]
    while first > 0 and joins_next(first - 1):
        first -= 1
    while last < len(sounds) - 1 and joins_next(last):
        last += 1
    start, end = sounds[first].start_ms, sounds[last].end_ms

    # Where other sounds adjoin the voice, only the VAD can separate them.
    detected = start + np.flatnonzero(track.likely[start:end])
    if (
        len(detected)
        and detected[0] - start > 2 * CHUNK_MS
        and _has_other_sounds(other_sounds[max(0, start - 500) : start + 1])
    ):
        start = int(detected[0]) - CHUNK_MS
    if len(detected) and track.background[end - 1] and not track.cleared[end - 1]:
        end = int(detected[-1])
    return Span(start, end)


def _is_syllable(sound: Span, track: TrackFeatures, background_power: float, *, is_first: bool) -> bool:
    start, end = sound
    if track.cleared[end - 1]:
        return True
    if end - start < _SYLLABLE_MS:
        return not is_first and end - start >= _SYLLABLE_MS / 2 and bool(track.confident[start:end].all())
    vad_range = slice(start, end + _VAD_LAG_MS)
    # The VAD is seldom confident about one short word over background noise.
    is_prominent = (
        0 < background_power * _PROMINENT_POWER_RATIO < average_blocks(track.power[start:end]).max()
    )
    return bool(track.confident[vad_range].any() or (is_prominent and track.likely[vad_range].any()))


def _has_other_sounds(other_sounds: Mask) -> bool:
    return bool(other_sounds.mean() > 0.05)


def find_truncated_ends(
    clip: Clip | StoredTrack, spans: Sequence[Span], clears_ms: Sequence[float]
) -> set[int]:
    """Return the end times of the spans that a `clear` truncated, or that drop abruptly to silence."""

    def is_abrupt(start_ms: int, end_ms: int) -> bool:
        power = compute_power_per_ms(clip.slice_ms(start_ms, end_ms + 60))
        last, after = power[: end_ms - start_ms][-30:].mean(), power[end_ms - start_ms + 20 :].sum() / 40
        return bool(last > measure_level(power) * db_to_power(-15) and after < last * db_to_power(-25))

    return {
        end_ms
        for start_ms, end_ms in spans
        if any(-_PITCH_GAP_MS < at_ms - end_ms < CLEAR_LAG_MS for at_ms in clears_ms)
        or is_abrupt(start_ms, end_ms)
    }


_BACKGROUND_BLOCK_MS = 100
_MIN_BACKGROUND_MS = 500
_INTERMITTENT_RATIO = 20
"""Above this ratio of mean to median the sound is intermittent, and the median is the background level."""


def estimate_noise_floor(power: Power) -> float:
    """Return the power at which the quietest blocks cluster, as with hiss. Returns 0 for clean speech."""
    block_power = np.sort(average_blocks(power))
    block_power = block_power[block_power > SILENCE_POWER]
    # The two quietest blocks may straddle the onset of the sound.
    if len(block_power) < 10 or block_power[9] > 1.7 * block_power[2]:
        return 0.0
    return float(block_power[block_power <= 2.5 * block_power[2]].mean())


def estimate_background_power(before: Power, after: Power) -> float:
    """Estimate the background power from the audio before and after an utterance.

    A sound on one side only, such as hold music that stops for the speech, masks none of the utterance.
    """
    sides = [
        average_blocks(side, _BACKGROUND_BLOCK_MS)
        for side in (before, after)
        if len(side) >= _MIN_BACKGROUND_MS
    ]
    if not sides or any(np.median(side) <= SILENCE_POWER for side in sides):
        return 0.0
    quieter = min(float(side.mean()) for side in sides)
    both = np.concatenate(sides)
    level, median_power = min(float(both[both > SILENCE_POWER].mean()), 3 * quieter), float(np.median(both))
    return median_power if level > median_power * _INTERMITTENT_RATIO else level


LIKELY_SPEECH = 0.5
CONFIDENT_SPEECH = 0.95
"""Background babble often exceeds `LIKELY_SPEECH`, but seldom this probability."""

PAUSE_MS = 250
"""A shorter gap does not split a span."""
_UTTERANCE_GAP_MS = 700
_SOFT_EDGE_MS = 300
"""How far a soft onset or offset can extend beyond the VAD's speech range."""
_CONTEXT_MS = 30_000
_MIN_SPEECH_MS = 40
_CLICK_MS = 15
_VAD_BATCH_SIZE = 8
_VAD_CHUNK_MS, _LEAD_IN_MS = 320 * CHUNK_MS, 64 * CHUNK_MS
_MIN_BACKGROUND_RATIO = db_to_power(-25)
"""Relative to the speech level. A quieter background is hiss, and masks no word."""


def find_speech(clip: Clip, clears_ms: Sequence[float] = (), *, chunked: bool = False) -> list[Span]:
    """Return the speech spans of a track that may also contain hiss, ambience, typing or music.

    With `chunked`, the VAD processes the chunks of a long sound as a batch, which is several times faster.
    """
    power = compute_power_per_ms(clip)
    probability = _compute_speech_probability_per_ms(clip, power, chunked)
    confident = probability > CONFIDENT_SPEECH
    cleared = np.zeros_like(confident)
    for at_ms in clears_ms:
        cleared[max(0, round(at_ms) - _CLICK_MS) : round(at_ms) + 2] = True
    track = TrackFeatures(
        power,
        compute_presence_per_ms(clip),
        probability > LIKELY_SPEECH,
        confident,
        ~_dilate_mask(confident, _SOFT_EDGE_MS),
        cleared,
    )
    voice_level = measure_level(power[confident])
    speech = np.zeros_like(confident)
    for start, end in find_runs(track.likely, max_gap=_UTTERANCE_GAP_MS):
        context_start = max(0, start - _CONTEXT_MS)
        context = slice(context_start, end + _CONTEXT_MS)
        for span in _find_utterance_spans(
            Span(start - context_start, end - context_start), track[context], voice_level
        ):
            speech[context][span.start_ms : span.end_ms] = True
    return find_runs(speech, max_gap=PAUSE_MS)


def find_audible_spans(clip: Clip) -> list[Span]:
    """Return the audible spans of a caller's clip, which may be a cough or a tone rather than speech."""
    power = compute_power_per_ms(clip)
    level = measure_level(power)
    floor = estimate_noise_floor(power)
    if floor * MIN_FLOOR_RATIO > level:
        floor = 0  # the level is constant throughout, so it is the sound itself
    return find_runs(
        compute_presence_per_ms(clip) > compute_audible_threshold(level, floor), max_gap=PAUSE_MS
    )


def _compute_speech_probability_per_ms(track: Clip, power: Power, chunked: bool) -> Power:
    probability = np.zeros_like(power)
    intervals = [
        Span(max(0, start - 2 * CHUNK_MS), end + CHUNK_MS)
        for start, end in find_runs(power > SILENCE_POWER, max_gap=_UTTERANCE_GAP_MS)
    ]
    lead_ins_ms = dict(
        chunk
        for interval in intervals
        for chunk in (_split_into_chunks(interval) if chunked else [(interval, 0)])
    )
    # Batching is faster but pads each interval to the longest, so group similar durations.
    by_length = sorted(lead_ins_ms, key=lambda interval: interval.end_ms - interval.start_ms)
    for first in range(0, len(by_length), _VAD_BATCH_SIZE):
        batch = by_length[first : first + _VAD_BATCH_SIZE]
        results = compute_speech_probabilities(
            [(VadState(), track.slice_ms(*interval)) for interval in batch]
        )
        for interval, probabilities in zip(batch, results, strict=True):
            start = interval.start_ms + lead_ins_ms[interval]
            by_ms = np.repeat(probabilities, CHUNK_MS)[
                lead_ins_ms[interval] : len(probability) - interval.start_ms
            ]
            probability[start : start + len(by_ms)] = by_ms
    return probability


def _split_into_chunks(interval: Span) -> Iterator[tuple[Span, int]]:
    """Yield each chunk with the duration of its lead-in, which only warms up the VAD's state."""
    for start_ms in range(*interval, _VAD_CHUNK_MS):
        lead_in_ms = min(_LEAD_IN_MS, start_ms - interval.start_ms)
        yield Span(start_ms - lead_in_ms, min(start_ms + _VAD_CHUNK_MS, interval.end_ms)), lead_in_ms


def _find_utterance_spans(utterance: Span, track: TrackFeatures, voice_level: float) -> list[Span]:
    power, likely, background = track.power, track.likely, track.background
    search_range = slice(max(0, utterance.start_ms - _SOFT_EDGE_MS), utterance.end_ms + _UTTERANCE_GAP_MS)
    middle = sum(utterance) // 2
    background_power = estimate_background_power(
        power[:middle][background[:middle]], power[middle:][background[middle:]]
    )
    threshold = compute_audible_threshold(
        measure_level(power[search_range]), background_power or estimate_noise_floor(power)
    )
    if voice_level:
        threshold = min(threshold, voice_level / 2)  # otherwise a very noisy line would have no speech
    audible_in_track = track.presence > threshold
    audible = np.zeros_like(audible_in_track)
    audible[search_range] = audible_in_track[search_range]

    def is_speech(span: Span) -> bool:
        return int(np.count_nonzero(audible[slice(*span)] & likely[slice(*span)])) >= _MIN_SPEECH_MS

    has_background = background_power > voice_level * _MIN_BACKGROUND_RATIO
    other_sounds = audible_in_track & background
    neighbours = (
        other_sounds[max(0, search_range.start - 2000) : search_range.start],
        other_sounds[search_range.stop : search_range.stop + 2000],
    )
    if not has_background and sum(map(np.count_nonzero, neighbours)) < _CLICK_MS:
        # With no other sound on the line, a short sound after speech is a truncated word.
        return list(dropwhile(lambda span: not is_speech(span), find_runs(audible, max_gap=PAUSE_MS)))
    voices = filter(
        None,
        (
            trim_to_voice(span, track, audible, other_sounds, background_power)
            for span in find_runs(audible, max_gap=PAUSE_MS)
        ),
    )
    # One voice occasionally stands out from background babble, but never at the agent's level.
    return [
        span
        for span in voices
        if track.cleared[span.end_ms - 1]
        or average_blocks(power[slice(*span)]).max(initial=0) >= voice_level / 3
    ]


def _dilate_mask(mask: Mask, ms: int) -> Mask:
    dilated = np.zeros_like(mask)
    for start, end in find_runs(mask):
        dilated[max(0, start - ms) : end + ms] = True
    return dilated
