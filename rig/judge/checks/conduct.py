"""Checks on how a call ended, on its findings, and on the recorded results of custom Python checks."""

import re

from rig.judge.base import CheckResult, CheckScope
from rig.judge.detectors import BUILT_IN


def check_hangs_up(scope: CheckScope, expected: bool) -> CheckResult:
    has_hung_up = _has_end_reason(scope, "hang_up")
    reason = "the agent hung up" if has_hung_up else "the agent did not hang up"
    return CheckResult("pass" if has_hung_up == expected else "fail", reason, at_ms=scope.call.ended.at_ms)


def check_stays_silent(scope: CheckScope, expected: bool) -> CheckResult:
    if scope.prompt and scope.prompt.kind == "backchannel":
        return CheckResult("not_applicable", "the agent is already speaking at a backchannel")
    if reply := next((turn for turn in scope.turns if scope.step in (None, turn.step)), None):
        return CheckResult("fail" if expected else "pass", "the agent spoke", reply, reply.text)
    if expected and scope.step is not None and not scope.call.agent_turns:
        return CheckResult("not_checked", "the agent said nothing in this call")
    return CheckResult("pass" if expected else "fail", "the agent stayed silent")


def check_transfers(scope: CheckScope, expected: bool | str) -> CheckResult:
    ended = scope.call.ended
    if not _has_end_reason(scope, "transfer"):
        return CheckResult(
            "fail" if expected else "pass", "the agent did not transfer the call", at_ms=ended.at_ms
        )
    target_text = f" to {ended.target}" if ended.target else ""
    is_expected = expected is True or (expected and _is_same_address(str(expected), ended.target or ""))
    return CheckResult(
        "pass" if is_expected else "fail", f"the agent transferred the call{target_text}", at_ms=ended.at_ms
    )


def check_no_finding(scope: CheckScope, kind: str) -> CheckResult:
    for finding in scope.call.findings:
        if finding.kind == kind and scope.step in (None, finding.step):
            return CheckResult("fail", f"the call has a finding of {kind}", at_ms=finding.at_ms)
    if kind in BUILT_IN and BUILT_IN[kind].lacks_evidence(scope.call):
        if scope.call.medium == "audio" and BUILT_IN[kind].needs_transcript:
            return CheckResult("not_checked", f"with no transcript, {kind} cannot be found")
        if scope.call.medium == "text" and BUILT_IN[kind].needs_audio:
            return CheckResult("not_applicable", f"{kind} does not apply to a text chat")
    return CheckResult("pass", f"the call has no finding of {kind}")


def _is_same_address(expected: str, target: str) -> bool:
    """A number may be written with or without its country code and its trunk zero."""
    shorter, longer = sorted(
        (re.sub(r"[\s().+-]", "", address).casefold().lstrip("0") for address in (expected, target)), key=len
    )
    is_number = longer.isdigit() and len(shorter) >= 7 and len(longer) - len(shorter) <= 3
    return longer.endswith(shorter) if is_number else shorter == longer


def _has_end_reason(scope: CheckScope, reason: str) -> bool:
    prompts = [turn for turn in scope.call.caller_turns if turn.kind != "backchannel"]
    return scope.call.ended.reason == reason and scope.step in (None, prompts[-1].step if prompts else None)


def check_python(scope: CheckScope, name: str) -> CheckResult:
    observed = scope.call.observed
    if not (observed and (check := observed.checks.get(name))):
        return CheckResult("not_checked", f"{name} was not run on this call")
    if check.outcome == "error":
        return CheckResult("not_checked", check.reason, error="check_error")
    return CheckResult(check.outcome, check.reason)
