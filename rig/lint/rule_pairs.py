"""Checks on pairs of rules: conflict and repetition."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rig.lint.classifiers import SentencePair, compute_log_odds, extract_pair_features
from rig.lint.diagnostics import Diagnostic
from rig.lint.parser import (
    FUNCTION_WORDS,
    NUMBER,
    Sentence,
    extract_main_clause,
    extract_stems,
    extract_weekdays,
    have_different_numbers,
)

_UNIVERSAL = re.compile(r"\b(?:always|never|every\w*|all|any\w*|no matter|whenever|under no)\b")
_LIMITING = re.compile(r"\b(?:only|limited|before|after\w*|first|instead)\b")
_SHORT_WORDS = 16
_FAR_CHARACTERS = 300
_MIN_CONFLICT_LOG_ODDS = 1.85


def find_lexical_conflicts(pairs: Iterable[SentencePair]) -> Iterator[Diagnostic]:
    for first, second, *_ in pairs:
        if not _can_conflict(first, second) or _LIMITING.search(f"{first.normalized} {second.normalized}"):
            continue
        first_stems, second_stems = (
            extract_stems(NUMBER.sub("", extract_main_clause(sentence.normalized)))
            for sentence in (first, second)
        )
        if len(first_stems & second_stems) < max(2, 0.7 * len(first_stems | second_stems)):
            continue
        if first.is_prohibition != second.is_prohibition:
            yield _create_conflict_diagnostic(
                first, second, "opposed", "One of these rules forbids what the other asks for."
            )
        elif (
            have_different_numbers(first.normalized, second.normalized)
            and first.paragraph.headings != second.paragraph.headings
        ):
            yield _create_conflict_diagnostic(
                first, second, "figures_differ", "These rules give different figures for one thing."
            )


def find_semantic_conflicts(pairs: Sequence[SentencePair]) -> Iterator[Diagnostic]:
    for pair, features in zip(pairs, extract_pair_features(pairs), strict=True):
        first, second = pair[:2]
        margin = compute_log_odds("conflict", features) - pair.penalty - _MIN_CONFLICT_LOG_ODDS
        if margin > 0 and not _have_disjoint_scopes(first, second):
            weight = min(0.8, 0.3 + 0.15 * margin)
            yield _create_conflict_diagnostic(
                first, second, "contradiction", "These two rules seem to exclude each other.", weight
            )


def _have_disjoint_scopes(first: Sentence, second: Sentence) -> bool:
    first_days, second_days = extract_weekdays(first.normalized), extract_weekdays(second.normalized)
    is_exception = first.paragraph is second.paragraph and (first.condition or second.condition)
    return (
        bool(first_days and second_days and not first_days & second_days)
        or bool(is_exception)
        or _describe_different_items(first, second)
    )


def _can_conflict(first: Sentence, second: Sentence) -> bool:
    """An exception conflicts only if the general rule is absolute or over `_FAR_CHARACTERS` away."""
    if _have_disjoint_scopes(first, second):
        return False
    if first.condition and second.condition:
        return first.condition == second.condition
    if not (first.condition or second.condition):
        return True
    general, special = (second, first) if first.condition else (first, second)
    is_far = second.start - first.end > _FAR_CHARACTERS
    return len(special.words) <= _SHORT_WORDS and (is_far or bool(_UNIVERSAL.search(general.normalized)))


def _describe_different_items(first: Sentence, second: Sentence) -> bool:
    """Whether the numbers describe different things, such as the prices of a small and a large pizza."""
    if (
        first.is_directive
        or second.is_directive
        or not have_different_numbers(first.normalized, second.normalized)
    ):
        return False
    first_words, second_words = (NUMBER.split(sentence.normalized)[0].split() for sentence in (first, second))
    is_same = [
        first_word == second_word for first_word, second_word in zip(first_words, second_words, strict=False)
    ]
    return (is_same.count(False) == 1 and any(is_same)) or _have_different_subjects(first_words, second_words)


def _have_different_subjects(first_words: list[str], second_words: list[str]) -> bool:
    """Whether each begins with a content word that the other lacks."""
    first_words, second_words = (
        [word for word in words if word not in FUNCTION_WORDS] for words in (first_words, second_words)
    )
    return (
        bool(first_words and second_words)
        and first_words[0] not in second_words
        and second_words[0] not in first_words
    )


def _create_conflict_diagnostic(
    first: Sentence, second: Sentence, kind: str, message: str, weight: float = 1
) -> Diagnostic:
    if bool(first.condition) != bool(second.condition):
        message = "One of these rules makes an exception that the other does not allow for."
        fix = "State the exception in the rule itself."
        return Diagnostic("conflict", "weakened", second, min(0.5, weight), message, fix, first)
    return Diagnostic("conflict", kind, second, weight, message, "Keep one, or say when each applies.", first)


_MIN_VERBATIM_SIMILARITY = 0.8
_MIN_REPETITION_LOG_ODDS = 1.5
_REPETITION_SUGGESTION = "Say it once. Two wordings drift apart, and the agent may read them as two rules."


def find_lexical_repetitions(pairs: Iterable[SentencePair]) -> Iterator[Diagnostic]:
    for first, second, similarity, _ in pairs:
        if (
            similarity >= _MIN_VERBATIM_SIMILARITY
            and first.is_prohibition == second.is_prohibition
            and _can_repeat(first, second)
        ):
            is_in_order = [word for word in first.keywords.split() if word in second.keywords] == [
                word for word in second.keywords.split() if word in first.keywords
            ]
            if is_in_order and (first.stems <= second.stems or second.stems <= first.stems):
                message = "This repeats an earlier rule almost word for word."
                yield Diagnostic(
                    "repetition", "repeated", second, 0.5, message, _REPETITION_SUGGESTION, first
                )


def find_semantic_repetitions(pairs: Sequence[SentencePair]) -> Iterator[Diagnostic]:
    """Require the classifier to accept the pair in both orders."""
    forwards = _filter_repetitions([pair for pair in pairs if _can_repeat(pair.earlier, pair.later)])
    backwards = _filter_repetitions(
        [SentencePair(later, earlier, *rest) for earlier, later, *rest in forwards]
    )
    for second, first, *_ in backwards:
        message = "This says again what an earlier rule says."
        yield Diagnostic("repetition", "paraphrased", second, 0.45, message, _REPETITION_SUGGESTION, first)


def _filter_repetitions(pairs: Sequence[SentencePair]) -> list[SentencePair]:
    scores = (compute_log_odds("repeat", features) for features in extract_pair_features(pairs))
    return [
        pair
        for pair, score in zip(pairs, scores, strict=True)
        if score > _MIN_REPETITION_LOG_ODDS + pair.penalty
    ]


def _can_repeat(first: Sentence, second: Sentence) -> bool:
    """Exclude pairs with different labels, or in which one sentence is much longer."""
    shorter, longer = sorted((len(first.words), len(second.words)))
    return longer <= 2 * shorter + 6 and first.label == second.label
