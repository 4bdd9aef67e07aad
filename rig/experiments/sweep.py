"""Parameter sweeps: one run per point, made sequentially within a token budget, then ranked."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple, Unpack

from rig.analysis.alignment import RunSummary, summarize_run
from rig.analysis.compare import count_tokens, rank_sweep_points
from rig.api import (
    RunOptions,
    apply_profile,
    find_profile,
    get_agent_overrides,
    get_home,
    open_call_pool,
    open_run,
    plan_suite,
)
from rig.errors import BadInput, suggest_name
from rig.observer import Observer
from rig.record import Run
from rig.record.comparison import Ranking
from rig.record.judgement import TokenUsage
from rig.runner.plan import Plan
from rig.stats import create_rng
from rig.suite.loader import SuiteFile, load_suite
from rig.suite.schema import MAX_POINTS, Profile, Sweep
from rig.wire.transport import AudioTransport

_BYTES_PER_TOKEN = 3
_TOKENS_PER_EXCHANGE = 100
_TOKENS_PER_JUDGE_REQUEST = 2000
"""Tokens for the judge's instructions and its response."""
_PERSONA_TURNS = 8
_PERSONA_PROMPT_TOKENS = 500


def estimate_point_tokens(plan: Plan, previous_runs: Sequence[Run]) -> int:
    """Return the largest usage so far, or at least an estimate if no run was complete and uncached."""
    is_measured = any(
        all(call.turns for call in run.calls) and not any(role.cached for role in run.tokens.values())
        for run in previous_runs
    )
    return max([*map(count_tokens, previous_runs), 0 if is_measured else _estimate_from_plan(plan)])


def _estimate_from_plan(plan: Plan) -> int:
    suite = plan.source.suite
    prompt_tokens = suite.agent.prompt.stat().st_size // _BYTES_PER_TOKEN if suite.agent.prompt else 0
    judge_request_count = suite.judge.uses_model(suite.llm) * suite.judge.repeats + bool(suite.probes)
    is_chat, total = not isinstance(plan.transport, AudioTransport), 0
    for call in plan.calls:
        is_persona = call.scenario.persona is not None
        turn_count = _PERSONA_TURNS if is_persona else len(call.scenario.turns) or 1
        # Each request carries the conversation so far.
        conversation_tokens = _TOKENS_PER_EXCHANGE * turn_count * (turn_count + 1) // 2
        total += is_chat * (turn_count * prompt_tokens + conversation_tokens)
        total += is_persona * (turn_count * _PERSONA_PROMPT_TOKENS + conversation_tokens)
        total += judge_request_count * (
            _TOKENS_PER_JUDGE_REQUEST + prompt_tokens + _TOKENS_PER_EXCHANGE * turn_count
        )
    return total


BASELINE_NAME = "as it is"


class Setting(NamedTuple):
    section: str
    name: str | None
    """None for the model and the prompt."""
    value: Any

    def __str__(self) -> str:
        value = "/".join(self.value.parts[-2:]) if isinstance(self.value, Path) else self.value
        return f"{self.name or self.section}={value if isinstance(value, str) else json.dumps(value)}"


def build_sweep_points(sweep: Sweep, base: Profile, seed: int) -> list[tuple[str, Profile]]:
    """Return each point's name and its profile, merged over `base`."""
    axes = list(_iter_axes(sweep))
    combination_count = prod(map(len, axes))
    counts = {
        "grid": combination_count,
        "one_at_a_time": 1 + sum(map(len, axes)),
        "random": min(sweep.points, combination_count),
    }
    if (count := counts[sweep.strategy]) > MAX_POINTS:
        fix = "List fewer values, or use `strategy: random`."
        raise BadInput(f"this sweep has {count:,} points, and the limit is {MAX_POINTS:,}. {fix}")
    points: list[tuple[Setting, ...]]
    if sweep.strategy == "grid":
        points = list(product(*axes))
    elif sweep.strategy == "one_at_a_time":
        points = [(), *((setting,) for axis in axes for setting in axis)]
    else:
        rng = create_rng(seed, "sweep")
        sampled: dict[str, tuple[Setting, ...]] = {}
        while len(sampled) < count:
            point = tuple(map(rng.choice, axes))
            sampled[repr(point)] = point
        points = list(sampled.values())
    return [(", ".join(map(str, point)) or BASELINE_NAME, _to_profile(point, base)) for point in points]


def _iter_axes(sweep: Sweep) -> Iterator[list[Setting]]:
    axes: list[tuple[str, str | None, list[Any]]] = [
        ("model", None, sweep.model),
        ("prompt", None, sweep.prompt),
        *(("parameters", name, values) for name, values in sweep.parameters.items()),
        *(("env", name, values) for name, values in sweep.env.items()),
    ]
    for section, name, values in axes:
        if values:
            yield list({repr(value): Setting(section, name, value) for value in values}.values())


