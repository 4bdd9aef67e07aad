"""A suite file as pytest tests, one per scenario. The selected scenarios of a file form one run."""

import asyncio
import hashlib
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import pytest
from filelock import FileLock
from pydantic import TypeAdapter

from rig.api import RunOptions, plan_suite, run_plan_async
from rig.errors import BadInput, RigError
from rig.judge.scoring import compute_scenario_results
from rig.observer import Observer
from rig.pytest_plugin import RUN_PROPERTY
from rig.pytest_plugin.fixture import fail_test, report_outcome
from rig.record import Call
from rig.report.ci import ScenarioOutcome, get_scenario_outcomes
from rig.report.formatting import sanitize_text
from rig.runner.plan import Plan

StoredOutcome = tuple[str, ScenarioOutcome] | str
"""A run id and a scenario's outcome, or an error message."""
_STORED_OUTCOME_ADAPTER: TypeAdapter[StoredOutcome] = TypeAdapter(StoredOutcome)


class Batch(Protocol):
    def get_outcome(self, name: str) -> tuple[str, ScenarioOutcome]:
        """Wait for the scenario's calls, and return the run id and outcome. Raises the run's error."""

    def finish(self, *, hang_up: bool) -> None: ...


class BackgroundBatch(Observer):
    """Runs in a thread, so that each test is reported when its calls end and `-x` skips the other calls."""

    def __init__(self, plan: Plan, names: list[str]) -> None:
        plan = _filter_plan(plan, names)
        self._scenarios = {call.scenario.id: call.scenario for call in plan.calls}
        self._planned = Counter(call.scenario.id for call in plan.calls)
        self._calls: dict[str, list[Call]] = defaultdict(list)
        self._outcomes: dict[str, Future[tuple[str, ScenarioOutcome]]] = {name: Future() for name in names}
        self._hang_up: Future[None] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._execute_run(plan)], daemon=True)
        self._thread.start()

    def get_outcome(self, name: str) -> tuple[str, ScenarioOutcome]:
        return self._outcomes[name].result()

    def finish(self, *, hang_up: bool) -> None:
        if hang_up and not all(outcome.done() for outcome in self._outcomes.values()):
            self._hang_up.cancel()
        self._thread.join()

    def call_ended(self, call: Call) -> None:
        calls = self._calls[call.scenario]
        calls.append(call)
        if len(calls) < self._planned[call.scenario]:
            return
        # A call that reached no stub is re-evaluated at the end of the run if a later call reaches one.
        if all(scenario_call.tool_trace != "unreached" for scenario_call in calls):
            (result,) = compute_scenario_results(calls, self._scenarios)
            self._outcomes[call.scenario].set_result(
                (call.id.rpartition("-")[0], ScenarioOutcome(result, calls))
            )

    async def _execute_run(self, plan: Plan) -> None:
        run_task = asyncio.create_task(run_plan_async(plan, observer=self))
        asyncio.wrap_future(self._hang_up).add_done_callback(lambda _: run_task.cancel())
        run_error: Exception = RigError("the run ended before this scenario's calls did.")
        try:
            with suppress(asyncio.CancelledError):
                run = await run_task
                for outcome in get_scenario_outcomes(run):
                    if not self._outcomes[outcome.result.id].done():
                        self._outcomes[outcome.result.id].set_result((run.id, outcome))
        except Exception as error:
            run_error = error
        finally:
            for future in self._outcomes.values():
                if not future.done():
                    future.set_exception(run_error)


class SharedBatch:
    """Under pytest-xdist, the first worker that needs the run executes it, and the others read its results.

    One lock covers all suite files: concurrent runs would compete for ports and disturb each other's timing.
    """

    def __init__(self, plan: Plan, names: list[str], directory: Path) -> None:
        self._path, self._directory = plan.source.document.path, directory
        with FileLock(directory / "rig.lock"):
            if missing := [name for name in names if not self._get_outcome_path(name).exists()]:
                # If this worker dies, these entries stop the next worker from repeating the calls.
                self._store_outcomes(
                    dict.fromkeys(
                        missing,
                        "the pytest-xdist worker that was executing this run exited before it finished.",
                    )
                )
                try:
                    run = asyncio.run(run_plan_async(_filter_plan(plan, missing)))
                except (BadInput, RigError) as error:
                    self._store_outcomes(dict.fromkeys(missing, str(error)))
                else:
                    self._store_outcomes(
                        {outcome.result.id: (run.id, outcome) for outcome in get_scenario_outcomes(run)}
                    )

    def get_outcome(self, name: str) -> tuple[str, ScenarioOutcome]:
        entry = _STORED_OUTCOME_ADAPTER.validate_json(self._get_outcome_path(name).read_bytes())
        if isinstance(entry, str):
            raise RigError(entry)
        return entry

    def finish(self, *, hang_up: bool) -> None:
        """The run finished in `__init__`."""

    def _store_outcomes(self, by_name: Mapping[str, StoredOutcome]) -> None:
        for name, entry in by_name.items():
            self._get_outcome_path(name).write_bytes(_STORED_OUTCOME_ADAPTER.dump_json(entry))

    def _get_outcome_path(self, name: str) -> Path:
        return self._directory / f"rig-{hashlib.sha256(repr((self._path, name)).encode()).hexdigest()}.json"


