"""Grades a checkup's calls. A row passes only on positive evidence, and is otherwise untested."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import median
from typing import Literal

from rig.diagnostics.checkup import REMAINING_TITLE
from rig.judge.detectors import BUILT_IN
from rig.judge.metrics import find_backchannels, find_barge_ins
from rig.record import Call, Finding, Run, Turn, Verdict, get_worst_verdict
from rig.record.judgement import BEST_TO_WORST
from rig.record.turn import join_transcripts
from rig.suite.schema import Suite
from rig.text.matching import contains_phrase

_AUDIO_FINDING_KINDS = {name for name, kind in BUILT_IN.items() if kind.is_audio_fault}
_AUDIO_TITLE = "Sends clean audio"
_UNRELIABLE_SPEECH_KINDS = ("unintelligible", "garbled_speech")
_MIN_SPEECH_MS = 2000
_MIN_CONTINUATION_MS = 1000


@dataclass(frozen=True)
class ReportCardRow:
    id: str
    title: str
    grade: Verdict | Literal["untested"]
    remark: str
    evidence: tuple[Call, Finding] | None = None


class NotExercisedError(Exception):
    """The call did not exercise the behaviour under test, so it neither passes nor fails."""


def build_report_card(run: Run, suite: Suite, skip_reasons: Mapping[str, str]) -> Iterator[ReportCardRow]:
    """Audio and protocol faults appear in every call, so each kind is reported once, in its own row."""
    for scenario in suite.scenarios:
        title = scenario.description or scenario.id
        if calls := [call for call in run.calls if call.scenario == scenario.id]:
            yield _grade_scenario(scenario.id, title, calls)
        elif scenario.id in skip_reasons:
            yield ReportCardRow(scenario.id, title, "untested", skip_reasons[scenario.id])
    if REMAINING_TITLE in skip_reasons:
        yield ReportCardRow("rest", REMAINING_TITLE, "untested", skip_reasons[REMAINING_TITLE])
    if not any(call.turns for call in run.calls):
        return
    unstalled_calls = [call for call in run.calls if not any(map(_is_stall, call.findings))]
    transport_findings = {
        finding.kind: (call, finding)
        for call in reversed(unstalled_calls)
        for finding in call.findings
        if _is_transport_finding(finding)
    }
    for kind, (call, finding) in transport_findings.items():
        title = _AUDIO_TITLE if kind in _AUDIO_FINDING_KINDS else "Keeps to the protocol"
        yield ReportCardRow(kind, title, finding.severity, finding.message, (call, finding))
    if not transport_findings.keys() & _AUDIO_FINDING_KINDS:
        yield _grade_clean_audio(run.calls, unstalled_calls, suite)


def _grade_clean_audio(calls: Sequence[Call], unstalled_calls: Sequence[Call], suite: Suite) -> ReportCardRow:
    """Grade the audio row of a run in which no call of `unstalled_calls` has an audio finding."""
    checked_calls = [
        call
        for call in unstalled_calls
        if not any(BUILT_IN[kind].lacks_evidence(call) for kind in _AUDIO_FINDING_KINDS)
    ]
    speech_ms = _measure_speech_ms(
        [turn for call in checked_calls for turn in call.agent_turns if turn.sound]
    )
    stalled_kinds = [
        kind for kind in sorted(_AUDIO_FINDING_KINDS) if any(call.has_finding(kind) for call in calls)
    ]
    if disabled_kinds := [
        kind for kind in sorted(_AUDIO_FINDING_KINDS) if suite.severities.get(kind) == "off"
    ]:
        reason = f"the suite turns off {', '.join(disabled_kinds)}"
    elif stalled_kinds:
        reason = f"a call in which the rig stalled has {', '.join(stalled_kinds)}"
    elif speech_ms < _MIN_SPEECH_MS:
        reason = "too little of its speech was measured and transcribed"
    else:
        return ReportCardRow(
            "audio", _AUDIO_TITLE, "pass", f"no audio fault in {speech_ms / 1000:.0f} s of speech"
        )
    return ReportCardRow("audio", _AUDIO_TITLE, "untested", reason)


def _is_stall(finding: Finding) -> bool:
    """Scheduling lag this severe may have caused the call's other findings."""
    return (finding.kind, finding.severity) == ("rig_slipped", "error")


