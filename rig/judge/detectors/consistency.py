"""Detectors of a change between the replies of one call: in voice, volume or speaking rate."""

import re
from collections.abc import Iterator
from itertools import combinations
from math import log2
from statistics import median

from rig.judge.base import Detection
from rig.judge.detectors.distortion import list_measured_replies
from rig.record import Call, Turn
from rig.record.turn import AudioQuality, VoiceProfile
from rig.suite.scenario import Scenario
from rig.text.dialog_acts import announces_transfer, count_spoken_letters

Reply = tuple[Turn, AudioQuality]

_HAND_OFF = re.compile(
    r"(?i)\b(?:colleague|specialist|representative|supervisor|manager|operator|(?:hand|pass|switch)\w* you"
    r"|(?:please|to) hold|stay on the line|transf[eéi]\w+|verbinde\w*|trasferi\w+)\b"
)
_NOTICE = re.compile(r"(?i)\b(?:recorded|monitored|press|oprima|marque|presione|appuyez)\b")


def _group_by_speaker(call: Call) -> list[list[Reply]]:
    """Return runs of replies in which one speaker is expected.

    A notice or a menu may have its own voice, and so may whoever speaks after a transfer or a menu choice.
    """
    groups: list[list[Reply]] = [[]]
    measured = {turn.start_ms: sound for turn, sound in list_measured_replies(call)}
    has_greeted = False
    for turn in call.turns:
        text = turn.text or ""
        if turn.speaker == "caller":
            if turn.kind == "dtmf":
                groups.append([])
        elif turn.is_notice or announces_transfer(text) or _HAND_OFF.search(text) or _NOTICE.search(text):
            groups.append([])
        else:
            # The first turn can be a notice in any words, unless it asks the caller something.
            is_opening = not has_greeted and (turn.step is None or call.source == "imported")
            if turn.start_ms in measured and (not is_opening or text.endswith("?")):
                groups[-1].append((turn, measured[turn.start_ms]))
            has_greeted = has_greeted or turn.step is not None or text.endswith("?")
    return groups


_MAX_PAIR_DISTANCE = 1.5
_MAX_GROUP_DISTANCE = 1.3
"""Against two or more replies that resemble each other, a smaller distance is evidence enough."""
_MIN_DISTANCE_RATIO = 1.2
_DISTANCE_PER_SEMITONE, _MAX_SEMITONES = 0.02, 6
_MIN_SEMITONES = 1
"""At the same pitch, spelled letters or a short reply can account for the spectral distance."""


def detect_voice_change(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for group in _group_by_speaker(call):
        replies = [(turn, sound) for turn, sound in group if sound.voice and not sound.artifacts]
        voices = {turn.span[0]: sound.voice for turn, sound in replies if sound.voice}
        starts_ms = list(voices)
        for index, (turn, _) in enumerate(replies):
            earlier, later = starts_ms[max(0, index - 3) : index], starts_ms[index + 1 : index + 4]
            comparisons = [earlier + later] if earlier and later else []
            # Without a transcript, only a return to the earlier voice rules out an announced transfer.
            if all(other.text is not None for other, _ in replies[: index + 1]):
                comparisons += [earlier, later if len(later) > 1 and not earlier else []]
            if others := next((ms for ms in comparisons if _is_outlier(turn.span[0], ms, voices)), None):
                pitch_hz, usual_hz = (
                    voices[turn.span[0]].pitch_hz,
                    median(voices[ms].pitch_hz for ms in others),
                )
                pitches = f"its pitch is {pitch_hz:.0f} Hz, against {usual_hz:.0f} Hz"
                message = f"a reply is in another voice, with no transfer announced: {pitches}"
                yield Detection(at_ms=turn.start_ms, step=turn.step, message=message, heard=turn.text)
                return


def _is_outlier(start_ms: int, others_ms: list[int], voices: dict[int, VoiceProfile]) -> bool:
    def get_distance(first_ms: int, second_ms: int) -> float:
        """Return 0 for replies that are too far apart to have been compared."""
        return dict(voices[max(first_ms, second_ms)].distances).get(min(first_ms, second_ms), 0)

    if not others_ms:
        return False
    nearest = min(get_distance(start_ms, ms) for ms in others_ms)
    semitones = min(abs(12 * log2(voices[start_ms].pitch_hz / voices[ms].pitch_hz)) for ms in others_ms)
    if semitones < _MIN_SEMITONES:
        return False
    nearest += _DISTANCE_PER_SEMITONE * min(semitones, _MAX_SEMITONES)
    among_others = [distance for pair in combinations(others_ms, 2) if (distance := get_distance(*pair))]
    if not among_others:
        return nearest > _MAX_PAIR_DISTANCE
    return nearest > min(
        _MAX_PAIR_DISTANCE, max(_MAX_GROUP_DISTANCE, _MIN_DISTANCE_RATIO * median(among_others))
    )


_MAX_LEVEL_CHANGE_DB = 12


def detect_volume_change(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for replies in _group_by_speaker(call):
        for index, (turn, sound) in enumerate(replies[1:], start=1):
            change_db = sound.loudness_db - median(other.loudness_db for _, other in replies[:index])
            if abs(change_db) >= _MAX_LEVEL_CHANGE_DB:
                direction = "louder" if change_db > 0 else "quieter"
                message = f"a reply is {abs(change_db):.0f} dB {direction} than the replies before it"
                yield Detection(at_ms=turn.start_ms, step=turn.step, message=message, heard=turn.text)
                return


_MIN_RATE_LETTERS = 35
_MAX_RATE_RATIO = 1.55
_DICTATION = re.compile(
    r"(?i)\d|@|\b\w[-., ]+\w[-., ]+\w\b|(?:\b(?:zero|one|two|three|four|five|six|seven|eight|nine)\W+){2}"
)
"""Numbers and spelled letters are spoken slowly on purpose."""
_SLOWER_REQUEST = re.compile(r"(?i)\b(?:slow\w*|fast\w*|quick\w*|repeat|again)\b")


def detect_speaking_rate_change(call: Call, scenario: Scenario) -> Iterator[Detection]:
    if call.source == "imported" or any(
        _SLOWER_REQUEST.search(turn.text or "") for turn in call.caller_turns
    ):
        return  # a recording's agent may be a person, whose rate varies this much
    for replies in _group_by_speaker(call):
        rates: list[float] = []
        for turn, sound in replies:
            letter_count = count_spoken_letters(turn.text or "")
            is_complete = not (turn.clears_ms or turn.stop_ms or sound.artifacts or sound.gaps)
            if letter_count < _MIN_RATE_LETTERS or not is_complete or _DICTATION.search(turn.text or ""):
                continue
            rate = letter_count / turn.speech_ms
            if rates and not min(rates) / _MAX_RATE_RATIO < rate < max(rates) * _MAX_RATE_RATIO:
                message = f"a reply is spoken at {rate / median(rates):.1f} times the rate of those before it"
                yield Detection(at_ms=turn.start_ms, step=turn.step, message=message, heard=turn.text)
                return
            rates.append(rate)
