"""The deploy gate, and the review of the inconclusive phrases that block it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rig.analysis.changes import ScenarioState, compute_changes, compute_state
from rig.analysis.fingerprint import (
    TRACKED_FILES,
    UNREADABLE,
    compute_fingerprint,
    get_git_head,
    list_changed_components,
)
from rig.config import GateMode
from rig.errors import BadInput, RigError
from rig.judge.review import record_decision
from rig.judge.scoring import finalize_run, format_known_failure_note
from rig.record import Call, Expectation, Run, get_worst_verdict
from rig.record.call import AudioSegment, PhraseReview, ReviewDecision
from rig.record.run import get_failed_checks, get_unchecked_checks
from rig.store.queries import locate_call
from rig.store.results import HistoryKey, StoredResult, get_latest_hashes, load_histories
from rig.store.rows import compute_version
from rig.store.store import Store
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import SuiteFile, format_missing_references
from rig.suite.scenario import Scenario

GateStatus = Literal[
    "failed", "never_run", "unsettled", "needs_review", "inconclusive", "known_failure", "draft", "passed"
]
"""`inconclusive` has only the rig's own errors. `unsettled` ran on this version, but was not tested."""

_UNTESTED: set[GateStatus] = {"never_run", "unsettled", "needs_review"}


class GatedScenario(BaseModel):
    id: str
    status: GateStatus
    run: str | None = None
    """The run that determines `status`. `at`, `commit`, `dirty` and `label` describe that run."""
    at: datetime | None = None
    commit: str | None = None
    dirty: bool = False
    label: str | None = None
    failed: list[str] = []
    """The checks that failed."""
    unchecked: list[str] = []
    """The checks that were inconclusive in that run."""
    is_current_version: bool = True
    """False where that run tested another version."""
    notes: list[str] = []


class Gate(BaseModel):
    format: Literal[1] = 1
    suite: str
    agent: str
    transport: str
    mode: GateMode
    decision: Literal["go", "blocked", "no_run"]
    scenarios: list[GatedScenario]
    trouble: str | None = None
    """The error message, if a non-blocking gate could not be evaluated."""

    @property
    def exit_code(self) -> int:
        return {"go": 0, "blocked": 1, "no_run": 2}[self.decision]


def build_history_key(
    source: SuiteFile, profile: str | None = None, commit: str | None = None, label: str | None = None
) -> HistoryKey:
    suite = source.suite
    return HistoryKey(suite.agent.name or suite.name, suite.agent.transport, profile, commit, label)


def evaluate_gate(
    store: Store,
    source: SuiteFile,
    mode: GateMode,
    history_key: HistoryKey | None = None,
    *,
    any_version: bool = False,
) -> Gate:
    """With `any_version`, a scenario that the current version has not tested takes its newest result."""
    history_key = history_key or build_history_key(source)
    # The working tree says nothing about another commit, so there the commit alone identifies the version.
    any_version |= bool(history_key.commit) and history_key.commit != get_git_head(source.directory)[0]
    fingerprint = compute_fingerprint(_apply_profile(source, history_key.profile), store.home)
    if fingerprint.get(TRACKED_FILES) == UNREADABLE and not any_version:
        raise RigError(
            f"git cannot read the repository of {source.directory}, so the current version is unknown. "
            "Make `git status` work there, or pass --any-version."
        )

    @cache
    def describe_changes(run_id: str) -> str | None:
        if not (tested := store.load(run_id, with_calls=False).fingerprint):
            return f"run {run_id} is from an earlier release, which recorded no version"
        changed = list_changed_components(tested, fingerprint)
        return f"changed since run {run_id}: {', '.join(changed)}" if changed else None

    current = compute_states(store, source, replace(history_key, version=compute_version(fingerprint)))
    gated = []
    for (scenario, state), (_, unversioned) in zip(
        current, compute_states(store, source, history_key), strict=True
    ):
        entry = _build_gate_entry(scenario, state)
        if any_version and not (state.tested or state.has_finding):
            earlier = _build_gate_entry(scenario, unversioned)
            # The rig's own errors excuse only the version that they occurred on.
            entry = entry if earlier.status == "inconclusive" and not history_key.commit else earlier
        reference_run = entry.run or (unversioned.newest and unversioned.newest.run_id)
        if reference_run and (changes := describe_changes(reference_run)):
            entry.is_current_version = False
            entry.notes.append(changes)
        gated.append(entry)
    statuses = {entry.status for entry in gated} if mode == "block" else set()
    # A suite with only drafts has tested nothing.
    is_untested = bool(statuses & _UNTESTED) or (mode == "block" and not gated)
    gated += [
        GatedScenario(id=scenario.id, status="draft", notes=[f"lacks {format_missing_references(scenario)}"])
        for scenario in source.suite.scenarios
        if scenario.draft
    ]
    return Gate(
        suite=source.suite.name,
        agent=history_key.agent,
        transport=history_key.transport,
        mode=mode,
        decision="blocked" if "failed" in statuses else "no_run" if is_untested else "go",
        scenarios=gated,
    )


