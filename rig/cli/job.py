"""Running an async job from a command: progress display, signals, output files and the exit code.

This module imports the runner, so commands import it inside their functions.
"""

import asyncio
import signal
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Literal

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from rig.api import NothingFailedError
from rig.cli.output import EXIT_CODES, create_console, write_html, write_text
from rig.errors import BadInput, RigError
from rig.observer import Observer
from rig.outputs import check_outputs, is_step_summary, remove_output
from rig.report.formatting import SPEAKER_STYLES, sanitize_text
from rig.workers.process import HIGH_CONCURRENCY, lower_priority

if TYPE_CHECKING:
    from rig.record import Call, Run
    from rig.record.metrics import LoadResult

_LOG_INTERVAL_S = 5


class ProgressDisplay(Observer):
    """Progress on stderr: a transient live display on a terminal, and appended lines elsewhere."""

    def __init__(self, *, is_search: bool = False) -> None:
        self._is_search = is_search
        self.run: Run | None = None
        self._console = Console(stderr=True)
        self._spinner = Spinner("dots")
        self._status = "Reading the suite"
        self._conversation: deque[Text] = deque(maxlen=12)
        self._last_source = ("", "")
        self._call_labels: dict[str, str] = {}
        self._total = self._started_count = 0
        self._total_suffix = ""
        self._is_sequential = True
        self._verdicts: Counter[str] = Counter()
        self._load: list[RenderableType] = []
        self._last_log_s = -float("inf")
        self.display = Live(
            console=self._console, get_renderable=self._render_display, transient=True, refresh_per_second=4
        )

    def preparing(self, what: str) -> None:
        is_persistent = what.startswith("Fetching") or (self._is_search and what.startswith("Trying"))
        if is_persistent and self._console.is_terminal:
            self._console.print(sanitize_text(what))
        self._set_status(what, always_log=what.partition(":")[0] != self._status.partition(":")[0])

    def calls_begin(self, total: int, concurrency: int) -> None:
        is_growing = 0 < self._total < total  # a search does not know its total in advance
        self._total_suffix = "" if is_growing else f" of {max(total, self._total)}"
        self._total, self._is_sequential = max(total, self._total), concurrency == 1
        if concurrency >= HIGH_CONCURRENCY:
            lower_priority()  # not earlier, or the workers and the agent would inherit the lower priority

    def call_began(self, call_id: str, scenario: str) -> None:
        self._started_count += 1
        if self._is_sequential:
            self._conversation.clear()
            self._call_labels[call_id] = f"{self._started_count} {scenario}"
            self._set_status(f"Call {self._started_count}{self._total_suffix}: {scenario}", always_log=True)
        else:
            self._show_counts()

    def spoke(self, call_id: str, speaker: Literal["caller", "agent"], text: str) -> None:
        if not self._is_sequential:
            return
        if speaker == "agent" and self._last_source == (call_id, speaker) and self._conversation:
            self._conversation.pop()
        self._last_source = (call_id, speaker)
        # A transcript can arrive after the next call has begun, so each line names its own call.
        label = sanitize_text(f"  [{self._call_labels.get(call_id, call_id)}] ", "dim")
        self._conversation.append(
            Text.assemble(label, (f"{speaker:8}", SPEAKER_STYLES[speaker]), sanitize_text(text))
        )
        if not self._is_search:
            self._log_line(self._conversation[-1])

    def call_ended(self, call: Call) -> None:
        self._verdicts[call.verdict] += 1
        if not self._is_sequential:
            self._show_counts()
        if self._is_search or (self._is_sequential and self._verdicts.total() < self._total):
            from rig.report.call import render_call_headline

            self._console.print(render_call_headline(call))

    def load_measured(self, so_far: LoadResult) -> None:
        from rig.report.run import build_concurrency_table, format_load_status

        self._load = [build_concurrency_table(so_far)] if so_far.levels else []
        self._load += [sanitize_text(so_far.conclusion)] if so_far.knee else []
        self._set_status(format_load_status(so_far))

    def run_ended(self, run: Run) -> None:
        self.run = run

    def _show_counts(self) -> None:
        if not self._total:  # a load test has no fixed call count
            return
        verdict_summary = "".join(f", {count} {verdict}" for verdict, count in sorted(self._verdicts.items()))
        finished_count = self._verdicts.total()
        self._set_status(
            f"{finished_count} of {self._total} calls done{verdict_summary}; "
            f"{self._started_count - finished_count} under way"
        )

    def _set_status(self, status: str, *, always_log: bool = False) -> None:
        self._status = status
        if always_log or monotonic() - self._last_log_s > _LOG_INTERVAL_S:
            self._last_log_s = monotonic()
            self._log_line(sanitize_text(status))

    def _log_line(self, line: Text) -> None:
        if not self._console.is_terminal:
            self._console.print(line, soft_wrap=True)

    def _render_display(self) -> RenderableType:
        if not self._console.is_terminal:
            return ""
        self._spinner.update(text=sanitize_text(self._status))
        return Group(self._spinner, *list(self._conversation), *self._load)


