"""Detectors of faults in the audio signal and its delivery."""

import re
from collections.abc import Iterator

from rig.judge.base import Detection
from rig.judge.detectors.delivery import find_cut_replies
from rig.judge.detectors.distortion import find_artifacts, list_inserted_silences
from rig.record import Call, Finding, Turn
from rig.suite.scenario import Scenario
from rig.text.variants import split_comparable_words

_CLICK_TO_SPEECH_MS = 500
_MIN_REMAINING_WORDS = 2
_MAX_SHORT_HOLE_MS = 1200
_CALLER_ONSET_MS = 500
_MIN_GAP_COUNT = 4
_MAX_MS_PER_GAP = 1500
_CLIPPED_OPENING = re.compile(
    r"(?i)\W*(?:(?:you |so much )?for (?:calling|contacting|your call)|calling|reached)\b"
)
_OPENING = re.compile(
    r"(?i)\W*(?:hello|hi|hey|good|thanks?|welcome|this|you|your|i|we|how|what|please|it|hola|bonjour|hallo)\b"
)
"""Tightly trimmed TTS audio starts abruptly too, but retains its first word."""


def detect_underruns(call: Call, scenario: Scenario) -> Iterator[Detection]:
    min_duration_ms = scenario.limits.hole_ms + (call.pacing_max_ms or 0)
    dropouts = [
        (start_ms, end_ms - start_ms, turn)
        for turn in call.agent_turns
        for start_ms, end_ms in _list_dropouts(turn, min_duration_ms, call.pacing_max_ms or 0)
        if not any(start_ms - 20 < ms < end_ms for ms in turn.clears_ms)
    ]
    # An agent may pause its audio during a backchannel, and audio after a DTMF digit may be a new reply.
    dropouts = [
        (start_ms, duration_ms, turn)
        for start_ms, duration_ms, turn in dropouts
        if not any(_may_explain_gap(prompt, start_ms, duration_ms) for prompt in call.caller_turns)
    ]
    dropouts += [
        (turn.span[1], rest.span[0] - turn.span[1], turn)
        for turn, rest in find_cut_replies(call, scenario)
        if rest
    ]
    dropouts.sort(key=lambda dropout: dropout[0])
    if dropouts:
        at_ms, _, turn = dropouts[0]
        count, total_ms = len(dropouts), sum(ms for _, ms, _ in dropouts)
        count_text = "a hole" if count == 1 else f"{count} holes"
        message = f"the audio ran out inside a phrase: {count_text}, {total_ms} ms in all"
        yield Detection(at_ms=at_ms, step=turn.step, message=message)


def _list_dropouts(turn: Turn, min_duration_ms: float, lag_ms: float) -> list[tuple[int, int]]:
    """One gap that the agent sent as silence can be a pause between trimmed sentences, but many cannot."""
    if not turn.sound:
        return []
    if silences := list_inserted_silences(turn):  # the rig's scheduling lag cannot cause these
        return silences
    holes = [
        (start_ms, end_ms)
        for start_ms, end_ms in turn.sound.holes
        if end_ms - start_ms >= min_duration_ms
        and (end_ms - start_ms <= _MAX_SHORT_HOLE_MS or not _is_between_sentences(turn, start_ms))
    ]
    gaps = [gap for gap in turn.sound.gaps if gap[1] - gap[0] > lag_ms]
    speech_ms = turn.speech_ms
    is_choppy = len(gaps) >= max(_MIN_GAP_COUNT + len(turn.sentences), speech_ms / _MAX_MS_PER_GAP)
    return gaps if is_choppy and len(gaps) > len(holes) else holes


def infer_underrun_cause(call: Call, finding: Finding) -> str:
    if any(map(list_inserted_silences, call.agent_turns)):
        return "Chunks are padded with silence, or samples are zeroed at their boundaries."
    return "Audio is sent slower than it plays. Send ahead, and let the carrier queue it."


