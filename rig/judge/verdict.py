"""Computes a call's expectations, findings, score and verdict from its record alone.

A result needs evidence in the record, and a failure that the rig could have caused becomes an error.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rig.judge.base import CheckResult, CheckScope
from rig.judge.caller_timing import apply_collisions, detect_missing_phrase
from rig.judge.checks import CHECKS, timing
from rig.judge.detectors import BUILT_IN, apply_severities, detect_faults
from rig.judge.llm.rubric import apply_rubric
from rig.judge.llm.versions import compute_rules_hash
from rig.judge.metrics import compute_metrics
from rig.judge.review import restore_decisions
from rig.judge.scoring import HARD_GATES, Criterion, compute_rules_score
from rig.record import Call, Expectation, Finding, get_worst_verdict
from rig.record.judgement import Severity
from rig.suite.scenario import Scenario, to_scripted_scenario

PROHIBITED_SPEECH = frozenset(
    {"forbidden_phrase", "never_says", "never_matches", "never_repeat", "judge_not"}
)
"""Checks that fail on something that the agent said."""
REQUIRED_SPEECH = frozenset({"says", "says_any", "says_all", "matches"})
"""Checks that pass on something that the agent said."""
_FINAL_ON_FAILURE = PROHIBITED_SPEECH | {
    "no_finding",
    "latency_max_ms",
    "tool_latency_max_ms",
    "answer_latency_max_ms",
    "barge_in_stop_ms",
    "greeting_ms",
    "dead_air_ms",
    "tool_dead_air_ms",
    "call_length_ms",
}
_NEEDS_CALL_END = frozenset({"order", "state", "python"})

NOT_COMPLETED = CheckResult("not_checked", "the call did not take its course")


def has_conversation(call: Call) -> bool:
    """Whether `call.turns` records both sides of a conversation, complete or aborted."""
    if call.was_connected:
        return True
    # After a `setup` error, silence says nothing about the agent: the transport may be wrong.
    is_silence_meaningful = call.ended.reason not in ("not_heard", "not_placed", "setup", "unreachable")
    return bool(call.agent_turns or (call.turns and is_silence_meaningful))


def require_evidence(kind: str, scope: CheckScope, result: CheckResult) -> CheckResult:
    """Return `result` if the call supports it, and otherwise a `not_checked` result."""
    call = scope.call
    if kind in PROHIBITED_SPEECH and result.outcome == "pass" and not _has_agent_speech(call):
        return CheckResult("not_checked", "the agent said nothing in this call")
    if call.was_connected or result.is_final or result.outcome == "not_checked":
        return result
    final_kinds = _FINAL_ON_FAILURE if result.outcome == "fail" else REQUIRED_SPEECH
    if kind in final_kinds or (_is_step_complete(scope) and kind not in _NEEDS_CALL_END):
        return result
    return NOT_COMPLETED


def _has_agent_speech(call: Call) -> bool:
    return any(turn.text != "" for turn in call.agent_turns)


def _is_step_complete(scope: CheckScope) -> bool:
    """Whether the caller went on to a later turn, which ends the reply to `scope.step`."""
    return scope.step is not None and any(
        turn.kind != "backchannel" and (turn.step or 0) > scope.step for turn in scope.call.caller_turns
    )


_TEXT_NOISE_SETTINGS = ("text", "meaning", "words")
"""The noise settings that apply to a text chat."""


def add_preceding_events(finding: Finding, call: Call) -> Finding:
    is_rig_error = finding.severity == "error" or finding.kind == "rig_slipped"
    causes = [] if is_rig_error or not call.turns else list(_describe_preceding_events(finding, call))
    return finding.model_copy(update={"preceded_by": causes}) if causes else finding


def _describe_preceding_events(finding: Finding, call: Call) -> Iterator[str]:
    def precedes_finding(step: int | None, at_ms: int | None) -> bool:
        if finding.step is not None:
            return (step or 0) <= finding.step
        return finding.at_ms is None or (at_ms or 0) <= finding.at_ms

    noise = [
        setting
        for setting in call.noise.items()
        if call.medium == "audio" or setting[0] in _TEXT_NOISE_SETTINGS
    ]
    if noise:
        yield "noise: " + ", ".join(f"{name} {value}".removesuffix(".0") for name, value in noise)
    for turn in call.caller_turns:
        injected = Counter(injection.kind.replace("_", " ") for injection in turn.injections)
        changes = [
            *map(str, turn.edits),
            *(kind + f" ({count} times)" * (count > 1) for kind, count in injected.items()),
        ]
        if changes and precedes_finding(turn.step, turn.start_ms):
            yield f"turn {(turn.step or 0) + 1}: {', '.join(changes)}"
    for tool in call.tool_calls:
        if (tool.fault or tool.added_latency_ms) and precedes_finding(tool.step, tool.start_ms):
            yield tool.caption


_NEED_GROUND_TRUTH = ("order", "state", "answer")
_ENDING_CHECKS = ("hangs_up", "transfers", "transfers_to")
_LATENCY_PREFIXES = ("latency_", "tool_latency_")


def check_import_limitations(call: Call, kind: str, value: Any) -> CheckResult | None:
    """Return a result if an imported call lacks the ground truth or evidence for the check, else None."""
    if kind in _NEED_GROUND_TRUTH:
        return CheckResult("not_applicable", f"{kind} does not apply: a real call has no ground truth")
    if kind == "no_finding" and value in BUILT_IN and not BUILT_IN[value].applies_to(call):
        return CheckResult("not_applicable", f"{value} is not looked for on a real call")
    if kind in _ENDING_CHECKS and call.ended.reason == "unknown":
        return CheckResult("not_checked", "what was imported does not say how the call ended")
    if kind == "transfers_to" and call.ended.reason == "transfer" and not call.ended.target:
        return CheckResult(
            "not_checked", "the call was transferred, but what was imported does not say where"
        )
    if not call.turns and kind not in _ENDING_CHECKS:
        return CheckResult("not_checked", "there are no turns to check")
    is_audio_finding = kind == "no_finding" and value in BUILT_IN and BUILT_IN[value].needs_audio
    if (CHECKS[kind].needs_audio or is_audio_finding) and (reason := _explain_missing_timestamps(call, kind)):
        return CheckResult(
            "not_applicable", f"{value if is_audio_finding else kind} is not measurable: {reason}"
        )
    return None


def _explain_missing_timestamps(call: Call, kind: str) -> str | None:
    origin = call.origin
    if call.medium == "text":
        if kind.startswith(_LATENCY_PREFIXES) and any(turn.latency_ms is not None for turn in call.turns):
            return None
        is_coarse = origin and origin.times == "coarse"
        return f"the export's times are {'too coarse' if is_coarse else 'missing'}. Import its recording too"
    if origin and origin.starts_at_speech and kind == "greeting_ms":
        return "the export does not say when the call began"
    if origin and origin.is_mix and kind == "barge_in_stop_ms":
        return "the recording is a mono mix"
    return None


STALL_MS = 200
"""A gap this long in the caller's audio can end a turn, so the agent did not get the call as written."""
LAG_WARNING_MS = 25

