"""Drift detection: rerunning a suite on a schedule or a model change, and comparing with the last run."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Any

import httpx2

from rig.api import open_call_pool, plan_suite
from rig.config import Settings
from rig.config.watch import substitute_variables
from rig.errors import BadInput, RigError
from rig.observer import Observer
from rig.record import Run
from rig.record.quality import DriftAttempt, DriftState
from rig.record.run import get_failed_checks, get_unchecked_checks
from rig.report.formatting import format_count
from rig.store.results import load_run_results
from rig.store.store import Store
from rig.store.watch import edit_states, find_drift_run, list_earlier_runs, load_states
from rig.suite.loader import SuiteFile, load_suite
from rig.suite.secrets import Secrets
from rig.text.formatting import join_truncated
from rig.watch.delivery import collect_secrets, delete_incidents, enqueue_alert, update_incident
from rig.wire.transport import get_tls_context
from rig.workers.launch import launch_rig


@dataclass(frozen=True)
class DriftOutcome:
    has_passed: bool
    failed: frozenset[str]
    unchecked: frozenset[str]


DriftOutcomes = dict[tuple[str, str], DriftOutcome]
"""The conclusive scenarios, by (id, hash)."""


@dataclass(frozen=True)
class Drift:
    baseline_run_id: str
    compared_count: int
    passed_before: int
    passed_now: int
    began_to_fail: list[str]

    @property
    def drop(self) -> float:
        return (self.passed_before - self.passed_now) / self.compared_count


def load_outcomes(store: Store, run: Run) -> DriftOutcomes | None:
    """Return None if the run did not finish, or more than half of its scenarios have no result."""
    if run.status != "finished":
        return None
    results, outcomes = load_run_results(store, run), {}
    for scenario in run.scenarios:
        outcome_counts = (
            results[key].outcome_counts if (key := (scenario.id, scenario.hash)) in results else []
        )
        failed = get_failed_checks(outcome_counts)
        # An unreachable agent was not tested, and as a baseline it would hide any later drop.
        if (
            outcome_counts
            and scenario.verdict != "error"
            and not (scenario.verdict == "fail" and failed == {"unreachable"})
        ):
            has_failed = scenario.verdict == "fail" or (scenario.note or "").startswith("a known failure")
            outcomes[key] = DriftOutcome(not has_failed, failed, get_unchecked_checks(outcome_counts))
    return outcomes if outcomes and 2 * len(outcomes) >= len(run.scenarios) else None


def compute_drift(store: Store, run: Run, current: DriftOutcomes) -> Drift | None:
    """Compare with the valid earlier run that shares most scenarios. None if nothing is comparable."""
    ids = {name for name, _ in current}  # a scenario without a result must not select an older run
    earlier = sorted(
        list_earlier_runs(store, run),
        key=lambda candidate: -len(ids & {scenario.id for scenario in candidate.scenarios}),
    )
    for baseline in earlier:
        if before := load_outcomes(store, baseline):
            shared = [key for key in current if key in before and _are_comparable(before[key], current[key])]
            passed = [sum(outcomes[key].has_passed for key in shared) for outcomes in (before, current)]
            newly_failing = [
                key[0] for key in shared if before[key].has_passed and not current[key].has_passed
            ]
            return Drift(baseline.id, len(shared), passed[0], passed[1], newly_failing) if shared else None
    return None


def _are_comparable(first: DriftOutcome, second: DriftOutcome) -> bool:
    """False if one run failed only checks that the other run could not evaluate."""
    return not any(
        failing.failed and failing.failed <= passing.unchecked
        for failing, passing in ((first, second), (second, first))
        if passing.has_passed and not failing.has_passed
    )


URL_MODEL_PREFIX = "url:"
"""The key prefix of the models that `drift.models_url` reports."""

_MODEL_KEYWORDS = {"model", "models", "llm", "stt", "tts", "asr", "voice", "transcriber"}
_IDENTIFIER_KEYWORDS = {"id", "name", "version", "revision", "provider"}
_MAX_RESPONSE_BYTES, _MAX_NAME_LENGTH, _TIMEOUT_S = 1_000_000, 200, 20


def get_suite_models(source: SuiteFile) -> dict[str, str]:
    agent = source.suite.agent
    settings = {"model": agent.model, "parameters": agent.parameters, "env": agent.env}
    return _mask_models(dict(_extract_models(settings)), source.secrets)


def fetch_models(settings: Settings) -> dict[str, str]:
    """Raises BadInput or RigError."""
    if not settings.drift.models_url:
        return {}
    text = _fetch_text(settings.drift.models_url, settings.drift.models_token)
    try:
        data = json.loads(text)
    except ValueError, RecursionError:
        data = text
    if isinstance(data, dict) and data.get("object") == "list":  # the format of OpenAI's /v1/models
        data = data.get("data")
    models = dict(_extract_models(data if isinstance(data, dict) else {"model": data}))
    if not models:
        fix = 'Have it answer with a name, or with JSON such as {"llm": "gpt-4o", "tts": "sonic-2"}.'
        raise RigError(f"drift.models_url names no model. {fix}")
    return {
        URL_MODEL_PREFIX + name: model
        for name, model in _mask_models(models, collect_secrets(settings)).items()
    }


def describe_model_changes(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    return "; ".join(
        f"{name.removeprefix(URL_MODEL_PREFIX)} from {before.get(name, 'none')} to {after.get(name, 'none')}"
        for name in sorted({*before, *after})
        if before.get(name) != after.get(name)
    )


def _fetch_text(url: str, token: str | None) -> str:
    headers = (
        {"Authorization": f"Bearer {substitute_variables(token, 'drift.models_token')}"} if token else {}
    )
    body = b""
    try:
        with (
            httpx2.Client(verify=get_tls_context(None), trust_env=False, timeout=_TIMEOUT_S) as client,
            client.stream("GET", substitute_variables(url, "drift.models_url"), headers=headers) as response,
        ):
            if response.status_code != 200:
                raise RigError(
                    f"drift.models_url returned HTTP {response.status_code}. "
                    "Check the URL and `models_token`."
                )
            for chunk in response.iter_bytes():
                if len(body := body + chunk) > _MAX_RESPONSE_BYTES:
                    raise RigError("the response of drift.models_url exceeds 1 MB. Return only the models.")
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise RigError(f"drift.models_url cannot be read ({type(error).__name__}). Check it.") from None
    return body.decode("utf-8-sig", errors="replace").strip()


def _extract_models(data: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield only model names. An uptime or a timestamp would trigger a run on every poll."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield from _extract_models(value, (*path, str(key)))
    elif isinstance(data, list):
        pairs = sorted({pair for item in data for pair in _extract_models(item, path)})
        yield from (
            (name, ", ".join(model for key_path, model in pairs if key_path == name)) for name in dict(pairs)
        )
    elif (
        isinstance(data, str)
        and re.fullmatch(rf"[^\n<]{{1,{_MAX_NAME_LENGTH}}}", data)
        and _is_model_key(path)
    ):
        yield ".".join(path), data


def _is_model_key(path: tuple[str, ...]) -> bool:
    """True for `llm_model`, `voice.voiceId` and `models.chat`; false for `model.updatedAt` and `llm_key`."""
    words = [word.lower() for key in path[-2:] for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", key)]
    while words and words[-1] in _IDENTIFIER_KEYWORDS:
        words.pop()
    return bool(words) and (words[-1] in _MODEL_KEYWORDS or (path[-2:-1] == ("models",) and len(words) == 2))


def _mask_models(models: Mapping[str, str], secrets: Secrets) -> dict[str, str]:
    """A name from the environment is masked, with a hash appended so that a change is still detected."""
    return {
        name: model if masked == model else f"{masked} ({hashlib.sha256(model.encode()).hexdigest()[:6]})"
        for name, model in models.items()
        for masked in [secrets.mask(model)]
    }


_PRIVATE_VARIABLES = ("RIG_WATCH_TOKEN", "RIG_CONSOLE_TOKEN")
_POLL_S = 0.2
_OUTPUT_TAIL_LINES = 12


def run_suite_in_subprocess(suite: Path, note: str, progress: Callable[[str], None]) -> str:
    """Run the suite in a subprocess, isolated from the watcher's load, and return its last output lines.

    If `progress` raises, the subprocess is terminated and hangs up its calls.
    """
    environment = {name: value for name, value in os.environ.items() if name not in _PRIVATE_VARIABLES}
    with TemporaryDirectory(prefix="rig-drift-") as directory:
        (output := Path(directory, "output")).touch()
        arguments = ["drift-run", f"--suite={suite}", f"--note={note}"]
        process = launch_rig(arguments, Path.cwd(), environment | {"NO_COLOR": "1"}, output)
        try:
            while process.is_alive():
                time.sleep(_POLL_S)
                progress(f"Running {suite.name}")  # after the sleep, so a shutdown is not a failed run
        finally:
            if process.is_alive():
                process.terminate()
            process.join()
        return "\n".join(output.read_text(errors="replace").strip().splitlines()[-_OUTPUT_TAIL_LINES:])


async def run_drift_suite(suite: Path, note: str, observer: Observer) -> Run:
    """The subprocess's entry point. `note` is stored first, because the watcher finds the run by it."""
    async with open_call_pool() as live:
        from rig.api import open_run

        plan = replace(plan_suite(suite, {}), reason="drift")
        async with open_run(plan, live, None, observer) as runner:
            runner.run.notes.append(note)
            runner.context.store.update_run(runner.run)
            await runner.run_calls(plan.calls)
    return runner.run


