"""The Python API for running suites, and the run options and profiles that the commands share.

Slow imports are deferred until the first call worker has been started.
"""

from __future__ import annotations  # inspect.signature must not evaluate names imported for type checking

import asyncio
import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from rig.config.watch import VARIABLE
from rig.errors import BadInput, suggest_name
from rig.observer import Observer
from rig.record.comparison import ProfileVersion
from rig.runner.plan import CallerSource, Plan, make_plan
from rig.runner.preflight import validate_agent
from rig.suite.loader import Problem, SuiteFile, load_suite
from rig.suite.parser import KeyPath
from rig.suite.schema import Profile, iter_credential_candidates
from rig.suite.secrets import Secrets
from rig.text.files import read_prose
from rig.text.formatting import map_strings
from rig.workers.call_pool import CallWorkerPool

if TYPE_CHECKING:
    from rig.record import Run
    from rig.runner.scheduler import Runner, RunPolicy
    from rig.store.store import Store


class NothingFailedError(BadInput):
    """`failed` was set, and no scenario is failing."""


class CommonOptions(TypedDict, total=False):
    agent: str | Mapping[str, Any] | None
    """A URL, or settings, that override the suite's `agent`."""
    concurrency: int | None
    home: str | Path | None
    """The data directory. RIG_HOME by default."""
    observer: Observer | None
    label: str | None
    """A name for the version under test. RIG_LABEL by default."""
    cluster: str | None
    """The address of a Dask scheduler, whose workers then make the calls."""


class RunOptions(CommonOptions, total=False):
    only: Collection[str]
    """Scenario ids."""
    tags: Collection[str]
    seed: int | None
    repeat: int | None
    transcribe: bool
    profile: str | None
    failed: bool
    """Only the scenarios that last failed, or gave no result."""


_PLAN_OPTIONS = ("only", "tags", "seed", "repeat", "concurrency", "transcribe")


def run_suite(suite: str | Path, **options: Unpack[RunOptions]) -> Run:
    """Make a suite's calls, and return the judged run.

    An agent's failure is reported in the run's verdict. Raises BadInput, before any call, if the suite is
    invalid, and RigError if the rig cannot run it.
    """
    return asyncio.run(run_suite_async(suite, **options))


async def run_suite_async(suite: str | Path, **options: Unpack[RunOptions]) -> Run:
    """Like `run_suite`. Cancellation hangs up, and stores the calls that had finished."""
    async with open_call_pool(options.get("cluster")) as call_pool:
        return await _run_plan(plan_suite(Path(suite), options), call_pool, options)


async def run_plan_async(plan: Plan, **options: Unpack[CommonOptions]) -> Run:
    async with open_call_pool(options.get("cluster")) as call_pool:
        return await _run_plan(plan, call_pool, options)


async def rerun_async(
    run: str, scenario: str | None = None, suite: Path | None = None, **options: Unpack[CommonOptions]
) -> Run:
    """Repeat a stored run with the same audio, edits and faults. An imported run needs `suite`."""
    async with open_call_pool(options.get("cluster")) as call_pool:
        from rig.api.rerun import plan_rerun

        plan, _ = plan_rerun(
            run, scenario, get_agent_overrides(options), options.get("concurrency"), get_home(options), suite
        )
        return await _run_plan(replace(plan, reason="rerun", label=options.get("label")), call_pool, options)


async def resume_async(
    run: str | None = None, suite: str | Path | None = None, **options: Unpack[CommonOptions]
) -> Run:
    """Make the remaining calls of an interrupted run: by default the newest, of `suite` if given."""
    async with open_call_pool(options.get("cluster")) as call_pool:
        from rig.api.rerun import plan_resumed_run

        return await _run_plan(
            plan_resumed_run(run, Path(suite) if suite else None, options), call_pool, options
        )


def open_call_pool(cluster: str | None = None) -> aclosing[CallWorkerPool]:
    """Start the first call worker now. Each run adds the others that it needs."""
    return aclosing(CallWorkerPool(cluster))


def open_run(
    plan: Plan,
    call_pool: CallWorkerPool,
    home: Path | None,
    observer: Observer,
    policy: RunPolicy | None = None,
) -> AbstractAsyncContextManager[Runner]:
    """Set up and store one run of `plan`. Cancellation hangs up, and stores the calls that had finished."""
    from rig.runner.scheduler import open_runner

    return open_runner(plan, call_pool, home, observer, policy, _load_caller_sources)


async def _load_caller_sources(plan: Plan, store: Store, observer: Observer) -> Mapping[str, CallerSource]:
    if not any(planned.scenario.replay for planned in plan.calls):
        return {}
    from rig.replay.loader import load_original_calls

    return await load_original_calls(plan, store, observer)


