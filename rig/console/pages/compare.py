"""Comparisons: of runs, of a sweep's points, and of two calls at the turn where they diverge."""

import asyncio
from collections.abc import Sequence
from typing import Annotated
from urllib.parse import urlencode

from fastapi import HTTPException, Query
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel, Field

from rig.analysis.alignment import summarize_run
from rig.analysis.compare import describe_metric, describe_run, format_change, rank_sweep_points
from rig.analysis.divergence import divergence_of
from rig.analysis.stored import compare_runs, find_llm_judged_run
from rig.console.pages.call import build_call_view, find_call
from rig.console.pages.runs import find_run
from rig.console.project import Project
from rig.console.web import Page, PageNumber, Pagination, ProjectDependency, Visit, compute_interval_bars
from rig.errors import BadInput, RigError
from rig.privacy.erasure import is_forgotten
from rig.record import Call, Run
from rig.record.comparison import Analysis, Comparison, Divergence, Ranking
from rig.record.judgement import BEST_TO_WORST
from rig.store.queries import StoredSweep, find_sweeps, list_runs, locate_call, sample_calls_by_verdict

MAX_RUNS = 12
_SELECTABLE_RUN_COUNT = 30
_RECENT_COUNT = 8
_SCENARIOS_PER_PAGE = 25
_RUNS_DESCRIPTION = "Each is a run's id, a suffix of one, `last` or `last~1`. The first is the baseline."

page = Page("Compare", "/compare", "git-compare")


class AnalysisRequest(BaseModel):
    runs: list[str] = Field(max_length=MAX_RUNS, description=_RUNS_DESCRIPTION)


@page.api.get("/comparison")
def get_comparison(
    project: ProjectDependency,
    run: Annotated[list[str], Query(max_length=MAX_RUNS, description=_RUNS_DESCRIPTION)],
) -> Comparison:
    """The comparison, as from `rig compare --json`. `analysis` is rule-based until a model writes one."""
    comparison = _get_cached_comparison(project, [find_run(project.store, name) for name in run], wait=True)
    assert comparison
    return comparison


@page.api.post("/comparison/analysis")
def write_analysis(project: ProjectDependency, request: AnalysisRequest) -> Analysis:
    """Generate the analysis with the judge's model of the last run that used one. This spends tokens."""
    from rig.experiments.calibration import add_model_analysis

    comparison = get_comparison(project, request.runs)
    if not (judged_run := _find_judged_run(project, comparison)):
        raise BadInput("no run in `runs` was judged by a model that a suite of this project configures.")
    analysed = asyncio.run(add_model_analysis(comparison, project.store, judged_run))
    if len(analysed.notes) > len(comparison.notes):
        raise RigError(analysed.notes[-1])
    comparison.analysis = analysed.analysis  # updates the cached comparison, which the page shows
    return analysed.analysis


@page.html.get("/compare")
def render_comparison(
    visit: Visit, run: Annotated[list[str] | None, Query(max_length=MAX_RUNS)] = None, page: PageNumber = 1
) -> HTMLResponse:
    project, store = visit.project, visit.project.store
    runs, error_message = [find_run(store, name) for name in run or () if name], None
    try:
        if len(runs) > 1:
            comparison = _get_cached_comparison(project, runs, wait=False)
            return visit.render(
                "compare.html",
                runs=runs,
                comparison=comparison,
                rows=comparison and Pagination.from_items(comparison.scenarios, page, _SCENARIOS_PER_PAGE),
                can_ask=comparison and _find_judged_run(project, comparison),
                build_compare_url=_build_compare_url,
                format_difference=format_change,
                format_run_identity=describe_run,
                format_subject=describe_metric,
                interval_bars=compute_interval_bars,
            )
    except BadInput as error:
        error_message = str(error)
    recent = [row.run for row in list_runs(store, limit=_SELECTABLE_RUN_COUNT)]
    return visit.render(
        "choose_runs.html",
        400 if error_message else 200,
        error_message=error_message,
        selectable_runs=list({row.id: row for row in (*recent, *runs)}.values()),
        selected=runs if len(runs) > 1 else _choose_default_pair(runs[0] if runs else None, recent),
        sweeps=find_sweeps(store)[:_RECENT_COUNT],
        loads=[row.run for row in list_runs(store, limit=_RECENT_COUNT, reason="load") if row.run.load],
    )


def _get_cached_comparison(project: Project, runs: Sequence[Run], *, wait: bool) -> Comparison | None:
    ids, store = [run.id for run in runs], project.store
    return project.memo.get_result("comparison", ids, lambda: compare_runs(store, ids), wait=wait)


def _find_judged_run(project: Project, comparison: Comparison) -> Run | None:
    judged_run = find_llm_judged_run(comparison, project.store)
    return judged_run if judged_run and project.get_relative_path(judged_run.suite_path) else None


