"""`rig demo`, `checkup`, `init`, `doctor` and `schema`: the commands that need no suite."""

import platform
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rig.cli.options import Concurrency, HtmlPath, JsonPath, Only, get_scenario_ids
from rig.cli.output import EXIT_CODES, create_console, exit_on_error, write_html, write_json
from rig.demo.settings import FAULTS
from rig.errors import BadInput, RigError, suggest_name
from rig.outputs import OutputKind, check_output, check_outputs, is_stream, write_output

if TYPE_CHECKING:
    from rich.console import RenderableType

    from rig.diagnostics.report_card import ReportCardRow
    from rig.record import Run


app = typer.Typer()

Transport = Annotated[
    str | None, Option(help="The agent's transport. twilio by default, or sip for a sip: URL.")
]

DEMO_SUITE = Path(__file__).parent.parent / "demo" / "suite.yaml"
SCHEMA_FILE = "suite.schema.json"
TIMING_TOLERANCE_MS = 5

_GRADE_LABELS = {
    "pass": "good",
    "warn": "to look at",
    "fail": "failed",
    "error": "with errors",
    "untested": "not tested",
}
_STARTER_SUITE = """\
# yaml-language-server: $schema={schema}
agent:
  transport: {transport}
  url: {url}
  # command: python bot.py    # to have the rig start and stop the agent
scenarios:
  - id: first-call
    turns:
      - say: Hello. Please tell me everything that you can help me with.
        # expect: [{{says: a phrase from its reply}}]
      - say: Sorry, wait. What are your opening hours?
        interrupt_after_ms: 800
      - say: Thank you, goodbye.
    expect:
      - latency_p95_ms: 2500
      - barge_in_stop_ms: 1000
"""


@app.command("demo")
@exit_on_error()
def run_demo(
    fault: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"Inject a fault: {', '.join(FAULTS)}.")
    ] = None,
    json_path: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Start the bundled pipecat agent, call it, and show the result."""
    from rig.api import run_suite_async
    from rig.cli.job import OutputOptions, run_and_report
    from rig.demo.services import VOICE
    from rig.speech.voices import locate_voice

    faults = fault or []
    for name in faults:
        if name not in FAULTS:
            raise BadInput(f"the demo agent has no fault named {name!r}. {suggest_name(name, list(FAULTS))}")
        print(f"The demo agent {FAULTS[name]}.", file=sys.stderr)
    locate_voice(VOICE)  # download here: inside the agent, a failed download would count as its failure
    agent = build_demo_agent_settings(faults)
    outputs = OutputOptions(json_path, html=html)
    raise typer.Exit(
        run_and_report(lambda progress: run_suite_async(DEMO_SUITE, agent=agent, observer=progress), outputs)
    )


def build_demo_agent_settings(faults: list[str]) -> dict[str, object]:
    """The `agent` settings that start the demo agent on a free port."""
    from rig.workers.agent_process import find_free_port

    port = find_free_port()
    command = [sys.executable, "-P", "-m", "rig.demo.agent", "--host", "127.0.0.1", "--port", str(port)]
    return {"url": f"ws://127.0.0.1:{port}/ws", "command": command + [f"--fault={fault}" for fault in faults]}


@app.command("checkup", context_settings={"allow_extra_args": True})
@exit_on_error()
def run_checkup(
    context: typer.Context,
    url: Annotated[str, Argument(help="The agent's URL, or a suite from --write.")],
    transport: Transport = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="An `agent` setting, such as rest_port=8099. Repeatable."),
    ] = None,
    only: Only = None,
    long: Annotated[bool, Option("--long", help="Add a call of twenty turns.")] = False,
    concurrency: Concurrency = None,
    write: Annotated[
        Path | None, Option(metavar="FILE", help="Write the suite here to edit it, and make no call.")
    ] = None,
    json_path: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Test an agent's turn-taking and audio without a suite, and print a report card."""
    from rig.cli.job import ProgressDisplay, run_job
    from rig.diagnostics.checkup import SUITE, parse_agent_settings, resolve_agent_settings, run_checkup
    from rig.diagnostics.report_card import build_report_card
    from rig.suite.agent import select_transport_name

    settings = parse_agent_settings(assignments or [], substitutes_variables=not write)
    transport = transport or settings.pop("transport", None)
    if write:
        _write_checkup_suite(url, transport, resolve_agent_settings(settings, write), write)
        typer.echo(f"Wrote {write}. Edit it, then: rig checkup {write}")
        return
    ids = get_scenario_ids(only, context)
    check_outputs((json_path, "run"), (html, "html"))
    if concurrency is not None and concurrency < 1:
        raise BadInput(f"concurrency is {concurrency}. Make it 1 or more.")
    path, agent = Path(url), {"transport": transport} if transport else {}
    if path.suffix not in (".yaml", ".yml"):
        validate_agent(url, select_transport_name(url, transport))
        path, agent = SUITE, {"url": url, "transport": select_transport_name(url, transport)}
    agent = resolve_agent_settings(settings, path) | agent
    run, suite, unselected = run_job(
        lambda progress: run_checkup(path, agent, ids, long, concurrency or 1, progress),
        ProgressDisplay(is_search=True),
    )
    write_json(json_path, run.model_dump_json(indent=1))
    if html:
        write_html(html, run)
    output = create_console(json_path, html)
    for part in _render_report_card(list(build_report_card(run, suite, unselected)), run):
        output.print(part)
    raise typer.Exit(EXIT_CODES[run.verdict])


