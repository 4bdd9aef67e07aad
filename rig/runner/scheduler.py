"""Schedules a run's calls: admission control, retries, storing each result and the run's summary."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from time import monotonic

from rig.analysis.changes import compute_changes
from rig.errors import RigError
from rig.judge.scoring import finalize_run
from rig.logs import open_run_log
from rig.observer import Observer
from rig.record import Call, Run, get_worst_verdict
from rig.record.judgement import TokenUsage
from rig.runner.call_task import CallResult, CallTask, DialResult
from rig.runner.context import CallerSourceLoader, RunContext, get_max_concurrency, open_run_context
from rig.runner.evaluator import store_prompt
from rig.runner.plan import Plan, PlannedCall
from rig.store.store import Store, StoreWriteError
from rig.text.formatting import join_truncated
from rig.workers.call_pool import CallWorkerPool
from rig.workers.call_worker import CallSlot
from rig.workers.process import HIGH_CONCURRENCY

log = logging.getLogger(__name__)

_EXTRA_BACKLOG = 8
"""How many calls beyond the concurrency may await evaluation, with their audio in memory."""
_MIN_REPORTED_WAIT_S = 3
_MAX_CALLS_IN_MEMORY = 200
_MAX_ENDED_CONNECTIONS = 2000
"""The agent may query the carrier's REST API about a call after it has ended."""
_MAX_LISTED_SCENARIOS = 8
_STUBS_UNREACHED_NOTE = (
    "No request reached any stub. If the agent used a tool, it ran for real: point its tools at its "
    "`rig_tools_url` parameter, or at `stubs.port`."
)


class RunPolicy:
    """Hooks by which a kind of run, such as a load test, customizes the runner."""

    def should_store_audio(self, position: int, call: Call) -> bool:
        return True

    def on_call_stored(self, position: int, call: Call) -> None: ...

    def summarize_run(self, run: Run) -> None:
        """Make the final changes to `run` before it is stored."""


@asynccontextmanager
async def open_runner(
    plan: Plan,
    call_pool: CallWorkerPool,
    home: Path | None,
    observer: Observer,
    policy: RunPolicy | None,
    load_caller_sources: CallerSourceLoader,
) -> AsyncIterator[Runner]:
    """Set up and store one run. Cancellation hangs up, and stores the calls that had finished."""
    with open_run_log() as run_log:
        async with open_run_context(plan, call_pool, home, observer, load_caller_sources) as context:
            store, run = context.store, context.run
            with store.translate_errors():
                store.spool.reserve_space(
                    min(2 * get_max_concurrency(plan) + _EXTRA_BACKLOG, len(plan.calls))
                )
            runner = Runner(context, policy or RunPolicy())
            if plan.resumes:
                store.update_run(run)
            else:
                store.add_run(run, plan.source.stored_text)
                store_prompt(plan.source, store.folder_of(run.id))
            run_log.start_writing(
                store.folder_of(run.id), context.pipeline.dialer.connections.secrets.mask_log
            )
            log.info(
                "Run %s started: suite %r, transport %s, seed %d", run.id, run.suite, run.transport, run.seed
            )
            try:
                yield runner
            finally:
                try:
                    runner.finalize_run()
                finally:
                    log.info("Run %s is %s: %s", run.id, run.status, run.verdict)
                    observer.run_ended(run)


