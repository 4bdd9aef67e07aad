"""Normalizes the numbers, prices, times and dates among tokens, and enumerates their interpretations.

An interpretation is a key over a span of tokens. A phrase matches a transcript when a chain of the phrase's
interpretations, from its first token to its last, is also a chain in the transcript. A key is a plain word,
or has a type prefix: "=12.5" a value, "#0142" a digit string, "~12.50" units and cents, ":7:30" a time,
"+pickup" a compound.
"""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache

from rig.text.language import MAX_NUMBER_DIGITS, Language, fold_text, parse_word_set
from rig.text.lexicon import CURRENCIES, MONTH_NAMES, NEVER_PREFIXES, SPELLINGS
from rig.text.numbers import (
    DIGIT_WORDS,
    NUMBER_WORDS,
    REPEAT_COUNTS,
    SCALES,
    may_start_number,
    parse_foreign_number,
    parse_number,
)
from rig.text.tokenizer import (
    Gap,
    Rewrite,
    Token,
    TokenKind,
    create_token,
    get_following_text,
    get_token,
    is_quantity,
)

_STARTS_NUMBER = NUMBER_WORDS | {"a", "oh", "o", *REPEAT_COUNTS}
_MAX_NAME_WORDS = 24  # words


def rewrite_english_number(tokens: list[Token], index: int, _: Language) -> Rewrite:
    word = tokens[index].text
    if word not in _STARTS_NUMBER:
        return None
    before = get_token(tokens, index - 1)
    if word in SCALES and (before.kind is not TokenKind.WORD or before.text in (*DIGIT_WORDS, "half")):
        return None  # the scale multiplies the preceding number
    if word in REPEAT_COUNTS:
        digit = DIGIT_WORDS.get(get_following_text(tokens, index))
        if digit is None or is_quantity(tokens, index + 1):
            return None
        return [create_token(TokenKind.NUMBER, digit) for _ in range(REPEAT_COUNTS[word])], 2
    if word in ("oh", "o"):
        return ([create_token(TokenKind.NUMBER, 0, word)], 1) if _is_oh_zero(tokens, index) else None
    words = _collect_number_words(tokens, index)
    if _follows_point(tokens, index):
        words = words[: 1 if word in DIGIT_WORDS else 2]  # leaves the scale of "one point five million"
    elif before.text == "a" and words[1:2] == ["second"]:
        words = words[:1]  # "a thirty second wait"
    value, token_count, is_ordinal = parse_number(words)
    scales = [word for word in words[:token_count] if word in SCALES]
    return (
        ([create_token(TokenKind.ORDINAL if is_ordinal else TokenKind.NUMBER, value, *scales)], token_count)
        if token_count
        else None
    )


def rewrite_foreign_number(tokens: list[Token], index: int, language: Language) -> Rewrite:
    if not may_start_number(tokens[index].text, language):
        return None
    words = _collect_number_words(tokens, index)[:12]
    for token_count in range(len(words), 0, -1):
        if digits := parse_foreign_number("".join(words[:token_count]), language):
            return [create_token(TokenKind.NUMBER, digits)], token_count
    return None


def rewrite_decimal(tokens: list[Token], index: int, language: Language) -> Rewrite:
    """Join "twelve point five", "two and a half" and "1.5 million"."""
    kind, text, end = tokens[index].kind, tokens[index].text, index + 1
    if kind not in (TokenKind.NUMBER, TokenKind.DECIMAL) or len(text) > MAX_NUMBER_DIGITS:
        return None
    point = "point" if language.is_english else fold_text(language.point_word, language)
    if kind is TokenKind.NUMBER and get_following_text(tokens, index, 3) == "and a half":
        text, end = f"{text}.5", index + 4
    elif kind is TokenKind.NUMBER and point and get_following_text(tokens, index) == point:
        last = end
        while get_token(tokens, last + 1).kind is TokenKind.NUMBER and tokens[last + 1].gap <= Gap.SPACE:
            last += 1
        if last > end:
            text, end = f"{text}.{''.join(token.text for token in tokens[end + 1 : last + 1])}", last + 1
    if (scale := get_following_text(tokens, end - 1)) in SCALES:
        text, end = f"{(Decimal(text) * SCALES[scale]).normalize():f}", end + 1
    return (
        ([create_token(TokenKind.DECIMAL if "." in text else TokenKind.NUMBER, text)], end - index)
        if end > index + 1
        else None
    )


