"""Candidate pair selection, feature extraction and logistic regression for the lint classifiers.

scripts/fit_lint.py fits weights.json on scripts/lint_training. Run it again after changing a feature.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from rig.lint.parser import FUNCTION_WORDS, VERBS, Sentence, have_different_numbers, have_opposite_order
from rig.llm.local_models import Vectors, classify_entailment, embed_sentences

WEIGHTS_PATH = Path(__file__).with_name("weights.json")

ClassifierName = Literal["vague", "key", "conflict", "repeat"]


def compute_log_odds(classifier: ClassifierName, features: Vectors) -> float:
    """Assume balanced classes. Defects are rare in real prompts, so callers use a threshold above zero."""
    weights = _load_weights()[classifier]
    return float(features @ weights[:-1] + weights[-1])


@cache
def _load_weights() -> dict[str, Vectors]:
    return {
        name: np.array(values, np.float32) for name, values in json.loads(WEIGHTS_PATH.read_bytes()).items()
    }


_MAX_WORDS = 32
_MAX_SENTENCES_PER_STEM = 50
"""Earlier sentences compared per stem. The limit keeps the search linear in the prompt's length."""
_NEIGHBOUR_COUNT = 3
_MIN_TOPIC_SIMILARITY = 0.15
_MAX_MARGIN = 0.15
_BASELINE_SIMILARITY = 0.4
"""The similarity that a rule's nearest neighbour can reach with no shared topic."""
_SHORT_WORDS = 14
_MAX_ADJACENT_GAP = 8
"""The gap between adjacent sentences, in characters: a newline, an indent and a bullet."""
_MIN_WORD_BUDGET = 650
_WORD_BUDGET_FRACTION = 0.22
"""The NLI model takes about 3 ms per word, so its input is limited to this fraction of the prompt's words."""
_BACK_REFERENCE = re.compile(
    r"^(?:this|that|these|those|then|otherwise|instead|requires|they)\b|\b(?:this|these) (?!is|call)"
    r"|^if (?:so|not|\w+ (?:do|does|is|are|can|ca|will|wo)(?:n't| not)?),"
)
_PRONOUN_FOR_OBJECT = re.compile(
    r"(?:do not |don't |never )?\w+ (?:the caller to \w+ |for )?(?:it\b|one\.|them to \w+\.)|it is \w+ from"
)
_DESCRIPTION = re.compile(r"the (?:caller|user|customer) |you are ")


class SentencePair(NamedTuple):
    earlier: Sentence
    later: Sentence
    similarity: float
    margin: float = 1
    """The pair's similarity minus its sentences' mean similarity to their nearest other sentence."""

    @property
    def penalty(self) -> float:
        """A log-odds penalty. The classifiers, fitted on short rules, err on long rules and dense topics.

        Adjacent rules are penalized too, because their author has probably compared them.
        """
        extra_words = max(0, len(self.earlier.words) - _SHORT_WORDS, len(self.later.words) - _SHORT_WORDS)
        gap = max(self.later.start - self.earlier.end, self.earlier.start - self.later.end)
        are_adjacent = gap <= _MAX_ADJACENT_GAP
        topic_density = max(0, self.similarity - self.margin - _BASELINE_SIMILARITY)
        return 0.2 * extra_words + 12 * topic_density - 8 * min(_MAX_MARGIN, self.margin) + 1.5 * are_adjacent


def find_lexical_pairs(sentences: Sequence[Sentence]) -> Iterator[SentencePair]:
    """Yield pairs with common stems. Similarity is the Jaccard index of their stems."""
    sentences_by_stem: defaultdict[str, list[Sentence]] = defaultdict(list)
    for later in filter(_is_standalone, sentences):
        shared = Counter(
            sentence
            for stem in sorted(later.stems)
            for sentence in sentences_by_stem[stem][-_MAX_SENTENCES_PER_STEM:]
        )
        for earlier, count in shared.most_common(5):
            if _are_comparable(earlier, later):
                yield SentencePair(earlier, later, count / len(earlier.stems | later.stems))
        for stem in later.stems:
            sentences_by_stem[stem].append(later)


def compute_topic_vectors(sentences: Sequence[Sentence]) -> Vectors:
    """Concatenate sentence and keyword embeddings: alone, they match on phrasing and by chance."""
    embeddings = (
        embed_sentences([sentence.text for sentence in sentences]),
        embed_sentences([sentence.keywords for sentence in sentences]),
    )
    return np.hstack(embeddings) / np.float32(np.sqrt(2))


def find_semantic_pairs(sentences: Sequence[Sentence], vectors: Vectors) -> list[SentencePair]:
    """Pair each rule with its nearest neighbours. Return the lowest-penalty pairs within the word budget."""
    rule_indexes = [n for n, sentence in enumerate(sentences) if _is_standalone(sentence)]
    similarities: dict[tuple[int, int], float] = {}
    rule_vectors = vectors[rule_indexes]
    for n in rule_indexes:
        similarity = rule_vectors @ vectors[n]
        for position in np.argsort(-similarity)[: _NEIGHBOUR_COUNT + 1]:
            if (m := rule_indexes[position]) != n and similarity[position] >= _MIN_TOPIC_SIMILARITY:
                similarities[min(m, n), max(m, n)] = float(similarity[position])
    pairs = []
    for (m, n), score in similarities.items():
        if _are_comparable(sentences[m], sentences[n]):
            nearest_other = np.delete(vectors @ vectors[[m, n]].T, [m, n], axis=0).max(axis=0, initial=0)
            pairs.append(SentencePair(sentences[m], sentences[n], score, score - float(nearest_other.mean())))
    pairs.sort(key=lambda pair: pair.penalty)
    word_budget = max(
        _MIN_WORD_BUDGET, _WORD_BUDGET_FRACTION * sum(len(sentence.words) for sentence in sentences)
    )
    cumulative_words = accumulate(len(pair.earlier.words) + len(pair.later.words) for pair in pairs)
    return [pair for pair, words in zip(pairs, cumulative_words, strict=True) if words <= word_budget]


