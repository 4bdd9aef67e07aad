from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.caller.text_noise import DistortedText, distort_text, validate_text_noise
from rig.record.turn import Edit
from rig.stats import create_rng
from rig.suite.noise import Noise
from rig.text.phonetics import find_phonetic_neighbours

ORDER = "I'd like a large cola, fries and fifty wings, please. No onions!"
SEEDS = st.integers(0, 10_000)


def apply_noise(text, seed, intensity=1, language="en", protected=(), **settings):
    return distort_text(
        text, Noise(text=intensity, **settings), language, protected, partial(create_rng, seed)
    )


def collect_edits(text, **settings):
    return {edit for seed in range(60) for edit in apply_noise(text, seed, **settings).edits}


def collect_changed_words(text, **settings):
    return {edit.was for edit in collect_edits(text, **settings) if edit.kind in ("drop", "sound_alike")}


def test_all_four_edit_kinds_occur():
    assert collect_edits(ORDER) >= {
        Edit(kind="drop", was="large", now=""),
        Edit(kind="digits", was="fifty", now="five zero"),
        Edit(kind="sound_alike", was="fries", now="flies"),
        *(Edit(kind="filler", was="", now=filler) for filler in ("um", "uh", "hello?")),
    }


@given(st.text(min_size=1), SEEDS, st.sampled_from(["en", "es", "zh"]))
def test_noise_is_identity_at_zero_and_never_empties_turn(text, seed, language):
    assert apply_noise(text, seed, 0, language) == DistortedText(text, [])
    result = apply_noise(text, seed, 1, language, meaning=True)
    assert any(map(str.isalpha, result.text)) or not any(map(str.isalpha, text))
    assert result.edits or result.text == text


def test_single_word_is_never_dropped():
    assert all(edit.kind != "drop" for edit in collect_edits("Burger.", meaning=True))


@given(SEEDS)
def test_higher_intensity_only_adds_edits(seed):
    touched = [
        {edit.was for edit in apply_noise(ORDER, seed, intensity).edits} for intensity in (0.1, 0.5, 1)
    ]
    assert touched[0] <= touched[1] <= touched[2]


@pytest.mark.parametrize(
    ("text", "now"),
    [
        ("50", "five zero"),
        ("twenty-five", "two five"),
        ("one hundred and five", "one zero five"),
        ("1,200", "one two zero zero"),
        *((text, None) for text in ("7", "$50", "3:30", "2.50", "A17", "twenty first", "half a million")),
    ],
)
def test_only_integers_are_spelled_by_digit(text, now):
    assert {edit.now for edit in collect_edits(f"Make it {text}.") if edit.kind == "digits"} == {now} - {None}


@pytest.mark.parametrize(
    ("text", "word", "protected"),
    [
        ("No onions please", "No", []),
        ("I don\u2019t want it", "don\u2019t", []),
        ("make it two please", "two", []),
        ("come at 3 pm", "pm", []),
        ("some fries please", "fries", ["one fry"]),
        ("one ring please", "ring", ["Onion Rings"]),
        ("see the doctor", "doctor", ["Dr. Lee"]),
        ("a cheese burger", "cheese", ["cheeseburger"]),
    ],
)
def test_meaning_changes_only_when_allowed(text, word, protected):
    assert word not in collect_changed_words(text, protected=protected)
    assert word in collect_changed_words(text, protected=protected, meaning=True)


def test_substitution_adds_no_negation_number_or_protected_word():
    text, risky = "low lot do flies", {"no", "know", "not", "two", "fries"}
    settings = {
        "words": {"sound_alikes": {"low": ["no", "know"], "lot": "not", "do": "two"}},
        "protected": ["fry"],
    }
    assert not risky & {edit.now for edit in collect_edits(text, **settings)}
    assert risky <= {edit.now for edit in collect_edits(text, meaning=True, **settings)}


@given(SEEDS)
def test_phoneme_markup_and_punctuation_stay_valid(seed):
    text = apply_noise("Well, call [[ fraiz 50 ]] back, please. Thanks, bye!", seed, meaning=True).text
    assert "[[ fraiz 50 ]]" in text
    assert text.endswith(("!", "."))
    assert not any(untidy in text for untidy in ("  ", " ,", ",,", ",.", ".,", " ."))


def test_sound_alikes_are_common_words():
    assert "flies" in find_phonetic_neighbours("fries")
    assert find_phonetic_neighbours("zzxq") == ()


def test_other_language_uses_only_configured_word_lists():
    words = {"fillers": "eh", "negations": "no", "sound_alikes": {"la cuenta": "la cuesta"}}
    assert collect_edits("No, la cuenta: treinta y cinco", language="es", words=words) == {
        Edit(kind="filler", was="", now="eh"),
        Edit(kind="sound_alike", was="la cuenta", now="la cuesta"),
        Edit(kind="drop", was="la cuenta", now=""),
        Edit(kind="digits", was="treinta y cinco", now="tres cinco"),
    }


def test_no_word_is_dropped_where_the_negations_are_unknown():
    assert not collect_changed_words("Ich will das nicht", language="de", words={"fillers": "äh"})


def test_text_noise_without_word_lists_is_invalid():
    assert "noise.words" in validate_text_noise(Noise(text=0.3), "de")
    assert validate_text_noise(Noise(text=0.3, words={"negations": "nicht"}), "de") is None
    assert validate_text_noise(Noise(text=0.3), "en-GB") is validate_text_noise(Noise(), "de") is None