def _write_checkup_suite(url: str, transport: str | None, settings: dict[str, Any], path: Path) -> None:
    from rig.diagnostics.checkup import SUITE
    from rig.suite.agent import select_transport_name
    from rig.suite.writer import emit_block, to_json_data

    validate_agent(url, select_transport_name(url, transport))
    agent = (
        emit_block(
            {
                "agent": to_json_data(
                    settings | {"transport": select_transport_name(url, transport), "url": url}
                )
            }
        )
        + "\n"
    )
    before, _, after = SUITE.read_text().partition("agent:\n")
    write_new_file(path, before + agent + after[after.index("expect:") :])


def _render_report_card(rows: Sequence[ReportCardRow], run: Run) -> Iterator[RenderableType]:
    from rich.table import Table
    from rich.text import Text

    from rig.report.call import render_key_values, shorten_path
    from rig.report.formatting import format_timecode, render_badge, sanitize_text
    from rig.report.run import build_run_metric_rows

    card = Table.grid(padding=(0, 2))
    for no_wrap in (True, False, False):
        card.add_column(no_wrap=no_wrap)
    for row in rows:
        grade = Text("-", "dim") if row.grade == "untested" else render_badge(row.grade)
        remark = f"not tested: {row.remark}" if row.grade == "untested" else row.remark
        card.add_row(
            grade, sanitize_text(row.title, "bold"), sanitize_text(remark, "" if row.evidence else "dim")
        )
    yield from ("", card, "")
    for row in rows:
        if row.evidence and row.evidence[0].audio and row.evidence[1].kind != "rig_slipped":
            call, finding = row.evidence
            time_suffix = f" at {format_timecode(finding.at_ms)}" if finding.at_ms is not None else ""
            yield Text.assemble(
                sanitize_text(row.title, "bold"), sanitize_text(f" ({call.scenario}: {finding.kind})", "dim")
            )
            yield render_key_values(
                ("usually", finding.usual_cause), ("listen", f"{shorten_path(call.audio or '')}{time_suffix}")
            )
            yield ""
    advice = (f"{row.remark} {row.evidence and row.evidence[1].usual_cause}" for row in rows)
    if any("`agent" in text or "`codec" in text for text in advice):
        yield from (Text("To change an `agent` setting, add --set NAME=VALUE.", "dim"), "")
    grades = Counter[str](row.grade for row in rows)
    summary = ", ".join(f"{grades[grade]} {label}" for grade, label in _GRADE_LABELS.items() if grades[grade])
    yield Text.assemble(render_badge(run.verdict), " ", sanitize_text("checkup", "bold"), f": {summary}")
    yield render_key_values(*build_run_metric_rows(run), ("run", run.id))


@app.command("init")
@exit_on_error()
def init_suite(
    url: Annotated[
        str, Argument(help="The agent's websocket, webhook or SIP URL.")
    ] = "ws://127.0.0.1:7860/ws",
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The suite to write.")] = Path(
        "suite.yaml"
    ),
    transport: Transport = None,
) -> None:
    """Write a starter suite for an agent's URL."""
    write_starter_suite(url, transport, output)
    typer.echo(f"Wrote {output}. Start your agent, then: rig run {output}")


def write_starter_suite(url: str, transport: str | None, path: Path) -> None:
    import json

    from rig.suite.agent import select_transport_name
    from rig.suite.reference import build_suite_schema

    transport = select_transport_name(url, transport)
    validate_agent(url, transport)
    schema_path = None if is_stream(path) else path.parent / SCHEMA_FILE
    check_outputs((path, "suite"), (schema_path, "schema"))
    write_new_file(path, _STARTER_SUITE.format(schema=SCHEMA_FILE, transport=transport, url=url))
    if schema_path:
        write_new_file(schema_path, json.dumps(build_suite_schema(), indent=1) + "\n", "schema")


