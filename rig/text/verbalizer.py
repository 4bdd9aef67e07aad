"""Converts written text to its spoken form for TTS: prices, times, dates, phone numbers and codes.

English uses the rules here. Other languages use num2words, and leave what it cannot spell to the TTS engine.
"""

import re
from collections.abc import Callable
from functools import cache, partial

from rig.text import numbers
from rig.text.language import (
    CURRENCY_CODES,
    CURRENCY_SIGN,
    MAX_NUMBER_DIGITS,
    Language,
    get_language,
    normalize_unicode,
)
from rig.text.lexicon import CURRENCIES, MEASURES, MONTH_NAMES, MONTHS, SIGNS, TITLES, UNIT_ABBREVIATIONS
from rig.text.numbers import split_digit_groups
from rig.text.spelling import mark_letter_a, separate_letters

Match = re.Match[str]

_ENGLISH = get_language("en")
_NEXT_WORD = re.compile(r"[ -]?([A-Za-z]+|%)")
_CODE_CUE = re.compile(
    r"\b(?:zip|code|pin|cvv|extension|ext|account|card|ending|ends|dial|call|id|confirmation|reference)"
    r"(?: number)?(?: is| in| with)?[ :.#]+$",
    re.IGNORECASE,
)


def is_range(low: str, high: str) -> bool:
    """Whether two numbers around a hyphen may mean "to". 555-1234 is a phone number, 100-1000 is not."""
    if max(len(low), len(high)) > 4 or high.startswith("0") or (low.startswith("0") and low != "0"):
        return False
    return int(low) < int(high) and ((len(low), len(high)) != (3, 4) or (low[-2:] == high[-2:] == "00"))


def _spell_amount(numeral: str) -> str:
    return numbers.spell_decimal(*_ENGLISH.split_number(numeral))


def _spell_digit_groups(numeral: str) -> str:
    groups = re.findall(r"\d+", numeral)
    if len(groups) > 1 and all(len(group) == 1 for group in groups):
        groups = ["".join(groups)]
    return ", ".join(
        numbers.spell_digits(part) for group in groups for part in numbers.split_digit_groups(group)
    )


def _is_plural(match: Match) -> bool:
    """An attributive unit stays singular: "a five dollar coupon"."""
    before = match.string[max(0, match.start() - 4) : match.start()]
    return match["amount"] != "1" and not re.search(r"\b[Aa]n? $", before)


def verbalize_email(match: Match, _: Language) -> str:
    signs = {".": "dot", "@": "at", "_": "underscore", "-": "dash", "+": "plus"}
    parts = re.findall(r"\d+|[^\W\d_]+|.", match[0])
    return " ".join(
        numbers.spell_digits(part) if part.isdecimal() else signs.get(part, part) for part in parts
    )


def verbalize_numeric_date(match: Match, language: Language) -> str:
    first, second, year = int(match["first"]), int(match["second"]), int(match["year"])
    month_first = len(match[0].split("-")[0]) == 4 or language.writes_month_first
    month, day = (first, second) if (month_first and first <= 12) or second > 12 else (second, first)
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return match[0]
    name, ordinal_day = MONTHS[month - 1], numbers.spell_ordinal(day)
    date = f"{name} {ordinal_day}" if language.writes_month_first else f"the {ordinal_day} of {name}"
    return f"{date}, {numbers.spell_year(year) if year > 99 else numbers.spell_pair(20, year)}"


def verbalize_month_and_day(match: Match, _: Language) -> str:
    last = f" to {numbers.spell_ordinal(int(match['last']))}" if match["last"] else ""
    return f"{MONTH_NAMES[match['month'].lower()]} {numbers.spell_ordinal(int(match['day']))}{last}"


def verbalize_day_and_month(match: Match, _: Language) -> str:
    month = MONTH_NAMES[match["month"].lower()]
    return f"{match['the'] or 'the '}{numbers.spell_ordinal(int(match['day']))} of {month}"


def verbalize_fraction(match: Match, _: Language) -> str:
    numerator, denominator = int(match["top"]), int(match["bottom"])
    if numerator >= denominator:
        return match[0]
    part = {2: "half", 4: "quarter"}.get(denominator) or numbers.spell_ordinal(denominator)
    if numerator > 1:
        words = f"{numbers.spell_cardinal(numerator)} {part}s"
    else:
        words = f"a {part}" if match["whole"] and denominator != 8 else f"one {part}"
    return f"{_spell_amount(match['whole'])} and {words}" if match["whole"] else words


