"""Selects a finding's usual cause from the call's evidence. A rule returns None if no cause is supported."""

from collections.abc import Callable
from itertools import pairwise

from rig.judge.metrics import find_barge_ins, find_slowest_tool, measure_tool_overlap_ms
from rig.record import Call, Finding, ToolCall, Turn
from rig.text.dialog_acts import is_goodbye

CauseRule = Callable[[Call, Finding], str | None]

_ONE_WORD_MS = 500
_SILENT_INJECTIONS = ("pause", "packet_loss", "stall")
_MIN_SPLITTING_PAUSE_MS = 250
"""A shorter pause in the caller's turn does not split its transcript."""
_STREAM_START_MS = 1000


def _get_prompt(call: Call, finding: Finding) -> Turn | None:
    """Return the caller turn that `finding` refers to."""
    if finding.step is None:
        return None
    return next((turn for turn in call.caller_turns if turn.step == finding.step), None)


def _get_tools(call: Call, finding: Finding) -> list[ToolCall]:
    return [tool for tool in call.tool_calls if tool.step == finding.step]


def _has_failed(tool: ToolCall) -> bool:
    return bool(tool.fault) or (tool.status or 0) >= 400


def infer_no_reply_cause(call: Call, finding: Finding) -> str | None:
    prompt = _get_prompt(call, finding)
    if not prompt or call.medium == "text" or call.has_finding("unintelligible", "wrong_sample_rate"):
        return None
    start_ms, end_ms = prompt.span
    replies = [turn for turn in call.agent_turns if turn.step == prompt.step]
    late_reply = next((turn for turn in replies if turn.span[0] >= end_ms), None)
    if tools := _get_tools(call, finding):  # the request shows that the agent heard the turn
        if _has_failed(tools[-1]) and not late_reply:
            return "A tool fails, and its error starts no reply."
        if late_reply:
            return _infer_silence_cause(call, end_ms, late_reply.span[0])
        if tools[-1].end_ms is None:
            return "Nothing is said while the tool runs."
        return "The tool's result starts no reply."
    if late_reply:
        return None
    if replies:
        return "It replies to the first part of the turn, and drops the speech that overlaps that reply."
    if any(event.kind not in _SILENT_INJECTIONS and event.end_ms > end_ms for event in prompt.injections):
        return "A noise starts a new turn and cancels the pending reply, and nothing asks for it again."
    if any(barge_in is prompt for barge_in, _ in find_barge_ins(call)):
        return "The interruption cancels a task or closes a speech stream, and the next reply waits on it."
    answers_other_turns = any(turn.step is not None for turn in call.agent_turns)
    if answers_other_turns and end_ms - start_ms < _ONE_WORD_MS:
        return "The voice detector needs longer speech than one short word. Lower its start time."
    return None


def infer_dead_air_cause(call: Call, finding: Finding) -> str | None:
    start_ms = finding.at_ms or 0
    onsets_ms = [span[0] for turn in call.turns for span in turn.spans if span[0] > start_ms]
    end_ms = min(onsets_ms, default=call.ended.at_ms or start_ms)
    if find_slowest_tool(call.tool_calls, start_ms, end_ms):
        return _infer_silence_cause(call, start_ms, end_ms)
    if any(turn.ends_on_hold and turn.span[1] == start_ms for turn in call.agent_turns):
        return "It asks the caller to wait, and the answer is dropped or delayed."
    return None


def _infer_silence_cause(call: Call, start_ms: int, end_ms: int) -> str | None:
    """Name the part of the silence that exceeds half of it: before, during or after the slowest tool."""
    if not (tool := find_slowest_tool(call.tool_calls, start_ms, end_ms)):
        return None
    before_ms = max(0, (tool.start_ms or 0) - start_ms)
    during_ms = measure_tool_overlap_ms(tool, start_ms, end_ms)
    last_result_ms = max(
        other.end_ms or end_ms
        for other in call.tool_calls
        if measure_tool_overlap_ms(other, start_ms, end_ms) >= 0
    )
    parts = (
        (before_ms, "End-of-turn detection, STT or the model is slow before the tool is called."),
        (during_ms, "Nothing is said while the tool runs."),
        (end_ms - last_result_ms, "The reply to the tool's result is slow, or never starts."),
    )
    return next((cause for duration_ms, cause in parts if 2 * duration_ms > end_ms - start_ms), None)


