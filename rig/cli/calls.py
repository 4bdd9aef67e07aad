"""`rig run`, `rerun`, `personas` and `load`: the commands that call the agent of a suite."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rig.cli.options import (
    AgentUrl,
    Cluster,
    Concurrency,
    HtmlPath,
    JsonPath,
    JunitPath,
    Label,
    MarkdownPath,
    NoTranscribe,
    Only,
    Profile,
    Repeat,
    RunId,
    Seed,
    SuiteOverride,
    SuitePath,
    Tags,
    Verbose,
    get_scenario_ids,
)
from rig.cli.output import create_console, exit_on_error
from rig.errors import BadInput, RigError

app = typer.Typer()

_load_option = partial(Option, rich_help_panel="The load", show_default=False)
_limit_option = partial(Option, rich_help_panel="Limits", show_default=False)
_sample_option = partial(Option, rich_help_panel="The sample", show_default=False, metavar="SHARE")


@app.command("run", context_settings={"allow_extra_args": True})
@exit_on_error()
def run_suite(
    context: typer.Context,
    suite: Annotated[Path | None, Argument(help="A suite's YAML file.", show_default=False)] = None,
    agent: AgentUrl = None,
    only: Only = None,
    tag: Tags = None,
    seed: Seed = None,
    repeat: Repeat = None,
    concurrency: Concurrency = None,
    cluster: Cluster = None,
    no_transcribe: NoTranscribe = False,
    profile: Profile = None,
    label: Label = None,
    failed: Annotated[
        bool, Option("--failed", help="Only the scenarios that last failed, or gave no result.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Finish an interrupted run: the newest, or the one whose id follows.")
    ] = False,
    json_path: JsonPath = None,
    junit: JunitPath = None,
    markdown: MarkdownPath = None,
    html: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Run a suite's scenarios against the agent, and judge the calls."""
    from rig.api import NothingFailedError, resume_async, run_suite_async
    from rig.cli.job import OutputOptions, run_and_report

    if resume:
        if only or tag or seed is not None or repeat or no_transcribe or profile or label or failed:
            raise BadInput("--resume reuses the run's options. Give it only --agent or --concurrency.")
        job = partial(resume_async, *_parse_resume_arguments(suite, context.args))
    elif suite:
        job = partial(
            run_suite_async,
            suite,
            only=get_scenario_ids(only, context),
            tags=tag or [],
            seed=seed,
            repeat=repeat,
            transcribe=not no_transcribe,
            profile=profile,
            label=label,
            failed=failed,
        )
    else:
        raise BadInput(
            "SUITE is missing: name a suite's YAML file, as in `rig run suite.yaml`. `rig init` writes one."
        )
    job = partial(job, agent=agent, concurrency=concurrency, cluster=cluster)
    outputs = OutputOptions(json_path, junit, markdown, verbose, html)
    try:
        raise typer.Exit(run_and_report(lambda progress: job(observer=progress), outputs))
    except NothingFailedError as error:
        typer.echo(error, err=True)


def _parse_resume_arguments(first: Path | None, others: list[str]) -> tuple[str | None, Path | None]:
    """Return the run id and the suite path. `--resume` takes either, both or neither."""
    names = [str(first), *others] if first else []
    suites = [Path(name) for name in names if Path(name).suffix or Path(name).is_file()]
    ids = [name for name in names if Path(name) not in suites]
    if len(suites) > 1 or len(ids) > 1:
        raise BadInput("--resume finishes one run. Name one id, or one suite.")
    return next(iter(ids), None), next(iter(suites), None)


