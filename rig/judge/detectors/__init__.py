"""The registry of built-in findings, which are detected on every call without an expectation.

To add a detector, write a function `(call, scenario) -> Iterator[Detection]` in a module of this package and
add an entry to `BUILT_IN`. Scoring, `severities`, `no_finding` and the rules hash all read that entry.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

from rig.errors import BadInput, suggest_name
from rig.judge.base import Detection
from rig.judge.detectors import (
    audio,
    causes,
    consistency,
    content,
    delivery,
    dialogue_state,
    distortion,
    pronunciation,
    repetition,
    replies,
    turn_taking,
)
from rig.judge.scoring import HARD_GATES, Criterion
from rig.record import Call, Finding
from rig.record.judgement import Severity
from rig.suite.scenario import Scenario

Detector = Callable[[Call, Scenario], Iterator[Detection]]


@dataclass(frozen=True)
class FindingKind:
    criterion: Criterion
    usual_cause: str | causes.CauseRule | None
    """A text only if the finding itself is evidence of that cause. Otherwise a rule that reads the call."""
    detectors: Sequence[Detector] = ()
    _: KW_ONLY
    severity: Severity = "warn"
    """The default for what `detectors` yield. A suite's `severities` overrides it."""
    needs_audio: bool = True
    needs_transcript: bool = False
    needs_live_call: bool = False
    """Skipped on imported calls, where the fault is unobservable or could be the recorder's."""
    affects_audio: bool = False
    """An audio fault that is scored under a criterion other than `resilience`."""

    @property
    def is_audio_fault(self) -> bool:
        """Whether the fault is in the signal or its delivery. The checkup's audio row counts these kinds."""
        return self.affects_audio or (self.criterion == "resilience" and self.needs_audio)

    def applies_to(self, call: Call) -> bool:
        return not (self.needs_live_call and call.source == "imported")

    def lacks_evidence(self, call: Call) -> bool:
        """Whether `call` lacks the tool calls, audio or transcript that detection needs."""
        if self.criterion == "tools":
            return not call.tool_calls
        if call.medium == "text":
            return self.needs_audio
        return self.needs_transcript and (call.has_untranscribed_speech or bool(call.unreliable_replies))


