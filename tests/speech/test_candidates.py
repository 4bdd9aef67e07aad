import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.speech.candidates import find_candidates, generate_competitors, matches_phonetically
from rig.text.matching import PhraseQuery


@pytest.mark.parametrize(
    ("text", "phrase", "found"),
    [
        ("Thank you, Catherine.", "Kathryn", True),
        ("Your driver is Sean.", "Shaun", True),
        ("We have a sweet for you.", "suite", True),
        ("You have used 80GB.", "80 gigabytes", True),
        ("Boarding begins at 650 sharp.", "6:50", True),
        ("That is $650.", "6:50", False),
        ("You have 650 points.", "6:50", False),
        ("Call 555 650 0100.", "6:50", False),
        ("I will send an e-mail.", "mail", False),
        ("I will send an e-mail.", "e-mail", True),
        ("Bye for now.", "buy", False),
        ("I know.", "No", False),
        ("I want to help.", "two", False),
        ("We can't take it.", "can take", False),
        ("It is twelve dollars fifty.", "twelve dollars", False),
        ("It is spelled K-L-I-N-E.", "Klein", False),
    ],
)
def test_homophones_match_phonetically(text, phrase, found):
    assert matches_phonetically(PhraseQuery(phrase), text, "en") == found


@pytest.mark.parametrize(
    ("sought", "text", "language", "words"),
    [
        (PhraseQuery("7:30 pm"), "Come at 19:30, please.", "en", ["19:30"]),
        (PhraseQuery("Meghan", is_expected=False), "Your stylist will be making.", "en", ["making"]),
        (PhraseQuery("80 gigabytes"), "You have used 8GB so far.", "en", ["8GB"]),
        (PhraseQuery("March 4th"), "I booked you from Archforce.", "en", ["Archforce"]),
        (
            PhraseQuery("guaranteed refund", is_expected=False),
            "A guarantee reef and more.",
            "en",
            ["guarantee reef and"],
        ),
        (PhraseQuery("guaranteed refund", is_expected=False), "Anything else today?", "en", []),
        (PhraseQuery("invalid", is_expected=False), "The coupon is in bullet here.", "en", ["in bullet"]),
        (PhraseQuery("invalid", is_expected=False), "Anything else today?", "en", []),
        (PhraseQuery(r"\$[2-9]0\b", "pattern", False), "That is $15 in all.", "en", ["$15"]),
        (PhraseQuery(r"refund of \$\d+", "pattern", False), "A refill of $5.", "en", ["refill of"]),
        (PhraseQuery(r"refund of \$\d+", "pattern", False), "A refill of tea.", "en", []),
        (PhraseQuery("Dienstag", is_expected=False), "Bis Dinstag dann.", "de", ["Dinstag"]),
        (PhraseQuery("星期二", is_expected=False), "我们星期三见。", "zh", ["星期三"]),
    ],
)
def test_candidates_are_limited_to_similar_spans(sought, text, language, words):
    assert [text[span.start : span.end] for span in find_candidates(sought, text, language)][:1] == words


@given(
    st.text("ab 15$.,'-[é二", max_size=20),
    st.text("ab 50$.,'-é二", min_size=1, max_size=8),
    st.sampled_from(["en", "de", "zh"]),
)
def test_competitor_always_inverts_match(text, phrase, language):
    def matches(hypothesis):
        return matches_phonetically(PhraseQuery(phrase), hypothesis, language)

    assert all(
        0 <= span.start < span.end <= len(text)
        for span in find_candidates(PhraseQuery(phrase), text, language)
    )
    assert all(
        matches(other) != matches(text)
        for other in generate_competitors(PhraseQuery(phrase), text, language, matches)
    )
