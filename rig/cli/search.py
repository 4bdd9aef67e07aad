"""`rig shrink` and `rig stress`: searches for the conditions under which the agent fails."""

import re
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rig.cli.options import (
    AgentUrl,
    Concurrency,
    JsonPath,
    MaxCalls,
    NoTranscribe,
    Only,
    Profile,
    RunId,
    Seed,
    SuiteOverride,
    SuitePath,
    Tags,
    get_scenario_ids,
)
from rig.cli.output import create_console, exit_on_error, write_json
from rig.errors import RigError
from rig.experiments.stress_parameters import STRESS_PARAMETERS
from rig.outputs import check_output

app = typer.Typer()


@app.command("shrink")
@exit_on_error()
def shrink_failure(
    run: RunId,
    scenario: Annotated[str, Argument(help="A scenario that failed in the run.")],
    suite: SuiteOverride = None,
    agent: AgentUrl = None,
    max_calls: MaxCalls = 60,
    concurrency: Concurrency = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The suite to write. Default: beside the original."),
    ] = None,
) -> None:
    """Reduce a failed call to a minimal scenario that still fails, and write it as a suite."""
    from rig.cli.job import ProgressDisplay, run_job
    from rig.experiments.search import shrink_failed_call
    from rig.experiments.shrink import render_single_scenario_suite
    from rig.report.call import shorten_path
    from rig.report.comparison import describe_shrink_result

    check_output(output, "suite")
    progress = ProgressDisplay(is_search=True)
    result, plan = run_job(
        lambda _: shrink_failed_call(
            run, scenario, max_calls, suite, agent=agent, concurrency=concurrency, observer=progress
        ),
        progress,
    )
    written_path = None
    if result.is_reproduced:
        path = output or _find_unused_path(plan.source.document.path, scenario)
        write_json(
            path, render_single_scenario_suite(result.scenario, plan.source, plan.options["agent"]).rstrip()
        )
        written_path = shorten_path(str(path.absolute()))
    create_console(output).print(describe_shrink_result(result, written_path))
    if result.outcome == "flaky":
        raise typer.Exit(1)
    raise typer.Exit(0 if result.is_reproduced else RigError.exit_code)


def _find_unused_path(suite: Path, scenario: str) -> Path:
    """Return a new path beside `suite`, so that the suite's relative paths stay valid."""
    stem = f"{suite.stem}.{re.sub(r'[^A-Za-z0-9_-]', '-', scenario)[:80]}.shrunk"
    paths = (suite.with_name(f"{stem}{number if number > 1 else ''}.yaml") for number in count(1))
    return next(path for path in paths if not path.exists())


@app.command("stress", context_settings={"allow_extra_args": True})
@exit_on_error()
def find_breaking_point(
    context: typer.Context,
    suite: SuitePath,
    knob: Annotated[
        str, Option(metavar="NAME", help=f"The parameter: {', '.join(STRESS_PARAMETERS)}.")
    ] = "snr_db",
    easy: Annotated[float | None, Option("--from", help="The easy end of the search.")] = None,
    hard: Annotated[float | None, Option("--to", help="The hard end of the search.")] = None,
    max_calls: MaxCalls = 60,
    agent: AgentUrl = None,
    only: Only = None,
    tag: Tags = None,
    seed: Seed = None,
    concurrency: Concurrency = None,
    no_transcribe: NoTranscribe = False,
    profile: Profile = None,
    json_path: JsonPath = None,
) -> None:
    """Search one stress parameter for the value at which the agent starts to fail."""
    import json

    from rig.cli.job import ProgressDisplay, run_job
    from rig.experiments.search import stress_suite
    from rig.report.comparison import describe_stress_result

    ids = get_scenario_ids(only, context)
    check_output(json_path, "stress")
    results = run_job(
        lambda progress: stress_suite(
            suite,
            knob,
            easy,
            hard,
            max_calls,
            agent=agent,
            only=ids,
            tags=tag or [],
            seed=seed,
            concurrency=concurrency,
            transcribe=not no_transcribe,
            profile=profile,
            observer=progress,
        ),
        ProgressDisplay(is_search=True),
    )
    write_json(json_path, json.dumps({"format": 1, "scenarios": list(map(asdict, results))}, indent=1))
    for result in results:
        create_console(json_path).print(describe_stress_result(result))
    if any(result.holds_at is None and result.fails_at is not None for result in results):
        raise typer.Exit(1)
    raise typer.Exit(0 if all(result.holds_at is not None for result in results) else RigError.exit_code)
