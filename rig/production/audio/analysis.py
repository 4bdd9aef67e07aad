"""Segments and transcribes a production recording, with the same measurements as a live call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import soundfile

from rig.audio.clip import Span
from rig.audio.files import StoredTrack
from rig.errors import BadInput, RigError
from rig.production.audio.decoding import compute_coverage, merge_spans, split_windows, write_two_channels
from rig.production.audio.segmentation import DetectedSpeech, detect_speech
from rig.production.audio.separation import (
    SPEAKERS,
    assign_speakers,
    get_transcript_spans,
    remove_echo,
    write_split_mix,
)
from rig.production.audio.turns import TurnBuilder, add_uncertainties, find_garbled_audio
from rig.record import Finding, Turn
from rig.speech.analysis import RecognizerConfig
from rig.speech.segmentation import PAUSE_MS

_SEGMENTATION_PROGRESS = 0.2
"""The fraction of progress assigned to segmentation. The rest is transcription."""
_MIX_OVERLAP_THRESHOLD = 0.9
_MIN_TRANSCRIPT_COVERAGE = 0.6


@dataclass(frozen=True)
class Recording:
    path: Path
    """The recording of both speakers, or of the caller if `agent_path` is set."""
    agent_path: Path | None = None
    caller_channel: int = 0

    @property
    def paths(self) -> list[Path]:
        return [self.path, self.agent_path] if self.agent_path else [self.path]

    def swap_channels(self) -> Recording:
        if self.agent_path:
            return replace(self, path=self.agent_path, agent_path=self.path)
        return replace(self, caller_channel=1 - self.caller_channel)


@dataclass
class RecordingAnalysis:
    turns: list[Turn]
    """In time order. Caller turns have a `step` from 0; a reply has the step of the turn that it answers."""
    findings: list[Finding]
    notes: list[str]
    duration_ms: int
    is_mix: bool = False
    """A mono mix split by the transcript. During overlaps, both channels of `flac` have both speakers."""


def analyze_recording(
    recording: Recording,
    recognizer: RecognizerConfig | None,
    language: str,
    flac: Path,
    transcript: Sequence[Turn] = (),
    progress: Callable[[float], None] = lambda fraction: None,
) -> RecordingAnalysis:
    """Write `flac` with the caller on channel 0. Raise BadInput if the audio cannot be read or split."""
    spoken = [turn for turn in transcript if turn.kind in ("speech", "backchannel")]
    try:
        if analysis := _analyze_channels(
            recording, recognizer, language, flac, spoken, progress, skip_swap_check=False
        ):
            return analysis
        analysis = _analyze_channels(
            recording.swap_channels(), recognizer, language, flac, spoken, progress, skip_swap_check=True
        )
        assert analysis
        analysis.notes.append(
            "the transcript shows caller and agent the other way round, so they were swapped"
        )
        return analysis
    except BaseException as error:
        flac.unlink(missing_ok=True)
        if isinstance(error, OSError | soundfile.LibsndfileError):
            raise RigError(f"could not write {flac}: {error} Is the disk full?") from error
        raise


def _analyze_channels(
    recording: Recording,
    recognizer: RecognizerConfig | None,
    language: str,
    flac: Path,
    transcript: Sequence[Turn],
    progress: Callable[[float], None],
    skip_swap_check: bool,
) -> RecordingAnalysis | None:
    """Return None if the channels are swapped, unless `skip_swap_check` is set."""
    channels = write_two_channels(recording.paths, recording.caller_channel, flac)
    duration_ms, notes = channels.duration_ms, channels.notes
    has_both = {turn.speaker for turn in transcript if turn.start_ms is not None} == set(SPEAKERS)
    is_mix = channels.is_mix or (any(channels.silent) and has_both)
    segmentation_fraction = _SEGMENTATION_PROGRESS if recognizer else 1
    with _open_tracks(flac, duration_ms, is_mix) as tracks:
        if is_mix:
            tracks = [tracks[channels.silent.index(False)]] * 2
        speech, uncertainties_ms = _detect_speech(
            tracks, duration_ms, lambda fraction: progress(fraction * segmentation_fraction)
        )
        if not any(speech):
            raise BadInput(f"no speech was found in {recording.path}. Check that it is a call's recording.")
        if is_mix := is_mix or _is_fully_overlapping(*speech):
            speech = _split_mix(recording.path, speech[0], transcript)
            write_split_mix(tracks[0], speech, duration_ms, flac)
            notes.append("a mono mix, split by the transcript's times: stop times cannot be measured in it")
        notes += [
            f"the {speaker} never speaks"
            for speaker, spans in zip(SPEAKERS, speech, strict=True)
            if not spans
        ]

        def report_progress(fraction: float) -> None:
            progress(segmentation_fraction + fraction * (1 - segmentation_fraction))

        turn_builder = TurnBuilder(
            tracks, speech, duration_ms, transcript, recognizer, language, report_progress, notes
        )
        caller_turns = turn_builder.transcribe_caller()
        if not (skip_swap_check or is_mix) and turn_builder.is_swapped(caller_turns):
            return None
        turns = turn_builder.build_turns(caller_turns)
        findings = [] if is_mix else list(find_garbled_audio(tracks[1], speech[1], duration_ms))
    if is_mix:
        _clear_unmeasurable_timings(turns)
    add_uncertainties(turns, *uncertainties_ms)
    progress(1)
    return RecordingAnalysis(turns, findings, notes, duration_ms, is_mix)


@contextmanager
def _open_tracks(flac: Path, duration_ms: int, is_mix: bool) -> Iterator[list[StoredTrack]]:
    """Yield echo-cancelled tracks, in an unnamed temporary file so that a crash leaves no audio on disk."""
    with TemporaryFile(dir=flac.parent) as scratch:
        with soundfile.SoundFile(flac) as source:
            file = soundfile.SoundFile(
                scratch.fileno(), "w+", source.samplerate, 2, "PCM_16", format="W64", closefd=False
            )
            for core, padded in split_windows(duration_ms):
                first, second = (StoredTrack(source, channel).slice_ms(*padded) for channel in (0, 1))
                pair = (first, second) if is_mix else remove_echo(first, second)
                channels = [clip.slice_ms(*(ms - padded.start_ms for ms in core)).samples for clip in pair]
                file.write(np.column_stack(channels).clip(-1, 1))
        with file:
            yield [StoredTrack(file, channel) for channel in (0, 1)]


def _detect_speech(
    tracks: list[StoredTrack], duration_ms: int, progress: Callable[[float], None]
) -> tuple[list[list[Span]], list[dict[int, int]]]:
    """Return each track's speech spans, and the uncertainty of its boundaries that noise masks."""
    by_track = {track: DetectedSpeech([], {}) for track in tracks}
    for window in split_windows(duration_ms):
        for track, (spans, uncertainties_ms) in by_track.items():
            detected = detect_speech(track.slice_ms(*window.padded))
            spans += window.to_core_spans(detected.spans)
            uncertainties_ms |= {
                window.padded.start_ms + at_ms: ms for at_ms, ms in detected.uncertainties_ms.items()
            }
        progress(window.core.end_ms / duration_ms)
    return [merge_spans(by_track[track].spans) for track in tracks], [
        by_track[track].uncertainties_ms for track in tracks
    ]


