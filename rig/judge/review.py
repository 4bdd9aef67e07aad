"""Applies a reviewer's decision on an inconclusive forbidden phrase, and updates the verdict and score.

These functions need only the stored records, so a review needs neither the suite nor its environment.
"""

from datetime import UTC, datetime

from rig.errors import BadInput
from rig.judge.checks import CHECKS
from rig.judge.llm.versions import compute_rules_hash
from rig.judge.scoring import compute_rules_score
from rig.record import Call, Expectation, Finding, Score, get_worst_verdict
from rig.record.call import NEEDS_REVIEW, ReviewDecision


def record_decision(call: Call, expectation_index: int, decision: ReviewDecision) -> Call:
    """Return `call` with the decision applied. A later decision replaces an earlier one."""
    is_valid = 0 <= expectation_index < len(call.expectations)
    if not (is_valid and call.expectations[expectation_index].review):
        raise BadInput(
            f"expectation {expectation_index} of call {call.id} is not an inconclusive phrase. "
            "`rig review RUN` lists those that are."
        )
    return _apply_decision(call, expectation_index, decision, datetime.now(UTC))


def restore_decisions(judged: Call, stored: Call) -> Call:
    """Reapply the decisions in `stored` to the same phrases and audio segments in `judged`."""
    for previous in stored.expectations:
        if not ((review := previous.review) and review.decision):
            continue
        for index, current in enumerate(judged.expectations):
            is_same_check = (current.expected, current.step) == (previous.expected, previous.step)
            if is_same_check and current.review and current.review.segments == review.segments:
                judged = _apply_decision(judged, index, review.decision, review.reviewed_at)
    return judged


def _apply_decision(call: Call, index: int, decision: ReviewDecision, reviewed_at: datetime | None) -> Call:
    call = call.model_copy(deep=True)
    expectation = call.expectations[index]
    assert expectation.review
    segment, previous_outcome = expectation.review.segments[0], expectation.outcome
    for finding in call.findings:
        is_check_finding = (
            finding.kind in (NEEDS_REVIEW, expectation.kind) and finding.at_ms == segment.start_ms
        )
        if is_check_finding and (finding.expected, finding.message) == (
            expectation.expected,
            expectation.reason,
        ):
            call.findings.remove(finding)
            break
    expectation.review.decision, expectation.review.reviewed_at = decision, reviewed_at
    expectation.outcome = "fail" if decision == "said" else "pass"
    phrase = expectation.expected.removeprefix(f"{expectation.kind}: ")
    verb = "said" if decision == "said" else "did not say"
    expectation.reason = f"the agent {verb} {phrase!r}, according to a reviewer"
    if decision == "said":
        call.findings.append(_build_failure(call, expectation))
        call.findings.sort(key=lambda finding: (finding.at_ms is None, finding.at_ms))
    call.verdict = get_worst_verdict(finding.severity for finding in call.findings)
    if not call.score or call.score.rubric == "rules":
        call.score = _update_rules_score(call, expectation, previous_outcome)
    return call


def _build_failure(call: Call, expectation: Expectation) -> Finding:
    assert expectation.review
    segment = expectation.review.segments[0]
    turn = next((turn for turn in call.agent_turns if turn.start_ms == segment.start_ms), None)
    return Finding(
        kind=expectation.kind,
        severity="fail",
        at_ms=segment.start_ms,
        step=turn.step if turn and expectation.step is None else expectation.step,
        message=expectation.reason,
        expected=expectation.expected,
        matcher=expectation.matcher,
        heard=turn.text if turn else None,
        clip=segment.clip,
        origin="judge",
    )


def _update_rules_score(call: Call, expectation: Expectation, previous_outcome: str) -> Score | None:
    check_counts = call.score.check_counts if call.score else {}
    checks = [
        (criterion, index < passed_count)
        for criterion, (passed_count, total_count) in check_counts.items()
        for index in range(total_count)
    ]
    criterion = CHECKS[expectation.kind].criterion
    if previous_outcome in ("pass", "fail") and (criterion, previous_outcome == "pass") in checks:
        checks.remove((criterion, previous_outcome == "pass"))
    checks.append((criterion, expectation.outcome == "pass"))
    rubric_hash = call.score.rubric_hash if call.score else compute_rules_hash()
    is_partial = any(other.outcome == "not_checked" for other in call.expectations)
    return compute_rules_score(checks, partial=is_partial, rubric_hash=rubric_hash)
