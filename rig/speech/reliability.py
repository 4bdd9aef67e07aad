"""Decides from ASR confidence and language identification whether a transcript is reliable.

Whisper writes fluent text in the requested language for any audio. The first pass measures every segment at
little cost. Only a suspect segment is decoded again, in the 30 s window, before it is marked as unreliable.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import takewhile, zip_longest
from typing import TYPE_CHECKING

from rig.audio.clip import Clip
from rig.record.turn import Recognition, Turn, UnreliableCause
from rig.speech.asr import FULL_WINDOW_S, Recognizer, join_texts
from rig.speech.voices import parse_language
from rig.speech.windows import (
    FRAME_MS,
    Hypothesis,
    average_log_probability,
    mask_audible_frames,
    split_at_longest_pauses,
)

if TYPE_CHECKING:
    from rig.speech.whisper_decoder import WhisperDecoder

_WELL_RECOGNIZED_LANGUAGES = ("en", "es", "fr", "de", "it", "pt", "nl", "ru")
"""In other languages, a small model has low confidence and confuses related languages on clean speech."""
_PART_WINDOW_S = 15

# Durations of audible speech. A few words identify no language, and a name alone has low confidence.
_MIN_FOREIGN_MS = 1200
_MIN_GARBLED_MS = 2000
_MIN_PART_MS = 600

# Probabilities of a language.
_SUSPECT_EXPECTED_PROBABILITY = 0.2
_FOREIGN_EXPECTED_PROBABILITY = 0.08
_CERTAIN_PROBABILITY = 0.9

# Confidences. Clean telephone speech scores 0.55 to 0.95, and scrambled frames 0.2 to 0.4.
_SUSPECT_CONFIDENCE = 0.45
_GARBLED_CONFIDENCE = 0.35
_GARBLED_CONFIDENCE_IF_CERTAIN = 0.25
"""Applies if the language is certain. Rare names lower the confidence, but not that probability."""
_TRANSLATION_CONFIDENCE = 0.6
"""Whisper's translations score less. Accented speech can score more, even if it is misidentified."""
_MIN_FOREIGN_CONFIDENCE = 0.4


def recognize_clips(
    recognizer: Recognizer, clips: Sequence[Clip], language: str, speakers: Sequence[str] = ()
) -> list[tuple[str | None, Recognition | None]]:
    """Return each clip's text and, unless its speaker is "caller", its measurements."""
    code = parse_language(language).code
    return [
        (
            join_texts([hypothesis.usable_text for _, hypothesis in decoded], code),
            None if speaker == "caller" else assess_recognition(decoded, code, recognizer.decoder),
        )
        for decoded, speaker in zip_longest(
            recognizer.decode_with_measurements(clips, language, speakers), speakers
        )
    ]


def assess_recognition(
    decoded: Sequence[tuple[Clip, Hypothesis]], language: str, decoder: WhisperDecoder
) -> Recognition | None:
    """Return the measurements of one clip's segments, which were `decoded` in `language`."""
    if not decoded:
        return None
    for segment, hypothesis in decoded:
        if recognition := _assess_segment(segment, hypothesis, language, decoder):
            recognition.is_bilingual = recognition.unreliable == "foreign" and any(
                _contains_language(segment, language, decoder) for segment, _ in decoded
            )
            return recognition
    _, longest = max(decoded, key=lambda item: item[0].duration_ms)
    confidence = _to_confidence(average_log_probability(hypothesis for _, hypothesis in decoded))
    return _create_recognition(confidence, longest, language)


def select_worst_recognition(recognitions: Iterable[Recognition | None]) -> Recognition | None:
    """Combine the measurements of the parts of one turn."""
    measured = [recognition for recognition in recognitions if recognition]
    worst = min(measured, key=lambda item: (not item.unreliable, item.confidence or 1), default=None)
    if worst and worst.unreliable == "foreign" and any(not item.unreliable for item in measured):
        return worst.model_copy(update={"is_bilingual": True})
    return worst


