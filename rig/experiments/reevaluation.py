"""Re-evaluates the calls of a stored run as a new run, without dialling the agent."""

import asyncio
import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from rig.api import expand_variables
from rig.api.rerun import load_stored_suite
from rig.errors import BadInput, suggest_name
from rig.hooks import Hooks
from rig.judge.scoring import finalize_run
from rig.loadtest.results import recompute_load_result
from rig.logs import open_run_log
from rig.observer import Observer
from rig.privacy.erasure import is_forgotten
from rig.production.runs import ImportExpectations, load_expectations
from rig.record import Call, Run
from rig.runner.call_setup import SecretRegistry
from rig.runner.context import create_run_record
from rig.runner.evaluator import CallEvaluator, read_stored_prompt, write_prompt
from rig.runner.masking import mask_secrets
from rig.runner.models import open_models
from rig.runner.plan import Plan
from rig.runner.preflight import validate_suite
from rig.store.store import Store
from rig.store.tables import PRODUCTION
from rig.suite.hashing import compute_prompt_hash, compute_scenario_hash
from rig.suite.loader import SuiteFile, describe_draft, load_suite
from rig.suite.scenario import Scenario
from rig.suite.schema import Load
from rig.suite.secrets import Secrets
from rig.workers.asr_pool import create_asr_pool, start_asr_worker

_USE_SUITE_HINT = "Name a suite of your own with --suite."


def load_run_suite(run: Run, store: Store, path: Path | None) -> SuiteFile:
    if run.imported:
        if not path:
            raise BadInput(f"run {run.id} came from an export, whose suite is never run. {_USE_SUITE_HINT}")
        return load_suite(path)
    agent = expand_variables(run.options.get("agent") or {})
    if path:
        return load_suite(path, agent)
    if not run.suite_path:
        raise BadInput(f"run {run.id} kept no suite. {_USE_SUITE_HINT}")
    try:
        return load_stored_suite(run, store.load_suite_text(run.id), agent)
    except BadInput as error:
        raise BadInput(f"{error}\nThat is the suite as it ran. To judge by another, use --suite.") from error


def load_run_expectations(run: Run, store: Store, path: Path | None) -> ImportExpectations:
    """For a run of production calls. A run imported with no suite gets only the built-in detectors."""
    if path or not (run.suite_path or run.imported):
        return load_expectations(path)
    if not run.suite_path:
        raise BadInput(f"run {run.id} came from an export, whose suite is never run. {_USE_SUITE_HINT}")
    return load_expectations(Path(run.suite_path), store.load_suite_text(run.id))


def resolve_run_scenarios(source: SuiteFile, calls: Sequence[Call]) -> dict[str, Scenario]:
    """Return the resolved scenarios by id. Reject changed turns, whose expectations would be misaligned."""
    suite = source.suite
    index_by_id = {scenario.id: index for index, scenario in enumerate(suite.scenarios)}
    ids = dict.fromkeys(call.scenario for call in calls)
    if missing_ids := [name for name in ids if name not in index_by_id]:
        problem = (
            f"the run has calls of {missing_ids[0]!r}, which is no scenario here. "
            "Choose the others with --only."
        )
        source.raise_validation_error([(("scenarios",), problem)])
    scenarios = {name: suite.resolve_scenario(suite.scenarios[index_by_id[name]]) for name in ids}
    source.raise_validation_error(
        [
            (("scenarios", index_by_id[name]), describe_draft(resolved))
            for name, resolved in scenarios.items()
            if resolved.draft
        ]
    )
    changed = dict.fromkeys(
        call.scenario for call in calls if not _matches_caller_turns(scenarios[call.scenario], call, source)
    )
    fix = "Call again with `rig run`, or choose the others with --only."
    source.raise_validation_error(
        [
            (("scenarios", index_by_id[name]), f"the turns of {name!r} are not those of the run. {fix}")
            for name in changed
        ]
    )
    return scenarios


def _matches_caller_turns(scenario: Scenario, call: Call, source: SuiteFile) -> bool:
    if call.replayed or scenario.replay:
        return bool(call.replayed and scenario.replay)
    spoken_turns, scripted_turns = call.caller_turns, scenario.turns
    if call.caller and call.caller.opening != len(scripted_turns):
        return False
    if not call.caller and (scenario.has_dynamic_caller or len(spoken_turns) > len(scripted_turns)):
        return False
    if (
        len(spoken_turns) < len(scripted_turns)
        and call.ended.by == "caller"
        and call.ended.reason == "script_done"
    ):
        return False
    return all(
        turn.kind == step.kind
        and (not (step.say and turn.intended) or turn.intended in (step.say, source.secrets.mask(step.say)))
        for turn, step in zip(spoken_turns, scripted_turns, strict=False)
    )