class Runner:
    def __init__(self, context: RunContext, policy: RunPolicy) -> None:
        self.context, self.run = context, context.run
        self.admission = AdmissionController(context.call_pool, context.plan.concurrency)
        self.failure: Exception | None = None
        """The error that prevents further calls."""
        self._policy, self._pipeline = policy, context.pipeline
        self._planned_count = self._max_requested_concurrency = 0
        self._finished_calls = _FinishedCalls(context.store, context.run)
        self._resumed_count = len(self._finished_calls)
        self._evaluations: set[asyncio.Task[None]] = set()
        self._retry_queue: deque[CallTask] = deque()
        self._results_awaiting_retry: dict[int, tuple[CallTask, CallResult]] = {}
        """By position. Each is stored only if its retry never finishes."""
        self._results_before_stubs_reached: list[tuple[CallTask, CallResult]] = []

    async def run_calls(self, calls: Sequence[PlannedCall], concurrency: int | None = None) -> list[Call]:
        """Run `calls` and return their records. A search calls this repeatedly within one run."""
        observer, first_position = self.context.observer, self._planned_count
        self._planned_count += len(calls)
        positions = range(first_position, self._planned_count)
        pending = [position for position in positions if position not in self._finished_calls]
        concurrency = min(len(pending), concurrency or self.context.plan.concurrency)
        self._max_requested_concurrency = max(self._max_requested_concurrency, concurrency)

        later_tasks = (
            CallTask(self._pipeline, position, calls[position - first_position]) for position in pending
        )
        first_tasks = deque(islice(later_tasks, concurrency))
        for number, task in enumerate(first_tasks, 1):  # prepared together, so that they start together
            if task.planned.has_noise and concurrency > 2:
                observer.preparing(f"Adding noise: call {number} of {concurrency}")
            await task.prepare_script()
        observer.calls_begin(self._planned_count - self._resumed_count, concurrency)
        tasks = chain((first_tasks.popleft() for _ in range(len(first_tasks))), later_tasks)
        try:
            await self._run_tasks(tasks, concurrency)
            while self._retry_queue:  # from calls that were evaluated after the last dial
                await self._run_tasks(tasks, concurrency)
        finally:
            self._retry_queue.clear()
            for task, result in list(self._results_awaiting_retry.values()):  # the run was interrupted
                self._store_result(task, result)
        self._rejudge_if_stubs_reached()
        self._finished_calls.load_all()
        records = self._finished_calls.get_loaded()
        return [records[position] for position in positions]

    @asynccontextmanager
    async def open_call_group(self) -> AsyncIterator[asyncio.TaskGroup]:
        """Yield the task group for `start_call`. Exiting waits until its calls have been stored."""
        try:
            async with asyncio.TaskGroup() as group:
                yield group
        finally:
            # These calls have ended, so they are stored even if the run is being cancelled.
            await asyncio.gather(*self._evaluations)
        if self.failure:
            raise self.failure

    async def start_call(
        self, task: CallTask, group: asyncio.TaskGroup, timeout_s: float | None = None
    ) -> asyncio.Task[None] | None:
        """Wait for admission, and return a task that ends at hang-up. Return None on timeout or `failure`."""
        with suppress(Exception):  # `task.dial` meets the same error, and records it as a finding
            await task.prepare_script()
        try:
            async with asyncio.timeout(timeout_s):
                slot = None if self.failure else await self.admission.admit_call(task.carrier_call_id)
        except TimeoutError:
            return None
        except RigError as error:
            self.failure = _add_resume_hint(error, self.run)
        if self.failure:
            return None
        self._planned_count = max(self._planned_count, task.position + 1)
        return group.create_task(self._dial_call(task, slot))

    def finalize_run(self) -> None:
        run, plan, store = self.run, self.context.plan, self.context.store
        try:
            self._finished_calls.load_all()
        except RigError as error:
            self.failure = self.failure or _add_resume_hint(error, run)
        run.calls = list(self._finished_calls.get_loaded().values())
        is_finished = 0 < len(run.calls) == self._planned_count and not self.failure
        scenarios = {call.scenario.id: call.scenario for call in plan.calls}
        finalize_run(run, scenarios, is_finished=is_finished)
        run.tokens = _sum_tokens(run.tokens, self._pipeline.evaluator.models.get_token_usage())
        run.ended_at = datetime.now(UTC)
        run.notes += self._list_stub_notes()
        run.notes += filter(
            None,
            [self.admission.describe_limit(self._max_requested_concurrency), _describe_retries(run.calls)],
        )
        self._policy.summarize_run(run)
        run.notes = list(dict.fromkeys(run.notes))
        try:
            if run.is_gated and not self.failure:
                by_model = plan.source.suite.judge.uses_model(plan.source.suite.llm)
                run.changes = compute_changes(store, run, scenarios, by_model=by_model)
            store.update_run(run)
        except RigError as error:
            run.status, run.verdict = "interrupted", get_worst_verdict([run.verdict, "error"])
            raise self.failure or _add_resume_hint(error, run) from None

    async def _run_tasks(self, tasks: Iterator[CallTask], concurrency: int) -> None:
        """Dial `tasks`, with queued retries taking priority, and wait until all are evaluated."""
        semaphore = asyncio.Semaphore(max(1, concurrency))
        async with self.open_call_group() as group:
            while True:
                await semaphore.acquire()
                task = self._retry_queue.popleft() if self._retry_queue else next(tasks, None)
                if not (task and (live_call := await self.start_call(task, group))):
                    break
                live_call.add_done_callback(lambda _: semaphore.release())

    async def _dial_call(self, task: CallTask, slot: CallSlot | None) -> None:
        log.info("Dialling call %d: scenario %r", task.position + 1, task.planned.scenario.id)
        dialled = await task.dial(slot)
        self.admission.record_hang_up(task.carrier_call_id)
        self._pipeline.dialer.connections.evict_connections(
            self.admission.live_count + _MAX_ENDED_CONNECTIONS, self.context.call_pool.has_slot
        )
        self._evaluations.add(evaluation := asyncio.create_task(self._evaluate_call(task, dialled)))
        evaluation.add_done_callback(self._evaluations.discard)
        if task.planned.scenario.after_call:
            await asyncio.wait([evaluation])  # the hook may reset state that the next call depends on

    async def _evaluate_call(self, task: CallTask, dialled: DialResult) -> None:
        try:
            result = await self._apply_audio_policy(task, await task.evaluate(dialled), dialled.slot)
            if result.redial:
                log.warning("Retrying call %s after the rig's own error", result.call.id)
                self._results_awaiting_retry[task.position] = task, result
                retries = [*result.call.retries, result.redial]
                self._retry_queue.append(
                    CallTask(self._pipeline, task.position, task.planned, retries=retries)
                )
            else:
                self._store_result(task, result)
        except Exception as error:
            self.failure = self.failure or error
        finally:
            self.admission.record_evaluation()

    async def _apply_audio_policy(
        self, task: CallTask, result: CallResult, slot: CallSlot | None
    ) -> CallResult:
        """An untranscribed call's recording is still in its worker, and is transferred only to be stored."""
        call, flac = result.call, result.flac
        should_store = self._policy.should_store_audio(task.position, call)
        if slot and slot.has_recording:
            try:
                flac = await slot.pop_recording(discard=not should_store)
            except RigError as error:
                if should_store:
                    call = call.model_copy(update={"notes": [*call.notes, f"Its recording is lost: {error}"]})
        return replace(result, call=call, flac=flac if should_store else None)

    def _store_result(self, task: CallTask, result: CallResult) -> None:
        self._results_awaiting_retry.pop(task.position, None)
        try:
            call = self.context.store.add_call(self.run.id, task.position, result.call, result.flac)
        except StoreWriteError as error:
            call, self.failure = error.call, _add_resume_hint(error, self.run)
        self._finished_calls.add_call(task.position, call, is_stored=not self.failure)
        if call.tool_trace == "unreached" and self.run.reason != "load":
            self._results_before_stubs_reached.append((task, replace(result, call=call, flac=None)))
        finding_kinds = [finding.kind for finding in call.findings]
        log.info("Call %s: %s, ended by %s, findings %s", call.id, call.verdict, call.ended.by, finding_kinds)
        self._policy.on_call_stored(task.position, call)
        self.context.observer.call_ended(call)

    def _rejudge_if_stubs_reached(self) -> None:
        """Once any call reaches the stubs, earlier calls with no request are known to have used no tool."""
        stubs = self._pipeline.dialer.connections.stubs
        while self._results_before_stubs_reached and stubs and stubs.tool_trace != "unreached":
            task, result = self._results_before_stubs_reached.pop()
            call = task.judge_call(result.evidence, result.secrets).model_copy(
                update={"audio": result.call.audio}
            )
            self.context.store.update_call(call)
            self._finished_calls.add_call(task.position, call)

    def _list_stub_notes(self) -> list[str]:
        connections, calls = self._pipeline.dialer.connections, self.run.calls
        has_conversation = len(calls) > self._resumed_count and any(call.turns for call in calls)
        if not (connections.stubs and has_conversation) or self.context.plan.transport.is_model:
            return []
        if connections.stubs.tool_trace == "unreached":
            return [_STUBS_UNREACHED_NOTE]
        return list(map(connections.secrets.secrets.mask, connections.stubs.unrouted_requests))