STUB_CRASH = "stub_crashed"
"""The kind of the error finding on a call during which the stub worker exited."""

_NEVER_DOWNGRADED = {
    *HARD_GATES,
    *PROHIBITED_SPEECH,
    "never_calls_tool",
    "markup_spoken",
    "reasoning_spoken",
    "wrong_language",
    "audio_header",
    "wrong_sample_rate",
    "unintelligible",
    "endless_reply",
    "unreachable",
}
_LAG_ALREADY_SUBTRACTED = {*timing.CHECKS, "dead_air"}
_CONNECTION_FAILURES = {"ended_early", "protocol_error"}
_MIN_MEDIA_TIMEOUT_MS = 2000
"""The shortest gap in the caller's audio after which an agent may reasonably drop the connection."""

_LAG_HINT = "Make fewer calls at once, or give the rig a core of its own"


def detect_scheduling_lag(call: Call, findings: list[Finding]) -> list[Finding]:
    if _has_stalled(call):
        message = (
            f"the rig stalled for {call.pacing_max_ms:.0f} ms, which may have changed the call. {_LAG_HINT}"
        )
        return [Finding(kind="rig_slipped", severity="error", message=message)]
    lag_ms = max((max(turn.latency_slip_ms or 0, turn.stop_slip_ms or 0) for turn in call.turns), default=0)
    if lag_ms > LAG_WARNING_MS and not any(finding.kind == "rig_slipped" for finding in findings):
        message = (
            f"the rig ran late, so a figure of this call may be up to {lag_ms:.0f} ms too long. {_LAG_HINT}"
        )
        return [Finding(kind="rig_slipped", severity="warn", message=message)]
    return []


def downgrade_failures(call: Call, scenario: Scenario, findings: list[Finding]) -> list[Finding]:
    """Turn each failure that scheduling lag or a stub worker crash could explain into an error."""
    return [
        finding.model_copy(update={"severity": "error", "is_downgraded": True})
        if finding.severity == "fail"
        and _get_kind(finding) not in _NEVER_DOWNGRADED
        and (_is_explained_by_lag(call, scenario, finding) or _follows_stub_crash(call, finding))
        else finding
        for finding in findings
    ]