def verbalize_price_range(match: Match, _: Language) -> str:
    if "." in match[0]:
        return f"{match['sign']}{match['low']} to {match['sign']}{match['high']}"
    return (
        f"{_spell_amount(match['low'])} to {_spell_amount(match['high'])} {CURRENCIES[match['sign']][0][1]}"
    )


def verbalize_price(match: Match, _: Language) -> str:
    name, subunit = CURRENCIES[match["sign"]]
    integer_part, decimals = _ENGLISH.split_number(match["amount"])
    scale = (match.groupdict().get("scale") or "").strip()
    if scale or len(decimals) > 2:
        return " ".join(
            filter(None, (_spell_amount(match["amount"]), numbers.expand_scale_name(scale), name[1]))
        )
    cents = int(decimals.ljust(2, "0"))
    units_text = (
        f"{numbers.spell_decimal(integer_part, '')} {name[integer_part != '1' and _is_plural(match)]}"
    )
    cents_text = f"{numbers.spell_cardinal(cents)} {subunit[cents != 1]}"
    if not cents:
        return units_text
    if not integer_part.strip("0"):
        return cents_text
    return f"{units_text} and {cents_text}" if cents < 10 else f"{units_text} {numbers.spell_cardinal(cents)}"


def verbalize_time(match: Match, _: Language) -> str:
    hour, minute = int(match["hour"]), int(match["minute"] or 0)
    words = numbers.spell_pair(hour, minute) if minute else numbers.spell_cardinal(hour)
    if meridiem := match.groupdict().get("meridiem"):
        return f"{words} {meridiem[0].upper()}M"
    if minute:
        return words
    return f"{words} o'clock" if 1 <= hour <= 12 else f"{words} hundred hours" if hour else "midnight"


def verbalize_phone_number(match: Match, _: Language) -> str:
    return ("plus " if match[0].startswith("+") else "") + _spell_digit_groups(match[0])


def verbalize_hyphenated_numbers(match: Match, _: Language) -> str:
    low, high = match["low"], match["high"]
    return f"{low} to {high}" if is_range(low, high) else _spell_digit_groups(match[0])


def verbalize_code(match: Match, _: Language) -> str:
    parts = re.findall(r"\d+|[A-Za-z]+", match[0])
    if len(parts) == 2 and parts[1].lower() in MEASURES:
        return f"{parts[0]} {parts[1]}"
    words = []
    for part in parts:
        if not part.isdecimal():
            words += list(part) if part.isupper() and len(part) <= 3 else [part]
        elif len(part) <= 2 and part[0] != "0":
            words.append(numbers.spell_cardinal(int(part)))
        else:
            words.append(numbers.spell_digits(part))
    # Piper reads the letter A as the article, unless a hyphen or a pause follows it.
    spoken = re.sub("^A ", "A-", " ".join(words)).replace("A ", "A, ")
    return spoken + "," if spoken[-1] == "A" and _NEXT_WORD.match(match.string, match.end()) else spoken


def verbalize_decade(match: Match, _: Language) -> str:
    value = int(match[1])
    return (
        re.sub("y$", "ie", numbers.spell_year(value) if value > 99 else numbers.spell_cardinal(value)) + "s"
    )


def verbalize_unit(match: Match, _: Language) -> str:
    return f"{match['amount']} {UNIT_ABBREVIATIONS[match['unit']][_is_plural(match)]}"


def verbalize_number(match: Match, _: Language) -> str:
    digits = match[0]
    if not digits.isdecimal():
        return _spell_amount(digits)
    if len(digits) > MAX_NUMBER_DIGITS or (digits[0] == "0" and len(digits) > 1):
        return _spell_digit_groups(digits)
    value = int(digits)
    following = _NEXT_WORD.match(match.string, match.end())
    if value < 100 or (following and following[1].lower() in MEASURES | {"%"}):
        return numbers.spell_cardinal(value)
    if _CODE_CUE.search(match.string[max(0, match.start() - 30) : match.start()]):
        return _spell_digit_groups(digits)
    if 1900 <= value < 2100:
        return numbers.spell_year(value)
    is_round = value % (100 if value < 10_000 else 1000) == 0 and len(digits) < 10
    return numbers.spell_cardinal(value) if value < 1000 or is_round else _spell_digit_groups(digits)


