"""The Python API of load tests, and planning one from a suite and its options."""

from __future__ import annotations  # inspect.signature must not evaluate names imported for type checking

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

from pydantic import ValidationError

from rig.api import RunOptions, get_agent_overrides, get_home, open_call_pool, plan_suite
from rig.errors import BadInput
from rig.loadtest.results import get_latency_limits
from rig.loadtest.schedule import build_stages, generate_arrival_times, get_peak_load
from rig.observer import Observer
from rig.runner.plan import Plan, has_dynamic_caller
from rig.suite.loader import load_suite
from rig.suite.schema import MAX_LOAD, Load
from rig.wire.transport import AudioTransport

if TYPE_CHECKING:
    from rig.record import Run


class LoadOptions(TypedDict, total=False):
    """The options of `run_suite` that apply to a load test, and the settings of a suite's `load`."""

    agent: str | Mapping[str, Any] | None
    only: Collection[str]
    tags: Collection[str]
    seed: int | None
    profile: str | None
    label: str | None
    cluster: str | None
    home: str | Path | None
    observer: Observer | None

    calls: int | None
    rate: float | None
    ramp_s: float | None
    hold_s: float | None
    spike: float | None
    spike_s: float | None
    latency_p50_ms: int | None
    latency_p95_ms: int | None
    latency_p99_ms: int | None
    failure_rate: float | None
    transcribe: float | None
    keep_audio: float | None


def run_load(suite: str | Path, **options: Unpack[LoadOptions]) -> Run:
    """Repeat a suite's calls under a load schedule. The measurements are in the run's `load`.

    The load's limits determine the verdict. Raises the same errors as `run_suite`.
    """
    return asyncio.run(run_load_async(suite, **options))


async def run_load_async(suite: str | Path, **options: Unpack[LoadOptions]) -> Run:
    """Like `run_load`. Cancellation hangs up the active calls and stores the measurements so far."""
    if unknown := sorted(options.keys() - LoadOptions.__optional_keys__):
        raise TypeError(f"there is no option named {unknown[0]!r}")
    async with open_call_pool(options.get("cluster")) as call_workers:
        from rig.api import open_run
        from rig.loadtest.driver import LoadDriver

        plan, load = plan_load(Path(suite), options)
        driver, data_directory = LoadDriver(plan, load), get_home({"home": options.get("home")})
        async with open_run(
            plan, call_workers, data_directory, options.get("observer") or Observer(), driver
        ) as runner:
            await driver.run_schedule(runner)
        return runner.run


_RUN_OPTION_NAMES = ("agent", "only", "tags", "seed", "profile", "label")
_TYPICAL_CALL_S = 60
"""The assumed call duration, to estimate the worker count for an arrival rate."""


def plan_load(path: Path, options: Mapping[str, Any]) -> tuple[Plan, Load]:
    run_options = cast(RunOptions, {name: options[name] for name in _RUN_OPTION_NAMES if name in options})
    load = _apply_load_options(load_suite(path, get_agent_overrides(run_options)).suite.load, options)
    if not (load.calls or load.rate):
        raise BadInput(f"{path}: no load is set. Give --calls or --rate, or add `load: {{calls: 50}}`.")
    concurrency = ceil(get_peak_load(build_stages(load)) * (_TYPICAL_CALL_S if load.rate else 1))
    plan = plan_suite(path, {**run_options, "concurrency": min(max(2, concurrency), MAX_LOAD)})
    if load.rate and next(generate_arrival_times(build_stages(load), plan.seed), None) is None:
        raise BadInput(
            f"at rate {load.rate:g} a second, no call arrives before the test ends. Raise `rate` or `hold_s`."
        )
    if get_latency_limits(load) and not isinstance(plan.transport, AudioTransport):
        transport = plan.source.suite.agent.transport
        raise BadInput(f"transport {transport!r} is not timed. Remove the latency limits.")
    calls = [call for call in plan.calls if not call.scenario.known_failure] or plan.calls
    transcribe = bool(load.transcribe) or any(map(has_dynamic_caller, calls))
    stored_options = plan.options | {"load": load.model_dump(exclude_none=True), "transcribe": transcribe}
    return replace(plan, calls=calls, transcribe=transcribe, options=stored_options, reason="load"), load


def _apply_load_options(suite_load: Load, options: Mapping[str, Any]) -> Load:
    overrides = {name: options[name] for name in Load.model_fields if options.get(name) is not None}
    settings = suite_load.model_dump(exclude_unset=True)
    for mode, other_mode in (("calls", "rate"), ("rate", "calls")):
        if mode in overrides and settings.pop(other_mode, None):
            settings.pop("spike", None)  # it was in the other unit
    try:
        return Load.model_validate(settings | overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        prefix = "".join(f"{name} is {first_error['input']}. " for name in first_error["loc"])
        raise BadInput(f"{prefix}{first_error['msg'].removeprefix('Value error, ')}.") from None