# Detectors run in this order, which breaks ties between findings with equal timestamps.
BUILT_IN = {
    "no_reply": FindingKind(  # see `detect_faults`
        "dialogue",
        causes.infer_no_reply_cause,
        needs_audio=False,
    ),
    "ended_early": FindingKind(
        "dialogue",
        causes.infer_early_end_cause,
        [replies.detect_early_end, replies.detect_error_ending],
        severity="fail",
        needs_audio=False,
    ),
    "loop": FindingKind(
        "dialogue",
        causes.infer_loop_cause,
        [repetition.detect_loop, dialogue_state.detect_non_understanding_loop],
        needs_audio=False,
        needs_transcript=True,
    ),
    "markup_spoken": FindingKind(
        "tone",
        "The model's text goes to speech with its markup or tool calls in it.",
        [content.detect_spoken_markup],
        needs_audio=False,
        needs_transcript=True,
    ),
    "reasoning_spoken": FindingKind(
        "tone",
        "The model's reasoning tokens go to speech together with its reply.",
        [content.detect_spoken_reasoning],
        needs_audio=False,
        needs_transcript=True,
    ),
    "repeated_sentence": FindingKind(
        "dialogue",
        None,
        [repetition.detect_repeated_sentence],
        needs_audio=False,
        needs_transcript=True,
    ),
    "repeated_greeting": FindingKind(
        "dialogue",
        None,
        [dialogue_state.detect_repeated_greeting],
        needs_audio=False,
        needs_transcript=True,
    ),
    "stale_reply": FindingKind(
        "dialogue",
        None,
        [dialogue_state.detect_stale_replies],
        needs_audio=False,
        needs_transcript=True,
    ),
    "garbled_speech": FindingKind(
        "resilience",
        None,
        [content.detect_garbled_speech, pronunciation.detect_spelled_words],
        needs_transcript=True,
    ),
    "wrong_language": FindingKind(
        "dialogue",
        None,
        [content.detect_wrong_language],
        needs_transcript=True,
    ),
    "repeated_tool_call": FindingKind(
        "tools",
        causes.infer_repeated_tool_cause,
        [content.detect_repeated_writes],
        needs_audio=False,
    ),
    "talked_over": FindingKind(
        "dialogue",
        causes.infer_talk_over_cause,
        [turn_taking.detect_ignored_barge_ins, turn_taking.detect_early_turn_taking],
    ),
    "false_stop": FindingKind(
        "dialogue",
        causes.infer_false_stop_cause,
        [turn_taking.detect_false_stops],
    ),
    "backchannel_answered": FindingKind(
        "dialogue",
        "Caller audio during playback is queued, and is processed as a turn when the reply ends.",
        [dialogue_state.detect_answered_backchannels],
        needs_transcript=True,
        needs_live_call=True,
    ),
    "self_interrupted": FindingKind(
        "dialogue", causes.infer_self_interruption_cause, [turn_taking.detect_self_interruption]
    ),
    "double_reply": FindingKind(
        "dialogue",
        causes.infer_double_reply_cause,
        [repetition.detect_double_replies],
        needs_transcript=True,
    ),
    "early_idle_prompt": FindingKind(
        "dialogue",
        causes.infer_idle_prompt_cause,
        [content.detect_early_idle_prompt],
        needs_transcript=True,
    ),
    "underrun": FindingKind(
        "resilience",
        audio.infer_underrun_cause,
        [audio.detect_underruns],
        needs_live_call=True,
    ),
    "audio_header": FindingKind(
        "resilience", "The voice returns WAV files. Ask it for raw audio.", [audio.detect_audio_headers]
    ),
    "clipping": FindingKind(
        "resilience",
        "A gain stage overdrives the audio, or float samples are scaled past full scale.",
        [distortion.detect_clipping],
    ),
    "crackle": FindingKind(
        "resilience",
        "Chunks are resampled or decoded one by one, or each has a header or padding.",
        [distortion.detect_crackle],
    ),
    "looping_audio": FindingKind(
        "resilience", "A buffer is sent again when no new audio is ready.", [distortion.detect_looping_audio]
    ),
    "audio_noise": FindingKind(
        "resilience",
        "A background track is too loud, or data that is not speech is mixed into it.",
        [distortion.detect_noise],
    ),
    "low_volume": FindingKind(
        "resilience",
        "A gain stage attenuates the audio, or samples are scaled for another bit depth.",
        [distortion.detect_low_volume],
    ),
    "volume_change": FindingKind(
        "resilience",
        "Replies come from sources with different gains, or ducking is never released.",
        [consistency.detect_volume_change],
    ),
    "voice_change": FindingKind(
        "resilience",
        "A fallback TTS provider, or a request that lacks the voice or its sample rate.",
        [consistency.detect_voice_change],
    ),
    "speaking_rate_change": FindingKind(
        "tone",
        "A TTS request has another speed setting.",
        [consistency.detect_speaking_rate_change],
        affects_audio=True,
        needs_transcript=True,
    ),
    "truncated_reply": FindingKind(
        "dialogue",
        "The TTS stream closes or is dropped before its last audio is sent.",
        [delivery.detect_truncated_replies],
        affects_audio=True,
    ),
    "stalled_reply": FindingKind(
        "dialogue",
        "Text or audio stays in a buffer until the next turn flushes it.",
        [delivery.detect_stalled_replies],
        needs_transcript=True,
    ),
    "stale_audio": FindingKind(
        "dialogue",
        "An interruption clears the carrier's queue, but not the agent's own buffers.",
        [delivery.detect_stale_audio],
        affects_audio=True,
        needs_live_call=True,
    ),
    "clipped_greeting": FindingKind(
        "resilience",
        causes.infer_clipped_greeting_cause,
        [audio.detect_clipped_greeting],
        needs_transcript=True,
        needs_live_call=True,
    ),
    "cut_off": FindingKind(
        "dialogue",
        "It hangs up when the goodbye is sent, not when it has been played.",
        [replies.detect_cut_off],
        needs_live_call=True,
    ),
    "no_hang_up": FindingKind(
        "dialogue", "Nothing ends the call.", [replies.detect_missing_hang_up], needs_transcript=True
    ),
    "dead_air": FindingKind("dialogue", causes.infer_dead_air_cause, [replies.detect_dead_air]),
    "slowing_down": FindingKind(
        "dialogue",
        None,
        [replies.detect_latency_growth],
    ),
    "keys_lost": FindingKind(
        "dialogue",
        causes.infer_lost_keys_cause,
        [content.detect_lost_dtmf],
        needs_live_call=True,
    ),
    # These are reported, with their severity, during the call or by audio analysis.
    "endless_reply": FindingKind(
        "dialogue",
        causes.infer_endless_reply_cause,
        needs_audio=False,
        needs_live_call=True,
    ),
    "wrong_sample_rate": FindingKind(
        "resilience", "The voice's sample rate is not the one that the pipeline assumes."
    ),
    "unintelligible": FindingKind(
        "resilience", "The audio is not in the wire's encoding: PCM or MP3 sent as mu-law."
    ),
    "protocol_error": FindingKind(
        "resilience",
        None,
        needs_audio=False,
        needs_live_call=True,
    ),
}
"""Each kind is one check in the rules score, which passes if the call has no finding of that kind."""