_PROMPT_CHANGED_NOTE = (
    "That run kept no prompt, so the judge reads today's, which the agent may not have had."
)
_PROVENANCE = {"suite", "agent", "transport", "prompt_hash", "profile", "commit", "dirty", "label"}


def judge_run(
    run: str, *, suite: str | Path | None = None, only: Collection[str] = (), home: str | Path | None = None
) -> Run:
    """Judge a stored run's calls again as a new run, with its stored suite or the file `suite`."""
    return asyncio.run(judge_run_async(run, suite=suite, only=only, home=home))


async def judge_run_async(
    run: str,
    *,
    suite: str | Path | None = None,
    only: Collection[str] = (),
    home: str | Path | None = None,
    observer: Observer | None = None,
) -> Run:
    """Like `judge_run`. If it is cancelled, the calls already judged stay stored."""
    observer = observer or Observer()
    async with AsyncExitStack() as stack:
        store = stack.enter_context(closing(Store(home)))
        old_run = store.load(store.resolve_run_id(run))
        if old_run.status == "running":
            raise BadInput(f"run {old_run.id} is still under way. Wait for it, or name another run.")
        calls = _select_calls(old_run, store.load_call_positions(old_run.id), only)
        path, import_expectations = Path(suite) if suite else None, None
        if old_run.transport == PRODUCTION:
            import_expectations = load_run_expectations(old_run, store, path)
            source, hooks = import_expectations.source, import_expectations.hooks
            scenarios = {call.scenario: import_expectations.scenario for _, call in calls}
        else:
            source = load_run_suite(old_run, store, path)
            scenarios, hooks = (
                resolve_run_scenarios(source, [call for _, call in calls]),
                Hooks(source.directory),
            )
            indices = [
                index for index, scenario in enumerate(source.suite.scenarios) if scenario.id in scenarios
            ]
            source.raise_validation_error(
                list(validate_suite(source.suite, indices, hooks, transcribe=_is_transcribed(old_run)))
            )

        asr_pool = None
        has_transcribed_audio = _is_transcribed(old_run) and any(call.audio for _, call in calls)
        if has_transcribed_audio and (
            not import_expectations or import_expectations.needs_phrase_verification
        ):
            asr_worker = await stack.enter_async_context(aclosing(start_asr_worker()))
            asr_pool = await create_asr_pool(asr_worker, source, observer)
        models = await stack.enter_async_context(open_models(source, store.home))
        new_run = _create_run(old_run, source, hooks, store, models.judge.name if models.judge else None)
        if import_expectations:
            new_run.suite, new_run.suite_path = source.suite.name, import_expectations.suite_path
        prompt = read_stored_prompt(store.folder_of(old_run.id))
        if models.judge and prompt is None and compute_prompt_hash(source) not in (None, old_run.prompt_hash):
            new_run.notes.append(_PROMPT_CHANGED_NOTE)
        store.add_run(new_run, source.stored_text)
        run_log = stack.enter_context(open_run_log())
        run_log.start_writing(
            store.folder_of(new_run.id), SecretRegistry(source.secrets.with_inherited).mask_log
        )
        if prompt is not None:
            write_prompt(prompt, store.folder_of(new_run.id))
        evaluator = CallEvaluator(source, hooks, models, asr_pool, store.folder_of(new_run.id))
        load = source.suite.load if path else None
        await _Reevaluator(
            old_run, new_run, store, evaluator, scenarios, observer, import_expectations, load
        ).evaluate_calls(calls)
    return new_run


def _select_calls(run: Run, positions: list[int], only: Collection[str]) -> list[tuple[int, Call]]:
    ids = list(dict.fromkeys(call.scenario for call in run.calls))
    if not ids:
        raise BadInput(f"run {run.id} has no calls. Name another run.")
    if unknown := [name for name in only if name not in ids]:
        raise BadInput(
            f"run {run.id} has no call of the scenario {unknown[0]!r}. {suggest_name(unknown[0], ids)}"
        )
    positioned_calls = zip(positions, run.calls, strict=True)
    selected = [(position, call) for position, call in positioned_calls if not only or call.scenario in only]
    if not (available := [(position, call) for position, call in selected if not is_forgotten(call)]):
        raise BadInput(f"these calls of run {run.id} have been forgotten. Name another run.")
    return available