_DOTTED_ORDINALS = ("cs", "da", "de", "fi", "hu", "is", "lv", "no", "pl", "sk", "sl", "sr", "tr")
_PHONE = r"(?:\+\d|0\d)(?:[ /-]?\d){5,13}|\d{3}(?:[ -]\d{3,4}){2,3}|\d{3}-\d{4}"


def verbalize_foreign_numbers(text: str, language: Language) -> str:
    return _compile_foreign_pattern(language).sub(
        lambda match: _verbalize_foreign_match(match, language) or match[0], text
    )


@cache
def _compile_foreign_pattern(language: Language) -> re.Pattern[str]:
    # Times, dates, ordinals and codes inflect, so they are left to the TTS engine.
    ordinal = r"(?!\d\d?\. \w)" if language.code in _DOTTED_ORDINALS else ""
    return re.compile(
        rf"(?<!\w)(?<!\d[.,:/-]){ordinal}(?:(?P<phone>{_PHONE})|(?:(?P<before>{CURRENCY_SIGN}) ?)?"
        rf"(?P<number>(?>{language.number_pattern}))(?:\s?(?P<after>{CURRENCY_SIGN}))?)(?!\w|[.,:/-]\d)"
    )


def _verbalize_foreign_match(match: re.Match[str], language: Language) -> str | None:
    if language.spell_number(0) is None:
        return None
    if phone := match["phone"]:
        return ("+ " if phone[0] == "+" else "") + _spell_foreign_digits(re.findall(r"\d+", phone), language)
    integer_part, fraction = language.split_number(match["number"])
    sign = match["before"] or match["after"]
    is_digit_string = match[0].isdecimal() and (
        len(integer_part) >= 7 or (len(integer_part) > 1 and integer_part[0] == "0")
    )
    if is_digit_string:
        return _spell_foreign_digits([integer_part], language)
    if len(integer_part + fraction) > MAX_NUMBER_DIGITS:
        return None
    if sign:
        return _spell_foreign_price(sign, int(integer_part), fraction, language)
    if fraction and language.point_word.isalpha():
        return (
            f"{language.spell_number(int(integer_part))} {language.point_word} "
            f"{_spell_foreign_digits([fraction], language)}"
        )
    return None if fraction else language.spell_number(int(integer_part))


def _spell_foreign_digits(groups: list[str], language: Language) -> str:
    parts = (part for group in groups for part in split_digit_groups(group))
    return ", ".join(" ".join(language.spell_number(int(digit)) or digit for digit in part) for part in parts)


def _spell_foreign_price(sign: str, integer_part: int, fraction: str, language: Language) -> str | None:
    if sign not in language.currency_names or len(fraction) > 2:
        return None
    cents = int(fraction.ljust(2, "0"))
    words = language.spell_number(integer_part + cents / 100, to="currency", currency=CURRENCY_CODES[sign])
    if words is None or cents:
        return words
    # Drop "and zero cents".
    ends = [words.rfind(name) + len(name) for name in language.currency_names[sign][0] if name in words]
    return words[: max(ends)] if ends else None


Verbalizer = Callable[[Match, Language], str]
Rule = tuple[re.Pattern[str], Verbalizer]


_NUMBER = rf"(?:{_ENGLISH.number_pattern}|\.\d+)"
_START = r"(?<![\w.])"
_DASH = "[-\u2013]"
_MONTH = "|".join(name.title() for name in MONTH_NAMES)
_DAY = r"(?P<day>3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?\b(?![:.,]\d)"
_CLOCK = r"(?:2[0-3]|[01]?\d)"
MERIDIEM = r"[apAP](?:\. ?)?[mM]\b"


def _compile_rule(pattern: str, verbalize: str | Verbalizer) -> Rule:
    return re.compile(pattern), (lambda match, _: match.expand(verbalize)) if isinstance(
        verbalize, str
    ) else verbalize


