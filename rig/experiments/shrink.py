"""Shrinks a failed call to the smallest scenario that fails in the same way, and writes it as a suite.

Smaller means fewer turns first, then fewer conditions (noise settings and stub faults).
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from rig.errors import BadInput
from rig.judge.checks import CHECKS
from rig.judge.verdict import format_expectation
from rig.observer import Observer
from rig.record import Call, Finding
from rig.runner.plan import Plan, PlannedCall
from rig.runner.scheduler import Runner
from rig.suite.expectations import Expect
from rig.suite.hashing import compute_scenario_hash
from rig.suite.includes import INHERITED_KEYS, extract_single_scenario, is_single_scenario
from rig.suite.loader import SuiteFile, get_environment_secrets
from rig.suite.noise import Noise
from rig.suite.scenario import Scenario, TurnSettings
from rig.suite.stubs import Faults, Stubs
from rig.suite.writer import VerbatimItem, emit_block, parse_raw, rewrite_document, to_json_data

Noisy = TypeVar("Noisy", bound=TurnSettings)

_NO_FAULTS = Faults()


@dataclass(frozen=True)
class Condition:
    setting: str
    tool: str | None = None
    """None for a noise condition."""

    def describe(self, scenario: Scenario, stubs: Stubs | None) -> str:
        if self.tool:
            value = getattr(_resolve_faults(scenario, stubs)[self.tool], self.setting)
            formatted = (
                "-".join(dict.fromkeys(f"{end:g}" for end in value)) if isinstance(value, tuple) else value
            )
            return f"{self.tool} {self.setting} {formatted}"
        noise, names = next(
            (section.noise.expand_preset(), names)
            for section in (scenario, *scenario.turns)
            for names in section.noise.list_conditions()
            if names[0] == self.setting
        )
        return " ".join(
            f"{name} {getattr(noise, name)}".removesuffix(".0") for name in names if name != "words"
        )


def list_conditions(scenario: Scenario, stubs: Stubs | None) -> list[Condition]:
    sections = (scenario, *scenario.turns)
    conditions = [Condition(names[0]) for section in sections for names in section.noise.list_conditions()]
    for tool, faults in _resolve_faults(scenario, stubs).items():
        switches = ("latency_ms", "error_rate", "fail_first")
        conditions += [
            Condition(name, tool) for name in switches if getattr(faults, name) != getattr(_NO_FAULTS, name)
        ]
    return list(dict.fromkeys(conditions))


def remove_conditions(scenario: Scenario, dropped: Collection[Condition]) -> Scenario:
    def remove_noise(section: Noisy) -> Noisy:
        noise = section.noise.expand_preset()
        kept_fields = [
            name for names in noise.list_conditions() if Condition(names[0]) not in dropped for name in names
        ]
        return section.model_copy(
            update={"noise": Noise.model_construct(**{name: getattr(noise, name) for name in kept_fields})}
        )

    for condition in dropped:
        if condition.tool:
            scenario = set_fault(
                scenario, condition.tool, condition.setting, getattr(_NO_FAULTS, condition.setting)
            )
    return remove_noise(scenario).model_copy(update={"turns": list(map(remove_noise, scenario.turns))})


def set_fault(scenario: Scenario, tool: str, setting: str, value: Any) -> Scenario:
    faults = scenario.faults.get(tool, _NO_FAULTS).model_copy(update={setting: value})
    return scenario.model_copy(update={"faults": scenario.faults | {tool: faults}})


def _resolve_faults(scenario: Scenario, stubs: Stubs | None) -> dict[str, Faults]:
    return {
        name: tool.model_copy(update=scenario.faults.get(name, _NO_FAULTS).model_dump(exclude_unset=True))
        for name, tool in (stubs.tools if stubs else {}).items()
    }


_MAJORITY = 2
"""Out of three trials."""


class SearchAbortedError(Exception):
    """The search cannot continue. The message gives the reason."""


@dataclass
class TrialRunner:
    plan: Plan
    runner: Runner
    max_calls: int
    call_count: int = 0
    last_trials: Sequence[Call] = ()

    async def run_majority_vote(
        self, scenario: Scenario, repeats: Sequence[int], predicate: Callable[[Call], bool]
    ) -> list[Call]:
        """Return the calls that satisfy `predicate` if two of three trials do, and otherwise no calls."""
        calls: list[Call] = []
        self.last_trials = calls
        while True:
            matching = list(filter(predicate, calls))
            if (remaining_count := _MAJORITY - max(len(matching), len(calls) - len(matching))) == 0:
                return matching if len(matching) >= _MAJORITY else []
            calls += await self._run_calls(scenario, repeats[len(calls) : len(calls) + remaining_count])

    async def _run_calls(self, scenario: Scenario, repeats: Sequence[int]) -> list[Call]:
        """Run the calls. A call that ends in an error is inconclusive, and is retried once."""
        scenario_hash = compute_scenario_hash(scenario, self.plan.source)
        conclusive: list[Call] = []
        for _ in range(2):
            if self.call_count + len(repeats) > self.max_calls:
                raise SearchAbortedError(f"it reached --max-calls {self.max_calls}")
            self.call_count += len(repeats)
            calls = await self.runner.run_calls(
                [PlannedCall(scenario, scenario_hash, repeat) for repeat in repeats]
            )
            inconclusive = [
                call for call in calls if call.verdict == "error" or call.ended.reason == "unreachable"
            ]
            conclusive += [call for call in calls if call not in inconclusive]
            if not (repeats := [call.repeat for call in inconclusive]):
                return conclusive
        cause = next(finding for finding in inconclusive[0].findings if finding.severity != "warn")
        raise SearchAbortedError(f"calls could not be made ({cause.kind}: {cause.message})")


Part = TypeVar("Part")

_CALL_ENDING_KINDS = ("hangs_up", "transfers", "transfers_to")


@dataclass
class ShrinkResult:
    outcome: Literal["least", "flaky", "unfinished"]
    finding: Finding
    scenario: Scenario
    """The smallest scenario that was observed to fail."""
    original_turn_count: int
    is_reproduced: bool
    kept: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    call_count: int = 0
    stopped_because: str | None = None
    candidate_count: int = 0
    """The number of smaller scenarios that were tried to a result."""
    untried_turns: list[int] = field(default_factory=list)
    """The indices of the turns that were kept without a trial, because the failed check depends on them."""


class Shrinker:
    def __init__(self, trials: TrialRunner, planned: PlannedCall, failed: Call, observer: Observer) -> None:
        self._trials, self._observer = trials, observer
        self._original, self._repeats = planned.scenario, [planned.repeat] * 3
        self._stubs = trials.plan.source.suite.stubs
        self._failures = [finding for finding in failed.findings if finding.severity == "fail"]
        # Prefer a failed expectation to a built-in finding, which may be a symptom of the same fault.
        self._target = next((finding for finding in self._failures if finding.expected), self._failures[0])
        self._is_turn_expectation = any(
            expectation.expected == self._target.expected and expectation.step is not None
            and expectation.step == self._target.step
            for expectation in failed.expectations
        )  # fmt: skip
        self._all_conditions = list_conditions(self._original, self._stubs)
        self._turns = list(range(len(self._original.turns)))
        self._conditions = list(self._all_conditions)
        self._passing: list[Call] = []
        self._tried: set[tuple[int | Condition, ...]] = set()
        self._required_turns: set[int] = set()

    async def shrink(self) -> ShrinkResult:
        outcome: Literal["least", "flaky", "unfinished"] = "least"
        stopped_because, is_reproduced = None, False
        try:
            self._observer.preparing("Trying the call as it was")
            if is_reproduced := await self._reproduces_failure(self._turns, self._conditions):
                await self._minimize_scenario()
            else:
                outcome = "flaky"
        except SearchAbortedError as reason:
            outcome, stopped_because = "unfinished", str(reason)
        descriptions = {
            condition: condition.describe(self._original, self._stubs) for condition in self._all_conditions
        }
        return ShrinkResult(
            outcome,
            self._target,
            self._build_candidate(self._turns, self._conditions),
            len(self._original.turns),
            is_reproduced,
            kept=[descriptions.pop(condition) for condition in self._conditions],
            dropped=list(descriptions.values()),
            call_count=self._trials.call_count,
            stopped_because=stopped_because,
            candidate_count=max(0, len(self._tried) - 1),  # the first trial is the original scenario
            untried_turns=sorted(self._required_turns),
        )

    async def _minimize_scenario(self) -> None:
        if self._conditions:
            self._observer.preparing("Trying it without its conditions")
            self._passing = await self._run_without_conditions(self._turns)
            if not self._passing and await self._reproduces_failure(self._turns, []):
                self._conditions = []
        self._required_turns = needed = self._find_required_turns()
        await _drop_by_bisection(
            [index for index in reversed(self._turns) if index not in needed], self._drop_turns
        )
        await _drop_by_bisection(list(self._conditions), self._drop_conditions)

    def _find_required_turns(self) -> set[int]:
        """Return the turns that must stay: any `says` fails trivially once its question is removed."""
        target = self._target
        is_positive_check = target.kind in CHECKS and CHECKS[target.kind].requires_action
        if is_positive_check and not self._passing:
            # There is no passing call to validate a candidate against, so keep all preceding turns.
            return set(self._turns[: (target.step or 0) + 1] if self._is_turn_expectation else self._turns)
        if self._is_turn_expectation or not is_positive_check:
            return set() if target.step is None else {target.step}
        matching = (
            expectation
            for expectation in self._passing[0].expectations
            if expectation.expected == target.expected
        )
        return {expectation.met_by for expectation in matching if expectation.met_by is not None}

    async def _drop_turns(self, dropped: Sequence[int]) -> bool:
        turns = [index for index in self._turns if index not in dropped]
        is_first_barge_in = bool(turns) and self._original.turns[turns[0]].overlap_after_ms is not None
        if is_first_barge_in and self._trials.plan.source.suite.agent.greeting == "none":
            return False
        self._observer.preparing(
            f"Trying it without turn {', '.join(str(index + 1) for index in sorted(dropped))}"
        )
        # Run the clean call first: a missing question is the most common reason to keep a turn.
        if (
            self._passing and not await self._run_without_conditions(turns)
        ) or not await self._reproduces_failure(turns, self._conditions):
            return False
        self._turns = turns
        return True

    async def _drop_conditions(self, dropped: Sequence[Condition]) -> bool:
        conditions = [condition for condition in self._conditions if condition not in dropped]
        if self._passing and not conditions:
            return False
        self._observer.preparing(f"Trying it without {', '.join(condition.setting for condition in dropped)}")
        if not await self._reproduces_failure(self._turns, conditions):
            return False
        self._conditions = conditions
        return True

    async def _reproduces_failure(self, turns: list[int], conditions: list[Condition]) -> bool:
        known_kinds = {"no_finding", *(finding.kind for finding in self._failures)}

        def is_same_failure(call: Call) -> bool:
            return (
                self._has_target_finding(call)
                and {finding.kind for finding in call.findings if finding.severity == "fail"} <= known_kinds
            )

        return bool(await self._run_candidate(turns, conditions, is_same_failure))

    async def _run_without_conditions(self, turns: list[int]) -> list[Call]:
        return await self._run_candidate(turns, [], lambda call: not self._has_target_finding(call))

    async def _run_candidate(
        self, turns: list[int], conditions: list[Condition], predicate: Callable[[Call], bool]
    ) -> list[Call]:
        candidate = self._build_candidate(turns, conditions)
        calls = await self._trials.run_majority_vote(candidate, self._repeats, predicate)
        self._tried.add((*turns, *conditions))
        return calls

    def _has_target_finding(self, call: Call) -> bool:
        target = (self._target.kind, self._target.expected, "fail")
        return any((finding.kind, finding.expected, finding.severity) == target for finding in call.findings)

    def _build_candidate(self, turns: list[int], conditions: list[Condition]) -> Scenario:
        """Keep only the target, hang-up and transfer expectations. Others may depend on removed turns."""
        original, target = self._original, self._target

        def filter_expectations(expects: list[Expect], *, may_be_target: bool) -> list[Expect]:
            return [
                Expect.model_construct(**{kind: value}).with_matcher_name(expect.from_matcher)
                for expect in expects
                for kind, value in expect.list_checks()
                if kind in _CALL_ENDING_KINDS
                or (may_be_target and format_expectation(kind, value) == target.expected)
            ]

        steps = [
            step.model_copy(
                update={"expect": filter_expectations(step.expect, may_be_target=index == target.step)}
            )
            for index, step in enumerate(original.turns)
            if index in turns
        ]
        forbidden = [
            phrase
            for phrase in original.forbidden
            if format_expectation("forbidden_phrase", phrase) == target.expected
        ]
        expect = filter_expectations(original.expect, may_be_target=not self._is_turn_expectation)
        if not target.expected:
            expect.append(Expect(no_finding=target.kind))
        update = {
            "turns": steps,
            "expect": expect,
            "forbidden": forbidden,
            "repeat": 1,
            "first_repeat": self._repeats[0],
        }
        dropped = [condition for condition in self._all_conditions if condition not in conditions]
        return remove_conditions(original.model_copy(update=update), dropped)


async def _drop_by_bisection[Part](
    parts: list[Part], drop: Callable[[Sequence[Part]], Awaitable[bool]]
) -> None:
    """Try to drop all `parts` together, then each half recursively."""
    if parts and not await drop(parts) and len(parts) > 1:
        middle = len(parts) // 2
        await _drop_by_bisection(parts[:middle], drop)
        await _drop_by_bisection(parts[middle:], drop)


def render_single_scenario_suite(scenario: Scenario, source: SuiteFile, agent: dict[str, Any]) -> str:
    """Return the suite's text with `scenario` as its only scenario, keeping comments and `${NAME}`."""
    path = source.document.path
    document = parse_raw(path, source.document.text)
    # `scenario` is resolved, so it already has the settings that it inherited from the suite.
    removed_keys = {
        *INHERITED_KEYS,
        "include",
        *(extract_single_scenario(document.data, path) if is_single_scenario(document.data) else ()),
    }
    data = {key: value for key, value in document.data.items() if key not in removed_keys}
    data["agent"] = data.get("agent", {}) | source.secrets.mask_data(agent)
    item = VerbatimItem(to_json_data(_restore_variables(_serialize_scenario(scenario), source)))
    item.text = emit_block([dict(item)])
    data = to_json_data(data | {"scenarios": [item]})
    text = rewrite_document(document, data, [original.id for original in source.suite.scenarios])
    try:
        is_equivalent = parse_raw(path, text).data == data
    except BadInput:
        is_equivalent = False
    if not is_equivalent:  # a removed entry held an anchor or a merge that the rest depends on
        text = emit_block(data) + "\n"
    return text.replace(f"{source.directory}/", "")