def _is_standalone(sentence: Sentence) -> bool:
    """Exclude lead-ins, titles, table rows, bare list items and sentences that refer to earlier ones."""
    words, normalized = sentence.words, sentence.normalized
    if (
        not (2 <= len(words) <= _MAX_WORDS and sentence.stems)
        or normalized.endswith(":")
        or normalized[0] == "|"
    ):
        return False
    opens_a_step = (
        sentence.paragraph.is_step and sentence.opens_paragraph and sentence.end < sentence.paragraph.end
    )
    if (
        (opens_a_step and len(words) <= 4)
        or _BACK_REFERENCE.search(normalized)
        or _PRONOUN_FOR_OBJECT.match(normalized)
    ):
        return False
    min_words = 5 if sentence.paragraph.lead_in else 3
    return sentence.is_directive or (
        normalized.endswith(".") and len(words) >= min_words and not _DESCRIPTION.match(normalized)
    )


def _are_comparable(first: Sentence, second: Sentence) -> bool:
    """Rules for different cases may differ or match without a defect. A short rule may apply to all cases."""
    if _have_different_subjects(first.words, second.words):
        return False
    first_scope, second_scope = first.scope, second.scope
    if not (first_scope and second_scope):
        return True
    if first_scope == second_scope:
        return first.paragraph is not second.paragraph
    is_parallel = len(first.stems & second.stems) * 2 >= len(first.stems | second.stems)
    return not (
        is_parallel or any(sentence.label or len(sentence.words) > 12 for sentence in (first, second))
    )


def _have_different_subjects(first_words: list[str], second_words: list[str]) -> bool:
    """Match subjects such as "gold cards" and "silver cards", or "date of birth" and "date of issue"."""
    if first_words[1] != second_words[1]:
        return False
    if first_words[1] == "of":
        return first_words[2:3] != second_words[2:3]
    are_nouns = all(
        word not in FUNCTION_WORDS and word not in VERBS for word in (*first_words[:2], second_words[0])
    )
    return are_nouns and first_words[0] != second_words[0]


_SYNTAX_SCALE = 0.2
"""Scales the syntactic features down to the magnitude of the embedding's components."""
_HIDDEN_STATE_SCALE = 0.125
"""Scales the NLI model's hidden state, so that its many dimensions do not dominate the other features."""
_ABSOLUTE_WORD = re.compile(r"\b(?:never|must|always|ever|immediately|at once|right away|straight away)\b")
_LIMITING = re.compile(r"\b(?:only|before|after|until|unless|without)\b")


def extract_sentence_features(sentence: Sentence) -> Vectors:
    syntax_features = (
        sentence.is_directive,
        sentence.is_prohibition,
        bool(sentence.condition),
        bool(re.search(r"\d|◦", sentence.masked_text)),
        bool(_ABSOLUTE_WORD.search(sentence.normalized)),
        bool(_LIMITING.search(sentence.normalized)),
    )
    max_pooled = embed_sentences(sentence.words or [sentence.text]).max(
        axis=0
    )  # a single word can decide the class
    parts = (
        embed_sentences([sentence.text])[0],
        1.5 * (max_pooled - max_pooled.mean()),
        _SYNTAX_SCALE * np.array(syntax_features),
    )
    return np.hstack(parts, dtype=np.float32)


def extract_pair_features(pairs: Sequence[SentencePair]) -> list[Vectors]:
    """Include the NLI hidden state: its logits, trained on statements, are unreliable on imperatives."""
    nli_results = classify_entailment([(pair.earlier.text, pair.later.text) for pair in pairs])
    return [
        np.hstack(
            [
                result.contradicts / 3,
                result.follows / 3,
                _extract_syntax_features(pair),
                _HIDDEN_STATE_SCALE * result.state,
            ],
            dtype=np.float32,
        )
        for pair, result in zip(pairs, nli_results, strict=True)
    ]


def _extract_syntax_features(pair: SentencePair) -> list[float]:
    first, second, similarity, _ = pair
    return [
        5 * (similarity - 0.5),
        2 * len(first.stems & second.stems) / max(1, len(first.stems | second.stems)),
        first.is_prohibition != second.is_prohibition,
        first.is_prohibition and second.is_prohibition,
        have_different_numbers(first.normalized, second.normalized),
        2 * have_opposite_order(first.normalized, second.normalized),
        first.is_directive != second.is_directive,
        bool(first.condition) != bool(second.condition),
        bool(first.condition and second.condition),
        first.words[:1] == second.words[:1],
    ]
