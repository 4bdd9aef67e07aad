"""`rig judge`, `calibrate` and `lint`: evaluation that calls no agent."""

from functools import partial
from pathlib import Path
from typing import Annotated, cast

import typer
from typer import Argument, Option

from rig.cli.options import (
    HtmlPath,
    JsonPath,
    JunitPath,
    MarkdownPath,
    Only,
    RunId,
    Verbose,
    get_scenario_ids,
)
from rig.cli.output import EXIT_CODES, create_console, exit_on_error, write_json
from rig.errors import BadInput
from rig.outputs import check_output

app = typer.Typer()


@app.command("judge", context_settings={"allow_extra_args": True})
@exit_on_error()
def reevaluate_run(
    context: typer.Context,
    run: RunId,
    suite: Annotated[
        Path | None, Option(metavar="FILE", help="Judge by this suite, instead of the one that ran.")
    ] = None,
    only: Only = None,
    json_path: JsonPath = None,
    junit: JunitPath = None,
    markdown: MarkdownPath = None,
    html: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Re-evaluate a stored run's calls, as a new run. No agent is called."""
    from rig.cli.job import OutputOptions, run_and_report
    from rig.experiments.reevaluation import judge_run_async

    if context.args and not only:
        raise BadInput(
            f"`rig judge` takes one run, but was also given {context.args[0]!r}. Use --suite or --only."
        )
    job = partial(judge_run_async, run, suite=suite, only=get_scenario_ids(only, context))
    outputs = OutputOptions(json_path, junit, markdown, verbose, html)
    raise typer.Exit(run_and_report(lambda progress: job(observer=progress), outputs))


@app.command("calibrate")
@exit_on_error()
def calibrate_judge(
    labels: Annotated[
        Path | None, Argument(metavar="[SET]", help="A YAML file of labelled calls. A set is built in.")
    ] = None,
    suite: Annotated[Path | None, Option(metavar="FILE", help="Measure this suite's judge.")] = None,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="Measure the model at this base URL.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="Measure the model of this name.")] = None,
    repeats: Annotated[
        int | None,
        Option(
            "--repeat",
            "--repeats",
            min=1,
            max=25,
            metavar="K",
            help="Judge each call K times, to measure stability (3).",
        ),
    ] = None,
    min_kappa: Annotated[
        float | None,
        Option(min=-1, max=1, metavar="X", help="Exit 1 unless each group's kappa reaches this."),
    ] = None,
    json_path: JsonPath = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Show every disagreement.")] = False,
) -> None:
    """Measure a judge's agreement with labelled calls."""
    from rig.cli.job import ProgressDisplay, run_job
    from rig.experiments.calibration import calibrate_async
    from rig.record.judgement import UNANSWERED
    from rig.report.comparison import describe_calibration

    check_output(json_path, "calibration")
    job = partial(calibrate_async, labels, suite=suite, url=url, model=model, repeats=repeats)
    result = run_job(lambda progress: job(observer=progress), ProgressDisplay())
    output = create_console(json_path)
    for part in describe_calibration(result, verbose=verbose):
        output.print(part)
    write_json(json_path, result.model_dump_json(indent=1))
    if result.failures or all(case.judged == UNANSWERED for case in result.cases):
        raise typer.Exit(EXIT_CODES["error"])
    if min_kappa is not None and (failing_groups := result.get_groups_below(min_kappa)):
        output.print(f"Kappa does not reach {min_kappa:g} for {', '.join(failing_groups)}.", style="bold red")
        raise typer.Exit(EXIT_CODES["fail"])


@app.command("lint")
@exit_on_error()
def lint_prompt(
    prompt: Annotated[Path, Argument(help="The prompt's file: Markdown, XML-tagged or plain.")],
    suite: Annotated[
        Path | None, Option(metavar="FILE", help="Check against this suite's tools, and use its judge.")
    ] = None,
    level: Annotated[
        str | None, Option(metavar="NAME", help="Stop after rules, surprisal, embeddings or judge.")
    ] = None,
    json_path: JsonPath = None,
    fail_over: Annotated[
        float | None, Option(metavar="X", help="Exit 1 if an axis scores over this, from 0 to 1.")
    ] = None,
) -> None:
    """Check a prompt for overload, dilution, conflict, ambiguity and repetition."""
    from rich.console import Console

    from rig.lint.linter import lint_text, read_prompt_file
    from rig.record.judgement import LintLevel
    from rig.report.comparison import describe_lint

    if fail_over is not None and not 0 <= fail_over <= 1:
        raise BadInput(f"--fail-over takes a score from 0 to 1, such as 0.5, but is {fail_over:g}.")
    text = read_prompt_file(prompt)
    if prompt.suffix.lower() in (".yaml", ".yml") and "\nscenarios:" in text:
        raise BadInput(f"{prompt} is a suite. Name the prompt's file, and add --suite {prompt}.")
    check_output(json_path, "lint", [prompt])
    with Console(stderr=True).status("Reading the prompt") as status:
        lint = lint_text(
            text,
            suite=suite,
            level=cast(LintLevel | None, level),
            name=str(prompt),
            on_level=lambda current_level: status.update(
                f"Level: {current_level}. A model is fetched the first time that it is used."
            ),
        )
    output = create_console(json_path)
    for line in describe_lint(lint, str(prompt), fail_over):
        output.print(line, soft_wrap=True)
    write_json(json_path, lint.model_dump_json(indent=1))
    raise typer.Exit(int(fail_over is not None and bool(lint.get_axes_above(fail_over))))
