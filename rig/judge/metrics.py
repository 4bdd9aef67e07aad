"""Turn-taking measurements, which checks and detectors share, and aggregate metrics and probe compliance."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from math import inf
from statistics import median
from typing import NamedTuple

from rig.record import Call, ToolCall, Turn
from rig.record.metrics import Percentiles, Ratio, TurnMetrics
from rig.record.turn import MIN_CONTINUED_SPEECH_MS
from rig.stats import compute_percentile, compute_wilson_interval

_DROPOUT_TOLERANCE_MS = 20


class Silence(NamedTuple):
    start_ms: int
    duration_ms: int
    step: int | None
    uncertainty_ms: float = 0


def find_response_silences(call: Call) -> Iterator[Silence]:
    """Yield each silence with a response expected: after the caller's turn, in a reply, or around a tool."""
    for turn in call.agent_turns:
        if turn.latency_ms is not None:
            duration_ms = round(turn.latency_ms)
            yield Silence(turn.span[0] - duration_ms, duration_ms, turn.step, turn.latency_doubt_ms or 0)
        if turn.answer_ms is not None and turn.latency_ms is not None:
            answered_ms = turn.span[0] + turn.answer_ms - turn.latency_ms
            for (_, end_ms), (start_ms, _) in pairwise(turn.spans):
                if start_ms <= answered_ms:
                    yield Silence(end_ms, start_ms - end_ms, turn.step)
        if turn.ends_on_hold and (until_ms := _find_next_speech_ms(call, turn)) > turn.span[1]:
            duration_ms = until_ms - turn.span[1] - call.get_generation_ms_between(turn.span[1], until_ms)
            yield Silence(turn.span[1], duration_ms, turn.step)
    for tool in call.tool_calls:
        if tool.dead_air_ms and tool.start_ms is not None:
            yield Silence(tool.start_ms, round(tool.dead_air_ms), tool.step)
            yield from _find_silence_at_request(call, tool.start_ms, round(tool.dead_air_ms), tool.step)


def _find_silence_at_request(call: Call, at_ms: int, dead_air_ms: int, step: int | None) -> Iterator[Silence]:
    """A tool's dead air starts at its request, but the caller also hears the silence before it."""
    spans = [span for turn in call.turns for span in turn.spans]
    start_ms = max((end_ms for start_ms, end_ms in spans if start_ms <= at_ms), default=0)
    if start_ms < at_ms:
        end_ms = min([at_ms + dead_air_ms, *(span[0] for span in spans if span[0] > at_ms)])
        yield Silence(start_ms, end_ms - start_ms, step)


def measure_tool_overlap_ms(tool: ToolCall, start_ms: int, end_ms: int) -> int:
    """Return how long `tool` ran within the interval. Negative if it is untimed or outside the interval."""
    if tool.start_ms is None:
        return -1
    return min(end_ms, end_ms if tool.end_ms is None else tool.end_ms) - max(start_ms, tool.start_ms)


def find_slowest_tool(tools: Iterable[ToolCall], start_ms: int, end_ms: int) -> ToolCall | None:
    """Return the tool that ran for the largest part of the interval, if any ran in it."""
    overlapping = [tool for tool in tools if measure_tool_overlap_ms(tool, start_ms, end_ms) >= 0]
    return max(overlapping, key=lambda tool: measure_tool_overlap_ms(tool, start_ms, end_ms), default=None)


def find_barge_ins(call: Call) -> Iterator[tuple[Turn, Turn]]:
    """Yield the caller turn and the interrupted agent turn of each barge-in."""
    for turn, following in pairwise(turn for turn in call.turns if turn.kind != "backchannel"):
        if turn.stop_ms is not None and following.speaker == "caller" and following.kind == "speech":
            yield following, turn


def find_backchannels(call: Call) -> Iterator[tuple[Turn, bool]]:
    """Yield each backchannel that overlaps agent speech, and whether the agent stopped for it."""
    prompts, replies = call.caller_turns, call.agent_turns
    for turn, following in zip_longest(prompts, prompts[1:]):
        if turn.kind == "backchannel" and turn.start_ms is not None:
            start_ms, end_ms = turn.span
            until_ms = min(end_ms + MIN_CONTINUED_SPEECH_MS, following.span[0] if following else inf)
            for reply in replies:
                if reply.span[0] < end_ms and start_ms < reply.span[1]:
                    yield (
                        turn,
                        any(
                            start_ms < ms < until_ms and _is_deliberate_stop(reply, ms)
                            for ms in find_abrupt_stops_ms(reply)
                        ),
                    )


def _is_deliberate_stop(reply: Turn, at_ms: int) -> bool:
    """Some voices end each sentence abruptly, and continue after a short pause."""
    if not reply.sound or reply.clears_ms or at_ms in reply.sound.drops_ms:
        return True
    return not any(0 < start_ms - at_ms <= MIN_CONTINUED_SPEECH_MS for start_ms, _ in reply.spans)


def find_abrupt_stops_ms(turn: Turn) -> list[int]:
    """Return the times of the turn's abrupt stops, excluding underruns."""
    dropouts = turn.sound.holes if turn.sound and not turn.clears_ms else []
    return [
        at_ms
        for at_ms in turn.cuts_ms
        if not any(abs(at_ms - start) < _DROPOUT_TOLERANCE_MS for start, _ in dropouts)
    ]


