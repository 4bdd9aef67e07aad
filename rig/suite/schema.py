"""The root `Suite` model, the inheritance of its settings, and its load, profile and sweep sections."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from rig.suite.agent import Agent, EnvName, EnvValue, Llm, Recognition, merge_llm_settings
from rig.suite.callers import Context, Personas, get_context_names
from rig.suite.expectations import Expect, Judge, Probe
from rig.suite.fields import Data, Item, Milliseconds, OneOrMany, Scalar, Section, SuitePath, Text, Unquoted
from rig.suite.noise import Noise
from rig.suite.scenario import CallSettings, Limits, Scenario, TurnSettings
from rig.suite.stubs import Stubs

MAX_LOAD = 100_000
"""Concurrent calls."""
MAX_RATE = 1000

Seconds = Annotated[float, Field(ge=0, le=86_400)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Load(Section):
    calls: Annotated[int, Field(ge=1, le=MAX_LOAD)] | None = None
    """The target number of concurrent calls. When a call ends, another is dialled."""
    rate: Annotated[float, Field(gt=0, le=MAX_RATE)] | None = None
    """The target number of new calls per second, at seeded random times, however many calls are active."""
    ramp_s: Seconds = 60
    """The duration of the ramp from zero to the target."""
    hold_s: Seconds = 60
    """How long the load stays at the target, excluding any spike."""
    spike: Annotated[float, Field(gt=0, le=MAX_LOAD)] | None = None
    """A higher number of calls, or a higher rate, to jump to halfway through the hold."""
    spike_s: Annotated[Seconds, Field(gt=0)] = 20
    """The duration of the spike."""
    latency_p50_ms: Milliseconds | None = None
    """Fail if the median reply latency over the whole test exceeds this."""
    latency_p95_ms: Milliseconds | None = None
    """Fail if the 95th percentile of reply latency over the whole test exceeds this."""
    latency_p99_ms: Milliseconds | None = None
    """Fail if the 99th percentile of reply latency over the whole test exceeds this."""
    failure_rate: Fraction = 0
    """The maximum fraction of failed calls, such as 0.01. A hard gate fails the test at any value."""
    transcribe: Fraction = 0.05
    """The fraction of calls that are transcribed and checked. The others are only timed."""
    keep_audio: Fraction = 0.05
    """The fraction of calls whose recording is kept. Calls that fail or end in an error are always kept."""

    @model_validator(mode="after")
    def _validate_profile(self) -> Self:
        if self.calls and self.rate:
            raise ValueError("both `calls` (concurrent) and `rate` (new calls per second) are set. Keep one")
        if not (self.ramp_s or self.hold_s or self.spike):
            raise ValueError("`ramp_s` and `hold_s` are both 0. Give the load a ramp or a hold")
        if self.spike and self.spike <= (level := self.calls or self.rate or 0):
            raise ValueError(f"a spike of {self.spike:g} is no higher than the load of {level:g}. Raise it")
        if self.spike and self.rate and self.spike > MAX_RATE:
            raise ValueError(f"`spike` ({self.spike:g}) exceeds {MAX_RATE} new calls a second. Lower it")
        return self


Strategy = Literal["grid", "one_at_a_time", "random"]

MAX_POINTS = 1000
_MAX_RANGE_STEPS = 10_000
_RANGE_KEYS = ("from", "to", "step")


def _expand_range(value: Any) -> Any:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if value.keys() != set(_RANGE_KEYS):
        raise ValueError(
            "this takes a list of values, or `{from: 0, to: 1, step: 0.25}`. Name a nested field with dots"
        )
    try:
        first, last, step = (Decimal(str(value[name])) for name in _RANGE_KEYS)
        step_count = int((last - first) / step) if step > 0 and last >= first else None
    except ArithmeticError, ValueError:
        raise ValueError("from, to and step take numbers. Write digits alone, as in 0.25") from None
    if step_count is None or step_count > _MAX_RANGE_STEPS:
        raise ValueError(
            f"a range rises from `from` to `to` in at most {_MAX_RANGE_STEPS:,} steps. Check them"
        )
    return [Unquoted(f"{first + step * index:f}") for index in range(step_count + 1)]


def _validate_not_empty(values: list[Item]) -> list[Item]:
    if not values:
        raise ValueError("this has no values. List some, or remove it")
    return values


Axis = Annotated[
    list[Item],
    BeforeValidator(_expand_range),
    AfterValidator(_validate_not_empty),
    WithJsonSchema({"type": ["array", "object", "string", "number", "boolean"]}),
]


class Profile(Section):
    """Overrides of the suite's `agent` settings."""

    parameters: dict[Text, Data] = {}
    """Merged over `agent.parameters`. On `chat` and `realtime`, a dotted name sets a nested field."""
    env: dict[EnvName, EnvValue] = {}
    """Merged over `agent.env`."""
    model: Text | None = None
    """Replaces `agent.model`."""
    prompt: SuitePath | None = None
    """Replaces `agent.prompt`."""

    def get_overrides(self, agent: Agent, *, is_nested: bool) -> dict[str, Any]:
        """The settings of `agent` that change. With `is_nested`, a dotted parameter names a nested field."""
        overrides: dict[str, Any] = self.model_dump(include={"model", "prompt"}, exclude_none=True)
        if self.parameters:
            overrides["parameters"] = _merge_parameters(agent.parameters, self.parameters, is_nested)
        if self.env:
            overrides["env"] = agent.env | self.env
        return overrides


