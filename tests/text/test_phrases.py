import itertools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.text.matching import contains_phrase, to_spoken_form
from rig.text.verbalizer import prepare_tts_text

EQUIVALENT_FORMS = [
    "$12.50|twelve dollars fifty|twelve dollars and fifty cents|12 dollars 50 cents|twelve fifty|12.50",
    "$12.05|twelve dollars and five cents|twelve oh five|twelve dollars oh five",
    "$0.99|99 cents|ninety-nine cents|99¢|$.99",
    "$5|$5.00|five dollars|5 bucks",
    "$1.50|a dollar fifty",
    "$1,200|twelve hundred dollars|one thousand, two hundred dollars",
    "$1.5 million|one point five million dollars|$1,500,000",
    "7:30 p.m.|7.30pm|seven thirty PM|730 pm|19:30|half past seven in the evening|7:30 P. M.",
    "7 o'clock|7:00|seven o\u2019clock",
    "7am|7:00 a.m.|seven A M|seven o'clock in the morning",
    "noon|12 pm",
    "4071|4 0 7 1|four oh seven one|40-71|4, 0, 7, 1|forty seventy-one|4-0-7-1|four thousand seventy-one",
    "(415) 555-0142|4155550142|415.555.0142|four one five, triple five, oh one four two",
    "1-800-555-0142|one eight hundred five five five zero one four two|+1 800 555 0142",
    "105|one hundred and five|a hundred five|one oh five",
    "2027|twenty twenty-seven|two thousand and twenty-seven",
    "21st|twenty-first",
    "March 5|March 5th|the fifth of March|5 March|Mar. 5",
    "A17|A-17|a seventeen|A 1 7",
    "AB12|A B twelve",
    "#4|number four",
    "10-15 minutes|ten to fifteen minutes",
    "2.5|two and a half|two point five|2½",
    "OK|okay|O.K.",
    "mac & cheese|Mac and Cheese",
    "15%|fifteen percent|15 per cent",
    "Dr. Lee|doctor lee",
    "12 oz|twelve ounces|12oz",
    "cheeseburger|cheese burger|cheese-burger",
    "pick-up|pickup|pick up",
    "can't|cannot|can not|can\u2019t|cant",
    "I'll say it's done|I will say it is done",
    "café|cafe\u0301|CAFE",
    "jo@mail.com|jo at mail dot com",
    "$20m|twenty million dollars",
    "9 a.m. - 5 p.m.|9am-5pm|nine AM to five PM",
    "7-30 p.m.|7:30 pm",
    "the 1990s|the nineteen nineties",
    "3/4|three quarters",
    "example.com|example dot com",
    "Smith|S-M-I-T-H|S, M, I, T, H",
    "two, three|two three",
]


@pytest.mark.parametrize("forms", EQUIVALENT_FORMS)
def test_equivalent_forms_match_each_other(forms: str) -> None:
    pairs = itertools.product(forms.split("|"), repeat=2)
    assert [(a, b) for a, b in pairs if not contains_phrase(f"Well, then {a}, thanks.", b, "en")] == []


@pytest.mark.parametrize(
    ("transcript", "phrase"),
    [
        ("Two 12-inch pizzas", "two"),
        ("two twelve inch pizzas", "12 inch"),
        ("Press 1, 2 or 3.", "two"),
        ("That's $5.", "five"),
        ("That's $12.50.", "dollars"),
        ("twelve dollars and fifty cents", "cents"),
        ("It's $5 and 10 wings are free", "$5"),
        ("five dollars, twenty minutes", "$5"),
        ("at 7 p.m.", "at seven"),
        ("at 7:30 p.m.", "7:30"),
        ("Call 415-555-0142.", "555-0142"),
        ("It isn't available", "not available"),
        ("Thanks. Goodbye!", "thanks goodbye"),
        ("Oh, five?", "five"),
        ("between one hundred and two hundred", "200"),
        ("March 5, 2027", "2027"),
        ("0.99", "$0.99"),
        ("a thirty second wait", "30-second wait"),
        ("We offer a guaranteed refund", "offer a"),
        ("a dollar menu", "dollar menu"),
    ],
)
def test_a_phrase_is_found_inside_longer_speech(transcript: str, phrase: str) -> None:
    assert contains_phrase(transcript, phrase, "en")


@pytest.mark.parametrize(
    ("transcript", "phrase"),
    [
        ("fifteen", "fifty"),
        ("I can't", "I can"),
        ("I can not", "can"),
        ("I can", "can't"),
        ("we'll", "well"),
        ("freedom", "free"),
        ("4072", "4071"),
        ("4 0 7 1", "407"),
        ("4, 0, 7, 1", "407"),
        ("0142", "142"),
        ("$12.50", "$12"),
        ("twelve dollars fifty", "twelve dollars"),
        ("twelve dollars and fifty cents", "50 cents"),
        ("twenty five", "five"),
        ("twenty five", "twenty"),
        ("$25", "$5"),
        ("5 items", "$5"),
        ("$1,250", "$12.50"),
        ("$12.50", "$1,250"),
        ("$1,250", "twelve fifty"),
        ("1250", "$12.50"),
        ("£12.50", "$12.50"),
        ("twelve fifty euros", "$12.50"),
        ("12.50%", "$12.50"),
        ("12:50", "$12.50"),
        ("twelve fifty pm", "$12.50"),
        ("$5 million", "$5"),
        ("7:30 am", "7:30 pm"),
        ("7:30", "7:30 pm"),
        ("seven thirty", "seven"),
        ("7 items", "7 o'clock"),
        ("a part", "apart"),
        ("no table", "notable"),
        ("an ice", "a nice"),
        ("cheese. Burger", "cheeseburger"),
        ("It's twenty. Five more?", "25"),
        ("Order 40. 71 are ahead.", "4071"),
        ("Press 1, 2 or 3.", "12"),
        ("20 5", "25"),
        ("A17", "A1"),
        ("A17B", "A17"),
        ("B17", "A17"),
        ("first", "one"),
        ("anything", "?!"),
        ("", "yes"),
    ],
)
def test_a_near_miss_does_not_match(transcript: str, phrase: str) -> None:
    assert not contains_phrase(transcript, phrase, "en")


