"""Distributes a run's audio calls among call workers.

This module imports nothing slow, so that the first worker starts while the runner is still importing.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from math import ceil
from typing import TYPE_CHECKING

from rig.clock import now_ms
from rig.errors import RigError
from rig.workers.process import Worker, count_usable_cores

if TYPE_CHECKING:
    from rig.wire.events import Event
    from rig.workers.call_worker import CallSlot, CallWorker, WorkerConfig

_CALLS_PER_WORKER, _OPUS_CALLS_PER_WORKER = 100, 20
"""A quarter to a half of what one process can pace accurately, on a websocket and on WebRTC."""
_POLL_INTERVAL_MS = 50


def initialize_call_worker() -> None:
    from rig.workers.call_worker import load_call_models

    load_call_models()


class CallWorkerPool:
    def __init__(self, cluster: str | None = None) -> None:
        """`cluster` is a Dask scheduler's address. Without it, the first local process starts now."""
        self.cluster = cluster
        self.capacity_wait_s = 0.0
        """How long calls have waited in this run because every worker was lagging."""
        self.local_processes = [] if cluster else [Worker("call", initialize_call_worker)]
        self._workers: list[CallWorker] = []

    @asynccontextmanager
    async def start_workers(self, config: WorkerConfig, concurrency: int) -> AsyncIterator[None]:
        """Start all of a run's workers. One that started later would inherit the runner's low priority."""
        from rig.workers.call_worker import CallWorker

        if config.connection.answer:  # only one process can bind the port that the agent calls
            concurrency = 1
        required_count = ceil(concurrency / _get_calls_per_worker(config))
        async with AsyncExitStack() as stack:
            if self.cluster:
                from rig.workers.cluster import connect_cluster

                cluster = await stack.enter_async_context(
                    connect_cluster(self.cluster, config.connection.url)
                )
                count = min(max(required_count, min(concurrency, cluster.worker_count)), cluster.thread_count)
                self._workers = [CallWorker(cluster.start_worker) for _ in range(count)]
            else:
                count = min(required_count, count_usable_cores()) if required_count > 1 else 1
                while len(self.local_processes) < count:
                    self.local_processes.append(Worker("call", initialize_call_worker))
                self._workers = [CallWorker(partial(self._get_process, index)) for index in range(count)]
            self.capacity_wait_s = 0
            supervisors = [asyncio.create_task(worker.supervise(config)) for worker in self._workers]
            try:
                yield
            finally:
                self._workers = []
                for task in supervisors:
                    task.cancel()
                await asyncio.wait(supervisors)

    async def wait_until_ready(self) -> None:
        for worker in self._workers:
            await worker.start_finished.wait()
            if worker.start_error:
                raise worker.start_error

    async def acquire_slot(self, call_id: str) -> CallSlot | None:
        """Wait for a worker with capacity. Return None in a chat run, which has no workers."""
        while self._workers:
            start_ms, available = now_ms(), [worker for worker in self._workers if worker.has_capacity]
            if ready := [worker for worker in available if worker.next_dial_ms <= start_ms]:
                return min(ready, key=lambda worker: len(worker.slots)).create_slot(call_id)
            if all(worker.start_error for worker in self._workers):
                raise RigError(f"no more calls can be made: {self._workers[0].start_error}")
            wake_ms = min((worker.next_dial_ms for worker in available), default=start_ms + _POLL_INTERVAL_MS)
            await asyncio.sleep((wake_ms - start_ms) / 1000)
            if not available and any(worker.is_running for worker in self._workers):
                self.capacity_wait_s += (now_ms() - start_ms) / 1000
        return None

    def has_slot(self, call_id: str) -> bool:
        return any(call_id in worker.slots for worker in self._workers)

    def release_slot(self, call_id: str) -> None:
        for worker in self._workers:
            worker.slots.pop(call_id, None)

    async def notify_session(self, call_id: str, event: Event | int) -> None:
        for worker in self._workers:
            if slot := worker.slots.get(call_id):
                await slot.notify_session(event)

    async def aclose(self) -> None:
        await asyncio.gather(*(process.aclose() for process in self.local_processes))

    async def _get_process(self, index: int) -> Worker:
        """A local Worker restarts its own process, so it is never replaced."""
        return self.local_processes[index]


def _get_calls_per_worker(config: WorkerConfig) -> int:
    from rig.audio.codecs import SampleCodec
    from rig.wire.registry import find_audio_transport

    codec = find_audio_transport(config.transport).codec(config.connection)
    return _CALLS_PER_WORKER if isinstance(codec, SampleCodec) else _OPUS_CALLS_PER_WORKER
