"""Labels and text for production metrics, shared by the terminal, email, spreadsheet and dashboard."""

from datetime import timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from rig.record.quality import OperationsReport, Overview, Quality, Rate
from rig.report.formatting import format_count, format_percent

NOT_MEASURED = "not measured"


class MetricLabel(NamedTuple):
    label: str
    meaning: str


METRIC_LABELS = {
    "calls": MetricLabel(
        "Calls handled", "Production calls that began in the period, forgotten ones included."
    ),
    "no_person_asked": MetricLabel(
        "Ended without anyone asking for a person",
        "The caller asked for no person, and the agent handed off to none. Of the calls with a transcript.",
    ),
    "resolved": MetricLabel(
        "Resolved without escalation",
        "No one asked for a person, the caller spoke, and nothing says that it went wrong: no error, "
        "silence, voicemail or time limit at its end, no negative rating, and no answer confirmed wrong.",
    ),
    "handed_off": MetricLabel(
        "Handed off",
        "The call ended in a transfer. Where the export has no ending, the agent's last words announce one.",
    ),
    "supported": MetricLabel(
        "Answers supported by documents",
        "Of the answers that state a fact, in the sample that a model judged. Tools' results support too.",
    ),
    "negative_ratings": MetricLabel("Negative ratings", "Of the calls that a caller or a reviewer rated."),
    "sentiment": MetricLabel(
        "Sentiment, start to end",
        "The caller's mood, from -1 (negative) to +1 (positive), on average in the judged sample.",
    ),
    "top_topic": MetricLabel(
        "Most frequent topic",
        "As a model picks it from a list, in the sample. With no model, the intent that matched most often.",
    ),
    "intent_matched": MetricLabel(
        "Requests that matched an intent",
        "Of the calls in which the caller spoke, those with a phrase of a configured intent.",
    ),
    "latency": MetricLabel("Latency, p50 and p95", "Of the replies that waited for no tool."),
    "test_runs": MetricLabel(
        "Test runs", "The runs that the gate goes by: those of rig run, and of drift detection."
    ),
}


class FormattedMetric(NamedTuple):
    value: str
    detail: str = ""


def format_metric(quality: Quality, name: str) -> FormattedMetric:
    match name, getattr(quality, name):
        case _, None:
            return FormattedMetric(NOT_MEASURED, quality.not_measured[name])
        case _, Rate() as rate:
            return FormattedMetric(format_percent(rate.share), format_counts(rate))
        case "calls", calls:
            return FormattedMetric(f"{'at least ' if quality.is_limited else ''}{calls:,}")
        case "sentiment", sentiment:
            changes = (
                f"{format_percent(sentiment.improved.share)} improved, "
                f"{format_percent(sentiment.worsened.share)} worsened"
            )
            return FormattedMetric(
                f"{sentiment.start:+.2f} to {sentiment.end:+.2f}",
                f"{changes}, of {format_count(sentiment.calls, 'call')}",
            )
        case "top_topic", topic:
            return FormattedMetric(topic, format_counts(quality.topics[topic]))
        case "latency", times:
            return FormattedMetric(
                f"{times.p50_ms:,.0f} / {times.p95_ms:,.0f} ms", f"replies timed: {times.replies:,}"
            )
    runs = quality.test_runs
    return FormattedMetric(
        f"{sum(runs.values()):,}", ", ".join(f"{runs[verdict]:,} {verdict}" for verdict in sorted(runs))
    )


def format_counts(rate: Rate) -> str:
    return f"{rate.count:,} of {rate.of:,} ({format_percent(rate.low)} to {format_percent(rate.high)})"


def get_display_name(quality: Quality) -> str:
    return "Project" if quality.agent is None else quality.agent


def format_target_status(overview: Overview) -> str:
    """Describe the result relative to the target."""
    if overview.target is None:
        return "no target is set"
    outcome = {True: "met", False: "not met", None: "not known"}[overview.is_target_met]
    return f"target {format_percent(overview.target)}: {outcome}{'' if overview.is_over else ' so far'}"


def format_headline(overview: Overview) -> str:
    rate = overview.project.no_person_asked
    predicate = "ended without anyone asking for a person"
    sentence = (
        f"{format_percent(rate.share)} of calls {predicate}"
        if rate
        else f"The share that {predicate} was {NOT_MEASURED}"
    )
    return f"{sentence} ({format_target_status(overview)})"


def format_dates(overview: Overview) -> str:
    zone, project = ZoneInfo(overview.timezone), overview.project
    first, last = project.since.astimezone(zone), (project.until - timedelta(seconds=1)).astimezone(zone)
    unfinished = "" if overview.is_over else ". The period is not over"
    return f"{first:%-d %B} to {last:%-d %B %Y}, {overview.timezone}{unfinished}"


def format_summary(report: OperationsReport) -> str:
    lines = [f"{format_headline(report)}.", f"Operations report {report.period}: {format_dates(report)}."]
    width = max(len(metric.label) for metric in METRIC_LABELS.values())
    for quality in (report.project, *(report.agents if len(report.agents) > 1 else ())):
        agent_suffix = f" ({get_display_name(report.agents[0])})" if len(report.agents) == 1 else ""
        lines += ["", f"{get_display_name(quality)}{agent_suffix}"]
        for name, metric in METRIC_LABELS.items():
            value, detail = format_metric(quality, name)
            is_duplicate = quality.agent is not None and detail == report.project.not_measured.get(name)
            lines.append(f"  {metric.label:{width}}  {value:16}  {'' if is_duplicate else detail}".rstrip())
        lines += [f"  {note}" for note in quality.notes]
    problems = [f"The sample could not be judged in full. {problem}" for problem in report.problems]
    return "\n".join([*lines, *([""] if problems else []), *problems])
