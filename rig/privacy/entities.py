"""Finds the PII entities of one call, in transcripts and structured data, and pseudonymizes phone numbers."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from rig.config import PiiKind
from rig.privacy.cards import CardDetector
from rig.privacy.digits import (
    DigitSequence,
    NumberMatch,
    RedactionSpan,
    Utterance,
    find_digit_sequences,
    find_numbers,
    redact_text,
)
from rig.text.language import parse_word_set

_WRITTEN_EMAIL = re.compile(r"(?<![\w.+%'-])[\w.+%'-]{1,64}(?:@|%40)[\w-]+(?:\.[\w-]+)+")
_PROVIDERS = "g ?mail|hotmail|yahoo|outlook|icloud|aol|proton ?mail|gmx"
_DOT = r"(?:,? (?:dot|punto|punkt|point),? |\.)"
_DOMAIN = re.compile(
    rf"(?:\b(?:at|arroba|arobase)\b|@)[ ,.]*(?:(?P<provider>{_PROVIDERS})\b(?:{_DOT}\w+)*"
    rf"|(?:[\w-]+,? ){{0,11}}?[\w-]+(?:{_DOT}[a-z]\w+)+)",
    re.IGNORECASE,
)
_EMAIL_MENTION = re.compile(r"\be-? ?mail|correo|courriel", re.IGNORECASE)
_LOCAL_PART_STOP_WORDS = parse_word_set(
    "is it's its that's to as address email mail e-mail yes yeah sure okay ok so be use have you me us"
    " was it that on from online and or"
)
_SPELLED_LOCAL_PART = re.compile(r"\w\.\w|\b(?:dot|underscore|dash)\b", re.IGNORECASE)
_MAX_LOCAL_PART_WORDS = 40
_EMAIL_TOPIC_WINDOW = 6


def find_email_spans(utterances: Sequence[Utterance]) -> Iterator[RedactionSpan]:
    for index, utterance in enumerate(utterances):
        for match in _WRITTEN_EMAIL.finditer(utterance.text):
            yield RedactionSpan(index, *match.span(), "[e-mail address]")
        for domain in _DOMAIN.finditer(utterance.text):
            recent = range(index, max(-1, index - _EMAIL_TOPIC_WINDOW), -1)
            request_index = next(
                (
                    earlier_index
                    for earlier_index in recent
                    if _EMAIL_MENTION.search(utterances[earlier_index].text)
                ),
                None,
            )
            start = _find_local_part_start(
                utterance.text, domain.start(), is_requested=request_index is not None
            )
            local_part = utterance.text[start : domain.start()]
            if request_index is None and not (domain["provider"] or _SPELLED_LOCAL_PART.search(local_part)):
                continue  # "find us at example.com"
            if local_part.strip() or not utterance.text[:start].strip():
                yield RedactionSpan(index, start, domain.end(), "[e-mail address]")
            if not local_part.strip() and request_index is not None and not utterance.text[:start].strip():
                yield from _find_earlier_local_part(utterances, request_index, index)


def _find_local_part_start(text: str, end: int, is_requested: bool) -> int:
    start = end
    for word in reversed(
        list(re.finditer(r"\S+", text[:end]))[-(_MAX_LOCAL_PART_WORDS if is_requested else 5) :]
    ):
        if (
            word[0].lower().strip(",.:?!").replace("\u2019", "'") in _LOCAL_PART_STOP_WORDS
            or word[0][-1] in ":?!"
        ):
            break
        start = word.start()
    return start


def _find_earlier_local_part(
    utterances: Sequence[Utterance], request_index: int, domain_index: int
) -> Iterator[RedactionSpan]:
    """Cover the local part of an address that was dictated in earlier turns."""
    for index in range(request_index, domain_index):
        text = utterances[index].text
        if utterances[index].speaker == utterances[domain_index].speaker and (
            start := _find_local_part_start(text, len(text), True)
        ) < len(text):
            yield RedactionSpan(index, start, len(text), "[e-mail address]")


_MIN_PHONE_DIGITS, _MAX_PHONE_DIGITS = 7, 15
_MAX_NATIONAL_DIGITS = 10
_FORMATTED_PHONE = re.compile(
    r"(?:1[ .-]?)?\(?\d{3}(?:\) ?|[ .-])\d{3}[ .-]\d{4}|0\d{1,4}(?:[ .-]\d{2,6}){1,4}"
)
_UNFORMATTED_PHONE = re.compile(r"1?[2-9]\d{9}|0\d{8,13}")
_DIGITS_TO_LETTERS = str.maketrans("0123456789", "ghijklmnop")


class PhoneDetector:
    """Keeps state for one call, starting from its `from_number` and `to_number`."""

    def __init__(self, call_numbers: Iterable[str | None]) -> None:
        self.known_numbers = {
            digits
            for number in call_numbers
            if len(digits := normalize_phone_number(number or "")) >= _MIN_PHONE_DIGITS
        }

    def find_spans(
        self, utterances: Sequence[Utterance], sequences: Sequence[DigitSequence], is_speech: bool
    ) -> Iterator[RedactionSpan]:
        phones = {candidate for candidate in sequences if self._is_phone(candidate, utterances, is_speech)}
        self.known_numbers.update(phone.digits.lstrip("0") for phone in phones)
        for sequence in sequences:
            is_echo = (
                is_speech
                and len(sequence.digits) >= 3
                and any(_is_read_back(sequence, phone) for phone in phones)
            )
            if is_echo or sequence in phones:
                for index, number in sequence.parts:
                    start = number.start - _get_preceding_text(utterances[index], number).endswith(("+", "("))
                    yield RedactionSpan(index, start, number.end, "[phone number]")
        for index, utterance in enumerate(utterances):  # for example, in a file name
            for match in re.finditer(r"\+?(\d{7,})", utterance.text):
                if self._is_known(match[1]):
                    yield RedactionSpan(index, *match.span(), "[phone number]")

    def _is_phone(self, sequence: DigitSequence, utterances: Sequence[Utterance], is_speech: bool) -> bool:
        digits, (index, first) = sequence.digits, sequence.parts[0]
        if len(digits) < _MIN_PHONE_DIGITS or first.format != "bare":
            return False
        if sequence.topic == "phone" or self._is_known(digits):
            return True
        text = utterances[index].text
        if (
            _get_preceding_text(utterances[index], first).rstrip("( ").lower().endswith(("+", "plus"))
            and len(digits) <= _MAX_PHONE_DIGITS
        ):
            return True
        if sequence.topic in ("other", "short"):
            return False
        is_formatted = len(digits) >= 9 and _FORMATTED_PHONE.fullmatch(text[first.start : first.end])
        return bool(is_formatted or (is_speech and _UNFORMATTED_PHONE.fullmatch(digits)))

    def _is_known(self, digits: str) -> bool:
        digits = digits.lstrip("0")
        return len(digits) >= _MIN_PHONE_DIGITS and any(
            known.endswith(digits) or digits.endswith(known) for known in self.known_numbers
        )


def _get_preceding_text(utterance: Utterance, number: NumberMatch) -> str:
    return utterance.text[max(0, number.start - 8) : number.start]


def _is_read_back(sequence: DigitSequence, phone: DigitSequence) -> bool:
    return (
        phone.parts[0][0] <= sequence.parts[0][0] <= phone.parts[-1][0] + 2
        and sequence.digits in phone.digits
    )


def normalize_phone_number(number: str) -> str:
    """Return the digits without leading zeros. For a SIP address, those of the user part."""
    return re.sub(r"\D", "", re.split("[@;]", number.replace("(0)", ""))[0]).lstrip("0")


def get_phone_number_forms(number: str) -> set[str]:
    """Return the forms of `normalize_phone_number(number)` with and without a country code."""
    from phonenumbers import COUNTRY_CODE_TO_REGION_CODE

    digits, codes = normalize_phone_number(number), list(map(str, COUNTRY_CODE_TO_REGION_CODE))
    country_code = next((code for code in codes if digits.startswith(code)), None)
    is_international = number.lstrip("( ").removeprefix("tel:").startswith(("+", "00"))
    forms = {digits}
    if country_code and (is_international or len(digits) > _MAX_NATIONAL_DIGITS):
        national = digits.removeprefix(country_code).lstrip("0")
        forms |= {national, country_code + national, f"{country_code}0{national}"}
    if not is_international:
        forms |= {code + digits for code in codes}
    return forms


def pseudonymize_phone_number(number: str) -> str:
    """The hash is encoded in letters, so that it is never detected as a number."""
    digest = hashlib.sha256(f"caller {normalize_phone_number(number)}".encode()).hexdigest()[:14]
    return f"[phone number {digest.translate(_DIGITS_TO_LETTERS)}]"


def create_phone_matcher(forms: Collection[str]) -> Callable[[str | None], bool]:
    """Return a predicate that matches a call's phone number, in clear or pseudonymized."""
    pseudonyms = set(map(pseudonymize_phone_number, forms))
    return lambda number: number in pseudonyms or normalize_phone_number(number or "") in forms