def _collect_number_words(tokens: list[Token], index: int) -> list[str]:
    words = [tokens[index].text]
    for token in tokens[index + 1 : index + _MAX_NAME_WORDS]:
        # "One thousand, two hundred" is one number.
        if token.gap > (Gap.PAUSE if SCALES.get(words[-1], 0) > 100 else Gap.SPACE):
            break
        words.append(token.text)
    return words


def _follows_point(tokens: list[Token], index: int) -> bool:
    earliest = max(0, index - 3)
    while index > earliest and tokens[index].gap <= Gap.SPACE and tokens[index - 1].text in DIGIT_WORDS:
        index -= 1
    return get_token(tokens, index - 1).text == "point" and get_token(tokens, index - 2).text in NUMBER_WORDS


def _is_oh_zero(tokens: list[Token], index: int) -> bool:
    before, after = get_token(tokens, index - 1), get_token(tokens, index + 1)
    follows = before.text in NUMBER_WORDS or before.text in (*DIGIT_WORDS, "point") or before.text.isdecimal()
    precedes = after.text in DIGIT_WORDS or after.text.isdecimal()
    if follows and tokens[index].gap <= Gap.SPACE:
        return after.text != "clock"
    return precedes and after.gap <= (Gap.PAUSE if follows else Gap.SPACE)


DAYPARTS = {"in the morning": "am", "in the afternoon": "pm", "in the evening": "pm"}
_AND = parse_word_set("and und et e y con com en och og")
_MINUTES_FROM_HOUR = {"half past": 30, "quarter past": 15, "quarter after": 15, "quarter to": -15}


def normalize_tokens(tokens: list[Token], language: Language) -> list[Token]:
    if not language.is_english:
        tokens = apply_rule(tokens, language, rewrite_foreign_number)
    elif not NUMBER_WORDS.isdisjoint([token.text for token in tokens]):
        tokens = apply_rule(tokens, language, rewrite_english_number)
    currencies = _get_currency_words(language)
    if all(token.kind is TokenKind.WORD and token.text not in currencies for token in tokens):
        return tokens
    for token in tokens:
        if currencies.get(token.text, "cent") != "cent":
            token.kind, token.text, token.source_words = (
                TokenKind.CURRENCY,
                currencies[token.text],
                (token.text,),
            )
    for rule in (
        (rewrite_decimal, _rewrite_price, rewrite_time_or_day)
        if language.is_english
        else (rewrite_decimal, _rewrite_price)
    ):
        tokens = apply_rule(tokens, language, rule)
    return tokens


def parse_number_pair(group: list[Token]) -> tuple[str, str] | None:
    """Read "seven thirty" or "twelve oh five" as the two halves of a time or a price."""
    if len(group) not in (2, 3) or any(token.kind is not TokenKind.NUMBER for token in group):
        return None
    second = "".join(token.text for token in group[1:])
    if len(second) != 2 or (len(group) == 3 and second[0] != "0"):
        return None
    return group[0].text, second


def apply_rule(
    tokens: list[Token], language: Language, rule: Callable[[list[Token], int, Language], Rewrite]
) -> list[Token]:
    result: list[Token] = []
    index = 0
    while index < len(tokens):
        first = tokens[index]
        if rewrite := rule(tokens, index, language):
            rewrite[0][0].gap, rewrite[0][0].optional_prefix = first.gap, first.optional_prefix
            result += rewrite[0]
            index += rewrite[1]
        else:
            result.append(first)
            index += 1
    return result


@cache
def _get_currency_words(language: Language) -> dict[str, str]:
    """Map each currency name to its sign, and each subunit name to "cent"."""
    names = CURRENCIES if language.is_english else language.currency_names
    words = {"buck": "$", "bucks": "$", "quid": "£"} if language.is_english else {"euro": "€", "euros": "€"}
    for sign, (units, subunits) in names.items():
        words |= {fold_text(name, language): sign for name in units}
        words |= {fold_text(name, language): "cent" for name in subunits}
    return words