def infer_early_end_cause(call: Call, finding: Finding) -> str | None:
    if call.ended.reason != "hang_up":
        return None
    last_turn = call.turns[-1] if call.turns else None
    if last_turn and last_turn.speaker == "agent" and is_goodbye(last_turn.text or ""):
        return "It says goodbye and hangs up too readily."
    if (tools := _get_tools(call, finding)) and _has_failed(tools[-1]):
        return "A tool fails, and its error ends the session."
    if last_turn and last_turn.speaker == "caller":
        return "It ends the call without a word, as after a crash or a time limit. See the agent's log."
    return None


def infer_loop_cause(call: Call, finding: Finding) -> str | None:
    if (tools := _get_tools(call, finding)) and _has_failed(tools[-1]):
        return "A tool keeps failing, and the prompt gives no alternative."
    return None


def infer_repeated_tool_cause(call: Call, finding: Finding) -> str | None:
    if not (repeat := next((tool for tool in call.tool_calls if tool.start_ms == finding.at_ms), None)):
        return None
    earlier = [tool for tool in call.tool_calls[: call.tool_calls.index(repeat)] if tool.name == repeat.name]
    if not earlier or (first := earlier[-1]).start_ms is None:
        return None
    if first.step == repeat.step:
        return "The request times out in the agent, which sends it again."
    if any(first.start_ms <= turn.span[0] <= (first.end_ms or 2**62) for turn in call.caller_turns):
        return "An interruption drops the tool's result from the context, so the model calls it again."
    return None


def infer_talk_over_cause(call: Call, finding: Finding) -> str | None:
    for barge_in, reply in find_barge_ins(call):
        if barge_in.start_ms != finding.at_ms:
            continue
        if any(at_ms >= barge_in.span[0] for at_ms in reply.clears_ms) or reply.span[1] in reply.cuts_ms:
            return "It does stop for an interruption, but detects it late or has audio buffered."
        return "Interruptions are off, or it stops sending but never has the queue cleared."
    return None


def infer_false_stop_cause(call: Call, finding: Finding) -> str | None:
    if not (prompt := _get_prompt(call, finding)):
        return None
    if prompt.intended is None:
        return "Any sound interrupts it. Require a minimum duration, or a transcript."
    if len(prompt.intended.split()) <= 2:
        return "One or two words interrupt it. Require more words, or ignore backchannels."
    return None


def infer_self_interruption_cause(call: Call, finding: Finding) -> str | None:
    return "Noise on the line trips its voice detector." if call.noise.get("background") else None


def infer_double_reply_cause(call: Call, finding: Finding) -> str | None:
    prompt = _get_prompt(call, finding)
    if prompt and any(end[0] - start[1] >= _MIN_SPLITTING_PAUSE_MS for start, end in pairwise(prompt.spans)):
        return "A pause splits the caller's turn into two transcripts, and each starts a reply."
    return None


def infer_idle_prompt_cause(call: Call, finding: Finding) -> str | None:
    at_ms = finding.at_ms or 0
    if any((tool.start_ms or 0) < at_ms < (tool.end_ms or 2**62) for tool in call.tool_calls):
        return "The idle timer runs during tools."
    sentences = [sentence for turn in call.agent_turns for sentence in turn.sentences]
    if any(previous.holds and sentence.start_ms == at_ms for previous, sentence in pairwise(sentences)):
        return "The idle timer runs while the agent itself owes an answer."
    return "The idle timeout is too short, or starts when audio is sent rather than played."


def infer_clipped_greeting_cause(call: Call, finding: Finding) -> str | None:
    if (finding.at_ms or 0) < _STREAM_START_MS:
        return "Audio is sent before the stream is ready, and its start is lost."
    return None


def infer_lost_keys_cause(call: Call, finding: Finding) -> str | None:
    if not (prompt := _get_prompt(call, finding)) or call.medium == "text":
        return None
    if any(turn.span[0] < prompt.span[0] < turn.span[1] for turn in call.agent_turns):
        return "Keys pressed over a prompt are dropped with the speech that they interrupt."
    has_reacted = _get_tools(call, finding) or any(turn.step == prompt.step for turn in call.agent_turns)
    return None if has_reacted else "Key events are not handled."


def infer_endless_reply_cause(call: Call, finding: Finding) -> str | None:
    return "It answers its own echo." if call.noise.get("echo_db") is not None else None


def infer_invalid_arguments_cause(call: Call, finding: Finding) -> str | None:
    names = {tool.name for tool in _get_tools(call, finding) if tool.valid is False}
    if any(tool.valid for tool in call.tool_calls if tool.name in names):
        return None  # a valid request shows that the schemas agree
    return "The tool's schema in the agent differs from the stub's."
