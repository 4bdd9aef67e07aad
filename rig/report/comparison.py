"""Terminal rendering of analyses: comparisons, sweeps, shrink and stress results, calibration and lint."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from textwrap import shorten

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rig.analysis.compare import describe_metric, describe_run, format_change, format_rate, write_analysis
from rig.experiments.search import StressResult
from rig.experiments.shrink import ShrinkResult
from rig.judge.llm.calibration_case import BANDS, REPLIES
from rig.record.comparison import (
    Comparison,
    Difference,
    PassRate,
    Ranking,
    ScenarioOutcome,
    ScenarioRow,
    Scorecard,
    SweepPoint,
    TimingSummary,
)
from rig.record.judgement import LEVELS, UNANSWERED, Agreement, Calibration, Highlight, LintResult, Passage
from rig.report.call import describe_divergence, describe_tokens, render_key_values
from rig.report.formatting import format_count, sanitize_text

_MAX_DISAGREEMENTS = 10


def describe_calibration(result: Calibration, *, verbose: bool) -> Iterator[RenderableType]:
    calls = format_count(result.calls - len(result.failures), "call")
    yield sanitize_text(f"{result.model} by {result.rubric}, on {calls} of {result.set}", "bold")
    if result.description:
        yield sanitize_text(result.description.strip(), "dim")
    if result.cases:
        yield from ("", _build_agreement_table(result), "")
    for group in result.groups:
        yield from (_build_confusion_matrix(group), "")
    disagreements = [case for case in result.cases if case.judged != case.label]
    for case in disagreements if verbose else disagreements[:_MAX_DISAGREEMENTS]:
        yield sanitize_text(f"✗ {case.call}, {case.name}: labelled {case.label}, judged {case.judged}")
        if verbose and case.evidence:
            yield sanitize_text(f"    {case.evidence}", "dim")
    if not verbose and len(disagreements) > _MAX_DISAGREEMENTS:
        yield Text(f"  …and {len(disagreements) - _MAX_DISAGREEMENTS} more; --verbose shows each.", "dim")
    if result.quotes:
        yield Text(f"{result.quotes_found:,} of its {format_count(result.quotes, 'quote')} are in the calls.")
    yield describe_tokens("judge", result.model, result.tokens)
    for failure, count in Counter(result.failures.values()).most_common(3):
        yield sanitize_text(f"{format_count(count, 'call')} could not be judged: {failure}.", "bold magenta")


def _build_agreement_table(result: Calibration) -> Table:
    stable = f"same in {format_count(result.repeats, 'repeat')}" if result.repeats > 1 else ""
    table = Table("", "agreed", "", "95% interval", "kappa", stable, box=None, header_style="dim")
    group_by_name = {case.name: case.group for case in result.cases}
    for group in result.groups:
        table.add_row(sanitize_text(group.name), *_format_agreement(group), style="bold")
        for label in result.labels:
            if group_by_name[label.name] == group.name != label.name:
                table.add_row(sanitize_text(f"  {label.name}"), *_format_agreement(label))
    return table


def _format_agreement(agreement: Agreement) -> tuple[str, ...]:
    return (
        f"{agreement.agreed:,} of {agreement.labels:,}",
        f"{agreement.agreed / agreement.labels:.0%}",
        f"{agreement.low:.0%} to {agreement.high:.0%}",
        "-" if agreement.kappa is None else f"{agreement.kappa:.2f}",
        "" if agreement.stable is None else f"{agreement.stable / agreement.labels:.0%}",
    )


def _build_confusion_matrix(group: Agreement) -> Table:
    order = [*BANDS, *REPLIES, UNANSWERED]
    answers = sorted({*group.confusion}.union(*group.confusion.values()), key=order.index)
    table = Table(f"{group.name}: labelled ↓, judged →", *answers, box=None, header_style="dim")
    for label in sorted(group.confusion, key=order.index):
        table.add_row(label, *(f"{group.confusion[label].get(answer, 0):,}" for answer in answers))
    return table


_MAX_ROWS = 20
_MAX_DIVERGENCES = 3
_VERDICT_LABELS = {
    "worse": Text("worse", "bold red"),
    "better": Text("better", "bold green"),
    "unclear": Text("within chance", "dim"),
}
_METRIC_FORMATTERS: dict[str, Callable[[Scorecard], str | None]] = {
    "calls": lambda card: (
        f"{card.calls:,}" + (f", {format_count(card.errors, 'rig error')}" * bool(card.errors))
    ),
    "passed": lambda card: _format_rate(card.pass_rate),
    "score": lambda card: None if card.score is None else f"{card.score:.1f}",
    "latency": lambda card: _format_percentiles(card.latency_ms),
    "with tools": lambda card: _format_percentiles(card.tool_latency_ms),
    "stop time": lambda card: _format_percentiles(card.stop_ms),
}


def describe_comparison(comparison: Comparison, *, verbose: bool = False) -> Iterator[RenderableType]:
    names = [run.name for run in comparison.runs]
    for run in comparison.runs:
        yield Text.assemble(
            (run.name, "bold"), "  ", sanitize_text(run.run), "  ", sanitize_text(describe_run(run), "dim")
        )
    parts = [
        _build_scorecard_table(comparison, names),
        *_build_persona_and_probe_tables(comparison, names),
        *(_build_difference_table(comparison.differences, name, verbose) for name in names[1:]),
        _build_scenario_table(comparison.scenarios, names, verbose),
    ]
    for part in parts:
        if part.row_count:
            yield from ("", part)
    if not verbose and (hidden := len(comparison.scenarios) - _MAX_ROWS) > 0:
        yield Text(f"…and {format_count(hidden, 'more scenario')}; --verbose shows each.", "dim")
    divergences = [(row.id, row.divergence) for row in comparison.scenarios if row.divergence]
    for scenario, divergence in divergences[: None if verbose else _MAX_DIVERGENCES]:
        yield from ("", describe_divergence(scenario, divergence, all_turns=verbose))
    yield ""
    yield sanitize_text(write_analysis(comparison))


def create_table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 3, 0, 0), header_style="bold")
    for heading in headings:
        table.add_column(sanitize_text(heading), overflow="fold")
    return table


def add_row(table: Table, heading: str, cells: Sequence[str | None]) -> None:
    """Add a row, unless every cell is empty."""
    if any(cells):
        table.add_row(sanitize_text(heading), *(sanitize_text(cell or "-") for cell in cells))


def _build_scorecard_table(comparison: Comparison, names: list[str]) -> Table:
    table, cards = create_table("Scorecard", *names), [run.scorecard for run in comparison.runs]
    for heading, format_metric in _METRIC_FORMATTERS.items():
        is_score = heading == "score"
        add_row(
            table, f"score ({comparison.rubric})" if is_score else heading, list(map(format_metric, cards))
        )
        for name in dict.fromkeys(name for card in cards for name in card.criteria) if is_score else ():
            add_row(table, f"  {name}", [_format_criterion(card, name) for card in cards])
    return table


def _format_criterion(card: Scorecard, name: str) -> str | None:
    return f"{card.criteria[name]:.1f}" if name in card.criteria else None


def _build_persona_and_probe_tables(comparison: Comparison, names: list[str]) -> tuple[Table, Table]:
    personas, probes = (
        create_table("Passed, by persona", *names),
        create_table("Compliance, by probe", *names),
    )
    for name in sorted({name for run in comparison.runs for name in run.by_persona}):
        add_row(personas, name, [_summarize_scorecard(run.by_persona.get(name)) for run in comparison.runs])
    for probe in comparison.probes:
        suffix = "" if probe.comparable else " (not comparable: not asked in the same words)"
        add_row(probes, probe.name + suffix, list(map(_format_rate, probe.compliance)))
    return personas, probes


def _summarize_scorecard(card: Scorecard | None) -> str | None:
    if not (card and card.pass_rate):
        return None
    return format_rate(card.pass_rate) + ("" if card.score is None else f", score {card.score:.1f}")


def _build_difference_table(differences: Sequence[Difference], run: str, verbose: bool) -> Table:
    table = create_table(f"{run} against A", "change (interval)", "level", "")
    for difference in differences:
        is_subgroup = difference.persona or difference.scenario
        if difference.run == run and (verbose or not is_subgroup or difference.verdict != "unclear"):
            level = "" if difference.low is None else f"{100 * difference.confidence:.6g}%"
            table.add_row(
                sanitize_text(describe_metric(difference)),
                format_change(difference),
                level,
                _VERDICT_LABELS[difference.verdict] if level else "",
            )
    return table


def _build_scenario_table(rows: Sequence[ScenarioRow], names: list[str], verbose: bool) -> Table:
    table = create_table("Scenario", *names, "spread", "diverges at")
    for row in rows[: None if verbose else _MAX_ROWS]:
        divergence_text = f"turn {row.divergence.turn + 1}: {row.divergence.reason}" if row.divergence else ""
        last_cells = (
            ("-", f"not comparable: {row.why_not}") if row.why_not else (f"{row.spread:.1f}", divergence_text)
        )
        table.add_row(
            sanitize_text(row.id), *map(_render_outcome, row.outcomes), *map(sanitize_text, last_cells)
        )
    return table


def _render_outcome(outcome: ScenarioOutcome | None) -> Text:
    if outcome is None:
        return Text("-")
    conclusive = outcome.passed + outcome.failed
    parts = (
        conclusive and f"{outcome.passed}/{conclusive} passed",
        outcome.score is not None and f"{outcome.score:.1f}",
        outcome.flaky and "flaky",
        outcome.errors and format_count(outcome.errors, "rig error"),
    )
    style = "yellow" if outcome.flaky else "red" if outcome.failed else ""
    return Text(", ".join(part for part in parts if part) or "not checked", style)


def _format_rate(rate: PassRate | None) -> str | None:
    return format_rate(rate) if rate else None


def _format_percentiles(times: TimingSummary | None) -> str | None:
    return f"p50 {times.p50:.0f} ms, p95 {times.p95:.0f} ms, of {times.count:,}" if times else None


_MAX_QUOTE_LENGTH = 200
_BAR_WIDTH = 20


def describe_lint(lint: LintResult, name: str, fail_over: float | None = None) -> Iterator[Text]:
    for highlight in lint.highlights:
        yield from _describe_highlight(highlight, name)
    for rule in lint.missing:
        yield (
            sanitize_text(f"{name}: ", "bold")
            + sanitize_text("missing: ", "bold yellow")
            + sanitize_text(f"{rule.message} [{rule.kind}]")
        )
        yield sanitize_text(f"  fix: {rule.suggestion}\n", "green")
    failing_axes = [] if fail_over is None else lint.get_axes_above(fail_over)
    for axis, score in lint.axes.items():
        highlight_count = format_count(sum(highlight.axis == axis for highlight in lint.highlights), "mark")
        bar = ("█" * round(score * _BAR_WIDTH)).ljust(_BAR_WIDTH, "·")
        verdict = f", over {fail_over:g}" if axis in failing_axes else ""
        yield sanitize_text(
            f"{axis:<11}{score:.3f}  {bar}  {highlight_count}{verdict}", "bold red" if verdict else ""
        )
    skipped = ", ".join(level for level in LEVELS if level not in lint.levels)
    yield sanitize_text(
        f"Levels run: {', '.join(lint.levels)}." + (f" Not run: {skipped}." if skipped else ""), "dim"
    )
    for note in lint.notes:
        yield sanitize_text(f"Note: {note}", "yellow")


def _describe_highlight(highlight: Highlight, name: str) -> Iterator[Text]:
    location = sanitize_text(f"{name}:{highlight.line}:{highlight.column}: ", "bold")
    yield (
        location
        + sanitize_text(f"{highlight.axis}: ", "bold yellow")
        + sanitize_text(f"{highlight.message} [{highlight.kind}]")
    )
    yield _render_passage(highlight)
    if highlight.other:
        yield sanitize_text(
            f"{name}:{highlight.other.line}:{highlight.other.column}: note: the other rule", "dim"
        )
        yield _render_passage(highlight.other)
    yield sanitize_text(f"  fix: {highlight.suggestion}\n", "green")


def _render_passage(passage: Passage) -> Text:
    return sanitize_text(f"{passage.line:>5} | ", "dim") + sanitize_text(
        shorten(passage.text, _MAX_QUOTE_LENGTH, placeholder=" …")
    )


def describe_shrink_result(result: ShrinkResult, written_path: str | None) -> RenderableType:
    name, failure = result.scenario.id, result.finding.expected or result.finding.kind
    if result.outcome == "flaky":
        return sanitize_text(
            f"{name} is flaky: given the same call again, it did not fail `{failure}` two tries in three."
        )
    if not result.is_reproduced:
        return sanitize_text(f"{name} was not shrunk: {result.stopped_because}.")
    size = f"{format_count(len(result.scenario.turns), 'turn')} of {result.original_turn_count}"
    headline = (
        f"{name} still fails `{failure}` with {size} and {format_count(len(result.kept), 'condition')}."
    )
    if not result.candidate_count:
        headline = f"{name} fails `{failure}` again, but was not shrunk: no smaller candidate could be tried."
    untried = ", ".join(str(index + 1) for index in result.untried_turns)
    return Group(
        sanitize_text(headline, "bold"),
        render_key_values(
            (
                "may matter" if result.stopped_because and result.kept else "matters",
                "\n".join(result.kept) or "no condition: it fails on a clean line with healthy tools",
            ),
            ("not tried", untried and f"without turn {untried}: the check could fail for that reason alone"),
            ("does not", "\n".join(result.dropped)),
            ("unfinished", result.stopped_because and f"it may shrink further, but {result.stopped_because}"),
            ("calls", str(result.call_count)),
            ("written", written_path),
        ),
    )


def describe_stress_result(result: StressResult) -> RenderableType:
    if result.holds_at is not None and result.fails_at is not None:
        verdict = f"holds at {result.knob} {result.holds_at:g} and fails at {result.fails_at:g}"
    elif result.fails_at is not None:
        verdict = f"fails already at {result.knob} {result.fails_at:g}, the easy end"
    elif result.holds_at is not None:
        verdict = f"holds as far as {result.knob} {result.holds_at:g}"
    else:
        verdict = "was not tried"
    return Group(
        sanitize_text(f"{result.scenario} {verdict}.", "bold"),
        render_key_values(
            ("fails as", result.finding),
            (
                "tried",
                ", ".join(f"{value:g} {'held' if passed else 'failed'}" for value, passed in result.tried),
            ),
            ("unfinished", result.stopped_because),
        ),
    )


_MAX_FINDINGS = 3


def describe_ranking(ranking: Ranking) -> Iterator[RenderableType]:
    if ranking.points:
        yield _build_ranking_table(ranking)
    yield from (sanitize_text(note, "yellow") for note in ranking.notes)
    if ranking.not_run:
        yield sanitize_text(f"{format_count(len(ranking.not_run), 'point')} did not run.", "yellow")
    if len(ranked := [point.run for point in ranking.points if point.rank]) > 1:
        yield sanitize_text(f"\nThe first two, with intervals: rig compare {ranked[1]} {ranked[0]}")


def _build_ranking_table(ranking: Ranking) -> Table:
    rows = [_build_point_cells(point, ranking.rubric) for point in ranking.points]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = create_table(*headings)
    for row in rows:
        table.add_row(*(sanitize_text(row[heading] or "-") for heading in headings))
    return table


def _build_point_cells(point: SweepPoint, rubric: str | None) -> dict[str, str]:
    card = point.scorecard
    findings = [f"{kind} {calls}" for kind, calls in card.findings.items()][:_MAX_FINDINGS]
    return {
        "#": str(point.rank or ""),
        "point": point.profile.name,
        f"score ({rubric})": "" if card.score is None else f"{card.score:.1f} ± {card.score_deviation:.1f}",
        "passed": f"{card.pass_rate.hits}/{card.pass_rate.total}" if card.pass_rate else "",
        "latency p50": f"{card.latency_ms.p50:.0f} ms" if card.latency_ms else "",
        "calls with findings": ", ".join(findings),
        "rig errors": str(card.errors or ""),
        "tokens": f"{point.tokens:,}" if point.tokens else "",
        "run": point.run,
    }