def plan_suite(path: Path, options: RunOptions) -> Plan:
    if unknown := sorted(options.keys() - RunOptions.__optional_keys__):
        raise TypeError(f"there is no option named {unknown[0]!r}")
    agent, profile = get_agent_overrides(options), options.get("profile")
    plan_options: dict[str, Any] = {name: value for name, value in options.items() if name in _PLAN_OPTIONS}
    plan = make_plan(load_suite(path, agent), **plan_options)
    plan = replace(plan, options=plan.options | {"agent": agent}, label=options.get("label"))
    plan = apply_named_profile(plan, profile) if profile else plan
    if not options.get("failed"):
        return plan

    from rig.api.rerun import select_failed_scenarios

    return select_failed_scenarios(plan, get_home(options))


def get_agent_overrides(options: CommonOptions) -> dict[str, Any]:
    from rig.wire.sip.message import is_sip

    agent = options.get("agent")
    if not isinstance(agent, str):
        return dict(agent or {})
    return {"url": agent} | ({"transport": "sip"} if is_sip(agent) else {})


def get_home(options: CommonOptions) -> Path | None:
    return Path(home) if (home := options.get("home")) else None


async def _run_plan(plan: Plan, call_pool: CallWorkerPool, options: CommonOptions) -> Run:
    async with open_run(plan, call_pool, get_home(options), options.get("observer") or Observer()) as runner:
        await runner.run_calls(plan.calls)
    return runner.run


def apply_named_profile(plan: Plan, name: str) -> Plan:
    return apply_profile(plan, name, find_profile(plan.source, name), ("profiles", name))


def find_profile(source: SuiteFile, name: str) -> Profile:
    profiles = source.suite.profiles
    if name not in profiles:
        hint = suggest_name(name, list(profiles)) if profiles else "Add it under `profiles:`."
        raise BadInput(f"{source.document.path}: there is no profile {name!r}. {hint}")
    return profiles[name]


def recompute_profile_version(source: SuiteFile, stored: ProfileVersion) -> ProfileVersion:
    """Recompute a profile's version for a rerun. It differs if a variable or the prompt file changed."""
    settings = expand_variables(stored.model_dump(include={"parameters", "env", "model"}))
    prompt = source.directory / stored.prompt if stored.prompt else None
    return _compute_profile_version(
        source, stored.name, Profile.model_construct(prompt=prompt, **settings), None
    )


def expand_variables(stored: Any) -> Any:
    """Replace each stored `${NAME}` placeholder with the environment variable's value."""
    return map_strings(stored, partial(VARIABLE.sub, lambda match: os.environ.get(match[1], match[0])))


def apply_profile(
    plan: Plan, name: str, profile: Profile, key_path: KeyPath, sweep: str | None = None
) -> Plan:
    """`key_path` locates the profile in the suite file."""
    source, agent = plan.source, plan.source.suite.agent
    source.raise_validation_error(list(_find_ineffective_settings(plan, profile, key_path)))
    changes = profile.get_overrides(agent, is_nested=plan.transport.is_model)
    agent = agent.model_copy(update=changes)
    source.raise_validation_error(
        [((*key_path, *setting_path[1:]), message) for setting_path, message in validate_agent(agent)]
    )
    # A rerun loads the suite with these overrides.
    overrides = plan.options.get("agent", {}) | agent.model_dump(mode="json", include=set(changes))
    return replace(
        plan,
        source=replace(source, suite=source.suite.model_copy(update={"agent": agent})),
        options=plan.options | {"agent": overrides},
        profile=_compute_profile_version(source, name, profile, sweep),
    )


def _compute_profile_version(
    source: SuiteFile, name: str, profile: Profile, sweep: str | None
) -> ProfileVersion:
    content = profile.model_dump(exclude={"prompt"})
    prompt_text = profile.prompt and read_prose(profile.prompt)
    # Masked, so that rotating a key does not change the version and the hash cannot reveal the key.
    placeholders = (
        Secrets({}).add_request("", dict(iter_credential_candidates(profile))).verbatim.placeholders
    )
    credentials = Secrets(placeholders, frozenset(placeholders))
    hashed = json.dumps([credentials.mask_data(content), prompt_text], sort_keys=True)
    return ProfileVersion(
        name=source.secrets.mask(name),
        version=hashlib.sha256(hashed.encode()).hexdigest()[:12],
        prompt=profile.prompt and os.path.relpath(profile.prompt, source.directory),
        sweep=sweep,
        **source.secrets.mask_data(content),
    )


def _find_ineffective_settings(plan: Plan, profile: Profile, key_path: KeyPath) -> Iterator[Problem]:
    """Reject settings that cannot reach the agent: they would compare the agent with itself."""
    agent, is_model = plan.source.suite.agent, plan.transport.is_model
    if profile.env and not agent.command:
        fix = "Add `agent.command`, or use `parameters`."
        yield (*key_path, "env"), f"`env` reaches only an agent that the rig starts. {fix}"
    if profile.model and not is_model:
        fix = "Pass it in `parameters` or `env`."
        yield (*key_path, "model"), f"the {agent.transport} transport cannot choose the agent's model. {fix}"
    in_context = {name for call in plan.calls for name in call.scenario.context}
    for name in () if is_model else sorted(in_context & profile.parameters.keys()):
        fix = "Move it from `context` to `agent.parameters`."
        yield (*key_path, "parameters", name), f"`context` sets {name!r} too, and would override this. {fix}"
