"""Detectors of replies that began but were truncated, stalled, or played on after a `clear`."""

import re
from collections.abc import Iterator
from itertools import pairwise
from math import inf

from rig.judge.base import Detection
from rig.judge.detectors.distortion import find_artifacts
from rig.record import Call, Turn
from rig.record.turn import Sentence
from rig.suite.scenario import Scenario
from rig.text.dialog_acts import announces_transfer, is_goodbye, is_presence_check
from rig.text.variants import compute_similarity

_VOWEL_LEVEL_DB = -6
_SPEECH_LEVEL_DB = -14
_MAX_HESITATION_MS = 3000
_DECAYED_DB = -22
_CALLER_LOOKBACK_MS = 2500
_HANG_UP_MS = 250
_MIN_REPLY_MS = 400
_SENTENCE_END = re.compile(r"(?<!\.\.)[.!?\u3002\uff01\uff1f\u0964\u061f]\W*$")
_DETERMINER = re.compile(r"\w (?:the|an?|your|our|my)[.\s\u2026-]*$")
_DANGLING_WORD = re.compile(r"(?:\b(?:the|an|your|our|my|and|or|but|because|if|than)| a)[.\s\u2026-]*$")
"""No English sentence ends with a determiner or a conjunction, whatever punctuation the recognizer adds."""


