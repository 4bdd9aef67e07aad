"""A scenario's state after its result history, and the changes that a run makes to that state."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rig.errors import RigError
from rig.judge.scoring import compute_scenario_verdict, count_required_passes
from rig.record import Run
from rig.record.call import NEEDS_REVIEW
from rig.record.judgement import Verdict
from rig.record.run import (
    RUBRIC_EVIDENCE,
    TRANSCRIPT_EVIDENCE,
    Changes,
    OutcomeCounts,
    get_failed_checks,
    get_unreviewed_checks,
)
from rig.store.results import HistoryKey, StoredResult, get_latest_hashes, load_histories, load_run_results
from rig.store.store import Store
from rig.suite.scenario import Scenario

_RIG_ERRORS = {
    "rig_error",
    "rig_slipped",
    "judge_error",
    "caller_error",
    "stub_error",
    "stub_crashed",
    NEEDS_REVIEW,
}
"""Every other error kind is a set-up error, so that a new kind never opens the gate by default."""


@dataclass
class ScenarioState:
    failures: dict[str, StoredResult] = field(default_factory=dict)
    """Each check that failed and has not passed since, with the result of its last failure."""
    passed: StoredResult | None = None
    """The newest conclusive pass."""
    newest: StoredResult | None = None
    inconclusive_reason: str | None = None
    """The reason that the newest result is inconclusive, if it is."""
    has_error: bool = False
    """Whether the scenario has the verdict `error` in a finished run."""
    unreviewed: dict[str, StoredResult] = field(default_factory=dict)
    """Each inconclusive forbidden phrase that neither a reviewer nor a later run has decided."""
    untested: tuple[StoredResult, str] | None = None
    """The newest result that did not test the agent for a reason other than the rig's own error, and why."""
    tested: StoredResult | None = None
    """The newest result, of any verdict, that skipped no check."""
    has_finding: bool = False
    """Whether this history itself, excluding `overall_state`, has a failure or an unreviewed phrase."""

    @property
    def failure(self) -> StoredResult | None:
        return max(self.failures.values(), key=lambda result: result.at, default=None)


def compute_state(
    history: Sequence[StoredResult],
    scenario: Scenario | None,
    *,
    by_model: bool = True,
    overall_state: ScenarioState | None = None,
) -> ScenarioState:
    """Fold `history` into a state. If `by_model` is false, a pass does not require an LLM rubric score.

    `overall_state` covers all versions of the agent. `history` must also clear its open failures.
    """
    state, waived = ScenarioState(), frozenset([] if by_model else [RUBRIC_EVIDENCE])
    if overall_state:
        state.failures, state.unreviewed = dict(overall_state.failures), dict(overall_state.unreviewed)
    for result in history:
        verdict, _ = compute_scenario_verdict(result.outcome_counts, scenario, is_finished=result.is_finished)
        inconclusive_reason = _get_inconclusive_reason(result, verdict, scenario)
        blockers = {
            check: inconclusive_reason
            or _get_resume_blocker(result, failure)
            or _get_check_blocker(result.outcome_counts, check, failure, scenario, waived)
            for check, failure in state.failures.items()
        }
        state.failures = {check: failure for check, failure in state.failures.items() if blockers[check]}
        state.unreviewed = {
            check: origin
            for check, origin in state.unreviewed.items()
            if inconclusive_reason
            or _get_resume_blocker(result, origin)
            or _get_check_blocker(result.outcome_counts, check, origin, scenario, waived)
        } | dict.fromkeys(sorted(get_unreviewed_checks(result.outcome_counts)), result)
        state.newest, state.inconclusive_reason = (
            result,
            inconclusive_reason or next(filter(None, blockers.values()), None),
        )
        state.has_error |= result.is_finished and verdict == "error"
        state.has_finding |= verdict == "fail" or bool(get_unreviewed_checks(result.outcome_counts))
        if untested_reason := _get_untested_reason(result.outcome_counts, verdict, by_model=by_model):
            state.untested = result, untested_reason
        elif result.is_finished and verdict != "error":
            state.tested = result
        if verdict == "fail":
            state.failures |= dict.fromkeys(
                sorted(get_failed_checks(result.outcome_counts)) or ["a check"], result
            )
            state.inconclusive_reason = None
        elif not (state.inconclusive_reason or untested_reason):
            state.passed = result
    return state