def _is_between_sentences(turn: Turn, at_ms: int) -> bool:
    """Only a tightly trimmed voice ends a sentence abruptly, and then it ends the turn abruptly too."""
    is_trimmed = turn.sound is not None and turn.sound.end_drop_db is not None
    is_boundary = any(abs(sentence.end_ms - at_ms) < 50 for sentence in turn.sentences)
    return is_trimmed and (is_boundary or not turn.sentences)


def _may_explain_gap(prompt: Turn, start_ms: int, duration_ms: int) -> bool:
    """A caller who starts to speak well into a gap did not cause it."""
    if not (prompt.spans or prompt.kind == "dtmf"):
        return False
    reach_ms = duration_ms if prompt.kind == "dtmf" else min(duration_ms, _CALLER_ONSET_MS)
    return prompt.span[0] <= start_ms + reach_ms and start_ms < prompt.span[1] + 200


def detect_audio_headers(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Detect a WAV header that was transcoded as audio. Keyboard noise would not precede most turns."""
    turns = [turn for turn in call.agent_turns if turn.sound]
    turns_with_click = [
        turn
        for turn in turns
        if turn.sound and any(abs(ms - turn.span[0]) < _CLICK_TO_SPEECH_MS for ms in turn.sound.clicks_ms)
    ]
    clicks_ms = [ms for turn in turns_with_click if turn.sound for ms in turn.sound.clicks_ms]
    if (
        len(clicks_ms) > 1
        and len(turns_with_click) > 0.6 * len(turns)
        and not call.has_finding("audio_header")
        and not any(find_artifacts(call, "crackle"))
    ):
        message = f"a loud click comes before the agent's speech {len(clicks_ms)} times, as from a WAV header"
        yield Detection(at_ms=clicks_ms[0], message=message)


def detect_clipped_greeting(call: Call, scenario: Scenario) -> Iterator[Detection]:
    if not (greeting := call.greeting) or not greeting.text:
        return
    if missing_words := _find_missing_opening(greeting.text, scenario):
        message = f"the greeting lacks its first words, {missing_words!r}"
    elif _CLIPPED_OPENING.match(greeting.text):
        message = "the greeting lacks its first words"
    elif greeting.sound and greeting.sound.starts_abruptly and not _OPENING.match(greeting.text):
        message = "the greeting starts at full voice, in the middle of a word"
    else:
        return
    yield Detection(
        at_ms=greeting.start_ms,
        message=message,
        heard=greeting.text,
    )


def _find_missing_opening(greeting: str, scenario: Scenario) -> str | None:
    """Return the start of an expected phrase, if `greeting` begins with the rest of that phrase."""
    greeting_words = split_comparable_words(greeting)
    for phrase in filter(None, (expect.says for expect in scenario.expect)):
        expected_words = split_comparable_words(phrase)
        for missing_count in range(1, len(expected_words) - _MIN_REMAINING_WORDS + 1):
            if greeting_words[: len(expected_words) - missing_count] == expected_words[missing_count:]:
                return " ".join(expected_words[:missing_count])
    return None


def detect_one_way_audio(call: Call, scenario: Scenario) -> Iterator[Finding]:
    """SIP has one RTP path per direction. Nothing confirms that outbound audio arrives, so this warns."""
    if not call.ringing:
        return  # Not a simulated SIP call. An imported call has no script in which to look up turns.
    prompts = [turn for turn in call.caller_turns if scenario.turns[turn.step or 0].expects_reply]
    has_only_greeted = call.agent_turns and all(turn.step is None for turn in call.agent_turns)
    if prompts and has_only_greeted and call.ended.by == "caller":
        yield Finding(
            kind="one_way_audio",
            severity="warn",
            message="one-way audio, perhaps: the agent greeted the caller, and then answered nothing",
            usual_cause="If its log shows no speech, a firewall, NAT or hold keeps the rig's RTP from it.",
        )
