"""Distinguishes card numbers, security codes and expiry dates from the other numbers of a call.

ASR drops and substitutes digits, so a valid checksum confirms a card but an invalid one does not rule it out.
Only a different label, such as "order number", does.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from stdnum import luhn

from rig.privacy.digits import (
    MAX_CARD_DIGITS,
    NON_CARD_TOPICS,
    DigitSequence,
    RedactionSpan,
    Utterance,
    is_price,
    may_be_group,
)
from rig.record.turn import RedactionPlaceholder

_CARD_FORMAT = re.compile(
    r"4\d{12}(?:\d{3}){0,2}|(?:5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}(?:\d\d)?|(?:35|6\d|8[12])\d{14}(?:\d{3})?"
)
_EMBEDDED_NUMBER = re.compile(r"(?<![\d.])\d(?:_?\d){14,18}(?!\d)")
_JOINED_DIGITS = re.compile(r"\b(?:[^\W\d_]{1,6}\d+|\d+[^\W\d_]{1,6}\d*)\b")
_LIST = re.compile(r"(?:[1-9]\d{0,3}, )+[1-9]\d{0,3},? (?:and|or) [1-9]\d{0,3}")
_MEASURE = re.compile(r" (?:dollar|buck|cent|pound|euro|rupee|percent|minute|hour|day|week)s?\b", re.I)
_MIN_DIGITS_BY_TOPIC = {"card_number": 6, "payment": 12, "card_detail": 12}
_MIN_UNLABELLED_DIGITS = 13
_PHONE_GROUPS = [3, 3, 4]
_MAX_PHONE_DIGITS = 15
_TRAILING_UTTERANCES = 8
"""The number of utterances after a card number in which related numbers are still redacted."""
_ADJACENT_UTTERANCES = 2
_ACKNOWLEDGEMENT = re.compile(
    r"(?:\W|ok(?:ay)?|yes|yeah|yep|no|sure|right|uh|um|huh|mm|hmm?|mhm|thanks?|you|sorry|hold|go|got|it|on|please)*",
    re.I,
)


class CardDetector:
    """Keeps state for one call: a number found in one text is then recognized in all the others."""

    def __init__(self, is_exempt: Callable[[str], bool] | None = None) -> None:
        """`is_exempt` returns True for the digits of test data, which is not redacted."""
        self._is_exempt = is_exempt or (lambda digits: False)
        self.known_numbers: set[str] = set()
        self._known_details: set[str] = set()

    def find_spans(
        self, utterances: Sequence[Utterance], sequences: Sequence[DigitSequence], is_speech: bool
    ) -> Iterator[RedactionSpan]:
        cards = [candidate for candidate in sequences if self._is_card(candidate, utterances, is_speech)]
        cards += _join_scattered_groups(sequences, set(cards)) if is_speech else ()
        exempt = [candidate for candidate in cards if self._is_exempt(candidate.digits)]
        cards = [candidate for candidate in cards if candidate not in exempt]
        sequences = [candidate for candidate in sequences if candidate not in exempt]
        yield from (
            RedactionSpan(index, part.start, part.end, "[card number]")
            for card in cards
            for index, part in card.parts
        )
        self.known_numbers.update(candidate.digits for candidate in cards if len(candidate.digits) >= 6)
        for sequence in sequences:
            if sequence not in cards and (
                placeholder := self._choose_placeholder(sequence, cards, utterances, is_speech)
            ):
                if not (is_speech and self.known_numbers) and self._is_exempt(sequence.digits):
                    continue
                if placeholder == "[card detail]":
                    self._known_details.add(sequence.digits)
                yield from (
                    RedactionSpan(index, number.start, number.end, placeholder)
                    for index, number in sequence.parts
                )
        for index, utterance in enumerate(utterances):
            for match in _EMBEDDED_NUMBER.finditer(utterance.text):
                digits = match[0].replace("_", "")
                if (is_valid_card_number(digits) or digits in self.known_numbers) and not self._is_exempt(
                    digits
                ):
                    yield RedactionSpan(index, *match.span(), "[card number]")
        if is_speech:
            for card in cards:
                yield from _find_misrecognized_groups(card, utterances)

    def _is_card(self, sequence: DigitSequence, utterances: Sequence[Utterance], is_speech: bool) -> bool:
        digits = sequence.digits
        is_bare = any(number.format == "bare" for _, number in sequence.parts)
        if len(digits) < (6 if is_bare else 12) or not (is_bare or len(sequence.parts) > 1):
            return False
        if any(_has_common_substring(digits, card, 8) for card in self.known_numbers):
            return True
        groups = [group for _, number in sequence.parts for group in number.groups]
        if sequence.topic != "card_number" and _is_phone_or_list(sequence, utterances):
            return _contains_valid_card_number(groups)
        if sequence.topic == "card_number" or (is_speech and sequence.topic in _MIN_DIGITS_BY_TOPIC):
            return len(digits) >= _MIN_DIGITS_BY_TOPIC[sequence.topic]
        if is_speech and not sequence.topic and _has_groups_of_four(sequence, groups):
            return True
        if len(digits) < _MIN_UNLABELLED_DIGITS:
            return False
        is_unlabelled = sequence.topic is None or (sequence.topic != "other" and len(digits) >= 15)
        if is_speech and is_unlabelled and list(map(len, groups[:3])) != _PHONE_GROUPS:
            return bool(re.match("[3-6]|2[2-7]", digits)) or _contains_valid_card_number(groups)
        return _contains_valid_card_number(groups)

    def _choose_placeholder(
        self,
        sequence: DigitSequence,
        cards: Sequence[DigitSequence],
        utterances: Sequence[Utterance],
        is_speech: bool,
    ) -> RedactionPlaceholder | None:
        digits, (index, first) = sequence.digits, sequence.parts[0]
        nearby_cards = [
            card
            for card in cards
            if min(card.topic_index, card.parts[0][0] - _ADJACENT_UTTERANCES)
            <= index
            <= card.parts[-1][0] + _TRAILING_UTTERANCES
        ]
        is_measure = _MEASURE.match(utterances[index].text, first.end)
        if sequence.topic == "card_detail" and len(digits) >= (2 if is_speech else 1):
            context = utterances[max(0, sequence.topic_index - 1) : index + 1]
            is_card_context = nearby_cards or any(
                label.is_card_specific for utterance in context for label in utterance.labels
            )
            is_amount = is_measure or is_price(utterances[index], first)
            if (is_card_context or (self.known_numbers and not is_speech)) and not is_amount:
                return "[card detail]"
        if first.format == "bare" and len(digits) >= 4 and any(digits in card for card in self.known_numbers):
            return "[card number]"
        if is_speech and any(
            index <= card.end[0] + 2 and _has_common_substring(digits, card.digits, 4)
            for card in nearby_cards
        ):
            return "[card number]"  # even if it was transcribed as a price
        if sequence.topic in NON_CARD_TOPICS or is_price(utterances[index], first):
            return None
        if is_measure and all(map(_is_complete_card, nearby_cards)):
            return None
        for card in nearby_cards if is_speech else ():
            is_same_speaker, last = sequence.speaker == card.speaker and len(digits) >= 2, card.parts[-1][0]
            is_within = (
                card.parts[0][0] - _ADJACENT_UTTERANCES * is_same_speaker <= index <= last
                and len(digits) >= 2
            )
            is_after = is_same_speaker and index > last and may_be_group(utterances[index], first)
            is_echo = index <= last + 2 and _has_common_substring(digits, card.digits, 3)
            if is_within or is_echo or (is_after and (sequence.topic == "card_number" or index <= last + 2)):
                return "[card number]"
        return (
            "[card detail]" if nearby_cards and len(digits) >= 3 and digits in self._known_details else None
        )


def is_valid_card_number(digits: str) -> bool:
    return bool(_CARD_FORMAT.fullmatch(digits) and luhn.is_valid(digits))


def _is_complete_card(card: DigitSequence) -> bool:
    """Whether the sequence is a valid card number, possibly followed by its security code."""
    return is_valid_card_number(card.digits) or (
        len(card.digits) >= MAX_CARD_DIGITS and is_valid_card_number(card.digits[:16])
    )


def _is_phone_or_list(sequence: DigitSequence, utterances: Sequence[Utterance]) -> bool:
    """Whether it is formatted as an international phone number, or as the agent's list of values."""
    index, first = sequence.parts[0]
    text = utterances[index].text
    is_international = text.endswith("+", 0, first.start) and len(sequence.digits) <= _MAX_PHONE_DIGITS
    list_match = sequence.speaker == "agent" and _LIST.match(text, first.start)
    return is_international or bool(list_match and list_match.end() >= first.end)


