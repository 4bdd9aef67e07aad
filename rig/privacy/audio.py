"""Audio redaction: detects DTMF digits, selects the intervals to mask, and overwrites them in blocks.

ASR word timestamps drift, especially on digits. So a complete turn is masked, except for speech at either end
that a second transcription shows to be harmless.

Later analysis would measure silence or a beep as dead air. So speech is replaced by a loop of the word
"redacted", which retains only the original's duration and loudness.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from io import BytesIO
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import soundfile

from rig.audio.clip import (
    SILENCE_POWER,
    Samples,
    Span,
    average_blocks,
    compute_power_per_ms,
    measure_level,
    sum_durations_ms,
)
from rig.audio.files import StoredTrack, read_mono
from rig.audio.tones import COLUMN_HZ, DTMF_LAYOUT, ROW_HZ
from rig.files import replace_atomically
from rig.privacy.digits import RedactionSpan
from rig.record import Turn
from rig.speech.analysis import RecognizerConfig, extract_speech
from rig.text.dialog_acts import MAX_MS_PER_LETTER, count_spoken_letters, is_transcript_too_short
from rig.text.tokenizer import split_words

_FRAME_MS = 16
"""A longer frame misses a tone that is 1.5% off frequency. A shorter one cannot resolve adjacent rows."""
_FRAMES_PER_BLOCK = 2000
_MIN_TONE_POWER_RATIO = 0.6
"""The fraction of a frame's power that is in the two tones."""
_MAX_TWIST = 10
_MIN_TONE_FRAMES = 2
_MAX_INTERDIGIT_MS = 5000
_MIN_DTMF_DIGITS = 3
"""A sustained vowel is occasionally detected as one digit."""


def detect_dtmf_turns(flac: Path) -> list[Turn]:
    """Return the caller's DTMF turns, with one span per digit. ASR does not transcribe these."""
    turns: list[Turn] = []
    for digit, span in _detect_dtmf_digits(flac):
        if not turns or span.start_ms - turns[-1].span[1] > _MAX_INTERDIGIT_MS:
            turns.append(Turn(speaker="caller", kind="dtmf", text="", start_ms=span.start_ms))
        turns[-1].text, turns[-1].end_ms = f"{turns[-1].text}{digit}", span.end_ms
        turns[-1].spans.append(span)
    return [turn for turn in turns if len(turn.spans) >= _MIN_DTMF_DIGITS]


def _detect_dtmf_digits(flac: Path) -> Iterator[tuple[str, Span]]:
    with soundfile.SoundFile(flac) as file:
        frame_size, end_frame = file.samplerate * _FRAME_MS // 1000, 0
        tones = np.exp(2j * np.pi * np.outer(np.arange(frame_size) / file.samplerate, ROW_HZ + COLUMN_HZ))
        dft_matrix = np.hstack([tones.real, tones.imag]).astype(np.float32)
        blocks = file.blocks(frame_size * _FRAMES_PER_BLOCK, dtype="float32", always_2d=True)
        keys = (key for block in blocks for key in _classify_frames(block[:, 0], dft_matrix))
        for key, frames in groupby(keys):
            start_frame, end_frame = end_frame, end_frame + sum(1 for _ in frames)
            if key >= 0 and end_frame - start_frame >= _MIN_TONE_FRAMES:
                yield (
                    DTMF_LAYOUT[key],
                    Span(
                        *(
                            round(frame_index * frame_size * 1000 / file.samplerate)
                            for frame_index in (start_frame, end_frame)
                        )
                    ),
                )


