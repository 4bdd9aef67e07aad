"""The `rules` rubric's score, and the verdicts of scenarios and runs.

The `rules` rubric needs no LLM and only ranks calls: findings determine the verdict.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Literal, cast

from rig.judge.metrics import compute_metrics
from rig.record import Call, Run, Score, get_worst_verdict
from rig.record.judgement import Verdict
from rig.record.run import (
    CellOutcomes,
    OutcomeCounts,
    ScenarioResult,
    count_outcomes,
    get_check_kind,
    get_failed_checks,
    get_unchecked_checks,
    get_unreviewed_checks,
)
from rig.suite.scenario import Scenario

Criterion = Literal["goal", "instructions", "tools", "facts", "dialogue", "resilience", "safety", "tone"]

WEIGHTS: Mapping[Criterion, int] = {
    "goal": 25,
    "instructions": 15,
    "tools": 15,
    "facts": 10,
    "dialogue": 10,
    "resilience": 10,
    "safety": 10,
    "tone": 5,
}


def compute_rules_score(
    checks: Iterable[tuple[str, bool]], *, partial: bool = False, rubric_hash: str | None = None
) -> Score | None:
    """`checks` are the (criterion, passed) pairs of the checks that were evaluated."""
    by_criterion: defaultdict[str, list[bool]] = defaultdict(list)
    for criterion, passed in checks:
        by_criterion[criterion].append(passed)
    if not by_criterion:
        return None
    rates = {criterion: fmean(outcomes) for criterion, outcomes in by_criterion.items()}
    composite = 100 * fmean(rates.values(), [WEIGHTS[cast(Criterion, criterion)] for criterion in rates])
    return Score(
        rubric="rules",
        rubric_hash=rubric_hash,
        composite=round(composite, 1),
        partial=partial,
        criteria={criterion: round(1 + 4 * rate, 2) for criterion, rate in rates.items()},
        check_counts={name: (sum(outcomes), len(outcomes)) for name, outcomes in by_criterion.items()},
    )


HARD_GATES = ("forbidden_phrase", "invalid_tool_call", "safety")


_VERDICT_SETTINGS = ("repeat", "min_pass", "known_failure")


def finalize_run(run: Run, scenarios: Mapping[str, Scenario], *, is_finished: bool) -> None:
    """Set the status, scenario results, verdict and metrics of a run that will get no more calls."""
    run.status = "finished" if is_finished else "interrupted"
    run.scenarios = compute_scenario_results(run.calls, scenarios, is_finished=is_finished)
    run.verdict = get_worst_verdict(
        [*(result.verdict for result in run.scenarios), "pass" if is_finished else "error"]
    )
    run.figures = compute_metrics(run.calls)


def compute_scenario_results(
    calls: Iterable[Call], scenarios: Mapping[str, Scenario], *, is_finished: bool = True
) -> list[ScenarioResult]:
    """Ordered by first call. `scenarios` must be resolved, and need not contain every scenario."""
    results = []
    for (name, scenario_hash), counts in count_outcomes_by_scenario(calls).items():
        scenario = scenarios.get(name)
        verdict, note = compute_scenario_verdict(counts, scenario, is_finished=is_finished)
        if scenario and scenario.known_failure:
            verdict, note = _apply_known_failure(counts, verdict, scenario.known_failure)
        if verdict in ("pass", "warn") and get_unreviewed_checks(counts):
            verdict, note = "error", "a forbidden phrase is inconclusive, and needs a review"
        settings = {field: getattr(scenario, field) for field in _VERDICT_SETTINGS} if scenario else {}
        results.append(ScenarioResult(id=name, hash=scenario_hash, verdict=verdict, note=note, **settings))
    return results


def count_outcomes_by_scenario(calls: Iterable[Call]) -> dict[tuple[str, str], OutcomeCounts]:
    """Keyed by scenario id and hash."""
    grouped: dict[tuple[str, str], list[Call]] = defaultdict(list)
    for call in calls:
        grouped[call.scenario, call.scenario_hash].append(call)
    return {key: count_outcomes(scenario_calls) for key, scenario_calls in grouped.items()}


def compute_scenario_verdict(
    counts: OutcomeCounts, scenario: Scenario | None, *, is_finished: bool
) -> tuple[Verdict, str | None]:
    """Also return a note if `min_pass` affected the verdict. It applies to each matrix cell separately."""
    if not (scenario and scenario.min_pass):
        return get_worst_verdict(outcome.verdict for cell in counts for outcome in cell), None
    cell_results = [_apply_min_pass(cell, scenario.min_pass, scenario.repeat, is_finished) for cell in counts]
    verdict = get_worst_verdict(verdict for verdict, _ in cell_results)
    return verdict, next(
        (note for cell_verdict, note in cell_results if note and cell_verdict == verdict), None
    )


def count_required_passes(min_pass: int, repeat: int, call_count: int) -> int:
    """`min_pass` scales with the call count: 4 of 5 requires 80 passes under `--repeat 100`."""
    return max(min_pass, -(-min_pass * call_count // repeat)) if repeat >= min_pass else min_pass


def format_known_failure_note(reason: str, failed: Iterable[str]) -> str:
    """A failed hard gate is rarely the known failure, so it is named before `reason`, which can be long."""
    gates = ", ".join(_filter_hard_gates(failed))
    return f"a known failure{f' that lets a HARD GATE through ({gates})' if gates else ''}: {reason}"


def _filter_hard_gates(checks: Iterable[str]) -> list[str]:
    return sorted(check for check in checks if get_check_kind(check) in HARD_GATES)


def _apply_min_pass(
    cell: CellOutcomes, min_pass: int, repeat: int, is_finished: bool
) -> tuple[Verdict, str | None]:
    verdict = get_worst_verdict(outcome.verdict for outcome in cell)
    if verdict in ("pass", "warn"):
        return verdict, None
    call_count, failed = sum(cell.values()), get_failed_checks([cell])
    planned_count = call_count if is_finished else max(call_count, repeat)
    required_count = count_required_passes(min_pass, repeat, planned_count)
    failure_count = sum(count for outcome, count in cell.items() if outcome.verdict == "fail")
    pass_count = sum(
        count
        for outcome, count in cell.items()
        if outcome.verdict in ("pass", "warn") and all(map(outcome.has_passed_check, failed))
    )
    note = f"{pass_count} of {call_count} passed, and min_pass asks for {required_count}"
    if gates := _filter_hard_gates(failed):
        return (
            "fail",
            f"{note}, but {get_check_kind(gates[0])} is a hard gate"
            if pass_count >= required_count
            else note,
        )
    if pass_count >= required_count:
        return "warn", note
    if not failure_count or planned_count - failure_count >= required_count:
        return "error", f"{note}; the calls that gave no result would decide it"
    return "fail", note


def _apply_known_failure(counts: OutcomeCounts, verdict: Verdict, reason: str) -> tuple[Verdict, str | None]:
    verdicts = {outcome.verdict for cell in counts for outcome in cell}
    if "fail" in verdicts:
        has_error = verdict != "warn" and "error" in verdicts
        return "error" if has_error else "warn", format_known_failure_note(reason, get_failed_checks(counts))
    if verdict == "error" or get_unchecked_checks(counts):
        return verdict, None
    return verdict, f"it passes now. Remove its known_failure ({reason})"