def _restore_variables(data: Any, source: SuiteFile) -> Any:
    if isinstance(data, dict):
        return {name: _restore_variables(item, source) for name, item in data.items()}
    if isinstance(data, list):
        return [_restore_variables(item, source) for item in data]
    if isinstance(data, str):
        is_json = data.startswith(("[", "{"))  # a context's, made of texts that were typed apart
        variables = get_environment_secrets(source.document)
        return source.document.source_texts.get(data.strip()) or (variables.mask(data) if is_json else data)
    return int(data) if isinstance(data, float) and data.is_integer() else data


def _serialize_scenario(scenario: Scenario) -> dict[str, Any]:
    data = _dump_explicit_settings(scenario)
    for name in ("matrix", "repeat", *(name for name in ("seed", "first_repeat") if not data.get(name))):
        data.pop(name, None)
    for faults in data.get("faults", {}).values():
        if len(set(faults.get("latency_ms", ()))) == 1:
            faults["latency_ms"] = faults["latency_ms"][0]
    turns = [_dump_explicit_settings(step) for step in scenario.turns]
    for step, turn in zip(scenario.turns, turns, strict=True):
        for name in TurnSettings.model_fields:
            if getattr(step, name) == getattr(scenario, name):
                turn.pop(name, None)
        if "noise" in data and step.noise != scenario.noise:
            turn["noise"] = {"preset": "clean", **turn.get("noise", {})}
    data.pop("turns", None)
    expect = {"expect": data.pop("expect")} if "expect" in data else {}
    return {"id": scenario.id, **data, "turns": turns, **expect}


def _dump_explicit_settings(section: TurnSettings) -> dict[str, Any]:
    settings = section.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return {name: value for name, value in settings.items() if value not in ([], {}, None)}
