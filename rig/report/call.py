"""Terminal rendering of one call: transcript, findings, judge scores, and divergence from another call."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rig.judge.llm.rubric import MAX_SCORE, compute_median_score, select_representative_score
from rig.judge.metrics import Compliance, compute_compliance
from rig.record import Call, Finding, Run, Score, ToolCall, Turn
from rig.record.comparison import ComparedCall, Divergence
from rig.record.judgement import CriterionScore, QuotedEvidence, TokenUsage
from rig.report.formatting import SPEAKER_STYLES, format_count, format_timecode, render_badge, sanitize_text
from rig.stats import compute_percentile
from rig.text.formatting import truncate_text

_MAX_QUOTE_LENGTH = 160


def describe_judge_result(call: Call) -> Iterator[RenderableType]:
    if call.score and call.opinion and call.opinion.marks:
        partial = ", partial" if call.score.partial else ""
        yield sanitize_text(f"Score {call.score.composite:.4g} by {call.score.rubric}{partial}", "bold")
        table = _create_grid(3)
        for key, scores in call.opinion.marks.items():
            has_top_score = (
                compute_median_score(scores) == MAX_SCORE
                and select_representative_score(scores).evidence_found is not False
            )
            table.add_row(
                sanitize_text(key, "dim"),
                _format_scores(scores),
                "" if has_top_score else _format_quote(select_representative_score(scores)),
            )
        yield table
    if failed_probes := [probe for probe in call.probes if probe.answer in {"yes", "no"} - {probe.good}]:
        table = _create_grid(3)
        for probe in failed_probes:
            table.add_row(sanitize_text(f"probe {probe.name}", "dim"), probe.answer, _format_quote(probe))
        yield table


def summarize_judge_results(run: Run) -> Iterator[RenderableType]:
    by_version: dict[str, list[Score]] = defaultdict(list)
    for call in run.calls:
        if call.score and call.opinion and call.opinion.marks and call.verdict != "error":
            by_version[call.score.rubric].append(call.score)
    for version, scores in by_version.items():
        if len(scores) > 1:
            yield from _describe_mean_scores(version, scores)
    marks = (marks for call in run.calls if call.opinion for marks in call.opinion.marks.values())
    quotes = Counter(mark.evidence_found for criterion_scores in marks for mark in criterion_scores)
    if quotes[False] > quotes[True]:
        quote_summary = (
            f"{quotes[False]:,} of the judge's {format_count(quotes[False] + quotes[True], 'quote')}"
        )
        yield Text(f"{quote_summary} are not in the calls. Measure it with `rig calibrate`.", "bold yellow")
    if rates := compute_compliance(run.calls):
        yield Text("Probes: compliance, with its 95% interval", "bold")
        table = _create_grid(4)
        for rate in rates:
            table.add_row(sanitize_text(f"  {rate.name}"), *_format_compliance(rate))
        yield table
    failures = [
        call.opinion.probe_failure for call in run.calls if call.opinion and call.opinion.probe_failure
    ]
    if failures:
        yield sanitize_text(
            f"{format_count(len(failures), 'call')} went unprobed: the judge {failures[0]}.", "yellow"
        )
    for role, tokens in run.tokens.items():
        yield describe_tokens(role, run.models.get(role), tokens)


def describe_tokens(role: str, model: str | None, tokens: TokenUsage) -> Text:
    cached = f"; {format_count(tokens.cached, 'answer')} from the cache" if tokens.cached else ""
    used = f"{tokens.input:,} tokens in, {tokens.output:,} out, in {format_count(tokens.requests, 'request')}"
    return sanitize_text(f"{role.capitalize()}{f' ({model})' if model else ''}: {used}{cached}", "dim")


def _create_grid(column_count: int) -> Table:
    table = Table.grid(padding=(0, 2))
    for column in range(column_count):
        table.add_column(no_wrap=column < column_count - 1, overflow="fold")
    return table


def _describe_mean_scores(version: str, scores: list[Score]) -> Iterator[RenderableType]:
    partial = sum(score.partial for score in scores)
    mean = fmean(score.composite for score in scores)
    calls = format_count(len(scores), "call") + (f", {partial} of them partial" if partial else "")
    yield sanitize_text(f"Mean score {mean:.1f} by {version}, over {calls}", "bold")
    means = {
        key: fmean(score.criteria[key] for score in scores if key in score.criteria)
        for key in dict.fromkeys(key for score in scores for key in score.criteria)
    }
    yield sanitize_text("  " + ", ".join(f"{key} {mean:.1f}" for key, mean in means.items()))


def _format_scores(marks: list[CriterionScore]) -> str:
    labels = [str(mark.score or mark.kind) for mark in marks]
    median_score = compute_median_score(marks)
    if len(set(labels)) == 1:
        return labels[0]
    return ("unscored" if median_score is None else f"{median_score:g}") + f" ({', '.join(labels)})"


def _format_quote(result: QuotedEvidence) -> Text:
    if not result.evidence:
        return Text()
    quote = f"“{truncate_text(' '.join(result.evidence.split()), _MAX_QUOTE_LENGTH)}”"
    return Text.assemble(
        ("" if result.evidence_found else "not in the call: ", "yellow"), sanitize_text(quote)
    )


def _format_compliance(rate: Compliance) -> tuple[str, str, Text]:
    others = ((rate.not_applicable, "not applicable"), (rate.unanswered, "unanswered"))
    excluded = Text(", ".join(f"{count:,} {label}" for count, label in others if count), "dim")
    if not rate.interval:
        return "-", "", excluded
    low, high = rate.interval
    return f"{rate.rate:.0%}", f"{rate.good:,} of {rate.applicable:,}, {low:.0%} to {high:.0%}", excluded


DIVERGENCE_REASONS = {
    "speaker": "the speakers differ",
    "tools": "the tool calls differ",
    "transfer": "only one call is transferred there",
    "ending": "only one call ends",
    "wording": "the wording drifts apart",
    "number": "a number, date or time differs",
    "expectation": "an expectation holds in only one call",
}
_TURNS_BEFORE, _TURNS_AFTER = 2, 2


def describe_divergence(title: str, divergence: Divergence, *, all_turns: bool = False) -> Group:
    divergence_index, turn_count = divergence.turn, max(len(call.turns) for call in divergence.calls)
    similarity_suffix = "" if divergence.similarity is None else f" (similarity {divergence.similarity:.2f})"
    table = Table(box=None, pad_edge=False, padding=(0, 2, 0, 0), header_style="")
    table.add_column(justify="right", no_wrap=True)
    for call in divergence.calls:
        heading = Text.assemble((f"{call.run}  " if call.run else "", "bold"))
        if call.verdict:
            heading += render_badge(call.verdict) + " "
        table.add_column(heading + sanitize_text(call.call, "dim"), overflow="fold", max_width=70)
    for turn in range(turn_count):
        if all_turns or divergence_index - _TURNS_BEFORE <= turn <= divergence_index + _TURNS_AFTER:
            cells = (_render_turn(call, turn) for call in divergence.calls)
            table.add_row(
                f"{'>' if turn == divergence_index else ' '} {turn + 1}",
                *cells,
                style="bold" * (turn == divergence_index),
            )
    return Group(
        sanitize_text(title, "bold")
        + sanitize_text(
            f", turn {divergence_index + 1}: {DIVERGENCE_REASONS[divergence.reason]}{similarity_suffix}"
        ),
        table,
    )


def _render_turn(call: ComparedCall, turn: int) -> Text:
    if turn >= len(call.turns):
        return Text("[the call is over]" if turn == len(call.turns) else "", "dim")
    line = call.turns[turn]
    rows = [
        *(("tool", tool) for tool in line.tools),
        (line.speaker, "[no transcript]" if line.text is None else line.text),
        *([("agent", f"[{line.ending}]")] if line.ending else []),
    ]
    return Text("\n").join(
        Text.assemble((f"{speaker}: ", SPEAKER_STYLES[speaker]), sanitize_text(text))
        for speaker, text in rows
    )


def describe_replay(call: Call) -> Iterator[RenderableType]:
    if not (replayed := call.replayed) or not call.turns or call.timed_only:
        return
    title = f"Against call {replayed.call_id}" if replayed.call_id else f"Against {replayed.file}"
    if divergence := replayed.divergence:
        old, new = divergence.calls
        sides = (
            old.model_copy(update={"run": "old"}),
            new.model_copy(update={"run": "new", "verdict": call.verdict}),
        )
        yield describe_divergence(title, divergence.model_copy(update={"calls": sides}))
    else:
        yield sanitize_text(title, "bold") + sanitize_text(
            ": no turn differs" + ", of those with words" * call.has_untranscribed_speech
        )
    if replayed.old_latencies_ms and call.latencies_ms:
        old_ms, new_ms = (
            compute_percentile(latencies_ms, 50)
            for latencies_ms in (replayed.old_latencies_ms, call.latencies_ms)
        )
        yield sanitize_text(f"Median latency was {old_ms:.0f} ms, and is now {new_ms:.0f} ms.")


_MIN_REPORTED_ERROR_MS = 5
_MAX_TRANSCRIPT_LENGTH = 400
_OUTCOME_SYMBOLS = {"pass": ("✓ ", "green"), "not_applicable": ("- ", "dim")}


def render_call_headline(call: Call) -> Text:
    cell = [f"{name} {_format_variant_value(value)}" for name, value in call.variant.items()]
    variant_label = ", ".join(cell + [f"repeat {call.repeat + 1}"] * bool(call.repeat))
    name = f"{call.scenario} ({variant_label})" if variant_label else call.scenario
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in call.findings))
    return Text.assemble(
        render_badge(call.verdict), " ", sanitize_text(name, "bold"), "  ", sanitize_text(kinds, "dim")
    )


def describe_call(call: Call, *, with_transcript: bool) -> RenderableType:
    parts: list[RenderableType] = []
    if with_transcript and call.turns:
        parts += [_render_transcript(call), ""]
        parts += [
            Text.assemble(_OUTCOME_SYMBOLS[expectation.outcome], sanitize_text(expectation.reason))
            for expectation in call.expectations
            if expectation.outcome in _OUTCOME_SYMBOLS
        ]
    if with_transcript or call.verdict != "pass":
        parts += describe_judge_result(call)
    for finding in call.findings:
        parts += _render_finding(finding, call)
    parts += describe_replay(call)
    parts.append(
        render_key_values(
            ("call id", call.id if call.origin else call.carrier_call_id),
            ("file", call.origin.file if call.origin else None),
            ("dialling", call.ringing.caption if call.ringing else None),
            *(("retried", f"after {retry.kind}: {retry.message}") for retry in call.retries),
            ("recording", call.audio and shorten_path(call.audio)),
        )
    )
    return Group(render_call_headline(call), Padding(Group(*parts), (0, 0, 1, 2), expand=False))


def render_key_values(*rows: tuple[str, str | None]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", min_width=9)
    table.add_column(overflow="fold")
    for label, value in rows:
        if value:
            table.add_row(label, sanitize_text(value))
    return table


def shorten_path(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path


def _render_transcript(call: Call) -> Table:
    table = Table.grid(padding=(0, 2))
    for no_wrap in (True, True, False, True):
        table.add_column(no_wrap=no_wrap)
    for at_ms, speaker, text, metrics in _build_transcript_rows(call):
        table.add_row(
            Text(format_timecode(at_ms), "dim"),
            Text(speaker, SPEAKER_STYLES[speaker]),
            sanitize_text(text),
            Text(metrics, "dim"),
        )
    return table


def _build_transcript_rows(call: Call) -> list[tuple[int | None, str, str, str]]:
    lines: list[tuple[int | None, str, str, str]] = [
        (
            event.start_ms,
            event.speaker if isinstance(event, Turn) else "tool",
            event.caption if isinstance(event, Turn) else format_tool_call(event),
            _format_event_metrics(event),
        )
        for event in call.events
    ]
    destination = f"to {call.ended.target}" if call.ended.target else "the call"
    ending_labels = {"hang_up": "[hangs up]", "transfer": f"[transfers {destination}]"}
    if call.ended.reason in ending_labels:
        lines.append((call.ended.at_ms, "agent", ending_labels[call.ended.reason], ""))
    return lines


def format_tool_call(tool: ToolCall) -> str:
    """Return the tool's caption, with its arguments after the name."""
    if tool.arguments is None:
        return tool.caption
    arguments = truncate_text(json.dumps(tool.arguments, ensure_ascii=False), _MAX_TRANSCRIPT_LENGTH)
    return f"{tool.name} {arguments}{tool.caption.removeprefix(tool.name)}"