def accept_bilingual_opening(turns: Iterable[Turn]) -> None:
    """Unmark a greeting or menu that shares its turn with a foreign notice. `turns` are in time order."""
    for turn in takewhile(lambda turn: (turn.speaker, turn.kind) != ("caller", "speech"), turns):
        if turn.recognition and turn.recognition.is_bilingual:
            turn.recognition.unreliable = None


def _assess_segment(
    segment: Clip, first: Hypothesis, language: str, decoder: WhisperDecoder
) -> Recognition | None:
    """Return None if the segment is reliable."""
    speech_ms, first_confidence = _measure_speech_ms(segment), _to_confidence(first.log_probability)
    may_be_foreign = (
        speech_ms >= _MIN_FOREIGN_MS
        and first.language_probabilities.get(language, 1) < _SUSPECT_EXPECTED_PROBABILITY
    )
    may_be_garbled = (
        speech_ms >= _MIN_GARBLED_MS
        and language in _WELL_RECOGNIZED_LANGUAGES
        and first_confidence is not None
        and first_confidence < _SUSPECT_CONFIDENCE
    )
    if not (may_be_foreign or may_be_garbled):
        return None
    [second] = decoder.decode_segments([segment], language, FULL_WINDOW_S, identifies_language=True)
    # A decoder loop has high confidence, whatever the audio.
    confidence = _to_confidence(
        average_log_probability([first] if second.has_repetition else [first, second])
    )
    if may_be_foreign and _is_foreign(segment, second, confidence or 0, language, decoder):
        return _create_recognition(confidence, second, language, "foreign")
    is_certain = all(
        item.language_probabilities.get(language, 1) >= _CERTAIN_PROBABILITY for item in (first, second)
    )
    threshold = _GARBLED_CONFIDENCE_IF_CERTAIN if is_certain else _GARBLED_CONFIDENCE
    if may_be_garbled and confidence is not None and confidence < threshold:
        return _create_recognition(confidence, second, language, "garbled")
    return None


def _is_foreign(
    segment: Clip, hypothesis: Hypothesis, confidence: float, language: str, decoder: WhisperDecoder
) -> bool:
    """An accent or noise also misleads language identification, but then decodes badly in that language."""
    probabilities = hypothesis.language_probabilities
    identified = max(probabilities, key=probabilities.__getitem__)
    if probabilities[language] >= _FOREIGN_EXPECTED_PROBABILITY or identified == language:
        return False
    if language not in _WELL_RECOGNIZED_LANGUAGES and identified != "en":
        return False
    may_be_translation = confidence < _TRANSLATION_CONFIDENCE
    if may_be_translation and probabilities[identified] >= _CERTAIN_PROBABILITY:
        return True
    [native] = decoder.decode_segments([segment], identified, _PART_WINDOW_S)
    native_confidence = 0 if native.has_repetition else _to_confidence(native.log_probability) or 0
    return native_confidence >= (_MIN_FOREIGN_CONFIDENCE if may_be_translation else confidence)


def _contains_language(segment: Clip, language: str, decoder: WhisperDecoder) -> bool:
    """Whether any phrase of `segment` is in `language`."""
    return any(
        decoder.identify_language(decoder.encode_segment(phrase, _PART_WINDOW_S))[language] > 0.5
        for part in split_at_longest_pauses(segment)
        for phrase in split_at_longest_pauses(part)
        if _measure_speech_ms(phrase) >= _MIN_PART_MS
    )


def _measure_speech_ms(segment: Clip) -> int:
    return int(mask_audible_frames(segment).sum()) * FRAME_MS


def _to_confidence(log_probability: float | None) -> float | None:
    return None if log_probability is None else round(math.exp(log_probability), 3)


def _create_recognition(
    confidence: float | None, hypothesis: Hypothesis, language: str, unreliable: UnreliableCause | None = None
) -> Recognition:
    recognition = Recognition(confidence=confidence, unreliable=unreliable)
    if probabilities := hypothesis.language_probabilities:
        recognition.language = max(probabilities, key=probabilities.__getitem__)
        recognition.language_probability = round(probabilities[recognition.language], 3)
        recognition.expected_language_probability = round(probabilities[language], 3)
    return recognition
