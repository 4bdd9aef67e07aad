"""Locates the numbers in a conversation, joins them across turns, and classifies them by context.

This runs on every imported call, so it finds character spans and skips the slower normalization that phrase
matching does.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from rig.record.turn import RedactionPlaceholder
from rig.text.language import CURRENCY_CODES, get_language, parse_word_set
from rig.text.lexicon import MONTH_NAMES
from rig.text.matching import DIGIT_HOMOPHONES
from rig.text.numbers import get_number_names, read_digit_groups


class RedactionSpan(NamedTuple):
    """A character range of one utterance. An empty range leaves the text, and masks only the audio."""

    utterance_index: int
    start: int
    end: int
    placeholder: RedactionPlaceholder


def redact_text(text: str, spans: Iterable[RedactionSpan], offset: int = 0) -> str:
    """`offset` is the position of `text` within the utterance that `spans` refer to."""
    parts: list[str] = []
    position = 0
    for span in sorted(spans):
        start, end = span.start - offset, span.end - offset
        if end > position and start < len(text):
            if start >= position or not parts:
                parts += [text[position : max(0, start)], span.placeholder]
            position = end
    return "".join([*parts, text[position:]])


NumberFormat = Literal["bare", "date", "amount"]
"""An amount is a price, a quantity, a time of day or an alphanumeric id."""

CURRENCY_SIGNS = tuple(CURRENCY_CODES)

_DIGIT = re.compile(r"\d")
_JOINED_DIGITS = re.compile(r"w(\d{1,5})|[a-z]{1,4}(\d{11,})|(\d{11,})[a-z]{1,4}")
_WORD = re.compile(r"\w+")
_MISRECOGNIZED_DIGITS = DIGIT_HOMOPHONES | {"tree": "3", "free": "3", "fore": "4", "sex": "6"}
"""These count as digits only between other digits."""
_FILLERS = parse_word_set(
    "uh um er erm ah eh hmm mm and then dash hyphen slash space sorry no okay ok yeah like a"
)
_MAX_FILLERS = 3
_MONTH_BEFORE = re.compile(rf"\b(?:{'|'.join(MONTH_NAMES)})\b[.,]? (?:of |the )?$", re.IGNORECASE)
_DATE = re.compile(r"(?:(?:19|20)\d\d([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:19|20)?\d\d)(?:[ T][\d:.]+)?")
_PACKED_DATE = re.compile(r"20\d\d(?:0\d|1[012])[0-3]\d")
_AMOUNT = re.compile(r"\d{1,3}(?:,?\d{3})?[.,]\d\d?|\d{1,3}\.\d+|\d\d?(?::\d\d){1,2}(?:\.\d+)?")
_UNIT = re.compile(
    r"[ -]?(?:[%€£]|(?:dollar|buck|cent|pound|euro|rupee|percent|point|mile|second|minute|hour|day|week|month"
    r"|year|digit|item|[ap]\.?m|usd|eur|gbp)s?\b)",
    re.IGNORECASE,
)


@dataclass(slots=True)
class NumberMatch:
    """Consecutive digits, separated by no more than a pause or fillers."""

    start: int
    end: int
    groups: list[str]
    format: NumberFormat = "bare"

    @property
    def digits(self) -> str:
        return "".join(self.groups)


def find_numbers(text: str, language: str) -> list[NumberMatch]:
    names = get_number_names(get_language(language), lenient=True)
    if not _DIGIT.search(text) and names.keys().isdisjoint(_WORD.findall(text.lower())):
        return []
    tokens = list(_WORD.finditer(text))
    words = [
        word if (word := token[0].lower()).isalpha() else _extract_joined_digits(word) for token in tokens
    ]
    numbers: list[NumberMatch] = []
    previous_end = -_MAX_FILLERS - 2
    for start_index, end_index, digits in read_digit_groups(words, names):
        start, end = tokens[start_index].start(), tokens[end_index - 1].end()
        gap_words = words[previous_end:start_index] if start_index - previous_end <= _MAX_FILLERS else None
        is_price = text[start - 1 : start] in CURRENCY_SIGNS
        if (
            gap_words is not None
            and not is_price
            and all(gap_word in _FILLERS or gap_word in _MISRECOGNIZED_DIGITS for gap_word in gap_words)
        ):
            numbers[-1].groups += [
                *(_MISRECOGNIZED_DIGITS[word] for word in gap_words if word in _MISRECOGNIZED_DIGITS),
                digits,
            ]
            numbers[-1].end = end
        else:
            numbers.append(NumberMatch(start, end, [digits]))
        previous_end = end_index
    for number in numbers:
        _classify_format(number, text)
    return numbers


def _extract_joined_digits(word: str) -> str:
    """Undo ASR artifacts: W10 for "double one zero", or a misrecognized word joined to digits."""
    match = _JOINED_DIGITS.fullmatch(word := re.sub(r"^o(?=\d{1,5}$)", "0", word))
    return "".join(filter(None, (match[1] and match[1][0], *match.groups()))) if match else word


def _classify_format(number: NumberMatch, text: str) -> None:
    number_text, prefix = text[number.start : number.end], text[max(0, number.start - 16) : number.start]
    if _DATE.fullmatch(number_text) or _PACKED_DATE.fullmatch(number_text):
        number.format = "date"
    elif len(number.digits) <= 8 and (month := _MONTH_BEFORE.search(prefix)):
        number.format, number.start = "date", number.start - len(month[0])
    elif _AMOUNT.fullmatch(number_text) or (
        len(number.digits) <= 8 and (prefix.endswith(CURRENCY_SIGNS) or _UNIT.match(text, number.end))
    ):
        number.format = "amount"


Topic = Literal["card_number", "card_detail", "payment", "phone", "other", "short"]
"""`card_detail` is a security code or an expiry date. `short` is a number such as a postcode."""
NON_CARD_TOPICS = ("phone", "other", "short")

_CARD = r"(?:card|visa|master ?card|amex|american express|cc|tarjeta|carte|carta|cartão|\w*karten?|\w*kaart)"
_NUMBER = r"(?:number|num|no\b|nr|id\b|#|nummer|code|digits)"
_IDENTIFIER_NOUNS = (
    "order|account|tracking|reference|confirmation|booking|reservation|ticket|case|claim|policy|invoice"
    "|serial|member(?:ship)?|customer|loyalty|rewards|library|insurance|routing|flight|transaction|meter"
    "|parcel|package|shipment|receipt|licen[cs]e|passport|employee|product|item|model|sim|id"
)
_TOPIC_PATTERNS: dict[Topic, str] = {
    "other": (
        rf"(?:{_IDENTIFIER_NOUNS})(?: card)?(?: ?{_NUMBER}| card|(?= (?:is )?\d))"
        r"|imei|iban|isbn|ids?\b|timestamp"
    ),
    "short": (
        r"zip\b|post(?:al )?code|address|date of birth|end(?:s|ing) (?:in|with)"
        r"|last ?(?:four|4)\b(?: digits)? of"
        rf"(?: \w+){{0,2}} {_CARD}(?: number)?"
    ),
    "card_detail": (
        r"c[ .]?v[ .]?[vcn]2?\b|security (?:code|number|digits)|card (?:verification|security|code)"
        r"|(?:digits?|code|numbers?) (?:code |number )?(?:on|from) the back(?: of \w+ card)?"
        r"|código de seguridad|cryptogramme|prüf(?:nummer|ziffer)|sicherheitscode"
        r"|(?:exp\b|expir\w*|valid (?:thru|through|until)|vencimiento|caducidad|ablaufdatum"
        r"|gültig bis)"
        rf"(?:(?: \w+){{1,4}} {_CARD})?"
    ),
    "card_number": (
        rf"{_CARD} ?(?:number|num|no\b|nr|#|nummer|details|info|digits)|long number|pan\b"
        rf"|(?:number|digits|número|numéro|numero|nummer)"
        r" (?:on|of|from|across|de|do|della|der)"
        rf"(?: \w+){{0,5}} {_CARD}"
        r"|(?:16|sixteen)[ -]digit"
    ),
    "payment": rf"{_CARD}s?\b|credit|debit|pay(?:ment|ing)?\b",
    "phone": (
        r"(?:tele|cell ?)?phone|mobile|cell\b|tel\b|fax|msisdn|(?:call ?back|contact|best|my) number"
        r"|(?:call|reach|text|ring) (?:me|you|us|him|her|them)(?: back)?(?: (?:at|on))?|caller ?id"
        r"|(?:from|to|caller) number|tel[eé](?:f|ph)on\w*|móvil|celular|handy"
    ),
}
_LABEL = re.compile(
    r"\b(?:" + "|".join(f"(?P<{topic}>{pattern})" for topic, pattern in _TOPIC_PATTERNS.items()) + ")"
)
_CARD_SPECIFIC_LABEL = re.compile(r"c[ .]?v[ .]?[vcn]|card|on the back|cryptogramme")


class TopicLabel(NamedTuple):
    start: int
    topic: Topic
    is_card_specific: bool
    """False for an ambiguous label: coupons expire too, and banks text security codes."""


def find_labels(text: str) -> list[TopicLabel]:
    # "İ".lower() is two characters, which would shift later offsets.
    normalized = text.replace("İ", "I").lower().replace("_", " ")
    return [
        TopicLabel(
            match.start(), topic, topic == "card_number" or bool(_CARD_SPECIFIC_LABEL.search(match[0]))
        )
        for match in _LABEL.finditer(normalized)
        for topic in _TOPIC_PATTERNS
        if topic == match.lastgroup
    ]


MAX_CARD_DIGITS = 19
_TOPIC_WINDOW = 4
"""The number of utterances for which a label keeps setting the topic."""
_CARD_TOPICS = ("card_number", "payment")
_MAX_SHORT_UTTERANCE_LENGTH = 60
_LABEL_LOOKBACK = 4


@dataclass
class Utterance:
    """A turn's transcript, or a value from structured data."""

    speaker: str
    text: str
    numbers: list[NumberMatch]

    @cached_property
    def labels(self) -> list[TopicLabel]:
        return find_labels(self.text)


