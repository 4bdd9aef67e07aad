"""Extracts the caller's turns, timing and audio from a production call.

The original agent's voice is removed: its echo is subtracted where both speak, and the caller's channel is
muted where only the agent speaks.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from rig.audio.clip import Clip, Span
from rig.audio.codecs import FRAME_MS
from rig.audio.files import StoredTrack
from rig.caller.replay import Excerpt, RecordedCaller
from rig.production.audio.separation import remove_echo
from rig.record import Turn
from rig.record.call import ReplayedTurn, ReplayTiming
from rig.record.turn import contains_redaction

_MARGIN_MS = 80
"""Includes the low-energy sounds at word boundaries."""
_ECHO_MS = 1000
_CONTEXT_MS = 10_000
"""Audio on each side of an excerpt, from which the echo path is estimated."""
_FADE_MS = 10


def extract_excerpts(
    caller_turns: Sequence[Turn], turns: Sequence[Turn], recording: Path, *, is_contiguous: bool
) -> list[Excerpt]:
    """With `is_contiguous`, the excerpts are frame-aligned and cover the recording from its start."""
    spans = [Span(max(0, turn.span[0] - _MARGIN_MS), turn.span[1] + _MARGIN_MS) for turn in caller_turns]
    if is_contiguous:
        boundaries_ms = [0, *(start_ms for start_ms, _ in spans[1:]), spans[-1].end_ms]
        spans = [Span(*pair) for pair in pairwise(ms - ms % FRAME_MS for ms in boundaries_ms)]
    length_ms = max(turn.span[1] for turn in caller_turns) + _MARGIN_MS
    replies = (turn for turn in turns if turn.speaker == "agent")
    is_sent = _create_speech_mask(caller_turns, length_ms, _MARGIN_MS) | ~_create_speech_mask(
        replies, length_ms, _ECHO_MS
    )
    excerpts = []
    with soundfile.SoundFile(recording) as file:
        for turn, (from_ms, until_ms) in zip(caller_turns, spans, strict=True):
            clip = _apply_mask(
                _read_caller_audio(file, from_ms, until_ms),
                is_sent[from_ms:until_ms],
                fades_at_ends=not is_contiguous,
            )
            excerpts.append(
                Excerpt(clip, [Span(start - from_ms, end - from_ms) for start, end in turn.spans])
            )
    return excerpts


def _read_caller_audio(file: soundfile.SoundFile, from_ms: int, until_ms: int) -> Clip:
    zero_ms = max(0, from_ms - _CONTEXT_MS)
    caller, _ = remove_echo(
        *(StoredTrack(file, channel).slice_ms(zero_ms, until_ms + _CONTEXT_MS) for channel in (0, 1))
    )
    return caller.slice_ms(from_ms - zero_ms, until_ms - zero_ms)


def _create_speech_mask(turns: Iterable[Turn], length_ms: int, after_ms: int) -> NDArray[np.bool_]:
    """Return a per-millisecond mask of the turns' speech, from _MARGIN_MS before to `after_ms` after."""
    mask = np.zeros(length_ms, bool)
    for turn in turns:
        for start_ms, end_ms in turn.spans:
            mask[max(0, start_ms - _MARGIN_MS) : end_ms + after_ms] = True
    return mask


def _apply_mask(clip: Clip, is_sent: NDArray[np.bool_], *, fades_at_ends: bool) -> Clip:
    padded = np.pad(is_sent, _FADE_MS // 2, "constant" if fades_at_ends else "edge")
    gains = np.convolve(padded, np.full(_FADE_MS + 1, 1 / (_FADE_MS + 1), np.float32), "valid")
    at_ms = np.arange(len(clip.samples)) * 1000 // clip.rate
    return Clip(clip.samples * gains.take(at_ms, mode="clip"), clip.rate)


_LAST_SYLLABLE_MS = 150
"""A caller who starts this close to the end of a completed reply is not interrupting."""
_PAUSE_MS = 500
"""A caller who starts in a pause of at least this length is not interrupting."""


def extract_caller_part(
    turns: Sequence[Turn], timing: ReplayTiming, recording: Path | None
) -> RecordedCaller:
    """Without a `recording`, turns that have no transcript are omitted."""
    indices = [
        index
        for index, turn in enumerate(turns)
        if turn.speaker == "caller" and turn.kind != "silence" and (turn.spans if recording else turn.text)
    ]
    caller_turns = [turns[index] for index in indices]
    return RecordedCaller(
        timing,
        [_create_cue(turns, index, is_timed=bool(recording)) for index in indices],
        [turn.text for turn in caller_turns],
        extract_excerpts(caller_turns, turns, recording, is_contiguous=timing == "original")
        if recording and caller_turns
        else [],
        (caller_turns[0].start_ms or 0) if caller_turns else 0,
    )


def _create_cue(turns: Sequence[Turn], index: int, *, is_timed: bool) -> ReplayedTurn:
    turn = turns[index]
    # A recognizer may drop "redacted, redacted, …" as noise, and the caller never said it.
    expects_reply = _has_reply(turns, index) and not (is_timed and contains_redaction(turn.text))
    cue = ReplayedTurn(old_turn=index, reply="required" if expects_reply else "optional")
    previous_reply = next(
        (
            turns[earlier_index]
            for earlier_index in reversed(range(index))
            if turns[earlier_index].speaker == "agent"
        ),
        None,
    )
    if not previous_reply:
        return cue
    offset_ms = turn.span[0] - previous_reply.span[0] if is_timed else 0
    if turn.kind == "backchannel":
        cue.backchannel_after_ms, cue.reply = offset_ms, "optional"
    elif is_timed and _is_interrupted(previous_reply, turn.span[0]):
        cue.interrupt_after_ms = offset_ms
    return cue


def _is_interrupted(reply: Turn, at_ms: int) -> bool:
    end_ms = reply.span[1]
    is_in_pause = any(
        before[1] <= at_ms < after[0] and after[0] - before[1] >= _PAUSE_MS
        for before, after in pairwise(reply.spans)
    )
    return not is_in_pause and end_ms - at_ms > (0 if end_ms in reply.cuts_ms else _LAST_SYLLABLE_MS)


def _has_reply(turns: Sequence[Turn], index: int) -> bool:
    prompt = turns[index]
    for later in (turns[later_index] for later_index in range(index + 1, len(turns))):
        if later.speaker == "caller" and later.kind != "backchannel":
            break
        if later.speaker == "agent" and (later.end_ms is None or later.end_ms >= (prompt.end_ms or 0)):
            return prompt.kind == "speech"
    return False
