"""`rig compare` and `rig sweep`: comparing runs and agent configurations."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer
from typer import Argument, Option

from rig.cli.options import (
    AgentUrl,
    Concurrency,
    JsonPath,
    NoTranscribe,
    Only,
    Repeat,
    Seed,
    SuitePath,
    Tags,
    get_scenario_ids,
)
from rig.cli.output import create_console, exit_on_error, write_json
from rig.errors import BadInput, RigError, suggest_name
from rig.outputs import check_output

if TYPE_CHECKING:
    from rig.experiments.sweep import Sweeper
    from rig.record.comparison import Comparison


app = typer.Typer()


@app.command("compare")
@exit_on_error()
def show_comparison(
    runs: Annotated[list[str], Argument(metavar="RUN RUN...", help="Two runs or more, the baseline first.")],
    json_path: JsonPath = None,
    fail_on_regression: Annotated[
        bool,
        Option("--fail-on-regression", help="Exit 1 if a run regressed against the baseline."),
    ] = False,
    suite: Annotated[
        Path | None, Option(metavar="FILE", help="Have this suite's judge write the analysis.")
    ] = None,
    no_model: Annotated[bool, Option("--no-model", help="Skip the analysis by a language model.")] = False,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show every scenario and difference, and whole calls.")
    ] = False,
) -> None:
    """Show whether the agent improved, for which callers, and the turn at which the calls diverged."""
    from rig.suite.parser import pause_gc

    with pause_gc(freeze=True):
        comparison = _compare_and_report(runs, json_path, suite, no_model=no_model, verbose=verbose)
        if fail_on_regression and not comparison.regressed:
            _require_comparable_runs(comparison)
    raise typer.Exit(int(fail_on_regression and comparison.regressed))


def _compare_and_report(
    runs: Sequence[str], json_path: Path | None, suite: Path | None, *, no_model: bool, verbose: bool
) -> Comparison:
    import asyncio

    from rig.analysis.stored import compare_runs, find_llm_judged_run
    from rig.report.comparison import describe_comparison
    from rig.report.formatting import sanitize_text
    from rig.store.store import Store

    check_output(json_path, "comparison")
    output = create_console(json_path)
    with closing(Store()) as store:
        comparison = compare_runs(store, runs)
        for part in describe_comparison(comparison, verbose=verbose):
            output.print(part)
        if not no_model and ((judged_run := find_llm_judged_run(comparison, store)) or suite):
            from rig.experiments.calibration import add_model_analysis

            print("Asking the judge's model for an analysis. --no-model skips this.", file=sys.stderr)
            comparison = asyncio.run(add_model_analysis(comparison, store, judged_run, suite))
    if comparison.analysis.model:
        output.print(sanitize_text(f"\nAnalysis by {comparison.analysis.model}", "bold"))
        output.print(sanitize_text(comparison.analysis.text))
    for note in comparison.notes:
        output.print(sanitize_text(f"Note: {note}", "yellow"))
    if json_path:
        write_json(json_path, comparison.model_dump_json(indent=1))
    return comparison


def _require_comparable_runs(comparison: Comparison) -> None:
    """Raise if nothing was compared: finding no regression is then not a pass."""
    consequence = "So nothing was compared, and a regression cannot be ruled out."
    for run in comparison.runs:
        if 0 < run.scorecard.errors == run.scorecard.calls:
            raise RigError(
                f"each call of run {run.run} ended in the rig's own error. {consequence} Run it again."
            )
    compared = {difference.run for difference in comparison.differences}
    for run in comparison.runs[1:]:
        if run.name not in compared or not any(row.comparable for row in comparison.scenarios):
            cause = f"run {run.run} and the baseline have no scenario with a result in both"
            raise BadInput(f"{cause}. {consequence} Run the same scenarios in each.")


@app.command("sweep", context_settings={"allow_extra_args": True})
@exit_on_error()
def run_sweep(
    context: typer.Context,
    suite: SuitePath,
    strategy: Annotated[str | None, Option(metavar="NAME", help="grid, one_at_a_time or random.")] = None,
    points: Annotated[int | None, Option(min=1, metavar="N", help="The number of points for random.")] = None,
    stop_below: Annotated[
        float | None, Option(min=0, max=100, metavar="SCORE", help="Stop if the first point scores less.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="Start no point that would exceed this token budget.")
    ] = None,
    profile: Annotated[str | None, Option(metavar="NAME", help="Start from this profile.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the points, and make no call.")] = False,
    agent: AgentUrl = None,
    only: Only = None,
    tag: Tags = None,
    seed: Seed = None,
    repeat: Repeat = None,
    concurrency: Concurrency = None,
    no_transcribe: NoTranscribe = False,
    json_path: JsonPath = None,
) -> None:
    """Run a suite at each point of its `sweep`, and rank the points."""
    from rig.cli.job import SweepProgress, run_job
    from rig.experiments.sweep import plan_sweep
    from rig.report.comparison import describe_ranking
    from rig.suite.schema import Strategy

    ids = get_scenario_ids(only, context)
    check_output(json_path, "sweep")
    if strategy is not None and strategy not in get_args(Strategy):
        raise BadInput(
            f"there is no strategy named {strategy!r}. {suggest_name(strategy, get_args(Strategy))}"
        )
    options = {"strategy": strategy, "points": points, "stop_below": stop_below, "max_tokens": max_tokens}
    sweeper = plan_sweep(
        suite,
        {name: value for name, value in options.items() if value is not None},
        agent=agent,
        only=ids,
        tags=tag or [],
        seed=seed,
        repeat=repeat,
        concurrency=concurrency,
        transcribe=not no_transcribe,
        profile=profile,
    )
    if points is not None and sweeper.settings.strategy != "random":
        raise BadInput("--points applies only to the random strategy. Add --strategy random.")
    if dry_run:
        _print_points(sweeper)
        return
    try:
        run_job(sweeper.run_points, SweepProgress(sweeper.call_count))
    finally:
        if (ranking := sweeper.build_ranking()).points:
            for part in describe_ranking(ranking):
                create_console(json_path).print(part)
            write_json(json_path, ranking.model_dump_json(indent=1))
    best = ranking.points[0]
    if not (best.rank and best.scorecard.pass_rate):
        raise typer.Exit(RigError.exit_code)
    has_any_pass = any(
        point.scorecard.pass_rate and point.scorecard.pass_rate.hits for point in ranking.points
    )
    raise typer.Exit(0 if has_any_pass and ranking.stopped != "below_threshold" else 1)


def _print_points(sweeper: Sweeper) -> None:
    from rig.experiments.sweep import estimate_point_tokens, get_point_name
    from rig.report.formatting import format_count, sanitize_text

    output, plans = create_console(), sweeper.plans
    for plan in plans:
        output.print(sanitize_text(get_point_name(plan)))
    tokens = sum(estimate_point_tokens(plan, []) for plan in plans)
    cost = f", at a guess {tokens:,} tokens" if tokens else ""
    output.print(
        f"{format_count(len(plans), 'point')}, {format_count(sweeper.call_count, 'call')}{cost}.",
        style="bold",
    )
