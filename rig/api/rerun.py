"""Builds plans from stored runs: a rerun, the remainder of an interrupted run, or the failed scenarios."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rig.analysis.gate import build_history_key, find_failing_scenarios
from rig.api import (
    CommonOptions,
    NothingFailedError,
    expand_variables,
    get_agent_overrides,
    get_home,
    plan_suite,
    recompute_profile_version,
)
from rig.errors import BadInput, suggest_name
from rig.privacy.erasure import is_forgotten
from rig.record import Call, Run
from rig.record.call import GeneratedTurn
from rig.record.turn import contains_redaction
from rig.runner.context import create_resume_error
from rig.runner.plan import Plan, PlannedCall, RepeatedCall, make_plan
from rig.store.queries import find_latest_unfinished_run
from rig.store.store import Store
from rig.suite.hashing import compute_legacy_scenario_hash
from rig.suite.loader import SuiteFile, load_suite
from rig.suite.scenario import Step, create_caller_record, to_scripted_scenario
from rig.suite.secrets import REDACTED


def select_failed_scenarios(plan: Plan, home: Path | None) -> Plan:
    history_key = build_history_key(plan.source, plan.profile.name if plan.profile else None)
    with closing(Store(home)) as store:
        failing = find_failing_scenarios(store, plan.source, history_key)
    if failing is None:
        raise BadInput(f"{store.location} has no run of this suite, so none that failed. Drop --failed.")
    failing_ids = set(failing)
    if not (calls := [call for call in plan.calls if call.scenario.id in failing_ids]):
        raise NothingFailedError("None of these scenarios is failing, so there is nothing to run.")
    return replace(plan, calls=calls)


def plan_rerun(
    run_id: str,
    scenario: str | None,
    agent: Mapping[str, Any],
    concurrency: int | None,
    home: Path | None,
    suite: Path | None = None,
) -> tuple[Plan, list[Call]]:
    """Return the plan, and for each of its calls the stored call that it repeats.

    With `suite`, the agent and the scenarios come from that file, and the run supplies only its calls.
    """
    with closing(Store(home)) as store:
        run = store.load(store.resolve_run_id(run_id))
        text = store.load_suite_text(run.id)
    if any(call.source == "imported" for call in run.calls):
        fix = "To try one on an agent, make it a scenario with `rig cases from-call`."
        raise BadInput(f"run {run.id} is of real calls, which cannot be made again. {fix}")
    if run.imported and not suite:
        cause = "was imported, so the agent and the commands that it names are never used"
        raise BadInput(f"run {run.id} {cause}. Name a suite of your own with --suite.")
    if run.reason in ("shrink", "stress") or not (run.suite_path or suite):
        raise BadInput(f"run {run.id} made calls that its suite does not list. Name a run of `rig run`.")
    ids = list(dict.fromkeys(call.scenario for call in run.calls))
    if not ids or (scenario and scenario not in ids):
        hint = suggest_name(scenario, ids) if scenario and ids else "Name another run."
        raise BadInput(
            f"run {run.id} has no call{f' of the scenario {scenario!r}' if scenario else ''}. {hint}"
        )
    stored = [call for call in run.calls if scenario in (None, call.scenario)]
    if not suite and (erased := next(filter(is_forgotten, stored), None)):
        cause = "is derived from a call that has been forgotten, so it cannot be repeated"
        raise BadInput(f"scenario {erased.scenario!r} {cause}. Name another scenario of run {run.id}.")
    options: dict[str, Any] = {} if suite else dict(run.options)
    overrides = restore_agent_overrides(options.pop("agent", None) or {}, agent) | dict(agent)
    if options.pop("load", None):  # repeat the calls, but not the load
        options["concurrency"] = None
    options["concurrency"] = concurrency or options.get("concurrency")
    source = load_suite(suite, overrides) if suite else load_stored_suite(run, text, overrides)
    plan = make_plan(source, only=[scenario] if scenario else ids, **options)
    if run.profile and not suite:
        plan = replace(plan, profile=recompute_profile_version(source, run.profile))

    cells = {(planned.scenario.id, repr(planned.variant)): planned for planned in plan.calls}
    earlier_hashes = {
        written.id: compute_legacy_scenario_hash(source.suite.resolve_scenario(written), source)
        for written in source.suite.scenarios
        if source.document.variables and written.id in ids
    }
    calls = []
    for call in stored:
        planned = cells.get((call.scenario, repr(call.variant)))
        if not planned or call.scenario_hash not in (
            planned.scenario_hash,
            earlier_hashes.get(call.scenario),
        ):
            changed = "a clip that it plays" + ", or a variable in it," * bool(source.document.variables)
            cause = f"{suite} has it otherwise than it ran" if suite else f"{changed} has changed since"
            raise BadInput(
                f"scenario {call.scenario!r} cannot be repeated: {cause}, so it would not be the same call. "
                "Use `rig run`."
            )
        calls.append(_plan_repeated_call(planned, call, source))
    return replace(plan, calls=calls, seed=run.seed, options=plan.options | {"agent": overrides}), stored


def _plan_repeated_call(planned: PlannedCall, call: Call, source: SuiteFile) -> PlannedCall:
    scenario = planned.scenario.model_copy(update={} if call.seed is None else {"seed": call.seed})
    planned = replace(planned, scenario=scenario, repeat=call.repeat)
    # If the caller never spoke, or the rig ended the call, there is no valid script to repeat.
    if not (call.caller and call.caller.turns) or (call.ended.by == "rig" and scenario.has_dynamic_caller):
        return planned
    caller = create_caller_record(scenario)
    # Restore only the secrets that this caller was given.
    known = scenario.model_dump_json(include={"persona", "answers", "context"})
    secrets = {f"${{{name}}}": value for name, value in source.document.variables.items() if value in known}
    caller.turns = [_restore_turn_secrets(turn, call, secrets) for turn in call.caller.turns]
    script = to_scripted_scenario(scenario, call.model_copy(update={"caller": caller}))
    return RepeatedCall(**vars(replace(planned, scenario=script)), caller=caller, original=call)


def _restore_turn_secrets(turn: GeneratedTurn, call: Call, secrets: dict[str, str]) -> GeneratedTurn:
    """Return `turn` with the values of its `${NAME}` placeholders restored."""
    written = turn.model_dump(exclude_defaults=True)
    for field in written.keys() & {"say", "dtmf"}:
        if REDACTED in written[field] or contains_redaction(written[field]):
            raise BadInput(
                f"call {call.id} cannot be repeated: its caller spoke a credential or a card number that "
                "was not kept. Use `rig run`."
            )
        for placeholder, value in secrets.items():
            written[field] = written[field].replace(placeholder, value)
    try:
        Step.model_validate(written)
    except ValidationError as error:
        raise BadInput(f"call {call.id} has a turn that cannot be spoken: {written!r:.80}.") from error
    return GeneratedTurn(**written)


def restore_agent_overrides(stored: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Restore the run's agent overrides. Without them, the suite's own agent could be production."""
    retained = {name: value for name, value in stored.items() if name not in given}
    if REDACTED in repr(retained):
        raise BadInput(
            "that run was given an agent with a credential in it, which was not kept. Pass --agent."
        )
    return {name: expand_variables(value) for name, value in retained.items()}