def compute_states(
    store: Store, source: SuiteFile, history_key: HistoryKey
) -> list[tuple[Scenario, ScenarioState]]:
    """Return the state of each non-draft scenario, as currently defined in the suite."""
    store.check_spool_empty()
    suite = source.suite
    resolved = [suite.resolve_scenario(scenario) for scenario in suite.scenarios if not scenario.draft]
    scenarios = {compute_scenario_hash(scenario, source): scenario for scenario in resolved}
    histories, by_model = load_histories(store, history_key, scenarios), suite.judge.uses_model(suite.llm)
    overall: dict[str, ScenarioState] = {}
    if (
        history_key.commit or history_key.label or history_key.version
    ):  # a run that skipped a check clears nothing
        unfiltered_histories = load_histories(
            store, replace(history_key, commit=None, label=None, version=None), scenarios
        )
        overall = {
            key: compute_state(unfiltered_histories[key], scenario, by_model=by_model)
            for key, scenario in scenarios.items()
            if not scenario.known_failure  # its failure on another version must not count as a result here
        }
    return [
        (scenario, compute_state(histories[key], scenario, by_model=by_model, overall_state=overall.get(key)))
        for key, scenario in scenarios.items()
    ]


def find_failing_scenarios(store: Store, source: SuiteFile, history_key: HistoryKey) -> list[str] | None:
    """Return the failed or inconclusive scenarios, even if edited since. None if no scenario has run."""
    states, hashes = compute_states(store, source, history_key), get_latest_hashes(store, history_key)
    if not any(state.newest or scenario.id in hashes for scenario, state in states):
        return None
    edited = {
        scenario.id: hashes[scenario.id]
        for scenario, state in states
        if not state.newest and scenario.id in hashes
    }
    earlier = load_histories(store, history_key, list(edited.values()))
    states = [
        (scenario, compute_state(earlier[edited[scenario.id]], scenario) if scenario.id in edited else state)
        for scenario, state in states
    ]
    version = compute_version(compute_fingerprint(source, store.home))
    states += compute_states(store, source, replace(history_key, version=version))
    failing = (
        scenario.id
        for scenario, state in states
        if state.inconclusive_reason or state.unreviewed or (state.failures and not scenario.known_failure)
    )
    return list(dict.fromkeys(failing))


def _apply_profile(source: SuiteFile, name: str | None) -> SuiteFile:
    suite = source.suite
    if not (name and (profile := suite.profiles.get(name))):
        return source
    from rig.wire.registry import find_transport

    overrides = profile.get_overrides(suite.agent, is_nested=find_transport(suite.agent.transport).is_model)
    return replace(source, suite=suite.model_copy(update={"agent": suite.agent.model_copy(update=overrides)}))


def _build_gate_entry(scenario: Scenario, state: ScenarioState) -> GatedScenario:
    if not state.newest:
        return GatedScenario(id=scenario.id, status="never_run")
    status: GateStatus
    notes: list[str]
    if state.failure and not scenario.known_failure:
        status, result, notes = "failed", state.failure, []
    elif state.unreviewed:
        status, result = "needs_review", max(state.unreviewed.values(), key=lambda origin: origin.at)
        notes = [f"inconclusive: {check}" for check in state.unreviewed]
    elif state.failure and scenario.known_failure and state.tested:
        status, result = "known_failure", state.failure
        notes = [format_known_failure_note(scenario.known_failure, state.failures)]
    elif state.passed:
        status, result, notes = "passed", state.passed, _build_pass_notes(scenario, state.passed)
    elif state.untested:
        result, reason = state.untested
        status, notes = "unsettled", [f"that run {reason}"]
    else:
        status = "inconclusive" if state.has_error else "unsettled"
        result, notes = state.newest, [f"that run {state.inconclusive_reason or 'has not finished'}"]
    if state.inconclusive_reason and result is not state.newest:
        order = "later" if state.newest.at >= result.at else "earlier"
        notes.append(f"the {order} run {state.newest.run_id} {state.inconclusive_reason}")
    return GatedScenario(
        id=scenario.id,
        status=status,
        run=result.run_id,
        at=result.at,
        commit=result.commit,
        dirty=result.dirty,
        label=result.label,
        failed=list(state.failures),
        unchecked=sorted(get_unchecked_checks(result.outcome_counts)),
        notes=notes,
    )


