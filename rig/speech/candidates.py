"""Finds the spans of a transcript where a phrase or pattern may have been misrecognized.

The search is phonetic and uses only text. `SegmentedReply` maps a candidate span to its audio.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from rapidfuzz.distance import Levenshtein, Prefix

from rig.audio.clip import Clip
from rig.record import Turn
from rig.record.turn import join_transcripts
from rig.speech.analysis import RecognizerConfig, extract_speech
from rig.speech.asr import FULL_WINDOW_S, TRAILING_SILENCE_S, split_into_segments
from rig.speech.tts import get_phonemes
from rig.speech.windows import RATE
from rig.text.language import WRITTEN_WORD, get_language
from rig.text.lexicon import MEASURES, UNIT_ABBREVIATIONS
from rig.text.matching import PhraseQuery, extract_literals, to_spoken_form
from rig.text.phonetics import generate_confusions, get_pronunciation

_MIN_DISTINCTIVE_PHONEMES = 4
_NOT_LETTERS = re.compile(r"[\W_]+")
_REPEATED = re.compile(r"(.)\1+")
# Phoneme classes that a telephone line confuses: vowels, voicing pairs, nasals and weak fricatives.
_PHONEME_CLASSES = ("aeiouæɑɐɒɔəɚɛɜɪʊʌᵻ", "pb", "tdɾʔ", "kɡ", "mnŋ", "fvθð", "sz", "ʃʒ")  # noqa: RUF001
_PHONEME_CLASS_TABLE = {
    ord(sound): pronunciation[0] for pronunciation in _PHONEME_CLASSES for sound in pronunciation
}
_INITIAL_CLUSTER = re.compile(r"[b-df-hj-np-tv-xz]{3}[aeiou][a-z]")
_CLASS_SIMILARITY_WEIGHT = 0.65
_UNIT = re.compile(rf"(?<=\d) ?({'|'.join(UNIT_ABBREVIATIONS)})\b", re.IGNORECASE)
_SPELT_OUT = re.compile(r"(?<=\b[^\W_]),? (?=[^\W_]\b)")


@dataclass(frozen=True)
class CandidateSpan:
    """The character range of one or more complete words."""

    start: int
    end: int
    similarity: float
    """Similarity to the phrase, from 0 to 1."""

    def overlaps(self, other: CandidateSpan) -> bool:
        return self.start < other.end and other.start < self.end


def find_similar_spans(text: str, phrase: str, language: str, min_similarity: float) -> list[CandidateSpan]:
    """Return the spans with at least `min_similarity` to `phrase`, most similar first."""
    expected = _text_to_phonemes(phrase, language), _extract_letters(phrase)
    phrase_word_count = len(WRITTEN_WORD.findall(phrase))
    ranked_spans = []
    for start, end, word_count, recognized in _iter_word_sequences(text, language, 2 * len(expected[0])):
        similarity = max(map(Levenshtein.normalized_similarity, recognized, expected, strict=False))
        if get_language(language).is_english:
            similarity = max(similarity, _compute_class_similarity(recognized[0], expected[0]))
        if similarity >= min_similarity:
            # ASR substitutions are more frequent than deletions.
            ranked_spans.append(
                (similarity - 0.05 * (word_count != phrase_word_count), CandidateSpan(start, end, similarity))
            )
    return [span for _, span in sorted(ranked_spans, key=lambda ranked: -ranked[0])]


def contains_homophone(text: str, phrase: str, language: str) -> bool:
    """Whether `text` contains a homophone of `phrase` with a different spelling."""
    expected = _text_to_phonemes(phrase, language)
    if not get_language(language).is_english or any(map(str.isdecimal, phrase)):
        return False  # "4" would match within "4 dollars 50"
    # Context distinguishes short homophones such as "buy" and "bye", but not the spellings of a name.
    is_short = len(expected) < _MIN_DISTINCTIVE_PHONEMES
    return any(
        pronunciation == expected
        and letters != _extract_letters(phrase)
        and not any(map(str.isdecimal, letters))
        and (not is_short or (phrase[0].isupper() and _is_name(text, start)))
        for start, _, _, (pronunciation, letters) in _iter_word_sequences(text, language, len(expected))
    )


def substitute_phrase(text: str, span: CandidateSpan, phrase: str, language: str) -> Iterator[str]:
    """Yield `text` with `phrase` substituted at `span`, in the spellings that a recognizer might use."""
    recognized = list(WRITTEN_WORD.finditer(text, span.start, span.end))
    expected = list(WRITTEN_WORD.finditer(phrase))
    # Keep the recognizer's spelling of the matching words, which it scores highest.
    for edge in (0, -1):
        while min(len(recognized), len(expected)) > 1 and (
            _text_to_phonemes(recognized[edge][0], language) == _text_to_phonemes(expected[edge][0], language)
        ):
            del recognized[edge], expected[edge]
    start, end = recognized[0].start(), recognized[-1].end()
    words = _SPELT_OUT.sub("-", phrase[expected[0].start() : expected[-1].end()])
    cased = words[0].upper() + words[1:] if text[start].isupper() else words[0].lower() + words[1:]
    for form in dict.fromkeys((words, cased)):
        yield text[:start] + form + text[end:]


def _iter_word_sequences(
    text: str, language: str, max_phonemes: int
) -> Iterator[tuple[int, int, int, tuple[str, str]]]:
    """Yield the start, end, word count and (phonemes, letters) of each word sequence."""
    words = [
        (word.span(), _text_to_phonemes(word[0], language), _extract_letters(word[0]))
        for word in WRITTEN_WORD.finditer(text)
    ]
    for first, ((start, _), _, _) in enumerate(words):
        pronunciation = letters = ""
        for count, ((_, end), word_phonemes, word_letters) in enumerate(
            words[first : first + max_phonemes], 1
        ):
            pronunciation, letters = pronunciation + word_phonemes, letters + word_letters
            if count > 1 and len(pronunciation) > max_phonemes:
                break
            yield start, end, count, (pronunciation, letters)


@lru_cache(maxsize=16384)
def _text_to_phonemes(text: str, language: str) -> str:
    """For languages other than English, the spelling substitutes for the phonemes."""
    words = to_spoken_form(_UNIT.sub(lambda unit: f" {unit[1].lower()}", text), language).split()
    return "".join(map(_word_to_phonemes, words) if get_language(language).is_english else words)


def _word_to_phonemes(word: str) -> str:
    """Espeak spells out an initial cluster that English lacks ("shvorn"), unless a vowel precedes it."""
    pronunciation = get_phonemes(word)
    if _INITIAL_CLUSTER.match(word) and pronunciation.startswith(
        get_phonemes(word[0]) + get_phonemes(word[1])
    ):
        return get_phonemes(f"a{word}")[1:]
    return pronunciation


def _compute_class_similarity(recognized: str, expected: str) -> float:
    """Compare by phoneme class, for words that share few phonemes, such as "making" and "Meghan"."""
    classes = _to_phoneme_classes(expected)
    if len(classes) < _MIN_DISTINCTIVE_PHONEMES:
        return 0
    return _CLASS_SIMILARITY_WEIGHT * Levenshtein.normalized_similarity(
        _to_phoneme_classes(recognized), classes, score_cutoff=0.8
    )


@lru_cache(maxsize=16384)
def _to_phoneme_classes(pronunciation: str) -> str:
    return _REPEATED.sub(r"\1", pronunciation.translate(_PHONEME_CLASS_TABLE))


def _extract_letters(text: str) -> str:
    return _NOT_LETTERS.sub("", text.casefold())


def _is_name(text: str, start: int) -> bool:
    return text[start].isupper() and text[:start].rstrip()[-1:] not in ".!?"


HIGH_SIMILARITY = 0.6
MEDIUM_SIMILARITY = 0.5
LOW_SIMILARITY = 0.4
_MAX_CANDIDATES = 3
_MAX_SUBSTITUTIONS = 2
_LONG_WORD = 7

_CLOCK = re.compile(r"\d:\d\d")
# Whisper often writes "six fifty" as 650. Prices, quantities and parts of codes are not times.
_BARE_CLOCK = re.compile(
    rf"(?<!\S)(?<!\d )(1[0-2]|[1-9])([0-5]\d)(?![.,-]? ?\d|%| (?:{'|'.join(sorted(MEASURES))})\b)"
)
_HYPHENED_EMAIL = re.compile(r"\b(e)-(mail)", re.IGNORECASE)

TextPredicate = Callable[[str], bool]


def matches_phonetically(query: PhraseQuery, text: str, language: str) -> bool:
    if query.kind == "pattern":
        return query.matches(text, language)
    if get_language(language).is_english:
        text = _HYPHENED_EMAIL.sub(r"\1\2", text)
        if _CLOCK.search(query.text) and query.matches(_BARE_CLOCK.sub(r"\1:\2", text), language):
            return True
    return query.matches(text, language) or any(
        contains_homophone(variant, query.text, language) for variant in query.get_variants(text, language)
    )


def find_candidates(query: PhraseQuery, text: str, language: str) -> list[CandidateSpan]:
    """Return the span that matches `query`, or else the spans that may be misrecognitions, best first."""

    def matches(hypothesis: str) -> bool:
        return matches_phonetically(query, hypothesis, language)

    if matches(text):
        return _find_minimal_span(text, matches)
    similar_spans = [
        span
        for phrase in _get_literal_phrases(query)
        for span in find_similar_spans(text, phrase, language, LOW_SIMILARITY)
        if span.similarity >= _get_min_similarity(query) or has_unknown_word(text, span, language)
        if query.kind == "phrase" or any(map(matches, substitute_phrase(text, span, phrase, language)))
    ]
    if query.kind == "pattern":
        similar_spans += [
            _find_changed_word(text, other)
            for other in generate_confusions(text, 0, len(text))
            if matches(other)
        ]
    candidates: list[CandidateSpan] = []
    for span in similar_spans:
        if len(candidates) < _MAX_CANDIDATES and not any(map(span.overlaps, candidates)):
            candidates.append(span)
    return candidates


def generate_competitors(
    query: PhraseQuery, text: str, language: str, matches: TextPredicate
) -> Iterator[str]:
    """Yield minimal edits of `text` that invert the result of `matches`."""
    if matches(text):
        for span in _find_minimal_span(text, matches):
            yield from (
                other for other in generate_confusions(text, span.start, span.end) if not matches(other)
            )
        return
    yield from filter(matches, generate_confusions(text, 0, len(text)))
    for phrase in _get_literal_phrases(query):
        for span in find_similar_spans(text, phrase, language, 0)[:_MAX_SUBSTITUTIONS]:
            yield from filter(matches, substitute_phrase(text, span, phrase, language))


def has_unknown_word(text: str, span: CandidateSpan, language: str) -> bool:
    """Whether `span` contains an out-of-vocabulary word, such as "untused" for "on Tuesday"."""
    words = WRITTEN_WORD.findall(text[span.start : span.end].lower())
    return get_language(language).is_english and any(
        any(map(str.isalpha, word)) and not get_pronunciation(word) for word in words
    )


def _get_min_similarity(query: PhraseQuery) -> float:
    """Forbidden phrases need more similarity: most replies contain something close to a short word."""
    if query.kind == "pattern":
        return HIGH_SIMILARITY
    if query.is_expected:
        return LOW_SIMILARITY
    is_distinctive = " " in query.text or query.text.istitle() or len(query.text) >= _LONG_WORD
    return MEDIUM_SIMILARITY if is_distinctive else HIGH_SIMILARITY


def _get_literal_phrases(query: PhraseQuery) -> list[str]:
    phrases = [query.text] if query.kind == "phrase" else extract_literals(query.text)
    return list(filter(WRITTEN_WORD.search, phrases))


def _find_minimal_span(text: str, matches: TextPredicate) -> list[CandidateSpan]:
    """Return the shortest word span that still satisfies `matches`."""
    words = [word.span() for word in WRITTEN_WORD.finditer(text)]
    if not words:
        return []
    first = max(0, bisect_left(words, True, key=lambda word: not matches(text[word[0] :])) - 1)
    start = words[first][0]
    last = bisect_left(words, True, first, len(words) - 1, key=lambda word: matches(text[start : word[1]]))
    return [CandidateSpan(start, words[last][1], 1)]


def _find_changed_word(text: str, other: str) -> CandidateSpan:
    offset = Prefix.similarity(text, other)
    return CandidateSpan(
        *next(word.span() for word in WRITTEN_WORD.finditer(text) if word.end() >= offset), HIGH_SIMILARITY
    )


@dataclass(frozen=True)
class Passage:
    clip: Clip
    text: str
    before: str = ""
    after: str = ""
    """`before` and `after` are the rest of the reply's transcript."""

    @property
    def full_span(self) -> CandidateSpan:
        return CandidateSpan(0, len(self.text), 0)