def _rewrite_price(tokens: list[Token], index: int, language: Language) -> Rewrite:
    """Rewrite a price as an amount and a currency, or as a count of cents if it is below one unit."""
    amount, currency = tokens[index], get_token(tokens, index + 1)
    if currency.kind is not TokenKind.CURRENCY or currency.gap > Gap.SPACE:
        return None
    integer_part, _, fraction = (
        "1" if amount.text == "a" and language.is_english else amount.text
    ).partition(".")
    if not integer_part.isdecimal() or amount.kind is TokenKind.ORDINAL or len(fraction) > 2:
        return None
    cents, end = (
        (fraction.ljust(2, "0"), index + 2) if fraction else _parse_cents(tokens, index + 2, language)
    )
    currency.source_words += tuple(
        token.text for token in tokens[index + 2 : end] if token.kind is TokenKind.WORD
    )[-1:]
    if cents == "00":
        return [create_token(TokenKind.NUMBER, integer_part, *amount.source_words), currency], end - index
    if integer_part == "0" and language.is_english:
        subunit = CURRENCIES[currency.text][1][cents != "01"]
        return [
            create_token(TokenKind.NUMBER, int(cents), f"0.{cents}"),
            create_token(TokenKind.WORD, subunit),
        ], end - index
    return [create_token(TokenKind.DECIMAL, f"{integer_part}.{cents}"), currency], end - index


def _parse_cents(tokens: list[Token], start: int, language: Language) -> tuple[str, int]:
    """Return the cents that follow "twelve dollars", and their end index."""
    index = start + (get_token(tokens, start).text in _AND)
    number, gap = get_token(tokens, index), get_token(tokens, start).gap
    if (
        number.kind is not TokenKind.NUMBER
        or len(number.text) > 2
        or gap > Gap.PAUSE
        or number.optional_prefix
    ):
        return "00", start
    cents = number.text
    if cents == "0" and re.fullmatch(r"\d", get_following_text(tokens, index)):
        cents, index = cents + tokens[index + 1].text, index + 1
    following = get_following_text(tokens, index)
    if _get_currency_words(language).get(following) == "cent":
        return cents.zfill(2), index + 2
    # After a sign or an "and", a number followed by a word is a quantity: "$5 and 10 wings".
    is_count = following and (not tokens[start - 1].source_words or tokens[start].text in _AND)
    if gap > Gap.SPACE or is_count or is_quantity(tokens, index) or (following and len(cents) == 1):
        return "00", start
    return cents.zfill(2), index + 1


def rewrite_time_or_day(tokens: list[Token], index: int, _: Language) -> Rewrite:
    first = tokens[index]
    if first.kind is TokenKind.WORD:
        return _rewrite_relative_time(tokens, index) if first.text in ("half", "quarter") else None
    if first.kind is TokenKind.NUMBER and _is_day(tokens, index):
        return [create_token(TokenKind.ORDINAL, int(first.text), first.text)], 1
    for token_count in (3, 2, 1):
        group = tokens[index : index + token_count]
        if len(group) < token_count or any(
            token.gap > Gap.SPACE or _ends_range(token) for token in group[1:]
        ):
            continue
        time_text = ":".join(parse_number_pair(group) or ()) if token_count > 1 else first.text
        time = re.fullmatch(r"(2[0-3]|[01]?\d)(?:[:.]?([0-5]\d))?", time_text)
        if time is None or first.kind is TokenKind.ORDINAL:
            continue
        clock, following = (
            f"{int(time[1])}:{time[2] or '00'}",
            get_following_text(tokens, index + token_count - 1, 3),
        )
        if match := re.match(r"(oclock|o clock)\b", following):
            return [create_token(TokenKind.CLOCK, clock, "oclock")], token_count + len(match[1].split())
        if following.startswith("hours") and len(time_text) == 4 and "hundred" in first.source_words:
            return [create_token(TokenKind.CLOCK, clock, time_text), tokens[index + 1]], token_count + 1
        if following in DAYPARTS or re.match(r"[ap] ?m\b", following):
            return [create_token(TokenKind.CLOCK, clock)], token_count
    return None


def _ends_range(token: Token) -> bool:
    """Distinguish the range "7-10 pm" from the time "7-30 pm"."""
    return bool(token.optional_prefix) and token.text in ("10", "11", "12")


def _rewrite_relative_time(tokens: list[Token], index: int) -> Rewrite:
    minutes = _MINUTES_FROM_HOUR.get(f"{tokens[index].text} {get_following_text(tokens, index)}")
    hour = get_token(tokens, index + 2)
    if minutes is None or hour.kind is not TokenKind.NUMBER or not re.fullmatch(r"[1-9]|1[0-2]", hour.text):
        return None
    clock = f"{(int(hour.text) - (minutes < 0)) or 12}:{minutes % 60}"
    return [create_token(TokenKind.CLOCK, clock, tokens[index].text)], 3


