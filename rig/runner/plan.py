"""Expands a suite into the calls that a run will make, and selects each call's caller."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from rig.caller.persona import PersonaPolicy
from rig.caller.policy import CallerPolicy, RuleBasedPolicy
from rig.caller.replay import RecordedCaller
from rig.caller.synthesis import TurnSynthesizer
from rig.errors import BadInput, suggest_name
from rig.hooks import Hooks
from rig.llm.client import ModelClient
from rig.record import Call
from rig.record.call import Caller
from rig.record.comparison import ProfileVersion
from rig.runner.connection import list_unused_settings
from rig.runner.preflight import validate_suite
from rig.stubs.log import RecordedResult
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import SuiteFile, describe_draft
from rig.suite.noise import serialize_cell
from rig.suite.parser import KeyPath
from rig.suite.scenario import Scenario, create_caller_record
from rig.suite.secrets import Secrets
from rig.wire.registry import find_transport
from rig.wire.transport import Transport

MAX_CALLS = 1_000_000


@dataclass(frozen=True)
class PlannedCall:
    scenario: Scenario
    """Resolved, with its matrix cell applied."""
    scenario_hash: str
    repeat: int
    variant: dict[str, Any] = field(default_factory=dict)
    key_path: KeyPath = ()
    """The scenario's key path in the suite file."""

    @property
    def has_noise(self) -> bool:
        return any(section.noise.list_conditions() for section in (self.scenario, *self.scenario.turns))


@dataclass(frozen=True)
class Plan:
    source: SuiteFile
    calls: list[PlannedCall]
    hooks: Hooks
    seed: int
    concurrency: int
    transcribe: bool
    options: dict[str, Any]
    """The overrides of the suite's settings, which the run stores."""
    reason: str = "manual"
    profile: ProfileVersion | None = None
    label: str | None = None
    resumes: str | None = None
    """The id of the interrupted run that these calls belong to. Its stored calls are not repeated."""
    drafts: tuple[str, ...] = ()
    """The ids of the selected scenarios that are skipped as drafts."""

    @cached_property
    def transport(self) -> Transport:
        return find_transport(self.source.suite.agent.transport)

    @cached_property
    def notes(self) -> list[str]:
        agent = self.source.suite.agent
        return [
            f"The {agent.transport} transport has no use for `agent.{name}`."
            for name in list_unused_settings(agent)
        ]


def make_plan(
    source: SuiteFile,
    *,
    only: Collection[str] = (),
    tags: Collection[str] = (),
    seed: int | None = None,
    repeat: int | None = None,
    concurrency: int | None = None,
    transcribe: bool = True,
) -> Plan:
    """Raises BadInput if the options are invalid or preflight finds an error."""
    suite = source.suite
    for name, value, minimum in (("repeat", repeat, 1), ("concurrency", concurrency, 1), ("seed", seed, 0)):
        if value is not None and value < minimum:
            raise BadInput(f"{name} is {value}. Make it {minimum} or more.")
    selected = select_scenarios(source, only, tags)
    runnable = [index for index in selected if not suite.scenarios[index].draft]
    drafts = tuple(suite.scenarios[index].id for index in selected if suite.scenarios[index].draft)
    if not runnable:
        source.raise_validation_error(
            [(("scenarios", index), describe_draft(suite.scenarios[index])) for index in selected]
        )
    hooks = Hooks(source.directory)
    source.raise_validation_error(
        list(validate_suite(suite, runnable, hooks, transcribe=transcribe, concurrency=concurrency))
    )
    calls: list[PlannedCall] = []
    for index in runnable:
        scenario = suite.resolve_scenario(suite.scenarios[index])
        cells, repeats = scenario.matrix.list_cells(), repeat or scenario.repeat
        if not repeat and (scenario.min_pass or 0) > repeats:
            message = (
                f"min_pass is {scenario.min_pass}, but repeat is {repeats}. Raise repeat, or lower min_pass."
            )
            source.raise_validation_error([(("scenarios", index, "min_pass"), message)])
        if len(calls) + len(cells) * repeats > MAX_CALLS:
            raise BadInput(
                f"this run would make over {MAX_CALLS:,} calls. Lower repeat, or narrow the matrix."
            )
        scenario_hash = compute_scenario_hash(scenario, source)
        for cell in cells:
            in_cell = scenario.apply_cell(cell if seed is None else {"seed": seed} | cell)
            calls += (
                PlannedCall(in_cell, scenario_hash, number, serialize_cell(cell), ("scenarios", index))
                for number in range(scenario.first_repeat, scenario.first_repeat + repeats)
            )
    options = {"seed": seed, "repeat": repeat, "concurrency": concurrency, "transcribe": transcribe}
    run_seed = suite.seed if seed is None else seed
    run_concurrency = concurrency or suite.concurrency
    return Plan(source, calls, hooks, run_seed, run_concurrency, transcribe, options, drafts=drafts)