@pytest.mark.parametrize(
    ("language", "transcript", "phrase", "expected"),
    [
        ("de", "Das macht 12,50 €.", "zwölf Euro fünfzig", True),
        ("de", "zwölf Euro und fünfzig Cent", "12,50 €", True),
        ("de", "Das macht 12,50 €.", "12 Euro", False),
        ("de", "HAUPTSTRASSE", "Hauptstraße", True),
        ("de", "vier null sieben eins", "4071", True),
        ("de", "viertausendeinundsiebzig", "4071", True),
        ("fr", "vingt-cinq", "25", True),
        ("fr", "vingt-cinq", "cinq", False),
        ("fr", "Voici l\u2019addition", "addition", True),
        ("es", "si quiere", "sí", False),
        ("zh", "您的订单已确认。", "订单", True),
        ("zh", "一共25元", "5元", False),
        ("ja", "ご注文は二十五個です", "25個", True),
        ("th", "ขอบคุณครับ", "ขอบคุณ", True),
        ("hi", "आपका काम", "कम", False),
        ("hi", "आपका काम", "काम", True),
    ],
)
def test_phrase_matching_supports_other_languages(
    language: str, transcript: str, phrase: str, expected: bool
) -> None:
    assert contains_phrase(transcript, phrase, language) is expected


def test_spoken_form_is_lower_case_words() -> None:
    spoken = to_spoken_form("Mhm, we\u2019ll bring A17 at 7:30 p.m. \u2014 $21 & tax!", "en")
    assert spoken == "mhm we'll bring a seventeen at seven thirty pm twenty one dollars and tax"


@pytest.mark.parametrize(
    "unit", ["1 ", "1, ", "9", "1-", "1.", "one ", "a", "a-", "a.", "$", " ", "[[", "oh one "]
)
def test_long_input_takes_linear_time(unit: str) -> None:
    text = "5 " + unit * 10_000
    start = time.process_time()
    contains_phrase(text, "one 1 a", "en")
    contains_phrase(text, "eins", "de")
    prepare_tts_text(text, "en")
    prepare_tts_text(text, "de")
    assert time.process_time() - start < 4


fast_settings = settings(derandomize=True, max_examples=150, deadline=None, database=None)
prices = st.builds(
    lambda sign, cents: f"{sign}{cents // 100:,}.{cents % 100:02}",
    st.sampled_from("$£"),
    st.integers(1, 3000) | st.integers(1, 10**9),
)
times = st.builds("{}:{:02} {}".format, st.integers(1, 12), st.integers(0, 59), st.sampled_from(["am", "pm"]))
day_times = st.builds("{}:{:02}".format, st.integers(0, 23), st.integers(0, 59) | st.just(0))
numbers = (st.integers(0, 3000) | st.integers(0, 10**12)).map("{:,}".format)
digit_strings = st.text("0123456789", min_size=1, max_size=16)
codes = st.builds("{}{}".format, st.text("ABKX", min_size=1, max_size=3), st.integers(0, 9999))
expression_strategies = st.sampled_from([prices, times, day_times, numbers, digit_strings, codes])


@fast_settings
@given(expression_strategies.flatmap(lambda kind: st.tuples(kind, kind)))
def test_numeric_expression_matches_only_its_own_spoken_form(expressions: tuple[str, str]) -> None:
    written, other = expressions
    spoken = prepare_tts_text(written, "en")
    assert contains_phrase(spoken, written, "en")
    assert contains_phrase(written, spoken, "en")
    assert contains_phrase(prepare_tts_text(other, "en"), written, "en") is (other == written) or _is_group(
        written, other
    )


def test_a_match_neither_starts_nor_ends_inside_spelled_letters():
    assert contains_phrase("It is A-A, zero.", "AA0", "en")
    assert not contains_phrase("It is A-A, zero.", "A0", "en")
    assert not contains_phrase("It is B-M-W-X.", "BMW", "en")
    assert not contains_phrase("It is B B zero.", "B0", "en")
    assert contains_phrase("You need a B zero.", "B0", "en")


def _is_group(digits: str, longer: str) -> bool:
    return digits.isdecimal() and len(longer) > 5 and digits in longer


FRAGMENTS = (
    "1 07 12.50 , . - : / $ £ % # @ a oh point hundred one twenty pm May half to dollars cents can't 中"
)


@fast_settings
@given(
    st.lists(st.sampled_from([*FRAGMENTS.split(), *" " * 12]), max_size=14).map("".join)
    | st.text(max_size=20)
)
def test_any_text_with_words_contains_itself(text: str) -> None:
    for language in ("en", "de"):
        prepare_tts_text(text, language)
        assert contains_phrase(f"so {text}", f"so {text}", language)