Progress = Callable[[str], None]
RunSuite = Callable[[Path, str, Progress], str]
"""Starts a drift run with a note, and returns the last lines of its output."""

_SCHEDULE_EPOCH = date(2001, 1, 1)
_MIN_MODEL_CHANGE_INTERVAL = timedelta(minutes=10)
"""The minimum interval between runs, since a rollout may alternate between two models."""
_RETRY_DELAYS = (timedelta(minutes=15), timedelta(hours=1), timedelta(hours=4))
_MAX_LISTED_SCENARIOS = 40
_TEST_TASK, _READ_SUITE_TASK, _READ_MODELS_TASK = "test {}", "read the suite {}", "read the agent's models"

log = logging.getLogger(__name__)


@dataclass
class DriftChecker:
    """The caller must hold the `drift` job lock."""

    store: Store
    settings: Settings
    clock: Callable[[], datetime]
    run_suite: RunSuite
    progress: Progress

    def check_suites(self, root: Path) -> None:
        """Suites are keyed by their path relative to `root`, which is the same on every machine."""
        drift = self.settings.drift
        suites = {os.path.relpath(path, root): path for path in drift.suites if drift.enabled}
        tasks = {
            task.format(name) for name in suites for task in (_TEST_TASK, _READ_SUITE_TASK, _READ_MODELS_TASK)
        }
        prefixes = _TEST_TASK.format(""), _READ_SUITE_TASK.format(""), _READ_MODELS_TASK
        delete_incidents(self.store, lambda task: task not in tasks and task.startswith(prefixes))
        if not suites:
            return
        try:
            url_models, error_message = fetch_models(self.settings), None
        except (BadInput, RigError) as error:
            url_models, error_message = None, str(error)
        update_incident(self.store, self.settings, self.clock(), _READ_MODELS_TASK, error_message)
        for name, path in suites.items():
            self._check_suite(name, path, url_models)

    def _check_suite(self, name: str, path: Path, url_models: Mapping[str, str] | None) -> None:
        state = load_states(self.store, DriftState).get(name, DriftState())
        if state.last and state.is_open:  # the watcher that started this attempt has stopped
            run = find_drift_run(self.store, state.last.ticket)
            if run and run.status != "interrupted":
                if run.status == "finished":
                    self._finalize_attempt(name, state, run, "")
                return
        known = state.last.models if state.last else {}
        if url_models is None:
            url_models = {role: model for role, model in known.items() if role.startswith(URL_MODEL_PREFIX)}
        try:
            models, error_message = {**get_suite_models(load_suite(path)), **url_models}, None
        except BadInput as error:
            models, error_message = known, str(error)
        update_incident(self.store, self.settings, self.clock(), _READ_SUITE_TASK.format(name), error_message)
        if error_message or not (trigger := get_run_trigger(state, models, self.settings, self.clock())):
            return
        state.last, state.is_open = DriftAttempt(ticket=token_hex(5), why=trigger, models=models), True
        state.tried_at = self.clock()
        with edit_states(self.store, DriftState) as (states, _):
            states[name] = state
        log.info("Running %s for drift: %s.", name, trigger)
        output = self.run_suite(path, f"Drift check {state.last.ticket}: {trigger}.", self.progress)
        self._finalize_attempt(name, state, find_drift_run(self.store, state.last.ticket), output)

    def _finalize_attempt(self, name: str, state: DriftState, run: Run | None, output: str) -> None:
        assert state.last
        now, outcomes = self.clock(), load_outcomes(self.store, run) if run else None
        drift = compute_drift(self.store, run, outcomes) if run and outcomes else None
        error_message = None if outcomes else _describe_missing_result(run, output)
        update_incident(
            self.store, self.settings, now, _TEST_TASK.format(name), error_message, grace_period=timedelta(0)
        )
        state.is_open, state.run_id = False, run.id if run else None
        state.failures = state.failures + 1 if error_message else 0
        state.outcome = "It gave no result." if error_message else _describe_drift(drift)
        with edit_states(self.store, DriftState) as (states, connection):
            states[name] = state
            log.info("Drift run %s of %s: %s", state.run_id or "", name, state.outcome)
            if run and drift and drift.drop > self.settings.drift.max_drop:
                message = _format_alert(run, drift, state.last.why)
                enqueue_alert(connection, self.settings, now, "drift", f"drift {name}", *message)


