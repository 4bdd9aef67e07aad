"""`rig gate` and `rig review`: the deploy decision, and the manual review of inconclusive phrases."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option
from typer.core import TyperCommand

from rig.cli.history import resolve_commit
from rig.cli.options import CommitFilter, JsonPath, LabelFilter, RunId, SuitePath
from rig.cli.output import EXIT_CODES, create_console, exit_on_error, print_lines, write_text
from rig.errors import BadInput, RigError, suggest_name
from rig.outputs import check_output, remove_output

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from rig.analysis.gate import Gate, ReviewItem
    from rig.config import GateMode
    from rig.record import Run
    from rig.record.call import AudioSegment, ReviewDecision
    from rig.store.store import Store


app = typer.Typer()

_PLAYERS = (["afplay"], ["paplay"], ["aplay", "-q"], ["ffplay", "-nodisp", "-autoexit", "-loglevel", "quiet"])
_DECISION_KEYS: dict[str, ReviewDecision] = {"s": "said", "n": "not_said"}
_PROMPT = "[s]aid, [n]ot said, [p]lay again, s[k]ip"


class _GateCommand(TyperCommand):
    """Removes an earlier `--json` result on a usage error, which is raised before `check_gate` runs."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        arguments = list(args)  # the parser consumes `args`
        try:
            return super().parse_args(ctx, args)
        except typer.Exit:  # `--help`
            raise
        except Exception:  # the class of a usage error depends on the typer version
            values = [value for name, value in pairwise(arguments) if name == "--json"]
            values += [item.removeprefix("--json=") for item in arguments if item.startswith("--json=")]
            for path in map(Path, values):
                with suppress(BadInput):  # `path` is not an earlier result of the gate
                    check_output(path, "gate")
                    remove_output(path)
            raise


@app.command("gate", cls=_GateCommand)
@exit_on_error()
def check_gate(
    suite: SuitePath,
    mode: Annotated[
        Literal["off", "warn", "block"] | None,
        Option(case_sensitive=False, help="Use this mode instead of the one in rig.toml."),
    ] = None,
    commit: CommitFilter = None,
    label: LabelFilter = None,
    profile: Annotated[str | None, Option(metavar="NAME", help="Only runs with this profile.")] = None,
    agent: Annotated[str | None, Option(metavar="URL", help="The URL that `rig run` was given.")] = None,
    any_version: Annotated[
        bool, Option("--any-version", help="Accept an earlier version's pass where this one has no result.")
    ] = False,
    json_path: JsonPath = None,
) -> None:
    """Decide from the stored runs whether the agent may deploy. Exits 1 if it failed, 2 if untested."""
    from rig.analysis.gate import Gate
    from rig.config import find_settings, read_settings
    from rig.report.formatting import sanitize_text
    from rig.suite.parser import pause_gc

    with pause_gc(freeze=True):
        check_output(json_path, "gate")
        # A gate that cannot run writes nothing, and must not leave an earlier "go".
        file_mode = remove_output(json_path) if json_path else None
        mode = mode or read_settings(find_settings() or find_settings(suite.parent)).gate.mode
        try:
            gate, lines = _evaluate_gate(suite, mode, commit, label, profile, agent, any_version)
        except (BadInput, RigError) as error:
            if mode == "block":
                raise
            gate = Gate(suite=suite.stem, agent="", transport="", mode=mode, decision="go", scenarios=[])
            gate.trouble = str(error)
            warning = f"GO, UNCHECKED: the gate could not look, and in mode `{mode}` it stops no deploy."
            lines = [sanitize_text(gate.trouble, "yellow"), sanitize_text(warning, "bold yellow")]
        if json_path:
            write_text(json_path, gate.model_dump_json(indent=1), file_mode)
        print_lines(lines, json_path)
    raise typer.Exit(gate.exit_code)


def _evaluate_gate(
    suite: Path,
    mode: GateMode,
    commit: str | None,
    label: str | None,
    profile: str | None,
    url: str | None,
    any_version: bool,
) -> tuple[Gate, list[Text]]:
    import shlex

    from rig.analysis.gate import Gate, build_history_key, evaluate_gate
    from rig.report.formatting import sanitize_text
    from rig.report.history import describe_gate
    from rig.store.store import Store
    from rig.suite.loader import load_suite

    for name, value in (("commit", commit), ("label", label), ("profile", profile)):
        if value == "":  # an unset shell variable must not remove the filter
            raise BadInput(f"--{name} is empty. Give it a value, or drop it.")
    agent = None
    if url:
        from rig.api import get_agent_overrides  # imports the runner, which the gate otherwise avoids

        agent = get_agent_overrides({"agent": url})
    source = load_suite(suite, agent)
    if profile and profile not in (profiles := list(source.suite.profiles)):
        hint = suggest_name(profile, profiles) if profiles else "Add it under `profiles:`."
        raise BadInput(f"{suite}: there is no profile {profile!r}. {hint}")
    if mode == "off":
        history_key, name = build_history_key(source), source.suite.name
        gate = Gate(
            suite=name,
            agent=history_key.agent,
            transport=history_key.transport,
            mode=mode,
            decision="go",
            scenarios=[],
        )
        return gate, [sanitize_text("The gate is off: runs only inform.")]
    with closing(Store()) as store:
        history_key = build_history_key(
            source, profile, commit and resolve_commit(store, commit, source.directory), label
        )
        gate = evaluate_gate(store, source, mode, history_key, any_version=any_version)
    options = {"--profile": profile, "--label": label, "--agent": url and "URL"}
    option_words = (word for name, value in options.items() if value for word in (name, value))
    run_command = shlex.join(["rig", "run", str(suite), *option_words])  # a run without them would not count
    return gate, list(describe_gate(gate, history_key, store.location, run_command))


