"""Builds a call's record from what each stage observed.

`create_call_record`, `apply_call_log` and `apply_analysis` each return a new Call and leave their arguments
unchanged. The other functions edit the copy that one of those three is building.
"""

import logging
from bisect import bisect
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

from rig.analysis.divergence import divergence_of
from rig.errors import RigError
from rig.judge.caller_timing import describe_collision
from rig.judge.verdict import STUB_CRASH
from rig.logs import report_error
from rig.record import Call, Ending, Finding, ToolCall, Turn
from rig.record.call import Caller, ExternalResults, RingTiming, StateWriters
from rig.record.comparison import TranscriptTurn
from rig.runner.connection import generate_phone_numbers
from rig.runner.masking import mask_secrets
from rig.runner.plan import (
    CallerSource,
    Plan,
    PlannedCall,
    RepeatedCall,
    create_planned_caller,
    has_dynamic_caller,
)
from rig.speech.analysis import AudioAnalysis
from rig.speech.capture import CallCapture
from rig.speech.turns import annotate_tool_call
from rig.stubs.log import ToolLog
from rig.suite.scenario import Scenario
from rig.suite.secrets import Secrets
from rig.suite.stubs import Stubs
from rig.wire.transport import AudioTransport, DialFailed
from rig.workers.stub_server import STUB_CRASH_MESSAGE, StubCrash, ToolTrace

log = logging.getLogger(__name__)

_MAX_CALLER_DELAY_MS = 2000
"""An agent that leaves after waiting this long for a dynamic caller's turn may have timed out on the rig."""
_NOTES_BY_END_REASON = {
    "max_turns": "A caller hung up at `max_turns`, before it was done.",
    "max_call_ms": "A caller hung up at `max_call_ms`, before it was done.",
    "no_answer": "A caller hung up, since none of its `answers` fitted. One with no `when` is the default.",
}
_AGENT_START_CAUSE = (
    "It broke as it started, or it listens on another port than the URL's. See the agent's log."
)


class AgentStartError(DialFailed):
    """`agent.command` has exited, or never opened its port."""