@dataclass(eq=False)
class DigitSequence:
    """One number as one speaker dictates it, possibly over several turns."""

    speaker: str
    topic: Topic | None
    topic_index: int
    """The index of the utterance that set the topic, or else of the sequence's first utterance."""
    parts: list[tuple[int, NumberMatch]] = field(default_factory=list)
    """Each number with its utterance index."""
    digits: str = ""

    @property
    def end(self) -> tuple[int, int]:
        index, number = self.parts[-1]
        return index, number.end

    def add_part(self, index: int, number: NumberMatch) -> None:
        self.parts.append((index, number))
        self.digits += number.digits


class _TopicMention(NamedTuple):
    topic: Topic | None
    position: tuple[int, int]
    """The utterance index and character offset of the label."""


def find_digit_sequences(utterances: Sequence[Utterance]) -> list[DigitSequence]:
    """Assign each number to a sequence. A date or amount is separate unless it may be a digit group."""
    sequences: list[DigitSequence] = []
    open_sequences: dict[str, DigitSequence] = {}
    for index, utterance in enumerate(utterances):
        for number in utterance.numbers:
            mention, sequence = _find_topic(utterances, index, number), open_sequences.get(utterance.speaker)
            if not (sequence and _continues_sequence(sequence, utterances, index, number, mention)):
                is_answered = sequence and mention.position < sequence.end and len(sequence.digits) > 3
                topic = None if is_answered and mention.topic in NON_CARD_TOPICS else mention.topic
                sequences.append(
                    sequence := DigitSequence(
                        utterance.speaker, topic, mention.position[0] if topic else index
                    )
                )
                is_incidental = len(number.digits) == 1 and not _is_standalone(
                    utterance, number
                )  # as in "one moment"
                if may_be_group(utterance, number) and not (
                    is_incidental and utterance.speaker in open_sequences
                ):
                    open_sequences[utterance.speaker] = sequence
            sequence.add_part(index, number)
    return sequences