def _merge_parameters(base: Any, changes: Mapping[str, Any], is_nested: bool) -> dict[str, Any]:
    merged = dict(base) if isinstance(base, dict) else {}
    for name, value in changes.items():
        if is_nested and "." in name:
            name, _, rest = name.partition(".")
            value = {rest: value}
        merged[name] = (
            _merge_parameters(merged.get(name), value, is_nested) if isinstance(value, dict) else value
        )
    return merged


class Sweep(Section):
    """The agent settings that `rig sweep` varies."""

    parameters: dict[Text, Axis[Data]] = {}
    """The values to try for each parameter: a list, or a range such as `{from: 0, to: 1, step: 0.25}`."""
    env: dict[EnvName, Axis[EnvValue]] = {}
    """The values to try for each environment variable of `agent.command`: a list or a range."""
    model: OneOrMany[Text] = []
    """Models to try, on `chat` and `realtime`."""
    prompt: OneOrMany[SuitePath] = []
    """Prompt files to try, on `chat` and `realtime`."""
    strategy: Strategy = "grid"
    """`grid` runs every combination. `one_at_a_time` runs the unchanged agent, then each value alone.
    `random` runs a sample of the combinations."""
    points: Annotated[int, Field(ge=1, le=MAX_POINTS)] = 10
    """The number of combinations that `random` samples, using the suite's seed."""
    scenarios: OneOrMany[Text] = []
    """The ids of the scenarios to run at each point. All by default."""
    stop_below: Annotated[float, Field(ge=0, le=100)] | None = None
    """Stop the sweep if the first point's mean score is below this."""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    """The sweep's language-model token budget. A point that would exceed it is not started."""

    @model_validator(mode="after")
    def _validate_axes(self) -> Self:
        if not (self.parameters or self.env or self.model or self.prompt):
            raise ValueError("this varies nothing. Add values, as in `parameters: {temperature: [0, 0.7]}`")
        return self


def iter_credential_candidates(*sections: Agent | Profile | Sweep | None) -> Iterator[tuple[str, str]]:
    """Yield the parameters and variables that may be credentials, by name.

    Short numbers and booleans are skipped, even under a name such as SESSION_TIMEOUT.
    """
    for section in filter(None, sections):
        for name, values in (*section.parameters.items(), *section.env.items()):
            for value in values if isinstance(values, list) else [values]:
                if isinstance(value, str) and not re.fullmatch(r"[\d.]{1,6}|true|false", value):
                    yield name, value


Inner = TypeVar("Inner", bound=TurnSettings)

MAX_CONCURRENCY = 5000


