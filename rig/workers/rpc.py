"""Typed remote calls between the runner and a worker process.

A job is a module-level function. The caller passes the function itself, so that mypy checks its arguments
and result; only its qualified name is sent. `multiprocessing` is not used because it would import the user's
script again, and gives a running job no way to call back.
"""

import asyncio
import inspect
import logging
import pickle
import socket
import traceback
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from itertools import count
from pkgutil import resolve_name
from threading import get_ident
from typing import Any, Concatenate, Literal, overload

from rig.errors import RigError
from rig.logs import get_run_log_level, report_error

log = logging.getLogger(__name__)

MAX_READ_BYTES = 2**22

type Callback[Request, Response] = Callable[[Request], asyncio.Future[Response]]
"""Sends a request from a running job to the handler that was passed to `run_with_callback`."""
type _MessageKind = Literal["request", "cancel", "result", "error", "log"]


class RpcChannel:
    """Pickled requests and responses over one stream, in both directions."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        handle_request: Callable[..., Awaitable[Any]],
        disconnect_message: str,
    ) -> None:
        self._reader, self._writer = reader, writer
        self._handle_request, self._disconnect_message = handle_request, disconnect_message
        self._request_ids = count()
        self._log_context = copy_context()
        """That of the latest request, so that the peer's log records go to the run that it now serves."""
        self._pending_responses: dict[int, asyncio.Future[Any]] = {}
        self._handler_tasks: dict[int, asyncio.Task[None]] = {}

    @property
    def is_closed(self) -> bool:
        return self._writer.is_closing()

    def send_request(self, *request: Any) -> asyncio.Future[Any]:
        """Cancelling the returned future cancels the peer's handler."""
        request_id, self._log_context = next(self._request_ids), copy_context()
        response: asyncio.Future[Any] = asyncio.Future()
        self._send_message("request", request_id, request)
        self._pending_responses[request_id] = response

        def discard_response(_: object) -> None:
            del self._pending_responses[request_id]
            if response.cancelled():
                self._send_message("cancel", request_id, None)

        response.add_done_callback(discard_response)
        return response

    async def serve(self) -> None:
        """Read until the peer disconnects. Then fail pending requests, and cancel and await handlers."""
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(8))
                self._dispatch_message(*pickle.loads(await self._reader.readexactly(size)))
        except asyncio.IncompleteReadError, ConnectionError:
            pass
        finally:
            self._writer.close()
            for response in self._pending_responses.values():
                if not response.done():
                    response.set_exception(RigError(self._disconnect_message))
                    response.exception()  # marks it as retrieved: notifications are never awaited
            for task in self._handler_tasks.values():
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*self._handler_tasks.values(), return_exceptions=True)

    def close(self) -> None:
        self._writer.close()

    def send_log_record(self, record_fields: dict[str, Any]) -> None:
        self._send_message("log", 0, record_fields)

    def _dispatch_message(self, kind: _MessageKind, request_id: int, body: Any) -> None:
        if kind == "request":
            task = asyncio.create_task(self._send_response(request_id, body))
            self._handler_tasks[request_id] = task
            task.add_done_callback(lambda _: self._handler_tasks.pop(request_id))
        elif kind == "log":
            self._log_context.run(log.handle, logging.makeLogRecord(body))
        elif kind == "cancel":
            if request_id in self._handler_tasks:
                self._handler_tasks[request_id].cancel()
        elif (response := self._pending_responses.get(request_id)) and not response.done():
            (response.set_result if kind == "result" else response.set_exception)(body)

    async def _send_response(self, request_id: int, request: tuple[Any, ...]) -> None:
        try:
            self._send_message("result", request_id, await self._handle_request(*request))
        except Exception as error:
            if not type(error).__module__.startswith("rig."):  # other exceptions may not unpickle
                function_name = traceback.extract_tb(error.__traceback__)[-1].name
                error = RigError(report_error(error, log, function_name))
            self._send_message("error", request_id, error)

    def _send_message(self, kind: _MessageKind, request_id: int, body: Any) -> None:
        if not self._writer.is_closing():
            message = pickle.dumps((kind, request_id, body), pickle.HIGHEST_PROTOCOL)
            self._writer.writelines([len(message).to_bytes(8), message])