def measure_overlap_ms(call: Call) -> int:
    """Return the duration of simultaneous speech, excluding backchannels."""
    boundaries = sorted(
        boundary
        for turn in call.turns
        if turn.kind == "speech"
        for start_ms, end_ms in turn.spans
        for boundary in ((start_ms, 1), (end_ms, -1))
    )
    total_ms = speaker_count = 0
    for (at_ms, change), (next_ms, _) in pairwise(boundaries):
        if (speaker_count := speaker_count + change) > 1:
            total_ms += next_ms - at_ms
    return total_ms


def find_caller_wait_end_ms(call: Call, since_ms: int) -> int:
    """Return the start of the caller's next speech or DTMF turn, or else the end of the call."""
    prompts = (turn for turn in call.caller_turns if turn.kind in ("speech", "dtmf"))
    return next((turn.span[0] for turn in prompts if turn.span[1] > since_ms), call.ended.at_ms or since_ms)


def _find_next_speech_ms(call: Call, turn: Turn) -> int:
    end_ms = turn.span[1]
    later_ms = (other.span[0] for other in call.agent_turns if other.span[0] >= end_ms)
    return min(next(later_ms, 2**62), find_caller_wait_end_ms(call, end_ms))


@dataclass
class Compliance:
    name: str
    hash: str
    good: int = 0
    applicable: int = 0
    not_applicable: int = 0
    unanswered: int = 0

    @property
    def rate(self) -> float | None:
        return self.good / self.applicable if self.applicable else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return compute_wilson_interval(self.good, self.applicable) if self.applicable else None


def compute_compliance(calls: Iterable[Call]) -> list[Compliance]:
    """A probe whose wording changed counts as a different probe."""
    rates: dict[tuple[str, str], Compliance] = {}
    for probe in (probe for call in calls for probe in call.probes):
        rate = rates.setdefault((probe.name, probe.hash), Compliance(probe.name, probe.hash))
        rate.good += probe.answer == probe.good
        rate.applicable += probe.answer in ("yes", "no")
        rate.not_applicable += probe.answer == "not_applicable"
        rate.unanswered += probe.answer is None
    return list(rates.values())


YIELD_MS = 1000
"""Fixed, so that the yield rate is comparable across suites."""
_MAX_SPEECH_PAUSE_MS = 1000


def compute_metrics(calls: Sequence[Call]) -> TurnMetrics | None:
    """Return None if no call has audio or an imported latency."""
    timed = [call for call in calls if call.medium == "audio" or call.source == "imported"]
    latency_ms = _compute_percentiles(ms for call in timed for ms in call.latencies_ms)
    tool_latency_ms = _compute_percentiles(ms for call in timed for ms in call.tool_latencies_ms)
    if not (calls := [call for call in calls if call.medium == "audio" and call.turns]):
        is_timed = latency_ms or tool_latency_ms
        return TurnMetrics(latency_ms=latency_ms, tool_latency_ms=tool_latency_ms) if is_timed else None
    complete_calls = [call for call in calls if not (call.origin and call.origin.starts_at_speech)]
    replies = [turn for call in calls for turn in call.agent_turns]
    barge_ins = [(call, *pair) for call in calls for pair in find_barge_ins(call)]
    sounds = [turn.sound for turn in replies if turn.sound]
    return TurnMetrics(
        latency_ms=latency_ms,
        tool_latency_ms=tool_latency_ms,
        answer_ms=_compute_percentiles(turn.answer_ms for turn in replies),
        first_audio_ms=_compute_percentiles(call.first_audio_ms for call in complete_calls),
        greeting_ms=_compute_percentiles(call.greeting.start_ms for call in complete_calls if call.greeting),
        stop_ms=_compute_percentiles(
            reply.stop_ms for _, _, reply in barge_ins if not reply.stop_is_doubtful
        ),
        recovery_ms=_compute_percentiles(
            turn.latency_ms
            for call, barge_in, _ in barge_ins
            for turn in call.turns
            if turn.step == barge_in.step
        ),
        interruptions_yielded=_compute_ratio(
            (reply.stop_ms or 0) <= YIELD_MS
            for _, _, reply in barge_ins
            if not reply.stop_is_doubtful or (reply.stop_ms or 0) > YIELD_MS
        ),
        backchannels_talked_through=_compute_ratio(
            not has_stopped for call in calls for _, has_stopped in find_backchannels(call)
        ),
        talk_over_ms=sum(map(measure_overlap_ms, calls)),
        dead_air_ms=max(
            (silence.duration_ms for call in calls for silence in find_response_silences(call)), default=None
        ),
        words_per_minute=_compute_words_per_minute(replies),
        loudness_db=round(median(sound.loudness_db for sound in sounds), 1) if sounds else None,
        clipped=max((sound.clipped for sound in sounds), default=None),
    )


def _compute_percentiles(values: Iterable[float | None]) -> Percentiles | None:
    if not (known := [value for value in values if value is not None]):
        return None
    p50, p90, p95, p99 = [round(compute_percentile(known, rank), 1) for rank in (50, 90, 95, 99)]
    return Percentiles(count=len(known), p50=p50, p90=p90, p95=p95, p99=p99, max=max(known))


def _compute_ratio(outcomes: Iterable[bool]) -> Ratio | None:
    return Ratio(held=sum(values), of=len(values)) if (values := list(outcomes)) else None


def _compute_words_per_minute(replies: Sequence[Turn]) -> float | None:
    word_count = speaking_ms = 0
    for turn in replies:
        if turn.spoken_words:
            pauses_ms = (after[0] - before[1] for before, after in pairwise(turn.spans))
            speaking_ms += (
                turn.span[1] - turn.span[0] - sum(ms for ms in pauses_ms if ms > _MAX_SPEECH_PAUSE_MS)
            )
            word_count += turn.spoken_words
    return round(word_count * 60_000 / speaking_ms, 1) if speaking_ms else None
