"""Splits text into sentences, words, editable source spans (`TextSpan`) and tokens for matching."""

import re
import unicodedata
from bisect import bisect_left
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cache, lru_cache
from itertools import accumulate

from rig.text.language import CURRENCY_SIGN, WORD, Language, fold_text, normalize_unicode
from rig.text.lexicon import CONTRACTIONS, MEASURES, SIGNS
from rig.text.numbers import PRICE_SCALE, SCALES, expand_scale_name, parse_foreign_number, parse_number
from rig.text.verbalizer import MERIDIEM, TOKENIZER_RULES, is_range, verbalize_english_numbers

_SPAN_PATTERN = re.compile(
    rf"(?P<fixed>\[\[[^\[\]]*\]\]|[&%@+=/#*°¢]|{CURRENCY_SIGN}(?!\d))"
    # Prices, times, codes and addresses.
    rf"|(?:{CURRENCY_SIGN}|(?<!\w)[-.]|[A-Za-z][A-Za-z.+_-]{{0,63}})?(?:\d|@\w)(?:[.,:/@'-]?[\dA-Za-z])*"
    rf"|(?:{WORD})(?:[-.\u2019\u2010\u2011](?:{WORD}))*"
)
_MAX_NUMBER_WORDS = 12


@dataclass(frozen=True)
class TextSpan:
    start: int
    end: int
    key: str
    """The case-folded text."""
    is_fixed: bool = False
    """A phoneme block or a symbol, which must not be edited."""
    is_number: bool = False
    digits: str = ""
    """The digits of a stand-alone integer; otherwise empty."""


def split_spans(text: str, language: Language) -> list[TextSpan]:
    words = [
        TextSpan(*match.span(), fold_text(match[0], language), is_fixed=bool(match["fixed"]))
        for match in _SPAN_PATTERN.finditer(text)
    ]
    spans, index = [], 0
    while index < len(words):
        run = _take_until_punctuation(text, words[index : index + _MAX_NUMBER_WORDS])
        word_count, digits = _read_leading_number(run, language)
        if word_count:
            start, end = run[0].start, run[word_count - 1].end
            spans.append(
                TextSpan(start, end, fold_text(text[start:end], language), is_number=True, digits=digits)
            )
        else:
            spans.append(words[index])
        index += word_count or 1
    return spans


def _take_until_punctuation(text: str, words: list[TextSpan]) -> list[TextSpan]:
    """Return the words before the first punctuation mark."""
    ends = (
        index for index in range(1, len(words)) if text[words[index - 1].end : words[index].start].strip()
    )
    return words[: next(ends, len(words))]


def _read_leading_number(run: list[TextSpan], language: Language) -> tuple[int, str]:
    """Return the word count of the leading number, and its digits if it can be read digit by digit."""
    first = run[0].key
    if run[0].is_fixed:
        return 0, ""
    if re.search(r"\d", first):
        is_integer = re.fullmatch(language.number_pattern, first) and not language.split_number(first)[1]
        return 1, language.split_number(first)[0] if is_integer else ""
    parts = [word.key.split("-") for word in run]
    if language.is_english:
        value, word_count, is_ordinal = parse_number([part for word in parts for part in word])
        counts = list(accumulate(map(len, parts)))
        # "A few hundred" and "half a million" have no digits, nor has "twenty-odd".
        has_digits = word_count in counts and not is_ordinal and first != "a" and first not in SCALES
        return (
            (bisect_left(counts, word_count) + 1, str(value) if has_digits else "") if word_count else (0, "")
        )
    for word_count in range(len(run), 0, -1):
        if digits := parse_foreign_number(
            "".join(part for word in parts[:word_count] for part in word), language
        ):
            return word_count, digits
    return int(first.isnumeric()), ""  # Han numerals, which num2words may not know


_FULL_WIDTH_TERMINATORS = "\u3002\uff01\uff1f"
"""Full-width sentence terminators, which Chinese and Japanese do not follow with a space."""
SENTENCE_TERMINATOR = re.compile(f"[.!?{_FULL_WIDTH_TERMINATORS}]")
SENTENCE_BOUNDARY = re.compile(rf"(?s)(?<=.[.!?])\s+|(?<=.[{_FULL_WIDTH_TERMINATORS}])")
UNAMBIGUOUS_SENTENCE_BOUNDARY = re.compile(r"(?<=[a-z]{3}[.!?])\s+(?=[A-Z])")
"""Excludes the period after a title or an initial."""


