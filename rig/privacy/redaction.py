"""Redacts a call's text and audio. On simulated calls, the suite's own test card numbers are exempt."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any

import soundfile

from rig.audio.clip import Span
from rig.audio.files import StoredTrack
from rig.config import PiiKind
from rig.privacy.audio import (
    detect_dtmf_turns,
    find_mask_intervals,
    get_speech_spans,
    mask_file,
    write_masked,
)
from rig.privacy.cards import is_valid_card_number
from rig.privacy.digits import RedactionSpan, find_numbers, redact_text
from rig.privacy.entities import PiiDetector, normalize_phone_number, pseudonymize_phone_number
from rig.record import Call, Turn
from rig.speech.analysis import RecognizerConfig
from rig.suite.loader import SuiteFile
from rig.suite.scenario import Scenario

_WRITTEN_NUMBER = re.compile(r"(?<![\d.])\d{4}(?:[ -]?\d){9,15}(?!\d)")
_MIN_CARD_DIGITS = 12
_MAX_MISRECOGNIZED_DIGITS = 2
_MAX_DETAIL_DIGITS = 10
"""An expiry date and a security code, which can follow the number without a pause."""
_CAPTION_CONTEXT_TURNS = 12


@dataclass(frozen=True)
class CardRedactor:
    source: SuiteFile
    scenario: Scenario

    def redact_call(self, call: Call) -> Call:
        """Returns `call` itself if it has no card number."""

        changes, spans = find_redactions(call, call.turns, self._create_detector())
        changes = {name: value for name, value in changes.items() if value != getattr(call, name)}
        if not (changes or spans):
            return call
        turns = [
            redact_turn(turn, spans[index]) if index in spans and not _is_scripted(call, index) else turn
            for index, turn in enumerate(call.turns)
        ]
        return call.model_copy(update=changes | {"turns": turns})

    def redact_recording(self, call: Call, flac: bytes) -> tuple[bytes, list[Span]]:
        """The recording of the unredacted `call`, and the intervals that were overwritten."""

        _, spans = find_redactions(call, call.turns, self._create_detector())
        spans = {index: turn_spans for index, turn_spans in spans.items() if not _is_scripted(call, index)}
        return mask_recording(flac, call.turns, spans, call.language) if spans else (flac, [])

    def redact_caption(self, captions: list[tuple[str, str]]) -> str:
        """The last of `captions`, which are (speaker, text). The earlier ones give it context."""
        recent = captions[-_CAPTION_CONTEXT_TURNS:]
        spans: list[RedactionSpan] = self._create_detector().find_spans(recent, is_speech=True)
        return redact_text(recent[-1][1], (span for span in spans if span.utterance_index == len(recent) - 1))

    def _create_detector(self) -> PiiDetector:
        return PiiDetector(["cards"], self.scenario.language, (), self._is_in_suite)

    def _is_in_suite(self, digits: str) -> bool:
        if any(digits in number for number in self._suite_numbers):
            return True
        return len(digits) >= _MIN_CARD_DIGITS and any(
            _is_near_match(digits, number)
            for number in self._suite_numbers
            if len(number) >= _MIN_CARD_DIGITS
        )

    @cached_property
    def _suite_numbers(self) -> set[str]:
        """Computed only once a call has a candidate number. A script can split one over several turns."""
        documents = (self.source.document, *self.source.included.values())
        script = " ".join(step.say or step.dtmf or "" for step in self.scenario.turns)
        lines = {line for document in documents for line in document.text.splitlines()}
        return set(self._extract_digits([script, *lines, *self.source.document.variables.values()]))

    def _extract_digits(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            yield "".join(number.digits for number in find_numbers(text, self.scenario.language))


def redact_log(text: str) -> str:
    """Logs are full of ids and timestamps, so a number needs a card's prefix, length and checksum."""

    def replace_number(match: re.Match[str]) -> str:
        digits = re.sub(r"\D", "", match[0])
        # A security code can follow the groups.
        lengths = (len(digits),) if match[0].isdigit() else (len(digits), 15, 16)
        return (
            "[card number]" if any(is_valid_card_number(digits[:length]) for length in lengths) else match[0]
        )

    return _WRITTEN_NUMBER.sub(replace_number, text)


def _is_scripted(call: Call, turn_index: int) -> bool:
    turn = call.turns[turn_index]
    return turn.speaker == "caller" and (not call.caller or (turn.step or 0) < call.caller.opening)


def _is_near_match(digits: str, suite_digits: str) -> bool:
    """Allows for recognition errors. A number with a valid checksum was recognized correctly."""
    if is_valid_card_number(digits):
        return False
    blocks = SequenceMatcher(None, digits, suite_digits, autojunk=False).get_matching_blocks()
    matched_count = sum(block.size for block in blocks if block.size > 1)
    has_details = suite_digits in digits and len(digits) - len(suite_digits) <= _MAX_DETAIL_DIGITS
    return has_details or len(digits) - matched_count <= _MAX_MISRECOGNIZED_DIGITS


_UNSCANNED_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("id", "scenario_hash", "started_at", "audio", "turns", "tool_calls"), True),
    **dict.fromkeys(("from_number", "to_number", "source", "medium", "language", "verdict"), True),
    "origin": {"key", "recording_key", "file_keys", "format", "times"},
}
"""Generated by the rig, or redacted separately. Every other field is scanned, including future ones."""
_UNTRANSCRIBED_NOTE = (
    "Its speech was not transcribed, so nothing that was said could be redacted from the recording."
)


