"""Speech recognition with Whisper, for replies that are already segmented.

Whisper normally encodes a 30 s window for any input. A shorter window is several times faster but loops or
skips words more often, so each hypothesis is checked, and a suspect one is decoded again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

import soxr

from rig.audio.clip import SILENCE_POWER, Clip, Samples, compute_power_per_ms, db_to_power, measure_level
from rig.errors import BadInput
from rig.speech.voices import parse_language
from rig.speech.windows import (
    RATE,
    Hypothesis,
    average_log_probability,
    mask_audible_frames,
    pack_segments,
    shorten_pauses,
    split_at_longest_pauses,
    split_to_fit,
)

if TYPE_CHECKING:
    from rig.speech.whisper_decoder import ScoredToken, WhisperDecoder

# Whisper often loops in a window below 10 s, and needs trailing silence to stop decoding.
SHORT_WINDOWS_S = (10, 15)
TRAILING_SILENCE_S = 2
FULL_WINDOW_S = 30
MAX_SEGMENT_MS = (SHORT_WINDOWS_S[-1] - TRAILING_SILENCE_S) * 1000
MAX_PACK_MS = 10_000
"""Each token attends to the whole window, and a batch takes as long as its longest text."""
TARGET_LEVEL = db_to_power(-23)
MIN_SKIPPED_CHARACTERS = 8
CONTINUATION_COUNT = 2
HYPOTHESIS_COUNT = 4

UNSPACED_LANGUAGES = ("ja", "yue", "zh")
UNPACKED_LANGUAGES = (*UNSPACED_LANGUAGES, "bo", "km", "lo", "my", "th")
"""These scripts mark no word boundaries, so a pack's words cannot be assigned to its segments."""
WHISPER_LANGUAGES = (  # noqa: SIM905
    "af am ar as az ba be bg bn bo br bs ca cs cy da de el en es et eu fa fi fo fr gl gu ha haw he hi hr ht "
    "hu hy id is it ja jw ka kk km kn ko la lb ln lo lt lv mg mi mk ml mn mr ms mt my ne nl nn no oc pa pl "
    "ps pt ro ru sa sd si sk sl sn so sq sr su sv sw ta te tg th tk tl tr tt uk ur uz vi yi yo yue zh"
).split()


def check_language(language: str) -> None:
    if parse_language(language).code not in WHISPER_LANGUAGES:
        raise BadInput(
            f"Whisper cannot recognize the language {language!r}. Use one of: {', '.join(WHISPER_LANGUAGES)}."
        )