def detect_truncated_replies(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn, rest in find_cut_replies(call, scenario):
        if not rest:
            message = "the reply stops in mid-sentence, though the caller did not interrupt it"
            yield Detection(at_ms=turn.end_ms, step=turn.step, message=message, heard=turn.text)
            return


def find_cut_replies(call: Call, scenario: Scenario) -> Iterator[tuple[Turn, Turn | None]]:
    """Yield each reply that stops mid-word by itself, and the turn that resumes it after an underrun, if any.

    Tightly trimmed TTS audio also ends abruptly, so the words or the other replies must corroborate.
    """
    if any(section.noise.echo_db is not None for section in (scenario, *scenario.turns)):
        return  # `self_interrupted` reports a stop that the echo caused
    endings = [
        (turn, -100.0 if turn.sound.end_drop_db is None else turn.sound.end_drop_db)
        for turn in call.agent_turns
        if turn.sound and turn.sound.saturated is not None and not _was_interrupted(call, turn)
    ]
    decayed_count = sum(drop_db < _DECAYED_DB for _, drop_db in endings)
    is_punctuated = any(_SENTENCE_END.search(turn.text or "") for turn in call.agent_turns)
    for turn, drop_db in endings:
        text, is_live = (turn.text or "").rstrip(), call.source != "imported"
        rest = next((other for other in call.agent_turns if other.span[0] >= turn.span[1]), None)
        is_english = call.language.startswith("en")
        is_hesitation = rest is not None and rest.span[0] - turn.span[1] < _MAX_HESITATION_MS
        if is_english and is_live and _DETERMINER.search(text) and not is_hesitation:
            min_drop_db = -inf  # the text was cut, as by a token limit, and was spoken with a normal decay
        elif text.endswith(("...", "-", "\u2026", "\u2014")) or (is_english and _DANGLING_WORD.search(text)):
            min_drop_db = _DECAYED_DB
        elif text and is_punctuated and not _SENTENCE_END.search(text):
            min_drop_db = _SPEECH_LEVEL_DB
        # In a recording, a noise gate or the carrier's silence suppression also removes a decay.
        elif is_live and decayed_count >= len(endings) / 2 and not (text.endswith("?") or is_goodbye(text)):
            min_drop_db = _VOWEL_LEVEL_DB if text else _SPEECH_LEVEL_DB
        else:
            continue
        if drop_db > min_drop_db and turn.span[1] - turn.span[0] >= _MIN_REPLY_MS:
            is_resumed = is_live and rest and rest.sound and rest.sound.starts_abruptly
            yield turn, rest if is_resumed else None


def _was_interrupted(call: Call, reply: Turn) -> bool:
    """Whether a `clear`, the caller or the end of the call can explain the end of `reply`."""
    start_ms, end_ms = reply.span
    if reply.clears_ms or (call.ended.at_ms or end_ms) - end_ms < _HANG_UP_MS:
        return True
    return any(
        start < end_ms + _HANG_UP_MS and end > max(start_ms, end_ms - _CALLER_LOOKBACK_MS)
        for turn in call.caller_turns
        if not turn.is_silent
        for start, end in (turn.span, *((event.start_ms, event.end_ms) for event in turn.injections))
    )


def detect_stale_audio(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn, artifact in find_artifacts(call, "stale"):
        if (duration_ms := artifact.end_ms - artifact.start_ms) > (call.pacing_max_ms or 0):
            message = f"{duration_ms} ms of an interrupted reply was played after the agent's `clear`"
            yield Detection(at_ms=artifact.start_ms, step=turn.step, message=message)
            return


_MIN_SENTENCE_WORDS = 4
_MAX_REPEAT_SIMILARITY = 0.6
_CONTACT_PHRASE = re.compile(
    r"(?i)^\W*(?:yes|yeah|hi|hello|hey|sure|ok|okay|alright|well|oh|so|thanks?)\b"
    r"|\b(?:sorry|apolog\w+|here|there|hear\w*|listening|waiting|patience|holding|ready|help|assist\w*|need"
    r"|let me know|take your time|catch|seems?|sounds? like|respon\w+|hang up|disconnect\w*|again|please)\b"
)
"""The start of a new turn, which addresses the silence or the caller instead of continuing the answer."""


def detect_stalled_replies(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Detect an answer that continues after a long silence, unprompted or only after a "Hello?"."""
    if not call.language.startswith("en"):
        return
    sentences = [(turn, sentence) for turn in call.agent_turns for sentence in turn.sentences]
    for (turn, before), (next_turn, after) in pairwise(sentences):
        prompts = [
            prompt
            for prompt in call.caller_turns
            if not prompt.is_silent and prompt.span[1] > before.end_ms and prompt.span[0] < after.start_ms
        ]
        until_ms = prompts[0].span[0] if prompts else after.start_ms
        silence_ms = until_ms - before.end_ms - call.get_generation_ms_between(before.end_ms, until_ms)
        if (
            silence_ms <= scenario.limits.silence_ms + (call.pacing_max_ms or 0)
            or not all(_is_only_presence_check(prompt) for prompt in prompts)
            or (not prompts and call.source == "imported")  # a person at a keyboard pauses this long
            or turn.step is None
            or any(turn.span[0] < (tool.start_ms or 0) < after.start_ms for tool in call.tool_calls)
            or not _is_continuation(turn, before, after)
        ):
            continue
        trigger = f", and continued only after the caller said {prompts[-1].text!r}" if prompts else ""
        yield Detection(
            at_ms=before.end_ms,
            step=turn.step,
            message=f"the reply stalled for {(after.start_ms - before.end_ms) / 1000:.1f} s{trigger}",
            heard=next_turn.text,
        )
        return


def _is_only_presence_check(prompt: Turn) -> bool:
    text = prompt.intended or prompt.text or ""
    return is_presence_check(text) and len(text.split()) <= 6


def _is_continuation(turn: Turn, before: Sentence, after: Sentence) -> bool:
    earlier = [sentence for sentence in turn.sentences if sentence.end_ms <= before.end_ms]
    return not (
        before.text.endswith("?")
        or any(sentence.holds or announces_transfer(sentence.text) for sentence in earlier)
        or is_goodbye(before.text)
        or after.text.endswith("?")
        or len(after.text.split()) < _MIN_SENTENCE_WORDS
        or _CONTACT_PHRASE.search(after.text)
        or is_goodbye(after.text)
        or any(compute_similarity(sentence.text, after.text) > _MAX_REPEAT_SIMILARITY for sentence in earlier)
    )