def _classify_frames(samples: np.ndarray, dft_matrix: np.ndarray) -> list[int]:
    """Return each frame's index in the keypad layout, or -1 if it has no DTMF tone."""
    frame_size = len(dft_matrix)
    frames = samples[: len(samples) // frame_size * frame_size].reshape(-1, frame_size)
    power = np.square(frames).mean(axis=1)
    tones = 2 * np.square(frames @ dft_matrix / frame_size).reshape(-1, 2, 2, 4).sum(axis=1)
    strongest, (row, column) = tones.max(axis=2), tones.argmax(axis=2).T
    is_dtmf = (power > SILENCE_POWER) & (strongest.sum(axis=1) > _MIN_TONE_POWER_RATIO * power)
    is_dtmf &= strongest.min(axis=1) * _MAX_TWIST > strongest.max(axis=1)
    return list(np.where(is_dtmf, 4 * row + column, -1).tolist())


_BLOCK_MS = 10_000
_FADE_MS = 2
_FLOOR_PERCENTILE = 5
_MAX_NOISE_FLOOR_RATIO = 1e-2
"""Relative to the speech power. In an interval without a pause, the quietest block is speech."""


def mask_file(flac: Path, intervals: Sequence[Span], speech: Sequence[Sequence[Span]]) -> None:
    """Mask both channels in place, since each leaks into the other. `speech` is indexed by channel."""
    with replace_atomically(flac) as temporary_path:
        write_masked(flac, temporary_path, intervals, speech)


def write_masked(
    source: Path | BytesIO,
    target: Path | BytesIO,
    intervals: Sequence[Span],
    speech: Sequence[Sequence[Span]],
) -> None:
    with (
        soundfile.SoundFile(source) as source_file,
        soundfile.SoundFile(
            target, "w", source_file.samplerate, source_file.channels, "PCM_16", format="FLAC"
        ) as target_file,
    ):
        for start, end in intervals:
            _copy_frames(source_file, target_file, _to_frame_index(source_file, start))
            for at_ms in range(start, end, _BLOCK_MS):
                block = Span(at_ms, min(end, at_ms + _BLOCK_MS))
                tracks = [
                    _synthesize_replacement(StoredTrack(source_file, channel), block, speech[channel])
                    for channel in range(source_file.channels)
                ]
                target_file.write(np.stack(tracks, axis=1).clip(-1, 1))
        _copy_frames(source_file, target_file, source_file.frames)


@cache
def _load_replacement_audio(rate: int) -> Samples:
    """Return the word "redacted" at `rate`, normalized to a mean square of 1."""
    clip = read_mono(Path(__file__).with_name("redacted.flac")).resample(rate)
    return clip.samples / np.float32(clip.power**0.5)


def _to_frame_index(file: soundfile.SoundFile, ms: int) -> int:
    return int(min(round(ms * file.samplerate / 1000), file.frames))


def _copy_frames(source: soundfile.SoundFile, target: soundfile.SoundFile, end_frame: int) -> None:
    if end_frame > target.frames:
        source.seek(target.frames)
        for block in source.blocks(
            _to_frame_index(source, _BLOCK_MS), frames=end_frame - target.frames, dtype="int16"
        ):
            target.write(block)


def _synthesize_replacement(track: StoredTrack, block: Span, speech: Sequence[Span]) -> np.ndarray:
    clip, rate = track.slice_ms(*block), track.rate
    power, first_sample = compute_power_per_ms(clip), _to_frame_index(track.file, block.start_ms)
    level, block_powers = measure_level(power), average_blocks(power)
    quietest = float(np.percentile(block_powers, _FLOOR_PERCENTILE)) if len(block_powers) else 0.0
    noise_floor = min(quietest, level * _MAX_NOISE_FLOOR_RATIO)
    samples = np.random.default_rng(first_sample).normal(
        0, noise_floor**0.5 * (noise_floor > SILENCE_POWER), len(clip.samples)
    )
    voice, fade = _load_replacement_audio(rate), _FADE_MS * rate / 1000
    for span in speech:
        if span.start_ms < block.end_ms and span.end_ms > block.start_ms:
            start, end = (_to_frame_index(track.file, ms) for ms in span)
            sample_indices = np.arange(max(start, first_sample), min(end, first_sample + len(samples)))
            gain = (np.minimum(sample_indices - start, end - sample_indices) / fade).clip(max=1)
            samples[sample_indices - first_sample] = (
                voice[(sample_indices - start) % len(voice)] * gain * level**0.5
            )
    return samples


_MARGIN_MS = 250
_VENDOR_MARGIN_MS = 1000
"""For a turn without spans, whose timestamps come from the vendor."""
_MAX_MERGE_GAP_MS = 4000
"""A shorter gap between two parts of a number is masked too: the VAD may have missed digits in it."""
_MIN_PRESERVED_WORDS = 3
_ADJACENT_TURNS = 2


def find_mask_intervals(
    turns: Sequence[Turn],
    redactions: Mapping[int, list[RedactionSpan]],
    tracks: Sequence[StoredTrack],
    recognizer: RecognizerConfig | None,
    language: str,
) -> list[Span]:
    """Return sorted, disjoint intervals. If an affected turn has no timestamps, the entire recording."""
    duration_ms = -(-tracks[0].file.frames * 1000 // tracks[0].rate)
    intervals: list[Span] = []
    for index, turn_redactions in redactions.items():
        turn = turns[index]
        if turn.start_ms is None or turn.end_ms is None:
            return [Span(0, duration_ms)]
        spans = get_speech_spans(turn)
        first, last = 0, len(spans)
        if recognizer and turn.kind != "dtmf" and turn.text:
            first, last = _find_spans_to_mask(
                turn.text, spans, turn_redactions, tracks[turn.speaker == "agent"], recognizer, language
            )
        margin_ms = _MARGIN_MS if turn.spans else _VENDOR_MARGIN_MS
        intervals.append(
            Span(max(0, spans[first][0] - margin_ms), min(duration_ms, spans[last - 1][1] + margin_ms))
        )
    for start_ms, end_ms in _find_undertranscribed_turns(redactions, turns):
        intervals.append(Span(max(0, start_ms - _MARGIN_MS), min(duration_ms, end_ms + _MARGIN_MS)))
    return list(_merge_intervals(sorted(intervals), turns))


def _find_undertranscribed_turns(
    redacted_indices: Collection[int], turns: Sequence[Turn]
) -> Iterator[tuple[int, int]]:
    """Yield nearby turns whose transcript is too short for their speech: ASR may have dropped digits."""
    nearby_indices = {
        index + offset
        for index in redacted_indices
        for offset in range(-_ADJACENT_TURNS, _ADJACENT_TURNS + 1)
    }
    for index, turn in enumerate(turns):
        speech_ms = sum_durations_ms(turn.spans)
        if (
            index in nearby_indices
            and index not in redacted_indices
            and turn.kind != "dtmf"
            and is_transcript_too_short(turn.text or "", speech_ms)
        ):
            yield turn.span


def get_speech_spans(turn: Turn) -> list[Span]:
    is_timed = turn.start_ms is not None and turn.end_ms is not None
    return [Span(*span) for span in turn.spans or ([turn.span] if is_timed else [])]


def _merge_intervals(intervals: Sequence[Span], turns: Sequence[Turn]) -> Iterator[Span]:
    """Merge overlapping intervals, and those separated by a short gap without speech."""
    current = intervals[0]
    for interval in intervals[1:]:
        is_short_silence = interval.start_ms - current.end_ms < _MAX_MERGE_GAP_MS and not any(
            start < interval.start_ms and end > current.end_ms for turn in turns for start, end in turn.spans
        )
        if is_short_silence or interval.start_ms <= current.end_ms:
            current = Span(current.start_ms, max(current.end_ms, interval.end_ms))
        else:
            yield current
            current = interval
    yield current


def _find_spans_to_mask(
    text: str,
    spans: list[Span],
    redactions: list[RedactionSpan],
    track: StoredTrack,
    recognizer: RecognizerConfig,
    language: str,
) -> tuple[int, int]:
    """Return the start index and exclusive end index of the speech spans to mask."""
    before, after = (
        text[: min(redaction.start for redaction in redactions)],
        text[max(redaction.end for redaction in redactions) :],
    )

    def count_harmless_spans(words: str, from_edge: list[Span]) -> int:
        spoken_ms = list(accumulate(end - start for start, end in from_edge))
        max_duration_ms = (
            count_spoken_letters(words) * min(spoken_ms[-1] / count_spoken_letters(text), MAX_MS_PER_LETTER)
            + _MARGIN_MS
        )
        count = sum(ms <= max_duration_ms for ms in spoken_ms[:-1])
        if not count or len(expected := split_words(words)) < _MIN_PRESERVED_WORDS:
            return 0
        [transcript] = recognizer.transcribe([extract_speech(track, sorted(from_edge[:count]))], language)
        recognized = split_words(transcript or "")
        return (
            count
            if recognized and len(recognized) <= len(expected) and set(recognized) <= set(expected)
            else 0
        )

    first, last = count_harmless_spans(before, spans), len(spans) - count_harmless_spans(after, spans[::-1])
    return (first, last) if first < last else (0, len(spans))