def _is_day(tokens: list[Token], index: int) -> bool:
    day, following = tokens[index].text, get_following_text(tokens, index)
    if not re.fullmatch(r"3[01]|[12]\d|0?[1-9]", day) or is_quantity(tokens, index):
        return False
    if following in MONTH_NAMES:
        return True
    starts_year = day in ("19", "20") and following.isdecimal() and len(following) <= 2
    month = get_token(tokens, index - 1).text
    is_dotted = tokens[index].gap is Gap.SENTENCE and len(month) <= 4 and month not in ("may", "june", "july")
    return month in MONTH_NAMES and (tokens[index].gap <= Gap.SPACE or is_dotted) and not starts_year


Interpretation = tuple[int, int, str]  # start index, exclusive end index, key

_MAX_DIGIT_GROUPS = 20  # of one digit string; the bound keeps the work linear
_MAX_COMPOUND_PARTS = 12  # of one hyphenated or spelled-out word


def interpret_tokens(tokens: list[Token], language: Language, *, is_phrase: bool) -> Iterator[Interpretation]:
    """`is_phrase` selects the asymmetric rules: a transcript may be more specific than the phrase."""
    is_english = language.is_english
    has_numbers = False
    for index, token in enumerate(tokens):
        if token.kind is TokenKind.WORD:
            yield index, index + 1, token.text
            if is_phrase:
                yield index, index + 1, "+" + token.text
            if is_english and token.text in SPELLINGS:
                yield from ((index, index + 1, word) for word in SPELLINGS[token.text])
            # Only one side of a match is joined, or "an ice" would match "a nice".
            for end, joined in _find_compounds(tokens, index, is_english):
                yield index, end, joined if is_phrase else "+" + joined
                if is_english and joined in SPELLINGS:
                    yield index, end, SPELLINGS[joined][0]
            if token.text in ("noon", "midnight"):
                yield index, index + 1, ":12:00pm" if token.text == "noon" else ":0:00"
        else:
            has_numbers = True
            yield from _interpret_numeric_token(tokens, index, is_phrase)
        if not is_phrase and token.source_words:
            yield from (
                (index, index + 1, "=" + word if word[0].isdecimal() else word) for word in token.source_words
            )
    if has_numbers:
        for groups in _group_digit_strings(tokens):
            yield from _interpret_digit_groups(tokens, groups, is_phrase)


def _find_compounds(tokens: list[Token], index: int, is_english: bool) -> list[tuple[int, str]]:
    joined = previous = tokens[index].text
    compounds = []
    for end in range(index + 1, min(index + _MAX_COMPOUND_PARTS, len(tokens))):
        token = tokens[end]
        is_spelled_out = len(previous) == len(token.text) == 1
        max_gap = Gap.PAUSE if is_spelled_out else Gap.SPACE
        if token.kind is not TokenKind.WORD or token.gap > max_gap or token.gap is Gap.CONTRACTION:
            break
        is_compound = is_spelled_out or token.gap is Gap.HYPHEN
        if not is_compound and (
            end > index + (1 if is_english else 2) or (is_english and previous in NEVER_PREFIXES)
        ):
            break
        joined, previous = joined + token.text, token.text
        compounds.append((end + 1, joined))
    return compounds


def _interpret_numeric_token(tokens: list[Token], index: int, is_phrase: bool) -> Iterator[Interpretation]:
    token = tokens[index]
    if token.kind is TokenKind.CURRENCY:
        yield index, index + 1, token.text
        if token.text == "£" and token.source_words:  # the word is also a weight
            yield from ((index, index + 1, word) for word in CURRENCIES["£"][0])
    elif token.kind is TokenKind.ORDINAL:
        yield index, index + 1, f"{token.text}th"
        yield from _interpret_date(tokens, index)
    elif token.kind is TokenKind.CLOCK:
        yield from _interpret_time(tokens, index, is_phrase)
    elif token.kind is TokenKind.DECIMAL:
        yield index, index + 1, "=" + token.text.rstrip("0").rstrip(".")
        integer_part, fraction = token.text.split(".")
        if len(fraction) == 2:
            yield from _interpret_number_pair(tokens, index, index + 1, integer_part, fraction, is_phrase)
    elif (
        is_phrase
        and get_following_text(tokens, index) in ("cent", "cents", "penny", "pence")
        and len(token.text) <= 2
    ):
        yield index, index + 2, f"unnamed~0.{token.text.zfill(2)}"