def select_scenarios(source: SuiteFile, only: Collection[str], tags: Collection[str]) -> list[int]:
    """Return the indices of the scenarios that have an id in `only` and a tag in `tags`."""
    suite, path = source.suite, source.document.path
    tags_by_id = {scenario.id: {*suite.tags, *scenario.tags} for scenario in suite.scenarios}
    known_tags = sorted(set().union(*tags_by_id.values()))
    for kind, requested, known in (("scenario", only, list(tags_by_id)), ("tag", tags, known_tags)):
        if unknown := [name for name in requested if name not in known]:
            hint = suggest_name(unknown[0], known) if known else "Add `tags:` to its scenarios."
            raise BadInput(f"{path}: there is no {kind} {unknown[0]!r}. {hint}")
    selected = [
        index
        for index, (scenario_id, scenario_tags) in enumerate(tags_by_id.items())
        if (not only or scenario_id in only) and (not tags or scenario_tags & set(tags))
    ]
    if not selected:
        raise BadInput(f"{path}: none of the scenarios named has one of those tags. Drop --only or --tag.")
    return selected


@dataclass(frozen=True)
class RepeatedCall(PlannedCall):
    """A rerun of a dynamic caller's call. Its scenario is the script of the turns that were spoken."""

    caller: Caller = field(kw_only=True)
    original: Call = field(kw_only=True)


@dataclass(frozen=True)
class InteractiveCall(PlannedCall):
    policy: CallerPolicy = field(kw_only=True)


class CallerSource(Protocol):
    """A recorded caller that replaces a scenario's script. `rig.replay` implements it."""

    @property
    def part(self) -> RecordedCaller: ...

    def list_tool_results(self, scenario: Scenario) -> Sequence[RecordedResult]:
        """Return the results that the stubs are to give again."""

    def initialize_record(self, call: Call, scenario: Scenario) -> None:
        """Describe the source in a new record."""

    def align_turns(self, call: Call, scenario: Scenario) -> None:
        """Match an audio call's turns to the source's, which the judge treats as the script."""

    def add_divergence(self, call: Call, masked_call: Call) -> None:
        """Record in `call` the first turn at which `masked_call` differs from the source."""


def has_dynamic_caller(planned: PlannedCall) -> bool:
    return planned.scenario.has_dynamic_caller or isinstance(planned, InteractiveCall)


def create_planned_caller(planned: PlannedCall) -> Caller | None:
    """Return a new record of a dynamic or repeated caller, or None for a scripted one."""
    if isinstance(planned, RepeatedCall):
        return planned.caller.model_copy(deep=True)
    return create_caller_record(planned.scenario) if has_dynamic_caller(planned) else None


def create_caller_policy(
    planned: PlannedCall, plan: Plan, model: ModelClient | None, voice: TurnSynthesizer
) -> CallerPolicy:
    scenario = planned.scenario
    if isinstance(planned, InteractiveCall):
        return planned.policy
    if not scenario.persona:
        return RuleBasedPolicy(scenario)
    assert model
    # Credentials in the context are for the agent, and must not reach the caller's model.
    credentials = Secrets({}).add_request("", scenario.context)
    context = credentials.mask_data(scenario.context)
    return PersonaPolicy(model, scenario.persona, voice, context, supports_dtmf=bool(plan.transport.keys))
