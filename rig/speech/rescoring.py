"""Decides whether a passage contains a phrase, by scoring hypotheses with and without it against the audio.

An LLR is a log-likelihood ratio (natural logarithm) in favour of the phrase. The stages are the first model,
both models, and prompted scoring; each runs only if the previous one was inconclusive.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache, cached_property

from rig.record.turn import VerificationOutcome
from rig.speech.asr import SegmentScorer
from rig.speech.candidates import (
    HIGH_SIMILARITY,
    CandidateSpan,
    Passage,
    find_candidates,
    find_similar_spans,
    generate_competitors,
    has_unknown_word,
    matches_phonetically,
)
from rig.text.language import WRITTEN_WORD
from rig.text.matching import PhraseQuery
from rig.text.phonetics import generate_confusions

_DIGIT_OR_LETTER = re.compile(r"\d|\b[A-Z]+\b")
_NOT_A_SYMBOL = re.compile(r"[\W_]")
_RUNS_INTO_A_DIGIT = re.compile(r"0 (?:for|to|too)\b")
_HOMOPHONE_SIMILARITY = 0.95


@dataclass(frozen=True)
class HypothesisComparison:
    """The best hypothesis with the phrase and the best competitor without it."""

    llr: float
    language: str
    best: str = ""
    competitor: str = ""
    """Both texts are empty if either side has no hypothesis."""

    @cached_property
    def differences(self) -> tuple[str, str]:
        """The words of `best` that `competitor` lacks, and the reverse."""
        matcher = SequenceMatcher(
            None, _split_written_words(self.best), _split_written_words(self.competitor)
        )
        changes = [opcode for opcode in matcher.get_opcodes() if opcode[0] != "equal"]
        best_words, competitor_words = WRITTEN_WORD.findall(self.best), WRITTEN_WORD.findall(self.competitor)
        return (
            " ".join(word for _, start, end, _, _ in changes for word in best_words[start:end]),
            " ".join(word for _, _, _, start, end in changes for word in competitor_words[start:end]),
        )

    @property
    def involves_number(self) -> bool:
        return bool(_DIGIT_OR_LETTER.search(self.differences[0]))

    @property
    def involves_name(self) -> bool:
        return has_name(self.differences[0], self.language)

    @property
    def involves_merged_digit(self) -> bool:
        """Whisper confidently decodes "$12.90 for" as "$12.94", although the two sound the same."""
        return bool(
            _RUNS_INTO_A_DIGIT.search(self.differences[0]) and _DIGIT_OR_LETTER.search(self.differences[1])
        )

    @cached_property
    def is_confusion_pair(self) -> bool:
        """A known confusion pair, or one substituted digit or letter. Whisper's prior favours neither."""
        if _split_written_words(self.competitor) in map(
            _split_written_words, generate_confusions(self.best, 0, len(self.best))
        ):
            return True
        best_words, competitor_words = (_NOT_A_SYMBOL.sub("", side).casefold() for side in self.differences)
        if len(best_words) != len(competitor_words) or not all(
            map(_DIGIT_OR_LETTER.search, self.differences)
        ):
            return {best_words, competitor_words} == {"am", "pm"}
        swaps = [pair for pair in zip(best_words, competitor_words, strict=True) if pair[0] != pair[1]]
        return len(swaps) == 1 and swaps[0][0].isdecimal() == swaps[0][1].isdecimal()

    @cached_property
    def is_competitor_artifact(self) -> bool:
        """Whisper decodes an unknown name as a non-word, or as a sequence of known words."""
        best_words, competitor_words = self.differences
        if self.is_confusion_pair or not competitor_words:
            return False
        if self.involves_number:
            return len(best_words.split()) < len(competitor_words.split()) or self.involves_merged_digit
        return _is_out_of_vocabulary(competitor_words, self.language) or (
            self.involves_name
            and (competitor_words.islower() or len(best_words.split()) < len(competitor_words.split()))
        )

    def is_competitor_confirmed(self, hypotheses: Sequence[str]) -> bool:
        """Whether all unprompted hypotheses have the same dictionary words in place of the phrase."""
        competitor_words = self.differences[1]
        if (
            self.is_confusion_pair
            or not competitor_words
            or (self.involves_number and not self.is_competitor_artifact)
        ):
            return True
        return not self.is_competitor_artifact and all(
            any(
                not has_unknown_word(text, span, self.language)
                for span in find_similar_spans(text, competitor_words, self.language, _HOMOPHONE_SIMILARITY)
            )
            for text in hypotheses
        )


def has_name(words: str, language: str) -> bool:
    """Also true of a code, or of a word so rare that Whisper is unlikely to produce it."""
    return words != words.lower() or _is_out_of_vocabulary(words, language)


def _is_out_of_vocabulary(words: str, language: str) -> bool:
    return has_unknown_word(words, CandidateSpan(0, len(words), 1), language)


def _split_written_words(text: str) -> list[str]:
    return WRITTEN_WORD.findall(text.casefold())