def _is_fully_overlapping(caller: list[Span], agent: list[Span]) -> bool:
    """Detect a mono mix whose channels differ by a delay or a filter."""
    return min(compute_coverage(caller, agent), compute_coverage(agent, caller)) > _MIX_OVERLAP_THRESHOLD


def _split_mix(path: Path, speech: list[Span], transcript: Sequence[Turn]) -> list[list[Span]]:
    if not any(transcript_spans := get_transcript_spans(transcript, speech)):
        cause = "its transcript has no times" if transcript else "it has no transcript"
        raise BadInput(
            f"{path} is a mono mix and {cause}, so the caller cannot be told from the agent. "
            "Export it with a channel for each, or put a transcript with times beside it."
        )
    covered = merge_spans([*transcript_spans[0], *transcript_spans[1]], 0)
    if compute_coverage(speech, covered) < _MIN_TRANSCRIPT_COVERAGE:
        raise BadInput(
            f"{path} is a mono mix, and the times of its transcript miss much of its speech. "
            "Check that they are of this call, and count from the start of the recording."
        )
    return assign_speakers(speech, transcript_spans)


def _clear_unmeasurable_timings(turns: list[Turn]) -> None:
    """Clear timings that a mix cannot give: where speakers overlap, the boundary is the transcript's."""
    for turn in turns:
        turn.stop_ms, turn.stop_is_doubtful = None, False
        if turn.latency_ms is not None and turn.latency_ms <= PAUSE_MS:
            turn.latency_ms = turn.answer_ms = None
