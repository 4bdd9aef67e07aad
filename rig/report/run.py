"""Terminal rendering of a run's summary, including load tests."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from rig.judge.metrics import compute_metrics
from rig.record import Call, Run
from rig.record.judgement import BEST_TO_WORST
from rig.record.metrics import ConcurrencyLevel, LoadResult
from rig.report.call import (
    describe_call,
    render_call_headline,
    render_key_values,
    shorten_path,
    summarize_judge_results,
)
from rig.report.formatting import build_metric_rows, format_count, render_badge, sanitize_text
from rig.report.history import describe_changes, render_run_badge

_BAR_WIDTH = 20
_VERDICT_BY_OUTCOME = {"pass": "pass", "fail": "fail", "not_checked": "error"}


def describe_load(load: LoadResult) -> Iterator[RenderableType]:
    if load.levels:
        yield build_concurrency_table(load)
        yield ""
    if load.rig_limit:
        yield sanitize_text(load.rig_limit, "bold yellow")
    yield sanitize_text(load.conclusion, "bold")
    for limit in load.limits:
        yield Text.assemble(
            render_badge(_VERDICT_BY_OUTCOME[limit.outcome]), " ", sanitize_text(limit.reason)
        )
    for coverage in load.coverage:
        yield sanitize_text(f"{coverage.caption}.", "yellow" if coverage.not_checked else "dim")
    if load.failures:
        kinds = ", ".join(f"{kind} in {format_count(calls, 'call')}" for kind, calls in load.failures.items())
        yield sanitize_text(f"Failures: {kinds}.")
    sample = f"Of {format_count(load.calls, 'call')}, {load.transcribed:,} had their words checked"
    yield sanitize_text(f"{sample}, and {load.recorded:,} kept their recording.\n", "dim")


def build_concurrency_table(load: LoadResult) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("at once", "replies", "p50 ms", "p95 ms", "", "calls", "failed", "errors", ""):
        table.add_column(heading, justify="right" if heading else "left", no_wrap=True)
    max_latency_ms = max((level.latency_ms.p95 for level in load.levels if level.latency_ms), default=0)
    knee = next((level for level in load.levels if load.knee and level.calls_to > load.knee.holds), None)
    for level in load.levels:
        remarks = ["knee"] * (level is knee) + [f"{level.doubtful_replies:,} late"] * bool(
            level.doubtful_replies
        )
        table.add_row(
            "-".join(map(str, dict.fromkeys([level.calls_from, level.calls_to]))),
            *_format_latency_cells(level, max_latency_ms),
            f"{level.calls:,}",
            Text(f"{level.failed:,}", "red" if level.failed else "dim"),
            Text(f"{level.errors:,}", "magenta" if level.errors else "dim"),
            Text(", ".join(remarks), "yellow"),
        )
    return table


def format_load_status(load: LoadResult) -> str:
    now_s, live = (load.timeline[-1].end_s, load.timeline[-1].live) if load.timeline else (0, 0)
    end_s = load.stages[-1].end_s
    stage = next((stage.kind for stage in load.stages if now_s < stage.end_s), None)
    phase = f"{stage.capitalize()}, {now_s:.0f} of {end_s:.0f} s" if stage else "Finishing"
    parts = [f"{live:,} live", f"{load.calls:,} done", f"{load.failed:,} failed"]
    parts += [format_count(load.errors, "error")] if load.errors else []
    if latest := next((bucket for bucket in reversed(load.timeline) if bucket.latency_ms), None):
        assert latest.latency_ms
        parts.append(f"p95 {latest.latency_ms.p95:.0f} ms at {latest.live:,} calls")
    return f"{phase}: {', '.join(parts)}{'. The rig is the limit' if load.rig_limit else ''}"


def _format_latency_cells(level: ConcurrencyLevel, max_latency_ms: float) -> tuple[str, str, str, Text]:
    if not (percentiles := level.latency_ms):
        return "0", "", "", Text()
    to_p50, to_p95 = (
        round(_BAR_WIDTH * max(ms, 0) / max(max_latency_ms, 1)) for ms in (percentiles.p50, percentiles.p95)
    )
    bar = Text("█" * to_p50 + "░" * (to_p95 - to_p50), "blue")
    return f"{percentiles.count:,}", f"{percentiles.p50:.0f}", f"{percentiles.p95:.0f}", bar


_MAX_TRANSCRIPTS = 3
_MAX_LINES = 30
_REJECTION_PREFIX_LENGTH = 60
_VERDICT_PHRASES = {"pass": "passed", "warn": "with warnings", "error": "with errors", "fail": "failed"}


def summarize_run(run: Run, *, verbose: bool = False) -> Iterator[RenderableType]:
    yield from (sanitize_text(f"{note}\n", "bold yellow") for note in run.notes)
    if verbose or len(run.calls) <= _MAX_TRANSCRIPTS:
        yield from (describe_call(call, with_transcript=True) for call in run.calls)
    else:
        yield from _describe_grouped_calls(_select_common_failures(run.calls) if run.load else run.calls)
    notes = list(dict.fromkeys(note for call in run.calls for note in call.notes))
    shown = notes if verbose else notes[:_MAX_LINES]
    yield from (sanitize_text(f"Note: {note}", "dim") for note in shown)
    if omitted_count := len(notes) - len(shown):
        yield Text(f"…and {format_count(omitted_count, 'more note')}; --verbose shows each.", "dim")
    yield from summarize_judge_results(run)
    if run.load:
        yield from describe_load(run.load)
    for scenario in run.scenarios:
        if scenario.note:
            yield Text.assemble(
                render_badge(scenario.verdict),
                " ",
                sanitize_text(scenario.id, "bold"),
                ": ",
                sanitize_text(scenario.note),
            )
    verdicts = Counter(call.verdict for call in run.calls)
    verdict_summary = ", ".join(
        f"{verdicts[verdict]} {_VERDICT_PHRASES[verdict]}" for verdict in BEST_TO_WORST if verdicts[verdict]
    )
    outcome = f"{format_count(len(run.calls), 'call')}{', ' if verdict_summary else ''}{verdict_summary}"
    suffix = {"interrupted": " before the run was interrupted", "running": " so far"}.get(run.status, "")
    if run.load and (failed_limits := [limit.kind for limit in run.load.limits if limit.outcome == "fail"]):
        suffix += f", over the limit of {' and '.join(failed_limits)}"
    if run.load:
        suffix += "".join(f"; {coverage.caption}" for coverage in run.load.incomplete_coverage)
    yield from describe_changes(run.changes)
    yield Text.assemble(render_run_badge(run), " ", sanitize_text(run.suite, "bold"), f": {outcome}{suffix}")
    yield render_key_values(
        *build_run_metric_rows(run),
        ("agent log", run.agent_log and shorten_path(run.agent_log)),
        ("run", run.id),
    )


def describe_metrics(run: Run) -> Iterator[RenderableType]:
    yield render_key_values(*build_run_metric_rows(run))


def build_run_metric_rows(run: Run) -> list[tuple[str, str]]:
    rows = build_metric_rows(run.figures or compute_metrics(run.calls))
    if pacing := [call.pacing_p99_ms for call in run.calls if call.pacing_p99_ms is not None]:
        rows.append(("rig", f"late by {max(pacing):.1f} ms at p99, in its worst call"))
    return rows


def _select_common_failures(calls: Sequence[Call]) -> list[Call]:
    """Select a load test's failed calls that have one of the most common failure signatures."""
    failed_calls = [call for call in calls if call.verdict in ("fail", "error")]
    common_signatures = dict(Counter(map(_get_failure_signature, failed_calls)).most_common(_MAX_TRANSCRIPTS))
    return [call for call in failed_calls if _get_failure_signature(call) in common_signatures]