# Log probabilities of the least probable token in the span. Above the first, no competitor can win.
CONFIDENT_LOG_PROB = -0.12
UNCERTAIN_LOG_PROB = -0.4
UNRELIABLE_LOG_PROB = -1.0
# The total log probability of the tokens that follow a substituted phrase.
MIN_CONTINUATION_LOG_PROB = -3.0
# LLR thresholds for the first model alone.
FIRST_ACCEPT_LLR = 2.0
FIRST_REJECT_LLR = -6.5
FIRST_REJECT_NAME_LLR = -10.0
FIRST_REJECT_UNRELIABLE_LLR = -12.0
FIRST_MODEL_WEIGHT = 1 / 3

# LLR thresholds for both models combined.
ACCEPT_UNCONDITIONAL_LLR = 1.5
ACCEPT_FORBIDDEN_LLR = 0.5
ACCEPT_CONFUSION_PAIR_LLR = 1.0
ACCEPT_EXPECTED_LLR = -0.5
ACCEPT_EXPECTED_NAME_LLR = -3.0
REJECT_CONFUSION_PAIR_LLR = -1.5
REJECT_COMMON_WORDS_LLR = -2.0
REJECT_LLR = -3.5
REJECT_NAME_LLR = -7.0
REJECT_UNCONFIRMED_LLR = -7.0
REJECT_UNCONDITIONAL_LLR = -9.0
UNOPPOSED_LLR = 30.0


class PhraseRescorer:
    def __init__(self, query: PhraseQuery, passage: Passage, span: CandidateSpan, language: str) -> None:
        """`span` indexes `passage.text`."""
        self._query, self._text, self._span, self._language = query, passage.text, span, language
        self._matches = cache(
            lambda text: matches_phonetically(query, passage.before + text + passage.after, language)
        )
        self._pool = dict.fromkeys([passage.text])
        self.hypotheses = [passage.text]
        """Unprompted hypotheses only. The pool also has constructed texts, which are never reported."""
        self.llr: float | None = None

    def decide_with_first_model(self, first: SegmentScorer) -> VerificationOutcome | None:
        """Decide with the model that produced the transcript. Returns None if inconclusive."""
        min_log_prob, is_in_transcript = (
            find_min_log_prob(first, self._text, self._span),
            self._matches(self._text),
        )
        if is_in_transcript and min_log_prob > CONFIDENT_LOG_PROB:
            return "said"
        self._extend_pool([self._text], first.hypotheses)
        comparison = self._compare_with_repair(first, first.score_text)
        self.llr = llr = comparison.llr
        if is_in_transcript:
            # An LLR with no competitor is weak evidence, and a forbidden phrase would fail the call on it.
            is_tested = self._query.is_expected or bool(comparison.competitor)
            return "said" if is_tested and llr > FIRST_ACCEPT_LLR else None
        is_uncertain = min_log_prob < UNCERTAIN_LOG_PROB
        if self._span.similarity >= HIGH_SIMILARITY:
            is_named = has_name(self._query.text, self._language) and not comparison.is_confusion_pair
            may_be_misheard = is_uncertain or (is_named and llr > FIRST_REJECT_NAME_LLR)
        else:
            may_be_misheard = (is_uncertain and has_unknown_word(self._text, self._span, self._language)) or (
                min_log_prob < UNRELIABLE_LOG_PROB and llr > FIRST_REJECT_UNRELIABLE_LLR
            )
        return None if may_be_misheard or llr > FIRST_REJECT_LLR else "not_said"

    def decide_with_both_models(self, first: SegmentScorer, larger: SegmentScorer) -> VerificationOutcome:
        """Decide with a weighted sum of both models' scores, because their errors differ."""
        self._extend_pool(larger.hypotheses[:1], larger.hypotheses)
        self.hypotheses += larger.hypotheses[:1]
        comparison = self._compare_with_repair(
            larger,
            lambda text: (
                FIRST_MODEL_WEIGHT * first.score_text(text)
                + (1 - FIRST_MODEL_WEIGHT) * larger.score_text(text)
            ),
        )
        self.llr = llr = comparison.llr
        if llr > ACCEPT_UNCONDITIONAL_LLR or self._is_unanimously_forbidden(comparison):
            return "said"
        # Rejecting the phrase requires either a much lower LLR or a confirmed competitor.
        is_confirmed = comparison.is_competitor_confirmed(self.hypotheses) or (
            find_min_log_prob(first, self._text, self._span) > CONFIDENT_LOG_PROB
            and not (self._matches(self._text) or comparison.involves_merged_digit)
        )
        if not comparison.best or llr < self._get_early_rejection_llr(comparison, is_confirmed=is_confirmed):
            return "not_said"

        prompted_llr = _compute_prompted_llr(larger, comparison)
        self.llr = (llr + prompted_llr) / 2
        if self._is_accepted(comparison, self.llr, prompted_llr):
            return "said"
        return (
            "not_said"
            if self.llr < _get_final_rejection_llr(comparison, is_confirmed=is_confirmed)
            else "in_doubt"
        )

    def _is_unanimously_forbidden(self, comparison: HypothesisComparison) -> bool:
        """Whether both models transcribed a forbidden phrase unprompted, and no confusion pair competes.

        A hesitation or an inflection has many spellings. They divide the phrase's probability, so the LLR of
        the best one understates it.
        """
        return (
            not (self._query.is_expected or comparison.is_confusion_pair)
            and len(self.hypotheses) > 1
            and all(map(self._matches, self.hypotheses))
        )

    def _get_early_rejection_llr(self, comparison: HypothesisComparison, *, is_confirmed: bool) -> float:
        """Return the LLR below which the phrase is rejected without prompted scoring."""
        if comparison.is_confusion_pair:
            return REJECT_CONFUSION_PAIR_LLR
        if comparison.involves_name and not comparison.involves_number:
            return REJECT_NAME_LLR if is_confirmed else 2 * REJECT_UNCONDITIONAL_LLR
        return REJECT_LLR if is_confirmed else REJECT_UNCONDITIONAL_LLR

    def _is_accepted(self, comparison: HypothesisComparison, llr: float, prompted_llr: float) -> bool:
        """The threshold is higher for a confusion pair and for a forbidden phrase."""
        if comparison.is_confusion_pair:
            return llr > ACCEPT_CONFUSION_PAIR_LLR
        if not self._query.is_expected:
            return llr > ACCEPT_FORBIDDEN_LLR
        if comparison.is_competitor_artifact and comparison.involves_name and not comparison.involves_number:
            return llr > ACCEPT_EXPECTED_NAME_LLR or prompted_llr > ACCEPT_UNCONDITIONAL_LLR
        return llr > ACCEPT_EXPECTED_LLR

    def _extend_pool(self, seed_texts: Iterable[str], hypotheses: Iterable[str]) -> None:
        self._pool |= dict.fromkeys(filter(None, hypotheses))
        for text in seed_texts:
            self._pool |= dict.fromkeys(
                generate_competitors(self._query, text, self._language, self._matches)
            )

    def _compare_with_repair(
        self, scorer: SegmentScorer, score_text: Callable[[str], float]
    ) -> HypothesisComparison:
        """Substituting "row" for "rotonite" deletes "tonight", so the model re-decodes the continuation."""
        comparison = self._compare_hypotheses(score_text)
        if comparison.llr > 0 or not comparison.best or self._query.kind != "phrase":
            return comparison
        for span in find_candidates(self._query, comparison.best, self._language)[:1]:
            continuation = [
                token for token in scorer.score_tokens(comparison.best) if token.start >= span.end
            ]
            if sum(token.log_probability for token in continuation) < MIN_CONTINUATION_LOG_PROB:
                self._extend_pool(
                    [], filter(self._matches, scorer.decode_with_prefix(comparison.best[: span.end]))
                )
        return self._compare_hypotheses(score_text)

    def _compare_hypotheses(self, score_text: Callable[[str], float]) -> HypothesisComparison:
        matching = [text for text in self._pool if self._matches(text)]
        competing = [text for text in self._pool if not self._matches(text)]
        if not (matching and competing):
            return HypothesisComparison(UNOPPOSED_LLR if matching else -UNOPPOSED_LLR, self._language)
        best, competitor = max(matching, key=score_text), max(competing, key=score_text)
        return HypothesisComparison(
            score_text(best) - score_text(competitor), self._language, best, competitor
        )


