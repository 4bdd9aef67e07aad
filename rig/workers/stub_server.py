"""The stubs' process, in which the runner's work cannot delay a response.

StubServerClient is used in the runner. The functions below it are its jobs, and run in the worker.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rig.clock import now_ms
from rig.errors import RigError
from rig.hooks import Hooks
from rig.stubs.log import StubCallConfig, ToolLog
from rig.suite.stubs import Stubs
from rig.workers.process import Worker
from rig.workers.rpc import Callback

if TYPE_CHECKING:
    from rig.stubs.server import StubService

log = logging.getLogger(__name__)

STUB_CRASH_MESSAGE = (
    "the stub worker exited during this call, and its tool trace is lost. "
    "Check available memory, and any `python:` stub that can end its process"
)

type ToolTrace = Literal["whole", "partial", "unreached"]
type _Event = tuple[str, int] | None
"""A carrier call id with that call's number of open requests, or None when the server starts listening."""


@dataclass(frozen=True)
class StubCrash:
    at_ms: float


def start_stub_worker() -> Worker:
    return Worker("stub", _initialize_worker)


class StubServerClient:
    def __init__(self, config: Stubs, worker: Worker) -> None:
        self.unrouted_requests: list[str] = []
        """Descriptions of the run's requests that matched no call."""
        self._config, self._worker = config, worker
        self._has_received_request = False
        self._start_finished = asyncio.Event()
        self._start_error: Exception | None = None
        self._crashes: dict[str, StubCrash | None] = {}
        """For each open call, the exit of the process that held its state, or None while that runs."""

    @property
    def tool_trace(self) -> ToolTrace:
        """Whether the tool calls recorded so far in this run are known to be complete."""
        if self.unrouted_requests:
            return "partial"
        return "whole" if self._has_received_request else "unreached"

    @asynccontextmanager
    async def start_server(
        self, directory: Path, notify: Callable[[str, int], Awaitable[object]]
    ) -> AsyncIterator[None]:
        """`notify` receives a carrier call id and that call's number of open requests, on each change."""
        supervisor = asyncio.create_task(self._supervise(directory, notify))
        try:
            await self._wait_until_listening()
            yield
        finally:
            supervisor.cancel()
            await asyncio.gather(supervisor, return_exceptions=True)

    def list_tool_definitions(self) -> list[dict[str, Any]]:
        """Return the tools to offer a model whose tool calls the rig executes."""
        from rig.stubs.state import get_advertised_schema

        return [
            {"name": name, "description": tool.description, "parameters": get_advertised_schema(tool)}
            for name, tool in self._config.tools.items()
        ]

    def has_tool(self, name: str) -> bool:
        return name in self._config.tools

    async def open_call(self, key: StubCallConfig) -> dict[str, str]:
        """Return the custom parameters by which the agent finds the stubs."""
        await self._wait_until_listening()
        parameters = await self._worker.run(_open_call, key)
        self._crashes[key.id] = None
        return parameters

    async def invoke_tool(self, call_id: str, name: str, arguments: str) -> str:
        self._has_received_request = True
        if self._crashes.get(call_id):
            raise RigError(STUB_CRASH_MESSAGE)
        return await self._worker.run(_invoke_tool, call_id, name, arguments)

    async def close_call(self, call_id: str) -> ToolLog | StubCrash:
        try:
            if crash := self._crashes.get(call_id):
                return crash
            log, unrouted_requests = await self._worker.run(_close_call, call_id)
        except RigError:
            return self._crashes.get(call_id) or StubCrash(now_ms())
        finally:
            self._crashes.pop(call_id, None)
        self.unrouted_requests = list(dict.fromkeys([*self.unrouted_requests, *unrouted_requests]))
        self._has_received_request |= bool(log.requests)
        return log

    async def _supervise(self, directory: Path, notify: Callable[[str, int], Awaitable[object]]) -> None:
        """Restart the worker whenever it exits, until cancelled or it fails to start."""

        async def handle_event(event: _Event) -> None:
            if event:
                await notify(*event)
            else:
                self._start_finished.set()

        while not self._start_error:
            try:
                await self._worker.run_with_callback(_serve_stubs, handle_event, self._config, directory)
            except Exception as error:
                log.warning("The stub server stopped: %s", error)
                self._start_error = None if self._start_finished.is_set() else error
            self._start_finished.clear()
            for call_id, crash in self._crashes.items():
                self._crashes[call_id] = crash or StubCrash(now_ms())
        self._start_finished.set()

    async def _wait_until_listening(self) -> None:
        await self._start_finished.wait()
        if self._start_error:
            raise self._start_error


_service: StubService
_send_event: Callback[_Event, None]


def _initialize_worker() -> None:
    import rig.stubs.server  # noqa: F401


async def _serve_stubs(send_event: Callback[_Event, None], config: Stubs, directory: Path) -> None:
    from rig.stubs.server import StubService

    global _service, _send_event
    _service, _send_event = StubService(config, Hooks(directory).find_function), send_event
    async with aclosing(_service):
        await _service.start()
        send_event(None)
        await asyncio.Future()


def _open_call(key: StubCallConfig) -> dict[str, str]:
    def report_open_requests(count: int) -> None:
        _send_event((key.carrier_call_id or "", count))

    _service.open_call(key, report_open_requests)
    urls = {"rig_tools_url": _service.get_tools_url(key.id), "rig_mcp_url": _service.get_mcp_url(key.id)}
    return {"rig_call_id": key.id, **urls}


async def _invoke_tool(call_id: str, name: str, arguments: str) -> str:
    return await _service.invoke_tool(call_id, name, arguments)


def _close_call(call_id: str) -> tuple[ToolLog, list[str]]:
    return _service.close_call(call_id), _service.routing_errors