def get_run_trigger(
    state: DriftState, models: Mapping[str, str], settings: Settings, now: datetime
) -> str | None:
    """Return the reason that a run is due, or None. Any number of missed runs causes one run."""
    if not (state.last and state.tried_at):
        return "drift detection was turned on"
    elapsed = now - state.tried_at
    if state.is_open:
        return state.last.why
    if elapsed >= _MIN_MODEL_CHANGE_INTERVAL and (
        changes := describe_model_changes(state.last.models, models)
    ):
        return f"the agent's models changed ({changes})"
    if _get_schedule_slot(settings, now) > _get_schedule_slot(settings, state.tried_at):
        return "it was scheduled"
    if 0 < state.failures <= len(_RETRY_DELAYS) and elapsed >= _RETRY_DELAYS[state.failures - 1]:
        return state.last.why
    return None


def _get_schedule_slot(settings: Settings, timestamp: datetime) -> int:
    """Uses the project's local time, so that a nightly run keeps its hour across daylight saving."""
    drift, local = settings.drift, timestamp.astimezone(settings.project.zone).replace(tzinfo=None)
    since = local - datetime.combine(_SCHEDULE_EPOCH, drift.at.replace(tzinfo=None))
    return since // timedelta(hours=drift.every_hours) if drift.every_hours else 0


def _describe_missing_result(run: Run | None, output: str) -> str:
    if run and run.status == "finished":
        cause = "Most of its scenarios ended in the rig's own error, or did not reach the agent."
        return f"The drift run gave no result. {cause} `rig show {run.id}` says why."
    return f"The drift run {f'{run.id} stopped early' if run else 'could not start'}.\n{output}".strip()


def _describe_drift(drift: Drift | None) -> str:
    if not drift:
        return "There was nothing to compare it with."
    compared = format_count(drift.compared_count, "scenario")
    return f"{drift.passed_now:,} passed and {drift.passed_before:,} did before, of {compared} in both runs."


def _format_alert(run: Run, drift: Drift, trigger: str) -> tuple[str, str]:
    before, now = (
        f"{passed / drift.compared_count:.0%}" for passed in (drift.passed_before, drift.passed_now)
    )
    lines = [
        f"Began to fail: {join_truncated(drift.began_to_fail, _MAX_LISTED_SCENARIOS)}.",
        _describe_drift(drift),
        f"It ran because {trigger}.",
        f"To see more: rig compare {drift.baseline_run_id} {run.id}",
    ]
    return f"Drift: {run.agent} fell from {before} to {now} on {run.suite}", "\n".join(lines)
