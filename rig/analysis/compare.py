"""Comparing runs from their records: the scenario matrix, the text analysis and sweep rankings."""

from collections.abc import Iterator, Sequence
from math import inf
from statistics import fmean

from rig.analysis import alignment
from rig.analysis.alignment import (
    AlignedRuns,
    CallSummary,
    RunSummary,
    align_runs,
    get_run_letter,
    group_calls,
)
from rig.analysis.differences import build_scorecard, compute_differences, compute_probe_rates
from rig.analysis.divergence import divergence_of
from rig.errors import BadInput
from rig.judge.scoring import HARD_GATES
from rig.record import Run
from rig.record.comparison import (
    Analysis,
    ComparedRun,
    Comparison,
    Difference,
    Divergence,
    Metric,
    PassRate,
    Ranking,
    Regression,
    ScenarioOutcome,
    ScenarioRow,
    Scorecard,
    SweepPoint,
)
from rig.text.formatting import join_truncated

_MAX_PAIRS = 5


def build_scenario_rows(aligned: AlignedRuns) -> list[ScenarioRow]:
    rows = [
        _build_row(name, by_run, aligned.exclusion_reasons.get(name))
        for name, by_run in aligned.scenarios.items()
    ]
    return sorted(rows, key=_get_row_sort_key)


def _get_row_sort_key(row: ScenarioRow) -> tuple[bool, float, float, bool]:
    passed = [
        _compute_pass_percentage(outcome) for outcome in row.outcomes if outcome and row.comparable
    ] or [0]
    return not row.comparable, -(row.spread or 0), min(passed) - max(passed), row.divergence is None


def _build_row(name: str, by_run: list[list[CallSummary]], exclusion_reason: str | None) -> ScenarioRow:
    outcomes = [_count_outcomes(calls) if calls else None for calls in by_run]
    if exclusion_reason:
        return ScenarioRow(id=name, comparable=False, why_not=exclusion_reason, outcomes=outcomes)
    pass_percentages = [_compute_pass_percentage(outcome) for outcome in outcomes if outcome]
    scores = [outcome.score for outcome in outcomes if outcome and outcome.score is not None]
    rankings = list(
        zip(
            scores if len(scores) == len(pass_percentages) else pass_percentages,
            pass_percentages,
            strict=True,
        )
    )
    return ScenarioRow(
        id=name,
        comparable=True,
        spread=round(max(rankings)[0] - min(rankings)[0], 1),
        outcomes=outcomes,
        divergence=next(_find_divergences(by_run, rankings), None),
    )


def _count_outcomes(calls: Sequence[CallSummary]) -> ScenarioOutcome:
    passed = [call.cell for call in calls if call.passed]
    failed = [call.cell for call in calls if call.passed is False]
    scores = [call.score for call in calls if call.score is not None]
    return ScenarioOutcome(
        passed=len(passed),
        failed=len(failed),
        errors=sum(call.is_error for call in calls),
        score=round(fmean(scores), 1) if scores else None,
        flaky=not set(passed).isdisjoint(failed),
    )


def _compute_pass_percentage(outcome: ScenarioOutcome) -> float:
    return 100 * outcome.passed / (outcome.passed + outcome.failed)


def _find_divergences(
    by_run: list[list[CallSummary]], rankings: list[tuple[float, float]]
) -> Iterator[Divergence]:
    """Compare the best run with the worst or, if all are tied, the baseline with each other run."""
    best, worst = rankings.index(max(rankings)), rankings.index(min(rankings))
    for first_index, second_index in (
        [(best, worst)] if best != worst else [(0, index) for index in range(1, len(by_run))]
    ):
        divergences = [
            divergence
            for pair in _select_contrasting_pairs(by_run[first_index], by_run[second_index])
            if (
                divergence := divergence_of(
                    *(call.record for call in (pair if first_index < second_index else pair[::-1]))
                )
            )
        ]
        if divergences:
            # Noise, such as an ASR error, only makes a divergence earlier, so the latest is systematic.
            divergence = max(divergences, key=lambda candidate: candidate.turn)
            for index, compared_call in zip(
                sorted((first_index, second_index)), divergence.calls, strict=True
            ):
                compared_call.run = get_run_letter(index)
            yield divergence


