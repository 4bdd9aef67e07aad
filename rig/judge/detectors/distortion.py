"""Detectors of distortion within one reply: clipping, crackle, loops, noise and a low level."""

from collections.abc import Iterator

from rig.judge.base import Detection
from rig.record import Call, Turn
from rig.record.turn import AudioArtifact, AudioQuality
from rig.suite.scenario import Scenario
from rig.text.dialog_acts import announces_transfer

_MIN_SPEECH_MS = 800
_MAX_CLIPPED = 0.02
_MAX_SATURATED = 0.06
"""Clean telephone speech has at most 3% of its samples near its peak."""
_LOOP_ONSET_MS = 300
_MIN_LEVEL_DB = -39
_MIN_SILENCE_COUNT = 8
"""Healthy telephone speech has at most three in 10 s."""
_MAX_MS_PER_SILENCE = 1000


def list_measured_replies(call: Call) -> list[tuple[Turn, AudioQuality]]:
    """Return the replies that are long enough to have a level. Static in place of speech has none."""
    if call.has_finding("unintelligible"):
        return []
    return [
        (turn, turn.sound) for turn in call.agent_turns if turn.sound and turn.speech_ms >= _MIN_SPEECH_MS
    ]


def find_artifacts(call: Call, *kinds: str) -> Iterator[tuple[Turn, AudioArtifact]]:
    if call.has_finding("unintelligible"):
        return
    for turn in call.agent_turns:
        for artifact in turn.sound.artifacts if turn.sound else ():
            if artifact.kind in kinds:
                yield turn, artifact


def list_inserted_silences(turn: Turn) -> list[tuple[int, int]]:
    """Return the short silences that the agent sent, if they are frequent enough to make `turn` choppy."""
    silences = turn.sound.inserted_silences if turn.sound else []
    return silences if len(silences) >= max(_MIN_SILENCE_COUNT, turn.speech_ms / _MAX_MS_PER_SILENCE) else []


def detect_clipping(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn, sound in list_measured_replies(call):
        if sound.clipped > _MAX_CLIPPED:
            evidence = f"{sound.clipped:.0%} of its samples are at full scale"
        elif sound.saturated and sound.saturated > _MAX_SATURATED and not sound.artifacts:
            evidence = f"{sound.saturated:.0%} of its samples are flattened at its peak level"
        else:
            continue
        yield Detection(at_ms=turn.start_ms, step=turn.step, message=f"the speech is clipped: {evidence}")
        return


def detect_crackle(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn, crackle in find_artifacts(call, "crackle"):
        duration_s = (crackle.end_ms - crackle.start_ms) / 1000
        # Each edge of an underrun is a click.
        gap_count = len(list_inserted_silences(turn) or (turn.sound.gaps if turn.sound else ()))
        if _is_during_speech(turn, crackle) and 4 * gap_count < (crackle.value or 0):
            message = f"the speech crackles: at least {crackle.value:.0f} clicks in {duration_s:.1f} s"
            yield Detection(at_ms=crackle.start_ms, step=turn.step, message=message)
            return


def detect_looping_audio(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn, loop in find_artifacts(call, "loop", "stutter"):
        if _starts_in_speech(turn, loop) and not _may_be_signalling(turn, loop):
            duration_s = (loop.end_ms - loop.start_ms) / 1000
            message = (
                f"the speech stutters: {loop.value:.0f} fragments play twice in {duration_s:.1f} s"
                if loop.kind == "stutter"
                else f"the same {loop.value:.0f} ms of audio repeats for {duration_s:.1f} s"
            )
            yield Detection(at_ms=loop.start_ms, step=turn.step, message=message)
            return


def detect_noise(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn, noise in find_artifacts(call, "hum", "hiss", "tone", "noise_burst", "sustained"):
        duration_ms = noise.end_ms - noise.start_ms
        if noise.kind == "hum":
            message = f"a steady {noise.value:.0f} Hz hum accompanies the speech"
        elif noise.kind == "hiss":
            message = f"constant noise is only {noise.value:.0f} dB below the speech"
        elif _may_be_signalling(turn, noise):
            continue
        elif noise.kind == "noise_burst":
            message = f"the reply contains {duration_ms} ms of loud noise"
        elif noise.kind == "sustained":
            if not _starts_in_speech(turn, noise) or _overlaps_loop(turn, noise):
                continue
            message = f"the speech turns into a sustained sound, for at least {duration_ms / 1000:.1f} s"
        elif turn.span[0] + 200 < noise.start_ms and noise.end_ms < turn.span[1] - 200:
            message = f"a {noise.value:.0f} Hz tone sounds for {duration_ms} ms inside the reply"
        else:
            continue  # a beep before or after speech is a cue for the caller
        yield Detection(at_ms=noise.start_ms, step=turn.step, message=message)
        return


def _starts_in_speech(turn: Turn, artifact: AudioArtifact) -> bool:
    return any(start_ms <= artifact.start_ms <= end_ms + _LOOP_ONSET_MS for start_ms, end_ms in turn.spans)


def _overlaps_loop(turn: Turn, artifact: AudioArtifact) -> bool:
    """A short loop also has a constant envelope, and is the more specific measurement."""
    return any(
        other.kind == "loop" and other.start_ms < artifact.end_ms and artifact.start_ms < other.end_ms
        for other in (turn.sound.artifacts if turn.sound else ())
    )


def _is_during_speech(turn: Turn, artifact: AudioArtifact) -> bool:
    """Typing or music while a tool runs is in a pause of the turn, and is intentional."""
    overlap_ms = sum(
        max(0, min(end_ms, artifact.end_ms) - max(start_ms, artifact.start_ms))
        for start_ms, end_ms in turn.spans
    )
    return 2 * overlap_ms > artifact.end_ms - artifact.start_ms


def _may_be_signalling(turn: Turn, artifact: AudioArtifact) -> bool:
    """A notice, a hold or a transfer may come with a beep, a ringback tone or music."""
    is_tone_in_greeting = turn.step is None and artifact.kind in ("tone", "sustained")
    is_waiting = announces_transfer(turn.text or "") or any(sentence.holds for sentence in turn.sentences)
    return is_tone_in_greeting or is_waiting


def detect_low_volume(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """One quiet reply among others is a `volume_change`."""
    replies = list_measured_replies(call)
    if replies and (level_db := max(sound.loudness_db for _, sound in replies)) < _MIN_LEVEL_DB:
        message = f"the speech is at {level_db:.0f} dBFS at most; telephone speech is near -20 dBFS"
        yield Detection(at_ms=replies[0][0].start_ms, message=message)


def describe_non_speech(call: Call, from_ms: int, until_ms: int) -> str:
    """Return a message suffix about the agent's non-speech audio between `from_ms` and `until_ms`."""
    duration_ms = sum(
        max(0, min(end_ms, until_ms) - max(start_ms, from_ms)) for start_ms, end_ms in call.non_speech_spans
    )
    if not duration_ms:
        return ""
    duration_text = f"{duration_ms} ms" if duration_ms < 1000 else f"{duration_ms / 1000:.1f} s"
    return f"; during the wait it sent {duration_text} of sound that is not speech"
