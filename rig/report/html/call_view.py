"""The view model of one call: seek positions, waveform peaks, timeline markers and transcript rows."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from rig.judge.llm.rubric import select_representative_score
from rig.privacy.erasure import is_forgotten
from rig.record import Call, Finding, ToolCall, Turn
from rig.record.call import Expectation
from rig.record.judgement import BEST_TO_WORST, Vote
from rig.record.judgement import CriterionScore as ScoreMark
from rig.stats import compute_percentile
from rig.text.variants import split_comparable_words

LEAD_IN_MS = 1000
"""Playback starts this long before a finding inside a turn or a silence, to give context."""
_MIN_MATCHING_WORDS = 3
_QUOTE_LABEL = re.compile(r"^[\s\"“]*(?:\[[\d. s]+\]\s*)?(?:(caller|agent|tool):)?", re.IGNORECASE)


@dataclass(frozen=True)
class SeekPosition:
    ms: int | None = None
    """The playback position. None if the call has no timestamps."""
    turn: int | None = None
    """An index into the call's turns."""

    def __bool__(self) -> bool:
        return self.ms is not None or self.turn is not None


class PositionLocator:
    def __init__(self, call: Call) -> None:
        self._call = call
        timed = ((turn.start_ms, index) for index, turn in enumerate(call.turns))
        self._starts = sorted((ms, index) for ms, index in timed if ms is not None)
        self._turn_by_step: dict[int | None, int] = {}
        for speaker in ("agent", "caller"):  # prefer the reply; fall back to the unanswered caller turn
            for index, turn in enumerate(call.turns):
                if turn.speaker == speaker:
                    self._turn_by_step.setdefault(turn.step, index)

    def locate_turn(self, index: int | None) -> SeekPosition:
        return SeekPosition() if index is None else SeekPosition(self._call.turns[index].start_ms, index)

    def locate_step(self, step: int | None) -> SeekPosition:
        return SeekPosition() if step is None else self.locate_turn(self._turn_by_step.get(step))

    def locate_time(self, ms: int) -> SeekPosition:
        before = bisect_right(self._starts, (ms, len(self._call.turns)))
        return SeekPosition(ms, self._starts[before - 1][1] if before else None)

    def locate_finding(self, finding: Finding) -> SeekPosition:
        if finding.at_ms is None:
            return self.locate_step(finding.step) or self.locate_quote(finding.heard)
        turn = self.locate_time(finding.at_ms).turn
        if finding.at_ms == self._call.ended.at_ms and turn is not None:
            return self.locate_turn(
                turn
            )  # the finding is about something missing, and the last second is silent
        begins_a_turn = self.locate_turn(turn).ms == finding.at_ms
        return SeekPosition(finding.at_ms if begins_a_turn else max(0, finding.at_ms - LEAD_IN_MS), turn)

    def locate_quote(self, quote: str | None) -> SeekPosition:
        """Find the turn or tool call with the longest prefix of `quote`, which may have a speaker label."""
        if not (
            quote
            and (label := _QUOTE_LABEL.match(quote))
            and (words := split_comparable_words(quote[label.end() :]))
        ):
            return SeekPosition()
        passages = [passage for passage in self._passages if (label[1] or passage[0]).lower() == passage[0]]
        for length in range(len(words), min(len(words), _MIN_MATCHING_WORDS) - 1, -1):
            prefix = f" {' '.join(words[:length])} "
            if matches := [position for _, text, position in passages if prefix in text]:
                return matches[0]
        return SeekPosition()

    def locate_worst(self) -> SeekPosition:
        """Locate the most severe finding that has a position, or else the pause before the slowest reply."""
        for finding in sort_by_severity(self._call.findings):
            if position := self.locate_finding(finding):
                return position
        waits = [(turn.latency_ms, index) for index, turn in enumerate(self._call.turns) if turn.latency_ms]
        if not waits:
            return SeekPosition()
        latency_ms, index = max(waits, key=lambda wait: wait[0])
        start_ms = self._call.turns[index].start_ms
        return SeekPosition(start_ms and max(0, start_ms - round(latency_ms) - LEAD_IN_MS), index)

    @cached_property
    def _passages(self) -> list[tuple[str, str, SeekPosition]]:
        """Searchable passages. Sentences precede complete turns, and the agent's precede the caller's."""
        call = self._call
        turns = sorted(enumerate(call.turns), key=lambda indexed_turn: indexed_turn[1].speaker != "agent")
        passages = [
            *(
                (turn.speaker, sentence.text, SeekPosition(sentence.start_ms, index))
                for index, turn in turns
                for sentence in turn.sentences
            ),
            *((turn.speaker, turn.text or "", self.locate_turn(index)) for index, turn in turns),
            *(
                ("tool", f"{tool.name} with {tool.arguments} returned {tool.response}", position)
                for tool in call.tool_calls
                if (
                    position := self.locate_step(tool.step)
                    if tool.start_ms is None
                    else self.locate_time(tool.start_ms)
                )
            ),
        ]
        return [
            (speaker, f" {' '.join(split_comparable_words(text))} ", position)
            for speaker, text, position in passages
        ]


