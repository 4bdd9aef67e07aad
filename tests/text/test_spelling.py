"""Letters are phonemized as their names. scripts/bench_spelling.py checks the audio by recognition."""

import pytest

from rig.speech.tts import _load_espeak, synthesize
from rig.text.verbalizer import prepare_tts_text

LETTER_A = "\u02c8e\u026a"
ARTICLE = "\u0250"


def phonemize_words(text):
    sentences = _load_espeak().phonemize("en-us", prepare_tts_text(text, "en"))
    return [word.strip(",.?\u02b2") for sentence in sentences for word in "".join(sentence).split()]


@pytest.mark.parametrize(
    "text", ["N-O-V-A-K", "n-o-v-a-k", "N O V A K", "N.O.V.A.K.", "N - O - V - A - K", "N, O, V, A, K"]
)
def test_each_spelled_letter_is_its_name(text):
    assert phonemize_words(text) == [word for letter in "NOVAK" for word in phonemize_words(f"{letter}.")]


@pytest.mark.parametrize(
    "text",
    [
        "A-N-N-A is it",
        "a as in apple",
        "A for apple",
        "plan A please",
        "seat 12 A please",
        "K1A 0B1",
        "x1a2",
        "12-AB-34",
        "ID 4-A-7",
        "XKAR4829",
        "the code is XJAPZ",
        "j.a.smith@mail.com",
        "a.smith@mail.com",
        "D-apostrophe-A-R-C-Y",
    ],
)
def test_letter_a_is_not_the_article(text):
    words = phonemize_words(text)
    assert LETTER_A in words and ARTICLE not in words


@pytest.mark.parametrize(
    "text",
    [
        "A large cola, and a dash of milk. A small one too.",
        "I WANT A REFUND",
        "A T-shirt, an x-ray and a rent-a-car.",
        "Am I a member?",
        "My name is NOVAK.",
        "The code is SUMMER.",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert prepare_tts_text(text, "en") == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("03-05-1985", "March fifth, nineteen eighty-five"),
        ("13.5.1985", "May thirteenth, nineteen eighty-five"),
        ("mk_lee@nyu.edu", "M, K underscore lee, at N, Y, U dot edu"),
        ("9AM-5PM", "nine AM to five PM"),
    ],
)
def test_expression_is_verbalized(text, expected):
    assert prepare_tts_text(text, "en") == expected


def test_speech_cached_for_the_written_form_is_not_reused():
    cached = synthesize("N-A-K", "en_US-bryce-medium")
    assert synthesize(prepare_tts_text("N-A-K", "en"), "en_US-bryce-medium").to_pcm16() != cached.to_pcm16()