class AdmissionController:
    """Delays a call until a worker can pace it and the evaluation backlog has room for its audio."""

    def __init__(self, call_pool: CallWorkerPool, concurrency: int) -> None:
        self.live_count = 0
        self._call_pool, self._concurrency = call_pool, concurrency
        self._max_live_count = self._backlog = 0
        self._backlog_wait_s = 0.0
        self._evaluation_finished = asyncio.Event()

    @property
    def limit_cause(self) -> str:
        """What limited the rate of calls, and the fix."""
        resources = "more workers" if self._call_pool.cluster else "more cores, or use --cluster"
        if self._call_pool.capacity_wait_s > max(self._backlog_wait_s, 1):
            return f"It could not have timed more calls accurately. Give it {resources}."
        if self._backlog_wait_s > 1:
            return f"Transcription and judging fell behind. Transcribe less, or give it {resources}."
        return "It could not prepare and dial calls fast enough. Use less noise, or a less busy machine."

    async def admit_call(self, call_id: str) -> CallSlot | None:
        """Raises RigError if every worker has failed."""
        while self._backlog >= max(self._concurrency, self.live_count) + _EXTRA_BACKLOG:
            self._evaluation_finished.clear()
            start_s = monotonic()
            try:
                await self._evaluation_finished.wait()
            finally:
                self._backlog_wait_s += monotonic() - start_s
        slot = await self._call_pool.acquire_slot(call_id)
        self.live_count += 1
        self._max_live_count = max(self._max_live_count, self.live_count)
        return slot

    def record_hang_up(self, call_id: str) -> None:
        self._call_pool.release_slot(call_id)
        self.live_count -= 1
        self._backlog += 1

    def record_evaluation(self) -> None:
        self._backlog -= 1
        self._evaluation_finished.set()

    def describe_limit(self, requested_concurrency: int) -> str | None:
        wait_s = self._call_pool.capacity_wait_s + self._backlog_wait_s
        if requested_concurrency < HIGH_CONCURRENCY or wait_s < _MIN_REPORTED_WAIT_S:
            return None
        return (
            f"The rig was the limit: it held calls back for {wait_s:.0f} s, and had {self._max_live_count} "
            f"at once at most, of {requested_concurrency}. {self.limit_cause}"
        )