def _has_groups_of_four(sequence: DigitSequence, groups: list[str]) -> bool:
    """Three groups of four suffice, since ASR may have lost the first. Years do not count."""
    groupings = groups, [number.digits for _, number in sequence.parts]
    return any(
        sum(len(group) == 4 and group[:2] not in ("19", "20") for group in grouping) >= 3
        for grouping in groupings
    )


def _contains_valid_card_number(groups: list[str]) -> bool:
    """Prefixes are tested too, since an expiry date and a security code may follow the number."""
    return any(map(is_valid_card_number, groups)) or any(
        map(is_valid_card_number, accumulate(groups[:MAX_CARD_DIGITS]))
    )


def _join_scattered_groups(
    sequences: Sequence[DigitSequence], known_cards: set[DigitSequence]
) -> Iterator[DigitSequence]:
    """Join groups that are separated by long digressions, if together they pass the checksum."""
    groups = [
        sequence
        for sequence in sequences
        if len(sequence.digits) >= 3 and sequence.topic != "other" and sequence not in known_cards
    ]
    for index, first in enumerate(groups):
        joined = DigitSequence(first.speaker, first.topic, first.topic_index)
        for sequence in groups[index : index + 8]:
            if (
                sequence.speaker == first.speaker
                and sequence.end[0] - first.end[0] <= 2 * _TRAILING_UTTERANCES
            ):
                for part in sequence.parts:
                    joined.add_part(*part)
                if is_valid_card_number(joined.digits) and all(
                    number.format == "bare" for _, number in joined.parts
                ):
                    yield joined
                    break