def _create_run(old_run: Run, source: SuiteFile, hooks: Hooks, store: Store, judge: str | None) -> Run:
    """Copy the commit, profile and prompt from `old`, since that version of the agent took the calls."""
    # An imported archive's options are untrusted: they could direct a later rerun to any URL.
    options = {"transcribe": _is_transcribed(old_run)} if old_run.imported else old_run.options
    plan = Plan(source, [], hooks, old_run.seed, 1, _is_transcribed(old_run), options, reason="judge")
    models = {role: name for role, name in old_run.models.items() if role != "judge"}
    provenance = {name: getattr(old_run, name) for name in _PROVENANCE}
    interruption_note = " It was interrupted, so it is at best an error." * (old_run.status != "finished")
    overrides = {
        "models": models | ({"judge": judge} if judge else {}),
        "notes": [f"These are the calls of run {old_run.id}, judged again.{interruption_note}"],
    }
    return create_run_record(plan, store, {}).model_copy(update=provenance | overrides)


def _is_transcribed(run: Run) -> bool:
    return run.options.get("transcribe") is not False


@dataclass
class _Reevaluator:
    old_run: Run
    run: Run
    store: Store
    evaluator: CallEvaluator
    scenarios: dict[str, Scenario]
    observer: Observer
    import_expectations: ImportExpectations | None
    """The expectations for production calls."""
    load: Load | None
    """The `load` limits of a suite that replaces the run's own."""

    def __post_init__(self) -> None:
        source = self.evaluator.source
        scripted = {} if self.import_expectations else self.scenarios
        self._hashes = {name: compute_scenario_hash(scenario, source) for name, scenario in scripted.items()}
        self._judged: dict[int, Call] = {}
        # The record has `${NAME}` wherever the agent said that variable's value, which a check may need.
        self._variable_values = Secrets({}) if self.old_run.imported else source.secrets.inverse

    async def evaluate_calls(self, calls: list[tuple[int, Call]]) -> None:
        run, judge, pending = self.run, self.evaluator.models.judge, iter(calls)
        self._report_progress(len(calls))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(judge.concurrency if judge else 1):
                    group.create_task(self._evaluate_pending(pending, len(calls)))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            run.calls = [call for _, call in sorted(self._judged.items())]
            is_complete = len(run.calls) == len(calls) and self.old_run.status == "finished"
            finalize_run(run, self.scenarios, is_finished=is_complete)
            run.tokens = self.evaluator.models.get_token_usage()
            if self.old_run.load:
                by_old_id = {
                    old.id: self._judged[position] for position, old in calls if position in self._judged
                }
                recompute_load_result(run, self.old_run, by_old_id, self.load)
            run.ended_at = datetime.now(UTC)
            self.store.update_run(run)
            self.observer.run_ended(run)

    async def _evaluate_pending(self, pending: Iterator[tuple[int, Call]], total: int) -> None:
        secrets = self.evaluator.source.secrets
        for position, stored in pending:
            scenario = self.scenarios[stored.scenario]
            call = mask_secrets(stored, self._variable_values).model_copy(deep=True)
            call.id, call.audio = f"{self.run.id}-{position + 1}", None
            if self.import_expectations:
                self.import_expectations.prepare_call(call)
            elif (current_hash := self._hashes[scenario.id]) != call.scenario_hash:
                # The call combines the old caller with new expectations, so it matches neither hash.
                combined = f"{call.scenario_hash} {current_hash}"
                call.scenario_hash = hashlib.sha256(combined.encode()).hexdigest()[:16]
            for name, value in scenario.context.items():  # a custom check may read a literal credential
                if not self.old_run.imported and call.context.get(name) == secrets.mask_data(value, name):
                    call.context[name] = value
            if call.origin:
                call.origin.pending = False
            flac = await asyncio.to_thread(_read_recording, stored, call) if stored.audio else None
            call, flac = await self.evaluator.collect_evidence(call, scenario, flac, secrets)
            judged = self.evaluator.judge_call(call, scenario, secrets)
            self._judged[position] = self.store.add_call(self.run.id, position, judged, flac)
            self._report_progress(total)

    def _report_progress(self, total: int) -> None:
        self.observer.preparing(f"Judging: {len(self._judged):,} of {total:,} calls done")


def _read_recording(stored: Call, call: Call) -> bytes | None:
    try:
        return Path(stored.audio).read_bytes() if stored.audio else None
    except OSError:
        call.notes.append("The recording is gone, so its words were not listened to again.")
        return None