def _filter_plan(plan: Plan, names: list[str]) -> Plan:
    selected = set(names)
    return replace(plan, calls=[call for call in plan.calls if call.scenario.id in selected], drafts=())


_RESERVED_MARKERS = {
    "skip",
    "skipif",
    "xfail",
    "parametrize",
    "usefixtures",
    "filterwarnings",
    "timeout",
    "flaky",
}
"""Tags that do not become markers: they would change how a test runs, unlike under `rig run`."""


def get_run_options(config: pytest.Config) -> RunOptions:
    option = config.option
    return RunOptions(
        agent=option.rig_agent,
        seed=option.rig_seed,
        repeat=option.rig_repeat,
        concurrency=option.rig_concurrency,
        profile=option.rig_profile,
        transcribe=not option.rig_no_transcribe,
    )


class SuiteTests(pytest.File):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._planned: set[str] = set()
        self._pending: dict[str, Batch] = {}
        self._batch: Batch | None = None

    def collect(self) -> Iterator[ScenarioTest]:
        try:
            self._plan = plan = plan_suite(self.path, get_run_options(self.config))
        except (BadInput, RigError) as error:
            raise self.CollectError(sanitize_text(str(error)).plain) from None
        for call in {call.scenario.id: call for call in plan.calls}.values():
            line = plan.source.document.lines.get(call.key_path, 1)
            test = ScenarioTest.from_parent(self, name=call.scenario.id, line=line)
            for tag in dict.fromkeys(("rig", *call.scenario.tags)):
                self._add_tag_marker(test, re.sub(r"[^\w-]", "_", tag).lstrip("_"))
            yield test

    def get_outcome(self, test: ScenarioTest) -> tuple[str, ScenarioOutcome]:
        """Return the run id and outcome. A test that a plugin retries is dialled again."""
        if test.name not in self._pending:
            self.teardown()
            is_retry = test.name in self._planned
            names = [test.name] if is_retry else list(self._select_batch_tests(test))
            worker_directory = hasattr(self.config, "workerinput") and self.config.option.basetemp
            if worker_directory and not is_retry:
                self._batch = SharedBatch(self._plan, names, Path(worker_directory).parent)
            else:
                self._batch = BackgroundBatch(self._plan, names)
            self._planned.update(names)
            self._pending |= dict.fromkeys(names, self._batch)
        return self._pending.pop(test.name).get_outcome(test.name)

    def teardown(self) -> None:
        """End the run before another file's run starts, since both may need the same ports."""
        if self._batch:
            session = self.session
            # `exitstatus` is set only after the session ends, for example on Ctrl-C.
            self._batch.finish(hang_up=bool(session.shouldfail or session.shouldstop or session.exitstatus))

    def _select_batch_tests(self, test: ScenarioTest) -> Iterator[str]:
        """Yield the file's selected tests, except those with a skip marker that `test` lacks."""
        test_markers = list(test.iter_markers())
        for other in self.session.items:
            is_due = other.parent is self and other.name not in self._planned
            if is_due and all(mark in test_markers for mark in other.iter_markers() if _may_skip(mark)):
                yield other.name

    def _add_tag_marker(self, test: pytest.Item, name: str) -> None:
        if name and name not in _RESERVED_MARKERS:
            line = f"{name}: a tag in a voicerig suite."
            if line not in self.config.getini("markers"):
                self.config.addinivalue_line("markers", line)
            test.add_marker(name)


def _may_skip(mark: pytest.Mark) -> bool:
    return mark.name in ("skip", "skipif") or (mark.name == "xfail" and not mark.kwargs.get("run", True))


class ScenarioTest(pytest.Item):
    def __init__(self, *, line: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._line = line
        self._outcome: ScenarioOutcome | None = None

    def setup(self) -> None:
        """Make the calls during setup, so that pytest reports a rig error as an error, not a failure."""
        if self.config.getoption("setuponly", False):
            return
        assert isinstance(self.parent, SuiteTests)
        try:
            run_id, self._outcome = self.parent.get_outcome(self)
        except (BadInput, RigError) as error:
            raise pytest.fail.Exception(sanitize_text(str(error)).plain, pytrace=False) from None
        self.user_properties.append((RUN_PROPERTY, run_id))
        if self._outcome.result.verdict == "error":
            fail_test(self, self._outcome)

    def runtest(self) -> None:
        assert self._outcome
        report_outcome(self, self._outcome)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._line - 1, f"scenario {self.name}"