_OTHER_CAUSES: dict[str, causes.CauseRule | None] = {
    "unreachable": None,  # its message has the transport's own diagnosis
    "invalid_tool_call": causes.infer_invalid_arguments_cause,
}


def detect_faults(call: Call, scenario: Scenario, *, greeting_required: bool) -> Iterator[Finding]:
    is_audio = call.medium == "audio"
    # Missing replies and invalid tool calls have no default severity: it depends on what followed.
    if call.source == "imported":
        yield from replies.detect_missing_imported_replies(
            call, scenario, greeting_required=greeting_required
        )
    elif is_audio:
        yield from replies.detect_missing_replies(call, scenario, greeting_required=greeting_required)
    else:
        yield from replies.detect_missing_chat_replies(call, scenario, greeting_required=greeting_required)
    yield from content.detect_invalid_tool_calls(call)
    for name, kind in BUILT_IN.items():
        if kind.applies_to(call) and (is_audio or not kind.needs_audio):
            for detector in kind.detectors:
                for detection in detector(call, scenario):
                    yield Finding(kind=name, severity=kind.severity, **detection._asdict())
    if is_audio:  # a diagnostic hint, which is not scored
        yield from audio.detect_one_way_audio(call, scenario)


def apply_severities(findings: list[Finding], call: Call, scenario: Scenario) -> list[Finding]:
    """Apply `scenario.severities` to the built-in findings, and fill in the causes that `call` supports."""
    adjusted = []
    for finding in findings:
        if (finding.kind in BUILT_IN or finding.kind in _OTHER_CAUSES) and finding.severity != "error":
            if (severity := scenario.severities.get(finding.kind, finding.severity)) == "off":
                continue
            cause = finding.usual_cause or _infer_cause(call, finding)
            finding = finding.model_copy(update={"severity": severity, "usual_cause": cause})
        adjusted.append(finding)
    return adjusted


def _infer_cause(call: Call, finding: Finding) -> str | None:
    cause = BUILT_IN[finding.kind].usual_cause if finding.kind in BUILT_IN else _OTHER_CAUSES[finding.kind]
    return cause(call, finding) if callable(cause) else cause


def validate_finding_kind(kind: str) -> None:
    if kind not in (kinds := [*BUILT_IN, "invalid_tool_call"]):
        raise BadInput(f"there is no built-in finding named {kind!r}. {suggest_name(kind, kinds)}")


def validate_adjustable_kind(kind: str) -> None:
    if kind in HARD_GATES:
        raise BadInput(f"{kind} is a hard gate, whose severity is fixed. Remove it here.")
    validate_finding_kind(kind)