# The tokenizer applies these rules too, since these expressions have no simpler canonical form.
TOKENIZER_RULES = (
    _compile_rule(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+", verbalize_email),
    _compile_rule(
        r"(?<![\w-])(?P<year>(?:19|20)\d\d)-(?P<first>\d\d)-(?P<second>\d\d)(?![\w-])", verbalize_numeric_date
    ),
    _compile_rule(
        r"(?<![\w/])(?P<first>\d\d?)/(?P<second>\d\d?)/(?P<year>(?:19|20)?\d\d)(?![\w/])",
        verbalize_numeric_date,
    ),
    _compile_rule(
        r"(?<![\w/.])(?:(?P<whole>\d{1,3}) )?(?P<top>[1-7])/(?P<bottom>[2348])(?![\w/])", verbalize_fraction
    ),
    _compile_rule(
        rf"(?P<sign>{CURRENCY_SIGN})(?P<low>{_NUMBER}){_DASH}(?P=sign)?(?P<high>{_NUMBER})",
        verbalize_price_range,
    ),
    _compile_rule(rf"(?<![^\s(])[-\u2212](?={CURRENCY_SIGN}?\d)(?<!\d .)", "minus "),
    _compile_rule(r"'?\b((?:19|20)?[1-9]0|1900|2000)'?s\b", verbalize_decade),
    _compile_rule(r"\bNo\. ?(?=\d+\b(?! [a-z]))", "number "),
)

# Each rule consumes the digits that it matches, so the most specific come first.
_RULES = (
    *TOKENIZER_RULES,
    _compile_rule(r"# ?(?=\d)", "number "),
    _compile_rule(
        rf"(?P<sign>{CURRENCY_SIGN}) ?(?P<amount>{_NUMBER}){numbers.PRICE_SCALE}?",
        verbalize_price,
    ),
    _compile_rule(rf"{_START}(?P<amount>{_NUMBER}) ?(?P<sign>{CURRENCY_SIGN})", verbalize_price),
    _compile_rule(
        rf"\b(\d\d?(?::\d\d)?(?: ?{MERIDIEM}\.?)?) ?{_DASH} ?(?=\d\d?(?::\d\d| ?{MERIDIEM}))", r"\1 to "
    ),
    _compile_rule(
        rf"{_START}(?P<hour>{_CLOCK})(?:[:.]?(?P<minute>[0-5]\d))? ?(?P<meridiem>{MERIDIEM})"
        r"(?:(?<=\.[mM])\.(?=[,?!;]| [a-z0-9]))?",
        verbalize_time,
    ),
    _compile_rule(
        rf"(?<![\w:])(?P<hour>{_CLOCK}):(?P<minute>[0-5]\d)(?!:?\d)(?:(?<=00) (?:o'clock|hours))?",
        verbalize_time,
    ),
    _compile_rule(rf"\b(?P<month>{_MONTH})\.? {_DAY}(?:{_DASH}(?P<last>\d\d?)\b)?", verbalize_month_and_day),
    _compile_rule(
        rf"(?P<the>\b[Tt]he )?{_START}{_DAY} (?:of )?(?P<month>{_MONTH})\b", verbalize_day_and_month
    ),
    _compile_rule(r"(?<![\w+])\+\d(?:[ .()-]{0,2}\d){6,14}(?!\d)", verbalize_phone_number),
    _compile_rule(
        rf"{_START}(?:1[ .-])?(?:\(\d{{2,5}}\) ?\d{{3,4}}[ .-]?\d{{3,4}}|\d{{3}}\.\d{{3}}\.\d{{4}})\b",
        verbalize_phone_number,
    ),
    _compile_rule(
        rf"{_START}(?:\d+(?:-\d+){{2,}}|(?:\d{{3,6}}|0\d)(?: \d{{3,6}})+|0\d(?: \d\d){{2,}})\b",
        verbalize_phone_number,
    ),
    _compile_rule(
        rf"{_START}(?<!\d,)(?P<low>\d+){_DASH}(?P<high>\d+)(?![.,]?\d)", verbalize_hyphenated_numbers
    ),
    _compile_rule(rf"(?<=[\d%]){_DASH}(?=\d)", " to "),
    _compile_rule(
        r"\b(\d{1,9})(?:st|nd|rd|th|ST|ND|RD|TH)\b", lambda match, _: numbers.spell_ordinal(int(match[1]))
    ),
    _compile_rule(
        rf"{_START}(?P<amount>{_NUMBER}) ?(?P<unit>{'|'.join(UNIT_ABBREVIATIONS)})\b", verbalize_unit
    ),
    _compile_rule(r"(?<!\d[.,])\b(?:[A-Z]{1,3}-\d|[A-Za-z]+\d|\d+[A-Za-z])[A-Za-z\d]*", verbalize_code),
    _compile_rule(r"(?<=\d)(?=[A-Za-z])", " "),
    _compile_rule(r"(?<![\d.])\d+(?:\.\d+){2,}", lambda match, _: match[0].replace(".", " point ")),
    _compile_rule(rf"(?<![\w.])\.\d+|{_ENGLISH.number_pattern}", verbalize_number),
)


def _apply_verbalizer(verbalize: Verbalizer, language: Language, match: Match) -> str:
    return verbalize(match, language)


def verbalize_english_numbers(text: str, language: Language, rules: tuple[Rule, ...] = _RULES) -> str:
    if not re.search(r"[\d@]", text):
        return text
    for pattern, verbalize in rules:
        text = pattern.sub(partial(_apply_verbalizer, verbalize, language), text)
    return text


_PHONEMES = re.compile(r"(\[\[[^\[\]]*\]\])")

# Piper would spell these out letter by letter.
_HUMS = {
    "m+-?h+m+|m+ hm+": "m\u02c8hm\u02d0",
    "mm+-mm+": "\u02c8m\u0294m",
    "hm+": "h\u02c8m\u02d0",
    "mm+": "\u02c8m\u02d0",
    "shh+": "\u0283\u02d0",
}
# Capitals are initials, and after a number "mm" is a length.
_HUM = re.compile(rf"(?<![\w'@.-])(?<!\d )(?![A-Z]{{2}}\b)(?i:({'|'.join(_HUMS)}))(?![\w'@])([.,?!]*)")
_ELONGATED_FILLER = re.compile(r"\b([Uu][hm])[hm]+\b")
_SIGN = re.compile(rf" ?([{''.join(SIGNS)}])( ?(?=\w))?")
# Piper ends the sentence at a title's period.
_TITLE = re.compile(rf"\b({'|'.join(title.title() for title in TITLES)})\.(?= [A-Z])")
_MS = re.compile(r"\bMs(?= [A-Z])")  # Piper would spell it out
_SEPARATED_DATE = re.compile(
    r"(?<![\w.-])([0-3]?\d)([.-])([0-3]?\d)\2((?:19|20)\d\d)(?!\w|[.-]\d)"
)  # 03-05-1985 would be read as a phone number, and 3.5.1985 as a version


def prepare_tts_text(text: str, language: str) -> str:
    """Return the input for Piper. Case, punctuation and `[[ phonemes ]]` are preserved."""
    parts = _PHONEMES.split(text)
    for index in range(0, len(parts), 2):
        subparts = _PHONEMES.split(_HUM.sub(_phonemize_hum, parts[index]))
        subparts[::2] = [_prepare_tts_segment(part, get_language(language)) for part in subparts[::2]]
        parts[index] = "".join(subparts)
    return "".join(parts)


def verbalize_text(text: str, language: Language) -> str:
    """Return `text` with its numeric expressions and symbols spelled out."""
    if not language.is_english:
        return verbalize_foreign_numbers(text, language)
    return _SIGN.sub(_verbalize_sign, verbalize_english_numbers(normalize_unicode(text), language))


def _prepare_tts_segment(text: str, language: Language) -> str:
    if not language.is_english:
        return verbalize_text(text, language)
    text = _MS.sub("Miz", _TITLE.sub(r"\1", _ELONGATED_FILLER.sub(r"\1", text)))
    text = separate_letters(_SEPARATED_DATE.sub(r"\1/\3/\4", normalize_unicode(text)))
    return mark_letter_a(verbalize_text(text, language))


def _phonemize_hum(match: re.Match[str]) -> str:
    phonemes = next(sound for hum, sound in _HUMS.items() if re.fullmatch(hum, match[1], re.IGNORECASE))
    return f"[[ {phonemes}{match[2]} ]]"  # piper drops punctuation that follows a block


def _verbalize_sign(match: re.Match[str]) -> str:
    return f" {SIGNS[match[1]]}" + ("" if match[2] is None else " ")