def _get_failure_signature(call: Call) -> object:
    # Each imported call is a separate scenario, and their turn indexes are not comparable.
    kinds = frozenset((finding.kind, None if call.origin else finding.step) for finding in call.findings)
    # "Busy" and "not found" share a finding kind, so the message tells them apart.
    rejection = (
        call.findings[0].message[:_REJECTION_PREFIX_LENGTH] if call.findings and not call.turns else None
    )
    return call.scenario if call.turns and not call.origin else None, call.verdict, kinds, rejection


def _describe_grouped_calls(calls: Sequence[Call]) -> Iterator[RenderableType]:
    """Show one line per passed call, and one complete call per failure signature."""
    passed = [call for call in calls if call.verdict == "pass"]
    if 0 < len(passed) <= _MAX_LINES:
        yield from map(render_call_headline, passed)
        yield ""
    calls_by_signature: dict[object, list[Call]] = {}
    for call in sorted(calls, key=lambda call: BEST_TO_WORST.index(call.verdict)):
        if call.verdict != "pass":
            calls_by_signature.setdefault(_get_failure_signature(call), []).append(call)
    for first, *others in calls_by_signature.values():
        yield describe_call(first, with_transcript=False)
        if others:
            yield Text(
                f"  …and {format_count(len(others), 'more call')} like it; --verbose shows each.\n", "dim"
            )