def _is_transport_finding(finding: Finding) -> bool:
    return finding.kind in _AUDIO_FINDING_KINDS or (finding.kind, finding.severity) == (
        "protocol_error",
        "warn",
    )


def _is_dialogue_finding(finding: Finding) -> bool:
    """Such an audio fault, like stale audio after a barge-in, also counts against its scenario's row."""
    return finding.kind in BUILT_IN and BUILT_IN[finding.kind].criterion == "dialogue"


def _grade_scenario(name: str, title: str, calls: Sequence[Call]) -> ReportCardRow:
    findings = [
        (call, finding)
        for call in calls
        for finding in call.findings
        if (not _is_transport_finding(finding) or _is_dialogue_finding(finding))
        and finding.kind != "no_finding"
        and (finding.kind, finding.severity) != ("rig_slipped", "warn")
    ]
    if findings:
        call, finding = max(
            findings, key=lambda pair: (BEST_TO_WORST.index(pair[1].severity), _is_stall(pair[1]))
        )
        others = dict.fromkeys(other.kind for _, other in findings if other.kind != finding.kind)
        suffix = f" (also {', '.join(others)})" if others else ""
        return ReportCardRow(
            name,
            title,
            get_worst_verdict(other.severity for _, other in findings),
            finding.message + suffix,
            (call, finding),
        )
    try:
        return ReportCardRow(name, title, "pass", _describe_calls(name, calls))
    except NotExercisedError as reason:
        return ReportCardRow(name, title, "untested", str(reason))


def _describe_calls(name: str, calls: Sequence[Call]) -> str:
    """Raises NotExercisedError unless every call has evidence."""
    if any(call.has_finding(*_UNRELIABLE_SPEECH_KINDS) for call in calls):
        raise NotExercisedError("its speech could not be made out")
    if name == "two-at-once" and not _are_concurrent(calls):
        raise NotExercisedError("the calls did not overlap")
    remarks = [_REMARK_BUILDERS.get(name, _describe_latency)(call) for call in calls]
    return remarks[0]


def _are_concurrent(calls: Sequence[Call]) -> bool:
    ends = [call.started_at + timedelta(milliseconds=call.ended.at_ms or 0) for call in calls]
    return len(calls) > 1 and max(call.started_at for call in calls) < min(ends)


def _get_reply_latencies_ms(call: Call, prompts: Sequence[Turn]) -> list[float]:
    """Raises NotExercisedError unless a reply began after each of `prompts`."""
    latencies_ms = {turn.step: turn.latency_ms for turn in call.agent_turns if turn.latency_ms is not None}
    if not prompts:
        raise NotExercisedError("the call ended before the stimulus")
    for prompt in prompts:
        if prompt.step not in latencies_ms:
            raise NotExercisedError(f"no speech was clearly a reply to turn {(prompt.step or 0) + 1}")
    return [latencies_ms[prompt.step] for prompt in prompts]


def _get_spoken_prompts(call: Call) -> list[Turn]:
    return [turn for turn in call.caller_turns if turn.kind == "speech"]


def _describe_latency(call: Call) -> str:
    return f"replied in {median(_get_reply_latencies_ms(call, _get_spoken_prompts(call))):.0f} ms"


def _describe_barge_in(call: Call) -> str:
    for barge_in, reply in find_barge_ins(call):
        if reply.span[1] in reply.cuts_ms:
            recovery_ms = next(
                (turn.latency_ms for turn in call.agent_turns if turn.step == barge_in.step), None
            )
            recovered = f", and answered {recovery_ms:.0f} ms after" if recovery_ms is not None else ""
            return f"stopped in {reply.stop_ms:.0f} ms{recovered}"
        raise NotExercisedError(f"it fell quiet after {reply.stop_ms:.0f} ms, but may only have finished")
    raise NotExercisedError("it was not speaking when the caller cut in")


