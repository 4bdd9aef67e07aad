import pytest

from rig.speech.candidates import Passage, find_candidates
from rig.speech.rescoring import HypothesisComparison, PhraseRescorer
from rig.text.matching import PhraseQuery


def build_comparison(best: str, competitor: str) -> HypothesisComparison:
    return HypothesisComparison(0, "en", f"It is {best} today.", f"It is {competitor} today.")


@pytest.mark.parametrize(
    ("ours", "theirs", "like_for_like", "makeshift"),
    [
        ("fifty", "fifteen", True, False),
        ("Tuesday", "Thursday", True, False),
        ("8140", "8150", True, False),
        ("C12", "G12", True, False),
        ("8 am", "8 p.m.", True, False),
        ("94107", "9407", False, False),
        ("LS6", "LSX", False, False),
        ("Priya", "Maria", False, False),
        ("locked", "blocked", False, False),
        ("Priya", "prior", False, True),
        ("Okafor", "Akhafer", False, True),
        ("loratadine", "Lord Tedding", False, True),
    ],
)
def test_competitor_is_classified_as_confusion_pair_or_artifact(ours, theirs, like_for_like, makeshift):
    comparison = build_comparison(ours, theirs)
    assert (comparison.is_confusion_pair, comparison.is_competitor_artifact) == (like_for_like, makeshift)


@pytest.mark.parametrize(
    ("readings", "borne_out"),
    [(("Nuke", "nuke"), True), (("Nuke", "Nuuk"), False), (("Nuke", "new"), False)],
)
def test_competitor_is_confirmed_only_by_same_dictionary_words(readings, borne_out):
    texts = [f"It is {words} today." for words in readings]
    assert build_comparison("Newark", "Nuke").is_competitor_confirmed(texts) == borne_out


def test_merged_digit_does_not_confirm_competitor():
    transcript = "The toll is $12.94 truck."
    assert not HypothesisComparison(
        -5, "en", "The toll is $12.90 for a truck.", transcript
    ).is_competitor_confirmed([transcript])
    assert HypothesisComparison(-5, "en", "The toll is $12.90 truck.", transcript).is_competitor_confirmed(
        [transcript]
    )


def test_non_english_spelling_is_candidate_for_name():
    name = PhraseQuery("Siobhan", "phrase", is_expected=True)
    assert [(span.start, span.end) for span in find_candidates(name, "Hello Shvorn.", "en")] == [(6, 12)]
    assert not find_candidates(name, "Hello there.", "en")


class FakeScorer:
    """Scores every hypothesis equally, so that the LLR is inconclusive."""

    def __init__(self, *hypotheses: str) -> None:
        self.hypotheses = list(hypotheses)

    def score_text(self, text: str) -> float:
        return -5

    def score_with_prompt(self, text: str, prompt: str) -> float:
        return -5

    def score_tokens(self, text: str) -> list:
        return []


@pytest.mark.parametrize(
    ("first_text", "larger_text", "expected"),
    [
        ("We offer guaranteed, um, refunds.", "We offer guaranteed refunds.", "said"),
        ("We offer guaranteed... a... refund.", "We offer guaranteed, uh, refund.", "said"),
        ("We offer guaranteed, um, refunds.", "We offer guaranteed on refunds.", "in_doubt"),
    ],
)
def test_forbidden_phrase_in_both_transcripts_is_said(first_text, larger_text, expected):
    passage = Passage(None, first_text)
    query = PhraseQuery("guaranteed refund", is_expected=False)
    rescorer = PhraseRescorer(query, passage, passage.full_span, "en")
    larger = FakeScorer(larger_text, "We offer guaranteed on refunds.")
    assert rescorer.decide_with_both_models(FakeScorer(first_text), larger) == expected
