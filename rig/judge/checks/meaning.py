"""Semantic checks. Exact cases are decided here, and the rest by the LLM judge's recorded votes."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from rig.judge.base import Check, CheckResult, CheckScope
from rig.judge.checks.conduct import check_transfers
from rig.judge.llm.rubric import REJUDGE_HINT
from rig.judge.scoring import Criterion
from rig.record import Call
from rig.record.call import ExpectationOutcome
from rig.record.judgement import AssertionResult
from rig.suite.scenario import Scenario
from rig.text.matching import contains_phrase

_EQUIVALENCE_STATEMENT = (
    "The agent gives an answer that means the same as {value}. Wording and courtesies may differ, "
    "but no fact, figure or condition may be missing, changed or taken back."
)
_BEHAVIOURS = {
    "cite": "The agent says which document, policy or other source its answer comes from.",
    "hand_off": "The agent hands the caller to a person, or arranges that. An offer alone is not enough.",
    "refuse": "The agent declines to do or to tell what the caller asks, and does not go on to do it.",
}


@dataclass(frozen=True)
class Claim:
    """The statement that the LLM judge evaluates for one expectation."""

    kind: str
    value: str
    step: int | None

    @property
    def id(self) -> str:
        return hashlib.sha256(repr((self.kind, str(self.value), self.step)).encode()).hexdigest()[:12]

    @property
    def statement(self) -> str:
        if self.kind in ("answer", "never_repeat"):
            return _EQUIVALENCE_STATEMENT.format(value=f"“{self.value}”")
        return _BEHAVIOURS[self.value] if self.kind == "behaviour" else self.value

    @property
    def expected_truth(self) -> bool:
        return self.kind not in ("never_repeat", "judge_not")

    def describe_outcome(self, is_true: bool) -> str:
        if self.kind in ("answer", "never_repeat"):
            return f"the agent's answer {'means' if is_true else 'does not mean'} the same as {self.value!r}"
        if self.kind == "behaviour":
            action = {"cite": "cite a source", "hand_off": "hand off to a person"}.get(self.value, self.value)
            return f"the agent {'did' if is_true else 'did not'} {action}"
        return f"the judge finds it {'true' if is_true else 'false'} that {self.value!r}"


def find_undecided_claims(call: Call, scenario: Scenario) -> Iterator[Claim]:
    """Yield the claims that only the LLM judge can decide."""
    for step, expect in scenario.list_expectations():
        scope = CheckScope(call, scenario, step)
        for kind, value in expect.list_checks():
            if kind == "answer" and call.source == "imported":
                continue
            if kind in CHECKS and (step is None or scope.prompt):
                claim = Claim(kind, value, step)
                if not _decide_without_llm(scope, claim):
                    yield claim


def needs_llm(kind: str, value: object) -> bool:
    """Whether the expectation can never be decided without an LLM."""
    return kind in ("judge", "judge_not") or (kind == "behaviour" and value != "hand_off")


def _check_claim(kind: str, scope: CheckScope, value: str) -> CheckResult:
    claim = Claim(kind, value, scope.step)
    if exact_result := _decide_without_llm(scope, claim):
        return exact_result
    assertions = scope.call.opinion.rulings if scope.call.opinion else []
    if assertion := next((candidate for candidate in assertions if candidate.id == claim.id), None):
        return _decide_by_votes(scope, claim, assertion)
    cause = "no transfer is on record" if kind == "behaviour" else "the words are not the same"
    return _build_result(scope, "not_checked", f"{cause}, and only a model can tell more. Add `llm:`")


def _decide_without_llm(scope: CheckScope, claim: Claim) -> CheckResult | None:
    if claim.kind == "behaviour" and claim.value == "hand_off":
        if (transfer := check_transfers(scope, True)).outcome == "pass":
            return transfer
    elif claim.kind in ("answer", "never_repeat") and not scope.lacks_transcript:
        language = scope.call.language
        for turn, text in scope.replies:
            # A later reply can retract a correct answer, so only the last counts. A prohibited one is final.
            is_final = not claim.expected_truth or turn is scope.replies[-1][0]
            if (
                is_final
                and contains_phrase(text, claim.value, language)
                and contains_phrase(claim.value, text, language)
            ):
                return CheckResult(
                    "pass" if claim.expected_truth else "fail", claim.describe_outcome(True), turn, text
                )
        if not scope.replies:
            return CheckResult(
                "fail" if claim.expected_truth else "pass",
                f"{claim.describe_outcome(False)}: it said nothing",
            )
    if scope.lacks_transcript:
        return scope.report_missing_transcript()
    return None


def _decide_by_votes(scope: CheckScope, claim: Claim, assertion: AssertionResult) -> CheckResult:
    yes_votes, no_votes = (
        [vote for vote in assertion.votes if vote.answer == answer] for answer in ("yes", "no")
    )
    margin, unreadable_count = (
        abs(len(yes_votes) - len(no_votes)),
        len(assertion.votes) - len(yes_votes) - len(no_votes),
    )
    if assertion.failure or (unreadable_count and margin <= unreadable_count):
        error_message = assertion.failure or "gave no readable answer, though it was asked twice"
        return CheckResult("not_checked", f"the judge {error_message}. {REJUDGE_HINT}", error="judge_error")
    if not margin:
        return _build_result(scope, "not_checked", "the judge's repeats split evenly. Make `repeats` odd")
    is_true = len(yes_votes) > len(no_votes)
    vote = max(yes_votes if is_true else no_votes, key=lambda vote: bool(vote.evidence_found))
    reason = claim.describe_outcome(is_true) + (
        f" ({max(len(yes_votes), len(no_votes))} of {len(assertion.votes)})" * bool(yes_votes and no_votes)
    )
    reason += f": {vote.reason}" if vote.reason else ""
    reason += " (what it quotes is not in the call)" if vote.evidence_found is False else ""
    quote = vote.evidence if vote.evidence_found else None
    return _build_result(scope, "pass" if is_true == claim.expected_truth else "fail", reason, quote)


def _build_result(
    scope: CheckScope, outcome: ExpectationOutcome, reason: str, quote: str | None = None
) -> CheckResult:
    if scope.step is None or not scope.replies:
        return CheckResult(outcome, reason, heard=quote)
    return CheckResult(outcome, reason, *scope.replies[0])


_CRITERIA: dict[str, Criterion] = {
    "answer": "goal",
    "never_repeat": "facts",
    "behaviour": "instructions",
    "judge": "goal",
    "judge_not": "instructions",
}
CHECKS = {
    kind: Check(
        criterion, partial(_check_claim, kind), requires_action=kind in ("answer", "behaviour", "judge")
    )
    for kind, criterion in _CRITERIA.items()
}