def split_words(text: str) -> list[str]:
    """Return the case-folded alphanumeric runs of `text`. The ids of reported cases hash this output."""
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold())


def split_sentences(text: str) -> list[str]:
    return list(filter(None, map(str.strip, SENTENCE_BOUNDARY.split(text))))


class TokenKind(Enum):
    WORD = auto()
    NUMBER = auto()  # "4071", "007"
    DECIMAL = auto()  # "12.50"
    ORDINAL = auto()  # "21"
    CLOCK = auto()  # "7:30"
    CURRENCY = auto()  # "$"


class Gap(IntEnum):
    CODE = auto()  # inside "A17": a phrase neither starts nor ends here
    CONTRACTION = auto()  # inside "isn't": a phrase may start here, but not end
    HYPHEN = auto()
    SPACE = auto()
    PAUSE = auto()
    SENTENCE = auto()


@dataclass(slots=True)
class Token:
    kind: TokenKind
    text: str
    gap: Gap
    optional_prefix: str = ""  # an optional spoken word before the token: "to" in 10-15, "number" in #4
    source_words: tuple[str, ...] = ()  # merged source words that a phrase can still match: "o'clock"


# The replacement tokens and the number of tokens that they replace. None if the rule does not apply.
Rewrite = tuple[list[Token], int] | None

END_TOKEN = Token(TokenKind.WORD, "", Gap.SENTENCE)
_PREFIX_WORDS = {"#": "number", "+": "plus"}
_NUMERIC_HINT = re.compile(r"[\d@]")


def get_token(tokens: list[Token], index: int) -> Token:
    return tokens[index] if 0 <= index < len(tokens) else END_TOKEN


def get_following_text(tokens: list[Token], index: int, count: int = 1) -> str:
    """Return up to `count` tokens that follow without a pause, joined by spaces."""
    texts = []
    for token in tokens[index + 1 : index + 1 + count]:
        if token.gap > Gap.SPACE:
            break
        texts.append(token.text)
    return " ".join(texts)


def is_quantity(tokens: list[Token], index: int) -> bool:
    following = get_token(tokens, index + 1)
    return following.gap <= Gap.SPACE and (following.kind is TokenKind.CURRENCY or following.text in MEASURES)


def create_token(kind: TokenKind, text: object, *source_words: str) -> Token:
    return Token(kind, str(text), Gap.SPACE, source_words=source_words)


@cache
def _compile_token_pattern(language: Language) -> re.Pattern[str]:
    number = language.number_pattern
    return re.compile(
        rf"(?P<meridiem>{MERIDIEM}(?<=[. ]m))|(?P<word>{WORD})"
        rf"|(?P<sign>{CURRENCY_SIGN}) ?(?P<price>{number}|\.\d+){PRICE_SCALE}?"
        r"|(?P<clock>(?:2[0-4]|[01]?\d):[0-5]\d)(?!\d)"
        r"|(?P<dotted>\d+(?:\.\d+){2,})(?<!\.\d{3})"
        r"|(?P<ordinal>\d+)(?:st|nd|rd|th)\b"
        rf"|(?P<number>{number}|(?<![\w.])\.\d+)|(?P<symbol>{CURRENCY_SIGN}|[{''.join(SIGNS)}])"
    )


@lru_cache(maxsize=512)
def _classify_gap(separator: str) -> Gap:
    if separator == "-":
        return Gap.HYPHEN
    if re.search("[.!?;\n\u3002\u0964]", separator):
        return Gap.SENTENCE
    return Gap.PAUSE if re.search("[,:/\u2014\u3001-]", separator) else Gap.SPACE