@app.command("rerun")
@exit_on_error()
def rerun_calls(
    run: RunId,
    scenario: Annotated[str | None, Argument(help="Only this scenario's calls.")] = None,
    suite: SuiteOverride = None,
    agent: AgentUrl = None,
    concurrency: Concurrency = None,
    label: Label = None,
    json_path: JsonPath = None,
    junit: JunitPath = None,
    markdown: MarkdownPath = None,
    html: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Repeat a stored run's calls with the same audio, edits and stub faults."""
    from rig.api import rerun_async
    from rig.cli.job import OutputOptions, run_and_report

    job = partial(rerun_async, run, scenario, suite, agent=agent, concurrency=concurrency, label=label)
    outputs = OutputOptions(json_path, junit, markdown, verbose, html)
    raise typer.Exit(run_and_report(lambda progress: job(observer=progress), outputs))


@app.command("personas")
@exit_on_error()
def generate_personas(
    suite: SuitePath,
    count: Annotated[
        int | None,
        Option(metavar="N", min=1, max=120, help="The total number of personas. 6 on the first run."),
    ] = None,
) -> None:
    """Generate personas from the agent's prompt into the suite, or regenerate the stale ones."""
    from rig.cli.job import ProgressDisplay, run_job
    from rig.experiments.personas import write_personas
    from rig.report.call import render_key_values

    result = run_job(lambda progress: write_personas(suite, count, progress), ProgressDisplay())
    create_console().print(
        render_key_values(
            *(("added", f"{name}: {persona.goal}") for name, persona in result.added.items()),
            *(("renewed", f"{name}: {persona.goal}") for name, persona in result.renewed.items()),
            ("up to date", ", ".join(result.fresh)),
            *(("kept", f"{name}: its prompt has changed, but it was edited") for name in result.edited),
            *(("failed", f"{name}: {cause}") for name, cause in result.failed.items()),
            ("written", str(suite) if result.added or result.renewed else None),
        )
    )
    if result.failed:
        total = sum(map(len, vars(result).values()))
        raise RigError(f"{len(result.failed)} could not be made. `--count {total}` retries those personas.")


@app.command("load", context_settings={"allow_extra_args": True})
@exit_on_error()
def run_load_test(
    context: typer.Context,
    suite: SuitePath,
    calls: Annotated[
        int | None, _load_option(metavar="N", help="Ramp to this many concurrent calls.")
    ] = None,
    rate: Annotated[
        float | None, _load_option(metavar="N", help="Or to this many new calls a second.")
    ] = None,
    ramp: Annotated[float | None, _load_option(metavar="SECONDS", help="Ramp duration (60).")] = None,
    hold: Annotated[float | None, _load_option(metavar="SECONDS", help="Duration at full load (60).")] = None,
    spike: Annotated[float | None, _load_option(metavar="N", help="Jump to this load in mid-hold.")] = None,
    spike_for: Annotated[float | None, _load_option(metavar="SECONDS", help="Spike duration (20).")] = None,
    latency_p50_ms: Annotated[int | None, _limit_option(metavar="MS", help="Fail above this median.")] = None,
    latency_p95_ms: Annotated[int | None, _limit_option(metavar="MS", help="Fail above this p95.")] = None,
    latency_p99_ms: Annotated[int | None, _limit_option(metavar="MS", help="Fail above this p99.")] = None,
    failure_rate: Annotated[
        float | None,
        _limit_option(metavar="SHARE", help="Fail above this fraction of failed calls, e.g. 0.01 (0)."),
    ] = None,
    transcribe: Annotated[
        float | None, _sample_option(help="Transcribe this fraction of calls (0.05).")
    ] = None,
    keep_audio: Annotated[
        float | None, _sample_option(help="Record this fraction and every failure (0.05).")
    ] = None,
    agent: AgentUrl = None,
    only: Only = None,
    tag: Tags = None,
    seed: Seed = None,
    profile: Profile = None,
    label: Label = None,
    cluster: Cluster = None,
    json_path: JsonPath = None,
    junit: JunitPath = None,
    markdown: MarkdownPath = None,
    html: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Measure how many concurrent calls the agent handles before it slows down or fails."""
    from rig.cli.job import OutputOptions, run_and_report
    from rig.loadtest.api import run_load_async

    job = partial(
        run_load_async,
        suite,
        calls=calls,
        rate=rate,
        ramp_s=ramp,
        hold_s=hold,
        spike=spike,
        spike_s=spike_for,
        latency_p50_ms=latency_p50_ms,
        latency_p95_ms=latency_p95_ms,
        latency_p99_ms=latency_p99_ms,
        failure_rate=failure_rate,
        transcribe=transcribe,
        keep_audio=keep_audio,
        agent=agent,
        only=get_scenario_ids(only, context),
        tags=tag or [],
        seed=seed,
        profile=profile,
        label=label,
        cluster=cluster,
    )
    outputs = OutputOptions(json_path, junit, markdown, verbose, html)
    raise typer.Exit(run_and_report(lambda progress: job(observer=progress), outputs))
