"""Detects ordinary words that the agent's voice spells letter by letter."""

from collections.abc import Iterator

from rapidfuzz import fuzz

from rig.judge.base import Detection
from rig.record import Call, Turn
from rig.suite.scenario import Scenario
from rig.text.spelling_runs import find_longest_letter_run, has_spelling_cue

_MIN_LETTER_COUNT = 16
"""Longer than an acronym, a booking code and most names."""
_MIN_VOWEL_FRACTION = 0.2
"""English words have about 38% vowels, and random letters 19%."""
_MS_PER_UNSPELLED_LETTER = 80
_MIN_MS_PER_SPELLED_LETTER = 130
"""A recognizer can also write normal speech in upper case."""
_MIN_READ_BACK_SIMILARITY = 70


def detect_spelled_words(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn in call.agent_turns:
        if turn.is_unreliable or not turn.text or not (turn.language or call.language).startswith("en"):
            continue
        letters = find_longest_letter_run(turn.text)
        if _is_spelled_phrase(turn, letters) and not _may_be_intentional(call, turn, letters):
            message = f"the agent spelled {len(letters)} letters in place of words, unasked"
            yield Detection(at_ms=turn.start_ms, step=turn.step, message=message, heard=turn.text)
            return


def _is_spelled_phrase(turn: Turn, letters: str) -> bool:
    unspelled_count = sum(map(str.isalnum, turn.text or "")) - len(letters)
    spelling_ms = turn.speech_ms - unspelled_count * _MS_PER_UNSPELLED_LETTER
    return (
        len(letters) >= _MIN_LETTER_COUNT
        and sum(letter in "AEIOU" for letter in letters) >= _MIN_VOWEL_FRACTION * len(letters)
        and spelling_ms >= _MIN_MS_PER_SPELLED_LETTER * len(letters)
    )


def _may_be_intentional(call: Call, reply: Turn, letters: str) -> bool:
    """Whether `reply` or the exchange before it has a spelling cue, or `letters` repeats earlier words."""
    earlier_texts = [turn.text or "" for turn in call.turns if (turn.start_ms or 0) < reply.span[0]]
    if any(map(has_spelling_cue, [*earlier_texts[-2:], reply.text or ""])):
        return True
    unspelled_text = " ".join(word for word in (reply.text or "").split() if not word.isupper())
    candidates = ("".join(filter(str.isalpha, text)).upper() for text in [*earlier_texts, unspelled_text])
    return any(
        2 * len(candidate) >= len(letters)
        and fuzz.partial_ratio(letters, candidate) >= _MIN_READ_BACK_SIMILARITY
        for candidate in candidates
    )