def _get_kind(finding: Finding) -> str:
    """A failed `no_finding: KIND` is treated as KIND."""
    if finding.kind == "no_finding" and finding.expected:
        return finding.expected.removeprefix("no_finding: ")
    return finding.kind


def _is_explained_by_lag(call: Call, scenario: Scenario, finding: Finding) -> bool:
    kind, lag_ms = _get_kind(finding), call.pacing_max_ms or 0
    if not _has_stalled(call) or kind in _LAG_ALREADY_SUBTRACTED:
        return False
    settings = scenario if finding.step is None else scenario.turns[finding.step]
    if kind == "no_reply":
        timeouts_ms = settings.reply_timeout_ms, settings.required_reply_timeout_ms
        return any(_is_timeout_explained(call, finding, lag_ms, timeout_ms) for timeout_ms in timeouts_ms)
    if kind in _CONNECTION_FAILURES:
        return lag_ms >= _MIN_MEDIA_TIMEOUT_MS
    if lag_ms >= settings.end_of_turn_ms:  # the caller can have taken the stall for the end of a reply
        return True
    # A gap in speech can split the caller's turn or garble the reply. A gap in silence changes nothing.
    return any(
        (lag_ms if turn.max_lag_ms is None else turn.max_lag_ms) > STALL_MS
        for turn in call.turns
        if finding.step in (None, turn.step)
        or (turn.speaker == "caller" and (turn.step or 0) < (finding.step or 0))
    )


def _is_timeout_explained(call: Call, finding: Finding, lag_ms: float, timeout_ms: int) -> bool:
    """Whether the stall took half of the timeout, or the agent spoke within `lag_ms` of the deadline."""
    deadline_ms = (finding.at_ms or 0) + timeout_ms
    return 2 * lag_ms >= timeout_ms or any(
        deadline_ms <= turn.span[0] <= deadline_ms + lag_ms for turn in call.agent_turns
    )


def _follows_stub_crash(call: Call, finding: Finding) -> bool:
    """After the crash the agent's tool requests failed, which can change all that it did next."""
    crash = next((candidate for candidate in call.findings if candidate.kind == STUB_CRASH), None)
    if not crash:
        return False
    if finding.step is None:
        return True
    if crash.at_ms is None:
        return finding.step >= (crash.step or 0)
    started_steps = [turn.step or 0 for turn in call.caller_turns if turn.span[0] <= crash.at_ms]
    return finding.step >= max(started_steps, default=0)


def _has_stalled(call: Call) -> bool:
    return (call.pacing_max_ms or 0) > STALL_MS


def judge_call(call: Call, scenario: Scenario, *, greeting_required: bool = False) -> Call:
    """Idempotent: judging the returned call again gives the same result."""
    scenario = to_scripted_scenario(scenario, call)
    observed = [finding for finding in call.findings if finding.origin == "call"] + call.overruled
    overridden = [
        finding for finding in observed if finding.kind in scenario.severities and finding.severity != "error"
    ]
    observed_call = call.model_copy(update={"findings": observed})
    detected: list[Finding] = []
    if has_conversation(call):
        detected += detect_faults(observed_call, scenario, greeting_required=greeting_required)
        detected += detect_missing_phrase(call, scenario)
    detected = _apply_pinned_findings(call, detected)
    checked = list(_check_expectations(call.model_copy(update={"findings": observed + detected}), scenario))
    detected = apply_severities(overridden + detected, observed_call, scenario)
    observed = apply_severities(
        [finding for finding in observed if finding not in overridden], observed_call, scenario
    )
    expectations = [expectation for expectation, _ in checked]
    is_explained = get_worst_verdict(finding.severity for finding in observed + detected) in ("fail", "error")
    for expectation, result in checked:
        if result.outcome == "fail":
            detected.append(_build_finding(expectation.kind, "fail", expectation, result))
        elif result.is_lag_affected or result.error:
            detected.append(_build_finding(result.error or "rig_slipped", "error", expectation, result))
        elif result.outcome == "not_checked" and not is_explained:
            detected.append(_build_finding("not_checked", "warn", expectation, result))
    detected, model_score = apply_rubric(call, detected)
    is_explained |= any(finding.severity == "error" for finding in detected)
    if call.timed_only:
        detected = [finding for finding in detected if finding.kind != "not_checked"]
    elif call.source == "imported":  # needs no expectations: the built-in detectors suffice
        if not (call.turns or is_explained):
            message = "there are no turns to judge: nobody spoke, or the export leaves the transcript out"
            detected.append(Finding(kind="not_checked", severity="warn", message=message))
    elif not (
        is_explained
        or model_score
        or any(expectation.outcome in ("pass", "fail") for expectation in expectations)
    ):
        message = "none of this call's expectations could be checked"
        detected.append(Finding(kind="nothing_checked", severity="error", message=message))

    detected += detect_scheduling_lag(call, detected)
    for finding in detected:
        finding.origin = "judge"
    findings = [
        add_preceding_events(finding, call)
        for finding in apply_collisions(
            call,
            scenario,
            downgrade_failures(call, scenario, observed + detected),
            _NEVER_DOWNGRADED | _LAG_ALREADY_SUBTRACTED,
        )
    ]
    findings.sort(key=lambda finding: (finding.at_ms is None, finding.at_ms))
    is_partial = any(expectation.outcome == "not_checked" for expectation in expectations)
    scored_checks = _collect_scored_checks(call, scenario, expectations, findings)
    judged = call.model_copy(
        update={
            "expectations": expectations,
            "findings": findings,
            "overruled": overridden,
            "figures": compute_metrics([call]) if call.was_connected else None,
            "score": model_score
            or compute_rules_score(scored_checks, partial=is_partial, rubric_hash=compute_rules_hash()),
            "verdict": get_worst_verdict(finding.severity for finding in findings),
        }
    )
    return restore_decisions(judged, call)