class _FinishedCalls:
    """A run's records by position. Beyond _MAX_CALLS_IN_MEMORY they stay in the store until `load_all`."""

    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._run_id = store, run.id
        self._calls: dict[int, Call | None] = dict(
            zip(store.load_call_positions(run.id), run.calls, strict=True)
        )

    def __contains__(self, position: int) -> bool:
        return position in self._calls

    def __len__(self) -> int:
        return len(self._calls)

    def add_call(self, position: int, call: Call, *, is_stored: bool = True) -> None:
        self._calls[position] = None if is_stored and len(self._calls) > _MAX_CALLS_IN_MEMORY else call

    def get_loaded(self) -> dict[int, Call]:
        return {position: call for position, call in sorted(self._calls.items()) if call}

    def load_all(self) -> None:
        """Raises RigError."""
        if not all(self._calls.values()):
            positions, calls = (
                self._store.load_call_positions(self._run_id),
                self._store.load(self._run_id).calls,
            )
            self._calls = {**dict(zip(positions, calls, strict=True)), **self.get_loaded()}


def _describe_retries(calls: Sequence[Call]) -> str | None:
    if not (retried_calls := [call for call in calls if call.retries]):
        return None
    kinds = ", ".join(dict.fromkeys(retry.kind for call in retried_calls for retry in call.retries))
    scenarios = join_truncated(
        list(dict.fromkeys(call.scenario for call in retried_calls)), _MAX_LISTED_SCENARIOS
    )
    subject = "1 call was" if len(retried_calls) == 1 else f"{len(retried_calls):,} calls were"
    return f"{subject} retried after the rig's own error ({kinds}): {scenarios}."


def _add_resume_hint(error: RigError, run: Run) -> RigError:
    return RigError(f"{error} `rig run --resume {run.id}` then finishes the run.") if run.is_gated else error


def _sum_tokens(first: Mapping[str, TokenUsage], second: Mapping[str, TokenUsage]) -> dict[str, TokenUsage]:
    return {
        role: TokenUsage(**Counter(dict(first.get(role, ()))) + Counter(dict(second.get(role, ()))))
        for role in (*first, *second)
    }