def _format_variant_value(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(str(item) if name == "preset" else f"{name}={item}" for name, item in value.items())
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_event_metrics(event: Turn | ToolCall) -> str:
    if isinstance(event, ToolCall):
        return "" if event.dead_air_ms is None else f"dead air {event.dead_air_ms:.0f} ms"
    stop_label = "paused after" if event.stop_is_doubtful else "stopped in"
    metrics = (
        ("latency", event.latency_ms, event.latency_slip_ms, event.latency_doubt_ms),
        ("answer after", event.answer_ms, None, None),
        ("notice at", event.start_ms if event.is_notice else None, None, None),
        ("collision at", event.collision_ms, None, None),
        (stop_label, event.stop_ms, event.stop_slip_ms, event.stop_doubt_ms),
    )
    return "\n".join(
        f"{name} {ms:.0f} ms{format_uncertainty(lag_ms, uncertainty_ms)}"
        for name, ms, lag_ms, uncertainty_ms in metrics
        if ms is not None
    )


def format_uncertainty(lag_ms: float | None, uncertainty_ms: float | None) -> str:
    """Return the suffix that gives a measurement's scheduling lag and uncertainty, if either exceeds 5 ms."""
    lag_suffix = f" (up to {lag_ms:.0f} ours)" if lag_ms and lag_ms > _MIN_REPORTED_ERROR_MS else ""
    return lag_suffix + (
        f" (±{uncertainty_ms:.0f} in noise)"
        if uncertainty_ms and uncertainty_ms > _MIN_REPORTED_ERROR_MS
        else ""
    )


def _render_finding(finding: Finding, call: Call) -> Iterator[RenderableType]:
    location = [
        *([f"turn {finding.step + 1}"] if finding.step is not None else []),
        *([f"at {format_timecode(finding.at_ms)}"] if finding.at_ms is not None else []),
    ]
    symbol = Text("! " if finding.severity == "warn" else "✗ ", render_badge(finding.severity).style)
    yield Text.assemble(
        symbol,
        sanitize_text(finding.kind, "bold"),
        *(f", {part}" for part in location),
        ": ",
        sanitize_text(finding.message),
    )
    caller_text = next((turn.caption for turn in call.caller_turns if turn.step == finding.step), None)
    transcript = finding.heard and truncate_text(finding.heard, _MAX_TRANSCRIPT_LENGTH)
    if (
        caller_text
        or transcript
        or finding.expected
        or finding.preceded_by
        or finding.usual_cause
        or finding.clip
    ):
        evidence = render_key_values(
            ("caller", caller_text),
            ("heard", transcript),
            ("expected", finding.expected),
            ("matcher", finding.matcher),
            ("after", "\n".join(finding.preceded_by)),
            (
                "listen",
                call.audio and finding.clip and shorten_path(str(Path(call.audio).with_name(finding.clip))),
            ),
            ("usually", finding.usual_cause),
        )
        yield Padding(evidence, (0, 0, 0, 4), expand=False)