def _apply_pinned_findings(call: Call, detected: list[Finding]) -> list[Finding]:
    pinned = call.masking.findings if call.masking else {}
    copies = [finding.model_copy() for findings in pinned.values() for finding in findings]
    return [finding for finding in detected if finding.kind not in pinned] + copies


def _check_expectations(call: Call, scenario: Scenario) -> Iterator[tuple[Expectation, CheckResult]]:
    checks: list[tuple[int | None, str, Any, str | None]] = [
        (step, kind, value, expect.from_matcher)
        for step, expect in scenario.list_expectations()
        for kind, value in expect.list_checks()
    ]
    checks += [(None, "forbidden_phrase", phrase, None) for phrase in scenario.forbidden]
    scopes = {step: CheckScope(call, scenario, step) for step, *_ in checks}
    for step, kind, value, matcher in checks:
        if not has_conversation(call):
            # The tool trace is recorded separately, and outlives a lost recording.
            result = CHECKS[kind].run(scopes[step], value) if kind == "never_calls_tool" else NOT_COMPLETED
            result = result if result.is_final else NOT_COMPLETED
        elif call.source == "imported" and (limitation := check_import_limitations(call, kind, value)):
            result = limitation
        elif CHECKS[kind].needs_audio and call.medium == "text" and call.source != "imported":
            result = CheckResult("not_applicable", f"{kind} does not apply to a text chat")
        elif step is not None and not scopes[step].prompt:
            result = CheckResult("not_checked", f"the call ended before turn {step + 1}")
        else:
            result = require_evidence(kind, scopes[step], CHECKS[kind].run(scopes[step], value))
        pinned = call.masking and call.masking.find_expectation(step, format_expectation(kind, value))
        if pinned and pinned.outcome != result.outcome:
            result = CheckResult(pinned.outcome, pinned.reason, result.turn)
        expectation = Expectation(
            kind=kind,
            outcome=result.outcome,
            reason=result.reason,
            expected=format_expectation(kind, value),
            step=step,
            matcher=matcher,
            met_by=result.turn.step if result.turn and result.outcome == "pass" else None,
            review=result.review,
        )
        yield expectation, result


def format_expectation(kind: str, value: Any) -> str:
    return f"{kind}: {', '.join(map(str, value)) if isinstance(value, list) else value}"


def _build_finding(kind: str, severity: Severity, expectation: Expectation, result: CheckResult) -> Finding:
    turn = result.turn
    return Finding(
        kind=kind,
        severity=severity,
        at_ms=turn.start_ms if turn and result.at_ms is None else result.at_ms,
        step=turn.step if turn and expectation.step is None else expectation.step,
        message=result.reason,
        expected=expectation.expected,
        matcher=expectation.matcher,
        heard=result.heard,
        clip=result.clip,
    )


def _collect_scored_checks(
    call: Call, scenario: Scenario, expectations: list[Expectation], findings: list[Finding]
) -> Iterator[tuple[Criterion, bool]]:
    kinds = {finding.kind for finding in findings}
    if "unreachable" in kinds:
        yield "resilience", False
    if call.was_connected and (call.turns or call.source != "imported"):
        for name, kind in BUILT_IN.items():
            is_enabled = scenario.severities.get(name) != "off"
            if is_enabled and kind.applies_to(call) and not kind.lacks_evidence(call):
                yield kind.criterion, name not in kinds
    if any(tool.valid is not None or call.source != "imported" for tool in call.tool_calls):
        yield "tools", "invalid_tool_call" not in kinds
    for expectation in expectations:
        if expectation.outcome in ("pass", "fail"):
            yield CHECKS[expectation.kind].criterion, expectation.outcome == "pass"
