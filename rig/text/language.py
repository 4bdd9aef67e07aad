"""Language tags and their number formats, word patterns, and Unicode normalization."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

CURRENCY_CODES = {"$": "USD", "£": "GBP", "€": "EUR", "₹": "INR", "¥": "JPY"}
CURRENCY_SIGN = f"[{''.join(CURRENCY_CODES)}]"
MAX_NUMBER_DIGITS = 15  # a longer digit string is an identifier


def parse_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_DECIMAL_COMMA = parse_word_set(
    "az be bg ca cs da de el eo es et eu fi fr gl hr hu id is it ka kk lb lt lv nl no pl pt ro ru sk sl sq"
    " sr sv tg tr uk vi"
)
_DECIMAL_POINT_REGIONS = parse_word_set("es_MX es_US es_GT es_NI es_PA es_PR es_DO es_HN es_SV de_CH it_CH")
_CODE_ALIASES = {"nb": "no", "nn": "no"}


@dataclass(frozen=True)
class Language:
    code: str
    region: str

    @property
    def is_english(self) -> bool:
        return self.code == "en"

    @property
    def writes_month_first(self) -> bool:
        return self.region in ("", "US", "CA", "PH")

    @cached_property
    def _uses_decimal_comma(self) -> bool:
        return self.code in _DECIMAL_COMMA and f"{self.code}_{self.region}" not in _DECIMAL_POINT_REGIONS

    @cached_property
    def _grouped_digits_pattern(self) -> str:
        if self._uses_decimal_comma:
            # Three digits before a plain space are more often the start of a phone number.
            return r"(?:[1-9]\d{0,2}(?:[.\u00a0\u202f]\d{3}){1,4}|[1-9]\d?(?: \d{3}){1,3})(?!\d)"
        return r"[1-9]\d{0,2}(?:,\d{2}){0,3}(?:[,']\d{3}){1,4}(?!\d)"

    @cached_property
    def number_pattern(self) -> str:
        """A number in digits, with this language's thousands and decimal marks."""
        point = "[.,]" if self._uses_decimal_comma else r"\."
        return rf"(?:{self._grouped_digits_pattern}|\d+)(?:{point}\d+)?"

    def split_number(self, numeral: str) -> tuple[str, str]:
        """Return the digits before and after the decimal mark."""
        if numeral.isdecimal():
            return numeral, ""
        integer_match = re.match(rf"{self._grouped_digits_pattern}|\d*", numeral)
        end = integer_match.end() if integer_match else 0
        return re.sub(r"\D", "", numeral[:end]), numeral[end + 1 :]

    @cached_property
    def _converter_name(self) -> str | None:
        from num2words import CONVERTER_CLASSES

        names = (f"{self.code}_{self.region}", self.code)
        return next((name for name in names if name in CONVERTER_CLASSES), None)

    def _get_converter_attribute(self, name: str) -> Any:
        from num2words import CONVERTER_CLASSES

        return getattr(CONVERTER_CLASSES.get(self._converter_name), name, None)

    def spell_number(self, number: float, **options: str) -> str | None:
        """Return the num2words spelling, or None if it does not support this language or these options."""
        from num2words import num2words

        if self._converter_name is None:
            return None
        try:
            return str(num2words(number, lang=self._converter_name, **options))
        except ArithmeticError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError:
            return None  # each converter raises a different exception type

    @cached_property
    def point_word(self) -> str:
        return str(self._get_converter_attribute("pointword") or "").lower()

    @cached_property
    def currency_names(self) -> dict[str, tuple[tuple[str, ...], tuple[str, ...]]]:
        """The forms of the unit and the subunit, for each currency sign that num2words can name."""
        forms = self._get_converter_attribute("CURRENCY_FORMS") or {}
        english = get_language("en")._get_converter_attribute("CURRENCY_FORMS")
        return {
            sign: (_filter_name_forms(forms[code][0]), _filter_name_forms(forms[code][1]))
            for sign, code in CURRENCY_CODES.items()
            # Several converters inherit English names that they never translated.
            if code in forms and forms[code] != english.get(code)
        }


def _filter_name_forms(forms: object) -> tuple[str, ...]:
    return tuple(form for form in (forms if isinstance(forms, tuple) else (forms,)) if isinstance(form, str))


@cache
def get_language(tag: str) -> Language:
    code, *rest = re.split("[-_]", tag.strip().lower())
    region = next((part.upper() for part in rest if len(part) == 2), "")
    return Language(_CODE_ALIASES.get(code, code), region)


# Python's \w leaves out combining marks, which carry the vowels of Indic scripts and Thai.
_COMBINING_MARKS = "".join(
    c for c in map(chr, range(0x300, 0x1E00)) if unicodedata.category(c).startswith("M")
)
# Thai, Lao, Myanmar, Khmer, kana and Han have no word separators, so each character counts as a word.
_UNSPACED = "\u0e01-\u0eff\u1000-\u109f\u1780-\u17d3\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
_UNSPACED += "\U00020000-\U0003134f"
_LETTERS = rf"[^\W\d_{_UNSPACED}]+(?:[{_COMBINING_MARKS}]+[^\W\d_{_UNSPACED}]*)*"
WORD = rf"{_LETTERS}(?:'{_LETTERS})*|[{_UNSPACED}][{_COMBINING_MARKS}]*"
# A space-delimited word without its surrounding punctuation: "$4.50", "can't", "555-0142".
WRITTEN_WORD = re.compile(
    rf"[{_UNSPACED}][{_COMBINING_MARKS}]*|[$£€#]?[^\W{_UNSPACED}](?:[^\s{_UNSPACED}]*[^\W{_UNSPACED}])?[{_COMBINING_MARKS}%]*"
)

_ASCII_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u00b4`", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u2060\ufeff", "")
)
_FRACTION_SIGN = re.compile("(?<=\\d)(?=[¼-¾⅓-⅞])")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\u00a0\u202f](?=\d{3}(?!\d))")
_ACCENT = re.compile("[\u0300-\u036f]")


def normalize_unicode(text: str) -> str:
    """Apply NFKC, and map digits, quotes and hyphens to ASCII."""
    if text.isascii():
        return text
    text = _THOUSANDS_SPACE.sub("", _FRACTION_SIGN.sub(" ", text.translate(_ASCII_PUNCTUATION)))
    text = unicodedata.normalize("NFKC", text).replace("\u2044", "/")
    return re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)


def fold_text(text: str, language: Language) -> str:
    """Case-fold `text`. Accents are removed only in English; elsewhere they distinguish words."""
    if text.isascii():
        return text.lower()
    text = normalize_unicode(text).casefold().replace("i\u0307", "i")
    return remove_accents(text) if language.is_english else unicodedata.normalize("NFC", text)


def remove_accents(text: str) -> str:
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFD", text)))