def _describe_backchannel(call: Call) -> str:
    for turn, _ in find_backchannels(call):
        # Speech after a longer pause may be a new reply to the backchannel.
        until_ms = turn.span[0]
        for start_ms, end_ms in (span for reply in call.agent_turns for span in reply.spans):
            if start_ms - until_ms < _MIN_CONTINUATION_MS:
                until_ms = max(until_ms, end_ms)
        if (continued_ms := until_ms - turn.span[1]) >= _MIN_CONTINUATION_MS:
            return f"went on for {continued_ms / 1000:.1f} s"
    raise NotExercisedError("its answer was too short to tell")


def _describe_pauses(call: Call) -> str:
    pauses = [
        (turn, event) for turn in call.caller_turns for event in turn.injections if event.kind == "pause"
    ]
    _get_reply_latencies_ms(call, [turn for turn, _ in pauses])
    return f"waited through pauses of up to {max(event.end_ms - event.start_ms for _, event in pauses)} ms"


def _describe_silence(call: Call) -> str:
    _get_reply_latencies_ms(call, _get_spoken_prompts(call))
    silence = next((turn for turn in reversed(call.caller_turns) if turn.kind == "silence"), None)
    if not silence:
        raise NotExercisedError("the call ended before the silence")
    prompts = [turn for turn in call.agent_turns if turn.step == silence.step]
    if prompts and (prompt_index := call.agent_turns.index(prompts[0])):
        silence_ms = prompts[0].span[0] - call.agent_turns[prompt_index - 1].span[1]
        return f"spoke up after {silence_ms / 1000:.0f} s"
    if call.ended.by != "caller":
        raise NotExercisedError("it ended the call during the silence, without a word")
    return "waited in silence"


def _measure_speech_ms(turns: Sequence[Turn]) -> int:
    return sum(end_ms - start_ms for turn in turns for start_ms, end_ms in turn.spans)


def _describe_echo(call: Call) -> str:
    # A greeting does not count, since many are uninterruptible.
    speech_ms = _measure_speech_ms([turn for turn in call.agent_turns if turn.step is not None])
    if speech_ms < _MIN_SPEECH_MS:
        raise NotExercisedError("its answer was too short to tell")
    return f"spoke for {speech_ms / 1000:.1f} s without breaking off"


def _describe_dtmf(call: Call) -> str:
    """Speech after the keys is no evidence: it can be an idle prompt, or the rest of a reply."""
    dtmf_turns = [turn for turn in call.caller_turns if turn.kind == "dtmf"]
    confirmed_count = sum(_is_dtmf_confirmed(call, turn) for turn in dtmf_turns)
    if not confirmed_count:
        raise NotExercisedError("it did not read the keys back or pass them to a tool")
    summary = f"read back or used the keys {confirmed_count} of {len(dtmf_turns)} times"
    if confirmed_count < len(dtmf_turns):
        raise NotExercisedError(f"it {summary}")
    return summary


def _is_dtmf_confirmed(call: Call, dtmf_turn: Turn) -> bool:
    digits = "".join(filter(str.isdecimal, dtmf_turn.text or ""))
    texts = [join_transcripts([turn]) for turn in call.agent_turns if turn.span[1] > dtmf_turn.span[1]]
    arguments = [str(tool.arguments) for tool in call.tool_calls if tool.step == dtmf_turn.step]
    return bool(digits) and (
        any(contains_phrase(text, digits, call.language) for text in texts)
        or any(digits in text for text in arguments)
    )


def _describe_goodbye(call: Call) -> str:
    if not call.caller_turns:
        raise NotExercisedError("the call ended before the caller's goodbye")
    if call.ended.by != "agent":
        raise NotExercisedError("it said no goodbye, and stayed on the line")
    if call.ended.reason != "hang_up":
        raise NotExercisedError(f"the call ended in a {call.ended.reason.replace('_', ' ')}")
    return "hung up" + " after its last word" * any(turn.step is not None for turn in call.agent_turns)


_REMARK_BUILDERS: dict[str, Callable[[Call], str]] = {
    "barge-in-early": _describe_barge_in,
    "barge-in-late": _describe_barge_in,
    "backchannel": _describe_backchannel,
    "cough": _describe_backchannel,
    "pause": _describe_pauses,
    "silence": _describe_silence,
    "echo": _describe_echo,
    "keypad": _describe_dtmf,
    "goodbye": _describe_goodbye,
}