def redact_call(
    call: Call,
    entity_types: Collection[PiiKind],
    flac: Path | None = None,
    recognizer: RecognizerConfig | None = None,
) -> Call:
    """Run this before the call is judged or stored. Modifies `flac` in place."""
    if not entity_types:
        return call
    detector = PiiDetector(entity_types, call.language, (call.from_number, call.to_number))
    turns = _merge_dtmf_turns(call.turns, flac) if flac else call.turns
    changes, spans = find_redactions(call, turns, detector)
    if flac and spans:
        mask_file(flac, *_find_intervals(flac, turns, spans, recognizer, call.language))
    redacted = {
        id(turns[index]): redact_turn(turns[index], turn_spans) for index, turn_spans in spans.items()
    }
    call = call.model_copy(update=changes | {"turns": [redacted.get(id(turn), turn) for turn in call.turns]})
    if "phones" in entity_types:
        call.from_number, call.to_number = (
            pseudonymize_phone_number(number) if number and normalize_phone_number(number) else number
            for number in (call.from_number, call.to_number)
        )
    if flac and call.turns and all(turn.text is None for turn in call.turns):
        call.notes = [*call.notes, _UNTRANSCRIBED_NOTE]
    elif call.origin:
        call.origin = call.origin.model_copy(
            update={"redacted": sorted({*call.origin.redacted, *entity_types})}
        )
    return call


def find_redactions(
    call: Call, turns: list[Turn], detector: PiiDetector
) -> tuple[dict[str, Any], dict[int, list[RedactionSpan]]]:
    """Return the changed fields, and spans by turn index. A second pass finds repeats of a number's parts."""
    known_count = detector.known_number_count
    result = _scan_call(call, turns, detector)
    return _scan_call(call, turns, detector) if detector.known_number_count > known_count else result


def mask_recording(
    flac: bytes, turns: list[Turn], spans: dict[int, list[RedactionSpan]], language: str
) -> tuple[bytes, list[Span]]:
    """In memory, so that the original never reaches the disk. Also returns the overwritten intervals."""
    intervals, speech = _find_intervals(BytesIO(flac), turns, spans, None, language)
    write_masked(BytesIO(flac), output := BytesIO(), intervals, speech)
    return output.getvalue(), intervals


def _merge_dtmf_turns(turns: list[Turn], flac: Path) -> list[Turn]:
    merged = list(turns)
    for dtmf_turn in reversed(detect_dtmf_turns(flac)):
        merged.insert(sum((turn.start_ms or 0) <= dtmf_turn.span[0] for turn in turns), dtmf_turn)
    return merged


def _find_intervals(
    flac: Path | BytesIO,
    turns: list[Turn],
    redactions: dict[int, list[RedactionSpan]],
    recognizer: RecognizerConfig | None,
    language: str,
) -> tuple[list[Span], list[list[Span]]]:
    """The intervals to overwrite, and each channel's speech."""
    with soundfile.SoundFile(flac) as file:
        intervals = find_mask_intervals(
            turns, redactions, [StoredTrack(file, channel) for channel in (0, 1)], recognizer, language
        )
    speech = [
        [
            span
            for turn in turns
            if turn.speaker == speaker and turn.kind != "dtmf"
            for span in get_speech_spans(turn)
        ]
        for speaker in ("caller", "agent")
    ]
    return intervals, speech


def _scan_call(
    call: Call, turns: list[Turn], detector: PiiDetector
) -> tuple[dict[str, Any], dict[int, list[RedactionSpan]]]:
    spans = defaultdict(list)
    for span in detector.find_spans(((turn.speaker, turn.text or "") for turn in turns), is_speech=True):
        spans[span.utterance_index].append(span)
    tools = [
        tool.model_copy(
            update={
                name: detector.redact_json(getattr(tool, name), tool.name)
                for name in ("arguments", "response", "problem", "fault")
            }
        )
        for tool in call.tool_calls
    ]
    other_fields = call.model_dump(exclude=_UNSCANNED_FIELDS, exclude_defaults=True)
    changed = {name: new for name, old in other_fields.items() if (new := detector.redact_json(old)) != old}
    if not changed:
        return {"tool_calls": tools}, spans
    all_fields = call.model_dump(exclude={"turns", "tool_calls"})
    if "origin" in changed:
        changed["origin"] = all_fields["origin"] | changed["origin"]
    redacted = Call.model_validate(all_fields | changed)
    return {"tool_calls": tools} | {name: getattr(redacted, name) for name in changed}, spans


def redact_turn(turn: Turn, spans: list[RedactionSpan]) -> Turn:
    if not turn.text:
        return turn
    text, sentences, offset = redact_text(turn.text, spans), [], 0
    for sentence in turn.sentences:
        position = turn.text.find(sentence.text, offset)
        sentence_text = redact_text(sentence.text, spans, position) if position >= 0 else spans[0].placeholder
        sentences.append(sentence.model_copy(update={"text": sentence_text}))
        offset = max(offset, position + len(sentence.text)) if position >= 0 else offset
    return turn.model_copy(
        update={"text": text, "sentences": sentences, "intended": turn.intended and text, "edits": []}
    )