def _find_misrecognized_groups(
    card: DigitSequence, utterances: Sequence[Utterance]
) -> Iterator[RedactionSpan]:
    """ASR can turn a group into words or drop it, so the neighbouring turns may contain one."""
    first, last = card.parts[0][0], card.parts[-1][0]
    other_utterances = [
        utterance for utterance in utterances[first : last + 2] if utterance.speaker != card.speaker
    ]
    is_read_back = any(
        _has_common_substring(number.digits, card.digits, 3)
        for utterance in other_utterances
        for number in utterance.numbers
    )
    is_complete, continues = _is_complete_card(card), all(map(_is_short, utterances[last + 1 : last + 2]))
    for index in range(
        max(0, first - _ADJACENT_UTTERANCES), min(len(utterances), last + _ADJACENT_UTTERANCES + 1)
    ):
        utterance, is_card_speaker = utterances[index], utterances[index].speaker == card.speaker
        if is_card_speaker:
            is_suspect = not is_complete and (index <= last or (continues and _is_short(utterance)))
        else:
            is_suspect = is_read_back and first < index <= last + 1
        if not is_suspect:
            continue
        yield from (
            RedactionSpan(index, *match.span(), "[card number]")
            for match in _JOINED_DIGITS.finditer(utterance.text)
        )
        is_recognized = utterance.numbers or (
            utterance.text and _ACKNOWLEDGEMENT.fullmatch(utterance.text[:60])
        )
        if (
            _is_short(utterance)
            and not is_recognized
            and (first < index < last or not is_card_speaker or len(card.digits) < 15)
        ):
            yield RedactionSpan(index, 0, len(utterance.text), "[card number]")
        elif not utterance.numbers and (index < last or (is_card_speaker and not is_recognized)):
            yield RedactionSpan(index, 0, 0, "[card number]")


def _is_short(utterance: Utterance) -> bool:
    return len(utterance.text.split()) <= 5 and not utterance.labels


def _has_common_substring(digits: str, card: str, length: int) -> bool:
    return any(digits[index : index + length] in card for index in range(len(digits) - length + 1))