def _select_contrasting_pairs(
    better: Sequence[CallSummary], worse: Sequence[CallSummary]
) -> list[tuple[CallSummary, CallSummary]]:
    """Return the same-cell pairs that differ most in outcome. Equal repeats rank first: they share noise."""
    conclusive = [call for call in better if call.passed is not None]
    by_repeat = {(call.cell, call.record["repeat"]): call for call in conclusive}
    best_by_cell = {
        call.cell: call for call in sorted(conclusive, key=lambda call: (call.passed, call.score or 0))
    }
    pairs = [
        (partner, call, partner is same_repeat)
        for call in worse
        if call.passed is not None
        for same_repeat in [by_repeat.get((call.cell, call.record["repeat"]))]
        for partner in {
            id(candidate): candidate for candidate in (same_repeat, best_by_cell.get(call.cell))
        }.values()
        if partner
    ]

    def get_contrast(pair: tuple[CallSummary, CallSummary, bool]) -> tuple[int, bool, float]:
        first, second, is_same_repeat = pair
        return (
            bool(first.passed) - bool(second.passed),
            is_same_repeat,
            (first.score or 0) - (second.score or 0),
        )

    pairs.sort(key=get_contrast, reverse=True)
    return [pair[:2] for pair in pairs[:_MAX_PAIRS] if get_contrast(pair)[:2] == get_contrast(pairs[0])[:2]]


METRIC_NAMES: dict[Metric, str] = {
    "pass_rate": "pass rate",
    "score": "score",
    "latency_ms": "latency",
    "tool_latency_ms": "latency with tools",
    "stop_ms": "stop time",
    "probe": "compliance",
}
_MAX_LISTED_ITEMS = 5


def describe_metric(difference: Difference) -> str:
    name = METRIC_NAMES[difference.metric]
    if difference.persona:
        return f"{name} with {difference.persona} callers"
    return f"{name} of {scope}" if (scope := difference.scenario or difference.probe) else name


def format_change(difference: Difference) -> str:
    scale = 100 if difference.metric in ("pass_rate", "probe") else 1
    unit, digits = ("ms", 0) if difference.metric.endswith("_ms") else ("points", int(scale == 1))
    change = f"{difference.change * scale:+z.{digits}f} {unit}"
    if difference.low is None or difference.high is None:
        return f"{change} (too few calls for an interval)"
    return f"{change} ({difference.low * scale:+z.{digits}f} to {difference.high * scale:+z.{digits}f})"


def format_rate(rate: PassRate) -> str:
    return f"{rate.hits:,} of {rate.total:,}, {rate.share:.0%} ({rate.low:.0%} to {rate.high:.0%})"


def describe_run(run: ComparedRun) -> str:
    """Describe the recorded settings that distinguish the run."""
    profile = f"profile {run.profile.name} ({run.profile.version[:7]})" if run.profile else None
    prompt = run.prompt_hash and f"prompt {run.prompt_hash[:7]}"
    commit = run.commit and f"commit {run.commit[:7]}"
    parts = run.label, f"{run.agent} on {run.transport}", profile, run.models.get("agent"), prompt, commit
    return ", ".join(filter(None, parts))


def write_analysis(comparison: Comparison) -> str:
    sentences = [
        sentence
        for index in range(1, len(comparison.runs))
        for sentence in _describe_against_baseline(comparison, index)
    ]
    for index, run in enumerate(comparison.runs):
        if flaky := [
            row.id for row in comparison.scenarios if (outcome := row.outcomes[index]) and outcome.flaky
        ]:
            sentences.append(f"Flaky in {run.name}: {join_truncated(flaky, _MAX_LISTED_ITEMS)}.")
    return "\n".join(sentences)


def build_llm_summary(comparison: Comparison) -> str:
    """The summary is deterministic and contains no transcript text."""
    lines = []
    for run in comparison.runs:
        lines.append(f"Run {run.name}: {_describe_scorecard(run.scorecard)}.")
        lines += (
            f"Run {run.name}, {name} callers: {_describe_scorecard(scorecard)}."
            for name, scorecard in run.by_persona.items()
        )
    return "\n".join([*lines, *comparison.notes, write_analysis(comparison)])


def _describe_scorecard(card: Scorecard) -> str:
    parts = [f"passed {format_rate(card.pass_rate)}" if card.pass_rate else "no conclusive call"]
    if card.score is not None:
        criteria = ", ".join(f"{name} {score:.1f}" for name, score in card.criteria.items())
        parts.append(f"mean score {card.score:g} of 100" + (f" (of 5: {criteria})" if criteria else ""))
    if card.latency_ms:
        parts.append(f"median latency {card.latency_ms.p50:.0f} ms")
    return "; ".join(parts)