@app.command("review")
@exit_on_error()
def review_phrases(
    run: RunId = "last",
    said: Annotated[
        list[int] | None, Option(metavar="NUMBER", help="Record that the agent said this phrase.")
    ] = None,
    not_said: Annotated[
        list[int] | None, Option(metavar="NUMBER", help="Record that the agent did not say this phrase.")
    ] = None,
) -> None:
    """Review a run's inconclusive forbidden phrases by ear. The exit code follows the new verdict."""
    raise typer.Exit(_review_run(run, said or [], not_said or []))


def _review_run(run_name: str, said: list[int], not_said: list[int]) -> int:
    """Return the exit code of the run's verdict after the review."""
    from rig.analysis.gate import list_review_items, select_review_item, store_decision
    from rig.store.store import Store

    if conflicts := sorted(set(said) & set(not_said)):
        raise BadInput(f"phrase {conflicts[0]} is in both --said and --not-said. Remove one.")
    output = create_console()
    with closing(Store()) as store:
        run = store.load(store.resolve_run_id(run_name))
        items = list_review_items(run.calls)
        decisions: dict[int, ReviewDecision] = dict.fromkeys(said, "said")
        decisions |= dict.fromkeys(not_said, "not_said")
        selected = [(select_review_item(items, number, run.id), decisions[number]) for number in decisions]
        for item, decision in selected:
            store_decision(store, item.call.id, item.expectation_index, decision)
        if not selected and sys.stdin.isatty() and any(not item.review.decision for item in items):
            _review_interactively(store, items, output)
            output.print()
        run = store.load(run.id)
    for line in _describe_review(run):
        output.print(line, soft_wrap=True)
    return EXIT_CODES[run.verdict]


def _review_interactively(store: Store, items: list[ReviewItem], output: Console) -> None:
    from rig.analysis.gate import store_decision
    from rig.report.formatting import sanitize_text

    for number, item in enumerate(items, 1):
        if item.review.decision:
            continue
        for line in _describe_item(number, item):
            output.print(line, soft_wrap=True)
        key = "p"
        while key not in (*_DECISION_KEYS, "k"):
            if key == "p" and not all(_play_segment(item, segment) for segment in item.review.segments):
                output.print(
                    sanitize_text("   Playback failed. Open the file above, or use `rig serve`.", "yellow")
                )
            try:
                key = typer.prompt(f"   {_PROMPT}").strip().lower()
            except typer.Abort:
                raise KeyboardInterrupt from None
        if decision := _DECISION_KEYS.get(key):
            store_decision(store, item.call.id, item.expectation_index, decision)


def _play_segment(item: ReviewItem, segment: AudioSegment) -> bool:
    """Return whether a system audio player played `segment`."""
    from tempfile import TemporaryDirectory

    import soundfile

    players = [player for player in _PLAYERS if shutil.which(player[0])]
    if not (players and item.call.audio):
        return False
    with TemporaryDirectory(prefix="rig-review-") as directory:
        if not (path := item.get_clip_path(segment)):
            path = Path(directory, "reply.wav")
            try:
                rate = soundfile.info(item.call.audio).samplerate
                start, stop = (time_ms * rate // 1000 for time_ms in (segment.start_ms, segment.end_ms))
                samples, _ = soundfile.read(item.call.audio, start=start, stop=stop, always_2d=True)
                soundfile.write(path, samples[:, -1], rate)
            except soundfile.SoundFileError:
                return False
        return any(
            subprocess.run([*player, path], stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
            for player in players
        )


def _describe_review(run: Run) -> Iterator[Text]:
    from rig.analysis.gate import list_review_items
    from rig.report.formatting import format_count, render_badge, sanitize_text

    items = list_review_items(run.calls)
    for number, item in enumerate(items, 1):
        yield from _describe_item(number, item)
    pending_count = sum(not item.review.decision for item in items)
    status = f"{format_count(len(items), 'inconclusive phrase')}, {pending_count:,} to review"
    yield render_badge(run.verdict) + sanitize_text(f" run {run.id}: {status}")
    if pending_count:
        yield sanitize_text(f"Listen, then record each: rig review {run.id} --said NUMBER --not-said NUMBER")


def _describe_item(number: int, item: ReviewItem) -> Iterator[Text]:
    from rig.report.formatting import sanitize_text

    decision = (item.review.decision or "not reviewed").replace("_", " ")
    heading = sanitize_text(f"{number}. {item.call.scenario}: {item.expectation.expected}", "bold")
    yield heading + sanitize_text(f"  {decision}  ") + sanitize_text(item.call.id, "dim")
    for segment in item.review.segments:
        time_range = f"{segment.start_ms / 1000:.1f} s to {segment.end_ms / 1000:.1f} s"
        recording = item.call.audio and f"{item.call.audio}, {time_range}"
        yield sanitize_text(f"   transcript  {item.get_transcript(segment)}")
        yield sanitize_text(
            f"   audio       {item.get_clip_path(segment) or recording or 'not on this machine'}"
        )
