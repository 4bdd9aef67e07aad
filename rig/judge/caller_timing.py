"""Findings about when the caller spoke: collisions, and `wait_for` phrases that it did not hear."""

from collections.abc import Collection, Iterator
from math import ceil

from rig.judge.base import CheckScope
from rig.judge.checks.wording import check_says
from rig.record import Call, Finding, Turn
from rig.record.call import WAIT_FOR_TIMEOUT
from rig.record.turn import join_transcripts
from rig.suite.scenario import Scenario

_SETTING_STEP_MS = 500


def describe_collision(call: Call, prompt: Turn) -> str:
    """Describe the collision with the caller turn `prompt`, and the setting that avoids it."""
    onset_ms = prompt.collision_ms or 0
    ends_ms = [end for turn in call.agent_turns for _, end in turn.spans if end <= onset_ms]
    caller_ends_ms = [turn.span[1] for turn in call.caller_turns if turn.span[1] <= prompt.span[0]]
    silence_ms = onset_ms - max([0, *ends_ms, *caller_ends_ms])
    if max(ends_ms, default=0) > max(caller_ends_ms, default=0):
        event, setting = f"resumed after a pause of {silence_ms} ms", "end_of_turn_ms"
    elif caller_ends_ms:
        event, setting = f"spoke after {silence_ms} ms of silence", "reply_timeout_ms"
    else:
        event, setting = f"first spoke after {silence_ms} ms", "agent.greeting_wait_ms"
    value_ms = (ceil(silence_ms / _SETTING_STEP_MS) + 1) * _SETTING_STEP_MS
    return (
        f"the agent {event}, as the caller began turn {(prompt.step or 0) + 1}. That speech is no "
        f"reply to the turn. To avoid the collision, set `{setting}: {value_ms}`, or add `wait_for`."
    )


def apply_collisions(
    call: Call, scenario: Scenario, findings: list[Finding], exempt_kinds: Collection[str]
) -> list[Finding]:
    """Downgrade the failures that a collision could explain, and report each collision that had an effect.

    The agent may have heard only part of a turn that it answered. One that it left unanswered can also change
    the rest of the call.
    """
    for prompt in call.caller_turns:
        if prompt.collision_ms is None or (step := prompt.step) is None:
            continue
        is_lost = scenario.turns[step].expects_reply and not CheckScope(call, scenario, step).turns
        affected = [
            finding.severity == "fail"
            and finding.kind not in exempt_kinds
            and (finding.step == step or (is_lost and (finding.step is None or finding.step > step)))
            for finding in findings
        ]
        findings = [
            finding.model_copy(update={"severity": "error", "is_downgraded": True})
            if is_affected
            else finding
            for finding, is_affected in zip(findings, affected, strict=True)
        ]
        if is_lost or any(affected):
            findings.append(
                Finding(
                    kind="collision",
                    severity="error" if any(affected) else "warn",
                    at_ms=prompt.collision_ms,
                    step=step,
                    message=describe_collision(call, prompt).removesuffix("."),
                    origin="judge",
                )
            )
    return findings


def find_awaited_phrase(call: Call, scenario: Scenario) -> tuple[str, list[Turn]] | None:
    """Return the `wait_for` phrase that timed out, with the agent turns that should have contained it."""
    unspoken_steps = scenario.turns[len(call.caller_turns) :]
    if call.ended.reason != WAIT_FOR_TIMEOUT or not (unspoken_steps and unspoken_steps[0].wait_for):
        return None
    step = next((turn.step for turn in reversed(call.caller_turns) if turn.kind != "backchannel"), None)
    return unspoken_steps[0].wait_for, [turn for turn in call.agent_turns if turn.step == step]


def detect_missing_phrase(call: Call, scenario: Scenario) -> Iterator[Finding]:
    """The live transcript is only a first pass, so the agent fails only if phrase verification agrees."""
    if not (awaited := find_awaited_phrase(call, scenario)):
        return
    phrase, turns = awaited
    result = check_says(CheckScope(call.model_copy(update={"turns": turns}), scenario), phrase)
    summary = f"the caller waited for {phrase!r} before turn {len(call.caller_turns) + 1}, and hung up"
    if result.outcome == "fail":
        cause = "the agent never said it" if turns else "the agent said nothing"
    else:
        cause = "live recognition missed the phrase. Set `wait_for` to common words that the transcript has"
    yield Finding(
        kind="wait_for" if result.outcome == "fail" else "caller_error",
        severity="fail" if result.outcome == "fail" else "error",
        at_ms=call.ended.at_ms,
        step=turns[0].step if turns else None,
        message=f"{summary}: {cause}",
        expected=f"wait_for: {phrase}",
        heard=join_transcripts(turns) or None,
    )