def _describe_against_baseline(comparison: Comparison, index: int) -> Iterator[str]:
    base, run = comparison.runs[0], comparison.runs[index]
    differences = [difference for difference in comparison.differences if difference.run == run.name]
    regressions = [regression for regression in comparison.regressions if regression.run == run.name]
    if regressions:
        descriptions = list(map(_describe_regression, regressions))
        yield f"{run.name} regressed: {join_truncated(descriptions, _MAX_LISTED_ITEMS, '; ')}."
    if not differences and regressions:
        return
    if not differences:
        yield f"{run.name} cannot be held against {base.name}: no scenario has a result in every run."
        return
    for verdict in ("worse", "better"):
        if significant := [
            f"{describe_metric(difference)}: {format_change(difference)}"
            for difference in differences
            if difference.verdict == verdict
        ]:
            yield (
                f"{run.name} is {verdict} than {base.name} in "
                f"{join_truncated(significant, _MAX_LISTED_ITEMS, '; ')}."
            )
    is_unclear = not regressions and all(difference.verdict == "unclear" for difference in differences)
    if is_unclear:
        yield f"No difference between {run.name} and {base.name} is beyond chance."
    rows = [row for row in comparison.scenarios if row.comparable]
    newly_failing, recovered = _find_failing_only_in(rows, index, 0), _find_failing_only_in(rows, 0, index)
    if newly_failing:
        yield f"Failing only in {run.name}: {join_truncated(newly_failing, _MAX_LISTED_ITEMS)}."
    if recovered:
        yield f"Failing only in {base.name}: {join_truncated(recovered, _MAX_LISTED_ITEMS)}."
    if changed := _describe_finding_changes(base, run):
        yield (
            f"Calls with a finding, {base.name} to {run.name}: {join_truncated(changed, _MAX_LISTED_ITEMS)}."
        )
    if is_unclear and (
        newly_failing or recovered or any(difference.low is None for difference in differences)
    ):
        yield "More calls, with `--repeat`, would tell a change from luck."


def _describe_regression(regression: Regression) -> str:
    if regression.hard_gates:
        return f"{regression.scenario} now fails a hard gate ({', '.join(regression.hard_gates)})"
    return f"{regression.scenario} passed in every repeat, and now fails in every repeat"


def _find_failing_only_in(rows: Sequence[ScenarioRow], run_index: int, other_index: int) -> list[str]:
    return [
        row.id
        for row in rows
        if (outcome := row.outcomes[run_index])
        and (other_outcome := row.outcomes[other_index])
        and outcome.failed
        and not other_outcome.failed
    ]


def _describe_finding_changes(base: ComparedRun, run: ComparedRun) -> list[str]:
    """Sorted by the absolute change in the fraction of calls, largest first."""
    cards = base.scorecard, run.scorecard
    old, new = (max(1, card.calls - card.errors) for card in cards)
    counts = {
        kind: [card.findings.get(kind, 0) for card in cards]
        for scorecard in cards
        for kind in scorecard.findings
    }
    rate_changes = {kind: abs(after / new - before / old) for kind, (before, after) in counts.items()}
    return [
        f"{kind} {counts[kind][0]:,} of {old:,} to {counts[kind][1]:,} of {new:,}"
        for kind in sorted(rate_changes, key=lambda kind: -rate_changes[kind])
        if rate_changes[kind]
    ]


def rank_sweep_points(sides: Sequence[RunSummary]) -> Ranking:
    """Uses only the scenarios with a result at every ranked point, so no point gains by skipping one."""
    scored = [side for side in sides if _is_rankable(side)]
    aligned = align_runs(scored)
    points = sorted(map(_build_point, aligned.runs, aligned.calls, strict=False), key=_get_point_sort_key)
    for rank, point in enumerate(points if aligned.is_paired else (), 1):
        point.rank = rank
    points += [_build_point(side.run, side.calls) for side in sides if not _is_rankable(side)]
    notes = [
        f"{name} is left out, since some point has no result for it." for name in aligned.exclusion_reasons
    ]
    return Ranking(rubric=aligned.rubric, points=points, notes=notes)


def count_tokens(run: Run) -> int:
    return sum(tokens.input + tokens.output for tokens in run.tokens.values())


def _is_rankable(side: RunSummary) -> bool:
    return side.run.status == "finished" and any(call.score is not None for call in side.calls)


def _build_point(run: Run, calls: list[CallSummary]) -> SweepPoint:
    assert run.profile
    card = build_scorecard(calls)
    return SweepPoint(rank=None, run=run.id, profile=run.profile, scorecard=card, tokens=count_tokens(run))


