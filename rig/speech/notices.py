"""Separates the notices and menus at the start of a call from the greeting."""

from collections.abc import Callable

from rig.record import Turn
from rig.record.turn import NOTICE_PAUSE_MS
from rig.text.turn_cues import classify_opening_cue, contains_notice, is_greeting

_SENTENCE_PAUSE_MS = 250
_MAX_PARTS = 12
"""Bounds the cost of transcribing the parts."""


def split_opening(opening: Turn, transcribe: Callable[[list[Turn]], None]) -> list[Turn]:
    """Return the notices and then the greeting, or only `opening` if no greeting follows a notice.

    `opening` is transcribed. `transcribe` sets the transcripts of other turns.
    """
    min_pause_ms = _SENTENCE_PAUSE_MS if contains_notice(opening.text or "") else NOTICE_PAUSE_MS
    parts = _split_at_pauses(opening, min_pause_ms)
    if len(parts) > _MAX_PARTS:
        parts = _split_at_pauses(opening, NOTICE_PAUSE_MS)
    if not 1 < len(parts) <= _MAX_PARTS:
        return [opening]
    transcribe(parts)
    if not (index := find_greeting_index(parts)):
        return [opening]
    notices = _split_at_pauses(_select_range(opening, 0, parts[index - 1].span[1]), NOTICE_PAUSE_MS)
    greeting = _select_range(opening, parts[index].span[0], opening.span[1])
    parts_by_span = {part.span: part for part in parts}
    turns = [parts_by_span.get(turn.span, turn) for turn in (*notices, greeting)]
    transcribe([turn for turn in turns if turn.span not in parts_by_span])
    for notice in turns[:-1]:
        notice.is_notice = True
    return turns


def find_greeting_index(parts: list[Turn]) -> int:
    """Return the index of the transcribed part that starts the greeting. 0 if no notice precedes one."""
    greeting_index, follows_notice, has_greeted = 0, False, False
    for index, part in enumerate(parts):
        text = part.text or ""
        cue = classify_opening_cue(text)
        if cue in ("notice", "menu") or _is_foreign(part):
            follows_notice = True
            continue
        is_after_pause = index and part.span[0] - parts[index - 1].span[1] >= NOTICE_PAUSE_MS
        # A notice between a salutation and a question, with no long pause, is part of the greeting.
        if follows_notice and (is_after_pause or (is_greeting(text) and not has_greeted)):
            greeting_index, follows_notice = index, False
        if cue == "question":
            break
        has_greeted |= is_greeting(text)
    return greeting_index


def _is_foreign(part: Turn) -> bool:
    recognition = part.recognition
    return bool(recognition and recognition.unreliable == "foreign" and not recognition.is_bilingual)


def _split_at_pauses(turn: Turn, min_pause_ms: int) -> list[Turn]:
    ranges = [list(turn.spans[0])]
    for start_ms, end_ms in turn.spans[1:]:
        if start_ms - ranges[-1][1] >= min_pause_ms:
            ranges.append([start_ms, end_ms])
        ranges[-1][1] = end_ms
    return [_select_range(turn, start_ms, end_ms) for start_ms, end_ms in ranges]


def _select_range(turn: Turn, start_ms: int, end_ms: int) -> Turn:
    """Return the speech of `turn` in the range as a new turn, with no transcript or audio metrics."""
    spans = [span for span in turn.spans if start_ms <= span[0] < end_ms]
    return Turn(
        speaker="agent",
        start_ms=spans[0][0],
        end_ms=spans[-1][1],
        spans=spans,
        cuts_ms=[at_ms for at_ms in turn.cuts_ms if start_ms < at_ms <= end_ms],
        stop_ms=turn.stop_ms if end_ms == turn.end_ms else None,
    )
