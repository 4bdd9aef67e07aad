"""Submits a load test's calls on schedule, and samples those to transcribe and record."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from math import ceil
from time import monotonic, thread_time

from rig.errors import RigError
from rig.loadtest.results import DIAL_GRACE_S, ShortfallTracker, compute_load_result, compute_load_verdict
from rig.loadtest.samples import LoadSamples
from rig.loadtest.schedule import (
    build_stages,
    compute_target_load,
    cycle_calls,
    generate_arrival_times,
    is_sampled,
)
from rig.record import Call, Run
from rig.record.metrics import LoadResult
from rig.runner.call_task import CallTask
from rig.runner.plan import Plan, PlannedCall, has_dynamic_caller
from rig.runner.scheduler import Runner, RunPolicy
from rig.suite.schema import Load
from rig.wire.transport import AudioTransport
from rig.workers.asr_pool import AsrWorkerPool

_MAX_ASR_BACKLOG = 16


class CallSampler:
    """A seeded fraction of the calls, plus the first call of each scenario so that each is checked."""

    def __init__(self, load: Load, seed: int) -> None:
        self._load, self._seed = load, seed
        self._first_index_by_scenario: dict[str, int] = {}
        self._skipped_count = 0

    def should_transcribe(self, index: int, planned: PlannedCall, asr_pool: AsrWorkerPool | None) -> bool:
        """Return whether to transcribe the call. An ASR backlog skips it instead of delaying the load."""
        is_first = self._first_index_by_scenario.setdefault(planned.scenario.id, index) == index
        if has_dynamic_caller(planned):
            return True
        if not (self._load.transcribe and (is_first or is_sampled(self._seed, index, self._load.transcribe))):
            return False
        is_behind = bool(asr_pool and asr_pool.backlog >= _MAX_ASR_BACKLOG)
        self._skipped_count += is_behind
        return not is_behind

    def should_keep_audio(self, index: int, call: Call) -> bool:
        fraction, is_first = self._load.keep_audio, self._first_index_by_scenario[call.scenario] == index
        is_in_sample = fraction > 0 and (is_first or is_sampled(self._seed, index, fraction))
        return is_in_sample or call.verdict in ("fail", "error")

    def describe_skipped(self) -> str | None:
        if not self._skipped_count:
            return None
        return f"Recognition fell behind, so {self._skipped_count:,} of the sample's calls were only timed."


_TICK_S = 0.02
_REDIAL_S = 1
"""The minimum interval between one virtual caller's dials, for calls that are rejected at once."""
_INITIAL_CALL_COUNT = 10
"""The test stops if none of this many initial calls connects."""
_NOTIFY_INTERVAL_S, _STORE_INTERVAL_S = 1, 5
_MAX_LAGGED_COUNT, _MAX_LAGGED_FRACTION = 3, 0.1