class Suite(CallSettings):
    name: Text
    """The suite's name. Defaults to the file name without its extension."""
    description: Scalar | None = None
    """Free text for documentation."""
    concurrency: Annotated[int, Field(ge=1, le=MAX_CONCURRENCY)] = 1
    """The number of concurrent calls."""
    agent: Agent
    """The agent under test."""
    stubs: Stubs | None = None
    """Stubs for the agent's tools."""
    recognition: Recognition = Recognition()
    """The speech recognition that transcribes the agent."""
    judge: Judge = Judge()
    """The rubric and the judge's settings."""
    llm: Llm | None = None
    """The language model that judges calls and plays personas."""
    probes: OneOrMany[Probe] = []
    """Yes-or-no questions that the judge's model answers about each call. They do not affect verdicts."""
    personas: Personas = Personas()
    """Settings for playing and generating personas."""
    profiles: dict[Text, Profile] = {}
    """Named sets of agent settings, selected with `--profile`."""
    sweep: Sweep | None = None
    """The agent settings that `rig sweep` varies."""
    load: Load = Load()
    """The load profile and thresholds of `rig load`. Command-line options override them."""
    matchers: dict[Text, Annotated[OneOrMany[Expect], Field(min_length=1)]] = {}
    """Named lists of expectations, which any `expect` can refer to."""
    contexts: dict[Text, Context] = {}
    """Named sets of variables, which any `context` can refer to."""
    include: OneOrMany[Text] = []
    """Further scenario files, as paths or glob patterns such as `cases/*.yaml`."""
    scenarios: list[Scenario] = []
    """The scenarios to run."""

    def resolve_scenario(self, scenario: Scenario) -> Scenario:
        """Apply inherited settings to `scenario` and its turns, and expand named matchers and contexts."""
        resolved = _inherit_settings(scenario, self, CallSettings)
        voiceless = resolved.model_copy(update={"voice": None})
        turns = [
            _inherit_settings(
                step, voiceless if step.overrides_language(resolved.language) else resolved, TurnSettings
            )
            for step in resolved.turns
        ]
        turns = [step.model_copy(update={"expect": self._expand_matchers(step.expect)}) for step in turns]
        overrides = {
            "turns": turns,
            "expect": self._expand_matchers(resolved.expect),
            "context": self.resolve_context(scenario),
        }
        return resolved.model_copy(update=overrides)

    def get_llm(self, role: Literal["judge", "caller"]) -> Llm | None:
        """Return None if no server is configured for `role`."""
        llm = merge_llm_settings(self.llm, self.judge.llm if role == "judge" else self.personas.llm)
        return llm if llm and llm.url else None

    def resolve_context(self, scenario: Scenario | None = None) -> dict[str, str]:
        """Merge the context variables. A scenario's named contexts replace the suite's named contexts."""
        scenario_context = scenario.context if scenario else {}
        outer = {} if get_context_names(scenario_context) else self._expand_contexts(self.context)
        return outer | self.context | self._expand_contexts(scenario_context) | scenario_context

    def _expand_contexts(self, context: dict[str, str]) -> dict[str, str]:
        contexts = (
            self.contexts[name].get_variables()
            for name in get_context_names(context)
            if name in self.contexts
        )
        return {name: value for variables in contexts for name, value in variables.items()}

    def _expand_matchers(self, expects: list[Expect]) -> list[Expect]:
        expanded = []
        for expect in expects:
            for name in expect.matcher or ():
                matcher = self.matchers.get(name, ())  # a draft may refer to a missing matcher
                expanded += [member.with_matcher_name(name) for member in matcher]
            if not expect.matcher:
                expanded.append(expect)
            elif checks := dict(expect.list_checks()):
                expanded.append(Expect.model_construct(**checks))
        return [
            expectation.model_copy(update={"order": expectation.order.with_source(self.stubs)})
            if expectation.order
            else expectation
            for expectation in expanded
        ]


def _inherit_settings[Inner: TurnSettings](
    inner: Inner, outer: TurnSettings, shared: type[TurnSettings]
) -> Inner:
    update: dict[str, Any] = {}
    for name in shared.model_fields.keys() & outer.model_fields_set:
        value = getattr(outer, name)
        if isinstance(value, list):
            update[name] = value + getattr(inner, name)
        elif isinstance(value, dict):
            update[name] = value | getattr(inner, name)
        elif isinstance(value, Noise):
            update[name] = inner.noise.merge_over(value)
        elif isinstance(value, Limits):
            inner_limits = getattr(inner, name)
            update[name] = value.model_copy(update=inner_limits.model_dump(exclude_unset=True))
        elif name not in inner.model_fields_set:
            update[name] = value
    return inner.model_copy(update=update)