def _get_untested_reason(outcome_counts: OutcomeCounts, verdict: Verdict, *, by_model: bool) -> str | None:
    for cell in outcome_counts:
        setup_errors = {kind for outcome in cell for kind in outcome.errors - _RIG_ERRORS}
        # A recognizer that crashed also leaves no transcript, but that is the rig's own error.
        if any(
            TRANSCRIPT_EVIDENCE in outcome.missing_evidence
            and (outcome.unchecked or by_model)
            and "rig_error" not in outcome.errors
            for outcome in cell
        ):
            return "has no transcript (--no-transcribe), so its checks were skipped"
        if setup_errors and all(outcome.verdict == "error" for outcome in cell):
            return f"did not test the agent ({', '.join(sorted(setup_errors))}). `rig show` has the cause"
    if verdict == "error" and get_failed_checks(outcome_counts):
        return "has failed calls, and too few passes for min_pass"
    return None


def _get_inconclusive_reason(result: StoredResult, verdict: Verdict, scenario: Scenario | None) -> str | None:
    """Return the reason that `result` can clear no failure, or None."""
    if not result.is_finished:
        return "has not finished"
    if verdict == "error":
        errors = {kind for cell in result.outcome_counts for outcome in cell for kind in outcome.errors}
        if NEEDS_REVIEW in errors:
            return "has a phrase that needs a review"
        return "ended in a set-up error" if errors - _RIG_ERRORS else "ended in the rig's own error"
    if (
        scenario
        and scenario.min_pass
        and (call_count := _count_repeats(result.outcome_counts)) < scenario.min_pass
    ):
        return f"made too few calls ({call_count}) for min_pass: {scenario.min_pass}"
    return None


def _get_resume_blocker(result: StoredResult, failure: StoredResult) -> str | None:
    """A resumed run's last call may be newer than a failure, while the rest are older."""
    is_between = (
        result.started_at and result.started_at < failure.at <= result.at and failure.run_id != result.run_id
    )
    return "began before that failure, and was resumed" if is_between else None


def _get_check_blocker(
    outcome_counts: OutcomeCounts,
    check: str,
    failure: StoredResult,
    scenario: Scenario | None,
    waived: frozenset[str],
) -> str | None:
    """Return the reason that `outcome_counts` does not clear the failure of `check`, or None."""
    repeat, min_pass = (scenario.repeat, scenario.min_pass) if scenario else (1, None)
    if not min_pass and (call_count := _count_repeats(outcome_counts)) < min(
        repeat, _count_repeats(failure.outcome_counts)
    ):
        return f"made only {call_count} of the {repeat} repeats"
    for cell in outcome_counts:
        call_count = sum(cell.values())
        pass_count = sum(count for outcome, count in cell.items() if outcome.has_passed_check(check, waived))
        if pass_count < (count_required_passes(min_pass, repeat, call_count) if min_pass else call_count):
            return f"left `{check}` unchecked"
    return None


def _count_repeats(outcome_counts: OutcomeCounts) -> int:
    return min(sum(cell.values()) for cell in outcome_counts)


def compute_changes(
    store: Store, run: Run, scenarios: Mapping[str, Scenario], *, by_model: bool = False
) -> Changes:
    """Compare each scenario with its own history, since the previous run may have skipped it."""
    history_key = HistoryKey(
        run.agent, run.transport, run.profile.name if run.profile else None, before=run.started_at
    )
    run_results, order = load_run_results(store, run), {name: index for index, name in enumerate(run.planned)}
    earlier = load_histories(store, history_key, [scenario_hash for _, scenario_hash in run_results])
    latest_hashes = {} if all(earlier.values()) else get_latest_hashes(store, history_key)
    changes = Changes()
    for name, scenario_hash in sorted(run_results, key=lambda key: (order.get(key[0], 0), key)):
        history = earlier[scenario_hash]
        before, after = (
            compute_state(results, scenarios.get(name), by_model=by_model)
            for results in (history, [*history, run_results[name, scenario_hash]])
        )
        if not history:
            (changes.edited if name in latest_hashes else changes.new).append(name)
        elif after.failures and not before.failures:
            changes.began_to_fail.append(name)
        elif before.failures and not after.failures:
            changes.recovered.append(name)
    return changes


def backfill_changes(store: Store, run: Run) -> None:
    """Compute and store `run.changes` for a run from a release that did not record them."""
    if run.changes is None and run.is_gated and run.ended_at and not run.planned:
        run.changes = compute_changes(store, run, {})
        with suppress(RigError):
            store.update_run(run)