_GENERIC_KEY = re.compile("number|num|no|digits|value|month|year|date|code|text|groups|parts", re.IGNORECASE)
_KEY_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[-_.]")
_CARD_KEYWORD = re.compile(r"c[ .]?v[ .]?[vcn]|card", re.IGNORECASE)
_MIN_SCAN_DIGITS = 6
_CARD_HINT = re.compile(
    r"[2-8](?:\W{0,3}\d){12}|card(?!_\d)|cvv|cvc|cvn|cc|pan\b|(?:zero|one|two|three|four|five|six|seven|eight|nine)\b"
)
"""Data without a match is skipped, unless a card was found elsewhere in the call."""


class PiiDetector:
    def __init__(
        self,
        entity_types: Collection[PiiKind],
        language: str,
        call_numbers: Iterable[str | None],
        is_exempt_card: Callable[[str], bool] | None = None,
    ) -> None:
        self._language, self._detects_emails = language, "emails" in entity_types
        self._detects_other_entities = set(entity_types) != {"cards"}
        self._detectors: list[CardDetector | PhoneDetector] = (
            [CardDetector(is_exempt_card)] if "cards" in entity_types else []
        )
        self._detectors += [PhoneDetector(call_numbers)] if "phones" in entity_types else []

    @property
    def known_number_count(self) -> int:
        """When this grows, text that was already scanned must be scanned again."""
        return sum(len(detector.known_numbers) for detector in self._detectors)

    def find_spans(self, texts: Iterable[tuple[str, str]], *, is_speech: bool) -> list[RedactionSpan]:
        """`texts` are consecutive (speaker, text) pairs."""
        utterances = [Utterance(speaker, text, find_numbers(text, self._language)) for speaker, text in texts]
        spans = list(find_email_spans(utterances)) if self._detects_emails else []
        if self._may_contain_number(utterances):
            sequences = find_digit_sequences(utterances)
            for detector in self._detectors:
                spans += detector.find_spans(utterances, sequences, is_speech)
        return spans

    def _may_contain_number(self, utterances: Sequence[Utterance]) -> bool:
        """A prefilter that rejects most texts, which keeps imports fast."""
        digit_count = sum(len(number.digits) for utterance in utterances for number in utterance.numbers)
        if digit_count >= _MIN_SCAN_DIGITS or any(
            re.search(r"\d{7}", utterance.text) for utterance in utterances
        ):
            return True
        return digit_count > 0 and (
            self.known_number_count > 0
            or any(_CARD_KEYWORD.search(utterance.text) for utterance in utterances)
        )

    def redact_json(self, value: Any, key: str = "") -> Any:
        """Redact JSON at any depth. `key` sets the topic of its value, as a question does for its answer."""
        if not (value and self._needs_scan(value, key)):
            return value
        if isinstance(value, dict):
            return {
                name if name.isidentifier() and len(name) < 16 else self.redact_json(name): self.redact_json(
                    item, f"{key} {name}" if _GENERIC_KEY.fullmatch(name) or name.startswith("exp") else name
                )
                for name, item in value.items()
            }
        if not isinstance(value, list):
            return self._redact_values([value], key)[0]
        if all(isinstance(item, str | int) and len(str(item)) <= 6 for item in value):
            return self._redact_values(value, key)  # they may be the groups of one number
        return [self.redact_json(item, key) for item in value]

    def _needs_scan(self, value: Any, key: str) -> bool:
        if self._detects_other_entities or self.known_number_count:
            return True
        return bool(_CARD_HINT.search(f"{key} {value}".lower()))

    def _redact_values(self, values: list[Any], key: str) -> list[Any]:
        texts = [_format_scalar(value) for value in values]
        if not self._detects_emails and not any(len(text) > 24 or re.search(r"\d", text) for text in texts):
            return values
        entries = [
            ("key", re.sub(r"\d", "", _KEY_WORD_BOUNDARY.sub(" ", key))),
            *(("value", text) for text in texts),
        ]
        spans = self.find_spans(entries, is_speech=False)
        return [
            redact_text(text, value_spans)
            if (value_spans := [span for span in spans if span.utterance_index == index])
            else value
            for index, (value, text) in enumerate(zip(values, texts, strict=True), 1)
        ]


def _format_scalar(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if type(value) in (str, int) else ""