class WorkerClient(ABC):
    """Runs jobs in a local or remote worker process. A job raises RigError if the process exits."""

    _socket: socket.socket
    _channel: RpcChannel

    def __init__(self) -> None:
        self._callback_ids = count()
        self._callback_handlers: dict[int, Callable[[Any], Awaitable[Any]]] = {}
        self._connect_lock = asyncio.Lock()
        self._serve_task: asyncio.Task[None] | None = None

    @overload
    async def run[**P, R](
        self, job: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def run[**P, R](self, job: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    async def run(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        await self._connect()
        return await self._channel.send_request(get_job_name(job), None, args, kwargs)

    async def run_with_callback[**P, Request, Response, R](
        self,
        job: Callable[Concatenate[Callback[Request, Response], P], Awaitable[R]],
        handler: Callable[[Request], Awaitable[Response]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Run `job` with a first argument that calls `handler` in this process."""
        await self._connect()
        callback_id = next(self._callback_ids)
        self._callback_handlers[callback_id] = handler
        try:
            result: R = await self._channel.send_request(get_job_name(job), callback_id, args, kwargs)
        finally:
            del self._callback_handlers[callback_id]
        return result

    @abstractmethod
    async def aclose(self) -> None:
        """Cancel the running jobs, allow them a grace period to hang up, and end the process."""

    @abstractmethod
    def _restart_process(self) -> None:
        """Replace `_socket` with one to a new process, or raise RigError."""

    @abstractmethod
    def _describe_disconnect(self) -> str: ...

    async def _connect(self) -> None:
        async with self._connect_lock:
            if self._serve_task and self._channel.is_closed:  # a request sent now would get no response
                await asyncio.wait([self._serve_task])
            if self._serve_task and self._serve_task.done():
                self._restart_process()
            if not self._serve_task or self._serve_task.done():
                streams = await asyncio.open_connection(sock=self._socket)
                self._channel = RpcChannel(*streams, self._handle_callback, self._describe_disconnect())
                self._serve_task = asyncio.create_task(self._channel.serve())

    async def _handle_callback(self, callback_id: int, request: Any) -> Any:
        handler = self._callback_handlers.get(callback_id)
        return await handler(request) if handler else None


def get_job_name(job: Callable[..., object]) -> str:
    return f"{job.__module__}:{job.__qualname__}"


class _ForwardingHandler(logging.Handler):
    """Sends a worker's log records, its libraries' warnings included, to the runner."""

    def __init__(self, channel: RpcChannel) -> None:
        super().__init__()
        self._channel, self._loop, self._loop_thread = channel, asyncio.get_running_loop(), get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: getattr(record, name) for name in ("name", "levelno", "levelname", "process")}
        fields["msg"] = self.format(record)  # with the traceback as text, which always pickles
        if get_ident() == self._loop_thread:
            self._channel.send_log_record(fields)
        else:
            self._loop.call_soon_threadsafe(self._channel.send_log_record, fields)


async def serve_jobs(connection: socket.socket) -> None:
    """Run a WorkerClient's jobs in this process until `connection` closes."""

    async def run_job(
        name: str, callback_id: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        log.debug("Running job %s", name)
        if callback_id is not None:
            args = (partial(channel.send_request, callback_id), *args)
        result = resolve_name(name)(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    streams = await asyncio.open_connection(sock=connection, limit=MAX_READ_BYTES)
    channel = RpcChannel(*streams, run_job, "the runner closed its connection to this worker")
    logging.getLogger().addHandler(_ForwardingHandler(channel))
    logging.getLogger("rig").setLevel(get_run_log_level())
    await channel.serve()