class Recognizer:
    def __init__(self, model_directory: Path, device: str = "cpu", threads: int = 1) -> None:
        from rig.speech.whisper_decoder import WhisperDecoder

        self._model_directory = model_directory
        self._decoder = WhisperDecoder(model_directory, device, threads)

    def transcribe(
        self, clips: Sequence[Clip], language: str, speakers: Sequence[str] = ()
    ) -> list[str | None]:
        """Return each clip's text: "" if it has no words, None if Whisper gave no usable output.

        By default a clip's text is independent of the other clips, and batching only saves time. With
        `speakers`, one per clip in call order, each speaker's clips share windows. That is faster and gives
        short clips context, but the texts are no longer independent.
        """
        code = self._resolve_language_code(language)
        return [
            join_texts([hypothesis.usable_text for _, hypothesis in decoded], code)
            for decoded in self._decode_clips(clips, code, speakers, identifies_language=False)
        ]

    def decode_with_measurements(
        self, clips: Sequence[Clip], language: str, speakers: Sequence[str] = ()
    ) -> list[list[tuple[Clip, Hypothesis]]]:
        """Like `transcribe`, but return each segment's hypothesis, with its language probabilities."""
        code = self._resolve_language_code(language)
        return self._decode_clips(clips, code, speakers, identifies_language=True)

    @property
    def decoder(self) -> WhisperDecoder:
        return self._decoder

    def _decode_clips(
        self, clips: Sequence[Clip], language: str, speakers: Sequence[str], *, identifies_language: bool
    ) -> list[list[tuple[Clip, Hypothesis]]]:
        """Return each clip's segments with their final hypotheses."""
        if speakers and language not in UNPACKED_LANGUAGES:
            segments = [
                split_into_segments(_normalize_level(_upsample_with_imaging(clip)), MAX_PACK_MS)
                for clip in clips
            ]
            segments_by_speaker: dict[str, list[Clip]] = {speaker: [] for speaker in speakers}
            for speaker, clip_segments in zip(speakers, segments, strict=True):
                segments_by_speaker[speaker] += clip_segments
            hypotheses = self._decode_packed(segments_by_speaker.values(), language, identifies_language)
        else:
            segments = [
                split_into_segments(_upsample_with_imaging(clip) if speakers else clip) for clip in clips
            ]
            all_segments = [segment for clip_segments in segments for segment in clip_segments]
            hypotheses = self._decode_segments(all_segments, language, identifies_language)
        return [[(segment, hypotheses[segment]) for segment in clip_segments] for clip_segments in segments]

    def create_scorer(self, segment: Clip, language: str) -> SegmentScorer:
        """Return a scorer for hypotheses about `segment`, which may be two joined segments."""
        return SegmentScorer(self._decoder, segment, self._resolve_language_code(language))

    def _resolve_language_code(self, language: str) -> str:
        check_language(language)
        code = parse_language(language).code
        if not self._decoder.supports_language(code):
            raise BadInput(
                f"The Whisper model {self._model_directory} does not know the language {language!r}. "
                "Use a multilingual one that does."
            )
        return code

    def _decode_segments(
        self, segments: list[Clip], language: str, identifies_language: bool = False
    ) -> dict[Clip, Hypothesis]:
        hypotheses: dict[Clip, Hypothesis] = {}
        for window_s in SHORT_WINDOWS_S:
            # Segments of similar duration finish decoding together.
            group = sorted(
                (segment for segment in segments if _select_window_s(segment) == window_s),
                key=lambda segment: segment.duration_ms,
            )
            decoded = self._decoder.decode_segments(
                group, language, window_s, identifies_language=identifies_language
            )
            hypotheses.update(zip(group, decoded, strict=True))
        return {
            segment: self._resolve_hypothesis(segment, hypotheses[segment], language) for segment in segments
        }

    def _decode_packed(
        self, speaker_groups: Iterable[list[Clip]], language: str, identifies_language: bool
    ) -> dict[Clip, Hypothesis]:
        packs = [pack for group in speaker_groups for pack in pack_segments(group, MAX_PACK_MS)]
        segments = [segment for pack in packs for segment in pack.segments]
        max_duration_s = max((pack.clip.duration_ms // 1000 for pack in packs), default=0)
        window_s = max(SHORT_WINDOWS_S[0], ceil(max_duration_s) + TRAILING_SILENCE_S)
        decoded = self._decoder.decode_packs(packs, language, window_s, identifies_language)
        hypotheses = dict(zip(segments, decoded, strict=True))
        failed = [
            segment
            for segment, hypothesis in hypotheses.items()
            if hypothesis.has_repetition or not hypothesis.text
        ]
        failed = list(
            dict.fromkeys(
                [*failed, *(segment for pack in packs for segment in pack.find_misassigned(hypotheses))]
            )
        )
        retried = self._decode_segments(failed, language, identifies_language)
        return {
            segment: retried.get(segment) or self._resolve_hypothesis(segment, hypotheses[segment], language)
            for segment in segments
        }

    def _resolve_hypothesis(self, segment: Clip, hypothesis: Hypothesis, language: str) -> Hypothesis:
        if not hypothesis.is_suspect:
            return hypothesis
        parts = split_at_longest_pauses(segment)
        if hypothesis.is_runaway or len(parts) == 1:
            [second] = self._decoder.decode_segments([segment], language, FULL_WINDOW_S, thorough=True)
            if hypothesis.has_repetition or not second.is_runaway:
                hypothesis = replace(second, language_probabilities=hypothesis.language_probabilities)
        if not hypothesis.is_suspect or len(parts) == 1:
            return hypothesis

        # In any window, Whisper both hallucinates repetitions and omits real ones. Parts that are decoded
        # separately repeat each other only if the speaker did.
        decoded = self._decode_segments(parts, language).values()
        split_text = join_texts([part.usable_text for part in decoded], language)
        found_more = (
            split_text is not None and len(split_text) - len(hypothesis.text) >= MIN_SKIPPED_CHARACTERS
        )
        if not (hypothesis.has_repetition or found_more):
            return hypothesis
        return replace(
            hypothesis,
            text=split_text or "",
            is_runaway=split_text is None,
            log_probability=average_log_probability(decoded),
        )


class SegmentScorer:
    """Decodes and scores one segment with one model. Expensive steps are lazy and cached."""

    def __init__(self, decoder: WhisperDecoder, segment: Clip, language: str) -> None:
        self._decoder, self._segment, self._language = decoder, segment, language
        self._token_scores: dict[str, list[ScoredToken]] = {}

    @cached_property
    def _states(self) -> Samples:
        return self._decoder.encode_segment(self._segment, _select_window_s(self._segment))

    @cached_property
    def hypotheses(self) -> list[str]:
        """The n-best list with no prompt, most probable first."""
        return self._decoder.decode_n_best(self._segment, self._states, self._language, HYPOTHESIS_COUNT)

    def decode_with_prefix(self, prefix: str) -> list[str]:
        """Return the most probable hypotheses that start with `prefix`."""
        return self._decoder.decode_n_best(
            self._segment, self._states, self._language, CONTINUATION_COUNT, prefix
        )

    @cached_property
    def _full_states(self) -> Samples:
        return self._decoder.encode_segment(self._segment, FULL_WINDOW_S)

    def score_text(self, text: str) -> float:
        """Return the log probability of `text`."""
        return sum(token.log_probability for token in self.score_tokens(text))

    def score_with_prompt(self, text: str, prompt: str) -> float:
        """Like `score_text`, but in the 30 s window and conditioned on `prompt`."""
        tokens = self._decoder.score_tokens(self._full_states, self._language, text, prompt)
        return sum(token.log_probability for token in tokens)

    def score_tokens(self, text: str) -> list[ScoredToken]:
        if text not in self._token_scores:
            self._token_scores[text] = self._decoder.score_tokens(self._states, self._language, text)
        return self._token_scores[text]


def split_into_segments(clip: Clip, max_duration_ms: int = MAX_SEGMENT_MS) -> list[Clip]:
    """Split `clip` into Whisper inputs. Silent segments are dropped, because they cause hallucinations."""
    segments = split_to_fit(shorten_pauses(clip.resample(RATE)), max_duration_ms)
    return [segment for segment in segments if mask_audible_frames(segment).any()]


def _upsample_with_imaging(clip: Clip) -> Clip:
    """Low-quality resampling leaves a spectral image above 4 kHz, which Whisper prefers to an empty band."""
    if clip.rate >= RATE:
        return clip
    return Clip(soxr.resample(clip.samples, clip.rate, RATE, "QQ"), RATE)


def _normalize_level(clip: Clip) -> Clip:
    """Whisper is less accurate on quiet audio, and skips a quiet turn next to a loud one."""
    level = measure_level(compute_power_per_ms(clip))
    return Clip(clip.samples * (TARGET_LEVEL / level) ** 0.5, clip.rate) if level > SILENCE_POWER else clip


def _select_window_s(segment: Clip) -> int:
    fitting = (s for s in SHORT_WINDOWS_S if segment.duration_ms <= (s - TRAILING_SILENCE_S) * 1000)
    return next(fitting, FULL_WINDOW_S)


def join_texts(texts: list[str | None], language: str) -> str | None:
    """Returns None if any text is None: a partial transcript would blame the speaker for missing words."""
    if None in texts:
        return None
    return ("" if language in UNSPACED_LANGUAGES else " ").join(filter(None, texts))