def _interpret_number_pair(
    tokens: list[Token], index: int, end: int, first: str, second: str, is_phrase: bool
) -> Iterator[Interpretation]:
    yield index, end, f"~{first}.{second}"
    if not is_quantity(tokens, end - 1):
        yield index, end, f":{first}:{second}"
        if not is_phrase:
            yield index, end, f"unnamed~{first}.{second}"
    elif is_phrase and tokens[end].kind is TokenKind.CURRENCY:
        # Speakers may omit the currency ("twelve fifty"), but a different currency must not match.
        yield index, end + 1, f"unnamed~{first}.{second}"


def _interpret_time(tokens: list[Token], index: int, is_phrase: bool) -> Iterator[Interpretation]:
    hour, minutes = tokens[index].text.split(":")
    yield index, index + 1, f":{hour}:{minutes}"
    if minutes == "00" and not is_phrase:
        yield index, index + 1, f"={hour}"
    following = get_following_text(tokens, index, 3)
    if following in DAYPARTS:
        meridiem, end = DAYPARTS[following], index + 4
    elif match := re.match(r"([ap]) ?m\b|hours\b", following):
        meridiem, end = f"{match[1]}m" if match[1] else "", index + 1 + len(match[0].split())
    else:
        return
    yield index, end, f":{hour}:{minutes}{meridiem}"
    if meridiem == "pm" and int(hour) < 12:
        yield index, end, f":{int(hour) + 12}:{minutes}"
    elif meridiem == "am" and hour == "12":
        yield index, end, f":0:{minutes}"


def _interpret_date(tokens: list[Token], index: int) -> Iterator[Interpretation]:
    day = tokens[index].text
    start = index - (get_token(tokens, index - 1).text == "the")
    if month := MONTH_NAMES.get(get_token(tokens, start - 1).text):
        yield start - 1, index + 1, f"{month} {day}"
    end = index + 1 + (get_following_text(tokens, index) == "of")
    if month := MONTH_NAMES.get(get_following_text(tokens, end - 1)):
        yield from ((first, end + 1, f"{month} {day}") for first in {start, index})


def _group_digit_strings(tokens: list[Token]) -> Iterator[list[range]]:
    """Yield each run of numbers as its groups. A match cannot start or end in a group: "four oh seven"."""
    groups: list[range] = []
    for index, token in enumerate(tokens):
        if token.kind is not TokenKind.NUMBER:
            continue
        if groups and (groups[-1].stop != index or token.gap is Gap.SENTENCE or is_quantity(tokens, index)):
            yield groups
            groups = []
        is_short = len(token.text) <= 2 and len(get_token(tokens, index - 1).text) <= 2
        if groups and is_short and token.gap <= Gap.SPACE and not token.optional_prefix:
            groups[-1] = range(groups[-1].start, index + 1)
        else:
            groups.append(range(index, index + 1))
    if groups:
        yield groups


def _interpret_digit_groups(
    tokens: list[Token], groups: list[range], is_phrase: bool
) -> Iterator[Interpretation]:
    digits = ["".join(tokens[index].text for index in group) for group in groups]
    # A match may end mid-run only beside a group of 3 or more digits: "4, 0, 7" is not in "4, 0, 7, 1".
    is_boundary = [
        group_index in (0, len(groups)) or max(map(len, digits[group_index - 1 : group_index + 1])) > 2
        for group_index in range(len(groups) + 1)
    ]
    for group_index, group in enumerate(groups):
        if len(group) == 1:
            yield group.start, group.stop, "=" + digits[group_index]
        elif pair := parse_number_pair(tokens[group.start : group.stop]):
            yield from _interpret_number_pair(tokens, group.start, group.stop, *pair, is_phrase)
        if (
            len(group) > 1 or get_token(tokens, group.stop).kind is not TokenKind.CURRENCY
        ):  # 12 50 is not $1,250
            yield group.start, group.stop, "#" + digits[group_index]
        if len(group) == 2:
            yield group.start, group.stop, f"#{tokens[group.start].text},{tokens[group.start + 1].text}"
        joined = digits[group_index]
        for last in range(
            group_index + 1,
            min(group_index + _MAX_DIGIT_GROUPS, len(groups)) if is_boundary[group_index] else 0,
        ):
            joined += digits[last]
            if is_boundary[last + 1] and len(joined) > 2:  # "press 1, 2 or 3" does not say twelve
                yield group.start, groups[last].stop, "#" + joined
            if last == group_index + 1 and len(group) == len(groups[last]) == 1:
                yield group.start, groups[last].stop, f"#{digits[group_index]},{digits[last]}"