def may_be_group(utterance: Utterance, number: NumberMatch) -> bool:
    """In a short turn, ASR can write the group "forty-five thirty-two" as 45.32 or 4:30."""
    return number.format == "bare" or (_is_standalone(utterance, number) and not is_price(utterance, number))


def is_price(utterance: Utterance, number: NumberMatch) -> bool:
    return utterance.text.endswith(CURRENCY_SIGNS, 0, number.start)


def _is_standalone(utterance: Utterance, number: NumberMatch) -> bool:
    if len(utterance.text) > _MAX_SHORT_UTTERANCE_LENGTH:
        return False
    return len(utterance.text[: number.start].split()) <= 4 and not any(
        map(str.isalpha, utterance.text[number.end :])
    )


def _find_topic(utterances: Sequence[Utterance], number_index: int, number: NumberMatch) -> _TopicMention:
    for index in range(number_index, max(-1, number_index - _TOPIC_WINDOW - 1), -1):
        utterance = utterances[index]
        end_offset = number.start if index == number_index else len(utterance.text)
        if not (count := bisect_left(utterance.labels, end_offset, key=lambda label: label.start)):
            continue
        label = utterance.labels[count - 1]
        if index < number_index or label.topic == "payment":
            # In "your card number, to pay, and then your zip code" the card comes first.
            unanswered = (
                candidate
                for candidate in utterance.labels[max(0, count - _LABEL_LOOKBACK) : count]
                if candidate.topic == "card_number"
                and not _has_number(utterance, candidate.start, end_offset)
            )
            label = next(unanswered, label)
        return _TopicMention(label.topic, (index, label.start))
    return _TopicMention(None, (-1, 0))