@dataclass
class CallLog:
    """What the dialer observed. It is filled in during the call, so that a failed call still has a record."""

    phone_numbers: tuple[str, str] | None = None
    """From and to, after the `before_call` hook."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    caller: Caller | None = None
    tool_log: ToolLog | StubCrash | None = None
    error: Exception | None = None

    capture: CallCapture | None = None
    audio_started_at: datetime | None = None

    chat_turns: list[Turn] = field(default_factory=list)
    chat_turn_times_ms: list[float] | None = None
    """Monotonic clock times. None for an audio call."""
    chat_ending: Ending | None = None


def create_call_record(
    plan: Plan, run_id: str, position: int, planned: PlannedCall, source: CallerSource | None
) -> Call:
    scenario = planned.scenario
    from_number, to_number = generate_phone_numbers(run_id, position)
    noise = scenario.noise.expand_preset()
    call = Call(
        id=f"{run_id}-{position + 1}",
        scenario=scenario.id,
        scenario_hash=planned.scenario_hash,
        repeat=planned.repeat,
        variant=planned.variant,
        seed=scenario.seed,
        noise=noise.model_dump(
            mode="json", include={name for names in noise.list_conditions() for name in names}
        ),
        started_at=datetime.now(UTC),
        language=scenario.language,
        medium="audio" if isinstance(plan.transport, AudioTransport) else "text",
        carrier_call_id=plan.transport.new_call_id(),
        from_number=scenario.from_number or from_number,
        to_number=scenario.to_number or to_number,
        context=scenario.context,
        caller=create_planned_caller(planned),
        ended=Ending(by="rig", reason="not_placed"),
        notes=list(plan.notes),
    )
    if source:
        source.initialize_record(call, scenario)
    return call


def apply_call_log(call: Call, log: CallLog, plan: Plan) -> Call:
    call = call.model_copy(deep=True)
    call.from_number, call.to_number = log.phone_numbers or (call.from_number, call.to_number)
    call.started_at = log.audio_started_at or call.started_at
    call.caller = log.caller or call.caller
    call.turns, call.ended = list(log.chat_turns), log.chat_ending or call.ended
    call.findings += log.findings
    call.notes += log.notes
    if log.capture and log.capture.ringing:
        call.ringing = RingTiming(**log.capture.ringing)
    if log.tool_log and (stubs := plan.source.suite.stubs):
        try:
            _add_tool_calls(call, log, log.tool_log, stubs)
        except Exception as error:  # the rest of the record is still valid
            call.findings.append(create_error_finding(error))
    if isinstance(log.error, DialFailed):
        _add_dial_failure(call, log.error.to_load_test_error() if plan.reason == "load" else log.error)
    elif log.error:
        call.findings.append(create_error_finding(log.error))
    return call


def apply_analysis(
    call: Call,
    planned: PlannedCall,
    source: CallerSource | None,
    capture: CallCapture | None,
    analysis: AudioAnalysis | RigError | None,
    tool_trace: ToolTrace | None,
    secrets: Secrets,
) -> Call:
    """Add the turns of an audio call, and for any call what follows from its turns."""
    call, scenario = call.model_copy(deep=True), planned.scenario
    if capture:
        call.findings += capture.findings
        call.notes += capture.notes
        if isinstance(analysis, AudioAnalysis):
            _add_audio_turns(call, capture, analysis, scenario, source)
        elif analysis:
            call.ended, call.turns = Ending(by="rig", reason="not_heard"), capture.caller_turns
            call.findings.append(create_error_finding(analysis))
    if has_dynamic_caller(planned):
        finalize_dynamic_caller(call, scenario)
    if isinstance(planned, RepeatedCall) and call.turns:
        call.notes.append(_describe_divergence(planned.original, mask_secrets(call, secrets)))
    call.tool_trace = tool_trace
    if source and call.turns and not call.timed_only:
        source.add_divergence(call, mask_secrets(call, secrets))
    return call


def create_error_finding(error: Exception) -> Finding:
    message = report_error(error, log, "the call")
    return Finding(kind="rig_error", severity="error", message=message)


def _add_dial_failure(call: Call, error: DialFailed) -> None:
    if error.is_agents_fault:
        call.ended = Ending(by="agent", reason=error.kind)
    call.findings.append(
        Finding(
            kind=error.kind,
            severity="fail" if error.is_agents_fault else "error",
            message=str(error),
            usual_cause=_AGENT_START_CAUSE if isinstance(error, AgentStartError) else None,
        )
    )


def _add_tool_calls(call: Call, log: CallLog, tool_log: ToolLog | StubCrash, stubs: Stubs) -> None:
    """Time each request from the start of the audio, or position it among a chat's turns."""

    def to_call_time(at_ms: float | None) -> int | None:
        return None if at_ms is None or not log.capture else max(0, round(at_ms - log.capture.zero_ms))

    def locate_in_chat(at_ms: float) -> tuple[int, int | None]:
        turn_count = bisect(log.chat_turn_times_ms or [], at_ms)
        return turn_count, call.turns[turn_count - 1].step if turn_count else None

    if isinstance(tool_log, StubCrash):
        at_ms, (_, step) = to_call_time(tool_log.at_ms), locate_in_chat(tool_log.at_ms)
        call.findings.append(
            Finding(kind=STUB_CRASH, severity="error", at_ms=at_ms, step=step, message=STUB_CRASH_MESSAGE)
        )
        return
    call.state = tool_log.state
    if any(request.fault for request in tool_log.requests):
        call.observed = ExternalResults(writers=_find_state_writers(stubs, call))
    for request in tool_log.requests:
        times = {"start_ms": to_call_time(request.start_ms), "end_ms": to_call_time(request.end_ms)}
        call.tool_calls.append(tool_call := ToolCall.model_validate(asdict(request) | times))
        if log.chat_turn_times_ms is not None:
            tool_call.turns_before, tool_call.step = locate_in_chat(request.start_ms)
        if request.error:
            call.findings.append(Finding(kind="stub_error", severity="error", message=request.error))


def _find_state_writers(stubs: Stubs, call: Call) -> StateWriters:
    from rig.stubs.state import create_initial_state

    initial_state = create_initial_state(stubs)
    writers = StateWriters(
        changed=[name for name, value in call.state.items() if value != initial_state.get(name)]
    )
    for name, tool in stubs.tools.items():
        if tool.state_name and (tool.cart or tool.store) not in ("view", "get", "list"):
            writers.of_state.setdefault(tool.state_name, []).append(name)
        elif (tool.python or tool.forward) and not (tool.route or "").upper().startswith("GET"):
            writers.opaque.append(name)
    return writers