def _to_profile(point: tuple[Setting, ...], base: Profile) -> Profile:
    settings = base.model_dump()
    for section, name, value in point:
        settings[section] = value if name is None else settings[section] | {name: value}
    return base.model_copy(update=settings)


@dataclass
class Sweeper:
    settings: Sweep
    plans: list[Plan]
    data_directory: Path | None
    _finished: list[RunSummary] = field(default_factory=list)
    _stop: Ranking = field(default_factory=lambda: Ranking(stopped="interrupted"))

    @property
    def call_count(self) -> int:
        return sum(len(plan.calls) for plan in self.plans)

    async def run_points(self, observer: Observer) -> Ranking:
        async with open_call_pool() as live:
            for number, plan in enumerate(self.plans, 1):
                if stop := self._check_stop_conditions(plan):
                    self._stop = stop
                    return self.build_ranking()
                observer.preparing(f"Trying point {number} of {len(self.plans)}, {get_point_name(plan)}")
                async with open_run(plan, live, self.data_directory, observer) as runner:
                    await runner.run_calls(plan.calls)
                self._finished.append(summarize_run(runner.run))
        self._stop = Ranking()
        return self.build_ranking()

    def build_ranking(self) -> Ranking:
        """Rank the finished points. This also works on an interrupted sweep."""
        ranking = rank_sweep_points(self._finished)
        ranking.stopped, ranking.not_run = (
            self._stop.stopped,
            [*map(get_point_name, self.plans[len(self._finished) :])],
        )
        ranking.notes += self._stop.notes
        is_counted = any(side.run.tokens.get("agent", TokenUsage()).input for side in self._finished)
        if self.settings.max_tokens and not is_counted:
            ranking.notes.append("The agent's own tokens cannot be seen here, and do not count to the cap.")
        return ranking

    def _check_stop_conditions(self, plan: Plan) -> Ranking | None:
        runs, max_tokens, min_score = (
            [side.run for side in self._finished],
            self.settings.max_tokens,
            self.settings.stop_below,
        )
        score = rank_sweep_points(self._finished).points[0].scorecard.score if len(runs) == 1 else None
        if min_score is not None and score is not None and score < min_score:
            note = f"Stopped early: the first point scored {score:g}, under {min_score:g}."
            return Ranking(stopped="below_threshold", notes=[note])
        used_tokens, needed_tokens = sum(map(count_tokens, runs)), estimate_point_tokens(plan, runs)
        if max_tokens is None or used_tokens + needed_tokens <= max_tokens:
            return None
        cause = (
            f"would take about {needed_tokens:,} tokens, and {max(0, max_tokens - used_tokens):,} "
            f"of {max_tokens:,} are left"
        )
        if not runs:
            raise BadInput(f"the first point {cause}. Raise max_tokens, or sweep fewer scenarios.")
        return Ranking(stopped="token_cap", notes=[f"Stopped at the token cap: the next point {cause}."])


def plan_sweep(path: Path, overrides: dict[str, Any], **options: Unpack[RunOptions]) -> Sweeper:
    """`overrides` replace the suite's `sweep` settings. Every point is validated before the first call."""
    source = load_suite(path, get_agent_overrides(options))
    settings = _get_sweep_settings(source).model_copy(update=overrides)
    base = find_profile(source, name) if (name := options.get("profile")) else Profile()
    options["profile"] = None
    if not (options.get("only") or options.get("tags")):
        options["only"] = settings.scenarios
    plan = replace(plan_suite(path, options), reason="sweep")
    if settings.prompt and not plan.transport.is_model:
        fix = "Give it the file's name in `parameters` or `env`."
        source.raise_validation_error(
            [(("sweep", "prompt"), f"an agent on this transport reads its own prompt. {fix}")]
        )
    if name:
        apply_profile(plan, name, base, ("profiles", name))  # reports an error at the profile's line
    sweep_id = token_hex(4)
    plans = [
        apply_profile(plan, f"{name}, {point}" if name else point, profile, ("sweep",), sweep_id)
        for point, profile in build_sweep_points(settings, base, plan.seed)
    ]
    # Deduplicate: a swept value may equal the agent's current one.
    distinct: dict[str, Plan] = {}
    for point_plan in plans:
        distinct.setdefault(point_plan.source.suite.agent.model_dump_json(), point_plan)
    return Sweeper(settings, list(distinct.values()), get_home(options))


def get_point_name(plan: Plan) -> str:
    assert plan.profile
    return plan.profile.name


def _get_sweep_settings(source: SuiteFile) -> Sweep:
    if not (settings := source.suite.sweep):
        example = "sweep: {parameters: {temperature: [0, 0.7]}}"
        raise BadInput(f"{source.document.path}: this suite has no `sweep`. Add one, as in `{example}`.")
    ids = [scenario.id for scenario in source.suite.scenarios]
    source.raise_validation_error(
        [
            (("sweep", "scenarios", index), f"there is no scenario {name!r}. {suggest_name(name, ids)}")
            for index, name in enumerate(settings.scenarios)
            if name not in ids
        ]
    )
    return settings
