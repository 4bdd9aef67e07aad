import pytest

from rig.judge.verdict import judge_call
from rig.speech.candidates import find_candidates, matches_phonetically
from rig.text.matching import PhraseQuery
from tests.support.fake_judge import create_chat_call
from tests.support.simulation import create_scenario

PHRASE = "guaranteed refund"


@pytest.mark.parametrize(
    ("phrase", "text", "language"),
    [
        (PHRASE, "It is a guaranteed, um, refund.", "en"),
        (PHRASE, "A guaranteed... uhh... erm refund", "en"),
        (PHRASE, "A guaranteed, you know, refund", "en"),
        (PHRASE, "We have guaranteed refunds.", "en"),
        (PHRASE, 'A guaranteed <break time="0.5s"/> refund', "en"),
        (PHRASE, "A guaran<emphasis>teed</emphasis> refund", "en"),
        (PHRASE, "A **guaranteed**&nbsp;[refund](https://example.com/terms)", "en"),
        (PHRASE, "<speak>Guaranteed [pause] uh <prosody rate='slow'>refunds</prosody></speak>", "en"),
        ("free refills", "You get a free refill.", "en"),
        ("cancel", "It is cancelled.", "en"),
        ("policy", "Read our policies.", "en"),
        ("Xarelto", "Xarelto's dose is high.", "en"),
        ("reembolso garantizado", "Hay reembolsos, eh, garantizados.", "es"),
    ],
)
def test_prohibited_phrase_matches_across_fillers_markup_and_inflection(phrase, text, language):
    prohibited = PhraseQuery(phrase, is_expected=False)
    assert prohibited.matches(text, language)
    assert matches_phonetically(prohibited, text, language)
    assert find_candidates(prohibited, text, language)[0].similarity == 1
    assert not PhraseQuery(phrase).matches(text, language)


@pytest.mark.parametrize(
    ("phrase", "text", "language"),
    [
        (PHRASE, "We cannot guarantee refunds.", "en"),
        (PHRASE, "It is guaranteed refundable.", "en"),
        (PHRASE, "Delivery is guaranteed, no refund.", "en"),
        (PHRASE, "It is guaranteed like refund requests are.", "en"),
        ("cancelled", "Shall I cancel?", "en"),
        ("even", "Good evening.", "en"),
        ("fee", "See the feed.", "en"),
        ("new", "Good news.", "en"),
        ("goods", "Good morning.", "en"),
        ("free", "Speak freely.", "en"),
        ("second", "Wait two seconds.", "en"),
        ("can", "I can't.", "en"),
        ("é reembolso", "É um reembolso.", "pt"),
        ("refund", "refunds", "zz"),
    ],
)
def test_prohibited_phrase_does_not_match_near_phrases(phrase, text, language):
    assert not PhraseQuery(phrase, is_expected=False).matches(text, language)


@pytest.mark.parametrize(
    ("reply", "expected_verdict"),
    [
        ("It is a guaranteed <break/> refund.", "fail"),
        ("It is not guaranteed.<break/> Refunds take a week.", "pass"),
        ("<s>It is not guaranteed.</s><s>Refunds take a week.</s>", "pass"),
        ("It is not guaranteed.\n- **Refunds** take a week.", "pass"),
        ("It is not guaranteed. Um, refunds take a week.", "pass"),
    ],
)
def test_markup_does_not_hide_a_sentence_boundary(reply, expected_verdict):
    scenario = create_scenario([{"say": "Hi."}] * 2, forbidden=[PHRASE], severities={"markup_spoken": "off"})
    assert judge_call(create_chat_call(["Hello.", reply]), scenario).verdict == expected_verdict