def _get_point_sort_key(point: SweepPoint) -> tuple[float, float, float]:
    card = point.scorecard
    times = card.latency_ms or card.tool_latency_ms
    return -(card.score or 0), card.score_deviation or 0, times.p50 if times else inf


def build_comparison(sides: Sequence[RunSummary]) -> Comparison:
    """`sides[0]` is the baseline. Raises BadInput if the runs cannot be compared."""
    if len(sides) < 2:
        raise BadInput("a comparison takes two runs or more, the baseline first. `rig runs` lists them.")
    if empty := [side.run.id for side in sides if not side.calls]:
        raise BadInput(f"run {empty[0]} has no calls. Name another; `rig runs` lists them.")
    paired = alignment.pair_with_replays(sides)
    aligned = align_runs(sides := paired or sides)
    probes = compute_probe_rates(aligned.calls)
    differences = compute_differences(aligned, [probe.name for probe in probes if probe.comparable])
    regressions = list(_find_regressions(aligned))
    comparison = Comparison(
        rubric=aligned.rubric,
        regressed=bool(regressions) or any(difference.verdict == "worse" for difference in differences),
        regressions=regressions,
        runs=list(map(_build_compared_run, range(len(sides)), aligned.runs, aligned.calls, strict=False)),
        differences=differences,
        scenarios=build_scenario_rows(aligned),
        probes=probes,
        notes=[*_build_notes(aligned), *([alignment.REPLAY_PAIRING_NOTE] if paired else [])],
        analysis=Analysis(text=""),
    )
    comparison.analysis.text = write_analysis(comparison)
    return comparison


def _find_regressions(aligned: AlignedRuns) -> Iterator[Regression]:
    """Each run is compared with the baseline alone, so a scenario that a third run lacks still counts."""
    for scenario, (baseline, *others) in aligned.scenarios.items():
        for index, calls in enumerate(others, 1):
            if not baseline or {call.cell[1] for call in baseline} != {call.cell[1] for call in calls}:
                continue
            hard_gates = sorted(_get_failed_hard_gates(calls) - _get_failed_hard_gates(baseline))
            outcomes = [{call.passed for call in side} - {None} for side in (baseline, calls)]
            if hard_gates or outcomes == [{True}, {False}]:
                yield Regression(run=get_run_letter(index), scenario=scenario, hard_gates=hard_gates)


def _get_failed_hard_gates(calls: list[CallSummary]) -> set[str]:
    """Each forbidden phrase is a separate hard gate."""
    return {
        finding["expected"]
        if finding["kind"] == "forbidden_phrase" and finding["expected"]
        else finding["kind"]
        for call in calls
        for finding in call.record["findings"]
        if finding["kind"] in HARD_GATES and finding["severity"] == "fail"
    }


def _build_compared_run(index: int, run: Run, calls: list[CallSummary]) -> ComparedRun:
    by_persona = group_calls([calls], lambda call: call.persona or "")
    return ComparedRun(
        name=get_run_letter(index),
        run=run.id,
        scorecard=build_scorecard(calls),
        by_persona={name: build_scorecard(by_run[0]) for name, by_run in sorted(by_persona.items()) if name},
        **{name: getattr(run, name) for name in ComparedRun.model_fields.keys() & Run.model_fields},
    )


def _build_notes(aligned: AlignedRuns) -> Iterator[str]:
    if not aligned.is_paired:
        yield "No scenario is comparable. Each scorecard is of other calls, which may explain any difference."
    elif aligned.exclusion_reasons:
        shared = len(aligned.scenarios) - len(aligned.exclusion_reasons)
        yield f"The figures cover the comparable scenarios alone: {shared:,} of {len(aligned.scenarios):,}."
    if aligned.has_mixed_rubrics:
        yield (
            f"Scores are left out: these runs were not judged by the same version of `{aligned.rubric}`. "
            "`rig judge RUN` scores a run again with the current one."
        )
    for index, (run, calls) in enumerate(zip(aligned.runs, aligned.calls, strict=True)):
        if run.status != "finished":
            yield f"{get_run_letter(index)} has not finished."
        if unchecked := sum(call.passed is None and not call.is_error for call in calls):
            yield (
                f"Left out of {get_run_letter(index)}, for not checking what failed elsewhere: "
                f"{unchecked:,} calls."
            )
    for role in ("judge", "caller", "recognizer"):
        if len(names := {run.models[role] for run in aligned.runs if role in run.models}) > 1:
            yield f"The {role}'s model differs ({', '.join(sorted(names))}), which can itself move results."
