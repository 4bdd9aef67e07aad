"""Post-call audio analysis: a finished call's turns, timings, transcripts and recording."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from rig.audio.clip import Clip
from rig.audio.files import StoredTrack, encode_stereo_flac
from rig.record import Finding, Turn
from rig.record.turn import Recognition
from rig.speech.asr import Recognizer, SegmentScorer
from rig.speech.audio_quality import detect_format_errors, measure_audio_quality
from rig.speech.capture import CallCapture
from rig.speech.continuity import find_non_speech_sounds
from rig.speech.live_transcript import LiveTranscript, TranscriptRequest, compute_end_of_turn_probability
from rig.speech.notices import split_opening
from rig.speech.reliability import accept_bilingual_opening, recognize_clips
from rig.speech.segmentation import CLEAR_LAG_MS, find_speech, find_truncated_ends
from rig.speech.turns import add_sentences, build_agent_turns
from rig.speech.vad import load_vad_model
from rig.speech.voice_profile import add_voice_profiles
from rig.text.turn_cues import classify_turn_cue

log = logging.getLogger(__name__)

_MARGIN_MS = 200
_MIN_END_OF_TURN_PROBABILITY = 0.5


@dataclass(frozen=True)
class RecognizerConfig:
    """A picklable description of a recognizer, which is loaded in the process that uses it."""

    model_directory: Path
    device: str = "cpu"
    threads: int = 1

    def transcribe(
        self, clips: Sequence[Clip], language: str, speakers: Sequence[str] = ()
    ) -> list[str | None]:
        return _load_recognizer(self).transcribe(clips, language, speakers)

    def recognize(
        self, clips: Sequence[Clip], language: str, speakers: Sequence[str] = ()
    ) -> list[tuple[str | None, Recognition | None]]:
        return recognize_clips(_load_recognizer(self), clips, language, speakers)

    def create_scorer(self, segment: Clip, language: str) -> SegmentScorer:
        return _load_recognizer(self).create_scorer(segment, language)


def transcribe_clip(recognizer_config: RecognizerConfig, speech: Clip, language: str) -> str | None:
    return recognizer_config.transcribe([speech], language)[0]


def transcribe_live_speech(
    recognizer_config: RecognizerConfig, request: TranscriptRequest, language: str
) -> LiveTranscript:
    if request.is_opening:
        [(text, recognition)] = recognizer_config.recognize([request.speech], language)
        if recognition and recognition.unreliable == "foreign" and not recognition.is_bilingual:
            return LiveTranscript(text, is_foreign=True)
    else:
        text = transcribe_clip(recognizer_config, request.speech, language)
    # The model rates every complete sentence as a finished turn, so it can only extend a short wait.
    sounds_incomplete = (
        classify_turn_cue(text or "") == "request"
        and compute_end_of_turn_probability(request.speech) < _MIN_END_OF_TURN_PROBABILITY
    )
    return LiveTranscript(text, sounds_incomplete=sounds_incomplete)


def warm_up_recognizer(recognizer_config: RecognizerConfig) -> None:
    _load_recognizer(recognizer_config)


@cache
def _load_recognizer(recognizer_config: RecognizerConfig) -> Recognizer:
    return Recognizer(recognizer_config.model_directory, recognizer_config.device, recognizer_config.threads)


def extract_speech(track: Clip | StoredTrack, spans: Sequence[Sequence[float]]) -> Clip:
    """Concatenate `spans` with short margins, because Whisper hallucinates on silence and music."""
    segments = []
    consumed_ms = 0.0
    for start_ms, end_ms in spans:
        segments.append(track.slice_ms(max(consumed_ms, start_ms - _MARGIN_MS), end_ms + _MARGIN_MS).samples)
        consumed_ms = end_ms + _MARGIN_MS
    return Clip(np.concatenate(segments), track.rate)


@dataclass
class AudioAnalysis:
    turns: list[Turn]
    findings: list[Finding]
    flac: bytes
    pacing_p99_ms: float | None
    pacing_max_ms: float | None
    non_speech_spans: list[tuple[int, int]] = field(default_factory=list)


def analyze_audio(
    capture: CallCapture, recognizer_config: RecognizerConfig | None, language: str
) -> AudioAnalysis:
    agent = Clip.from_pcm16(capture.agent_pcm, capture.agent_rate)
    spans = find_speech(agent, capture.playout_log.clears_ms)
    cuts_ms = find_truncated_ends(agent, spans, capture.playout_log.clears_ms)
    replies = build_agent_turns(spans, capture.caller_turns, capture.playout_log, cuts_ms)
    findings = list(detect_format_errors(agent, spans))
    if recognizer_config and replies:

        def transcribe(turns: list[Turn]) -> None:
            _transcribe_replies(turns, capture.caller_turns, agent, recognizer_config, language)

        try:
            transcribe(replies)
            if replies[0].step is None:
                replies[:1] = split_opening(replies[0], transcribe)
            accept_bilingual_opening(sorted([*capture.caller_turns, *replies], key=lambda turn: turn.span[0]))
        except Exception as error:  # keep the timings and the recording after any ASR error
            log.exception("Recognition failed")
            findings.append(
                Finding(kind="rig_error", severity="error", message=f"recognition failed: {error}")
            )
    for reply in replies:
        _annotate_scheduling_lag(reply, capture)
        reply.sound = measure_audio_quality(agent, reply, capture.playout_log)
        start_ms, end_ms = reply.span
        reply.clears_ms = [
            round(ms) for ms in capture.playout_log.clears_ms if start_ms < ms < end_ms + CLEAR_LAG_MS
        ]
    add_voice_profiles(agent, replies)
    for turn in (*capture.caller_turns, *replies):
        turn.max_lag_ms = round(capture.get_max_lag_ms(*turn.span), 1)
    pacing = np.percentile(capture.lags_ms, [99, 100]).round(1).tolist() if capture.lags_ms else (None, None)
    return AudioAnalysis(
        sorted([*capture.caller_turns, *replies], key=lambda turn: turn.span[0]),
        findings,
        encode_stereo_flac(capture.codec.decode_frames(capture.caller_frames), agent),
        pacing[0],
        pacing[1],
        find_non_speech_sounds(agent, spans),
    )


def _transcribe_replies(
    replies: Sequence[Turn],
    caller_turns: Sequence[Turn],
    agent: Clip,
    recognizer_config: RecognizerConfig,
    call_language: str,
) -> None:
    """A reply is transcribed in the language of the turn that it answers."""
    languages_by_step = {turn.step: turn.language for turn in caller_turns}
    replies_by_language: dict[str, list[Turn]] = defaultdict(list)
    for reply in replies:
        reply.language = languages_by_step.get(reply.step)
        replies_by_language[reply.language or call_language].append(reply)
    for language, group in replies_by_language.items():
        results = recognizer_config.recognize(
            [extract_speech(agent, reply.spans) for reply in group], language
        )
        for reply, (text, recognition) in zip(group, results, strict=True):
            reply.text, reply.recognition = text, recognition
            add_sentences(reply, language)


def _annotate_scheduling_lag(reply: Turn, capture: CallCapture) -> None:
    start_ms, end_ms = reply.span
    if reply.latency_ms is not None:
        reply.latency_slip_ms = round(capture.get_max_lag_ms(start_ms - reply.latency_ms, start_ms), 1)
    if reply.stop_ms is not None:
        reply.stop_slip_ms = round(capture.get_max_lag_ms(end_ms - reply.stop_ms, end_ms), 1)


def warm_up_vad() -> None:
    load_vad_model()