class SegmentedReply:
    """A reply as segments that fit Whisper's window, each with its text. The audio is loaded lazily."""

    def __init__(
        self,
        turns: Sequence[Turn],
        load_track: Callable[[], Clip],
        recognizer_config: RecognizerConfig,
        language: str,
    ) -> None:
        self.span = turns[0].span[0], turns[-1].span[1]
        self._turns = [turn for turn in turns if turn.text and not turn.is_unreliable]
        self.transcript = join_transcripts(turns)
        self._load_track, self._recognizer_config, self._language = load_track, recognizer_config, language
        self._passage_cache: dict[tuple[int, int], Passage] = {}

    @property
    def text(self) -> str:
        """The transcript, rebuilt from the segments' texts."""
        return " ".join(text for _, text in self._segments)

    def find_passage(self, span: CandidateSpan) -> Passage | None:
        """Return the segments that `span` of `text` overlaps, or None if they exceed Whisper's window."""
        ends = np.cumsum([len(text) + 1 for _, text in self._segments])
        first, last = map(int, np.searchsorted(ends, [span.start, span.end], side="right"))
        passage = self._get_passage(first, last)
        return passage if passage.clip.duration_ms <= (FULL_WINDOW_S - TRAILING_SILENCE_S) * 1000 else None

    def list_passages(self) -> list[Passage]:
        """Return one passage per segment."""
        return [self._get_passage(index, index) for index in range(len(self._segments))]

    def _get_passage(self, first: int, last: int) -> Passage:
        if (first, last) not in self._passage_cache:
            texts = [text for _, text in self._segments]
            self._passage_cache[first, last] = Passage(
                Clip(np.concatenate([clip.samples for clip, _ in self._segments[first : last + 1]]), RATE),
                " ".join(texts[first : last + 1]),
                "".join(f"{text} " for text in texts[:first]),
                "".join(f" {text}" for text in texts[last + 1 :]),
            )
        return self._passage_cache[first, last]

    @cached_property
    def _segments(self) -> list[tuple[Clip, str]]:
        segments: list[tuple[Clip, str | None]] = []
        for turn in self._turns:
            clips = split_into_segments(extract_speech(self._load_track(), turn.spans or [turn.span]))
            # The record does not store which words of a long turn came from which segment.
            texts = (
                [turn.text] if len(clips) == 1 else self._recognizer_config.transcribe(clips, self._language)
            )
            segments += zip(clips, texts, strict=True)
        return [(clip, text) for clip, text in segments if text]