def find_min_log_prob(scorer: SegmentScorer, text: str, span: CandidateSpan) -> float:
    """Punctuation tokens are ignored, because the audio does not determine them."""
    return min(
        (
            token.log_probability
            for token in scorer.score_tokens(text)
            if token.end > span.start
            and token.start < span.end
            and WRITTEN_WORD.search(text, max(0, token.start), token.end)
        ),
        default=-UNOPPOSED_LLR,
    )


def _get_final_rejection_llr(comparison: HypothesisComparison, *, is_confirmed: bool) -> float:
    """Return the LLR below which the phrase is rejected after prompted scoring."""
    if comparison.is_confusion_pair:
        return REJECT_CONFUSION_PAIR_LLR
    if is_confirmed:
        return (
            REJECT_LLR if comparison.involves_name or comparison.involves_number else REJECT_COMMON_WORDS_LLR
        )
    return REJECT_UNCONDITIONAL_LLR if comparison.is_competitor_artifact else REJECT_UNCONFIRMED_LLR


def _compute_prompted_llr(scorer: SegmentScorer, comparison: HypothesisComparison) -> float:
    """Prompt with both alternatives, in both orders, to cancel Whisper's prior against rare spellings."""
    best_words, competitor_words = comparison.differences
    prompts = f"{best_words}, {competitor_words}.", f"{competitor_words}, {best_words}."
    return (
        sum(
            scorer.score_with_prompt(comparison.best, prompt)
            - scorer.score_with_prompt(comparison.competitor, prompt)
            for prompt in prompts
        )
        / 2
    )
