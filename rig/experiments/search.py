"""Adaptive runs: `rig shrink`, and `rig stress`, which bisects one parameter for its failure threshold."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

from rig.api import (
    CommonOptions,
    RunOptions,
    get_agent_overrides,
    get_home,
    open_call_pool,
    open_run,
    plan_suite,
)
from rig.api.rerun import plan_rerun
from rig.errors import BadInput, suggest_name
from rig.experiments.shrink import SearchAbortedError, Shrinker, ShrinkResult, TrialRunner, set_fault
from rig.experiments.stress_parameters import STRESS_PARAMETERS
from rig.observer import Observer
from rig.record import Call
from rig.runner.plan import Plan, PlannedCall
from rig.suite.scenario import Scenario
from rig.suite.stubs import Stubs
from rig.wire.transport import AudioTransport


@dataclass
class StressResult:
    scenario: str
    knob: str
    holds_at: float | None = None
    """The hardest value at which the scenario passed."""
    fails_at: float | None = None
    """The easiest value at which the scenario failed."""
    finding: str | None = None
    """The first failing finding at `fails_at`."""
    tried: list[tuple[float, bool]] = field(default_factory=list)
    """Each value tried, and whether the scenario passed."""
    stopped_because: str | None = None


def apply_stress_parameter(scenario: Scenario, parameter: str, value: float, stubs: Stubs | None) -> Scenario:
    if parameter != "tool_latency_ms":
        cell: dict[str, Any] = {parameter: value}
        if parameter == "snr_db" and not scenario.noise.expand_preset().background:
            cell["background"] = "cafe"
        return scenario.apply_cell(cell)
    if not stubs:
        raise BadInput("the suite has no stubs to slow down. Add `stubs:`, or choose another --knob.")
    for tool in stubs.tools:
        scenario = set_fault(scenario, tool, "latency_ms", (value, value))
    return scenario


async def find_failure_threshold(
    trials: TrialRunner, planned: PlannedCall, parameter: str, easy: float, hard: float, observer: Observer
) -> StressResult:
    """Bisect from `easy` to `hard`. A value fails if two of three trials do, each with different noise."""
    result = StressResult(planned.scenario.id, parameter)
    step = STRESS_PARAMETERS[parameter].step

    async def probe_value(value: float) -> None:
        observer.preparing(f"Trying {result.scenario} at {parameter} {value:g}")
        scenario = apply_stress_parameter(planned.scenario, parameter, value, trials.plan.source.suite.stubs)
        failed = await trials.run_majority_vote(
            scenario, range(planned.repeat, planned.repeat + 3), _has_failed
        )
        if (
            parameter == "tool_latency_ms"
            and not failed
            and not any(call.tool_calls for call in trials.last_trials)
        ):
            result.holds_at = None
            raise SearchAbortedError(
                "the agent called no stub in this scenario, so their latency changes nothing"
            )
        result.tried.append((value, not failed))
        if failed:
            finding = next(finding for finding in failed[0].findings if finding.severity == "fail")
            result.fails_at, result.finding = value, f"{finding.kind}: {finding.message}"
        else:
            result.holds_at = value

    try:
        await probe_value(easy)
        if result.fails_at is None:
            await probe_value(hard)
        while result.holds_at is not None and result.fails_at is not None:
            middle = round(round((result.holds_at + result.fails_at) / 2 / step) * step, 6)
            if not min(result.holds_at, result.fails_at) < middle < max(result.holds_at, result.fails_at):
                break
            await probe_value(middle)
    except SearchAbortedError as reason:
        result.stopped_because = str(reason)
    return result


def _has_failed(call: Call) -> bool:
    return call.verdict == "fail"


async def shrink_failed_call(
    run: str, scenario: str, max_calls: int, suite: Path | None = None, **options: Unpack[CommonOptions]
) -> tuple[ShrinkResult, Plan]:
    observer = options.get("observer") or Observer()
    async with open_call_pool() as live:
        plan, stored = plan_rerun(
            run, scenario, get_agent_overrides(options), options.get("concurrency"), get_home(options), suite
        )
        failures = [
            pair
            for pair in zip(plan.calls, stored, strict=True)
            if pair[1].verdict == "fail" and pair[1].turns
        ]
        if not failures:
            raise BadInput(f"no call of {scenario!r} connected and failed in that run. Name another.")
        planned, failed = failures[0]
        plan = replace(plan, calls=[planned], reason="shrink")
        async with open_run(plan, live, get_home(options), observer) as runner:
            return await Shrinker(
                TrialRunner(plan, runner, max_calls), planned, failed, observer
            ).shrink(), plan


async def stress_suite(
    suite: Path,
    parameter: str,
    easy: float | None,
    hard: float | None,
    max_calls: int,
    **options: Unpack[RunOptions],
) -> list[StressResult]:
    """Return one result for each scenario, using the first cell of its matrix."""
    if parameter not in STRESS_PARAMETERS:
        raise BadInput(
            f"there is no knob named {parameter!r}. {suggest_name(parameter, list(STRESS_PARAMETERS))}"
        )
    easy, hard = (
        STRESS_PARAMETERS[parameter].easy if easy is None else easy,
        STRESS_PARAMETERS[parameter].hard if hard is None else hard,
    )
    low, high = STRESS_PARAMETERS[parameter].bounds
    if not (low <= easy <= high and low <= hard <= high):
        raise BadInput(
            f"--from {easy:g} and --to {hard:g} must be within {low:g} to {high:g} for {parameter}."
        )
    if (hard - easy) * (STRESS_PARAMETERS[parameter].hard - STRESS_PARAMETERS[parameter].easy) <= 0:
        raise BadInput(
            f"--from {easy:g} must be the easy end of {parameter}, and --to {hard:g} the hard end."
        )
    observer = options.get("observer") or Observer()
    async with open_call_pool() as live:
        plan = plan_suite(suite, options)
        if parameter in ("snr_db", "packet_loss") and not isinstance(plan.transport, AudioTransport):
            raise BadInput(f"a text chat has no {parameter}. Use --knob text or --knob tool_latency_ms.")
        first_calls = list({call.scenario.id: call for call in reversed(plan.calls)}.values())[::-1]
        # Raise any BadInput before the first call.
        apply_stress_parameter(first_calls[0].scenario, parameter, easy, plan.source.suite.stubs)
        plan = replace(plan, calls=first_calls, reason="stress")
        async with open_run(plan, live, get_home(options), observer) as runner:
            trials = TrialRunner(plan, runner, max_calls)
            return [
                await find_failure_threshold(trials, call, parameter, easy, hard, observer)
                for call in first_calls
            ]