def validate_agent(url: str, transport: str) -> None:
    from rig.runner.preflight import validate_agent
    from rig.suite.agent import Agent

    for _, error_message in validate_agent(Agent.model_construct(url=url, transport=transport)):
        raise BadInput(error_message)


def write_new_file(path: Path, text: str, kind: OutputKind = "suite") -> None:
    check_output(path, kind)
    try:
        write_output(path, text.encode())
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}. Name another file.") from error


@app.command("doctor")
@exit_on_error()
def run_doctor(
    calls: Annotated[int, Option(min=1, max=2000, metavar="N", help="The number of concurrent calls.")] = 10,
) -> None:
    """Check the installation, and measure the rig's own timing error on this machine."""
    from importlib.metadata import version
    from tempfile import TemporaryDirectory

    from rich.console import Console
    from rich.text import Text

    from rig.api import run_suite_async
    from rig.cli.job import ProgressDisplay, run_job
    from rig.diagnostics.doctor import REPLIES, compute_errors, synthesize_replies, write_suite
    from rig.diagnostics.ground_truth import ReferenceAgentConfig
    from rig.model_cache import get_cache_directory
    from rig.report.formatting import format_count, sanitize_text
    from rig.speech.analysis import RecognizerConfig, transcribe_clip
    from rig.speech.tts import synthesize
    from rig.speech.voices import choose_voice
    from rig.speech.whisper_models import locate_whisper
    from rig.stats import compute_percentile
    from rig.store.store import Store
    from rig.text.matching import contains_phrase

    console = Console(highlight=False, soft_wrap=True)
    check_results = []

    def print_check(passed: bool, label: str, detail: str) -> None:
        check_results.append(passed)
        console.print(
            Text.assemble(("✓ ", "green") if passed else ("✗ ", "red"), f"{label:10}", sanitize_text(detail))
        )

    print_check(True, "versions", f"voicerig {version('voicerig')}, Python {platform.python_version()}")
    with closing(Store()) as store:
        print_check(True, "store", f"{store.home}, with {format_count(len(store.run_ids()), 'run')}")
    voice = choose_voice("en", None)
    with console.status("Loading the speech models; the first time, they are downloaded"):
        transcript = (
            transcribe_clip(
                RecognizerConfig(locate_whisper()), synthesize(REPLIES[2], voice).resample(8000), "en"
            )
            or ""
        )
        agent_config = ReferenceAgentConfig(
            8000, synthesize_replies([voice], 8000), 0.7, 0.3, paced=False, bed=None, greets=False
        )
    print_check(
        contains_phrase(transcript, "how many people", "en"),
        "speech",
        f"{voice} spoke, and Whisper heard {transcript!r}",
    )
    print_check(True, "cache", str(get_cache_directory()))

    progress = ProgressDisplay()
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        suite = write_suite(directory, agent_config, repeat=calls, concurrency=calls)
        job = run_suite_async(suite, transcribe=False, home=directory / "home", observer=progress)
        run = run_job(lambda _: job, progress)
        errors = compute_errors(run, directory, agent_config)

    first_finding = next((finding.message for call in run.calls for finding in call.findings), "")
    call_summary = f"{format_count(calls, 'call')} at once to an agent of known delay. {first_finding}"
    print_check(run.verdict == "pass" and not errors.unmatched_count, "calls", call_summary.strip())
    for name, errors_ms in (("latency", errors.latency_ms), ("stop time", errors.stop_ms)):
        if absolute_errors_ms := [abs(error) for error in errors_ms]:
            p50, p95 = compute_percentile(absolute_errors_ms, 50), compute_percentile(absolute_errors_ms, 95)
            print_check(
                p95 <= TIMING_TOLERANCE_MS,
                name,
                f"off by {p50:.1f} ms at p50 and {p95:.1f} ms at p95, in {len(absolute_errors_ms)} figures",
            )
    if all(check_results):
        console.print(f"This machine times calls to within {TIMING_TOLERANCE_MS} ms.")
        return
    console.print(
        "Figures from this machine are less exact than they should be. Stop other work, or make fewer calls."
    )
    raise typer.Exit(RigError.exit_code)


@app.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of a suite, for editors."""
    import json

    from rig.suite.reference import build_suite_schema

    typer.echo(json.dumps(build_suite_schema(), indent=1))
