import pytest

from rig.text.verbalizer import prepare_tts_text

ENGLISH = {
    "It's $12.50, OK?": "It's twelve dollars fifty, OK?",
    "$0.99": "ninety-nine cents",
    "$1.05": "one dollar and five cents",
    "£3.20 or €1": "three pounds twenty or one euro",
    "$1,200.": "one thousand two hundred dollars.",
    "$5": "five dollars",
    "$1.5 million": "one point five million dollars",
    "$10-15": "ten to fifteen dollars",
    "3:05 pm": "three oh five PM",
    "At 7.30 p.m. tonight": "At seven thirty PM tonight",
    "At 7 a.m. Thanks.": "At seven AM. Thanks.",
    "14:30": "fourteen thirty",
    "7:00": "seven o'clock",
    "7am": "seven AM",
    "9-5pm": "nine to five PM",
    "555-0142": "five five five, zero one four two",
    "5550142": "five five five, zero one four two",
    "(415) 555-0142": "four one five, five five five, zero one four two",
    "+1 415 555 0142": "plus one, four one five, five five five, zero one four two",
    "007": "zero zero seven",
    "4111 1111 1111 1234": "four one one one, one one one one, one one one one, one two three four",
    "94107": "nine four one zero seven",
    "zip code 10000": "zip code one zero zero zero zero",
    "order 4071": "order four zero seven one",
    "1250 points": "one thousand two hundred fifty points",
    "the 21st": "the twenty-first",
    "March 5, 2027": "March fifth, twenty twenty-seven",
    "3/5/2027": "March fifth, twenty twenty-seven",
    "2027-03-05": "March fifth, twenty twenty-seven",
    "in 1905, 2005 and the 1990s": "in nineteen oh five, two thousand five and the nineteen nineties",
    "15% off": "fifteen percent off",
    "3.14": "three point one four",
    "-5": "minus five",
    "10-15 minutes": "ten to fifteen minutes",
    "2½ cups": "two and a half cups",
    "a 12oz can": "a twelve ounce can",
    "A17": "A-seventeen",
    "B-204": "B two zero four",
    "a #4": "a number four",
    "jo.ann42@mail.com.": "jo dot ann four two, at mail dot com.",
    "Dr. Lee & I": "Dr Lee and I",
    "Say [[ 12 mhm ]] 2 times": "Say [[ 12 mhm ]] two times",
    "5 mm": "five mm",
    "No wait, make it TWO!": "No wait, make it TWO!",
    "": "",
}


@pytest.mark.parametrize(("text", "expected"), ENGLISH.items())
def test_english_expressions_are_verbalized(text: str, expected: str) -> None:
    assert prepare_tts_text(text, "en_US") == expected


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("en-GB", "3/5/2027", "the third of May, twenty twenty-seven"),
        ("de", "Das macht 12,50 €.", "Das macht zwölf Euro und fünfzig Cent."),
        ("de", "5 €", "fünf Euro"),
        ("de-DE", "1.200 Punkte", "eintausendzweihundert Punkte"),
        ("de", "am 3. Mai um 14:30, 5 % & A17", "am 3. Mai um 14:30, fünf % & A17"),
        ("de", "030 1234", "null drei null, eins zwei drei vier"),
        ("fr", "1 200 et 1,5", "mille deux cents et un virgule cinq"),
        ("es-MX", "1,200", "mil doscientos"),
        ("sv", "$5", "$5"),
        ("sw", "12 na $5", "12 na $5"),
    ],
)
def test_other_languages_are_verbalized_or_left_unchanged(language: str, text: str, expected: str) -> None:
    assert prepare_tts_text(text, language) == expected


@pytest.mark.parametrize("hum", ["Mhm", "mm-hmm", "Mm hmm", "Mmm", "hm", "mm-mm"])
def test_hum_is_converted_to_phonemes(hum: str) -> None:
    tts_text = prepare_tts_text(f"{hum}.", "en")
    assert tts_text.startswith("[[") and tts_text.endswith(". ]]") and tts_text.count("[[") == 1


@pytest.mark.parametrize("text", ["order A17 please", "seat 12A please", "code AB12", "7am tomorrow"])
def test_letter_a_is_not_pronounced_as_the_article(text: str) -> None:
    from piper_tts.phonemize_espeak import EspeakPhonemizer

    (sentence,) = EspeakPhonemizer().phonemize("en-us", prepare_tts_text(text, "en"))
    assert "e\u026a" in "".join(sentence)