def load_stored_suite(run: Run, text: str, agent: dict[str, Any]) -> SuiteFile:
    path = Path(run.suite_path or "")
    if REDACTED not in text:
        return load_suite(path, agent, text)
    current = load_suite(path, agent)
    if current.stored_text != text:
        cause = f"{path} has changed since, and the stored copy lacks the credentials that were typed into it"
        raise BadInput(f"run {run.id} cannot be repeated: {cause}. Write them as ${{NAME}} from now on.")
    return current


_PROFILE_SETTINGS = ("model", "prompt", "parameters", "env")


def plan_resumed_run(name: str | None, suite: Path | None, options: CommonOptions) -> Plan:
    """Return the interrupted run's complete plan. Raises BadInput if its suite has changed."""
    given = get_agent_overrides(options)
    with closing(Store(get_home(options))) as store:
        store.check_spool_empty()
        run = _find_resumable_run(
            store, name, load_suite(suite, given).suite.name if suite and not name else None
        )
        text = store.load_suite_text(run.id)
    stored: dict[str, Any] = dict(run.options)
    agent = stored.get("agent") or {}
    # The profile is applied again, which also restores the secrets that were not stored.
    agent = {key: value for key, value in agent.items() if not (run.profile and key in _PROFILE_SETTINGS)}
    path = suite or Path(run.suite_path or "")
    if load_suite(path, agent := restore_agent_overrides(agent, given) | given).stored_text != text:
        raise create_resume_error(run, str(path))
    plan = plan_suite(
        path,
        {
            "agent": agent,
            "only": list(run.planned),
            "seed": stored.get("seed"),
            "repeat": stored.get("repeat"),
            "transcribe": stored.get("transcribe", True),
            "concurrency": options.get("concurrency") or stored.get("concurrency"),
            "profile": run.profile.name if run.profile else None,
        },
    )
    if Counter(call.scenario.id for call in plan.calls) != run.planned:
        raise create_resume_error(run, "the number of its calls")
    return replace(plan, resumes=run.id, reason=run.reason)


def _find_resumable_run(store: Store, name: str | None, suite: str | None) -> Run:
    run = (
        store.load(store.resolve_run_id(name), with_calls=False)
        if name
        else find_latest_unfinished_run(store, suite)
    )
    if not run:
        suite_clause = f" of {suite}" if suite else ""
        raise BadInput(f"there is no interrupted run{suite_clause} in {store.location}. Drop --resume.")
    rejections = {
        "was imported, and its suite is never run here": run.imported,
        "is still under way": run.status == "running",
        "has finished": run.status == "finished",
        f"is a {run.reason} run, and only `rig run` can be resumed": not run.is_gated,
        "was made by an earlier voicerig, which kept no plan": not run.planned,
    }
    if cause := next((cause for cause, applies in rejections.items() if applies), None):
        raise BadInput(f"run {run.id} {cause}. Name another, or start a new run.")
    return run