def sort_by_severity(findings: list[Finding]) -> list[Finding]:
    return sorted(
        findings,
        key=lambda finding: (-BEST_TO_WORST.index(finding.severity), finding.at_ms is None, finding.at_ms),
    )


PEAKS_PER_S = 100
PART_S = 120
"""Peaks are served in parts of this length, so that the visible part loads first."""
_FULL_SCALE = 2**15


@dataclass(frozen=True)
class RecordingInfo:
    duration_ms: int
    parts: int
    rate: int


def read_recording_info(path: Path) -> RecordingInfo | None:
    """Return None if the file is unreadable or empty."""
    try:
        info = soundfile.info(path)
    except soundfile.LibsndfileError:
        return None
    return (
        RecordingInfo(round(info.duration * 1000), ceil(info.duration / PART_S), info.samplerate)
        if info.frames
        else None
    )


def compute_peaks(path: Path, part: int) -> bytes:
    """Return a caller byte and an agent byte per 10 ms. For a mono recording, the two are equal."""
    with soundfile.SoundFile(path) as file:
        file.seek(min(part * PART_S * file.samplerate, file.frames))
        samples, rate = file.read(PART_S * file.samplerate, "int16", always_2d=True), file.samplerate
    starts = np.arange(len(samples) * PEAKS_PER_S // rate) * rate // PEAKS_PER_S
    if not len(starts):
        return b""
    tracks = samples[:, 0], samples[:, min(1, samples.shape[1] - 1)]
    peaks = np.stack([np.maximum.reduceat(np.abs(track, dtype=np.int32), starts) for track in tracks], axis=1)
    # On a square-root scale, background noise shows beside speech.
    return bytes(np.round(np.sqrt(peaks / _FULL_SCALE) * 255).astype(np.uint8))


class TimelineMarker(NamedTuple):
    style: str
    """CSS classes, defined in timeline.css."""
    start_ms: float
    end_ms: float
    label: str
    position: SeekPosition
    """The position from which a click plays."""


def build_markers(call: Call, locator: PositionLocator) -> Iterator[TimelineMarker]:
    for index, turn in enumerate(call.turns):
        if turn.start_ms is not None:
            yield from _build_turn_markers(turn, turn.start_ms, index)
    for tool in call.tool_calls:
        if tool.start_ms is not None:
            is_bad = tool.valid is False or tool.fault or (tool.status or 0) >= 400
            end_ms = tool.end_ms or tool.start_ms
            yield TimelineMarker(
                "tool" + " bad" * bool(is_bad),
                tool.start_ms,
                end_ms,
                tool.name,
                locator.locate_time(tool.start_ms),
            )
    for finding in reversed(sort_by_severity(call.findings)):  # the most severe is drawn last, on top
        position = locator.locate_finding(finding)
        if (at_ms := position.ms if finding.at_ms is None else finding.at_ms) is not None:
            yield TimelineMarker(f"pin {finding.severity}", at_ms, at_ms, finding.kind, position)


def _build_turn_markers(turn: Turn, start_ms: int, index: int) -> Iterator[TimelineMarker]:
    def build_marker(style: str, from_ms: float, until_ms: float, label: str) -> TimelineMarker:
        return TimelineMarker(style, from_ms, until_ms, label, SeekPosition(max(0, round(from_ms)), index))

    end_ms = turn.end_ms or start_ms
    yield build_marker(f"turn {turn.speaker}", start_ms, end_ms, turn.caption)
    if turn.latency_ms is not None and turn.latency_ms > 0:
        yield build_marker("gap", start_ms - turn.latency_ms, start_ms, f"{turn.latency_ms:,.0f} ms")
    if turn.stop_ms is not None:
        verb = "paused after" if turn.stop_is_doubtful else "stopped in"
        yield build_marker("cut-in", end_ms - turn.stop_ms, end_ms, f"{verb} {turn.stop_ms:,.0f} ms")
    for injection in turn.injections:
        yield build_marker("noise", injection.start_ms, injection.end_ms, injection.kind.replace("_", " "))


_OUTCOME_ORDER = ("fail", "not_checked", "pass", "not_applicable")
_TAIL_MS = 300


@dataclass(frozen=True)
class Recording:
    """The URLs of a recording and its peaks. Each may be a `data:` URL."""

    url: str
    peaks: list[str]
    """One URL for each part."""
    info: RecordingInfo


class TranscriptRow(NamedTuple):
    """A turn or a tool call."""

    position: SeekPosition
    turn: Turn | None = None
    tool: ToolCall | None = None


@dataclass
class CallView:
    call: Call
    recording: Recording | None = None
    no_audio_reason: str = "This call has no recording."
    open_at_turn: int | None = None
    open_at_ms: int | None = None
    """If both are None, the view opens at the most severe finding."""

    @cached_property
    def locator(self) -> PositionLocator:
        return PositionLocator(self.call)

    @cached_property
    def opening(self) -> SeekPosition:
        if self.open_at_turn is not None and self.call.turns:
            return self.locator.locate_turn(min(self.open_at_turn, len(self.call.turns) - 1))
        return (
            self.locator.locate_worst()
            if self.open_at_ms is None
            else self.locator.locate_time(self.open_at_ms)
        )

    @cached_property
    def timeline(self) -> dict[str, Any] | None:
        """The data for timeline.js. None if the call has neither audio nor timestamps."""
        marks, recording = list(build_markers(self.call, self.locator)), self.recording
        if not (recording or any(turn.start_ms is not None for turn in self.call.turns)):
            return None
        last_ms = max((mark.end_ms + _TAIL_MS for mark in marks), default=0)
        return {
            "durationMs": max(last_ms, recording.info.duration_ms if recording else 0),
            "audio": recording and recording.url,
            "rate": recording and recording.info.rate,
            "peaks": recording.peaks if recording else [],
            "peaksPerS": PEAKS_PER_S,
            "partS": PART_S,
            "marks": [[*mark[:4], mark.position.ms, mark.position.turn] for mark in marks],
        }

    @property
    def is_forgotten(self) -> bool:
        return is_forgotten(self.call)

    @property
    def has_original(self) -> bool:
        """Whether the call is a replay whose transcript was compared with the original call's."""
        call = self.call
        return bool(call.replayed and call.turns) and not (call.timed_only or self.is_forgotten)

    @property
    def replay_medians_ms(self) -> list[float] | None:
        """The median latency of the original call, then of this call."""
        latency_lists = (
            self.call.replayed.old_latencies_ms if self.call.replayed else [],
            self.call.latencies_ms,
        )
        return (
            [compute_percentile(latencies_ms, 50) for latencies_ms in latency_lists]
            if all(latency_lists)
            else None
        )

    @property
    def findings(self) -> list[tuple[Finding, SeekPosition]]:
        return [
            (finding, self.locator.locate_finding(finding))
            for finding in sort_by_severity(self.call.findings)
        ]

    @property
    def expectations(self) -> Iterator[tuple[Expectation, SeekPosition]]:
        """Each expectation with its position, failures first."""
        for expectation in sorted(
            self.call.expectations, key=lambda expectation: _OUTCOME_ORDER.index(expectation.outcome)
        ):
            matching = (
                candidate for candidate in self.call.findings if candidate.expected == expectation.expected
            )
            if expectation.outcome != "pass" and (
                finding := next(
                    (candidate for candidate in matching if expectation.step in (None, candidate.step)), None
                )
            ):
                yield expectation, self.locator.locate_finding(finding)
            else:
                yield (
                    expectation,
                    self.locator.locate_step(
                        expectation.step if expectation.met_by is None else expectation.met_by
                    ),
                )

    @property
    def lines(self) -> list[TranscriptRow]:
        call, locator = self.call, self.locator
        lines = [TranscriptRow(locator.locate_turn(index), turn) for index, turn in enumerate(call.turns)]
        ordered_rows = [(float(index), line) for index, line in enumerate(lines)]
        for tool in call.tool_calls:
            ordered_rows.append(
                (self._count_turns_before(tool) - 0.5, TranscriptRow(SeekPosition(tool.start_ms), tool=tool))
            )
        return [line for _, line in sorted(ordered_rows, key=lambda entry: entry[0])]

    @property
    def criteria(self) -> Iterator[tuple[str, float | None, ScoreMark | None]]:
        """Each criterion with its score and the judge's quoted evidence."""
        scores = self.call.score.criteria if self.call.score else {}
        marks = self.call.opinion.marks if self.call.opinion else {}
        for key in dict.fromkeys([*marks, *scores]):
            yield key, scores.get(key), select_representative_score(marks[key]) if marks.get(key) else None

    @property
    def votes(self) -> list[Vote]:
        """The judge's votes on assertions, deduplicated by quote."""
        rulings = self.call.opinion.rulings if self.call.opinion else []
        return list(
            {vote.evidence: vote for ruling in rulings for vote in ruling.votes if vote.evidence}.values()
        )

    @staticmethod
    def diff_intended_text(turn: Turn) -> Iterator[tuple[str, str]]:
        """Yield (intended, spoken) word sequences. The two are equal where text noise changed nothing."""
        intended, spoken = (turn.intended or "").split(), (turn.text or "").split()
        for _, start, end, spoken_start, spoken_end in SequenceMatcher(None, intended, spoken).get_opcodes():
            yield " ".join(intended[start:end]), " ".join(spoken[spoken_start:spoken_end])

    def _count_turns_before(self, tool: ToolCall) -> int:
        if tool.turns_before is not None:
            return tool.turns_before
        if tool.start_ms is not None:
            return 0 if (turn := self.locator.locate_time(tool.start_ms).turn) is None else turn + 1
        reply = self.locator.locate_step(tool.step).turn
        return len(self.call.turns) if reply is None else reply