def _has_number(utterance: Utterance, start: int, end: int) -> bool:
    first, last = (
        bisect_left(utterance.numbers, offset, key=lambda number: number.start) for offset in (start, end)
    )
    return any(len(utterance.numbers[index].digits) > 2 for index in range(first, last))


def _continues_sequence(
    sequence: DigitSequence,
    utterances: Sequence[Utterance],
    number_index: int,
    number: NumberMatch,
    mention: _TopicMention,
) -> bool:
    (last_index, last_end), is_card_topic = sequence.end, sequence.topic in _CARD_TOPICS
    if mention.position >= sequence.end and not (is_card_topic and mention.topic in _CARD_TOPICS):
        return False
    if number_index - last_index > (6 if is_card_topic else 3) or not may_be_group(
        utterances[number_index], number
    ):
        return False
    speaker_word_count = other_word_count = 0
    for index in range(last_index, number_index + 1):
        start, end = (
            last_end * (index == last_index),
            number.start if index == number_index else len(utterances[index].text),
        )
        word_count = sum(
            any(map(str.isalpha, word))
            for word in utterances[index].text[start : min(end, start + 400)].split()
        )
        if utterances[index].speaker == sequence.speaker:
            speaker_word_count += word_count
        else:
            other_word_count += word_count
    if sequence.topic == "card_number":
        return speaker_word_count <= (12 if number.format == "bare" else 2) and other_word_count <= 25
    if (
        sequence.topic == "short" and sequence.topic_index == number_index and speaker_word_count
    ):  # "ending in 4242 is blocked. Call 1-800"
        return False
    is_group = min(len(number.digits), len(sequence.parts[-1][1].digits)) >= 3
    is_group &= len(sequence.digits) + len(number.digits) <= MAX_CARD_DIGITS
    return speaker_word_count <= (5 if is_group else 0) and other_word_count <= 12