def tokenize(text: str, language: Language) -> list[Token]:
    if language.is_english and (not text.isascii() or _NUMERIC_HINT.search(text)):
        text = verbalize_english_numbers(normalize_unicode(text), language, TOKENIZER_RULES)
    text = fold_text(text, language)
    contractions = CONTRACTIONS if language.is_english else {}
    tokens: list[Token] = []
    end = 0
    for match in _compile_token_pattern(language).finditer(text):
        separator, end = text[end : match.start()], match.end()
        gap = Gap.SPACE if separator == " " else _classify_gap(separator)
        word = match["word"]
        if word is None:
            tokens += _tokenize_numeric_expression(
                match, separator, gap, get_token(tokens, len(tokens) - 1), language
            )
        elif word in contractions:
            first, second = contractions[word]
            tokens += Token(TokenKind.WORD, first, gap), Token(TokenKind.WORD, second, Gap.CONTRACTION)
        elif "'" in word:
            tokens += _tokenize_apostrophe_word(word, gap, language)
        else:
            if word == "not" and gap is Gap.SPACE and tokens and tokens[-1].text == "can":
                gap = Gap.CONTRACTION
            elif not separator and tokens and tokens[-1].kind is TokenKind.NUMBER and _is_code_part(word):
                gap = Gap.CODE
            elif separator == "." and tokens:  # "O.K.", "example.com"
                tokens.append(
                    Token(TokenKind.WORD, word, Gap.HYPHEN if len(word) == 1 else gap, optional_prefix="dot")
                )
                continue
            tokens.append(Token(TokenKind.WORD, word, gap))
    return tokens


def _is_code_part(word: str) -> bool:
    return word.isascii() and word not in MEASURES and word not in ("am", "pm", "p", "h")


def _tokenize_apostrophe_word(word: str, gap: Gap, language: Language) -> list[Token]:
    if language.code not in ("fr", "it", "ca"):
        return [Token(TokenKind.WORD, word.replace("'", ""), gap)]
    # An elided article is a separate token, so that "addition" matches "l'addition".
    return [
        Token(TokenKind.WORD, part, Gap.HYPHEN if index else gap)
        for index, part in enumerate(word.split("'"))
    ]


def _create_numeral_token(numeral: str, gap: Gap, language: Language) -> Token:
    integer_part, fraction = language.split_number(numeral)
    if fraction:
        return Token(TokenKind.DECIMAL, f"{integer_part.lstrip('0') or 0}.{fraction}", gap)
    return Token(TokenKind.NUMBER, integer_part, gap)


def _tokenize_numeric_expression(
    match: re.Match[str], separator: str, gap: Gap, previous: Token, language: Language
) -> list[Token]:
    if match["meridiem"]:
        return [Token(TokenKind.WORD, match[0][0] + "m", gap)]
    if symbol := match["symbol"]:
        return [
            Token(TokenKind.WORD, SIGNS[symbol], gap)
            if symbol in SIGNS
            else Token(TokenKind.CURRENCY, symbol, gap)
        ]
    if match["price"]:
        scale = expand_scale_name(match["scale"] or "")
        scales = [Token(TokenKind.WORD, scale, Gap.SPACE)] if scale else []
        amount = _create_numeral_token(match["price"], max(gap, Gap.PAUSE), language)
        return [amount, *scales, Token(TokenKind.CURRENCY, match["sign"], Gap.SPACE)]
    if match["ordinal"]:
        tokens = [Token(TokenKind.ORDINAL, match["ordinal"].lstrip("0"), gap)]
    elif match["clock"]:
        tokens = [Token(TokenKind.CLOCK, match[0].removeprefix("0") if len(match[0]) == 5 else match[0], gap)]
    elif match["dotted"]:
        groups = match[0].split(".")
        tokens = [
            Token(TokenKind.NUMBER, group, Gap.HYPHEN if index else gap) for index, group in enumerate(groups)
        ]
    else:
        tokens = [_create_numeral_token(match[0], gap, language)]
    first = tokens[0]
    if (
        not separator
        and previous is not END_TOKEN
        and previous.kind is TokenKind.WORD
        and _is_code_part(previous.text)
    ):
        first.gap = Gap.CODE
    elif separator.strip(". ") == "-" and previous is not END_TOKEN and _may_be_range(previous, first, match):
        first.optional_prefix = "to"
    else:
        first.optional_prefix = _PREFIX_WORDS.get(separator.rstrip()[-1:], "")
    return tokens


def _may_be_range(low: Token, high: Token, match: re.Match[str]) -> bool:
    if low.kind is not TokenKind.NUMBER or high.kind is not TokenKind.NUMBER:
        return low.kind is not TokenKind.WORD or low.text in ("am", "pm", "percent")
    following = match.string[match.end() : match.end() + 6]
    if re.match(rf" ?{MERIDIEM}", following):
        return True
    in_longer_chain = low.gap is Gap.HYPHEN or re.match(r"-\d", following)
    return not in_longer_chain and ("," in match[0] or is_range(low.text, high.text))
