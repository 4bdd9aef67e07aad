"""Per-call stub state: fault injection, replay of recorded results and the request log."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from http.client import responses
from typing import Any

import orjson

from rig.clock import now_ms
from rig.stats import create_rng
from rig.stubs import messages
from rig.stubs.log import RecordedResult, RequestLogEntry, StubCallConfig, ToolLog
from rig.stubs.messages import (
    MALFORMED_BODY,
    RESET,
    StubError,
    StubResponse,
    ToolInvocation,
    UnroutedRequestError,
)
from rig.stubs.state import State
from rig.stubs.tools import Stub, ToolRequest, Variables
from rig.suite.stubs import Faults
from rig.text.formatting import is_equivalent


@dataclass
class FaultInjector:
    """Samples latency and errors for one tool on one call."""

    config: StubCallConfig
    name: str
    faults: Faults
    request_count: int = 0
    valid_request_count: int = 0

    def __post_init__(self) -> None:
        if overrides := self.config.faults.get(self.name):
            update = {field: getattr(overrides, field) for field in overrides.model_fields_set}
            self.faults = self.faults.model_copy(update=update)

    def create_rng(self, purpose: str) -> random.Random:
        """Return the random stream for the latest request and `purpose`."""
        return create_rng(
            self.config.seed, self.config.scenario, self.config.repeat, self.name, self.request_count, purpose
        )

    def sample_latency_ms(self) -> float:
        self.request_count += 1
        low, high = self.faults.latency_ms
        return low if low == high else self.create_rng("latency").uniform(low, high)

    def sample_error(self) -> tuple[str, StubResponse | None] | None:
        """Sample a fault for the latest valid request: its name and response (None for a hang), or None."""
        self.valid_request_count += 1
        rate, status, kind = self.faults.error_rate, self.faults.error_status, self.faults.error_kind
        if self.valid_request_count > self.faults.fail_first and not (
            rate and self.create_rng("error").random() < rate
        ):
            return None
        if kind == "status":
            return f"status {status}", StubResponse.from_error(status, responses.get(status, "Error"))
        return kind, {
            "hang": None,
            "reset": RESET,
            "malformed": StubResponse(200, MALFORMED_BODY, "malformed"),
        }[kind]


async def sleep_until(due_ms: float) -> None:
    # uvloop's timers count whole milliseconds from a cached clock, so one can fire early.
    while (remaining_ms := due_ms - now_ms()) > 0:
        await asyncio.sleep(max(remaining_ms, 1) / 1000)


class RecordedResults:
    def __init__(self, results: Sequence[RecordedResult]) -> None:
        self._results = results
        self._used_indexes: set[int] = set()

    def take_result(self, invocation: ToolInvocation) -> RecordedResult | None:
        """Prefer an unused result with the same arguments, then the last such result, then any unused."""
        same_tool = [index for index, result in enumerate(self._results) if result.name == invocation.name]
        same_arguments = [
            index
            for index in same_tool
            if is_equivalent(self._results[index].arguments, invocation.arguments)
        ]
        candidates = [
            *(index for index in same_arguments if index not in self._used_indexes),
            *same_arguments[-1:],
            *(index for index in same_tool if index not in self._used_indexes),
        ]
        self._used_indexes.update(candidates[:1])
        return self._results[candidates[0]] if candidates else None


MAX_REQUESTS = 1000
MAX_LOG_BYTES = 16_000_000


class StubCall:
    def __init__(self, config: StubCallConfig, state: State, on_change: Callable[[int], None]) -> None:
        self.config = config
        self._state = state
        self._on_change = on_change
        self._injectors: dict[str, FaultInjector] = {}
        self._recorded_results = RecordedResults(config.recorded)
        self._requests: list[RequestLogEntry] = []
        self._logged_bytes = 0
        self._pending: set[asyncio.Future[StubResponse]] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def check_request_limit(self) -> None:
        if len(self._requests) >= MAX_REQUESTS or self._logged_bytes > MAX_LOG_BYTES:
            limit = f"{MAX_REQUESTS:,} tool requests or {MAX_LOG_BYTES // 10**6} MB of tool traffic"
            raise UnroutedRequestError(
                429, f"A call exceeded {limit}, so later requests were rejected. Look for a retry loop."
            )

    async def handle_request(self, stub: Stub, invocation: ToolInvocation) -> StubResponse:
        """Cancel this when the client disconnects. Side effects still complete, as in a real service."""
        entry = RequestLogEntry(invocation.name, invocation.arguments, start_ms=invocation.start_ms)
        self._requests.append(entry)
        self._logged_bytes += len(orjson.dumps(invocation.arguments))
        future: asyncio.Future[StubResponse] = asyncio.get_running_loop().create_future()
        self._pending.add(future)
        try:
            self._on_change(len(self._pending))
            self._start_request(stub, invocation, entry, future)
            response = await future
            entry.status, entry.response = response.status, response.body
            self._logged_bytes += len(orjson.dumps(response.body))
            return response
        finally:
            if future in self._pending:
                entry.end_ms = now_ms()
                self._pending.remove(future)
                self._on_change(len(self._pending))

    def close(self) -> ToolLog:
        for task in self._tasks:
            task.cancel()
        pending, self._pending = self._pending, set()
        for future in pending:
            if not future.done():
                future.set_result(RESET)
        if pending:
            self._on_change(0)
        return ToolLog([replace(entry) for entry in self._requests], _sanitize_state(self._state))

    def _start_request(
        self,
        stub: Stub,
        invocation: ToolInvocation,
        entry: RequestLogEntry,
        future: asyncio.Future[StubResponse],
    ) -> None:
        """Sample faults and change state synchronously, so that both follow arrival order, not latency."""
        if invocation.name not in self._injectors:
            self._injectors[invocation.name] = FaultInjector(self.config, invocation.name, stub.tool)
        injector = self._injectors[invocation.name]
        entry.added_latency_ms = injector.sample_latency_ms()
        variables = {"args": invocation.arguments, "context": dict(self.config.context), "state": self._state}
        response: StubResponse | None
        try:
            if problem := invocation.parse_error or stub.validate_arguments(variables):
                entry.valid, entry.problem = False, problem
                response = StubResponse.from_error(422, f"invalid arguments: {problem}")
            elif invocation.name not in self.config.faults and (
                recorded := self._recorded_results.take_result(invocation)
            ):
                response = _replay_result(recorded, stub, variables, entry)
            elif error := injector.sample_error():
                entry.fault, response = error
            elif stub.is_async:
                arguments, random = messages.copy_json(invocation.arguments), injector.create_rng("python")
                request = ToolRequest(
                    invocation.name, arguments, self.config.context, self._state, self.config.id, random
                )
                return self._start_task(_run_async_stub(stub, invocation, request, entry, future))
            else:
                response = stub.build_response(variables)
        except Exception as failure:
            response = _record_stub_error(entry, failure)
        if response:
            self._start_task(_deliver_response(response, entry.start_ms + entry.added_latency_ms, future))
        return None

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _replay_result(
    recorded: RecordedResult, stub: Stub, variables: Variables, entry: RequestLogEntry
) -> StubResponse:
    response = StubResponse(recorded.status, recorded.response)
    if recorded.delay_ms is not None:
        entry.added_latency_ms = recorded.delay_ms
    if stub.tool.state_name and not response.is_error:
        stub.build_response(variables)  # apply the state change, although the recorded response is returned
    return response


async def _run_async_stub(
    stub: Stub,
    invocation: ToolInvocation,
    request: ToolRequest,
    entry: RequestLogEntry,
    future: asyncio.Future[StubResponse],
) -> None:
    try:
        response = await stub.fetch_response(invocation, request)
    except Exception as failure:
        response = _record_stub_error(entry, failure)
    await _deliver_response(response, now_ms() + entry.added_latency_ms, future)


async def _deliver_response(
    response: StubResponse, due_ms: float, future: asyncio.Future[StubResponse]
) -> None:
    await sleep_until(due_ms)
    if not future.done():
        future.set_result(response)


def _record_stub_error(entry: RequestLogEntry, failure: Exception) -> StubResponse:
    cause = failure if isinstance(failure, StubError) else repr(failure)
    entry.error = f"the stub {entry.name} failed: {cause}"
    return StubResponse.from_error(500, "the stub failed")


def _sanitize_state(state: State) -> State:
    """Replace non-JSON values from a Python stub with None. The request's log entry reports the error."""
    sanitized = {}
    for name, value in list(state.items()):
        try:
            sanitized[str(name)] = messages.copy_json(value)
        except TypeError, ValueError:
            sanitized[str(name)] = None
    return sanitized