def _choose_default_pair(run: Run | None, recent: Sequence[Run]) -> list[Run]:
    """Return the default selection: the suite's previous run, then `run` or the newest run that counts."""
    if not recent:
        return []
    run = run or next((candidate for candidate in recent if candidate.is_gated), recent[0])
    others = [candidate for candidate in recent if candidate.id != run.id]
    others.sort(
        key=lambda candidate: (
            candidate.suite != run.suite,
            candidate.started_at > run.started_at,
            candidate.reason != run.reason,
        )
    )
    return [*others[:1], run]


def _build_compare_url(run_ids: Sequence[str]) -> str:
    return "/compare?" + urlencode({"run": run_ids}, doseq=True)


@page.api.get("/sweeps")
def list_sweeps(project: ProjectDependency) -> list[StoredSweep]:
    """The recent sweeps, newest first."""
    return find_sweeps(project.store)


@page.api.get("/sweeps/{sweep_id}")
def get_ranking(project: ProjectDependency, sweep_id: str) -> Ranking:
    """The sweep's points, best first. `stopped` and `not_run` are not stored, so they are empty."""
    ranked = _get_cached_ranking(project, _find_sweep(project, sweep_id), wait=True)
    assert ranked
    return ranked


@page.html.get("/sweeps/{sweep_id}")
def render_sweep(visit: Visit, sweep_id: str) -> HTMLResponse:
    sweep = _find_sweep(visit.project, sweep_id)
    return visit.render(
        "sweep.html", sweep=sweep, ranking=_get_cached_ranking(visit.project, sweep, wait=False)
    )


def _find_sweep(project: Project, sweep_id: str) -> StoredSweep:
    if not (matches := find_sweeps(project.store, sweep_id)):
        raise HTTPException(404, f"there is no sweep {sweep_id!r}. The Compare page lists them.")
    return matches[0]


def _get_cached_ranking(project: Project, sweep: StoredSweep, *, wait: bool) -> Ranking | None:
    store = project.store

    def compute_ranking() -> Ranking:
        return rank_sweep_points(
            [
                summarize_run(store.load(run, with_calls=False), store.load_call_records(run))
                for run in sweep.runs
            ]
        )

    return project.memo.get_result("ranking", sweep.runs, compute_ranking, wait=wait)


@page.api.get("/divergence")
def get_divergence(project: ProjectDependency, a: str, b: str) -> Divergence | None:
    """The first turn at which two calls diverge, or null. For a replay, `a` is the original call."""
    calls = find_call(project, a), find_call(project, b)
    if erased_ids := [call.id for call in calls if is_forgotten(call)]:
        raise BadInput(
            f"call {erased_ids[0]} has been forgotten, so its words cannot be compared. Name another."
        )
    return _find_divergence(*calls)


@page.html.get("/compare/calls")
def render_call_pair(visit: Visit, a: str, b: str) -> HTMLResponse:
    project = visit.project
    calls = find_call(project, a), find_call(project, b)
    has_transcripts = not any(map(is_forgotten, calls))
    call_divergence = _find_divergence(*calls) if has_transcripts else None
    return visit.render(
        "two_calls.html",
        views=[
            build_call_view(project, call, turn=call_divergence.turn if call_divergence else None)
            for call in calls
        ],
        runs=[project.store.load(locate_call(project.store, call.id)[0], with_calls=False) for call in calls],
        names=("Original", "Replay") if _is_replay(*calls) else ("First", "Second"),
        divergence=call_divergence,
        has_words=has_transcripts,
    )


@page.html.get("/compare/scenario")
def redirect_to_call_pair(
    project: ProjectDependency,
    scenario: str,
    run: Annotated[list[str], Query(min_length=2, max_length=MAX_RUNS)],
) -> RedirectResponse:
    """Redirect to two calls from different runs: same matrix cell, most different verdicts."""
    store = project.store
    by_run = [sample_calls_by_verdict(store, find_run(store, name).id, scenario) for name in run]
    indexed_calls = [(index, call) for index, calls in enumerate(by_run) for call in calls]
    pairs = [(left, right) for left in indexed_calls for right in indexed_calls if left[0] < right[0]]
    if not pairs:
        raise HTTPException(404, f"no two of these runs have a call of {scenario!r}.")
    first, second = max(
        ((left[1], right[1]) for left, right in pairs), key=lambda pair: _score_contrast(*pair)
    )
    return RedirectResponse("/compare/calls?" + urlencode({"a": first.id, "b": second.id}))


def _score_contrast(first: Call, second: Call) -> tuple[bool, bool, int, bool]:
    verdicts = first.verdict, second.verdict
    verdict_distance = abs(BEST_TO_WORST.index(first.verdict) - BEST_TO_WORST.index(second.verdict))
    return (
        "error" not in verdicts,
        first.variant == second.variant,
        verdict_distance,
        first.repeat == second.repeat,
    )


def _is_replay(original: Call, call: Call) -> bool:
    return bool(call.replayed and call.replayed.call_id == original.id)


def _find_divergence(first: Call, second: Call) -> Divergence | None:
    """A replay uses its stored divergence, which ignores what only one of the two calls could observe."""
    if second.replayed and _is_replay(first, second):
        return second.replayed.divergence
    return divergence_of(first, second)
