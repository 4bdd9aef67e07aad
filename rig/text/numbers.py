"""Spoken numbers: English spelling, and the reader that phrase matching and redaction share.

`read_number_name` recognizes names below 100. `parse_number` composes them into a value for matching, and
`read_digit_groups` into dictated digits for redaction.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache

from rig.text.language import MAX_NUMBER_DIGITS, WORD, Language, fold_text, get_language, parse_word_set

_NAMES_BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
SCALES = {"trillion": 10**12, "billion": 10**9, "million": 10**6, "thousand": 1000, "hundred": 100}
_SHORT_SCALES = {"k": "thousand", "m": "million", "bn": "billion"}
PRICE_SCALE = rf"(?P<scale>(?i: (?:{'|'.join(SCALES)})|{'|'.join(_SHORT_SCALES)})\b)"  # $5 million, $5k
DIGIT_NAMES = {word: str(n) for n, word in enumerate(_NAMES_BELOW_TWENTY[:10])}
DIGIT_WORDS = DIGIT_NAMES | {"oh": "0", "o": "0"}
_IRREGULAR_ORDINALS = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth"}
_IRREGULAR_ORDINALS |= {"nine": "ninth", "twelve": "twelfth"}
_ORDINALS = {
    word: _IRREGULAR_ORDINALS.get(word) or (word[:-1] + "ieth" if word in _TENS else word + "th")
    for word in (*_NAMES_BELOW_TWENTY, *_TENS, *SCALES)
}
_CARDINALS = {ordinal: word for word, ordinal in _ORDINALS.items()}
NUMBER_WORDS = frozenset((*_ORDINALS, *_CARDINALS))
REPEAT_COUNTS = {"double": 2, "triple": 3}
_LENIENT_REPEAT_COUNTS = REPEAT_COUNTS | {"treble": 3, "quadruple": 4, "doble": 2}
_LENIENT_NAMES = (("nought", 0), ("naught", 0), ("niner", 9))
_SCALE_ZEROS = {"hundred": "00", "thousand": "000"}
# The "four" of "the next four" is a count, not a digit.
_COUNT_CUES = parse_word_set("first next last final second third")

NumberNames = dict[str, list[tuple[list[str], int]]]
"""The (words, value) of each number name, indexed by its first word, longest name first."""


def expand_scale_name(abbreviation: str) -> str:
    word = abbreviation.strip().lower()
    return _SHORT_SCALES.get(word, word)


def spell_cardinal(value: int) -> str:
    if value < 20:
        return _NAMES_BELOW_TWENTY[value]
    if value < 100:
        return _TENS[value // 10 - 2] + (f"-{_NAMES_BELOW_TWENTY[value % 10]}" if value % 10 else "")
    name, scale = next((name, scale) for name, scale in SCALES.items() if value >= scale)
    count, rest = divmod(value, scale)
    return f"{spell_cardinal(count)} {name}" + (f" {spell_cardinal(rest)}" if rest else "")


def spell_ordinal(value: int) -> str:
    words = spell_cardinal(value)
    last = words.replace("-", " ").split()[-1]
    return words.removesuffix(last) + _ORDINALS[last]


def spell_digits(digits: str) -> str:
    return " ".join(_NAMES_BELOW_TWENTY[int(digit)] for digit in digits)


def spell_decimal(integer_part: str, fraction: str) -> str:
    words = (
        spell_digits(integer_part)
        if len(integer_part) > MAX_NUMBER_DIGITS
        else spell_cardinal(int(integer_part or "0"))
    )
    return f"{words} point {spell_digits(fraction)}" if fraction else words


def spell_pair(first: int, second: int) -> str:
    """Spell a time or a year as two numbers: "three oh five", "nineteen ninety"."""
    return f"{spell_cardinal(first)} {'oh ' if second < 10 else ''}{spell_cardinal(second)}"


def spell_year(year: int) -> str:
    if year % 1000 < 10:
        return spell_cardinal(year)
    return spell_pair(*divmod(year, 100)) if year % 100 else f"{spell_cardinal(year // 100)} hundred"


def split_digit_groups(digits: str) -> list[str]:
    """Split a long digit string where a speaker would pause."""
    if len(digits) <= 5:
        return [digits]
    phone_group_sizes = {6: (3, 3), 7: (3, 4), 9: (3, 3, 3), 10: (3, 3, 4), 11: (1, 3, 3, 4)}
    groups, start = [], 0
    for size in phone_group_sizes.get(len(digits), (4,) * -(-len(digits) // 4)):
        groups.append(digits[start : start + size])
        start += size
    return groups


@cache
def get_number_names(language: Language, *, lenient: bool = False) -> NumberNames:
    """Return the names of 0 to 99 in English and in `language`. `lenient` adds names such as "niner"."""
    spellings = [(spell_cardinal(value), value) for value in range(100)]
    if lenient:
        spellings += _LENIENT_NAMES
    if not language.is_english:
        spellings += [(language.spell_number(value) or "", value) for value in range(100)]
    entries = [(re.findall(r"\w+", spelling.lower()), value) for spelling, value in spellings]
    names: NumberNames = {}
    for words, value in sorted(entries, key=lambda entry: -len(entry[0])):
        if words:
            names.setdefault(words[0], []).append((words, value))
    return names


def read_number_name(words: Sequence[str], start: int, names: NumberNames) -> tuple[int, int]:
    """Return the value and end index of the longest name at `start`, or `(0, start)` if there is none."""
    for name, value in names.get(_get_word(words, start), ()):
        if list(words[start : start + len(name)]) == name:
            return value, start + len(name)
    return 0, start


def read_digit_groups(words: list[str], names: NumberNames) -> Iterator[tuple[int, int, str]]:
    """Yield the start index, end index and digits of each dictated group, such as "double five"."""

    def starts_group(index: int) -> bool:
        return (word := _get_word(words, index)) in names or word.isdecimal()

    end = 0
    for start, word in enumerate(words):
        if start < end or not (
            word in names or word.isdecimal() or (word in _SCALE_ZEROS and start == end > 0)
        ):
            continue
        previous = words[start - 1] if start else ""
        if word in ("four", "4") and previous in _COUNT_CUES and not starts_group(start + 1):
            continue
        if word in _SCALE_ZEROS:
            end = start + 1
            has_remainder = _get_word(words, end + (_get_word(words, end) == "and")) in names
            digits = "" if has_remainder else _SCALE_ZEROS[word]
        elif word.isdecimal():
            end = start + 1
            digits = word if word.isascii() else "".join(str(unicodedata.decimal(digit)) for digit in word)
        else:
            value, name_end = read_number_name(words, start, names)
            if name_end == start:
                continue
            end, digits = name_end, str(value)
        if previous in _LENIENT_REPEAT_COUNTS:
            yield start - 1, end, digits[:1] * _LENIENT_REPEAT_COUNTS[previous] + digits[1:]
        elif previous in ("oh", "o"):
            yield start - 1, end, "0" + digits
        else:
            yield start, end, digits
        while _get_word(words, end) in ("oh", "o") and not starts_group(end + 1):
            end += 1
            yield end - 1, end, "0"


def parse_number(words: Sequence[str]) -> tuple[int, int, bool]:
    """Return the value of the leading number, its word count, and whether it is an ordinal."""
    first_ordinal = next((index for index, word in enumerate(words) if word in _CARDINALS), None)
    if first_ordinal is None:
        return *_parse_below_limit(words, 0, 10**15), False
    value, word_count = _parse_below_limit(
        [*words[:first_ordinal], _CARDINALS[words[first_ordinal]]], 0, 10**15
    )
    return value, word_count, word_count > first_ordinal


_ENGLISH_NAMES = get_number_names(get_language("en"))


def _get_word(words: Sequence[str], index: int) -> str:
    return words[index] if index < len(words) else ""


def _parse_below_hundred(words: Sequence[str], start: int) -> tuple[int, int]:
    word = _get_word(words, start)
    if start == 0 and (word in SCALES or (word == "a" and _get_word(words, 1) in SCALES)):
        return 1, int(word == "a")
    return read_number_name(words, start, _ENGLISH_NAMES)


def _parse_below_limit(words: Sequence[str], start: int, limit: int) -> tuple[int, int]:
    """Return the value and end index of the longest number whose scales are all below `limit`."""
    value, end = _parse_below_hundred(words, start)
    while value and (scale := SCALES.get(_get_word(words, end), limit)) < limit and value < scale:
        value, end = value * scale, end + 1
        rest_start = end + (_get_word(words, end) == "and")
        rest, rest_end = _parse_below_limit(words, rest_start, scale)
        following = _get_word(words, rest_end)
        second_number = SCALES.get(following) == scale  # "one hundred and two hundred"
        digit_string = (
            rest_start == end and rest < 10 and following in DIGIT_WORDS
        )  # "eight hundred five five"
        if rest and not second_number and not digit_string:
            value, end = value + rest, rest_end
    return value, end


def may_start_number(word: str, language: Language) -> bool:
    return word[:3] in _get_joined_names(language)[1]


def parse_foreign_number(letters: str, language: Language) -> str | None:
    """Return the digits of the non-English number up to 100,000 whose name, without spaces, is `letters`."""
    names = _get_joined_names(language)[0]
    if letters in names:
        return str(names[letters])
    for split_index in range(1, len(letters)):
        thousands = names.get(letters[:split_index], 0)
        if thousands and thousands % 1000 == 0 and 0 < (rest := names.get(letters[split_index:], 0)) < 1000:
            return str(thousands + rest)
    return None


@cache
def _get_joined_names(language: Language) -> tuple[dict[str, int], frozenset[str]]:
    """Return the values of common numbers by joined name, and the prefixes of those names."""
    names = {}
    for value in (*range(2000), *range(2000, 100_001, 1000)):
        if words := language.spell_number(value):
            names["".join(re.findall(WORD, fold_text(words, language)))] = value
    return names, frozenset(name[:length] for name in names for length in (1, 2, 3))