def _build_pass_notes(scenario: Scenario, result: StoredResult) -> list[str]:
    unchecked, tolerated = (
        sorted(get_unchecked_checks(result.outcome_counts)),
        get_failed_checks(result.outcome_counts),
    )
    notes = {
        f"not checked: {', '.join(unchecked)}": unchecked,
        f"some repeats failed, within min_pass: {scenario.min_pass}": tolerated,
        "it passes now. Remove its known_failure": scenario.known_failure and not (unchecked or tolerated),
    }
    return [note for note, applies in notes.items() if applies]


@dataclass(frozen=True)
class ReviewItem:
    call: Call
    expectation_index: int
    review: PhraseReview

    @property
    def expectation(self) -> Expectation:
        return self.call.expectations[self.expectation_index]

    def get_transcript(self, segment: AudioSegment) -> str:
        turns = [turn for turn in self.call.agent_turns if segment.start_ms <= turn.span[0] < segment.end_ms]
        return " ".join(turn.text for turn in turns if turn.text)

    def get_clip_path(self, segment: AudioSegment) -> Path | None:
        """None where the segment has no clip, or the clip was pruned."""
        if not (self.call.audio and segment.clip):
            return None
        path = Path(self.call.audio).parent / Path(segment.clip).name
        return path if path.is_file() else None


def list_review_items(calls: Iterable[Call]) -> list[ReviewItem]:
    """Includes those already decided, so that an item's number never changes."""
    return [
        ReviewItem(call, index, expectation.review)
        for call in calls
        for index, expectation in enumerate(call.expectations)
        if expectation.review
    ]


def store_decision(store: Store, call_id: str, expectation_index: int, decision: ReviewDecision) -> Run:
    """Return the updated run. Raises BadInput while another process is writing to that run."""
    run_id, _, _ = locate_call(store, call_id)
    with store.lock_run(run_id) as run:
        calls = store.load(run_id).calls
        # Read again without `load`, which drops the paths of recordings that are on another machine.
        with store.write_transaction() as rows:
            reviewed = record_decision(rows.load_call_for_update(call_id), expectation_index, decision)
            run.calls = [reviewed if call.id == call_id else call for call in calls]
            run.reviewed_at = datetime.now(UTC)
            _update_verdicts(run)
            rows.update_call(reviewed)
            rows.update_run(run)
        if run.changes is not None:
            by_model = any(call.opinion and call.opinion.rubric for call in calls)
            run.changes = compute_changes(store, run, _get_verdict_settings(run), by_model=by_model)
            store.update_run(run)
    return run


def select_review_item(items: list[ReviewItem], number: int, run_id: str) -> ReviewItem:
    """`number` counts from 1, as `rig review` prints it."""
    if not 1 <= number <= len(items):
        raise BadInput(
            f"run {run_id} has no inconclusive phrase {number}: it has {len(items)}. "
            f"`rig review {run_id}` lists them."
        )
    return items[number - 1]


def _update_verdicts(run: Run) -> None:
    previous_verdict = run.verdict
    finalize_run(run, _get_verdict_settings(run), is_finished=run.status == "finished")
    if run.load:  # a load test's verdict also depends on its limits, so a review never raises it
        run.verdict = get_worst_verdict([previous_verdict, run.verdict])


def _get_verdict_settings(run: Run) -> dict[str, Scenario]:
    return {
        result.id: Scenario.model_construct(
            id=result.id, repeat=result.repeat, min_pass=result.min_pass, known_failure=result.known_failure
        )
        for result in run.scenarios
    }