class LoadDriver(RunPolicy):
    def __init__(self, plan: Plan, load: Load) -> None:
        self._load, self._seed, self._stages = load, plan.seed, build_stages(load)
        self._calls = cycle_calls(plan.calls, plan.seed)
        self._next_task: CallTask | None = None
        self._sampler, self._shortfall = CallSampler(load, plan.seed), ShortfallTracker(self._stages)
        self._dial_count = self._active_caller_count = self._failed_initial_count = 0
        self._has_ended = False

    async def run_schedule(self, runner: Runner) -> None:
        """Run the schedule, then wait for the active calls to end."""
        self._runner, self._start_s, self._samples = runner, monotonic(), LoadSamples(datetime.now(UTC))
        runner.context.observer.calls_begin(0, runner.context.plan.concurrency)
        progress_task = asyncio.create_task(self._report_progress())
        try:
            async with runner.open_call_group() as task_group:
                await (
                    self._dial_arrivals(task_group)
                    if self._load.rate
                    else self._maintain_concurrency(task_group)
                )
            self._has_ended = True
        finally:
            progress_task.cancel()
            with suppress(asyncio.CancelledError):
                await progress_task

    def should_store_audio(self, index: int, call: Call) -> bool:
        return self._sampler.should_keep_audio(index, call)

    def on_call_stored(self, index: int, call: Call) -> None:
        self._samples.add_call(index, call)
        self._failed_initial_count += index < _INITIAL_CALL_COUNT and call.ended.reason in (
            "unreachable",
            "not_placed",
        )

    def summarize_run(self, run: Run) -> None:
        run.load = self._compute_result()
        run.status = "finished" if self._has_ended and not self._must_stop else "interrupted"
        run.verdict = compute_load_verdict(
            run.load, is_complete=run.status == "finished" and not self._shortfall.describe_shortfall()
        )
        run.notes += filter(None, [self._sampler.describe_skipped()])
        if self._failed_initial_count == _INITIAL_CALL_COUNT:
            run.notes.append(
                f"None of the first {_INITIAL_CALL_COUNT} calls connected, so the test was stopped."
            )
        if run.figures:  # excludes replies affected by scheduling lag, as the load result does
            run.figures.latency_ms = run.load.latency_ms

    @property
    def _must_stop(self) -> bool:
        return bool(self._runner.failure) or self._failed_initial_count == _INITIAL_CALL_COUNT

    @property
    def _now_s(self) -> float:
        return monotonic() - self._start_s

    async def _maintain_concurrency(self, task_group: asyncio.TaskGroup) -> None:
        end_s = self._stages[-1].end_s
        while self._now_s < end_s and not self._must_stop:
            if self._active_caller_count < ceil(compute_target_load(self._stages, self._now_s)):
                await self._dial_next_call(task_group, deadline_s=min(end_s, self._now_s + DIAL_GRACE_S))
            else:
                await asyncio.sleep(_TICK_S)
            self._shortfall.count_callers(self._active_caller_count, self._now_s)

    async def _dial_arrivals(self, task_group: asyncio.TaskGroup) -> None:
        """Drop arrivals that are over DIAL_GRACE_S late, which would otherwise be dialled in a burst."""
        for due_s in generate_arrival_times(self._stages, self._seed):
            await asyncio.sleep(due_s - self._now_s)
            is_dialled = self._now_s < due_s + DIAL_GRACE_S and await self._dial_next_call(
                task_group, deadline_s=due_s + DIAL_GRACE_S
            )
            if self._must_stop:
                return
            self._shortfall.count_arrival(is_missed=not is_dialled)

    async def _dial_next_call(self, task_group: asyncio.TaskGroup, deadline_s: float) -> bool:
        context, index = self._runner.context, self._dial_count
        if not self._next_task:
            planned = next(self._calls)
            is_in_sample = self._sampler.should_transcribe(index, planned, context.pipeline.dialer.asr_pool)
            # A chat needs no transcription, so all of its calls are checked.
            timed_only = not is_in_sample and isinstance(context.plan.transport, AudioTransport)
            self._next_task = CallTask(context.pipeline, index, planned, timed_only=timed_only)
        if call_task := await self._runner.start_call(self._next_task, task_group, deadline_s - self._now_s):
            self._next_task, self._dial_count, self._active_caller_count = (
                None,
                index + 1,
                self._active_caller_count + 1,
            )
            self._samples.record_dial(self._now_s)
            call_task.add_done_callback(partial(self._on_hang_up, index, self._now_s))
        return bool(call_task)

    def _on_hang_up(self, index: int, dialled_s: float, _: object) -> None:
        self._samples.record_hang_up(index, self._now_s)
        asyncio.get_running_loop().call_later(dialled_s + _REDIAL_S - self._now_s, self._release_caller)

    def _release_caller(self) -> None:
        self._active_caller_count -= 1

    async def _report_progress(self) -> None:
        context, stored_s = self._runner.context, 0.0
        while True:
            began_s, cpu_start_s = self._now_s, thread_time()
            context.run.load = self._compute_result()
            context.observer.load_measured(context.run.load)
            if began_s > stored_s + _STORE_INTERVAL_S:  # for the console, and in case the rig is killed
                stored_s = began_s
                with suppress(RigError):  # storing the next call reports it
                    context.store.update_run(context.run)
            # Back off by CPU time: by wall time, one stall would pause the updates for 20 times its length.
            await asyncio.sleep(max(_NOTIFY_INTERVAL_S, 20 * (thread_time() - cpu_start_s)))

    def _compute_result(self) -> LoadResult:
        result = compute_load_result(self._load, self._samples, self._now_s)
        reply_count = result.doubtful_replies + (result.latency_ms.count if result.latency_ms else 0)
        if shortfall := self._shortfall.describe_shortfall():
            result.rig_limit = f"The rig was the limit: {shortfall}. {self._runner.admission.limit_cause}"
        elif result.doubtful_replies > max(_MAX_LAGGED_COUNT, _MAX_LAGGED_FRACTION * reply_count):
            result.rig_limit = (
                "The rig was the limit: "
                f"it ran late for {result.doubtful_replies:,} of {reply_count:,} replies, "
                "which are left out of the latencies. Give it cores of its own."
            )
        return result