def _add_audio_turns(
    call: Call, capture: CallCapture, analysis: AudioAnalysis, scenario: Scenario, source: CallerSource | None
) -> None:
    call.ended, call.turns = capture.ended.model_copy(), [turn.model_copy() for turn in analysis.turns]
    call.pacing_p99_ms, call.pacing_max_ms = analysis.pacing_p99_ms, analysis.pacing_max_ms
    call.non_speech_spans = analysis.non_speech_spans
    call.findings += analysis.findings
    call.notes += [
        f"{call.scenario}: {describe_collision(call, turn)}"
        for turn in call.turns
        if turn.collision_ms is not None
    ]
    if call.has_untranscribed_speech and any(step.wait_for for step in scenario.turns):
        call.notes.append("On a call with no transcript, `wait_for` waits for `filler_wait_ms` of silence.")
    if source:
        source.align_turns(call, scenario)
    silent_steps = call.caller.silent_steps if call.caller else set()
    turns = [turn for turn in call.turns if turn.speaker == "caller" or turn.step not in silent_steps]
    for tool_call in call.tool_calls:
        annotate_tool_call(tool_call, turns, call.ended.at_ms or 0)


def finalize_dynamic_caller(call: Call, scenario: Scenario) -> None:
    """Reduce the caller's record to the turns that were spoken, and explain how the call ended."""
    caller = call.caller
    assert caller
    spoken_turns = call.caller_turns[caller.opening :]
    del caller.turns[len(spoken_turns) :]
    caller.thinking = [(start_ms, end_ms) for start_ms, end_ms in caller.thinking if end_ms > start_ms]
    if scenario.persona:  # a persona's barge-in is random, so one that missed the reply is not an error
        for turn, intended in zip(spoken_turns, caller.turns, strict=True):
            if intended.interrupt_after_ms and not any(
                reply.span[0] < turn.span[0] < reply.span[1] for reply in call.agent_turns
            ):
                intended.interrupt_after_ms = None
    if note := _NOTES_BY_END_REASON.get(call.ended.reason):
        call.notes.append(note)
    if scenario.has_dynamic_caller and call.ended.reason in ("hang_up", "transfer"):
        _classify_agent_ending(call, caller, scenario)


def _classify_agent_ending(call: Call, caller: Caller, scenario: Scenario) -> None:
    spoken_turns = [turn for turn in call.caller_turns if turn.kind in ("speech", "dtmf")]
    at_ms = call.ended.at_ms
    delay_ms = caller.get_generation_ms_between(
        (spoken_turns[-1].end_ms or 0) if spoken_turns else 0, at_ms or 0
    )
    if delay_ms >= _MAX_CALLER_DELAY_MS:
        message = f"the agent left after the rig had kept it waiting {delay_ms} ms for the caller's next turn"
        call.findings.append(Finding(kind="caller_error", severity="error", at_ms=at_ms, message=message))
        call.ended.by = "rig"
    elif not (spoken_turns or caller.opening or scenario.expects_hang_up_or_transfer):
        message = "the agent ended the call before the caller had said anything"
        call.findings.append(Finding(kind="ended_early", severity="fail", at_ms=at_ms, message=message))


def _describe_divergence(original: Call, call: Call) -> str:
    if not (divergence := divergence_of(original, call)):
        return f"{call.scenario}: the agent kept to the path of call {original.id}."
    before, after = (_format_turn(transcript.turns, divergence.turn) for transcript in divergence.calls)
    return (
        f"{call.scenario}: the agent left the path of call {original.id} at turn {divergence.turn + 1} "
        f"of the transcript ({divergence.reason}). Then: {before}. Now: {after}. "
        "The caller went on with its old words."
    )


def _format_turn(rows: list[TranscriptTurn], index: int) -> str:
    if index >= len(rows):
        return "the call was over"
    row = rows[index]
    actions = [f"calls {tool}" for tool in row.tools] + ([row.ending] if row.ending else [])
    return f"{row.speaker} {row.text or ''!r:.200}" + "".join(f" [{action:.120}]" for action in actions)
