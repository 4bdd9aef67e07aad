"""Terminal rendering of the run history and of the gate's decision."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from rig.analysis.gate import Gate, GatedScenario, GateStatus
from rig.record import Run
from rig.record.judgement import BEST_TO_WORST
from rig.record.run import Changes
from rig.report.formatting import format_count, render_badge, sanitize_text
from rig.store.results import HistoryKey
from rig.text.formatting import join_truncated

if TYPE_CHECKING:
    from rig.store.queries import RunListEntry


_MAX_CHANGE_NAMES = 5
_CHANGE_LABELS = {
    "began_to_fail": ("began to fail", "red"),
    "recovered": ("recovered", "green"),
    "new": ("new", "cyan"),
    "edited": ("edited", "cyan"),
}


def render_run_badge(run: Run) -> Text:
    """A run that did not finish has no verdict of its own, unless it has already failed."""
    if run.status == "finished":
        return render_badge(run.verdict)
    status = Text(run.status.upper(), "bold yellow")
    return Text.assemble(render_badge("fail"), " ", status) if run.verdict == "fail" else status


def describe_changes(changes: Changes | None, max_names: int = 30) -> Iterator[Text]:
    for field, (name, style) in _CHANGE_LABELS.items():
        if ids := getattr(changes, field, None):
            yield Text.assemble((f"{name}: ", style), sanitize_text(join_truncated(ids, max_names)))


def describe_runs(listed: Sequence[RunListEntry]) -> Iterator[Text]:
    """Use two or more lines per run, since a table of these fields would not fit a terminal."""
    for row in listed:
        run, call_count = row.run, row.verdicts.total()
        planned = sum(run.planned.values())
        calls = (
            f"{call_count:,} of {format_count(planned, 'call')}"
            if call_count < planned
            else format_count(call_count, "call")
        )
        verdict_counts = [
            f"{row.verdicts[verdict]:,} {verdict}" for verdict in BEST_TO_WORST if row.verdicts[verdict]
        ]
        details = (
            format_age(run.started_at),
            run.reason + ", imported" * run.imported,
            run.agent != run.suite and f"agent {run.agent}",
            run.profile and f"profile {run.profile.name}",
            format_commit(run.commit, run.dirty),
            run.label,
        )
        yield Text.assemble(
            sanitize_text(run.id),
            "  ",
            render_run_badge(run),
            " ",
            sanitize_text(run.suite, "bold"),
            ": ",
            ", ".join([calls, *verdict_counts]),
        )
        yield sanitize_text("  " + " · ".join(part for part in details if part), "dim")
        yield from (Text.assemble("  ", line) for line in describe_changes(run.changes, _MAX_CHANGE_NAMES))
        for limit in run.load.unmet_limits if run.load else ():
            yield sanitize_text(f"  {limit.reason}", "red" if limit.outcome == "fail" else "yellow")


def describe_provenance(run: Run) -> RenderableType:
    from rig.report.call import render_key_values

    planned = sum(run.planned.values())
    can_resume = run.status == "interrupted" and run.is_gated and planned
    return render_key_values(
        ("suite", f"{run.suite}, from {run.suite_path}" if run.suite_path else run.suite),
        ("agent", f"{run.agent}, over {run.transport}"),
        ("began", f"{run.started_at.astimezone():%Y-%m-%d %H:%M:%S %Z}, {format_age(run.started_at)}"),
        ("resumed", format_age(run.resumed_at) if run.resumed_at else None),
        ("reason", run.reason + ", imported from another store" * run.imported),
        ("seed", str(run.seed)),
        ("commit", run.commit and run.commit + ", with uncommitted changes" * bool(run.dirty)),
        ("label", run.label),
        ("prompt", run.prompt_hash),
        ("profile", f"{run.profile.name}, version {run.profile.version}" if run.profile else None),
        ("models", ", ".join(f"{role} {name}" for role, name in run.models.items())),
        ("to finish", f"rig run --resume {run.id}, for all {planned:,} calls" if can_resume else None),
    )


def format_commit(commit: str | None, dirty: bool | None) -> str | None:
    return commit and commit[:7] + "-dirty" * bool(dirty)


def format_age(timestamp: datetime) -> str:
    seconds = datetime.now(UTC).timestamp() - timestamp.timestamp()
    for unit, unit_s, min_count in (("day", 86_400, 2), ("hour", 3600, 2), ("minute", 60, 1)):
        if seconds >= min_count * unit_s:
            return f"{format_count(int(seconds // unit_s), unit)} ago"
    return "just now"


_STATUS_LABELS: dict[GateStatus, tuple[str, str]] = {
    "passed": ("passed", "green"),
    "draft": ("draft", "yellow"),
    "known_failure": ("known failure", "yellow"),
    "inconclusive": ("no result", "yellow"),
    "needs_review": ("needs review", "bold yellow"),
    "unsettled": ("not tested", "bold yellow"),
    "never_run": ("never run", "bold yellow"),
    "failed": ("failed", "bold red"),
}
_MAX_GATE_NAMES = 10


def describe_gate(gate: Gate, history_key: HistoryKey, store: str, run_command: str) -> Iterator[Text]:
    """Print the worst status last, next to the decision. Scenarios with identical results share a line."""
    for status, (name, style) in _STATUS_LABELS.items():
        ids_by_result: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for scenario in gate.scenarios:
            if scenario.status == status:
                ids_by_result[_format_source_run(scenario), *scenario.failed, *scenario.notes].append(
                    scenario.id
                )
        for (source, *details), ids in ids_by_result.items():
            names = join_truncated(ids, _MAX_GATE_NAMES) if status == "passed" else ", ".join(ids)
            yield Text.assemble(
                (name.ljust(14), style), sanitize_text(names, "bold"), sanitize_text(source, "dim")
            )
            yield from (sanitize_text(" " * 16 + detail) for detail in details)
    yield from _describe_decision(gate, history_key, store, run_command)


def _format_source_run(scenario: GatedScenario) -> str:
    if not scenario.at:
        return ""
    commit = f"commit {format_commit(scenario.commit, scenario.dirty)}" if scenario.commit else "no commit"
    return "  " + ", ".join(
        filter(None, (f"run {scenario.run}", commit, scenario.label, format_age(scenario.at)))
    )


def _describe_decision(gate: Gate, history_key: HistoryKey, store: str, run_command: str) -> Iterator[Text]:
    by_status = {
        status: [scenario for scenario in gate.scenarios if scenario.status == status]
        for status in _STATUS_LABELS
    }
    summary = ", ".join(
        f"{len(by_status[key]):,} {name}" for key, (name, _) in _STATUS_LABELS.items() if by_status[key]
    )
    filters = {
        "profile": history_key.profile,
        "commit": history_key.commit and history_key.commit[:7],
        "label": history_key.label,
    }
    filter_text = "".join(f", {name} {value}" for name, value in filters.items() if value)
    if unchecked_count := sum(len(scenario.unchecked) for scenario in by_status["passed"]):
        summary += f", {format_count(unchecked_count, 'inconclusive check')}"
    if earlier_count := sum(not scenario.is_current_version for scenario in by_status["passed"]):
        summary += f", {earlier_count:,} passed on another version"
    is_clean = len(by_status["passed"]) == len(gate.scenarios) and not (unchecked_count or earlier_count)
    needs_only_review = by_status["needs_review"] and not (by_status["never_run"] or by_status["unsettled"])
    decision = {
        "blocked": ("BLOCKED", "bold red"),
        "no_run": ("NEEDS REVIEW" if needs_only_review else "NO RUN", "bold yellow"),
        "go": ("GO", "bold green") if is_clean else ("GO, WITH WARNINGS", "bold yellow"),
    }[gate.decision]
    yield Text.assemble(
        "\n", decision, " ", sanitize_text(f"{gate.agent} over {gate.transport}{filter_text}: {summary}")
    )
    if failed := by_status["failed"]:
        runs = join_truncated(list(dict.fromkeys(str(scenario.run) for scenario in failed)), _MAX_GATE_NAMES)
        hint = f"`{run_command} --failed` tries again." if gate.mode == "block" else "The gate only warns."
        yield sanitize_text(f"{format_count(len(failed), 'scenario')} failed, in run {runs}. {hint}")
    if by_status["unsettled"]:
        yield sanitize_text(
            f"Fix the cause above, then `{run_command}`. `rig run --resume` finishes a partial run."
        )
    for run_id in dict.fromkeys(scenario.run for scenario in by_status["needs_review"]):
        yield sanitize_text(
            f"A forbidden phrase is inconclusive. Listen and decide with `rig review {run_id}`."
        )
    if by_status["inconclusive"]:
        yield sanitize_text("The rig's own errors never block a deploy, so those scenarios ship untested.")
    if any(not scenario.is_current_version for scenario in by_status["never_run"]):
        yield sanitize_text(
            f"This version has not been tested. `{run_command}` tests it. Give the gate the same --agent and "
            "variables as the run, or accept an earlier version's pass with --any-version."
        )
    elif by_status["never_run"]:
        yield sanitize_text(
            f"There is no run to go by for a scenario that is new or edited. `{run_command}` makes one."
        )
        yield sanitize_text(
            f"The store that was looked in is {store}. RIG_HOME or RIG_STORE_URL names another."
        )
    if by_status["never_run"] and history_key.commit:
        yield sanitize_text("A run with uncommitted changes does not count for its commit.")