class SweepProgress(ProgressDisplay):
    def __init__(self, total_calls: int) -> None:
        super().__init__(is_search=True)
        self._total_calls = total_calls

    def calls_begin(self, total: int, concurrency: int) -> None:
        """Count calls over the whole sweep, although each point is a separate run."""
        super().calls_begin(self._total_calls, concurrency)


@dataclass(frozen=True)
class OutputOptions:
    json: Path | None = None
    junit: Path | None = None
    markdown: Path | None = None
    verbose: bool = False
    html: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.json, self.junit, self.markdown, self.html) if path]


def run_and_report(
    job: Callable[[ProgressDisplay], Awaitable[Run]], outputs: OutputOptions, inputs: Iterable[Path] = ()
) -> int:
    """Run `job`, write its outputs, and return the exit code.

    An interrupted run is reported too. An output path that is also in `inputs` is rejected.
    """
    check_outputs(
        (outputs.json, "run"),
        (outputs.junit, "junit"),
        (outputs.markdown, "markdown"),
        (outputs.html, "html"),
        inputs=inputs,
    )
    file_modes = {path: remove_output(path) for path in outputs.paths}
    progress, error_message = ProgressDisplay(), None
    try:
        return EXIT_CODES[run_job(job, progress).verdict]
    except NothingFailedError:
        raise
    except (BadInput, RigError) as error:
        error_message = str(error)
        raise
    except KeyboardInterrupt:
        error_message = "The command was stopped."
        raise
    except Exception:
        error_message = "There was a fault in voicerig itself. The command's output has it."
        raise
    finally:
        _write_outputs(progress.run, error_message, outputs, file_modes)


def _write_outputs(
    run: Run | None, error_message: str | None, outputs: OutputOptions, file_modes: dict[Path, int | None]
) -> None:
    """Write the CI files even if `run` is None, so that CI never shows those of an earlier run."""
    with ExitStack() as stack:  # runs every callback, in reverse order, even if one raises
        if run:
            stack.callback(_print_summary, run, outputs)
        if outputs.html:
            stack.callback(write_html, outputs.html, run, error_message, file_modes[outputs.html])
        if outputs.markdown:
            stack.callback(
                _write_markdown, outputs.markdown, run, error_message, file_modes[outputs.markdown]
            )
        if outputs.junit:
            stack.callback(_write_junit, outputs.junit, run, error_message, file_modes[outputs.junit])
        if run and outputs.json:
            write_text(outputs.json, run.model_dump_json(indent=1), file_modes[outputs.json])


def _print_summary(run: Run, outputs: OutputOptions) -> None:
    from rig.report.run import summarize_run

    output = create_console(*outputs.paths)
    for part in summarize_run(run, verbose=outputs.verbose):
        output.print(part)


def _write_junit(path: Path, run: Run | None, error_message: str | None, mode: int | None) -> None:
    from rig.report.ci import render_junit_xml

    write_text(path, render_junit_xml(run, error_message), mode)


def _write_markdown(path: Path, run: Run | None, error_message: str | None, mode: int | None) -> None:
    from rig.report.ci import render_markdown_summary

    text = render_markdown_summary(run, error_message)
    write_text(path, f"\n{text}" if is_step_summary(path) else text, mode)


def run_job[Result](job: Callable[[ProgressDisplay], Awaitable[Result]], progress: ProgressDisplay) -> Result:
    """Run `job` with a progress display. SIGTERM and SIGHUP, as from a cancelled CI job, act like Ctrl-C."""

    async def run() -> Result:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await job(progress)

    try:
        with progress.display:
            return asyncio.run(run())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
