"""Prepares Whisper's input windows and checks its output: features, splitting, packing and error signs.

Frames are 20 ms, as in Whisper's encoder. Log-mel features are computed here because importing
faster-whisper loads FFmpeg and the hub client.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rig.audio.clip import Clip, Samples
from rig.text.dialog_acts import is_transcript_too_short

RATE = 16000
_FFT = 400
_HOP = 160
_HANN = np.hanning(_FFT + 1)[:-1].astype(np.float32)


def compute_log_mel(samples: Samples, bands: int, window_s: float) -> Samples:
    """Return log-mel features (bands by 10 ms frames) of 16 kHz audio, padded with silence to `window_s`."""
    frames = sliding_window_view(np.pad(samples, (_FFT // 2, _FFT)), _FFT)[::_HOP]
    power = np.abs(np.fft.rfft(frames * _HANN)) ** 2
    energy = np.zeros((bands, 2 * round(window_s * 50)), np.float32)
    for band, (first, weights) in enumerate(
        _build_mel_filters(bands)
    ):  # a matrix product would wake BLAS's threads
        band_energy = (power[: energy.shape[1], first : first + len(weights)] * weights).sum(axis=1)
        energy[band, : len(band_energy)] = band_energy
    level = np.log10(np.maximum(energy, 1e-10))
    features: Samples = (np.maximum(level, level.max() - 8) + 4) / 4
    return features


@cache
def _build_mel_filters(bands: int) -> list[tuple[int, Samples]]:
    """Return (first bin, weights) of equal-area filters on Slaney's mel scale, linear to 1 kHz (15 mel)."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    bins = np.fft.rfftfreq(_FFT, 1 / RATE)
    triangles = [np.interp(bins, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in sliding_window_view(edges, 3)]
    return [(int(np.argmax(row > 0)), row[row > 0].astype(np.float32)) for row in triangles]


FRAME_MS = 20
SOUND_RANGE_DB = 25
FAINT_RANGE_DB = 45
SILENT_POWER = 1e-9
PAUSE_MARGIN_MS = 700
MIN_PAUSE_MS = 160
MIN_SPEECH_MS = 160
SPLIT_PAUSE_RATIO = 0.7


def _compute_frame_power(clip: Clip) -> NDArray[np.float32]:
    size = clip.rate * FRAME_MS // 1000
    frames = np.pad(clip.samples, (0, -len(clip.samples) % size)).reshape(-1, size)
    power: NDArray[np.float32] = frames.var(axis=1)
    return power


def mask_audible_frames(clip: Clip, range_db: float = SOUND_RANGE_DB) -> NDArray[np.bool_]:
    """Return a mask of the frames within `range_db` of the speech level and above the noise floor."""
    power = _compute_frame_power(clip)
    if not len(power):
        return np.zeros(0, np.bool_)
    level = np.sort(power)[-MIN_SPEECH_MS // FRAME_MS :][0]  # a click is too short to set the level
    above_noise = min(4 * np.percentile(power, 5), level / 10)
    loud: NDArray[np.bool_] = power > max(level / 10 ** (range_db / 10), above_noise, SILENT_POWER)
    return loud


def shorten_pauses(clip: Clip) -> Clip:
    """Keep only the ends of a long pause, such as a wait for a tool, in which Whisper would hallucinate."""
    audible = mask_audible_frames(clip, FAINT_RANGE_DB)
    if not audible.any():
        return clip.slice_ms(0, 0)
    margin = PAUSE_MARGIN_MS // FRAME_MS
    near_sound = np.convolve(audible, np.ones(2 * margin + 1))[margin:-margin] > 0
    sample_mask = np.repeat(near_sound, clip.rate * FRAME_MS // 1000)[: len(clip.samples)]
    return Clip(clip.samples[sample_mask], clip.rate)


def split_at_longest_pauses(clip: Clip) -> list[Clip]:
    """Split at each pause of at least 70% of the longest. A clip with no pause is not split."""
    pauses = _find_pauses(clip)
    min_pause_ms = SPLIT_PAUSE_RATIO * max(pauses.values(), default=0)
    cuts = [0, *(at_ms for at_ms, length_ms in pauses.items() if length_ms >= min_pause_ms), clip.duration_ms]
    return [clip.slice_ms(start_ms, end_ms) for start_ms, end_ms in pairwise(cuts)]


def split_to_fit(clip: Clip, max_duration_ms: float) -> list[Clip]:
    """Split `clip` into consecutive segments of at most `max_duration_ms`, losing no sample."""
    segments = []
    while clip.duration_ms > max_duration_ms:
        # A short sentence fragment is misrecognized, so both sides have a minimum duration.
        earliest_ms, latest_ms = (
            max_duration_ms / 3,
            min(max_duration_ms, clip.duration_ms - max_duration_ms / 6),
        )
        pauses = _find_pauses(clip.slice_ms(0, 1.5 * max_duration_ms))
        usable = [
            (length_ms, at_ms) for at_ms, length_ms in pauses.items() if earliest_ms <= at_ms <= latest_ms
        ]
        cut_ms = max(usable)[1] if usable else _find_quietest_ms(clip, earliest_ms, latest_ms)
        segments.append(clip.slice_ms(0, cut_ms))
        clip = clip.slice_ms(cut_ms, clip.duration_ms)
    return [*segments, clip]


def _find_pauses(clip: Clip) -> dict[float, int]:
    """Map the midpoint of each pause that has speech on both sides to its duration, both in ms."""
    margin = MIN_SPEECH_MS // FRAME_MS - 1
    frames = np.flatnonzero(mask_audible_frames(clip))[margin:-margin].tolist()
    gaps = {
        (last + 1 + first) * FRAME_MS / 2: (first - last - 1) * FRAME_MS for last, first in pairwise(frames)
    }
    return {at_ms: length_ms for at_ms, length_ms in gaps.items() if length_ms >= MIN_PAUSE_MS}


def _find_quietest_ms(clip: Clip, earliest_ms: float, latest_ms: float) -> float:
    smoothed = np.convolve(_compute_frame_power(clip.slice_ms(earliest_ms, latest_ms)), np.ones(3), "valid")
    return earliest_ms + (int(smoothed.argmin()) + 1.5) * FRAME_MS


MAX_LETTERS_PER_S = 25
MAX_TOKEN_MS = 700.0
MAX_TOKEN_FRACTION = 0.3

_REPEAT = re.compile(r"(.{6,}?)\1|^(.+?)\2+$")


@dataclass(frozen=True)
class Hypothesis:
    text: str
    is_runaway: bool
    """The text is longer than could have been spoken in the segment."""
    has_repetition: bool
    """The text repeats consecutively, which either a decoder loop or the agent can cause."""
    has_omission: bool
    """Some audible interval has no words."""
    log_probability: float | None = None
    """The mean per token. None if there is no text."""
    language_probabilities: Mapping[str, float] = field(default_factory=dict)
    """By Whisper's language code. Empty if language identification did not run."""

    @property
    def usable_text(self) -> str | None:
        return None if self.is_runaway else self.text

    @property
    def is_suspect(self) -> bool:
        return self.is_runaway or self.has_repetition or self.has_omission


RUNAWAY = Hypothesis("", is_runaway=True, has_repetition=True, has_omission=False)


def average_log_probability(hypotheses: Iterable[Hypothesis]) -> float | None:
    """Return the mean, weighted by text length."""
    scores = [
        (item.log_probability, len(item.text)) for item in hypotheses if item.log_probability is not None
    ]
    total_length = sum(length for _, length in scores)
    return sum(score * length for score, length in scores) / total_length if total_length else None


def check_hypothesis(segment: Clip, text: str, longest_token_ms: Callable[[], float]) -> Hypothesis:
    """`longest_token_ms` returns the most audio aligned to one token, which includes any skipped speech."""
    letters = re.sub(r"[\W_]", "", text.casefold())
    has_repetition = bool(_REPEAT.search(letters))
    if has_repetition and len(letters) > MAX_LETTERS_PER_S * segment.duration_ms / 1000:
        return RUNAWAY
    sound_ms, limit_ms = int(mask_audible_frames(segment).sum()) * FRAME_MS, MAX_TOKEN_MS
    if len(split_at_longest_pauses(segment)) > 1:  # a skipped "Thank you" is no longer than a slow word
        limit_ms = min(limit_ms, MAX_TOKEN_FRACTION * sound_ms)
    has_omission = not text or (sound_ms > limit_ms and longest_token_ms() > limit_ms)
    return Hypothesis(text, is_runaway=False, has_repetition=has_repetition, has_omission=has_omission)


_GAP_FRAMES = 10
_STEP_FRAMES = 25
_MIN_WORD_FRAMES = 4
_SENTENCE_ENDINGS = (".", "?", "!")
_DIGIT_MS = 600
"""Extra time allowed per digit: "135" takes longer to say than its token count suggests."""
_SLOW_WORD_MS = 600
_LONG_NUMBER = re.compile(r"\d(?:\S?\d){3}")
_SPOKEN = re.compile(r"[\w\ufffd]")
_FRAME_SAMPLES = RATE * FRAME_MS // 1000


class SegmentPack:
    """Several short segments in one Whisper window."""

    def __init__(self, segments: Sequence[Clip]) -> None:
        self.segments = segments
        sizes = [_count_frames(segment) for segment in segments]
        self._segment_indices = np.repeat(np.arange(len(segments)), sizes)
        self.audible = np.zeros(sum(sizes), np.bool_)
        """Computed per segment, because one segment may be far quieter than the next."""
        samples = np.zeros(sum(sizes) * _FRAME_SAMPLES, np.float32)
        for segment, start in zip(segments, accumulate(sizes, initial=0), strict=False):
            samples[start * _FRAME_SAMPLES :][: len(segment.samples)] = segment.samples
            audible = mask_audible_frames(segment)
            self.audible[start:][: len(audible)] = audible
        self.clip = Clip(samples, RATE)

    def get_frames(self, segment_index: int) -> NDArray[np.intp]:
        """Return the indices of the encoder frames of one segment."""
        return np.flatnonzero(self._segment_indices == segment_index)

    def assign_tokens(
        self, tokens: list[str], path_tokens: NDArray[np.int_], path_frames: NDArray[np.int_]
    ) -> list[tuple[list[int], float]]:
        """Return each segment's token indices, and the most audio (ms) aligned to any one of them.

        `path_tokens` and `path_frames` are the steps of the alignment path.
        """
        path_tokens = path_tokens.clip(max=len(tokens) - 1)  # audio aligned to the end token was also skipped
        sound_ms = np.bincount(path_tokens, self.audible[path_frames]) * FRAME_MS
        starts = [index for index, text in enumerate(tokens) if not index or text.startswith(" ")]
        assignments: list[list[int]] = [[] for _ in self.segments]
        for start, end in pairwise([*starts, len(tokens)]):
            digits = sum(map(str.isdigit, "".join(tokens[start:end])))
            sound_ms[start:end] -= _DIGIT_MS * np.clip(digits - 1, 0, 2)
            # A pause aligns to the token after it, word or punctuation, so only a word's end is reliable.
            last = max((index for index in range(start, end) if _SPOKEN.search(tokens[index])), default=start)
            end_frame = min(
                int(path_frames[path_tokens == last].max()) + _GAP_FRAMES, len(self._segment_indices) - 1
            )
            segment_index = int(self._segment_indices[end_frame])
            opens_sentence = start and tokens[start - 1].endswith(_SENTENCE_ENDINGS)
            if opens_sentence and self._is_exhausted(
                segment_index, int(path_frames[path_tokens == start].min())
            ):
                segment_index = min(segment_index + 1, len(assignments) - 1)
            assignments[segment_index] += range(start, end)
        sound_ms[sound_ms < _SLOW_WORD_MS] = 0
        return [(indices, float(sound_ms[indices].max(initial=0))) for indices in assignments]

    def find_misassigned(self, hypotheses: Mapping[Clip, Hypothesis]) -> list[Clip]:
        """Find adjacent segments that share a long number, which is one word and goes to the later one."""
        return [
            segment
            for first, second in pairwise(self.segments)
            if _LONG_NUMBER.search(hypotheses[second].text)
            and is_transcript_too_short(
                hypotheses[first].text, int(mask_audible_frames(first).sum()) * FRAME_MS
            )
            for segment in (first, second)
        ]

    def _is_exhausted(self, segment_index: int, frame: int) -> bool:
        """Whether too little audio remains for a word. A short first word can align entirely to the pause."""
        remaining = self.audible[frame:][self._segment_indices[frame:] == segment_index]
        return self._segment_indices[frame] == segment_index and int(remaining.sum()) < _MIN_WORD_FRAMES


def pack_segments(segments: Sequence[Clip], max_duration_ms: int) -> list[SegmentPack]:
    """Pack `segments` in order into the fewest packs, balanced so that one short window fits each."""
    capacity = max_duration_ms // FRAME_MS
    groups = _group_segments(segments, capacity)
    while (capacity := capacity - _STEP_FRAMES) > 0 and len(
        tighter := _group_segments(segments, capacity)
    ) == len(groups):
        groups = tighter
    return [SegmentPack(group) for group in groups]


def _group_segments(segments: Sequence[Clip], capacity: int) -> list[list[Clip]]:
    groups: list[list[Clip]] = []
    remaining = 0
    for segment in segments:
        if _count_frames(segment) > remaining:
            groups.append([])
            remaining = capacity + _GAP_FRAMES
        groups[-1].append(segment)
        remaining -= _count_frames(segment)
    return groups


def _count_frames(segment: Clip) -> int:
    return -(-len(segment.samples) // _FRAME_SAMPLES) + _GAP_FRAMES
