"""A production call as the caller of a new call, and what the new call's record says about it."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from rig.analysis.divergence import divergence_of
from rig.caller.replay import RecordedCaller
from rig.judge.detectors.replies import was_answered
from rig.record import Call, ToolCall, Turn
from rig.record.call import ReplayedTurn, ReplayMetadata
from rig.record.turn import contains_redaction
from rig.stubs.log import RecordedResult
from rig.suite.scenario import Scenario


@dataclass(frozen=True)
class OriginalCall:
    """Implements the runner's CallerSource."""

    call: Call
    """Redacted. It has an `origin` if it was imported."""
    part: RecordedCaller

    def list_tool_results(self, scenario: Scenario) -> list[RecordedResult]:
        return (
            list_recorded_results(self.call)
            if scenario.replay and scenario.replay.tools == "recorded"
            else []
        )

    def initialize_record(self, call: Call, scenario: Scenario) -> None:
        assert scenario.replay
        call.source = "replay"
        call.replayed = ReplayMetadata(
            call_id=self.call.id if self.call.origin else None,
            file=scenario.replay.audio.name if scenario.replay.audio else None,
            timing=self.part.timing,
            turns=[cue.model_copy() for cue in self.part.cues],
            old_latencies_ms=self.call.latencies_ms,
        )
        if call.medium == "audio" and scenario.noise.expand_preset().text:
            call.notes.append("Text noise does nothing to a real caller's audio.")
        if call.medium == "audio" and any(map(contains_redaction, self.part.texts)):
            call.notes.append('The agent heard "redacted" in place of a detail, and owed that turn no reply.')

    def align_turns(self, call: Call, scenario: Scenario) -> None:
        """On entry each caller turn's `step` is the index of its cue. On return steps are sequential."""
        replayed = call.replayed
        assert replayed
        replayed.turns = _select_cues(replayed.turns, [turn.step or 0 for turn in call.caller_turns])
        _renumber_steps(call.turns)
        spoken = zip(call.caller_turns, replayed.turns, strict=False)
        prompts = [(turn, cue) for turn, cue in spoken if turn.kind == "speech"]
        _update_interruptions(prompts, call, replayed)
        if replayed.timing == "original":
            _defer_expected_replies(prompts, call.agent_turns, scenario.reply_timeout_ms)

    def add_divergence(self, call: Call, masked_call: Call) -> None:
        """Tool calls or an ending that either record lacks are not counted as a difference."""
        assert call.replayed
        original = self.call
        ignored_fields: dict[str, object] = {}
        if not (masked_call.tool_trace and (original.tool_trace == "whole" or original.tool_calls)):
            ignored_fields["tool_calls"] = []
        if original.ended.by == "unknown":
            ignored_fields["ended"] = original.ended
        divergence = call.replayed.divergence = divergence_of(
            *(record.model_copy(update=ignored_fields) for record in (original, masked_call))
        )
        if divergence:
            divergence.calls[1].verdict = None
            if not original.origin or original.origin.pending:
                divergence.calls[0].verdict = None


def list_recorded_results(call: Call) -> list[RecordedResult]:
    return [
        RecordedResult(tool.name, tool.arguments, tool.status or 200, tool.response, _get_duration_ms(tool))
        for tool in call.tool_calls
        if tool.status or tool.response is not None
    ]


def _get_duration_ms(tool: ToolCall) -> int | None:
    return None if tool.start_ms is None or tool.end_ms is None else max(0, tool.end_ms - tool.start_ms)


def _select_cues(cues: list[ReplayedTurn], spoken_indices: list[int]) -> list[ReplayedTurn]:
    """Return the cues in the order spoken, followed by any that the call ended before."""
    spoken = [
        cues[index].model_copy(update={"interrupt_after_ms": None}) if index == previous else cues[index]
        for previous, index in pairwise([-1, *spoken_indices])
    ]
    unspoken = [
        cue for cue in cues[max(spoken_indices, default=-1) + 1 :] if cue.backchannel_after_ms is None
    ]
    # Hanging up before a final "thanks, bye" that needs no reply is not an early ending.
    return spoken + unspoken if any(cue.reply == "required" for cue in unspoken) else spoken


def _renumber_steps(turns: list[Turn]) -> None:
    next_step, prompt_step = 0, None
    for turn in turns:
        if turn.speaker == "agent":
            turn.step = prompt_step
        else:
            turn.step, next_step = next_step, next_step + 1
            prompt_step = prompt_step if turn.kind == "backchannel" else turn.step


def _update_interruptions(
    prompts: list[tuple[Turn, ReplayedTurn]], call: Call, replayed: ReplayMetadata
) -> None:
    replies = call.agent_turns
    starts_ms = [reply.span[0] for reply in replies]
    for turn, cue in prompts:
        at_ms = turn.span[0]
        reply_index = bisect_right(starts_ms, at_ms) - 1
        overlaps_reply = reply_index >= 0 and at_ms < replies[reply_index].span[1]
        if overlaps_reply and replayed.timing == "original":
            cue.interrupt_after_ms = at_ms - starts_ms[reply_index]
        elif not overlaps_reply and cue.interrupt_after_ms is not None:
            cue.interrupt_after_ms = None
            location = f"{call.scenario}: turn {(turn.step or 0) + 1}"
            call.notes.append(f"{location} interrupted the old agent, but found the new one silent.")


def _defer_expected_replies(
    prompts: list[tuple[Turn, ReplayedTurn]], replies: list[Turn], timeout_ms: int
) -> None:
    """If the recording's next turn began within `timeout_ms`, expect the reply after that turn instead."""
    for (turn, cue), (next_turn, next_cue) in pairwise(prompts):
        is_preempted = next_turn.span[0] - turn.span[1] < timeout_ms
        if cue.reply == "required" and is_preempted and not was_answered(replies, turn, timeout_ms):
            cue.reply, next_cue.reply = "optional", "required"
